//! Finds the streams of topics and partitions.

use std::collections::{BTreeMap, HashMap};

use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing, unexpected_reply};
use embarcadero_protocol::{GlobalSeq, Result, StreamDescription, StreamId};

use super::RequestContext;
use crate::server_call::{ServerCall, split_into_calls};
use crate::topics::{check_topic_name, partition_of, stream_name};
use crate::{KafkaError, KafkaFailure, PartitionItem};

/// A stream as it was after the entry `as_of`, which may not be durable yet.
#[derive(Clone)]
pub struct FoundStream {
    pub row: StreamDescription,
    pub as_of: GlobalSeq,
    pub incarnation: u64,
}

fn listing_of(reply: AdminReply) -> Result<StreamListing> {
    match reply {
        AdminReply::Streams(listing) => Ok(listing),
        _ => Err(unexpected_reply()),
    }
}

/// Those of the streams that the client may know to exist, by their names.
fn find_streams(
    names: &[String],
    context: &RequestContext,
) -> Result<HashMap<String, FoundStream>> {
    let mut found = HashMap::new();
    for names in split_into_calls(names, String::len) {
        let call = ServerCall::FindStreams {
            names: names.to_vec(),
            actor: context.caller.actor.clone(),
        };
        let StreamListing {
            streams,
            as_of,
            incarnation,
            ..
        } = listing_of(context.log.call_as_listener(&call.encode())?)?;
        for row in streams {
            found.insert(
                row.name.clone(),
                FoundStream {
                    row,
                    as_of,
                    incarnation,
                },
            );
        }
    }
    Ok(found)
}

/// The stream of each partition, whether or not the client may read it.
pub(super) fn find_existing<T>(
    partitions: &[PartitionItem<T>],
    context: &RequestContext,
) -> Result<Vec<Option<FoundStream>>> {
    let names: Vec<_> = partitions
        .iter()
        .filter_map(PartitionItem::stream_name)
        .collect();
    let found = find_streams(&names, context)?;
    Ok(partitions
        .iter()
        .map(|item| found.get(&item.stream_name()?).cloned())
        .collect())
}

/// The stream of each partition, if the client may read it at this listener.
pub fn find_partitions<T>(
    partitions: &[PartitionItem<T>],
    context: &RequestContext,
) -> Result<Vec<Result<FoundStream, KafkaError>>> {
    let Some(incarnation) = context.listener.lane_incarnation else {
        return Ok(vec![Err(KafkaError::NotLeaderOrFollower); partitions.len()]);
    };
    let check = |found: Option<FoundStream>| match found {
        None => Err(KafkaError::UnknownTopicOrPartition),
        Some(found) if !found.row.allowed => Err(KafkaError::TopicAuthorizationFailed),
        Some(found) if found.incarnation != incarnation => Err(KafkaError::NotLeaderOrFollower),
        Some(found) => Ok(found),
    };
    Ok(find_existing(partitions, context)?
        .into_iter()
        .map(check)
        .collect())
}

/// The streams of each topic, in the order of the partitions. An unknown topic has none.
pub(super) fn find_topics(
    topics: &[&str],
    context: &RequestContext,
) -> Result<Vec<Vec<StreamDescription>>> {
    let mut streams = vec![Vec::new(); topics.len()];
    let mut unfinished: Vec<_> = (0..topics.len()).collect();
    let mut partitions = 0..2;
    while !unfinished.is_empty() {
        let names_of = |topic| {
            partitions
                .clone()
                .map_while(move |partition| stream_name(topic, partition))
        };
        let names: Vec<_> = unfinished
            .iter()
            .flat_map(|&index| names_of(topics[index]))
            .collect();
        let mut found = find_streams(&names, context)?;
        unfinished.retain(|&index| {
            let rows = names_of(topics[index]).map_while(|name| found.remove(&name));
            streams[index].extend(rows.map(|found| found.row));
            streams[index].len() == partitions.end as usize
        });
        partitions = partitions.end..4 * partitions.end;
    }
    if streams.iter().any(|it| it.len() > 1) {
        let split = context.split_topics()?;
        for (topic, streams) in topics.iter().zip(&mut streams) {
            if split.contains(*topic) {
                streams.truncate(1);
            }
        }
    }
    Ok(streams)
}

/// The streams of a topic that must exist.
pub(super) fn find_topic(
    topic: &str,
    context: &RequestContext,
) -> Result<Vec<StreamDescription>, KafkaFailure> {
    check_topic_name(topic)?;
    let streams = find_topics(&[topic], context)?.remove(0);
    if streams.is_empty() {
        return Err(
            KafkaError::UnknownTopicOrPartition.because(format!("there is no topic {topic:?}"))
        );
    }
    Ok(streams)
}

#[derive(Clone, Copy)]
pub(super) struct TopicSummary {
    /// The stream of partition 0.
    pub first: StreamId,
    pub partitions: usize,
}

/// The topics that the client may read.
pub(super) fn list_topics(context: &RequestContext) -> Result<BTreeMap<String, TopicSummary>> {
    let split = context.split_topics()?;
    let mut partitions = BTreeMap::<String, BTreeMap<i32, StreamId>>::new();
    for from in (0..).step_by(StreamListing::PAGE_ROWS as usize) {
        let call = AdminCall::Streams {
            from: StreamId(from),
            count: StreamListing::PAGE_ROWS,
            actor: Some(context.caller.actor.clone()),
            erased_from: None,
            with_usage: false,
        };
        let rows = listing_of(context.log.call_as_listener(&call)?)?.streams;
        for row in &rows {
            // A stream that the client may not read still counts as a partition, unless the client
            // is a tenant. Otherwise producers would disagree on the partition of a key.
            if let Some((topic, partition)) = partition_of(&row.name)
                && (row.allowed || (partition > 0 && !context.caller.is_tenant))
                && (partition == 0 || !split.contains(topic))
            {
                partitions
                    .entry(topic.into())
                    .or_default()
                    .insert(partition, row.id);
            }
        }
        if rows.len() < StreamListing::PAGE_ROWS as usize {
            break;
        }
    }
    let mut topics = BTreeMap::new();
    for (topic, streams) in partitions {
        if let Some(&first) = streams.get(&0) {
            let partitions = (0..)
                .take_while(|number| streams.contains_key(number))
                .count();
            topics.insert(topic, TopicSummary { first, partitions });
        }
    }
    Ok(topics)
}
