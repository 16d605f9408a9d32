//! The command line through brokers.

use std::net::TcpListener;
use std::process::Command;

use embarcadero_test_skip::skip;
use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::support::network::{ServerWithBrokers, client, on_both_backends, private_address};
use crate::support::process::{ChildProcess, TestServer, command, lines, split_lines};
use crate::support::{NO_JOURNAL, wait_until};

on_both_backends!(
    every_command_with_a_target_works_through_brokers,
    reliable_reader_misses_nothing_with_the_journal_off
);

fn every_command_with_a_target_works_through_brokers(backend: &str) {
    let cluster = ServerWithBrokers::start(2, &[backend]);
    let text = lines("a", 5000, 300);
    let (start, _) = split_lines(&text, 2000);
    cluster
        .run_with_input(&["publish", "--client=importer"], start)
        .ok();
    let resumed = cluster
        .run_with_input(
            &["publish", "--client=importer", "--resume", "--json"],
            &text,
        )
        .json();
    assert_eq!(
        resumed,
        [
            json!({"records": 3000, "first_seq": 2001, "last_seq": 5000, "deduplicated": false, "skipped": 2000})
        ]
    );
    cluster
        .run_with_input(
            &["publish", "--whole", "--order=2", "--ack=ordered"],
            b"\xFF\r\n\0",
        )
        .ok();

    let starts: [&[&str]; 7] = [
        &[],
        &["--from=4321"],
        &["--last=7"],
        &["--last=0"],
        &["--since=1h"],
        &["--all", "--from=6", "--count=9"],
        &["--events", "--level=ordered"],
    ];
    for start in starts {
        let arguments = [&["read", "--json"], start].concat();
        assert!(
            cluster.run(&arguments).ok() == cluster.site.run(&arguments).ok(),
            "{start:?}"
        );
    }
    let parts = [0, 1].map(|_| {
        cluster
            .run(&["read", "--cursor=billing", "--count=1000"])
            .ok()
    });
    assert_eq!(parts.concat(), start);
    cluster.run(&["cursor", "set", "audit", "7"]).ok();
    for list in [
        &["cursor", "list"][..],
        &["client", "list"],
        &["client", "show", "importer"],
        &["status"],
    ] {
        assert_eq!(cluster.run(list).text(), cluster.site.run(list).text());
        let arguments = [list, &["--json"]].concat();
        assert_eq!(
            cluster.run(&arguments).json(),
            cluster.site.run(&arguments).json()
        );
    }
    assert!(
        cluster
            .run(&["config"])
            .text()
            .contains("region.lanes = 12")
    );
    cluster
        .run(&["client", "skip", "importer"])
        .fails(1, &["only Order 4"]);
    for (thing, verb, name, code) in [
        ("client", "delete", "importer", "UNKNOWN_CLIENT"),
        ("cursor", "delete", "audit", "UNKNOWN_CURSOR"),
    ] {
        cluster.run(&[thing, verb, name]).ok();
        cluster.run(&[thing, verb, name]).fails(1, &[code]);
    }
}

fn reliable_reader_misses_nothing_with_the_journal_off(backend: &str) {
    let cluster = ServerWithBrokers::start(1, &[backend, NO_JOURNAL]);
    let text = lines("a", 100_000, 400);
    let reader = cluster.client(&["read", "--follow", "--reliable", "--from=1"]);
    wait_until("the reader is attached", || {
        cluster.site.status("/reliable_readers") == 1
    });
    cluster.run_with_input(&["publish"], &text).ok();
    wait_until("it has it all", || reader.stdout_len() >= text.len());
    assert!(reader.stdout() == text);
    cluster.run(&["read", "--from=1"]).fails(1, &["TRIMMED"]);
    cluster
        .run_with_input(&["publish", "--ack=durable"], b"x")
        .fails(1, &["no journal"]);
    drop(reader);
    wait_until("its hold has ended", || {
        cluster.site.status("/reliable_readers") == 0
    });
}

#[test]
fn reliable_reader_saves_its_cursor_while_it_holds_publishers_back() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let text = lines("a", 200_000, 400);
    let mut reader = cluster
        .log()
        .reader()
        .cursor("slow")
        .follow()
        .reliable()
        .open()
        .unwrap();
    let mut publisher = cluster.client(&["publish", cluster.site.file(&text).to_str().unwrap()]);
    for _ in 0..20 {
        let record = reader.nth(9_999).unwrap().unwrap();
        reader.save_cursor(record.stream_seq).unwrap();
    }
    publisher.wait().ok();
    assert_eq!(cluster.log().cursors().unwrap()[0].position.0, 200_000);
}

/// Returns the listening ports that a server has reported in its log output.
fn ports(log: &str) -> Vec<&str> {
    let addresses = log
        .lines()
        .filter_map(|line| line.split("listening on ").nth(1)?.split(' ').next());
    addresses
        .map(|address| address.rsplit(':').next().unwrap())
        .collect()
}

#[test]
fn serve_runs_a_broker_for_each_address_by_name_or_number() {
    let mut site = TestServer::new();
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    let hosts = ["localhost", if has_ipv6 { "[::1]" } else { "127.0.0.1" }];
    if !has_ipv6 {
        skip("ipv6", "this host has no IPv6 loopback address");
    }
    site.serve_with(
        site.serve_command(&[])
            .args(hosts.map(|host| format!("--listen={host}:0"))),
    );
    let log = site.server().stderr();
    let addresses = [
        format!("{}:{}", hosts[0], ports(&log)[0]),
        format!("{}:{}", hosts[1], ports(&log).last().unwrap()),
    ];
    client(
        &addresses[0],
        &["publish", site.file(b"hello\n").to_str().unwrap()],
    )
    .wait()
    .ok();
    assert_eq!(
        ChildProcess::start(command(&["read"]).env("EMBARCADERO_BROKERS", &addresses[1]))
            .wait()
            .text(),
        "hello\n"
    );
    assert_eq!(site.status("/region/lanes_in_use"), 2);
    site.stop();
}

#[test]
fn commands_fail_at_once_and_say_why_when_nothing_is_serving() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let nowhere = private_address();
    let somewhere = cluster.broker_list();
    client(&format!("{nowhere},{somewhere}"), &["status"])
        .wait()
        .ok();
    cluster.site.server = None;
    for verb in ["publish", "read", "status"] {
        client(&format!("{nowhere},{somewhere}"), &[verb])
            .wait()
            .fails(
                1,
                &[
                    "NO_SERVER",
                    &format!("{nowhere}: nothing listens"),
                    "no server is serving",
                ],
            );
    }
    for address in ["localhost", "::1:7400", "a b:1", "localhost:65536", ","] {
        client(address, &["status"]).wait().fails(1, &["HOST:PORT"]);
    }
    cluster
        .site
        .run(&["status", "--brokers", &somewhere])
        .fails(2, &["either --dir or --brokers"]);
    cluster.site.run(&["broker"]).fails(2, &["--listen"]);
    ChildProcess::start(
        cluster
            .site
            .serve_command(&[])
            .args(["--listen", &somewhere]),
    )
    .wait()
    .fails(1, &["cannot listen on", "in use"]);
}

#[test]
fn broker_waits_for_its_server_and_stops_on_sigterm() {
    let mut site = TestServer::new();
    let address = private_address();
    std::fs::create_dir(&site.dir).unwrap();
    let mut broker = site.start(&["broker", "--listen", &address]);
    wait_until("it waits", || {
        broker.stderr().contains("waiting for a server")
    });
    site.serve(&["region.lanes=1"]);
    wait_until("it serves", || broker.stderr().contains("serving"));
    site.run(&["broker", "--listen", &private_address()])
        .fails(1, &["NO_FREE_LANE"]);
    client(&address, &["status"]).wait().ok();
    broker.signal(SIGTERM);
    broker.wait().ok();
    assert_eq!(site.status("/region/lanes_in_use"), 0);
}

#[test]
fn python_client_agrees_with_ours_and_outlives_a_broker() {
    if Command::new("python3").arg("--version").output().is_err() {
        return skip("python3", "python3 is not installed");
    }
    let mut cluster = ServerWithBrokers::start(2, &["auth.required=true"]);
    let text = lines("é", 3000, 200);
    let token = cluster.site.run(&["token", "create", "script"]).text();
    let list = cluster.broker_list();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/client.py");
    let python = |arguments: &[&str]| {
        let mut python = Command::new("python3");
        python
            .arg(script)
            .args(arguments)
            .args(["--brokers", &list])
            .env("EMBARCADERO_TOKEN", token.trim());
        ChildProcess::start(python.stdin(std::process::Stdio::piped()))
    };
    let follower = python(&["read", "--follow"]);
    let mut publisher = python(&["publish", "--client", "python"]);
    let (first, second) = split_lines(&text, 1500);
    let mut input = publisher.stdin();
    std::io::Write::write_all(&mut input, first).unwrap();
    wait_until("some have come back", || follower.stdout_len() > 0);
    cluster.kill(0);
    std::io::Write::write_all(&mut input, second).unwrap();
    drop(input);
    assert_eq!(publisher.wait().json(), [json!({"records": 3000})]);
    wait_until("the follower has it all", || {
        follower.stdout_len() >= text.len()
    });
    assert!(follower.stdout() == text && cluster.site.run(&["read"]).ok() == text);
    assert_eq!(
        cluster.site.run(&["read", "--last=1", "--json"]).json()[0]["actor"],
        "client:script"
    );
    assert_eq!(
        python(&["status"]).wait().json()[0]["counters"]["records"],
        3000
    );

    cluster
        .site
        .run(&["stream", "create", "staff", "--private"])
        .ok();
    python(&["read", "--stream=staff"])
        .wait()
        .fails(1, &["NOT_A_MEMBER"]);
    cluster
        .site
        .run(&["stream", "grant", "staff", "client:script"])
        .ok();
    let mut publisher = python(&["publish", "--stream=staff"]);
    std::io::Write::write_all(&mut publisher.stdin(), b"one\n").unwrap();
    publisher.wait().ok();
    let token = format!(
        "--token-file={}",
        cluster.site.file(token.as_bytes()).display()
    );
    cluster
        .run_with_input(
            &["publish", &token, "--stream=staff", "--key=k", "--expect=1"],
            b"two\n",
        )
        .ok();
    assert_eq!(
        python(&["read", "--stream=staff"]).wait().text(),
        "one\ntwo\n"
    );
}

#[test]
fn list_of_brokers_with_a_stranger_is_refused_and_with_an_absent_one_is_warned_of() {
    let [ours, theirs] = [(); 2].map(|()| ServerWithBrokers::start(1, &[]));
    let absent = private_address();
    client(
        &format!("{},{}", ours.broker_list(), theirs.broker_list()),
        &["read"],
    )
    .wait()
    .fails(
        1,
        &["another log", &ours.broker_list(), &theirs.broker_list()],
    );
    let read = client(&format!("{},{absent}", ours.broker_list()), &["read"]).wait();
    read.fails(0, &["warning", &absent, "nothing listens there"]);
}

#[test]
fn resuming_another_actors_run_is_refused_until_a_run_without_resume() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let resume = ["publish", "--client=c", "--resume"];
    let site = &cluster.site;
    site.start_with_input(&resume, b"1\n").wait().ok();
    for _ in 0..2 {
        cluster
            .run_with_input(&resume, b"1\n")
            .fails(1, &["cannot resume", "user:", "leave --resume out"]);
    }
    site.start_with_input(&resume, b"1\n2\n").wait().ok();
    assert_eq!(site.run(&["read"]).text(), "1\n2\n");

    // In a second stream the roles are swapped: the anonymous actor publishes first.
    site.run(&["stream", "create", "room"]).ok();
    let in_room = [&resume[..], &["--stream=room"]].concat();
    cluster.run_with_input(&in_room, b"1\n").ok();
    site.start_with_input(&in_room, b"1\n")
        .wait()
        .fails(1, &["cannot resume", "system:anonymous"]);
    assert_eq!(site.run(&["read", "--stream=room"]).text(), "1\n");

    cluster.run_with_input(&["publish", "--client=c"], b"").ok();
    cluster.run_with_input(&resume, b"3\n").ok();
    assert_eq!(site.run(&["read"]).text(), "1\n2\n3\n");
}

#[test]
fn resuming_shows_another_actors_run_only_to_an_admin() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let resume = ["publish", "--client=c", "--resume"];
    cluster.site.start_with_input(&resume, b"1\n").wait().ok();
    let resume_with_token = |creation: &[&str]| {
        let token = cluster.site.file(&cluster.site.run(creation).ok());
        let flag = format!("--token-file={}", token.display());
        cluster.run_with_input(&[&resume[..], &[&flag]].concat(), b"2\n")
    };
    resume_with_token(&["token", "create", "ops", "--admin"]).fails(1, &["cannot resume"]);
    let ordinary = resume_with_token(&["token", "create", "app"]);
    assert_eq!(
        ordinary.stderr,
        "note: nothing is skipped, since this actor has no earlier run as client \"c\" in this \
         stream\n"
    );
    ordinary.ok();
    assert_eq!(cluster.site.run(&["read"]).text(), "1\n2\n");
}
