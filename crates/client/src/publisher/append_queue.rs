//! The appends whose futures do not borrow the publisher. The flusher thread carries them through,
//! and wakes each future once, when its batch has its outcome.

use std::collections::VecDeque;
use std::task::Waker;

use embarcadero_io::{BlockingTask, TaskCompleter};
use embarcadero_protocol::{Error, Result};

use super::append::PendingAppend;
use super::core::PublisherCore;
use super::errors;
use super::outcomes::BatchWithOutcome;
use crate::batch::Batch;

/// A committed batch, with what is needed to find it in the log if its verdict did not say where.
pub type CommittedAppend = (PendingAppend, BatchWithOutcome);
type AppendCompleter = TaskCompleter<Result<CommittedAppend>>;

struct UnsentAppend {
    batch: Batch,
    completer: AppendCompleter,
    /// How many appends were queued before this one.
    turn: u64,
}

/// A publisher's async appends that have no outcome yet, in the order of their calls.
#[derive(Default)]
pub struct AppendQueue {
    /// The appends for which there has been no room yet.
    unsent: VecDeque<UnsentAppend>,
    /// The number of appends that have ever been in `unsent`.
    queued: u64,
    sent: VecDeque<(PendingAppend, AppendCompleter)>,
    /// The futures that have their results, for the flusher to wake without the lock.
    pub wakers: Vec<Waker>,
}

impl AppendQueue {
    /// True if the flusher has nothing to do for any append.
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.sent.is_empty() && self.wakers.is_empty()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends a batch if there is room, and otherwise queues a copy of it.
    pub fn begin(
        &mut self,
        core: &mut PublisherCore,
        batch: &Batch,
    ) -> BlockingTask<Result<CommittedAppend>> {
        let (task, completer) = BlockingTask::pending();
        let unsent = if self.has_unsent() {
            Some(completer)
        } else {
            self.try_send(core, batch, completer)
        };
        if let Some(completer) = unsent {
            // While the server is stuck, futures that are dropped must not make the queue grow.
            if self.unsent.len() == self.unsent.capacity() {
                self.unsent
                    .retain(|append| !append.completer.is_abandoned());
                self.unsent.reserve(self.unsent.len());
            }
            self.unsent.push_back(UnsentAppend {
                batch: batch.clone(),
                completer,
                turn: self.queued,
            });
            self.queued += 1;
        }
        task
    }

    /// Sends the queued batches for which there is room. Returns true if those that were queued
    /// before the caller's first attempt have all been sent. `turn` remembers that attempt.
    #[inline]
    pub fn send_earlier(&mut self, core: &mut PublisherCore, turn: &mut Option<u64>) -> bool {
        if !self.has_unsent() {
            return true;
        }
        let turn = *turn.get_or_insert(self.queued);
        self.send_queued(core);
        self.unsent.front().is_none_or(|append| append.turn >= turn)
    }

    fn send_queued(&mut self, core: &mut PublisherCore) {
        while let Some(UnsentAppend {
            batch,
            completer,
            turn,
        }) = self.unsent.pop_front()
        {
            if !completer.is_abandoned()
                && let Some(completer) = self.try_send(core, &batch, completer)
            {
                self.unsent.push_front(UnsentAppend {
                    batch,
                    completer,
                    turn,
                });
                return;
            }
        }
    }

    /// Gives the completer back if there is no room now.
    fn try_send(
        &mut self,
        core: &mut PublisherCore,
        batch: &Batch,
        completer: AppendCompleter,
    ) -> Option<AppendCompleter> {
        match PendingAppend::try_begin(core, batch) {
            Ok(None) => return Some(completer),
            Ok(Some(pending)) => self.sent.push_back((pending, completer)),
            Err(error) => self.wakers.extend(completer.complete(Err(error))),
        }
        None
    }

    /// Completes the appends that have their outcomes, and sends those for which there is room.
    pub fn advance(&mut self, core: &mut PublisherCore) {
        // Outcomes come in the order of the batches.
        while let Some((pending, _)) = self.sent.front()
            && let Some(result) = pending.try_finish(core, 0).transpose()
        {
            let (pending, completer) = self.sent.pop_front().expect("it has just been seen");
            self.wakers
                .extend(completer.complete(result.map(|settled| (pending, settled))));
        }
        self.send_queued(core);
    }

    /// Fails the appends that are left when the publisher's last handle has gone.
    pub fn close(&mut self, core: &mut PublisherCore) {
        let unsent = Error::unavailable("the publisher was closed before it could send the batch");
        for UnsentAppend { completer, .. } in self.unsent.drain(..) {
            self.wakers.extend(completer.complete(Err(unsent.clone())));
        }
        self.advance(core);
        for (_, completer) in self.sent.drain(..) {
            self.wakers
                .extend(completer.complete(Err(errors::unknown_outcomes(1))));
        }
    }
}
