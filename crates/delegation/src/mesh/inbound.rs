//! The connections through which a member is spoken to, and who is let in.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use embarcadero_io::net::tls::Acceptor;
use embarcadero_io::net::{self, Accepted, Channel, Readiness};
use embarcadero_protocol::wire::{self, Flaw, Frame, InGroup, Rest};
use embarcadero_protocol::{Error, ErrorCode, Result, Tick, crc32c};
use embarcadero_shm::fork::CloseOnFork;

use super::handshake::{Handshake, KeyExchange, Role, Session, Verifier, unauthenticated};
use super::{Alarm, Credentials, GREETING_TIMEOUT, MAX_FRAME, MAX_MEMBERS, VERSION};
use crate::machine::Message;

/// The most connections that have yet to be let in. A new one displaces the oldest.
const MAX_STRANGERS: usize = 128;
/// What is read at once, unless a frame lacks more.
const CHUNK: usize = 64 << 10;

/// How far a caller has got. The number is the index of the member that it says it is.
enum Stage {
    AwaitingHello,
    AwaitingProof(usize, Handshake),
    /// The log is checking the caller's proof. This member's own is sent only if that succeeds.
    Checking {
        member: usize,
        session: Session,
        own_proof: Vec<u8>,
    },
    /// It has a session if the members have tokens.
    Open(usize, Option<Session>),
}

struct Connection {
    channel: Channel,
    stage: Stage,
    since: Tick,
}

pub struct Inbound {
    listeners: Vec<CloseOnFork<TcpListener>>,
    tls: Option<Acceptor>,
    alarm: Arc<Alarm>,
    credentials: Credentials,
    /// Oldest first.
    connections: Vec<Connection>,
    /// The last that it has given a caller, for a while.
    pub refusal: Option<(Tick, Error)>,
}

/// Checks a caller's first frame. Returns the member that it says it is, and its public key.
fn check_hello<'a>(
    credentials: &Credentials,
    frame: Result<InGroup<'a>, Flaw>,
) -> Result<(usize, &'a [u8])> {
    let Credentials { names, me, .. } = credentials;
    let Ok(InGroup::Hello {
        magic: wire::MAGIC,
        version,
        group,
        from,
        to,
        key,
    }) = frame
    else {
        return Err(Error::invalid(
            "this is a member of a delegation group, and no broker",
        ));
    };
    if version < VERSION || to != names[*me] {
        return Err(Error::invalid(format!(
            "this is {:?}, of version {VERSION}",
            names[*me]
        )));
    }
    let member = names.iter().position(|name| name == from);
    let member = member
        .filter(|it| it != me && group == credentials.group)
        .ok_or_else(|| {
            Error::invalid(
                "it has another log, stream, list of names, range, endorsements or dead_after",
            )
            .with_help("give all members the same")
        })?;
    if credentials.token.is_some() == key.is_empty() {
        let why = if key.is_empty() {
            "it needs a token"
        } else {
            "it has no token"
        };
        return Err(unauthenticated(why).with_help("give a token to every member, or to none"));
    }
    Ok((member, key))
}

/// Takes the next frame of a handshake, if all of it has come.
fn take_control_frame(channel: &mut Channel) -> Result<Option<Vec<u8>>> {
    loop {
        if channel
            .peek()
            .is_some_and(|(len, _)| len > wire::MAX_CONTROL)
        {
            return Err(Error::invalid("it does not speak TLS, or this is no hello"));
        }
        if channel.lacking() == Some(0) {
            let frame = channel.take();
            return Ok(Some(channel.recall(frame).to_vec()));
        }
        if !channel.fill(wire::MAX_CONTROL) {
            return Ok(None);
        }
    }
}

impl Connection {
    fn member(&self) -> Option<usize> {
        if let Stage::Open(member, _) = self.stage {
            Some(member)
        } else {
            None
        }
    }

    /// Takes the handshake as far as it can go now. After an error the connection must be dropped.
    fn admit(&mut self, credentials: &Credentials, verifier: &Verifier, now: Tick) -> Result<()> {
        let channel = &mut self.channel;
        let mut stage = std::mem::replace(&mut self.stage, Stage::AwaitingHello);
        self.stage = loop {
            stage = match stage {
                Stage::AwaitingHello => {
                    let Some(frame) = take_control_frame(channel)? else {
                        break stage;
                    };
                    let (member, key) = check_hello(credentials, InGroup::decode(&frame))?;
                    if credentials.token.is_none() {
                        channel.send(InGroup::Welcome {});
                        break Stage::Open(member, None);
                    }
                    let exchange = KeyExchange::new()?;
                    let own_key = exchange.public_key.clone();
                    let handshake = exchange.finish(credentials, Role::Listener, member, key)?;
                    channel.send(InGroup::Challenge { key: &own_key });
                    Stage::AwaitingProof(member, handshake)
                }
                Stage::AwaitingProof(member, handshake) => {
                    let Some(frame) = take_control_frame(channel)? else {
                        break Stage::AwaitingProof(member, handshake);
                    };
                    let Ok(InGroup::Proof { proof }) = InGroup::decode(&frame) else {
                        return Err(unauthenticated("it needs proof of a token"));
                    };
                    let own_proof = handshake.own_proof.clone();
                    Stage::Checking {
                        member,
                        session: handshake.accept(proof, verifier)?,
                        own_proof,
                    }
                }
                Stage::Checking {
                    member,
                    mut session,
                    own_proof,
                } => {
                    session.poll(verifier, now)?;
                    if !session.is_verified() {
                        break Stage::Checking {
                            member,
                            session,
                            own_proof,
                        };
                    }
                    channel.send(InGroup::Proof { proof: &own_proof });
                    Stage::Open(member, Some(session))
                }
                Stage::Open(..) => break stage,
            };
        };
        Ok(())
    }

    fn serve(
        &mut self,
        credentials: &Credentials,
        verifier: &Verifier,
        now: Tick,
        mut deliver: impl FnMut(usize, Message),
    ) -> Result<()> {
        if self.member().is_none() {
            self.admit(credentials, verifier, now)?;
        }
        let Stage::Open(member, session) = &mut self.stage else {
            return Ok(());
        };
        if let Some(session) = session {
            session.poll(verifier, now)?;
        }
        let channel = &mut self.channel;
        let garbled = || Error::new(ErrorCode::NoServer, "a message has been damaged on its way");
        let lacking = channel.lacking().unwrap_or(0);
        channel.fill(
            CHUNK.max(
                Some(lacking)
                    .filter(|&it| it <= MAX_FRAME)
                    .ok_or_else(garbled)?,
            ),
        );
        while channel.lacking() == Some(0) {
            let frame = channel.take();
            let decode = |body: &[u8]| postcard::from_bytes::<Message>(body).ok();
            let message = match (InGroup::decode(channel.recall(frame)), session.as_mut()) {
                (
                    Ok(InGroup::Message {
                        crc,
                        body: Rest(body),
                    }),
                    None,
                ) if crc == crc32c(body) => decode(body),
                (Ok(InGroup::Encrypted { body: Rest(body) }), Some(session)) => {
                    session.decrypt(&mut body.to_vec()).and_then(decode)
                }
                _ => None,
            };
            let members = credentials.names.len();
            deliver(
                *member,
                message
                    .filter(|it| it.is_sound(members))
                    .ok_or_else(garbled)?,
            );
        }
        Ok(())
    }
}

impl Inbound {
    pub fn new(
        credentials: Credentials,
        listeners: Vec<CloseOnFork<TcpListener>>,
        tls: Option<Acceptor>,
        alarm: &Arc<Alarm>,
    ) -> Result<Self> {
        let watched = listeners
            .iter()
            .try_for_each(|it| alarm.vigil.watch(it.get()?));
        watched.map_err(Error::system("watch sockets"))?;
        Ok(Self {
            listeners,
            tls,
            alarm: alarm.clone(),
            credentials,
            connections: Vec::new(),
            refusal: None,
        })
    }

    fn connection(&self, socket: CloseOnFork<TcpStream>, now: Tick) -> std::io::Result<Connection> {
        net::tune(socket.get()?)?;
        self.alarm.vigil.watch(socket.get()?)?;
        let stream = match &self.tls {
            Some(tls) => tls.accept(Box::new(Accepted(socket)))?,
            None => Box::new(Accepted(socket)),
        };
        Ok(Connection {
            channel: Channel::new(stream),
            stage: Stage::AwaitingHello,
            since: now,
        })
    }

    /// Says whether a socket may have more.
    pub(super) fn poll(
        &mut self,
        verifier: &Verifier,
        now: Tick,
        mut deliver: impl FnMut(usize, Message),
    ) -> bool {
        let sockets = self
            .listeners
            .iter()
            .flat_map(|it| std::iter::from_fn(|| net::accept(it).ok()));
        let new: Vec<_> = sockets.take(MAX_STRANGERS).collect();
        let mut has_more = new.len() == MAX_STRANGERS;
        for (socket, _) in new {
            self.connections.extend(self.connection(socket, now));
        }
        self.connections.retain_mut(|connection| {
            connection.channel.note(Readiness::ASSUMED);
            let served = connection.serve(&self.credentials, verifier, now, &mut deliver);
            let (is_in, channel) = (connection.member().is_some(), &mut connection.channel);
            if let Err(error) = &served {
                channel.send(InGroup::Error {
                    json: Rest(&error.to_json()),
                });
                self.refusal = Some((now, error.clone().within("this member has told a caller")));
            }
            channel.flush();
            has_more |= is_in && channel.is_readable();
            let is_late = !is_in && now.since(connection.since) > GREETING_TIMEOUT;
            served.is_ok() && channel.failure().is_none() && !is_late
        });
        self.thin_out();
        self.refusal
            .take_if(|(at, _)| now.since(*at) > GREETING_TIMEOUT);
        has_more
    }

    /// Keeps each member's latest connection, and the latest strangers.
    fn thin_out(&mut self) {
        let (mut is_seen, mut strangers) = ([false; MAX_MEMBERS], 0);
        for index in (0..self.connections.len()).rev() {
            let is_spare = match self.connections[index].member() {
                Some(member) => std::mem::replace(&mut is_seen[member], true),
                None => {
                    strangers += 1;
                    strangers > MAX_STRANGERS
                }
            };
            if is_spare {
                self.connections.remove(index);
            }
        }
    }
}
