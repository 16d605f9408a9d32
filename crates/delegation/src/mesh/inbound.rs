//! The connections on which a member receives messages, and the listener's side of their handshake.

use std::io;

use embarcadero_io::net::{
    FramedSocket, IncomingConnection, Listener, ProgressWaitHandle, SocketReadiness, handshake,
};
use embarcadero_protocol::wire::{self, DelegationFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, MonotonicTime, Result, crc32c};

use super::token_proof::{
    AuthenticatedPeer, DiffieHellmanExchange, HandshakeRole, TokenProofExchange,
    TokenProofVerifier, unauthenticated,
};
use super::{DelegationCredentials, HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES, MAX_MEMBERS, VERSION};
use crate::machine::DelegationMessage;

/// The most connections that have not finished their handshake. A new one displaces the oldest.
const MAX_HANDSHAKES: usize = 128;
/// The bytes that one read asks for, unless the next frame needs more.
const READ_BYTES: usize = 64 << 10;

/// How far the listener's side of a handshake has got. `member` is the index of the member that the
/// dialer claims to be.
enum InboundPeerHandshakeStage {
    AwaitingHello,
    AwaitingProof {
        member: usize,
        exchange: TokenProofExchange,
    },
    /// The log is checking the dialer's proof. `own_proof` is sent only if that check succeeds.
    Checking {
        member: usize,
        peer: AuthenticatedPeer,
        own_proof: Vec<u8>,
    },
    Open {
        member: usize,
        /// `None` if the members have no tokens.
        peer: Option<AuthenticatedPeer>,
    },
}

/// A connection that a peer has dialled in order to send messages to this member.
struct InboundPeerConnection {
    socket: FramedSocket,
    stage: InboundPeerHandshakeStage,
    accepted_at: MonotonicTime,
}

impl InboundPeerConnection {
    fn new(
        incoming: IncomingConnection<'_>,
        wait_handle: &ProgressWaitHandle,
        now: MonotonicTime,
    ) -> io::Result<Self> {
        wait_handle.watch(incoming.tcp_stream()?)?;
        Ok(Self {
            socket: FramedSocket::new(incoming.establish()?),
            stage: InboundPeerHandshakeStage::AwaitingHello,
            accepted_at: now,
        })
    }

    /// The peer's index, once the handshake has finished.
    fn member(&self) -> Option<usize> {
        match self.stage {
            InboundPeerHandshakeStage::Open { member, .. } => Some(member),
            _ => None,
        }
    }

    /// Takes the handshake as far as it can go now. After an error the connection must be dropped.
    fn advance_handshake(
        &mut self,
        credentials: &DelegationCredentials,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
    ) -> Result<()> {
        use InboundPeerHandshakeStage::{AwaitingHello, AwaitingProof, Checking, Open};

        let socket = &mut self.socket;
        let mut stage = std::mem::replace(&mut self.stage, AwaitingHello);
        self.stage = loop {
            stage = match stage {
                AwaitingHello => {
                    let Some(frame) = receive_handshake_frame(socket)? else {
                        break stage;
                    };
                    let (member, peer_key) = check_hello(credentials, &frame)?;
                    if credentials.token.is_none() {
                        socket.send(DelegationFrame::Welcome {});
                        break Open { member, peer: None };
                    }
                    let keys = DiffieHellmanExchange::new()?;
                    let own_key = keys.public_key.clone();
                    let exchange =
                        keys.finish(credentials, HandshakeRole::Listener, member, peer_key)?;
                    socket.send(DelegationFrame::Challenge { key: &own_key });
                    AwaitingProof { member, exchange }
                }
                AwaitingProof { member, exchange } => {
                    let Some(frame) = receive_handshake_frame(socket)? else {
                        break AwaitingProof { member, exchange };
                    };
                    let Ok(DelegationFrame::Proof { proof }) = DelegationFrame::decode(&frame)
                    else {
                        return Err(unauthenticated("the caller has sent no proof of its token"));
                    };
                    Checking {
                        member,
                        own_proof: exchange.own_proof.clone(),
                        peer: exchange.accept(proof, verifier)?,
                    }
                }
                Checking {
                    member,
                    mut peer,
                    own_proof,
                } => {
                    peer.poll(verifier, now)?;
                    if !peer.is_verified() {
                        break Checking {
                            member,
                            peer,
                            own_proof,
                        };
                    }
                    socket.send(DelegationFrame::Proof { proof: &own_proof });
                    Open {
                        member,
                        peer: Some(peer),
                    }
                }
                Open { .. } => break stage,
            };
        };
        Ok(())
    }

    /// Reads the socket, and passes each message with its sender's index to `deliver`.
    fn receive(
        &mut self,
        credentials: &DelegationCredentials,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
        mut deliver: impl FnMut(usize, DelegationMessage),
    ) -> Result<()> {
        if self.member().is_none() {
            self.advance_handshake(credentials, verifier, now)?;
        }
        let InboundPeerHandshakeStage::Open { member, peer } = &mut self.stage else {
            return Ok(());
        };
        if let Some(peer) = peer {
            peer.poll(verifier, now)?;
        }
        let damaged = || Error::unavailable("a message has been damaged on its way");
        let missing_bytes = self.socket.missing_bytes().unwrap_or(0);
        if missing_bytes > MAX_FRAME_BYTES {
            return Err(damaged());
        }
        self.socket.receive(READ_BYTES.max(missing_bytes));
        while self.socket.missing_bytes() == Some(0) {
            let frame = self.socket.take_frame();
            let message = decode_message(self.socket.frame_bytes(frame), peer.as_mut())
                .filter(|message| message.is_in_bounds(credentials.names.len()))
                .ok_or_else(damaged)?;
            deliver(*member, message);
        }
        Ok(())
    }
}

fn receive_handshake_frame(socket: &mut FramedSocket) -> Result<Option<Vec<u8>>> {
    handshake::receive_frame(socket).map_err(|_| {
        Error::invalid("the caller has sent no hello, or uses TLS while this member does not")
    })
}

/// Checks a dialer's first frame. Returns the index of the member that the dialer claims to be, and
/// the dialer's public key.
fn check_hello<'a>(
    credentials: &DelegationCredentials,
    frame: &'a [u8],
) -> Result<(usize, &'a [u8])> {
    let Ok(DelegationFrame::Hello {
        magic: wire::MAGIC,
        version,
        group,
        from,
        to,
        key,
    }) = DelegationFrame::decode(frame)
    else {
        return Err(Error::invalid(
            "this address belongs to a member of a delegation group, not to a broker",
        ));
    };
    let own_name = &credentials.names[credentials.own_index];
    if version < VERSION || to != own_name {
        return Err(Error::invalid(format!(
            "this address belongs to the member {own_name:?}, which speaks version {VERSION}"
        )));
    }
    let member = credentials.names.iter().position(|name| name == from);
    let member = member
        .filter(|&member| member != credentials.own_index && group == credentials.group_digest)
        .ok_or_else(|| {
            Error::invalid(
                "the two members differ in their log, stream, list of names, range, endorsements \
                 or dead_after",
            )
            .with_help("give all members the same configuration")
        })?;
    let why = match (&credentials.token, key) {
        (Some(_), []) => "the called member needs a token, and the caller has none",
        (None, [_, ..]) => "the caller has a token, and the called member has none",
        _ => return Ok((member, key)),
    };
    Err(unauthenticated(why).with_help("give a token to every member, or to none"))
}

/// Decodes a message, which is encrypted if the peer has authenticated and has a checksum if not.
fn decode_message(frame: &[u8], peer: Option<&mut AuthenticatedPeer>) -> Option<DelegationMessage> {
    match (DelegationFrame::decode(frame).ok()?, peer) {
        (DelegationFrame::Message { crc, body }, None) if crc == crc32c(body.0) => {
            postcard::from_bytes(body.0).ok()
        }
        (DelegationFrame::Encrypted { body }, Some(peer)) => {
            let TrailingBytes(ciphertext) = body;
            postcard::from_bytes(peer.decrypt(&mut ciphertext.to_vec())?).ok()
        }
        _ => None,
    }
}

/// An error with which this member has closed an inbound connection.
struct RefusedPeerConnection {
    error: Error,
    time: MonotonicTime,
}

/// A member's listener, and the connections that it has accepted.
pub struct InboundPeerConnections {
    listener: Listener,
    wait_handle: ProgressWaitHandle,
    credentials: DelegationCredentials,
    /// Oldest first.
    connections: Vec<InboundPeerConnection>,
    last_refusal: Option<RefusedPeerConnection>,
}

impl InboundPeerConnections {
    /// `wait_handle` is made to watch the listener and each connection.
    pub fn new(
        credentials: DelegationCredentials,
        listener: Listener,
        wait_handle: ProgressWaitHandle,
    ) -> io::Result<Self> {
        for socket in listener.sockets()? {
            wait_handle.watch(socket)?;
        }
        Ok(Self {
            listener,
            wait_handle,
            credentials,
            connections: Vec::new(),
            last_refusal: None,
        })
    }

    /// Why this member last closed a connection, if it did so within [`HANDSHAKE_TIMEOUT`].
    pub fn recent_refusal(&self) -> Option<&Error> {
        self.last_refusal.as_ref().map(|refusal| &refusal.error)
    }

    /// Accepts connections and reads them all. Returns true if a socket may have more to read.
    pub fn poll(
        &mut self,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
        mut deliver: impl FnMut(usize, DelegationMessage),
    ) -> bool {
        let mut has_more = self.accept(now);
        self.connections.retain_mut(|connection| {
            connection.socket.set_ready(SocketReadiness::ASSUMED);
            let result = connection.receive(&self.credentials, verifier, now, &mut deliver);
            if let Err(error) = &result {
                handshake::send_error(&mut connection.socket, error);
                self.last_refusal = Some(RefusedPeerConnection {
                    error: error.clone().with_context("this member has told a caller"),
                    time: now,
                });
            }
            connection.socket.flush();
            let is_open = connection.member().is_some();
            has_more |= is_open && connection.socket.is_readable();
            let has_timed_out = !is_open && now.since(connection.accepted_at) > HANDSHAKE_TIMEOUT;
            result.is_ok() && connection.socket.failure().is_none() && !has_timed_out
        });
        self.drop_surplus_connections();
        self.last_refusal
            .take_if(|refusal| now.since(refusal.time) > HANDSHAKE_TIMEOUT);
        has_more
    }

    /// Returns true if more connections may be waiting. Errors are ignored, since peers dial again.
    fn accept(&mut self, now: MonotonicTime) -> bool {
        let max_per_socket = (MAX_HANDSHAKES / self.listener.addresses().len()).max(1);
        let has_more = self.listener.accept_pending(max_per_socket, |_, incoming| {
            if let Ok(incoming) = incoming
                && let Ok(connection) = InboundPeerConnection::new(incoming, &self.wait_handle, now)
            {
                self.connections.push(connection);
            }
        });
        has_more.unwrap_or(false)
    }

    /// Keeps each member's newest connection, and the newest [`MAX_HANDSHAKES`] handshakes.
    fn drop_surplus_connections(&mut self) {
        let mut has_newer = [false; MAX_MEMBERS];
        let mut handshakes = 0;
        for index in (0..self.connections.len()).rev() {
            let is_surplus = match self.connections[index].member() {
                Some(member) => std::mem::replace(&mut has_newer[member], true),
                None => {
                    handshakes += 1;
                    handshakes > MAX_HANDSHAKES
                }
            };
            if is_surplus {
                self.connections.remove(index);
            }
        }
    }
}
