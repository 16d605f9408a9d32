//! The reading half of a load generator: it reads the log, checks each entry, and acts on the
//! outcomes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use embarcadero::{Order, SessionId};
use embarcadero_protocol::{
    Entry, HeaderId, LaneId, MonotonicTime, Refusal, SessionEndCause, SessionNotice, Verdict,
    crc32c,
};

use super::{CHUNK, LoadGenerator, LoadSession, NEVER, PAUSED};
use crate::resends::{PendingHeader, SendAttempt};

/// Latency is recorded for one batch in this many, a power of two, unless the rate is fixed and at
/// most `RECORDS_ALL`. Recording more would make the harness the bottleneck.
const SAMPLE_EVERY: u64 = 64;
const RECORDS_ALL: u64 = 2_000_000;
const REVIEW_EVERY: Duration = Duration::from_micros(50);

impl LoadGenerator {
    /// Reads what is new in the log: entries, verdicts and notices.
    #[inline(never)]
    pub(super) fn follow(&mut self) -> Result<()> {
        let committed = self.slot.committed();
        let now = self.now();
        if self.read < committed {
            let mut buffer = std::mem::take(&mut self.entries);
            while self.read < committed {
                let entries = &mut buffer[..CHUNK.min((committed - self.read) as usize)];
                self.goi
                    .copy(self.read, entries)
                    .map_err(|_| anyhow!("a pinned entry was overwritten"))?;
                self.check(entries, now)
                    .with_context(|| format!("entry {} is wrong", self.read))?;
            }
            self.entries = buffer;
            if let Some(pin) = &mut self.pin {
                pin.advance(committed);
            }
            self.read_verdicts(committed);
        }
        self.review_at_times(now);
        Ok(())
    }

    pub(super) fn review_at_times(&mut self, now: MonotonicTime) {
        if now.since(self.reviewed_at) >= REVIEW_EVERY {
            self.review(now);
        }
    }

    /// Reads the verdicts up to `committed`.
    pub(super) fn read_verdicts(&mut self, committed: u64) {
        let mut acknowledged = 0;
        let (code, _) = Verdict::Committed(Default::default()).encode();
        for broker in &mut self.brokers {
            broker.lane.poll(committed, |_, verdict| {
                acknowledged += u64::from(verdict.code == code)
            });
        }
        self.acknowledged += acknowledged;
    }

    fn check(&mut self, mut entries: &[[u64; 8]], now: MonotonicTime) -> Result<()> {
        while let [first, ..] = entries {
            let run = self.checker.check_in_order_prefix(entries);
            self.read += run.max(1) as u64;
            match Entry::decode_committed(first) {
                _ if run > 0 => self.committed(&entries[..run], now)?,
                Some((batch, stream_seq)) => {
                    self.checker.numbered(&batch, stream_seq)?;
                    if self.broker_of[batch.source().lane.index()].is_some() {
                        self.checker
                            .account(batch.session(), batch.client_seq().0)?;
                        self.committed(&entries[..1], now)?;
                    }
                }
                None => self.event(first, now)?,
            }
            entries = &entries[run.max(1)..];
        }
        Ok(())
    }

    /// Checks the payloads of our committed batches, and records their latency.
    fn committed(&mut self, entries: &[[u64; 8]], now: MonotonicTime) -> Result<()> {
        let batch = |words| Entry::decode_committed(words).expect("these are batches").0;
        let with_payloads = if self.template.len() == 0 {
            &[]
        } else {
            entries
        };
        for batch in with_payloads.iter().map(batch) {
            let broker =
                self.broker_of[batch.source().lane.index()].context("it is in another's lane")?;
            let intact = batch.payload().len as usize == self.template.len()
                && self.brokers[broker]
                    .view
                    .copy(batch.payload().offset, &mut self.read_back)
                    .is_ok()
                && crc32c(&self.read_back) == batch.payload().crc
                && self.template.is_of(&batch, &self.read_back);
            ensure!(intact, "a payload up to it is not the one that was sent");
        }
        let every = if self.workload.rate.is_some_and(|it| it <= RECORDS_ALL) {
            1
        } else {
            SAMPLE_EVERY
        };
        let skip = self.counts.committed.wrapping_neg() & (every - 1);
        let timed = if self.workload.check_in_pauses {
            &[]
        } else {
            entries
        };
        for words in timed.iter().skip(skip as usize).step_by(every as usize) {
            let intended = self
                .note(batch(words).source())
                .context("it is in another's lane")?;
            self.latency
                .saturating_record(now.0.saturating_sub(intended));
        }
        self.counts.committed += entries.len() as u64;
        Ok(())
    }

    #[inline(never)]
    fn event(&mut self, words: &[u64; 8], now: MonotonicTime) -> Result<()> {
        let (entry, _) = Entry::decode(*words).context("it cannot be decoded")?;
        let session = entry.session();
        let note = entry.verdict().and_then(|(source, _)| self.note(source));
        match (entry, note, self.client(session)) {
            (Entry::Opened { .. }, Some(client), _) => {
                self.client_of
                    .resize(self.client_of.len().max(session.index() + 1), None);
                self.client_of[session.index()] = Some(client as u32);
                self.clients[client as usize] = LoadSession { session, next: 1 };
                self.checker.watch(session, self.orders[client as usize]);
                self.opening -= 1;
            }
            (Entry::Answered { .. }, Some(intended), _) if self.ending.contains(&session) => {
                match MonotonicTime(intended) {
                    NEVER => _ = self.ending.remove(&session),
                    _ => self.counts.order5.dropped_on_invalidation += 1,
                }
            }
            (
                Entry::Answered {
                    client_seq,
                    verdict,
                    ..
                },
                Some(intended),
                Some(client),
            ) => {
                let pending = PendingHeader {
                    session,
                    client_seq: client_seq.0,
                    intended: MonotonicTime(intended),
                    kind: SendAttempt::Resend,
                };
                self.answered(client, pending, verdict, now)?;
            }
            (
                Entry::Answered {
                    verdict: Verdict::Refused(Refusal::TableFull, _),
                    ..
                },
                Some(_),
                _,
            ) => {
                bail!("the sequencer has no room for another session: raise sessions.max");
            }
            (Entry::Gap { first, last, .. }, _, Some(_)) => {
                self.checker.gap(session, first.0, last.0)?;
                self.counts.lost += last.0 - first.0 + 1;
            }
            (Entry::Ended { last, cause, .. }, _, Some(client)) => {
                if cause == SessionEndCause::Invalidated {
                    self.counts.order5.invalidations += 1;
                    self.ending.insert(session);
                }
                let ended = std::mem::replace(
                    &mut self.clients[client],
                    LoadSession {
                        session: SessionId(0),
                        next: PAUSED,
                    },
                );
                self.counts.handed_back +=
                    (ended.next & !PAUSED) - 1 - self.checker.ended(session, last.0)?;
                self.resends.forget(session);
                self.unopened.push(client as u32);
            }
            (Entry::Refused { refusal, .. }, ..) => bail!("a batch is refused: {refusal:?}"),
            _ => {}
        }
        Ok(())
    }

    fn answered(
        &mut self,
        client: usize,
        pending: PendingHeader,
        verdict: Verdict,
        now: MonotonicTime,
    ) -> Result<()> {
        let missing = match verdict {
            Verdict::Returned(expected) => expected.0,
            // The harness keeps no window, and lets the sequencer tell it where that ends.
            Verdict::Refused(Refusal::SequenceGap, last) => last.0 + 1,
            Verdict::Duplicate | Verdict::Pending => {
                bail!("a batch that was sent once is answered {verdict:?}")
            }
            _ => return Ok(()),
        };
        self.clients[client].next |= PAUSED;
        self.resends.returned(pending);
        self.resends.requested(
            pending.session,
            missing,
            missing,
            now + self.workload.retry_delay,
        );
        Ok(())
    }

    pub(super) fn review(&mut self, now: MonotonicTime) {
        self.reviewed_at = now;
        let (notices, read) = &mut self.notices;
        for position in std::mem::replace(read, notices.head()).max(notices.oldest())..*read {
            let mut words = [[0; 8]];
            if notices.copy(position, &mut words).is_ok()
                && let Some(SessionNotice::Retry {
                    session,
                    first,
                    last,
                }) = SessionNotice::decode(words[0])
            {
                let resends = self.resends.requested(
                    session,
                    first.0,
                    last.0,
                    now + self.workload.retry_delay,
                );
                let client = self.client_of.get(session.index()).copied().flatten();
                if client.is_some_and(|it| self.orders[it as usize] == Order::Strict) {
                    self.counts.order5.retry_requests += 1;
                    self.counts.order5.retries += resends;
                }
            }
        }
        let resumed = |session: SessionId| {
            let client = self.client_of[session.index()].expect("only our sessions have debts");
            self.clients[client as usize].next &= !PAUSED;
        };
        self.resends.review(
            now,
            self.policy.resend_after,
            |session| self.checker.next(session),
            resumed,
        );
    }

    /// The value noted for a header, if the header is in one of this generator's lanes.
    fn note(
        &mut self,
        HeaderId {
            lane: LaneId(lane),
            position,
        }: HeaderId,
    ) -> Option<u64> {
        Some(*self.brokers[self.broker_of[usize::from(lane)]?].note(position))
    }

    /// The client whose current session this is, if it is ours.
    pub(super) fn client(&self, session: SessionId) -> Option<usize> {
        let client = (*self.client_of.get(session.index())?)? as usize;
        (self.clients[client].session == session && session.0 != 0).then_some(client)
    }
}
