//! The sequencer's second stage, which does the region's I/O around one [`Shard`].
//!
//! [`Shard::admit_or_defer`] or [`Shard::admit`] makes the ordering decision. The stage passes the
//! decision to a [`ShardDecisionSink`], which is the GOI writer or a ring that leads there.

use std::sync::mpsc::Sender;

use embarcadero_protocol::admin::ClientAdminAction;
use embarcadero_protocol::{
    BatchHeader, BatchPayload, ClientIdentity, ClockReading, Counter, IncomingLaneHeader, LaneId,
    LogAge, MonotonicTime, ShardTime,
};
use embarcadero_sequencer::{LaneDrainProgress, Shard, ShardInput};
use embarcadero_shm::{AgentCounterWriter, LanePayloadView, LaneReader};

use super::collector::{HeaderSink, LanesDrainedReport};
use super::goi_writer::ShardDecisionSink;
use super::query::{ShardQuery, ShardQueryKind};
use super::shadow::ShadowShardInput;
use crate::clock::{BatchHoldClock, RunningLogAge};
use crate::liveness_monitor::DeadLaneOwners;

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
