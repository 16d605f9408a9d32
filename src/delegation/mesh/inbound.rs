//! The connections through which a member is spoken to, and who is let in.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::task::Waker;

use super::{Alarm, Credentials, GREETING_TIMEOUT, MAX_FRAME, MAX_MEMBERS, VERSION};
use crate::delegation::machine::Message;
use crate::net::tls::Acceptor;
use crate::net::{self, Channel, Readiness};
use crate::protocol::wire::{self, Flaw, Frame, InGroup, Rest};
use crate::protocol::{Tick, Token, crc32c};
use crate::sys::{Helper, Task};
use crate::{Error, ErrorCode, Log, Result};

/// The most connections that have yet to be let in. A new one displaces the oldest.
const MAX_STRANGERS: usize = 128;
/// What is read at once, unless a frame lacks more.
const CHUNK: usize = 64 << 10;

enum Stage {
    Greeting,
    /// The log is being asked whose token it has shown.
    Checking(usize, Task<Result<String>>),
    Open(usize),
}

struct Connection {
    channel: Channel,
    stage: Stage,
    since: Tick,
}

struct Doorman {
    credentials: Credentials,
    log: Log,
    helper: Helper,
    /// Each check that waits for the helper has a clone.
    checks: Arc<()>,
    waker: Waker,
}

pub struct Inbound {
    listeners: Vec<TcpListener>,
    tls: Option<Acceptor>,
    alarm: Arc<Alarm>,
    doorman: Doorman,
    /// Oldest first.
    connections: Vec<Connection>,
    /// The last that it has given a caller, for a while.
    pub refusal: Option<(Tick, Error)>,
}

fn unauthenticated(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}

impl Doorman {
    fn greet(&self, frame: Result<InGroup, Flaw>) -> Result<Stage> {
        let Credentials { names, me, .. } = &self.credentials;
        let Ok(InGroup::Hello { magic: wire::MAGIC, version, group, from, to, token }) = frame
        else {
            return Err(Error::invalid("this is a member of a delegation group, and no broker"));
        };
        if version < VERSION || to != names[*me] {
            return Err(Error::invalid(format!("this is {:?}, of version {VERSION}", names[*me])));
        }
        let member = names.iter().position(|name| name == from);
        let member =
            member.filter(|it| it != me && group == self.credentials.group).ok_or_else(|| {
                Error::invalid(
                    "it has another log, stream, list of names, range, endorsements or dead_after",
                )
                .with_help("give all members the same")
            })?;
        if self.credentials.token.is_none() {
            return Ok(Stage::Open(member));
        } else if !Token::is_secret(token) {
            return Err(unauthenticated("it needs a token"));
        } else if Arc::strong_count(&self.checks) > MAX_STRANGERS {
            return Err(Error::new(ErrorCode::TableFull, "it has too many tokens to check"));
        }
        let (log, token, place) = (self.log.clone(), token.to_owned(), self.checks.clone());
        let check = move || {
            let _place = place;
            log.actor_of(&token)
        };
        Ok(Stage::Checking(member, self.helper.run(check)))
    }
}

/// A member acts as the client or the user of its name.
pub fn require_own(actor: &str, name: &str) -> Result<()> {
    match actor.split_once(':') {
        Some(("client" | "user", owner)) if owner == name => Ok(()),
        _ => Err(unauthenticated(format!("the member {name:?} has the token of {actor:?}"))
            .with_help("give each member the token that has its name")),
    }
}

impl Connection {
    fn member(&self) -> Option<usize> {
        if let Stage::Open(member) = self.stage { Some(member) } else { None }
    }

    fn admit(&mut self, doorman: &Doorman) -> Result<()> {
        if let Stage::Greeting = self.stage {
            while self.channel.lacking() != Some(0) {
                if self.channel.peek().is_some_and(|(len, _)| len > wire::MAX_CONTROL) {
                    return Err(Error::invalid("it does not speak TLS, or this is no hello"));
                } else if !self.channel.fill(wire::MAX_CONTROL) {
                    return Ok(());
                }
            }
            let frame = self.channel.take();
            self.stage = doorman.greet(InGroup::decode(self.channel.recall(frame)))?;
        }
        if let Stage::Checking(member, task) = &mut self.stage {
            let Some(actor) = task.check(&doorman.waker) else { return Ok(()) };
            require_own(&actor?, &doorman.credentials.names[*member])?;
            self.stage = Stage::Open(*member);
        }
        self.channel.send(InGroup::Welcome {});
        Ok(())
    }

    fn serve(&mut self, doorman: &Doorman, mut deliver: impl FnMut(usize, Message)) -> Result<()> {
        if self.member().is_none() {
            self.admit(doorman)?;
        }
        let (Some(member), channel) = (self.member(), &mut self.channel) else { return Ok(()) };
        let garbled = || Error::new(ErrorCode::NoServer, "a message has been damaged on its way");
        let lacking = channel.lacking().unwrap_or(0);
        channel.fill(CHUNK.max(Some(lacking).filter(|&it| it <= MAX_FRAME).ok_or_else(garbled)?));
        while channel.lacking() == Some(0) {
            let frame = channel.take();
            let message = match InGroup::decode(channel.recall(frame)) {
                Ok(InGroup::Message { crc, body: Rest(body) }) if crc == crc32c(body) => {
                    postcard::from_bytes::<Message>(body).ok()
                }
                _ => None,
            };
            let members = doorman.credentials.names.len();
            deliver(member, message.filter(|it| it.is_sound(members)).ok_or_else(garbled)?);
        }
        Ok(())
    }
}

impl Inbound {
    pub fn new(
        credentials: Credentials,
        listeners: Vec<TcpListener>,
        tls: Option<Acceptor>,
        log: &Log,
        alarm: &Arc<Alarm>,
    ) -> Result<Self> {
        let watched = listeners.iter().try_for_each(|it| alarm.vigil.watch(it));
        watched.map_err(Error::system("watch sockets"))?;
        let helper = Helper::start("emb-doorman", credentials.token.is_some().into())?;
        let (log, checks, waker) = (log.clone(), Arc::default(), alarm.clone().into());
        let doorman = Doorman { credentials, log, helper, checks, waker };
        Ok(Self {
            listeners,
            tls,
            alarm: alarm.clone(),
            doorman,
            connections: Vec::new(),
            refusal: None,
        })
    }

    fn connection(&self, socket: TcpStream, now: Tick) -> std::io::Result<Connection> {
        net::tune(&socket)?;
        self.alarm.vigil.watch(&socket)?;
        let stream = match &self.tls {
            Some(tls) => tls.accept(Box::new(socket))?,
            None => Box::new(socket),
        };
        Ok(Connection { channel: Channel::new(stream), stage: Stage::Greeting, since: now })
    }

    /// Says whether a socket may have more.
    pub(super) fn poll(&mut self, now: Tick, mut deliver: impl FnMut(usize, Message)) -> bool {
        let sockets = self.listeners.iter().flat_map(|it| it.incoming().map_while(Result::ok));
        let new: Vec<_> = sockets.take(MAX_STRANGERS).collect();
        let mut has_more = new.len() == MAX_STRANGERS;
        for socket in new {
            self.connections.extend(self.connection(socket, now));
        }
        self.connections.retain_mut(|connection| {
            connection.channel.note(Readiness::ASSUMED);
            let served = connection.serve(&self.doorman, &mut deliver);
            let (is_in, channel) = (connection.member().is_some(), &mut connection.channel);
            if let Err(error) = &served {
                channel.send(InGroup::Error { json: Rest(&error.to_json()) });
                self.refusal = Some((now, error.clone().within("this member has told a caller")));
            }
            channel.flush();
            has_more |= is_in && channel.is_readable();
            let is_late = !is_in && now.since(connection.since) > GREETING_TIMEOUT;
            served.is_ok() && channel.failure().is_none() && !is_late
        });
        self.thin_out();
        self.refusal.take_if(|(at, _)| now.since(*at) > GREETING_TIMEOUT);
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
