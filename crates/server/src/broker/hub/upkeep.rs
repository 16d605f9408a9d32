//! What a hub does at each tick: it follows the server and the tokens, and runs the connections' timers.

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::Error;

use super::{BrokerCore, TURN, enqueue};
use crate::broker::berth::Berth;
use crate::broker::connection::Next;
use crate::broker::gate::unauthenticated;
use crate::broker::outage;

impl BrokerCore {
    pub(super) fn tick(&mut self, has_new_tokens: bool) {
        let now = self.commons.now;
        let elapsed = now
            .since(std::mem::replace(&mut self.ticked_at, now))
            .min(2 * HEALTH_CHECK_INTERVAL);
        self.keep_berth();
        let Self {
            commons,
            connections,
            queues,
            complaints,
            ..
        } = self;
        // Not at once after a fetch: what it has brought may be ahead of the digest for a moment.
        if let Some(berth) = commons.berth.as_ref().filter(|_| !has_new_tokens) {
            commons
                .gate
                .request(berth.seat.token_digest(), &commons.log);
        }
        let wants_memory = |is_reader| {
            connections
                .values()
                .any(|it| it.next == Next::Memory && it.is_reader() == is_reader)
        };
        let is_memory_wanted = [false, true].map(wants_memory);
        for (&id, connection) in connections {
            let is_revoked = has_new_tokens
                && connection
                    .pass
                    .as_ref()
                    .is_some_and(|pass| commons.gate.is_revoked(pass));
            let ticked = if is_revoked {
                Err(unauthenticated("the token has been revoked"))
            } else {
                connection.tick(
                    elapsed,
                    is_memory_wanted[usize::from(connection.is_reader())],
                    commons,
                )
            };
            if ticked
                .inspect_err(|error| commons.expel(connection, error, complaints))
                .unwrap_or(true)
            {
                enqueue(queues, TURN, id, connection);
            }
        }
        complaints.flush(now);
    }

    /// Leaves a region that is over, and looks for the next.
    fn keep_berth(&mut self) {
        if self.commons.berth.as_mut().is_some_and(Berth::is_over) {
            self.deliver_news();
            self.dismiss_all(&outage("its server has stopped, or is restarting"));
            self.commons.berth = None;
            self.stamp = 0;
        }
        match &mut self.commons.berth {
            Some(berth) => berth.claim_lane(),
            // What cannot be read in the middle of a start is read again at the next tick.
            None => self.commons.berth = Berth::find(&self.commons.log).ok().flatten(),
        }
    }

    /// Ends every connection that has been welcomed.
    pub(in crate::broker) fn dismiss_all(&mut self, why: &Error) {
        for (&id, connection) in self
            .connections
            .iter_mut()
            .filter(|(_, it)| it.pass.is_some())
        {
            connection.close(Some(why), self.commons.port());
            enqueue(&mut self.queues, TURN, id, connection);
        }
    }
}
