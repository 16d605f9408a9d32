//! Builds the agents that a topology names, and joins them.

use std::sync::mpsc;

use embarcadero_io::Shared;
use embarcadero_protocol::{Age, Error, Now, Result};
use embarcadero_sequencer::{Limits, Sessions, Shard, State};
use embarcadero_shm::{Bell, CounterBlock, LaneReader, Region, SeatView, Term};

use super::collector::Collector;
use super::links::{Router, ShardAgent, ToWriter, WriterAgent, link};
use super::query::{self, Desk, Office, Window};
use super::shadow::{Observed, Shadow};
use super::stage::{Fittings, Stage};
use super::writer::{self, Writer};
use super::{Agent, Intake, Outlet};
use crate::clock::HoldClock;
use crate::settings::{Shape, Values};
use crate::topology::{Role, Topology};
use crate::warden::Vacancies;

/// Items between two stages, beyond what one burst needs.
const LINK: usize = 4096;

/// The agents for one thread, and the bell that it parks on.
pub struct Crew {
    pub agents: Vec<Box<dyn Agent>>,
    pub bell: Bell,
}

impl Crew {
    #[inline]
    pub fn step(&mut self, now: Now) -> bool {
        self.agents
            .iter_mut()
            .fold(false, |worked, agent| agent.step(now) | worked)
    }
}

/// A sequencer that has started its term, and that nothing runs yet.
pub struct Pipeline {
    /// One for each of the topology's threads, and then the shadow's.
    pub crews: Vec<Crew>,
    pub office: Office,
}

pub struct Wiring<'a> {
    pub region: &'a Region,
    pub settings: &'a Values,
    pub topology: &'a Topology,
    pub vacancies: &'a Vacancies,
}

/// What is handed out as the agents are built.
struct Stock {
    seat: SeatView,
    limits: Limits,
    age: Age,
    /// The last shard's first.
    sessions: Vec<Sessions>,
    blocks: Vec<CounterBlock>,
    shadow: Option<mpsc::Sender<Observed>>,
    crews: Vec<Crew>,
    desk: Desk,
}

impl Stock {
    fn block(&mut self) -> CounterBlock {
        self.blocks
            .pop()
            .expect("a seat has a block for every agent that the settings allow")
    }
}

impl Wiring<'_> {
    /// Readies a state for a sequencer that allocates nothing. This takes long only the first time.
    pub fn prepare(state: &mut State, limits: Limits) -> Result<()> {
        state.fit(limits);
        state.ledger.reserve().map_err(|why| {
            Error::system("reserve address space for the streams and their keys")(why).with_help(
                "lower keys.max, streams.max or streams.max_members, or raise `ulimit -v`",
            )
        })
    }

    /// `state` is the fold of all that the term's seat has committed.
    pub fn build(&self, term: Term, mut state: State) -> Result<Pipeline> {
        let Term {
            writer,
            mut lanes,
            counters: mut blocks,
            seat,
        } = term;
        let Self {
            region,
            settings,
            topology,
            ..
        } = *self;
        let limits = settings.limits(region.geometry())?;
        Self::prepare(&mut state, limits)?;
        let (mut shadow, mut observer) = (None, None);
        if settings.shadow {
            let no_slot =
                || Error::invalid("shadow mode needs a reliable reader's slot, and none is free");
            let pin = region
                .claim_pin()
                .map_err(Error::from)?
                .ok_or_else(no_slot)?;
            let ((sender, inputs), block) = (mpsc::channel(), blocks.remove(0));
            let agent = Shadow::new(
                inputs,
                limits,
                &state,
                &mut lanes,
                (region, seat.clone()),
                pin,
                block,
            );
            (shadow, observer) = (
                Some(Crew {
                    agents: vec![Box::new(agent)],
                    bell: region.progress_bell(),
                }),
                Some(sender),
            );
        }
        let (replying, replies) = rtrb::RingBuffer::new(2 * query::QUEUE * topology.shards);
        let desk = Desk {
            shards: Vec::new(),
            replies,
            collectors: region.work_bell(),
            serial: 0,
        };
        let crews = topology.threads.iter().map(|thread| {
            // Clients ring the work bell: publishers for the collectors, readers for the writer.
            let only_shards = thread
                .roles
                .iter()
                .all(|role| matches!(role, Role::Shard(_)));
            Crew {
                agents: Vec::new(),
                bell: if only_shards {
                    Bell::private()
                } else {
                    region.work_bell()
                },
            }
        });
        let State {
            shards,
            ledger,
            clock,
            expired_keys,
            ..
        } = state;
        let sessions = shards.into_iter().rev().collect();
        let mut stock = Stock {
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
        let fittings = writer::Fittings {
            lanes: writer::LanePayloads(region.lane_ids().map(|lane| region.lane(lane)).collect()),
            burst: limits.burst(),
            counters: stock.block(),
            replies: replying,
            enquiries,
        };
        let mut writer = Writer::new(writer, ledger, clock, expired_keys, fittings);
        writer.start(settings.policy(region.geometry()));
        match topology.shape {
            Shape::Fused => {
                let stage = self.stage(&mut stock, Role::Fused, 0, writer);
                self.collector(&mut stock, Role::Fused, 0, lanes, stage);
            }
            Shape::Sharded => self.sharded(&mut stock, lanes, writer),
        }
        let window = Window {
            enquiries: enquiring,
            writer: region.work_bell(),
        };
        let Stock {
            seat,
            mut crews,
            desk,
            ..
        } = stock;
        crews.extend(shadow);
        let (desk, window) = (Shared::new(desk), Shared::new(window));
        Ok(Pipeline {
            crews,
            office: Office {
                desk,
                window,
                term: seat.term(),
                since: seat.committed(),
            },
        })
    }

    fn sharded(&self, stock: &mut Stock, mut lanes: Vec<LaneReader>, writer: Writer) {
        let Topology {
            collectors, shards, ..
        } = *self.topology;
        let mut inputs: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
        for index in 0..collectors {
            let role = Role::Collector(index);
            let links = inputs.iter_mut().enumerate().map(|(shard, inputs)| {
                let (sender, receiver) = link(
                    LINK,
                    self.bell(stock, role),
                    self.bell(stock, Role::Shard(shard)),
                );
                inputs.push(receiver);
                sender
            });
            let router = Router::new(links.collect());
            let lanes = lanes.extract_if(.., |lane| lane.id().index() % collectors == index);
            self.collector(stock, role, index, lanes.collect(), router);
        }
        let mut outputs = Vec::new();
        for (index, collectors) in inputs.into_iter().enumerate() {
            let (role, burst) = (Role::Shard(index), stock.limits.burst());
            let (link, receiver) = link(
                LINK + burst,
                self.bell(stock, role),
                self.bell(stock, Role::Writer),
            );
            outputs.push(receiver);
            let stage = self.stage(stock, role, index, ToWriter { link, burst });
            self.enlist(stock, role, ShardAgent::new(collectors, stage));
        }
        self.enlist(stock, Role::Writer, WriterAgent::new(outputs, writer));
    }

    fn collector(
        &self,
        stock: &mut Stock,
        role: Role,
        index: usize,
        lanes: Vec<LaneReader>,
        intake: impl Intake + 'static,
    ) {
        let (seat, vacancies) = (stock.seat.clone(), self.vacancies.clone());
        let collector = Collector::new(index, lanes, intake, seat, vacancies, stock.block());
        self.enlist(stock, role, collector);
    }

    fn stage<O: Outlet>(&self, stock: &mut Stock, role: Role, index: usize, out: O) -> Stage<O> {
        let (asking, queries) = rtrb::RingBuffer::new(query::QUEUE);
        stock.desk.shards.push((asking, self.bell(stock, role)));
        let fittings = Fittings {
            index,
            collectors: self.topology.collectors,
            clock: HoldClock::new(2 * self.settings.park()),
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
        Stage::new(Shard::new(sessions), out, stock.age, fittings)
    }

    fn bell(&self, stock: &Stock, role: Role) -> Bell {
        stock.crews[self.topology.thread_of(role)].bell.clone()
    }

    fn enlist(&self, stock: &mut Stock, role: Role, agent: impl Agent + 'static) {
        stock.crews[self.topology.thread_of(role)]
            .agents
            .push(Box::new(agent));
    }
}
