//! The GOI writer: it numbers entries, applies the streams' rules, writes verdicts and notices, and
//! publishes `committed_seq`. There is one, so an idle shard cannot hold the watermark back.

use embarcadero_shm::{CounterBlock, SeatWriter};

use super::Outlet;
use super::query::Query;
use crate::protocol::{
    Batch, Counter, Counters, EndCause, Entry, GlobalSeq, LogTime, Notice, Now, Open, Source, Tick,
    Verdict,
};
use crate::sequencer::{Effects, Ledger};

pub struct Writer {
    seat: SeatWriter,
    ledger: Ledger,
    burst: u64,
    time: LogTime,
    beat_at: Tick,
    counters: Counters,
    block: CounterBlock,
    replies: rtrb::Producer<Box<Query>>,
}

impl Writer {
    pub fn new(
        seat: SeatWriter,
        ledger: Ledger,
        time: LogTime,
        burst: usize,
        block: CounterBlock,
        replies: rtrb::Producer<Box<Query>>,
    ) -> Self {
        let (beat_at, counters) = Default::default();
        Self { seat, ledger, burst: burst as u64, time, beat_at, counters, block, replies }
    }

    /// Numbers batches of one lane that the ledger accepts.
    #[inline(never)]
    fn number(&mut self, batches: &[Batch]) {
        // Each pass counts in a copy of its own, which stays in a register.
        let (mut for_entries, time) = (*self.ledger.stream(), self.time);
        let mut for_verdicts = for_entries;
        self.seat.answer(
            batches[0].source().lane,
            batches,
            |&batch| Entry::Committed { batch, first: for_entries.number(&batch) }.encode(time),
            |batch| answer(batch.source(), Verdict::Committed(for_verdicts.number(batch))),
        );
        let before = std::mem::replace(self.ledger.stream(), for_entries);
        self.counters[Counter::Batches] += batches.len() as u64;
        self.counters[Counter::Records] += for_entries.records() - before.records();
    }

    fn count(&mut self, entry: &Entry) {
        let counter = match *entry {
            Entry::Opened { .. } => Counter::SessionsOpened,
            Entry::Refused { .. } | Entry::Answered { verdict: Verdict::Refused(..), .. } => {
                Counter::Refused
            }
            Entry::Answered { verdict: Verdict::Duplicate | Verdict::Pending, .. } => {
                Counter::Duplicates
            }
            Entry::Answered { verdict: Verdict::Returned(_), .. } => Counter::Returned,
            Entry::Ended { cause: EndCause::Invalidated, .. } => Counter::Invalidated,
            Entry::Ended { cause: EndCause::Banned, .. } => Counter::Banned,
            Entry::Gap { first, last, .. } => {
                self.counters[Counter::Lost] += last.0 - first.0 + 1;
                Counter::Gaps
            }
            _ => return,
        };
        self.counters[counter] += 1;
    }

    /// Counters first, so that whoever has an acknowledgement finds it counted.
    fn commit(&mut self) -> bool {
        if self.seat.has_uncommitted() {
            self.block.publish(self.counters.0);
        }
        self.seat.commit()
    }
}

#[inline]
fn answer(source: Source, verdict: Verdict) -> (u32, u8, u64) {
    let (code, detail) = verdict.encode();
    (source.position, code, detail)
}

impl Effects for Writer {
    #[inline]
    fn room(&self) -> usize {
        self.seat.room().saturating_sub(self.burst) as usize
    }

    fn batches(&mut self, mut batches: &[Batch]) {
        while let Some(&batch) = batches.first() {
            let run = self.ledger.accepts(batches).max(1);
            match self.ledger.refusal(&batch) {
                None => self.number(&batches[..run]),
                Some(refusal) => self.entry(Entry::Refused { batch, refusal }),
            }
            batches = &batches[run..];
        }
    }

    fn entry(&mut self, entry: Entry) {
        let entry = self.ledger.amend(entry);
        self.ledger.apply(&entry);
        let words = entry.encode(self.time);
        match entry.answer() {
            Some((source, verdict)) => {
                self.seat.answer(source.lane, &[()], |()| words, |()| answer(source, verdict))
            }
            None => self.seat.append(words),
        }
        self.count(&entry);
        match entry {
            Entry::Opened { open: Open { source, .. }, previous: last, .. }
            | Entry::Answered { source, client_seq: last, verdict: Verdict::Taken(_), .. } => {
                self.seat.answer_extra(source.lane, source.position, last.0);
            }
            // Nobody is left to hear of these.
            Entry::Ended { cause: EndCause::Closed | EndCause::Abandoned, .. } => {}
            Entry::Gap { .. } | Entry::Ended { .. } => self.notice(Notice::Event(entry)),
            _ => {}
        }
    }

    fn notice(&mut self, notice: Notice) {
        self.seat.notify(notice.encode(GlobalSeq(self.seat.head())));
    }
}

impl Outlet for Writer {
    fn begin(&mut self, now: Now) {
        self.time = self.time.max(now.time);
        if now.tick.since(self.beat_at) >= Tick::EPOCH {
            self.beat_at = now.tick;
            self.seat.beat();
        }
    }

    fn reply(&mut self, mut query: Box<Query>) {
        for row in &mut query.rows {
            row.last = self.ledger.reached(row.session, row.last);
        }
        self.commit();
        // If the ring is full, whoever asked has given up.
        let _ = self.replies.push(query);
    }

    fn finish(&mut self) -> bool {
        self.commit()
    }
}
