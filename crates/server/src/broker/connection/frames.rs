//! Which frames a connection may send, and what becomes of each.

use std::time::Duration;

use embarcadero_protocol::wire::{self, ClientFrame, FrameDecodeError, TrailingBytes, WireFrame};
use embarcadero_protocol::{AppendConditions, Checkpoint, Error, MonotonicTime, Result};
use embarcadero_storage::read::ReadQuery;

use super::{BACKLOG, BULK, BrokerConnection, Next, Role};
use crate::broker::berth::Berth;
use crate::broker::copying::{Copying, Order};
use crate::broker::gate::{Pass, Rights, needs_admin};
use crate::broker::hub::BrokerContext;
use crate::broker::publishing::{self, Lodging, Publishing};
use crate::broker::reading::Reading;
use crate::broker::{LARGE, outage, violation};

/// The bytes of frames that a connection may have served in one turn.
const TURN_BYTES: usize = 256 << 10;
/// How long a hello waits for the broker to find a server that has just started.
const GRACE: Duration = Duration::from_millis(150);

impl BrokerConnection {
    pub(super) fn take_frames(&mut self, commons: &mut BrokerContext) -> Result<Next> {
        if commons.now.since(self.quota.0) >= MonotonicTime::EPOCH {
            self.quota = (commons.now, 0);
        }
        let mut bytes = 0;
        while self.takes_frames() && !commons.is_stopping {
            let Some((len, body)) = self.channel.peek_frame() else {
                break;
            };
            self.check_length(len, body, commons)?;
            if bytes > TURN_BYTES || self.quota.1 >= commons.limits.frames_per_epoch {
                return Ok(Next::Again);
            }
            if len > LARGE && self.grant.is_none() {
                self.grant = commons.inbound.try_acquire(len);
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
            bytes += len;
            self.quota.1 += 1;
            self.served += 1;
            self.grant = None;
            self.is_bulky = len >= 4 * BULK;
            self.timers.hoarding = Duration::ZERO;
        }
        Ok(match self.channel.unsent_bytes() {
            _ if commons.is_stopping => Next::Event,
            _ if self.appetite() > 0 => Next::Again,
            BACKLOG.. => Next::Room,
            _ => Next::Event,
        })
    }

    /// Refuses a frame by its first bytes, before any memory is spent on it.
    fn check_length(&self, len: usize, body: &[u8], commons: &BrokerContext) -> Result<()> {
        let policy = commons.berth.as_ref().map(|berth| &berth.policy);
        match (&self.role, policy) {
            _ if len <= wire::MAX_CONTROL_FRAME => Ok(()),
            _ if self.pass.is_none() => Err(foreign(self.channel.unread())),
            (Role::Idle, _)
                if len <= wire::MAX_CALL_FRAME
                    && body.first().is_none_or(|&kind| kind == wire::CALL_KIND) =>
            {
                Ok(())
            }
            (Role::Publishing(_), Some(policy))
                if body.first().is_none_or(|&kind| kind == wire::BATCH_KIND) =>
            {
                let size = len - wire::BATCH_HEAD_BYTES;
                if size > size_of::<Checkpoint>() + AppendConditions::MAX_LEN + policy.max_batch() {
                    Err(publishing::too_large(size, policy))
                } else {
                    Ok(())
                }
            }
            _ => Err(violation(format_args!(
                "a frame of {len} bytes is over the limit of {}, or for a call {}",
                wire::MAX_CONTROL_FRAME,
                wire::MAX_CALL_FRAME
            ))),
        }
    }

    /// Begins the handshake in which the peer proves that it holds the committee's secret.
    fn secure_for_member(&mut self, commons: &BrokerContext) -> Result<Option<Next>> {
        let Some(berth) = commons.berth.as_ref().filter(|berth| berth.is_served()) else {
            return self.await_server();
        };
        let key = berth
            .member_key
            .clone()
            .ok_or_else(|| outage("its log has no committee"))?;
        self.channel.take_frame();
        if !self.channel.unread().is_empty() {
            return Err(violation(
                "a member must wait for the broker to begin the handshake",
            ));
        }
        self.channel
            .wrap(|stream| key.secure_accepted(stream))
            .map_err(Error::system("begin a handshake"))?;
        self.member_key = Some(key);
        Ok(None)
    }

    /// Has a connection's first frame wait a moment for a server that has just started.
    fn await_server(&self) -> Result<Option<Next>> {
        if self.timers.age < GRACE {
            Ok(Some(Next::Event))
        } else {
            Err(outage("no server is serving its log"))
        }
    }

    /// Returns what the frame has to wait for, if it could not be dealt with.
    fn take_frame(&mut self, commons: &mut BrokerContext) -> Result<Option<Next>> {
        let frame = ClientFrame::decode(self.channel.peek_frame().expect("it has been seen").1);
        let Some(pass) = &self.pass else {
            if frame == Ok(ClientFrame::Member { magic: wire::MAGIC }) && self.member_key.is_none()
            {
                return self.secure_for_member(commons);
            }
            let Ok(ClientFrame::Hello {
                magic: wire::MAGIC,
                version: version @ 1..,
                incarnation,
                token,
            }) = frame
            else {
                return Err(foreign(self.channel.unread()));
            };
            let is_member = self.member_key.is_some();
            // A region that has replaced the one of the handshake has another secret.
            let admits = |berth: &&Berth| {
                let may_enter = if is_member {
                    berth.member_key == self.member_key
                } else {
                    berth.is_open()
                };
                berth.is_served() && may_enter
            };
            let Some(berth) = commons.berth.as_ref().filter(admits) else {
                return self.await_server();
            };
            let needs_token = commons.limits.needs_tokens || berth.policy.needs_tokens;
            let pass = self.pass.insert(match is_member {
                true => Pass::of_member(),
                false if !commons.gate.is_at(berth.seat.token_digest()) => {
                    return Ok(Some(Next::Event));
                }
                false => commons.gate.admit(token, needs_token)?,
            });
            self.channel.take_frame();
            self.channel
                .send(berth.welcome(version, incarnation, &pass.actor, needs_token));
            return Ok(None);
        };
        let frame = frame.map_err(|flaw| match flaw {
            FrameDecodeError::UnknownKind(kind) => {
                violation(format_args!("there is no frame of kind {kind}"))
            }
            FrameDecodeError::Malformed => {
                violation("a frame is too short for its kind, or has a field out of range")
            }
        })?;
        let berth = commons
            .berth
            .as_mut()
            .expect("no greeted connection outlives its berth");
        let lodging = match (frame, &mut self.role) {
            (ClientFrame::Batch { .. }, Role::Publishing(publishing)) => {
                let head = publishing::head_of(frame).expect("it is a batch");
                let policy = berth.policy;
                return Ok(
                    match publishing.lodge(head, &mut self.channel, &policy, berth.port()?)? {
                        Lodging::Done => None,
                        Lodging::NoRoom => Some(Next::Lane),
                        Lodging::Incomplete => Some(if self.channel.is_readable() {
                            Next::Again
                        } else {
                            Next::Event
                        }),
                    },
                );
            }
            (ClientFrame::CannotRetry { client_seq }, Role::Publishing(publishing)) => {
                publishing.relay(Some(client_seq), berth.port()?)?
            }
            (ClientFrame::Close {}, Role::Publishing(publishing)) => {
                publishing.relay(None, berth.port()?)?
            }
            (ClientFrame::Open { .. } | ClientFrame::Join { .. }, Role::Publishing(publishing))
                if publishing.owed > 0 =>
            {
                return Ok(Some(Next::Event));
            }
            (
                ClientFrame::Open { .. } | ClientFrame::Join { .. },
                Role::Idle | Role::Publishing(_),
            ) => {
                let Some(publishing) =
                    Publishing::begin(frame, self.id, &pass.actor, berth.port()?)?
                else {
                    return Ok(Some(Next::Lane));
                };
                self.turn_into(Role::Publishing(Box::new(publishing)), berth.port.as_mut());
                Lodging::Done
            }
            (
                ClientFrame::Read {
                    scope,
                    start,
                    end,
                    durable,
                    reliable,
                    events,
                },
                Role::Idle,
            ) => {
                let query = ReadQuery {
                    scope,
                    start,
                    end,
                    durable,
                    reliable,
                    events,
                };
                let berth = commons.berth.as_ref().expect("it has just been used");
                self.role = Role::Reading(Reading::begin(query, &pass.actor, berth, commons)?);
                Lodging::Done
            }
            (ClientFrame::Relax { relaxed }, Role::Reading(reading)) => {
                reading.relax(relaxed);
                Lodging::Done
            }
            (ClientFrame::Call { .. } | ClientFrame::Copy { .. }, Role::Idle)
                if !(pass.is_member || commons.gate.is_at(berth.seat.token_digest())) =>
            {
                return Ok(Some(Next::Event));
            }
            (ClientFrame::Copy { .. }, Role::Idle) if commons.gate.rights(pass) == Rights::Use => {
                return Err(needs_admin("copying the log"));
            }
            (
                ClientFrame::Copy {
                    after,
                    time,
                    durable,
                    may_seed,
                    incarnation,
                },
                Role::Idle,
            ) => {
                let is_public_only = commons.gate.rights(pass) != Rights::Administer;
                // The server can say only of durable entries whether they are public.
                let durable = durable || is_public_only;
                let order = Order {
                    after,
                    time,
                    durable,
                    may_seed,
                    incarnation,
                    is_public_only,
                };
                let berth = commons.berth.as_ref().expect("it has just been used");
                self.role = Role::Copying(Copying::begin(order, berth, commons)?);
                Lodging::Done
            }
            (
                ClientFrame::Call {
                    json: TrailingBytes(json),
                },
                Role::Idle,
            ) => {
                match commons
                    .calls
                    .put_through(json, pass, commons.gate.rights(pass), &commons.log)
                {
                    Ok(task) => self.role = Role::Calling(task),
                    Err(error) => self.reply(Err(error))?,
                }
                Lodging::Done
            }
            _ => {
                return Err(violation(
                    "a frame does not fit what the connection is doing",
                ));
            }
        };
        if lodging == Lodging::NoRoom {
            return Ok(Some(Next::Lane));
        }
        self.channel.take_frame();
        Ok(None)
    }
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
