//! Paces the bytes of one token's connections.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::wire::BrokerFrame;
use embarcadero_protocol::{ClientSeq, MonotonicTime, Verdict};

/// An idle token saves up the bytes of this much time. It is several ticks long, because a
/// connection that waits is served again only by a tick.
const BURST: Duration = Duration::from_millis(200);

/// Gives out consecutive spans of time, each as long as its bytes take at the rate. Connections get
/// their spans in the order in which they ask, so none of them starves.
pub struct RateLimiter {
    bytes_per_second: u64,
    /// The end of the last span.
    free_from: SharedMutex<MonotonicTime>,
}

impl RateLimiter {
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second,
            free_from: SharedMutex::default(),
        }
    }

    /// The time that this many bytes take.
    pub fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64)
    }

    /// Returns the span for this many bytes. It may have begun already.
    pub fn reserve(&self, bytes: usize, now: MonotonicTime) -> Range<MonotonicTime> {
        let mut free_from = self.free_from.lock();
        let earliest = MonotonicTime(now.0.saturating_sub(BURST.as_nanos() as u64));
        let start = earliest.max(*free_from);
        *free_from = start + self.time_for(bytes);
        start..*free_from
    }
}

/// A gap that lasts this long is not just a batch that waits for its turn at another broker.
const OVERDUE: Duration = Duration::from_millis(50);
const MAX_TRACKED_GAPS: usize = 256;

/// The gaps in the session of a publisher with a rate limit. The session would end if the sequencer
/// held its later batches for long, so the batches that fill a gap do not wait for the rate.
#[derive(Default)]
pub struct SessionGaps {
    /// When the sequencer first asked for each gap, by the gap's first batch.
    requested_at: BTreeMap<ClientSeq, MonotonicTime>,
    requested_through: ClientSeq,
    /// The last batch of a gap that is overdue. Its resend may lie behind any frame in the socket.
    overdue_through: Option<ClientSeq>,
}

impl SessionGaps {
    /// Looks at a frame that the publisher is being sent.
    pub fn observe(&mut self, frame: &BrokerFrame, now: MonotonicTime) {
        match *frame {
            BrokerFrame::Retry { first, last, .. } => {
                self.requested_through = self.requested_through.max(last);
                if now.since(*self.requested_at.entry(first).or_insert(now)) >= OVERDUE {
                    self.overdue_through = self.overdue_through.max(Some(last));
                }
                if self.requested_at.len() > MAX_TRACKED_GAPS {
                    self.requested_at.pop_last();
                }
            }
            BrokerFrame::Verdict {
                verdict: Verdict::Committed(_),
                client_seq,
                ..
            } => {
                if self
                    .requested_at
                    .first_key_value()
                    .is_some_and(|(first, _)| *first <= client_seq)
                {
                    self.requested_at.retain(|first, _| *first > client_seq);
                }
                if self.overdue_through <= Some(client_seq) {
                    self.overdue_through = None;
                }
            }
            _ => {}
        }
    }

    pub fn is_urgent(&self, batch: ClientSeq) -> bool {
        batch <= self.requested_through || self.overdue_through.is_some()
    }
}
