//! One client's connections to its brokers: dialling them, greeting them, redialling with backoff, and
//! knowing when to give up. Nothing here blocks, but for [`BrokerPool::await_line`].

mod greeting;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use embarcadero_io::net::{Dialer, FramedSocket, Readiness, WaitHandle};
use embarcadero_io::{Deadline, HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::wire::{
    self, BrokerFrame, ClientFrame, FrameDecodeError, TrailingBytes, WireFrame,
};
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, MonotonicTime, RegionIdentity, Result};

use super::RemoteLog;
use super::reasons::{broken, silent, stranger, wants_tls};

/// A broker that owes an answer sends a pulse at least four times a second. After this it is given up.
const SILENCE: Duration = Duration::from_secs(2);
/// A client that needs one broker gives each this long before it dials the next as well.
const HEAD_START: Duration = Duration::from_millis(200);
const BACKOFF: Range<Duration> = Duration::from_millis(10)..Duration::from_secs(1);
const MOST_DAMAGED: u32 = 16;
/// The least that is read at once.
const CHUNK: usize = 16 << 10;

/// How many of its brokers a client wants to be connected to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectTo {
    All,
    One,
}

/// What has happened to a fleet. A line is known by its broker's index.
#[derive(Clone, Copy, Debug)]
pub enum PoolEvent {
    Connected(usize),
    Disconnected(usize),
    /// The log has a new region, and every line to the old one is down. Of the entries that the client
    /// has heard of, those after `survivor` are gone; if that `is_exact`, all the others stand.
    RegionReplaced {
        survivor: u64,
        is_exact: bool,
    },
}

#[derive(Default)]
struct PooledConnection {
    name: String,
    channel: Option<FramedSocket>,
    /// The incarnation that its hello named, until the welcome.
    greeting: Option<u64>,
    /// When it was dialled or last heard from or, while it is down, when it is dialled again.
    at: MonotonicTime,
    failures: u32,
    /// As it last reported it. A follower's is its own.
    heartbeat: u64,
    /// As its last welcome said.
    needs_tokens: bool,
    error: Option<Error>,
}

impl PooledConnection {
    fn is_up(&self) -> bool {
        self.channel.is_some() && self.greeting.is_none()
    }
}

pub struct BrokerPool {
    remote: RemoteLog,
    dialer: Box<dyn Dialer>,
    wait_handle: WaitHandle,
    spread: ConnectTo,
    lines: Box<[PooledConnection]>,
    /// The line that is dialled first.
    next: usize,
    /// The log's id and its incarnation, from the first welcome on.
    known: Option<(u128, u64)>,
    policy: ClientPolicy,
    /// Whom the last welcome has said that this client acts for.
    pub actor: String,
    durable: u64,
    patience: Deadline,
    /// Batches that have been damaged on their way, since one was not.
    damaged: u32,
    /// Counts what has happened, and how much of that the waiting threads have been woken for.
    stamp: u64,
    rung: u64,
    changes: VecDeque<PoolEvent>,
    failure: Option<Error>,
}

impl BrokerPool {
    pub fn new(remote: &RemoteLog, spread: ConnectTo, timeout: Duration) -> Result<Self> {
        let mut dialer = remote
            .network
            .dialer()
            .map_err(Error::system("watch sockets"))?;
        let lines: Box<_> = remote
            .network
            .broker_names()
            .into_iter()
            .map(|name| PooledConnection {
                name,
                ..PooledConnection::default()
            })
            .collect();
        let (known, durable, damaged, stamp, rung, changes, failure) = Default::default();
        Ok(Self {
            remote: remote.clone(),
            next: dialer.jitter() as usize % lines.len(),
            wait_handle: dialer.wait_handle(),
            policy: remote.policy(),
            actor: String::new(),
            patience: Deadline::new(timeout, remote.clock.now()),
            dialer,
            spread,
            lines,
            known,
            durable,
            damaged,
            stamp,
            rung,
            changes,
            failure,
        })
    }

    /// One for a client that has seen this incarnation of this log before, and so waits for its brokers.
    pub fn with_known_log(self, RegionIdentity { log, incarnation }: RegionIdentity) -> Self {
        Self {
            known: Some((log, incarnation)),
            ..self
        }
    }

    pub fn remote(&self) -> &RemoteLog {
        &self.remote
    }

    pub fn wait_handle(&self) -> WaitHandle {
        self.wait_handle.clone()
    }

    pub fn brokers(&self) -> Range<usize> {
        0..self.lines.len()
    }

    pub fn policy(&self) -> ClientPolicy {
        self.policy
    }

    /// The log's id and its incarnation, which are zero until a broker has been heard from.
    pub fn identity(&self) -> RegionIdentity {
        self.known
            .map_or_else(RegionIdentity::default, |(log, incarnation)| {
                RegionIdentity { log, incarnation }
            })
    }

    pub fn incarnation(&self) -> u64 {
        self.known.map_or(0, |(_, incarnation)| incarnation)
    }

    /// The last entry that is known to be on disk.
    pub fn durable(&self) -> u64 {
        self.durable
    }

    /// Changes whenever anything has happened.
    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    /// A line that is up.
    pub fn any_connected(&self) -> Option<usize> {
        self.lines.iter().position(PooledConnection::is_up)
    }

    pub fn is_connected(&self, index: usize) -> bool {
        self.lines[index].is_up()
    }

    /// Whether each line is up or has failed.
    pub fn has_tried_all(&self) -> bool {
        self.lines
            .iter()
            .all(|line| line.is_up() || line.error.is_some())
    }

    /// Whether a broker needs tokens, if its line is up or it has refused this client for lack of one.
    pub fn needs_tokens(&self, index: usize) -> Option<bool> {
        let line = &self.lines[index];
        if line.is_up() {
            return Some(line.needs_tokens);
        }
        let is_refused = line.error.as_ref()?.code() == ErrorCode::Unauthenticated;
        (is_refused && self.remote.token.is_empty()).then_some(true)
    }

    /// How long a line that is up has said nothing.
    pub fn silent_for(&self, index: usize, now: MonotonicTime) -> Duration {
        now.since(self.lines[index].at)
    }

    /// A line that owed nothing is asked for something, so its silence counts from now.
    pub fn reset_silence(&mut self, index: usize, now: MonotonicTime) {
        self.lines[index].at = now;
    }

    pub fn backlog(&self, index: usize) -> usize {
        self.lines[index]
            .channel
            .as_ref()
            .map_or(0, FramedSocket::unsent_bytes)
    }

    /// Sends a frame, at the next [`flush`](Self::flush) at the latest. On a line that is down it is lost.
    #[inline]
    pub fn send(&mut self, index: usize, frame: ClientFrame) {
        self.lines[index]
            .channel
            .iter_mut()
            .for_each(|channel| channel.send(frame));
    }

    /// Writes what it can, and wakes the other threads if anything has happened.
    pub fn flush(&mut self) {
        for channel in self
            .lines
            .iter_mut()
            .filter_map(|line| line.channel.as_mut())
        {
            let backlog = channel.unsent_bytes();
            channel.set_ready(Readiness {
                read: false,
                ..Readiness::ASSUMED
            });
            channel.flush();
            self.stamp += u64::from(channel.unsent_bytes() != backlog);
        }
        if std::mem::replace(&mut self.rung, self.stamp) != self.stamp {
            self.wait_handle.wake();
        }
    }

    /// The next thing that has happened, or the error that ends the client.
    pub fn next_event(&mut self) -> Result<Option<PoolEvent>> {
        match self.changes.pop_front() {
            None => self.failure.clone().map_or(Ok(None), Err),
            change => Ok(change),
        }
    }

    /// Dials and greets, and lets each line be [read](Self::pull) again.
    pub fn maintain(&mut self, now: MonotonicTime) {
        for index in self
            .brokers()
            .cycle()
            .skip(self.next)
            .take(self.lines.len())
        {
            if self.lines[index].channel.is_none()
                && self.lines[index].at <= now
                && self.wants_another(now)
            {
                self.dial(index, now);
            }
            let PooledConnection {
                channel: Some(channel),
                greeting,
                ..
            } = &mut self.lines[index]
            else {
                continue;
            };
            channel.set_ready(Readiness::ASSUMED);
            if let Some(named) = *greeting {
                channel.flush();
                self.greet(index, named, now);
            }
        }
        // Nothing is serving, as opposed to an outage that begins later.
        if self.known.is_none()
            && self.failure.is_none()
            && self.lines.iter().all(|line| line.error.is_some())
        {
            self.failure = Some(self.unreachable_error());
        }
    }

    fn wants_another(&self, now: MonotonicTime) -> bool {
        let is_promising = |line: &PooledConnection| {
            line.is_up() || line.channel.is_some() && now.since(line.at) < HEAD_START
        };
        self.failure.is_none()
            && (self.spread == ConnectTo::All || !self.lines.iter().any(is_promising))
    }

    /// Takes a line's next frame for [`frame`](Self::frame), unless none has come since
    /// [`maintain`](Self::maintain). Pulses and errors are dealt with here.
    pub fn next_frame(&mut self, index: usize, now: MonotonicTime) -> Option<Range<usize>> {
        let error = loop {
            let line = &mut self.lines[index];
            let channel = line.channel.as_mut()?;
            if line.greeting.is_some()
                && channel
                    .peek_frame()
                    .is_some_and(|(len, _)| len > wire::MAX_CONTROL_FRAME)
            {
                break if channel.unread().starts_with(&[0x15, 3]) {
                    wants_tls()
                } else {
                    stranger()
                };
            }
            if channel.missing_bytes() != Some(0) {
                // Memory grows with what has come, and not with what a length claims.
                let len = channel
                    .missing_bytes()
                    .unwrap_or(0)
                    .min(channel.unread().len())
                    + CHUNK;
                if !channel
                    .receive(len.max(channel.total_received().min(8 * CHUNK as u64) as usize))
                {
                    break broken(channel.failure()?);
                }
                self.stamp += 1;
                line.at = if line.greeting.is_some() {
                    line.at
                } else {
                    now
                };
                continue;
            }
            let frame = channel.take_frame();
            match BrokerFrame::decode(channel.frame_bytes(frame.clone())) {
                Ok(BrokerFrame::Pulse { heartbeat, durable }) if line.greeting.is_none() => {
                    if std::mem::replace(&mut line.heartbeat, heartbeat) != heartbeat {
                        self.patience.renew();
                    }
                    self.durable = durable;
                }
                Ok(BrokerFrame::Error {
                    json: TrailingBytes(json),
                }) => break Error::from_json(json),
                Ok(BrokerFrame::Welcome { .. } | BrokerFrame::Position { .. }) => {
                    return Some(frame);
                }
                Ok(_) => {
                    line.failures = 0;
                    self.patience.renew();
                    return Some(frame);
                }
                Err(FrameDecodeError::UnknownKind(_)) if line.greeting.is_none() => {}
                Err(_) => break stranger(),
            }
        };
        self.disconnect(index, error, now);
        None
    }

    /// The frame that was last pulled from a line.
    #[inline]
    pub fn decode_frame(&self, index: usize, frame: Range<usize>) -> BrokerFrame<'_> {
        let channel = self.lines[index]
            .channel
            .as_ref()
            .expect("the frame came from it");
        BrokerFrame::decode(channel.frame_bytes(frame)).expect("it was decoded when it was pulled")
    }

    /// Closes a line, which is dialled again after a while unless the error would only recur.
    pub fn disconnect(&mut self, index: usize, error: Error, now: MonotonicTime) {
        let line = &mut self.lines[index];
        if line.is_up() {
            self.changes.push_back(PoolEvent::Disconnected(index));
        }
        let longest = (BACKOFF.start * 2u32.saturating_pow(line.failures.min(16))).min(BACKOFF.end);
        let wait = longest.mul_f64(0.5 + (self.dialer.jitter() % 512) as f64 / 1024.0);
        line.channel = None;
        line.at = now + wait;
        line.failures = line.failures.saturating_add(1);
        if !matches!(
            error.code(),
            ErrorCode::NoServer | ErrorCode::NoFreeLane | ErrorCode::TableFull | ErrorCode::Corrupt
        ) {
            self.failure.get_or_insert_with(|| error.clone());
        }
        self.damaged += u32::from(error.code() == ErrorCode::Corrupt);
        if self.damaged > MOST_DAMAGED {
            self.failure.get_or_insert(Error::system("go on")(
                "batches are damaged on their way again and again",
            ));
        }
        line.error = Some(error);
        self.stamp += 1;
    }

    /// A batch has got through whole.
    #[inline]
    pub fn note_intact_batch(&mut self) {
        self.damaged = 0;
    }

    /// Closes a line that owes something and has said nothing for too long.
    pub fn disconnect_if_silent(&mut self, index: usize, now: MonotonicTime) {
        if self.lines[index].is_up() && self.silent_for(index, now) > SILENCE {
            self.disconnect(index, silent(SILENCE), now);
        }
    }

    /// Closes every line for good.
    pub fn shut_down(&mut self) {
        self.lines
            .iter_mut()
            .for_each(|line| (line.channel, line.at) = (None, MonotonicTime(u64::MAX)));
        self.stamp += 1;
        self.flush();
    }

    /// Fails once the client has waited too long for a sign that the server lives.
    pub fn check_timeout(&mut self, is_waiting: bool, now: MonotonicTime) -> Result<()> {
        if !self.patience.has_expired(is_waiting, now) {
            return Ok(());
        }
        let timeout = self.patience.timeout;
        Err(match self.any_connected() {
            Some(_) => Error::new(
                ErrorCode::NoServer,
                format!("the server has shown no sign of life for {timeout:?}"),
            ),
            None if self.lines.iter().all(|line| line.error.is_none()) => self.unreachable_error(),
            None => self
                .unreachable_error()
                .with_consequence(format_args!("that has not changed in {timeout:?}")),
        })
    }

    /// Why each broker was of no use when it was last tried.
    pub fn unreachable_error(&self) -> Error {
        let errors: Vec<_> = self
            .lines
            .iter()
            .map(|line| {
                line.error
                    .clone()
                    .unwrap_or_else(|| silent(self.patience.timeout))
            })
            .collect();
        let reasons = self
            .lines
            .iter()
            .zip(&errors)
            .map(|(line, error)| format!("{}: {}", line.name, error.message()));
        let is_unanimous = errors.iter().all(|error| error.code() == errors[0].code());
        let code = if is_unanimous {
            errors[0].code()
        } else {
            ErrorCode::NoServer
        };
        let error = Error::new(
            code,
            format!(
                "no broker serves this client ({})",
                reasons.collect::<Vec<_>>().join("; ")
            ),
        );
        errors
            .iter()
            .find_map(Error::help)
            .into_iter()
            .fold(error, Error::with_help)
    }

    /// Blocks until a line is up, and a little longer for the others, which must be of the same log. Returns
    /// why each is of no use that has failed by then.
    pub fn probe_brokers(&mut self) -> Result<Vec<Error>> {
        self.wait_for_connection()?;
        let deadline = self.remote.clock.now() + HEAD_START;
        self.block_on(|fleet, now| {
            fleet.maintain(now);
            while fleet.next_event()?.is_some() {}
            Ok((now >= deadline || fleet.has_tried_all()).then_some(()))
        })?;
        Ok(self
            .lines
            .iter()
            .filter_map(|line| Some(line.error.clone()?.with_context(&line.name)))
            .collect())
    }

    /// Blocks until a line is up, for a client to which nothing else that happens matters.
    pub fn wait_for_connection(&mut self) -> Result<usize> {
        self.block_on(|fleet, now| {
            fleet.maintain(now);
            while fleet.next_event()?.is_some() {}
            Ok(fleet.any_connected())
        })
    }

    /// Waits for the sockets until `attempt` finds something, or the timeout.
    pub fn block_on<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self, MonotonicTime) -> Result<Option<T>>,
    ) -> Result<T> {
        let vigil = self.wait_handle();
        let stopwatch = self.remote.clock.clone();
        let mut idler = IdleStrategy::new(false);
        loop {
            if let Some(found) = vigil.wait(&mut idler, HEALTH_CHECK_INTERVAL, || {
                attempt(self, stopwatch.now()).transpose()
            }) {
                return found;
            }
            self.check_timeout(true, stopwatch.now())?;
        }
    }
}
