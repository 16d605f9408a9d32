//! One connection, from its hello to its end: what it is doing, and what it waits for.

mod frames;
mod timers;

use std::task::Waker;
use std::time::Duration;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::FramedSocket;
use embarcadero_io::net::committee_key::CommitteeKey;
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::wire::{self, BrokerFrame, TrailingBytes};
use embarcadero_protocol::{Error, MonotonicTime, Result};
use timers::Timers;

use super::budget::BudgetPermit;
use super::copying::Copying;
use super::gate::Pass;
use super::hub::BrokerContext;
use super::port::Port;
use super::publishing::{PEEK, Publishing};
use super::reading::Reading;
use super::{ConnectionId, LARGE};

/// What is read at once.
pub const CHUNK: usize = 32 << 10;
/// A batch that lacks this many bytes is read straight into the lane.
const BULK: usize = 4 << 10;
/// Nothing is read from a peer while this many bytes wait for it to read them.
const BACKLOG: usize = 64 << 10;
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
    Calling(BlockingTask<Result<AdminReply>>),
    Publishing(Box<Publishing>),
    Reading(Reading),
    Copying(Copying),
    /// It has been told why, and has this long left to read that.
    Closing(Duration),
}

pub struct BrokerConnection {
    id: ConnectionId,
    pub peer: String,
    pub channel: FramedSocket,
    pub next: Next,
    /// Whether it is in the hub's queue for a turn, for the lane, and for the log.
    pub queued: [bool; 3],
    waker: Waker,
    /// None until its hello.
    pub pass: Option<Pass>,
    /// The key that its stream is secured with. Only a peer that holds the key can send a frame then.
    member_key: Option<CommitteeKey>,
    role: Role,
    /// Whether its last batch was large enough to be read straight into the lane.
    is_bulky: bool,
    grant: Option<BudgetPermit>,
    /// When its epoch began, and the frames that it has sent in that.
    quota: (MonotonicTime, u32),
    /// Counts the frames that have been dealt with.
    pub served: u64,
    timers: Timers,
    _descriptor: Option<BudgetPermit>,
}

impl BrokerConnection {
    pub fn new(
        id: ConnectionId,
        peer: String,
        channel: FramedSocket,
        waker: Waker,
        descriptor: Option<BudgetPermit>,
    ) -> Self {
        let (queued, pass, is_bulky, grant, quota, served, timers) = Default::default();
        let next = Next::Again;
        let role = Role::Idle;
        Self {
            id,
            peer,
            channel,
            next,
            queued,
            waker,
            pass,
            member_key: None,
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
        let has_ended = self.channel.failure().is_some();
        let is_flushed = self.channel.unsent_bytes() == 0;
        match self.role {
            _ if self.channel.has_write_failed() => true,
            Role::Closing(left) => left.is_zero() || has_ended && is_flushed,
            Role::Reading(_) | Role::Copying(_) => has_ended,
            // A peer that has only finished writing still gets its answers.
            Role::Calling(_) => false,
            _ => {
                has_ended
                    && is_flushed
                    && !self.is_owed()
                    && self.channel.missing_bytes() != Some(0)
            }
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
            Role::Reading(_) | Role::Copying(_) => return true,
            Role::Idle => false,
        };
        !is_busy && self.channel.unsent_bytes() < BACKLOG
    }

    /// Whether the rest of its next frame is to go from the socket straight to the lane.
    fn is_divertible(&self) -> bool {
        let lacking = self.channel.missing_bytes().unwrap_or(0);
        let arrived = self.channel.unread().len();
        matches!(self.role, Role::Publishing(_))
            && lacking >= BULK
            && (wire::LENGTH_BYTES + wire::BATCH_HEAD_BYTES..=CHUNK + PEEK).contains(&arrived)
    }

    /// How many bytes to read into its inbox now.
    pub fn appetite(&self) -> usize {
        let is_large = self
            .channel
            .peek_frame()
            .is_some_and(|(len, _)| len > LARGE);
        match self.channel.missing_bytes() {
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
    pub fn serve(&mut self, commons: &mut BrokerContext) -> Result<Next> {
        match &mut self.role {
            Role::Closing(_) => {
                self.channel.discard_unread();
                if self.channel.unsent_bytes() > 0 {
                    return Ok(Next::Room);
                }
                self.channel.shutdown_write();
                return Ok(if self.channel.is_readable() {
                    Next::Again
                } else {
                    Next::Event
                });
            }
            Role::Calling(task) => {
                let Some(reply) = task.try_take(&self.waker) else {
                    return Ok(Next::Event);
                };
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
            Role::Copying(copying) => {
                let fed = copying.serve(&mut self.channel, commons, &self.waker)?;
                Ok(if next == Next::Again { next } else { fed })
            }
            Role::Calling(_) => Ok(Next::Again),
            _ => Ok(next),
        }
    }

    fn reply(&mut self, reply: Result<AdminReply>) -> Result<()> {
        let json = serde_json::to_vec(&reply.unwrap_or_else(AdminReply::Error))
            .map_err(Error::system("write JSON"))?;
        self.channel.send(BrokerFrame::Reply {
            json: TrailingBytes(&json),
        });
        Ok(())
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
    pub fn hear(&mut self, frame: BrokerFrame<'static>, port: &mut Port) {
        let Role::Publishing(publishing) = &mut self.role else {
            return;
        };
        // Notices repeat, so a peer that does not read can do without.
        let is_answer = matches!(
            frame,
            BrokerFrame::Verdict { .. } | BrokerFrame::Session { .. }
        );
        if is_answer || self.channel.unsent_bytes() < BACKLOG {
            self.channel.send(publishing.hear(frame, port));
        }
    }

    /// Tells the peer why its connection ends, if there is a reason to give.
    pub fn close(&mut self, error: Option<&Error>, port: Option<&mut Port>) {
        if !self.is_closing() {
            self.turn_into(Role::Closing(LINGER), port);
            error.inspect(|error| {
                self.channel.send(BrokerFrame::Error {
                    json: TrailingBytes(&error.to_json()),
                })
            });
            self.channel.discard_unread();
            self.grant = None;
        }
    }
}
