//! The fold of the log up to the start of a segment.
//!
//! A snapshot is derived, but once retention has removed what it was folded from, nothing can rebuild
//! it. So it is kept twice.

use serde::{Deserialize, Serialize};

use super::registry::{Registry, Tokens};
use crate::journal::envelope::Envelope;
use crate::journal::{Disk, Journal, Point, damaged};
use crate::sequencer::SavedState;
use crate::{Error, Result};

pub const FILES: [&str; 2] = ["snapshot.1", "snapshot.2"];
const SPARE: &str = "snapshot.spare";
const ENVELOPE: Envelope = Envelope { magic: *b"EMBRCSNP", additions: &[&Tokens::NONE] };

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub log: u128,
    pub segment: u64,
    /// Where that segment starts.
    pub point: Point,
    pub state: SavedState,
    pub registry: Registry,
}

impl Snapshot {
    /// For a journal whose entries before `point` are unknown, or are none.
    pub fn blank(log: u128, segment: u64, point: Point) -> Self {
        let (state, registry) =
            (SavedState::forgotten(point.records, point.time), Registry::forgotten(point.records));
        Self { log, segment, point, state, registry }
    }

    /// One copy, if it exists, whichever journal it belongs to.
    pub fn read(disk: &dyn Disk, name: &str) -> Result<Option<Self>> {
        ENVELOPE.read(disk, name)
    }

    /// One copy, if it exists. It is an error unless the journal goes on from it.
    pub fn read_for(journal: &Journal, name: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Self::read(journal.disk(), name)? else { return Ok(None) };
        let Self { log, segment, point, .. } = snapshot;
        let manifest = journal.manifest;
        if log == manifest.log
            && (manifest.first..=manifest.last).contains(&segment)
            && journal.start_of(segment)? == point
        {
            return Ok(Some(snapshot));
        }
        Err(damaged(format!("{:?} does not fit the journal", journal.disk().path(name))))
    }

    /// Replaces both copies, one after the other, and returns the size of one.
    pub fn write(&self, disk: &dyn Disk) -> Result<u64> {
        let bytes = ENVELOPE.seal(self);
        FILES
            .iter()
            .try_for_each(|name| disk.replace(name, SPARE, &bytes))
            .map(|()| bytes.len() as u64)
    }
}

/// Neither copy is any use, and the journal no longer begins with its first entry.
pub fn lost(disk: &dyn Disk) -> Error {
    damaged(format!(
        "{:?} has no usable snapshot, and retention has removed the entries that could rebuild one",
        disk.location()
    ))
}
