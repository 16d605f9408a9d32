//! How the members of a cluster authenticate each other and their clients.

use embarcadero_protocol::wire::{self, ClientFrame};

use crate::support::cluster::{ClusterProcesses, state_of};
use crate::support::network::{RawWireClient, client, private_address};
use crate::support::process::{ChildProcess, TestServer};

#[test]
fn members_beyond_loopback_need_tls() {
    let server = TestServer::new();
    let address = private_address();
    let own = format!("cluster.members.a={address}");
    let mut serve = server.serve_command(&[&own, "cluster.members.b=192.0.2.1:7400"]);
    ChildProcess::start(serve.args(["--member", "a", "--listen", &address]))
        .wait()
        .fails(1, &["need TLS"]);
}

#[test]
fn members_with_tls_and_tokens_serve_only_clients_that_have_a_token() {
    let mut cluster = ClusterProcesses::new(3, &["auth.required=true"]);
    let host = cluster.addresses[0].split(':').next().unwrap().to_owned();
    let issued = rcgen::generate_simple_self_signed([host]).unwrap();
    let files = TestServer::new();
    let certificate = files.file(issued.cert.pem().as_bytes());
    let key = files.file(issued.signing_key.serialize_pem().as_bytes());
    cluster
        .settings
        .push(format!("tls.cert={}", certificate.display()));
    cluster.settings.push(format!("tls.key={}", key.display()));
    let leader = cluster.start_all();
    let follower = (leader + 1) % 3;
    let secret = cluster.members[follower]
        .run(&["token", "create", "app"])
        .text();
    let secret = files.file(secret.as_bytes());
    let secret = secret.to_str().unwrap();
    let input = files.file(b"hello\n");
    let address = cluster.addresses[follower].clone();
    let run = |arguments: &[&str]| {
        client(
            &address,
            &[arguments, &["--tls-ca", certificate.to_str().unwrap()]].concat(),
        )
        .wait()
    };
    let publish = ["publish", input.to_str().unwrap(), "--token-file", secret];
    run(&publish).ok();
    run(&publish[..2]).fails(1, &["UNAUTHENTICATED"]);
    run(&["cluster", "remove", "c", "--token-file", secret]).fails(1, &["admin"]);
    cluster.kill(leader);
    let read = run(&["read", "--json", "--token-file", secret]).json();
    assert!(
        read.len() == 1 && read[0]["actor"] == "client:app",
        "{read:?}"
    );
    cluster.members[follower]
        .run(&["token", "revoke", "app"])
        .ok();
    run(&publish).fails(1, &["UNAUTHENTICATED"]);
}

#[test]
fn process_that_takes_a_members_name_at_another_address_is_refused() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.publish(b"private\n");
    let mut impostor = ClusterProcesses::new(3, &[]);
    impostor.addresses[..2].clone_from_slice(&cluster.addresses[..2]);
    impostor.start(2);
    impostor.await_line(2, "cannot be verified as member \"c\"");
    assert!(impostor.members[2].segments().is_empty());
    assert_ne!(state_of(&cluster.members[0].status(""), 2), "down");

    let leader = cluster.settle();
    let mut relay = RawWireClient::connect(&cluster.addresses[leader]);
    relay.send(ClientFrame::Relay {
        magic: wire::MAGIC,
        key: 1,
        actor: "user:ada",
        token_hash: &[],
    });
    let error = relay.final_error();
    assert!(error.contains("\"code\""), "{error}");
}
