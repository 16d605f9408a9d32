//! The rules once more, as plainly as they can be written: maps, sets and scans, with no fixed
//! arrays, timers or fast path. Property tests and shadow mode hold the real sequencer to this.
//!
//! [`ShardModel`] is one shard, without its retry requests, which are advice. [`StreamRulesModel`] is what becomes of
//! the shards' entries, and needs them in the order of the log.

mod lifecycle;
mod stream_rules;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use embarcadero_protocol::{
    BatchHeader, ClientIdentity, ClientSeq, Entry, GapCause, HeaderId, LaneHeader, LaneId,
    MonotonicTime, Order, Refusal, SessionEndCause, SessionId, SessionTerms, ShardTime, StreamSeq,
    Verdict,
};

use crate::shard::MAX_CLIENT_SEQ;
use crate::{LaneProgress, SequencerLimits, ShardInput};

pub use stream_rules::StreamRulesModel;

struct ModelSession {
    identity: ClientIdentity,
    terms: SessionTerms,
    next: u64,
    /// Order 2: numbers above `next` that have an outcome.
    settled: BTreeSet<u64>,
    held: BTreeMap<u64, (BatchHeader, MonotonicTime)>,
    returned: BTreeSet<u64>,
    lost: BTreeSet<u64>,
    /// When it began to wait for `next`.
    waiting_since: MonotonicTime,
    active_at: u32,
    ended: Option<SessionEndCause>,
    is_closed: bool,
    /// The second at which the minute or the ban began; the gaps since; their batches.
    recent_gaps: (u32, u32, u64),
    fenced_sessions: Vec<SessionId>,
}

impl ModelSession {
    fn last(&self) -> ClientSeq {
        ClientSeq(self.next - 1)
    }
}

/// A plain, slow shard.
pub struct ShardModel {
    limits: SequencerLimits,
    sessions: HashMap<SessionId, ModelSession>,
    names: HashMap<ClientIdentity, SessionId>,
    fenced: HashSet<SessionId>,
    /// By lane and bucket: a session, and the owner that it ends with.
    bound: HashMap<(LaneId, usize), (SessionId, u32)>,
    holding: BTreeSet<SessionId>,
    held: u32,
    now: ShardTime,
    /// The second in which idle sessions were last looked for.
    scanned_at: u32,
    awake_since: Option<u32>,
    entries: Vec<Entry>,
}

impl ShardModel {
    /// A model with no sessions.
    pub fn new(limits: SequencerLimits) -> Self {
        Self {
            limits,
            sessions: HashMap::new(),
            names: HashMap::new(),
            fenced: HashSet::new(),
            bound: HashMap::new(),
            holding: BTreeSet::new(),
            held: 0,
            now: ShardTime::default(),
            scanned_at: 0,
            awake_since: None,
            entries: Vec::new(),
        }
    }

    /// The entries that an input leads to. Only their order within each session is specified. An
    /// open takes the id that the real shard `granted` it, which must be new.
    pub fn handle(
        &mut self,
        input: &ShardInput,
        now: ShardTime,
        granted: Option<SessionId>,
    ) -> Vec<Entry> {
        self.now = now;
        match *input {
            ShardInput::Header(LaneHeader::Batch(batch), _) => self.admit(batch),
            ShardInput::Header(LaneHeader::Open(open), origin) => self.open(open, origin, granted),
            ShardInput::Header(LaneHeader::Close { source, session }, _) => {
                self.end_if_live(session, SessionEndCause::Closed);
                self.answer(source, session, 0, Verdict::Noted);
            }
            ShardInput::Header(
                LaneHeader::CannotRetry {
                    source,
                    session,
                    client_seq,
                },
                _,
            ) => {
                self.cannot_retry(source, session, client_seq.0);
            }
            ShardInput::Header(
                LaneHeader::Resume {
                    source,
                    session,
                    owner,
                    broken,
                },
                _,
            ) => {
                self.resume(source, session, owner, broken);
            }
            ShardInput::Header(
                LaneHeader::Join {
                    source,
                    session,
                    broken,
                    ..
                },
                origin,
            ) => {
                self.join(source, session, broken, origin);
            }
            ShardInput::Header(LaneHeader::Metadata { source, payload }, _) => {
                self.emit(Entry::Metadata { source, payload })
            }
            ShardInput::Header(LaneHeader::ChangeStream(change), _) => {
                self.emit(Entry::StreamChanged(change))
            }
            ShardInput::LaneProgress(mark) => self.return_blocking_batches(mark),
            ShardInput::Tick => self.tick(),
            ShardInput::OwnerDied(lane, generation) => {
                self.end_sessions_of_dead_owner(lane, generation)
            }
            ShardInput::SkipGap(id) => self.skip(id),
            ShardInput::DeleteClient(id) if self.sessions.contains_key(&id) => {
                self.end(id, SessionEndCause::Deleted)
            }
            ShardInput::DeleteClient(_) => {}
        }
        std::mem::take(&mut self.entries)
    }

    fn session(&mut self, id: SessionId) -> &mut ModelSession {
        self.sessions
            .get_mut(&id)
            .expect("the session was looked up before")
    }

    fn emit(&mut self, entry: Entry) {
        if let Some(session) = self.sessions.get_mut(&entry.session()) {
            session.active_at = self.now.age.seconds();
        }
        self.entries.push(entry);
    }

    fn answer(&mut self, source: HeaderId, session: SessionId, number: u64, verdict: Verdict) {
        self.emit(Entry::Answered {
            source,
            session,
            client_seq: ClientSeq(number),
            verdict,
        });
    }

    /// The verdict on a number that its session is not waiting for.
    fn known_verdict(&self, id: SessionId, number: u64) -> Option<Verdict> {
        let refused = |refusal, last| Some(Verdict::Refused(refusal, last));
        let Some(session) = self.sessions.get(&id) else {
            return if self.fenced.contains(&id) {
                refused(Refusal::Ended(SessionEndCause::Fenced), ClientSeq(0))
            } else {
                refused(Refusal::UnknownSession, ClientSeq(0))
            };
        };
        let window = u64::from(session.terms.window);
        let fire_and_forget = session.terms.order == Order::AtMostOnce;
        let settled = (1..session.next).contains(&number) || session.settled.contains(&number);
        if settled && !session.is_closed && !fire_and_forget {
            return Some(
                if !session.lost.is_empty() && number + window < session.next {
                    Verdict::Forgotten
                } else if session.lost.contains(&number) {
                    Verdict::Lost
                } else {
                    Verdict::Duplicate
                },
            );
        }
        let limit = if fire_and_forget {
            MAX_CLIENT_SEQ
        } else {
            session.next + window
        };
        match session.ended {
            Some(cause) => refused(Refusal::Ended(cause), session.last()),
            None if number == 0 || number >= limit => refused(Refusal::SequenceGap, session.last()),
            None => session
                .held
                .contains_key(&number)
                .then_some(Verdict::Pending),
        }
    }

    fn admit(&mut self, batch: BatchHeader) {
        let id = batch.session();
        let number = batch.client_seq().0;
        if let Some(verdict) = self.known_verdict(id, number) {
            return self.answer(batch.source(), id, number, verdict);
        }
        let limits = self.limits;
        let now = self.now.hold_time;
        let held = self.held;
        let session = self.session(id);
        if number == session.next
            || matches!(session.terms.order, Order::AtMostOnce | Order::Unordered)
        {
            self.commit(batch);
            self.release(id);
        } else if held < limits.held_per_shard
            && session.held.len() < limits.held_per_session as usize
            && session.returned.range(..number).next().is_none()
        {
            if session.held.is_empty() {
                session.waiting_since = now;
            }
            session.returned.remove(&number);
            session.held.insert(number, (batch, now));
            self.holding.insert(id);
            self.held += 1;
        } else {
            self.return_batch(batch);
            self.return_held_from(id, number);
        }
    }

    fn commit(&mut self, batch: BatchHeader) {
        self.settle(batch.session(), batch.client_seq().0);
        self.emit(Entry::Committed {
            batch,
            first: StreamSeq(0),
        });
    }

    fn settle(&mut self, id: SessionId, number: u64) {
        let now = self.now.hold_time;
        let session = self.session(id);
        session.waiting_since = now;
        session.returned.remove(&number);
        if session.terms.order == Order::AtMostOnce {
            session.next = session.next.max(number + 1);
            return;
        }
        session.settled.insert(number);
        while session.settled.remove(&session.next) {
            session.next += 1;
        }
    }

    fn take_held(&mut self, id: SessionId, from: u64, to: u64) -> Option<BatchHeader> {
        let session = self.session(id);
        let number = *session.held.range(from..=to).next()?.0;
        let (batch, _) = session.held.remove(&number)?;
        if session.held.is_empty() {
            self.holding.remove(&id);
        }
        self.held -= 1;
        Some(batch)
    }

    fn release(&mut self, id: SessionId) {
        while let Some(batch) = self.take_held(id, 0, self.sessions[&id].next) {
            self.commit(batch);
        }
    }

    fn return_batch(&mut self, batch: BatchHeader) {
        let session = self.session(batch.session());
        session.returned.insert(batch.client_seq().0);
        let verdict = Verdict::Returned(ClientSeq(session.next));
        self.answer(
            batch.source(),
            batch.session(),
            batch.client_seq().0,
            verdict,
        );
    }

    fn return_held_from(&mut self, id: SessionId, number: u64) {
        while let Some(batch) = self.take_held(id, number, u64::MAX) {
            self.return_batch(batch);
        }
    }

    fn return_blocking_batches(&mut self, mark: LaneProgress) {
        let held = self
            .holding
            .iter()
            .flat_map(|id| self.sessions[id].held.values());
        let mut crowded: Vec<_> = held
            .map(|&(batch, _)| batch)
            .filter(|batch| {
                batch.source().lane == mark.lane && mark.is_blocked_by(batch, &self.limits)
            })
            .collect();
        crowded.sort_by_key(|batch| batch.source().position.wrapping_sub(mark.position) as i32);
        for batch in crowded {
            self.return_held_from(batch.session(), batch.client_seq().0);
        }
    }

    fn declare_lost(&mut self, id: SessionId, first: u64, last: u64, cause: GapCause) {
        (first..=last).for_each(|number| self.settle(id, number));
        let now = self.now.age.seconds();
        let session = self.session(id);
        session.lost.extend(first..=last);
        if session.terms.order == Order::Gapped
            && matches!(cause, GapCause::Timeout | GapCause::CannotRetry)
        {
            let (since, gaps, batches) = match session.recent_gaps {
                (since, gaps @ 1.., batches) if now < since + 60 => (since, gaps, batches),
                _ => (now, 0, 0),
            };
            session.recent_gaps = (since, gaps + 1, batches + last - first + 1);
        }
        self.emit(Entry::Gap {
            session: id,
            first: ClientSeq(first),
            last: ClientSeq(last),
            cause,
        });
        self.release(id);
    }

    fn declare_lost_below(&mut self, id: SessionId, number: u64, cause: GapCause) {
        while let Some((&lowest, _)) = self.sessions[&id].held.range(..=number).next() {
            self.declare_lost(id, self.sessions[&id].next, lowest - 1, cause);
        }
    }

    fn ban_if_over_limit(&mut self, id: SessionId) {
        let (_, gaps, batches) = self.sessions[&id].recent_gaps;
        if gaps > self.limits.ban_gaps || batches > self.limits.ban_batches.into() {
            self.session(id).recent_gaps = (self.now.age.seconds(), 0, 0);
            self.end(id, SessionEndCause::Banned);
        }
    }

    fn skip(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get(&id) else {
            return;
        };
        let seen = session.held.keys().chain(&session.returned).min();
        if let Some(&seen) = seen.filter(|&&seen| seen > session.next)
            && session.terms.order == Order::Gapped
            && session.ended.is_none()
        {
            self.declare_lost(id, session.next, seen - 1, GapCause::Skipped);
        }
    }

    fn cannot_retry(&mut self, source: HeaderId, id: SessionId, number: u64) {
        if self.known_verdict(id, number).is_none() {
            let session = self.session(id);
            match session.terms.order {
                Order::Strict => self.end(id, SessionEndCause::Invalidated),
                Order::AtMostOnce => {}
                Order::Gapped if number != session.next => {
                    if session.returned.first() == Some(&number) {
                        session.returned.remove(&number);
                    }
                }
                // Order 2, or Order 4 at the batch that the session waits for.
                _ => {
                    self.declare_lost(id, number, number, GapCause::CannotRetry);
                    self.ban_if_over_limit(id);
                }
            }
        }
        self.answer(
            source,
            id,
            number,
            self.known_verdict(id, number).unwrap_or(Verdict::Noted),
        );
    }

    fn tick(&mut self) {
        let limits = self.limits;
        let now = self.now.hold_time;
        let second = self.now.age.seconds();
        for id in self.holding.clone() {
            let session = &self.sessions[&id];
            let overdue = session
                .held
                .iter()
                .rfind(|(_, held)| held.1 + limits.order4_hold <= now);
            if session.terms.order == Order::Strict {
                if session.waiting_since + limits.order5_deadline <= now {
                    self.end(id, SessionEndCause::Invalidated);
                }
            } else if let Some((&number, _)) = overdue {
                self.declare_lost_below(id, number, GapCause::Timeout);
                self.ban_if_over_limit(id);
            }
        }
        let awake_since = *self.awake_since.get_or_insert(second);
        if std::mem::replace(&mut self.scanned_at, second) == second {
            return;
        }
        let is_orphan = |id, it: &ModelSession| {
            it.identity.client().is_none() && self.bound.values().all(|bound| bound.0 != id)
        };
        let is_idle = |&(&id, it): &(&SessionId, &ModelSession)| {
            let is_overdue = second - it.active_at > limits.ttl_seconds
                || second - it.active_at.max(awake_since) > limits.orphan_seconds
                    && is_orphan(id, it);
            it.held.is_empty() && is_overdue
        };
        let idle: Vec<_> = self
            .sessions
            .iter()
            .filter(is_idle)
            .map(|(&id, _)| id)
            .collect();
        for id in idle.into_iter() {
            self.end_if_live(id, SessionEndCause::Expired);
        }
    }
}
