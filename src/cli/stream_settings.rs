//! A stream's settings as flags, and as fields of JSON.

use std::time::Duration;

use clap::Args;
use embarcadero_server::settings::{SettingType, SizeInBytes};
use serde::Serialize;

use crate::StreamSettings;

/// The value of a flag. `None` stands for the word `default`.
#[derive(Clone, Copy)]
struct OrDefault<T>(Option<T>);

fn parse_limit<T>(
    text: &str,
    forever: T,
    parse: fn(&str) -> Result<T, String>,
) -> Result<OrDefault<T>, String> {
    match &*text.to_lowercase() {
        "default" => Ok(OrDefault(None)),
        "forever" => Ok(OrDefault(Some(forever))),
        _ => match parse(text) {
            Ok(value) => Ok(OrDefault(Some(value))),
            Err(expected) => Err(format!("write \"forever\", \"default\", or {expected}")),
        },
    }
}

fn parse_time(text: &str) -> Result<OrDefault<Duration>, String> {
    parse_limit(text, Duration::MAX, Duration::parse)
}

fn parse_size(text: &str) -> Result<OrDefault<u64>, String> {
    parse_limit(text, u64::MAX, |text| {
        SizeInBytes::parse(text).map(|size| size.0)
    })
}

#[derive(Args)]
#[group(id = "settings")]
pub struct StreamSettingsFlags {
    /// Keep records for at least this long, or `forever`. The server's retention applies only to a
    /// stream with no age, size or compaction of its own; `default` removes a setting
    #[arg(long, value_name = "T", value_parser = parse_time)]
    retain_age: Option<OrDefault<Duration>>,
    /// Keep at least this many bytes of the newest records, or `forever`
    #[arg(long, value_name = "B", value_parser = parse_size)]
    retain_size: Option<OrDefault<u64>>,
    /// Remove a record once a later one has the same record key; --compact=false ends that
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    compact: Option<bool>,
    /// In a compacted stream, keep a null value for this long after compaction has removed the
    /// values before it [default: 1d]
    #[arg(long, value_name = "T", value_parser = parse_time)]
    tombstone_delay: Option<OrDefault<Duration>>,
    /// Remember each new idempotency key for this long, or `forever` [default: the server's
    /// keys.ttl]
    #[arg(long, value_name = "T", value_parser = parse_time)]
    key_ttl: Option<OrDefault<Duration>>,
}

impl StreamSettingsFlags {
    /// Returns `settings` with the flags applied, or `None` if there are no flags.
    pub fn apply_to(&self, mut settings: StreamSettings) -> Option<StreamSettings> {
        settings.retain_age = self.retain_age.map_or(settings.retain_age, |it| it.0);
        settings.retain_size = self.retain_size.map_or(settings.retain_size, |it| it.0);
        settings.compact = self.compact.unwrap_or(settings.compact);
        let delay = settings.tombstone_delay.filter(|_| settings.compact);
        settings.tombstone_delay = self.tombstone_delay.map_or(delay, |it| it.0);
        settings.key_ttl = self.key_ttl.map_or(settings.key_ttl, |it| it.0);
        let has_flag = self.retain_age.is_some()
            || self.retain_size.is_some()
            || self.compact.is_some()
            || self.tombstone_delay.is_some()
            || self.key_ttl.is_some();
        has_flag.then_some(settings)
    }
}

/// Each value is as its flag takes it, or null if the stream has none.
#[derive(Serialize)]
pub struct StreamSettingsJson {
    retain_age: Option<String>,
    retain_size: Option<String>,
    compact: bool,
    tombstone_delay: Option<String>,
    key_ttl: Option<String>,
}

fn to_text(value: impl SettingType, is_forever: bool) -> String {
    if is_forever {
        return "forever".into();
    }
    value.to_toml().as_str().unwrap_or_default().into()
}

impl From<StreamSettings> for StreamSettingsJson {
    fn from(settings: StreamSettings) -> Self {
        let time = |time: Duration| to_text(time, time == Duration::MAX);
        Self {
            retain_age: settings.retain_age.map(time),
            retain_size: settings
                .retain_size
                .map(|size| to_text(SizeInBytes(size), size == u64::MAX)),
            compact: settings.compact,
            tombstone_delay: settings.tombstone_delay.map(time),
            key_ttl: settings.key_ttl.map(time),
        }
    }
}
