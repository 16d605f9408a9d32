//! The fold of the log up to the start of a segment.
//!
//! A snapshot is derived, but once retention has removed what it was folded from, nothing can rebuild
//! it. So it is kept twice.

use embarcadero_protocol::{Error, Result};
use embarcadero_sequencer::streams::{IdempotencyKeyRow, StreamTable};
use embarcadero_sequencer::{SavedSequencerState, SavedSequencerStateV2, SavedSequencerStateV3};
use embarcadero_storage::journal::{Disk, Journal, LogPosition, Timeline, damaged};
use embarcadero_storage::stored::{self, ENVELOPE, SnapshotHeader};
use serde::Serialize;

use super::key_file::KeyFile;
use super::metadata_state::{MetadataState, MetadataStateV2, MetadataStateV3};

pub use embarcadero_storage::stored::FILES;

const SPARE: &str = "snapshot.spare";

#[derive(Serialize)]
pub struct Snapshot {
    pub header: SnapshotHeader,
    pub streams: StreamTable,
    pub state: SavedSequencerState,
    pub metadata: MetadataState,
    /// The live keys, oldest first: those in files of their own, and then the rest.
    pub key_files: Vec<KeyFile>,
    pub keys: Vec<IdempotencyKeyRow>,
    /// It is of a version that records nothing of the tokens which had been revoked.
    #[serde(skip)]
    pub lacks_token_history: bool,
}

impl Snapshot {
    /// For a journal whose entries before `point` are unknown, or are none.
    pub fn empty(log: u128, segment: u64, point: LogPosition) -> Self {
        Self {
            header: SnapshotHeader {
                log_id: log,
                segment,
                position: point,
            },
            streams: StreamTable::with_default_stream(point.records),
            state: SavedSequencerState::empty_at(point.time),
            metadata: if point.seq == 0 {
                MetadataState::default()
            } else {
                MetadataState::after_lost_entries(point)
            },
            key_files: Vec::new(),
            keys: Vec::new(),
            lacks_token_history: false,
        }
    }

    /// One copy, if it exists, whichever journal it belongs to.
    pub fn read(disk: &dyn Disk, name: &str) -> Result<Option<Self>> {
        ENVELOPE.read_with(disk, name, |version, bytes| {
            let (at, streams, rest) = stored::take(version, bytes)?;
            let (state, registry, shelves, keys) = match version {
                stored::WITH_OWNERS.. => postcard::from_bytes(rest)?,
                stored::WITH_STREAMS => {
                    let (state, registry, shelves, keys): (
                        SavedSequencerStateV3,
                        MetadataStateV3,
                        _,
                        _,
                    ) = postcard::from_bytes(rest)?;
                    let state = SavedSequencerState::from(state);
                    let timeline = Timeline::starting_at(at.position, state.incarnation());
                    (state, registry.upgrade(&streams, timeline), shelves, keys)
                }
                _ => {
                    let (state, registry): (SavedSequencerStateV2, MetadataStateV2) =
                        postcard::from_bytes(rest)?;
                    let state = SavedSequencerState::from(state);
                    let timeline = Timeline::starting_at(at.position, state.incarnation());
                    let registry = MetadataStateV3::from(registry).upgrade(&streams, timeline);
                    (state, registry, Vec::new(), Vec::new())
                }
            };
            let lacks_token_history = (stored::WITH_TOKENS..stored::WITH_OWNERS).contains(&version);
            Ok(Self {
                header: at,
                streams,
                state,
                metadata: registry,
                key_files: shelves,
                keys,
                lacks_token_history,
            })
        })
    }

    /// One copy, if it exists. It is an error unless the journal goes on from it.
    pub fn read_matching(journal: &Journal, name: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Self::read(journal.disk(), name)? else {
            return Ok(None);
        };
        snapshot
            .header
            .require_match(journal, name)
            .map(|()| Some(snapshot))
    }

    /// Replaces both copies, one after the other, and returns the size of one.
    pub fn write(&self, disk: &dyn Disk) -> Result<u64> {
        if !self.key_files.is_empty() {
            disk.sync_names()?;
        }
        let bytes = ENVELOPE.encode(self);
        FILES
            .iter()
            .try_for_each(|name| disk.replace(name, SPARE, &bytes))
            .map(|()| bytes.len() as u64)
    }
}

/// Neither copy is any use, and the journal no longer begins with its first entry.
pub fn no_usable_snapshot(disk: &dyn Disk) -> Error {
    damaged(format!(
        "{:?} has no usable snapshot, and retention has removed the entries that could rebuild one",
        disk.location()
    ))
}
