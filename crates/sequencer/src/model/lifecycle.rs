//! How the model's sessions begin, end, and come back after a restart.

use std::collections::{BTreeMap, BTreeSet};

use embarcadero_protocol::{
    ClientIdentity, ClientSeq, Entry, GapCause, HeaderId, LaneId, MonotonicTime, OpenHeader, Order,
    Refusal, SessionEndCause, SessionId, SessionTerms, Verdict,
};

use super::{ModelSession, ShardModel};
use crate::SavedSequencerState;
use crate::session::SessionSlotStatus;

impl ShardModel {
    /// Takes over the recovered sessions of one of `shards` shards.
    pub fn restore(&mut self, saved: &SavedSequencerState, shard: usize, shards: usize) {
        let is_ours = |id: SessionId| id.bucket() % shards == shard;
        let numbers = |ranges: &[(u64, u64)]| ranges.iter().flat_map(|run| run.0..=run.1).collect();
        for row in saved.sessions.slots.iter().filter(|row| is_ours(row.id)) {
            let terms = SessionTerms {
                order: row.order,
                window: row.window,
                window_bytes: 0,
                owner: None,
            };
            let mut session = ModelSession::new(row.origin, terms, row.active_at);
            (session.ended, session.is_closed) = match row.status {
                SessionSlotStatus::Free => continue,
                SessionSlotStatus::Open => (None, false),
                SessionSlotStatus::Broken(cause) => (Some(cause), false),
                SessionSlotStatus::Over(cause) => (Some(cause), true),
            };
            match row.order {
                Order::Unordered => session.settled = numbers(&row.ahead),
                _ => session.returned = numbers(&row.ahead),
            }
            session.next = row.next;
            session.lost = numbers(&row.lost);
            // Stands for the losses that are too old to be listed.
            session.lost.extend(row.has_lost.then_some(0));
            session.recent_gaps = (
                row.strikes.since,
                row.strikes.gaps,
                row.strikes.batches.into(),
            );
            let earlier = row.first_generation..row.id.generation();
            session.fenced_sessions = earlier
                .map(|it| SessionId::new(row.id.index() as u32, it))
                .collect();
            self.fenced.extend(&session.fenced_sessions);
            self.names
                .extend(row.origin.client().map(|_| (row.origin, row.id)));
            self.sessions.insert(row.id, session);
        }
        for &(lane, id, owner) in saved.sessions.bound.iter().filter(|bound| is_ours(bound.1)) {
            self.bound.insert((LaneId(lane), id.bucket()), (id, owner));
        }
    }

    pub(super) fn end_sessions_of_dead_owner(&mut self, lane: LaneId, generation: u32) {
        for (_, (id, owner)) in self
            .bound
            .clone()
            .into_iter()
            .filter(|(key, _)| key.0 == lane)
        {
            if generation.wrapping_sub(owner) < 1 << 31 {
                self.end_if_live(id, SessionEndCause::Abandoned);
            }
        }
    }

    fn end_session_of_previous_owner(&mut self, lane: LaneId, bucket: usize) {
        if let Some(&(id, _)) = self.bound.get(&(lane, bucket)) {
            self.end_if_live(id, SessionEndCause::Abandoned);
        }
    }

    pub(super) fn resume(&mut self, source: HeaderId, id: SessionId, owner: u32, broken: bool) {
        self.end_session_of_previous_owner(source.lane, id.bucket());
        let is_open = |this: &Self| this.sessions.get(&id).is_some_and(|it| it.ended.is_none());
        if broken && is_open(self) {
            self.end(id, SessionEndCause::Invalidated);
        }
        if is_open(self) {
            self.bound.insert((source.lane, id.bucket()), (id, owner));
            self.emit(Entry::Resumed {
                source,
                session: id,
                owner,
            });
        } else {
            self.answer(
                source,
                id,
                0,
                self.known_verdict(id, 0)
                    .expect("no session waits for zero"),
            );
        }
    }

    pub(super) fn join(
        &mut self,
        source: HeaderId,
        id: SessionId,
        broken: bool,
        origin: Option<ClientIdentity>,
    ) {
        if self
            .sessions
            .get(&id)
            .is_some_and(|it| Some(it.identity) != origin)
        {
            let verdict = Verdict::Refused(Refusal::UnknownSession, ClientSeq(0));
            return self.answer(source, SessionId::placeholder_in(id.bucket()), 0, verdict);
        }
        let is_open = self.sessions.get(&id).is_some_and(|it| it.ended.is_none());
        if broken && is_open {
            self.end(id, SessionEndCause::Invalidated);
        }
        let refusal = self.known_verdict(id, 0).filter(|_| broken || !is_open);
        self.answer(source, id, 0, refusal.unwrap_or(Verdict::Noted));
    }

    pub(super) fn end_if_live(&mut self, id: SessionId, cause: SessionEndCause) {
        if self
            .sessions
            .get(&id)
            .is_some_and(|session| !session.is_closed)
        {
            self.end(id, cause);
        }
    }

    pub(super) fn end(&mut self, id: SessionId, cause: SessionEndCause) {
        if self.sessions[&id].terms.order == Order::Gapped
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
        let session = self.session(id);
        session.ended.get_or_insert(cause);
        session.is_closed = cause.is_final();
        if (cause == SessionEndCause::Deleted
            || session.is_closed && session.identity.client().is_none())
            && let Some(session) = self.sessions.remove(&id)
        {
            self.names.remove(&session.identity);
            session
                .fenced_sessions
                .iter()
                .for_each(|id| _ = self.fenced.remove(id));
        }
    }

    pub(super) fn open(
        &mut self,
        open: OpenHeader,
        origin: Option<ClientIdentity>,
        granted: Option<SessionId>,
    ) {
        let bucket = usize::from(open.bucket);
        let refuse = |this: &mut Self, refusal| {
            let verdict = Verdict::Refused(refusal, ClientSeq(0));
            this.answer(open.source, SessionId::placeholder_in(bucket), 0, verdict);
        };
        if let Some(&latest) = origin.and_then(|origin| self.names.get(&origin))
            && open.replaces.is_some_and(|it| it != latest)
        {
            let last = self.sessions[&latest].last();
            return self.answer(open.source, latest, last.0, Verdict::NameTaken(latest));
        }
        let Some(origin) = origin.filter(|origin| {
            origin
                .client()
                .is_none_or(|name| ClientIdentity::bucket_of(name) == bucket)
                && (1..=self.limits.max_window).contains(&open.terms.window)
        }) else {
            return refuse(self, Refusal::Malformed);
        };
        if open.terms.owner.is_some() {
            self.end_session_of_previous_owner(open.source.lane, bucket);
        }
        let before = self.names.get(&origin).copied();
        let now = self.now.age.seconds();
        if let Some(ModelSession {
            ended: Some(SessionEndCause::Banned),
            recent_gaps: strikes,
            ..
        }) = before.map(|id| &self.sessions[&id])
            && now - strikes.0 <= self.limits.ban_seconds
        {
            return refuse(self, Refusal::Ended(SessionEndCause::Banned));
        }
        let is_new = |id: &SessionId| !self.sessions.contains_key(id) && !self.fenced.contains(id);
        let Some(id) = granted.filter(is_new).filter(|id| id.bucket() == bucket) else {
            // Room is the real table's affair, but it may not run out while its bucket has some.
            if self.sessions.len() >= self.limits.bucket_slots() {
                refuse(self, Refusal::TableFull);
            }
            return;
        };
        before.inspect(|&before| self.end_if_live(before, SessionEndCause::Fenced));
        let previous = before.and_then(|before| self.sessions.remove(&before));
        let last = previous.as_ref().map_or(ClientSeq(0), ModelSession::last);
        let (strikes, mut earlier) = previous
            .map(|it| (it.recent_gaps, it.fenced_sessions))
            .unwrap_or_default();
        earlier.extend(before);
        self.fenced.extend(before);
        if origin.client().is_some() {
            self.names.insert(origin, id);
        }
        if let Some(owner) = open.terms.owner {
            self.bound.insert((open.source.lane, bucket), (id, owner));
        }
        let session = ModelSession {
            recent_gaps: strikes,
            fenced_sessions: earlier,
            ..ModelSession::new(origin, open.terms, now)
        };
        self.sessions.insert(id, session);
        self.emit(Entry::Opened {
            open: OpenHeader {
                replaces: None,
                ..open
            },
            session: id,
            previous: last,
        });
    }
}

impl ModelSession {
    fn new(origin: ClientIdentity, terms: SessionTerms, active_at: u32) -> Self {
        Self {
            identity: origin,
            terms,
            next: 1,
            settled: BTreeSet::new(),
            held: BTreeMap::new(),
            returned: BTreeSet::new(),
            lost: BTreeSet::new(),
            waiting_since: MonotonicTime(0),
            active_at,
            ended: None,
            is_closed: false,
            recent_gaps: (0, 0, 0),
            fenced_sessions: Vec::new(),
        }
    }
}
