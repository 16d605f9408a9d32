//! The calls of Kafka listeners. The active server has the list of the listeners and the groups'
//! coordinator, so that all listeners give the same answers.

mod groups;
mod offsets;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use embarcadero_io::SharedMutex;
use embarcadero_kafka::coordinator::Coordinator;
use embarcadero_kafka::listeners::ListenerRegistry;
use embarcadero_kafka::server_call::{ServerCall, encode_reply};
use embarcadero_kafka::topics::topic_split_by;
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::group::Base64Bytes;
use embarcadero_protocol::{Error, Result};
use embarcadero_storage::local_log::read_status;
use groups::{answer_group_calls, list_groups};
pub(super) use groups::{as_commit, serve_commits};

use super::{AdminService, streams};

/// What a server keeps in memory for the Kafka listeners.
#[derive(Default)]
pub struct KafkaState {
    listeners: SharedMutex<ListenerRegistry>,
    /// The topics that tenants' prefixes split, as they were after `tenant_changes` in some term.
    split_topics: SharedMutex<Option<(TenantsVersion, Arc<BTreeSet<String>>)>>,
    /// The `Release` in `note_tenant_change` pairs with the `Acquire` in `split_topics`.
    tenant_changes: AtomicU64,
    /// The coordinator, with the term in which it has been restored from the log.
    coordinator: SharedMutex<Option<(u64, Coordinator)>>,
}

/// A term, and the number of changes to the tenants that this server has made.
type TenantsVersion = (u64, u64);

impl KafkaState {
    pub(super) fn note_tenant_change(&self) {
        self.tenant_changes.fetch_add(1, Release);
    }
}

pub(super) fn answer(admin: &AdminService, request: &Base64Bytes) -> Result<AdminReply> {
    Ok(match ServerCall::decode(request)? {
        ServerCall::Announce(listener) => {
            let region = &admin.writer.region;
            let mut status = read_status(region);
            if let Some(cluster) = &admin.cluster {
                cluster.complete_status(&mut status);
            }
            let copies = status.members.len().max(1);
            let now = admin.clock.now().monotonic;
            encode_reply(&admin.kafka.listeners.lock().announce(
                &listener,
                region.identity(),
                copies,
                now,
            ))
        }
        ServerCall::FindStreams { names, actor } => {
            AdminReply::Streams(streams::find_many(admin, names, actor)?)
        }
        ServerCall::SplitTopics => encode_reply(&*split_topics(admin)?),
        ServerCall::ListGroups(caller) => encode_reply(&list_groups(admin, &caller)?),
        ServerCall::Group(call) => encode_reply(&answer_group_calls(admin, vec![call])?[0]),
        ServerCall::Commits(calls) => encode_reply(&answer_group_calls(admin, calls)?),
    })
}

/// The prefixes come from the table of streams, where they outlast their tokens.
fn split_topics(admin: &AdminService) -> Result<Arc<BTreeSet<String>>> {
    let version = (
        admin.pipeline()?.term,
        admin.kafka.tenant_changes.load(Acquire),
    );
    if let Some((known_for, topics)) = &*admin.kafka.split_topics.lock()
        && *known_for == version
    {
        return Ok(topics.clone());
    }
    let topics = Arc::new(streams::query_table(admin, |table, _| {
        let topics = table.tenants().values().filter_map(|it| topic_split_by(it));
        BTreeSet::from_iter(topics.map(String::from))
    })?);
    *admin.kafka.split_topics.lock() = Some((version, topics.clone()));
    Ok(topics)
}

/// Fails if a new tenant with this prefix would take partitions away from a topic.
pub(super) fn check_prefix(admin: &AdminService, prefix: &str) -> Result<()> {
    let Some(topic) = topic_split_by(prefix) else {
        return Ok(());
    };
    let names = [topic.to_owned(), format!("{topic}/1")];
    if streams::list_named(admin, &names)?.streams.len() < names.len()
        || split_topics(admin)?.contains(topic)
    {
        return Ok(());
    }
    let why = format!(
        "the prefix {prefix:?} would split the Kafka topic {topic:?}, whose partitions are the \
         streams {topic:?}, {:?} and so on",
        names[1]
    );
    Err(Error::invalid(why).with_help("choose another prefix, or delete one of those two streams"))
}
