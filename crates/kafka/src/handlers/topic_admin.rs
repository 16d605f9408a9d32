//! `CreateTopics`, `CreatePartitions`, `DeleteTopics` and `DeleteRecords`.
//!
//! A topic exists once the stream of its partition 0 does. The last call of a request creates or
//! deletes that stream, so no client sees a topic that is half created, and an interrupted request
//! can be repeated. The exception is a private topic that grows: its first new partition exists
//! before it has its members, and after an interruption an admin must grant it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use embarcadero_protocol::admin::{AdminCall, AdminReply, unexpected_reply};
use embarcadero_protocol::{Result, StreamSeq, StreamSettings};

use super::topic_lookup::{FoundStream, find_existing, find_topic, list_topics};
use super::topic_settings::{ConfigChange, ConfigEntry, TopicConfig};
use super::{Answer, RequestContext, respond};
use crate::api::Request;
use crate::listeners::ListenerList;
use crate::server_call::split_into_calls;
use crate::topics::{MAX_PARTITIONS, TopicId, check_topic_name, stream_name};
use crate::wire::{Decoder, Encoder, remove_repeats};
use crate::{KafkaError, KafkaFailure, PartitionItem};

/// In the place of a number of partitions or of copies, this asks for the default.
const DEFAULT: i32 = -1;
/// In the place of an offset, this stands for the partition's end.
const HIGH_WATERMARK: i64 = -1;

struct NewTopic<'a> {
    name: &'a str,
    partitions: i32,
    copies: i32,
    /// The brokers that the client wants for each partition, if it cares.
    placement: Vec<(i32, Vec<i32>)>,
    configs: Vec<ConfigChange<'a>>,
}

pub fn create(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let topics = body.array(|body| {
        Ok(NewTopic {
            name: body.string()?,
            partitions: body.i32()?,
            copies: body.i16()?.into(),
            placement: body.array(|body| Ok((body.i32()?, body.numbers()?)))?,
            configs: body.array(|body| ConfigChange::decode(body, false))?,
        })
    })?;
    let _timeout = body.i32()?;
    let only_validates = header.version >= 1 && body.bool()?;

    Ok(respond(header, |out| {
        if header.version >= 2 {
            out.throttle_time();
        }
        out.array(&topics, |out, topic| {
            let outcome = topic.create(only_validates, context);
            out.string(topic.name);
            if header.version >= 7 {
                out.topic_id(outcome.as_ref().map_or(TopicId::NONE, |it| it.id));
            }
            if header.version >= 1 {
                out.failure(outcome.as_ref().err());
            } else {
                out.error(outcome.as_ref().err().map(|it| it.code));
            }
            if header.version >= 5 {
                write_created(out, outcome.as_ref().ok());
            }
        });
    }))
}

struct CreatedTopic {
    id: TopicId,
    partitions: u32,
    copies: usize,
    configs: Vec<ConfigEntry>,
}

fn write_created(out: &mut Encoder, topic: Option<&CreatedTopic>) {
    out.i32(topic.map_or(DEFAULT, |it| it.partitions.cast_signed()));
    out.i16(topic.map_or(-1, |it| it.copies as i16));
    out.array(topic.map_or(&[], |it| &it.configs), |out, entry| {
        out.string(entry.name);
        out.string(&entry.value);
        out.bool(entry.is_read_only);
        out.i8(entry.source());
        // The value is not sensitive.
        out.bool(false);
    });
}

impl NewTopic<'_> {
    fn create(
        &self,
        only_validates: bool,
        context: &RequestContext,
    ) -> Result<CreatedTopic, KafkaFailure> {
        check_topic_name(self.name)?;
        let mut partitions = match self.partitions {
            DEFAULT => context.defaults.partitions,
            count => check_partition_count(count)?,
        };
        let ListenerList { copies, log_id, .. } = context.listeners()?;
        if self.copies != DEFAULT && !(1..=copies as i32).contains(&self.copies) {
            return Err(KafkaError::InvalidReplicationFactor.because(format!(
                "the replication factor {} must be from 1 to {copies}, the number of the log's servers",
                self.copies
            )));
        }
        if !self.placement.is_empty() {
            let mut numbers: Vec<_> = self.placement.iter().map(|(number, _)| *number).collect();
            numbers.sort_unstable();
            if !numbers.iter().copied().eq(0..numbers.len() as i32) {
                return Err(KafkaError::InvalidReplicaAssignment
                    .because("partitions are numbered from 0, without gaps"));
            }
            check_placement(self.placement.iter().map(|(_, brokers)| brokers), context)?;
            partitions = check_partition_count(numbers.len() as i32)?;
        }
        let mut config = TopicConfig::of(&StreamSettings::default(), context)?;
        config.change(&self.configs)?;
        let configs = config.entries();
        let settings = config.into_settings(StreamSettings::default())?;
        create_topic(self.name, partitions, settings, only_validates, context)?;
        let id = if only_validates {
            TopicId::NONE
        } else {
            TopicId::new(log_id, find_topic(self.name, context)?[0].id)
        };
        Ok(CreatedTopic {
            id,
            partitions,
            copies,
            configs,
        })
    }
}

fn check_partition_count(count: i32) -> Result<u32, KafkaFailure> {
    let valid = u32::try_from(count)
        .ok()
        .filter(|count| (1..=MAX_PARTITIONS).contains(count));
    valid.ok_or_else(|| {
        KafkaError::InvalidPartitions
            .because(format!("a topic has 1 to {MAX_PARTITIONS} partitions"))
    })
}

/// Every server has every partition, so any list of brokers that exist is honoured.
fn check_placement<'a>(
    lists: impl Iterator<Item = &'a Vec<i32>>,
    context: &RequestContext,
) -> Result<(), KafkaFailure> {
    let endpoints = context.listeners()?.endpoints;
    match lists
        .flatten()
        .find(|&&id| endpoints.iter().all(|it| it.node_id() != id))
    {
        Some(id) => {
            Err(KafkaError::InvalidReplicaAssignment.because(format!("there is no broker {id}")))
        }
        None => Ok(()),
    }
}

pub(super) fn create_topic(
    topic: &str,
    partitions: u32,
    settings: StreamSettings,
    only_validates: bool,
    context: &RequestContext,
) -> Result<(), KafkaFailure> {
    let streams = NewStreams {
        topic,
        partitions: 0..partitions,
        settings,
        is_private: false,
    };
    streams.require_unused(context)?;
    if only_validates {
        return Ok(());
    }
    NewStreams {
        partitions: 1..partitions,
        ..streams
    }
    .create(context)?;
    NewStreams {
        partitions: 0..1,
        ..streams
    }
    .create(context)
}

/// The streams of some of a topic's partitions.
struct NewStreams<'a> {
    topic: &'a str,
    partitions: Range<u32>,
    settings: StreamSettings,
    is_private: bool,
}

impl NewStreams<'_> {
    /// Fails if the topic would take over a stream that is not its own. An interrupted request
    /// leaves only empty streams behind, and never that of partition 0.
    fn require_unused(&self, context: &RequestContext) -> Result<(), KafkaFailure> {
        let is_split = context.split_topics()?.contains(self.topic);
        if is_split && self.partitions.end > 1 {
            return Err(KafkaError::InvalidPartitions.because(format!(
                "the topic can have only one partition, because the streams \"{}/N\" are a tenant's",
                self.topic
            )));
        }
        let topic = PartitionItem {
            topic: self.topic.into(),
            partition: 0,
            value: (),
        };
        let item = |number: u32| PartitionItem {
            partition: number.cast_signed(),
            ..topic.clone()
        };
        // A stream after the last partition would become one more partition.
        let last = if is_split { 0 } else { self.partitions.end };
        let items: Vec<_> = (self.partitions.start..=last).map(item).collect();
        for (item, found) in items.iter().zip(find_existing(&items, context)?) {
            let Some(FoundStream { row, .. }) = found else {
                continue;
            };
            if item.partition == 0 {
                return Err(KafkaError::TopicAlreadyExists
                    .because(format!("the topic {:?} exists already", row.name)));
            }
            if row.last_seq.0 > 0 || item.partition == self.partitions.end.cast_signed() {
                return Err(KafkaError::TopicAlreadyExists.because(format!(
                    "the stream {:?} exists already, and would become a partition of the topic",
                    row.name
                )));
            }
        }
        Ok(())
    }

    fn names(&self) -> Vec<String> {
        let name = |number: u32| stream_name(self.topic, number.cast_signed());
        self.partitions.clone().filter_map(name).collect()
    }

    /// Grants the streams to the members of partition 0, with the rights that they have there.
    fn copy_members(&self, context: &RequestContext) -> Result<()> {
        let list = |read_only| {
            let stream = self.topic.into();
            match context
                .log
                .call_as_client(AdminCall::Members { stream, read_only })?
            {
                AdminReply::Members(members) => Ok(members),
                _ => Err(unexpected_reply()),
            }
        };
        let readers = BTreeSet::from_iter(list(true)?);
        for member in list(false)? {
            for stream in self.names() {
                context.log.call_as_client(AdminCall::Grant {
                    stream,
                    member: member.clone(),
                    read_only: readers.contains(&member),
                    tenant: None,
                })?;
            }
        }
        Ok(())
    }

    fn create(&self, context: &RequestContext) -> Result<(), KafkaFailure> {
        for names in split_into_calls(&self.names(), String::len) {
            context.log.call_as_client(AdminCall::CreateStreams {
                names: names.to_vec(),
                private: self.is_private,
                settings: Some(self.settings),
                tenant: None,
            })?;
        }
        Ok(())
    }
}

pub fn add_partitions(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let topics = body.array(|body| {
        let (name, total) = (body.string()?, body.i32()?);
        Ok((name, total, body.nullable_array(Decoder::numbers)?))
    })?;
    let _timeout = body.i32()?;
    let only_validates = body.bool()?;

    Ok(respond(header, |out| {
        out.throttle_time();
        out.array(&topics, |out, (name, total, placement)| {
            out.string(name);
            out.failure(
                grow_topic(name, *total, placement.as_deref(), only_validates, context)
                    .err()
                    .as_ref(),
            );
        });
    }))
}

fn grow_topic(
    topic: &str,
    total: i32,
    placement: Option<&[Vec<i32>]>,
    only_validates: bool,
    context: &RequestContext,
) -> Result<(), KafkaFailure> {
    let existing = find_topic(topic, context)?;
    let partitions = existing.len() as u32..check_partition_count(total)?;
    if partitions.is_empty() {
        return Err(KafkaError::InvalidPartitions.because(format!(
            "the topic has {} partitions, and their number can only grow",
            existing.len()
        )));
    }
    if let Some(placement) = placement {
        if placement.len() != partitions.len() {
            return Err(KafkaError::InvalidReplicaAssignment
                .because("each new partition needs one list of brokers"));
        }
        check_placement(placement.iter(), context)?;
    }
    let streams = NewStreams {
        topic,
        partitions,
        settings: existing[0].settings,
        is_private: existing[0].private,
    };
    streams.require_unused(context)?;
    if only_validates {
        return Ok(());
    }
    // Clients see the new partitions once the first of them exists, so that one comes last.
    let Range { start, end } = streams.partitions;
    for partitions in [start + 1..end, start..start + 1] {
        let streams = NewStreams {
            partitions,
            ..streams
        };
        streams.create(context)?;
        if streams.is_private {
            streams.copy_members(context)?;
        }
    }
    Ok(())
}

pub fn delete(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let topics = if header.version >= 6 {
        body.array(|body| Ok((body.nullable_string()?, body.topic_id()?)))?
    } else {
        Vec::from_iter(
            body.names()?
                .into_iter()
                .map(|name| (Some(name), TopicId::NONE)),
        )
    };
    let _timeout = body.i32()?;

    let mut names = BTreeMap::new();
    if topics.iter().any(|(name, _)| name.is_none()) {
        let log_id = context.listeners()?.log_id;
        let listed = list_topics(context)?.into_iter();
        names.extend(listed.map(|(name, topic)| (TopicId::new(log_id, topic.first), name)));
    }
    Ok(respond(header, |out| {
        if header.version >= 1 {
            out.throttle_time();
        }
        out.array(&topics, |out, &(name, id)| {
            let name = name.or(names.get(&id).map(String::as_str));
            out.nullable_string(name);
            if header.version >= 6 {
                out.topic_id(id);
            }
            let failure = match name {
                Some(name) => delete_topic(name, context).err(),
                None => Some(KafkaError::UnknownTopicId.because("no topic has this id")),
            };
            if header.version >= 5 {
                out.failure(failure.as_ref());
            } else {
                out.error(failure.map(|it| it.code));
            }
        });
    }))
}

fn delete_topic(topic: &str, context: &RequestContext) -> Result<(), KafkaFailure> {
    let streams = find_topic(topic, context)?;
    let names: Vec<_> = streams.into_iter().map(|row| row.name).collect();
    // A call that is refused deletes nothing, and most topics need only one.
    for names in split_into_calls(&names, String::len).into_iter().rev() {
        context.log.call_as_client(AdminCall::DeleteStreams {
            names: names.to_vec(),
        })?;
    }
    Ok(())
}

pub fn delete_records(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let mut offsets = body.partitions(Decoder::i64)?;
    let _timeout = body.i32()?;
    remove_repeats(&mut offsets);

    let mut outcomes = Vec::new();
    for (item, stream) in offsets.iter().zip(find_existing(&offsets, context)?) {
        let stream = stream.ok_or(KafkaError::UnknownTopicOrPartition);
        outcomes.push(item.with(stream.and_then(|stream| trim(stream, item.value, context))));
    }
    Ok(respond(header, |out| {
        out.throttle_time();
        out.partitions(&outcomes, |out, start| {
            out.i64(start.map_or(-1, u64::cast_signed));
            out.error(start.err());
        });
    }))
}

/// Removes the records before `offset`, and returns the partition's new start.
fn trim(
    FoundStream { row, .. }: FoundStream,
    offset: i64,
    context: &RequestContext,
) -> Result<u64, KafkaError> {
    let call = |offset| {
        let call = AdminCall::TrimStream {
            stream: row.name.clone(),
            before: StreamSeq(offset + 1),
        };
        context
            .log
            .call_as_client(call)
            .map_err(|error| KafkaFailure::from(error).code)
    };
    let offset = match u64::try_from(offset) {
        Ok(offset) if offset <= row.last_seq.0 => offset,
        _ if offset == HIGH_WATERMARK => row.last_seq.0,
        _ => {
            // A trim of nothing keeps a client without the right from learning the stream's length.
            call(0)?;
            return Err(KafkaError::OffsetOutOfRange);
        }
    };
    call(offset)?;
    Ok(offset.max(row.trimmed_through.0))
}
