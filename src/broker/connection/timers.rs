//! What time does to a connection: pulses for a peer that waits, and an end for one that dawdles.

use std::time::Duration;

use super::{Connection, Next, Role};
use crate::broker::hub::Commons;
use crate::{Error, ErrorCode, Result};

/// How often a reader or a caller is sent a pulse.
const PULSE: Duration = Duration::from_millis(200);

/// A connection's timers. They count ticks, so that a pause of the broker's own is held against nobody.
#[derive(Default)]
pub struct Timers {
    pub age: Duration,
    /// Since bytes last came of a frame that is not whole.
    stalled: Duration,
    /// Since it took a share of the budget for large frames.
    pub hoarding: Duration,
    since_pulse: Duration,
    bytes_read: u64,
}

impl Connection {
    /// Lets time pass. Returns whether the connection should have a turn.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        is_memory_wanted: bool,
        commons: &Commons,
    ) -> Result<bool> {
        let (timeout, bytes_read) = (commons.limits.timeout, self.channel.traffic().0);
        let has_read = std::mem::replace(&mut self.timers.bytes_read, bytes_read) != bytes_read;
        let is_partial = !self.channel.unread().is_empty() && self.channel.lacking() != Some(0);
        let is_stalled = is_partial && !has_read && self.next == Next::Event && self.takes_frames();
        let is_hoarding = self.grant.is_some() && self.next != Next::Lane
            || matches!(&self.role, Role::Reading(it) if it.holds_grant());
        let count =
            |timer: Duration, is_running| if is_running { timer + elapsed } else { Duration::ZERO };
        let timers = &mut self.timers;
        (timers.age, timers.since_pulse) = (timers.age + elapsed, timers.since_pulse + elapsed);
        (timers.stalled, timers.hoarding) =
            (count(timers.stalled, is_stalled), count(timers.hoarding, is_hoarding));
        let wants_pulse = match &mut self.role {
            Role::Closing(left) => {
                *left = left.saturating_sub(elapsed);
                return Ok(left.is_zero());
            }
            _ if self.pass.is_none() && timers.age > timeout => {
                return Err(overdue("it has not authenticated", timeout));
            }
            _ if timers.stalled > timeout => {
                return Err(overdue("the rest of a frame has not come", timeout));
            }
            _ if timers.hoarding > timeout && is_memory_wanted => {
                return Err(overdue(
                    "others wait for memory, and its large frame has not got through",
                    timeout,
                ));
            }
            Role::Publishing(publishing) => {
                publishing.owed > 0 || has_read || matches!(self.next, Next::Lane | Next::Memory)
            }
            Role::Reading(reading) if reading.is_over() => false,
            Role::Reading(_) | Role::Copying(_) | Role::Calling(_) => timers.since_pulse >= PULSE,
            Role::Idle => self.pass.is_some() && self.channel.lacking() == Some(0),
        };
        let pulse = commons
            .berth
            .as_ref()
            .filter(|_| wants_pulse && self.channel.backlog() == 0)
            .map(|berth| berth.pulse());
        if let Some(pulse) = pulse {
            let position =
                if let Role::Reading(reading) = &self.role { reading.position() } else { None };
            position.into_iter().chain([pulse]).for_each(|frame| self.channel.send(frame));
            self.timers.since_pulse = Duration::ZERO;
        }
        let awaits_start = matches!(&self.role, Role::Reading(reading) if !reading.is_over() && reading.position().is_none());
        let is_kept_waiting = self.next == Next::Event && self.channel.lacking() == Some(0);
        Ok(pulse.is_some() || awaits_start || is_kept_waiting || self.next == Next::Memory)
    }
}

fn overdue(what: &str, timeout: Duration) -> Error {
    Error::new(ErrorCode::NoServer, format!("{what} in {timeout:?}"))
}
