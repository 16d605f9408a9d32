//! A shard with all that its decisions may not contain: clocks, payload reads, queries, counters.

use std::sync::mpsc::Sender;

use embarcadero_protocol::admin::ClientAction;
use embarcadero_protocol::{
    BatchHeader, BatchPayload, ClientIdentity, ClockReading, Counter, LaneHeader, LaneId, LogAge,
    MonotonicTime, PayloadRef, ShardTime,
};
use embarcadero_sequencer::{LaneProgress, Shard, ShardInput};
use embarcadero_shm::{CounterBlock, LaneView};

use super::query::{ShardQuery, ShardQueryKind};
use super::shadow::ObservedShardInput;
use super::{CompletedLaneSweep, DecisionSink, HeaderSink};
use crate::clock::{HoldClock, RunningAge};
use crate::liveness_monitor::DeadLaneOwners;

/// What a stage needs beside its shard and its outlet.
pub struct ShardStageDependencies {
    pub index: usize,
    pub collectors: usize,
    pub clock: HoldClock,
    pub lanes: Box<[LaneView]>,
    pub vacancies: DeadLaneOwners,
    pub queries: rtrb::Consumer<Box<ShardQuery>>,
    pub shadow: Option<Sender<ObservedShardInput>>,
    pub counters: CounterBlock,
}

/// The last dead owner of a lane that this stage has heard of.
#[derive(Clone, Copy, Default)]
struct DeadLaneOwner {
    generation: u32,
    /// When it heard, until the lanes have been drained past that and the shard has been told.
    heard_at: Option<MonotonicTime>,
    /// A later owner's open or resume, and when it came. It ends the dead owner's session, so it too
    /// waits until all that that owner wrote, in any lane, has been drained.
    heir: Option<(LaneHeader, MonotonicTime)>,
}

pub struct ShardStage<O> {
    shard: Shard,
    out: O,
    /// The time as the shard sees it, on the hold clock, and the real time.
    now: ShardTime,
    real: MonotonicTime,
    age: RunningAge,
    /// An input that ran out of room. It comes before any other.
    unfinished: Option<(ShardInput, ShardTime)>,
    changed: bool,
    /// The latest sweep of each collector.
    sweeps: Box<[(MonotonicTime, bool)]>,
    departures: Box<[DeadLaneOwner]>,
    fittings: ShardStageDependencies,
}

impl<O: DecisionSink> ShardStage<O> {
    pub fn new(shard: Shard, out: O, age: LogAge, mut fittings: ShardStageDependencies) -> Self {
        fittings.counters.assign_to_shard(fittings.index);
        Self {
            shard,
            out,
            now: ShardTime {
                hold_time: MonotonicTime(0),
                age,
            },
            real: MonotonicTime(0),
            age: RunningAge::new(age),
            unfinished: None,
            changed: false,
            sweeps: vec![(MonotonicTime(0), false); fittings.collectors].into(),
            departures: vec![DeadLaneOwner::default(); fittings.lanes.len()].into(),
            fittings,
        }
    }

    fn handle(&mut self, input: ShardInput, now: ShardTime) {
        self.changed = true;
        if !self.shard.handle(&input, now, &mut self.out) {
            self.unfinished = Some((input, now));
        }
        self.tell_shadow(input, now);
    }

    /// Before the step ends, so that the model has an input before the log has its entries.
    fn tell_shadow(&mut self, input: ShardInput, now: ShardTime) {
        if let Some(shadow) = &self.fittings.shadow {
            let exact = self.shard.counters()[Counter::RangesExhausted] == 0;
            let shard = self.fittings.index;
            let granted = self.shard.last_opened();
            let _ = shadow.send(ObservedShardInput {
                shard,
                input,
                now,
                granted,
                exact,
            });
        }
    }

    #[inline]
    fn tell_shadow_of(&mut self, batches: &[BatchHeader]) {
        if self.fittings.shadow.is_some() {
            for &batch in batches {
                self.tell_shadow(ShardInput::Header(LaneHeader::Batch(batch), None), self.now);
            }
        }
    }

    fn take(&mut self, header: LaneHeader) {
        let origin = header
            .identity_payload()
            .and_then(|(lane, payload)| self.origin(lane, payload));
        self.handle(ShardInput::Header(header, origin), self.now);
    }

    /// The only payload that a shard reads.
    fn origin(&self, lane: LaneId, payload: PayloadRef) -> Option<ClientIdentity> {
        let mut bytes = [0; BatchPayload::MAX_OVERHEAD];
        let bytes = bytes.get_mut(..payload.len as usize)?;
        self.fittings.lanes[lane.index()]
            .copy(payload.offset, bytes)
            .ok()?;
        ClientIdentity::parse(bytes).filter(|_| payload.crc_matches(bytes))
    }

    /// Ends the sessions of dead publishers, once all that they wrote has been drained.
    fn note_departures(&mut self) {
        for index in 0..self.departures.len() {
            let lane = LaneId(index as u16);
            let departure = self.departures[index];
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
                    self.departures[index] = DeadLaneOwner {
                        generation,
                        heard_at: Some(self.real),
                        heir: None,
                    };
                }
                Some(heard_at) if heard_at < self.fittings.clock.drained() && self.has_room() => {
                    self.departures[index].heard_at = None;
                    self.handle(ShardInput::OwnerDied(lane, departure.generation), self.now);
                }
                _ => {}
            }
        }
    }

    fn answer(&mut self, mut query: Box<ShardQuery>) {
        let ShardQuery {
            kind: ask,
            rows,
            next_page,
            ..
        } = &mut *query;
        match ask {
            ShardQueryKind::Ping => {}
            ShardQueryKind::ClientPage(from) => {
                let (page, next) = self.shard.client_page(*from, rows.capacity() as u32);
                rows.extend(page);
                *next_page = next;
            }
            ShardQueryKind::HoldingSessions => {
                rows.extend(self.shard.holding_sessions().take(rows.capacity()))
            }
            ShardQueryKind::Client {
                action,
                name,
                actor,
            } => {
                let named = self.shard.clients_named(name);
                let found =
                    named.filter(|row| actor.as_ref().is_none_or(|it| it == row.identity.actor()));
                rows.extend(found.take(rows.capacity()));
                match (action, &rows[..]) {
                    (ClientAction::Skip, [row]) => {
                        self.handle(ShardInput::SkipGap(row.session), self.now)
                    }
                    (ClientAction::Delete, [row]) => {
                        self.handle(ShardInput::DeleteClient(row.session), self.now)
                    }
                    _ => {}
                }
            }
        }
        self.out.reply(query);
    }
}

impl<O: DecisionSink> HeaderSink for ShardStage<O> {
    fn begin(&mut self, now: ClockReading) {
        self.out.begin(now);
        self.real = now.monotonic;
        self.now = ShardTime {
            hold_time: self.fittings.clock.at(now.monotonic),
            age: self.age.at(now.monotonic),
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

    fn batches(&mut self, batches: &[BatchHeader]) -> usize {
        self.changed = true;
        let admitted = match self.unfinished {
            None => self.shard.admit(batches, self.now, &mut self.out),
            Some(_) => 0,
        };
        self.tell_shadow_of(&batches[..admitted]);
        admitted
    }

    fn sift(
        &mut self,
        batches: &mut [BatchHeader],
        aside: &mut Vec<BatchHeader>,
        again: bool,
    ) -> usize {
        self.changed = true;
        let mut taken = 0;
        while self.has_room() && taken < batches.len() {
            let end = batches.len().min(taken + self.out.room());
            let (admitted, sifted) =
                self.shard
                    .admit_or_defer(&mut batches[taken..end], aside, self.now, &mut self.out);
            if again {
                self.shard.count_out_of_order(admitted.len());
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

    fn header(&mut self, header: LaneHeader) {
        match self
            .shard
            .displaced_lane(&header)
            .map(|lane| &mut self.departures[lane.index()].heir)
        {
            Some(heir @ None) => *heir = Some((header, self.real)),
            _ => self.take(header),
        }
    }

    fn mark(&mut self, mark: LaneProgress) {
        self.handle(ShardInput::LaneProgress(mark), self.now);
    }

    fn sweep(
        &mut self,
        CompletedLaneSweep {
            collector,
            began,
            blocked,
        }: CompletedLaneSweep,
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
            self.handle(
                ShardInput::Tick,
                ShardTime {
                    hold_time: tick,
                    ..self.now
                },
            );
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
