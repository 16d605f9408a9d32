//! The table of streams, with their names, record counts, members, settings and removals.
//! [`StreamTable::apply`] makes every change but the numbering of new batches.
//!
//! A stream lives in a *slot*. A deleted stream's slot goes to a later stream, whose id has the
//! next generation. So the table grows only with the streams that exist at one time.

use std::collections::{BTreeMap, TryReserveError};
use std::ops::Range;

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::tenant::Confinement;
use embarcadero_protocol::{
    ActorName, BatchHeader, Entry, GlobalSeq, RegionIdentity, StreamAdminChange,
    StreamAdminChangeKind, StreamDescription, StreamId, StreamSeq, StreamSettings,
};
use serde::{Deserialize, Serialize};

use super::erasures::{ErasedRange, ErasureTable};
use super::hash_index::HashIndex;
use super::members::StreamMembers;
use super::names::{NameArena, NameRef};

/// A stream's record count. Above the count are the generation of the stream's id, and a top bit
/// that marks the stream as private. This word is all that the GOI writer needs to append a batch
/// to a public stream.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamRecordCount(u64);

impl StreamRecordCount {
    const PRIVATE: u64 = 1 << 63;
    const GENERATION_SHIFT: u32 = 56;
    const RECORDS: u64 = (1 << Self::GENERATION_SHIFT) - 1;
    /// The word of a slot whose stream has been deleted. No stream has its generation.
    const VACANT: Self = Self(!Self::RECORDS);

    fn new(stream: StreamId, is_private: bool, records: u64) -> Self {
        let generation = u64::from(stream.generation()) << Self::GENERATION_SHIFT;
        Self((u64::from(is_private) * Self::PRIVATE) | generation | (records & Self::RECORDS))
    }

    #[inline]
    fn generation(self) -> u32 {
        ((self.0 & !Self::PRIVATE) >> Self::GENERATION_SHIFT) as u32
    }

    fn set_last(&mut self, last: u64) {
        self.0 = (self.0 & !Self::RECORDS) | (last & Self::RECORDS);
    }

    /// True if only members may use the stream.
    #[inline]
    pub fn is_private(self) -> bool {
        self.0 & Self::PRIVATE != 0
    }

    /// The stream's last record, or zero.
    #[inline]
    pub fn last(self) -> StreamSeq {
        StreamSeq(self.0 & Self::RECORDS)
    }

    /// Adds a batch's records to the count, and returns the number of the first record.
    #[inline]
    pub fn assign_numbers(&mut self, batch: &BatchHeader) -> StreamSeq {
        let first = StreamSeq(self.last().0 + 1);
        self.0 += u64::from(batch.records());
        first
    }
}

/// What a slot has beside its record count.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct StreamSlot {
    /// The slot's stream, or the last stream that it had.
    id: StreamId,
    name: NameRef,
    /// An entry up to which the stream has no records.
    created: GlobalSeq,
    /// The last record that a trim has removed, or zero.
    trimmed_through: u64,
    /// See [`StreamDescription::last_removal`].
    last_removal: GlobalSeq,
}

/// Every stream of a log.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamTable {
    /// The total number of records that all streams have ever had.
    records: u64,
    /// One for each slot.
    counts: Vec<StreamRecordCount>,
    slots: Vec<StreamSlot>,
    /// The id of the next stream in each vacant slot that has a generation left.
    free_ids: Vec<StreamId>,
    /// The number of streams that exist, including the default one.
    live: u32,
    names: NameArena,
    members: StreamMembers,
    /// The members that cannot write.
    read_only: StreamMembers,
    /// The prefix of each actor that is a tenant. It outlasts the actor's token, as a grant does.
    tenants: BTreeMap<String, String>,
    /// Members whose revocation a repair may have discarded. They have no rights until they are
    /// granted again.
    suspended: StreamMembers,
    /// Only for the streams that have any.
    settings: BTreeMap<StreamId, StreamSettings>,
    erasures: ErasureTable,
    last_removal: GlobalSeq,
    /// The last entry that turned compaction on for a stream with records.
    last_compaction_start: GlobalSeq,
    #[serde(skip)]
    by_name: HashIndex,
}

/// A [`StreamTable`] as snapshots of version 3 store it.
#[derive(Deserialize)]
pub struct StreamTableV3 {
    records: u64,
    counts: Vec<StreamRecordCount>,
    created: Vec<GlobalSeq>,
    /// All names, concatenated. `name_ends` has the offset at which each name ends.
    names: String,
    name_ends: Vec<u32>,
    members: StreamMembers,
}

impl From<StreamTableV3> for StreamTable {
    fn from(mut stored: StreamTableV3) -> Self {
        stored.members.drop_anonymous();
        let mut table = Self {
            records: stored.records,
            live: stored.counts.len() as u32,
            counts: stored.counts,
            members: stored.members,
            ..Self::default()
        };
        let mut start = 0;
        for (created, end) in stored.created.into_iter().zip(stored.name_ends) {
            let name = stored.names.get(start..end as usize).unwrap_or_default();
            start = end as usize;
            table.slots.push(StreamSlot {
                id: StreamId(table.slots.len() as u32),
                name: table.names.insert(name),
                created,
                ..StreamSlot::default()
            });
        }
        table
    }
}

/// Building and lookups.
impl StreamTable {
    /// The table of a log that has only the default stream, with `records` records in it.
    pub fn with_default_stream(records: u64) -> Self {
        let mut streams = Self {
            records,
            ..Self::default()
        };
        let id = StreamId::DEFAULT;
        let count = StreamRecordCount::new(id, false, records);
        streams.occupy(id, StreamId::DEFAULT_NAME, count, GlobalSeq(0));
        streams
    }

    /// Builds the hash indexes after deserialization.
    pub fn indexed(mut self) -> Self {
        self.by_name = HashIndex::default();
        for index in 0..self.slots.len() {
            let id = self.slots[index].id;
            if self.exists(id) {
                self.add_to_index(id);
            }
        }
        self.members.rebuild_index();
        self.read_only.rebuild_index();
        self.suspended.rebuild_index();
        self
    }

    /// Reserves address space for `streams` streams beside the default one, and `members` members.
    pub fn reserve(&mut self, streams: usize, members: usize) -> Result<(), TryReserveError> {
        let more = (streams + 1).saturating_sub(self.live as usize);
        self.counts.try_reserve(more)?;
        self.slots.try_reserve(more)?;
        self.free_ids.try_reserve(streams)?;
        self.names.reserve(more)?;
        self.by_name.reserve(streams)?;
        self.members.reserve(members, self.slots.len() + more)
    }

    /// The id that the next new stream will get, unless the log has used all ids.
    pub fn next_id(&self) -> Option<StreamId> {
        let unused = StreamId(self.slots.len() as u32);
        let free = self.free_ids.last().copied();
        free.or((unused.0 <= StreamId::MAX_SLOT).then_some(unused))
    }

    pub(crate) fn free_ids(&self) -> &[StreamId] {
        &self.free_ids
    }

    /// The streams that exist, in the order of their slots.
    pub fn ids(&self) -> impl Iterator<Item = StreamId> {
        let ids = self.slots.iter().map(|slot| slot.id);
        ids.filter(|&id| self.exists(id))
    }

    /// The number of streams beside the default one.
    #[inline]
    pub fn stream_count(&self) -> u32 {
        self.live - 1
    }

    /// The number of slots that have ever had a stream.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// The total number of records that all streams have ever had.
    #[inline]
    pub fn records(&self) -> u64 {
        self.records
    }

    /// A copy of a stream's record count, or `None` if there is no such stream.
    #[inline]
    pub fn count(&self, stream: StreamId) -> Option<StreamRecordCount> {
        let count = self.counts.get(stream.index()).copied()?;
        (count.generation() == stream.generation() && stream.is_valid()).then_some(count)
    }

    /// False if the stream has been deleted, or has not been created.
    #[inline]
    pub fn exists(&self, stream: StreamId) -> bool {
        self.count(stream).is_some()
    }

    /// Stores a stream's count, after batches have been numbered from a copy of it.
    #[inline]
    pub fn set_count(&mut self, stream: StreamId, count: StreamRecordCount) {
        let stored = &mut self.counts[stream.index()];
        self.records = self.records.wrapping_add(count.0.wrapping_sub(stored.0));
        *stored = count;
    }

    /// The name of a stream that exists.
    pub fn name(&self, stream: StreamId) -> &str {
        self.names.get(self.slots[stream.index()].name)
    }

    /// Finds a stream by its name.
    pub fn find(&self, name: &str) -> Option<StreamId> {
        let hash = self.by_name.hash(0, name.as_bytes());
        self.by_name
            .find(hash, |id| self.name(StreamId(id)) == name)
            .map(StreamId)
    }

    /// True if `actor` is a member of `stream`.
    pub fn has_member(&self, stream: StreamId, actor: &str) -> bool {
        ActorName::new(actor).is_some_and(|actor| self.members.contains(&(stream, actor)))
    }

    /// True if `actor` is a member of `stream` that cannot write.
    pub fn is_read_only(&self, stream: StreamId, actor: &str) -> bool {
        !self.read_only.grants().is_empty()
            && ActorName::new(actor).is_some_and(|actor| self.read_only.contains(&(stream, actor)))
    }

    /// The prefix of each actor that is a tenant.
    pub fn tenants(&self) -> &BTreeMap<String, String> {
        &self.tenants
    }

    /// True if `actor` needs no grant for a stream. A tenant needs none within its prefix, and any
    /// other actor needs none for a public stream.
    fn is_open_to(&self, stream: StreamId, actor: &str) -> bool {
        self.count(stream)
            .is_some_and(|count| match self.tenants.get(actor) {
                Some(prefix) => self.name(stream).starts_with(prefix),
                None => !count.is_private(),
            })
    }

    /// True if `actor` may read a stream that exists.
    pub fn may_read(&self, stream: StreamId, actor: &str) -> bool {
        self.is_open_to(stream, actor) || self.has_member(stream, actor)
    }

    /// True if `actor` may append to a stream that exists.
    pub fn may_write(&self, stream: StreamId, actor: &str) -> bool {
        self.is_open_to(stream, actor)
            || (self.has_member(stream, actor) && !self.is_read_only(stream, actor))
            || actor == ActorName::GROUPS
    }

    /// The number of a stream's members.
    pub fn member_count(&self, stream: StreamId) -> usize {
        self.members.count_of(stream)
    }

    /// The streams with this prefix in a range of slots.
    pub fn ids_with_prefix(
        &self,
        slots: Range<usize>,
        prefix: &str,
    ) -> impl Iterator<Item = StreamId> {
        let slots = self.slots.iter().take(slots.end).skip(slots.start);
        slots
            .map(|slot| slot.id)
            .filter(move |&id| self.exists(id) && self.name(id).starts_with(prefix))
    }

    /// The grants whose members cannot write, in no particular order.
    pub fn read_only_grants(&self) -> &[(StreamId, ActorName)] {
        self.read_only.grants()
    }

    /// Every member of every stream, in no particular order.
    pub fn grants(&self) -> &[(StreamId, ActorName)] {
        self.members.grants()
    }

    /// True if a repair has suspended the membership of `actor` in `stream`.
    pub fn is_suspended(&self, stream: StreamId, actor: &str) -> bool {
        ActorName::new(actor).is_some_and(|actor| self.suspended.contains(&(stream, actor)))
    }

    /// Every suspended member of every stream, in no particular order.
    pub fn suspended_grants(&self) -> &[(StreamId, ActorName)] {
        self.suspended.grants()
    }

    /// True if any stream is private, or has been deleted.
    pub fn has_private(&self) -> bool {
        self.counts.iter().any(|count| count.is_private())
    }

    /// The last record that a trim has removed from a stream that exists, or zero.
    #[inline]
    pub fn trimmed_through(&self, stream: StreamId) -> u64 {
        self.slots[stream.index()].trimmed_through
    }

    pub fn erasures(&self) -> &ErasureTable {
        &self.erasures
    }

    #[inline]
    pub fn settings(&self, stream: StreamId) -> StreamSettings {
        self.settings.get(&stream).copied().unwrap_or_default()
    }

    /// The last entry that [may remove](StreamAdminChangeKind::removes_or_configures) records, or
    /// zero.
    pub fn last_removal(&self) -> GlobalSeq {
        self.last_removal
    }

    /// [`StreamDescription::last_removal`] of a stream that exists.
    pub fn last_removal_from(&self, stream: StreamId) -> GlobalSeq {
        self.slots[stream.index()].last_removal
    }

    /// The last entry that turned compaction on for a stream with records, or zero.
    pub fn last_compaction_start(&self) -> GlobalSeq {
        self.last_compaction_start
    }
}

/// The answers to queries.
impl StreamTable {
    /// Describes a stream to `actor`. Without an actor, the stream counts as allowed. Returns
    /// `None` if there is no such stream.
    pub fn row(&self, id: StreamId, actor: Option<&str>) -> Option<StreamDescription> {
        let count = self.count(id)?;
        let slot = &self.slots[id.index()];
        Some(StreamDescription {
            id,
            name: self.name(id).into(),
            private: count.is_private(),
            allowed: actor.is_none_or(|actor| self.may_read(id, actor)),
            created: slot.created,
            last_seq: count.last(),
            last_removal: slot.last_removal,
            trimmed_through: StreamSeq(slot.trimmed_through),
            has_erasures: self.erasures.overlapping(id, 0..=u64::MAX).next().is_some(),
            settings: self.settings(id),
            ..StreamDescription::default()
        })
    }

    /// The row of the stream with this name as `actor` sees it, or no rows if there is no such
    /// stream. A tenant cannot tell a stream that it may not read from one that does not exist.
    pub fn rows_named(&self, name: &str, actor: Option<&str>) -> Vec<StreamDescription> {
        let is_tenant = actor.is_some_and(|actor| self.tenants.contains_key(actor));
        let row = self.find(name).and_then(|id| self.row(id, actor));
        row.into_iter()
            .filter(|row| row.allowed || !is_tenant)
            .collect()
    }

    /// Up to one page of rows as `actor` sees them, one for each slot from that of the stream
    /// `from`. With `erased_from`, the first row lists its erased ranges from that record on.
    pub fn page(
        &self,
        from: StreamId,
        count: u32,
        actor: Option<&str>,
        erased_from: Option<StreamSeq>,
    ) -> Vec<StreamDescription> {
        let slots = self.slots.get(from.index()..).unwrap_or_default();
        let mut rows = Vec::new();
        for slot in slots
            .iter()
            .take(count.min(StreamListing::PAGE_ROWS) as usize)
        {
            let deleted = || StreamDescription::of_deleted(slot.id, slot.last_removal);
            rows.push(self.row(slot.id, actor).unwrap_or_else(deleted));
        }
        if let Some(row) = rows.first_mut().filter(|row| row.allowed)
            && let Some(from) = erased_from
        {
            let ranges = self.erasures.overlapping(row.id, from.0..=u64::MAX);
            let page = ranges.take(StreamDescription::MAX_ERASED_RANGES);
            row.erased = page.map(|range| range.first..range.last + 1).collect();
        }
        rows
    }

    /// Builds the answer to a query from `rows` of this table, which is current as of entry
    /// `as_of`.
    pub fn listing(
        &self,
        region: RegionIdentity,
        as_of: GlobalSeq,
        rows: Vec<StreamDescription>,
    ) -> StreamListing {
        StreamListing {
            log: region.log,
            incarnation: region.incarnation,
            as_of,
            records: self.records(),
            streams: rows,
        }
    }
}

/// Applying entries.
impl StreamTable {
    /// Applies entry number `seq`. The payload of a void entry is empty.
    pub fn apply(&mut self, entry: &Entry, seq: GlobalSeq, payload: &[u8]) {
        match *entry {
            Entry::Committed { batch, first } => {
                self.apply_records(batch.stream(), first, batch.records());
            }
            Entry::Expired {
                stream,
                first,
                records,
            } => self.apply_records(stream, first, records),
            Entry::Removed { records, .. } => self.records += records,
            // The lost records may have been in any stream, so every stream skips that many
            // numbers.
            Entry::Hole { records, .. } => {
                for count in &mut self.counts {
                    count.set_last(count.last().0 + records);
                }
                self.records += records;
                self.suspend_members(|_| true);
            }
            Entry::StreamChanged(change) => self.apply_change(change, seq, payload),
            _ => {}
        }
    }

    #[inline]
    fn apply_records(&mut self, stream: StreamId, first: StreamSeq, records: u32) {
        if self.ensure_stream(stream) {
            // The entry's numbers override the count, which a hole may have raised too far.
            self.counts[stream.index()].set_last(first.last_of(records).0);
        }
        self.records += u64::from(records);
    }

    /// Applies a stream change. Its payload is empty if a repair has discarded it.
    fn apply_change(&mut self, change: StreamAdminChange, seq: GlobalSeq, payload: &[u8]) {
        let stream = change.stream;
        let text = str::from_utf8(payload).unwrap_or_default();
        if !change.kind.creates() && !self.ensure_stream(stream) {
            return;
        }
        match change.kind {
            StreamAdminChangeKind::CreatePublic => self.create(stream, text, false, seq),
            StreamAdminChangeKind::CreatePrivate => self.create(stream, text, true, seq),
            StreamAdminChangeKind::Grant => self.grant(stream, text, false),
            // A repair has discarded the name, so any member may have lost the right to write.
            StreamAdminChangeKind::GrantReadOnly if text.is_empty() => self.revoke(stream, text),
            StreamAdminChangeKind::GrantReadOnly => self.grant(stream, text, true),
            StreamAdminChangeKind::Confine => self.confine(payload),
            StreamAdminChangeKind::Revoke => self.revoke(stream, text),
            StreamAdminChangeKind::Delete if stream == StreamId::DEFAULT => {}
            StreamAdminChangeKind::Delete => self.delete(stream),
            StreamAdminChangeKind::Trim => self.trim(stream, change.last.0),
            StreamAdminChangeKind::Erase => self.erase(&change, seq),
            StreamAdminChangeKind::Configure => self.configure(stream, payload, seq),
        }
        if change.kind.removes_or_configures() {
            self.slots[stream.index()].last_removal = seq;
            self.last_removal = seq;
        }
    }

    fn create(&mut self, stream: StreamId, name: &str, is_private: bool, seq: GlobalSeq) {
        if !self.is_new(stream) {
            return;
        }
        self.vacate_slot_for(stream);
        let count = StreamRecordCount::new(stream, is_private, 0);
        if !(1..=StreamId::MAX_NAME).contains(&name.len()) {
            self.occupy_with_placeholder(stream, count, seq);
            return;
        }
        if let Some(earlier) = self.find(name) {
            self.rename_to_placeholder(earlier);
        }
        self.occupy(stream, name, count, seq);
    }

    fn grant(&mut self, stream: StreamId, actor: &str, is_read_only: bool) {
        // Release 0.1 wrote grants to anonymous connections. They have no effect.
        if actor.is_empty() || actor == ActorName::ANONYMOUS {
            return;
        }
        if let Some(actor) = ActorName::new(actor) {
            self.suspended.remove(&(stream, actor));
            self.members.insert((stream, actor));
            if is_read_only {
                self.read_only.insert((stream, actor));
            } else {
                self.read_only.remove(&(stream, actor));
            }
        }
    }

    /// If a repair has discarded the payload, it has suspended the actor's token too. Resuming the
    /// token confines the actor again.
    fn confine(&mut self, payload: &[u8]) {
        let Some(Confinement { actor, prefix }) = Confinement::decode(payload) else {
            return;
        };
        match prefix {
            Some(prefix) => self.tenants.insert(actor.into(), prefix.into()),
            None => self.tenants.remove(actor),
        };
    }

    fn revoke(&mut self, stream: StreamId, actor: &str) {
        if actor.is_empty() {
            // A repair has discarded the name, so any member may be the one that was revoked.
            self.suspend_members(|id| id == stream);
        } else if let Some(actor) = ActorName::new(actor) {
            self.suspended.remove(&(stream, actor));
            self.members.remove(&(stream, actor));
            self.read_only.remove(&(stream, actor));
        }
    }

    fn delete(&mut self, stream: StreamId) {
        self.remove_name(stream);
        self.members.remove_all_of(stream);
        self.read_only.remove_all_of(stream);
        self.suspended.remove_all_of(stream);
        self.settings.remove(&stream);
        self.erasures.remove_through(stream, u64::MAX);
        self.counts[stream.index()] = StreamRecordCount::VACANT;
        self.free_ids.extend(stream.next_generation());
        self.live -= 1;
    }

    fn trim(&mut self, stream: StreamId, last: u64) {
        let trimmed_through = &mut self.slots[stream.index()].trimmed_through;
        *trimmed_through = last.max(*trimmed_through);
        self.erasures.remove_through(stream, last);
        self.count_removed(stream, last);
    }

    fn erase(&mut self, change: &StreamAdminChange, seq: GlobalSeq) {
        let range = ErasedRange {
            first: change.first.0,
            last: change.last.0,
            entry: seq,
        };
        self.erasures.insert(change.stream, range);
        self.count_removed(change.stream, range.last);
    }

    /// In a replay of cleaned segments, a removal may be all that is left of a stream's last
    /// record. That record's number must not be given out again.
    fn count_removed(&mut self, stream: StreamId, last: u64) {
        let count = &mut self.counts[stream.index()];
        count.set_last(count.last().0.max(last));
    }

    fn configure(&mut self, stream: StreamId, payload: &[u8], seq: GlobalSeq) {
        // If a repair has discarded the settings, the safe guess is to keep everything.
        let lost = StreamSettings::default().retain_forever();
        let settings = StreamSettings::decode(payload).unwrap_or(lost);
        let has_records = self.counts[stream.index()].last().0 > 0;
        if settings.compact && !self.settings(stream).compact && has_records {
            self.last_compaction_start = seq;
        }
        if settings == StreamSettings::default() {
            self.settings.remove(&stream);
        } else {
            self.settings.insert(stream, settings);
        }
    }

    /// Puts a new stream into a vacant slot, or into the first slot that has never been used.
    fn occupy(&mut self, id: StreamId, name: &str, count: StreamRecordCount, created: GlobalSeq) {
        if id.index() == self.slots.len() {
            self.slots.push(StreamSlot::default());
            self.counts.push(count);
        } else if let Some(at) = self
            .free_ids
            .iter()
            .rposition(|it| it.index() == id.index())
        {
            self.free_ids.remove(at);
        }
        let slot = &mut self.slots[id.index()];
        *slot = StreamSlot {
            id,
            name: self.names.insert(name),
            created,
            trimmed_through: 0,
            last_removal: slot.last_removal,
        };
        self.counts[id.index()] = count;
        self.live += 1;
        self.add_to_index(id);
    }

    fn add_to_index(&mut self, id: StreamId) {
        let hash = self.by_name.hash(0, self.name(id).as_bytes());
        self.by_name.insert(hash, id.0, |_| true);
    }

    fn remove_name(&mut self, id: StreamId) {
        let hash = self.by_name.hash(0, self.name(id).as_bytes());
        self.by_name.remove(hash, id.0);
        self.names
            .remove(std::mem::take(&mut self.slots[id.index()].name));
    }
}

/// Making up for the entries that a repair has discarded.
impl StreamTable {
    /// True if no stream has had this id, or a later id of its slot.
    fn is_new(&self, stream: StreamId) -> bool {
        let slot = self.slots.get(stream.index());
        slot.is_none_or(|slot| slot.id.generation() < stream.generation())
            && stream.is_valid()
            && stream.index() != StreamId::DEFAULT.index()
    }

    /// Makes sure that the table has a stream that an entry names. Returns false if the stream has
    /// been deleted.
    #[inline]
    fn ensure_stream(&mut self, stream: StreamId) -> bool {
        if self.exists(stream) {
            return true;
        }
        let is_new = self.is_new(stream);
        if is_new {
            self.vacate_slot_for(stream);
            self.add_lost_stream(stream);
        }
        is_new
    }

    /// A new id proves that the earlier slots have had streams, and that its own slot's last stream
    /// has been deleted.
    fn vacate_slot_for(&mut self, stream: StreamId) {
        while self.slots.len() < stream.index() {
            self.add_lost_stream(StreamId(self.slots.len() as u32));
        }
        if let Some(earlier) = self.slots.get(stream.index()).map(|slot| slot.id)
            && self.exists(earlier)
        {
            self.delete(earlier);
        }
    }

    /// Adds a stream whose creation is not in the log. Such a stream may have been private, so the
    /// placeholder is private. Its record count is lost too, so the placeholder starts from the
    /// total of all streams, which is an upper bound.
    #[cold]
    fn add_lost_stream(&mut self, stream: StreamId) {
        let count = StreamRecordCount::new(stream, true, self.records);
        self.occupy_with_placeholder(stream, count, GlobalSeq(0));
    }

    #[cold]
    fn occupy_with_placeholder(&mut self, id: StreamId, count: StreamRecordCount, seq: GlobalSeq) {
        let name = self.unused_name(format!("lost-{}", id.0));
        self.occupy(id, &name, count, seq);
    }

    /// Renames a stream, because a later stream was created with its name. The earlier stream is a
    /// placeholder, or a repair has discarded its deletion.
    #[cold]
    fn rename_to_placeholder(&mut self, id: StreamId) {
        let name = self.unused_name(format!("lost_{}", id.0));
        self.remove_name(id);
        self.slots[id.index()].name = self.names.insert(&name);
        self.add_to_index(id);
    }

    fn unused_name(&self, mut name: String) -> String {
        while self.find(&name).is_some() {
            name.push('+');
        }
        name
    }

    /// Suspends every member of the streams in which a revocation may have been lost.
    #[cold]
    fn suspend_members(&mut self, is_in_doubt: impl Fn(StreamId) -> bool) {
        let grants = self
            .members
            .grants()
            .iter()
            .filter(|(stream, _)| is_in_doubt(*stream));
        for grant in grants.copied().collect::<Vec<_>>() {
            self.members.remove(&grant);
            self.read_only.remove(&grant);
            self.suspended.insert(grant);
        }
    }
}
