//! The table of streams, with their names, record counts and members. [`StreamTable::apply`]
//! creates streams and changes their members.

use std::collections::TryReserveError;

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{
    ActorName, BatchHeader, Entry, GlobalSeq, RegionIdentity, StreamAdminChange,
    StreamAdminChangeKind, StreamDescription, StreamId, StreamSeq,
};
use serde::{Deserialize, Serialize};

use super::hash_index::HashIndex;
use super::members::StreamMembers;

/// A stream's record count, with a top bit that marks the stream as private. This word is all that
/// the GOI writer needs to append a batch to a public stream.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamRecordCount(u64);

impl StreamRecordCount {
    const PRIVATE: u64 = 1 << 63;

    /// True if only members may use the stream.
    #[inline]
    pub fn is_private(self) -> bool {
        self.0 & Self::PRIVATE != 0
    }

    /// The stream's last record, or zero.
    #[inline]
    pub fn last(self) -> StreamSeq {
        StreamSeq(self.0 & !Self::PRIVATE)
    }

    /// Adds a batch's records to the count, and returns the number of the first record.
    #[inline]
    pub fn assign_numbers(&mut self, batch: &BatchHeader) -> StreamSeq {
        let first = StreamSeq(self.last().0 + 1);
        self.0 += u64::from(batch.records());
        first
    }
}

/// Every stream of a log, indexed by stream id.
#[derive(Clone, Serialize, Deserialize)]
pub struct StreamTable {
    /// The total number of records in all streams.
    records: u64,
    counts: Vec<StreamRecordCount>,
    /// For each stream, an entry up to which the stream has no records.
    created: Vec<GlobalSeq>,
    /// All names, concatenated. `name_ends` has the offset at which each name ends.
    names: String,
    name_ends: Vec<u32>,
    members: StreamMembers,
    /// Members whose revocation a repair may have discarded. They have no rights until they are
    /// granted again.
    suspended: StreamMembers,
    #[serde(skip)]
    by_name: HashIndex,
}

/// A [`StreamTable`] as snapshots of version 3 store it.
#[derive(Deserialize)]
pub struct StreamTableV3 {
    records: u64,
    counts: Vec<StreamRecordCount>,
    created: Vec<GlobalSeq>,
    names: String,
    name_ends: Vec<u32>,
    members: StreamMembers,
}

impl From<StreamTableV3> for StreamTable {
    fn from(mut stored: StreamTableV3) -> Self {
        stored.members.drop_anonymous();
        Self {
            records: stored.records,
            counts: stored.counts,
            created: stored.created,
            names: stored.names,
            name_ends: stored.name_ends,
            members: stored.members,
            suspended: StreamMembers::default(),
            by_name: HashIndex::default(),
        }
    }
}

impl StreamTable {
    /// The table of a log that has only the default stream, with `records` records in it.
    pub fn with_default_stream(records: u64) -> Self {
        let mut streams = Self {
            records,
            counts: Vec::new(),
            created: Vec::new(),
            names: String::new(),
            name_ends: Vec::new(),
            members: StreamMembers::default(),
            suspended: StreamMembers::default(),
            by_name: HashIndex::default(),
        };
        streams.push(
            StreamId::DEFAULT_NAME,
            StreamRecordCount(records),
            GlobalSeq(0),
        );
        streams
    }

    /// Builds the hash indexes after deserialization.
    pub fn indexed(mut self) -> Self {
        self.by_name = HashIndex::default();
        for id in 0..self.counts.len() as u32 {
            self.add_to_index(StreamId(id));
        }
        self.members.rebuild_index();
        self.suspended.rebuild_index();
        self
    }

    /// Reserves address space for `streams` streams beside the default one, and `members` members.
    pub fn reserve(&mut self, streams: usize, members: usize) -> Result<(), TryReserveError> {
        let more = (streams + 1).saturating_sub(self.counts.len());
        self.counts.try_reserve(more)?;
        self.created.try_reserve(more)?;
        self.names.try_reserve(more * StreamId::MAX_NAME)?;
        self.name_ends.try_reserve(more)?;
        self.by_name.reserve(streams)?;
        self.members.reserve(members)
    }

    /// The id that the next new stream will get.
    #[inline]
    pub fn next_id(&self) -> StreamId {
        StreamId(self.counts.len() as u32)
    }

    /// The total number of records in all streams.
    #[inline]
    pub fn records(&self) -> u64 {
        self.records
    }

    /// A copy of a stream's record count, or `None` if there is no such stream.
    #[inline]
    pub fn count(&self, stream: StreamId) -> Option<StreamRecordCount> {
        self.counts.get(stream.index()).copied()
    }

    /// Stores a stream's count, after batches have been numbered from a copy of it.
    #[inline]
    pub fn set_count(&mut self, stream: StreamId, count: StreamRecordCount) {
        let stored = &mut self.counts[stream.index()];
        self.records += count.0 - stored.0;
        *stored = count;
    }

    /// The name of a stream that exists.
    pub fn name(&self, stream: StreamId) -> &str {
        let start = stream
            .index()
            .checked_sub(1)
            .map_or(0, |before| self.name_ends[before]);
        &self.names[start as usize..self.name_ends[stream.index()] as usize]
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

    /// True if any stream is private.
    pub fn has_private(&self) -> bool {
        self.counts.iter().any(|count| count.is_private())
    }

    /// Describes a stream to `actor`. Without an actor, the stream counts as allowed.
    pub fn row(&self, id: StreamId, actor: Option<&str>) -> Option<StreamDescription> {
        let count = self.count(id)?;
        Some(StreamDescription {
            id,
            name: self.name(id).into(),
            private: count.is_private(),
            allowed: !count.is_private() || actor.is_none_or(|actor| self.has_member(id, actor)),
            created: self.created[id.index()],
            last_seq: count.last(),
        })
    }

    /// The row of the stream with this name as `actor` sees it, or no rows if there is no such
    /// stream.
    pub fn rows_named(&self, name: &str, actor: Option<&str>) -> Vec<StreamDescription> {
        let row = self.find(name).and_then(|id| self.row(id, actor));
        row.into_iter().collect()
    }

    /// Up to one page of rows as `actor` sees them, starting at the stream `from`.
    pub fn page(&self, from: StreamId, count: u32, actor: Option<&str>) -> Vec<StreamDescription> {
        let ids = from.0..from.0.saturating_add(count.min(StreamListing::PAGE_ROWS));
        ids.map_while(|id| self.row(StreamId(id), actor)).collect()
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

    /// Applies entry number `seq`. The payload of a void entry is empty.
    pub fn apply(&mut self, entry: &Entry, seq: GlobalSeq, payload: &[u8]) {
        match *entry {
            Entry::Committed { batch, first } => {
                self.ensure_stream_count(batch.stream().index() + 1);
                let count = &mut self.counts[batch.stream().index()];
                // The entry's numbers override the count, which a hole may have raised too far.
                count.0 = (count.0 & StreamRecordCount::PRIVATE) | first.last_of(batch.records()).0;
                self.records += u64::from(batch.records());
            }
            // The lost records may have been in any stream, so every stream skips that many
            // numbers.
            Entry::Hole { records, .. } => {
                for count in &mut self.counts {
                    count.0 += records;
                }
                self.records += records;
                self.suspend_members(|_| true);
            }
            Entry::StreamChanged(change) => {
                self.apply_change(change, seq, str::from_utf8(payload).unwrap_or_default())
            }
            _ => {}
        }
    }

    /// Applies a stream change. `text` is its payload, which is empty if a repair has discarded it.
    fn apply_change(&mut self, change: StreamAdminChange, seq: GlobalSeq, text: &str) {
        let stream = change.stream;
        match change.kind {
            StreamAdminChangeKind::CreatePublic => {
                self.create(stream, text, StreamRecordCount(0), seq)
            }
            StreamAdminChangeKind::CreatePrivate => {
                let count = StreamRecordCount(StreamRecordCount::PRIVATE);
                self.create(stream, text, count, seq);
            }
            StreamAdminChangeKind::Grant => self.grant(stream, text),
            StreamAdminChangeKind::Revoke => self.revoke(stream, text),
        }
    }

    fn create(&mut self, stream: StreamId, name: &str, count: StreamRecordCount, seq: GlobalSeq) {
        self.ensure_stream_count(stream.index());
        if stream != self.next_id() {
            return;
        }
        if name.is_empty() {
            self.push_placeholder(count, seq);
            return;
        }
        if let Some(placeholder) = self.find(name) {
            self.release_placeholder_name(placeholder);
        }
        self.push(name, count, seq);
    }

    fn grant(&mut self, stream: StreamId, actor: &str) {
        self.ensure_stream_count(stream.index() + 1);
        // Release 0.1 wrote grants to anonymous connections. They have no effect.
        if actor.is_empty() || actor == ActorName::ANONYMOUS {
            return;
        }
        if let Some(actor) = ActorName::new(actor) {
            self.suspended.remove(&(stream, actor));
            self.members.insert((stream, actor));
        }
    }

    fn revoke(&mut self, stream: StreamId, actor: &str) {
        self.ensure_stream_count(stream.index() + 1);
        if actor.is_empty() {
            // A repair has discarded the name, so any member may be the one that was revoked.
            self.suspend_members(|id| id == stream);
        } else if let Some(actor) = ActorName::new(actor) {
            self.suspended.remove(&(stream, actor));
            self.members.remove(&(stream, actor));
        }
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
            self.suspended.insert(grant);
        }
    }

    /// Adds placeholder streams until there are `streams` of them.
    ///
    /// Only after a repair can an entry name a stream whose creation is not in the log. Such a
    /// stream may have been private, so the placeholder is private. Its record count is lost too,
    /// so the placeholder starts from the total of all streams, which is an upper bound.
    #[inline]
    fn ensure_stream_count(&mut self, streams: usize) {
        while self.counts.len() < streams {
            self.push_placeholder(
                StreamRecordCount(StreamRecordCount::PRIVATE | self.records),
                GlobalSeq(0),
            );
        }
    }

    /// Adds a stream whose name a repair has discarded, under a made-up name.
    #[cold]
    fn push_placeholder(&mut self, count: StreamRecordCount, created: GlobalSeq) {
        let mut name = format!("lost-{}", self.next_id().0);
        while self.find(&name).is_some() {
            name.push('+');
        }
        self.push(&name, count, created);
    }

    /// Renames a placeholder stream, because a later stream was really created with its name.
    #[cold]
    fn release_placeholder_name(&mut self, id: StreamId) {
        let taken = self.name(id).to_owned();
        // The new name must have the same length, because the names are stored end to end.
        let mut names = "_+=~.:"
            .chars()
            .map(|dash| format!("lost{dash}{}", taken.get(5..).unwrap_or_default()));
        if let Some(name) =
            names.find(|name| name.len() == taken.len() && self.find(name).is_none())
        {
            let end = self.name_ends[id.index()] as usize;
            self.names.replace_range(end - name.len()..end, &name);
            self.add_to_index(id);
        }
    }

    fn push(&mut self, name: &str, count: StreamRecordCount, created: GlobalSeq) {
        let id = self.next_id();
        self.counts.push(count);
        self.created.push(created);
        self.names.push_str(name);
        self.name_ends.push(self.names.len() as u32);
        self.add_to_index(id);
    }

    fn add_to_index(&mut self, id: StreamId) {
        let hash = self.by_name.hash(0, self.name(id).as_bytes());
        self.by_name.insert(hash, id.0, |_| true);
    }
}
