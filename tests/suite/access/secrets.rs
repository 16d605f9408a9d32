//! Tokens and the committee's secret do not reach those who should not have them.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use embarcadero::{Brokers, ErrorCode, Log};
use embarcadero_storage::history::committee_messages::CommitteeConfig;
use embarcadero_test_skip::skip;

use super::{ListeningServer, assert_fails, await_copy, connect, contains};
use crate::support::committee::CommitteeProcesses;
use crate::support::network::{RawWireClient, private_address};
use crate::support::process::{ChildProcess, TestServer, command, lines};
use crate::support::{TEST_TIMEOUT, texts, wait_until};

/// Returns an address that is not a loopback address, but through which Linux still reaches `port`
/// on 127.0.0.1.
fn not_loopback(port: u16) -> String {
    format!("0.0.0.0:{port}")
}

#[test]
fn no_client_sends_its_token_in_clear_to_an_address_other_than_loopback() {
    let token = format!("emb_{}", "5".repeat(64));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = not_loopback(listener.local_addr().unwrap().port());
    assert_fails(connect(&address, &token), ErrorCode::Invalid);

    let copy = TestServer::new();
    let mut commands = vec![command(&["status"]), copy.command(&["follow"])];
    if Command::new("python3").arg("--version").output().is_ok() {
        let mut python = Command::new("python3");
        python.args([
            concat!(env!("CARGO_MANIFEST_DIR"), "/examples/client.py"),
            "status",
        ]);
        commands.push(python);
    } else {
        skip("python3", "the Python client is left out");
    }
    for mut command in commands {
        ChildProcess::start(
            command
                .args(["--brokers", &address])
                .env("EMBARCADERO_TOKEN", &token),
        )
        .wait()
        .fails(1, &["token in clear", "--tls-ca", "--insecure"]);
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn token_goes_in_clear_to_loopback_by_any_name_and_elsewhere_when_that_is_asked_for() {
    let mut server = ListeningServer {
        site: TestServer::new(),
        address: "127.0.0.1:0".into(),
    };
    server.serve(&[]);
    let said = server.site.server().stderr();
    let port = said
        .split("listening on 127.0.0.1:")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap();
    server.address = not_loopback(port.parse().unwrap());
    let token = server.admin_token("root");

    connect(&format!("localhost:{port}"), &token).unwrap();
    Log::connect(&server.address).unwrap();
    Log::connect(Brokers::new(&server.address).token(&token).insecure()).unwrap();
    let status = || {
        let mut status = command(&["status", "--brokers", &server.address]);
        status.env("EMBARCADERO_TOKEN", &token);
        status
    };
    ChildProcess::start(status().arg("--insecure")).wait().ok();
    ChildProcess::start(status().env("EMBARCADERO_INSECURE", "1"))
        .wait()
        .ok();
    let copy = TestServer::new();
    let mut follower = server.follow(&copy, &token, &["--insecure"]);
    await_copy(&copy, &server.site);
    follower.signal(nix::sys::signal::SIGTERM);
    follower.wait().ok();
}

/// The bytes that were sent in one direction on one connection.
type RecordedBytes = Arc<Mutex<Vec<u8>>>;

/// Forwards connections, and records what the dialer and the broker send on each connection.
fn relay(from: &str, to: String) -> Arc<Mutex<Vec<[RecordedBytes; 2]>>> {
    let listener = TcpListener::bind(from).unwrap();
    let connections = Arc::<Mutex<Vec<_>>>::default();
    let recorded = connections.clone();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&to) else {
                continue;
            };
            let pass_on = |from: &TcpStream, to: &TcpStream| {
                let mut from = from.try_clone().unwrap();
                let mut to = to.try_clone().unwrap();
                let recording = RecordedBytes::default();
                let bytes = recording.clone();
                thread::spawn(move || {
                    let mut buffer = vec![0; 64 << 10];
                    while let Ok(count @ 1..) = from.read(&mut buffer) {
                        bytes.lock().unwrap().extend_from_slice(&buffer[..count]);
                        if to.write_all(&buffer[..count]).is_err() {
                            break;
                        }
                    }
                    let _ = to.shutdown(Shutdown::Both);
                });
                recording
            };
            recorded
                .lock()
                .unwrap()
                .push([pass_on(&near, &far), pass_on(&far, &near)]);
        }
    });
    connections
}

#[test]
fn whatever_listens_on_a_members_address_learns_nothing_and_cannot_replay_what_it_saw() {
    let mut committee = CommitteeProcesses::new(&["auth.required=true"]);
    let recorded = [0, 1].map(|member| {
        let advertised = std::mem::replace(&mut committee.addresses[member], private_address());
        relay(&advertised, committee.addresses[member].clone())
    });
    committee.start_all();
    committee.members[0].publish(&lines("confidential", 20_000, 200));
    committee.members[2].stop();
    committee.lose_region();
    fs::remove_dir_all(&committee.members[2].dir).unwrap();
    committee.start_all();
    assert_eq!(texts(&committee.members[2].log()).len(), 20_000);

    let region = committee.members[0].log().region().unwrap();
    let secret = CommitteeConfig::of(&region.committee().unwrap())
        .unwrap()
        .secret;
    let mut connections = Vec::new();
    for (member, recorded) in recorded.iter().enumerate() {
        for ways in recorded.lock().unwrap().iter() {
            connections.push((member, ways.each_ref().map(|it| it.lock().unwrap().clone())));
        }
    }
    for bytes in connections.iter().flat_map(|(_, ways)| ways) {
        assert!(!contains(bytes, &secret[4..]) && !contains(bytes, "confidential"));
    }
    let (member, [dialer, broker]) = connections
        .iter()
        .max_by_key(|(_, it)| it[1].len())
        .unwrap();
    assert!(
        broker.len() > 1 << 20,
        "the copy has not gone through the relay"
    );

    // The test replays the dialer's bytes. The broker hangs up after its own part of the handshake,
    // which is far shorter than a copy of the log.
    let address = &committee.addresses[*member];
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let (opening, rest) = dialer.split_at(9);
    socket.write_all(opening).unwrap();
    socket.peek(&mut [0]).unwrap();
    socket.write_all(rest).unwrap();
    let mut answer = Vec::new();
    let _ = socket.read_to_end(&mut answer);
    assert!(answer.len() < 4096);
    let server = committee.members[*member].server();
    wait_until("the broker has said why", || {
        server.stderr().contains("TLS has failed")
    });

    let mut peer = RawWireClient::connect(address);
    peer.send(crate::support::network::hello(&secret));
    assert!(peer.final_error().contains("UNAUTHENTICATED"));
}

#[test]
fn member_of_another_committee_is_neither_served_nor_trusted() {
    let theirs = CommitteeProcesses::serving(&[]);
    theirs.members[0].publish(b"theirs");
    let mut ours = CommitteeProcesses::new(&[]);
    for member in [0, 1] {
        let advertised = std::mem::replace(&mut ours.addresses[member], private_address());
        relay(&advertised, theirs.addresses[member].clone());
    }
    ours.start_all();
    ours.members[0].publish(b"ours");
    ours.lose_region();
    fs::remove_dir_all(&ours.members[2].dir).unwrap();
    for member in 0..3 {
        ours.start(member, &[]);
    }
    ours.await_line(2, "cannot fetch");
    let said = theirs.members[0]
        .server
        .iter()
        .chain(&theirs.members[1].server)
        .map(ChildProcess::stderr);
    assert!(
        said.collect::<String>()
            .contains("does not hold this committee's secret")
    );
    assert!(!super::stores(&ours.members[2], "theirs"));
}
