//! One connection, from its hello to its end: which frames it may send, and when it is dropped.

use std::task::Waker;
use std::time::Duration;

use super::budget::Grant;
use super::gate::Pass;
use super::hub::Commons;
use super::port::Port;
use super::publishing::{self, Lodging, PEEK, Publishing};
use super::reading::Reading;
use super::{ConnectionId, LARGE, outage, violation};
use crate::client::admin::Reply;
use crate::client::reader::Query;
use crate::net::Channel;
use crate::protocol::wire::{self, Flaw, Frame, FromBroker, Rest, ToBroker};
use crate::protocol::{Checkpoint, Tick};
use crate::sys::Task;
use crate::{Error, ErrorCode, Result};

/// What is read at once.
pub const CHUNK: usize = 32 << 10;
/// A batch that lacks this many bytes is read straight into the lane.
const BULK: usize = 4 << 10;
/// The bytes of frames that a connection may have served in one turn.
const TURN_BYTES: usize = 256 << 10;
/// Nothing is read from a peer while this many bytes wait for it to read them.
const BACKLOG: usize = 64 << 10;
/// How often a reader or a caller is sent a pulse.
const PULSE: Duration = Duration::from_millis(200);
/// How long a hello waits for the broker to find a server that has just started.
const GRACE: Duration = Duration::from_millis(150);
/// How long a peer has to read the error that ends its connection.
const LINGER: Duration = Duration::from_secs(1);

/// What a connection needs before it can be served again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// Bytes, an answer, a helper or a tick: something that will bring it up by itself.
    Event,
    /// Only its turn.
    Again,
    /// Its backlog to be written.
    Room,
    /// Room in the lane.
    Lane,
    /// The log to move.
    Log,
    /// A share of the budget for large frames.
    Memory,
}

enum Role {
    Idle,
    Calling(Task<Result<Reply>>),
    Publishing(Box<Publishing>),
    Reading(Reading),
    /// It has been told why, and has this long left to read that.
    Closing(Duration),
}

/// A connection's timers. They count ticks, so that a pause of the broker's own is held against nobody.
#[derive(Default)]
struct Timers {
    age: Duration,
    /// Since bytes last came of a frame that is not whole.
    stalled: Duration,
    /// Since it took a share of the budget for large frames.
    hoarding: Duration,
    since_pulse: Duration,
    bytes_read: u64,
}

pub struct Connection {
    id: ConnectionId,
    pub peer: String,
    pub channel: Channel,
    pub next: Next,
    /// Whether it is in the hub's queue for a turn, for the lane, and for the log.
    pub queued: [bool; 3],
    waker: Waker,
    /// None until its hello.
    pub pass: Option<Pass>,
    role: Role,
    /// Whether its last batch was large enough to be read straight into the lane.
    is_bulky: bool,
    grant: Option<Grant>,
    /// When its epoch began, and the frames that it has sent in that.
    quota: (Tick, u32),
    /// Counts the frames that have been dealt with.
    pub served: u64,
    timers: Timers,
    _descriptor: Option<Grant>,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        peer: String,
        channel: Channel,
        waker: Waker,
        descriptor: Option<Grant>,
    ) -> Self {
        let (queued, pass, is_bulky, grant, quota, served, timers) = Default::default();
        let (next, role) = (Next::Again, Role::Idle);
        Self {
            id,
            peer,
            channel,
            next,
            queued,
            waker,
            pass,
            role,
            is_bulky,
            grant,
            quota,
            served,
            timers,
            _descriptor: descriptor,
        }
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.role, Role::Closing(_))
    }

    /// Whether the sequencer has yet to answer something that it has sent.
    pub fn is_owed(&self) -> bool {
        matches!(&self.role, Role::Publishing(publishing) if publishing.owed > 0)
    }

    /// Whether there is no more to do for it.
    pub fn is_spent(&self) -> bool {
        let (has_ended, is_flushed) =
            (self.channel.failure().is_some(), self.channel.backlog() == 0);
        match self.role {
            _ if self.channel.is_mute() => true,
            Role::Closing(left) => left.is_zero() || has_ended && is_flushed,
            Role::Reading(_) => has_ended,
            // A peer that has only finished writing still gets its answers.
            Role::Calling(_) => false,
            _ => has_ended && is_flushed && !self.is_owed() && self.channel.lacking() != Some(0),
        }
    }

    pub fn is_reader(&self) -> bool {
        matches!(self.role, Role::Reading(_))
    }

    fn takes_frames(&self) -> bool {
        let is_busy = match &self.role {
            Role::Calling(_) | Role::Closing(_) => true,
            Role::Publishing(publishing) => publishing.is_asking,
            // Its backlog is no fault of its own.
            Role::Reading(_) => return true,
            Role::Idle => false,
        };
        !is_busy && self.channel.backlog() < BACKLOG
    }

    /// Whether the rest of its next frame is to go from the socket straight to the lane.
    fn is_divertible(&self) -> bool {
        let (lacking, arrived) = (self.channel.lacking().unwrap_or(0), self.channel.unread().len());
        lacking >= BULK && (wire::PREFIX + wire::BATCH_HEAD..=CHUNK + PEEK).contains(&arrived)
    }

    /// How many bytes to read into its inbox now.
    pub fn appetite(&self) -> usize {
        let is_large = self.channel.peek().is_some_and(|(len, _)| len > LARGE);
        match self.channel.lacking() {
            _ if !self.channel.is_readable() => 0,
            _ if self.is_closing() => CHUNK,
            _ if !self.takes_frames() || self.is_divertible() => 0,
            Some(0) => 0,
            Some(_) if is_large && self.grant.is_none() => {
                PEEK * usize::from(self.channel.unread().len() < PEEK)
            }
            Some(lacking) if self.channel.unread().len() >= PEEK => {
                lacking + if self.is_bulky { PEEK } else { CHUNK }
            }
            _ if self.is_bulky => PEEK,
            _ => CHUNK,
        }
    }

    /// Deals with what has come, and gives a reader what is next.
    pub fn serve(&mut self, commons: &mut Commons) -> Result<Next> {
        match &mut self.role {
            Role::Closing(_) => {
                self.channel.discard_unread();
                if self.channel.backlog() > 0 {
                    return Ok(Next::Room);
                }
                self.channel.finish();
                return Ok(if self.channel.is_readable() { Next::Again } else { Next::Event });
            }
            Role::Calling(task) => {
                let Some(reply) = task.check(&self.waker) else { return Ok(Next::Event) };
                self.reply(reply)?;
                self.role = Role::Idle;
            }
            _ => {}
        }
        let next = self.take_frames(commons)?;
        match &mut self.role {
            Role::Reading(reading) => {
                let fed = reading.serve(&mut self.channel, commons, &self.waker)?;
                Ok(if next == Next::Again { next } else { fed })
            }
            Role::Calling(_) => Ok(Next::Again),
            _ => Ok(next),
        }
    }

    fn reply(&mut self, reply: Result<Reply>) -> Result<()> {
        let json = serde_json::to_vec(&reply.unwrap_or_else(Reply::Error))
            .map_err(Error::system("write JSON"))?;
        self.channel.send(FromBroker::Reply { json: Rest(&json) });
        Ok(())
    }

    fn take_frames(&mut self, commons: &mut Commons) -> Result<Next> {
        if commons.now.since(self.quota.0) >= Tick::EPOCH {
            self.quota = (commons.now, 0);
        }
        let mut bytes = 0;
        while self.takes_frames() && !commons.is_stopping {
            let Some((len, body)) = self.channel.peek() else { break };
            self.check_length(len, body, commons)?;
            if bytes > TURN_BYTES || self.quota.1 >= commons.limits.frames_per_epoch {
                return Ok(Next::Again);
            }
            if len > LARGE && self.grant.is_none() {
                self.grant = commons.inbound.take(len);
                if self.grant.is_none() {
                    return Ok(Next::Memory);
                }
            }
            if body.len() < len && !(self.is_divertible() && self.channel.is_readable()) {
                break;
            }
            if let Some(next) = self.take_frame(commons)? {
                return Ok(next);
            }
            (bytes, self.quota.1, self.served) = (bytes + len, self.quota.1 + 1, self.served + 1);
            (self.grant, self.is_bulky, self.timers.hoarding) =
                (None, len >= 4 * BULK, Duration::ZERO);
        }
        Ok(match self.channel.backlog() {
            _ if commons.is_stopping => Next::Event,
            _ if self.appetite() > 0 => Next::Again,
            BACKLOG.. => Next::Room,
            _ => Next::Event,
        })
    }

    /// Refuses a frame by its first bytes, before any memory is spent on it.
    fn check_length(&self, len: usize, body: &[u8], commons: &Commons) -> Result<()> {
        let policy = commons.berth.as_ref().map(|berth| &berth.policy);
        match (&self.role, policy) {
            _ if len <= wire::MAX_CONTROL => Ok(()),
            _ if self.pass.is_none() => Err(foreign(self.channel.unread())),
            (Role::Publishing(_), Some(policy))
                if body.first().is_none_or(|&kind| kind == wire::BATCH) =>
            {
                let size = len - wire::BATCH_HEAD;
                if size > size_of::<Checkpoint>() + policy.max_batch() {
                    Err(publishing::too_large(size, policy))
                } else {
                    Ok(())
                }
            }
            _ => Err(violation(format_args!(
                "a frame of {len} bytes is over the limit of {}",
                wire::MAX_CONTROL
            ))),
        }
    }

    /// Returns what the frame has to wait for, if it could not be dealt with.
    fn take_frame(&mut self, commons: &mut Commons) -> Result<Option<Next>> {
        let frame = ToBroker::decode(self.channel.peek().expect("it has been seen").1);
        let Some(pass) = &self.pass else {
            let Ok(ToBroker::Hello {
                magic: wire::MAGIC,
                version: version @ 1..,
                incarnation,
                token,
            }) = frame
            else {
                return Err(foreign(self.channel.unread()));
            };
            let Some(berth) = commons.berth.as_ref().filter(|berth| berth.is_served()) else {
                return if self.timers.age < GRACE {
                    Ok(Some(Next::Event))
                } else {
                    Err(outage("no server is serving its log"))
                };
            };
            if !commons.gate.is_at(berth.seat.tokens()) {
                return Ok(Some(Next::Event));
            }
            let pass = self.pass.insert(
                commons
                    .gate
                    .admit(token, commons.limits.needs_tokens || berth.policy.needs_tokens)?,
            );
            self.channel.take();
            self.channel.send(berth.welcome(version, incarnation, &pass.actor));
            return Ok(None);
        };
        let frame = frame.map_err(|flaw| match flaw {
            Flaw::UnknownKind(kind) => violation(format_args!("there is no frame of kind {kind}")),
            Flaw::Malformed => {
                violation("a frame is too short for its kind, or has a field out of range")
            }
        })?;
        let berth = commons.berth.as_mut().expect("no greeted connection outlives its berth");
        let lodging = match (frame, &mut self.role) {
            (ToBroker::Batch { .. }, Role::Publishing(publishing)) => {
                let (head, policy) =
                    (publishing::head_of(frame).expect("it is a batch"), berth.policy);
                return Ok(
                    match publishing.lodge(head, &mut self.channel, &policy, berth.port()?)? {
                        Lodging::Done => None,
                        Lodging::NoRoom => Some(Next::Lane),
                        Lodging::Incomplete => {
                            Some(if self.channel.is_readable() { Next::Again } else { Next::Event })
                        }
                    },
                );
            }
            (ToBroker::CannotRetry { client_seq }, Role::Publishing(publishing)) => {
                publishing.relay(Some(client_seq), berth.port()?)?
            }
            (ToBroker::Close {}, Role::Publishing(publishing)) => {
                publishing.relay(None, berth.port()?)?
            }
            (ToBroker::Open { .. } | ToBroker::Join { .. }, Role::Publishing(publishing))
                if publishing.owed > 0 =>
            {
                return Ok(Some(Next::Event));
            }
            (ToBroker::Open { .. } | ToBroker::Join { .. }, Role::Idle | Role::Publishing(_)) => {
                let Some(publishing) =
                    Publishing::begin(frame, self.id, &pass.actor, berth.port()?)?
                else {
                    return Ok(Some(Next::Lane));
                };
                self.turn_into(Role::Publishing(Box::new(publishing)), berth.port.as_mut());
                Lodging::Done
            }
            (ToBroker::Read { start, end, durable, reliable, events }, Role::Idle) => {
                let (query, berth) = (
                    Query { start, end, durable, reliable, events },
                    commons.berth.as_ref().expect("it has just been used"),
                );
                self.role = Role::Reading(Reading::begin(query, berth, commons)?);
                Lodging::Done
            }
            (ToBroker::Relax { relaxed }, Role::Reading(reading)) => {
                reading.relax(relaxed);
                Lodging::Done
            }
            (ToBroker::Call { .. }, Role::Idle) if !commons.gate.is_at(berth.seat.tokens()) => {
                return Ok(Some(Next::Event));
            }
            (ToBroker::Call { json: Rest(json) }, Role::Idle) => {
                match commons.calls.put_through(
                    json,
                    &pass.actor,
                    commons.gate.is_admin(pass),
                    &commons.log,
                ) {
                    Ok(task) => self.role = Role::Calling(task),
                    Err(error) => self.reply(Err(error))?,
                }
                Lodging::Done
            }
            _ => return Err(violation("a frame does not fit what the connection is doing")),
        };
        if lodging == Lodging::NoRoom {
            return Ok(Some(Next::Lane));
        }
        self.channel.take();
        Ok(None)
    }

    fn turn_into(&mut self, role: Role, port: Option<&mut Port>) {
        if let Role::Publishing(before) = std::mem::replace(&mut self.role, role)
            && let Some((session, port)) = before.session.zip(port)
        {
            port.dismiss(session, self.id);
        }
    }

    /// Passes on an answer or a notice.
    #[inline]
    pub fn hear(&mut self, frame: FromBroker<'static>, port: &mut Port) {
        let Role::Publishing(publishing) = &mut self.role else { return };
        // Notices repeat, so a peer that does not read can do without.
        let is_answer = matches!(frame, FromBroker::Verdict { .. } | FromBroker::Session { .. });
        if is_answer || self.channel.backlog() < BACKLOG {
            self.channel.send(publishing.hear(frame, port));
        }
    }

    /// Tells the peer why its connection ends, if there is a reason to give.
    pub fn close(&mut self, error: Option<&Error>, port: Option<&mut Port>) {
        if !self.is_closing() {
            self.turn_into(Role::Closing(LINGER), port);
            error.inspect(|error| {
                self.channel.send(FromBroker::Error { json: Rest(&error.to_json()) })
            });
            self.channel.discard_unread();
            self.grant = None;
        }
    }

    /// Lets time pass. Returns whether the connection should have a turn.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        is_memory_wanted: bool,
        commons: &Commons,
    ) -> Result<bool> {
        let (timeout, bytes_read) = (commons.limits.timeout, self.channel.traffic().0);
        let has_read = std::mem::replace(&mut self.timers.bytes_read, bytes_read) != bytes_read;
        let is_partial = !self.channel.unread().is_empty() && self.channel.lacking() != Some(0);
        let is_stalled = is_partial && !has_read && self.next == Next::Event && self.takes_frames();
        let is_hoarding = self.grant.is_some() && self.next != Next::Lane
            || matches!(&self.role, Role::Reading(it) if it.holds_grant());
        let count =
            |timer: Duration, is_running| if is_running { timer + elapsed } else { Duration::ZERO };
        let timers = &mut self.timers;
        (timers.age, timers.since_pulse) = (timers.age + elapsed, timers.since_pulse + elapsed);
        (timers.stalled, timers.hoarding) =
            (count(timers.stalled, is_stalled), count(timers.hoarding, is_hoarding));
        let wants_pulse = match &mut self.role {
            Role::Closing(left) => {
                *left = left.saturating_sub(elapsed);
                return Ok(left.is_zero());
            }
            _ if self.pass.is_none() && timers.age > timeout => {
                return Err(overdue("it has not authenticated", timeout));
            }
            _ if timers.stalled > timeout => {
                return Err(overdue("the rest of a frame has not come", timeout));
            }
            _ if timers.hoarding > timeout && is_memory_wanted => {
                return Err(overdue(
                    "others wait for memory, and its large frame has not got through",
                    timeout,
                ));
            }
            Role::Publishing(publishing) => {
                publishing.owed > 0 || has_read || matches!(self.next, Next::Lane | Next::Memory)
            }
            Role::Reading(reading) if reading.is_over() => false,
            Role::Reading(_) | Role::Calling(_) => timers.since_pulse >= PULSE,
            Role::Idle => self.pass.is_some() && self.channel.lacking() == Some(0),
        };
        let pulse = commons
            .berth
            .as_ref()
            .filter(|_| wants_pulse && self.channel.backlog() == 0)
            .map(|berth| berth.pulse());
        if let Some(pulse) = pulse {
            let position =
                if let Role::Reading(reading) = &self.role { reading.position() } else { None };
            position.into_iter().chain([pulse]).for_each(|frame| self.channel.send(frame));
            self.timers.since_pulse = Duration::ZERO;
        }
        let awaits_start = matches!(&self.role, Role::Reading(reading) if !reading.is_over() && reading.position().is_none());
        let is_kept_waiting = self.next == Next::Event && self.channel.lacking() == Some(0);
        Ok(pulse.is_some() || awaits_start || is_kept_waiting || self.next == Next::Memory)
    }
}

fn overdue(what: &str, timeout: Duration) -> Error {
    Error::new(ErrorCode::NoServer, format!("{what} in {timeout:?}"))
}

/// The error for a first frame that is no hello.
fn foreign(bytes: &[u8]) -> Error {
    match bytes {
        [0x16, 3, ..] => violation("it speaks TLS, and this broker has no tls.cert"),
        _ => violation(format_args!(
            "\"{}\" is no hello",
            bytes[..bytes.len().min(16)].escape_ascii()
        )),
    }
}
