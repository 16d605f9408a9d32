//! How a snapshot begins. That much of it is for readers too, who need the streams when no server runs.

use embarcadero_protocol::Result;
use embarcadero_sequencer::streams::Streams;
use embarcadero_sequencer::streams::StreamsV3;
use serde::{Deserialize, Serialize};

use crate::journal::envelope::Envelope;
use crate::journal::{Journal, Point, damaged};

/// The two copies of the snapshot.
pub const FILES: [&str; 2] = ["snapshot.1", "snapshot.2"];
/// What the names of the files of its keys begin with.
pub const SHELF_PREFIX: &str = "keys-";
/// The envelope of both copies.
pub const ENVELOPE: Envelope = Envelope {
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
pub struct Landmark {
    /// The log's id.
    pub log: u128,
    /// A segment.
    pub segment: u64,
    /// Where that starts.
    pub point: Point,
}

impl Landmark {
    /// An error unless the journal goes on from the snapshot in this file.
    pub fn require_in(&self, journal: &Journal, name: &str) -> Result<()> {
        let (
            Self {
                log,
                segment,
                point,
            },
            manifest,
        ) = (*self, journal.manifest);
        if log == manifest.log
            && (manifest.first..=manifest.last).contains(&segment)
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
pub fn take(version: u32, bytes: &[u8]) -> postcard::Result<(Landmark, Streams, &[u8])> {
    let (landmark, rest): (Landmark, _) = postcard::take_from_bytes(bytes)?;
    let (streams, rest) = match version {
        WITH_OWNERS.. => postcard::take_from_bytes(rest)?,
        WITH_STREAMS => {
            let (streams, rest): (StreamsV3, _) = postcard::take_from_bytes(rest)?;
            (streams.into(), rest)
        }
        _ => (Streams::lone(landmark.point.records), rest),
    };
    Ok((landmark, streams, rest))
}
