//! Streams: their numbers, keys, conditions and members, and reading one among many.

mod catch_up;
mod commands;
mod conditions;
mod damage;
mod handles;
mod keys;
mod members;
mod numbering;
mod stored_keys;

use embarcadero::{
    Batch, Broker, Brokers, Log, Publisher, ReaderBuilder, Stream, TokenKind, Visibility,
};

use crate::support::{EmbeddedSequencer, settings};

/// Runs `case` through shared memory, and then on another log through two brokers with an admin
/// token.
fn both_ways(changes: &[&str], case: impl Fn(&Log)) {
    case(&EmbeddedSequencer::start(changes).log);
    let server = EmbeddedSequencer::start(changes);
    let brokers =
        [(); 2].map(|()| Broker::start(&server.log, "127.0.0.1:0", &settings(changes)).unwrap());
    println!("through brokers");
    let addresses = brokers
        .each_ref()
        .map(|it| it.address().to_string())
        .join(",");
    let token = server
        .log
        .create_token("admin", TokenKind::default().admin())
        .unwrap();
    case(&Log::connect(Brokers::new(addresses).token(token)).unwrap());
}

fn batch(stream: &Stream, text: &str) -> Batch {
    let mut batch = Batch::new();
    batch.set_stream(stream);
    for word in text.split(' ') {
        batch.push(word.as_bytes());
    }
    batch
}

fn keyed(stream: &Stream, key: &str, text: &str) -> Batch {
    let mut batch = batch(stream, text);
    batch.set_key(key);
    batch
}

/// Opens a publisher that continues after a refusal.
fn writer(log: &Log) -> Publisher {
    log.publisher().stop_on_refusal(false).open().unwrap()
}

/// Creates a stream whose records are the numbers from 1 to `last`.
fn filled(log: &Log, name: &str, last: u64) -> Stream {
    let stream = log.create_stream(name, Visibility::Public).unwrap();
    let mut publisher = log.publisher().stream(&stream).open().unwrap();
    for number in 1..=last {
        publisher.send(number.to_string().as_bytes()).unwrap();
    }
    publisher.close().unwrap();
    stream
}

fn read(reader: ReaderBuilder) -> Vec<String> {
    reader
        .open()
        .unwrap()
        .map(|it| String::from_utf8(it.unwrap().data).unwrap())
        .collect()
}

/// Returns a stream's records, and checks that they are numbered consecutively from 1.
fn contents(log: &Log, stream: &Stream) -> Vec<String> {
    let numbers = log
        .reader()
        .stream(stream)
        .open()
        .unwrap()
        .map(|it| it.unwrap().stream_seq.0);
    assert!(
        numbers
            .zip(1..)
            .all(|(number, expected)| number == expected)
    );
    read(log.reader().stream(stream))
}
