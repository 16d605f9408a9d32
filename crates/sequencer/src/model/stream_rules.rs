//! The reference model of the [`StreamRuleEnforcer`]. It keeps streams, members and keys in
//! ordinary maps.

use std::collections::{HashMap, HashSet, VecDeque};

use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, ClientSeq, Entry, FirstAppendOfKey, Key, LaneId,
    LogAge, PayloadRef, Refusal, SessionId, StreamAdminChange, StreamAdminChangeKind, StreamId,
    StreamSeq, Verdict,
};

use crate::limits::SequencerLimits;
use crate::refusals::MAX_REMEMBERED_REFUSALS;
use crate::stream_rules::{EntrySeqAndAge, PayloadReader, StreamRuleEnforcer};
use crate::streams::IdempotencyKeyRow;

/// One stream in the model.
struct ModelStream {
    /// The number of the stream's last record.
    last: u64,
    /// `None` if the stream is public.
    members: Option<HashSet<String>>,
}

/// A slow and simple implementation of the stream rules, against which the real one is checked.
pub struct StreamRulesModel {
    limits: SequencerLimits,
    names: HashSet<String>,
    streams: Vec<ModelStream>,
    /// The number of members in all streams.
    member_count: usize,
    suspended: HashSet<(StreamId, String)>,
    keys: HashMap<(StreamId, Key), IdempotencyKeyRow>,
    keys_by_age: VecDeque<IdempotencyKeyRow>,
    refused: HashMap<(SessionId, ClientSeq), Refusal>,
    /// The refused batch at which each stopped session stopped.
    stopped_at: HashMap<SessionId, u64>,
}

impl StreamRulesModel {
    /// Creates a model with a copy of the current state of `real`.
    pub fn new(limits: SequencerLimits, real: &StreamRuleEnforcer) -> Self {
        let mut model = Self {
            limits,
            names: HashSet::new(),
            streams: Vec::new(),
            member_count: real.streams.grants().len(),
            suspended: HashSet::new(),
            keys: real
                .keys
                .iter()
                .map(|row| ((row.stream, row.key), row))
                .collect(),
            keys_by_age: real.keys.iter().collect(),
            refused: HashMap::new(),
            stopped_at: HashMap::new(),
        };
        for row in (0..).map_while(|id| real.streams.row(StreamId(id), None)) {
            model.streams.push(ModelStream {
                last: row.last_seq.0,
                members: row.private.then(HashSet::new),
            });
            model.names.insert(row.name);
        }
        for (stream, actor) in real.streams.grants() {
            if let Some(members) = &mut model.streams[stream.index()].members {
                members.insert(actor.as_str().into());
            }
        }
        for (stream, actor) in real.streams.suspended_grants() {
            model.suspended.insert((*stream, actor.as_str().into()));
        }
        let refusals = real.refusals.save();
        for (session, client_seq, refusal) in refusals.recent {
            model.refused.insert((session, client_seq), refusal);
        }
        for (session, state) in refusals.session_states {
            if state.stopped_at > 0 {
                model.stopped_at.insert(session, state.stopped_at);
            }
        }
        model
    }

    /// True if the real stream rules still remember every refusal that the model remembers.
    pub fn is_exact(&self) -> bool {
        self.refused.len() < MAX_REMEMBERED_REFUSALS
    }

    /// Returns the entry that the log must contain for an entry that a shard has produced.
    pub fn decide_entry(
        &mut self,
        mut entry: Entry,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Entry {
        match &mut entry {
            Entry::Committed { batch, first } => match self.try_append(batch, stamp, payloads) {
                Ok(number) => *first = number,
                Err(refusal) => return self.refuse(*batch, refusal),
            },
            Entry::StreamChanged(change) => {
                if let Err(verdict) = self.try_change(change, payloads) {
                    return Entry::Answered {
                        source: change.source,
                        session: SessionId::NONE,
                        client_seq: ClientSeq(0),
                        verdict,
                    };
                }
            }
            Entry::Answered {
                session,
                client_seq,
                verdict,
                ..
            } => match verdict {
                Verdict::Duplicate => {
                    if let Some(&refusal) = self.refused.get(&(*session, *client_seq)) {
                        *verdict = Verdict::Refused(refusal, ClientSeq(0));
                    }
                }
                Verdict::Refused(_, last) => self.lower_to_stop(*session, last),
                Verdict::NameTaken(_) => self.lower_to_stop(*session, client_seq),
                _ => {}
            },
            Entry::Ended { session, last, .. } => self.lower_to_stop(*session, last),
            Entry::Opened {
                session, previous, ..
            } => {
                let previous_session =
                    SessionId::new(session.index() as u32, session.generation() - 1);
                self.lower_to_stop(previous_session, previous);
            }
            _ => {}
        }
        entry
    }

    /// Lowers `last` to the batch before the refusal at which the session stopped, if it stopped.
    fn lower_to_stop(&self, session: SessionId, last: &mut ClientSeq) {
        if let Some(stopped_at) = self.stopped_at.get(&session) {
            last.0 = last.0.min(stopped_at - 1);
        }
    }

    fn refuse(&mut self, batch: BatchHeader, refusal: Refusal) -> Entry {
        self.refused
            .insert((batch.session(), batch.client_seq()), refusal);
        if batch.has_any_flag(BatchHeader::STOP_ON_REFUSAL)
            && !matches!(refusal, Refusal::Repeat(_))
        {
            self.stopped_at
                .entry(batch.session())
                .or_insert(batch.client_seq().0);
        }
        Entry::refused(batch, refusal)
    }

    fn expire_keys(&mut self, now: LogAge) {
        let ttl = self.limits.key_ttl.as_nanos();
        while let Some(row) = self
            .keys_by_age
            .pop_front_if(|row| u128::from(now.0 - row.age.0) >= ttl)
        {
            if self.keys.get(&(row.stream, row.key)) == Some(&row) {
                self.keys.remove(&(row.stream, row.key));
            }
        }
    }

    /// Appends a batch if the rules allow it, and returns the number of its first record.
    fn try_append(
        &mut self,
        batch: &BatchHeader,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Result<StreamSeq, Refusal> {
        self.expire_keys(stamp.age);
        if self.stopped_at.contains_key(&batch.session()) {
            return Err(Refusal::AfterRefusal);
        }
        let stream = self
            .streams
            .get_mut(batch.stream().index())
            .ok_or(Refusal::UnknownStream)?;
        let payload =
            if stream.members.is_some() || batch.has_any_flag(BatchHeader::CONDITION_FLAGS) {
                read_payload(batch.source().lane, batch.payload(), payloads)
            } else {
                Vec::new()
            };
        if let Some(members) = &stream.members
            && !ClientIdentity::split(&payload).is_some_and(|(_, actor, _)| members.contains(actor))
        {
            return Err(Refusal::NotAMember);
        }
        let AppendConditions { expect, key } =
            AppendConditions::parse(batch.flags(), &payload).unwrap_or_default();
        if let Some((key, fingerprint)) = key
            && let Some(row) = self.keys.get(&(batch.stream(), key))
        {
            if row.fingerprint == fingerprint {
                return Err(Refusal::Repeat(row.original));
            }
            return Err(Refusal::KeyReused);
        }
        if expect.is_some_and(|last| last.0 != stream.last) {
            return Err(Refusal::Mismatch(StreamSeq(stream.last)));
        }
        if key.is_some() && self.keys_by_age.len() >= self.limits.max_keys as usize {
            return Err(Refusal::KeysFull);
        }
        let first = StreamSeq(stream.last + 1);
        stream.last += u64::from(batch.records());
        if let Some((key, fingerprint)) = key {
            let row = IdempotencyKeyRow {
                stream: batch.stream(),
                key,
                fingerprint,
                original: FirstAppendOfKey {
                    entry: stamp.seq,
                    first,
                },
                age: stamp.age,
            };
            self.keys.insert((row.stream, key), row);
            self.keys_by_age.push_back(row);
        }
        Ok(first)
    }

    /// Applies a stream change, and fills in the id of a new stream. If the change has no effect,
    /// the error is its verdict.
    fn try_change(
        &mut self,
        change: &mut StreamAdminChange,
        payloads: &impl PayloadReader,
    ) -> Result<(), Verdict> {
        let refused = |refusal| Verdict::Refused(refusal, ClientSeq(0));
        let bytes = read_payload(change.source.lane, change.payload, payloads);
        if !(1..=StreamId::MAX_NAME).contains(&bytes.len()) || !change.payload.crc_matches(&bytes) {
            return Err(refused(Refusal::Malformed));
        }
        let text = String::from_utf8(bytes).map_err(|_| refused(Refusal::Malformed))?;
        if change.kind.creates() {
            if self.names.contains(&text) {
                return Err(Verdict::Noted);
            }
            if self.streams.len() > self.limits.max_streams as usize {
                return Err(refused(Refusal::TableFull));
            }
            change.stream = StreamId(self.streams.len() as u32);
            self.names.insert(text);
            self.streams.push(ModelStream {
                last: 0,
                members: (change.kind == StreamAdminChangeKind::CreatePrivate).then(HashSet::new),
            });
            return Ok(());
        }

        let stream = self.streams.get_mut(change.stream.index());
        let Some(members) = stream.and_then(|stream| stream.members.as_mut()) else {
            return Err(refused(Refusal::UnknownStream));
        };
        if text.len() > ClientIdentity::MAX_ACTOR {
            return Err(refused(Refusal::Malformed));
        }
        let grant = (change.stream, text.clone());
        if change.kind == StreamAdminChangeKind::Revoke {
            if members.remove(&text) {
                self.member_count -= 1;
            } else if !self.suspended.contains(&grant) {
                return Err(refused(Refusal::NotAMember));
            }
        } else {
            if members.contains(&text) {
                return Err(Verdict::Noted);
            }
            if self.member_count >= self.limits.max_members as usize {
                return Err(refused(Refusal::TableFull));
            }
            members.insert(text);
            self.member_count += 1;
        }
        self.suspended.remove(&grant);
        Ok(())
    }
}

fn read_payload(lane: LaneId, payload: PayloadRef, payloads: &impl PayloadReader) -> Vec<u8> {
    let mut bytes = vec![0; payload.len as usize];
    payloads.read(lane, payload.offset, &mut bytes);
    bytes
}
