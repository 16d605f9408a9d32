//! The connections through which a member speaks. What one cannot take is dropped, as the protocol allows.

use std::time::Duration;

use super::{Credentials, GREETING_TIMEOUT, MAX_FRAME, VERSION};
use crate::delegation::machine::Message;
use crate::net::{Channel, Dialer, Readiness};
use crate::protocol::wire::{self, Frame, InGroup, Rest};
use crate::protocol::{Tick, crc32c};
use crate::{Error, ErrorCode};

/// How soon a member that cannot be reached is dialled again, and one that has refused this one.
const REDIAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

#[derive(Default)]
struct Line {
    channel: Option<Channel>,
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
        let not_before =
            now + if error.code() == ErrorCode::NoServer { REDIAL.0 } else { REDIAL.1 };
        *self = Self { channel: None, greeting: None, not_before, trouble: Some(error) };
    }

    fn listen(&mut self, now: Tick) -> Result<(), Error> {
        let Some(channel) = &mut self.channel else { return Ok(()) };
        channel.note(Readiness::ASSUMED);
        channel.flush();
        while channel.unread().len() <= wire::MAX_CONTROL && channel.fill(wire::MAX_CONTROL) {}
        let stranger = || Error::invalid("what answers there is no member");
        while channel.lacking() == Some(0) {
            let frame = channel.take();
            match InGroup::decode(channel.recall(frame)) {
                Ok(InGroup::Welcome {}) => (self.greeting, self.trouble) = (None, None),
                Ok(InGroup::Error { json }) => return Err(Error::from_json(json.0)),
                _ => return Err(stranger()),
            }
        }
        let is_late = self.greeting.is_some_and(|since| now.since(since) > GREETING_TIMEOUT);
        match channel.failure() {
            _ if channel.lacking() > Some(wire::MAX_CONTROL) => Err(stranger()),
            Some(failure) => Err(unreachable(failure)),
            None if is_late => Err(unreachable("it does not answer")),
            None if channel.backlog() > 2 * MAX_FRAME => Err(unreachable("it does not read")),
            None => Ok(()),
        }
    }
}

impl Outbound {
    pub fn new(credentials: Credentials, dialer: Box<dyn Dialer>) -> Self {
        let lines = credentials.names.iter().map(|_| Line::default()).collect();
        Self { credentials, dialer, lines, encoded: Vec::new() }
    }

    pub fn send(&mut self, to: usize, message: &Message, now: Tick) {
        let (Credentials { group, names, me, token }, line) =
            (&self.credentials, &mut self.lines[to]);
        if line.channel.is_none() && now >= line.not_before {
            match self.dialer.dial(to) {
                Ok(stream) => {
                    line.greeting = Some(now);
                    line.channel.insert(Channel::new(stream)).send(InGroup::Hello {
                        magic: wire::MAGIC,
                        version: VERSION,
                        group: *group,
                        from: &names[*me],
                        to: &names[to],
                        token: token.as_deref().unwrap_or_default(),
                    });
                }
                Err(error) => line.hang_up(unreachable(error), now),
            }
        }
        let Some(channel) = &mut line.channel else { return };
        self.encoded.clear();
        self.encoded = postcard::to_extend(message, std::mem::take(&mut self.encoded))
            .expect("a vector takes any value");
        channel.send(InGroup::Message { crc: crc32c(&self.encoded), body: Rest(&self.encoded) });
    }

    pub fn flush(&mut self) {
        self.lines.iter_mut().flat_map(|line| &mut line.channel).for_each(Channel::flush);
    }

    pub(super) fn poll(&mut self, now: Tick) {
        for line in &mut self.lines {
            line.listen(now).unwrap_or_else(|error| line.hang_up(error, now));
        }
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = Error> {
        let named = |(line, name): (&Line, &String)| {
            Some(line.trouble.clone()?.within(format_args!("the member {name:?}")))
        };
        self.lines.iter().zip(&self.credentials.names).filter_map(named)
    }
}
