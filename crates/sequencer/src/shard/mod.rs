//! One shard: its sessions, its hold buffer, and the inputs that it reacts to.

mod admission;
mod gaps;
mod lifecycle;

use embarcadero_protocol::{
    Batch, ClientSeq, Counter, Counters, EndCause, Entry, Header, LaneId, Order, Origin, SessionId,
    ShardTime, Source, Verdict,
};
pub(super) use gaps::MAX_RETRY_RANGES;
use gaps::current_gap;

use crate::holds::Holds;
use crate::{Effects, Input, Sessions};

/// Order 0 has no window. This keeps its numbers far from overflow.
pub(super) const MAX_CLIENT_SEQ: u64 = 1 << 62;

/// Puts the batches of some sessions in order.
pub struct Shard {
    sessions: Sessions,
    holds: Holds,
    counters: Counters,
    opened: Option<SessionId>,
}

/// A named client, for an operator.
#[derive(Clone, Copy, Debug)]
pub struct ClientRow {
    /// Its name and actor.
    pub origin: Origin,
    /// Its latest session.
    pub session: SessionId,
    /// That session's order level.
    pub order: Order,
    /// Why the session ended, if it has.
    pub ended: Option<EndCause>,
    /// How far the session has got.
    pub last: ClientSeq,
    /// The batches that it holds.
    pub held: u32,
    /// The numbers that it waits for first.
    pub gap: Option<(ClientSeq, ClientSeq)>,
}

impl Shard {
    /// A shard that holds nothing. Batches that an earlier one held are still in their lanes.
    pub fn new(sessions: Sessions) -> Self {
        let holds = Holds::new(sessions.limits());
        Self {
            holds,
            sessions,
            counters: Counters::default(),
            opened: None,
        }
    }

    /// Admits batches, and releases any held batches that they unblock, while `out` has room.
    /// Returns how many it admitted.
    ///
    /// Batches that arrive in their turn are passed on in runs. The loop that finds a run is so
    /// short that the processor overlaps the cache misses of many sessions.
    #[inline]
    pub fn admit(&mut self, batches: &[Batch], now: ShardTime, out: &mut impl Effects) -> usize {
        let (mut admitted, seconds) = (0, now.age.seconds());
        loop {
            let rest = &batches[admitted..];
            let rest = &rest[..rest.len().min(out.room())];
            match self.sessions.advance(rest, seconds) {
                _ if rest.is_empty() => {
                    self.counters[Counter::Admitted] += admitted as u64;
                    return admitted;
                }
                0 => {
                    self.turn(now, out).admit(rest[0]);
                    admitted += 1;
                }
                run => {
                    out.batches(&rest[..run]);
                    admitted += run;
                }
            }
        }
    }

    /// Admits the batches whose turn it is, and adds the others to `aside` as if they had yet to arrive. It
    /// stops at one of those whose session takes batches as they arrive. `out` must have room for all.
    /// Returns those admitted, which it has moved to the start, and how many it has dealt with.
    #[inline]
    pub fn sift<'a>(
        &mut self,
        batches: &'a mut [Batch],
        aside: &mut Vec<Batch>,
        now: ShardTime,
        out: &mut impl Effects,
    ) -> (&'a [Batch], usize) {
        let seconds = now.age.seconds();
        let mut admitted = self.sessions.advance(batches, seconds);
        let mut sifted = admitted;
        loop {
            let some = &batches[sifted..batches.len().min(sifted + 64)];
            let (in_turn, seen @ 1..) = self.sessions.advance_any(some, seconds) else {
                break;
            };
            aside.extend(set_bits(!in_turn & u64::MAX >> (64 - seen)).map(|at| some[at]));
            for at in set_bits(in_turn) {
                batches[admitted] = batches[sifted + at];
                admitted += 1;
            }
            sifted += seen;
        }
        self.counters[Counter::Admitted] += admitted as u64;
        out.batches(&batches[..admitted]);
        (&batches[..admitted], sifted)
    }

    /// Counts batches that were set aside, and whose turn has come since.
    pub fn count_early(&mut self, batches: usize) {
        self.counters[Counter::OutOfOrder] += batches as u64;
    }

    /// Reacts to any input. If that takes more room than `out` has, this returns false, and is to be
    /// called with the same input and time before any other.
    #[must_use]
    pub fn handle(&mut self, input: &Input, now: ShardTime, out: &mut impl Effects) -> bool {
        let mut turn = self.turn(now, out);
        match *input {
            Input::Header(Header::Batch(batch), _) => return self.admit(&[batch], now, out) == 1,
            Input::Header(Header::Open(open), ref origin) => {
                self.opened = turn.open(open, origin.as_ref())
            }
            Input::Header(Header::Close { source, session }, _) => turn.close(source, session),
            Input::Header(
                Header::CannotRetry {
                    source,
                    session,
                    client_seq,
                },
                _,
            ) => {
                turn.cannot_retry(source, session, client_seq);
            }
            Input::Header(
                Header::Resume {
                    source,
                    session,
                    owner,
                    broken,
                },
                _,
            ) => {
                turn.resume(source, session, owner, broken);
            }
            Input::Header(
                Header::Join {
                    source,
                    session,
                    broken,
                    ..
                },
                ref origin,
            ) => {
                turn.join(source, session, broken, origin.as_ref());
            }
            Input::Header(Header::Memo { source, payload }, _) => {
                turn.emit(Entry::Memo { source, payload })
            }
            Input::Header(Header::Change(change), _) => turn.emit(Entry::Changed(change)),
            Input::Mark(mark) => return turn.relieve(mark),
            Input::Tick => return turn.expire(),
            Input::Vacated(lane, generation) => return turn.vacate(lane, generation),
            Input::Skip(session) => turn.skip(session),
            Input::Delete(session) => {
                if let Ok(index) = turn.sessions.find(session) {
                    turn.end(index, EndCause::Deleted);
                }
            }
        }
        true
    }

    /// The lane of a header that would end the session of that lane's last owner.
    pub fn displaces(&self, header: &Header) -> Option<LaneId> {
        let lane = match *header {
            Header::Open(open) if open.terms.owner.is_some() => open.source.lane,
            Header::Resume { source, .. } => source.lane,
            _ => return None,
        };
        self.sessions.bound_to(lane, header.bucket()).map(|_| lane)
    }

    /// The id that the latest open was given, unless it was refused.
    pub fn opened(&self) -> Option<SessionId> {
        self.opened
    }

    /// What this shard has counted.
    pub fn counters(&mut self) -> &Counters {
        self.counters[Counter::Sessions] = self.sessions.len().into();
        self.counters[Counter::RangesExhausted] = self.sessions.exhaustions();
        &self.counters
    }

    /// The clients with this name: one for each actor that has used it.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = ClientRow> {
        self.sessions.named(name).map(|index| self.row(index))
    }

    /// The sessions that hold batches, named or not.
    pub fn holding(&self) -> impl Iterator<Item = ClientRow> {
        self.holds
            .sessions()
            .map(|session| self.row(session.index() as u32))
    }

    /// The named clients among `count` slots from `from`, and where to go on, if anywhere.
    pub fn page(&self, from: u32, count: u32) -> (impl Iterator<Item = ClientRow>, Option<u32>) {
        let end = self.sessions.end_index();
        let until = end.min(from + count);
        let rows = (from..until).filter(|&index| self.sessions.exists(index));
        let rows = rows
            .map(|index| self.row(index))
            .filter(|row| row.origin.client().is_some());
        (rows, (until < end).then_some(until))
    }

    fn row(&self, index: u32) -> ClientRow {
        let session = self.sessions.session(index);
        let gap = current_gap(&self.sessions, &self.holds, index);
        ClientRow {
            origin: session.origin,
            session: self.sessions.id(index),
            order: session.order,
            ended: session.end_cause(),
            last: self.sessions.hot(index).last(),
            held: session
                .stall()
                .map_or(0, |stall| self.holds.stall(stall).len),
            gap: gap.map(|(first, last)| (ClientSeq(first), ClientSeq(last))),
        }
    }

    #[inline]
    fn turn<'a, E>(&'a mut self, now: ShardTime, out: &'a mut E) -> Turn<'a, E> {
        let Self {
            sessions,
            holds,
            counters,
            ..
        } = self;
        Turn {
            sessions,
            holds,
            counters,
            now,
            out,
        }
    }
}

#[inline]
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    (0..bits.count_ones()).map(move |_| {
        let at = bits.trailing_zeros();
        bits &= bits - 1;
        at as usize
    })
}

/// A shard in the middle of one input.
struct Turn<'a, E> {
    sessions: &'a mut Sessions,
    holds: &'a mut Holds,
    counters: &'a mut Counters,
    now: ShardTime,
    out: &'a mut E,
}

impl<E: Effects> Turn<'_, E> {
    fn limits(&self) -> &super::Limits {
        self.sessions.limits()
    }

    fn emit(&mut self, entry: Entry) {
        self.sessions.apply(&entry, None, self.now.age);
        self.out.entry(entry);
    }

    fn answer(
        &mut self,
        source: Source,
        session: SessionId,
        client_seq: ClientSeq,
        verdict: Verdict,
    ) {
        self.emit(Entry::Answered {
            source,
            session,
            client_seq,
            verdict,
        });
    }

    fn answer_batch(&mut self, batch: Batch, verdict: Verdict) {
        self.answer(batch.source(), batch.session(), batch.client_seq(), verdict);
    }
}
