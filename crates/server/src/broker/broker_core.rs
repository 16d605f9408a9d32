//! The broker's scheduler: it decides which connections are served, and moves their bytes.
//!
//! Each [`BrokerCore::step`] hands the sequencer's verdicts to their connections, and then runs one
//! round over the connections that are ready:
//!
//! 1. read from their sockets;
//! 2. call [`BrokerConnection::serve`] on each, which puts batches into the lane and frames for
//!    readers into write buffers;
//! 3. publish the lane's new headers to the sequencer;
//! 4. write to their sockets;
//! 5. queue each connection for whatever it now waits for.
//!
//! Readers have a round of their own, which comes second and is short. So an acknowledgement never
//! waits for many deliveries, and a reader that waits longer for its turn gets more in one write.
//!
//! In phase 2, a publisher's large payload is read from its socket straight into the lane. The core
//! has no thread, and all of its socket I/O goes through traits, so the simulator runs it
//! unchanged.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_io::net::{FramedSocket, Socket, SocketReadiness};
use embarcadero_io::{HEALTH_CHECK_INTERVAL, SharedMutex};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::MemberSlotState;
use embarcadero_storage::read::DispatcherEnvironment;

use super::attachment::BrokerRegionAttachment;
use super::auth::unauthenticated;
use super::budget::ResourceBudget;
use super::connection::{BrokerConnection, PULSE_INTERVAL, READ_BYTES};
use super::context::{BrokerContext, ConnectionWaitReason};
use super::gateway::PeerGateway;
use super::kafka::KafkaListener;
use super::publishing::{FrameForConnection, LaneMux};
use super::rate_limited_log::RateLimitedLog;
use super::stats::{BrokerStats, BrokerStatsProbe};
use super::{BrokerLimits, ConnectionId, ELECTION_GRACE, LARGE_FRAME_BYTES, ROUND_CONNECTIONS};

/// The largest empty write buffer that an idle connection keeps, and that a busy one keeps.
const IDLE_WRITE_BUFFER_BYTES: usize = 4 << 10;
const BUSY_WRITE_BUFFER_BYTES: usize = 4 * LARGE_FRAME_BYTES;

/// The most readers' connections that are served, or sent a pulse, in one step.
const ROUND_READERS: usize = 8;
/// With many readers' connections, the pulses get rarer so that each adds this much to the
/// interval. A client hangs up after 2 s of silence, which bounds the interval.
const PULSE_INTERVAL_PER_READER: Duration = Duration::from_micros(400);
/// With a tick added, this stays below the 2 s of silence after which a client hangs up.
const MAX_PULSE_INTERVAL: Duration = Duration::from_millis(1800);
const TAIL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The interval while a hello waits for the next region of a cluster's member.
const FAILOVER_TICK_INTERVAL: Duration = Duration::from_millis(1);
/// The longest interval at a Kafka listener, whose ticks end the waits of fetches.
const KAFKA_TICK_INTERVAL: Duration = Duration::from_millis(20);
/// A full broker takes this many more connections, so that clients cannot keep the members apart.
const CONNECTIONS_FOR_MEMBERS: usize = 64;
/// Added to a connection's id, this is the poller's token for the connection's upstream socket.
pub(super) const UPSTREAM_TOKEN: u64 = 1 << 59;

/// Why an id in [`WaitQueues::ticked`] has its connection.
const OPEN: &str = "`drop_connection` takes a connection out of the ticks";

/// A connection, with the core's record of what it waits for.
struct ScheduledConnection {
    connection: BrokerConnection,
    /// Whether the connection's id is in each of the [`WaitQueues`].
    in_ready: bool,
    in_lane_space: bool,
    in_new_entries: bool,
    in_pulses: bool,
    in_ticked: bool,
    is_upstream_watched: bool,
}

/// The connections that wait, oldest first. A queue, but not `ticked`, can hold the id of a
/// connection that has since been closed.
#[derive(Default)]
struct WaitQueues {
    ready: VecDeque<ConnectionId>,
    ready_readers: VecDeque<ConnectionId>,
    lane_space: VecDeque<ConnectionId>,
    new_entries: VecDeque<ConnectionId>,
    /// Every reader's connection, with the value of `ticked_for` at its last pulse.
    pulses: VecDeque<(ConnectionId, Duration)>,
    /// The connections that [need ticks](BrokerConnection::needs_ticks).
    ticked: BTreeSet<ConnectionId>,
}

impl WaitQueues {
    fn push_ready(&mut self, scheduled: &mut ScheduledConnection) {
        if std::mem::replace(&mut scheduled.in_ready, true) {
            return;
        }
        if scheduled.connection.is_reading() {
            self.ready_readers.push_back(scheduled.connection.id);
        } else {
            self.ready.push_back(scheduled.connection.id);
        }
    }

    fn push_lane_space(&mut self, scheduled: &mut ScheduledConnection) {
        if !std::mem::replace(&mut scheduled.in_lane_space, true) {
            self.lane_space.push_back(scheduled.connection.id);
        }
    }

    fn push_new_entries(&mut self, scheduled: &mut ScheduledConnection) {
        if !std::mem::replace(&mut scheduled.in_new_entries, true) {
            self.new_entries.push_back(scheduled.connection.id);
        }
    }
}

/// Schedules one connection from another thread, when a blocking job for that connection ends.
struct ConnectionWaker {
    id: ConnectionId,
    woken: SharedMutex<Vec<ConnectionId>>,
    thread_waker: Waker,
}

impl Wake for ConnectionWaker {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.id);
        self.thread_waker.wake_by_ref();
    }
}

/// The log of the region that a broker has just left, and the broker's `ticked_for` then.
struct LeftRegion {
    log: u128,
    at: Duration,
}

/// A whole broker apart from its thread, its listener and its poller.
pub struct BrokerCore {
    context: BrokerContext,
    connections: BTreeMap<ConnectionId, Box<ScheduledConnection>>,
    last_id: ConnectionId,
    queues: WaitQueues,
    /// The connections of the current round, which are out of `connections` while it runs.
    #[expect(clippy::vec_box, reason = "the boxes move to and from `connections`")]
    round: Vec<Box<ScheduledConnection>>,
    /// The connections that other threads have woken since the last step.
    woken: SharedMutex<Vec<ConnectionId>>,
    thread_waker: Waker,
    /// Read buffers that idle connections have given up.
    spare_read_buffers: Vec<Vec<u8>>,
    /// A reused buffer for the verdicts and notices of one step.
    lane_output: Vec<FrameForConnection>,
    /// The active member slot's stamp when it was last read. The stamp changes as the log moves.
    stamp: u64,
    ticked_at: MonotonicTime,
    /// The time that the ticks have counted, which leaves out the broker's own pauses.
    ticked_for: Duration,
    tails_checked_at: Duration,
    left_region: Option<LeftRegion>,
    /// True if the dispatcher may have more to do without any event.
    is_dispatching: bool,
    /// Has the bytes of the connections that have been closed.
    closed_stats: BrokerStats,
    pub(super) stats_probe: BrokerStatsProbe,
    warnings: RateLimitedLog,
}

impl BrokerCore {
    /// `thread_waker` ends the wait of the thread that steps the core. With a waker, the core
    /// starts threads for blocking work. Without one, it does that work within `step`.
    pub fn new(log: &Log, limits: BrokerLimits, thread_waker: Option<Waker>) -> Result<Self> {
        let context = BrokerContext::new(log.local()?.clone(), limits, thread_waker.is_some())?;
        Ok(Self {
            ticked_at: context.now,
            context,
            connections: BTreeMap::new(),
            last_id: 0,
            queues: WaitQueues::default(),
            round: Vec::new(),
            woken: SharedMutex::default(),
            thread_waker: thread_waker.unwrap_or_else(|| Waker::noop().clone()),
            spare_read_buffers: Vec::new(),
            lane_output: Vec::new(),
            stamp: 0,
            ticked_for: Duration::ZERO,
            tails_checked_at: Duration::ZERO,
            left_region: None,
            is_dispatching: false,
            closed_stats: BrokerStats::default(),
            stats_probe: BrokerStatsProbe::default(),
            warnings: RateLimitedLog::default(),
        })
    }

    /// Does a bounded amount of work. Returns true if any connection was ready.
    pub fn step(&mut self, io: &mut dyn SocketIo) -> bool {
        self.context.now = self.context.log.clock.now();
        self.context.connection_count = self.connections.len();
        // This comes before the check for a stopped region, which a barrier may have waited out.
        let context = &mut self.context;
        let pool = &context.admin_proxy.member_pool;
        context
            .read_barriers
            .step(&context.log, pool, &self.thread_waker);
        let woken = std::mem::take(&mut *self.woken.lock());
        for id in woken {
            self.schedule(id);
        }
        self.handle_log_progress();
        let has_server_stopped = self
            .attachment()
            .is_some_and(|attachment| attachment.slot.state() == MemberSlotState::Stopped);
        let has_new_tokens = self.context.authenticator.poll_fetch(&self.thread_waker);
        let is_tick_due = self.context.now.since(self.ticked_at) >= self.tick_interval();
        if has_server_stopped || has_new_tokens || is_tick_due {
            self.tick(has_new_tokens);
        }
        self.serve_lane_waiters();
        let has_work = self.run_round(|queues| &mut queues.ready, ROUND_CONNECTIONS, io);
        self.dispatch();
        self.pulse_readers();
        self.run_round(|queues| &mut queues.ready_readers, ROUND_READERS, io) || has_work
    }

    /// Lets the dispatcher queue the log's new entries, and schedules the readers that get them.
    fn dispatch(&mut self) {
        let context = &mut self.context;
        self.is_dispatching = context.attachment.as_ref().is_some_and(|attachment| {
            context.dispatcher.step(&DispatcherEnvironment {
                log: &context.log,
                region: &attachment.region,
                pool: &context.read_pool,
                waker: &self.thread_waker,
            })
        });
        for key in context.dispatcher.take_notified() {
            if let Some(scheduled) = self.connections.get_mut(&key.connection)
                && let Some(subscriptions) = scheduled.connection.subscriptions()
            {
                subscriptions.schedule(key.id);
                self.queues.push_ready(scheduled);
            }
        }
    }

    fn is_pulse_due(&self) -> bool {
        let interval = (PULSE_INTERVAL_PER_READER * self.queues.pulses.len() as u32)
            .clamp(PULSE_INTERVAL, MAX_PULSE_INTERVAL);
        let next = self.queues.pulses.front();
        next.is_some_and(|&(_, pulsed_at)| self.ticked_for - pulsed_at >= interval)
    }

    /// Sends some of the readers' pulses that are due.
    fn pulse_readers(&mut self) {
        for _ in 0..ROUND_READERS {
            if !self.is_pulse_due() {
                return;
            }
            let (id, pulsed_at) = self.queues.pulses.pop_front().expect("a pulse is due");
            let Some(scheduled) = self.connections.get_mut(&id) else {
                continue;
            };
            let connection = &mut scheduled.connection;
            if !connection.is_reader() {
                continue;
            }
            self.queues.pulses.push_back((id, self.ticked_for));
            let result = connection.pulse_reader(self.ticked_for - pulsed_at, &self.context);
            let needs_round = result.unwrap_or_else(|error| {
                close_with_error(connection, &error, &mut self.context, &mut self.warnings);
                true
            });
            if needs_round {
                self.queues.push_ready(scheduled);
            }
        }
    }

    /// If the log has moved, delivers the lane's verdicts and notices, and schedules the readers
    /// that wait for new entries.
    fn handle_log_progress(&mut self) {
        let Some(attachment) = &mut self.context.attachment else {
            return;
        };
        // The stamp is read first, so that a takeover between these two calls changes the next one.
        let stamp = attachment.slot.stamp();
        let has_new_active_member = attachment.slot.follow();
        if stamp == self.stamp && !has_new_active_member {
            return;
        }
        self.stamp = stamp;

        let pulse = attachment.pulse();
        if let Some(lane) = &mut attachment.lane {
            lane.collect(&mut self.lane_output);
            for frames in self
                .lane_output
                .chunk_by(|a, b| a.connection == b.connection)
            {
                let Some(scheduled) = self.connections.get_mut(&frames[0].connection) else {
                    continue;
                };
                for addressed in frames {
                    scheduled
                        .connection
                        .deliver(addressed.frame, lane, self.context.now);
                }
                scheduled.connection.send_pulse_early(pulse);
                self.queues.push_ready(scheduled);
            }
            self.lane_output.clear();
        }
        while let Some(id) = self.queues.new_entries.pop_front() {
            if let Some(scheduled) = self.connections.get_mut(&id) {
                scheduled.in_new_entries = false;
                if let Some(subscriptions) = scheduled.connection.subscriptions() {
                    subscriptions.on_new_entries();
                }
                self.queues.push_ready(scheduled);
            }
        }
    }

    /// Gives the lane's free space to the connections that have waited for it longest.
    fn serve_lane_waiters(&mut self) {
        if let Some(lane) = self.context.lane() {
            lane.is_full = false;
            lane.send_closes();
        }
        while let Some(id) = self.queues.lane_space.pop_front() {
            let Some(scheduled) = self.connections.get_mut(&id) else {
                continue;
            };
            let connection = &mut scheduled.connection;
            let frames_before = connection.frames_processed;
            serve(connection, &mut self.context, &mut self.warnings);
            let is_stuck = connection.waits_for == ConnectionWaitReason::LaneSpace
                && connection.frames_processed == frames_before;
            scheduled.in_lane_space = is_stuck;
            if is_stuck {
                self.queues.lane_space.push_front(id);
            } else {
                self.queues.push_ready(scheduled);
            }
            if self.context.lane().is_some_and(|lane| lane.is_full) {
                break;
            }
        }
    }

    /// Reads for the first connections in a queue, serves them, and writes for them. Returns false
    /// if the queue was empty.
    fn run_round(
        &mut self,
        queue: impl FnOnce(&mut WaitQueues) -> &mut VecDeque<ConnectionId>,
        max_connections: usize,
        io: &mut dyn SocketIo,
    ) -> bool {
        let queue = queue(&mut self.queues);
        if queue.is_empty() {
            return false;
        }
        let mut round = std::mem::take(&mut self.round);
        for id in queue.drain(..queue.len().min(max_connections)) {
            round.extend(self.connections.remove(&id));
        }

        io.receive(&mut round.iter_mut().filter_map(|scheduled| {
            let len = scheduled.connection.bytes_to_read();
            if len == 0 {
                return None;
            }
            let socket = &mut scheduled.connection.socket;
            socket.reuse_read_buffer(len, &mut self.spare_read_buffers);
            Some((socket, len))
        }));
        for scheduled in &mut round {
            serve(
                &mut scheduled.connection,
                &mut self.context,
                &mut self.warnings,
            );
        }
        if let Some(lane) = self.context.lane() {
            lane.publish();
        }
        io.send(
            &mut round
                .iter_mut()
                .map(|scheduled| &mut scheduled.connection.socket),
        );

        for mut scheduled in round.drain(..) {
            let id = scheduled.connection.id;
            scheduled.in_ready = false;
            if scheduled.connection.is_peer() {
                self.pass_to_member(scheduled.connection, io);
            } else if scheduled.connection.is_finished() {
                self.drop_connection(scheduled.connection);
                io.forget(id);
                if scheduled.is_upstream_watched {
                    io.forget(id + UPSTREAM_TOKEN);
                }
            } else {
                self.watch_upstream(&mut scheduled, io);
                self.requeue(&mut scheduled);
                self.shrink_buffers(&mut scheduled.connection);
                self.connections.insert(id, scheduled);
            }
        }
        self.round = round;
        true
    }

    /// Gives another member's connection to the member in this process.
    fn pass_to_member(&mut self, connection: BrokerConnection, io: &mut dyn SocketIo) {
        self.queues.ticked.remove(&connection.id);
        if let Some(descriptor) = connection.socket.poll_fd() {
            io.release(descriptor, connection.id);
        }
        if let Some(gateway) = &self.context.gateway {
            (gateway.accept)(connection.into_peer_socket());
        }
    }

    /// Has the poller watch the second socket of a connection that has begun to be forwarded.
    fn watch_upstream(&mut self, scheduled: &mut ScheduledConnection, io: &mut dyn SocketIo) {
        let connection = &mut scheduled.connection;
        let token = connection.id + UPSTREAM_TOKEN;
        if let Some(forwarding) = connection.forwarding()
            && !std::mem::replace(&mut scheduled.is_upstream_watched, true)
            && let Some(Err(cause)) = forwarding.upstream.poll_fd().map(|it| io.watch(it, token))
        {
            let error =
                Error::unavailable(format!("the broker cannot watch another socket: {cause}"));
            close_with_error(connection, &error, &mut self.context, &mut self.warnings);
            connection.waits_for = ConnectionWaitReason::NextRound;
        }
    }

    /// Queues a connection, at the end of its round, for whatever it waits for.
    fn requeue(&mut self, scheduled: &mut ScheduledConnection) {
        let id = scheduled.connection.id;
        if scheduled.connection.needs_ticks() && !std::mem::replace(&mut scheduled.in_ticked, true)
        {
            self.queues.ticked.insert(id);
        }
        if let Some(subscriptions) = scheduled.connection.subscriptions() {
            if subscriptions.awaits_entries() {
                self.queues.push_new_entries(scheduled);
            }
            if !std::mem::replace(&mut scheduled.in_pulses, true) {
                self.queues.pulses.push_back((id, self.ticked_for));
            }
        }
        let connection = &scheduled.connection;
        match connection.waits_for {
            ConnectionWaitReason::NextRound => self.queues.push_ready(scheduled),
            ConnectionWaitReason::SocketSpace if connection.socket.unsent_bytes() == 0 => {
                self.queues.push_ready(scheduled);
            }
            ConnectionWaitReason::LaneSpace => self.queues.push_lane_space(scheduled),
            ConnectionWaitReason::NewEntries => self.queues.push_new_entries(scheduled),
            // Memory has no queue: each tick schedules the connections that wait for it.
            ConnectionWaitReason::Memory => {
                if let Some(lane) = self.context.lane() {
                    lane.report_congestion();
                }
            }
            ConnectionWaitReason::SocketSpace
            | ConnectionWaitReason::Event
            | ConnectionWaitReason::RateLimit => {}
        }
    }

    /// Frees the buffers that a connection no longer needs, so that an idle one costs little.
    fn shrink_buffers(&mut self, connection: &mut BrokerConnection) {
        let max_write_buffer = match connection.waits_for {
            ConnectionWaitReason::Event | ConnectionWaitReason::NewEntries => {
                IDLE_WRITE_BUFFER_BYTES
            }
            _ => BUSY_WRITE_BUFFER_BYTES,
        };
        connection.socket.shrink_write_buffer(max_write_buffer);
        if connection.waits_for != ConnectionWaitReason::NextRound
            && let Some(buffer) = connection.socket.shrink_read_buffer()
            && (READ_BYTES..=LARGE_FRAME_BYTES + READ_BYTES).contains(&buffer.len())
            && self.spare_read_buffers.len() < ROUND_CONNECTIONS
        {
            self.spare_read_buffers.push(buffer);
        }
    }

    /// Closes a finished connection's socket, and logs the reason if the client was at fault.
    fn drop_connection(&mut self, mut connection: BrokerConnection) {
        let peer = &connection.peer;
        if let Some(failure) = connection.socket.failure()
            && !connection.is_closing()
        {
            if matches!(failure.kind(), ErrorKind::InvalidData | ErrorKind::TimedOut) {
                self.warn(format_args!("dropped {peer}: {failure}"));
            } else if !connection.socket.unread().is_empty() {
                self.warn(format_args!("{peer} has hung up in the middle of a frame"));
            }
        }
        connection.close(None, self.context.lane());
        connection.add_to_stats(&mut self.closed_stats, 0, &self.context);
        self.queues.ticked.remove(&connection.id);
    }

    /// The time between ticks. A tick sends pulses, which must reach a publisher well before it
    /// takes silence for a stall.
    fn tick_interval(&self) -> Duration {
        if self.context.is_cluster && self.context.has_waiting_hello {
            return FAILOVER_TICK_INTERVAL;
        }
        let resend_after = self
            .attachment()
            .map_or(Duration::MAX, |attachment| attachment.policy.resend_after);
        if self.context.kafka.is_some() {
            return KAFKA_TICK_INTERVAL;
        }
        (resend_after / 4).clamp(Duration::from_millis(1), HEALTH_CHECK_INTERVAL)
    }

    /// Follows the server's region and tokens, and runs the connections' timers.
    fn tick(&mut self, has_new_tokens: bool) {
        let now = self.context.now;
        // The cap keeps a pause of the broker's own from counting against its clients.
        let elapsed = now.since(self.ticked_at).min(2 * HEALTH_CHECK_INTERVAL);
        self.ticked_at = now;
        self.ticked_for += elapsed;
        self.context.has_waiting_hello = false;
        self.follow_region();
        KafkaListener::announce_if_due(&mut self.context);
        if self.ticked_for - self.tails_checked_at >= TAIL_CHECK_INTERVAL {
            self.tails_checked_at = self.ticked_for;
            self.context.dispatcher.check_tails();
        }
        self.stats_probe.answer(|| self.gather_stats());

        let context = &mut self.context;
        // Tokens that have just been fetched may be ahead of the region's digest for a moment, so
        // the comparison waits for the next tick.
        if let Some(attachment) = &context.attachment
            && !has_new_tokens
        {
            let digest = attachment.slot.token_digest();
            context.authenticator.fetch_if_stale(digest, &context.log);
        }

        if context.authenticator.expire_old_secrets() || has_new_tokens {
            self.close_revoked();
        }
        self.tick_connections(elapsed);
        self.warnings.flush(now);
    }

    fn close_revoked(&mut self) {
        for scheduled in self.connections.values_mut() {
            let connection = &mut scheduled.connection;
            let authenticator = &self.context.authenticator;
            if connection
                .principal
                .as_ref()
                .is_some_and(|it| authenticator.is_revoked(it))
            {
                let error = unauthenticated("the token has been revoked, or has a newer secret");
                close_with_error(connection, &error, &mut self.context, &mut self.warnings);
                self.queues.push_ready(scheduled);
            }
        }
    }

    fn tick_connections(&mut self, elapsed: Duration) {
        let mut ticked = std::mem::take(&mut self.queues.ticked);
        let mut reader_waits_for_memory = false;
        let mut publisher_waits_for_memory = false;
        for id in &ticked {
            let connection = &mut self.connections.get_mut(id).expect(OPEN).connection;
            publisher_waits_for_memory |= connection.waits_for == ConnectionWaitReason::Memory;
            reader_waits_for_memory |= connection
                .subscriptions()
                .is_some_and(|it| it.awaits_memory);
        }
        ticked.retain(|id| {
            let scheduled = self.connections.get_mut(id).expect(OPEN);
            let connection = &mut scheduled.connection;
            let is_memory_contended = if let Some(listener) = &self.context.kafka {
                let responses = &listener.response_memory;
                reader_waits_for_memory
                    || publisher_waits_for_memory
                    || !responses.has_room(responses.capacity() / 2)
            } else if connection.is_reader() {
                reader_waits_for_memory
            } else {
                publisher_waits_for_memory
            };
            let result = connection.tick(elapsed, is_memory_contended, &self.context);
            let needs_round = result.unwrap_or_else(|error| {
                close_with_error(connection, &error, &mut self.context, &mut self.warnings);
                true
            });
            scheduled.in_ticked = connection.needs_ticks();
            if !scheduled.in_ticked {
                connection.pause_timers();
            }
            if needs_round {
                self.queues.push_ready(scheduled);
            }
            scheduled.in_ticked
        });
        self.queues.ticked = ticked;
    }

    fn gather_stats(&self) -> BrokerStats {
        let mut stats = self.closed_stats;
        stats.connections = self.connections.len() as u64;
        let end = self.attachment().map_or(0, BrokerRegionAttachment::durable);
        for scheduled in self.connections.values() {
            scheduled
                .connection
                .add_to_stats(&mut stats, end, &self.context);
        }
        stats
    }

    /// Leaves a region that can no longer be used, and attaches to the next once it is served.
    fn follow_region(&mut self) {
        if let Some(attachment) = &mut self.context.attachment
            && attachment.must_detach()
        {
            let log = attachment.region.identity().log;
            self.leave_region();
            self.left_region = Some(LeftRegion {
                log,
                at: self.ticked_for,
            });
        }
        match &mut self.context.attachment {
            Some(attachment) => attachment.claim_lane(),
            // An error can come from a server that is starting, so the next tick tries again.
            None => {
                self.context.attachment =
                    BrokerRegionAttachment::attach(&self.context.log).unwrap_or(None);
                self.context.is_cluster |= self.attachment().is_some_and(|it| it.policy.is_cluster);
                self.resume_kept_connections();
            }
        }
    }

    /// Every member of a cluster changes its region with the leader. A Kafka client that lost all
    /// of its connections then would take the whole cluster for dead, so the idle ones are kept.
    fn leave_region(&mut self) {
        self.handle_log_progress();
        for scheduled in self.connections.values_mut() {
            let connection = &mut scheduled.connection;
            if connection.principal.is_some()
                && !(self.context.is_cluster && connection.leave_region(self.context.lane()))
            {
                connection.close(Some(&server_stopped()), self.context.lane());
                self.queues.push_ready(scheduled);
            }
        }
        self.context.dispatcher.close_tails();
        self.context.attachment = None;
        self.stamp = 0;
    }

    /// Serves the connections that [`leave_region`](Self::leave_region) has kept, or closes them if
    /// no region of their log has come in time.
    fn resume_kept_connections(&mut self) {
        let Some(left) = self.left_region.take() else {
            return;
        };
        match self.attachment().map(|it| it.region.identity().log) {
            Some(log) if log == left.log => {
                for scheduled in self.connections.values_mut() {
                    self.queues.push_ready(scheduled);
                }
            }
            None if self.ticked_for - left.at < ELECTION_GRACE => self.left_region = Some(left),
            _ => self.close_welcomed(&server_stopped()),
        }
    }

    /// Closes every connection that has been welcomed, and tells its client `why`.
    pub(super) fn close_welcomed(&mut self, why: &Error) {
        for scheduled in self.connections.values_mut() {
            if scheduled.connection.principal.is_some() {
                scheduled.connection.close(Some(why), self.context.lane());
                self.queues.push_ready(scheduled);
            }
        }
    }

    /// Fails if the broker is at its limit of connections or of file descriptors.
    pub(super) fn check_capacity(&self) -> Result<()> {
        let max_connections = self.context.limits.max_connections;
        if self.connections.len() >= max_connections {
            let why = format!("the broker has {max_connections} connections already");
            let help = "raise broker.max_connections";
            return Err(Error::new(ErrorCode::TableFull, why).with_help(help));
        }
        if !self.context.descriptors.has_room(1) {
            let capacity = self.context.descriptors.capacity();
            let why =
                format!("the broker has used the {capacity} file descriptors that it can spare");
            return Err(Error::new(ErrorCode::TableFull, why).with_help("raise its `ulimit -n`"));
        }
        Ok(())
    }

    /// True if a full broker should still take a connection, in case it is another member's.
    pub(super) fn has_room_for_member(&self) -> bool {
        let unidentified = self.queues.ticked.iter().filter(|id| {
            self.connections
                .get(id)
                .is_some_and(|it| it.connection.principal.is_none())
        });
        self.context.gateway.is_some() && unidentified.count() < CONNECTIONS_FOR_MEMBERS
    }

    /// Makes a connection fail with `error`, unless it turns out to be another member's.
    pub(super) fn refuse_unless_member(&mut self, id: ConnectionId, error: Error) {
        if let Some(scheduled) = self.connections.get_mut(&id) {
            scheduled.connection.refusal = Some(error);
        }
    }

    pub(super) fn set_gateway(&mut self, gateway: PeerGateway) {
        self.context.gateway = Some(gateway);
        self.context.is_cluster = true;
    }

    pub(super) fn set_kafka_listener(&mut self, listener: KafkaListener) {
        self.context.kafka = Some(listener);
    }

    pub(super) fn speaks_kafka(&self) -> bool {
        self.context.kafka.is_some()
    }

    /// The id that the next connection will get.
    pub(super) fn next_id(&self) -> ConnectionId {
        self.last_id + 1
    }

    /// Takes a new connection. From now on, the caller must report the socket's events with
    /// [`set_ready`](Self::set_ready). `peer` names the client in log lines.
    pub fn add_connection(&mut self, socket: Box<dyn Socket>, peer: String) -> ConnectionId {
        self.last_id += 1;
        let id = self.last_id;
        let waker = Waker::from(Arc::new(ConnectionWaker {
            id,
            woken: self.woken.clone(),
            thread_waker: self.thread_waker.clone(),
        }));
        let descriptor = self.context.descriptors.try_acquire(1);
        let socket = FramedSocket::new(socket);
        let mut connection = BrokerConnection::new(id, peer, socket, waker, descriptor);
        if self.speaks_kafka() {
            connection.speak_kafka();
        }
        let scheduled = ScheduledConnection {
            connection,
            in_ready: false,
            in_lane_space: false,
            in_new_entries: false,
            in_pulses: false,
            in_ticked: false,
            is_upstream_watched: false,
        };
        self.connections.insert(id, Box::new(scheduled));
        self.schedule(id);
        id
    }

    /// Records the events of a connection's socket, and schedules the connection.
    pub fn set_ready(&mut self, id: ConnectionId, events: SocketReadiness) {
        if let Some(scheduled) = self.connections.get_mut(&id) {
            scheduled.connection.socket.set_ready(events);
            self.queues.push_ready(scheduled);
        }
    }

    /// Like [`set_ready`](Self::set_ready), for the upstream socket of a forwarded publisher.
    pub(super) fn set_upstream_ready(&mut self, id: ConnectionId, events: SocketReadiness) {
        if let Some(scheduled) = self.connections.get_mut(&id)
            && let Some(forwarding) = scheduled.connection.forwarding()
        {
            forwarding.upstream.set_ready(events);
            self.queues.push_ready(scheduled);
        }
    }

    fn schedule(&mut self, id: ConnectionId) {
        if let Some(scheduled) = self.connections.get_mut(&id) {
            self.queues.push_ready(scheduled);
        }
    }

    /// Gives connections without a token another actor, which can be a member of private streams.
    /// This is for the simulator, whose brokers have no server to fetch tokens from.
    pub fn set_anonymous_actor(&mut self, actor: &'static str) {
        self.context.authenticator.anonymous_actor = actor;
    }

    pub(super) fn set_descriptor_budget(&mut self, budget: ResourceBudget) {
        self.context.descriptors = budget;
    }

    /// Makes the connections take no more frames. Verdicts are still delivered.
    pub(super) fn stop_taking_frames(&mut self) {
        self.context.is_stopping = true;
    }

    /// Fails if the broker is attached to a region that takes batches and has no free lane.
    pub(super) fn require_lane(&mut self) -> Result<()> {
        match &mut self.context.attachment {
            Some(attachment) if !attachment.policy.is_follower => {
                attachment.require_lane().map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn warn(&mut self, warning: impl Display) {
        self.warnings.warn(warning, self.context.now);
    }

    pub(super) fn limits(&self) -> &BrokerLimits {
        &self.context.limits
    }

    pub(super) fn attachment(&self) -> Option<&BrokerRegionAttachment> {
        self.context.attachment.as_ref()
    }

    /// The stamp that the core last saw, if anything waits for the log to move and so change it.
    pub(super) fn awaited_stamp(&self) -> Option<u64> {
        let lane = self.attachment()?.lane.as_ref();
        let is_waiting = lane.is_some_and(LaneMux::has_pending_output)
            || !self.queues.lane_space.is_empty()
            || !self.queues.new_entries.is_empty()
            || self.context.dispatcher.has_joined_readers();
        is_waiting.then_some(self.stamp)
    }

    /// How long the core can do without a step, unless a socket, a job or the log has an event.
    pub(super) fn max_idle_time(&self) -> Duration {
        let is_idle = self.queues.ready.is_empty()
            && self.queues.ready_readers.is_empty()
            && !self.is_dispatching
            && !self.context.read_barriers.is_due()
            && !self.is_pulse_due();
        if is_idle {
            (self.ticked_at + self.tick_interval()).since(self.context.now)
        } else {
            Duration::ZERO
        }
    }

    /// True if the sequencer has yet to answer something that a client has sent.
    pub(super) fn has_unanswered_requests(&self) -> bool {
        self.connections
            .values()
            .any(|scheduled| scheduled.connection.has_unanswered_requests())
    }
}

pub(super) fn server_stopped() -> Error {
    Error::unavailable("the broker's server has stopped, or is restarting")
}

/// Serves one connection, and records what it waits for. An error closes the connection.
fn serve(
    connection: &mut BrokerConnection,
    context: &mut BrokerContext,
    warnings: &mut RateLimitedLog,
) {
    connection.waits_for = match connection.serve(context) {
        Ok(wait) => wait,
        Err(error) => {
            close_with_error(connection, &error, context, warnings);
            ConnectionWaitReason::SocketSpace
        }
    };
}

fn close_with_error(
    connection: &mut BrokerConnection,
    error: &Error,
    context: &mut BrokerContext,
    warnings: &mut RateLimitedLog,
) {
    if !connection.is_closing() {
        // A forwarded publisher's hang-up comes back as the end of the connection to the leader.
        let has_hung_up = connection.socket.failure().is_some();
        if !(has_hung_up && error.code() == ErrorCode::NoServer) {
            let peer = &connection.peer;
            warnings.warn(
                format_args!("dropped {peer}: {}", error.message()),
                context.now,
            );
        }
        connection.close(Some(error), context.lane());
    }
}

/// Does the reads and writes of one round. The default methods make one call for each socket.
pub trait SocketIo {
    /// Reads into each socket's buffer, up to the number of bytes that comes with the socket.
    fn receive(&mut self, sockets: &mut dyn Iterator<Item = (&mut FramedSocket, usize)>) {
        for (socket, len) in sockets {
            socket.receive(len);
        }
    }

    /// Writes each socket's unsent bytes.
    fn send(&mut self, sockets: &mut dyn Iterator<Item = &mut FramedSocket>) {
        for socket in sockets {
            socket.flush();
        }
    }

    /// Reports a descriptor's events with this token, until the token is forgotten.
    fn watch(&mut self, _descriptor: BorrowedFd, _token: u64) -> io::Result<()> {
        Ok(())
    }

    /// Called when a watched socket has been closed.
    fn forget(&mut self, _token: u64) {}

    /// Stops watching a socket that stays open.
    fn release(&mut self, _descriptor: BorrowedFd, token: u64) {
        self.forget(token);
    }
}

/// Socket I/O with one call for each read and write, and no poller. It suits simulated sockets.
pub struct UnbatchedSocketIo;

impl SocketIo for UnbatchedSocketIo {}
