//! The fold of the log up to the start of a segment.
//!
//! A snapshot is derived, but once retention has removed what it was folded from, nothing can rebuild
//! it. So it is kept twice.

use embarcadero_protocol::{Error, Result};
use embarcadero_sequencer::streams::{KeyRow, Streams};
use embarcadero_sequencer::{SavedState, SavedStateV2, SavedStateV3};
use embarcadero_storage::journal::{Disk, Journal, Point, Timeline, damaged};
use embarcadero_storage::stored::{self, ENVELOPE, Landmark};
use serde::Serialize;

use super::registry::{Registry, RegistryV2, RegistryV3};
use super::shelf::Shelf;

pub use embarcadero_storage::stored::FILES;

const SPARE: &str = "snapshot.spare";

#[derive(Serialize)]
pub struct Snapshot {
    pub at: Landmark,
    pub streams: Streams,
    pub state: SavedState,
    pub registry: Registry,
    /// The live keys, oldest first: those in files of their own, and then the rest.
    pub shelves: Vec<Shelf>,
    pub keys: Vec<KeyRow>,
    /// It is of a version that records nothing of the tokens which had been revoked.
    #[serde(skip)]
    pub lacks_token_history: bool,
}

impl Snapshot {
    /// For a journal whose entries before `point` are unknown, or are none.
    pub fn blank(log: u128, segment: u64, point: Point) -> Self {
        Self {
            at: Landmark {
                log,
                segment,
                point,
            },
            streams: Streams::lone(point.records),
            state: SavedState::forgotten(point.time),
            registry: if point.seq == 0 {
                Registry::default()
            } else {
                Registry::forgotten(point)
            },
            shelves: Vec::new(),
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
                    let (state, registry, shelves, keys): (SavedStateV3, RegistryV3, _, _) =
                        postcard::from_bytes(rest)?;
                    let state = SavedState::from(state);
                    let timeline = Timeline::starting_at(at.point, state.incarnation());
                    (state, registry.upgrade(&streams, timeline), shelves, keys)
                }
                _ => {
                    let (state, registry): (SavedStateV2, RegistryV2) = postcard::from_bytes(rest)?;
                    let state = SavedState::from(state);
                    let timeline = Timeline::starting_at(at.point, state.incarnation());
                    let registry = RegistryV3::from(registry).upgrade(&streams, timeline);
                    (state, registry, Vec::new(), Vec::new())
                }
            };
            let lacks_token_history = (stored::WITH_TOKENS..stored::WITH_OWNERS).contains(&version);
            Ok(Self {
                at,
                streams,
                state,
                registry,
                shelves,
                keys,
                lacks_token_history,
            })
        })
    }

    /// One copy, if it exists. It is an error unless the journal goes on from it.
    pub fn read_for(journal: &Journal, name: &str) -> Result<Option<Self>> {
        let Some(snapshot) = Self::read(journal.disk(), name)? else {
            return Ok(None);
        };
        snapshot
            .at
            .require_in(journal, name)
            .map(|()| Some(snapshot))
    }

    /// Replaces both copies, one after the other, and returns the size of one.
    pub fn write(&self, disk: &dyn Disk) -> Result<u64> {
        if !self.shelves.is_empty() {
            disk.sync_names()?;
        }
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
