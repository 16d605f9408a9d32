//! [`BrokerPool`]: one client's connections to its brokers. It dials them, exchanges the hello and
//! the welcome, redials with backoff, and decides when to give up.
//!
//! Only [`BrokerPool::block_on`], and the two methods that are built on it, block.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use embarcadero_io::net::{
    Dialer, FramedSocket, NOT_LOOPBACK, ProgressWaitHandle, SocketReadiness,
};
use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy, ServerSilenceDeadline};
use embarcadero_protocol::wire::{
    self, BrokerFrame, ClientFrame, FrameDecodeError, TrailingBytes, WireFrame,
};
use embarcadero_protocol::{
    Error, ErrorCode, MonotonicTime, RegionIdentity, Result, ServerPolicyForClients,
};

use super::RemoteLog;

/// A broker that owes an answer sends a pulse at least four times a second. A broker that is silent
/// for this long is disconnected.
const MAX_SILENCE: Duration = Duration::from_secs(2);
/// The longest wait for a broker's welcome.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(5);
/// A client that needs one broker gives each this long before it dials the next as well.
const HEAD_START: Duration = Duration::from_millis(200);
/// The shortest and longest wait before a broker is dialled again.
const BACKOFF: Range<Duration> = Duration::from_millis(2)..Duration::from_secs(1);
/// The client gives up when more batches than this in a row are damaged in transit.
const MAX_DAMAGED_BATCHES: u32 = 16;
/// The fewest bytes that one read asks for.
const MIN_READ: usize = 16 << 10;
/// The start of a TLS alert record, which is how a TLS server answers a plain hello.
const TLS_ALERT: [u8; 2] = [0x15, 3];

/// How many of its brokers a client wants to be connected to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BrokerConnectPolicy {
    All,
    One,
}

/// A change in a [`BrokerPool`]. A broker is identified by its index.
#[derive(Clone, Copy, Debug)]
pub enum BrokerPoolEvent {
    Connected(usize),
    Disconnected(usize),
    /// The log has a new region, and every connection to the old region is closed. Of the entries
    /// that the client has seen, those after `survivor` are gone. If `is_exact`, all the others are
    /// still in the log.
    RegionReplaced {
        survivor: u64,
        is_exact: bool,
    },
}

/// The pool's connection to one broker, or the state of its redialling.
#[derive(Default)]
struct PooledConnection {
    name: String,
    socket: Option<FramedSocket>,
    /// The incarnation that the hello named, while the welcome is awaited.
    hello_incarnation: Option<u64>,
    /// When the broker was dialled or, after its welcome, when it last sent anything.
    active_at: MonotonicTime,
    /// The broker is not dialled before this.
    redial_at: MonotonicTime,
    /// The failures since the broker last did useful work. The backoff grows with this.
    failures: u32,
    /// The server's heartbeat in the broker's last pulse. A follower reports its own heartbeat.
    heartbeat: u64,
    /// True if the broker's last welcome said that it requires tokens.
    needs_tokens: bool,
    /// Why the last attempt failed. A welcome clears this.
    error: Option<Error>,
}

impl PooledConnection {
    fn is_connected(&self) -> bool {
        self.socket.is_some() && self.hello_incarnation.is_none()
    }
}

/// One client's connections to the brokers of a log.
///
/// The owner calls [`maintain`](Self::maintain) and then takes the [events](Self::next_event) and
/// each broker's [frames](Self::next_frame).
pub struct BrokerPool {
    remote: RemoteLog,
    dialer: Box<dyn Dialer>,
    wait_handle: ProgressWaitHandle,
    connect_to: BrokerConnectPolicy,
    connections: Box<[PooledConnection]>,
    /// The broker that is dialled first.
    first_to_dial: usize,
    /// The log and its latest incarnation, from the first welcome on.
    identity: Option<RegionIdentity>,
    policy: ServerPolicyForClients,
    /// The actor that this client acts for, according to the last welcome.
    pub actor: String,
    durable: u64,
    deadline: ServerSilenceDeadline,
    /// Grows whenever `deadline` is renewed.
    signs_of_life: u64,
    /// The number of batches in a row that have been damaged in transit.
    damaged_batches: u32,
    /// Grows whenever anything happens on a connection.
    stamp: u64,
    /// The value of `stamp` when the waiting threads were last woken.
    woken_at_stamp: u64,
    events: VecDeque<BrokerPoolEvent>,
    /// The error that ends the client.
    failure: Option<Error>,
}

/// Sending and receiving.
impl BrokerPool {
    /// Creates a pool that dials nothing until [`maintain`](Self::maintain) is called.
    pub fn new(
        remote: &RemoteLog,
        connect_to: BrokerConnectPolicy,
        timeout: Duration,
    ) -> Result<Self> {
        let mut dialer = remote
            .network
            .dialer()
            .map_err(Error::system("watch sockets"))?;
        let connections: Box<_> = remote
            .network
            .broker_names()
            .into_iter()
            .map(|name| PooledConnection {
                name,
                ..PooledConnection::default()
            })
            .collect();
        Ok(Self {
            remote: remote.clone(),
            first_to_dial: dialer.jitter() as usize % connections.len(),
            wait_handle: dialer.wait_handle(),
            dialer,
            connect_to,
            connections,
            identity: None,
            policy: remote.policy(),
            actor: String::new(),
            durable: 0,
            deadline: ServerSilenceDeadline::new(timeout, remote.clock.now()),
            signs_of_life: 0,
            damaged_batches: 0,
            stamp: 0,
            woken_at_stamp: 0,
            events: VecDeque::new(),
            failure: None,
        })
    }

    /// For a client that has seen this incarnation of the log before. Such a pool waits for its
    /// brokers, and does not fail at once if none is serving.
    pub fn with_known_log(mut self, identity: RegionIdentity) -> Self {
        self.identity = Some(identity);
        self
    }

    /// Sends a frame, at the next [`flush`](Self::flush) at the latest. The frame is dropped if the
    /// broker is not connected.
    #[inline]
    pub fn send(&mut self, broker: usize, frame: ClientFrame) {
        if let Some(socket) = &mut self.connections[broker].socket {
            socket.send(frame);
        }
    }

    /// Writes what the sockets will take, and wakes the waiting threads if anything has happened.
    pub fn flush(&mut self) {
        for connection in &mut self.connections {
            let Some(socket) = &mut connection.socket else {
                continue;
            };
            let backlog = socket.unsent_bytes();
            socket.set_ready(SocketReadiness {
                read: false,
                ..SocketReadiness::ASSUMED
            });
            socket.flush();
            if socket.unsent_bytes() != backlog {
                self.stamp += 1;
            }
        }
        if self.woken_at_stamp != self.stamp {
            self.woken_at_stamp = self.stamp;
            self.wait_handle.wake();
        }
    }

    /// Returns the next event or, when there is none left, the error that ends the client.
    pub fn next_event(&mut self) -> Result<Option<BrokerPoolEvent>> {
        if let Some(event) = self.events.pop_front() {
            return Ok(Some(event));
        }
        match &self.failure {
            Some(error) => Err(error.clone()),
            None => Ok(None),
        }
    }

    /// Takes a broker's next frame, for [`decode_frame`](Self::decode_frame). Once a socket has
    /// nothing to read, it is not read again before the next [`maintain`](Self::maintain). Pulses
    /// and error frames are handled here, and not returned.
    pub fn next_frame(&mut self, broker: usize, now: MonotonicTime) -> Option<Range<usize>> {
        let error = loop {
            let connection = &mut self.connections[broker];
            let awaits_welcome = connection.hello_incarnation.is_some();
            let socket = connection.socket.as_mut()?;
            if awaits_welcome
                && socket
                    .peek_frame()
                    .is_some_and(|(len, _)| len > wire::MAX_CONTROL_FRAME)
            {
                break if socket.unread().starts_with(&TLS_ALERT) {
                    needs_tls()
                } else {
                    not_a_broker()
                };
            }
            if socket.missing_bytes() != Some(0) {
                if !socket.receive(read_size(socket)) {
                    break socket_error(socket.failure()?);
                }
                self.stamp += 1;
                if !awaits_welcome {
                    connection.active_at = now;
                }
                continue;
            }
            let frame = socket.take_frame();
            match BrokerFrame::decode(socket.frame_bytes(frame.clone())) {
                Ok(BrokerFrame::Pulse { heartbeat, durable }) if !awaits_welcome => {
                    if connection.heartbeat != heartbeat {
                        connection.heartbeat = heartbeat;
                        self.deadline.renew();
                        self.signs_of_life += 1;
                    }
                    self.durable = durable;
                }
                Ok(BrokerFrame::Error {
                    json: TrailingBytes(json),
                }) => break Error::from_json(json),
                // A broker sends these by itself, so they do not show that the server is alive.
                Ok(
                    BrokerFrame::Welcome { .. }
                    | BrokerFrame::Forwarding {}
                    | BrokerFrame::Position { .. }
                    | BrokerFrame::Subscription { .. }
                    | BrokerFrame::Selected { .. },
                ) => {
                    return Some(frame);
                }
                Ok(_) => {
                    connection.failures = 0;
                    self.deadline.renew();
                    self.signs_of_life += 1;
                    return Some(frame);
                }
                Err(FrameDecodeError::UnknownKind(_)) if !awaits_welcome => {}
                Err(_) => break not_a_broker(),
            }
        };
        self.disconnect(broker, error, now);
        None
    }

    /// Decodes the frame that [`next_frame`](Self::next_frame) last returned for this broker.
    #[inline]
    pub fn decode_frame(&self, broker: usize, frame: Range<usize>) -> BrokerFrame<'_> {
        BrokerFrame::decode(self.frame_bytes(broker, frame))
            .expect("`next_frame` has decoded the frame")
    }

    /// The bytes of that frame, without its length field.
    #[inline]
    pub fn frame_bytes(&self, broker: usize, frame: Range<usize>) -> &[u8] {
        let socket = self.connections[broker].socket.as_ref();
        socket
            .expect("the frame came from this socket")
            .frame_bytes(frame)
    }

    /// Records that a batch has arrived undamaged.
    #[inline]
    pub fn note_intact_batch(&mut self) {
        self.damaged_batches = 0;
    }
}

/// Connecting and disconnecting.
impl BrokerPool {
    /// Dials the brokers that are due, reads their welcomes, and lets each socket be
    /// [read](Self::next_frame) again.
    pub fn maintain(&mut self, now: MonotonicTime) {
        let first = self.first_to_dial;
        for broker in (first..self.connections.len()).chain(0..first) {
            let connection = &self.connections[broker];
            if connection.socket.is_none() && connection.redial_at <= now && self.should_dial(now) {
                self.dial(broker, now);
            }
            let connection = &mut self.connections[broker];
            let Some(socket) = &mut connection.socket else {
                continue;
            };
            socket.set_ready(SocketReadiness::ASSUMED);
            if let Some(hello_incarnation) = connection.hello_incarnation {
                socket.flush();
                self.read_welcome(broker, hello_incarnation, now);
            }
        }
        // A client that has never been served fails at once. A later outage is waited out.
        if self.identity.is_none() && self.failure.is_none() && self.have_all_failed() {
            self.failure = Some(self.unreachable_error());
        }
    }

    fn should_dial(&self, now: MonotonicTime) -> bool {
        let is_promising = |connection: &PooledConnection| {
            connection.is_connected()
                || (connection.socket.is_some() && now.since(connection.active_at) < HEAD_START)
        };
        self.failure.is_none()
            && (self.connect_to == BrokerConnectPolicy::All
                || !self.connections.iter().any(is_promising))
    }

    /// Starts a connection, and queues the hello.
    fn dial(&mut self, broker: usize, now: MonotonicTime) {
        let dialed = self.dialer.dial(broker);
        let mut socket = match dialed.and_then(|socket| self.remote.secure(socket)) {
            Ok(socket) => FramedSocket::new(socket),
            Err(error) => return self.disconnect(broker, socket_error(&error), now),
        };
        let incarnation = self.incarnation();
        socket.send(ClientFrame::Hello {
            magic: wire::MAGIC,
            version: wire::VERSION,
            incarnation,
            token: &self.remote.token,
        });
        let connection = &mut self.connections[broker];
        connection.socket = Some(socket);
        connection.hello_incarnation = Some(incarnation);
        connection.active_at = now;
    }

    /// Reads a broker's welcome if it has come. The welcome says which log the broker serves, and
    /// how much of `hello_incarnation` has survived.
    fn read_welcome(&mut self, broker: usize, hello_incarnation: u64, now: MonotonicTime) {
        let Some(frame) = self.next_frame(broker, now) else {
            let connection = &self.connections[broker];
            if connection.socket.is_some() && now.since(connection.active_at) > WELCOME_TIMEOUT {
                self.disconnect(broker, no_answer(WELCOME_TIMEOUT), now);
            }
            return;
        };
        let BrokerFrame::Welcome {
            log,
            incarnation,
            survivor,
            is_exact,
            journal,
            max_record,
            max_window,
            resend_after,
            actor,
            needs_token,
            incarnation_history,
            ..
        } = self.decode_frame(broker, frame)
        else {
            return self.disconnect(broker, not_a_broker(), now);
        };
        let history = wire::decode_incarnation_history(incarnation_history);
        self.actor = actor.into();

        let expected_log = self.remote.expected_log.as_ref();
        let is_expected = expected_log.is_none_or(|it| it.lock().admit(broker, log, journal));
        if !is_expected || self.identity.is_some_and(|known| known.log != log) {
            self.failure = Some(self.another_log_error(broker));
            return;
        }
        let welcomed = RegionIdentity { log, incarnation };
        let known = self.identity.get_or_insert(welcomed).incarnation;
        if incarnation < known {
            return self.disconnect(broker, earlier_incarnation(), now);
        }
        if incarnation > known {
            // `survivor` refers to the incarnation that the hello named, so it is of no use if the
            // client has learned of a later incarnation since.
            if hello_incarnation != known {
                return self.disconnect(broker, restarting(), now);
            }
            for other in self.brokers().filter(|&other| other != broker) {
                self.disconnect(other, restarting(), now);
            }
            self.identity = Some(welcomed);
            self.events
                .push_back(BrokerPoolEvent::RegionReplaced { survivor, is_exact });
        }
        self.remote.known_history.learn(log, &history);
        if self.connect_to == BrokerConnectPolicy::One {
            for other in self.brokers().filter(|&other| other != broker) {
                self.connections[other].socket = None;
            }
            self.first_to_dial = (broker + 1) % self.connections.len();
        }

        self.policy = ServerPolicyForClients {
            max_record,
            max_window: max_window.max(1),
            resend_after: Duration::from_nanos(resend_after),
            has_journal: journal,
            needs_tokens: needs_token,
            ..ServerPolicyForClients::default()
        };
        *self.remote.policy.lock() = self.policy;
        let connection = &mut self.connections[broker];
        connection.needs_tokens = self.policy.needs_tokens;
        connection.hello_incarnation = None;
        connection.error = None;
        self.events.push_back(BrokerPoolEvent::Connected(broker));
    }

    /// Closes a connection. The broker is dialled again after a backoff, unless the error would
    /// only recur, in which case the error ends the client.
    pub fn disconnect(&mut self, broker: usize, error: Error, now: MonotonicTime) {
        let connection = &mut self.connections[broker];
        if connection.is_connected() {
            self.events.push_back(BrokerPoolEvent::Disconnected(broker));
        }
        let backoff = BACKOFF.start * 2u32.saturating_pow(connection.failures.min(16));
        // The wait is between a half and the whole of the backoff.
        let jitter = 0.5 + (self.dialer.jitter() % 512) as f64 / 1024.0;
        connection.socket = None;
        connection.redial_at = now + backoff.min(BACKOFF.end).mul_f64(jitter);
        connection.failures = connection.failures.saturating_add(1);

        let is_transient = matches!(
            error.code(),
            ErrorCode::NoServer | ErrorCode::NoFreeLane | ErrorCode::TableFull | ErrorCode::Corrupt
        );
        if !is_transient {
            self.failure.get_or_insert_with(|| error.clone());
        }
        if error.code() == ErrorCode::Corrupt {
            self.damaged_batches += 1;
        }
        if self.damaged_batches > MAX_DAMAGED_BATCHES {
            let why = "batches are damaged on their way again and again";
            self.failure.get_or_insert(Error::system("go on")(why));
        }
        connection.error = Some(error);
        self.stamp += 1;
    }

    /// Closes the connection to a broker that has been silent for too long. Call this only while
    /// the broker owes an answer.
    pub fn disconnect_if_silent(&mut self, broker: usize, now: MonotonicTime) {
        if self.is_connected(broker) && self.silent_for(broker, now) > MAX_SILENCE {
            self.disconnect(broker, no_answer(MAX_SILENCE), now);
        }
    }

    /// Counts a broker's silence from `now`. Call this when a broker that owed nothing is asked for
    /// something.
    pub fn reset_silence(&mut self, broker: usize, now: MonotonicTime) {
        self.connections[broker].active_at = now;
    }

    /// Forgets the brokers' failures, so that the next [`maintain`](Self::maintain) dials at once.
    pub fn redial_now(&mut self) {
        for connection in &mut self.connections {
            connection.error = None;
            connection.redial_at = MonotonicTime(0);
        }
    }

    /// Closes every connection for good.
    pub fn shut_down(&mut self) {
        for connection in &mut self.connections {
            connection.socket = None;
            connection.redial_at = MonotonicTime(u64::MAX);
        }
        self.stamp += 1;
        self.flush();
    }
}

/// Queries.
impl BrokerPool {
    pub fn remote(&self) -> &RemoteLog {
        &self.remote
    }

    /// Returns a handle that blocks until a socket is ready or [`stamp`](Self::stamp) changes.
    pub fn wait_handle(&self) -> ProgressWaitHandle {
        self.wait_handle.clone()
    }

    /// The indexes of all brokers, connected or not.
    pub fn brokers(&self) -> Range<usize> {
        0..self.connections.len()
    }

    /// The server's limits, according to the last welcome.
    pub fn policy(&self) -> ServerPolicyForClients {
        self.policy
    }

    /// The log's id and its incarnation, which are zero until a broker has sent its welcome.
    pub fn identity(&self) -> RegionIdentity {
        self.identity.unwrap_or_default()
    }

    pub fn incarnation(&self) -> u64 {
        self.identity().incarnation
    }

    /// The last entry that is known to be on disk.
    pub fn durable(&self) -> u64 {
        self.durable
    }

    /// A value that changes whenever anything happens on a connection.
    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    /// The first broker that is connected.
    pub fn any_connected(&self) -> Option<usize> {
        self.connections
            .iter()
            .position(PooledConnection::is_connected)
    }

    /// True from a broker's welcome until its connection closes.
    pub fn is_connected(&self, broker: usize) -> bool {
        self.connections[broker].is_connected()
    }

    /// True if the last attempt to use each broker has failed.
    pub fn have_all_failed(&self) -> bool {
        self.connections.iter().all(|it| it.error.is_some())
    }

    /// A count that grows whenever a frame shows that the server is alive.
    pub fn signs_of_life(&self) -> u64 {
        self.signs_of_life
    }

    /// True if each broker is connected or has failed.
    pub fn has_tried_all(&self) -> bool {
        self.connections
            .iter()
            .all(|connection| connection.is_connected() || connection.error.is_some())
    }

    /// Whether a broker requires tokens. That is known if the broker is connected, or has refused
    /// this client for having no token.
    pub fn needs_tokens(&self, broker: usize) -> Option<bool> {
        let connection = &self.connections[broker];
        if connection.is_connected() {
            return Some(connection.needs_tokens);
        }
        let is_refused = connection.error.as_ref()?.code() == ErrorCode::Unauthenticated;
        (is_refused && self.remote.token.is_empty()).then_some(true)
    }

    /// How long a connected broker has sent nothing. A broker without a socket is not silent.
    pub fn silent_for(&self, broker: usize, now: MonotonicTime) -> Duration {
        let connection = &self.connections[broker];
        match connection.socket {
            Some(_) => now.since(connection.active_at),
            None => Duration::ZERO,
        }
    }

    /// The bytes that wait to be written to a broker's socket.
    pub fn backlog(&self, broker: usize) -> usize {
        self.connections[broker]
            .socket
            .as_ref()
            .map_or(0, FramedSocket::unsent_bytes)
    }
}

/// Waiting and giving up.
impl BrokerPool {
    /// Fails once the client has waited too long for a sign that the server is alive. The time
    /// counts only while the client `is_waiting`.
    pub fn check_timeout(&mut self, is_waiting: bool, now: MonotonicTime) -> Result<()> {
        if !self.deadline.has_expired(is_waiting, now) {
            return Ok(());
        }
        Err(self.timeout_error(self.deadline.timeout))
    }

    /// The error for a client that has had no sign of life for `timeout`.
    pub fn timeout_error(&self, timeout: Duration) -> Error {
        if self.any_connected().is_some() {
            let why = format!("the server has shown no sign of life for {timeout:?}");
            return Error::unavailable(why)
                .with_help("`embarcadero status` shows whether too few members are up");
        }
        let error = self.unreachable_after(timeout);
        if self.connections.iter().all(|it| it.error.is_none()) {
            return error;
        }
        error.with_consequence(format_args!("that has not changed in {timeout:?}"))
    }

    /// An error that says why each broker failed when it was last tried.
    pub fn unreachable_error(&self) -> Error {
        self.unreachable_after(self.deadline.timeout)
    }

    fn unreachable_after(&self, waited: Duration) -> Error {
        let mut errors = Vec::new();
        let mut reasons = Vec::new();
        for connection in &self.connections {
            let error = match &connection.error {
                Some(error) => error.clone(),
                None => no_answer(waited),
            };
            reasons.push(format!("{}: {}", connection.name, error.message()));
            errors.push(error);
        }
        let code = if errors.iter().all(|error| error.code() == errors[0].code()) {
            errors[0].code()
        } else {
            ErrorCode::NoServer
        };
        let why = format!("no broker serves this client ({})", reasons.join("; "));
        let error = Error::new(code, why).with_source(errors[0].clone());
        match errors.iter().find_map(Error::help) {
            Some(help) => error.with_help(help),
            None => error,
        }
    }

    fn another_log_error(&self, broker: usize) -> Error {
        let name = &self.connections[broker].name;
        let other = match self.any_connected() {
            Some(other) => &self.connections[other].name,
            None => "this client has been using",
        };
        let why = format!("{name} serves another log than {other}");
        Error::unavailable(why).with_help(
            "name only brokers of one log, and connect again; with the journal off, each start of \
             the server begins a new log",
        )
    }

    /// Blocks until one broker is connected, and a little longer for the others, which must serve
    /// the same log. Returns the error of each broker that has failed by then.
    pub fn probe_brokers(&mut self) -> Result<Vec<Error>> {
        self.wait_for_connection()?;
        let deadline = self.remote.clock.now() + HEAD_START;
        self.block_on(|pool, now| {
            pool.maintain(now);
            while pool.next_event()?.is_some() {}
            Ok((now >= deadline || pool.has_tried_all()).then_some(()))
        })?;
        let named_error = |connection: &PooledConnection| {
            Some(connection.error.clone()?.with_context(&connection.name))
        };
        Ok(self.connections.iter().filter_map(named_error).collect())
    }

    /// Blocks until a broker is connected, and returns that broker. Discards all events meanwhile.
    pub fn wait_for_connection(&mut self) -> Result<usize> {
        self.block_on(|pool, now| {
            pool.maintain(now);
            while pool.next_event()?.is_some() {}
            Ok(pool.any_connected())
        })
    }

    /// Repeats `attempt` whenever a socket is ready, until it fails or gives a value, or until the
    /// timeout.
    pub fn block_on<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self, MonotonicTime) -> Result<Option<T>>,
    ) -> Result<T> {
        let wait_handle = self.wait_handle();
        let clock = self.remote.clock.clone();
        let mut idle = IdleStrategy::new(false);
        loop {
            let found = wait_handle.wait(&mut idle, HEALTH_CHECK_INTERVAL, || {
                attempt(self, clock.now()).transpose()
            });
            if let Some(result) = found {
                return result;
            }
            self.check_timeout(true, clock.now())?;
        }
    }
}

/// How many bytes to ask a socket for. Memory grows with the bytes that have arrived, and not with
/// the length that a frame claims.
fn read_size(socket: &FramedSocket) -> usize {
    let missing = socket.missing_bytes().unwrap_or(0);
    let for_this_frame = missing.min(socket.unread().len()) + MIN_READ;
    for_this_frame.max(socket.total_received().min(8 * MIN_READ as u64) as usize)
}

// The reasons why a broker cannot be used for now. Each is shown after the broker's address.

fn socket_error(error: &io::Error) -> Error {
    let source = || io::Error::new(error.kind(), error.to_string());
    let outage = |why: &str| Error::unavailable(why).with_source(source());
    match error.kind() {
        ErrorKind::UnexpectedEof => outage("the broker has closed the connection"),
        ErrorKind::ConnectionRefused => outage("nothing listens there")
            .with_help("start a broker with `embarcadero serve --listen`, or see in the server's log what it waits for"),
        NOT_LOOPBACK => Error::invalid(format!("not sending the token in clear: {error}"))
            .with_help("turn TLS on with --tls-ca, or on a network that you trust pass --insecure"),
        ErrorKind::InvalidData => outage(&error.to_string())
            .with_help("--tls-ca turns TLS on, and must fit the broker's tls.cert"),
        _ => outage(&error.to_string()),
    }
}

fn no_answer(waited: Duration) -> Error {
    let why = format!("the broker has not answered in {waited:?}");
    Error::unavailable(why)
        .with_help("the broker may be frozen, or another program may listen at its address")
}

pub(super) fn restarting() -> Error {
    Error::unavailable("the broker's server is restarting")
}

fn earlier_incarnation() -> Error {
    let why = "the broker serves an earlier start of the log than this client has seen";
    Error::unavailable(why).with_help(
        "if that lasts, the log was repaired or replaced by a copy: restart its clients, and start \
         a follower on an empty directory",
    )
}

fn not_a_broker() -> Error {
    let why = "the program at this address does not answer as a broker of this release would";
    Error::unavailable(why)
        .with_help("check the address, and upgrade the brokers before their clients")
}

fn needs_tls() -> Error {
    Error::unavailable("the broker speaks only TLS")
        .with_help("name the certificates to trust, with --tls-ca")
}
