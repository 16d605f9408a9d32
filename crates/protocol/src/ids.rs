//! The numbers that name things, each with its own type.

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
    /// An entry's place in the whole log, from 1. Batches and events share these numbers.
    GlobalSeq
}
sequence_number! {
    /// A record's place in its stream, from 1, with no holes.
    StreamSeq
}

impl StreamSeq {
    /// The last of this many records, of which this is the first.
    #[inline]
    #[doc(hidden)]
    pub fn last_of(self, records: u32) -> Self {
        Self((self.0 + u64::from(records)).saturating_sub(1))
    }

    /// The same records, for people to read.
    #[doc(hidden)]
    pub fn describe(self, records: u32) -> String {
        match records {
            1 => format!("record {self}"),
            _ => format!("records {self} to {}", self.last_of(records)),
        }
    }
}

sequence_number! {
    /// A batch's place in its session, from 1.
    ClientSeq
}

/// A stream's number. They are given out in order, and never again.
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
    /// The stream that exists unasked.
    pub const DEFAULT: Self = Self(0);
    /// Its name.
    pub const DEFAULT_NAME: &str = "default";
    /// The longest name, in bytes.
    pub const MAX_NAME: usize = 255;
    /// No stream has a higher number.
    pub const MAX: Self = Self(1 << 24);

    /// The number as an array index.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a reader reads, and a cursor counts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Scope {
    /// One stream's records, by their own numbers.
    Stream(StreamId),
    /// The records of all streams, numbered from 1 in the order of the log.
    All,
}

impl Scope {
    /// The stream that exists unasked.
    pub const DEFAULT: Self = Self::Stream(StreamId::DEFAULT);

    /// Whether it has a stream's records.
    #[inline]
    pub fn has(self, stream: StreamId) -> bool {
        self == Self::All || self == Self::Stream(stream)
    }
}

/// Client names are hashed into this many buckets, and buckets are dealt to shards. A session's id
/// holds its bucket, so it finds its shard whatever their number.
pub const BUCKETS: usize = 64;

/// One run of a client. An id is never given out twice in a log.
//
// From the top: a generation of 31 bits, a slot of 27, a bucket of 6.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct SessionId(pub u64);

impl SessionId {
    /// Stands in the entries that belong to no session.
    #[doc(hidden)]
    pub const NONE: Self = Self(0);
    #[doc(hidden)]
    pub const LAST_GENERATION: u32 = u32::MAX >> 1;

    #[doc(hidden)]
    pub fn new(index: u32, generation: u32) -> Self {
        Self(u64::from(generation) << 33 | u64::from(index))
    }

    /// What stands for the session in a header that asks for one. No session has generation zero.
    #[doc(hidden)]
    pub fn wanted_in(bucket: usize) -> Self {
        Self(bucket as u64)
    }

    #[inline]
    #[doc(hidden)]
    pub fn bucket(self) -> usize {
        self.0 as usize % BUCKETS
    }

    /// The slot and the bucket together: dense over all sessions.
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

impl std::fmt::Display for LaneId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Which log a region holds, and which life of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The log's id.
    pub log: u128,
    /// Counts the regions that the log has had.
    pub incarnation: u64,
}

/// A log's latest incarnations, oldest first, each with the last entry that it took over.
pub type Lineage = Vec<(u64, u64)>;
