//! The commands `group` and `consume`, and what the metrics show of a group.

use super::{create_group, publish_jobs};
use crate::support::network::private_address;
use crate::support::process::{ChildProcess, ProcessOutput, TestServer};
use crate::support::{http, wait_until};

fn consume(server: &TestServer, options: &[&str], command: &[&str]) -> ProcessOutput {
    let mut consume = server.command(&[&["consume", "g"], options].concat());
    ChildProcess::start(consume.arg("--").args(command)).wait()
}

#[test]
fn consume_gives_the_command_each_record_and_its_exit_status_decides() {
    let server = TestServer::serving(&[]);
    server.run(&["stream", "create", "jobs", "dead"]).ok();
    let create = [
        "group",
        "create",
        "g",
        "--stream=jobs",
        "--dead-letter=dead",
        "--max-attempts=2",
    ];
    server.run(&create).ok();
    server.run(&create).ok();
    let publish = ["publish", "--stream=jobs", "--record-key=$(key) \"1\""];
    server
        .start_with_input(&publish, b"bad\ngood\n")
        .wait()
        .ok();

    let script = r#"data=$(cat)
        echo "$data $EMBARCADERO_STREAM $EMBARCADERO_STREAM_SEQ $EMBARCADERO_ATTEMPT $EMBARCADERO_RECORD_KEY"
        [ "$data" = good ]"#;
    consume(&server, &["-n", "1"], &["no-such-program"]).fails(1, &["no-such-program"]);
    let output = consume(&server, &["-n", "3"], &["sh", "-c", script]);
    assert!(
        output.stderr.contains("attempt 2 at record 1"),
        "{}",
        output.stderr
    );
    let expected = ["bad jobs 1 1", "bad jobs 1 2", "good jobs 2 1"];
    assert_eq!(
        output.text(),
        expected.map(|it| format!("{it} $(key) \"1\"\n")).concat()
    );
    assert_eq!(server.run(&["read", "--stream=dead"]).text(), "bad\n");
    assert_eq!(consume(&server, &["--idle=100ms"], &["cat"]).text(), "");
    assert_eq!(
        server.run(&["group", "show", "g", "--json"]).json()[0]["lag"],
        0
    );

    server.run(&["group", "delete", "g"]).ok();
    consume(&server, &[], &["cat"]).fails(1, &["UNKNOWN_GROUP"]);
    assert!(server.run(&["group", "list", "--json"]).json().is_empty());
}

#[test]
fn group_with_bad_settings_is_refused_with_the_cause() {
    let server = TestServer::serving(&[]);
    create_group(&server.log(), |it| it);
    for (arguments, cause) in [
        (&["g", "--stream=out"][..], "other settings"),
        (&["h", "--stream=nothing"], "nothing"),
        (&["h", "--stream=jobs", "--dead-letter=jobs"], "own streams"),
        (&["h", "--stream=jobs", "--max-attempts=0"], "at least 1"),
        (&["h", "--stream=jobs", "--ack-wait=1ms"], "10 ms"),
        (&["h", "--stream=jobs", "--from=7"], "cannot start at 7"),
    ] {
        let output = server.run(&[&["group", "create"], arguments].concat());
        assert!(
            !output.status.success() && output.stderr.contains(cause),
            "{}",
            output.stderr
        );
    }
    assert_eq!(server.log().groups().unwrap().len(), 1);
}

#[test]
fn metrics_show_the_lag_and_the_oldest_lease() {
    let address = private_address();
    let mut server = TestServer::new();
    server.serve_with(server.serve_command(&[]).args(["--metrics", &address]));
    let log = server.log();
    create_group(&log, |it| it);
    publish_jobs(&log, 1..=7, None);
    let mut worker = log.worker("g").unwrap();
    worker.next_job().unwrap();
    let (_, metrics) = http::get(&address, "/metrics");
    let value = |name: &str| -> f64 {
        let prefix = format!("embarcadero_group_{name}{{");
        let line = metrics
            .lines()
            .find(|it| it.starts_with(&prefix))
            .expect(&metrics);
        line.rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert_eq!([value("lag_records"), value("workers")], [7.0, 1.0]);
    assert!(value("oldest_lease_seconds") > 0.0);
}

#[test]
fn idle_consumer_stops_on_a_signal_while_its_server_is_down() {
    let mut server = TestServer::serving(&[]);
    let log = server.log();
    super::create_group(&log, |it| it);
    let mut consumer = ChildProcess::start(server.command(&["consume", "g"]).args(["--", "cat"]));
    wait_until("the worker has joined", || {
        log.group("g").unwrap().workers == 1
    });
    server.stop();
    consumer.signal(nix::sys::signal::SIGTERM);
    consumer.wait().ok();
}
