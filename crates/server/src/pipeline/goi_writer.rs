//! The GOI writer: it numbers entries, applies the streams' rules, writes verdicts and notices, and
//! publishes `committed_seq`. There is one, so an idle shard cannot hold the watermark back.

use std::time::Duration;

use embarcadero_protocol::{
    BatchHeader, ClientPolicy, ClockReading, Counter, CounterValues, Entry, EntryWords, GlobalSeq,
    HeaderId, LaneId, LogClock, LogTime, MonotonicTime, OpenHeader, Refusal, SessionEndCause,
    SessionNotice, Verdict,
};
use embarcadero_sequencer::{EntryStamp, PayloadReader, ShardOutput, StreamRules};
use embarcadero_shm::RefusalCounts;
use embarcadero_shm::{CounterBlock, LaneView, MemberSlotWriter};

use super::DecisionSink;
use super::query::{ShardQuery, StreamTableQuery};
use crate::clock::{IdleTimer, TimestampClock};

/// Fewer batches than this for one stream are judged along with those that follow them.
const SHORTEST_RUN: usize = 4;
/// The expiry of keys is recorded at most this often.
const RECORD_EXPIRY_EVERY: Duration = Duration::from_secs(1);
/// An idle log records its clock this often, since the time after its last entry is lost when its server stops.
const RECORD_IDLE_EVERY: Duration = Duration::from_secs(600);

/// The payloads of every lane, by the lane's number.
pub struct LanePayloads(pub Box<[LaneView]>);

impl PayloadReader for LanePayloads {
    /// Only a broken producer overwrites what has no verdict, and then the checksum shows it.
    #[inline]
    fn read(&self, lane: LaneId, at: u64, into: &mut [u8]) {
        let _ = self.0[lane.index()].copy(at, into);
    }
}

/// What the writer needs beside its seat and its ledger.
pub struct GoiWriterDependencies {
    pub lanes: LanePayloads,
    pub burst: usize,
    pub counters: CounterBlock,
    pub replies: rtrb::Producer<Box<ShardQuery>>,
    pub enquiries: rtrb::Consumer<StreamTableQuery>,
}

pub struct GoiWriter {
    seat: MemberSlotWriter,
    ledger: StreamRules,
    clock: TimestampClock,
    /// The last entry whose key the log says has expired, and the earliest time at which it says so again.
    expired_keys: GlobalSeq,
    records_expiry_at: MonotonicTime,
    idle: IdleTimer,
    beat_at: MonotonicTime,
    counters: CounterValues,
    refusals: RefusalCounts,
    /// The entries and verdicts of the run that is being judged.
    judged: Vec<(EntryWords, (u32, u8, u64))>,
    fittings: GoiWriterDependencies,
}

impl GoiWriter {
    pub fn new(
        seat: MemberSlotWriter,
        ledger: StreamRules,
        clock: LogClock,
        expired_keys: GlobalSeq,
        fittings: GoiWriterDependencies,
    ) -> Self {
        let beat_at = MonotonicTime(0);
        let counters = CounterValues::default();
        let judged = Vec::with_capacity(StreamRules::MAX_BATCHES);
        Self {
            seat,
            ledger,
            clock: TimestampClock::new(clock),
            expired_keys,
            records_expiry_at: MonotonicTime(0),
            idle: IdleTimer::default(),
            beat_at,
            counters,
            refusals: RefusalCounts::default(),
            judged,
            fittings,
        }
    }

    /// Counters first, since they tell clients whether the log has streams.
    pub fn start(&mut self, policy: ClientPolicy) {
        self.publish_counters();
        self.seat.start(policy.encode());
    }

    fn stamp(&self) -> EntryStamp {
        EntryStamp {
            seq: GlobalSeq(self.seat.head() + 1),
            age: self.clock.reading().age,
        }
    }

    /// Appends a reading of the clock. See [`Entry::Clock`].
    #[cold]
    fn record_clock(&mut self, before: LogTime, now: MonotonicTime) {
        self.expired_keys = self.expired_keys.max(self.ledger.keys.expired_through());
        self.records_expiry_at = now + RECORD_EXPIRY_EVERY;
        let entry = Entry::Clock {
            before,
            expired_keys: self.expired_keys,
        };
        self.seat.append(entry.encode(self.clock.reading().time));
    }

    /// Expires keys, and records that or a long idle time, so that the next server knows of both.
    fn note_passing_time(&mut self, now: MonotonicTime) {
        let LogClock { time, age } = self.clock.reading();
        self.ledger.keys.expire(age);
        let is_idle = self.idle.idle_for(self.seat.head(), now) >= RECORD_IDLE_EVERY;
        let has_expired_keys =
            self.ledger.keys.expired_through() > self.expired_keys && now >= self.records_expiry_at;
        if (has_expired_keys || is_idle) && self.room() > 0 {
            self.record_clock(time, now);
        }
    }

    /// Numbers a [plain run](Ledger::plain_run).
    #[inline(never)]
    fn number(&mut self, batches: &[BatchHeader]) {
        let stream = batches[0].stream();
        let time = self.clock.reading().time;
        let before = self.ledger.streams.count(stream).expect("the run is plain");
        // Each pass counts in a copy of its own, which stays in a register.
        let mut for_entries = before;
        let mut for_verdicts = before;
        self.seat.answer(
            batches[0].source().lane,
            batches,
            |&batch| {
                Entry::Committed {
                    batch,
                    first: for_entries.assign_numbers(&batch),
                }
                .encode(time)
            },
            |batch| {
                answer(
                    batch.source(),
                    Verdict::Committed(for_verdicts.assign_numbers(batch)),
                )
            },
        );
        self.ledger.streams.set_count(stream, for_entries);
        self.counters[Counter::Batches] += batches.len() as u64;
        self.counters[Counter::Records] += for_entries.last().0 - before.last().0;
    }

    /// Judges the batches at the start that are from one lane, and returns how many that was.
    #[inline(never)]
    fn judge(&mut self, batches: &[BatchHeader]) -> usize {
        let lane = batches[0].source().lane;
        let stamp = self.stamp();
        let run = batches
            .iter()
            .take(StreamRules::MAX_BATCHES)
            .take_while(|it| it.source().lane == lane)
            .count();
        let time = self.clock.reading().time;
        let Self {
            seat,
            ledger,
            counters,
            refusals,
            judged,
            fittings,
            ..
        } = self;
        judged.clear();
        ledger.decide_batches(&batches[..run], stamp, &fittings.lanes, |entry| {
            let (source, verdict) = entry.verdict().expect("it names a batch");
            verdict
                .original()
                .inspect(|original| seat.answer_extra(lane, source.position, original.0));
            judged.push((entry.encode(time), answer(source, verdict)));
            count(counters, &entry, |why| {
                refusals.record(why, &mut fittings.counters)
            });
        });
        seat.answer(lane, judged, |it| it.0, |it| it.1);
        run
    }

    fn publish_counters(&mut self) {
        let StreamRules { streams, keys, .. } = &self.ledger;
        self.counters[Counter::Streams] = u64::from(streams.next_id().0 - 1);
        (
            self.counters[Counter::LogRecords],
            self.counters[Counter::Keys],
        ) = (streams.records(), keys.live());
        self.fittings.counters.publish_counters(&self.counters);
    }

    /// Counters first, so that whoever has an acknowledgement finds it counted.
    fn commit(&mut self) -> bool {
        if self.seat.has_uncommitted() || self.counters[Counter::Keys] != self.ledger.keys.live() {
            self.publish_counters();
        }
        self.seat.commit()
    }
}

#[inline]
fn count(counters: &mut CounterValues, entry: &Entry, refused: impl FnOnce(Refusal)) {
    let counter = match *entry {
        Entry::Committed { batch, .. } => {
            counters[Counter::Records] += u64::from(batch.records());
            Counter::Batches
        }
        Entry::Opened { .. } => Counter::SessionsOpened,
        Entry::Refused {
            refusal: Refusal::Repeat(_),
            ..
        } => Counter::Deduplicated,
        Entry::Answered {
            verdict: Verdict::Duplicate | Verdict::Pending | Verdict::Refused(Refusal::Repeat(_), _),
            ..
        } => Counter::Duplicates,
        Entry::Refused { refusal, .. }
        | Entry::Answered {
            verdict: Verdict::Refused(refusal, _),
            ..
        } => {
            refused(refusal);
            Counter::Refused
        }
        Entry::Answered {
            verdict: Verdict::Returned(_),
            ..
        } => Counter::Returned,
        Entry::Ended {
            cause: SessionEndCause::Invalidated,
            ..
        } => Counter::Invalidated,
        Entry::Ended {
            cause: SessionEndCause::Banned,
            ..
        } => Counter::Banned,
        Entry::Gap { first, last, .. } => {
            counters[Counter::Lost] += last.0 - first.0 + 1;
            Counter::Gaps
        }
        _ => return,
    };
    counters[counter] += 1;
}

#[inline]
fn answer(source: HeaderId, verdict: Verdict) -> (u32, u8, u64) {
    let (code, detail) = verdict.encode();
    (source.position, code, detail)
}

impl ShardOutput for GoiWriter {
    #[inline]
    fn room(&self) -> usize {
        self.seat.room().saturating_sub(self.fittings.burst as u64) as usize
    }

    fn batches(&mut self, mut batches: &[BatchHeader]) {
        while !batches.is_empty() {
            let mut run = self.ledger.unconditional_prefix(batches);
            if run >= SHORTEST_RUN.min(batches.len()) {
                self.number(&batches[..run])
            } else {
                run = self.judge(batches)
            }
            batches = &batches[run..];
        }
    }

    fn entry(&mut self, entry: Entry) {
        let entry = self
            .ledger
            .decide_entry(entry, self.stamp(), &self.fittings.lanes);
        let words = entry.encode(self.clock.reading().time);
        match entry.verdict() {
            Some((source, verdict)) => {
                self.seat
                    .answer(source.lane, &[()], |()| words, |()| answer(source, verdict));
                verdict
                    .original()
                    .inspect(|it| self.seat.answer_extra(source.lane, source.position, it.0));
            }
            None => self.seat.append(words),
        }
        count(&mut self.counters, &entry, |why| {
            self.refusals.record(why, &mut self.fittings.counters)
        });
        match entry {
            Entry::Opened {
                open: OpenHeader { source, .. },
                previous: last,
                ..
            }
            | Entry::Answered {
                source,
                client_seq: last,
                verdict: Verdict::NameTaken(_),
                ..
            } => {
                self.seat.answer_extra(source.lane, source.position, last.0);
            }
            // Nobody is left to hear of these.
            Entry::Ended {
                cause: SessionEndCause::Closed | SessionEndCause::Abandoned,
                ..
            } => {}
            Entry::Gap { .. } | Entry::Ended { .. } => self.notice(SessionNotice::Event(entry)),
            _ => {}
        }
    }

    fn notice(&mut self, notice: SessionNotice) {
        self.seat.notify(notice.encode(GlobalSeq(self.seat.head())));
    }
}

impl DecisionSink for GoiWriter {
    fn begin(&mut self, now: ClockReading) {
        // With no room for the step, there is none for an entry that would have the old timestamp.
        if !self.clock.follow(now) && self.room() > 0 {
            let before = self.clock.accept_step(now);
            self.record_clock(before, now.monotonic);
        }
        if now.monotonic.since(self.beat_at) >= MonotonicTime::EPOCH {
            self.beat_at = now.monotonic;
            self.seat.publish_heartbeat();
            self.note_passing_time(now.monotonic);
        }
        // What a deposed writer has decided may never be in the log.
        if let Some(enquiry) = self
            .fittings
            .enquiries
            .pop()
            .ok()
            .filter(|_| !self.seat.is_deposed())
        {
            enquiry(&self.ledger.streams, GlobalSeq(self.seat.head()));
        }
    }

    fn reply(&mut self, mut query: Box<ShardQuery>) {
        for row in &mut query.rows {
            row.last = self.ledger.last_effective_seq(row.session, row.last);
        }
        self.commit();
        // If the ring is full, whoever asked has given up.
        if !self.seat.is_deposed() {
            let _ = self.fittings.replies.push(query);
        }
    }

    fn finish(&mut self) -> bool {
        self.commit()
    }
}
