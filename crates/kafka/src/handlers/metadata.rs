//! The requests with which a client starts: `Metadata`, `FindCoordinator` and `InitProducerId`.

use embarcadero_protocol::{Result, StreamSettings};

use super::topic_admin::create_topic;
use super::topic_lookup::{TopicSummary, find_topic, find_topics, list_topics};
use super::{Answer, RequestContext, respond};
use crate::api::Request;
use crate::listeners::{ListenerEndpoint, ListenerList};
use crate::topics::{TopicId, check_topic_name};
use crate::wire::{Encoder, without_repeats};
use crate::{KafkaError, KafkaFailure};

const GROUP_COORDINATOR: i8 = 0;

type TopicOutcome = (String, Result<TopicSummary, KafkaError>);

pub fn describe(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    let names = body.nullable_array(|body| {
        if version >= 10 {
            // Before version 12, a request must name its topics.
            let _id = body.topic_id()?;
        }
        body.string()
    })?;
    let names = names
        .map(without_repeats)
        .filter(|names| version > 0 || !names.is_empty());
    let may_create = version < 4 || body.bool()?;
    if version >= 8 {
        let _wants_authorized_operations = (body.bool()?, body.bool()?);
    }

    let topics = match names {
        Some(names) => describe_named(&names, may_create && context.defaults.auto_create, context)?,
        None => list_topics(context)?
            .into_iter()
            .map(|(name, topic)| (name, Ok(topic)))
            .collect(),
    };
    let listeners = context.listeners()?;
    Ok(respond(header, |out| {
        if version >= 3 {
            out.throttle_time();
        }
        out.array(&listeners.endpoints, |out, endpoint| {
            write_endpoint(out, endpoint);
            if version >= 1 {
                // The rack.
                out.nullable_string(None);
            }
        });
        if version >= 2 {
            out.string(&format!("{:032x}", listeners.log_id));
        }
        if version >= 1 {
            out.i32(controller(&listeners, context).node_id());
        }
        write_topics(out, &topics, &listeners, version);
        if version >= 8 {
            out.no_authorized_operations();
        }
    }))
}

/// The listener for groups and administration. Any listener could do that work.
fn controller<'a>(
    listeners: &'a ListenerList,
    context: &'a RequestContext,
) -> &'a ListenerEndpoint {
    listeners
        .leader
        .as_ref()
        .unwrap_or(&context.listener.endpoint)
}

fn describe_named(
    names: &[&str],
    may_create: bool,
    context: &RequestContext,
) -> Result<Vec<TopicOutcome>> {
    let mut topics = Vec::new();
    for (&name, streams) in names.iter().zip(find_topics(names, context)?) {
        let outcome = match streams.first() {
            Some(first) if first.allowed => Ok(TopicSummary {
                first: first.id,
                partitions: streams.len(),
            }),
            Some(_) => Err(KafkaError::TopicAuthorizationFailed),
            None if check_topic_name(name).is_err() => Err(KafkaError::InvalidTopic),
            None if may_create => auto_create(name, context),
            None => Err(KafkaError::UnknownTopicOrPartition),
        };
        topics.push((name.into(), outcome));
    }
    Ok(topics)
}

fn auto_create(name: &str, context: &RequestContext) -> Result<TopicSummary, KafkaError> {
    let count = context.defaults.partitions;
    let created = create_topic(name, count, StreamSettings::default(), false, context)
        .and_then(|()| find_topic(name, context));
    match created.map_err(|failure| failure.code) {
        Ok(streams) => Ok(TopicSummary {
            first: streams[0].id,
            partitions: streams.len(),
        }),
        // The client asks again, and finds the topic that another client has just created.
        Err(KafkaError::TopicAlreadyExists | KafkaError::RequestTimedOut) => {
            Err(KafkaError::LeaderNotAvailable)
        }
        Err(code) => Err(code),
    }
}

fn write_endpoint(out: &mut Encoder, endpoint: &ListenerEndpoint) {
    out.i32(endpoint.node_id());
    out.string(&endpoint.host);
    out.i32(endpoint.port.into());
}

fn write_topics(
    out: &mut Encoder,
    topics: &[TopicOutcome],
    listeners: &ListenerList,
    version: i16,
) {
    let leader = listeners.leader.as_ref().map(ListenerEndpoint::node_id);
    let others = listeners
        .endpoints
        .iter()
        .map(ListenerEndpoint::node_id)
        .filter(|&id| Some(id) != leader);
    let replicas: Vec<_> = leader
        .into_iter()
        .chain(others)
        .take(listeners.copies)
        .collect();
    out.array(topics, |out, (name, outcome)| {
        out.error(outcome.err());
        out.string(name);
        if version >= 10 {
            out.topic_id(
                outcome.map_or(TopicId::NONE, |it| TopicId::new(listeners.log_id, it.first)),
            );
        }
        if version >= 1 {
            // The topic is not internal.
            out.bool(false);
        }
        let count = outcome.map_or(0, |it| it.partitions);
        out.len(count);
        for partition in 0..count {
            out.error(leader.is_none().then_some(KafkaError::LeaderNotAvailable));
            out.i32(partition as i32);
            out.i32(leader.unwrap_or(-1));
            if version >= 7 {
                out.no_leader_epoch();
            }
            // All replicas, those that are in sync, and those that are offline.
            out.numbers(&replicas);
            out.numbers(&replicas);
            if version >= 5 {
                out.numbers(&[]);
            }
            out.end_structure();
        }
        if version >= 8 {
            out.no_authorized_operations();
        }
    });
}

/// This is the one code after which every client gives a transaction up at once.
fn no_transactions() -> KafkaFailure {
    KafkaError::TransactionalIdAuthorizationFailed
        .because("Embarcadero does not support Kafka's transactions; remove transactional.id")
}

pub fn find_coordinator(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    if version < 4 {
        let _key = body.string()?;
    }
    let is_for_group = version == 0 || body.i8()? == GROUP_COORDINATOR;
    let keys = if version >= 4 {
        body.names()?
    } else {
        Vec::new()
    };
    let outcome = if is_for_group {
        Ok(controller(&context.listeners()?, context).clone())
    } else {
        Err(no_transactions())
    };
    let failure = outcome.as_ref().err();
    let write_coordinator = |out: &mut Encoder| match &outcome {
        Ok(endpoint) => write_endpoint(out, endpoint),
        Err(_) => {
            out.i32(-1);
            out.string("");
            out.i32(-1);
        }
    };
    Ok(respond(header, |out| match version {
        0 => {
            out.error(failure.map(|it| it.code));
            write_coordinator(out);
        }
        1..4 => {
            out.throttle_time();
            out.failure(failure);
            write_coordinator(out);
        }
        _ => {
            out.throttle_time();
            out.array(&keys, |out, key| {
                out.string(key);
                write_coordinator(out);
                out.failure(failure);
            });
        }
    }))
}

/// A producer's id is 63 random bits, so giving one out needs no entry in the log.
pub fn new_producer_id(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let is_transactional = body.nullable_string()?.is_some();
    let _timeout = body.i32()?;
    if header.version >= 3 {
        // As in Kafka, a producer without transactions gets a new id, and not a new epoch.
        let _earlier_id_and_epoch = (body.i64()?, body.i16()?);
    }
    let id = context.log.random()? as i64 & i64::MAX;
    Ok(respond(header, |out| {
        out.throttle_time();
        out.error(is_transactional.then(|| no_transactions().code));
        let (id, epoch) = if is_transactional { (-1, -1) } else { (id, 0) };
        out.i64(id);
        out.i16(epoch);
    }))
}
