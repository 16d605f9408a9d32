//! A connection's timeouts, and the pulses that show its client that the broker is alive.

use std::time::Duration;

use embarcadero_protocol::wire::BrokerFrame;
use embarcadero_protocol::{Error, Result};

use super::{BrokerConnection, ConnectionRole, MAX_UNSENT_BYTES};
use crate::broker::context::{BrokerContext, ConnectionWaitReason};

/// How often a replica or an admin caller is sent a pulse, and a reader at the most.
pub const PULSE_INTERVAL: Duration = Duration::from_millis(200);
/// How long a reader or a replica waits for the journal of a member whose disk is stalled.
const STALLED_DISK_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection's timers. They add up the time between the broker's ticks, which is capped, so that
/// a pause of the broker's own counts against no client.
#[derive(Default)]
pub(super) struct ConnectionTimers {
    pub(super) age: Duration,
    /// For how long a partly received frame has been stalled.
    partial_frame: Duration,
    /// The time for which the connection has held memory for one large frame.
    pub(super) holding_memory: Duration,
    /// The time for which the read pool has been reading the journal for the connection.
    awaiting_journal: Duration,
    since_pulse: Duration,
    /// True if a pulse has gone out together with a verdict since the last tick.
    has_pulsed_early: bool,
    /// The socket's count of received bytes at the last tick.
    total_received: u64,
}

impl BrokerConnection {
    /// False if the connection is a reader's that waits for nothing but records. Thousands of those
    /// must not cost time in each tick.
    pub fn needs_ticks(&self) -> bool {
        let ConnectionRole::Reader(reader) = &self.role else {
            return true;
        };
        reader.subscriptions.needs_ticks()
            || reader.requests.needs_ticks()
            || !self.socket.unread().is_empty()
    }

    /// Stops the timers that only ticks advance, for a connection that will get no ticks for now.
    pub fn pause_timers(&mut self) {
        self.timers.partial_frame = Duration::ZERO;
        self.timers.holding_memory = Duration::ZERO;
        self.timers.awaiting_journal = Duration::ZERO;
    }

    /// Advances the timers by `elapsed`, and sends a pulse if one is due. `is_memory_contended`
    /// says whether a connection waits for the same budget of memory that this one uses.
    ///
    /// Returns true if the connection should be served, and an error if it has timed out.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        is_memory_contended: bool,
        context: &BrokerContext,
    ) -> Result<bool> {
        let has_reader_work = match &mut self.role {
            ConnectionRole::Reader(reader) => {
                reader.subscriptions.tick()? || reader.requests.needs_ticks()
            }
            ConnectionRole::Kafka(kafka) => {
                kafka.fetcher.subscriptions.tick()? || kafka.needs_round(context.now)
            }
            _ => false,
        };
        if let ConnectionRole::Closing { time_left } = &mut self.role {
            *time_left = time_left.saturating_sub(elapsed);
            return Ok(time_left.is_zero());
        }
        let has_received = self.socket.total_received() != self.timers.total_received;
        self.advance_timers(elapsed, has_received);
        self.check_timeouts(elapsed, is_memory_contended, context)?;
        let has_sent_pulse = self.send_pulse_if_due(has_received, context);

        let is_retry_due = match self.waits_for {
            ConnectionWaitReason::Event => self.has_whole_frame(),
            ConnectionWaitReason::Memory | ConnectionWaitReason::RateLimit => true,
            _ => false,
        };
        Ok(has_sent_pulse || is_retry_due || has_reader_work)
    }

    /// Sends a reader's connection a pulse, if it waits for anything, and checks its peer.
    /// `elapsed` is the time since the last call. Returns true if the connection should be served.
    pub fn pulse_reader(&mut self, elapsed: Duration, context: &BrokerContext) -> Result<bool> {
        self.check_peer(elapsed, context)?;
        let (ConnectionRole::Reader(reader), Some(attachment)) =
            (&mut self.role, &context.attachment)
        else {
            return Ok(false);
        };
        if reader.subscriptions.len() + reader.requests.len() == 0 || self.socket.unsent_bytes() > 0
        {
            return Ok(false);
        }
        reader
            .subscriptions
            .report_positions(self.socket.write_buffer(), context);
        self.socket.send(attachment.pulse());
        self.socket.flush();
        Ok(self.socket.has_write_failed())
    }

    fn check_peer(&mut self, elapsed: Duration, context: &BrokerContext) -> Result<()> {
        let limit = context.limits.timeout.saturating_mul(2);
        if self
            .vanished_peer
            .has_vanished(&self.socket, elapsed, limit)
        {
            return Err(Error::unavailable(format!(
                "the client's host has acknowledged nothing in {limit:?}"
            )));
        }
        Ok(())
    }

    fn advance_timers(&mut self, elapsed: Duration, has_received: bool) {
        let waits_for_event = self.waits_for == ConnectionWaitReason::Event;
        let has_partial_frame = !self.socket.unread().is_empty() && !self.has_whole_frame();
        let is_stalled =
            has_partial_frame && !has_received && waits_for_event && self.takes_frames();
        // A full lane is not the publisher's fault.
        let holds_memory = (self.memory.is_some()
            && self.waits_for != ConnectionWaitReason::LaneSpace)
            || self.subscriptions().is_some_and(|it| it.holds_memory())
            || matches!(&self.role, ConnectionRole::Kafka(kafka) if kafka.holds_memory(&self.socket));
        // The only event that a replica waits for is the end of its job in the read pool.
        let awaits_journal = match &self.role {
            ConnectionRole::Reader(reader) => reader.subscriptions.has_jobs(),
            ConnectionRole::Kafka(kafka) => kafka.fetcher.subscriptions.has_jobs(),
            ConnectionRole::Replica(_) => waits_for_event,
            _ => false,
        };

        let run_or_reset = |timer: &mut Duration, is_running: bool| {
            *timer = if is_running {
                *timer + elapsed
            } else {
                Duration::ZERO
            };
        };
        run_or_reset(&mut self.timers.partial_frame, is_stalled);
        run_or_reset(&mut self.timers.holding_memory, holds_memory);
        run_or_reset(&mut self.timers.awaiting_journal, awaits_journal);
        self.timers.age += elapsed;
        self.timers.since_pulse += elapsed;
        self.timers.total_received = self.socket.total_received();
    }

    fn check_timeouts(
        &mut self,
        elapsed: Duration,
        is_memory_contended: bool,
        context: &BrokerContext,
    ) -> Result<()> {
        let timed_out =
            |why: &str, limit: Duration| Err(Error::unavailable(format!("{why} in {limit:?}")));
        let timeout = context.limits.timeout;

        // Pulses would keep the client waiting here, though another member's broker can serve it.
        if self.timers.awaiting_journal > STALLED_DISK_TIMEOUT
            && let Some(attachment) = &context.attachment
            && attachment.is_member_disk_stalled()
        {
            return timed_out("this member's disk has not responded", STALLED_DISK_TIMEOUT);
        }
        if !self.is_reader() {
            self.check_peer(elapsed, context)?;
        }
        // Kafka's protocol has no greeting, unless the broker needs tokens.
        let needs_greeting = context.kafka.is_none() || context.needs_token();
        if self.principal.is_none() && needs_greeting && self.timers.age > timeout {
            return timed_out("the client has not authenticated", timeout);
        }
        if self.timers.partial_frame > timeout {
            return timed_out("the rest of a frame has not come", timeout);
        }
        if self.timers.holding_memory > timeout && is_memory_contended {
            let why =
                "other clients wait for memory, and this client's large frame has not got through";
            return timed_out(why, timeout);
        }
        Ok(())
    }

    /// Adds this tick's pulse to the verdicts that have just been delivered. A pulse at the tick
    /// would cost a packet of its own, for each of a broker's busy publishers.
    pub fn send_pulse_early(&mut self, pulse: BrokerFrame<'static>) {
        if matches!(self.role, ConnectionRole::Publisher(_))
            && !std::mem::replace(&mut self.timers.has_pulsed_early, true)
            && self.socket.unsent_bytes() < MAX_UNSENT_BYTES
        {
            self.socket.send(pulse);
        }
    }

    /// Sends a pulse to a client that may be waiting for the broker. Returns true if it did.
    fn send_pulse_if_due(&mut self, has_received: bool, context: &BrokerContext) -> bool {
        let is_due = match &self.role {
            ConnectionRole::Publisher(publisher) => {
                let is_waiting = publisher.unanswered > 0
                    || has_received
                    || matches!(
                        self.waits_for,
                        ConnectionWaitReason::LaneSpace
                            | ConnectionWaitReason::Memory
                            | ConnectionWaitReason::RateLimit
                    );
                !std::mem::take(&mut self.timers.has_pulsed_early) && is_waiting
            }
            ConnectionRole::Replica(_) | ConnectionRole::AdminCall(_) => {
                self.timers.since_pulse >= PULSE_INTERVAL
            }
            ConnectionRole::Idle => self.principal.is_some() && self.has_whole_frame(),
            // The core sends the readers' pulses, with `pulse_reader`.
            ConnectionRole::Reader(_) | ConnectionRole::Closing { .. } => false,
            ConnectionRole::ForwardedPublisher(_)
            | ConnectionRole::Peer
            | ConnectionRole::Kafka(_) => false,
        };
        if !is_due || self.socket.unsent_bytes() > 0 {
            return false;
        }
        let Some(attachment) = &context.attachment else {
            return false;
        };
        self.socket.send(attachment.pulse());
        self.timers.since_pulse = Duration::ZERO;
        true
    }
}
