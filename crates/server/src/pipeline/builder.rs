//! Builds the agents that a topology names, and joins them.

use std::sync::mpsc;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ClockReading, Error, LogAge, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState, SessionTable, Shard};
use embarcadero_shm::{
    CounterBlock, Doorbell, LaneReader, MemberSlotView, Region, SequencerHandles,
};

use super::collector::Collector;
use super::goi_writer::{self, GoiWriter};
use super::query::{self, PipelineQueryClients, ShardQueryClient, StreamTableQueryClient};
use super::shadow::{ObservedShardInput, ShadowChecker};
use super::shard_stage::{ShardStage, ShardStageDependencies};
use super::sharded::{GoiWriterAgent, GoiWriterSender, ShardAgent, ShardRouter, link};
use super::{Agent, DecisionSink, HeaderSink};
use crate::clock::HoldClock;
use crate::liveness_monitor::DeadLaneOwners;
use crate::settings::{ResolvedSettings, TopologyShape};
use crate::topology::{PipelineStage, Topology};

/// Items between two stages, beyond what one burst needs.
const LINK: usize = 4096;

/// The agents for one thread, and the bell that it parks on.
pub struct AgentGroup {
    pub agents: Vec<Box<dyn Agent>>,
    pub doorbell: Doorbell,
}

impl AgentGroup {
    #[inline]
    pub fn step(&mut self, now: ClockReading) -> bool {
        self.agents
            .iter_mut()
            .fold(false, |worked, agent| agent.step(now) | worked)
    }
}

/// A sequencer that has started its term, and that nothing runs yet.
pub struct Pipeline {
    /// One for each of the topology's threads, and then the shadow's.
    pub agent_groups: Vec<AgentGroup>,
    pub queries: PipelineQueryClients,
}

pub struct PipelineBuilder<'a> {
    pub region: &'a Region,
    pub settings: &'a ResolvedSettings,
    pub topology: &'a Topology,
    pub vacancies: &'a DeadLaneOwners,
}

/// What is handed out as the agents are built.
struct PipelineResources {
    seat: MemberSlotView,
    limits: SequencerLimits,
    age: LogAge,
    /// The last shard's first.
    sessions: Vec<SessionTable>,
    blocks: Vec<CounterBlock>,
    shadow: Option<mpsc::Sender<ObservedShardInput>>,
    crews: Vec<AgentGroup>,
    desk: ShardQueryClient,
}

impl PipelineResources {
    fn block(&mut self) -> CounterBlock {
        self.blocks
            .pop()
            .expect("a seat has a block for every agent that the settings allow")
    }
}

impl PipelineBuilder<'_> {
    /// Readies a state for a sequencer that allocates nothing. This takes long only the first time.
    pub fn prepare(state: &mut SequencerState, limits: SequencerLimits) -> Result<()> {
        state.set_limits(limits);
        state.rules.reserve().map_err(|why| {
            Error::system("reserve address space for the streams and their keys")(why).with_help(
                "lower keys.max, streams.max or streams.max_members, or raise `ulimit -v`",
            )
        })
    }

    /// `state` is the fold of all that the term's seat has committed.
    pub fn build(&self, term: SequencerHandles, mut state: SequencerState) -> Result<Pipeline> {
        let SequencerHandles {
            writer,
            mut lanes,
            counters: mut blocks,
            slot: seat,
        } = term;
        let Self {
            region,
            settings,
            topology,
            ..
        } = *self;
        let limits = settings.limits(region.geometry())?;
        Self::prepare(&mut state, limits)?;
        let mut shadow = None;
        let mut observer = None;
        if settings.shadow {
            let no_slot =
                || Error::invalid("shadow mode needs a reliable reader's slot, and none is free");
            let pin = region
                .claim_pin()
                .map_err(Error::from)?
                .ok_or_else(no_slot)?;
            let ((sender, inputs), block) = (mpsc::channel(), blocks.remove(0));
            let agent = ShadowChecker::new(
                inputs,
                limits,
                &state,
                &mut lanes,
                (region, seat.clone()),
                pin,
                block,
            );
            shadow = Some(AgentGroup {
                agents: vec![Box::new(agent)],
                doorbell: region.progress_doorbell(),
            });
            observer = Some(sender);
        }
        let (replying, replies) = rtrb::RingBuffer::new(2 * query::QUEUE * topology.shards);
        let desk = ShardQueryClient {
            shards: Vec::new(),
            replies,
            collectors: region.work_doorbell(),
            serial: 0,
        };
        let crews = topology.threads.iter().map(|thread| {
            // Clients ring the work bell: publishers for the collectors, readers for the writer.
            let only_shards = thread
                .stages
                .iter()
                .all(|role| matches!(role, PipelineStage::Shard(_)));
            AgentGroup {
                agents: Vec::new(),
                doorbell: if only_shards {
                    Doorbell::private()
                } else {
                    region.work_doorbell()
                },
            }
        });
        let SequencerState {
            shards,
            rules: ledger,
            clock,
            expired_keys,
            ..
        } = state;
        let sessions = shards.into_iter().rev().collect();
        let mut stock = PipelineResources {
            seat,
            limits,
            age: clock.age,
            sessions,
            blocks,
            shadow: observer,
            crews: crews.collect(),
            desk,
        };
        let (enquiring, enquiries) = rtrb::RingBuffer::new(query::QUEUE);
        let fittings = goi_writer::GoiWriterDependencies {
            lanes: goi_writer::LanePayloads(
                region.lane_ids().map(|lane| region.lane(lane)).collect(),
            ),
            burst: limits.max_burst(),
            counters: stock.block(),
            replies: replying,
            enquiries,
        };
        let mut writer = GoiWriter::new(writer, ledger, clock, expired_keys, fittings);
        writer.start(settings.policy(region.geometry()));
        match topology.shape {
            TopologyShape::Fused => {
                let stage = self.stage(&mut stock, PipelineStage::Fused, 0, writer);
                self.collector(&mut stock, PipelineStage::Fused, 0, lanes, stage);
            }
            TopologyShape::Sharded => self.sharded(&mut stock, lanes, writer),
        }
        let window = StreamTableQueryClient {
            enquiries: enquiring,
            writer: region.work_doorbell(),
        };
        let PipelineResources {
            seat,
            mut crews,
            desk,
            ..
        } = stock;
        crews.extend(shadow);
        let desk = SharedMutex::new(desk);
        let window = SharedMutex::new(window);
        Ok(Pipeline {
            agent_groups: crews,
            queries: PipelineQueryClients {
                shards: desk,
                streams: window,
                term: seat.term(),
                inherited_through: seat.committed(),
            },
        })
    }

    fn sharded(
        &self,
        stock: &mut PipelineResources,
        mut lanes: Vec<LaneReader>,
        writer: GoiWriter,
    ) {
        let Topology {
            collectors, shards, ..
        } = *self.topology;
        let mut inputs: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
        for index in 0..collectors {
            let role = PipelineStage::Collector(index);
            let links = inputs.iter_mut().enumerate().map(|(shard, inputs)| {
                let (sender, receiver) = link(
                    LINK,
                    self.bell(stock, role),
                    self.bell(stock, PipelineStage::Shard(shard)),
                );
                inputs.push(receiver);
                sender
            });
            let router = ShardRouter::new(links.collect());
            let lanes = lanes.extract_if(.., |lane| lane.id().index() % collectors == index);
            self.collector(stock, role, index, lanes.collect(), router);
        }
        let mut outputs = Vec::new();
        for (index, collectors) in inputs.into_iter().enumerate() {
            let role = PipelineStage::Shard(index);
            let burst = stock.limits.max_burst();
            let (link, receiver) = link(
                LINK + burst,
                self.bell(stock, role),
                self.bell(stock, PipelineStage::Writer),
            );
            outputs.push(receiver);
            let stage = self.stage(stock, role, index, GoiWriterSender { link, burst });
            self.enlist(stock, role, ShardAgent::new(collectors, stage));
        }
        self.enlist(
            stock,
            PipelineStage::Writer,
            GoiWriterAgent::new(outputs, writer),
        );
    }

    fn collector(
        &self,
        stock: &mut PipelineResources,
        role: PipelineStage,
        index: usize,
        lanes: Vec<LaneReader>,
        intake: impl HeaderSink + 'static,
    ) {
        let seat = stock.seat.clone();
        let vacancies = self.vacancies.clone();
        let collector = Collector::new(index, lanes, intake, seat, vacancies, stock.block());
        self.enlist(stock, role, collector);
    }

    fn stage<O: DecisionSink>(
        &self,
        stock: &mut PipelineResources,
        role: PipelineStage,
        index: usize,
        out: O,
    ) -> ShardStage<O> {
        let (asking, queries) = rtrb::RingBuffer::new(query::QUEUE);
        stock.desk.shards.push((asking, self.bell(stock, role)));
        let fittings = ShardStageDependencies {
            index,
            collectors: self.topology.collectors,
            clock: HoldClock::new(2 * self.settings.park_timeout()),
            lanes: self
                .region
                .lane_ids()
                .map(|lane| self.region.lane(lane))
                .collect(),
            vacancies: self.vacancies.clone(),
            queries,
            shadow: stock.shadow.clone(),
            counters: stock.block(),
        };
        let sessions = stock
            .sessions
            .pop()
            .expect("the state has been dealt to as many shards");
        ShardStage::new(Shard::new(sessions), out, stock.age, fittings)
    }

    fn bell(&self, stock: &PipelineResources, role: PipelineStage) -> Doorbell {
        stock.crews[self.topology.thread_of(role)].doorbell.clone()
    }

    fn enlist(
        &self,
        stock: &mut PipelineResources,
        role: PipelineStage,
        agent: impl Agent + 'static,
    ) {
        stock.crews[self.topology.thread_of(role)]
            .agents
            .push(Box::new(agent));
    }
}
