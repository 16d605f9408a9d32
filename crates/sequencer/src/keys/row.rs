//! An idempotency key with the result of its first batch, and when the key expires.

use std::time::Duration;

use embarcadero_protocol::{BatchContentHash, FirstAppendOfKey, Key, LogAge, StreamId};
use serde::{Deserialize, Serialize};

/// An idempotency key, with the result of the first batch that used it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(Rust, packed(4))]
pub struct IdempotencyKeyRow {
    /// The stream in which the key is unique.
    pub stream: StreamId,
    pub key: Key,
    /// The hash of the first batch's contents.
    pub fingerprint: BatchContentHash,
    /// Where the first batch was appended.
    pub original: FirstAppendOfKey,
    pub lifetime: KeyLifetime,
}

const _: () = assert!(size_of::<IdempotencyKeyRow>() == 52);

/// Says when a key expires.
///
/// Most keys live for `keys.ttl`, which can change at a restart, so the number is the log's age
/// when the key was appended. A *fixed* lifetime has the top bit set, and below it the age at which
/// the key expires. Of two lifetimes of one kind, the greater ends later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyLifetime(pub u64);

impl KeyLifetime {
    const FIXED: u64 = 1 << 63;

    /// The lifetime of a key that is appended `now`, to a stream with this setting.
    #[inline]
    pub fn new(key: &Key, stream_ttl: Option<Duration>, now: LogAge) -> Self {
        let ttl = if key.is_brief() {
            Some(Key::BRIEF_TTL)
        } else {
            stream_ttl
        };
        match ttl {
            Some(ttl) => Self((now + ttl).0.min(Self::FIXED - 1) | Self::FIXED),
            None => Self(now.0),
        }
    }

    /// The age at which a fixed lifetime ends.
    #[inline]
    pub fn fixed_end(self) -> Option<LogAge> {
        (self.0 & Self::FIXED != 0).then_some(LogAge(self.0 & !Self::FIXED))
    }

    #[inline]
    pub fn has_ended(self, expiry: KeyExpiry) -> bool {
        match self.fixed_end() {
            Some(end) => end <= expiry.now,
            None => self.0 < expiry.appended_before.0,
        }
    }
}

/// How far keys have expired. Neither age ever goes back.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyExpiry {
    /// The log's age.
    pub now: LogAge,
    /// The keys that live for `keys.ttl` have expired if they were appended before this age.
    pub appended_before: LogAge,
}
