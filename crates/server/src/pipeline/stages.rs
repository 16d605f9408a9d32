//! The sequencer's three stages, in the order in which a batch passes them: [`Collector`],
//! [`ShardStage`] and [`GoiWriter`]. They do the region's I/O around the pure decisions of the
//! sequencer crate.
//!
//! The [`Collector`] visits its lanes in turn and copies their headers into an [`IngestBuffer`].
//! The buffer hands them to a [`HeaderSink`], many batches at a time, so that each stage runs a
//! short loop. The sink is a [`ShardStage`], or rings that lead to several. The stage calls
//! [`Shard::admit_or_defer`] or [`Shard::admit`], which make the ordering decision.
//!
//! An admitted batch arrives in [`GoiWriter::batches`], which applies the stream rules, numbers the
//! batch, and writes its entry and its verdict. Readers and the publisher see both at the next
//! [`GoiWriter::commit`], at the end of the step. All shards share one writer, so an idle shard
//! cannot hold `committed_seq` back.
//!
//! In the fused topology, most batches take a shorter way. [`GoiWriter::order_in_one_pass`] does
//! the work of all three stages for one header after another, with no copy in between, for as long
//! as a lane's batches go to one public stream and have no conditions.
//!
//! A batch that arrives before its predecessor is usually ahead only because the predecessor is in
//! another lane. The buffer therefore *defers* an early batch and offers it again after the other
//! lanes, which is cheaper than the shard's hold buffer. To the shard, the batch just arrives
//! later.
//!
//! At most once in each epoch the collector starts a *sweep*: it notes the head of every lane, and
//! reports when it has drained them all that far. A shard's deadlines advance only with completed
//! sweeps, so a batch that is waiting in a lane is never declared missing.

use std::ops::Range;
use std::sync::mpsc::Sender;
use std::time::Duration;

use embarcadero_protocol::admin::ClientAdminAction;
use embarcadero_protocol::{
    BatchHeader, BatchPayload, ClientIdentity, ClockReading, Counter, CounterValues, Entry,
    EntryWords, GlobalSeq, IncomingLaneHeader, LaneHeaderPosition, LaneId, LatencyHistogram,
    LogAge, LogTimeAndAge, LogTimestamp, MonotonicTime, Refusal, ServerPolicyForClients,
    SessionEndCause, SessionId, SessionNotice, SessionOpenHeader, ShardTime, StreamSeq, Verdict,
    atomic,
};
use embarcadero_sequencer::keys::StoredKeyAnswer;
use embarcadero_sequencer::{
    EntrySeqAndAge, InOrderFilter, KeyWait, LaneDrainProgress, Shard, ShardInput, ShardOutput,
    StreamRuleEnforcer,
};
use embarcadero_shm::{
    AgentCounterWriter, HeaderAnswer, LanePayloadView, LaneReader, LatencyKind, MemberSlotView,
    MemberSlotWriter, RefusalCounts,
};

use super::Agent;
use super::key_lookup::KeyLookupClient;
use super::lane_payloads::LanePayloadReader;
use super::query::{ShardQuery, ShardQueryKind, StreamTableQuery};
use super::shadow::ShadowShardInput;
use super::waiting::{Decision, KeyLookup, WaitingDecisions};
use crate::clock::{BatchHoldClock, LogIdleTimer, RunningLogAge, TimestampClock};
use crate::liveness_monitor::DeadLaneOwners;

/// The most headers that are taken from one lane before the next lane has its turn.
const HEADERS_PER_TURN: usize = 256;
/// The most batches that are deferred at one time.
const MAX_DEFERRED: usize = 8 * HEADERS_PER_TURN;
/// The most rounds over the lanes in one step. Only deferred batches cause more than one round.
const MAX_ROUNDS: usize = 4;
/// How long a broker's report of congestion stays valid. A congested broker renews its report at
/// least four times in this interval.
const CONGESTION_REPORT_LIFETIME: Duration = Duration::from_millis(200);

/// Receives what a collector takes from the lanes.
///
/// [`has_room`](Self::has_room) must be true before each call of `header`, `lane_progress` or
/// `sweep_completed`.
pub trait HeaderSink: Send {
    /// Starts one step of the collector.
    fn begin_step(&mut self, now: ClockReading);

    /// True if the sink can take one more input.
    fn has_room(&self) -> bool;

    /// Takes as many batches as there is room for, and returns their number.
    fn batches(&mut self, batches: &[BatchHeader]) -> usize;

    /// Like [`batches`](Self::batches), but may push early batches onto `deferred`, and may
    /// overwrite the elements that it has taken. `were_deferred` says that `batches` have been
    /// deferred before.
    fn batches_or_defer(
        &mut self,
        batches: &mut [BatchHeader],
        _deferred: &mut Vec<BatchHeader>,
        _were_deferred: bool,
    ) -> usize {
        self.batches(batches)
    }

    /// Takes at most `limit` batches straight from a lane, if the sink can commit them without the
    /// collector's buffer, and returns their number. It pushes early batches onto `deferred`, which
    /// must have room for `limit` more.
    fn take_from_lane(
        &mut self,
        _lane: &mut LaneReader,
        _limit: usize,
        _deferred: &mut Vec<BatchHeader>,
    ) -> usize {
        0
    }

    /// Takes one header of any kind.
    fn header(&mut self, header: IncomingLaneHeader);

    /// Takes a report of how far one lane has been drained.
    fn lane_progress(&mut self, progress: LaneDrainProgress);

    /// Takes a report that all of a collector's lanes have been drained past a point in time.
    fn sweep_completed(&mut self, sweep: LanesDrainedReport);

    /// Passes on or commits all that has been taken. Returns true if a later stage did any work.
    fn flush(&mut self) -> bool;

    /// See [`Agent::is_quiescent`].
    fn is_quiescent(&self) -> bool {
        false
    }
}

/// A collector's report that it has drained everything that its lanes held at one point in time.
#[derive(Clone, Copy)]
pub struct LanesDrainedReport {
    collector: usize,
    /// The point in time.
    began: MonotonicTime,
    /// True if the producer of one of the lanes cannot write. See
    /// [`Collector::is_any_lane_blocked`].
    is_blocked: bool,
}

/// The agent that drains some of the lanes into a [`HeaderSink`].
pub struct Collector<S> {
    index: usize,
    lanes: Box<[CollectorLane]>,
    sink: S,
    buffer: IngestBuffer,
    sweep_began: MonotonicTime,
    is_sweeping: bool,
    /// True if every lane has been drained as far as the current sweep requires.
    is_sweep_drained: bool,
    are_all_lanes_idle: bool,
    /// The lane that last had headers. A round starts after this lane and ends with it. When room
    /// is short, the first lane in a round takes it all, so the lanes must take turns to be first.
    /// When the log is quiet, no other lane is polled between this lane's next header and its
    /// commit.
    last_drained_lane: usize,
    /// The lanes that had an owner when the last sweep began.
    owned_lanes: Vec<usize>,
    /// A lane in which [`has_input`](Agent::has_input) has found new headers, for the next step.
    moved_lane: Option<usize>,
    /// True if deferred batches stay deferred for the next step, because the lanes have more
    /// headers and their predecessors may be among those.
    keeps_deferred: bool,
    slot: MemberSlotView,
    dead_owners: DeadLaneOwners,
    counters: CounterValues,
    commit_latencies: LatencyHistogram,
    counter_block: AgentCounterWriter,
}

/// One lane, with the collector's bookkeeping for it.
struct CollectorLane {
    reader: LaneReader,
    /// The position up to which the current sweep must drain the lane.
    sweep_until: u64,
    /// The position in the last [`LaneDrainProgress`] for this lane.
    reported_position: u64,
    /// The quarantine flag in the last [`LaneDrainProgress`] for this lane.
    reported_quarantined: bool,
    /// The owner's count of congestion reports, as last seen.
    congestion_reports: u64,
    /// The time at which the latest congestion report expires.
    congested_until: MonotonicTime,
    latency_probe: CommitLatencyProbe,
    /// True if the lane needs no attention until its head moves or a sweep begins.
    is_idle: bool,
}

impl<S: HeaderSink> Agent for Collector<S> {
    fn has_input(&mut self) -> bool {
        if !(self.are_all_lanes_idle && self.buffer.is_empty()) {
            return true;
        }
        // The lanes take turns to be first, so that a busy lane cannot starve the others.
        let first = self
            .owned_lanes
            .partition_point(|&it| it <= self.last_drained_lane);
        let (earlier, later) = self.owned_lanes.split_at(first);
        self.moved_lane = later.iter().chain(earlier).copied().find(|&index| {
            let reader = &self.lanes[index].reader;
            reader.prefetch_next();
            reader.has_moved()
        });
        self.moved_lane.is_some()
    }

    fn is_quiescent(&self) -> bool {
        self.are_all_lanes_idle
            && self.buffer.is_empty()
            && self.slot.released() == self.slot.committed()
            && self.sink.is_quiescent()
    }

    fn step(&mut self, now: ClockReading) -> bool {
        self.sink.begin_step(now);

        let mut worked = false;
        if let Some(index) = self.moved_lane.take() {
            // In a quiet log, a batch is committed before anything else is looked at.
            worked = self.drain_lane(index, now.monotonic) | self.sink.flush();
            if self.try_return_to_idle(index, now.monotonic) {
                return worked;
            }
        }

        // Finish what the sink had no room for in the previous step.
        if !(self.keeps_deferred || worked) {
            worked |= self.buffer.deliver_deferred(&mut self.sink);
        }
        worked |= self.buffer.deliver(&mut self.sink);
        // Under overload, draining leaves the sink no room for the report, so try before it too.
        self.try_complete_sweep();
        if !self.is_sweeping && now.monotonic.since(self.sweep_began) >= MonotonicTime::EPOCH {
            self.begin_sweep(now.monotonic);
        }

        for _ in 0..MAX_ROUNDS {
            let found_headers = self.drain_lanes(now.monotonic);
            worked |= found_headers;
            let has_deferred = self.buffer.retry_deferred(&mut self.sink);
            self.keeps_deferred = has_deferred && found_headers;
            if !self.keeps_deferred {
                break;
            }
        }
        // Neither a sweep nor a lane's progress can be reported while any batch is deferred.
        self.keeps_deferred &= !self.is_sweep_drained;
        if !self.keeps_deferred {
            worked |= self.buffer.deliver_deferred(&mut self.sink);
        }

        // Commit first, so that the batches do not wait for the reports below.
        worked |= self.sink.flush();
        if self.are_all_lanes_idle && !self.is_sweep_drained {
            return worked;
        }
        self.report_lane_progress();
        self.try_complete_sweep();
        worked |= self.sink.flush();
        worked
    }
}

impl<S: HeaderSink> Collector<S> {
    pub fn new(
        index: usize,
        lanes: Vec<LaneReader>,
        sink: S,
        slot: MemberSlotView,
        dead_owners: DeadLaneOwners,
        counter_block: AgentCounterWriter,
    ) -> Self {
        let lanes = lanes.into_iter().map(|reader| CollectorLane {
            congestion_reports: reader.congestion_reports(),
            congested_until: MonotonicTime(0),
            reader,
            sweep_until: 0,
            reported_position: 0,
            reported_quarantined: false,
            latency_probe: CommitLatencyProbe::default(),
            is_idle: false,
        });
        Self {
            index,
            owned_lanes: Vec::with_capacity(lanes.len()),
            moved_lane: None,
            lanes: lanes.collect(),
            sink,
            buffer: IngestBuffer::new(),
            sweep_began: MonotonicTime(0),
            is_sweeping: false,
            is_sweep_drained: false,
            are_all_lanes_idle: false,
            last_drained_lane: 0,
            keeps_deferred: false,
            slot,
            dead_owners,
            counters: CounterValues::default(),
            commit_latencies: LatencyHistogram::default(),
            counter_block,
        }
    }

    /// Marks the only busy lane as idle again, and returns true, if the lane's turn has left
    /// nothing to do and no sweep is due. The next sweep reports the lane's progress.
    #[inline]
    fn try_return_to_idle(&mut self, index: usize, now: MonotonicTime) -> bool {
        let lane = &mut self.lanes[index];
        let is_idle = lane.reader.backlog() == 0
            && !lane.reader.is_quarantined()
            && lane.latency_probe.until.is_none()
            && self.buffer.is_empty()
            && !self.is_sweeping
            && now.since(self.sweep_began) < MonotonicTime::EPOCH;
        lane.is_idle = is_idle;
        self.are_all_lanes_idle = is_idle;
        is_idle
    }

    /// Gives each lane one turn. Returns true if the sink took any header.
    fn drain_lanes(&mut self, now: MonotonicTime) -> bool {
        let mut worked = false;
        let last = self.last_drained_lane;
        for index in (last + 1..self.lanes.len()).chain(0..self.lanes.len().min(last + 1)) {
            let lane = &self.lanes[index];
            if index == last {
                lane.reader.prefetch_next();
            }
            if !lane.is_idle || lane.reader.has_moved() {
                worked |= self.drain_lane(index, now);
            }
        }
        worked
    }

    /// Gives one lane its turn. Returns true if the sink took any header.
    #[inline(never)]
    fn drain_lane(&mut self, index: usize, now: MonotonicTime) -> bool {
        let lane = &mut self.lanes[index];
        let reader = &mut lane.reader;
        lane.is_idle = false;
        self.are_all_lanes_idle = false;
        reader.refresh();
        if let Some(latency) = lane.latency_probe.poll(reader, now) {
            self.counter_block.record_latency(
                &mut self.commit_latencies,
                latency,
                LatencyKind::Commit,
            );
        }

        // The headers that a previous sequencer left unanswered come before any new header.
        let mut worked = false;
        for _ in 0..HEADERS_PER_TURN {
            if !(self.buffer.can_fill() && self.buffer.fill_with_unanswered(reader)) {
                break;
            }
            self.last_drained_lane = index;
            worked |= self.buffer.deliver(&mut self.sink);
        }
        if !reader.unanswered().is_empty() {
            return worked;
        }
        let until = reader.position() + HEADERS_PER_TURN as u64;
        while reader.backlog() > 0 && reader.position() < until && self.buffer.can_fill() {
            self.last_drained_lane = index;
            let limit = reader.pass_len((until - reader.position()) as usize);
            let deferred = &mut self.buffer.deferred;
            let taken = if deferred.len() + limit <= MAX_DEFERRED {
                self.sink.take_from_lane(reader, limit, deferred)
            } else {
                0
            };
            worked |= taken > 0;
            if taken < limit && reader.backlog() > 0 {
                self.buffer.fill_from(reader, limit - taken);
                worked |= self.buffer.deliver(&mut self.sink);
            }
        }
        worked
    }

    fn begin_sweep(&mut self, now: MonotonicTime) {
        self.is_sweeping = true;
        self.sweep_began = now;
        self.are_all_lanes_idle = false;
        self.owned_lanes.clear();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            lane.sweep_until = lane.reader.refresh();
            lane.is_idle = false;
            if lane.reader.generation() != self.dead_owners.last_dead(lane.reader.id()) {
                self.owned_lanes.push(index);
            }
        }
    }

    /// Tells the sink how far each busy lane has been drained. Also works out which lanes are idle,
    /// and whether the sweep has been drained.
    fn report_lane_progress(&mut self) {
        self.is_sweep_drained = self.is_sweeping;
        self.are_all_lanes_idle = true;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_idle) {
            if !lane.reader.unanswered().is_empty() {
                self.is_sweep_drained = false;
                self.are_all_lanes_idle = false;
                continue;
            }
            let position = lane.reader.position();
            let quarantined = lane.reader.is_quarantined();
            if quarantined {
                lane.sweep_until = position;
            }
            self.is_sweep_drained &= position >= lane.sweep_until;

            let has_changed =
                position != lane.reported_position || quarantined != lane.reported_quarantined;
            if has_changed && self.buffer.is_empty() && self.sink.has_room() {
                if quarantined && !lane.reported_quarantined {
                    self.counters[Counter::Quarantines] += 1;
                    self.counter_block.publish_counters(&self.counters);
                }
                lane.reported_position = position;
                lane.reported_quarantined = quarantined;
                self.sink.lane_progress(LaneDrainProgress {
                    lane: lane.reader.id(),
                    position: position as u32,
                    payload_end: lane.reader.payload_end(),
                    quarantined,
                });
            }
            lane.is_idle = lane.reported_position == position + lane.reader.backlog()
                && !lane.reported_quarantined
                && lane.latency_probe.until.is_none();
            self.are_all_lanes_idle &= lane.is_idle;
        }
    }

    fn try_complete_sweep(&mut self) {
        if self.is_sweep_drained && self.buffer.is_empty() && self.sink.has_room() {
            self.is_sweeping = false;
            self.is_sweep_drained = false;
            let is_blocked = self.is_any_lane_blocked();
            self.sink.sweep_completed(LanesDrainedReport {
                collector: self.index,
                began: self.sweep_began,
                is_blocked,
            });
        }
    }

    /// True if a live producer is congested, or has no room because the journal or a reliable
    /// reader is behind. The batch that it cannot write may be the one that a session is waiting
    /// for, so the shards stop their deadlines.
    fn is_any_lane_blocked(&mut self) -> bool {
        let unreleased = self.slot.released() + 1..=self.slot.committed();
        let mut is_blocked = false;
        for lane in &mut self.lanes {
            let (awaited_entry, owner) = lane.reader.waits_for();
            let reports = lane.reader.congestion_reports();
            if reports != lane.congestion_reports {
                lane.congestion_reports = reports;
                lane.congested_until = self.sweep_began + CONGESTION_REPORT_LIFETIME;
            }
            let is_congested =
                self.sweep_began < lane.congested_until && !lane.reader.is_quarantined();
            let is_full = unreleased.contains(&awaited_entry)
                && self.dead_owners.last_dead(lane.reader.id()) != owner;
            is_blocked |= is_congested || is_full;
        }
        is_blocked
    }
}

/// Samples the commit latency of a lane's newest header, at most once in each epoch. It uses only
/// the clock readings that the collector's steps make anyway.
#[derive(Default)]
struct CommitLatencyProbe {
    /// The position after the header that is being timed, until that header has its verdict.
    until: Option<u64>,
    since: MonotonicTime,
}

impl CommitLatencyProbe {
    /// Starts a measurement, or returns the result of one that has just ended.
    #[inline]
    fn poll(&mut self, reader: &LaneReader, now: MonotonicTime) -> Option<Duration> {
        match self.until {
            None if reader.backlog() > 0 && now >= self.since + MonotonicTime::EPOCH => {
                self.until = Some(reader.position() + reader.backlog());
                self.since = now;
            }
            Some(_) if reader.is_quarantined() => self.until = None,
            Some(until) if reader.answered() >= until => {
                self.until = None;
                return Some(now.since(self.since));
            }
            _ => {}
        }
        None
    }
}

/// Headers that have been taken from the lanes and that the sink has not accepted yet: consecutive
/// batches of one lane, the header of another kind that followed them, and the deferred batches.
struct IngestBuffer {
    batches: Box<[BatchHeader; HEADERS_PER_TURN]>,
    /// The part of `batches` that the sink has not taken.
    undelivered: Range<usize>,
    following_header: Option<IncomingLaneHeader>,
    /// Early batches, in order of arrival. Other batches may overtake them, but other headers may
    /// not.
    deferred: Vec<BatchHeader>,
    /// Holds the deferred batches while they are being offered again.
    retrying: Vec<BatchHeader>,
}

impl IngestBuffer {
    fn new() -> Self {
        Self {
            batches: Box::new([BatchHeader::default(); HEADERS_PER_TURN]),
            undelivered: 0..0,
            following_header: None,
            deferred: Vec::with_capacity(MAX_DEFERRED),
            retrying: Vec::with_capacity(MAX_DEFERRED),
        }
    }

    #[inline]
    fn can_fill(&self) -> bool {
        self.undelivered.is_empty() && self.following_header.is_none()
    }

    /// True if the sink has accepted every header that was taken from the lanes.
    #[inline]
    fn is_empty(&self) -> bool {
        self.can_fill() && self.deferred.is_empty()
    }

    /// Takes at most `limit` headers from a lane. A header that no correct producer could have
    /// written quarantines the lane.
    #[inline(never)]
    fn fill_from(&mut self, lane: &mut LaneReader, limit: usize) {
        let id = lane.id();
        let batches = lane.take(&mut self.batches[..limit], |raw| {
            BatchHeader::decode(id, raw)
        });
        self.undelivered = 0..batches;
        if batches < limit && lane.backlog() > 0 {
            let into = std::slice::from_mut(&mut self.following_header);
            if lane.take(into, |raw| IncomingLaneHeader::decode(id, raw).map(Some)) == 0 {
                lane.quarantine();
            }
        }
    }

    /// Takes one header that a previous sequencer left unanswered. Returns false if there is none.
    #[inline]
    fn fill_with_unanswered(&mut self, lane: &mut LaneReader) -> bool {
        let Some(raw) = lane.unanswered().pop_front() else {
            return false;
        };
        // Even a header that has since been overwritten needs an entry, or its slot is never freed.
        // A close of no session gets an entry and has no other effect.
        let substitute = IncomingLaneHeader::Close {
            source: LaneHeaderPosition {
                lane: lane.id(),
                position: raw.position,
            },
            session: SessionId::NONE,
        };
        self.following_header =
            Some(IncomingLaneHeader::decode(lane.id(), raw).unwrap_or(substitute));
        true
    }

    /// Gives the sink as many new headers as it has room for. Returns true if the sink took any.
    #[inline]
    fn deliver(&mut self, sink: &mut impl HeaderSink) -> bool {
        let mut worked = false;
        if !self.undelivered.is_empty() {
            if self.deferred.len() + self.undelivered.len() > MAX_DEFERRED {
                worked = self.deliver_deferred(sink);
            }
            // Offer no more batches than `deferred` has room for.
            let start = self.undelivered.start;
            let end = self
                .undelivered
                .end
                .min(start + MAX_DEFERRED - self.deferred.len());
            let taken =
                sink.batches_or_defer(&mut self.batches[start..end], &mut self.deferred, false);
            self.undelivered.start += taken;
            worked |= taken > 0;
        }
        if self.undelivered.is_empty() && self.following_header.is_some() {
            worked |= self.deliver_deferred(sink);
            if self.deferred.is_empty()
                && sink.has_room()
                && let Some(header) = self.following_header.take()
            {
                sink.header(header);
                worked = true;
            }
        }
        worked
    }

    /// Offers the deferred batches again. Returns true if any are still deferred afterwards.
    #[inline]
    fn retry_deferred(&mut self, sink: &mut impl HeaderSink) -> bool {
        if !self.deferred.is_empty() {
            std::mem::swap(&mut self.deferred, &mut self.retrying);
            let taken = sink.batches_or_defer(&mut self.retrying, &mut self.deferred, true);
            self.deferred.extend_from_slice(&self.retrying[taken..]);
            self.retrying.clear();
        }
        !self.deferred.is_empty()
    }

    /// Gives the deferred batches to the sink for good, so that the shard holds those that are
    /// still early. Returns true if the sink had room for any.
    #[inline]
    fn deliver_deferred(&mut self, sink: &mut impl HeaderSink) -> bool {
        if self.deferred.is_empty() {
            return false;
        }
        let taken = sink.batches(&self.deferred);
        self.deferred.drain(..taken);
        taken > 0
    }
}

/// What a [`ShardStage`] needs beside its shard and its output.
pub struct ShardStageDependencies {
    /// The shard's number.
    pub index: usize,
    /// The number of collectors that feed the shard.
    pub collectors: usize,
    pub hold_clock: BatchHoldClock,
    pub lanes: Box<[LanePayloadView]>,
    pub dead_owners: DeadLaneOwners,
    pub queries: rtrb::Consumer<Box<ShardQuery>>,
    /// In shadow mode, receives a copy of each of the shard's inputs.
    pub shadow: Option<Sender<ShadowShardInput>>,
    pub counter_block: AgentCounterWriter,
}

/// Runs a [`Shard`] in the pipeline, and does the I/O that the shard's pure decisions leave out: it
/// keeps the clocks, reads identities from payloads, answers queries and publishes counters.
pub struct ShardStage<O> {
    shard: Shard,
    out: O,
    /// The time of the current step on the clocks that the shard decides by.
    now: ShardTime,
    /// The time of the current step on the monotonic clock, which never pauses.
    monotonic_now: MonotonicTime,
    age: RunningLogAge,
    /// An input for which the output ran out of room. It must be finished before any other input.
    unfinished: Option<(ShardInput, ShardTime)>,
    /// True if the shard's counters may have changed since they were last published.
    has_new_counts: bool,
    /// The latest sweep of each collector.
    sweeps: Box<[LanesDrainedReport]>,
    /// The latest dead owner of each lane.
    dead_lane_owners: Box<[DeadLaneOwnerState]>,
    deps: ShardStageDependencies,
}

/// Delays the end of a dead publisher's sessions until everything that it wrote has been drained.
#[derive(Clone, Copy, Default)]
struct DeadLaneOwnerState {
    /// The generation of the lane's latest owner that is known to be dead.
    generation: u32,
    /// The time at which the stage learned of the death. This is cleared once the lanes have been
    /// drained past that time and the shard has been told.
    noticed_at: Option<MonotonicTime>,
    /// An open or a resume from the lane's next owner, with its time of arrival. Handling it would
    /// end the dead owner's session, so it also waits until every lane has been drained that far.
    delayed_header: Option<(IncomingLaneHeader, MonotonicTime)>,
}

impl<O: ShardDecisionSink> HeaderSink for ShardStage<O> {
    fn begin_step(&mut self, now: ClockReading) {
        self.out.begin_step(now);
        self.monotonic_now = now.monotonic;
        self.now = ShardTime {
            hold_time: self.deps.hold_clock.at(now.monotonic),
            age: self.age.at(now.monotonic),
        };
        if let Some((input, time)) = &self.unfinished {
            self.has_new_counts = true;
            if self.shard.handle(input, *time, &mut self.out) {
                self.unfinished = None;
            }
        }
        while self.has_room()
            && let Ok(next) = self.deps.queries.peek()
            && next.after <= self.deps.hold_clock.drained()
            && let Ok(query) = self.deps.queries.pop()
        {
            self.answer_query(query);
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.out.room() > 0 && self.unfinished.is_none()
    }

    fn batches(&mut self, batches: &[BatchHeader]) -> usize {
        self.has_new_counts = true;
        if self.unfinished.is_some() {
            return 0;
        }
        let admitted = self.shard.admit(batches, self.now, &mut self.out);
        self.send_batches_to_shadow(&batches[..admitted]);
        admitted
    }

    fn batches_or_defer(
        &mut self,
        batches: &mut [BatchHeader],
        deferred: &mut Vec<BatchHeader>,
        were_deferred: bool,
    ) -> usize {
        self.has_new_counts = true;
        let mut taken = 0;
        while self.has_room() && taken < batches.len() {
            let end = batches.len().min(taken + self.out.room());
            let offered = &mut batches[taken..end];
            let (admitted, consumed) =
                self.shard
                    .admit_or_defer(offered, deferred, self.now, &mut self.out);
            if were_deferred {
                self.shard.count_out_of_order(admitted.len());
            }
            self.send_batches_to_shadow(admitted);
            taken += consumed;
            // Pass only the batch at which the shard stopped to the slow path. Its order level
            // never holds batches, whereas a later batch might be held ahead of the deferred
            // batches.
            if taken < end {
                taken += self.batches(&batches[taken..=taken]);
            }
        }
        taken
    }

    #[inline]
    fn take_from_lane(
        &mut self,
        lane: &mut LaneReader,
        limit: usize,
        deferred: &mut Vec<BatchHeader>,
    ) -> usize {
        if self.unfinished.is_some() {
            return 0;
        }
        let Some(writer) = self.out.as_goi_writer() else {
            return 0;
        };
        let deferred_before = deferred.len();
        let filter = self.shard.in_order_filter(self.now);
        let taken = if self.deps.shadow.is_some() {
            let mut admitted = Vec::new();
            let taken =
                writer.order_in_one_pass(lane, limit, filter, deferred, |it| admitted.push(it));
            self.send_batches_to_shadow(&admitted);
            taken
        } else {
            writer.order_in_one_pass(lane, limit, filter, deferred, |_| {})
        };
        let admitted = taken - (deferred.len() - deferred_before);
        self.deps
            .counter_block
            .publish_counter(self.shard.count_admitted(admitted), Counter::Admitted);
        taken
    }

    fn header(&mut self, header: IncomingLaneHeader) {
        if let Some(lane) = self.shard.displaced_lane(&header) {
            let delayed = &mut self.dead_lane_owners[lane.index()].delayed_header;
            if delayed.is_none() {
                *delayed = Some((header, self.monotonic_now));
                return;
            }
        }
        self.handle_header(header);
    }

    fn lane_progress(&mut self, progress: LaneDrainProgress) {
        self.handle(ShardInput::LaneProgress(progress), self.now);
    }

    fn sweep_completed(&mut self, sweep: LanesDrainedReport) {
        self.sweeps[sweep.collector] = sweep;
        let earliest = self.sweeps.iter().map(|sweep| sweep.began).min();
        let drained = earliest.unwrap_or(sweep.began);
        if drained > self.deps.hold_clock.drained() {
            let is_blocked = self.sweeps.iter().any(|sweep| sweep.is_blocked);
            let hold_time = self
                .deps
                .hold_clock
                .advance(drained, self.monotonic_now, is_blocked);
            self.handle(
                ShardInput::Tick,
                ShardTime {
                    hold_time,
                    ..self.now
                },
            );
            self.handle_dead_owners();
        }
    }

    fn flush(&mut self) -> bool {
        if self.has_new_counts {
            self.has_new_counts = false;
            self.deps
                .counter_block
                .publish_counters(self.shard.counters());
        }
        self.out.flush()
    }

    fn is_quiescent(&self) -> bool {
        let awaits_sweep = |owner: &DeadLaneOwnerState| {
            owner.noticed_at.is_some() || owner.delayed_header.is_some()
        };
        self.unfinished.is_none()
            && !self.out.has_waiting_decisions()
            && self.shard.holding_sessions().next().is_none()
            && !self.dead_lane_owners.iter().any(awaits_sweep)
    }
}

impl<O: ShardDecisionSink> ShardStage<O> {
    /// `age` is the log's age at the start of the term.
    pub fn new(shard: Shard, out: O, age: LogAge, mut deps: ShardStageDependencies) -> Self {
        deps.counter_block.assign_to_shard(deps.index);
        let sweeps = (0..deps.collectors).map(|collector| LanesDrainedReport {
            collector,
            began: MonotonicTime(0),
            is_blocked: false,
        });
        Self {
            shard,
            out,
            now: ShardTime {
                hold_time: MonotonicTime(0),
                age,
            },
            monotonic_now: MonotonicTime(0),
            age: RunningLogAge::new(age),
            unfinished: None,
            has_new_counts: false,
            sweeps: sweeps.collect(),
            dead_lane_owners: vec![DeadLaneOwnerState::default(); deps.lanes.len()].into(),
            deps,
        }
    }

    fn handle(&mut self, input: ShardInput, now: ShardTime) {
        self.has_new_counts = true;
        if !self.shard.handle(&input, now, &mut self.out) {
            self.unfinished = Some((input, now));
        }
        self.send_to_shadow(input, now);
    }

    fn handle_header(&mut self, header: IncomingLaneHeader) {
        let identity = self.read_identity(&header);
        self.handle(ShardInput::Header(header, identity), self.now);
    }

    /// Reads the client's identity from the payload of an open or a join, which are the only
    /// payloads that a shard needs. Returns `None` for other headers, and for a damaged payload.
    fn read_identity(&self, header: &IncomingLaneHeader) -> Option<ClientIdentity> {
        let (lane, payload) = header.identity_payload()?;
        let mut buffer = [0; BatchPayload::MAX_OVERHEAD];
        let bytes = buffer.get_mut(..payload.len as usize)?;
        self.deps.lanes[lane.index()]
            .copy(payload.offset, bytes)
            .ok()?;
        if !payload.crc_matches(bytes) {
            return None;
        }
        ClientIdentity::parse(bytes)
    }

    /// Ends the sessions of dead publishers, once everything that they wrote has been drained.
    fn handle_dead_owners(&mut self) {
        let drained = self.deps.hold_clock.drained();
        for index in 0..self.dead_lane_owners.len() {
            let lane = LaneId(index as u16);
            let has_room = self.has_room();
            let state = &mut self.dead_lane_owners[index];
            if let Some((header, arrived_at)) = state.delayed_header {
                if arrived_at < drained && has_room {
                    state.delayed_header = None;
                    self.handle_header(header);
                }
            } else if let Some(noticed_at) = state.noticed_at {
                if noticed_at < drained && has_room {
                    state.noticed_at = None;
                    let input = ShardInput::OwnerDied(lane, state.generation);
                    self.handle(input, self.now);
                }
            } else {
                let generation = self.deps.dead_owners.last_dead(lane);
                if generation != state.generation {
                    state.generation = generation;
                    state.noticed_at = Some(self.monotonic_now);
                }
            }
        }
    }

    /// Fills in a query's rows, without growing their vector, and passes the query on.
    fn answer_query(&mut self, mut query: Box<ShardQuery>) {
        let ShardQuery {
            kind,
            rows,
            next_page,
            ..
        } = &mut *query;
        match kind {
            ShardQueryKind::Ping => {}
            ShardQueryKind::ClientPage(from) => {
                let (page, next) = self.shard.client_page(*from, rows.capacity() as u32);
                rows.extend(page);
                *next_page = next;
            }
            ShardQueryKind::HoldingSessions => {
                rows.extend(self.shard.holding_sessions().take(rows.capacity()));
            }
            ShardQueryKind::Client {
                action,
                name,
                actor,
            } => {
                let matching = self.shard.clients_named(name).filter(|row| {
                    actor
                        .as_ref()
                        .is_none_or(|actor| actor == row.identity.actor())
                });
                rows.extend(matching.take(rows.capacity()));
                match (action, &rows[..]) {
                    (ClientAdminAction::Skip, [row]) => {
                        self.handle(ShardInput::SkipGap(row.session), self.now)
                    }
                    (ClientAdminAction::Delete, [row]) => {
                        self.handle(ShardInput::DeleteClient(row.session), self.now)
                    }
                    _ => {}
                }
            }
        }
        self.out.reply(query);
    }

    /// In shadow mode, copies an input to the checker. This happens before the step's commit, so
    /// the checker has an input before the log has the entries that result from it.
    fn send_to_shadow(&mut self, input: ShardInput, now: ShardTime) {
        if let Some(shadow) = &self.deps.shadow {
            let _ = shadow.send(ShadowShardInput {
                shard: self.deps.index,
                input,
                now,
                granted: self.shard.last_opened(),
                is_exact: self.shard.counters()[Counter::RangesExhausted] == 0,
            });
        }
    }

    #[inline]
    fn send_batches_to_shadow(&mut self, batches: &[BatchHeader]) {
        if self.deps.shadow.is_some() {
            for &batch in batches {
                self.send_to_shadow(
                    ShardInput::Header(IncomingLaneHeader::Batch(batch), None),
                    self.now,
                );
            }
        }
    }
}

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
    /// The number of entries to keep in reserve for one burst of a shard's outputs.
    pub max_burst: usize,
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
                self.waiting.push(Decision::Batch(batch));
            }
        }
    }

    fn entry(&mut self, entry: Entry) {
        if self.waiting.holds_back(entry.session()) {
            self.waiting.push(Decision::Entry(entry));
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
    /// The entries that can be written, beside the reserve for one burst of a shard's.
    #[inline]
    fn free_entries(&self) -> usize {
        self.slot.room().saturating_sub(self.deps.max_burst as u64) as usize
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
                (Decision::Reply(_), _) => {
                    if let Some(Decision::Reply(query)) = self.waiting.pop() {
                        self.send_reply(query);
                    }
                    None
                }
                (_, KeyLookup::Requested) => break,
                _ if !has_room => break,
                (&Decision::Entry(entry), _) => {
                    self.waiting.pop();
                    self.append_entry(entry);
                    None
                }
                (&Decision::Batch(batch), lookup) => self.append_waiting_batches(batch, lookup),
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
            Entry::StreamChanged(change) if change.kind.may_remove() => {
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
            self.waiting.push(Decision::Reply(query));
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
            waiting: WaitingDecisions::new(deps.max_burst, key_lookups),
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
    fn order_in_one_pass(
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
