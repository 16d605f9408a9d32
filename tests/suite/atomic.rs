//! Appends to several streams, which are committed whole or not at all.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero::{Batch, ErrorCode, Log, Order, Stream, Visibility};

use crate::support::awaiting::on_both_transports;
use crate::support::cluster::ClusterProcesses;
use crate::support::process::TestServer;
use crate::support::wait_until;

fn create_accounts(log: &Log, count: usize) -> Vec<Stream> {
    let names = (0..count).map(|number| format!("account/{number}"));
    log.create_streams(names, Visibility::Public).unwrap()
}

/// One record for each stream. Each part expects the record that `expect` gives for its index.
fn transfer(streams: &[Stream], text: &str, expect: impl Fn(usize) -> Option<u64>) -> Batch {
    let mut parts = Vec::new();
    for (index, stream) in streams.iter().enumerate() {
        let mut part = Batch::new();
        part.set_stream(stream);
        part.push(text.as_bytes());
        if let Some(last) = expect(index) {
            part.set_expect(last);
        }
        parts.push(part);
    }
    Batch::atomic(&parts).unwrap()
}

#[test]
fn one_failed_condition_refuses_every_part_and_one_key_covers_all() {
    on_both_transports(|server, log| {
        let accounts = create_accounts(&log, 256);
        let count = || log.reader().all().open().unwrap().count();
        let mut publisher = log.publisher().stop_on_refusal(false).open().unwrap();
        let mut first = transfer(&accounts, "first", |_| Some(0));
        first.set_key("k");
        let receipt = publisher.append(&first).unwrap();
        let repeat = publisher.append(&first).unwrap();
        assert!(repeat.deduplicated && repeat.global_seq == receipt.global_seq);

        let stale = transfer(&accounts, "second", |index| Some(u64::from(index != 100)));
        let error = publisher.append(&stale).unwrap_err();
        assert_eq!(
            (error.code(), error.number()),
            (ErrorCode::SequenceMismatch, Some(1))
        );
        let mut other = transfer(&accounts, "other", |_| None);
        other.set_key("k");
        assert_eq!(
            publisher.append(&other).unwrap_err().code(),
            ErrorCode::IdempotencyKeyReused
        );

        server
            .site
            .log()
            .create_stream("staff", Visibility::Private)
            .unwrap();
        let staff = server.site.log().streams().unwrap().pop().unwrap();
        let forbidden = transfer(&[accounts[0].clone(), staff], "x", |_| None);
        assert_eq!(
            publisher.append(&forbidden).unwrap_err().code(),
            ErrorCode::NotAMember
        );
        server.site.log().delete_stream("account/1").unwrap();
        let unknown = transfer(&accounts[..3], "x", |_| None);
        assert_eq!(
            publisher.append(&unknown).unwrap_err().code(),
            ErrorCode::UnknownStream
        );
        assert_eq!(count(), 255);

        server.site.stop();
        server.serve();
        assert!(
            publisher
                .append(&transfer(&accounts[2..], "later", |_| Some(1)))
                .is_ok()
        );
        server.site.run(&["verify"]).ok();
    });
}

/// Sends transfers until `disturb` returns, while it checks that no read ends among their parts.
fn transfer_through(log: &Log, disturb: impl FnOnce(&dyn Fn())) {
    const PARTS: usize = 37;
    let accounts = create_accounts(log, PARTS);
    let is_done = AtomicBool::new(false);
    let records = || {
        let last = log
            .reader()
            .all()
            .last(1)
            .open()
            .and_then(|mut it| it.next().transpose());
        let records = last.ok().flatten().map_or(0, |record| record.position.0);
        assert_eq!(records % PARTS as u64, 0);
        records
    };
    let sent = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let builder = log.publisher().client("teller").order(Order::Strict);
            let mut publisher = builder.open().unwrap();
            let mut sent = 0;
            while !is_done.load(Relaxed) {
                let batch = transfer(&accounts, &format!("{sent:2000}"), |_| Some(sent));
                publisher.send_batch(&batch).unwrap();
                sent += 1;
                if sent % 8 == 0 {
                    publisher.flush().unwrap();
                }
            }
            publisher.close().unwrap();
            sent
        });
        disturb(&|| {
            let before = records();
            wait_until("more is appended", || {
                writer.is_finished() || records() > before + 20 * PARTS as u64
            });
        });
        is_done.store(true, Relaxed);
        writer.join().unwrap()
    });
    assert_eq!(records(), sent * PARTS as u64);
}

#[test]
fn no_reader_or_crash_shows_a_part() {
    let mut server = TestServer::serving(&[]);
    transfer_through(&server.log(), |await_progress| {
        for round in 0..4 {
            await_progress();
            if round % 2 == 0 {
                server.lose_region();
            } else {
                server.server = None;
            }
            server.serve(&[]);
        }
    });
    server.run(&["verify"]).ok();
}

#[test]
fn no_failover_shows_a_part() {
    let mut cluster = ClusterProcesses::serving(&[]);
    transfer_through(&cluster.log(), |await_progress| {
        for _ in 0..2 {
            let leader = cluster.settle();
            await_progress();
            cluster.kill(leader);
            await_progress();
            cluster.start(leader);
        }
    });
    cluster.stop_and_compare();
}

#[test]
fn publish_atomic_appends_all_of_its_input_or_none() {
    let server = TestServer::serving(&[]);
    server.run(&["stream", "create", "a", "b"]).ok();
    let publish = |streams: &[&str], flags: &[&str]| {
        let lines = streams
            .iter()
            .map(|name| format!("{{\"stream\":\"{name}\",\"data\":\"{name}\"}}\n"));
        let arguments = [&["publish", "--input=json", "--atomic", "--json"], flags].concat();
        server
            .start_with_input(&arguments, lines.collect::<String>().as_bytes())
            .wait()
    };
    publish(&["a", "nope", "b"], &[]).fails(1, &["UNKNOWN_STREAM", "nope"]);
    publish(&["a", "b"], &["--stream=b", "--expect=1"]).fails(1, &["SEQUENCE_MISMATCH"]);
    assert_eq!(
        publish(&["a", "b", "a"], &["--key=k"]).json()[0]["records"],
        3
    );
    assert_eq!(
        publish(&["b", "a", "a"], &["--key=k"]).json()[0]["deduplicated"],
        true
    );
    assert_eq!(server.run(&["read", "--all"]).text(), "a\na\nb\n");
}
