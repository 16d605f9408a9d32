//! The connections through which a member is spoken to, and who is let in.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_io::net::{self, AcceptedSocket, FramedSocket, Readiness};
use embarcadero_protocol::wire::{
    self, DelegationFrame, FrameDecodeError, TrailingBytes, WireFrame,
};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result, crc32c};
use embarcadero_shm::fork::CloseOnFork;

use super::token_proof::{
    AuthenticatedPeer, HandshakeRole, KeyExchange, ProofExchange, TokenProofVerifier,
    unauthenticated,
};
use super::{
    GroupCredentials, HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES, MAX_MEMBERS, MeshWaker, VERSION,
};
use crate::machine::GroupMessage;

/// The most connections that have yet to be let in. A new one displaces the oldest.
const MAX_STRANGERS: usize = 128;
/// What is read at once, unless a frame lacks more.
const CHUNK: usize = 64 << 10;

/// How far a caller has got. The number is the index of the member that it says it is.
enum InboundHandshakeStage {
    AwaitingHello,
    AwaitingProof(usize, ProofExchange),
    /// The log is checking the caller's proof. This member's own is sent only if that succeeds.
    Checking {
        member: usize,
        session: AuthenticatedPeer,
        own_proof: Vec<u8>,
    },
    /// It has a session if the members have tokens.
    Open(usize, Option<AuthenticatedPeer>),
}

struct InboundConnection {
    channel: FramedSocket,
    stage: InboundHandshakeStage,
    since: MonotonicTime,
}

pub struct InboundConnections {
    listeners: Vec<CloseOnFork<TcpListener>>,
    tls: Option<TlsAcceptor>,
    alarm: Arc<MeshWaker>,
    credentials: GroupCredentials,
    /// Oldest first.
    connections: Vec<InboundConnection>,
    /// The last that it has given a caller, for a while.
    pub refusal: Option<(MonotonicTime, Error)>,
}

/// Checks a caller's first frame. Returns the member that it says it is, and its public key.
fn check_hello<'a>(
    credentials: &GroupCredentials,
    frame: Result<DelegationFrame<'a>, FrameDecodeError>,
) -> Result<(usize, &'a [u8])> {
    let GroupCredentials {
        names,
        own_index: me,
        ..
    } = credentials;
    let Ok(DelegationFrame::Hello {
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
        .filter(|it| it != me && group == credentials.group_digest)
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
fn take_control_frame(channel: &mut FramedSocket) -> Result<Option<Vec<u8>>> {
    loop {
        if channel
            .peek_frame()
            .is_some_and(|(len, _)| len > wire::MAX_CONTROL_FRAME)
        {
            return Err(Error::invalid("it does not speak TLS, or this is no hello"));
        }
        if channel.missing_bytes() == Some(0) {
            let frame = channel.take_frame();
            return Ok(Some(channel.frame_bytes(frame).to_vec()));
        }
        if !channel.receive(wire::MAX_CONTROL_FRAME) {
            return Ok(None);
        }
    }
}

impl InboundConnection {
    fn member(&self) -> Option<usize> {
        if let InboundHandshakeStage::Open(member, _) = self.stage {
            Some(member)
        } else {
            None
        }
    }

    /// Takes the handshake as far as it can go now. After an error the connection must be dropped.
    fn admit(
        &mut self,
        credentials: &GroupCredentials,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
    ) -> Result<()> {
        let channel = &mut self.channel;
        let mut stage = std::mem::replace(&mut self.stage, InboundHandshakeStage::AwaitingHello);
        self.stage = loop {
            stage = match stage {
                InboundHandshakeStage::AwaitingHello => {
                    let Some(frame) = take_control_frame(channel)? else {
                        break stage;
                    };
                    let (member, key) = check_hello(credentials, DelegationFrame::decode(&frame))?;
                    if credentials.token.is_none() {
                        channel.send(DelegationFrame::Welcome {});
                        break InboundHandshakeStage::Open(member, None);
                    }
                    let exchange = KeyExchange::new()?;
                    let own_key = exchange.public_key.clone();
                    let handshake =
                        exchange.finish(credentials, HandshakeRole::Listener, member, key)?;
                    channel.send(DelegationFrame::Challenge { key: &own_key });
                    InboundHandshakeStage::AwaitingProof(member, handshake)
                }
                InboundHandshakeStage::AwaitingProof(member, handshake) => {
                    let Some(frame) = take_control_frame(channel)? else {
                        break InboundHandshakeStage::AwaitingProof(member, handshake);
                    };
                    let Ok(DelegationFrame::Proof { proof }) = DelegationFrame::decode(&frame)
                    else {
                        return Err(unauthenticated("it needs proof of a token"));
                    };
                    let own_proof = handshake.own_proof.clone();
                    InboundHandshakeStage::Checking {
                        member,
                        session: handshake.accept(proof, verifier)?,
                        own_proof,
                    }
                }
                InboundHandshakeStage::Checking {
                    member,
                    mut session,
                    own_proof,
                } => {
                    session.poll(verifier, now)?;
                    if !session.is_verified() {
                        break InboundHandshakeStage::Checking {
                            member,
                            session,
                            own_proof,
                        };
                    }
                    channel.send(DelegationFrame::Proof { proof: &own_proof });
                    InboundHandshakeStage::Open(member, Some(session))
                }
                InboundHandshakeStage::Open(..) => break stage,
            };
        };
        Ok(())
    }

    fn serve(
        &mut self,
        credentials: &GroupCredentials,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
        mut deliver: impl FnMut(usize, GroupMessage),
    ) -> Result<()> {
        if self.member().is_none() {
            self.admit(credentials, verifier, now)?;
        }
        let InboundHandshakeStage::Open(member, session) = &mut self.stage else {
            return Ok(());
        };
        if let Some(session) = session {
            session.poll(verifier, now)?;
        }
        let channel = &mut self.channel;
        let garbled = || Error::new(ErrorCode::NoServer, "a message has been damaged on its way");
        let lacking = channel.missing_bytes().unwrap_or(0);
        channel.receive(
            CHUNK.max(
                Some(lacking)
                    .filter(|&it| it <= MAX_FRAME_BYTES)
                    .ok_or_else(garbled)?,
            ),
        );
        while channel.missing_bytes() == Some(0) {
            let frame = channel.take_frame();
            let decode = |body: &[u8]| postcard::from_bytes::<GroupMessage>(body).ok();
            let message = match (
                DelegationFrame::decode(channel.frame_bytes(frame)),
                session.as_mut(),
            ) {
                (
                    Ok(DelegationFrame::Message {
                        crc,
                        body: TrailingBytes(body),
                    }),
                    None,
                ) if crc == crc32c(body) => decode(body),
                (
                    Ok(DelegationFrame::Encrypted {
                        body: TrailingBytes(body),
                    }),
                    Some(session),
                ) => session.decrypt(&mut body.to_vec()).and_then(decode),
                _ => None,
            };
            let members = credentials.names.len();
            deliver(
                *member,
                message
                    .filter(|it| it.is_in_bounds(members))
                    .ok_or_else(garbled)?,
            );
        }
        Ok(())
    }
}

impl InboundConnections {
    pub fn new(
        credentials: GroupCredentials,
        listeners: Vec<CloseOnFork<TcpListener>>,
        tls: Option<TlsAcceptor>,
        alarm: &Arc<MeshWaker>,
    ) -> Result<Self> {
        let watched = listeners
            .iter()
            .try_for_each(|it| alarm.wait_handle.watch(it.get()?));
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

    fn connection(
        &self,
        socket: CloseOnFork<TcpStream>,
        now: MonotonicTime,
    ) -> std::io::Result<InboundConnection> {
        net::configure_socket(socket.get()?)?;
        self.alarm.wait_handle.watch(socket.get()?)?;
        let stream = match &self.tls {
            Some(tls) => tls.accept(Box::new(AcceptedSocket(socket)))?,
            None => Box::new(AcceptedSocket(socket)),
        };
        Ok(InboundConnection {
            channel: FramedSocket::new(stream),
            stage: InboundHandshakeStage::AwaitingHello,
            since: now,
        })
    }

    /// Says whether a socket may have more.
    pub(super) fn poll(
        &mut self,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
        mut deliver: impl FnMut(usize, GroupMessage),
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
            connection.channel.set_ready(Readiness::ASSUMED);
            let served = connection.serve(&self.credentials, verifier, now, &mut deliver);
            let is_in = connection.member().is_some();
            let channel = &mut connection.channel;
            if let Err(error) = &served {
                channel.send(DelegationFrame::Error {
                    json: TrailingBytes(&error.to_json()),
                });
                self.refusal = Some((
                    now,
                    error.clone().with_context("this member has told a caller"),
                ));
            }
            channel.flush();
            has_more |= is_in && channel.is_readable();
            let is_late = !is_in && now.since(connection.since) > HANDSHAKE_TIMEOUT;
            served.is_ok() && channel.failure().is_none() && !is_late
        });
        self.thin_out();
        self.refusal
            .take_if(|(at, _)| now.since(*at) > HANDSHAKE_TIMEOUT);
        has_more
    }

    /// Keeps each member's latest connection, and the latest strangers.
    fn thin_out(&mut self) {
        let mut is_seen = [false; MAX_MEMBERS];
        let mut strangers = 0;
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
