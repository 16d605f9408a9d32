//! How sessions begin and end.

use embarcadero_protocol::{
    BUCKETS, ClientIdentity, ClientSeq, Counter, Entry, GapCause, HeaderId, LaneId, OpenHeader,
    Order, Refusal, SessionEndCause, SessionId, Verdict,
};

use super::ShardInputHandler;
use crate::ShardOutput;

impl<E: ShardOutput> ShardInputHandler<'_, E> {
    pub(super) fn end(&mut self, index: u32, cause: SessionEndCause) {
        let departed = matches!(cause, SessionEndCause::Closed | SessionEndCause::Abandoned);
        if departed && self.sessions.session(index).order == Order::Gapped {
            self.lose_below(index, u64::MAX, GapCause::PublisherLeft);
        }
        let session = self.sessions.id(index);
        let last = self.sessions.hot(index).last();
        // Before the refusals, since a crash may come between any two entries.
        self.emit(Entry::Ended {
            session,
            last,
            cause,
        });
        while let Some(batch) = self.unhold(index, 0) {
            self.answer_batch(batch, Verdict::Refused(Refusal::Ended(cause), last));
            self.counters[Counter::DroppedOnInvalidation] +=
                u64::from(cause == SessionEndCause::Invalidated);
        }
    }

    /// Ends the sessions of a lane's dead owners. Says whether there was room for them all.
    pub(super) fn vacate(&mut self, lane: LaneId, generation: u32) -> bool {
        for bucket in 0..BUCKETS {
            if let Some((index, owner)) = self.sessions.bound_to(lane, bucket)
                && generation.wrapping_sub(owner) as i32 >= 0
            {
                if self.out.room() == 0 {
                    return false;
                }
                self.end(index, SessionEndCause::Abandoned);
            }
        }
        true
    }

    /// A lane has one owner, so the session of the one before has nobody left to use it.
    fn displace(&mut self, lane: LaneId, bucket: usize) {
        if let Some((index, _)) = self.sessions.bound_to(lane, bucket) {
            self.end(index, SessionEndCause::Abandoned);
        }
    }

    pub(super) fn resume(
        &mut self,
        source: HeaderId,
        session: SessionId,
        owner: u32,
        broken: bool,
    ) {
        self.displace(source.lane, session.bucket());
        match self.objection(session, broken) {
            Some(verdict) => self.answer(source, session, ClientSeq(0), verdict),
            None => self.emit(Entry::Resumed {
                source,
                session,
                owner,
            }),
        }
    }

    /// To anyone else, a session is as unknown as one that does not exist.
    pub(super) fn join(
        &mut self,
        source: HeaderId,
        id: SessionId,
        broken: bool,
        origin: Option<&ClientIdentity>,
    ) {
        let is_foreign = |index| Some(&self.sessions.session(index).origin) != origin;
        if self.sessions.find(id).is_ok_and(is_foreign) {
            return self.refuse(source, id.bucket(), Refusal::UnknownSession);
        }
        let verdict = self.objection(id, broken).unwrap_or(Verdict::Noted);
        self.answer(source, id, ClientSeq(0), verdict);
    }

    /// Why a session cannot go on. One that is `broken` is invalidated first.
    fn objection(&mut self, session: SessionId, broken: bool) -> Option<Verdict> {
        let index = match self.sessions.find(session) {
            Ok(index) => index,
            Err(why) => return Some(Verdict::Refused(why, ClientSeq(0))),
        };
        if broken && self.sessions.session(index).end_cause().is_none() {
            self.end(index, SessionEndCause::Invalidated);
        }
        let cause = self.sessions.session(index).end_cause()?;
        Some(Verdict::Refused(
            Refusal::Ended(cause),
            self.sessions.hot(index).last(),
        ))
    }

    /// Turns down a header that has no session.
    fn refuse(&mut self, source: HeaderId, bucket: usize, refusal: Refusal) {
        let verdict = Verdict::Refused(refusal, ClientSeq(0));
        self.answer(
            source,
            SessionId::placeholder_in(bucket),
            ClientSeq(0),
            verdict,
        );
    }

    pub(super) fn close(&mut self, source: HeaderId, id: SessionId) {
        if let Ok(index) = self.sessions.find(id)
            && self.sessions.session(index).is_live()
        {
            self.end(index, SessionEndCause::Closed);
        }
        self.answer(source, id, ClientSeq(0), Verdict::Noted);
    }

    pub(super) fn open(
        &mut self,
        open: OpenHeader,
        origin: Option<&ClientIdentity>,
    ) -> Option<SessionId> {
        if let Some((replaces, index)) = open.replaces.zip(origin.and_then(|it| self.client(it)))
            && replaces != self.sessions.id(index)
        {
            let latest = self.sessions.id(index);
            let last = self.sessions.hot(index).last();
            self.answer(open.source, latest, last, Verdict::NameTaken(latest));
            return None;
        }
        match self.make_way(&open, origin) {
            Ok((session, previous)) => {
                let entry = Entry::Opened {
                    open: OpenHeader {
                        replaces: None,
                        ..open
                    },
                    session,
                    previous,
                };
                self.sessions.apply(&entry, origin, self.now.age);
                self.out.entry(entry);
                Some(session)
            }
            Err(refusal) => {
                self.refuse(open.source, open.bucket.into(), refusal);
                None
            }
        }
    }

    /// The slot of a named client.
    fn client(&self, origin: &ClientIdentity) -> Option<u32> {
        self.sessions
            .named(origin.client()?)
            .find(|&it| self.sessions.session(it).origin == *origin)
    }

    /// Checks an open, and ends the sessions that it replaces. Returns the new session's id, and how
    /// far the client's earlier one got.
    fn make_way(
        &mut self,
        open: &OpenHeader,
        origin: Option<&ClientIdentity>,
    ) -> Result<(SessionId, ClientSeq), Refusal> {
        let bucket = usize::from(open.bucket);
        let window = open.terms.window;
        let origin = origin
            .filter(|origin| {
                origin
                    .client()
                    .is_none_or(|name| ClientIdentity::bucket_of(name) == bucket)
            })
            .filter(|_| (1..=self.limits().max_window).contains(&window))
            .ok_or(Refusal::Malformed)?;
        if open.terms.owner.is_some() {
            self.displace(open.source.lane, bucket);
        }
        let Some(index) = self.client(origin) else {
            return Ok((
                self.sessions.vacancy(bucket).ok_or(Refusal::TableFull)?,
                ClientSeq(0),
            ));
        };
        if self.sessions.is_banned(index, self.now.age.seconds()) {
            return Err(Refusal::Ended(SessionEndCause::Banned));
        }
        let id = self.sessions.successor(index).ok_or(Refusal::TableFull)?;
        if self.sessions.session(index).is_live() {
            self.end(index, SessionEndCause::Fenced);
        }
        Ok((id, self.sessions.hot(index).last()))
    }
}
