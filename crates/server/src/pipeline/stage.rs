//! A shard with all that its decisions may not contain: clocks, payload reads, queries, counters.

use std::sync::mpsc::Sender;

use embarcadero_protocol::admin::Action;
use embarcadero_protocol::{
    Age, Batch, Contents, Counter, Header, LaneId, Now, Origin, Payload, ShardTime, Tick,
};
use embarcadero_sequencer::{Input, Mark, Shard};
use embarcadero_shm::{CounterBlock, LaneView};

use super::query::{Ask, Query};
use super::shadow::Observed;
use super::{Intake, Outlet, Sweep};
use crate::clock::{HoldClock, RunningAge};
use crate::warden::Vacancies;

/// What a stage needs beside its shard and its outlet.
pub struct Fittings {
    pub index: usize,
    pub collectors: usize,
    pub clock: HoldClock,
    pub lanes: Box<[LaneView]>,
    pub vacancies: Vacancies,
    pub queries: rtrb::Consumer<Box<Query>>,
    pub shadow: Option<Sender<Observed>>,
    pub counters: CounterBlock,
}

/// The last dead owner of a lane that this stage has heard of.
#[derive(Clone, Copy, Default)]
struct Departure {
    generation: u32,
    /// When it heard, until the lanes have been drained past that and the shard has been told.
    heard_at: Option<Tick>,
    /// A later owner's open or resume, and when it came. It ends the dead owner's session, so it too
    /// waits until all that that owner wrote, in any lane, has been drained.
    heir: Option<(Header, Tick)>,
}

pub struct Stage<O> {
    shard: Shard,
    out: O,
    /// The time as the shard sees it, on the hold clock, and the real time.
    now: ShardTime,
    real: Tick,
    age: RunningAge,
    /// An input that ran out of room. It comes before any other.
    unfinished: Option<(Input, ShardTime)>,
    changed: bool,
    /// The latest sweep of each collector.
    sweeps: Box<[(Tick, bool)]>,
    departures: Box<[Departure]>,
    fittings: Fittings,
}

impl<O: Outlet> Stage<O> {
    pub fn new(shard: Shard, out: O, age: Age, mut fittings: Fittings) -> Self {
        fittings.counters.assign_to_shard(fittings.index);
        Self {
            shard,
            out,
            now: ShardTime { tick: Tick(0), age },
            real: Tick(0),
            age: RunningAge::new(age),
            unfinished: None,
            changed: false,
            sweeps: vec![(Tick(0), false); fittings.collectors].into(),
            departures: vec![Departure::default(); fittings.lanes.len()].into(),
            fittings,
        }
    }

    fn handle(&mut self, input: Input, now: ShardTime) {
        self.changed = true;
        if !self.shard.handle(&input, now, &mut self.out) {
            self.unfinished = Some((input, now));
        }
        self.tell_shadow(input, now);
    }

    /// Before the step ends, so that the model has an input before the log has its entries.
    fn tell_shadow(&mut self, input: Input, now: ShardTime) {
        if let Some(shadow) = &self.fittings.shadow {
            let exact = self.shard.counters()[Counter::RangesExhausted] == 0;
            let (shard, granted) = (self.fittings.index, self.shard.opened());
            let _ = shadow.send(Observed {
                shard,
                input,
                now,
                granted,
                exact,
            });
        }
    }

    #[inline]
    fn tell_shadow_of(&mut self, batches: &[Batch]) {
        if self.fittings.shadow.is_some() {
            for &batch in batches {
                self.tell_shadow(Input::Header(Header::Batch(batch), None), self.now);
            }
        }
    }

    fn take(&mut self, header: Header) {
        let origin = header
            .origin()
            .and_then(|(lane, payload)| self.origin(lane, payload));
        self.handle(Input::Header(header, origin), self.now);
    }

    /// The only payload that a shard reads.
    fn origin(&self, lane: LaneId, payload: Payload) -> Option<Origin> {
        let mut bytes = [0; Contents::MAX_OVERHEAD];
        let bytes = bytes.get_mut(..payload.len as usize)?;
        self.fittings.lanes[lane.index()]
            .copy(payload.at, bytes)
            .ok()?;
        Origin::parse(bytes).filter(|_| payload.matches(bytes))
    }

    /// Ends the sessions of dead publishers, once all that they wrote has been drained.
    fn note_departures(&mut self) {
        for index in 0..self.departures.len() {
            let (lane, departure) = (LaneId(index as u16), self.departures[index]);
            let generation = self.fittings.vacancies.last_dead(lane);
            if let Some((header, came_at)) = departure.heir {
                if came_at < self.fittings.clock.drained() && self.has_room() {
                    self.departures[index].heir = None;
                    self.take(header);
                }
                continue;
            }
            match departure.heard_at {
                None if generation != departure.generation => {
                    self.departures[index] = Departure {
                        generation,
                        heard_at: Some(self.real),
                        heir: None,
                    };
                }
                Some(heard_at) if heard_at < self.fittings.clock.drained() && self.has_room() => {
                    self.departures[index].heard_at = None;
                    self.handle(Input::Vacated(lane, departure.generation), self.now);
                }
                _ => {}
            }
        }
    }

    fn answer(&mut self, mut query: Box<Query>) {
        let Query {
            ask,
            rows,
            next_page,
            ..
        } = &mut *query;
        match ask {
            Ask::Nothing => {}
            Ask::Page(from) => {
                let (page, next) = self.shard.page(*from, rows.capacity() as u32);
                rows.extend(page);
                *next_page = next;
            }
            Ask::Holding => rows.extend(self.shard.holding().take(rows.capacity())),
            Ask::Client {
                action,
                name,
                actor,
            } => {
                let named = self.shard.named(name);
                let found =
                    named.filter(|row| actor.as_ref().is_none_or(|it| it == row.origin.actor()));
                rows.extend(found.take(rows.capacity()));
                match (action, &rows[..]) {
                    (Action::Skip, [row]) => self.handle(Input::Skip(row.session), self.now),
                    (Action::Delete, [row]) => self.handle(Input::Delete(row.session), self.now),
                    _ => {}
                }
            }
        }
        self.out.reply(query);
    }
}

impl<O: Outlet> Intake for Stage<O> {
    fn begin(&mut self, now: Now) {
        self.out.begin(now);
        self.real = now.tick;
        self.now = ShardTime {
            tick: self.fittings.clock.at(now.tick),
            age: self.age.at(now.tick),
        };
        if let Some((input, then)) = &self.unfinished {
            self.changed = true;
            if self.shard.handle(input, *then, &mut self.out) {
                self.unfinished = None;
            }
        }
        while self.has_room()
            && self
                .fittings
                .queries
                .peek()
                .is_ok_and(|it| it.after <= self.fittings.clock.drained())
            && let Ok(query) = self.fittings.queries.pop()
        {
            self.answer(query);
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.out.room() > 0 && self.unfinished.is_none()
    }

    fn batches(&mut self, batches: &[Batch]) -> usize {
        self.changed = true;
        let admitted = match self.unfinished {
            None => self.shard.admit(batches, self.now, &mut self.out),
            Some(_) => 0,
        };
        self.tell_shadow_of(&batches[..admitted]);
        admitted
    }

    fn sift(&mut self, batches: &mut [Batch], aside: &mut Vec<Batch>, again: bool) -> usize {
        self.changed = true;
        let mut taken = 0;
        while self.has_room() && taken < batches.len() {
            let end = batches.len().min(taken + self.out.room());
            let (admitted, sifted) =
                self.shard
                    .sift(&mut batches[taken..end], aside, self.now, &mut self.out);
            if again {
                self.shard.count_early(admitted.len());
            }
            self.tell_shadow_of(admitted);
            taken += sifted;
            // Only the batch that stopped it, which is never held. None may be held ahead of those aside.
            if taken < end {
                taken += self.batches(&batches[taken..=taken]);
            }
        }
        taken
    }

    fn header(&mut self, header: Header) {
        match self
            .shard
            .displaces(&header)
            .map(|lane| &mut self.departures[lane.index()].heir)
        {
            Some(heir @ None) => *heir = Some((header, self.real)),
            _ => self.take(header),
        }
    }

    fn mark(&mut self, mark: Mark) {
        self.handle(Input::Mark(mark), self.now);
    }

    fn sweep(
        &mut self,
        Sweep {
            collector,
            began,
            blocked,
        }: Sweep,
    ) {
        self.sweeps[collector] = (began, blocked);
        let drained = self
            .sweeps
            .iter()
            .map(|sweep| sweep.0)
            .min()
            .unwrap_or(began);
        if drained > self.fittings.clock.drained() {
            let tick = self.fittings.clock.advance(
                drained,
                self.real,
                self.sweeps.iter().any(|sweep| sweep.1),
            );
            self.handle(Input::Tick, ShardTime { tick, ..self.now });
            self.note_departures();
        }
    }

    fn finish(&mut self) -> bool {
        if std::mem::take(&mut self.changed) {
            self.fittings
                .counters
                .publish_counters(self.shard.counters());
        }
        self.out.finish()
    }
}
