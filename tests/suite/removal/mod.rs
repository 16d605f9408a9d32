//! Deleting streams, trimming them, erasing records, retention, compaction, and the cleaner.

mod cleaner;
mod commands;
mod copies;
mod readers;
mod scale;

use std::fs;
use std::path::Path;

use embarcadero::{Batch, Log, Stream, Visibility};

use crate::support::process::{ProcessOutput, TestServer};

const SMALL_SEGMENTS: &str = "journal.segment_size=1MiB";

/// The names of the files in a directory that have these bytes.
pub fn files_with(dir: &Path, needle: &str) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let bytes = fs::read(entry.path()).unwrap_or_default();
        if memchr::memmem::find(&bytes, needle.as_bytes()).is_some() {
            names.push(entry.file_name().into_string().unwrap());
        }
    }
    names
}

#[track_caller]
pub fn assert_gone(server: &TestServer, needle: &str) {
    assert_eq!(
        files_with(&server.dir, needle),
        [""; 0],
        "{needle:?} is left"
    );
}

/// The bytes of a directory's files, apart from the space that a server sets aside.
fn disk_use(server: &TestServer) -> u64 {
    let entries = fs::read_dir(&server.dir).unwrap().map(Result::unwrap);
    let files = entries.filter(|it| !it.file_name().to_string_lossy().starts_with("reserve"));
    files
        .filter_map(|it| it.metadata().ok())
        .map(|it| it.len())
        .sum()
}

#[track_caller]
fn publish(server: &TestServer, stream: &str, input: &str) {
    let arguments = ["publish", "--stream", stream];
    server
        .start_with_input(&arguments, input.as_bytes())
        .wait()
        .ok();
}

fn read(server: &TestServer, stream: &str, arguments: &[&str]) -> ProcessOutput {
    server.run(&[&["read", "--stream", stream], arguments].concat())
}

/// Appends `count` records of about 1,000 bytes that begin with `text`, in batches of 20.
fn fill(log: &Log, name: &str, text: &str, count: u64) -> Stream {
    let stream = log.create_stream(name, Visibility::Public).unwrap();
    let mut publisher = log.publisher().stream(&stream).open().unwrap();
    let mut batch = Batch::new();
    for number in 1..=count {
        batch.push(format!("{text}-{number}-{:1000}", "").as_bytes());
        if number % 20 == 0 || number == count {
            publisher.send_batch(&batch).unwrap();
            batch.clear();
        }
    }
    publisher.close().unwrap();
    stream
}

fn numbers_in(log: &Log, stream: &Stream) -> Vec<u64> {
    let reader = log.reader().stream(stream).open().unwrap();
    reader.map(|record| record.unwrap().stream_seq.0).collect()
}
