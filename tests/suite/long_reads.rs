//! A long read of the journal, which a local reader shares with a second thread.

use std::fs;
use std::os::unix::fs::FileExt;

use embarcadero::{Ack, Item};
use embarcadero_test_skip::skip;

use crate::support::process::{TestServer, in_own_process};
use crate::support::{seed, wait_until};

/// Returns a stopped log of about 30 MB, and its records as lines. It has several segments, and
/// frames from a few bytes to more than one of the second thread's windows.
fn stored() -> (TestServer, Vec<u8>) {
    let mut site = TestServer::serving(&["region.size=256MiB", "journal.segment_size=12MiB"]);
    let mut random = fastrand::Rng::with_seed(seed());
    let mut publisher = site.log().publisher().ack(Ack::Durable).open().unwrap();
    let mut text = Vec::new();
    for number in 1..=200_000 {
        let len = match number {
            60_000 | 150_000 => 1_500_000,
            _ => random.usize(..260),
        };
        let line = format!("<{number}> {}", ".".repeat(len));
        publisher.send(line.as_bytes()).unwrap();
        text.extend_from_slice(line.as_bytes());
        text.push(b'\n');
        if random.u32(..1500) == 0 {
            publisher.flush().unwrap();
        }
    }
    publisher.close().unwrap();
    site.stop();
    assert!(site.segments().len() >= 2);
    (site, text)
}

fn read_ahead_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let names = threads.filter_map(|task| fs::read(task.unwrap().path().join("comm")).ok());
    names.filter(|name| name == b"emb-read-ahead\n").count()
}

#[test]
fn every_record_comes_back_once_and_the_thread_ends_with_its_reader() {
    in_own_process(|| {
        let (site, text) = stored();
        assert!(site.run(&["read"]).ok() == text);

        let mut expected = text.split(|&byte| byte == b'\n');
        let mut reader = site.log().reader().open().unwrap();
        let mut most_threads = 0;
        let mut records = 0;
        while records < 190_000 {
            let Some(Item::Batch(batch)) = reader.next_item().unwrap() else {
                panic!("the log ends after {records} records");
            };
            for record in batch.records() {
                assert!(Some(record) == expected.next());
                records += 1;
            }
            most_threads = most_threads.max(read_ahead_threads());
        }
        drop(reader);
        wait_until("the thread has ended", || read_ahead_threads() == 0);
        if std::thread::available_parallelism().unwrap().get() < 2 {
            return skip("two-cores", "a reader with one core starts no thread");
        }
        assert!(most_threads > 0);
    });
}

#[test]
fn flipped_bit_is_never_served_whichever_thread_reads_it() {
    let (site, text) = stored();
    let path = site.segments().remove(0);
    let bytes = fs::read(&path).unwrap();
    let segment = fs::File::options().write(true).open(&path).unwrap();
    // These places lie in the windows of both threads.
    for start in (5 << 20..8 << 20).step_by(250_000) {
        let dots = bytes[start..].windows(100).position(|it| it == [b'.'; 100]);
        let at = (start + dots.unwrap() + 50) as u64;
        segment.write_all_at(b"/", at).unwrap();
        let read = site.run(&["read"]);
        assert!(text.starts_with(&read.stdout), "the byte at {at} is served");
        assert!(read.stdout.len() > 4 << 20);
        read.fails(1, &["DAMAGED", "checksum"]);
        segment.write_all_at(b".", at).unwrap();
    }
}

#[test]
fn memory_stays_flat_when_large_batches_lie_among_small_ones() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("two-cores", "a reader with one core starts no thread");
    }
    let site = TestServer::serving(&["region.size=256MiB"]);
    let mut publisher = site.log().publisher().batch_size(0).open().unwrap();
    let mut random = fastrand::Rng::with_seed(seed());
    let bytes = vec![b'.'; 600_000];
    let mut total = 0;
    while total < 200_000_000 {
        let len = if random.u32(..150) == 0 {
            600_000
        } else {
            4200
        };
        publisher.send(&bytes[..len]).unwrap();
        total += len + 1;
        // A frame that is larger than a window would end the second thread.
        if random.u32(..20) == 0 {
            publisher.flush().unwrap();
        }
    }
    publisher.close().unwrap();
    let reader = site.start(&["read", "--follow"]);
    wait_until("the reader has all", || reader.stdout_len() == total);
    let peak_kib = reader.status_field("VmHWM");
    assert!(peak_kib < 50_000, "the reader took {peak_kib} KiB");
}
