//! What time does to a connection: pulses for a peer that waits, and an end for one that dawdles.

use std::time::Duration;

use embarcadero_io::net::FramedSocket;
use embarcadero_io::tcp::TcpInfo;
use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{BrokerConnection, Next, Role};
use crate::broker::hub::BrokerContext;

/// How often a reader or a caller is sent a pulse.
const PULSE: Duration = Duration::from_millis(200);
/// How long a reader waits for the journal of a member whose disk is stalled.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often the kernel is asked about a peer that has yet to acknowledge some bytes.
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A connection's timers. They count ticks, so that a pause of the broker's own is held against nobody.
#[derive(Default)]
pub struct Timers {
    pub age: Duration,
    /// Since bytes last came of a frame that is not whole.
    stalled: Duration,
    /// Since it took a share of the budget for large frames.
    pub hoarding: Duration,
    /// Since a helper began to read the journal for it.
    awaiting_journal: Duration,
    since_pulse: Duration,
    bytes_read: u64,
    peer: PeerMonitor,
}

/// Finds a peer whose host has vanished while bytes are on their way to it.
///
/// Keepalive covers only an idle socket, and the kernel retransmits for about 15 minutes. `TCP_USER_TIMEOUT` would
/// shorten that, but would also drop a live peer that does not read. The host of a live peer answers the probes of
/// its closed window, so only time in which the kernel waits for an answer counts against a peer here.
#[derive(Default)]
struct PeerMonitor {
    since_check: Duration,
    /// The bytes written when the kernel's queue was last found empty. An idle connection costs no system call.
    acknowledged_bytes: u64,
    /// For how long every check has found the kernel waiting for an answer.
    unanswered_for: Duration,
}

impl PeerMonitor {
    /// Lets time pass. Returns true once the peer's host has answered nothing for `limit`.
    fn has_vanished(&mut self, channel: &FramedSocket, elapsed: Duration, limit: Duration) -> bool {
        let (_, bytes_written) = channel.traffic();
        if bytes_written == self.acknowledged_bytes {
            return false;
        }
        self.since_check += elapsed;
        if self.since_check < PEER_CHECK_INTERVAL {
            return false;
        }
        let elapsed = std::mem::take(&mut self.since_check);
        let info = channel.tcp_info().unwrap_or_default();
        if !info.has_queued_bytes {
            self.acknowledged_bytes = bytes_written;
        }
        self.judge(info, elapsed, limit)
    }

    fn judge(&mut self, info: TcpInfo, elapsed: Duration, limit: Duration) -> bool {
        if info.has_unanswered_data || info.unanswered_probes > 0 {
            self.unanswered_for += elapsed;
        } else {
            self.unanswered_for = Duration::ZERO;
        }
        // Probes can be two minutes apart, so the loss of one packet must not decide.
        let has_retried = info.has_unanswered_data || info.unanswered_probes > 1;
        has_retried && self.unanswered_for > limit && info.silence > limit
    }
}

impl BrokerConnection {
    /// Lets time pass. Returns whether the connection should have a turn.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        is_memory_wanted: bool,
        commons: &BrokerContext,
    ) -> Result<bool> {
        if let Role::Reading(reading) = &mut self.role {
            reading.renew_lease()?;
        }
        let timeout = commons.limits.timeout;
        let bytes_read = self.channel.traffic().0;
        let has_read = std::mem::replace(&mut self.timers.bytes_read, bytes_read) != bytes_read;
        let is_partial =
            !self.channel.unread().is_empty() && self.channel.missing_bytes() != Some(0);
        let is_stalled = is_partial && !has_read && self.next == Next::Event && self.takes_frames();
        let is_hoarding = self.grant.is_some() && self.next != Next::Lane
            || matches!(&self.role, Role::Reading(it) if it.holds_grant());
        let count = |timer: Duration, is_running| {
            if is_running {
                timer + elapsed
            } else {
                Duration::ZERO
            }
        };
        // While a helper reads the journal for it, a reader or a copier waits for an event.
        let awaits_journal = self.next == Next::Event
            && match &self.role {
                Role::Reading(reading) => !reading.is_over(),
                Role::Copying(_) => true,
                _ => false,
            };
        let timers = &mut self.timers;
        timers.awaiting_journal = count(timers.awaiting_journal, awaits_journal);
        timers.age += elapsed;
        timers.since_pulse += elapsed;
        timers.stalled = count(timers.stalled, is_stalled);
        timers.hoarding = count(timers.hoarding, is_hoarding);
        let has_vanished =
            timers
                .peer
                .has_vanished(&self.channel, elapsed, timeout.saturating_mul(2));
        let wants_pulse = match &mut self.role {
            Role::Closing(left) => {
                *left = left.saturating_sub(elapsed);
                return Ok(left.is_zero());
            }
            // Its pulses would otherwise keep the peer here, though another member's broker can serve it.
            _ if timers.awaiting_journal > JOURNAL_TIMEOUT && has_stalled_member(commons) => {
                return Err(overdue(
                    "this member's disk has not responded",
                    JOURNAL_TIMEOUT,
                ));
            }
            _ if has_vanished => {
                return Err(overdue(
                    "its host has acknowledged nothing",
                    timeout.saturating_mul(2),
                ));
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
            Role::Idle => self.pass.is_some() && self.channel.missing_bytes() == Some(0),
        };
        let pulse = commons
            .berth
            .as_ref()
            .filter(|_| wants_pulse && self.channel.unsent_bytes() == 0)
            .map(|berth| berth.pulse());
        if let Some(pulse) = pulse {
            let position = if let Role::Reading(reading) = &self.role {
                reading.position()
            } else {
                None
            };
            position
                .into_iter()
                .chain([pulse])
                .for_each(|frame| self.channel.send(frame));
            self.timers.since_pulse = Duration::ZERO;
        }
        let awaits_start = matches!(&self.role, Role::Reading(reading) if !reading.is_over() && reading.position().is_none());
        let is_kept_waiting = self.next == Next::Event && self.channel.missing_bytes() == Some(0);
        Ok(pulse.is_some() || awaits_start || is_kept_waiting || self.next == Next::Memory)
    }
}

/// Whether the broker's directory is that of a committee's member whose disk does not respond.
fn has_stalled_member(commons: &BrokerContext) -> bool {
    let Some(berth) = &commons.berth else {
        return false;
    };
    let member = berth.region.committee().zip(berth.region.member());
    member.is_some_and(|(committee, seat)| committee.members[seat].status().is_stalled)
}

fn overdue(what: &str, timeout: Duration) -> Error {
    Error::new(ErrorCode::NoServer, format!("{what} in {timeout:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    /// The second in which the peer is given up, if the kernel reports `info(second)` for two minutes.
    fn given_up_at(info: impl Fn(u64) -> TcpInfo) -> Option<u64> {
        let mut monitor = PeerMonitor::default();
        (1..=120).find(|&second| monitor.judge(info(second), Duration::from_secs(1), LIMIT))
    }

    fn silent_for(seconds: u64) -> TcpInfo {
        TcpInfo {
            silence: Duration::from_secs(seconds),
            ..TcpInfo::default()
        }
    }

    #[test]
    fn peer_is_given_up_only_after_the_kernel_has_waited_for_it_for_the_whole_limit() {
        let idle_then_sending = |second| TcpInfo {
            has_unanswered_data: second > 20,
            ..silent_for(second)
        };
        assert_eq!(given_up_at(idle_then_sending), Some(31));
        let busy = |_| TcpInfo {
            has_unanswered_data: true,
            ..silent_for(0)
        };
        assert_eq!(given_up_at(busy), None);
    }

    #[test]
    fn closed_window_and_one_lost_probe_are_not_held_against_a_peer() {
        assert_eq!(given_up_at(silent_for), None);
        let probed = |second| TcpInfo {
            unanswered_probes: if second < 100 { 1 } else { 2 },
            ..silent_for(second)
        };
        assert_eq!(given_up_at(probed), Some(100));
    }
}
