//! The rules by which the GOI writer appends an ordered batch to its stream or refuses it.
//!
//! The rules are checked in this order: the session has not stopped at a refusal, the stream
//! exists, the actor may write to it, the idempotency key is new, the stream ends at the expected
//! record, and there is room for the key. Only then are the batch's records numbered. A batch of an
//! idempotent Kafka producer has neither a key nor an expectation, and must be that producer's next.
//!
//! A batch is left undecided if its key must first be looked up in a file, or if there will be room
//! for its key only after the next snapshot.

use std::collections::TryReserveError;
use std::sync::Arc;

use embarcadero_protocol::group::Lease;
use embarcadero_protocol::{
    AppendConditions, BatchContentHash, BatchHeader, ClientIdentity, ClientSeq, Entry,
    FirstAppendOfKey, GlobalSeq, Key, LaneId, LogAge, ProducerSequence, Refusal, SessionId,
    StreamAdminChange, StreamId, StreamSeq, Verdict, atomic,
};

use crate::atomic_rules::{MAX_LEASE_PAYLOAD, read_parts};
use crate::change_rules::check_change;
use crate::keys::{
    IdempotencyKeyRow, IdempotencyKeyTable, KeyLifetime, KeyRoom, KeyState, StoredKeyAnswer,
    StoredKeyRequest,
};
use crate::leases::LeaseTable;
use crate::limits::SequencerLimits;
use crate::producers::{ProducerBatch, ProducerTable};
use crate::refusals::{RefusalHistory, SavedRefusalHistory};
use crate::streams::{HashIndexKey, StreamRecordCount, StreamTable};
use crate::tenant_shares::TenantKeyCounts;

/// Reads the payloads of the headers that are being decided.
pub trait PayloadReader {
    /// Fills `into` with the bytes of `lane` from `offset` on.
    fn read(&self, lane: LaneId, offset: u64, into: &mut [u8]);
}

/// The sequence number and the log's age that an entry gets.
#[derive(Clone, Copy, Debug)]
pub struct EntrySeqAndAge {
    /// The entry's position in the log.
    pub seq: GlobalSeq,
    /// The log's age at the entry.
    pub age: LogAge,
}

/// What a batch with an idempotency key must wait for, before it can be decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyWait {
    Lookup,
    Room,
}

/// Why a batch has not been appended.
pub(crate) enum NotAppended {
    Refused(Refusal),
    Undecided(KeyWait),
}

impl From<Refusal> for NotAppended {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// A batch's idempotency key.
#[derive(Clone, Copy)]
pub(crate) struct BatchKey {
    pub stream: StreamId,
    pub key: Key,
    pub fingerprint: BatchContentHash,
    pub hash: HashIndexKey,
}

/// A batch's conditions as read from its payload.
#[derive(Clone, Copy, Default)]
struct PrefetchedAppendConditions {
    expect: Option<StreamSeq>,
    key: Option<BatchKey>,
    producer: Option<ProducerSequence>,
}

/// Decides whether batches and stream changes take effect, and owns the tables that this needs.
pub struct StreamRuleEnforcer {
    /// The streams and their members.
    pub streams: StreamTable,
    /// The live idempotency keys.
    pub keys: IdempotencyKeyTable,
    /// The leases that workers hold. They are not part of the lasting state.
    pub leases: Arc<LeaseTable>,
    pub(crate) refusals: RefusalHistory,
    pub(crate) producers: ProducerTable,
    limits: SequencerLimits,
    tenant_keys: TenantKeyCounts,
    /// Scratch space for [`decide_batches`](Self::decide_batches).
    fetched: Box<[PrefetchedAppendConditions; Self::MAX_BATCHES]>,
    /// Scratch space for [`decide_atomic`](Self::decide_atomic).
    pub(crate) parts: Vec<BatchHeader>,
    pub(crate) lease_bytes: Vec<u8>,
    pub(crate) batch_leases: Vec<Lease>,
}

impl StreamRuleEnforcer {
    /// The most batches that one call of [`decide_batches`](Self::decide_batches) takes.
    pub const MAX_BATCHES: usize = 64;

    /// Creates the state of an empty log.
    pub fn new(limits: &SequencerLimits) -> Self {
        Self::restore(limits, &SavedRefusalHistory::default())
    }

    pub(crate) fn restore(limits: &SequencerLimits, saved: &SavedRefusalHistory) -> Self {
        Self {
            streams: StreamTable::with_default_stream(0),
            keys: IdempotencyKeyTable::new(limits),
            refusals: RefusalHistory::restore(limits, saved),
            producers: ProducerTable::default(),
            limits: *limits,
            tenant_keys: TenantKeyCounts::default(),
            fetched: Box::new([PrefetchedAppendConditions::default(); Self::MAX_BATCHES]),
            parts: Vec::with_capacity(atomic::MAX_PARTS),
            leases: Arc::default(),
            lease_bytes: Vec::with_capacity(MAX_LEASE_PAYLOAD),
            batch_leases: Vec::with_capacity(Lease::MAX_IN_BATCH),
        }
    }

    /// Reserves all the memory that the tables will need. Pages are touched only as they are used.
    pub fn reserve(&mut self) -> Result<(), TryReserveError> {
        let limits = &self.limits;
        self.streams
            .reserve(limits.max_streams as usize, limits.max_members as usize)?;
        self.keys.reserve()
    }

    /// The number of leading batches that no rule can refuse, and that come from one lane for one
    /// stream. The caller can number those batches without reading their payloads.
    #[inline]
    pub fn unconditional_prefix(&self, batches: &[BatchHeader]) -> usize {
        let Some(first) = batches.first() else {
            return 0;
        };
        if first.has_any_flag(BatchHeader::CHECKED_FLAGS) {
            return 0;
        }
        let count = self.streams.count(first.stream());
        if count.is_none_or(|count| count.is_private()) {
            return 0;
        }
        let same_route = batches
            .iter()
            .take_while(|batch| batch.has_same_route(first));
        if self.refusals.has_any_stopped() {
            same_route
                .take_while(|batch| !self.refusals.has_stopped(batch.session()))
                .count()
        } else {
            same_route.count()
        }
    }

    /// True if every batch that [has the same route](BatchHeader::has_same_route) as `batch` is
    /// committed once it is in order, whatever its session and its payload.
    #[inline]
    pub fn is_unconditional_route(&self, batch: &BatchHeader) -> bool {
        !self.refusals.has_any_stopped()
            && self.unconditional_prefix(std::slice::from_ref(batch)) == 1
    }

    /// Numbers or refuses each of at most [`MAX_BATCHES`](Self::MAX_BATCHES) batches, and passes
    /// their entries to `emit`. The first entry gets `stamp`. None of the batches may be atomic. An
    /// error says what the first batch without an entry waits for, and `answer` is that of a
    /// lookup.
    ///
    /// The work is split into three passes, each short enough for its cache misses to overlap.
    #[inline]
    pub fn decide_batches(
        &mut self,
        batches: &[BatchHeader],
        answer: Option<&StoredKeyAnswer>,
        mut stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
        mut emit: impl FnMut(Entry),
    ) -> Result<(), KeyWait> {
        self.keys.expire(stamp.age);
        for (at, batch) in batches.iter().enumerate() {
            let AppendConditions {
                expect,
                key,
                producer,
            } = read_conditions(batch, payloads);
            let key = key.map(|key| self.batch_key(batch.stream(), key));
            self.fetched[at] = PrefetchedAppendConditions {
                expect,
                key,
                producer,
            };
        }
        // Load the table slots that the decisions will need into the cache.
        for (batch, fetched) in batches.iter().zip(&*self.fetched) {
            std::hint::black_box(self.streams.count(batch.stream()));
            if let Some(key) = &fetched.key {
                self.keys.prefetch(key.hash, key.stream, &key.key);
            }
        }
        for (at, batch) in batches.iter().enumerate() {
            let entry = match self.try_append(batch, self.fetched[at], answer, stamp, payloads) {
                Ok(first) => committed(*batch, first),
                Err(NotAppended::Refused(refusal)) => self.refuse(*batch, refusal),
                Err(NotAppended::Undecided(wait)) => return Err(wait),
            };
            emit(entry);
            stamp.seq.0 += 1;
        }
        Ok(())
    }

    /// Appends a batch if the rules allow it, and returns the number of its first record.
    #[inline(always)]
    fn try_append(
        &mut self,
        batch: &BatchHeader,
        fetched: PrefetchedAppendConditions,
        answer: Option<&StoredKeyAnswer>,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Result<StreamSeq, NotAppended> {
        if self.refusals.has_stopped(batch.session()) {
            return Err(Refusal::AfterRefusal.into());
        }
        let stream = batch.stream();
        let mut count = self.streams.count(stream).ok_or(Refusal::UnknownStream)?;
        if !self.may_write(batch, count, payloads) {
            return Err(Refusal::NotAMember.into());
        }
        if let Some(key) = &fetched.key {
            self.require_new_key(key, answer)?;
        }
        if fetched.expect.is_some_and(|last| last != count.last()) {
            return Err(Refusal::Mismatch(count.last()).into());
        }
        let first = count.assign_numbers(batch);
        if let Some(sequence) = fetched.producer {
            self.add_producer_batch(sequence, batch, first, stamp.age, payloads)?;
        }
        if let Some(key) = &fetched.key {
            let entry = stamp.seq;
            self.add_key(
                key,
                FirstAppendOfKey { entry, first },
                stamp,
                batch,
                payloads,
            )?;
        }
        self.streams.set_count(stream, count);
        Ok(first)
    }

    /// Remembers a batch of an idempotent producer, unless it is not that producer's next.
    #[inline(never)]
    fn add_producer_batch(
        &mut self,
        sequence: ProducerSequence,
        batch: &BatchHeader,
        first: StreamSeq,
        now: LogAge,
        payloads: &impl PayloadReader,
    ) -> Result<(), Refusal> {
        let mut buffer = [0; _];
        let actor = read_actor(batch, &mut buffer, payloads).unwrap_or_default();
        let batch = self.producer_batch(sequence, batch, actor);
        let capacity = self.limits.max_producers();
        self.producers
            .check(&batch, capacity, now)
            .map_err(Refusal::Producer)?;
        self.producers.record(&batch, first, capacity, now);
        Ok(())
    }

    fn producer_batch(
        &self,
        sequence: ProducerSequence,
        batch: &BatchHeader,
        actor: &str,
    ) -> ProducerBatch {
        ProducerBatch::new(
            sequence,
            batch.records(),
            actor,
            batch.stream(),
            &self.streams,
        )
    }

    #[inline]
    pub(crate) fn batch_key(
        &self,
        stream: StreamId,
        (key, fingerprint): (Key, BatchContentHash),
    ) -> BatchKey {
        BatchKey {
            stream,
            key,
            fingerprint,
            hash: self.keys.hash(stream, &key),
        }
    }

    #[inline(always)]
    pub(crate) fn require_new_key(
        &self,
        key: &BatchKey,
        answer: Option<&StoredKeyAnswer>,
    ) -> Result<(), NotAppended> {
        match self.keys.find(key.hash, key.stream, &key.key, answer) {
            KeyState::New => Ok(()),
            KeyState::Live(row) if row.fingerprint == key.fingerprint => {
                Err(Refusal::Repeat(row.original).into())
            }
            KeyState::Live(_) => Err(Refusal::KeyReused.into()),
            KeyState::NeedsLookup => Err(NotAppended::Undecided(KeyWait::Lookup)),
            KeyState::Unreadable => Err(Refusal::KeyUnreadable.into()),
        }
    }

    /// `stamp` is that of the batch's first entry.
    #[inline(always)]
    pub(crate) fn add_key(
        &mut self,
        key: &BatchKey,
        original: FirstAppendOfKey,
        stamp: EntrySeqAndAge,
        batch: &BatchHeader,
        payloads: &impl PayloadReader,
    ) -> Result<(), NotAppended> {
        match self.keys.room(&self.streams, GlobalSeq(stamp.seq.0 - 1)) {
            KeyRoom::Free => {}
            KeyRoom::AfterSnapshot => return Err(NotAppended::Undecided(KeyWait::Room)),
            KeyRoom::None => return Err(Refusal::KeysFull.into()),
        }
        // With key files, the table has no end that a tenant could reach.
        if batch.has_any_flag(BatchHeader::FROM_TENANT) && self.keys.files().is_none() {
            let mut buffer = [0; _];
            let actor = read_actor(batch, &mut buffer, payloads).unwrap_or_default();
            let live_keys = self.keys.recent_count() as usize;
            if !self
                .tenant_keys
                .try_add(actor, stamp.age, live_keys, &self.limits)
            {
                return Err(Refusal::KeysFull.into());
            }
        }
        let row = self.key_row(key, original, stamp.age);
        self.keys.insert(key.hash, row);
        Ok(())
    }

    #[inline]
    fn key_row(
        &self,
        key: &BatchKey,
        original: FirstAppendOfKey,
        now: LogAge,
    ) -> IdempotencyKeyRow {
        let stream_ttl = self.streams.settings(key.stream).key_ttl;
        IdempotencyKeyRow {
            stream: key.stream,
            key: key.key,
            fingerprint: key.fingerprint,
            original,
            lifetime: KeyLifetime::new(&key.key, stream_ttl, now),
        }
    }

    /// The lookup that deciding a batch would need now, beside any `answer` that it has had.
    pub fn lookup_for(
        &mut self,
        batch: &BatchHeader,
        answer: Option<StoredKeyAnswer>,
        payloads: &impl PayloadReader,
    ) -> Option<StoredKeyRequest> {
        let (key, _) = read_conditions(batch, payloads).key?;
        let mut stream = batch.stream();
        if batch.has_any_flag(BatchHeader::ATOMIC) {
            self.parts.clear();
            read_parts(batch, &mut self.parts, payloads)?;
            stream = self.parts.last()?.stream();
        }
        let state = self
            .keys
            .find(self.keys.hash(stream, &key), stream, &key, answer.as_ref());
        matches!(state, KeyState::NeedsLookup).then_some(StoredKeyRequest { stream, key })
    }

    #[inline(never)]
    pub(crate) fn refuse(&mut self, mut batch: BatchHeader, refusal: Refusal) -> Entry {
        batch.take_tenant_flag();
        let entry = Entry::refused(batch, refusal);
        self.refusals.apply(&entry);
        entry
    }

    /// True if the batch's actor may append to its stream, which has this count.
    #[inline(always)]
    pub(crate) fn may_write(
        &self,
        batch: &BatchHeader,
        count: StreamRecordCount,
        payloads: &impl PayloadReader,
    ) -> bool {
        if !count.is_private() && !batch.has_any_flag(BatchHeader::FROM_TENANT) {
            return true;
        }
        read_actor(batch, &mut [0; _], payloads)
            .is_some_and(|actor| self.streams.may_write(batch.stream(), actor))
    }

    /// Decides on a shard's entry that is not a batch, and returns the entry that goes in the log.
    pub fn decide_entry(
        &mut self,
        entry: Entry,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Entry {
        if let Entry::StreamChanged(change) = entry {
            return self.decide_change(change, stamp, payloads);
        }
        let entry = self.refusals.correct(entry);
        self.refusals.apply(&entry);
        entry
    }

    fn decide_change(
        &mut self,
        change: StreamAdminChange,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Entry {
        let mut buffer = [0; StreamId::MAX_NAME];
        let bytes = &mut buffer[..StreamId::MAX_NAME.min(change.payload.len as usize)];
        payloads.read(change.source.lane, change.payload.offset, bytes);
        let verdict = match check_change(&self.streams, &self.limits, change, bytes) {
            Ok(Some(change)) => {
                let entry = Entry::StreamChanged(change);
                self.streams.apply(&entry, stamp.seq, bytes);
                return entry;
            }
            Ok(None) => Verdict::Noted,
            Err(refusal) => Verdict::Refused(refusal, ClientSeq(0)),
        };
        Entry::Answered {
            source: change.source,
            session: SessionId::NONE,
            client_seq: ClientSeq(0),
            verdict,
        }
    }

    /// Lowers `last`, the session's last batch according to its shard, to the batch before the
    /// refusal at which the session stopped.
    pub fn last_effective_seq(&self, session: SessionId, last: ClientSeq) -> ClientSeq {
        self.refusals.last_effective_seq(session, last)
    }

    /// Applies an entry that is replayed from the log.
    pub(crate) fn apply(&mut self, entry: &Entry, payload: &[u8], stamp: EntrySeqAndAge) {
        self.refusals.apply(entry);
        self.streams.apply(entry, stamp.seq, payload);
        self.keys.expire(stamp.age);
        let Entry::Committed { batch, first } = *entry else {
            return;
        };
        let conditions = AppendConditions::parse(batch.flags(), payload).unwrap_or_default();
        if let Some(sequence) = conditions.producer
            && self.streams.exists(batch.stream())
        {
            let actor = ClientIdentity::split(payload).map_or("", |(_, actor, _)| actor);
            let batch = self.producer_batch(sequence, &batch, actor);
            self.producers
                .record(&batch, first, self.limits.max_producers(), stamp.age);
        }
        if let Some(key) = conditions.key {
            let key = self.batch_key(batch.stream(), key);
            let entry = stamp.seq;
            let row = self.key_row(&key, FirstAppendOfKey { entry, first }, stamp.age);
            self.keys.replay(row);
        }
    }
}

/// The entry of a batch whose first record has got the number `first`.
#[inline(always)]
pub(crate) fn committed(mut batch: BatchHeader, first: StreamSeq) -> Entry {
    batch.take_tenant_flag();
    Entry::Committed { batch, first }
}

/// Reads the actor at the start of a batch's payload.
fn read_actor<'a>(
    batch: &BatchHeader,
    buffer: &'a mut [u8; ClientIdentity::MAX_LEN],
    payloads: &impl PayloadReader,
) -> Option<&'a str> {
    let start = &mut buffer[..ClientIdentity::MAX_LEN.min(batch.payload().len as usize)];
    payloads.read(batch.source().lane, batch.payload().offset, start);
    ClientIdentity::split(start).map(|(_, actor, _)| actor)
}

/// Reads the conditions at the end of a batch's payload. A payload that is too short for its
/// conditions is treated as having none, and readers later report the batch as damaged.
#[inline]
pub(crate) fn read_conditions(
    batch: &BatchHeader,
    payloads: &impl PayloadReader,
) -> AppendConditions {
    let len = AppendConditions::encoded_len(batch.flags());
    let payload = batch.payload();
    if len == 0 || len > payload.len as usize {
        return AppendConditions::default();
    }
    let offset = payload
        .offset
        .wrapping_add(u64::from(payload.len) - len as u64);
    let mut buffer = [0; AppendConditions::MAX_LEN];
    let bytes = &mut buffer[..len];
    payloads.read(batch.source().lane, offset, bytes);
    AppendConditions::parse(batch.flags(), bytes).unwrap_or_default()
}
