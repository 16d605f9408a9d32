//! The sequencer's first stage, which takes headers out of the lanes.
//!
//! The [`Collector`] visits its lanes in turn and copies their headers into [`CollectedHeaders`].
//! That buffer hands them to a [`HeaderSink`], many batches at a time, so that each stage runs a
//! short loop. The sink is a shard's stage, or rings that lead to several.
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
use std::time::Duration;

use embarcadero_protocol::{
    BatchHeader, ClockReading, Counter, CounterValues, IncomingLaneHeader, LaneHeaderPosition,
    LatencyHistogram, MonotonicTime, SessionId,
};
use embarcadero_sequencer::LaneDrainProgress;
use embarcadero_shm::{AgentCounterWriter, LaneReader, LatencyKind, MemberSlotView};

use super::Agent;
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
    pub(super) collector: usize,
    /// The point in time.
    pub(super) began: MonotonicTime,
    /// True if the producer of one of the lanes cannot write. See
    /// [`Collector::is_any_lane_blocked`].
    pub(super) is_blocked: bool,
}

/// The agent that drains some of the lanes into a [`HeaderSink`].
pub struct Collector<S> {
    index: usize,
    lanes: Box<[CollectorLane]>,
    sink: S,
    buffer: CollectedHeaders,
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
            buffer: CollectedHeaders::new(),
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
    pub(super) fn poll(&mut self, reader: &LaneReader, now: MonotonicTime) -> Option<Duration> {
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
struct CollectedHeaders {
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

impl CollectedHeaders {
    pub(super) fn new() -> Self {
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
    pub(super) fn is_empty(&self) -> bool {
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
