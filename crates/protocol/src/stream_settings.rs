//! The settings that one stream has for itself, and their encoding in an entry's payload.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long and how much a stream keeps.
///
/// The server's `journal.retain_age` and `journal.retain_size` apply only to a stream that has no
/// age, no size and no compaction of its own. An age or a size says what is kept at least.
///
/// ```
/// use std::time::Duration;
/// # use embarcadero_protocol::StreamSettings;
///
/// let ticks = StreamSettings::default().retain_age(Duration::from_secs(3600));
/// let room = StreamSettings::default().retain_forever();
/// assert!(ticks.has_own_retention() && room.has_own_retention());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct StreamSettings {
    /// Records expire once servers have run for this long since they were appended.
    /// [`Duration::MAX`] means for ever.
    pub retain_age: Option<Duration>,
    /// The oldest batches expire while the later ones have this many bytes. `u64::MAX` means any
    /// size.
    pub retain_size: Option<u64>,
    /// True if a record is removed once a later record has the same record key.
    pub compact: bool,
    /// In a compacted stream, how long a record with a null value stays at least, once compaction
    /// has removed its key's earlier records. The default is
    /// [`DEFAULT_TOMBSTONE_DELAY`](Self::DEFAULT_TOMBSTONE_DELAY).
    pub tombstone_delay: Option<Duration>,
    /// How long an idempotency key lives, in the place of the server's `keys.ttl`. A change applies
    /// to the keys that are appended after it.
    pub key_ttl: Option<Duration>,
    /// A Kafka topic's `retention.ms` and `retention.bytes`, which have no effect while its
    /// `cleanup.policy` is only `compact`.
    #[doc(hidden)]
    pub inactive_kafka_retention: Option<(Option<Duration>, Option<u64>)>,
}

impl StreamSettings {
    /// A day. A reader that gets from its start to a null value within this time never gets the
    /// key's earlier value without it.
    pub const DEFAULT_TOMBSTONE_DELAY: Duration = Duration::from_secs(86_400);

    /// Sets [`retain_age`](#structfield.retain_age).
    pub fn retain_age(mut self, age: Duration) -> Self {
        self.retain_age = Some(age);
        self
    }

    /// Sets [`retain_size`](#structfield.retain_size).
    pub fn retain_size(mut self, bytes: u64) -> Self {
        self.retain_size = Some(bytes);
        self
    }

    /// Lets no record expire by its age or by the stream's size.
    pub fn retain_forever(self) -> Self {
        self.retain_age(Duration::MAX).retain_size(u64::MAX)
    }

    /// Turns compaction on.
    pub fn compact(mut self) -> Self {
        self.compact = true;
        self
    }

    /// Sets [`tombstone_delay`](#structfield.tombstone_delay).
    pub fn tombstone_delay(mut self, delay: Duration) -> Self {
        self.tombstone_delay = Some(delay);
        self
    }

    /// Sets [`key_ttl`](#structfield.key_ttl).
    pub fn key_ttl(mut self, ttl: Duration) -> Self {
        self.key_ttl = Some(ttl);
        self
    }

    /// True if the server's retention does not apply to the stream.
    pub fn has_own_retention(&self) -> bool {
        self.retain_age.is_some() || self.retain_size.is_some() || self.compact
    }

    /// The payload of the entry that gives a stream these settings.
    #[doc(hidden)]
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a vector takes any value")
    }

    /// The inverse of [`encode`](Self::encode).
    #[doc(hidden)]
    pub fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload).ok()
    }
}
