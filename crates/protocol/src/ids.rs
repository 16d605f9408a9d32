//! Sequence numbers and ids. Each kind has its own type, so that two kinds cannot be mixed up.

use std::fmt;

macro_rules! sequence_number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

sequence_number! {
    /// An entry's position in the whole log, from 1. Batches and events share these numbers.
    GlobalSeq
}
sequence_number! {
    /// A record's position in its stream, from 1. Only removed records leave holes.
    StreamSeq
}

impl StreamSeq {
    /// The number of the last record in a batch of `records` records that starts at `self`.
    #[inline]
    #[doc(hidden)]
    pub fn last_of(self, records: u32) -> Self {
        Self((self.0 + u64::from(records)).saturating_sub(1))
    }

    /// Describes a batch of `records` records that starts at `self`, as in "records 5 to 9".
    #[doc(hidden)]
    pub fn describe_range(self, records: u32) -> String {
        match records {
            1 => format!("record {self}"),
            _ => format!("records {self} to {}", self.last_of(records)),
        }
    }
}

sequence_number! {
    /// A batch's position in its session, from 1.
    ClientSeq
}

/// Sixteen bytes that a publisher stores with a batch, such as its position in its input.
pub type Checkpoint = [u8; 16];

/// A stream's id, which is never reused. The low 25 bits are the stream's *slot* in the table of
/// streams, and the others are a *generation* that counts the slot's earlier streams.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct StreamId(pub u32);

impl StreamId {
    /// The stream that every log has from the start.
    pub const DEFAULT: Self = Self(0);
    /// The name of the default stream.
    pub const DEFAULT_NAME: &str = "default";
    /// The longest stream name, in bytes.
    pub const MAX_NAME: usize = 255;
    /// The highest slot.
    pub const MAX_SLOT: u32 = 1 << 24;
    const SLOT_BITS: u32 = 25;
    /// The generation after this one is kept for marking a slot as vacant.
    const LAST_GENERATION: u32 = 126;

    /// The stream's slot, as an array index.
    #[inline]
    pub fn index(self) -> usize {
        (self.0 & ((1 << Self::SLOT_BITS) - 1)) as usize
    }

    #[inline]
    pub fn generation(self) -> u32 {
        self.0 >> Self::SLOT_BITS
    }

    /// True if a stream can have this id.
    #[inline]
    pub fn is_valid(self) -> bool {
        self.index() <= Self::MAX_SLOT as usize && self.generation() <= Self::LAST_GENERATION
    }

    /// The id of the slot's next stream, unless the slot has used all of its generations.
    pub fn next_generation(self) -> Option<Self> {
        (self.generation() < Self::LAST_GENERATION).then(|| Self(self.0 + (1 << Self::SLOT_BITS)))
    }

    /// The id of the slot's previous stream, if it had one.
    pub fn previous_generation(self) -> Option<Self> {
        self.0.checked_sub(1 << Self::SLOT_BITS).map(Self)
    }
}

/// The records that a reader reads, and that a cursor's position counts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum StreamScope {
    /// The records of one stream, numbered as in that stream.
    Stream(StreamId),
    /// The records of all streams, numbered from 1 in the order of the log.
    All,
    /// The records of some streams, numbered as in `All`. In a cursor's id, the number is a hash of
    /// the reader's prefixes, so that readers of different prefixes share no cursor.
    Several(u64),
}

impl StreamScope {
    /// The scope of a reader of a list of streams and of these prefixes.
    pub fn several(prefixes: &[String]) -> Self {
        let hash = |prefix: &String| xxhash_rust::xxh3::xxh3_64(prefix.as_bytes());
        let distinct: std::collections::BTreeSet<u64> = prefixes.iter().map(hash).collect();
        Self::Several(distinct.into_iter().fold(0, u64::wrapping_add))
    }

    /// The hash of the scope's prefixes in hexadecimal, if it has any.
    pub fn prefixes_hash(self) -> Option<String> {
        match self {
            Self::Several(hash @ 1..) => Some(format!("{hash:016x}")),
            _ => None,
        }
    }

    /// True if the scope's positions count the records of all streams.
    #[inline]
    pub fn counts_all_streams(self) -> bool {
        !matches!(self, Self::Stream(_))
    }

    /// The default stream.
    pub const DEFAULT: Self = Self::Stream(StreamId::DEFAULT);

    /// True if the scope's positions count the records of `stream`.
    #[inline]
    pub fn includes(self, stream: StreamId) -> bool {
        self.counts_all_streams() || self == Self::Stream(stream)
    }
}

/// Client names are hashed into this many buckets, and each bucket belongs to one shard. A session
/// id contains its bucket, so the id leads to its shard for any number of shards.
pub const BUCKETS: usize = 64;

/// Identifies a session: one client's publishing, from its open to its end. A log never assigns an
/// id twice.
//
// From the most significant bit: a generation of 31 bits, a slot of 27 and a bucket of 6.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct SessionId(pub u64);

impl SessionId {
    /// The id in entries that belong to no session.
    #[doc(hidden)]
    pub const NONE: Self = Self(0);
    #[doc(hidden)]
    pub const LAST_GENERATION: u32 = u32::MAX >> 1;

    #[inline]
    #[doc(hidden)]
    pub fn new(index: u32, generation: u32) -> Self {
        Self(u64::from(generation) << 33 | u64::from(index))
    }

    /// Stands in for the id of a session that has been requested in `bucket` but has not been
    /// opened. The placeholder has generation zero, which no real session has.
    #[doc(hidden)]
    pub fn placeholder_in(bucket: usize) -> Self {
        Self(bucket as u64)
    }

    #[inline]
    #[doc(hidden)]
    pub fn bucket(self) -> usize {
        self.0 as usize % BUCKETS
    }

    /// The slot and the bucket together, which form a dense index over all sessions.
    #[inline]
    #[doc(hidden)]
    pub fn index(self) -> usize {
        (self.0 & ((1 << 33) - 1)) as usize
    }

    #[inline]
    #[doc(hidden)]
    pub fn slot(self) -> usize {
        self.index() / BUCKETS
    }

    #[inline]
    #[doc(hidden)]
    pub fn generation(self) -> u32 {
        (self.0 >> 33) as u32
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A lane's number, from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u16);

impl LaneId {
    /// The number as an array index.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

impl fmt::Display for LaneId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies a region by its log and its incarnation of that log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionIdentity {
    /// The log's id.
    pub log: u128,
    /// Distinguishes this region from the log's earlier and later regions.
    pub incarnation: u64,
}

/// Where in the log an incarnation began. It is serialized as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct IncarnationStart {
    /// The incarnation's number.
    pub incarnation: u64,
    /// The last entry that the incarnation inherited from the one before it.
    pub base: u64,
}

impl From<(u64, u64)> for IncarnationStart {
    fn from((incarnation, base): (u64, u64)) -> Self {
        Self { incarnation, base }
    }
}

impl From<IncarnationStart> for (u64, u64) {
    fn from(start: IncarnationStart) -> Self {
        (start.incarnation, start.base)
    }
}

/// A log's latest incarnations, oldest first.
pub type IncarnationHistory = Vec<IncarnationStart>;
