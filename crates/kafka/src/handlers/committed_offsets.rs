//! `OffsetCommit`, `OffsetFetch` and `OffsetDelete`. A group's offset in a partition is the
//! position of the cursor that has the group's name in the partition's stream.

use std::collections::{HashMap, HashSet};

use embarcadero_protocol::Result;

use super::membership::decode_membership;
use super::{Answer, RequestContext, respond};
use crate::api::Request;
use crate::coordinator::{MemberName, Membership};
use crate::server_call::{
    CommittedOffset, ConsumerGroupAction, ConsumerGroupReply, split_into_calls,
};
use crate::topics::partition_of;
use crate::wire::{Encoder, remove_repeats};
use crate::{KafkaError, PartitionItem};

/// Kafka's default for `offset.metadata.max.bytes`.
const MAX_METADATA_BYTES: usize = 4096;
const NO_EPOCH: i32 = -1;

fn encode_metadata(leader_epoch: i32, text: &str) -> Vec<u8> {
    if leader_epoch == NO_EPOCH && text.is_empty() {
        return Vec::new();
    }
    [&leader_epoch.to_le_bytes(), text.as_bytes()].concat()
}

fn decode_metadata(metadata: &[u8]) -> Option<(i32, &str)> {
    let (leader_epoch, text) = metadata.split_first_chunk()?;
    Some((
        i32::from_le_bytes(*leader_epoch),
        str::from_utf8(text).ok()?,
    ))
}

pub fn commit(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    let group = body.string()?;
    let member = if version >= 1 {
        decode_membership(&mut body, version >= 7)?
    } else {
        Membership {
            generation: -1,
            name: MemberName {
                id: String::new(),
                instance: None,
            },
        }
    };
    if (2..=4).contains(&version) {
        // Offsets are kept until their group is deleted, and so for at least this long.
        let _retention = body.i64()?;
    }
    let items = body.partitions(|body| {
        let offset = body.i64()?;
        let leader_epoch = if version >= 6 { body.i32()? } else { NO_EPOCH };
        if version == 1 {
            let _timestamp = body.i64()?;
        }
        Ok((offset, leader_epoch, body.string()?))
    })?;

    let mut errors: Vec<_> = items.iter().map(|item| item.with(None)).collect();
    let mut valid = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let (offset, leader_epoch, text) = item.value;
        match item.stream_name() {
            None => errors[index].value = Some(KafkaError::UnknownTopicOrPartition),
            Some(_) if text.len() > MAX_METADATA_BYTES => {
                errors[index].value = Some(KafkaError::OffsetMetadataTooLarge)
            }
            Some(stream) => valid.push((
                index,
                CommittedOffset {
                    stream,
                    offset,
                    metadata: encode_metadata(leader_epoch, text),
                },
            )),
        }
    }
    for chunk in split_into_calls(&valid, |(_, it)| it.stream.len() + it.metadata.len()) {
        let offsets = chunk.iter().map(|(_, offset)| offset.clone()).collect();
        let action = ConsumerGroupAction::Commit {
            member: member.clone(),
            offsets,
        };
        let outcomes = match context.ask_group(group, action) {
            Ok(ConsumerGroupReply::Committed(outcomes)) if outcomes.len() == chunk.len() => {
                outcomes
            }
            Ok(_) => vec![Some(KafkaError::UnknownServerError); chunk.len()],
            Err(error) => vec![Some(error); chunk.len()],
        };
        for ((index, _), outcome) in chunk.iter().zip(outcomes) {
            errors[*index].value = outcome;
        }
    }
    Ok(respond(header, |out| {
        if version >= 3 {
            out.throttle_time();
        }
        out.partitions(&errors, |out, &error| out.error(error));
    }))
}

pub fn fetch(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    let mut groups = if version >= 8 {
        body.array(|body| Ok((body.string()?, body.nullable_partition_numbers()?)))?
    } else {
        vec![(body.string()?, body.nullable_partition_numbers()?)]
    };
    if version >= 7 {
        // Without transactions, every offset is stable.
        let _requires_stable = body.bool()?;
    }
    let mut seen = HashSet::new();
    groups.retain(|(group, _)| seen.insert(*group));

    Ok(respond(header, |out| {
        if version >= 3 {
            out.throttle_time();
        }
        if version < 8 {
            let (group, wanted) = groups.remove(0);
            return write_offsets(out, group, wanted, version, context);
        }
        out.array(&groups, |out, (group, wanted)| {
            out.string(group);
            write_offsets(out, group, wanted.clone(), version, context);
        });
    }))
}

/// Writes a group's offsets in the `wanted` partitions, or in all.
fn write_offsets(
    out: &mut Encoder,
    group: &str,
    mut wanted: Option<Vec<PartitionItem<()>>>,
    version: i16,
    context: &RequestContext,
) {
    let outcome = match &mut wanted {
        Some(wanted) => {
            remove_repeats(wanted);
            fetch_named(group, wanted, context)
        }
        None => fetch_all(group, context),
    };
    let error = outcome.as_ref().err().copied();
    let without_offsets = |_| {
        wanted
            .iter()
            .flatten()
            .map(|item| item.with(None))
            .collect()
    };
    out.partitions(
        &outcome.unwrap_or_else(without_offsets),
        |out, committed| {
            out.i64(committed.as_ref().map_or(-1, |it| it.offset));
            let metadata = committed
                .as_ref()
                .and_then(|it| decode_metadata(&it.metadata));
            let (leader_epoch, text) = metadata.unwrap_or((NO_EPOCH, ""));
            if version >= 5 {
                out.i32(leader_epoch);
            }
            out.string(text);
            out.error(error);
        },
    );
    if version >= 2 {
        out.error(error);
    }
}

type FetchedOffsets = Result<Vec<PartitionItem<Option<CommittedOffset>>>, KafkaError>;

fn ask(
    group: &str,
    streams: Option<Vec<String>>,
    context: &RequestContext,
) -> Result<Vec<CommittedOffset>, KafkaError> {
    match context.ask_group(group, ConsumerGroupAction::Offsets(streams))? {
        ConsumerGroupReply::Offsets(offsets) => Ok(offsets),
        _ => Err(KafkaError::UnknownServerError),
    }
}

fn fetch_named(
    group: &str,
    wanted: &[PartitionItem<()>],
    context: &RequestContext,
) -> FetchedOffsets {
    let streams: Vec<_> = wanted
        .iter()
        .filter_map(PartitionItem::stream_name)
        .collect();
    let mut found = HashMap::new();
    for chunk in split_into_calls(&streams, String::len) {
        for offset in ask(group, Some(chunk.to_vec()), context)? {
            found.insert(offset.stream.clone(), offset);
        }
    }
    let offset_of = |item: &PartitionItem<()>| {
        item.with(item.stream_name().and_then(|name| found.remove(&name)))
    };
    Ok(wanted.iter().map(offset_of).collect())
}

fn fetch_all(group: &str, context: &RequestContext) -> FetchedOffsets {
    let mut items = Vec::new();
    for offset in ask(group, None, context)? {
        if let Some((topic, partition)) = partition_of(&offset.stream) {
            items.push(PartitionItem {
                topic: topic.into(),
                partition,
                value: Some(offset),
            });
        }
    }
    items.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    Ok(items)
}

pub fn delete(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let group = body.string()?;
    let mut items = body.nullable_partition_numbers()?.unwrap_or_default();
    remove_repeats(&mut items);

    // No stream has the empty name.
    let streams = items.iter().map(|it| it.stream_name().unwrap_or_default());
    let mut errors = Vec::new();
    let mut group_error = None;
    for chunk in split_into_calls(&Vec::from_iter(streams), String::len) {
        match context.ask_group(group, ConsumerGroupAction::DeleteOffsets(chunk.to_vec())) {
            Ok(ConsumerGroupReply::Committed(outcomes)) => errors.extend(outcomes),
            outcome => {
                group_error = Some(outcome.err().unwrap_or(KafkaError::UnknownServerError));
                break;
            }
        }
    }
    let outcomes = items
        .iter()
        .zip(errors)
        .map(|(item, error)| item.with(error));
    Ok(respond(header, |out| {
        out.error(group_error);
        out.throttle_time();
        out.partitions(&Vec::from_iter(outcomes), |out, &error| out.error(error));
    }))
}
