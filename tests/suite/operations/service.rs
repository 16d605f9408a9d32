//! The files in `tuning/systemd`, and what a service tells systemd.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use embarcadero_test_skip::skip;

use crate::support::TEST_TIMEOUT;
use crate::support::network::private_address;
use crate::support::process::{ChildProcess, TestServer, command};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tuning/systemd");

#[test]
fn server_notifies_an_abstract_socket() {
    let mut site = TestServer::new();
    let name = site.dir.display().to_string();
    let systemd = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    systemd.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    site.serve_with(
        site.serve_command(&[])
            .env("NOTIFY_SOCKET", format!("@{name}")),
    );
    let mut message = [0; 256];
    systemd.recv(&mut message).unwrap();
    assert!(message.starts_with(b"READY=1\n"));
}

#[test]
fn shipped_settings_require_a_token_and_the_first_is_made_through_the_directory() {
    let mut site = TestServer::new();
    let address = private_address();
    let mut serve = site.serve_command(&["profile=shared"]);
    serve.args([
        "--config",
        &format!("{SHIPPED}/embarcadero.toml"),
        "--listen",
        &address,
    ]);
    site.serve_with(&mut serve);
    let second_address = private_address();
    let second = site.start(&["broker", "--listen", &second_address]);
    crate::support::wait_until("the broker serves", || second.stderr().contains("serving"));

    let token = site.run(&["token", "create", "ops", "--admin"]).text();
    for address in [address, second_address] {
        let mut status = command(&["status", "--brokers", &address]);
        ChildProcess::start(&mut status)
            .wait()
            .fails(1, &["UNAUTHENTICATED"]);
        ChildProcess::start(status.env("EMBARCADERO_TOKEN", &token))
            .wait()
            .ok();
    }
}

#[test]
fn broker_unit_listens_on_the_address_that_names_its_instance() {
    let unit = fs::read_to_string(format!("{SHIPPED}/embarcadero-broker@.service")).unwrap();
    let line = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/bin/sh -c '"))
        .unwrap();
    let script = line.strip_suffix("' %I").unwrap().replace("$$", "$");
    let script = script.replace("/usr/local/bin/embarcadero", "echo");
    for (instance, address) in [
        ("127.0.0.1:7401", "127.0.0.1:7401"),
        ("host-1.pod-a:7401", "host-1.pod-a:7401"),
        (r"host\x2d1:7401", "host-1:7401"),
        (r"\x5b::1\x5d:7401", "[::1]:7401"),
    ] {
        let Ok(unescaped) = Command::new("systemd-escape")
            .args(["--unescape", instance])
            .output()
        else {
            return skip("systemd-escape", "systemd-escape is not installed");
        };
        let unescaped = String::from_utf8(unescaped.stdout).unwrap();
        let mut shell = Command::new("sh");
        let arguments = ChildProcess::start(shell.args(["-c", &script, unescaped.trim()]))
            .wait()
            .text();
        assert!(
            arguments.ends_with(&format!(" --listen {address}\n")),
            "{arguments}"
        );
    }
}
