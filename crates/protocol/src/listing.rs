//! The answer to a query about streams. It comes from the server, or from the journal while no
//! server runs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, GlobalSeq, Result, StreamId, StreamSeq, StreamSettings};

/// Some of a log's streams, as they were after the entry `as_of`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamListing {
    #[serde(with = "hex")]
    pub log: u128,
    pub incarnation: u64,
    pub as_of: GlobalSeq,
    /// The number of records in all of the log's streams.
    pub records: u64,
    pub streams: Vec<StreamDescription>,
}

/// Writes a log id in hexadecimal, as a status does, since few JSON parsers take 128-bit numbers.
mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(log: &u128, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{log:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(de::Error::custom)
    }
}

impl StreamListing {
    /// The most rows that the sequencer copies at once.
    pub const PAGE_ROWS: u32 = 256;
    pub const MEMBERS_HELP: &str = "an admin can add one with `embarcadero stream grant`";

    /// Describes the streams whose creation comes after the entry `durable` as not yet created.
    /// After a crash, such a stream's id could be given to another stream.
    pub fn hide_created_after(&mut self, durable: GlobalSeq) {
        self.streams.retain_mut(|row| {
            if row.created <= durable {
                return true;
            }
            let previous = row.id.previous_generation();
            if let Some(previous) = previous {
                *row = StreamDescription::of_deleted(previous, row.last_removal);
            }
            previous.is_some()
        });
    }

    /// Takes some streams out of a page. Clients count a full page's rows to find the next page, so
    /// there a hidden stream leaves an empty row. The last page needs none.
    pub fn hide_rows(&mut self, page_size: usize, is_hidden: impl Fn(&StreamDescription) -> bool) {
        if self.streams.len() < page_size {
            self.streams.retain(|row| !is_hidden(row));
        }
        for row in self.streams.iter_mut().filter(|row| is_hidden(row)) {
            *row = StreamDescription {
                id: StreamId(row.id.index() as u32),
                private: true,
                ..StreamDescription::default()
            };
        }
    }

    /// Fails unless the listing has the stream that was asked for by name, and `actor` may use it.
    pub fn require_access(self, name: &str, actor: Option<&str>) -> Result<Self> {
        match self.streams.first().filter(|row| !row.deleted) {
            Some(row) if row.allowed => Ok(self),
            Some(_) => Err(Self::not_a_member(name, actor.unwrap_or_default())),
            None => Err(Self::unknown_stream(name)),
        }
    }

    pub fn unknown_stream(name: &str) -> Error {
        Error::new(
            ErrorCode::UnknownStream,
            format!("there is no stream {name:?}"),
        )
        .with_help("see `embarcadero stream list`, or make it with `embarcadero stream create`")
    }

    pub fn not_a_member(name: &str, actor: &str) -> Error {
        Error::new(
            ErrorCode::NotAMember,
            format!("{actor:?} is not a member of the private stream {name:?}"),
        )
        .with_help(Self::MEMBERS_HELP)
    }
}

/// The description of one stream, as a query returns it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamDescription {
    /// The stream's id.
    pub id: StreamId,
    /// The stream's name.
    pub name: String,
    /// True if only members may use the stream.
    pub private: bool,
    /// True if the actor who asked may use the stream.
    pub allowed: bool,
    /// The stream has no record in this entry or in any earlier entry.
    pub created: GlobalSeq,
    /// The stream's last record, or zero.
    pub last_seq: StreamSeq,
    /// True if the row is that of a vacant slot. Only `id` and `last_removal` then say anything.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted: bool,
    /// The last entry that has removed records of this stream, or of an earlier stream in its slot,
    /// or that has changed its settings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_removal: GlobalSeq,
    /// The last record that a trim has removed, or zero.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trimmed_through: StreamSeq,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_erasures: bool,
    /// Some of the erased records, if the query has asked for them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub erased: Vec<Range<u64>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: StreamSettings,
    /// If the query has asked for usage: the lowest record at which a reader can start, and the
    /// bytes of the stream's batches in the journal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_seq: StreamSeq,
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StreamDescription {
    /// The most ranges in [`erased`](Self::erased).
    pub const MAX_ERASED_RANGES: usize = 1024;

    /// The row of a vacant slot, whose last stream was `id`.
    pub fn of_deleted(id: StreamId, last_removal: GlobalSeq) -> Self {
        Self {
            id,
            private: true,
            deleted: true,
            last_removal,
            ..Self::default()
        }
    }
}
