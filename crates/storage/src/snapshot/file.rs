//! Reads and writes a whole snapshot, and converts those of older format versions.

use std::path::Path;

use embarcadero_protocol::{Error, Result};
use embarcadero_sequencer::keys::IdempotencyKeyRow;
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_sequencer::{SavedSequencerState, SavedSequencerStateV2, SavedSequencerStateV3};
use serde::{Deserialize, Serialize};

use super::head::{
    FILES, FORMAT, SnapshotHeader, SnapshotHeaderAndStreams, WITH_OWNERS, WITH_STREAMS,
};
use crate::journal::{Disk, IncarnationAndClockHistory, LogPosition, ReadOnlyJournal, damaged};
use crate::keys::{KeyFileMetaV1, KeyFileSet};
use crate::metadata::{MetadataState, MetadataStateV2, MetadataStateV3};

const SPARE: &str = "snapshot.spare";
/// The first version that has tokens.
const WITH_TOKENS: u32 = 2;

/// All of a log's state at the start of a segment. The fields are stored in this order.
#[derive(Serialize)]
pub struct Snapshot {
    pub header: SnapshotHeader,
    pub streams: StreamTable,
    pub(super) state: SavedSequencerState,
    pub(super) metadata: MetadataState,
    pub key_files: KeyFileSet,
    /// The keys that release 0.1 had not yet moved into a file.
    pub(super) keys: Vec<IdempotencyKeyRow>,
    /// True if the snapshot's version has tokens, and records nothing about the revoked ones.
    #[serde(skip)]
    pub(super) lacks_revoked_tokens: bool,
}

/// The fields of a [`Snapshot`] after its streams. Versions 3 and 4 differ in the first three
/// types.
#[derive(Deserialize)]
struct SnapshotBody<State, Metadata, KeyFiles> {
    state: State,
    metadata: Metadata,
    key_files: KeyFiles,
    keys: Vec<IdempotencyKeyRow>,
}

impl SnapshotBody<SavedSequencerState, MetadataState, KeyFileSet> {
    /// Decodes a body of any version.
    fn decode(version: u32, head: &SnapshotHeaderAndStreams<'_>) -> postcard::Result<Self> {
        let old = match version {
            WITH_OWNERS.. => return postcard::from_bytes(head.rest),
            WITH_STREAMS => {
                let body: SnapshotBody<SavedSequencerStateV3, MetadataStateV3, Vec<KeyFileMetaV1>> =
                    postcard::from_bytes(head.rest)?;
                SnapshotBody {
                    state: SavedSequencerState::from(body.state),
                    metadata: body.metadata,
                    key_files: body.key_files,
                    keys: body.keys,
                }
            }
            _ => {
                let (state, metadata): (SavedSequencerStateV2, MetadataStateV2) =
                    postcard::from_bytes(head.rest)?;
                SnapshotBody {
                    state: SavedSequencerState::from(state),
                    metadata: MetadataStateV3::from(metadata),
                    key_files: Vec::new(),
                    keys: Vec::new(),
                }
            }
        };
        let timeline =
            IncarnationAndClockHistory::starting_at(head.header.position, old.state.incarnation());
        Ok(Self {
            state: old.state,
            metadata: old.metadata.upgrade(&head.streams, timeline),
            key_files: KeyFileSet::from_v1(old.key_files),
            keys: old.keys,
        })
    }
}

impl Snapshot {
    /// The snapshot of a log that has no entries before `position`, or has lost them all.
    pub fn empty(log_id: u128, segment: u64, position: LogPosition) -> Self {
        let metadata = if position.seq == 0 {
            MetadataState::default()
        } else {
            MetadataState::after_lost_entries(position)
        };
        Self {
            header: SnapshotHeader {
                log_id,
                segment,
                position,
            },
            streams: StreamTable::with_default_stream(position.records),
            state: SavedSequencerState::empty_at(position.time),
            metadata,
            key_files: KeyFileSet::default(),
            keys: Vec::new(),
            lacks_revoked_tokens: false,
        }
    }

    /// Reads one copy, if it exists, whichever journal it belongs to.
    pub fn read(disk: &dyn Disk, name: &str) -> Result<Option<Self>> {
        FORMAT.read_with(disk, name, Self::decode_value)
    }

    /// Decodes the bytes of the snapshot file at `path`.
    pub(crate) fn decode(path: &Path, file: Vec<u8>) -> Result<Self> {
        FORMAT.decode(path, file, Self::decode_value)
    }

    fn decode_value(version: u32, bytes: &[u8]) -> postcard::Result<Self> {
        let head = SnapshotHeaderAndStreams::decode(version, bytes)?;
        let body = SnapshotBody::decode(version, &head)?;
        Ok(Self {
            header: head.header,
            streams: head.streams,
            state: body.state,
            metadata: body.metadata,
            key_files: body.key_files,
            keys: body.keys,
            lacks_revoked_tokens: (WITH_TOKENS..WITH_OWNERS).contains(&version),
        })
    }

    /// Reads one copy, if it exists. Fails unless the journal continues from that copy.
    pub fn read_matching(journal: &ReadOnlyJournal, name: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Self::read(journal.disk(), name)? else {
            return Ok(None);
        };
        snapshot.header.require_match(journal, name)?;
        Ok(Some(snapshot))
    }

    /// The copies that can be read, whichever journal they belong to.
    pub fn readable_copies(disk: &dyn Disk) -> Vec<Self> {
        FILES
            .iter()
            .filter_map(|name| Self::read(disk, name).ok().flatten())
            .collect()
    }

    /// Replaces both copies, one after the other, and returns the size of one in bytes.
    pub fn write(&self, disk: &dyn Disk) -> Result<u64> {
        // The names of the key files must be durable before a snapshot refers to them.
        if !self.key_files.files.is_empty() {
            disk.sync_names()?;
        }
        let bytes = FORMAT.encode(self);
        for name in FILES {
            disk.replace(name, SPARE, &bytes)?;
        }
        Ok(bytes.len() as u64)
    }

    /// Overwrites the spare file, which has an earlier snapshot, and so the names of streams that
    /// may have been deleted since.
    pub fn overwrite_spare(disk: &dyn Disk) -> Result<()> {
        let Some(spare) = disk.read(SPARE)? else {
            return Ok(());
        };
        let zeros = vec![0; spare.len()];
        disk.with_reserve(0, &mut || disk.write(SPARE, &zeros).map(drop))
    }
}

/// The error for a trimmed journal that has no usable copy of its snapshot.
pub fn no_usable_snapshot(disk: &dyn Disk) -> Error {
    damaged(format!(
        "{:?} has no usable snapshot, and retention or the cleaner has removed the entries that could rebuild one",
        disk.location()
    ))
}
