//! `DescribeConfigs`, `AlterConfigs` and `IncrementalAlterConfigs`.

use std::collections::HashSet;

use embarcadero_protocol::admin::AdminCall;
use embarcadero_protocol::{Result, StreamSettings};

use super::topic_lookup::find_topic;
use super::topic_settings::{ConfigChange, ConfigEntry, TopicConfig};
use super::{Answer, RequestContext, respond};
use crate::api::{Api, Request};
use crate::wire::{Decoder, Encoder};
use crate::{KafkaError, KafkaFailure};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

/// What has the settings.
struct Resource<'a> {
    kind: i8,
    name: &'a str,
}

impl<'a> Resource<'a> {
    fn decode(body: &mut Decoder<'a>) -> Result<Self> {
        Ok(Self {
            kind: body.i8()?,
            name: body.string()?,
        })
    }

    fn write_outcome(&self, failure: Option<&KafkaFailure>, out: &mut Encoder) {
        out.failure(failure);
        out.i8(self.kind);
        out.string(self.name);
    }
}

fn unknown_kind() -> KafkaFailure {
    KafkaError::InvalidRequest.because("only topics and brokers have settings")
}

pub fn describe(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    let mut resources = body.array(|body| Ok((Resource::decode(body)?, body.nullable_names()?)))?;
    let mut seen = HashSet::new();
    resources.retain(|(resource, _)| seen.insert((resource.kind, resource.name)));
    if version >= 1 {
        let _wants_synonyms = body.bool()?;
    }
    if version >= 3 {
        let _wants_documentation = body.bool()?;
    }

    Ok(respond(header, |out| {
        out.throttle_time();
        out.array(&resources, |out, (resource, wanted)| {
            let outcome = entries_of(resource, context);
            resource.write_outcome(outcome.as_ref().err(), out);
            let mut entries = outcome.unwrap_or_default();
            if let Some(wanted) = wanted.as_ref().filter(|names| !names.is_empty()) {
                entries.retain(|entry| wanted.contains(&entry.name));
            }
            out.array(&entries, |out, entry| write_entry(out, entry, version));
        });
    }))
}

fn entries_of(
    resource: &Resource,
    context: &RequestContext,
) -> Result<Vec<ConfigEntry>, KafkaFailure> {
    match resource.kind {
        TOPIC => {
            let first = find_topic(resource.name, context)?.swap_remove(0);
            if !first.allowed {
                let why = format!(
                    "{:?} is not a member of the topic's stream",
                    context.caller.actor
                );
                return Err(KafkaError::TopicAuthorizationFailed.because(why));
            }
            Ok(TopicConfig::of(&first.settings, context)?.entries())
        }
        BROKER => Ok(vec![
            ConfigEntry::read_only("auto.create.topics.enable", context.defaults.auto_create),
            ConfigEntry::read_only("message.max.bytes", context.max_batch),
            ConfigEntry::read_only("num.partitions", context.defaults.partitions),
        ]),
        _ => Err(unknown_kind()),
    }
}

fn write_entry(out: &mut Encoder, entry: &ConfigEntry, version: i16) {
    out.string(entry.name);
    out.string(&entry.value);
    out.bool(entry.is_read_only);
    match version {
        0 => out.bool(entry.is_default),
        _ => out.i8(entry.source()),
    }
    // The value is not sensitive, and has no synonyms, no known type and no documentation.
    out.bool(false);
    if version >= 1 {
        out.len(0);
    }
    if version >= 3 {
        out.i8(0);
        out.nullable_string(None);
    }
}

pub fn alter(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let is_incremental = header.api == Api::IncrementalAlterConfigs;
    let resources = body.array(|body| {
        Ok((
            Resource::decode(body)?,
            body.array(|body| ConfigChange::decode(body, is_incremental))?,
        ))
    })?;
    let only_validates = body.bool()?;

    Ok(respond(header, |out| {
        out.throttle_time();
        out.array(&resources, |out, (resource, changes)| {
            let outcome = match (resource.kind, changes.first()) {
                (TOPIC, _) => alter_topic(
                    resource.name,
                    changes,
                    is_incremental,
                    only_validates,
                    context,
                ),
                (BROKER, None) => Ok(()),
                (BROKER, Some(change)) => Err(KafkaError::InvalidConfig.because(format!(
                    "{:?} cannot be honoured: a broker's settings are fixed when it starts",
                    change.name
                ))),
                _ => Err(unknown_kind()),
            };
            resource.write_outcome(outcome.err().as_ref(), out);
        });
    }))
}

/// Unless the change `is_incremental`, the settings that it does not name get their defaults.
fn alter_topic(
    topic: &str,
    changes: &[ConfigChange],
    is_incremental: bool,
    only_validates: bool,
    context: &RequestContext,
) -> Result<(), KafkaFailure> {
    let streams = find_topic(topic, context)?;
    let start = if is_incremental {
        streams[0].settings
    } else {
        StreamSettings::default()
    };
    let mut config = TopicConfig::of(&start, context)?;
    config.change(changes)?;
    let settings = config.into_settings(streams[0].settings)?;
    if only_validates {
        return Ok(());
    }
    // Partition 0 has the settings that the topic shows, so it changes last.
    for row in streams.into_iter().rev() {
        let mut settings = settings;
        settings.key_ttl = row.settings.key_ttl;
        context.log.call_as_client(AdminCall::ConfigureStream {
            stream: row.name,
            settings,
        })?;
    }
    Ok(())
}
