//! The streams' rules, which the GOI writer applies at commit, in this order: the session has not stopped,
//! the stream exists, the actor is a member, the key is new, the stream ends where it is expected to, and
//! the key has room. Only then are a batch's records numbered.

use std::collections::TryReserveError;

use embarcadero_protocol::{
    Age, Batch, Change, ChangeKind, ClientSeq, Conditions, Entry, GlobalSeq, LaneId, Origin,
    Original, Refusal, SessionId, StreamId, StreamSeq, Verdict,
};

use crate::Limits;
use crate::refusals::{Refusals, SavedRefusals};
use crate::streams::{KeyRow, Keys, Streams, Tag};

/// The payloads of the headers that are being decided.
pub trait Payloads {
    /// Fills `into` with a lane's bytes from `at` on.
    fn read(&self, lane: LaneId, at: u64, into: &mut [u8]);
}

/// Where an entry goes in the log, and when.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// Its number.
    pub seq: GlobalSeq,
    /// The log's age at that entry.
    pub age: Age,
}

/// The streams with their keys, and the refusals that they have made.
pub struct Ledger {
    /// The streams.
    pub streams: Streams,
    /// Their keys.
    pub keys: Keys,
    pub(super) refusals: Refusals,
    limits: Limits,
    /// What has been fetched for the run that is being judged.
    fetched: Box<[(Conditions, Tag); Self::RUN]>,
}

impl Ledger {
    /// The most batches that are judged at once.
    pub const RUN: usize = 64;

    /// That of an empty log.
    pub fn new(limits: &Limits) -> Self {
        Self::restore(limits, &SavedRefusals::default())
    }

    pub(super) fn restore(limits: &Limits, saved: &SavedRefusals) -> Self {
        Self {
            streams: Streams::lone(0),
            keys: Keys::new(limits.key_ttl),
            refusals: Refusals::restore(limits, saved),
            limits: *limits,
            fetched: Box::new([Default::default(); _]),
        }
    }

    /// Reserves all the memory that it will need. Pages are touched only as they are used.
    pub fn reserve(&mut self) -> Result<(), TryReserveError> {
        let Limits {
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
    pub fn plain_run(&self, batches: &[Batch]) -> usize {
        let is_plain = |first: &&Batch| {
            !first.has(Batch::CONDITIONS)
                && self
                    .streams
                    .count(first.stream())
                    .is_some_and(|it| !it.is_private())
        };
        let Some(first) = batches.first().filter(is_plain) else {
            return 0;
        };
        let alike = batches.iter().take_while(|batch| batch.goes_with(first));
        match self.refusals.have_stopped_any() {
            false => alike.count(),
            true => alike
                .take_while(|batch| !self.refusals.have_stopped(batch.session()))
                .count(),
        }
    }

    /// Numbers or refuses each of at most [`RUN`](Self::RUN) batches, whose entries begin at `stamp`.
    ///
    /// It goes over them several times, in loops so short that their cache misses overlap.
    #[inline]
    pub fn judge(
        &mut self,
        batches: &[Batch],
        mut stamp: Stamp,
        payloads: &impl Payloads,
        mut each: impl FnMut(Entry),
    ) {
        self.keys.expire(stamp.age);
        let fetched = &mut self.fetched[..batches.len()];
        for (batch, (conditions, tag)) in batches.iter().zip(&mut *fetched) {
            *conditions = conditions_of(batch, payloads);
            *tag = conditions
                .key
                .map_or_else(Tag::default, |(key, _)| self.keys.tag(batch.stream(), &key));
        }
        for (batch, &(_, tag)) in batches.iter().zip(&*fetched) {
            std::hint::black_box(self.streams.count(batch.stream()));
            self.keys.touch(tag);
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
        batch: &Batch,
        (Conditions { expect, key }, tag): (Conditions, Tag),
        Stamp { seq: entry, age }: Stamp,
        payloads: &impl Payloads,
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
        let first = count.number(batch);
        if let Some((key, fingerprint)) = key {
            if self.keys.live() >= self.limits.max_keys.into() {
                return Err(Refusal::KeysFull);
            }
            self.keys.insert(
                tag,
                KeyRow {
                    stream,
                    key,
                    fingerprint,
                    original: Original { entry, first },
                    age,
                },
            );
        }
        self.streams.advance(stream, count);
        Ok(first)
    }

    #[inline(never)]
    fn refuse(&mut self, batch: Batch, refusal: Refusal) -> Entry {
        let entry = Entry::refused(batch, refusal);
        self.refusals.apply(&entry);
        entry
    }

    fn is_from_member(&self, batch: &Batch, payloads: &impl Payloads) -> bool {
        let start = &mut [0; Origin::MAX_LEN][..Origin::MAX_LEN.min(batch.payload().len as usize)];
        payloads.read(batch.source().lane, batch.payload().at, start);
        Origin::split(start)
            .is_some_and(|(_, actor, _)| self.streams.has_member(batch.stream(), actor))
    }

    /// Takes any other entry of a shard's, and returns it as it goes in the log.
    pub fn enter(&mut self, entry: Entry, stamp: Stamp, payloads: &impl Payloads) -> Entry {
        let Entry::Changed(
            change @ Change {
                source, payload, ..
            },
        ) = entry
        else {
            let entry = self.refusals.amend(entry);
            self.refusals.apply(&entry);
            return entry;
        };
        let bytes = &mut [0; StreamId::MAX_NAME][..StreamId::MAX_NAME.min(payload.len as usize)];
        payloads.read(source.lane, payload.at, bytes);
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.is_empty() && payload.matches(text.as_bytes()));
        let verdict = match text
            .ok_or(Refusal::Malformed)
            .and_then(|text| self.target(&change, text))
        {
            Ok(Some(stream)) => {
                let entry = Entry::Changed(Change { stream, ..change });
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
        &Change { kind, stream, .. }: &Change,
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
            _ if text.len() > Origin::MAX_ACTOR => Err(Refusal::Malformed),
            ChangeKind::Grant if streams.has_member(stream, text) => Ok(None),
            ChangeKind::Grant if streams.grants().len() >= limits.max_members as usize => {
                Err(Refusal::TableFull)
            }
            ChangeKind::Revoke if streams.is_suspended(stream, text) => Ok(Some(stream)),
            ChangeKind::Revoke if !streams.has_member(stream, text) => Err(Refusal::NotAMember),
            _ => Ok(Some(stream)),
        }
    }

    /// How far a session really got, given how far its shard took it.
    pub fn reached(&self, session: SessionId, last: ClientSeq) -> ClientSeq {
        self.refusals.reached(session, last)
    }

    /// Folds in an entry from the log, with its payload.
    pub(super) fn apply(&mut self, entry: &Entry, payload: &[u8], Stamp { seq, age }: Stamp) {
        self.refusals.apply(entry);
        self.streams.apply(entry, seq, payload);
        self.keys.expire(age);
        if let Entry::Committed { batch, first } = *entry
            && let Some(Conditions {
                key: Some((key, fingerprint)),
                ..
            }) = Conditions::parse(batch.flags(), payload)
        {
            let (stream, original) = (batch.stream(), Original { entry: seq, first });
            self.keys.recall(KeyRow {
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
fn conditions_of(batch: &Batch, payloads: &impl Payloads) -> Conditions {
    let (len, payload) = (Conditions::len(batch.flags()), batch.payload());
    let Some(start) = u64::from(payload.len)
        .checked_sub(len as u64)
        .filter(|_| len > 0)
    else {
        return Conditions::default();
    };
    let end = &mut [0; Conditions::MAX_LEN][..len];
    payloads.read(batch.source().lane, payload.at.wrapping_add(start), end);
    Conditions::parse(batch.flags(), end).unwrap_or_default()
}
