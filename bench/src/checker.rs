//! Checks the ordering guarantees on the log's entries alone. It shares no logic with the
//! sequencer.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use embarcadero::{Order, SessionId, StreamSeq};
use embarcadero_protocol::{BatchHeader, Entry, StreamId};

#[derive(Clone, Copy)]
struct ExpectedBatch {
    session: SessionId,
    /// The lowest number that is not accounted for.
    next: u64,
}

const NO_SESSION: ExpectedBatch = ExpectedBatch {
    session: SessionId(0),
    next: 0,
};

/// Adds a batch's records to the count if they are the next records, and returns true if they are.
#[inline]
fn count_in(records: &mut u64, batch: &BatchHeader, first: StreamSeq) -> bool {
    let is_next = first.0 == *records + 1;
    if is_next {
        *records += u64::from(batch.records());
    }
    is_next
}

#[inline]
fn in_order(
    sessions: &mut [ExpectedBatch],
    entries: &[[u64; 8]],
    mut is_numbered: impl FnMut(&BatchHeader, StreamSeq) -> bool,
) -> usize {
    let is_next = |words: &&[u64; 8]| {
        let Some((batch, first)) = Entry::decode_committed(words) else {
            return false;
        };
        let Some(it) = sessions.get_mut(batch.session().index()) else {
            return false;
        };
        if it.session != batch.session()
            || it.next != batch.client_seq().0
            || !is_numbered(&batch, first)
        {
            return false;
        }
        it.next += 1;
        true
    };
    entries.iter().take_while(is_next).count()
}

/// Checks the order of the batches of the sessions that it is told to watch.
#[derive(Default)]
pub struct OrderChecker {
    /// By session index. A session that is not here has ended, or never existed.
    sessions: Vec<ExpectedBatch>,
    orders: Vec<Order>,
    /// Orders 0 and 2: the numbers above `next` that are accounted for.
    ahead: HashMap<SessionId, BTreeSet<u64>>,
    /// The number of records in the default stream. `streams` has the number in each other stream.
    records: u64,
    streams: Vec<u64>,
}

impl OrderChecker {
    /// A checker for a log that has this many streams beside the default stream.
    pub fn new(streams: u32) -> Self {
        Self {
            streams: vec![0; streams as usize],
            ..Self::default()
        }
    }

    pub fn watch(&mut self, session: SessionId, order: Order) {
        let len = self.sessions.len().max(session.index() + 1);
        self.sessions.resize(len, NO_SESSION);
        self.orders.resize(len, order);
        (self.sessions[session.index()], self.orders[session.index()]) =
            (ExpectedBatch { session, next: 1 }, order);
    }

    /// The lowest number of a watched session that is not accounted for.
    pub fn next(&self, session: SessionId) -> u64 {
        self.sessions[session.index()].next
    }

    /// Checks the entries at the start that are simply the next batches of watched sessions, as
    /// `numbered` and `account` would, and returns how many there are.
    #[inline(never)]
    pub fn check_in_order_prefix(&mut self, entries: &[[u64; 8]]) -> usize {
        let sessions = &mut self.sessions[..];
        let mut records = self.records;
        match &mut self.streams[..] {
            _ if !self.ahead.is_empty() => 0,
            [] => {
                let count = in_order(sessions, entries, |batch, first| {
                    batch.stream() == StreamId::DEFAULT && count_in(&mut records, batch, first)
                });
                self.records = records;
                count
            }
            streams => in_order(sessions, entries, |batch, first| {
                streams
                    .get_mut(batch.stream().index().wrapping_sub(1))
                    .is_some_and(|records| count_in(records, batch, first))
            }),
        }
    }

    /// Checks that each stream's records are numbered without holes. Call it for every session's
    /// batches, watched or not.
    #[inline]
    pub fn numbered(&mut self, batch: &BatchHeader, first: StreamSeq) -> Result<()> {
        let records = match batch.stream().index().checked_sub(1) {
            Some(index) => self
                .streams
                .get_mut(index)
                .context("its stream was never created")?,
            None => &mut self.records,
        };
        ensure!(
            count_in(records, batch, first),
            "record {first} follows record {records}"
        );
        Ok(())
    }

    pub fn gap(&mut self, session: SessionId, first: u64, last: u64) -> Result<()> {
        ensure!(
            self.order(session)? != Order::Strict,
            "Order 5 session {session} has a gap"
        );
        (first..=last).try_for_each(|client_seq| self.account(session, client_seq))
    }

    /// Records that a session has ended, so nothing more of it may appear. Returns how many of its
    /// numbers were accounted for.
    pub fn ended(&mut self, session: SessionId, last: u64) -> Result<u64> {
        self.order(session)?;
        let next = std::mem::replace(&mut self.sessions[session.index()], NO_SESSION).next;
        ensure!(
            last + 1 == next,
            "session {session} ends at {last}, and the log has it at {}",
            next - 1
        );
        Ok(last
            + self
                .ahead
                .remove(&session)
                .map_or(0, |ahead| ahead.len() as u64))
    }

    fn order(&self, session: SessionId) -> Result<Order> {
        match self.sessions.get(session.index()) {
            Some(expected) if expected.session == session => Ok(self.orders[session.index()]),
            _ => bail!("session {session} is not open"),
        }
    }

    /// Records that a number is in the log, or will never be. Each number must be accounted for
    /// exactly once.
    pub fn account(&mut self, session: SessionId, client_seq: u64) -> Result<()> {
        let is_ordered = matches!(self.order(session)?, Order::Gapped | Order::Strict);
        let next = &mut self.sessions[session.index()].next;
        ensure!(
            client_seq >= *next,
            "session {session} has {client_seq} twice, or after its gap"
        );
        if is_ordered {
            ensure!(
                client_seq == *next,
                "session {session} has {client_seq} before {next}"
            );
            *next += 1;
            return Ok(());
        }
        let ahead = self.ahead.entry(session).or_default();
        ensure!(
            ahead.insert(client_seq),
            "session {session} has {client_seq} twice"
        );
        while ahead.remove(next) {
            *next += 1;
        }
        if ahead.is_empty() {
            self.ahead.remove(&session);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: SessionId = SessionId(1 << 40);

    fn check(order: Order, log: &[u64]) -> Result<OrderChecker> {
        let mut checker = OrderChecker::default();
        checker.watch(SESSION, order);
        log.iter()
            .try_for_each(|&client_seq| checker.account(SESSION, client_seq))?;
        Ok(checker)
    }

    #[test]
    fn ordered_session_must_start_at_one_and_never_skip_or_repeat() {
        for order in [Order::Gapped, Order::Strict] {
            assert!(check(order, &[1, 2, 3]).is_ok());
            for log in [&[2, 3][..], &[1, 3], &[1, 3, 2], &[1, 2, 2]] {
                assert!(check(order, log).is_err(), "{order:?} {log:?}");
            }
        }
    }

    #[test]
    fn unordered_session_may_be_shuffled_but_not_doubled() {
        assert_eq!(
            check(Order::Unordered, &[3, 1, 2]).unwrap().next(SESSION),
            4
        );
        assert!(check(Order::Unordered, &[3, 1, 3]).is_err());
    }

    #[test]
    fn hole_needs_its_gap_entry_and_only_order_4_may_have_one() {
        let mut checker = check(Order::Gapped, &[1]).unwrap();
        checker.gap(SESSION, 2, 3).unwrap();
        checker.account(SESSION, 4).unwrap();
        assert!(checker.account(SESSION, 2).is_err());
        assert!(
            check(Order::Strict, &[1])
                .unwrap()
                .gap(SESSION, 2, 2)
                .is_err()
        );
    }

    #[test]
    fn nothing_may_follow_the_end_of_a_session() {
        assert!(
            check(Order::Strict, &[1])
                .unwrap()
                .ended(SESSION, 2)
                .is_err()
        );
        let mut checker = check(Order::Strict, &[1]).unwrap();
        assert_eq!(checker.ended(SESSION, 1).unwrap(), 1);
        assert!(checker.account(SESSION, 2).is_err());
    }
}
