//! How a snapshot begins. That much of it is for readers too, who need the streams when no server runs.

use embarcadero_protocol::Result;
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_sequencer::streams::StreamTableV3;
use serde::{Deserialize, Serialize};

use crate::journal::file_format::FileFormat;
use crate::journal::{Journal, LogPosition, damaged};

/// The two copies of the snapshot.
pub const FILES: [&str; 2] = ["snapshot.1", "snapshot.2"];
/// What the names of the files of its keys begin with.
pub const KEY_FILE_PREFIX: &str = "keys-";
/// The envelope of both copies.
pub const ENVELOPE: FileFormat = FileFormat {
    magic: *b"EMBRCSNP",
    additions: &[&[0, 0], &[], &[]],
};
/// The first version that has tokens.
pub const WITH_TOKENS: u32 = 2;
/// The first version that has streams.
pub const WITH_STREAMS: u32 = 3;
/// The first version that has cursors' owners, suspensions, the history of the tokens, and the timeline.
pub const WITH_OWNERS: u32 = 4;

/// Which place in which log a snapshot is of.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SnapshotHeader {
    /// The log's id.
    pub log_id: u128,
    /// A segment.
    pub segment: u64,
    /// Where that starts.
    pub position: LogPosition,
}

impl SnapshotHeader {
    /// An error unless the journal goes on from the snapshot in this file.
    pub fn require_match(&self, journal: &Journal, name: &str) -> Result<()> {
        let (
            Self {
                log_id: log,
                segment,
                position: point,
            },
            manifest,
        ) = (*self, journal.manifest);
        if log == manifest.log_id
            && (manifest.first_segment..=manifest.last_segment).contains(&segment)
            && journal.start_of(segment)? == point
        {
            return Ok(());
        }
        Err(damaged(format!(
            "{:?} does not fit the journal",
            journal.disk().path(name)
        )))
    }
}

/// Takes a snapshot's place and its streams off its start. They have yet to be [`indexed`](Streams::indexed).
pub fn take(version: u32, bytes: &[u8]) -> postcard::Result<(SnapshotHeader, StreamTable, &[u8])> {
    let (landmark, rest): (SnapshotHeader, _) = postcard::take_from_bytes(bytes)?;
    let (streams, rest) = match version {
        WITH_OWNERS.. => postcard::take_from_bytes(rest)?,
        WITH_STREAMS => {
            let (streams, rest): (StreamTableV3, _) = postcard::take_from_bytes(rest)?;
            (streams.into(), rest)
        }
        _ => (
            StreamTable::with_default_stream(landmark.position.records),
            rest,
        ),
    };
    Ok((landmark, streams, rest))
}
