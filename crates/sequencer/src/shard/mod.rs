//! One shard: its sessions, its hold buffer, and the inputs that it reacts to.

mod admission;
mod gaps;
mod lifecycle;

use embarcadero_protocol::{
    BatchHeader, ClientIdentity, ClientSeq, Counter, CounterValues, Entry, HeaderId, LaneHeader,
    LaneId, Order, SessionEndCause, SessionId, ShardTime, Verdict,
};
pub(super) use gaps::MAX_RETRY_RANGES;
use gaps::current_gap;

use crate::hold_buffer::HoldBuffer;
use crate::{SessionTable, ShardInput, ShardOutput};

/// Order 0 has no window. This keeps its numbers far from overflow.
pub(super) const MAX_CLIENT_SEQ: u64 = 1 << 62;

/// Puts the batches of some sessions in order.
pub struct Shard {
    sessions: SessionTable,
    holds: HoldBuffer,
    counters: CounterValues,
    last_opened: Option<SessionId>,
}

/// A named client, for an operator.
#[derive(Clone, Copy, Debug)]
pub struct ClientSessionRow {
    /// Its name and actor.
    pub identity: ClientIdentity,
    /// Its latest session.
    pub session: SessionId,
    /// That session's order level.
    pub order: Order,
    /// Why the session ended, if it has.
    pub ended: Option<SessionEndCause>,
    /// How far the session has got.
    pub last: ClientSeq,
    /// The batches that it holds.
    pub held: u32,
    /// The numbers that it waits for first.
    pub gap: Option<(ClientSeq, ClientSeq)>,
}

impl Shard {
    /// A shard that holds nothing. Batches that an earlier one held are still in their lanes.
    pub fn new(sessions: SessionTable) -> Self {
        let holds = HoldBuffer::new(sessions.limits());
        Self {
            holds,
            sessions,
            counters: CounterValues::default(),
            last_opened: None,
        }
    }

    /// Admits batches, and releases any held batches that they unblock, while `out` has room.
    /// Returns how many it admitted.
    ///
    /// Batches that arrive in their turn are passed on in runs. The loop that finds a run is so
    /// short that the processor overlaps the cache misses of many sessions.
    #[inline]
    pub fn admit(
        &mut self,
        batches: &[BatchHeader],
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> usize {
        let mut admitted = 0;
        let seconds = now.age.seconds();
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
    pub fn admit_or_defer<'a>(
        &mut self,
        batches: &'a mut [BatchHeader],
        aside: &mut Vec<BatchHeader>,
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> (&'a [BatchHeader], usize) {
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
    pub fn count_out_of_order(&mut self, batches: usize) {
        self.counters[Counter::OutOfOrder] += batches as u64;
    }

    /// Reacts to any input. If that takes more room than `out` has, this returns false, and is to be
    /// called with the same input and time before any other.
    #[must_use]
    pub fn handle(
        &mut self,
        input: &ShardInput,
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> bool {
        let mut turn = self.turn(now, out);
        match *input {
            ShardInput::Header(LaneHeader::Batch(batch), _) => {
                return self.admit(&[batch], now, out) == 1;
            }
            ShardInput::Header(LaneHeader::Open(open), ref origin) => {
                self.last_opened = turn.open(open, origin.as_ref())
            }
            ShardInput::Header(LaneHeader::Close { source, session }, _) => {
                turn.close(source, session)
            }
            ShardInput::Header(
                LaneHeader::CannotRetry {
                    source,
                    session,
                    client_seq,
                },
                _,
            ) => {
                turn.cannot_retry(source, session, client_seq);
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
                turn.resume(source, session, owner, broken);
            }
            ShardInput::Header(
                LaneHeader::Join {
                    source,
                    session,
                    broken,
                    ..
                },
                ref origin,
            ) => {
                turn.join(source, session, broken, origin.as_ref());
            }
            ShardInput::Header(LaneHeader::Metadata { source, payload }, _) => {
                turn.emit(Entry::Metadata { source, payload })
            }
            ShardInput::Header(LaneHeader::ChangeStream(change), _) => {
                turn.emit(Entry::StreamChanged(change))
            }
            ShardInput::LaneProgress(mark) => return turn.relieve(mark),
            ShardInput::Tick => return turn.expire(),
            ShardInput::OwnerDied(lane, generation) => return turn.vacate(lane, generation),
            ShardInput::SkipGap(session) => turn.skip(session),
            ShardInput::DeleteClient(session) => {
                if let Ok(index) = turn.sessions.find(session) {
                    turn.end(index, SessionEndCause::Deleted);
                }
            }
        }
        true
    }

    /// The lane of a header that would end the session of that lane's last owner.
    pub fn displaced_lane(&self, header: &LaneHeader) -> Option<LaneId> {
        let lane = match *header {
            LaneHeader::Open(open) if open.terms.owner.is_some() => open.source.lane,
            LaneHeader::Resume { source, .. } => source.lane,
            _ => return None,
        };
        self.sessions.bound_to(lane, header.bucket()).map(|_| lane)
    }

    /// The id that the latest open was given, unless it was refused.
    pub fn last_opened(&self) -> Option<SessionId> {
        self.last_opened
    }

    /// What this shard has counted.
    pub fn counters(&mut self) -> &CounterValues {
        self.counters[Counter::Sessions] = self.sessions.len().into();
        self.counters[Counter::RangesExhausted] = self.sessions.exhaustions();
        &self.counters
    }

    /// The clients with this name: one for each actor that has used it.
    pub fn clients_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = ClientSessionRow> {
        self.sessions.named(name).map(|index| self.row(index))
    }

    /// The sessions that hold batches, named or not.
    pub fn holding_sessions(&self) -> impl Iterator<Item = ClientSessionRow> {
        self.holds
            .sessions()
            .map(|session| self.row(session.index() as u32))
    }

    /// The named clients among `count` slots from `from`, and where to go on, if anywhere.
    pub fn client_page(
        &self,
        from: u32,
        count: u32,
    ) -> (impl Iterator<Item = ClientSessionRow>, Option<u32>) {
        let end = self.sessions.end_index();
        let until = end.min(from + count);
        let rows = (from..until).filter(|&index| self.sessions.exists(index));
        let rows = rows
            .map(|index| self.row(index))
            .filter(|row| row.identity.client().is_some());
        (rows, (until < end).then_some(until))
    }

    fn row(&self, index: u32) -> ClientSessionRow {
        let session = self.sessions.session(index);
        let gap = current_gap(&self.sessions, &self.holds, index);
        ClientSessionRow {
            identity: session.origin,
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
    fn turn<'a, E>(&'a mut self, now: ShardTime, out: &'a mut E) -> ShardInputHandler<'a, E> {
        let Self {
            sessions,
            holds,
            counters,
            ..
        } = self;
        ShardInputHandler {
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
struct ShardInputHandler<'a, E> {
    sessions: &'a mut SessionTable,
    holds: &'a mut HoldBuffer,
    counters: &'a mut CounterValues,
    now: ShardTime,
    out: &'a mut E,
}

impl<E: ShardOutput> ShardInputHandler<'_, E> {
    fn limits(&self) -> &super::SequencerLimits {
        self.sessions.limits()
    }

    fn emit(&mut self, entry: Entry) {
        self.sessions.apply(&entry, None, self.now.age);
        self.out.entry(entry);
    }

    fn answer(
        &mut self,
        source: HeaderId,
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

    fn answer_batch(&mut self, batch: BatchHeader, verdict: Verdict) {
        self.answer(batch.source(), batch.session(), batch.client_seq(), verdict);
    }
}
