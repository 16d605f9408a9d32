//! The connections through which a member speaks. What one cannot take is dropped, as the protocol allows.

use std::time::Duration;

use embarcadero_io::net::{Channel, Dialer, Readiness};
use embarcadero_protocol::wire::{self, Frame, InGroup, Rest};
use embarcadero_protocol::{Error, ErrorCode, Tick, crc32c};

use super::handshake::{Handshake, KeyExchange, Role, Session, Verifier, unauthenticated};
use super::{Credentials, GREETING_TIMEOUT, MAX_FRAME, VERSION};
use crate::machine::Message;

/// How soon a member that cannot be reached is dialled again, and one that has refused this one.
const REDIAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// How far a connection has got in proving the members' tokens.
#[derive(Default)]
enum Stage {
    /// The members have no tokens, so messages follow the hello at once.
    #[default]
    Plain,
    AwaitingChallenge(KeyExchange),
    AwaitingProof(Handshake),
    ProofReceived(Session),
}

#[derive(Default)]
struct Line {
    channel: Option<Channel>,
    stage: Stage,
    /// Encoded messages that wait until the listener has proved its token, and the sum of their sizes.
    queued: Vec<Vec<u8>>,
    queued_bytes: usize,
    /// When it was dialled, until it has been let in.
    greeting: Option<Tick>,
    not_before: Tick,
    trouble: Option<Error>,
}

pub struct Outbound {
    credentials: Credentials,
    dialer: Box<dyn Dialer>,
    lines: Vec<Line>,
    encoded: Vec<u8>,
}

fn unreachable(why: impl ToString) -> Error {
    Error::new(ErrorCode::NoServer, why.to_string())
}

impl Line {
    fn hang_up(&mut self, error: Error, now: Tick) {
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
        credentials: &Credentials,
        to: usize,
        now: Tick,
    ) -> Result<(), Error> {
        let Credentials {
            group,
            names,
            me,
            token,
        } = credentials;
        let exchange = token.as_ref().map(|_| KeyExchange::new()).transpose()?;
        let stream = dialer.dial(to).map_err(unreachable)?;
        self.channel
            .insert(Channel::new(stream))
            .send(InGroup::Hello {
                magic: wire::MAGIC,
                version: VERSION,
                group: *group,
                from: &names[*me],
                to: &names[to],
                key: exchange
                    .as_ref()
                    .map_or(&[], |exchange| &exchange.public_key),
            });
        self.stage = exchange.map_or(Stage::Plain, Stage::AwaitingChallenge);
        self.greeting = Some(now);
        Ok(())
    }

    /// Sends or queues an encoded message. It may overwrite the bytes.
    fn send(&mut self, message: &mut Vec<u8>) {
        let Some(channel) = &mut self.channel else {
            return;
        };
        match &mut self.stage {
            Stage::Plain => {
                channel.send(InGroup::Message {
                    crc: crc32c(message),
                    body: Rest(message),
                });
            }
            Stage::ProofReceived(session) if session.is_verified() => {
                session.encrypt(message);
                channel.send(InGroup::Encrypted {
                    body: Rest(message),
                });
            }
            _ => {
                self.queued_bytes += message.len();
                self.queued.push(message.clone());
            }
        }
    }

    /// Takes in the log's opinion of the listener's proof, and sends what has waited for it.
    fn verify(&mut self, verifier: &Verifier, now: Tick) -> Result<(), Error> {
        let Stage::ProofReceived(session) = &mut self.stage else {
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
        credentials: &Credentials,
        peer: usize,
        verifier: &Verifier,
        now: Tick,
    ) -> Result<(), Error> {
        let Some(channel) = &mut self.channel else {
            return Ok(());
        };
        channel.note(Readiness::ASSUMED);
        channel.flush();
        while channel.unread().len() <= wire::MAX_CONTROL && channel.fill(wire::MAX_CONTROL) {}
        let stranger = || Error::invalid("what answers there is no member");
        while channel.lacking() == Some(0) {
            let frame = channel.take();
            let frame = channel.recall(frame).to_vec();
            self.stage = match (InGroup::decode(&frame), std::mem::take(&mut self.stage)) {
                (Ok(InGroup::Error { json }), _) => return Err(Error::from_json(json.0)),
                (Ok(InGroup::Welcome {}), Stage::Plain) => {
                    (self.greeting, self.trouble) = (None, None);
                    Stage::Plain
                }
                (Ok(InGroup::Welcome {}), _) => {
                    return Err(unauthenticated(
                        "what answers there has not proved its token",
                    ));
                }
                (Ok(InGroup::Challenge { key }), Stage::AwaitingChallenge(exchange)) => {
                    let handshake = exchange.finish(credentials, Role::Dialer, peer, key)?;
                    channel.send(InGroup::Proof {
                        proof: &handshake.own_proof,
                    });
                    Stage::AwaitingProof(handshake)
                }
                (Ok(InGroup::Proof { proof }), Stage::AwaitingProof(handshake)) => {
                    Stage::ProofReceived(handshake.accept(proof, verifier)?)
                }
                _ => return Err(stranger()),
            };
        }
        let is_late = self
            .greeting
            .is_some_and(|since| now.since(since) > GREETING_TIMEOUT);
        match channel.failure() {
            _ if channel.lacking() > Some(wire::MAX_CONTROL) => Err(stranger()),
            Some(failure) => Err(unreachable(failure)),
            None if is_late => Err(unreachable("it does not answer")),
            None if channel.backlog() + self.queued_bytes > 2 * MAX_FRAME => {
                Err(unreachable("it does not read"))
            }
            None => Ok(()),
        }
    }
}

impl Outbound {
    pub fn new(credentials: Credentials, dialer: Box<dyn Dialer>) -> Self {
        let lines = credentials.names.iter().map(|_| Line::default()).collect();
        Self {
            credentials,
            dialer,
            lines,
            encoded: Vec::new(),
        }
    }

    pub fn send(&mut self, to: usize, message: &Message, now: Tick) {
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
            .for_each(Channel::flush);
    }

    pub(super) fn poll(&mut self, verifier: &Verifier, now: Tick) {
        for (peer, line) in self.lines.iter_mut().enumerate() {
            let heard = line.listen(&self.credentials, peer, verifier, now);
            if let Err(error) = heard.and_then(|()| line.verify(verifier, now)) {
                line.hang_up(error, now);
            }
        }
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = Error> {
        let named = |(line, name): (&Line, &String)| {
            Some(
                line.trouble
                    .clone()?
                    .within(format_args!("the member {name:?}")),
            )
        };
        self.lines
            .iter()
            .zip(&self.credentials.names)
            .filter_map(named)
    }
}
