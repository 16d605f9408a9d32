//! `kcat`, `confluent-kafka` and `kafka-python`, with their default settings. The scripts in
//! `tests/kafka` drive the Python clients.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use embarcadero_test_skip::skip;
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::records::Compression;
use rcgen::generate_simple_self_signed;

use super::KafkaServer;
use super::wire_client::{KafkaClient, encode_batch, fetch_request, numbered, offsets_in};
use crate::support::cluster::ClusterProcesses;
use crate::support::committee::CommitteeProcesses;
use crate::support::network::private_address;
use crate::support::process::{ChildProcess, TestServer};
use crate::support::{numbers, wait_until};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const LARGE_BATCHES: &str = "region.size=64MiB";

/// The command that runs a script, with the Python that `.ci/run` has set up or else the system's.
fn script(name: &str, address: &str) -> Option<Command> {
    let of_ci = format!("{ROOT}/target/python-tools/bin/python");
    let python = if Path::new(&of_ci).exists() {
        &of_ci
    } else {
        "python3"
    };
    let probe = Command::new(python)
        .args(["-c", "import confluent_kafka, kafka"])
        .output();
    if !probe.is_ok_and(|it| it.status.success()) {
        skip("kafka-clients", "pip install confluent-kafka kafka-python");
        return None;
    }
    let mut command = Command::new(python);
    command
        .args(["-B", &format!("{ROOT}/tests/kafka/{name}.py"), address])
        .stdin(Stdio::piped());
    Some(command)
}

fn has_kcat() -> bool {
    let is_found = Command::new("kcat").arg("-V").output().is_ok();
    if !is_found {
        skip("kcat", "it is not installed");
    }
    is_found
}

#[track_caller]
fn kcat(server: &KafkaServer, arguments: &str, input: &str) -> String {
    let mut command = Command::new("kcat");
    command
        .args(["-b", &server.address])
        .args(arguments.split(' '))
        .stdin(Stdio::piped());
    let mut process = ChildProcess::start(&mut command);
    process.stdin().write_all(input.as_bytes()).unwrap();
    process.wait().text()
}

#[test]
fn kcat_produces_with_each_codec_and_consumes_to_an_erased_end() {
    if !has_kcat() {
        return;
    }
    let server = KafkaServer::start(&["kafka.auto_create=true"]);
    for (index, codec) in (0..).zip(["none", "gzip", "snappy", "lz4", "zstd"]) {
        let lines = numbers(100 * index..100 * index + 100).join("\n");
        kcat(&server, &format!("-P -t t -z {codec}"), &lines);
    }
    assert_eq!(
        Vec::from_iter(server.run("read --stream t").lines()),
        numbers(0..500)
    );
    server.run("stream erase t 499 500");
    for mode in ["-C -t t -e", "-G g -X auto.offset.reset=earliest -e t"] {
        assert_eq!(
            Vec::from_iter(kcat(&server, mode, "").lines()),
            numbers(0..498)
        );
    }
}

#[test]
fn kcat_authenticates_over_tls() {
    if !has_kcat() {
        return;
    }
    let site = TestServer::new();
    let address = private_address();
    let (host, _) = address.split_once(':').unwrap();
    let issued = generate_simple_self_signed([host.into()]).unwrap();
    let [certificate, key] = [issued.cert.pem(), issued.signing_key.serialize_pem()]
        .map(|pem| site.file(pem.as_bytes()));
    let tls = [
        format!("tls.cert={}", certificate.display()),
        format!("tls.key={}", key.display()),
    ];
    let server = KafkaServer::start_on(
        site,
        address,
        &[&tls[0], &tls[1], "auth.required=true", LARGE_BATCHES],
    );
    let secret = server.run("token create app");
    let login = format!(
        "-X security.protocol=SASL_SSL -X sasl.mechanism=PLAIN -X sasl.username=app -X sasl.password={} -X ssl.ca.location={}",
        secret.trim(),
        certificate.display()
    );
    let large = "x".repeat(200_000) + "\n";
    kcat(&server, &format!("{login} -P -t default"), &large.repeat(5));
    assert!(kcat(&server, &format!("{login} -C -t default -e"), "") == large.repeat(5));
}

#[test]
fn confluent_kafka_works_with_its_defaults() {
    let server = KafkaServer::start(&[LARGE_BATCHES]);
    if let Some(mut command) = script("with_confluent_kafka", &server.address) {
        ChildProcess::start(&mut command).wait().ok();
    }
}

#[test]
fn kafka_python_works_with_its_defaults() {
    let server = KafkaServer::start(&[LARGE_BATCHES]);
    server.run("stream create erased");
    server
        .site
        .start_with_input(&["publish", "--stream", "erased"], b"a\nb\nc\n")
        .wait()
        .ok();
    server.run("stream erase erased 2 3");
    if let Some(mut command) = script("with_kafka_python", &server.address) {
        ChildProcess::start(&mut command).wait().ok();
    }
}

/// Runs `failover.py` while `fail` makes the log fail over this many times. Each failure waits
/// until the producer and the consumers have got over the last one.
fn run_through_failovers(address: &str, count: usize, mut fail: impl FnMut()) {
    let Some(mut command) = script("failover", address) else {
        return;
    };
    let mut clients = ChildProcess::start(&mut command);
    let mut input = clients.stdin();
    for round in 0..=count {
        // The script answers each line once records that it has sent since then have been consumed.
        writeln!(input).unwrap();
        wait_until("the clients make progress", || {
            assert!(!clients.has_ended(), "{}", clients.stderr());
            clients.stdout_len() > round
        });
        if round < count {
            fail();
        }
    }
    drop(input);
    clients.wait().ok();
}

#[test]
fn members_that_survive_their_leader_keep_their_kafka_connections() {
    let mut cluster = ClusterProcesses::new(3, &[]);
    let addresses = [(); 3].map(|()| private_address());
    for (member, address) in addresses.iter().enumerate() {
        cluster.start_with(member, &["--kafka", address]);
    }
    let leader = cluster.settle();
    cluster.run(&["stream", "create", "t"]).ok();
    let mut clients = addresses.each_ref().map(|it| KafkaClient::connect(it));
    let fetch = |client: &mut KafkaClient| {
        let response = client.ask(&fetch_request("t", 0, 1000).with_max_wait_ms(5000), 11);
        offsets_in(&response.responses[0].partitions[0])
    };
    let batch = || encode_batch(&numbered(0, 1), Compression::None);
    assert_eq!(clients[leader].produce_batch("t", batch()), Ok(0));
    assert_eq!(fetch(&mut clients[leader]), [0]);
    let count_topics = |client: &mut KafkaClient| {
        let request = MetadataRequest::default().with_topics(None);
        client.ask(&request, 1).topics.len()
    };
    let topics = clients.each_mut().map(count_topics);

    cluster.kill(leader);
    let next = cluster.settle();
    assert_eq!(clients[next].produce_batch("t", batch()), Ok(1));
    assert_eq!(fetch(&mut clients[next]), [0, 1]);
    for member in (0..3).filter(|&member| member != leader) {
        assert_eq!(count_topics(&mut clients[member]), topics[member]);
    }
}

#[test]
fn idempotent_producer_and_group_go_through_twenty_kills_of_the_clusters_leader() {
    let mut cluster = ClusterProcesses::new(3, &["cluster.election_timeout=250ms"]);
    let addresses = [(); 3].map(|()| private_address());
    for (member, address) in addresses.iter().enumerate() {
        cluster.start_with(member, &["--kafka", address]);
    }
    cluster.settle();
    run_through_failovers(&addresses[0], 20, || {
        let leader = cluster.settle();
        cluster.kill(leader);
        cluster.settle();
        cluster.start_with(leader, &["--kafka", &addresses[leader]]);
    });
    cluster.stop_and_compare();
}

#[test]
fn idempotent_producer_and_group_go_through_a_committees_takeovers() {
    let mut committee = CommitteeProcesses::new(&[]);
    let addresses = [(); 3].map(|()| private_address());
    for (member, address) in addresses.iter().enumerate() {
        committee.start(member, &["--kafka", address]);
    }
    committee.settle();
    run_through_failovers(&addresses[0], 3, || {
        let active = committee.settle();
        committee.kill(active);
        committee.settle();
        committee.start(active, &["--kafka", &addresses[active]]);
    });
}
