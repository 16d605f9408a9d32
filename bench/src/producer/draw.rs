//! Which batches a producer sends next, and which of them a fault strikes.

use anyhow::Result;
use embarcadero::{Order, SessionId};
use embarcadero_protocol::MonotonicTime;
use embarcadero_shm::prefetch;

use super::{LoadGenerator, NEVER, PAUSED};
use crate::resends::{PendingHeader, SendAttempt};

/// How many batches get through before one is dropped.
pub fn until_a_drop(random: &mut fastrand::Rng, probability: f64) -> u64 {
    if probability == 0.0 {
        u64::MAX
    } else {
        ((-random.f64()).ln_1p() / (-probability).ln_1p()) as u64
    }
}

/// For a table of clients that is too large for a core's caches: the same random sequence, advanced
/// far enough to prefetch each client before its use.
pub fn lookahead<T>(table: &[T], random_bits: &fastrand::Rng) -> Option<fastrand::Rng> {
    (size_of_val(table) > 1 << 20).then(|| {
        let mut ahead = random_bits.clone();
        for _ in 0..24 {
            ahead.u64(..);
        }
        ahead
    })
}

impl LoadGenerator {
    /// Queues the next batches of random clients, except the batches that a fault keeps back.
    #[inline(never)]
    pub(super) fn draw(
        &mut self,
        most: u64,
        due: u64,
        interval: Option<u64>,
        now: MonotonicTime,
    ) -> Result<()> {
        let start = self.queue.len();
        let count = most.min(due.saturating_sub(self.counts.sent)) as usize;
        let blank = PendingHeader {
            session: SessionId(0),
            client_seq: 0,
            intended: now,
            kind: SendAttempt::First,
        };
        self.queue.resize(start + count, blank);
        let paused = match self.reorder_below {
            0 => self.choose::<false>(start),
            _ => self.choose::<true>(start),
        };
        if paused {
            self.queue
                .retain(|pending| pending.client_seq & PAUSED == 0);
            self.resends
                .overtaken
                .retain(|pending| pending.client_seq & PAUSED == 0);
        }
        if let Some(interval) = interval {
            let drawn = self.queue[start..]
                .iter_mut()
                .chain(&mut self.resends.overtaken);
            for (pending, sent) in drawn.zip(self.counts.sent..) {
                pending.intended = MonotonicTime(sent.min(due - 1) * interval / 1000);
            }
        }
        self.counts.sent += (self.queue.len() - start + self.resends.overtaken.len()) as u64;
        let mut at = start;
        while self.undropped < (self.queue.len() - at) as u64 {
            at += self.undropped as usize;
            self.undropped = until_a_drop(&mut self.random, self.workload.drop);
            let pending = self.queue.remove(at);
            self.drop_batch(pending, now)?;
        }
        self.undropped -= (self.queue.len() - at) as u64;
        Ok(())
    }

    /// Numbers the queue from `start` on, and returns true if it has chosen a paused client. With
    /// `REORDERS`, a client may send a batch ahead of its predecessor. No branch depends on a
    /// random number, so that the harness keeps up.
    #[inline(always)]
    fn choose<const REORDERS: bool>(&mut self, start: usize) -> bool {
        let clients = &mut self.clients[..];
        let queue = &mut self.queue[start..];
        let overtaken = &mut self.resends.overtaken;
        let mut random = self.random.fork();
        let reorder_below = self.reorder_below;
        let mut paused = 0;
        let mut count = 0;
        if REORDERS {
            overtaken.extend_from_slice(queue);
        }
        let chosen = |random_bits: u64, clients: &[_]| {
            (((random_bits >> 32) * clients.len() as u64) >> 32) as usize
        };
        let mut ahead = lookahead(clients, &random);
        for pending in queue {
            if let Some(ahead) = &mut ahead {
                prefetch(&clients[chosen(ahead.u64(..), clients)]);
            }
            let random_bits = random.u64(..);
            let client = &mut clients[chosen(random_bits, clients)];
            let overtakes = u64::from(REORDERS && random_bits & 0xFFFF_FFFF < reorder_below);
            pending.session = client.session;
            pending.client_seq = client.next + overtakes;
            if REORDERS {
                (overtaken[count].session, overtaken[count].client_seq) =
                    (client.session, client.next);
                count += overtakes as usize;
            }
            paused |= client.next;
            client.next += u64::from(client.next & PAUSED == 0) << overtakes;
        }
        overtaken.truncate(count);
        paused & PAUSED != 0
    }

    #[cold]
    fn drop_batch(&mut self, pending: PendingHeader, now: MonotonicTime) -> Result<()> {
        self.counts.dropped += 1;
        if self
            .client(pending.session)
            .is_some_and(|client| self.orders[client] == Order::AtMostOnce)
        {
            self.counts.vanished += 1;
            return self.checker.account(pending.session, pending.client_seq);
        }
        let answer = if self.random.f64() < self.workload.retry_success {
            PendingHeader {
                kind: SendAttempt::Resend,
                ..pending
            }
        } else {
            PendingHeader {
                kind: SendAttempt::CannotRetry,
                intended: NEVER,
                ..pending
            }
        };
        self.resends.dropped(
            answer,
            now + self.policy.resend_after + self.workload.retry_delay,
        );
        Ok(())
    }
}
