//! Detects a client whose host has vanished while bytes are on their way to it.
//!
//! Keepalive covers only an idle socket, and the kernel retransmits for about 15 minutes.
//! `TCP_USER_TIMEOUT` would shorten that, but would also drop a live client that does not read. The
//! host of a live client answers the probes of its closed window, so only the time in which the
//! kernel waits for an answer counts against a client here.

use std::time::Duration;

use embarcadero_io::net::FramedSocket;
use embarcadero_io::tcp::TcpInfo;

/// How often the kernel is asked about a peer that has yet to acknowledge some bytes.
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Watches one connection's `TCP_INFO` for a peer that no longer answers.
#[derive(Default)]
pub struct VanishedPeerDetector {
    since_check: Duration,
    /// The bytes that had been written when the kernel's queue was last found empty. Comparing
    /// with this saves an idle connection the system call.
    acknowledged_bytes: u64,
    /// For how long every check has found the kernel waiting for an answer.
    unanswered_for: Duration,
}

impl VanishedPeerDetector {
    /// Advances by `elapsed`. Returns true once the peer's host has answered nothing for `limit`.
    pub fn has_vanished(
        &mut self,
        socket: &FramedSocket,
        elapsed: Duration,
        limit: Duration,
    ) -> bool {
        let bytes_written = socket.total_sent();
        if bytes_written == self.acknowledged_bytes {
            return false;
        }
        self.since_check += elapsed;
        // No peer is given up before `limit`, so one that answered last time can be asked later.
        let interval = if self.unanswered_for.is_zero() {
            PEER_CHECK_INTERVAL.max(limit / 2)
        } else {
            PEER_CHECK_INTERVAL
        };
        if self.since_check < interval {
            return false;
        }
        let elapsed = std::mem::take(&mut self.since_check);
        let info = socket.tcp_info().unwrap_or_default();
        if !info.has_queued_bytes {
            self.acknowledged_bytes = bytes_written;
        }
        self.record_check(info, elapsed, limit)
    }

    fn record_check(&mut self, info: TcpInfo, elapsed: Duration, limit: Duration) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    /// The second, within two minutes, at which the peer is given up if the kernel reports
    /// `info(second)`.
    fn given_up_at(info: impl Fn(u64) -> TcpInfo) -> Option<u64> {
        let mut detector = VanishedPeerDetector::default();
        (1..=120).find(|&second| detector.record_check(info(second), Duration::from_secs(1), LIMIT))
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
