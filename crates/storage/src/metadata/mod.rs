//! The state that is stored in payloads, and that the sequencer does not need: clients' progress,
//! cursors, groups and tokens. The timeline is kept with them.

mod client_progress;
mod cursors;
mod groups;
mod tokens;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use client_progress::{ClientProgressTable, ClientStreamProgress};
pub use cursors::{SavedCursors, UnownedCursor};
use embarcadero_protocol::group::GroupProgress;
use embarcadero_protocol::{
    Checkpoint, Entry, EntryWords, KafkaGroupId, MetadataRecord, StreamAdminChange,
    StreamAdminChangeKind, StreamId, StreamScope, StreamSettings, atomic,
};
use embarcadero_sequencer::streams::StreamTable;
pub use groups::{DoneRecords, SavedGroup, SavedGroups};
use serde::{Deserialize, Serialize};
use tokens::TokenStoreV3;
pub use tokens::{HighestTokenPrivilege, TokenStore};

use crate::journal::removal_file::RemovalEntries;
use crate::journal::{IncarnationAndClockHistory, LogPosition};

/// On average, a deletion pays for a scan of this many cursors and rows of progress.
const ROWS_PER_DELETION: usize = 64;

/// The metadata of a log, as the result of applying its entries in order.
#[derive(Default, Serialize, Deserialize)]
pub struct MetadataState {
    /// The records so far, in all streams.
    pub records: u64,
    /// The highest slot that has had a stream.
    last_stream: StreamId,
    pub clients: ClientProgressTable,
    pub cursors: SavedCursors,
    pub tokens: TokenStore,
    /// Also set once entries are lost, since a stream whose creation is lost becomes private.
    pub may_have_private_stream: bool,
    pub timeline: IncarnationAndClockHistory,
    /// The last entry that has removed records or changed a stream's settings, or zero.
    pub last_removal: u64,
    /// The entry of the last request to clean, or zero.
    pub clean_requested: u64,
    pub groups: SavedGroups,
    /// The Kafka groups that have members, as their coordinator has encoded them.
    pub kafka_groups: BTreeMap<KafkaGroupId, Vec<u8>>,
    /// Changes whenever an actor may have lost the right to read a stream.
    #[serde(skip)]
    pub access_version: u64,
    /// The changes of each stream's settings, until the cleaner has applied the last of them.
    #[serde(skip)]
    pub settings_changes: HashMap<StreamId, SettingsChanges>,
    /// The deletions, trims and erasures that the file `removals` does not have yet.
    #[serde(skip)]
    pub unsaved_removals: RemovalEntries,
    /// The deleted streams whose cursors and clients' progress are still to be dropped. Both tables
    /// must be scanned for that, so one scan serves many deletions.
    #[serde(skip)]
    deleted_streams: HashSet<StreamId>,
}

/// The entries that have changed one stream's settings.
#[derive(Clone, Copy, Default)]
pub struct SettingsChanges {
    pub last: u64,
    /// The last of those that has left the stream without compaction, or zero.
    pub last_without_compaction: u64,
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
            ..MetadataState::default()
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

    /// The highest slot that has had a stream.
    pub fn last_stream(&self) -> StreamId {
        self.last_stream
    }

    /// Applies one entry. A void entry has an empty payload.
    #[inline]
    pub fn apply(&mut self, words: &EntryWords, payload: &[u8]) {
        match Entry::decode_committed(words) {
            Some((batch, first)) => {
                self.note_stream(batch.stream());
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
            Entry::Acknowledged { .. } => {
                let entry = self.timeline.last_entry();
                let last_slot = self.last_stream.index();
                let leases = atomic::leases_in(payload).into_iter().flatten();
                for lease in leases.filter(|lease| lease.stream.index() <= last_slot) {
                    self.groups.mark_done(
                        lease.group,
                        lease.stream,
                        lease.first..=lease.last,
                        entry,
                    );
                }
            }
            Entry::Hole { .. } => self.apply_lost_entries(),
            Entry::StreamChanged(change) if change.kind == StreamAdminChangeKind::Confine => {
                self.access_version += 1;
                if payload.is_empty() {
                    self.tokens.suspend_all();
                }
            }
            Entry::StreamChanged(change) => self.apply_stream_change(change, words, payload),
            _ => self.clients.apply(&entry, payload, self.last_stream),
        }
    }

    /// Notes that the log has had this stream.
    #[inline]
    pub fn note_stream(&mut self, stream: StreamId) {
        self.last_stream = self.last_stream.max(StreamId(stream.index() as u32));
    }

    fn apply_stream_change(
        &mut self,
        change: StreamAdminChange,
        words: &EntryWords,
        payload: &[u8],
    ) {
        let seq = self.timeline.last_entry();
        self.note_stream(change.stream);
        self.may_have_private_stream |= change.kind == StreamAdminChangeKind::CreatePrivate;
        self.access_version += u64::from(change.kind.changes_members());
        if change.kind.removes_or_configures() {
            self.last_removal = seq;
        }
        if change.kind == StreamAdminChangeKind::Configure {
            let changes = self.settings_changes.entry(change.stream).or_default();
            changes.last = seq;
            if !StreamSettings::decode(payload).is_some_and(|settings| settings.compact) {
                changes.last_without_compaction = seq;
            }
        }
        if change.kind.removes() {
            self.unsaved_removals.insert(seq, *words);
        }
        if change.kind == StreamAdminChangeKind::Delete {
            self.deleted_streams.insert(change.stream);
            let rows =
                self.cursors.owned.len() + self.clients.row_count() + self.groups.row_count();
            if self.deleted_streams.len() > rows / ROWS_PER_DELETION {
                self.drop_deleted_streams();
            }
        }
    }

    /// Drops the cursors and the clients' progress in streams that have been deleted. Call this
    /// before listing, counting or saving those.
    pub fn drop_deleted_streams(&mut self) {
        if !self.deleted_streams.is_empty() {
            let deleted = std::mem::take(&mut self.deleted_streams);
            self.cursors.drop_streams(&deleted);
            self.clients.drop_streams(&deleted);
            self.groups.drop_streams(&deleted);
        }
    }

    fn apply_lost_entries(&mut self) {
        self.tokens.suspend_all();
        self.may_have_private_stream = true;
    }

    /// Whether a repair has given up the scope's stream. The next stream to get its number must not
    /// inherit its cursors, or its place in a group.
    fn is_lost(&self, scope: StreamScope) -> bool {
        matches!(scope, StreamScope::Stream(stream) if stream.index() > self.last_stream.index())
    }

    fn without_lost_streams(&self, mut progress: GroupProgress) -> GroupProgress {
        progress
            .done
            .retain(|(stream, _)| !self.is_lost(StreamScope::Stream(*stream)));
        progress
            .failures
            .retain(|(stream, ..)| !self.is_lost(StreamScope::Stream(*stream)));
        progress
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
            MetadataRecord::SetCursorsWithMetadata(moves) => {
                for (key, position, metadata) in moves {
                    if !self.is_lost(key.scope) {
                        self.cursors.set_with_metadata(key, position, metadata);
                    }
                }
            }
            MetadataRecord::SetKafkaGroup(id, Some(state)) => {
                self.kafka_groups.insert(id, state);
            }
            MetadataRecord::SetKafkaGroup(id, None) => {
                self.kafka_groups.remove(&id);
            }
            MetadataRecord::DeleteOwnedCursors(keys) => {
                for key in &keys {
                    self.cursors.delete(key);
                }
            }
            MetadataRecord::CreateToken(token) => self.tokens.create(token),
            MetadataRecord::CreateLimitedToken(token, limits) => {
                // A tenant may read less than the public streams.
                self.may_have_private_stream |= limits.prefix.is_some();
                self.tokens.create_limited(token, limits);
            }
            MetadataRecord::RotateToken { name, hash, old } => self.tokens.rotate(name, hash, old),
            MetadataRecord::RevokeToken { name } => self.tokens.revoke(&name),
            MetadataRecord::ResumeToken { name } => self.tokens.resume(&name),
            MetadataRecord::Clean => self.clean_requested = self.timeline.last_entry(),
            MetadataRecord::CreateGroup {
                group,
                mut definition,
                start,
            } => {
                let is_kept = |stream: &StreamId| !self.is_lost(StreamScope::Stream(*stream));
                definition.streams.retain(is_kept);
                definition.dead_letter = definition.dead_letter.filter(is_kept);
                self.groups
                    .create(group, definition, self.without_lost_streams(start));
            }
            MetadataRecord::DeleteGroup { group } => self.groups.delete(group),
            MetadataRecord::AdvanceGroup { group, progress } => {
                let progress = self.without_lost_streams(progress);
                self.groups
                    .advance(group, progress, self.timeline.last_entry());
            }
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
