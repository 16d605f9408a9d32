//! The last stage of the pipeline. The GOI writer numbers the entries that the shards have ordered,
//! applies the stream rules, writes entries, verdicts and notices, and publishes `committed_seq`.
//!
//! A batch arrives in [`GoiWriter::batches`], which writes its entry and its verdict. Readers and
//! the publisher see both at the next [`GoiWriter::commit`], at the end of the step. All shards
//! share one writer, so an idle shard cannot hold `committed_seq` back.

use std::time::Duration;

use embarcadero_protocol::{
    BatchHeader, ClockReading, Counter, CounterValues, Entry, EntryWords, GlobalSeq,
    LaneHeaderPosition, LaneId, LogTimeAndAge, LogTimestamp, MonotonicTime, Refusal,
    ServerPolicyForClients, SessionEndCause, SessionNotice, SessionOpenHeader, Verdict,
};
use embarcadero_sequencer::{EntrySeqAndAge, PayloadReader, ShardOutput, StreamRuleEnforcer};
use embarcadero_shm::{AgentCounterWriter, LanePayloadView, MemberSlotWriter, RefusalCounts};

use super::query::{ShardQuery, StreamTableQuery};
use crate::clock::{LogIdleTimer, TimestampClock};

/// The fewest consecutive batches for which the unconditional path is worth taking. Fewer are
/// checked against the stream rules together with the batches that follow them.
const MIN_UNCONDITIONAL_BATCHES: usize = 4;
/// The shortest interval between two entries that record the expiry of idempotency keys.
const KEY_EXPIRY_RECORD_INTERVAL: Duration = Duration::from_secs(1);
/// The interval at which an idle log records its clock. The time after the last entry is lost from
/// the log's age when the server stops.
const IDLE_CLOCK_RECORD_INTERVAL: Duration = Duration::from_secs(600);

/// Receives a shard's decisions: the [`GoiWriter`] itself, or a ring that leads to it.
pub trait ShardDecisionSink: ShardOutput + Send {
    /// Starts one step of the shard.
    fn begin_step(&mut self, now: ClockReading);
    /// Returns an answered query to its sender, once every earlier decision is committed.
    fn reply(&mut self, query: Box<ShardQuery>);
    /// Commits or passes on all decisions so far. Returns true if there were any.
    fn flush(&mut self) -> bool;
}

/// Reads payloads from the region's lanes for the stream rules.
pub struct LanePayloadReader(pub Box<[LanePayloadView]>);

impl PayloadReader for LanePayloadReader {
    #[inline]
    fn read(&self, lane: LaneId, offset: u64, into: &mut [u8]) {
        // The copy fails only if a broken producer has overwritten a payload that has no verdict
        // yet. The payload's checksum reveals that later.
        let _ = self.0[lane.index()].copy(offset, into);
    }
}

/// What the [`GoiWriter`] needs beside its member slot and the state of the log.
pub struct GoiWriterDependencies {
    pub payloads: LanePayloadReader,
    /// The number of entries to keep in reserve for one burst of a shard's outputs.
    pub max_burst: usize,
    pub counter_block: AgentCounterWriter,
    pub shard_replies: rtrb::Producer<Box<ShardQuery>>,
    pub stream_queries: rtrb::Consumer<StreamTableQuery>,
}

/// A header's position, the code of its verdict and the verdict's number, as
/// [`MemberSlotWriter::answer`] takes them.
type EncodedVerdict = (u32, u8, u64);

/// The encoded entry and verdict of a batch that the stream rules have decided on.
struct EncodedEntryAndVerdict {
    entry: EntryWords,
    verdict: EncodedVerdict,
}

/// The only writer of a term's GOI, verdicts and notices.
pub struct GoiWriter {
    slot: MemberSlotWriter,
    rules: StreamRuleEnforcer,
    clock: TimestampClock,
    /// The log has recorded that the keys of the entries up to this one have expired.
    expired_keys: GlobalSeq,
    /// The earliest time at which the expiry of more keys may be recorded.
    next_expiry_record_at: MonotonicTime,
    idle_timer: LogIdleTimer,
    last_heartbeat_at: MonotonicTime,
    counters: CounterValues,
    refusal_counts: RefusalCounts,
    /// Scratch space for [`append_checked`](Self::append_checked).
    decided: Vec<EncodedEntryAndVerdict>,
    deps: GoiWriterDependencies,
}

impl ShardOutput for GoiWriter {
    #[inline]
    fn room(&self) -> usize {
        self.slot.room().saturating_sub(self.deps.max_burst as u64) as usize
    }

    fn batches(&mut self, mut batches: &[BatchHeader]) {
        while !batches.is_empty() {
            let unconditional = self.rules.unconditional_prefix(batches);
            let written = if unconditional >= MIN_UNCONDITIONAL_BATCHES.min(batches.len()) {
                self.append_unconditional(&batches[..unconditional]);
                unconditional
            } else {
                self.append_checked(batches)
            };
            batches = &batches[written..];
        }
    }

    fn entry(&mut self, entry: Entry) {
        let entry = self
            .rules
            .decide_entry(entry, self.next_seq_and_age(), &self.deps.payloads);
        let words = entry.encode(self.clock.reading().time);
        if let Some((source, verdict)) = entry.verdict() {
            self.slot.append_with_verdicts(
                source.lane,
                &[source],
                |_| words,
                |&source| encode_verdict(source, verdict),
            );
            if let Some(original) = verdict.original() {
                self.slot
                    .answer_extra(source.lane, source.position, original.0);
            }
        } else {
            self.slot.append(words);
        }
        count_entry(&mut self.counters, &entry, |refusal| {
            self.refusal_counts
                .record(refusal, &mut self.deps.counter_block);
        });
        match entry {
            // The verdict on an open comes with the last batch of the client's previous session.
            Entry::Opened {
                open: SessionOpenHeader { source, .. },
                previous: last,
                ..
            }
            | Entry::Answered {
                source,
                client_seq: last,
                verdict: Verdict::NameTaken(_),
                ..
            } => {
                self.slot.answer_extra(source.lane, source.position, last.0);
            }
            // The publisher has left, so it needs no notice.
            Entry::Ended {
                cause: SessionEndCause::Closed | SessionEndCause::Abandoned,
                ..
            } => {}
            Entry::Gap { .. } | Entry::Ended { .. } => self.notice(SessionNotice::Event(entry)),
            _ => {}
        }
    }

    fn notice(&mut self, notice: SessionNotice) {
        self.slot.notify(notice.encode(GlobalSeq(self.slot.head())));
    }
}

impl ShardDecisionSink for GoiWriter {
    fn begin_step(&mut self, now: ClockReading) {
        // If there is no room to record a step of the wall clock, there is also no room for an
        // entry that would get the outdated timestamp.
        let has_clock_stepped = !self.clock.follow(now);
        if has_clock_stepped && self.room() > 0 {
            let before = self.clock.accept_step(now);
            self.append_clock_entry(before, now.monotonic);
        }
        if now.monotonic.since(self.last_heartbeat_at) >= MonotonicTime::EPOCH {
            self.last_heartbeat_at = now.monotonic;
            self.slot.publish_heartbeat();
            self.record_passing_time(now.monotonic);
        }
        // A deposed writer drops queries, because its decisions may never be in the log.
        if let Ok(query) = self.deps.stream_queries.pop()
            && !self.slot.is_deposed()
        {
            query(&self.rules.streams, GlobalSeq(self.slot.head()));
        }
    }

    fn reply(&mut self, mut query: Box<ShardQuery>) {
        for row in &mut query.rows {
            row.last = self.rules.last_effective_seq(row.session, row.last);
        }
        self.commit();
        if !self.slot.is_deposed() {
            // The ring is full only if the sender of the query has stopped waiting.
            let _ = self.deps.shard_replies.push(query);
        }
    }

    fn flush(&mut self) -> bool {
        self.commit()
    }
}

impl GoiWriter {
    pub fn new(
        slot: MemberSlotWriter,
        rules: StreamRuleEnforcer,
        clock: LogTimeAndAge,
        expired_keys: GlobalSeq,
        deps: GoiWriterDependencies,
    ) -> Self {
        Self {
            slot,
            rules,
            clock: TimestampClock::new(clock),
            expired_keys,
            next_expiry_record_at: MonotonicTime(0),
            idle_timer: LogIdleTimer::default(),
            last_heartbeat_at: MonotonicTime(0),
            counters: CounterValues::default(),
            refusal_counts: RefusalCounts::default(),
            decided: Vec::with_capacity(StreamRuleEnforcer::MAX_BATCHES),
            deps,
        }
    }

    /// Starts the term. The counters are published first, because clients learn from them whether
    /// the log has streams.
    pub fn start(&mut self, policy: ServerPolicyForClients) {
        self.publish_counters();
        self.slot.start(policy.encode());
    }

    /// The fast path: writes the entries and verdicts of batches that come from one lane, go to one
    /// public stream, and have no conditions. No payload is read.
    #[inline(never)]
    fn append_unconditional(&mut self, batches: &[BatchHeader]) {
        let stream = batches[0].stream();
        let time = self.clock.reading().time;
        let before = self
            .rules
            .streams
            .count(stream)
            .expect("an unconditional batch's stream exists");
        // Entries and verdicts are written in two passes. Each pass numbers the records from its
        // own copy of the stream's count, which stays in a register.
        let mut for_entries = before;
        let mut for_verdicts = before;
        self.slot.append_with_verdicts(
            batches[0].source().lane,
            batches,
            |&batch| {
                let first = for_entries.assign_numbers(&batch);
                Entry::Committed { batch, first }.encode(time)
            },
            |batch| {
                let first = for_verdicts.assign_numbers(batch);
                encode_verdict(batch.source(), Verdict::Committed(first))
            },
        );
        self.rules.streams.set_count(stream, for_entries);
        self.counters[Counter::Batches] += batches.len() as u64;
        self.counters[Counter::Records] += for_entries.last().0 - before.last().0;
    }

    /// Checks the leading batches that come from one lane against the stream rules, and writes
    /// their entries and verdicts. Returns the number of batches written.
    #[inline(never)]
    fn append_checked(&mut self, batches: &[BatchHeader]) -> usize {
        let lane = batches[0].source().lane;
        let count = batches
            .iter()
            .take(StreamRuleEnforcer::MAX_BATCHES)
            .take_while(|batch| batch.source().lane == lane)
            .count();
        let stamp = self.next_seq_and_age();
        let time = self.clock.reading().time;
        self.decided.clear();
        self.rules
            .decide_batches(&batches[..count], stamp, &self.deps.payloads, |entry| {
                let (source, verdict) = entry.verdict().expect("a batch's entry has a verdict");
                if let Some(original) = verdict.original() {
                    self.slot.answer_extra(lane, source.position, original.0);
                }
                self.decided.push(EncodedEntryAndVerdict {
                    entry: entry.encode(time),
                    verdict: encode_verdict(source, verdict),
                });
                count_entry(&mut self.counters, &entry, |refusal| {
                    self.refusal_counts
                        .record(refusal, &mut self.deps.counter_block);
                });
            });
        self.slot.append_with_verdicts(
            lane,
            &self.decided,
            |batch| batch.entry,
            |batch| batch.verdict,
        );
        count
    }

    /// Publishes `committed_seq`, which makes the new entries and their verdicts visible. Returns
    /// true if there were any. The counters are published first, so that a client that has an
    /// acknowledgement finds its batch counted.
    fn commit(&mut self) -> bool {
        if self.slot.has_uncommitted() || self.counters[Counter::Keys] != self.rules.keys.live() {
            self.publish_counters();
        }
        self.slot.commit()
    }

    fn publish_counters(&mut self) {
        let streams = &self.rules.streams;
        self.counters[Counter::Streams] = u64::from(streams.next_id().0 - 1);
        self.counters[Counter::LogRecords] = streams.records();
        self.counters[Counter::Keys] = self.rules.keys.live();
        self.deps.counter_block.publish_counters(&self.counters);
    }

    fn next_seq_and_age(&self) -> EntrySeqAndAge {
        EntrySeqAndAge {
            seq: GlobalSeq(self.slot.head() + 1),
            age: self.clock.reading().age,
        }
    }

    /// Expires idempotency keys. Records their expiry, or a long idle time, in the log, so that the
    /// next server knows of it.
    fn record_passing_time(&mut self, now: MonotonicTime) {
        let LogTimeAndAge { time, age } = self.clock.reading();
        self.rules.keys.expire(age);
        let is_idle = self.idle_timer.idle_for(self.slot.head(), now) >= IDLE_CLOCK_RECORD_INTERVAL;
        let has_expired_keys = self.rules.keys.expired_through() > self.expired_keys
            && now >= self.next_expiry_record_at;
        if (has_expired_keys || is_idle) && self.room() > 0 {
            self.append_clock_entry(time, now);
        }
    }

    /// Appends an [`Entry::Clock`].
    #[cold]
    fn append_clock_entry(&mut self, before: LogTimestamp, now: MonotonicTime) {
        self.expired_keys = self.expired_keys.max(self.rules.keys.expired_through());
        self.next_expiry_record_at = now + KEY_EXPIRY_RECORD_INTERVAL;
        let entry = Entry::Clock {
            before,
            expired_keys: self.expired_keys,
        };
        self.slot.append(entry.encode(self.clock.reading().time));
    }
}

#[inline]
fn encode_verdict(source: LaneHeaderPosition, verdict: Verdict) -> EncodedVerdict {
    let (code, number) = verdict.encode();
    (source.position, code, number)
}

/// Adds an entry to the counters, and calls `on_refusal` if its publisher gets an error.
#[inline]
fn count_entry(counters: &mut CounterValues, entry: &Entry, on_refusal: impl FnOnce(Refusal)) {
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
        Entry::Refused { refusal, .. } => {
            on_refusal(refusal);
            Counter::Refused
        }
        Entry::Answered { verdict, .. } => match verdict {
            Verdict::Duplicate | Verdict::Pending | Verdict::Refused(Refusal::Repeat(_), _) => {
                Counter::Duplicates
            }
            Verdict::Refused(refusal, _) => {
                on_refusal(refusal);
                Counter::Refused
            }
            Verdict::Returned(_) => Counter::Returned,
            _ => return,
        },
        Entry::Ended { cause, .. } => match cause {
            SessionEndCause::Invalidated => Counter::Invalidated,
            SessionEndCause::Banned => Counter::Banned,
            _ => return,
        },
        Entry::Gap { first, last, .. } => {
            counters[Counter::Lost] += last.0 - first.0 + 1;
            Counter::Gaps
        }
        _ => return,
    };
    counters[counter] += 1;
}
