//! A broker's figures for the metrics. The broker gathers them only when it is asked.

use std::sync::mpsc::{self, Receiver, Sender};

use embarcadero_io::SharedMutex;

/// A broker's state at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct BrokerStats {
    pub connections: u64,
    pub subscriptions: u64,
    /// The bytes of frames on all connections since the broker started.
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// The entries that the broker has yet to pass for its slowest reader that follows the log.
    pub reader_lag: u64,
    /// The entries that the broker has yet to send to its slowest follower or member.
    pub follower_lag: u64,
}

/// Asks a broker for its [`BrokerStats`], from another thread.
#[derive(Clone, Default)]
pub struct BrokerStatsProbe(SharedMutex<Vec<Sender<BrokerStats>>>);

impl BrokerStatsProbe {
    /// The most requests that wait for a broker which is stuck.
    const MAX_WAITING: usize = 64;

    /// The broker answers at its next tick.
    pub fn ask(&self) -> Receiver<BrokerStats> {
        let (sender, receiver) = mpsc::channel();
        let mut waiting = self.0.lock();
        if waiting.len() < Self::MAX_WAITING {
            waiting.push(sender);
        }
        receiver
    }

    /// Answers the requests that wait, if there are any.
    pub(super) fn answer(&self, gather: impl FnOnce() -> BrokerStats) {
        let waiting = std::mem::take(&mut *self.0.lock());
        if !waiting.is_empty() {
            let stats = gather();
            for sender in waiting {
                // The caller may have given up.
                let _ = sender.send(stats);
            }
        }
    }
}
