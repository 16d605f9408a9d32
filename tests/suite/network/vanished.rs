//! Peers whose hosts drop off the network, live peers that do not read, and brokers that freeze.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use embarcadero::{ErrorCode, Log, Order};
use embarcadero_protocol::StreamScope;
use embarcadero_protocol::wire::{ClientFrame, NO_END, ReadStart};
use nix::libc;
use nix::sys::signal::SIGCONT;

use crate::support::network::{RawWireClient, ServerWithBrokers, client, on_both_backends};
use crate::support::process::{ChildProcess, TestServer, lines};
use crate::support::{NO_JOURNAL, wait_until};

on_both_backends!(reliable_reader_loses_its_hold_when_its_host_vanishes);

/// A broker waits twice this timeout for a silent host.
const SHORT_TIMEOUT: &str = "broker.timeout=1s";

/// Makes the kernel drop every packet for this socket, so that the broker gets no acknowledgement
/// and no reset.
fn vanish(socket: &TcpStream) {
    let mut drop_all = libc::sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: 0,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &raw mut drop_all,
    };
    // SAFETY: the kernel copies the program and its one instruction, which both outlive the call.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const program).cast(),
            size_of_val(&program) as libc::socklen_t,
        )
    };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

/// A reliable reader that never reads from its socket.
fn reliable_reader(cluster: &ServerWithBrokers) -> RawWireClient {
    let mut reader = RawWireClient::greeted(&cluster.addresses[0], "");
    reader.send(ClientFrame::Read {
        scope: StreamScope::DEFAULT,
        start: ReadStart::Last(0),
        end: NO_END,
        durable: false,
        reliable: true,
        events: false,
    });
    reader
        .next()
        .expect("the broker says where the reader starts");
    wait_until("the reader is attached", || {
        cluster.site.status("/reliable_readers") == 1
    });
    reader
}

/// Returns more data than a lane and the socket buffers can hold.
fn burst() -> Vec<u8> {
    lines("p", 4_000, 10_000)
}

/// Returns once a reliable reader has kept `publisher` from committing anything for `time`.
#[track_caller]
fn await_hold(cluster: &ServerWithBrokers, publisher: &mut ChildProcess, time: Duration) {
    let mut committed = cluster.site.status("/committed_seq");
    let mut since = Instant::now();
    wait_until("the publisher is held back", || {
        let status = &cluster.site.status("");
        assert!(
            !publisher.has_ended(),
            "the reader has lost its hold: {status}"
        );
        if status["committed_seq"] != committed || status["reliable_lag"] == 0 {
            committed = status["committed_seq"].clone();
            since = Instant::now();
        }
        std::thread::sleep(time / 20);
        since.elapsed() > time
    });
}

fn reliable_reader_loses_its_hold_when_its_host_vanishes(backend: &str) {
    let cluster = ServerWithBrokers::start(1, &[backend, SHORT_TIMEOUT]);
    let reader = reliable_reader(&cluster);
    vanish(&reader.socket);
    cluster
        .site
        .start_with_input(&["publish"], &burst())
        .wait()
        .ok();
    assert_eq!(cluster.site.status("/reliable_readers"), 0);
    wait_until("the broker says why", || {
        cluster.brokers[0]
            .stderr()
            .contains("the client's host has acknowledged nothing")
    });
}

#[test]
fn reliable_reader_loses_its_hold_when_it_vanishes_behind_a_closed_window() {
    let cluster = ServerWithBrokers::start(1, &[SHORT_TIMEOUT]);
    let reader = reliable_reader(&cluster);
    let mut publisher = cluster.site.start_with_input(&["publish"], &burst());
    await_hold(&cluster, &mut publisher, Duration::from_secs(1));
    vanish(&reader.socket);
    publisher.wait().ok();
    assert_eq!(cluster.site.status("/reliable_readers"), 0);
}

#[test]
fn reliable_reader_that_speaks_tls_loses_its_hold_when_its_host_vanishes() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let files = TestServer::new();
    let certificate = files.file(identity.cert.pem().as_bytes());
    let key = files.file(identity.signing_key.serialize_pem().as_bytes());
    let cluster = ServerWithBrokers::start(
        1,
        &[
            SHORT_TIMEOUT,
            &format!("tls.cert={}", certificate.display()),
            &format!("tls.key={}", key.display()),
        ],
    );

    // The reader's bytes pass through a socket of this test, which can then vanish.
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let trusted = format!("--tls-ca={}", certificate.display());
    let _reader = client(
        &relay.local_addr().unwrap().to_string(),
        &["read", "--follow", "--reliable", &trusted],
    );
    let mut to_broker = Vec::new();
    relay.set_nonblocking(true).unwrap();
    wait_until("the reader is attached", || {
        if let Ok((to_reader, _)) = relay.accept() {
            let upstream = TcpStream::connect(&cluster.addresses[0]).unwrap();
            forward(&to_reader, &upstream);
            forward(&upstream, &to_reader);
            to_broker.push(upstream);
        }
        cluster.site.status("/reliable_readers") == 1
    });
    to_broker.iter().for_each(vanish);
    cluster
        .site
        .start_with_input(&["publish"], &burst())
        .wait()
        .ok();
    assert_eq!(cluster.site.status("/reliable_readers"), 0);
    for socket in to_broker {
        let _ = socket.shutdown(Shutdown::Both);
    }
}

/// Copies bytes on a thread until `from` ends. Like a vanished host, the thread does not pass on
/// the end of the stream.
fn forward(from: &TcpStream, to: &TcpStream) {
    let mut from = from.try_clone().unwrap();
    let mut to = to.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut from, &mut to));
}

#[test]
fn reliable_reader_that_is_alive_keeps_its_hold_however_long_it_does_not_read() {
    // Without a journal, a reader whose hold had lapsed would miss records.
    let cluster = ServerWithBrokers::start(1, &[SHORT_TIMEOUT, NO_JOURNAL]);
    let mut reader = cluster.client(&["read", "--follow", "--reliable", "--count=4001"]);
    wait_until("the reader is attached", || {
        cluster.site.status("/reliable_readers") == 1
    });
    cluster.site.publish(b"first\n");
    wait_until("the reader has begun", || reader.stdout_len() > 0);
    reader.freeze();
    assert_eq!(cluster.site.status("/reliable_readers"), 1);
    let mut publisher = cluster.site.start_with_input(&["publish"], &burst());
    await_hold(&cluster, &mut publisher, Duration::from_secs(5));
    reader.signal(SIGCONT);
    publisher.wait().ok();
    assert!(reader.wait().ok() == [&b"first\n"[..], &burst()].concat());
}

#[test]
fn frozen_broker_loses_its_holds_and_its_reader_misses_nothing() {
    let cluster = ServerWithBrokers::start(2, &[SHORT_TIMEOUT]);
    let mut reader = cluster.client(&["read", "--follow", "--reliable", "--count=4001"]);
    cluster.site.publish(b"first\n");
    wait_until("the reader has begun", || reader.stdout_len() > 0);
    let holder = cluster.site.status("/reliable_process");
    let frozen = cluster
        .brokers
        .iter()
        .position(|it| holder == it.id())
        .unwrap();
    cluster.brokers[frozen].freeze();
    cluster
        .site
        .start_with_input(&["publish"], &burst())
        .wait()
        .ok();
    assert!(reader.wait().ok() == [&b"first\n"[..], &burst()].concat());
    wait_until("no hold is left", || {
        cluster.site.status("/reliable_readers") == 0
    });
}

#[test]
fn reader_gets_a_new_hold_from_a_broker_that_wakes() {
    let mut cluster = ServerWithBrokers::start(1, &[SHORT_TIMEOUT, NO_JOURNAL]);
    let mut reader = cluster.client(&["read", "--follow", "--reliable", "--count=4001"]);
    cluster.site.publish(b"first\n");
    wait_until("the reader has begun", || reader.stdout_len() > 0);
    // The reader is frozen too, because a running reader would close the connection by itself.
    reader.freeze();
    cluster.brokers[0].freeze();
    wait_until("the hold has ended", || {
        cluster.site.status("/reliable_readers") == 0
    });
    cluster
        .site
        .await_line("its reliable reader no longer holds publishers back");
    cluster.brokers[0].signal(SIGCONT);
    wait_until("the broker says why", || {
        cluster.brokers[0].stderr().contains("was frozen")
    });
    reader.signal(SIGCONT);
    wait_until("there is a new hold", || {
        cluster.site.status("/reliable_readers") == 1
    });
    cluster
        .site
        .start_with_input(&["publish"], &burst())
        .wait()
        .ok();
    assert!(reader.wait().ok() == [&b"first\n"[..], &burst()].concat());
}

#[test]
fn reader_is_told_of_records_that_were_overwritten_while_its_broker_was_frozen() {
    for has_read_a_record in [false, true] {
        let cluster = ServerWithBrokers::start(1, &[SHORT_TIMEOUT, NO_JOURNAL]);
        let mut reader = cluster.log().reader().follow().reliable().open().unwrap();
        if has_read_a_record {
            cluster.site.publish(b"first\n");
            reader.next().unwrap().unwrap();
        }
        cluster.brokers[0].freeze();
        cluster
            .site
            .start_with_input(&["publish"], &burst())
            .wait()
            .ok();
        cluster.brokers[0].signal(SIGCONT);
        let error = reader.next().unwrap().map(drop).unwrap_err();
        assert_eq!(error.code(), ErrorCode::Lagged, "{error}");
    }
}

#[test]
fn publisher_that_vanishes_before_its_answer_gives_up_its_connection() {
    let cluster = ServerWithBrokers::start(1, &[SHORT_TIMEOUT, "broker.max_connections=1"]);
    let (mut publisher, _) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "");
    vanish(&publisher.socket);
    publisher.publish(1);
    wait_until("the broker takes another connection", || {
        std::thread::sleep(Duration::from_millis(100));
        Log::connect(cluster.broker_list()).is_ok()
    });
}
