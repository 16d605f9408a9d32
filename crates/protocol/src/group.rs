//! Groups: durable subscriptions that several workers share. This file has the calls about groups,
//! the lease with which a worker holds a record, and what the log stores of a group.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{LogTimestamp, StreamId};

/// Identifies a group. No id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub u32);

/// Which records a group has, and what happens to those that fail.
///
/// ```
/// # use embarcadero_protocol::group::GroupSettings;
/// let settings = GroupSettings::of_streams(["orders"]).max_attempts(3).dead_letter("failed");
/// assert_eq!(settings.ack_wait.as_secs(), 30);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct GroupSettings {
    /// The names of the group's streams.
    pub streams: Vec<String>,
    /// The group also has every stream whose name begins with this, now or later.
    pub prefix: Option<String>,
    /// How long a lease lasts, unless its worker extends it. The default is 30 seconds.
    pub ack_wait: Duration,
    /// After this many failures a record goes to the dead-letter stream. The default is 5.
    pub max_attempts: u32,
    /// The name of the dead-letter stream. Without one, a record is retried for ever.
    pub dead_letter: Option<String>,
    #[doc(hidden)]
    pub start: GroupStart,
}

/// The first record of a new group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupStart {
    #[default]
    FirstKept,
    /// A `stream_seq` in a group of one stream, and otherwise a `global_seq`.
    From(u64),
    Since(LogTimestamp),
}

impl Default for GroupSettings {
    fn default() -> Self {
        Self {
            streams: Vec::new(),
            prefix: None,
            ack_wait: Duration::from_secs(30),
            max_attempts: 5,
            dead_letter: None,
            start: GroupStart::FirstKept,
        }
    }
}

impl GroupSettings {
    /// The longest name of a group, in bytes.
    pub const MAX_NAME: usize = 255;
    /// The most streams that a group can list. A prefix can match any number.
    pub const MAX_STREAMS: usize = 64;

    /// The settings of a group of these streams.
    pub fn of_streams(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            streams: names.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// The settings of a group of the streams with this prefix, apart from its dead-letter stream.
    pub fn of_prefix(prefix: impl Into<String>) -> Self {
        Self {
            prefix: Some(prefix.into()),
            ..Self::default()
        }
    }

    /// Sets [`ack_wait`](#structfield.ack_wait).
    pub fn ack_wait(mut self, time: Duration) -> Self {
        self.ack_wait = time;
        self
    }

    /// Sets [`max_attempts`](#structfield.max_attempts).
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Sets [`dead_letter`](#structfield.dead_letter). The stream must exist.
    pub fn dead_letter(mut self, stream: impl Into<String>) -> Self {
        self.dead_letter = Some(stream.into());
        self
    }

    /// Starts the group at this `stream_seq` if it has one stream, and otherwise at this
    /// `global_seq`. By default a group starts at the first record that is kept.
    pub fn from(mut self, number: u64) -> Self {
        self.start = GroupStart::From(number);
        self
    }

    /// Starts the group at the first record that was ordered at this time or later.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.start = GroupStart::Since(time.into());
        self
    }
}

/// A group, and how far its workers have come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The group's name.
    pub name: String,
    /// The settings with which the group was created.
    pub settings: GroupSettings,
    /// The number of the group's records that are neither acknowledged nor dead-lettered.
    pub lag: u64,
    /// The number of records that workers hold now.
    pub leases: u64,
    /// For how long the oldest of those leases has been held.
    pub oldest_lease: Option<Duration>,
    /// The number of workers that have joined, and have neither left nor fallen silent.
    pub workers: u64,
    /// The number of unacknowledged records that have failed at least once.
    pub failing: u64,
}

/// A worker's hold on one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub group: GroupId,
    pub stream: StreamId,
    /// The record is `last`. Acknowledging it also marks the numbers from `first` on as done, whose
    /// records the group has had no need or no way to read.
    pub first: u64,
    pub last: u64,
    /// The lease's place in the server's table of leases, and a number that nobody can guess.
    pub slot: u32,
    pub nonce: u64,
}

impl Lease {
    pub const LEN: usize = 36;
    /// The most leases that one atomic batch can acknowledge.
    pub const MAX_IN_BATCH: usize = 1024;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let wide = [self.first, self.last, self.nonce].map(u64::to_le_bytes);
        let narrow = [self.group.0, self.stream.0, self.slot].map(u32::to_le_bytes);
        let mut bytes = [0; Self::LEN];
        bytes[..24].copy_from_slice(wide.as_flattened());
        bytes[24..].copy_from_slice(narrow.as_flattened());
        bytes
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let wide = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        let narrow = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        Self {
            first: wide(0),
            last: wide(1),
            nonce: wide(2),
            group: GroupId(narrow(6)),
            stream: StreamId(narrow(7)),
            slot: narrow(8),
        }
    }

    /// Decodes leases that lie end to end. Returns `None` if bytes are left over.
    pub fn decode_all(bytes: &[u8]) -> Option<impl ExactSizeIterator<Item = Self>> {
        let (leases, rest) = bytes.as_chunks();
        rest.is_empty().then(|| leases.iter().map(Self::decode))
    }
}

/// Bytes in a JSON string.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Base64Bytes(String);

impl Base64Bytes {
    pub fn encode(bytes: &[u8]) -> Self {
        Self(STANDARD.encode(bytes))
    }

    pub fn decode(&self) -> Option<Vec<u8>> {
        STANDARD.decode(&self.0).ok()
    }
}

/// [`JobFrame`](crate::wire::JobFrame)s in base64. The JSON string is kept with its quotes, so that
/// neither the server nor a broker searches it for characters to escape.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodedJobs(Box<RawValue>);

impl EncodedJobs {
    pub fn encode(frames: &[u8]) -> Self {
        let mut json = String::with_capacity(frames.len().div_ceil(3) * 4 + 2);
        json.push('"');
        STANDARD.encode_string(frames, &mut json);
        json.push('"');
        Self(RawValue::from_string(json).expect("base64 needs no escapes"))
    }

    /// The bytes of the frames, to within four.
    pub fn decoded_len(&self) -> usize {
        self.0.get().len() / 4 * 3
    }

    pub fn decode(&self) -> Option<Vec<u8>> {
        let text = self.0.get().strip_prefix('"')?.strip_suffix('"')?;
        STANDARD.decode(text).ok()
    }
}

impl Default for EncodedJobs {
    fn default() -> Self {
        Self::encode(&[])
    }
}

/// A worker's call. Every call shows that the worker is alive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkRequest {
    pub group: String,
    /// A random number that the worker has chosen.
    pub worker: u64,
    /// A broker replaces this with the connection's actor.
    #[serde(default)]
    pub actor: String,
    #[serde(flatten)]
    pub action: WorkAction,
}

impl WorkRequest {
    /// A worker that makes no call for this long has gone away.
    pub const WORKER_TIMEOUT: Duration = Duration::from_secs(5);
    /// The longest that a fetch waits for records.
    pub const MAX_WAIT: Duration = Duration::from_secs(1);
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum WorkAction {
    /// Leases up to `count` records, and waits up to `wait_ms` for the first. A fetch that repeats
    /// the worker's last `serial` first gives up the leases of that earlier fetch.
    Fetch {
        serial: u64,
        count: u32,
        wait_ms: u64,
    },
    /// Returns once the acknowledgements are durable.
    Settle(Settlement),
    /// Gives up all of the worker's leases. Those of the fetch `unread` do not count as failures.
    Leave { unread: Option<u64> },
}

/// What a worker has done with some records. Leases are given [encoded](Lease::encode), end to end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settlement {
    pub acknowledge: Base64Bytes,
    pub extend: Base64Bytes,
    pub reject: Vec<Rejection>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rejection {
    pub lease: Base64Bytes,
    /// `None` leaves the delay to the group's backoff.
    pub delay_ms: Option<u64>,
    /// Goes into a header of the dead letter.
    #[serde(default)]
    pub reason: String,
}

impl Rejection {
    /// The most bytes of a reason that are kept.
    pub const MAX_REASON: usize = 1024;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkReply {
    pub ack_wait_ms: u64,
    /// The leased records.
    pub jobs: EncodedJobs,
    /// The number of leases in a settlement that had gone.
    pub lost: u64,
}

/// A group as the log stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupDefinition {
    pub name: String,
    pub settings: GroupSettings,
    /// The ids that the names in `settings` had at the group's creation.
    pub streams: Vec<StreamId>,
    pub dead_letter: Option<StreamId>,
    pub is_dead_letter_private: bool,
}

/// A change to a group's lasting state. Applying one twice does no harm.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupProgress {
    /// Every record of the group up to this entry is done.
    pub done_through_entry: u64,
    /// Records that are acknowledged, or are gone.
    pub done: Vec<(StreamId, RangeInclusive<u64>)>,
    /// Records, each with the number of its failures so far.
    pub failures: Vec<(StreamId, u64, u32)>,
}
