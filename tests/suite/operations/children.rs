//! Programs that fork, or that enter a sandbox, while they use a log.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use embarcadero::{Batch, Broker, ClientState, ErrorCode, Log, Result, Sequencer};
use embarcadero_io::net::{BrokerNetwork, HostPort, TcpNetwork};
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, raise, signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::network::{RawWireClient, on_both_backends, private_address};
use crate::support::process::{TestServer, in_own_process};
use crate::support::{
    EmbeddedSequencer, TEST_TIMEOUT, counter, numbers, settings, texts, wait_until,
};

/// Forks a child that does `work` with its copy of `state`. Returns the child, and the parent's
/// copy.
fn fork_with<T>(state: T, work: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the test is alone in its process, and glibc keeps `malloc` usable in a child.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => (child, state),
        ForkResult::Child => {
            // A child that hangs must not outlive its test.
            nix::unistd::alarm::set(TEST_TIMEOUT.as_secs() as u32);
            let has_failed = catch_unwind(AssertUnwindSafe(|| work(state))).is_err();
            // SAFETY: `_exit` ends the child without running the parent's destructors.
            unsafe { libc::_exit(has_failed.into()) }
        }
    }
}

fn await_child(child: Pid) -> WaitStatus {
    let mut status = WaitStatus::StillAlive;
    wait_until("the child ends", || {
        status = waitpid(child, Some(WaitPidFlag::WNOHANG)).unwrap();
        status != WaitStatus::StillAlive
    });
    status
}

/// Like `fork_with`, but waits for the child to succeed.
fn in_child<T>(state: T, work: impl FnOnce(T)) -> T {
    let (child, state) = fork_with(state, work);
    assert_eq!(await_child(child), WaitStatus::Exited(child, 0));
    state
}

#[track_caller]
fn assert_inherited<T: std::fmt::Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert_eq!(error.code(), ErrorCode::Invalid);
    assert!(error.to_string().contains("before a fork"), "{error}");
}

/// Runs `case` once through shared memory and once through a broker. The second argument of `case`
/// is always the same log, attached through shared memory.
fn both_ways(case: impl Fn(&Log, &Log)) {
    in_own_process(|| {
        let site = TestServer::serving(&[]);
        case(&site.log(), &site.log());

        let mut site = TestServer::new();
        let address = private_address();
        site.serve_with(site.serve_command(&[]).args(["--listen", &address]));
        case(&Log::connect(address).unwrap(), &site.log());
    });
}

#[test]
fn child_can_neither_use_nor_close_its_parents_publisher_and_opens_its_own() {
    both_ways(|log, local| {
        let mut publisher = log.publisher().client("parent").open().unwrap();
        publisher
            .send(b"1")
            .and_then(|_| publisher.flush())
            .unwrap();

        let publisher = in_child(publisher, |mut inherited| {
            let mut batch = Batch::new();
            batch.push(b"never");
            assert_inherited(inherited.send(b"never"));
            assert_inherited(inherited.try_send(b"never"));
            assert_inherited(inherited.append(&batch));
            assert_inherited(inherited.claim(1).map(drop));
            assert_inherited(inherited.try_flush());
            assert_inherited(inherited.checkpoint());
            assert_inherited(inherited.clone().close());
            drop(inherited);

            let mut own = log.publisher().open().unwrap();
            own.send(b"2").and_then(|_| own.close()).unwrap();
        });
        let mut publisher = in_child(publisher, drop);

        assert_eq!(
            local.client("parent", None).unwrap().state,
            ClientState::Open
        );
        let mut other = log.publisher().open().unwrap();
        other.send(b"3").and_then(|_| other.flush()).unwrap();
        publisher
            .send(b"4")
            .and_then(|_| publisher.flush())
            .unwrap();
        assert_eq!(texts(log), numbers(1..=4));
        assert_eq!(counter(local, "sessions_opened"), 3);
    });
}

#[test]
fn child_can_neither_read_from_nor_release_its_parents_reliable_reader() {
    both_ways(|log, local| {
        let reader = log
            .reader()
            .follow()
            .reliable()
            .cursor("parent")
            .open()
            .unwrap();
        let mut publisher = log.publisher().open().unwrap();
        publisher
            .send(b"1")
            .and_then(|_| publisher.flush())
            .unwrap();

        let mut reader = in_child(reader, |mut inherited| {
            assert_inherited(inherited.save_cursor(embarcadero::StreamSeq(1)));
            assert_inherited(inherited.next().unwrap());
            assert!(inherited.next().is_none());
            drop(inherited);
            assert_eq!(texts(log), ["1"]);
        });
        assert_eq!(reliable_readers(local), 1);
        assert_eq!(reader.next().unwrap().unwrap().data, b"1");
    });
}

fn reliable_readers(log: &Log) -> u64 {
    serde_json::to_value(log.status().unwrap()).unwrap()["reliable_readers"]
        .as_u64()
        .unwrap()
}

#[test]
fn child_that_outlives_its_parent_keeps_neither_its_hold_nor_its_lane() {
    both_ways(|log, local| {
        let (test_end, orphan_end) = UnixStream::pair().unwrap();
        let (parent, (mut test_end, _)) =
            fork_with((test_end, orphan_end), |(test_end, orphan_end)| {
                drop(test_end);
                let _reader = log.reader().follow().reliable().open().unwrap();
                let _publisher = local.publisher().client("parent").open().unwrap();
                fork_with(orphan_end, |mut socket| {
                    let mut byte = [0];
                    while socket.read_exact(&mut byte).is_ok() {
                        socket.write_all(&byte).unwrap();
                    }
                });
                raise(Signal::SIGKILL).unwrap();
            });
        assert_eq!(
            await_child(parent),
            WaitStatus::Signaled(parent, Signal::SIGKILL, false)
        );

        wait_until("the hold has ended", || reliable_readers(local) == 0);
        wait_until("the lane is free", || {
            local.client("parent", None).unwrap().state == ClientState::Abandoned
        });
        // The echo shows that the orphan has been alive all along.
        test_end.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        test_end
            .write_all(&[1])
            .and_then(|()| test_end.read_exact(&mut [0]))
            .unwrap();
    });
}

on_both_backends!(child_that_outlives_an_embedded_server_and_broker_keeps_none_of_their_sockets);

fn child_that_outlives_an_embedded_server_and_broker_keeps_none_of_their_sockets(backend: &str) {
    in_own_process(|| {
        let site = TestServer::new();
        let address = private_address();
        let region = format!("region.path={}", site.memory.path().display());
        let (parent, (mut test_end, _)) =
            fork_with(UnixStream::pair().unwrap(), |(test_end, mut own_end)| {
                drop(test_end);
                let settings = settings(&[backend, &region]);
                let sequencer = Sequencer::start(&site.dir, &settings).unwrap();
                let _broker = Broker::start(&sequencer.log(), &address, &settings).unwrap();
                own_end
                    .write_all(&[1])
                    .and_then(|()| own_end.read_exact(&mut [0]))
                    .unwrap();
                fork_with(own_end, |mut socket| {
                    let mut byte = [0];
                    while socket.read_exact(&mut byte).is_ok() {
                        socket.write_all(&byte).unwrap();
                    }
                });
                raise(Signal::SIGKILL).unwrap();
            });
        test_end.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        test_end.read_exact(&mut [0]).unwrap();
        let admin_socket = site.dir.join("admin.sock");
        let mut caller = UnixStream::connect(&admin_socket).unwrap();
        caller.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut peer = RawWireClient::greeted(&address, "");
        test_end.write_all(&[1]).unwrap();
        assert_eq!(
            await_child(parent),
            WaitStatus::Signaled(parent, Signal::SIGKILL, false)
        );

        assert!(peer.next().is_none());
        if let Err(error) = caller.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        wait_until("the port is free", || TcpListener::bind(&address).is_ok());
        assert!(UnixStream::connect(&admin_socket).is_err());
        // The echo shows that the orphan has been alive all along.
        test_end
            .write_all(&[1])
            .and_then(|()| test_end.read_exact(&mut [0]))
            .unwrap();
    });
}

#[test]
fn child_that_drops_an_embedded_server_and_broker_stops_neither() {
    in_own_process(|| {
        let dir = tempfile::tempdir().unwrap();
        let sequencer = Sequencer::start(&dir, &settings(&[])).unwrap();
        let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings(&[])).unwrap();
        let (sequencer, broker) = in_child((sequencer, broker), |(sequencer, broker)| {
            assert_inherited(broker.check());
            drop(broker);
            assert_inherited(sequencer.stop());
        });

        let error = Sequencer::start(&dir, &settings(&[]))
            .map(drop)
            .unwrap_err();
        assert!(error.to_string().contains("already serving"), "{error}");
        let log = Log::connect(broker.address().to_string()).unwrap();
        let mut publisher = log.publisher().open().unwrap();
        publisher
            .send(b"1")
            .and_then(|_| publisher.close())
            .unwrap();
        assert!(sequencer.log().tokens().unwrap().is_empty());
        assert_eq!(texts(&sequencer.log()), ["1"]);
    });
}

#[cfg(feature = "delegation")]
#[test]
fn child_can_neither_use_nor_halt_its_parents_delegation_member() {
    use crate::delegation::{TestAccount, builder, next_end, roster};
    in_own_process(|| {
        let site = TestServer::serving(&[]);
        let log = site.log();
        let dir = tempfile::tempdir().unwrap();
        let roster = roster(&log, &["a"]);
        let member = builder(&log, "a", &roster)
            .open(&dir, TestAccount::default())
            .unwrap();
        let member = in_child(member, |inherited| assert_inherited(inherited.submit("1")));

        let twin = builder(&log, "a", &roster)
            .listen("127.0.0.1:0")
            .open(&dir, TestAccount::default());
        assert!(twin.is_err(), "the directory is no longer locked");
        member.submit("2").unwrap();
        assert_eq!(next_end(&member).intent, b"2");
    });
}

#[test]
fn flood_is_delivered_without_a_flush_after_the_program_has_lost_membarrier() {
    in_own_process(|| {
        let server = EmbeddedSequencer::start(&[]);
        let mut publisher = server.log.publisher().open().unwrap();
        let filter = SeccompFilter::new(
            [(libc::SYS_membarrier, Vec::new())].into(),
            SeccompAction::Allow,
            SeccompAction::Errno(libc::EPERM as u32),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
        const RECORDS: u64 = 400_000;
        for number in 0..RECORDS {
            publisher.send(&number.to_le_bytes()).unwrap();
            if number == RECORDS - 10_000 {
                seccompiler::apply_filter_all_threads(&filter).unwrap();
            }
        }
        let reader = server.log.reader().follow().open().unwrap();
        let records = reader
            .take(RECORDS as usize)
            .map(|record| record.unwrap().data);
        assert!(records.eq((0..RECORDS).map(|number| number.to_le_bytes().to_vec())));
    });
}

#[test]
fn client_that_writes_to_a_closed_connection_gets_no_sigpipe() {
    in_own_process(|| {
        // SAFETY: this installs no handler. The default action is what a C program has.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = HostPort::parse(&listener.local_addr().unwrap().to_string()).unwrap();
        let network = TcpNetwork {
            addresses: [address].into(),
            tls: None,
        };
        let mut socket = network.dialer().unwrap().dial(0).unwrap();
        wait_until("the socket is connected", || socket.write(b"x").is_ok());
        drop(listener.accept().unwrap());
        wait_until("the write fails", || {
            let written = socket.write_vectored(&[IoSlice::new(b"x")]);
            written.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe)
        });
    });
}
