//! A topic's configuration in Kafka's terms, and the stream settings that it stands for.

use std::time::Duration;

use embarcadero_protocol::{Result, StreamSettings};

use super::RequestContext;
use crate::wire::{Decoder, malformed};
use crate::{KafkaError, KafkaFailure};

const CLEANUP_POLICY: &str = "cleanup.policy";
const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const DELETE_RETENTION_MS: &str = "delete.retention.ms";

/// One entry of a description.
pub struct ConfigEntry {
    pub name: &'static str,
    pub value: String,
    pub is_default: bool,
    pub is_read_only: bool,
}

impl ConfigEntry {
    /// Kafka's number for where the value comes from.
    pub fn source(&self) -> i8 {
        const TOPIC: i8 = 1;
        const DEFAULT: i8 = 5;
        if self.is_default { DEFAULT } else { TOPIC }
    }

    pub fn read_only(name: &'static str, value: impl ToString) -> Self {
        Self {
            name,
            value: value.to_string(),
            is_default: true,
            is_read_only: true,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

pub struct ConfigChange<'a> {
    pub name: &'a str,
    operation: Operation,
    value: Option<&'a str>,
}

impl<'a> ConfigChange<'a> {
    pub fn decode(body: &mut Decoder<'a>, has_operation: bool) -> Result<Self> {
        let name = body.string()?;
        let operation = match if has_operation { body.i8()? } else { 0 } {
            0 => Operation::Set,
            1 => Operation::Delete,
            2 => Operation::Append,
            3 => Operation::Subtract,
            other => {
                return Err(malformed(format_args!(
                    "there is no operation {other} on a setting"
                )));
            }
        };
        Ok(Self {
            name,
            operation,
            value: body.nullable_string()?,
        })
    }

    /// The new value, or `None` for the default.
    fn new_value(&self) -> Option<&'a str> {
        self.value
            .filter(|_| self.operation != Operation::Delete)
            .map(str::trim)
    }

    fn refuse(&self, why: &str) -> KafkaFailure {
        KafkaError::InvalidConfig.because(format!("{:?} {why}", self.name))
    }

    /// A limit of at least 1, where -1 stands for `u64::MAX`.
    fn limit(&self) -> Result<Option<u64>, KafkaFailure> {
        match self.new_value().map(str::parse::<i64>) {
            None => Ok(None),
            Some(Ok(-1 | i64::MAX)) => Ok(Some(u64::MAX)),
            Some(Ok(limit @ 1..)) => Ok(Some(limit.cast_unsigned())),
            Some(_) => Err(self.refuse("takes a whole number above 0, or -1 for no limit")),
        }
    }
}

/// The settings that a topic can have. `None` is the default.
pub struct TopicConfig {
    deletes: bool,
    compacts: bool,
    retain_age: Option<Duration>,
    retain_size: Option<u64>,
    tombstone_delay: Option<Duration>,
    copies: usize,
    max_batch: usize,
}

impl TopicConfig {
    pub fn of(settings: &StreamSettings, context: &RequestContext) -> Result<Self> {
        let has_retention = settings.retain_age.is_some() || settings.retain_size.is_some();
        let (retain_age, retain_size) = match settings.inactive_kafka_retention {
            Some(inactive) if settings.compact && !has_retention => inactive,
            _ => (settings.retain_age, settings.retain_size),
        };
        Ok(Self {
            deletes: has_retention || !settings.compact,
            compacts: settings.compact,
            retain_age,
            retain_size,
            tombstone_delay: settings.tombstone_delay,
            copies: context.listeners()?.copies,
            max_batch: context.max_batch,
        })
    }

    /// `base` gives the settings that Kafka has no name for.
    pub fn into_settings(self, mut base: StreamSettings) -> Result<StreamSettings, KafkaFailure> {
        if self.tombstone_delay.is_some() && !self.compacts {
            let why =
                format!("{DELETE_RETENTION_MS:?} needs a {CLEANUP_POLICY:?} with \"compact\"");
            return Err(KafkaError::InvalidConfig.because(why));
        }
        let has_retention = self.retain_age.is_some() || self.retain_size.is_some();
        base.compact = self.compacts;
        base.tombstone_delay = self.tombstone_delay;
        base.retain_age = self.retain_age.filter(|_| self.deletes);
        base.retain_size = self.retain_size.filter(|_| self.deletes);
        base.inactive_kafka_retention =
            (has_retention && !self.deletes).then_some((self.retain_age, self.retain_size));
        // This keeps "compact,delete" apart from "compact", and removes no more than that.
        if self.deletes && self.compacts && !has_retention {
            base.retain_age = Some(Duration::MAX);
        }
        Ok(base)
    }

    pub fn change(&mut self, changes: &[ConfigChange]) -> Result<(), KafkaFailure> {
        for change in changes {
            let is_for_list = matches!(change.operation, Operation::Append | Operation::Subtract);
            match change.name {
                CLEANUP_POLICY => self.change_policy(change)?,
                _ if is_for_list => return Err(change.refuse("is not a list")),
                RETENTION_MS => {
                    let age = |millis| {
                        if millis == u64::MAX {
                            Duration::MAX
                        } else {
                            Duration::from_millis(millis)
                        }
                    };
                    self.retain_age = change.limit()?.map(age);
                }
                RETENTION_BYTES => self.retain_size = change.limit()?,
                DELETE_RETENTION_MS => {
                    let millis = change.new_value().map(str::parse).transpose();
                    let millis = millis.map_err(|_| change.refuse("takes a whole number"))?;
                    self.tombstone_delay = millis.map(Duration::from_millis);
                }
                _ => self.require_fixed_value(change)?,
            }
        }
        Ok(())
    }

    fn change_policy(&mut self, change: &ConfigChange) -> Result<(), KafkaFailure> {
        if matches!(change.operation, Operation::Set | Operation::Delete) {
            self.deletes = false;
            self.compacts = false;
        }
        for policy in change.new_value().unwrap_or("delete").split(',') {
            let is_on = change.operation != Operation::Subtract;
            match policy.trim() {
                "delete" => self.deletes = is_on,
                "compact" => self.compacts = is_on,
                _ => return Err(change.refuse("takes \"delete\", \"compact\" or both")),
            }
        }
        if !self.deletes && !self.compacts {
            return Err(change.refuse("cannot be empty"));
        }
        Ok(())
    }

    /// The settings that have one value in every topic.
    fn fixed_entries(&self) -> [ConfigEntry; 7] {
        [
            ConfigEntry::read_only("compression.type", "uncompressed"),
            ConfigEntry::read_only("flush.messages", 1),
            ConfigEntry::read_only("max.message.bytes", self.max_batch),
            ConfigEntry::read_only("message.timestamp.type", "CreateTime"),
            ConfigEntry::read_only("min.compaction.lag.ms", 0),
            ConfigEntry::read_only("min.insync.replicas", self.copies / 2 + 1),
            ConfigEntry::read_only("unclean.leader.election.enable", false),
        ]
    }

    /// Accepts a change only if the log does what it asks for anyway.
    fn require_fixed_value(&self, change: &ConfigChange) -> Result<(), KafkaFailure> {
        let Some(value) = change.new_value() else {
            return Ok(());
        };
        match self
            .fixed_entries()
            .into_iter()
            .find(|entry| entry.name == change.name)
        {
            Some(entry) if entry.value.eq_ignore_ascii_case(value) => Ok(()),
            // Every record is synced before it is acknowledged, which meets any bound on flushing.
            _ if matches!(change.name, "flush.messages" | "flush.ms")
                && value.parse::<u64>().is_ok() =>
            {
                Ok(())
            }
            Some(_) if change.name == "min.insync.replicas" && value == "1" => Ok(()),
            Some(entry) => {
                Err(change.refuse(&format!("cannot be honoured: it is always {}", entry.value)))
            }
            None => Err(change.refuse(&format!(
                "cannot be honoured: a topic has only {CLEANUP_POLICY}, {RETENTION_MS}, \
                 {RETENTION_BYTES} and {DELETE_RETENTION_MS}"
            ))),
        }
    }

    pub fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |name, value, is_default| ConfigEntry {
            name,
            value,
            is_default,
            is_read_only: false,
        };
        let limit = |limit: Option<u128>| {
            limit
                .and_then(|it| i64::try_from(it).ok())
                .unwrap_or(-1)
                .to_string()
        };
        let policy = match (self.compacts, self.deletes) {
            (true, true) => "compact,delete",
            (true, false) => "compact",
            (false, _) => "delete",
        };
        let delay = self
            .tombstone_delay
            .unwrap_or(StreamSettings::DEFAULT_TOMBSTONE_DELAY);
        let mut entries = vec![
            entry(CLEANUP_POLICY, policy.into(), !self.compacts),
            entry(
                DELETE_RETENTION_MS,
                delay.as_millis().to_string(),
                self.tombstone_delay.is_none(),
            ),
            entry(
                RETENTION_BYTES,
                limit(self.retain_size.map(u128::from)),
                self.retain_size.is_none(),
            ),
            entry(
                RETENTION_MS,
                limit(self.retain_age.map(|it| it.as_millis())),
                self.retain_age.is_none(),
            ),
        ];
        entries.extend(self.fixed_entries());
        entries
    }
}
