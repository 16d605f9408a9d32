//! The streams' rules, in maps.

use std::collections::{HashMap, HashSet, VecDeque};

use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, ClientSeq, Entry, Key, LaneId, OriginalAppend,
    PayloadRef, Refusal, SessionId, StreamChange, StreamChangeKind, StreamId, StreamSeq, Verdict,
};

use crate::streams::IdempotencyKeyRow;
use crate::{EntryStamp, PayloadReader, SequencerLimits, StreamRules, refusals};

struct ModelStream {
    last: u64,
    /// `None` if it is public.
    members: Option<HashSet<String>>,
}

/// A plain, slow ledger.
pub struct StreamRulesModel {
    limits: SequencerLimits,
    names: HashSet<String>,
    streams: Vec<ModelStream>,
    members: usize,
    suspended: HashSet<(StreamId, String)>,
    keys: HashMap<(StreamId, Key), IdempotencyKeyRow>,
    keys_by_age: VecDeque<IdempotencyKeyRow>,
    refused: HashMap<(SessionId, ClientSeq), Refusal>,
    stopped_at: HashMap<SessionId, u64>,
}

fn bytes_of(lane: LaneId, payload: PayloadRef, payloads: &impl PayloadReader) -> Vec<u8> {
    let mut bytes = vec![0; payload.len as usize];
    payloads.read(lane, payload.offset, &mut bytes);
    bytes
}

impl StreamRulesModel {
    /// One that knows what a real ledger does now.
    pub fn new(limits: SequencerLimits, real: &StreamRules) -> Self {
        let rows: Vec<_> = (0..)
            .map_while(|id| real.streams.row(StreamId(id), None))
            .collect();
        let mut streams: Vec<_> = rows
            .iter()
            .map(|row| ModelStream {
                last: row.last_seq.0,
                members: row.private.then(HashSet::new),
            })
            .collect();
        for (stream, actor) in real.streams.grants() {
            streams[stream.index()]
                .members
                .iter_mut()
                .for_each(|it| _ = it.insert(actor.as_str().into()));
        }
        let saved = real.refusals.save();
        let stops = saved.scars.iter().filter(|(_, scar)| scar.stopped_at > 0);
        Self {
            limits,
            names: rows.into_iter().map(|row| row.name).collect(),
            streams,
            members: real.streams.grants().len(),
            suspended: (real.streams.suspended_grants().iter())
                .map(|(stream, actor)| (*stream, actor.as_str().into()))
                .collect(),
            keys: real
                .keys
                .iter()
                .map(|row| ((row.stream, row.key), row))
                .collect(),
            keys_by_age: real.keys.iter().collect(),
            refused: saved
                .recent
                .iter()
                .map(|&(id, number, why)| ((id, number), why))
                .collect(),
            stopped_at: stops.map(|(id, scar)| (*id, scar.stopped_at)).collect(),
        }
    }

    /// Whether the real ledger still remembers every refusal that this does.
    pub fn is_exact(&self) -> bool {
        self.refused.len() < refusals::KEPT
    }

    /// What a shard's entry must be in the log.
    pub fn decide_entry(
        &mut self,
        mut entry: Entry,
        stamp: EntryStamp,
        payloads: &impl PayloadReader,
    ) -> Entry {
        let limit = |session, last: &mut ClientSeq| {
            last.0 = last
                .0
                .min(self.stopped_at.get(&session).map_or(u64::MAX, |at| at - 1));
        };
        match &mut entry {
            Entry::Committed { batch, first } => match self.append(batch, stamp, payloads) {
                Ok(number) => *first = number,
                Err(refusal) => {
                    self.refused
                        .insert((batch.session(), batch.client_seq()), refusal);
                    if batch.has_any_flag(BatchHeader::STOP_ON_REFUSAL)
                        && !matches!(refusal, Refusal::Repeat(_))
                    {
                        self.stopped_at
                            .entry(batch.session())
                            .or_insert(batch.client_seq().0);
                    }
                    return Entry::refused(*batch, refusal);
                }
            },
            Entry::StreamChanged(change) => {
                if let Err(verdict) = self.change(change, payloads) {
                    let source = change.source;
                    let session = SessionId::NONE;
                    return Entry::Answered {
                        source,
                        session,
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
                    let refused = self.refused.get(&(*session, *client_seq));
                    *verdict = refused.map_or(Verdict::Duplicate, |&why| {
                        Verdict::Refused(why, ClientSeq(0))
                    });
                }
                Verdict::Refused(_, last) => limit(*session, last),
                Verdict::NameTaken(_) => limit(*session, client_seq),
                _ => {}
            },
            Entry::Ended { session, last, .. } => limit(*session, last),
            Entry::Opened {
                session, previous, ..
            } => {
                limit(
                    SessionId::new(session.index() as u32, session.generation() - 1),
                    previous,
                );
            }
            _ => {}
        }
        entry
    }

    fn append(
        &mut self,
        batch: &BatchHeader,
        stamp: EntryStamp,
        payloads: &impl PayloadReader,
    ) -> Result<StreamSeq, Refusal> {
        let age = |row: &IdempotencyKeyRow| u128::from(stamp.age.0 - { row.age }.0);
        while let Some(row) = self
            .keys_by_age
            .pop_front_if(|row| age(row) >= self.limits.key_ttl.as_nanos())
        {
            if self.keys.get(&(row.stream, row.key)) == Some(&row) {
                self.keys.remove(&(row.stream, row.key));
            }
        }
        if self.stopped_at.contains_key(&batch.session()) {
            return Err(Refusal::AfterRefusal);
        }
        let stream = self
            .streams
            .get_mut(batch.stream().index())
            .ok_or(Refusal::UnknownStream)?;
        let payload =
            if stream.members.is_some() || batch.has_any_flag(BatchHeader::CONDITION_FLAGS) {
                bytes_of(batch.source().lane, batch.payload(), payloads)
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
        match key.and_then(|(key, fingerprint)| {
            Some((self.keys.get(&(batch.stream(), key))?, fingerprint))
        }) {
            Some((row, fingerprint)) if row.fingerprint == fingerprint => {
                return Err(Refusal::Repeat(row.original));
            }
            Some(_) => return Err(Refusal::KeyReused),
            None if expect.is_some_and(|it| it.0 != stream.last) => {
                return Err(Refusal::Mismatch(StreamSeq(stream.last)));
            }
            None if key.is_some() && self.keys_by_age.len() >= self.limits.max_keys as usize => {
                return Err(Refusal::KeysFull);
            }
            None => {}
        }
        let first = StreamSeq(stream.last + 1);
        stream.last += u64::from(batch.records());
        if let Some((key, fingerprint)) = key {
            let original = OriginalAppend {
                entry: stamp.seq,
                first,
            };
            let row = IdempotencyKeyRow {
                stream: batch.stream(),
                key,
                fingerprint,
                original,
                age: stamp.age,
            };
            self.keys.insert((row.stream, key), row);
            self.keys_by_age.push_back(row);
        }
        Ok(first)
    }

    /// The error is the verdict on one that changes nothing.
    fn change(
        &mut self,
        change: &mut StreamChange,
        payloads: &impl PayloadReader,
    ) -> Result<(), Verdict> {
        let refused = |refusal| Verdict::Refused(refusal, ClientSeq(0));
        let text = String::from_utf8(bytes_of(change.source.lane, change.payload, payloads))
            .ok()
            .filter(|it| {
                (1..=StreamId::MAX_NAME).contains(&it.len())
                    && change.payload.crc_matches(it.as_bytes())
            })
            .ok_or(refused(Refusal::Malformed))?;
        if change.kind.creates() {
            if self.names.contains(&text) {
                return Err(Verdict::Noted);
            } else if self.streams.len() > self.limits.max_streams as usize {
                return Err(refused(Refusal::TableFull));
            }
            change.stream = StreamId(self.streams.len() as u32);
            self.names.insert(text);
            self.streams.push(ModelStream {
                last: 0,
                members: (change.kind == StreamChangeKind::CreatePrivate).then(HashSet::new),
            });
            return Ok(());
        }
        let members = self
            .streams
            .get_mut(change.stream.index())
            .and_then(|it| it.members.as_mut());
        let members = members.ok_or(refused(Refusal::UnknownStream))?;
        let grant = (change.stream, text.clone());
        match (change.kind, members.contains(&text)) {
            _ if text.len() > ClientIdentity::MAX_ACTOR => return Err(refused(Refusal::Malformed)),
            (StreamChangeKind::Revoke, false) if self.suspended.contains(&grant) => {}
            (StreamChangeKind::Revoke, false) => return Err(refused(Refusal::NotAMember)),
            (StreamChangeKind::Revoke, true) => self.members -= usize::from(members.remove(&text)),
            (_, true) => return Err(Verdict::Noted),
            _ if self.members >= self.limits.max_members as usize => {
                return Err(refused(Refusal::TableFull));
            }
            _ => self.members += usize::from(members.insert(text)),
        }
        self.suspended.remove(&grant);
        Ok(())
    }
}
