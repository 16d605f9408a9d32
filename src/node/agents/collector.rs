//! The collector: it drains its lanes in turn, and says how far in time it has drained them.

use embarcadero_shm::{CounterBlock, LaneReader, SeatView};

use super::{Agent, Intake, Sweep};
use crate::node::warden::Vacancies;
use crate::protocol::{Counter, Counters, Header, Now, Tick};
use crate::sequencer::Mark;

/// The most headers taken from one lane before the next has its turn.
const DRAIN: usize = 256;

struct Lane {
    reader: LaneReader,
    /// The sweep under way is over, for this lane, at this position.
    sweep_until: u64,
    /// The position and quarantine that the shards were last told of.
    marked: (u64, bool),
}

pub struct Collector<I> {
    index: usize,
    lanes: Box<[Lane]>,
    intake: I,
    sweep_began: Tick,
    sweeping: bool,
    seat: SeatView,
    vacancies: Vacancies,
    counters: Counters,
    block: CounterBlock,
}

impl<I: Intake> Collector<I> {
    pub fn new(
        index: usize,
        lanes: Vec<LaneReader>,
        intake: I,
        seat: SeatView,
        vacancies: Vacancies,
        block: CounterBlock,
    ) -> Self {
        let lane = |reader| Lane { reader, sweep_until: 0, marked: (0, false) };
        let (lanes, counters) = (lanes.into_iter().map(lane).collect(), Counters::default());
        Self {
            index,
            lanes,
            intake,
            sweep_began: Tick(0),
            sweeping: false,
            seat,
            vacancies,
            counters,
            block,
        }
    }

    /// Whether a live producer has no room because of a reliable reader. What it cannot write may be
    /// the very batch that a session is waiting for.
    fn is_blocked(&self) -> bool {
        let unreleased = self.seat.released() + 1..=self.seat.committed();
        self.lanes.iter().any(|Lane { reader, .. }| {
            let (waits_for, owner) = reader.waits_for();
            unreleased.contains(&waits_for) && self.vacancies.last_dead(reader.id()) != owner
        })
    }
}

#[inline(never)]
fn drain(reader: &mut LaneReader, intake: &mut impl Intake) -> bool {
    let (id, mut taken) = (reader.id(), 0);
    while taken < DRAIN
        && intake.has_room()
        && let Some(header) = reader.take(|slot| Header::decode(id, slot))
    {
        intake.header(header);
        taken += 1;
    }
    taken > 0
}

impl<I: Intake> Agent for Collector<I> {
    fn step(&mut self, now: Now) -> bool {
        self.intake.begin(now);
        let begins = !self.sweeping && now.tick.since(self.sweep_began) >= Tick::EPOCH;
        if begins {
            (self.sweeping, self.sweep_began) = (true, now.tick);
        }
        let (mut worked, mut swept) = (false, self.sweeping);
        for Lane { reader, sweep_until, marked } in &mut self.lanes {
            let head = reader.refresh();
            if begins {
                *sweep_until = head;
            }
            if reader.backlog() > 0 {
                worked |= drain(reader, &mut self.intake);
            }
            let (position, quarantined) = (reader.position(), reader.is_quarantined());
            if quarantined {
                *sweep_until = position;
            }
            swept &= position >= *sweep_until;
            if *marked != (position, quarantined) && self.intake.has_room() {
                if quarantined && !marked.1 {
                    self.counters[Counter::Quarantines] += 1;
                    self.block.publish(self.counters.0);
                }
                *marked = (position, quarantined);
                let (lane, payload_end) = (reader.id(), reader.payload_end());
                self.intake.mark(Mark {
                    lane,
                    position: position as u32,
                    payload_end,
                    quarantined,
                });
            }
        }
        if swept && self.intake.has_room() {
            self.sweeping = false;
            let (collector, began, blocked) = (self.index, self.sweep_began, self.is_blocked());
            self.intake.sweep(Sweep { collector, began, blocked });
        }
        self.intake.finish() | worked
    }
}
