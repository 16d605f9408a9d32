//! The connections on which a member sends messages, and the dialer's side of their handshake. A
//! message that cannot be sent is dropped, which the delegation protocol allows.

use std::time::Duration;

use embarcadero_io::net::{Dialer, FramedSocket, SocketReadiness, handshake};
use embarcadero_protocol::wire::{self, DelegationFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, crc32c};

use super::token_proof::{
    AuthenticatedPeer, DiffieHellmanExchange, HandshakeRole, TokenProofExchange,
    TokenProofVerifier, unauthenticated,
};
use super::{DelegationCredentials, HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES, VERSION};
use crate::machine::DelegationMessage;

/// How soon a peer that could not be reached is dialled again.
const REDIAL_AFTER_OUTAGE: Duration = Duration::from_millis(20);
/// How soon a peer that has refused this member is dialled again.
const REDIAL_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// How far a connection has got in proving the members' tokens.
#[derive(Default)]
enum OutboundPeerHandshakeStage {
    /// The members have no tokens, so messages follow the hello at once.
    #[default]
    Plain,
    AwaitingChallenge(DiffieHellmanExchange),
    AwaitingProof(TokenProofExchange),
    ProofReceived(AuthenticatedPeer),
}

/// The connection on which this member sends to one peer.
#[derive(Default)]
struct OutboundPeerConnection {
    /// `None` while disconnected.
    socket: Option<FramedSocket>,
    stage: OutboundPeerHandshakeStage,
    /// Encoded messages that wait until the listener has proved its token.
    queued: Vec<Vec<u8>>,
    queued_bytes: usize,
    /// When the peer was dialled. `None` once the handshake has finished.
    handshake_started_at: Option<MonotonicTime>,
    redial_at: MonotonicTime,
    /// Why the last connection failed. Cleared when a handshake finishes.
    last_error: Option<Error>,
}

/// One outbound connection for each member, dialled when there is a message to send.
pub struct OutboundPeerConnections {
    credentials: DelegationCredentials,
    dialer: Box<dyn Dialer>,
    connections: Vec<OutboundPeerConnection>,
    /// A reused buffer for the message that is being sent.
    encoded: Vec<u8>,
}

fn peer_unreachable(why: impl ToString) -> Error {
    Error::unavailable(why.to_string())
}

impl OutboundPeerConnection {
    fn disconnect(&mut self, error: Error, now: MonotonicTime) {
        let delay = if error.code() == ErrorCode::NoServer {
            REDIAL_AFTER_OUTAGE
        } else {
            REDIAL_AFTER_REFUSAL
        };
        *self = Self {
            redial_at: now + delay,
            last_error: Some(error),
            ..Self::default()
        };
    }

    fn dial(
        &mut self,
        dialer: &mut dyn Dialer,
        credentials: &DelegationCredentials,
        to: usize,
        now: MonotonicTime,
    ) -> Result<(), Error> {
        let DelegationCredentials {
            group_digest,
            names,
            own_index,
            token,
        } = credentials;
        let exchange = token
            .as_ref()
            .map(|_| DiffieHellmanExchange::new())
            .transpose()?;
        let dialed = dialer.dial(to).map_err(peer_unreachable)?;
        self.socket
            .insert(FramedSocket::new(dialed))
            .send(DelegationFrame::Hello {
                magic: wire::MAGIC,
                version: VERSION,
                group: *group_digest,
                from: &names[*own_index],
                to: &names[to],
                key: exchange
                    .as_ref()
                    .map_or(&[], |exchange| &exchange.public_key),
            });
        self.stage = exchange.map_or(
            OutboundPeerHandshakeStage::Plain,
            OutboundPeerHandshakeStage::AwaitingChallenge,
        );
        self.handshake_started_at = Some(now);
        Ok(())
    }

    /// Sends or queues an encoded message. Encryption overwrites `message`.
    fn send(&mut self, message: &mut Vec<u8>) {
        let Some(socket) = &mut self.socket else {
            return;
        };
        match &mut self.stage {
            OutboundPeerHandshakeStage::Plain => {
                socket.send(DelegationFrame::Message {
                    crc: crc32c(message),
                    body: TrailingBytes(message),
                });
            }
            OutboundPeerHandshakeStage::ProofReceived(peer) if peer.is_verified() => {
                peer.encrypt(message);
                socket.send(DelegationFrame::Encrypted {
                    body: TrailingBytes(message),
                });
            }
            _ => {
                self.queued_bytes += message.len();
                self.queued.push(message.clone());
            }
        }
    }

    /// Collects the log's answer about the listener's proof, and then sends the queued messages.
    fn verify(&mut self, verifier: &TokenProofVerifier, now: MonotonicTime) -> Result<(), Error> {
        let OutboundPeerHandshakeStage::ProofReceived(peer) = &mut self.stage else {
            return Ok(());
        };
        peer.poll(verifier, now)?;
        if peer.is_verified() && self.handshake_started_at.take().is_some() {
            self.last_error = None;
            self.queued_bytes = 0;
            for mut message in std::mem::take(&mut self.queued) {
                self.send(&mut message);
            }
        }
        Ok(())
    }

    /// Handles the listener's handshake frames and errors, and fails if the listener is too slow.
    fn receive(
        &mut self,
        credentials: &DelegationCredentials,
        peer: usize,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
    ) -> Result<(), Error> {
        let Some(socket) = &mut self.socket else {
            return Ok(());
        };
        socket.set_ready(SocketReadiness::ASSUMED);
        socket.flush();
        while socket.unread().len() <= wire::MAX_CONTROL_FRAME
            && socket.receive(wire::MAX_CONTROL_FRAME)
        {}
        let not_a_member = || Error::invalid("the program at that address is no member");
        while let Some(frame) = handshake::peek_frame(socket).map_err(|_| not_a_member())? {
            let frame = frame.to_vec();
            socket.take_frame();
            self.stage = match (
                DelegationFrame::decode(&frame),
                std::mem::take(&mut self.stage),
            ) {
                (Ok(DelegationFrame::Error { json }), _) => return Err(Error::from_json(json.0)),
                (Ok(DelegationFrame::Welcome {}), OutboundPeerHandshakeStage::Plain) => {
                    self.handshake_started_at = None;
                    self.last_error = None;
                    OutboundPeerHandshakeStage::Plain
                }
                (Ok(DelegationFrame::Welcome {}), _) => {
                    return Err(unauthenticated(
                        "the program at that address has not proved its token",
                    ));
                }
                (
                    Ok(DelegationFrame::Challenge { key }),
                    OutboundPeerHandshakeStage::AwaitingChallenge(exchange),
                ) => {
                    let proofs = exchange.finish(credentials, HandshakeRole::Dialer, peer, key)?;
                    socket.send(DelegationFrame::Proof {
                        proof: &proofs.own_proof,
                    });
                    OutboundPeerHandshakeStage::AwaitingProof(proofs)
                }
                (
                    Ok(DelegationFrame::Proof { proof }),
                    OutboundPeerHandshakeStage::AwaitingProof(proofs),
                ) => OutboundPeerHandshakeStage::ProofReceived(proofs.accept(proof, verifier)?),
                _ => return Err(not_a_member()),
            };
        }
        let has_timed_out = self
            .handshake_started_at
            .is_some_and(|since| now.since(since) > HANDSHAKE_TIMEOUT);
        match socket.failure() {
            Some(failure) => Err(peer_unreachable(failure)),
            None if has_timed_out => Err(peer_unreachable("the handshake has timed out")),
            None if socket.unsent_bytes() + self.queued_bytes > 2 * MAX_FRAME_BYTES => {
                Err(peer_unreachable("the member does not read its messages"))
            }
            None => Ok(()),
        }
    }
}

impl OutboundPeerConnections {
    pub fn new(credentials: DelegationCredentials, dialer: Box<dyn Dialer>) -> Self {
        let connections = credentials
            .names
            .iter()
            .map(|_| OutboundPeerConnection::default())
            .collect();
        Self {
            credentials,
            dialer,
            connections,
            encoded: Vec::new(),
        }
    }

    pub fn send(&mut self, to: usize, message: &DelegationMessage, now: MonotonicTime) {
        let connection = &mut self.connections[to];
        if connection.socket.is_none()
            && now >= connection.redial_at
            && let Err(error) = connection.dial(&mut *self.dialer, &self.credentials, to, now)
        {
            connection.disconnect(error, now);
        }
        if connection.socket.is_none() {
            return;
        }
        self.encoded.clear();
        self.encoded = postcard::to_extend(message, std::mem::take(&mut self.encoded))
            .expect("a vector takes any value");
        connection.send(&mut self.encoded);
    }

    pub fn flush(&mut self) {
        for connection in &mut self.connections {
            if let Some(socket) = &mut connection.socket {
                socket.flush();
            }
        }
    }

    pub(super) fn poll(&mut self, verifier: &TokenProofVerifier, now: MonotonicTime) {
        for (peer, connection) in self.connections.iter_mut().enumerate() {
            let received = connection.receive(&self.credentials, peer, verifier, now);
            if let Err(error) = received.and_then(|()| connection.verify(verifier, now)) {
                connection.disconnect(error, now);
            }
        }
    }

    /// Why each unreachable peer cannot be reached.
    pub(super) fn errors(&self) -> impl Iterator<Item = Error> {
        let peers = self.connections.iter().zip(&self.credentials.names);
        peers.filter_map(|(connection, name)| {
            let error = connection.last_error.clone()?;
            Some(error.with_context(format_args!("the member {name:?}")))
        })
    }
}
