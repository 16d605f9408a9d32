//! Tokens, members, prefixes and rates apply to Kafka's clients as they do to native ones.

use std::io::Write;
use std::time::{Duration, Instant};

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::{
    CreatePartitionsRequest, DeleteTopicsRequest, ListGroupsRequest, MetadataRequest,
};
use kafka_protocol::records::{Compression, Record};

use super::KafkaServer;
use super::requests::{
    commit_request, committed, committed_request, create_request, metadata_request,
};
use super::wire_client::{
    KafkaClient, encode_batch, encode_request, fetch_request, numbered, offsets_in,
    produce_request, text,
};
use crate::support::counter;
use crate::support::process::TestServer;

const TOKENS: &str = "auth.required=true";
const UNKNOWN_TOPIC: i16 = 3;
const NOT_AUTHORIZED: i16 = 29;
const INVALID_PARTITIONS: i16 = 37;
const AUTHENTICATION_FAILED: i16 = 58;

/// Creates a token with these flags, and connects with it.
fn client_with(server: &KafkaServer, name: &str, flags: &str) -> KafkaClient {
    let secret = server.run(format!("token create {name} {flags}").trim_end());
    let mut client = server.client();
    assert_eq!(client.authenticate(name, secret.trim()), 0);
    client
}

fn topics(client: &mut KafkaClient) -> Vec<String> {
    let response = client.ask(&MetadataRequest::default().with_topics(None), 8);
    response
        .topics
        .iter()
        .map(|it| it.name.as_deref().unwrap().to_string())
        .collect()
}

#[test]
fn listener_beyond_loopback_needs_tls_and_tokens() {
    TestServer::new()
        .run(&["serve", "--kafka", "0.0.0.0:0"])
        .fails(1, &["not a loopback address", "TLS"]);
}

#[test]
fn only_a_tokens_name_and_secret_get_in_and_a_revocation_ends_a_waiting_fetch() {
    let server = KafkaServer::start(&[TOKENS]);
    let secret = server.run("token create app");
    let mut anonymous = server.client();
    anonymous.send(&metadata_request("default"), 8);
    anonymous.assert_closed();
    for (user, secret) in [("app", "wrong"), ("app", ""), ("other", secret.trim())] {
        let mut client = server.client();
        assert_eq!(client.authenticate(user, secret), AUTHENTICATION_FAILED);
        client.assert_closed();
    }

    let mut client = server.client();
    assert_eq!(client.authenticate("app", secret.trim()), 0);
    assert_eq!(client.produce("default", &numbered(0, 1)), Ok(0));
    assert!(server.run("read --json").contains("client:app"));
    assert_eq!(
        client.ask(&create_request("t", 1, &[]), 4).topics[0].error_code,
        NOT_AUTHORIZED
    );
    client.send(
        &fetch_request("default", 1, 100).with_max_wait_ms(i32::MAX),
        11,
    );
    server.run("token revoke app");
    client.assert_closed();
}

#[test]
fn private_stream_is_for_its_members_and_a_read_only_token_only_consumes() {
    let server = KafkaServer::start(&[]);
    server.run("stream create secret --private");
    let mut member = client_with(&server, "member", "");
    let mut viewer = client_with(&server, "viewer", "--read-only");
    server.run("stream grant secret client:member");
    server.run("stream grant secret client:viewer");
    assert_eq!(member.produce("secret", &numbered(0, 2)), Ok(0));
    assert_eq!(
        viewer.produce("secret", &numbered(0, 1)),
        Err(NOT_AUTHORIZED)
    );
    assert_eq!(offsets_in(&viewer.fetch("secret", 0, 1000)), [0, 1]);
    assert_eq!(
        viewer.ask(&commit_request("g", "secret", 2), 7).topics[0].partitions[0].error_code,
        0
    );

    // The listener has the member's second record in its buffer when the revocation comes.
    assert_eq!(offsets_in(&member.fetch("secret", 0, 1)), [0]);
    server.run("stream revoke secret client:member");
    for mut client in [member, server.client()] {
        assert_eq!(topics(&mut client), ["default"]);
        assert_eq!(
            client.produce("secret", &numbered(0, 1)),
            Err(NOT_AUTHORIZED)
        );
        assert_eq!(client.fetch("secret", 2, 1000).error_code, NOT_AUTHORIZED);
        assert_eq!(
            client.ask(&commit_request("g", "secret", 1), 7).topics[0].partitions[0].error_code,
            NOT_AUTHORIZED
        );
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("secret")]);
        assert_eq!(
            client.ask(&delete, 3).responses[0].error_code,
            NOT_AUTHORIZED
        );
    }
}

#[test]
fn tenant_learns_nothing_of_another_tenants_topics_and_groups() {
    let server = KafkaServer::start(&[TOKENS, "kafka.auto_create=true"]);
    let mut acme = client_with(&server, "acme", "--prefix acme.");
    let mut globex = client_with(&server, "globex", "--prefix globex.");
    assert_eq!(
        acme.ask(&metadata_request("acme.orders"), 8).topics[0].error_code,
        0
    );
    assert_eq!(acme.produce("acme.orders", &numbered(0, 1)), Ok(0));
    assert_eq!(
        acme.ask(&commit_request("g", "acme.orders", 1), 7).topics[0].partitions[0].error_code,
        0
    );
    assert_eq!(topics(&mut acme), ["acme.orders"]);

    assert!(topics(&mut globex).is_empty());
    assert!(
        globex
            .ask(&ListGroupsRequest::default(), 2)
            .groups
            .is_empty()
    );
    for topic in ["acme.orders", "acme.absent", "default"] {
        assert_eq!(
            globex.ask(&metadata_request(topic), 8).topics[0].error_code,
            NOT_AUTHORIZED
        );
        assert_eq!(
            globex.ask(&create_request(topic, 1, &[]), 4).topics[0].error_code,
            NOT_AUTHORIZED
        );
        assert_eq!(globex.produce(topic, &numbered(0, 1)), Err(UNKNOWN_TOPIC));
        assert_eq!(globex.fetch(topic, 0, 1000).error_code, UNKNOWN_TOPIC);
        assert_eq!(
            committed(globex.ask(&committed_request("g", topic), 5)).0,
            -1
        );
    }
}

#[test]
fn rate_counts_decompressed_bytes_in_each_direction_and_drops_nothing() {
    let server = KafkaServer::start(&[]);
    let mut client = client_with(&server, "slow", "--rate 1MB");
    let record = Record {
        value: Some(vec![0; 200_000].into()),
        ..numbered(0, 1).remove(0)
    };
    let batch = encode_batch(&[record], Compression::Zstd);
    // Of the 1.2 s that the records take at the rate, a token saves up 0.2 s, and the last go early.
    let since = Instant::now();
    for offset in 0..6 {
        assert_eq!(client.produce_batch("default", batch.clone()), Ok(offset));
    }
    assert!(since.elapsed() > Duration::from_millis(700));
    let since = Instant::now();
    let mut offsets = Vec::new();
    while offsets.len() < 6 {
        offsets.extend(offsets_in(&client.fetch(
            "default",
            offsets.len() as i64,
            1 << 20,
        )));
    }
    assert!(since.elapsed() > Duration::from_millis(500));
    assert_eq!(offsets, [0, 1, 2, 3, 4, 5]);
}

/// Returns the error code.
fn grow_topic(client: &mut KafkaClient, topic: &str, partitions: i32) -> i16 {
    let topic = CreatePartitionsTopic::default()
        .with_name(text(topic))
        .with_count(partitions)
        .with_assignments(None);
    let request = CreatePartitionsRequest::default().with_topics(vec![topic]);
    client.ask(&request, 1).results[0].error_code
}

#[test]
fn no_partition_of_a_topic_is_a_stream_of_another_tenant() {
    let server = KafkaServer::start(&[]);
    let admin = &mut client_with(&server, "root", "--admin");
    let create = |admin: &mut KafkaClient, topic, partitions| {
        admin.ask(&create_request(topic, partitions, &[]), 4).topics[0].error_code
    };
    assert_eq!(create(admin, "globex", 2), 0);
    server
        .site
        .run(&["token", "create", "globex", "--prefix", "globex/"])
        .fails(1, &["would split the Kafka topic"]);

    server.run("token create acme --prefix acme/");
    assert_eq!(create(admin, "acme", 2), INVALID_PARTITIONS);
    server.run("stream create acme/1 --private");
    assert_eq!(create(admin, "acme", 1), 0);
    server.run("token revoke acme");
    assert_eq!(grow_topic(admin, "acme", 3), INVALID_PARTITIONS);
    for request in [
        metadata_request("acme"),
        MetadataRequest::default().with_topics(None),
    ] {
        assert_eq!(admin.ask(&request, 8).topics[0].partitions.len(), 1);
    }
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("acme")]);
    assert_eq!(admin.ask(&delete, 3).responses[0].error_code, 0);
    assert!(server.run("stream list").contains("acme/1"));
}

#[test]
fn new_partitions_of_a_private_topic_have_its_members() {
    let server = KafkaServer::start(&[]);
    server.run("stream create t --private");
    server.run("stream grant t client:writer");
    server.run("stream grant t client:reader --read-only");
    assert_eq!(
        grow_topic(&mut client_with(&server, "root", "--admin"), "t", 3),
        0
    );
    assert_eq!(
        server.run("stream members t/2"),
        server.run("stream members t")
    );
}

#[test]
fn request_that_may_have_been_given_up_while_it_waited_for_the_rate_is_not_appended() {
    let server = KafkaServer::start(&[]);
    let secret = server.run("token create slow --rate 50KB");
    let record = Record {
        value: Some(vec![0; 75_000].into()),
        ..numbered(0, 1).remove(0)
    };
    let request = produce_request("default", encode_batch(&[record], Compression::Zstd));
    let send = |count, timeout| {
        let mut client = server.client();
        assert_eq!(client.authenticate("slow", secret.trim()), 0);
        let frame = encode_request(&request.clone().with_timeout_ms(timeout), 8);
        let frame = [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat();
        client.0.write_all(&frame.repeat(count)).unwrap();
        client
    };
    // The log has exactly the batches whose responses the client gets before the close.
    let mut impatient = send(10, 100);
    let mut acknowledged = 0;
    while impatient.0.peek(&mut [0]).unwrap() > 0 {
        assert_eq!(impatient.receive_produced(), Ok(acknowledged));
        acknowledged += 1;
    }
    assert!((1..10).contains(&acknowledged));
    assert_eq!(counter(&server.site.log(), "records"), acknowledged as u64);

    let mut patient = send(1, i32::MAX);
    assert_eq!(patient.receive_produced(), Ok(acknowledged));
}

#[test]
fn commits_count_against_the_rate_of_a_read_only_token() {
    let server = KafkaServer::start(&[]);
    let mut client = client_with(&server, "slow", "--read-only --rate 10KB");
    let mut request = commit_request("g", "default", 0);
    request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4000)));
    let since = Instant::now();
    for _ in 0..4 {
        assert_eq!(
            client.ask(&request, 7).topics[0].partitions[0].error_code,
            0
        );
    }
    assert!(since.elapsed() > Duration::from_millis(900));
}

#[test]
fn producer_that_is_ahead_of_its_rate_is_asked_to_pause() {
    let server = KafkaServer::start(&[]);
    let mut client = client_with(&server, "slow", "--rate 1KB");
    let record = Record {
        value: Some(vec![0; 200_000].into()),
        ..numbered(0, 1).remove(0)
    };
    let request = produce_request("default", encode_batch(&[record], Compression::None));
    assert!((100_000..201_000).contains(&client.ask(&request, 9).throttle_time_ms));
}
