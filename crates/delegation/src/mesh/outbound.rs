//! The connections through which a member speaks. What one cannot take is dropped, as the protocol allows.

use std::time::Duration;

use embarcadero_io::net::{Dialer, FramedSocket, Readiness};
use embarcadero_protocol::wire::{self, DelegationFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, crc32c};

use super::token_proof::{
    AuthenticatedPeer, HandshakeRole, KeyExchange, ProofExchange, TokenProofVerifier,
    unauthenticated,
};
use super::{GroupCredentials, HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES, VERSION};
use crate::machine::GroupMessage;

/// How soon a member that cannot be reached is dialled again, and one that has refused this one.
const REDIAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// How far a connection has got in proving the members' tokens.
#[derive(Default)]
enum OutboundHandshakeStage {
    /// The members have no tokens, so messages follow the hello at once.
    #[default]
    Plain,
    AwaitingChallenge(KeyExchange),
    AwaitingProof(ProofExchange),
    ProofReceived(AuthenticatedPeer),
}

#[derive(Default)]
struct OutboundConnection {
    channel: Option<FramedSocket>,
    stage: OutboundHandshakeStage,
    /// Encoded messages that wait until the listener has proved its token, and the sum of their sizes.
    queued: Vec<Vec<u8>>,
    queued_bytes: usize,
    /// When it was dialled, until it has been let in.
    greeting: Option<MonotonicTime>,
    not_before: MonotonicTime,
    trouble: Option<Error>,
}

pub struct OutboundConnections {
    credentials: GroupCredentials,
    dialer: Box<dyn Dialer>,
    lines: Vec<OutboundConnection>,
    encoded: Vec<u8>,
}

fn unreachable(why: impl ToString) -> Error {
    Error::new(ErrorCode::NoServer, why.to_string())
}

impl OutboundConnection {
    fn hang_up(&mut self, error: Error, now: MonotonicTime) {
        let not_before = now
            + if error.code() == ErrorCode::NoServer {
                REDIAL.0
            } else {
                REDIAL.1
            };
        *self = Self {
            not_before,
            trouble: Some(error),
            ..Self::default()
        };
    }

    fn dial(
        &mut self,
        dialer: &mut dyn Dialer,
        credentials: &GroupCredentials,
        to: usize,
        now: MonotonicTime,
    ) -> Result<(), Error> {
        let GroupCredentials {
            group_digest: group,
            names,
            own_index: me,
            token,
        } = credentials;
        let exchange = token.as_ref().map(|_| KeyExchange::new()).transpose()?;
        let stream = dialer.dial(to).map_err(unreachable)?;
        self.channel
            .insert(FramedSocket::new(stream))
            .send(DelegationFrame::Hello {
                magic: wire::MAGIC,
                version: VERSION,
                group: *group,
                from: &names[*me],
                to: &names[to],
                key: exchange
                    .as_ref()
                    .map_or(&[], |exchange| &exchange.public_key),
            });
        self.stage = exchange.map_or(
            OutboundHandshakeStage::Plain,
            OutboundHandshakeStage::AwaitingChallenge,
        );
        self.greeting = Some(now);
        Ok(())
    }

    /// Sends or queues an encoded message. It may overwrite the bytes.
    fn send(&mut self, message: &mut Vec<u8>) {
        let Some(channel) = &mut self.channel else {
            return;
        };
        match &mut self.stage {
            OutboundHandshakeStage::Plain => {
                channel.send(DelegationFrame::Message {
                    crc: crc32c(message),
                    body: TrailingBytes(message),
                });
            }
            OutboundHandshakeStage::ProofReceived(session) if session.is_verified() => {
                session.encrypt(message);
                channel.send(DelegationFrame::Encrypted {
                    body: TrailingBytes(message),
                });
            }
            _ => {
                self.queued_bytes += message.len();
                self.queued.push(message.clone());
            }
        }
    }

    /// Takes in the log's opinion of the listener's proof, and sends what has waited for it.
    fn verify(&mut self, verifier: &TokenProofVerifier, now: MonotonicTime) -> Result<(), Error> {
        let OutboundHandshakeStage::ProofReceived(session) = &mut self.stage else {
            return Ok(());
        };
        session.poll(verifier, now)?;
        if session.is_verified() && self.greeting.take().is_some() {
            self.trouble = None;
            self.queued_bytes = 0;
            for mut message in std::mem::take(&mut self.queued) {
                self.send(&mut message);
            }
        }
        Ok(())
    }

    fn listen(
        &mut self,
        credentials: &GroupCredentials,
        peer: usize,
        verifier: &TokenProofVerifier,
        now: MonotonicTime,
    ) -> Result<(), Error> {
        let Some(channel) = &mut self.channel else {
            return Ok(());
        };
        channel.set_ready(Readiness::ASSUMED);
        channel.flush();
        while channel.unread().len() <= wire::MAX_CONTROL_FRAME
            && channel.receive(wire::MAX_CONTROL_FRAME)
        {}
        let stranger = || Error::invalid("what answers there is no member");
        while channel.missing_bytes() == Some(0) {
            let frame = channel.take_frame();
            let frame = channel.frame_bytes(frame).to_vec();
            self.stage = match (
                DelegationFrame::decode(&frame),
                std::mem::take(&mut self.stage),
            ) {
                (Ok(DelegationFrame::Error { json }), _) => return Err(Error::from_json(json.0)),
                (Ok(DelegationFrame::Welcome {}), OutboundHandshakeStage::Plain) => {
                    self.greeting = None;
                    self.trouble = None;
                    OutboundHandshakeStage::Plain
                }
                (Ok(DelegationFrame::Welcome {}), _) => {
                    return Err(unauthenticated(
                        "what answers there has not proved its token",
                    ));
                }
                (
                    Ok(DelegationFrame::Challenge { key }),
                    OutboundHandshakeStage::AwaitingChallenge(exchange),
                ) => {
                    let handshake =
                        exchange.finish(credentials, HandshakeRole::Dialer, peer, key)?;
                    channel.send(DelegationFrame::Proof {
                        proof: &handshake.own_proof,
                    });
                    OutboundHandshakeStage::AwaitingProof(handshake)
                }
                (
                    Ok(DelegationFrame::Proof { proof }),
                    OutboundHandshakeStage::AwaitingProof(handshake),
                ) => OutboundHandshakeStage::ProofReceived(handshake.accept(proof, verifier)?),
                _ => return Err(stranger()),
            };
        }
        let is_late = self
            .greeting
            .is_some_and(|since| now.since(since) > HANDSHAKE_TIMEOUT);
        match channel.failure() {
            _ if channel.missing_bytes() > Some(wire::MAX_CONTROL_FRAME) => Err(stranger()),
            Some(failure) => Err(unreachable(failure)),
            None if is_late => Err(unreachable("it does not answer")),
            None if channel.unsent_bytes() + self.queued_bytes > 2 * MAX_FRAME_BYTES => {
                Err(unreachable("it does not read"))
            }
            None => Ok(()),
        }
    }
}

impl OutboundConnections {
    pub fn new(credentials: GroupCredentials, dialer: Box<dyn Dialer>) -> Self {
        let lines = credentials
            .names
            .iter()
            .map(|_| OutboundConnection::default())
            .collect();
        Self {
            credentials,
            dialer,
            lines,
            encoded: Vec::new(),
        }
    }

    pub fn send(&mut self, to: usize, message: &GroupMessage, now: MonotonicTime) {
        let line = &mut self.lines[to];
        if line.channel.is_none()
            && now >= line.not_before
            && let Err(error) = line.dial(&mut *self.dialer, &self.credentials, to, now)
        {
            line.hang_up(error, now);
        }
        if line.channel.is_none() {
            return;
        }
        self.encoded.clear();
        self.encoded = postcard::to_extend(message, std::mem::take(&mut self.encoded))
            .expect("a vector takes any value");
        line.send(&mut self.encoded);
    }

    pub fn flush(&mut self) {
        self.lines
            .iter_mut()
            .flat_map(|line| &mut line.channel)
            .for_each(FramedSocket::flush);
    }

    pub(super) fn poll(&mut self, verifier: &TokenProofVerifier, now: MonotonicTime) {
        for (peer, line) in self.lines.iter_mut().enumerate() {
            let heard = line.listen(&self.credentials, peer, verifier, now);
            if let Err(error) = heard.and_then(|()| line.verify(verifier, now)) {
                line.hang_up(error, now);
            }
        }
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = Error> {
        let named = |(line, name): (&OutboundConnection, &String)| {
            Some(
                line.trouble
                    .clone()?
                    .with_context(format_args!("the member {name:?}")),
            )
        };
        self.lines
            .iter()
            .zip(&self.credentials.names)
            .filter_map(named)
    }
}
