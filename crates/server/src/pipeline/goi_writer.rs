//! The sequencer's last stage, which numbers the entries and publishes them.
//!
//! An admitted batch arrives in [`GoiWriter::batches`], which applies the stream rules, numbers the
//! batch, and writes its entry and its verdict. Readers and the publisher see both at the next
//! [`GoiWriter::commit`], at the end of the step. All shards share one writer, so an idle shard
//! cannot hold `committed_seq` back.
//!
//! In the fused topology, most batches take a shorter way. [`GoiWriter::order_in_one_pass`] does
//! the work of all three stages for one header after another, with no copy in between, for as long
//! as a lane's batches go to one public stream and have no conditions.

use std::time::Duration;

use embarcadero_protocol::{
    BatchHeader, ClockReading, Counter, CounterValues, Entry, EntryWords, GlobalSeq,
    LaneHeaderPosition, LogTimeAndAge, LogTimestamp, MonotonicTime, Refusal,
    ServerPolicyForClients, SessionEndCause, SessionId, SessionNotice, SessionOpenHeader,
    StreamSeq, Verdict, atomic,
};
use embarcadero_sequencer::keys::StoredKeyAnswer;
use embarcadero_sequencer::{
    EntrySeqAndAge, InOrderFilter, KeyWait, ShardOutput, StreamRuleEnforcer,
};
use embarcadero_shm::{
    AgentCounterWriter, HeaderAnswer, LaneReader, MemberSlotWriter, RefusalCounts,
};

use super::key_lookup::KeyLookupClient;
use super::lane_payloads::LanePayloadReader;
use super::query::{ShardQuery, StreamTableQuery};
use super::waiting::{KeyLookup, ShardDecision, WaitingDecisions};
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
    /// True if the sink must be flushed again, although it may get no more input.
    fn has_waiting_decisions(&self) -> bool {
        false
    }
    /// The GOI writer, if this sink is the writer itself.
    fn as_goi_writer(&mut self) -> Option<&mut GoiWriter> {
        None
    }
}

/// What the [`GoiWriter`] needs beside its member slot and the state of the log.
pub struct GoiWriterDependencies {
    pub payloads: LanePayloadReader,
    /// The number of entries to keep in reserve for a shard's outputs for one input.
    pub max_outputs_per_input: usize,
    pub counter_block: AgentCounterWriter,
    pub shard_replies: rtrb::Producer<Box<ShardQuery>>,
    pub stream_queries: rtrb::Consumer<StreamTableQuery>,
}

/// A header's position, the code of its verdict and the verdict's number, as
/// [`MemberSlotWriter::append_with_verdicts`] takes them.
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
    /// The earliest time at which the expiry of more keys may be recorded.
    next_expiry_record_at: MonotonicTime,
    /// The live keys in files, and the time and the log's last entry when they were counted.
    stored_keys: u64,
    stored_keys_counted_at: MonotonicTime,
    head_at_count: u64,
    idle_timer: LogIdleTimer,
    last_heartbeat_at: MonotonicTime,
    counters: CounterValues,
    /// True if the counters may have changed since they were last published.
    has_new_counts: bool,
    refusal_counts: RefusalCounts,
    /// Scratch space for [`append_checked`](Self::append_checked).
    decided: Vec<EncodedEntryAndVerdict>,
    waiting: WaitingDecisions,
    /// Scratch space for [`append_waiting_batches`](Self::append_waiting_batches).
    resumed: Vec<BatchHeader>,
    deps: GoiWriterDependencies,
}

impl ShardOutput for GoiWriter {
    #[inline]
    fn room(&self) -> usize {
        let mut free = self.free_entries();
        // A shard counts on one entry for each batch, so an atomic batch always waits. The other
        // decisions must leave it room for its parts.
        if !self.waiting.is_empty() {
            free = free.saturating_sub(atomic::MAX_PARTS);
        }
        free.min(self.waiting.room())
    }

    fn batches(&mut self, mut batches: &[BatchHeader]) {
        while !batches.is_empty() {
            let mut free = batches.len();
            if !self.waiting.is_empty() {
                let is_held_back = |batch: &BatchHeader| self.waiting.holds_back(batch.session());
                free = batches.iter().position(is_held_back).unwrap_or(free);
            }
            let (written, _) = self.append_ordinary(&batches[..free], None);
            batches = &batches[written..];
            if let Some(&batch) = batches.split_off_first() {
                self.waiting.push(ShardDecision::Batch(batch));
            }
        }
    }

    fn entry(&mut self, entry: Entry) {
        if self.waiting.holds_back(entry.session()) {
            self.waiting.push(ShardDecision::Entry(entry));
        } else {
            self.append_entry(entry);
        }
    }

    fn notice(&mut self, notice: SessionNotice) {
        self.slot.notify(notice.encode(GlobalSeq(self.slot.head())));
    }
}

/// Writing the decisions.
impl GoiWriter {
    /// The entries that can be written, beside the reserve for a shard's outputs for one input.
    #[inline]
    fn free_entries(&self) -> usize {
        self.slot
            .room()
            .saturating_sub(self.deps.max_outputs_per_input as u64) as usize
    }

    /// Writes the batches before the first that is atomic or must wait for its key. Returns their
    /// number, and what that batch waits for.
    #[inline]
    fn append_ordinary(
        &mut self,
        all: &[BatchHeader],
        answer: Option<&StoredKeyAnswer>,
    ) -> (usize, Option<KeyWait>) {
        self.has_new_counts = true;
        let mut batches = all;
        let mut wait = None;
        while let Some(first) = batches.first()
            && !first.has_any_flag(BatchHeader::ATOMIC)
            && wait.is_none()
        {
            let mut written = self.rules.unconditional_prefix(batches);
            if written >= MIN_UNCONDITIONAL_BATCHES.min(batches.len()) {
                self.append_unconditional(&batches[..written]);
            } else {
                (written, wait) = self.append_checked(batches, answer);
            }
            batches = &batches[written..];
        }
        (all.len() - batches.len(), wait)
    }

    /// Writes the waiting decisions, up to the first that must wait longer.
    #[inline(never)]
    fn append_waiting(&mut self) {
        self.waiting.collect_answers();
        while let Some(front) = self.waiting.front() {
            let has_room = self.free_entries() >= atomic::MAX_PARTS;
            let wait = match (&front.decision, front.lookup) {
                (ShardDecision::Reply(_), _) => {
                    if let Some(ShardDecision::Reply(query)) = self.waiting.pop() {
                        self.send_reply(query);
                    }
                    None
                }
                (_, KeyLookup::Requested) => break,
                _ if !has_room => break,
                (&ShardDecision::Entry(entry), _) => {
                    self.waiting.pop();
                    self.append_entry(entry);
                    None
                }
                (&ShardDecision::Batch(batch), lookup) => {
                    self.append_waiting_batches(batch, lookup)
                }
            };
            if wait == Some(KeyWait::Lookup) {
                self.waiting.examine_again();
            }
            if wait.is_some() {
                break;
            }
        }
        self.waiting
            .request_lookups(&mut self.rules, &self.deps.payloads);
    }

    /// Writes the first waiting batch if it can be decided, and perhaps some that follow it.
    fn append_waiting_batches(&mut self, first: BatchHeader, lookup: KeyLookup) -> Option<KeyWait> {
        let answer = lookup.answer();
        let (written, wait) = if first.has_any_flag(BatchHeader::ATOMIC) {
            let wait = self.append_atomic(first, answer.as_ref()).err();
            (usize::from(wait.is_none()), wait)
        } else if answer.is_some() {
            self.append_ordinary(&[first], answer.as_ref())
        } else {
            let mut batches = std::mem::take(&mut self.resumed);
            batches.clear();
            batches.extend(
                self.waiting
                    .leading_plain_batches()
                    .take(StreamRuleEnforcer::MAX_BATCHES),
            );
            let outcome = self.append_ordinary(&batches, None);
            self.resumed = batches;
            outcome
        };
        for _ in 0..written {
            self.waiting.pop();
        }
        wait
    }

    fn append_atomic(
        &mut self,
        batch: BatchHeader,
        answer: Option<&StoredKeyAnswer>,
    ) -> Result<(), KeyWait> {
        self.has_new_counts = true;
        let time = self.clock.reading().time;
        let mut last = None;
        let stamp = self.next_seq_and_age();
        self.rules
            .decide_atomic(batch, answer, stamp, &self.deps.payloads, |entry| {
                if let Some(earlier) = last.replace(entry) {
                    self.slot.append(earlier.encode(time));
                    count_entry(&mut self.counters, &earlier, drop);
                }
            })?;
        self.append_decided(last.expect("every batch has an entry"));
        Ok(())
    }

    fn send_reply(&mut self, mut query: Box<ShardQuery>) {
        for row in &mut query.rows {
            row.last = self.rules.last_effective_seq(row.session, row.last);
        }
        self.commit_written();
        if !self.slot.is_deposed() {
            // The ring is full only if the sender of the query has stopped waiting.
            let _ = self.deps.shard_replies.push(query);
        }
    }

    fn append_entry(&mut self, entry: Entry) {
        self.has_new_counts = true;
        let entry = self
            .rules
            .decide_entry(entry, self.next_seq_and_age(), &self.deps.payloads);
        self.append_decided(entry);
    }

    /// Writes an entry that the stream rules have decided on, with its verdict and its notice.
    fn append_decided(&mut self, entry: Entry) {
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
            Entry::StreamChanged(change) if change.kind.removes_or_configures() => {
                self.slot
                    .publish_last_removal(Some(change.stream), self.slot.head());
            }
            _ => {}
        }
    }
}

impl ShardDecisionSink for GoiWriter {
    fn begin_step(&mut self, now: ClockReading) {
        // If there is no room to record a step of the wall clock, there is also no room for an
        // entry that would get the outdated timestamp.
        let has_clock_stepped = !self.clock.follow(now);
        if has_clock_stepped && self.free_entries() > 0 {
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

    fn reply(&mut self, query: Box<ShardQuery>) {
        if self.waiting.is_empty() {
            self.send_reply(query);
        } else {
            self.waiting.push(ShardDecision::Reply(query));
        }
    }

    fn has_waiting_decisions(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn flush(&mut self) -> bool {
        self.commit()
    }

    #[inline]
    fn as_goi_writer(&mut self) -> Option<&mut GoiWriter> {
        Some(self)
    }
}

impl GoiWriter {
    pub fn new(
        slot: MemberSlotWriter,
        rules: StreamRuleEnforcer,
        clock: LogTimeAndAge,
        key_lookups: Option<KeyLookupClient>,
        deps: GoiWriterDependencies,
    ) -> Self {
        Self {
            stored_keys: rules.keys.stored_count(),
            stored_keys_counted_at: MonotonicTime(0),
            head_at_count: slot.head(),
            slot,
            rules,
            clock: TimestampClock::new(clock),
            next_expiry_record_at: MonotonicTime(0),
            idle_timer: LogIdleTimer::default(),
            last_heartbeat_at: MonotonicTime(0),
            counters: CounterValues::default(),
            has_new_counts: false,
            refusal_counts: RefusalCounts::default(),
            decided: Vec::with_capacity(StreamRuleEnforcer::MAX_BATCHES),
            waiting: WaitingDecisions::new(deps.max_outputs_per_input, key_lookups),
            resumed: Vec::with_capacity(StreamRuleEnforcer::MAX_BATCHES),
            deps,
        }
    }

    /// Starts the term. The counters are published first, because clients learn from them whether
    /// the log has streams.
    pub fn start(&mut self, policy: ServerPolicyForClients) {
        self.publish_counters();
        let last_removal = self.rules.streams.last_removal();
        self.slot.publish_last_removal(None, last_removal.0);
        self.slot.start(policy.encode());
    }

    /// Takes at most `limit` batches from a lane, for as long as they go to one public stream and
    /// have no conditions. Writes the entries and verdicts of those that `filter` finds in order,
    /// and passes them to `on_admitted`. Pushes the others onto `deferred`. Returns the number
    /// taken.
    #[inline(never)]
    pub(super) fn order_in_one_pass(
        &mut self,
        lane: &mut LaneReader,
        limit: usize,
        filter: InOrderFilter,
        deferred: &mut Vec<BatchHeader>,
        mut on_admitted: impl FnMut(BatchHeader),
    ) -> usize {
        let Some(route) = BatchHeader::decode(lane.id(), lane.peek())
            .filter(|batch| self.waiting.is_empty() && self.rules.is_unconditional_route(batch))
        else {
            return 0;
        };
        let before = self
            .rules
            .streams
            .count(route.stream())
            .expect("an unconditional batch's stream exists");
        let mut count = before;
        let time = self.clock.reading().time;
        let limit = limit.min(self.room());
        let (code, _) = Verdict::Committed(StreamSeq(0)).encode();
        let head = self.slot.head();
        let taken = self.slot.answer_in_one_pass(
            lane,
            limit,
            code,
            #[inline(always)]
            |session| filter.prefetch(SessionId(session)),
            #[inline(always)]
            |header| {
                let Some(batch) = route.decode_same_route(header) else {
                    return HeaderAnswer::NotTaken;
                };
                if filter.accept(&batch) {
                    on_admitted(batch);
                    let first = count.assign_numbers(&batch);
                    HeaderAnswer::Decided(Entry::Committed { batch, first }.encode(time), first.0)
                } else if filter.can_defer && deferred.len() < deferred.capacity() {
                    deferred.push(batch);
                    HeaderAnswer::Deferred
                } else {
                    HeaderAnswer::NotTaken
                }
            },
        );
        self.rules.streams.set_count(route.stream(), count);
        self.counters[Counter::Batches] += self.slot.head() - head;
        self.counters[Counter::Records] += count.last().0 - before.last().0;
        self.counters[Counter::LogRecords] = self.rules.streams.records();
        for counter in [Counter::Batches, Counter::Records, Counter::LogRecords] {
            self.deps
                .counter_block
                .publish_counter(&self.counters, counter);
        }
        taken
    }

    /// Writes the entries and verdicts of batches that come from one lane, go to one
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
    /// their entries and verdicts. Returns the number written, and what the next batch waits for.
    #[inline(never)]
    fn append_checked(
        &mut self,
        batches: &[BatchHeader],
        answer: Option<&StoredKeyAnswer>,
    ) -> (usize, Option<KeyWait>) {
        let lane = batches[0].source().lane;
        let count = batches
            .iter()
            .take(StreamRuleEnforcer::MAX_BATCHES)
            .take_while(|it| it.source().lane == lane && !it.has_any_flag(BatchHeader::ATOMIC))
            .count();
        let seq_and_age = self.next_seq_and_age();
        let time = self.clock.reading().time;
        self.decided.clear();
        let outcome = self.rules.decide_batches(
            &batches[..count],
            answer,
            seq_and_age,
            &self.deps.payloads,
            |entry| {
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
            },
        );
        self.slot.append_with_verdicts(
            lane,
            &self.decided,
            |batch| batch.entry,
            |batch| batch.verdict,
        );
        (self.decided.len(), outcome.err())
    }

    /// Publishes `committed_seq`, which makes the new entries and their verdicts visible. Returns
    /// true if there were any. The counters are published first, so that a client that has an
    /// acknowledgement finds its batch counted.
    fn commit(&mut self) -> bool {
        if !self.waiting.is_empty() {
            self.append_waiting();
        }
        self.commit_written()
    }

    #[inline]
    fn commit_written(&mut self) -> bool {
        if self.has_new_counts {
            self.publish_counters();
        }
        self.slot.commit()
    }

    fn publish_counters(&mut self) {
        self.has_new_counts = false;
        let streams = &self.rules.streams;
        self.counters[Counter::Streams] = streams.stream_count().into();
        self.counters[Counter::LogRecords] = streams.records();
        self.counters[Counter::Keys] = self.rules.keys.recent_count() + self.stored_keys;
        self.deps.counter_block.publish_counters(&self.counters);
    }

    fn next_seq_and_age(&self) -> EntrySeqAndAge {
        EntrySeqAndAge {
            seq: GlobalSeq(self.slot.head() + 1),
            age: self.clock.reading().age,
        }
    }

    /// Expires idempotency keys, and drops from memory those that are now in files. Records their
    /// expiry, or a long idle time, in the log, so that the next server knows of it.
    fn record_passing_time(&mut self, now: MonotonicTime) {
        let LogTimeAndAge { time, age } = self.clock.reading();
        self.rules.keys.expire(age);
        if self.rules.keys.refresh_view()
            || now.since(self.stored_keys_counted_at) >= KEY_EXPIRY_RECORD_INTERVAL
        {
            self.count_stored_keys(now);
        }
        let keys = self.rules.keys.recent_count() + self.stored_keys;
        self.has_new_counts |= keys != self.counters[Counter::Keys];

        let is_idle = self.idle_timer.idle_for(self.slot.head(), now) >= IDLE_CLOCK_RECORD_INTERVAL;
        let has_expired_keys =
            self.rules.keys.has_unrecorded_expiry && now >= self.next_expiry_record_at;
        if (has_expired_keys || is_idle) && self.free_entries() > 0 {
            self.append_clock_entry(time, now);
        }
    }

    /// Nothing says when each key in a file expires. So a log with such keys records the time while
    /// it is being written, and otherwise when a whole file has expired.
    #[cold]
    fn count_stored_keys(&mut self, now: MonotonicTime) {
        let count = self.rules.keys.stored_count();
        let is_written = self.slot.head() > self.head_at_count;
        self.rules.keys.has_unrecorded_expiry |=
            count < self.stored_keys || (count > 0 && is_written);
        self.stored_keys = count;
        self.stored_keys_counted_at = now;
        self.head_at_count = self.slot.head();
    }

    /// Appends an [`Entry::Clock`].
    #[cold]
    fn append_clock_entry(&mut self, before: LogTimestamp, now: MonotonicTime) {
        self.rules.keys.has_unrecorded_expiry = false;
        self.next_expiry_record_at = now + KEY_EXPIRY_RECORD_INTERVAL;
        let entry = Entry::Clock {
            before,
            keys_expired_before: self.rules.keys.expiry().appended_before,
        };
        self.slot.append(entry.encode(self.clock.reading().time));
        self.head_at_count = self.slot.head();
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
