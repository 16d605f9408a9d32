//! The state that is stored in payloads, and that the sequencer does not need: clients' progress,
//! cursors and tokens. The timeline is kept with them.

mod client_progress;
mod cursors;
mod tokens;

use std::collections::BTreeMap;

use embarcadero_protocol::{
    Checkpoint, Entry, EntryWords, MetadataRecord, StreamAdminChangeKind, StreamId, StreamScope,
};
use embarcadero_sequencer::streams::StreamTable;
use serde::{Deserialize, Serialize};

use crate::journal::{IncarnationAndClockHistory, LogPosition};
use tokens::TokenStoreV3;

pub use client_progress::{ClientProgressTable, ClientStreamProgress};
pub use cursors::{SavedCursors, UnownedCursor};
pub use tokens::{HighestTokenPrivilege, TokenStore};

/// The metadata of a log, as the result of applying its entries in order.
#[derive(Default, Serialize, Deserialize)]
pub struct MetadataState {
    /// The records so far, in all streams.
    pub records: u64,
    last_stream: StreamId,
    pub clients: ClientProgressTable,
    pub cursors: SavedCursors,
    pub tokens: TokenStore,
    /// Also set once entries are lost, since a stream whose creation is lost becomes private.
    pub may_have_private_stream: bool,
    pub timeline: IncarnationAndClockHistory,
}

/// [`MetadataState`] as snapshots of version 3 store it.
#[derive(Deserialize)]
pub(crate) struct MetadataStateV3 {
    records: u64,
    last_stream: StreamId,
    clients: ClientProgressTable,
    cursors: BTreeMap<(String, StreamScope), u64>,
    tokens: TokenStoreV3,
}

/// [`MetadataState`] as snapshots of versions 1 and 2 store it.
#[derive(Deserialize)]
pub(crate) struct MetadataStateV2 {
    records: u64,
    /// By session slot: a checksum of the slot's client, and that client's checkpoint.
    checkpoints: BTreeMap<u32, (u32, Checkpoint)>,
    cursors: BTreeMap<String, u64>,
    tokens: TokenStoreV3,
}

impl From<MetadataStateV2> for MetadataStateV3 {
    fn from(old: MetadataStateV2) -> Self {
        let cursors = old
            .cursors
            .into_iter()
            .map(|(name, position)| ((name, StreamScope::DEFAULT), position))
            .collect();
        Self {
            records: old.records,
            last_stream: StreamId::DEFAULT,
            clients: old.checkpoints.into(),
            cursors,
            tokens: old.tokens,
        }
    }
}

impl MetadataStateV3 {
    /// The result's highest token privilege covers only the tokens that still exist.
    pub fn upgrade(
        self,
        streams: &StreamTable,
        timeline: IncarnationAndClockHistory,
    ) -> MetadataState {
        let tokens = TokenStore::from(self.tokens);
        let mut cursors = SavedCursors::default();
        for ((name, scope), position) in self.cursors {
            cursors.set_unowned(name, scope, position, &tokens);
        }
        MetadataState {
            records: self.records,
            last_stream: self.last_stream,
            clients: self.clients,
            cursors,
            tokens,
            may_have_private_stream: streams.has_private(),
            timeline,
        }
    }
}

impl MetadataState {
    /// The metadata of a log whose entries up to this position are all lost.
    pub(crate) fn after_lost_entries(position: LogPosition) -> Self {
        let mut metadata = Self {
            records: position.records,
            timeline: IncarnationAndClockHistory::starting_at(position, 0),
            ..Self::default()
        };
        metadata.apply_lost_entries();
        metadata
    }

    /// Whether the log is known never to have had a token or a private stream.
    pub fn is_public(&self) -> bool {
        self.tokens.highest_privilege == HighestTokenPrivilege::None
            && !self.may_have_private_stream
    }

    /// The highest stream that the log has created.
    pub fn last_stream(&self) -> StreamId {
        self.last_stream
    }

    /// Applies one entry. A void entry has an empty payload.
    #[inline]
    pub fn apply(&mut self, words: &EntryWords, payload: &[u8]) {
        match Entry::decode_committed(words) {
            Some((batch, first)) => {
                self.last_stream = self.last_stream.max(batch.stream());
                self.timeline.apply_batch(words);
                self.clients.apply_batch(&batch, first, payload);
            }
            None => self.apply_control_entry(words, payload),
        }
        self.records += Entry::extent(words).1;
    }

    fn apply_control_entry(&mut self, words: &EntryWords, payload: &[u8]) {
        let Some((entry, time)) = Entry::decode(*words) else {
            return;
        };
        self.timeline.apply(&entry, time);
        match entry {
            Entry::Metadata { .. } if payload.is_empty() => self.tokens.suspend_all(),
            Entry::Metadata { .. } => {
                if let Some(record) = MetadataRecord::decode(payload) {
                    self.apply_record(record);
                }
            }
            Entry::Hole { .. } => self.apply_lost_entries(),
            Entry::StreamChanged(change) => {
                self.last_stream = self.last_stream.max(change.stream);
                self.may_have_private_stream |= change.kind == StreamAdminChangeKind::CreatePrivate;
            }
            _ => self.clients.apply(&entry, payload, self.last_stream),
        }
    }

    fn apply_lost_entries(&mut self) {
        self.tokens.suspend_all();
        self.may_have_private_stream = true;
    }

    /// Whether a repair has given up the scope's stream. The next stream to get its number must not
    /// inherit its cursors.
    fn is_lost(&self, scope: StreamScope) -> bool {
        matches!(scope, StreamScope::Stream(stream) if stream > self.last_stream)
    }

    /// Applies the payload of a metadata entry.
    pub fn apply_record(&mut self, record: MetadataRecord) {
        match record {
            MetadataRecord::SetOwnedCursors(moves) => {
                for (key, position) in moves {
                    if !self.is_lost(key.scope) {
                        self.cursors.set(key, position);
                    }
                }
            }
            MetadataRecord::DeleteOwnedCursors(keys) => {
                for key in &keys {
                    self.cursors.delete(key);
                }
            }
            MetadataRecord::CreateToken(token) => self.tokens.create(token),
            MetadataRecord::RevokeToken { name } => self.tokens.revoke(&name),
            MetadataRecord::ResumeToken { name } => self.tokens.resume(&name),
            // The remaining kinds are in journals that release 0.1 wrote.
            MetadataRecord::SetDefaultCursor { name, position } => {
                self.cursors
                    .set_unowned(name, StreamScope::DEFAULT, position, &self.tokens);
            }
            MetadataRecord::SetCursor { scope, .. } if self.is_lost(scope) => {}
            MetadataRecord::SetCursor {
                name,
                scope,
                position,
            } => {
                self.cursors
                    .set_unowned(name, scope, position, &self.tokens);
            }
            MetadataRecord::DeleteCursors { name } => {
                self.cursors.unowned.retain(|(other, _), _| *other != name);
            }
            MetadataRecord::DeleteCursor { name, scope } => {
                self.cursors.unowned.remove(&(name, scope));
            }
        }
    }
}
