//! Dialling a broker, and learning from its welcome which log it serves, and what has become of that.

use std::time::Duration;

use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame};
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, MonotonicTime};

use super::{BrokerPool, ConnectTo, PoolEvent};
use crate::remote::reasons::{behind, broken, restarting, silent, stranger};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

impl BrokerPool {
    pub(super) fn dial(&mut self, index: usize, now: MonotonicTime) {
        let incarnation = self.incarnation();
        let token = &self.remote.token;
        match self
            .dialer
            .dial(index)
            .and_then(|stream| self.remote.secure(stream))
        {
            Ok(stream) => {
                let line = &mut self.lines[index];
                let hello = ClientFrame::Hello {
                    magic: wire::MAGIC,
                    version: wire::VERSION,
                    incarnation,
                    token,
                };
                line.channel.insert(FramedSocket::new(stream)).send(hello);
                line.greeting = Some(incarnation);
                line.at = now;
            }
            Err(error) => self.disconnect(index, broken(&error), now),
        }
    }

    fn another_log(&self, index: usize) -> Error {
        let name = &self.lines[index].name;
        let other = self
            .any_connected()
            .map_or("this client has been using", |it| &self.lines[it].name);
        Error::new(ErrorCode::NoServer, format!("{name} serves another log than {other}")).with_help(
            "name only brokers of one log, and connect again; with the journal off, each start of the server begins a new one",
        )
    }

    pub(super) fn greet(&mut self, index: usize, named: u64, now: MonotonicTime) {
        let dialled = self.lines[index].at;
        let Some(frame) = self.next_frame(index, now) else {
            if self.lines[index].channel.is_some() && now.since(dialled) > GREETING_TIMEOUT {
                self.disconnect(index, silent(GREETING_TIMEOUT), now);
            }
            return;
        };
        let BrokerFrame::Welcome {
            log,
            incarnation,
            survivor,
            is_exact,
            journal,
            max_record,
            max_window,
            resend_after,
            actor,
            needs_token,
            incarnation_history,
            ..
        } = self.decode_frame(index, frame)
        else {
            return self.disconnect(index, stranger(), now);
        };
        let lineage = wire::decode_incarnation_history(incarnation_history);
        self.actor = actor.into();
        let served_log = self.remote.expected_log.as_ref();
        let is_admitted = served_log.is_none_or(|it| it.lock().admit(index, log, journal));
        if !is_admitted || self.known.is_some_and(|(known_log, _)| log != known_log) {
            self.failure = Some(self.another_log(index));
            return;
        }
        let (_, known) = *self.known.get_or_insert((log, incarnation));
        if incarnation < known {
            return self.disconnect(index, behind(), now);
        }
        // Its survivor is that of the incarnation which the hello named.
        if incarnation > known && named != known {
            return self.disconnect(index, restarting(), now);
        }
        if incarnation > known {
            for other in self.brokers().filter(|&other| other != index) {
                self.disconnect(other, restarting(), now);
            }
            self.known = Some((log, incarnation));
            self.changes
                .push_back(PoolEvent::RegionReplaced { survivor, is_exact });
        }
        self.remote.known_history.learn(log, &lineage);
        if self.spread == ConnectTo::One {
            self.brokers()
                .filter(|&other| other != index)
                .for_each(|other| self.lines[other].channel = None);
            self.next = (index + 1) % self.lines.len();
        }
        let resend_after = Duration::from_nanos(resend_after);
        self.policy = ClientPolicy {
            max_record,
            max_window: max_window.max(1),
            resend_after,
            has_journal: journal,
            needs_tokens: needs_token,
            ..ClientPolicy::default()
        };
        *self.remote.policy.lock() = self.policy;
        self.lines[index].needs_tokens = self.policy.needs_tokens;
        (self.lines[index].greeting, self.lines[index].error) = (None, None);
        self.changes.push_back(PoolEvent::Connected(index));
    }
}
