//! Readers of several streams, bounded and backward reads, and readers in their thousands.

mod commands;
mod ranges;
mod scale;
mod several;

use embarcadero::{Batch, Log, Reader, ReaderBuilder, Receipt, Stream};

/// Appends one batch, and returns once it is durable.
fn append(log: &Log, stream: &Stream, records: &[&str]) -> Receipt {
    let mut batch = Batch::new();
    for record in records {
        batch.push(record.as_bytes());
    }
    let mut publisher = log.publisher().stream(stream).open().unwrap();
    publisher.append(&batch).unwrap()
}

#[track_caller]
fn read_texts(builder: ReaderBuilder) -> Vec<String> {
    next_texts(&mut builder.open().unwrap(), usize::MAX)
}

#[track_caller]
fn next_texts(reader: &mut Reader, count: usize) -> Vec<String> {
    let records = reader.take(count).map(Result::unwrap);
    records
        .map(|record| String::from_utf8(record.data).unwrap())
        .collect()
}
