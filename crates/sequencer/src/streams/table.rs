//! The streams themselves: [`Streams::apply`] is how they come to be, and how their members change.

use std::collections::TryReserveError;

use embarcadero_protocol::{
    Actor, Batch, Change, ChangeKind, Entry, GlobalSeq, StreamId, StreamRow, StreamSeq,
};
use serde::{Deserialize, Serialize};

use super::finder::Finder;
use super::members::Members;

/// All that a batch needs of its stream: the count of its records, under a bit that says it is private.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Count(u64);

impl Count {
    const PRIVATE: u64 = 1 << 63;

    /// Whether only members may use the stream.
    #[inline]
    pub fn is_private(self) -> bool {
        self.0 & Self::PRIVATE != 0
    }

    /// The stream's last record, or zero.
    #[inline]
    pub fn last(self) -> StreamSeq {
        StreamSeq(self.0 & !Self::PRIVATE)
    }

    /// Counts a batch's records in, and returns the number of the first.
    #[inline]
    pub fn number(&mut self, batch: &Batch) -> StreamSeq {
        let first = StreamSeq(self.last().0 + 1);
        self.0 += u64::from(batch.records());
        first
    }
}

/// Every stream, by its number.
#[derive(Clone, Serialize, Deserialize)]
pub struct Streams {
    /// The records of them all.
    records: u64,
    counts: Vec<Count>,
    created: Vec<GlobalSeq>,
    /// The names end to end, and where each ends.
    names: String,
    name_ends: Vec<u32>,
    members: Members,
    /// The members whose revocation a repair may have given up. They have no rights until a new grant.
    suspended: Members,
    #[serde(skip)]
    by_name: Finder,
}

/// The same in snapshots of version 3.
#[derive(Deserialize)]
pub struct StreamsV3 {
    records: u64,
    counts: Vec<Count>,
    created: Vec<GlobalSeq>,
    names: String,
    name_ends: Vec<u32>,
    members: Members,
}

impl From<StreamsV3> for Streams {
    fn from(mut stored: StreamsV3) -> Self {
        stored.members.drop_anonymous();
        Self {
            records: stored.records,
            counts: stored.counts,
            created: stored.created,
            names: stored.names,
            name_ends: stored.name_ends,
            members: stored.members,
            suspended: Members::default(),
            by_name: Finder::default(),
        }
    }
}

impl Streams {
    /// Those of a log that has only the default stream, with this many records.
    pub fn lone(records: u64) -> Self {
        let mut streams = Self {
            records,
            counts: Vec::new(),
            created: Vec::new(),
            names: String::new(),
            name_ends: Vec::new(),
            members: Members::default(),
            suspended: Members::default(),
            by_name: Finder::default(),
        };
        streams.push(StreamId::DEFAULT_NAME, Count(records), GlobalSeq(0));
        streams
    }

    /// Makes what has been deserialized ready for use.
    pub fn indexed(mut self) -> Self {
        self.by_name = Finder::default();
        (0..self.counts.len() as u32).for_each(|id| self.enrol(StreamId(id)));
        self.members.index();
        self.suspended.index();
        self
    }

    /// Reserves address space for this many streams beside the default one, and this many members.
    pub fn reserve(&mut self, streams: usize, members: usize) -> Result<(), TryReserveError> {
        let more = (streams + 1).saturating_sub(self.counts.len());
        self.counts.try_reserve(more)?;
        self.created.try_reserve(more)?;
        self.names.try_reserve(more * StreamId::MAX_NAME)?;
        self.name_ends.try_reserve(more)?;
        self.by_name.reserve(streams)?;
        self.members.reserve(members)
    }

    /// The number that the next stream will have.
    #[inline]
    pub fn next_id(&self) -> StreamId {
        StreamId(self.counts.len() as u32)
    }

    /// The records of all streams.
    #[inline]
    pub fn records(&self) -> u64 {
        self.records
    }

    /// `None` if there is no such stream.
    #[inline]
    pub fn count(&self, stream: StreamId) -> Option<Count> {
        self.counts.get(stream.index()).copied()
    }

    /// Takes back a stream's count, once batches have been numbered from it.
    #[inline]
    pub fn advance(&mut self, stream: StreamId, count: Count) {
        self.records += count.0 - std::mem::replace(&mut self.counts[stream.index()], count).0;
    }

    /// The name of a stream that exists.
    pub fn name(&self, stream: StreamId) -> &str {
        let start = stream
            .index()
            .checked_sub(1)
            .map_or(0, |before| self.name_ends[before]);
        &self.names[start as usize..self.name_ends[stream.index()] as usize]
    }

    /// The stream of this name.
    pub fn find(&self, name: &str) -> Option<StreamId> {
        let tag = self.by_name.tag(0, name.as_bytes());
        self.by_name
            .find(tag, |id| self.name(StreamId(id)) == name)
            .map(StreamId)
    }

    /// Whether an actor has been granted a stream.
    pub fn has_member(&self, stream: StreamId, actor: &str) -> bool {
        Actor::new(actor).is_some_and(|actor| self.members.contains(&(stream, actor)))
    }

    /// Each member of each stream, in no order.
    pub fn grants(&self) -> &[(StreamId, Actor)] {
        self.members.grants()
    }

    /// Whether a repair has suspended an actor's grant of a stream.
    pub fn is_suspended(&self, stream: StreamId, actor: &str) -> bool {
        Actor::new(actor).is_some_and(|actor| self.suspended.contains(&(stream, actor)))
    }

    /// Each suspended member of each stream, in no order.
    pub fn suspended_grants(&self) -> &[(StreamId, Actor)] {
        self.suspended.grants()
    }

    /// Whether any stream is private.
    pub fn has_private(&self) -> bool {
        self.counts.iter().any(|count| count.is_private())
    }

    /// A stream as it is to an actor. With none, it is allowed.
    pub fn row(&self, id: StreamId, actor: Option<&str>) -> Option<StreamRow> {
        let count = self.count(id)?;
        Some(StreamRow {
            id,
            name: self.name(id).into(),
            private: count.is_private(),
            allowed: !count.is_private() || actor.is_none_or(|actor| self.has_member(id, actor)),
            created: self.created[id.index()],
            last_seq: count.last(),
        })
    }

    /// Folds in the entry `seq`, with its payload. A void one has an empty payload.
    pub fn apply(&mut self, entry: &Entry, seq: GlobalSeq, payload: &[u8]) {
        match *entry {
            Entry::Committed { batch, first } => {
                self.reach(batch.stream().index() + 1);
                let count = &mut self.counts[batch.stream().index()];
                // The entry knows better than the count, which a hole may have raised too far.
                count.0 = count.0 & Count::PRIVATE | first.last_of(batch.records()).0;
                self.records += u64::from(batch.records());
            }
            // Nobody knows whose records they were, so no stream may use their numbers again.
            Entry::Hole { records, .. } => {
                self.counts.iter_mut().for_each(|count| count.0 += records);
                self.records += records;
                self.suspend_members(|_| true);
            }
            Entry::Changed(change) => {
                self.change(change, seq, str::from_utf8(payload).unwrap_or_default())
            }
            _ => {}
        }
    }

    fn change(&mut self, Change { kind, stream, .. }: Change, seq: GlobalSeq, text: &str) {
        self.reach(stream.index() + usize::from(!kind.creates()));
        let count = Count(if kind == ChangeKind::CreatePrivate {
            Count::PRIVATE
        } else {
            0
        });
        match (kind, Actor::new(text)) {
            // Release 0.1 wrote such grants.
            (ChangeKind::Grant, _) if text == Actor::ANONYMOUS => {}
            (ChangeKind::Grant, Some(actor)) if !text.is_empty() => {
                self.suspended.remove(&(stream, actor));
                self.members.insert((stream, actor));
            }
            // A repair has given up the name of the actor that was revoked.
            (ChangeKind::Revoke, _) if text.is_empty() => self.suspend_members(|id| id == stream),
            (ChangeKind::Revoke, Some(actor)) => {
                self.suspended.remove(&(stream, actor));
                self.members.remove(&(stream, actor));
            }
            _ if !kind.creates() || stream != self.next_id() => {}
            _ if text.is_empty() => self.push_nameless(count, seq),
            _ => {
                self.find(text)
                    .into_iter()
                    .for_each(|nameless| self.rename(nameless));
                self.push(text, count, seq)
            }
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

    /// Only after a repair can an entry name a stream whose creation is not in the log. Whether that was
    /// private is lost with it, so it is. So is its count, which is at most that of all streams.
    #[inline]
    fn reach(&mut self, streams: usize) {
        while self.counts.len() < streams {
            self.push_nameless(Count(Count::PRIVATE | self.records), GlobalSeq(0));
        }
    }

    #[cold]
    fn push_nameless(&mut self, count: Count, created: GlobalSeq) {
        let mut name = format!("lost-{}", self.next_id().0);
        while self.find(&name).is_some() {
            name.push('+');
        }
        self.push(&name, count, created);
    }

    /// Frees the name that a nameless stream was given, for a later one that really has it.
    #[cold]
    fn rename(&mut self, id: StreamId) {
        let taken = self.name(id).to_owned();
        let mut names = "_+=~.:"
            .chars()
            .map(|dash| format!("lost{dash}{}", taken.get(5..).unwrap_or_default()));
        if let Some(name) = names.find(|it| it.len() == taken.len() && self.find(it).is_none()) {
            let end = self.name_ends[id.index()] as usize;
            self.names.replace_range(end - name.len()..end, &name);
            self.enrol(id);
        }
    }

    fn push(&mut self, name: &str, count: Count, created: GlobalSeq) {
        let id = self.next_id();
        self.counts.push(count);
        self.created.push(created);
        self.names.push_str(name);
        self.name_ends.push(self.names.len() as u32);
        self.enrol(id);
    }

    fn enrol(&mut self, id: StreamId) {
        self.by_name
            .insert(self.by_name.tag(0, self.name(id).as_bytes()), id.0, |_| {
                true
            });
    }
}
