//! What a server says of some of its streams, and what is found in the journal in its absence.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, GlobalSeq, Result, StreamId, StreamSeq};

/// Some streams, as they were after one entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    #[serde(with = "hex")]
    pub log: u128,
    pub incarnation: u64,
    pub as_of: GlobalSeq,
    /// In all of the log's streams.
    pub records: u64,
    pub streams: Vec<StreamRow>,
}

/// As in a status, since few readers of JSON take 128 bits for a number.
mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(log: &u128, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{log:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(de::Error::custom)
    }
}

impl Listing {
    /// The most rows that the sequencer copies at once.
    pub const PAGE: u32 = 256;
    pub const MEMBERS_HELP: &str = "an admin can add one with `embarcadero stream grant`";

    /// An error unless it has the stream that was asked for by name, and the actor may use that.
    pub fn require(self, name: &str, actor: Option<&str>) -> Result<Self> {
        match self.streams.first() {
            Some(row) if row.allowed => Ok(self),
            Some(_) => Err(Self::not_a_member(name, actor.unwrap_or_default())),
            None => Err(Error::new(
                ErrorCode::UnknownStream,
                format!("there is no stream {name:?}"),
            )
            .with_help(
                "see `embarcadero stream list`, or make it with `embarcadero stream create`",
            )),
        }
    }

    pub fn not_a_member(name: &str, actor: &str) -> Error {
        Error::new(
            ErrorCode::NotAMember,
            format!("{actor:?} is not a member of the private stream {name:?}"),
        )
        .with_help(Self::MEMBERS_HELP)
    }
}

/// One stream, for whoever has asked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamRow {
    /// Its number.
    pub id: StreamId,
    /// Its name.
    pub name: String,
    /// Whether only members may use it.
    pub private: bool,
    /// Whether the asker may.
    pub allowed: bool,
    /// It has no record in this entry, or before it.
    pub created: GlobalSeq,
    /// Its last record, or zero.
    pub last_seq: StreamSeq,
}
