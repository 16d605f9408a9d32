//! The reference model of a [`Shard`](crate::Shard). It shares no ordering code with the real one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use embarcadero_protocol::{
    BatchHeader, ClientIdentity, ClientSeq, Entry, GapCause, IncomingLaneHeader,
    LaneHeaderPosition, LaneId, MonotonicTime, Order, Refusal, SessionEndCause, SessionId,
    SessionOpenHeader, ShardTime, StreamSeq, Verdict,
};

use crate::limits::SequencerLimits;
use crate::session_slots::SessionSlotStatus;
use crate::session_table::{SavedSession, SessionLaneOwner};
use crate::shard::{LaneDrainProgress, MAX_CLIENT_SEQ, ShardInput};
use crate::state::SavedSequencerState;

/// An early batch that waits in the model.
struct ModelHeldBatch {
    batch: BatchHeader,
    since: MonotonicTime,
}

/// A client's Order 4 gaps in the current minute, as the model counts them.
#[derive(Clone, Copy, Default)]
struct ModelGapsPerMinute {
    /// The second at which the minute began or, for a banned client, the ban.
    since: u32,
    gaps: u32,
    batches: u64,
}

impl ModelGapsPerMinute {
    fn starting_at(since: u32) -> Self {
        Self {
            since,
            ..Self::default()
        }
    }
}

/// One session in the model.
struct ModelSession {
    identity: ClientIdentity,
    order: Order,
    window: u16,
    /// The lowest `client_seq` without an outcome.
    next: u64,
    /// In Order 2, the numbers above `next` that have an outcome.
    settled: BTreeSet<u64>,
    held: BTreeMap<u64, ModelHeldBatch>,
    returned: BTreeSet<u64>,
    lost: BTreeSet<u64>,
    /// The time at which the session began to wait for `next`.
    waiting_since: MonotonicTime,
    active_at: u32,
    ended: Option<SessionEndCause>,
    /// True once the session has ended permanently.
    is_closed: bool,
    recent_gaps: ModelGapsPerMinute,
    /// The client's earlier sessions.
    fenced_sessions: Vec<SessionId>,
}

impl ModelSession {
    fn new(identity: ClientIdentity, order: Order, window: u16, active_at: u32) -> Self {
        Self {
            identity,
            order,
            window,
            next: 1,
            settled: BTreeSet::new(),
            held: BTreeMap::new(),
            returned: BTreeSet::new(),
            lost: BTreeSet::new(),
            waiting_since: MonotonicTime(0),
            active_at,
            ended: None,
            is_closed: false,
            recent_gaps: ModelGapsPerMinute::default(),
            fenced_sessions: Vec::new(),
        }
    }

    /// Converts a saved slot. Returns `None` for a free slot.
    fn restore(saved: &SavedSession) -> Option<Self> {
        let mut session = Self::new(saved.identity, saved.order, saved.window, saved.active_at);
        match saved.status {
            SessionSlotStatus::Free => return None,
            SessionSlotStatus::Open => {}
            SessionSlotStatus::Broken(cause) => session.ended = Some(cause),
            SessionSlotStatus::Closed(cause) => {
                session.ended = Some(cause);
                session.is_closed = true;
            }
        }
        let numbers = |ranges: &[(u64, u64)]| {
            ranges
                .iter()
                .flat_map(|&(first, last)| first..=last)
                .collect()
        };
        if saved.order == Order::Unordered {
            session.settled = numbers(&saved.ahead);
        } else {
            session.returned = numbers(&saved.ahead);
        }
        session.next = saved.next;
        session.lost = numbers(&saved.lost);
        if saved.has_lost {
            // Zero stands for the losses that are too old to be listed.
            session.lost.insert(0);
        }
        session.recent_gaps = ModelGapsPerMinute {
            since: saved.recent_gaps.since,
            gaps: saved.recent_gaps.gaps,
            batches: saved.recent_gaps.batches.into(),
        };
        session.fenced_sessions = (saved.first_generation..saved.id.generation())
            .map(|generation| SessionId::new(saved.id.index() as u32, generation))
            .collect();
        Some(session)
    }

    fn last(&self) -> ClientSeq {
        ClientSeq(self.next - 1)
    }
}

/// A slow and simple implementation of a shard, against which the real one is checked.
pub struct ShardModel {
    limits: SequencerLimits,
    sessions: HashMap<SessionId, ModelSession>,
    /// The latest session of each named client.
    clients: HashMap<ClientIdentity, SessionId>,
    fenced: HashSet<SessionId>,
    /// The binding for each lane and bucket.
    bindings: HashMap<(LaneId, usize), SessionLaneOwner>,
    /// The sessions that have held batches.
    holding: BTreeSet<SessionId>,
    /// The number of held batches in all sessions.
    held: u32,
    now: ShardTime,
    /// The second in which the model last looked for idle sessions.
    scanned_at: u32,
    /// The second in which the model first looked for idle sessions.
    serving_since: Option<u32>,
    /// The entries that the current input has produced so far.
    entries: Vec<Entry>,
}

impl ShardModel {
    /// Creates a model with no sessions.
    pub fn new(limits: SequencerLimits) -> Self {
        Self {
            limits,
            sessions: HashMap::new(),
            clients: HashMap::new(),
            fenced: HashSet::new(),
            bindings: HashMap::new(),
            holding: BTreeSet::new(),
            held: 0,
            now: ShardTime::default(),
            scanned_at: 0,
            serving_since: None,
            entries: Vec::new(),
        }
    }

    /// Loads the saved sessions that belong to shard number `shard` out of `shards`.
    pub fn restore(&mut self, saved: &SavedSequencerState, shard: usize, shards: usize) {
        let is_in_shard = |id: SessionId| id.bucket() % shards == shard;
        for slot in &saved.sessions.slots {
            if is_in_shard(slot.id)
                && let Some(session) = ModelSession::restore(slot)
            {
                self.fenced.extend(&session.fenced_sessions);
                if slot.identity.client().is_some() {
                    self.clients.insert(slot.identity, slot.id);
                }
                self.sessions.insert(slot.id, session);
            }
        }
        for binding in &saved.sessions.bindings {
            if is_in_shard(binding.session) {
                self.bind(LaneId(binding.lane), binding.session, binding.owner);
            }
        }
    }

    /// Returns the entries that an input produces. Their order is specified only within each
    /// session. An open takes the id that the real shard `granted`, which must be unused.
    pub fn handle(
        &mut self,
        input: &ShardInput,
        now: ShardTime,
        granted: Option<SessionId>,
    ) -> Vec<Entry> {
        self.now = now;
        match *input {
            ShardInput::Header(header, identity) => match header {
                IncomingLaneHeader::Batch(batch) => self.admit(batch),
                IncomingLaneHeader::Open(open) => self.open(open, identity, granted),
                IncomingLaneHeader::Close { source, session } => {
                    self.end_if_live(session, SessionEndCause::Closed);
                    self.answer(source, session, 0, Verdict::Noted);
                }
                IncomingLaneHeader::CannotRetry {
                    source,
                    session,
                    client_seq,
                } => {
                    self.cannot_retry(source, session, client_seq.0);
                }
                IncomingLaneHeader::Resume {
                    source,
                    session,
                    owner,
                    broken,
                } => {
                    self.resume(source, session, owner, broken);
                }
                IncomingLaneHeader::Join {
                    source,
                    session,
                    broken,
                    ..
                } => {
                    self.join(source, session, broken, identity);
                }
                IncomingLaneHeader::Metadata { source, payload } => {
                    self.emit(Entry::Metadata { source, payload });
                }
                IncomingLaneHeader::ChangeStream(change) => self.emit(Entry::StreamChanged(change)),
            },
            ShardInput::LaneProgress(progress) => self.return_blocking_batches(progress),
            ShardInput::Tick => {
                self.enforce_hold_deadlines();
                self.expire_idle_sessions();
            }
            ShardInput::OwnerDied(lane, generation) => {
                self.end_sessions_of_dead_owner(lane, generation)
            }
            ShardInput::SkipGap(id) => self.skip_gap(id),
            ShardInput::DeleteClient(id) => {
                if self.sessions.contains_key(&id) {
                    self.end(id, SessionEndCause::Deleted);
                }
            }
        }
        std::mem::take(&mut self.entries)
    }

    fn session_mut(&mut self, id: SessionId) -> &mut ModelSession {
        self.sessions
            .get_mut(&id)
            .expect("the caller has checked that the session exists")
    }

    fn emit(&mut self, entry: Entry) {
        if let Some(session) = self.sessions.get_mut(&entry.session()) {
            session.active_at = self.now.age.seconds();
        }
        self.entries.push(entry);
    }

    fn answer(
        &mut self,
        source: LaneHeaderPosition,
        session: SessionId,
        number: u64,
        verdict: Verdict,
    ) {
        self.emit(Entry::Answered {
            source,
            session,
            client_seq: ClientSeq(number),
            verdict,
        });
    }

    fn refuse_without_session(
        &mut self,
        source: LaneHeaderPosition,
        bucket: usize,
        refusal: Refusal,
    ) {
        let verdict = Verdict::Refused(refusal, ClientSeq(0));
        self.answer(source, SessionId::placeholder_in(bucket), 0, verdict);
    }

    // Batches.

    /// The verdict on a batch, or `None` if its session is still waiting for that batch.
    fn known_verdict(&self, id: SessionId, number: u64) -> Option<Verdict> {
        let Some(session) = self.sessions.get(&id) else {
            let refusal = if self.fenced.contains(&id) {
                Refusal::Ended(SessionEndCause::Fenced)
            } else {
                Refusal::UnknownSession
            };
            return Some(Verdict::Refused(refusal, ClientSeq(0)));
        };
        let window = u64::from(session.window);
        let is_fire_and_forget = session.order == Order::AtMostOnce;
        let is_settled = (1..session.next).contains(&number) || session.settled.contains(&number);
        if is_settled && !session.is_closed && !is_fire_and_forget {
            let verdict = if !session.lost.is_empty() && number + window < session.next {
                Verdict::Forgotten
            } else if session.lost.contains(&number) {
                Verdict::Lost
            } else {
                Verdict::Duplicate
            };
            return Some(verdict);
        }
        let window_end = if is_fire_and_forget {
            MAX_CLIENT_SEQ
        } else {
            session.next + window
        };
        if let Some(cause) = session.ended {
            Some(Verdict::Refused(Refusal::Ended(cause), session.last()))
        } else if number == 0 || number >= window_end {
            Some(Verdict::Refused(Refusal::SequenceGap, session.last()))
        } else if session.held.contains_key(&number) {
            Some(Verdict::Pending)
        } else {
            None
        }
    }

    fn admit(&mut self, batch: BatchHeader) {
        let id = batch.session();
        let number = batch.client_seq().0;
        if let Some(verdict) = self.known_verdict(id, number) {
            self.answer(batch.source(), id, number, verdict);
            return;
        }
        let session = &self.sessions[&id];
        if number == session.next || matches!(session.order, Order::AtMostOnce | Order::Unordered) {
            self.commit(batch);
            self.release_held(id);
        } else if self.held < self.limits.held_per_shard
            && session.held.len() < self.limits.held_per_session as usize
            && session.returned.range(..number).next().is_none()
        {
            self.hold(batch);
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

    /// Records that a batch has its outcome.
    fn settle(&mut self, id: SessionId, number: u64) {
        let now = self.now.hold_time;
        let session = self.session_mut(id);
        session.waiting_since = now;
        session.returned.remove(&number);
        if session.order == Order::AtMostOnce {
            session.next = session.next.max(number + 1);
            return;
        }
        session.settled.insert(number);
        while session.settled.remove(&session.next) {
            session.next += 1;
        }
    }

    fn hold(&mut self, batch: BatchHeader) {
        let since = self.now.hold_time;
        let number = batch.client_seq().0;
        let session = self.session_mut(batch.session());
        if session.held.is_empty() {
            session.waiting_since = since;
        }
        session.returned.remove(&number);
        session.held.insert(number, ModelHeldBatch { batch, since });
        self.holding.insert(batch.session());
        self.held += 1;
    }

    /// Removes the session's lowest held batch with a number from `from` to `to`.
    fn take_held(&mut self, id: SessionId, from: u64, to: u64) -> Option<BatchHeader> {
        let session = self.session_mut(id);
        let (&number, _) = session.held.range(from..=to).next()?;
        let held = session.held.remove(&number)?;
        if session.held.is_empty() {
            self.holding.remove(&id);
        }
        self.held -= 1;
        Some(held.batch)
    }

    fn release_held(&mut self, id: SessionId) {
        while let Some(batch) = self.take_held(id, 0, self.sessions[&id].next) {
            self.commit(batch);
        }
    }

    fn return_batch(&mut self, batch: BatchHeader) {
        let number = batch.client_seq().0;
        let session = self.session_mut(batch.session());
        session.returned.insert(number);
        let verdict = Verdict::Returned(ClientSeq(session.next));
        self.answer(batch.source(), batch.session(), number, verdict);
    }

    fn return_held_from(&mut self, id: SessionId, number: u64) {
        while let Some(batch) = self.take_held(id, number, u64::MAX) {
            self.return_batch(batch);
        }
    }

    fn return_blocking_batches(&mut self, progress: LaneDrainProgress) {
        let mut blocking: Vec<_> = self
            .holding
            .iter()
            .flat_map(|id| self.sessions[id].held.values())
            .map(|held| held.batch)
            .filter(|batch| batch.source().lane == progress.lane)
            .filter(|batch| progress.is_blocked_by(batch, &self.limits))
            .collect();
        blocking
            .sort_by_key(|batch| batch.source().position.wrapping_sub(progress.position) as i32);
        for batch in blocking {
            self.return_held_from(batch.session(), batch.client_seq().0);
        }
    }

    // Batches that stay missing.

    fn declare_lost(&mut self, id: SessionId, first: u64, last: u64, cause: GapCause) {
        for number in first..=last {
            self.settle(id, number);
        }
        let now = self.now.age.seconds();
        let session = self.session_mut(id);
        session.lost.extend(first..=last);
        if session.order == Order::Gapped
            && matches!(cause, GapCause::Timeout | GapCause::CannotRetry)
        {
            let recent = &mut session.recent_gaps;
            if recent.gaps == 0 || now >= recent.since + 60 {
                *recent = ModelGapsPerMinute::starting_at(now);
            }
            recent.gaps += 1;
            recent.batches += last - first + 1;
        }
        self.emit(Entry::Gap {
            session: id,
            first: ClientSeq(first),
            last: ClientSeq(last),
            cause,
        });
        self.release_held(id);
    }

    fn declare_lost_below(&mut self, id: SessionId, number: u64, cause: GapCause) {
        while let Some((&lowest, _)) = self.sessions[&id].held.range(..=number).next() {
            self.declare_lost(id, self.sessions[&id].next, lowest - 1, cause);
        }
    }

    fn ban_if_over_limit(&mut self, id: SessionId) {
        let recent = self.sessions[&id].recent_gaps;
        if recent.gaps > self.limits.ban_gaps || recent.batches > self.limits.ban_batches.into() {
            self.session_mut(id).recent_gaps =
                ModelGapsPerMinute::starting_at(self.now.age.seconds());
            self.end(id, SessionEndCause::Banned);
        }
    }

    fn skip_gap(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get(&id)
            && session.order == Order::Gapped
            && session.ended.is_none()
            && let Some(&lowest_early) = session.held.keys().chain(&session.returned).min()
            && lowest_early > session.next
        {
            self.declare_lost(id, session.next, lowest_early - 1, GapCause::Skipped);
        }
    }

    fn cannot_retry(&mut self, source: LaneHeaderPosition, id: SessionId, number: u64) {
        if self.known_verdict(id, number).is_none() {
            let session = self.session_mut(id);
            match session.order {
                Order::Strict => self.end(id, SessionEndCause::Invalidated),
                Order::Unordered => self.give_up_on(id, number),
                Order::Gapped if number == session.next => self.give_up_on(id, number),
                Order::Gapped if session.returned.first() == Some(&number) => {
                    session.returned.remove(&number);
                }
                _ => {}
            }
        }
        let verdict = self.known_verdict(id, number).unwrap_or(Verdict::Noted);
        self.answer(source, id, number, verdict);
    }

    fn give_up_on(&mut self, id: SessionId, number: u64) {
        self.declare_lost(id, number, number, GapCause::CannotRetry);
        self.ban_if_over_limit(id);
    }

    fn enforce_hold_deadlines(&mut self) {
        let now = self.now.hold_time;
        for id in self.holding.clone() {
            let session = &self.sessions[&id];
            if session.order == Order::Strict {
                if session.waiting_since + self.limits.order5_deadline <= now {
                    self.end(id, SessionEndCause::Invalidated);
                }
                continue;
            }
            let highest_overdue = session
                .held
                .iter()
                .rfind(|(_, held)| held.since + self.limits.order4_hold <= now);
            if let Some((&number, _)) = highest_overdue {
                self.declare_lost_below(id, number, GapCause::Timeout);
                self.ban_if_over_limit(id);
            }
        }
    }

    // Opening and ending sessions.

    fn open(
        &mut self,
        open: SessionOpenHeader,
        identity: Option<ClientIdentity>,
        granted: Option<SessionId>,
    ) {
        let bucket = usize::from(open.bucket);
        let Some(identity) = identity else {
            return self.refuse_without_session(open.source, bucket, Refusal::Malformed);
        };
        if let Some(&latest) = self.clients.get(&identity)
            && open.replaces.is_some_and(|replaces| replaces != latest)
        {
            let last = self.sessions[&latest].last();
            return self.answer(open.source, latest, last.0, Verdict::NameTaken(latest));
        }
        let is_bucket_valid = identity
            .client()
            .is_none_or(|name| ClientIdentity::bucket_of(name) == bucket);
        if !is_bucket_valid || !(1..=self.limits.max_window).contains(&open.terms.window) {
            return self.refuse_without_session(open.source, bucket, Refusal::Malformed);
        }
        if open.terms.owner.is_some() {
            self.end_session_of_previous_owner(open.source.lane, bucket);
        }

        let now = self.now.age.seconds();
        let previous_id = self.clients.get(&identity).copied();
        if let Some(previous) = previous_id.map(|id| &self.sessions[&id])
            && previous.ended == Some(SessionEndCause::Banned)
            && now - previous.recent_gaps.since <= self.limits.ban_seconds
        {
            let refusal = Refusal::Ended(SessionEndCause::Banned);
            return self.refuse_without_session(open.source, bucket, refusal);
        }
        let is_usable = |id: &SessionId| {
            id.bucket() == bucket && !self.sessions.contains_key(id) && !self.fenced.contains(id)
        };
        let Some(id) = granted.filter(is_usable) else {
            // The real table decides when it is full, but it must not be full while the model has
            // fewer sessions than one bucket holds. A tenant's share may end sooner.
            if self.sessions.len() >= self.limits.bucket_slots() || open.terms.is_tenant {
                self.refuse_without_session(open.source, bucket, Refusal::TableFull);
            }
            return;
        };

        let mut session = ModelSession::new(identity, open.terms.order, open.terms.window, now);
        let mut previous_last = ClientSeq(0);
        if let Some(previous_id) = previous_id {
            self.end_if_live(previous_id, SessionEndCause::Fenced);
            if let Some(previous) = self.sessions.remove(&previous_id) {
                previous_last = previous.last();
                session.recent_gaps = previous.recent_gaps;
                session.fenced_sessions = previous.fenced_sessions;
            }
            session.fenced_sessions.push(previous_id);
            self.fenced.insert(previous_id);
        }
        if identity.client().is_some() {
            self.clients.insert(identity, id);
        }
        if let Some(owner) = open.terms.owner {
            self.bind(open.source.lane, id, owner);
        }
        self.sessions.insert(id, session);
        self.emit(Entry::Opened {
            open: SessionOpenHeader {
                replaces: None,
                ..open
            },
            session: id,
            previous: previous_last,
        });
    }

    fn bind(&mut self, lane: LaneId, session: SessionId, owner: u32) {
        let binding = SessionLaneOwner { session, owner };
        self.bindings.insert((lane, session.bucket()), binding);
    }

    fn is_open(&self, id: SessionId) -> bool {
        self.sessions
            .get(&id)
            .is_some_and(|session| session.ended.is_none())
    }

    /// Checks that a session is open, after invalidating it if it is `broken`. The error is the
    /// verdict that says why the session cannot continue.
    fn try_continue(&mut self, id: SessionId, broken: bool) -> Result<(), Verdict> {
        if broken && self.is_open(id) {
            self.end(id, SessionEndCause::Invalidated);
        }
        if self.is_open(id) {
            return Ok(());
        }
        Err(self
            .known_verdict(id, 0)
            .expect("no session waits for batch zero"))
    }

    fn resume(&mut self, source: LaneHeaderPosition, session: SessionId, owner: u32, broken: bool) {
        self.end_session_of_previous_owner(source.lane, session.bucket());
        match self.try_continue(session, broken) {
            Ok(()) => {
                self.bind(source.lane, session, owner);
                self.emit(Entry::Resumed {
                    source,
                    session,
                    owner,
                });
            }
            Err(verdict) => self.answer(source, session, 0, verdict),
        }
    }

    fn join(
        &mut self,
        source: LaneHeaderPosition,
        id: SessionId,
        broken: bool,
        identity: Option<ClientIdentity>,
    ) {
        if let Some(session) = self.sessions.get(&id)
            && Some(session.identity) != identity
        {
            return self.refuse_without_session(source, id.bucket(), Refusal::UnknownSession);
        }
        let refusal = self.try_continue(id, broken).err();
        self.answer(source, id, 0, refusal.unwrap_or(Verdict::Noted));
    }

    fn end_sessions_of_dead_owner(&mut self, lane: LaneId, generation: u32) {
        for ((bound_lane, _), binding) in self.bindings.clone() {
            if bound_lane == lane && generation.wrapping_sub(binding.owner) < 1 << 31 {
                self.end_if_live(binding.session, SessionEndCause::Abandoned);
            }
        }
    }

    fn end_session_of_previous_owner(&mut self, lane: LaneId, bucket: usize) {
        if let Some(binding) = self.bindings.get(&(lane, bucket)) {
            self.end_if_live(binding.session, SessionEndCause::Abandoned);
        }
    }

    /// Scans for idle sessions, at most once in each second.
    fn expire_idle_sessions(&mut self) {
        let now = self.now.age.seconds();
        let serving_since = *self.serving_since.get_or_insert(now);
        if self.scanned_at == now {
            return;
        }
        self.scanned_at = now;
        let mut idle = Vec::new();
        for (&id, session) in &self.sessions {
            let is_orphan = || {
                session.identity.client().is_none()
                    && self.bindings.values().all(|binding| binding.session != id)
            };
            let is_overdue = now - session.active_at > self.limits.ttl_seconds
                || (now - session.active_at.max(serving_since) > self.limits.orphan_seconds
                    && is_orphan());
            if is_overdue && session.held.is_empty() {
                idle.push(id);
            }
        }
        for id in idle {
            self.end_if_live(id, SessionEndCause::Expired);
        }
    }

    fn end_if_live(&mut self, id: SessionId, cause: SessionEndCause) {
        if self
            .sessions
            .get(&id)
            .is_some_and(|session| !session.is_closed)
        {
            self.end(id, cause);
        }
    }

    fn end(&mut self, id: SessionId, cause: SessionEndCause) {
        if self.sessions[&id].order == Order::Gapped
            && matches!(cause, SessionEndCause::Closed | SessionEndCause::Abandoned)
        {
            self.declare_lost_below(id, u64::MAX, GapCause::PublisherLeft);
        }
        let last = self.sessions[&id].last();
        self.emit(Entry::Ended {
            session: id,
            last,
            cause,
        });
        while let Some(batch) = self.take_held(id, 0, u64::MAX) {
            let verdict = Verdict::Refused(Refusal::Ended(cause), last);
            self.answer(batch.source(), id, batch.client_seq().0, verdict);
        }
        let session = self.session_mut(id);
        session.ended.get_or_insert(cause);
        session.is_closed = cause.is_final();
        let is_anonymous = session.identity.client().is_none();
        let is_forgotten = cause == SessionEndCause::Deleted || (session.is_closed && is_anonymous);
        if is_forgotten && let Some(session) = self.sessions.remove(&id) {
            self.clients.remove(&session.identity);
            for fenced in &session.fenced_sessions {
                self.fenced.remove(fenced);
            }
        }
    }
}
