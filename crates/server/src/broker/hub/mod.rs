//! A broker without its thread and its sockets: whose turn it is, and what the connections share.

mod upkeep;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_io::net::{FramedSocket, Readiness, Socket};
use embarcadero_io::{BlockingPool, HEALTH_CHECK_INTERVAL, SharedMutex};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::{MemberSlotState, Region};
use embarcadero_storage::local_log::LocalLog;

use super::berth::Berth;
use super::budget::{BudgetPermit, ResourceBudget};
use super::calls::Switchboard;
use super::complaints::Complaints;
use super::connection::{BrokerConnection, CHUNK, Next};
use super::gate::Gate;
use super::port::{Mail, Port};
use super::{BrokerLimits, ConnectionId, LARGE};

/// The most connections that have a turn in one step.
pub const ROUND: usize = 64;
/// Indexes of [`Connection::queued`] and [`BrokerCore::queues`].
const TURN: usize = 0;
const LANE: usize = 1;
const LOG: usize = 2;

/// Moves bytes between sockets and their channels.
pub trait SocketIo {
    /// Reads into each channel, up to the number of bytes that comes with it.
    fn receive(&mut self, channels: &mut dyn Iterator<Item = (&mut FramedSocket, usize)>) {
        channels.for_each(|(channel, len)| _ = channel.receive(len));
    }

    /// Writes each channel's backlog.
    fn send(&mut self, channels: &mut dyn Iterator<Item = &mut FramedSocket>) {
        channels.for_each(FramedSocket::flush);
    }

    /// A connection has been closed.
    fn forget(&mut self, _connection: ConnectionId) {}
}

/// Makes a call for each read and write.
pub struct UnbatchedSocketIo;

impl SocketIo for UnbatchedSocketIo {}

/// What the connections share.
pub struct BrokerContext {
    pub log: LocalLog,
    pub limits: BrokerLimits,
    pub berth: Option<Berth>,
    pub gate: Gate,
    pub calls: Switchboard,
    pub reads: BlockingPool,
    /// For large frames. Apart, since publishers may wait for a reader while they hold theirs.
    pub inbound: ResourceBudget,
    pub outbound: ResourceBudget,
    pub descriptors: ResourceBudget,
    pub now: MonotonicTime,
    pub is_stopping: bool,
}

/// Brings a connection up for a turn from another thread.
struct Alarm {
    connection: ConnectionId,
    woken: SharedMutex<Vec<ConnectionId>>,
    hub: Waker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.connection);
        self.hub.wake_by_ref();
    }
}

/// A whole broker that nothing runs yet. The simulator runs this as it is.
pub struct BrokerCore {
    pub(super) commons: BrokerContext,
    connections: BTreeMap<ConnectionId, Box<BrokerConnection>>,
    last_id: ConnectionId,
    /// The connections that wait for a turn, for room in the lane, and for the log to move.
    queues: [VecDeque<ConnectionId>; 3],
    round: Vec<(ConnectionId, Box<BrokerConnection>)>,
    woken: SharedMutex<Vec<ConnectionId>>,
    waker: Waker,
    /// Inboxes that idle connections have given up.
    spares: Vec<Vec<u8>>,
    mail: Vec<Mail>,
    stamp: u64,
    ticked_at: MonotonicTime,
    complaints: Complaints,
}

impl BrokerCore {
    /// With a `waker`, which ends its thread's wait, it has threads for what may block. Without, it does
    /// that work itself.
    pub fn new(log: &Log, limits: BrokerLimits, waker: Option<Waker>) -> Result<Self> {
        let (log, helper) = (log.local()?.clone(), |name, threads| {
            BlockingPool::start(name, threads * usize::from(waker.is_some()))
        });
        let commons = BrokerContext {
            berth: Berth::find(&log)?,
            gate: Gate::new(helper("emb-tokens", 1)?),
            calls: Switchboard::new(|name| helper(name, 2))?,
            reads: helper("emb-reads", 2)?,
            inbound: ResourceBudget::new(limits.large_frame_bytes),
            outbound: ResourceBudget::new(limits.large_frame_bytes),
            descriptors: ResourceBudget::new(usize::MAX / 2),
            now: log.clock.now(),
            is_stopping: false,
            log,
            limits,
        };
        let (connections, last_id, queues, round, spares, mail, stamp, complaints) =
            Default::default();
        let woken = SharedMutex::new(Vec::new());
        let waker = waker.unwrap_or_else(|| Waker::noop().clone());
        let ticked_at = commons.now;
        Ok(Self {
            commons,
            connections,
            last_id,
            queues,
            round,
            woken,
            waker,
            spares,
            mail,
            stamp,
            ticked_at,
            complaints,
        })
    }

    /// Why it cannot take another connection, if it cannot.
    pub(super) fn objection(&self) -> Option<Error> {
        let most = self.commons.limits.max_connections;
        let descriptors = &self.commons.descriptors;
        let (why, help) = match self.connections.len() >= most {
            true => (
                format!("the broker has {most} connections already"),
                "raise broker.max_connections",
            ),
            false if descriptors.has_room(1) => return None,
            false => (
                format!(
                    "the broker has used the {} file descriptors that it can spare",
                    descriptors.capacity()
                ),
                "raise its `ulimit -n`",
            ),
        };
        Some(Error::new(ErrorCode::TableFull, why).with_help(help))
    }

    /// The number that the next connection will have.
    pub(super) fn next_id(&self) -> ConnectionId {
        self.last_id + 1
    }

    /// Gives connections without a token another actor, which can be a member of private streams.
    /// This is for a simulator, whose brokers have no server to fetch tokens from.
    pub fn set_anonymous_actor(&mut self, actor: &'static str) {
        self.commons.gate.anonymous_actor = actor;
    }

    /// Takes a connection. News of its stream must be [`note`](Self::note)d from now on.
    pub fn add_connection(&mut self, stream: Box<dyn Socket>, peer: String) -> ConnectionId {
        self.last_id += 1;
        let id = self.last_id;
        let descriptor = self.commons.descriptors.try_acquire(1);
        let waker = Arc::new(Alarm {
            connection: id,
            woken: self.woken.clone(),
            hub: self.waker.clone(),
        })
        .into();
        self.connections.insert(
            id,
            Box::new(BrokerConnection::new(
                id,
                peer,
                FramedSocket::new(stream),
                waker,
                descriptor,
            )),
        );
        self.summon(id);
        id
    }

    /// Something has happened to a connection's stream.
    pub fn set_ready(&mut self, id: ConnectionId, news: Readiness) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.channel.set_ready(news);
            enqueue(&mut self.queues, TURN, id, connection);
        }
    }

    fn summon(&mut self, id: ConnectionId) {
        self.connections
            .get_mut(&id)
            .into_iter()
            .for_each(|it| enqueue(&mut self.queues, TURN, id, it));
    }

    pub(super) fn complain(&mut self, complaint: impl Display) {
        self.complaints.file(complaint, self.commons.now);
    }

    /// The region and its seat's stamp as last seen, if anything waits for that to change.
    pub(super) fn awaited(&self) -> Option<(&Region, u64)> {
        let berth = self.commons.berth.as_ref()?;
        let is_waiting = berth.port.as_ref().is_some_and(Port::is_busy)
            || self.queues[LANE..].iter().any(|it| !it.is_empty());
        is_waiting.then_some((&berth.region, self.stamp))
    }

    /// A pulse must come well before a publisher takes silence for a stall.
    fn tick_interval(&self) -> Duration {
        let resend_after = self
            .commons
            .berth
            .as_ref()
            .map_or(Duration::MAX, |berth| berth.policy.resend_after);
        (resend_after / 4).clamp(Duration::from_millis(1), HEALTH_CHECK_INTERVAL)
    }

    /// How long it can do without a step, if nothing happens.
    pub(super) fn slack(&self) -> Duration {
        if self.queues[TURN].is_empty() {
            (self.ticked_at + self.tick_interval()).since(self.commons.now)
        } else {
            Duration::ZERO
        }
    }

    /// Whether the sequencer has yet to answer something that a client has sent.
    pub(super) fn owes(&self) -> bool {
        self.connections
            .values()
            .any(|connection| connection.is_owed())
    }

    /// Does a bounded piece of work, and says whether there was any.
    pub fn step(&mut self, mover: &mut dyn SocketIo) -> bool {
        self.commons.now = self.commons.log.clock.now();
        for id in std::mem::take(&mut *self.woken.clone().lock()).into_iter() {
            self.summon(id);
        }
        self.deliver_news();
        let has_stopped = self
            .commons
            .berth
            .as_ref()
            .is_some_and(|it| it.seat.state() == MemberSlotState::Stopped);
        let has_new_tokens = self.commons.gate.update(&self.waker);
        if has_stopped
            || has_new_tokens
            || self.commons.now.since(self.ticked_at) >= self.tick_interval()
        {
            self.tick(has_new_tokens);
        }
        self.unblock();
        let worked = !self.queues[TURN].is_empty();
        self.play_round(mover);
        worked
    }

    fn deliver_news(&mut self) {
        let Some(berth) = &mut self.commons.berth else {
            return;
        };
        // In this order, a takeover in between changes the next stamp.
        let stamp = berth.seat.stamp();
        if !berth.seat.follow() & (std::mem::replace(&mut self.stamp, stamp) == stamp) {
            return;
        }
        if let Some(port) = &mut berth.port {
            port.collect(&mut self.mail);
            for letters in self.mail.chunk_by(|a, b| a.0 == b.0) {
                let Some(connection) = self.connections.get_mut(&letters[0].0) else {
                    continue;
                };
                for &(_, frame) in letters.iter() {
                    connection.hear(frame, port);
                }
                enqueue(&mut self.queues, TURN, letters[0].0, connection);
            }
            self.mail.clear();
        }
        while let Some(id) = self.queues[LOG].pop_front() {
            if let Some(connection) = self.connections.get_mut(&id) {
                connection.queued[LOG] = false;
                enqueue(&mut self.queues, TURN, id, connection);
            }
        }
    }

    /// Gives the lane's room to those who have waited for it longest.
    fn unblock(&mut self) {
        self.commons
            .port()
            .into_iter()
            .for_each(|port| port.is_full = false);
        while let Some(id) = self.queues[LANE].pop_front() {
            let Some(mut connection) = self.connections.remove(&id) else {
                continue;
            };
            let before = connection.served;
            self.serve(&mut connection);
            let is_stuck = connection.next == Next::Lane && connection.served == before;
            connection.queued[LANE] = is_stuck;
            if is_stuck {
                self.queues[LANE].push_front(id)
            } else {
                enqueue(&mut self.queues, TURN, id, &mut connection)
            }
            self.connections.insert(id, connection);
            if self.commons.port().is_some_and(|port| port.is_full) {
                break;
            }
        }
    }

    /// Reads for some connections, serves them, and writes for them.
    fn play_round(&mut self, mover: &mut dyn SocketIo) {
        let mut round = std::mem::take(&mut self.round);
        let count = self.queues[TURN].len().min(ROUND);
        round.extend(
            self.queues[TURN]
                .drain(..count)
                .filter_map(|id| self.connections.remove_entry(&id)),
        );
        mover.receive(&mut round.iter_mut().filter_map(|(_, connection)| {
            let len = Some(connection.appetite()).filter(|&len| len > 0)?;
            connection.channel.reuse_read_buffer(len, &mut self.spares);
            Some((&mut connection.channel, len))
        }));
        for (_, connection) in round.iter_mut() {
            self.serve(connection);
        }
        self.commons.port().into_iter().for_each(Port::publish);
        mover.send(
            &mut round
                .iter_mut()
                .map(|(_, connection)| &mut connection.channel),
        );
        for (id, mut connection) in round.drain(..) {
            connection.queued[TURN] = false;
            if connection.is_spent() {
                self.bury(connection);
                mover.forget(id);
                continue;
            }
            match connection.next {
                Next::Again => enqueue(&mut self.queues, TURN, id, &mut connection),
                Next::Room if connection.channel.unsent_bytes() == 0 => {
                    enqueue(&mut self.queues, TURN, id, &mut connection)
                }
                Next::Lane => enqueue(&mut self.queues, LANE, id, &mut connection),
                Next::Log => enqueue(&mut self.queues, LOG, id, &mut connection),
                // It has a turn at every tick while it waits.
                Next::Memory if !connection.is_reader() => self
                    .commons
                    .port()
                    .into_iter()
                    .for_each(Port::plead_congestion),
                Next::Room | Next::Event | Next::Memory => {}
            }
            let is_resting = matches!(connection.next, Next::Event | Next::Log);
            connection
                .channel
                .shrink_write_buffer(if is_resting { 4 << 10 } else { 4 * LARGE });
            if connection.next != Next::Again {
                let is_useful = |it: &Vec<u8>| {
                    (CHUNK..=LARGE + CHUNK).contains(&it.len()) && self.spares.len() < ROUND
                };
                self.spares
                    .extend(connection.channel.shrink_read_buffer().filter(is_useful));
            }
            self.connections.insert(id, connection);
        }
        self.round = round;
    }

    fn serve(&mut self, connection: &mut BrokerConnection) {
        connection.next = connection.serve(&mut self.commons).unwrap_or_else(|error| {
            self.commons.expel(connection, &error, &mut self.complaints);
            Next::Room
        });
    }

    fn bury(&mut self, mut connection: Box<BrokerConnection>) {
        let peer = &connection.peer;
        let failure = connection.channel.failure();
        match failure.filter(|_| !connection.is_closing()) {
            Some(failure) if failure.kind() == std::io::ErrorKind::InvalidData => {
                self.complain(format_args!("dropped {peer}: {failure}"))
            }
            Some(_) if !connection.channel.unread().is_empty() => {
                self.complain(format_args!("{peer} has hung up in the middle of a frame"))
            }
            _ => {}
        }
        connection.close(None, self.commons.port());
    }
}

impl BrokerContext {
    /// One for the journal's file.
    pub fn spare_descriptor(&self) -> Result<BudgetPermit> {
        let why = "the broker has no file descriptor to spare for another reader";
        self.descriptors
            .try_acquire(1)
            .ok_or_else(|| Error::new(ErrorCode::TableFull, why))
    }

    fn port(&mut self) -> Option<&mut Port> {
        self.berth.as_mut()?.port.as_mut()
    }

    fn expel(
        &mut self,
        connection: &mut BrokerConnection,
        error: &Error,
        complaints: &mut Complaints,
    ) {
        if !connection.is_closing() {
            complaints.file(
                format_args!("dropped {}: {}", connection.peer, error.message()),
                self.now,
            );
            connection.close(Some(error), self.port());
        }
    }
}

fn enqueue(
    queues: &mut [VecDeque<ConnectionId>; 3],
    queue: usize,
    id: ConnectionId,
    connection: &mut BrokerConnection,
) {
    if !std::mem::replace(&mut connection.queued[queue], true) {
        queues[queue].push_back(id);
    }
}
