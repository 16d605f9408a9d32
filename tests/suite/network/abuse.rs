//! Peers that are numerous, broken or hostile. No peer may crash the broker, exhaust its memory or
//! disrupt its other connections.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;
use std::time::Duration;

use embarcadero::{ClientSeq, Order, SessionId};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, NO_END, ReadStart, TrailingBytes};
use embarcadero_protocol::{StreamId, Verdict, crc32c};
use embarcadero_test_skip::skip;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::network::{
    RawWireClient, ServerWithBrokers, client, encoded, hello, on_both_backends, open,
    private_address,
};
use crate::support::process::{ChildProcess, TestServer, lines, lines_of};
use crate::support::{counter, seed, wait_until};

on_both_backends!(
    bad_peers_are_dropped_with_a_reason_and_few_log_lines,
    five_thousand_connections_take_bounded_memory,
    running_out_of_descriptors_is_survived,
    client_that_is_stuck_or_never_reads_stops_nobody,
    half_frames_cannot_keep_the_memory_for_large_ones,
    connection_that_is_reset_while_it_is_not_read_is_let_go,
);

const FOLLOW: ClientFrame = ClientFrame::Read {
    scope: embarcadero_protocol::StreamScope::DEFAULT,
    start: ReadStart::Last(0),
    end: NO_END,
    durable: false,
    reliable: false,
    events: false,
};

/// Returns the process's private memory, in KiB.
fn memory(process: &ChildProcess) -> u64 {
    process.status_field("RssAnon:")
}

fn bad_peers_are_dropped_with_a_reason_and_few_log_lines(backend: &str) {
    let cluster = ServerWithBrokers::start(1, &[backend, "broker.timeout=1s"]);
    let mut random = fastrand::Rng::with_seed(seed());
    let address = &cluster.addresses[0];
    let since = std::time::Instant::now();
    let greeting = encoded(hello(""));
    let strangers: [(&[u8], &str); 7] = [
        (b"GET / HTTP/1.1\r\nHost: log\r\n\r\n", "is no hello"),
        (b"*1\r\n$4\r\nPING\r\n", "is no hello"),
        (b"\x16\x03\x01\x02\x00\x01\x00", "speaks TLS"),
        (b"\xFF\xFF\xFF\xFF\x1B[2J", "is no hello"),
        (b"\0\0\0\0", "is no hello"),
        (&greeting[..9], "not authenticated in 1s"),
        (b"", "not authenticated in 1s"),
    ];
    let mut peers: Vec<_> = strangers
        .iter()
        .map(|&(bytes, why)| (RawWireClient::connect(address), bytes.to_vec(), why))
        .collect();
    let batch = |flags, records, payload: &[u8]| {
        let client_seq = ClientSeq(1);
        let stream = StreamId::DEFAULT;
        let crc = crc32c(&[b"\0\x10system:anonymous", payload].concat());
        encoded(ClientFrame::Batch {
            client_seq,
            flags,
            stream,
            records,
            crc,
            payload: TrailingBytes(payload),
        })
    };
    let mut damaged = batch(0, 1, b"\x01a");
    *damaged.last_mut().unwrap() ^= 1;
    let publishers: [(&[u8], &str); 10] = [
        (b"\xF0\xFF\xFF\xFF\x04", "TOO_LARGE"),
        (b"\x00\x00\x01\x00\x09", "over the limit of 4096"),
        (
            b"\x00\x00\x04\x00\x04 and no more",
            "rest of a frame has not come in 1s",
        ),
        (b"\x01\0\0\0\x63", "no frame of kind 99"),
        (b"\x02\0\0\0\x04\0", "too short"),
        (&damaged, "CORRUPT"),
        (&batch(0, 2, b"\x01a"), "does not have the 2 records"),
        (&batch(0, 0, b""), "does not have the 0 records"),
        (&batch(0x80, 1, b"\x01a"), "unknown flags"),
        (&encoded(FOLLOW), "does not fit"),
    ];
    peers.extend(publishers.map(|(bytes, why)| {
        (
            RawWireClient::opened(address, Order::Strict, "").0,
            bytes.to_vec(),
            why,
        )
    }));
    peers.push((
        RawWireClient::greeted(address, ""),
        encoded(open(Order::Strict, &"n".repeat(65), SessionId(0))),
        "64 bytes at most",
    ));
    for (peer, bytes, _) in peers.iter_mut() {
        peer.socket.write_all(bytes).unwrap();
    }
    for _ in 0..300 {
        let mut peer = if random.bool() {
            RawWireClient::connect(address)
        } else {
            RawWireClient::greeted(address, "")
        };
        let mut noise = vec![0; random.usize(..3000)];
        random.fill(&mut noise);
        let _ = peer
            .socket
            .write_all(&noise)
            .and_then(|()| peer.socket.shutdown(Shutdown::Write));
        peer.final_error();
    }
    for (mut peer, bytes, why) in peers {
        let words = peer.final_error();
        assert!(
            words.contains(why),
            "{} was answered with {words:?}",
            bytes.escape_ascii()
        );
    }
    cluster.run_with_input(&["publish"], b"unharmed\n").ok();
    assert_eq!(cluster.run(&["read"]).text(), "unharmed\n");
    let log = cluster.brokers[0].stderr();
    let memory = memory(&cluster.brokers[0]);
    assert!(
        (1..=since.elapsed().as_secs() + 1).contains(&(log.matches("WARN").count() as u64)),
        "{log}"
    );
    assert!(
        !log.contains(['\x1B', '\r']) && memory < 16 << 10,
        "{memory} KiB\n{log}"
    );
}

fn five_thousand_connections_take_bounded_memory(backend: &str) {
    // Two concurrent runs of this test would need twice as many file descriptors.
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ALONE.lock();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if most < 8000 {
        return skip("many-descriptors", format!("the hard limit is {most}"));
    }
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let cluster = ServerWithBrokers::start(1, &[backend, "broker.max_connections=5000"]);
    let mut peers: Vec<_> = (0..5000)
        .map(|_| RawWireClient::greeted(&cluster.addresses[0], ""))
        .collect();
    cluster
        .run(&["status"])
        .fails(1, &["TABLE_FULL", "5000 connections"]);

    let (readers, publishers) = peers.split_at_mut(1000);
    for reader in readers.iter_mut() {
        reader.send(FOLLOW);
    }
    for reader in readers.iter_mut() {
        assert!(matches!(reader.next(), Some(BrokerFrame::Position { .. })));
    }
    for peer in publishers.iter_mut() {
        peer.send(open(Order::Strict, "", SessionId(0)));
    }
    for peer in publishers.iter_mut() {
        assert!(matches!(peer.verdict(), Verdict::Opened(_)));
    }
    publishers[0].publish(1);
    for reader in readers {
        while !matches!(reader.next().unwrap(), BrokerFrame::Records { .. }) {}
        reader.socket.shutdown(Shutdown::Both).unwrap();
    }
    for peer in publishers[1..].iter_mut() {
        peer.socket
            .write_all(&peer.batch(1, &[b'.'; 3000]))
            .unwrap()
    }
    for peer in publishers.iter_mut() {
        assert!(matches!(peer.verdict(), Verdict::Committed(_)));
    }
    let memory = memory(&cluster.brokers[0]);
    println!("{memory} KiB for 4,000 publishers and 1,000 readers");
    assert!(memory < 128 << 10, "{memory} KiB");
    drop(peers);
    wait_until("there is room again", || {
        cluster.run(&["status"]).status.success()
    });
}

fn running_out_of_descriptors_is_survived(backend: &str) {
    let mut site = TestServer::new();
    let address = private_address();
    let server = site.serve_command(&[backend, "journal.segment_size=64KiB"]);
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"ulimit -n 200 && exec "$@""#, "sh"])
        .arg(server.get_program())
        .args(server.get_args());
    site.serve_with(limited.args(["--listen", &address]));
    let (mut early, _) = RawWireClient::opened(&address, Order::Strict, "");
    let crowd: Vec<_> = (0..400).map(|_| RawWireClient::connect(&address)).collect();
    wait_until("some are refused", || {
        site.server().stderr().contains("file descriptors")
    });

    // The journal still has descriptors for its next files.
    site.publish(&lines("local", 10_000, 100));
    early.publish(1);
    assert!(matches!(early.verdict(), Verdict::Committed(_)));
    drop(crowd);
    wait_until("there is room again", || {
        client(&address, &["status"]).wait().status.success()
    });
    site.stop();
}

#[test]
fn broker_goes_on_after_accept_has_failed_for_want_of_descriptors() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let limit = |soft: u32| {
        Command::new("prlimit")
            .args([
                format!("--pid={}", cluster.brokers[0].id()),
                format!("--nofile={soft}:"),
            ])
            .status()
    };
    if !limit(3).is_ok_and(|status| status.success()) {
        return skip("prlimit", "prlimit is not installed, or has failed");
    }
    let mut waiting = RawWireClient::connect(&cluster.addresses[0]);
    waiting.send(hello(""));
    wait_until("it has noticed", || {
        cluster.brokers[0].stderr().contains("cannot accept")
    });
    assert!(limit(500).unwrap().success());
    assert!(matches!(waiting.next(), Some(BrokerFrame::Welcome { .. })));
}

fn client_that_is_stuck_or_never_reads_stops_nobody(backend: &str) {
    let cluster = ServerWithBrokers::start(1, &[backend, "order5.deadline=1h"]);
    let text = lines("a", 100_000, 300);
    let address = &cluster.addresses[0];
    let log = cluster.site.log();
    let (mut stuck, _) = RawWireClient::opened(address, Order::Strict, "");
    for number in 2..100 {
        stuck.publish(number);
    }
    let mut reader = RawWireClient::greeted(address, "");
    reader.send(FOLLOW);
    // This client never reads. The broker answers each duplicate batch, until it stops reading from
    // the connection.
    let (mut deaf, _) = RawWireClient::opened(address, Order::Strict, "");
    let frames = deaf.batch(1, b"again").repeat(10_000);
    deaf.socket
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    let mut before = u64::MAX;
    wait_until("the broker reads no more", || {
        deaf.socket.write_all(&frames).is_err()
            && std::mem::replace(&mut before, counter(&log, "duplicates")) == before
    });

    cluster.run_with_input(&["publish"], &text).ok();
    assert!(lines_of("a", &cluster.run(&["read"]).ok()) == text);
    assert!(memory(&cluster.brokers[0]) < 16 << 10);
    assert_eq!(stuck.verdict(), Verdict::Returned(ClientSeq(1)));
}

fn half_frames_cannot_keep_the_memory_for_large_ones(backend: &str) {
    let cluster = ServerWithBrokers::start(
        1,
        &[backend, "broker.large_frames=300KiB", "broker.timeout=2s"],
    );
    let (mut hoarder, _) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "");
    let frame = hoarder.batch(1, &[0; 250_000]);
    let mut socket = hoarder.socket.try_clone().unwrap();
    socket.write_all(&frame[..200_000]).unwrap();
    let dribble = std::thread::spawn(move || {
        frame[200_000..].chunks(1).try_for_each(|byte| {
            socket
                .write_all(byte)
                .map(|()| std::thread::sleep(Duration::from_millis(20)))
        })
    });
    let mut publisher = cluster.log().publisher().open().unwrap();
    assert_eq!(
        publisher
            .send(&[1; 250_000])
            .and_then(|_| publisher.close())
            .unwrap()
            .records,
        1
    );
    assert!(hoarder.final_error().contains("has not"));
    assert!(dribble.join().unwrap().is_err());
}

fn connection_that_is_reset_while_it_is_not_read_is_let_go(backend: &str) {
    let mut cluster = ServerWithBrokers::start(1, &[backend, "broker.max_connections=2"]);
    let mut deaf = RawWireClient::greeted(&cluster.addresses[0], "");
    let calls = encoded(ClientFrame::Call {
        json: TrailingBytes(b"?"),
    })
    .repeat(10_000);
    deaf.socket
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    while deaf.socket.write_all(&calls).is_ok() {}
    let mut caller = RawWireClient::greeted(&cluster.addresses[0], "");
    cluster.site.server().freeze();
    caller.send(ClientFrame::Call {
        json: TrailingBytes(br#"{"call":"cursors"}"#),
    });
    drop((deaf, caller));
    wait_until("both places are free", || {
        let mut peers = [(); 2].map(|()| RawWireClient::connect(&cluster.addresses[0]));
        peers.iter_mut().all(|peer| {
            peer.socket.write_all(&encoded(hello(""))).is_ok()
                && matches!(peer.next(), Some(BrokerFrame::Welcome { .. }))
        })
    });
}

#[test]
fn status_is_answered_while_other_calls_are_stuck() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    cluster.site.server().freeze();
    let mut callers: Vec<_> = (0..20)
        .map(|_| RawWireClient::greeted(&cluster.addresses[0], ""))
        .collect();
    for caller in callers.iter_mut() {
        caller.send(ClientFrame::Call {
            json: TrailingBytes(br#"{"call":"cursors"}"#),
        })
    }
    cluster
        .run(&["status"])
        .fails(1, &["no sign of life for 2s"]);
}

#[test]
fn batch_that_waits_for_memory_is_not_lost() {
    let cluster = ServerWithBrokers::start(
        2,
        &[
            "broker.large_frames=300KiB",
            "broker.timeout=3s",
            "order4.hold=500ms",
        ],
    );
    let (mut hoarder, _) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "");
    hoarder
        .socket
        .write_all(&hoarder.batch(1, &[0; 250_000])[..1000])
        .unwrap();
    let (mut first, session) = RawWireClient::opened(&cluster.addresses[0], Order::Gapped, "");
    let frame = first.batch(1, &[1; 250_000]);
    let mut socket = first.socket.try_clone().unwrap();
    socket.write_all(&frame[..1000]).unwrap();
    RawWireClient::joined(&cluster.addresses[1], session, "").publish(2);
    let writer = std::thread::spawn(move || socket.write_all(&frame[1000..]));
    assert!(matches!(first.verdict(), Verdict::Committed(_)));
    writer.join().unwrap().unwrap();
}

#[test]
fn publishers_that_wait_for_a_reliable_reader_leave_it_memory() {
    let cluster = ServerWithBrokers::start(
        1,
        &["broker.large_frames=600KiB", crate::support::NO_JOURNAL],
    );
    let reader = cluster.log().reader().follow().reliable().open().unwrap();
    // All the publishers open before any of them fills the lane, which then stays full until the
    // reader begins.
    let publishers = [(); 6].map(|()| cluster.log().publisher().open().unwrap());
    std::thread::scope(|scope| {
        for mut publisher in publishers {
            scope.spawn(move || (0..20).for_each(|_| _ = publisher.send(&[0; 250_000]).unwrap()));
        }
        assert_eq!(reader.take(120).map(Result::unwrap).count(), 120);
    });
}

#[test]
fn anonymous_session_whose_publisher_has_vanished_is_freed_and_a_live_one_goes_on() {
    let cluster = ServerWithBrokers::start(1, &["sessions.anonymous_ttl=1s"]);
    let log = cluster.site.log();
    let mut remote = cluster.log().publisher().open().unwrap();
    let _lasting = (
        log.publisher().open().unwrap(),
        RawWireClient::opened(&cluster.addresses[0], Order::Strict, "named"),
    );
    remote.send(b"before").and_then(|_| remote.flush()).unwrap();
    drop(RawWireClient::opened(
        &cluster.addresses[0],
        Order::Strict,
        "",
    ));
    wait_until("both have expired", || counter(&log, "sessions") == 2);
    assert_eq!(
        remote
            .send(b"after")
            .and_then(|_| remote.close())
            .unwrap()
            .records,
        2
    );
}
