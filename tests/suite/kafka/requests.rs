//! Every request, in each version that both the listener and the crate `kafka-protocol` have.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use embarcadero_kafka::api::Api;
use kafka_protocol::messages::alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use kafka_protocol::records::Compression;

use super::KafkaServer;
use super::wire_client::{
    KafkaClient, encode_batch, encode_request, fetch_request, numbered, offset_request, offsets_in,
    produce_request, text,
};
use crate::support::network::private_address;
use crate::support::{NO_JOURNAL, wait_until};

const TOPIC_RESOURCE: i8 = 2;
const UNSUPPORTED_VERSION: i16 = 35;
const INVALID_CONFIG: i16 = 40;
const NON_EMPTY_GROUP: i16 = 68;
const GROUP_ID_NOT_FOUND: i16 = 69;
const MEMBER_ID_REQUIRED: i16 = 79;
const UNKNOWN_TOPIC_ID: i16 = 100;

fn versions<R: Request>() -> RangeInclusive<i16> {
    let ours = Api::from_key(R::KEY).unwrap().versions();
    R::VERSIONS.min.max(*ours.start())..=*ours.end()
}

/// Asks in every version, and checks what `view` makes of each response.
#[track_caller]
fn assert_in_all_versions<R: Request, T: PartialEq + std::fmt::Debug>(
    client: &mut KafkaClient,
    request: &R,
    expected: T,
    view: impl Fn(R::Response) -> T,
) {
    for version in versions::<R>() {
        assert_eq!(
            view(client.ask(request, version)),
            expected,
            "version {version}"
        );
    }
}

pub fn metadata_request(topic: &str) -> MetadataRequest {
    let topic = MetadataRequestTopic::default().with_name(Some(text(topic)));
    MetadataRequest::default().with_topics(Some(vec![topic]))
}

pub fn create_request(
    topic: &str,
    partitions: i32,
    configs: &[(&str, &str)],
) -> CreateTopicsRequest {
    let config = |&(name, value): &(&str, &str)| {
        CreatableTopicConfig::default()
            .with_name(text(name))
            .with_value(Some(text(value)))
    };
    let topic = CreatableTopic::default()
        .with_name(text(topic))
        .with_num_partitions(partitions)
        .with_replication_factor(1)
        .with_configs(configs.iter().map(config).collect());
    CreateTopicsRequest::default().with_topics(vec![topic])
}

pub fn commit_request(group: &str, topic: &str, offset: i64) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(offset)
        .with_committed_metadata(Some(text("note")));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text(topic))
        .with_partitions(vec![partition]);
    OffsetCommitRequest::default()
        .with_group_id(text(group))
        .with_topics(vec![topic])
}

pub fn committed_request(group: &str, topic: &str) -> OffsetFetchRequest {
    let topic = OffsetFetchRequestTopic::default()
        .with_name(text(topic))
        .with_partition_indexes(vec![0]);
    OffsetFetchRequest::default()
        .with_group_id(text(group))
        .with_topics(Some(vec![topic]))
}

pub fn committed(response: OffsetFetchResponse) -> (i64, String) {
    let partition = &response.topics[0].partitions[0];
    assert_eq!((response.error_code, partition.error_code), (0, 0));
    (
        partition.committed_offset,
        partition.metadata.as_deref().unwrap().into(),
    )
}

#[test]
fn records_are_written_found_and_read_in_every_version() {
    let server = KafkaServer::start(&[]);
    let client = &mut server.client();
    let mut too_new = encode_request(&ApiVersionsRequest::default(), 4);
    too_new[3] = 99;
    client.send_frame(&too_new);
    assert_eq!(
        client.receive::<ApiVersionsRequest>(0).error_code,
        UNSUPPORTED_VERSION
    );
    assert_in_all_versions(
        client,
        &ApiVersionsRequest::default(),
        Api::ALL.len(),
        |it| it.api_keys.len(),
    );
    assert_in_all_versions(
        client,
        &metadata_request("default"),
        (server.address.clone(), true),
        |it| {
            let broker = &it.brokers[0];
            (
                format!("{}:{}", broker.host, broker.port),
                it.topics[0].partitions[0].leader_id == broker.node_id,
            )
        },
    );
    let no_transaction = InitProducerIdRequest::default().with_transactional_id(None);
    assert_in_all_versions(client, &no_transaction, true, |it| {
        it.producer_id.0 >= 0 && it.error_code == 0
    });

    let produce = produce_request("default", encode_batch(&numbered(0, 1), Compression::None));
    assert_in_all_versions(client, &produce, 0, |it| {
        it.responses[0].partition_responses[0].error_code
    });
    let end = versions::<ProduceRequest>().len() as i64;
    let fetch = fetch_request("default", 1, 1 << 20).with_max_wait_ms(i32::MAX);
    assert_in_all_versions(client, &fetch, (Vec::from_iter(1..end), end), |it| {
        let partition = &it.responses[0].partitions[0];
        (offsets_in(partition), partition.last_stable_offset)
    });
    assert_in_all_versions(client, &offset_request("default", -1), end, |it| {
        it.topics[0].partitions[0].offset
    });
    let epochs = OffsetForLeaderTopic::default()
        .with_topic(text("default"))
        .with_partitions(vec![OffsetForLeaderPartition::default()]);
    let epochs = OffsetForLeaderEpochRequest::default().with_topics(vec![epochs]);
    assert_in_all_versions(client, &epochs, end, |it| {
        it.topics[0].partitions[0].end_offset
    });
    let trim = DeleteRecordsTopic::default()
        .with_name(text("default"))
        .with_partitions(vec![DeleteRecordsPartition::default().with_offset(2)]);
    let trim = DeleteRecordsRequest::default().with_topics(vec![trim]);
    assert_in_all_versions(client, &trim, 2, |it| {
        it.topics[0].partitions[0].low_watermark
    });
    assert_eq!(client.offset_at("default", -2), 2);
}

fn config_of(client: &mut KafkaClient, name: &str, expected: &str) {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text("t"))
        .with_configuration_keys(Some(vec![text(name)]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    assert_in_all_versions(client, &request, Some(text(expected)), |mut it| {
        it.results[0].configs.remove(0).value
    });
}

#[test]
fn topics_are_created_changed_and_deleted_in_every_version() {
    let server = KafkaServer::start(&[]);
    let client = &mut server.client();
    for version in versions::<CreateTopicsRequest>() {
        let create = create_request("t", 9, &[("retention.ms", "60000")]);
        let created = client.ask(&create, version).topics.remove(0);
        assert_eq!(created.error_code, 0);
        assert!(version < 5 || created.num_partitions == 9);
        let delete = match version - 1 {
            ..6 => DeleteTopicsRequest::default().with_topic_names(vec![text("t")]),
            _ => DeleteTopicsRequest::default()
                .with_topics(vec![DeleteTopicState::default().with_name(Some(text("t")))]),
        };
        assert_eq!(client.ask(&delete, version - 1).responses[0].error_code, 0);
        assert_eq!(server.site.log().streams().unwrap().len(), 1);
    }
    let refused = client
        .ask(&create_request("t", 1, &[("segment.ms", "1")]), 4)
        .topics
        .remove(0);
    assert_eq!(refused.error_code, INVALID_CONFIG);
    assert!(refused.error_message.unwrap().contains("segment.ms"));
    assert_eq!(
        client
            .ask(&create_request("t", 2, &[("retention.ms", "60000")]), 4)
            .topics[0]
            .error_code,
        0
    );
    for version in versions::<CreatePartitionsRequest>() {
        let topic = CreatePartitionsTopic::default()
            .with_name(text("t"))
            .with_count(37 + i32::from(version))
            .with_assignments(None);
        assert_eq!(
            client
                .ask(
                    &CreatePartitionsRequest::default().with_topics(vec![topic]),
                    version
                )
                .results[0]
                .error_code,
            0
        );
    }
    assert_eq!(
        client.ask(&metadata_request("t"), 8).topics[0]
            .partitions
            .len(),
        40
    );
    assert_eq!(
        client
            .ask(&MetadataRequest::default().with_topics(None), 8)
            .topics[1]
            .partitions
            .len(),
        40
    );
    let last_settings = || server.site.log().stream("t/39").unwrap().settings;
    assert_eq!(last_settings().retain_age.unwrap().as_secs(), 60);

    // As in Kafka, retention is kept, and removes nothing, while a topic is only compacted.
    let change_policy = |client: &mut KafkaClient, operation: i8, value: &str| {
        let config = incremental_alter_configs_request::AlterableConfig::default()
            .with_name(text("cleanup.policy"))
            .with_config_operation(operation)
            .with_value(Some(text(value)));
        let resource = incremental_alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text("t"))
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        assert_eq!(
            client.ask(&request, i16::from(operation > 0)).responses[0].error_code,
            0
        );
    };
    change_policy(client, 0, "compact");
    config_of(client, "cleanup.policy", "compact");
    config_of(client, "retention.ms", "60000");
    assert_eq!(
        (last_settings().compact, last_settings().retain_age),
        (true, None)
    );
    change_policy(client, 2, "delete");
    config_of(client, "cleanup.policy", "compact,delete");
    assert_eq!(last_settings().retain_age.unwrap().as_secs(), 60);

    let config = AlterableConfig::default()
        .with_name(text("retention.bytes"))
        .with_value(Some(text("5000")));
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text("t"))
        .with_configs(vec![config]);
    let replace = AlterConfigsRequest::default().with_resources(vec![resource]);
    assert_in_all_versions(client, &replace, 0, |it| it.responses[0].error_code);
    assert_eq!(
        last_settings(),
        embarcadero::StreamSettings::default().retain_size(5000)
    );
}

/// Joins the group `g`, and returns the member's id and its generation.
fn join(client: &mut KafkaClient, version: i16) -> (StrBytes, i32) {
    // This is the size of a subscription to thousands of topics.
    let subscription = "topic".repeat(100_000);
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text("range"))
        .with_metadata(subscription.clone().into());
    let request = JoinGroupRequest::default()
        .with_group_id(text("g"))
        .with_session_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol]);
    let mut joined = client.ask(&request, version);
    if version >= 4 {
        assert_eq!(joined.error_code, MEMBER_ID_REQUIRED);
        joined = client.ask(&request.with_member_id(joined.member_id), version);
    }
    assert_eq!(joined.error_code, 0);
    assert!(joined.members[0].metadata == subscription);
    (joined.member_id, joined.generation_id)
}

fn sync(client: &mut KafkaClient, (id, generation): &(StrBytes, i32)) {
    let assignment = SyncGroupRequestAssignment::default()
        .with_member_id(id.clone())
        .with_assignment("all".into());
    let request = SyncGroupRequest::default()
        .with_group_id(text("g"))
        .with_member_id(id.clone())
        .with_generation_id(*generation)
        .with_assignments(vec![assignment]);
    assert_in_all_versions(client, &request, "all".into(), |it| it.assignment);
}

fn assert_member(client: &mut KafkaClient, (id, generation): &(StrBytes, i32)) {
    let request = HeartbeatRequest::default()
        .with_group_id(text("g"))
        .with_member_id(id.clone())
        .with_generation_id(*generation);
    assert_in_all_versions(client, &request, 0, |it| it.error_code);
}

fn assert_committed(client: &mut KafkaClient, offset: i64, metadata: &str) {
    for version in 1..8 {
        let response = client.ask(&committed_request("g", "t"), version);
        assert_eq!(committed(response), (offset, metadata.into()));
    }
    let topic = OffsetFetchRequestTopics::default()
        .with_name(text("t"))
        .with_partition_indexes(vec![0]);
    let group = OffsetFetchRequestGroup::default()
        .with_group_id(text("g"))
        .with_topics(Some(vec![topic]));
    let response = client.ask(&OffsetFetchRequest::default().with_groups(vec![group]), 8);
    assert_eq!(
        response.groups[0].topics[0].partitions[0].committed_offset,
        offset
    );
}

#[test]
fn group_is_joined_described_left_and_deleted_in_every_version() {
    let server = KafkaServer::start(&[NO_JOURNAL]);
    server.run("stream create t");
    let client = &mut server.client();
    for version in versions::<FindCoordinatorRequest>() {
        let find = FindCoordinatorRequest::default();
        let (host, port) = if version < 4 {
            let found = client.ask(&find.with_key(text("g")), version);
            (found.host, found.port)
        } else {
            let find = find.with_coordinator_keys(vec![text("g")]);
            let found = client.ask(&find, version).coordinators.remove(0);
            (found.host, found.port)
        };
        assert_eq!(format!("{host}:{port}"), server.address);
    }
    assert_committed(client, -1, "");
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![text("g")]);

    for version in versions::<JoinGroupRequest>() {
        let member = join(client, version);
        sync(client, &member);
        assert_member(client, &member);
        let commit = commit_request("g", "t", 7)
            .with_member_id(member.0.clone())
            .with_generation_id_or_member_epoch(member.1);
        assert_in_all_versions(client, &commit, 0, |it| {
            it.topics[0].partitions[0].error_code
        });
        let describe = DescribeGroupsRequest::default().with_groups(vec![text("g")]);
        assert_in_all_versions(
            client,
            &describe,
            (text("Stable"), "all".into()),
            |mut it| {
                (
                    it.groups[0].group_state.clone(),
                    it.groups[0].members.remove(0).member_assignment,
                )
            },
        );
        assert_in_all_versions(client, &delete, NON_EMPTY_GROUP, |it| {
            it.results[0].error_code
        });
        let leave = LeaveGroupRequest::default().with_group_id(text("g"));
        let leave = match version {
            ..3 => leave.with_member_id(member.0),
            _ => leave.with_members(vec![MemberIdentity::default().with_member_id(member.0)]),
        };
        assert_eq!(client.ask(&leave, version.min(4)).error_code, 0);
    }
    assert_committed(client, 7, "note");
    for (state, count) in [("empty", 1), ("Stable", 0)] {
        let list = ListGroupsRequest::default().with_states_filter(vec![text(state)]);
        assert_eq!(client.ask(&list, 4).groups.len(), count);
    }
    assert_in_all_versions(
        client,
        &ListGroupsRequest::default(),
        text("g"),
        |mut it| it.groups.remove(0).group_id,
    );
    for expected in [0, GROUP_ID_NOT_FOUND] {
        assert_eq!(client.ask(&delete, 1).results[0].error_code, expected);
    }
    assert_eq!(committed(client.ask(&committed_request("g", "t"), 5)).0, -1);
}

#[test]
fn members_and_offsets_survive_a_crash_and_are_the_same_at_every_listener() {
    let mut server = KafkaServer::start(&["region.size=256MiB"]);
    server.site.publish(b"a\nb\nc\n");
    let client = &mut server.client();
    assert_eq!(
        client.ask(&commit_request("g", "default", 2), 7).topics[0].partitions[0].error_code,
        0
    );
    let member = join(client, 5);
    sync(client, &member);
    for is_cleaned in [false, true] {
        if is_cleaned {
            server.run("clean");
        }
        server.site.lose_region();
        server.serve();
        assert_member(&mut server.client(), &member);
        assert_eq!(
            committed(server.client().ask(&committed_request("g", "default"), 5)),
            (2, "note".into())
        );
    }
    assert_eq!(server.run("read --cursor g"), "c\n");

    let address = private_address();
    let broker = server.site.start(&["broker", "--kafka", &address]);
    wait_until("the broker serves", || broker.stderr().contains("serving"));
    let other = &mut KafkaClient::connect(&address);
    assert_member(other, &member);
    assert_eq!(
        committed(other.ask(&committed_request("g", "default"), 5)),
        (3, String::new())
    );
    let brokers = |client: &mut KafkaClient| {
        let response = client.ask(&metadata_request("default"), 8);
        (
            response.brokers.len(),
            response.topics[0].partitions[0].leader_id,
        )
    };
    wait_until("both listeners name one leader", || {
        let seen = brokers(other);
        seen.0 == 2 && seen == brokers(&mut server.client())
    });
    drop(broker);
    wait_until("the dead listener is gone", || {
        brokers(&mut server.client()).0 == 1
    });
}

#[test]
fn commits_that_arrive_together_each_get_their_own_answer() {
    let server = KafkaServer::start(&[]);
    let mut clients = Vec::from_iter((0..50).map(|number| (number, server.client())));
    let topic = |number: i64| if number % 3 == 0 { "absent" } else { "default" };
    for (number, client) in &mut clients {
        client.send(
            &commit_request(&number.to_string(), topic(*number), *number),
            7,
        );
    }
    for (number, mut client) in clients {
        let error = client.receive::<OffsetCommitRequest>(7).topics[0].partitions[0].error_code;
        let stored = committed(client.ask(&committed_request(&number.to_string(), "default"), 5)).0;
        let expected = if topic(number) == "absent" {
            (3, -1)
        } else {
            (0, number)
        };
        assert_eq!((error, stored), expected);
    }
}

#[test]
fn offset_keeps_its_leader_epoch_until_it_is_deleted() {
    let server = KafkaServer::start(&[]);
    let client = &mut server.client();
    let mut commit = commit_request("g", "default", 5);
    commit.topics[0].partitions[0].committed_leader_epoch = 2;
    client.ask(&commit, 7);
    let response = client.ask(&committed_request("g", "default"), 5);
    assert_eq!(response.topics[0].partitions[0].committed_leader_epoch, 2);

    let topic = OffsetDeleteRequestTopic::default()
        .with_name(text("default"))
        .with_partitions(vec![Default::default()]);
    let delete = OffsetDeleteRequest::default()
        .with_group_id(text("g"))
        .with_topics(vec![topic]);
    assert_eq!(client.ask(&delete, 0).topics[0].partitions[0].error_code, 0);
    assert_eq!(
        committed(client.ask(&committed_request("g", "default"), 5)).0,
        -1
    );
    assert_eq!(client.ask(&delete, 0).error_code, GROUP_ID_NOT_FOUND);
}

#[test]
fn each_topic_has_an_id_of_its_own_by_which_it_can_be_deleted() {
    let server = KafkaServer::start(&[]);
    let client = &mut server.client();
    let mut ids = BTreeSet::from([Default::default()]);
    for name in ["a", "b", "a"] {
        let id = client.ask(&create_request(name, 2, &[]), 7).topics[0].topic_id;
        assert!(ids.insert(id));
        for request in [
            metadata_request(name),
            MetadataRequest::default().with_topics(None),
        ] {
            assert_eq!(client.ask(&request, 10).topics[0].topic_id, id);
        }
        let topic = DeleteTopicState::default()
            .with_name(None)
            .with_topic_id(id);
        let delete = DeleteTopicsRequest::default().with_topics(vec![topic]);
        for expected in [0, UNKNOWN_TOPIC_ID] {
            let response = client.ask(&delete, 6).responses.remove(0);
            assert_eq!((response.error_code, response.topic_id), (expected, id));
        }
    }
}
