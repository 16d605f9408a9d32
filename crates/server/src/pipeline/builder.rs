//! Builds the pipeline's agents for a topology, connects them, and groups them by thread.

use std::sync::mpsc;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ClockReading, Error, LogAge, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState, SessionTable, Shard};
use embarcadero_shm::{
    AgentCounterWriter, Doorbell, LanePayloadView, LaneReader, MemberSlotView, Region,
    SequencerRegionHandles,
};

use super::Agent;
use super::collector::{Collector, HeaderSink};
use super::goi_writer::{GoiWriter, GoiWriterDependencies, ShardDecisionSink};
use super::key_lookup::KeyLookupAgent;
use super::lane_payloads::LanePayloadReader;
use super::query::{
    MAX_WAITING_QUERIES, PipelineQueryClients, ShardQueryClient, ShardQueryQueue,
    StreamTableQueryClient,
};
use super::shadow::{ShadowChecker, ShadowShardInput};
use super::shard_stage::{ShardStage, ShardStageDependencies};
use super::sharded::{GoiWriterAgent, GoiWriterSender, ShardAgent, ShardRouter, stage_ring};
use crate::clock::{BatchHoldClock, ServerClock};
use crate::liveness_monitor::DeadLaneOwners;
use crate::settings::{ParkTimeouts, ResolvedSettings, TopologyShape};
use crate::topology::{PipelineStage, SequencerTopology};

/// The capacity of a ring between two stages, beside the reserve for a shard's outputs for
/// one input.
const RING_CAPACITY: usize = 4096;
/// The most times that a spinning thread polls for input between two steps.
const POLLS_PER_STEP: u32 = 64;
/// The thread that looks keys up has no timers, and each request wakes it.
const KEY_LOOKUP_PARK_TIMEOUT: Duration = Duration::from_secs(10);

/// What one of a pipeline's threads is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThreadKind {
    /// One of the topology's threads.
    Ordering,
    Shadow,
    /// The only thread that may wait for the disk.
    KeyLookup,
}

/// The agents that one thread runs, and the doorbell on which that thread sleeps.
pub struct ThreadAgents {
    pub kind: ThreadKind,
    pub agents: Vec<Box<dyn Agent>>,
    pub doorbell: Doorbell,
}

impl ThreadAgents {
    /// Steps each agent once. Returns true if any of them did work.
    #[inline]
    pub fn step(&mut self, now: ClockReading) -> bool {
        let mut worked = false;
        for agent in &mut self.agents {
            worked |= agent.step(now);
        }
        worked
    }

    /// How long the thread may sleep if a step finds no work.
    pub fn park_timeout(&self, timeouts: ParkTimeouts) -> Duration {
        if self.kind == ThreadKind::KeyLookup {
            KEY_LOOKUP_PARK_TIMEOUT
        } else if self.agents.iter().all(|agent| agent.is_quiescent()) {
            timeouts.quiescent
        } else {
            timeouts.with_deadlines
        }
    }

    /// Spins until an agent has input, for a few microseconds at most, and then steps each agent.
    /// Reading the clock paces the spin, and gives a new batch an exact timestamp without delay.
    pub fn spin_and_step(&mut self, clock: &ServerClock) {
        let mut now = clock.now();
        for _ in 0..POLLS_PER_STEP {
            if self.agents.iter_mut().any(|agent| agent.has_input()) {
                break;
            }
            now = clock.now();
        }
        if !self.step(now) {
            std::hint::spin_loop();
        }
    }
}

/// The agents of a sequencer that has started its term. No thread runs them yet.
pub struct Pipeline {
    /// One group for each of the topology's threads, followed by the groups of other kinds.
    pub agent_groups: Vec<ThreadAgents>,
    pub queries: PipelineQueryClients,
}

/// Builds a [`Pipeline`] for one region.
pub struct PipelineBuilder<'a> {
    pub region: &'a Region,
    pub settings: &'a ResolvedSettings,
    pub topology: &'a SequencerTopology,
    pub dead_owners: &'a DeadLaneOwners,
}

/// A pipeline under construction: the resources that its agents still have to be given, and the
/// agents that have been built so far.
struct PartialPipeline {
    slot: MemberSlotView,
    limits: SequencerLimits,
    age: LogAge,
    /// The session tables of the shards that have not been built yet, in the order of the shards.
    session_tables: std::vec::IntoIter<SessionTable>,
    counter_blocks: Vec<AgentCounterWriter>,
    shadow: Option<mpsc::Sender<ShadowShardInput>>,
    agent_groups: Vec<ThreadAgents>,
    query_queues: Vec<ShardQueryQueue>,
}

impl PartialPipeline {
    fn take_counter_block(&mut self) -> AgentCounterWriter {
        self.counter_blocks
            .pop()
            .expect("a member slot has a counter block for every agent that the settings allow")
    }
}

impl PipelineBuilder<'_> {
    /// Reserves all the memory that `state` needs under `limits`, so that the running sequencer
    /// never allocates. Only the first call for a state takes long.
    pub fn prepare(state: &mut SequencerState, limits: SequencerLimits) -> Result<()> {
        state.set_limits(limits);
        state.rules.reserve().map_err(|cause| {
            Error::system("reserve address space for the streams and their keys")(cause).with_help(
                "lower keys.max, streams.max or streams.max_members, or raise `ulimit -v`",
            )
        })
    }

    /// Builds the agents and starts the term. `state` must be the result of applying every entry
    /// that is committed in the member slot of `handles`.
    pub fn build(
        &self,
        mut handles: SequencerRegionHandles,
        mut state: SequencerState,
    ) -> Result<Pipeline> {
        let limits = self.settings.limits(self.region.geometry())?;
        Self::prepare(&mut state, limits)?;

        state.rules.keys.begin_deciding();

        let mut shadow_sender = None;
        let mut other_groups = Vec::new();
        if self.settings.shadow {
            let (sender, inputs) = mpsc::channel();
            let checker = ShadowChecker::new(inputs, limits, &state, self.region, &mut handles)?;
            shadow_sender = Some(sender);
            other_groups.push(ThreadAgents {
                kind: ThreadKind::Shadow,
                agents: vec![Box::new(checker)],
                doorbell: self.region.progress_doorbell(),
            });
        }
        let mut key_lookups = None;
        if let Some(files) = state.rules.keys.files() {
            let doorbell = Doorbell::private();
            let (agent, client) =
                KeyLookupAgent::new(files.clone(), doorbell.clone(), self.region.work_doorbell());
            key_lookups = Some(client);
            other_groups.push(ThreadAgents {
                kind: ThreadKind::KeyLookup,
                agents: vec![Box::new(agent)],
                doorbell,
            });
        }
        let mut pipeline = PartialPipeline {
            slot: handles.slot,
            limits,
            age: state.clock.age,
            session_tables: state.shards.into_iter(),
            counter_blocks: handles.counters,
            shadow: shadow_sender,
            agent_groups: self.empty_agent_groups(),
            query_queues: Vec::new(),
        };

        let (reply_sender, replies) =
            rtrb::RingBuffer::new(2 * MAX_WAITING_QUERIES * self.topology.shards);
        let (stream_query_sender, stream_queries) = rtrb::RingBuffer::new(MAX_WAITING_QUERIES);
        let deps = GoiWriterDependencies {
            payloads: LanePayloadReader(self.lane_views()),
            max_outputs_per_input: limits.max_outputs_per_input(),
            counter_block: pipeline.take_counter_block(),
            shard_replies: reply_sender,
            stream_queries,
        };
        let leases = state.rules.leases.clone();
        let mut writer =
            GoiWriter::new(handles.writer, state.rules, state.clock, key_lookups, deps);
        writer.start(self.settings.policy(self.region.geometry()));
        match self.topology.shape {
            TopologyShape::Fused => {
                let shard = self.build_shard(&mut pipeline, PipelineStage::Fused, 0, writer);
                self.add_collector(&mut pipeline, PipelineStage::Fused, 0, handles.lanes, shard);
            }
            TopologyShape::Sharded => self.add_sharded_agents(&mut pipeline, handles.lanes, writer),
        }
        pipeline.agent_groups.extend(other_groups);

        let shard_client =
            ShardQueryClient::new(pipeline.query_queues, replies, self.region.work_doorbell());
        let stream_client = StreamTableQueryClient {
            queries: stream_query_sender,
            writer: self.region.work_doorbell(),
        };
        Ok(Pipeline {
            agent_groups: pipeline.agent_groups,
            queries: PipelineQueryClients {
                shards: SharedMutex::new(shard_client),
                streams: SharedMutex::new(stream_client),
                leases,
                term: pipeline.slot.term(),
                inherited_through: pipeline.slot.committed(),
            },
        })
    }

    /// One group without agents for each of the topology's threads.
    fn empty_agent_groups(&self) -> Vec<ThreadAgents> {
        let groups = self.topology.threads.iter().map(|thread| {
            // Publishers ring the region's work doorbell to wake the collectors, and readers ring
            // it to wake the GOI writer. Only other stages wake a shard.
            let has_only_shards = thread
                .stages
                .iter()
                .all(|stage| matches!(stage, PipelineStage::Shard(_)));
            let doorbell = if has_only_shards {
                Doorbell::private()
            } else {
                self.region.work_doorbell()
            };
            ThreadAgents {
                kind: ThreadKind::Ordering,
                agents: Vec::new(),
                doorbell,
            }
        });
        groups.collect()
    }

    fn add_sharded_agents(
        &self,
        pipeline: &mut PartialPipeline,
        mut lanes: Vec<LaneReader>,
        writer: GoiWriter,
    ) {
        let SequencerTopology {
            collectors, shards, ..
        } = *self.topology;
        let mut shard_inputs: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
        for index in 0..collectors {
            let stage = PipelineStage::Collector(index);
            let mut senders = Vec::new();
            for (shard, inputs) in shard_inputs.iter_mut().enumerate() {
                let (sender, receiver) = stage_ring(
                    RING_CAPACITY,
                    self.doorbell(pipeline, stage),
                    self.doorbell(pipeline, PipelineStage::Shard(shard)),
                );
                senders.push(sender);
                inputs.push(receiver);
            }
            let own_lanes = lanes
                .extract_if(.., |lane| lane.id().index() % collectors == index)
                .collect();
            self.add_collector(pipeline, stage, index, own_lanes, ShardRouter::new(senders));
        }

        let max_outputs_per_input = pipeline.limits.max_outputs_per_input();
        let mut writer_inputs = Vec::new();
        for (index, inputs) in shard_inputs.into_iter().enumerate() {
            let stage = PipelineStage::Shard(index);
            let (sender, receiver) = stage_ring(
                RING_CAPACITY + max_outputs_per_input,
                self.doorbell(pipeline, stage),
                self.doorbell(pipeline, PipelineStage::Writer),
            );
            writer_inputs.push(receiver);
            let shard = self.build_shard(
                pipeline,
                stage,
                index,
                GoiWriterSender {
                    sender,
                    max_outputs_per_input,
                },
            );
            self.add_agent(pipeline, stage, ShardAgent::new(inputs, shard));
        }
        self.add_agent(
            pipeline,
            PipelineStage::Writer,
            GoiWriterAgent::new(writer_inputs, writer),
        );
    }

    fn add_collector(
        &self,
        pipeline: &mut PartialPipeline,
        stage: PipelineStage,
        index: usize,
        lanes: Vec<LaneReader>,
        sink: impl HeaderSink + 'static,
    ) {
        let collector = Collector::new(
            index,
            lanes,
            sink,
            pipeline.slot.clone(),
            self.dead_owners.clone(),
            pipeline.take_counter_block(),
        );
        self.add_agent(pipeline, stage, collector);
    }

    /// Builds the next shard. Shards must be built in the order of their indexes.
    fn build_shard<O: ShardDecisionSink>(
        &self,
        pipeline: &mut PartialPipeline,
        stage: PipelineStage,
        index: usize,
        out: O,
    ) -> ShardStage<O> {
        let (ring, queries) = rtrb::RingBuffer::new(MAX_WAITING_QUERIES);
        let doorbell = self.doorbell(pipeline, stage);
        pipeline
            .query_queues
            .push(ShardQueryQueue { ring, doorbell });
        let deps = ShardStageDependencies {
            index,
            collectors: self.topology.collectors,
            hold_clock: BatchHoldClock::new(2 * self.settings.park_timeouts().with_deadlines),
            lanes: self.lane_views(),
            dead_owners: self.dead_owners.clone(),
            queries,
            shadow: pipeline.shadow.clone(),
            counter_block: pipeline.take_counter_block(),
        };
        let sessions = pipeline
            .session_tables
            .next()
            .expect("the state has a session table for every shard");
        ShardStage::new(Shard::new(sessions), out, pipeline.age, deps)
    }

    fn lane_views(&self) -> Box<[LanePayloadView]> {
        self.region
            .lane_ids()
            .map(|lane| self.region.lane(lane))
            .collect()
    }

    /// The doorbell of the thread that runs `stage`.
    fn doorbell(&self, pipeline: &PartialPipeline, stage: PipelineStage) -> Doorbell {
        pipeline.agent_groups[self.topology.thread_of(stage)]
            .doorbell
            .clone()
    }

    fn add_agent(
        &self,
        pipeline: &mut PartialPipeline,
        stage: PipelineStage,
        agent: impl Agent + 'static,
    ) {
        let group = &mut pipeline.agent_groups[self.topology.thread_of(stage)];
        group.agents.push(Box::new(agent));
    }
}
