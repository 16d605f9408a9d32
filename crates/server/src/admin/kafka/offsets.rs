//! A Kafka group's committed offsets, which are cursors. An offset names the next record from 0,
//! and a position names the last record from 1, so the two numbers are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use embarcadero_kafka::KafkaError;
use embarcadero_kafka::server_call::{Caller, CommittedOffset};
use embarcadero_protocol::tenant::room_in_table;
use embarcadero_protocol::{
    CursorOwner, KafkaGroupId, MetadataRecord, NamedCursorId, Result, StreamDescription, StreamId,
    StreamScope,
};

use crate::admin::cursors::{CURSORS_PER_ENTRY, CURSORS_PER_LOCK};
use crate::admin::{AdminService, streams};

/// The most bytes of metadata with all offsets together.
const MAX_TOTAL_METADATA_BYTES: usize = 64 << 20;
/// With the largest metadata, this many offsets still fit an entry in a small lane.
const OFFSETS_PER_RECORD: usize = 8;

fn cursor_id(group: &KafkaGroupId, stream: StreamId) -> NamedCursorId {
    NamedCursorId {
        name: group.name.clone(),
        scope: StreamScope::Stream(stream),
        owner: group.owner.clone(),
    }
}

/// The streams in which the group has a cursor.
pub fn cursors_of(admin: &AdminService, group: &KafkaGroupId) -> Vec<StreamId> {
    let mut metadata = admin.metadata.lock();
    metadata.drop_deleted_streams();
    let own = metadata
        .cursors
        .named(&group.name)
        .filter(|key| key.owner == group.owner);
    own.filter_map(stream_of).collect()
}

fn stream_of(key: &NamedCursorId) -> Option<StreamId> {
    match key.scope {
        StreamScope::Stream(stream) => Some(stream),
        _ => None,
    }
}

fn rows_for(
    admin: &AdminService,
    caller: &Caller,
    ids: impl IntoIterator<Item = StreamId>,
) -> Result<Vec<StreamDescription>> {
    let wanted: Vec<_> = ids
        .into_iter()
        .map(|id| (id, Some(caller.actor.clone())))
        .collect();
    streams::rows_for_actors(admin, &wanted)
}

/// The names of the caller's cursors in the streams that the caller may read.
pub fn group_names(admin: &AdminService, caller: &Caller) -> Result<BTreeSet<String>> {
    let owner = caller.owner();
    let mut names = BTreeMap::<StreamId, Vec<String>>::new();
    let mut after = Bound::Unbounded;
    loop {
        let metadata = admin.metadata.lock();
        let mut last = None;
        for (key, _) in metadata
            .cursors
            .owned
            .range((after, Bound::Unbounded))
            .take(CURSORS_PER_LOCK)
        {
            if let Some(stream) = stream_of(key).filter(|_| key.owner == owner) {
                names.entry(stream).or_default().push(key.name.clone());
            }
            last = Some(key);
        }
        let Some(last) = last else { break };
        after = Bound::Excluded(last.clone());
    }
    let rows = rows_for(admin, caller, names.keys().copied())?;
    let readable = names.into_values().zip(rows).filter(|(_, row)| row.allowed);
    Ok(readable.flat_map(|(names, _)| names).collect())
}

/// The group's offsets in the named streams, or in all, as far as the caller may read those.
pub fn list(
    admin: &AdminService,
    caller: &Caller,
    group: &KafkaGroupId,
    streams: Option<Vec<String>>,
) -> Result<Vec<CommittedOffset>> {
    let rows = match streams {
        Some(names) => streams::find_many(admin, names, caller.actor.clone())?.streams,
        None => rows_for(admin, caller, cursors_of(admin, group))?,
    };
    let cursors = &admin.metadata.lock().cursors;
    let mut offsets = Vec::new();
    for row in rows.into_iter().filter(|row| row.allowed) {
        let key = cursor_id(group, row.id);
        if let Some(position) = cursors.position(&key, caller.has_token) {
            offsets.push(CommittedOffset {
                stream: row.name,
                offset: position.cast_signed(),
                metadata: cursors.metadata(&key).into(),
            });
        }
    }
    Ok(offsets)
}

/// Commits that have been checked, and that will share one wait for the disk.
#[derive(Default)]
pub struct PendingCommits {
    records: Vec<MetadataRecord>,
    growth: BTreeMap<CursorOwner, TableGrowth>,
    /// About the size of `records`.
    pub bytes: usize,
}

/// What an owner's pending commits add to the tables.
#[derive(Clone, Copy, Default)]
struct TableGrowth {
    cursors: usize,
    metadata_bytes: usize,
}

impl PendingCommits {
    /// Returns the error of each offset that is refused. Unlike `cursor set`, and like Kafka, this
    /// allows an offset beyond its stream's end.
    pub fn add(
        &mut self,
        admin: &AdminService,
        caller: &Caller,
        group: &KafkaGroupId,
        offsets: Vec<CommittedOffset>,
    ) -> Result<Vec<Option<KafkaError>>> {
        let names = offsets.iter().map(|it| it.stream.clone()).collect();
        let rows = streams::find_many(admin, names, caller.actor.clone())?.streams;
        let rows: BTreeMap<_, _> = rows.iter().map(|row| (&row.name, row)).collect();

        // A negative offset deletes a cursor, and writes nothing if the metadata has none. The
        // metadata must then be durable, and not behind an earlier call that has timed out.
        if offsets.iter().any(|it| it.offset < 0) {
            admin.writer.wait_until_ordered_is_applied()?;
        }

        let mut metadata = admin.metadata.lock();
        metadata.drop_deleted_streams();
        let room =
            |capacity, used, own| room_in_table(capacity, used, caller.is_tenant.then_some(own));
        let cursors = &metadata.cursors;
        let pending = self.growth.values();
        let pending_cursors: usize = pending.clone().map(|it| it.cursors).sum();
        let pending_bytes: usize = pending.map(|it| it.metadata_bytes).sum();
        let own = self.growth.entry(group.owner.clone()).or_default();
        let mut free_cursors = room(
            admin.max_cursors,
            cursors.owned.len() + pending_cursors,
            cursors.count_of(&group.owner) + own.cursors,
        );
        let bytes = cursors.metadata_bytes();
        let mut free_bytes = room(
            MAX_TOTAL_METADATA_BYTES,
            bytes.values().sum::<usize>() + pending_bytes,
            bytes.get(&group.owner).copied().unwrap_or(0) + own.metadata_bytes,
        );

        let mut moves = Vec::new();
        let mut deletions = Vec::new();
        let mut check = |it: CommittedOffset| {
            let row = rows
                .get(&it.stream)
                .ok_or(KafkaError::UnknownTopicOrPartition)?;
            if !row.allowed {
                return Err(KafkaError::TopicAuthorizationFailed);
            }
            let key = cursor_id(group, row.id);
            self.bytes += key.name.len() + caller.actor.len() + size_of::<(StreamId, u64)>();
            let is_new = !cursors.owned.contains_key(&key);
            let Ok(position) = u64::try_from(it.offset) else {
                deletions.extend((!is_new).then_some(key));
                return Ok(());
            };
            let growth = it
                .metadata
                .len()
                .saturating_sub(cursors.metadata(&key).len());
            free_bytes = free_bytes
                .checked_sub(growth)
                .ok_or(KafkaError::OffsetMetadataTooLarge)?;
            free_cursors = free_cursors
                .checked_sub(is_new.into())
                .ok_or(KafkaError::InvalidCommitOffsetSize)?;
            own.metadata_bytes += growth;
            own.cursors += usize::from(is_new);
            self.bytes += it.metadata.len();
            moves.push((key, position, it.metadata));
            Ok(())
        };
        let errors = offsets
            .into_iter()
            .map(|offset| check(offset).err())
            .collect();
        if !admin.writer.has_journal() {
            // No journal tells the metadata of the streams.
            for row in rows.values() {
                metadata.note_stream(row.id);
            }
        }
        drop(metadata);

        let moves = moves
            .chunks(OFFSETS_PER_RECORD)
            .map(|it| MetadataRecord::SetCursorsWithMetadata(it.to_vec()));
        self.records
            .extend(moves.chain(deletion_records(&deletions)));
        Ok(errors)
    }

    pub fn write(self, admin: &AdminService) -> Result<()> {
        write(admin, self.records)
    }
}

/// Returns true if the group had any offset.
pub fn delete(admin: &AdminService, group: &KafkaGroupId) -> Result<bool> {
    // An earlier call may have timed out with a commit or its deletion pending. Wait until that
    // is durable, and shows.
    admin.writer.wait_until_ordered_is_applied()?;
    let keys: Vec<_> = cursors_of(admin, group)
        .into_iter()
        .map(|id| cursor_id(group, id))
        .collect();
    write(admin, deletion_records(&keys).collect())?;
    Ok(!keys.is_empty())
}

fn deletion_records(keys: &[NamedCursorId]) -> impl Iterator<Item = MetadataRecord> {
    keys.chunks(CURSORS_PER_ENTRY)
        .map(|it| MetadataRecord::DeleteOwnedCursors(it.to_vec()))
}

fn write(admin: &AdminService, records: Vec<MetadataRecord>) -> Result<()> {
    if !records.is_empty() {
        admin.write_metadata_records(records)?;
    }
    Ok(())
}
