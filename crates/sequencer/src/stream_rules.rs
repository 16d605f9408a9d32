//! The streams' rules, which the GOI writer applies at commit, in this order: the session has not stopped,
//! the stream exists, the actor is a member, the key is new, the stream ends where it is expected to, and
//! the key has room. Only then are a batch's records numbered.

use std::collections::TryReserveError;

use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, ClientSeq, Entry, GlobalSeq, LaneId, LogAge,
    OriginalAppend, Refusal, SessionId, StreamChange, StreamChangeKind, StreamId, StreamSeq,
    Verdict,
};

use crate::SequencerLimits;
use crate::refusals::{RefusalHistory, SavedRefusals};
use crate::streams::{IdempotencyKeyRow, IdempotencyKeyTable, IndexHash, StreamTable};

/// The payloads of the headers that are being decided.
pub trait PayloadReader {
    /// Fills `into` with a lane's bytes from `at` on.
    fn read(&self, lane: LaneId, at: u64, into: &mut [u8]);
}

/// Where an entry goes in the log, and when.
#[derive(Clone, Copy, Debug)]
pub struct EntryStamp {
    /// Its number.
    pub seq: GlobalSeq,
    /// The log's age at that entry.
    pub age: LogAge,
}

/// The streams with their keys, and the refusals that they have made.
pub struct StreamRules {
    /// The streams.
    pub streams: StreamTable,
    /// Their keys.
    pub keys: IdempotencyKeyTable,
    pub(super) refusals: RefusalHistory,
    limits: SequencerLimits,
    /// What has been fetched for the run that is being judged.
    fetched: Box<[(AppendConditions, IndexHash); Self::MAX_BATCHES]>,
}

impl StreamRules {
    /// The most batches that are judged at once.
    pub const MAX_BATCHES: usize = 64;

    /// That of an empty log.
    pub fn new(limits: &SequencerLimits) -> Self {
        Self::restore(limits, &SavedRefusals::default())
    }

    pub(super) fn restore(limits: &SequencerLimits, saved: &SavedRefusals) -> Self {
        Self {
            streams: StreamTable::with_default_stream(0),
            keys: IdempotencyKeyTable::new(limits.key_ttl),
            refusals: RefusalHistory::restore(limits, saved),
            limits: *limits,
            fetched: Box::new([Default::default(); _]),
        }
    }

    /// Reserves all the memory that it will need. Pages are touched only as they are used.
    pub fn reserve(&mut self) -> Result<(), TryReserveError> {
        let SequencerLimits {
            max_streams,
            max_members,
            max_keys,
            ..
        } = self.limits;
        self.streams
            .reserve(max_streams as usize, max_members as usize)?;
        self.keys.reserve(max_keys as usize)
    }

    /// How many batches at the start are from one lane for one stream, and need only their numbers.
    #[inline]
    pub fn unconditional_prefix(&self, batches: &[BatchHeader]) -> usize {
        let is_plain = |first: &&BatchHeader| {
            !first.has_any_flag(BatchHeader::CONDITION_FLAGS)
                && self
                    .streams
                    .count(first.stream())
                    .is_some_and(|it| !it.is_private())
        };
        let Some(first) = batches.first().filter(is_plain) else {
            return 0;
        };
        let alike = batches
            .iter()
            .take_while(|batch| batch.has_same_route(first));
        if !self.refusals.have_stopped_any() {
            alike.count()
        } else {
            alike
                .take_while(|batch| !self.refusals.have_stopped(batch.session()))
                .count()
        }
    }

    /// Numbers or refuses each of at most [`RUN`](Self::RUN) batches, whose entries begin at `stamp`.
    ///
    /// It goes over them several times, in loops so short that their cache misses overlap.
    #[inline]
    pub fn decide_batches(
        &mut self,
        batches: &[BatchHeader],
        mut stamp: EntryStamp,
        payloads: &impl PayloadReader,
        mut each: impl FnMut(Entry),
    ) {
        self.keys.expire(stamp.age);
        let fetched = &mut self.fetched[..batches.len()];
        for (batch, (conditions, tag)) in batches.iter().zip(&mut *fetched) {
            *conditions = conditions_of(batch, payloads);
            *tag = conditions.key.map_or_else(IndexHash::default, |(key, _)| {
                self.keys.hash(batch.stream(), &key)
            });
        }
        for (batch, &(_, tag)) in batches.iter().zip(&*fetched) {
            std::hint::black_box(self.streams.count(batch.stream()));
            self.keys.prefetch(tag);
        }
        for (at, &batch) in batches.iter().enumerate() {
            each(
                match self.append(&batch, self.fetched[at], stamp, payloads) {
                    Ok(first) => Entry::Committed { batch, first },
                    Err(refusal) => self.refuse(batch, refusal),
                },
            );
            stamp.seq.0 += 1;
        }
    }

    #[inline(always)]
    fn append(
        &mut self,
        batch: &BatchHeader,
        (AppendConditions { expect, key }, tag): (AppendConditions, IndexHash),
        EntryStamp { seq: entry, age }: EntryStamp,
        payloads: &impl PayloadReader,
    ) -> Result<StreamSeq, Refusal> {
        if self.refusals.have_stopped(batch.session()) {
            return Err(Refusal::AfterRefusal);
        }
        let stream = batch.stream();
        let mut count = self.streams.count(stream).ok_or(Refusal::UnknownStream)?;
        if count.is_private() && !self.is_from_member(batch, payloads) {
            return Err(Refusal::NotAMember);
        }
        if let Some((key, fingerprint)) = key
            && let Some(row) = self.keys.find(tag, stream, &key)
        {
            return Err(if row.fingerprint == fingerprint {
                Refusal::Repeat(row.original)
            } else {
                Refusal::KeyReused
            });
        }
        if expect.is_some_and(|last| last != count.last()) {
            return Err(Refusal::Mismatch(count.last()));
        }
        let first = count.assign_numbers(batch);
        if let Some((key, fingerprint)) = key {
            if self.keys.live() >= self.limits.max_keys.into() {
                return Err(Refusal::KeysFull);
            }
            self.keys.insert(
                tag,
                IdempotencyKeyRow {
                    stream,
                    key,
                    fingerprint,
                    original: OriginalAppend { entry, first },
                    age,
                },
            );
        }
        self.streams.set_count(stream, count);
        Ok(first)
    }

    #[inline(never)]
    fn refuse(&mut self, batch: BatchHeader, refusal: Refusal) -> Entry {
        let entry = Entry::refused(batch, refusal);
        self.refusals.apply(&entry);
        entry
    }

    fn is_from_member(&self, batch: &BatchHeader, payloads: &impl PayloadReader) -> bool {
        let start = &mut [0; ClientIdentity::MAX_LEN]
            [..ClientIdentity::MAX_LEN.min(batch.payload().len as usize)];
        payloads.read(batch.source().lane, batch.payload().offset, start);
        ClientIdentity::split(start)
            .is_some_and(|(_, actor, _)| self.streams.has_member(batch.stream(), actor))
    }

    /// Takes any other entry of a shard's, and returns it as it goes in the log.
    pub fn decide_entry(
        &mut self,
        entry: Entry,
        stamp: EntryStamp,
        payloads: &impl PayloadReader,
    ) -> Entry {
        let Entry::StreamChanged(
            change @ StreamChange {
                source, payload, ..
            },
        ) = entry
        else {
            let entry = self.refusals.amend(entry);
            self.refusals.apply(&entry);
            return entry;
        };
        let bytes = &mut [0; StreamId::MAX_NAME][..StreamId::MAX_NAME.min(payload.len as usize)];
        payloads.read(source.lane, payload.offset, bytes);
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.is_empty() && payload.crc_matches(text.as_bytes()));
        let verdict = match text
            .ok_or(Refusal::Malformed)
            .and_then(|text| self.target(&change, text))
        {
            Ok(Some(stream)) => {
                let entry = Entry::StreamChanged(StreamChange { stream, ..change });
                self.streams.apply(&entry, stamp.seq, bytes);
                return entry;
            }
            Ok(None) => Verdict::Noted,
            Err(refusal) => Verdict::Refused(refusal, ClientSeq(0)),
        };
        Entry::Answered {
            source,
            session: SessionId::NONE,
            client_seq: ClientSeq(0),
            verdict,
        }
    }

    /// The stream that a change is to, or `None` if it is so already.
    fn target(
        &self,
        &StreamChange { kind, stream, .. }: &StreamChange,
        text: &str,
    ) -> Result<Option<StreamId>, Refusal> {
        let Self {
            streams, limits, ..
        } = self;
        match kind {
            _ if kind.creates() && streams.find(text).is_some() => Ok(None),
            _ if kind.creates() && streams.next_id().0 > limits.max_streams => {
                Err(Refusal::TableFull)
            }
            _ if kind.creates() => Ok(Some(streams.next_id())),
            _ if !streams.count(stream).is_some_and(|it| it.is_private()) => {
                Err(Refusal::UnknownStream)
            }
            _ if text.len() > ClientIdentity::MAX_ACTOR => Err(Refusal::Malformed),
            StreamChangeKind::Grant if streams.has_member(stream, text) => Ok(None),
            StreamChangeKind::Grant if streams.grants().len() >= limits.max_members as usize => {
                Err(Refusal::TableFull)
            }
            StreamChangeKind::Revoke if streams.is_suspended(stream, text) => Ok(Some(stream)),
            StreamChangeKind::Revoke if !streams.has_member(stream, text) => {
                Err(Refusal::NotAMember)
            }
            _ => Ok(Some(stream)),
        }
    }

    /// How far a session really got, given how far its shard took it.
    pub fn last_effective_seq(&self, session: SessionId, last: ClientSeq) -> ClientSeq {
        self.refusals.reached(session, last)
    }

    /// Folds in an entry from the log, with its payload.
    pub(super) fn apply(
        &mut self,
        entry: &Entry,
        payload: &[u8],
        EntryStamp { seq, age }: EntryStamp,
    ) {
        self.refusals.apply(entry);
        self.streams.apply(entry, seq, payload);
        self.keys.expire(age);
        if let Entry::Committed { batch, first } = *entry
            && let Some(AppendConditions {
                key: Some((key, fingerprint)),
                ..
            }) = AppendConditions::parse(batch.flags(), payload)
        {
            let stream = batch.stream();
            let original = OriginalAppend { entry: seq, first };
            self.keys.insert_or_replace(IdempotencyKeyRow {
                stream,
                key,
                fingerprint,
                original,
                age,
            });
        }
    }
}

/// A payload that is too short for its conditions has none, and its readers find it damaged.
#[inline]
fn conditions_of(batch: &BatchHeader, payloads: &impl PayloadReader) -> AppendConditions {
    let len = AppendConditions::encoded_len(batch.flags());
    let payload = batch.payload();
    let Some(start) = u64::from(payload.len)
        .checked_sub(len as u64)
        .filter(|_| len > 0)
    else {
        return AppendConditions::default();
    };
    let end = &mut [0; AppendConditions::MAX_LEN][..len];
    payloads.read(batch.source().lane, payload.offset.wrapping_add(start), end);
    AppendConditions::parse(batch.flags(), end).unwrap_or_default()
}
