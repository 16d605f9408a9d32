//! The collector: it drains its lanes in turn, and says how far in time it has drained them.

use std::time::Duration;

use embarcadero_protocol::{ClockReading, Counter, CounterValues, LatencyHistogram, MonotonicTime};
use embarcadero_sequencer::LaneProgress;
use embarcadero_shm::LatencyKind;
use embarcadero_shm::{CounterBlock, LaneReader, MemberSlotView};

use super::tray::{DRAIN, IngestBuffer};
use super::{Agent, CompletedLaneSweep, HeaderSink};
use crate::liveness_monitor::DeadLaneOwners;

/// How long a plea of congestion holds. A broker renews it at least four times as often.
const PLEA: Duration = Duration::from_millis(200);
/// The most times that one step goes round the lanes, for the sake of batches that are set aside.
const ROUNDS: usize = 4;

struct CollectorLane {
    reader: LaneReader,
    /// The sweep under way is over, for this lane, at this position.
    sweep_until: u64,
    /// The position and quarantine that the shards were last told of.
    marked: (u64, bool),
    /// Its owner's pleas of congestion as last seen, and until when the last of them holds.
    pleas: (u64, MonotonicTime),
    probe: CommitLatencyProbe,
    /// Nothing is to be done for it until its head moves, or a sweep begins.
    is_calm: bool,
}

/// Times the newest header of a lane, once an epoch at most, with the clock readings that steps make anyway.
#[derive(Default)]
struct CommitLatencyProbe {
    /// One past that header, until it has its verdict.
    until: Option<u64>,
    since: MonotonicTime,
}

impl CommitLatencyProbe {
    #[inline]
    fn look(&mut self, reader: &LaneReader, now: MonotonicTime) -> Option<Duration> {
        match self.until {
            None if reader.backlog() > 0 && now >= self.since + MonotonicTime::EPOCH => {
                *self = Self {
                    until: Some(reader.position() + reader.backlog()),
                    since: now,
                };
            }
            Some(_) if reader.is_quarantined() => self.until = None,
            Some(until) if reader.answered() >= until => {
                return self.until.take().map(|_| now.since(self.since));
            }
            _ => {}
        }
        None
    }
}

pub struct Collector<I> {
    index: usize,
    lanes: Box<[CollectorLane]>,
    intake: I,
    tray: IngestBuffer,
    sweep_began: MonotonicTime,
    sweeping: bool,
    swept: bool,
    /// Every lane is.
    is_calm: bool,
    /// A round ends with this lane. When room is short, the first lane to be served takes it all, so the next
    /// one goes first. When the log is quiet, nothing then comes between its header and the commit.
    last_served: usize,
    /// Batches stay aside for the next step, since the lanes have more that may come before them.
    carries_over: bool,
    seat: MemberSlotView,
    vacancies: DeadLaneOwners,
    counters: CounterValues,
    latencies: LatencyHistogram,
    block: CounterBlock,
}

impl<I: HeaderSink> Collector<I> {
    pub fn new(
        index: usize,
        lanes: Vec<LaneReader>,
        intake: I,
        seat: MemberSlotView,
        vacancies: DeadLaneOwners,
        block: CounterBlock,
    ) -> Self {
        let lane = |reader: LaneReader| CollectorLane {
            pleas: (reader.congestion_reports(), MonotonicTime(0)),
            reader,
            sweep_until: 0,
            marked: (0, false),
            probe: CommitLatencyProbe::default(),
            is_calm: false,
        };
        let lanes = lanes.into_iter().map(lane).collect();
        let counters = CounterValues::default();
        Self {
            index,
            lanes,
            intake,
            tray: IngestBuffer::default(),
            sweep_began: MonotonicTime(0),
            sweeping: false,
            swept: false,
            is_calm: false,
            last_served: 0,
            carries_over: false,
            seat,
            vacancies,
            counters,
            latencies: LatencyHistogram::default(),
            block,
        }
    }

    /// Takes each lane's share, and says whether the intake took anything.
    fn drain(&mut self, now: MonotonicTime) -> bool {
        let mut worked = false;
        let last = self.last_served;
        for index in (last + 1..self.lanes.len()).chain(0..self.lanes.len().min(last + 1)) {
            let CollectorLane {
                reader,
                probe,
                is_calm,
                ..
            } = &mut self.lanes[index];
            if index == last {
                reader.prefetch_next();
            }
            if *is_calm && !reader.has_moved() {
                continue;
            }
            *is_calm = false;
            self.is_calm = false;
            reader.refresh();
            if let Some(time) = probe.look(reader, now) {
                self.block
                    .record_latency(&mut self.latencies, time, LatencyKind::Commit);
            }
            for _ in 0..DRAIN {
                if !(self.tray.can_fill() && self.tray.fill_with_leftover(reader)) {
                    break;
                }
                self.last_served = index;
                worked |= self.tray.serve(&mut self.intake);
            }
            let share = if reader.unanswered().is_empty() {
                DRAIN as u64
            } else {
                0
            };
            let until = reader.position() + share;
            while reader.backlog() > 0 && reader.position() < until && self.tray.can_fill() {
                self.last_served = index;
                self.tray
                    .fill_from(reader, (until - reader.position()) as usize);
                worked |= self.tray.serve(&mut self.intake);
            }
        }
        worked
    }

    /// Tells the intake how far each lane has been drained, and notes whether the sweep is through.
    fn mark(&mut self) {
        self.swept = self.sweeping;
        self.is_calm = true;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_calm) {
            let CollectorLane {
                reader,
                sweep_until,
                marked,
                probe,
                is_calm,
                ..
            } = lane;
            if !reader.unanswered().is_empty() {
                self.swept = false;
                self.is_calm = false;
                continue;
            }
            let position = reader.position();
            let quarantined = reader.is_quarantined();
            if quarantined {
                *sweep_until = position;
            }
            self.swept &= position >= *sweep_until;
            if *marked != (position, quarantined) && self.tray.is_empty() && self.intake.has_room()
            {
                if quarantined && !marked.1 {
                    self.counters[Counter::Quarantines] += 1;
                    self.block.publish_counters(&self.counters);
                }
                *marked = (position, quarantined);
                let lane = reader.id();
                let payload_end = reader.payload_end();
                self.intake.mark(LaneProgress {
                    lane,
                    position: position as u32,
                    payload_end,
                    quarantined,
                });
            }
            *is_calm = *marked == (position + reader.backlog(), false) && probe.until.is_none();
            self.is_calm &= *is_calm;
        }
    }

    fn end_sweep(&mut self) {
        if self.swept && self.tray.is_empty() && self.intake.has_room() {
            self.sweeping = false;
            self.swept = false;
            let collector = self.index;
            let began = self.sweep_began;
            let blocked = self.is_blocked();
            self.intake.sweep(CompletedLaneSweep {
                collector,
                began,
                blocked,
            });
        }
    }

    /// Whether a live producer has no room because of the journal or a reliable reader, or is congested.
    /// What it cannot write may be the very batch that a session is waiting for.
    fn is_blocked(&mut self) -> bool {
        let unreleased = self.seat.released() + 1..=self.seat.committed();
        let mut is_blocked = false;
        for CollectorLane { reader, pleas, .. } in &mut self.lanes {
            let (waits_for, owner) = reader.waits_for();
            if reader.congestion_reports() != pleas.0 {
                *pleas = (reader.congestion_reports(), self.sweep_began + PLEA);
            }
            is_blocked |= self.sweep_began < pleas.1 && !reader.is_quarantined()
                || unreleased.contains(&waits_for)
                    && self.vacancies.last_dead(reader.id()) != owner;
        }
        is_blocked
    }
}

impl<I: HeaderSink> Agent for Collector<I> {
    fn step(&mut self, now: ClockReading) -> bool {
        self.intake.begin(now);
        let mut worked = !self.carries_over && self.tray.settle(&mut self.intake);
        worked |= self.tray.serve(&mut self.intake);
        // Now as well as after draining, which under overload leaves no room for it.
        self.end_sweep();
        if !self.sweeping && now.monotonic.since(self.sweep_began) >= MonotonicTime::EPOCH {
            self.sweeping = true;
            self.sweep_began = now.monotonic;
            self.is_calm = false;
            for lane in &mut self.lanes {
                lane.sweep_until = lane.reader.refresh();
                lane.is_calm = false;
            }
        }
        for _ in 0..ROUNDS {
            let found = self.drain(now.monotonic);
            worked |= found;
            self.carries_over = self.tray.retry(&mut self.intake) && found;
            if !self.carries_over {
                break;
            }
        }
        // A sweep cannot end, nor a lane be marked, with any aside.
        self.carries_over &= !self.swept;
        worked |= !self.carries_over && self.tray.settle(&mut self.intake);
        // What has been taken does not wait for the housekeeping.
        worked |= self.intake.finish();
        if self.is_calm && !self.swept {
            return worked;
        }
        self.mark();
        self.end_sweep();
        self.intake.finish() | worked
    }
}
