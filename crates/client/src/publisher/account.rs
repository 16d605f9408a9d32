//! What has become of a publisher's batches: the totals, the reports, and what is handed back.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;

use embarcadero_protocol::{Error, Order, Refusal, SessionId, StreamSeq};

use super::bounds::Bounds;
use super::explain;
use super::receipt::{Claimed, Ticket};
use crate::Batch;
use crate::outbox::{BatchId, Outcome};

/// One batch's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The batch.
    pub batch: BatchId,
    /// How many records it had.
    pub records: u32,
    /// What became of it.
    pub outcome: Outcome,
    pub(super) refusal: Option<Refusal>,
}

impl Report {
    /// Why it was [refused](Outcome::Refused), if it was.
    pub fn error(&self) -> Option<Error> {
        self.refusal.map(explain::refusal)
    }
}

/// What a flush has to tell of. A batch that somebody has waited for is not counted here.
#[derive(Clone, Copy, Default)]
pub struct Setbacks {
    pub lost: u64,
    pub unknown: u64,
    pub refused: u64,
    pub last_refusal: Option<Refusal>,
}

/// What has become of a publisher's batches so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Records committed.
    pub records: u64,
    /// The lowest of their numbers in the publisher's own stream. It is `None` if there is none, or if it
    /// may be in a batch that was committed without its [place](Outcome::Committed) becoming known.
    pub first_seq: Option<StreamSeq>,
    /// The highest of those numbers, or `None` for the same reasons.
    pub last_seq: Option<StreamSeq>,
    /// The last batch committed, or zero.
    pub last_committed: BatchId,
    /// Batches declared lost.
    pub lost: u64,
    /// Batches that their streams refused.
    pub refused: u64,
    /// Batches that got the result of an earlier one with their key. They count as committed.
    pub deduplicated: u64,
    /// Batches whose outcome nobody can know.
    pub unknown: u64,
    /// Copies sent beyond each batch's first.
    pub resends: u64,
}

/// A commit that was acknowledged before it was on disk, with the totals as they were before it.
struct Provisional {
    entry: u64,
    batch: BatchId,
    records: u32,
    deduplicated: bool,
    last_committed: BatchId,
    bounds: Bounds,
}

#[derive(Default)]
pub struct Account {
    /// Its `first_seq` and `last_seq` are filled in only by [`Account::report_totals`].
    pub totals: Totals,
    pub bounds: Bounds,
    /// Whether batches are committed in the order sent.
    keeps_order: bool,
    pub setbacks: Setbacks,
    /// The batches that somebody waits for, in order.
    pub tickets: VecDeque<(BatchId, Ticket)>,
    /// Every batch up to this one has been accounted for.
    pub settled: BatchId,
    /// The first batch that was handed back, or whose outcome is unknown.
    pub first_stranded: Option<BatchId>,
    pub uncommitted: Vec<Batch>,
    /// The first session that has committed a batch to the publisher's own stream.
    pub first_session: Option<SessionId>,
    /// The last entry of such a batch whose numbers are known.
    pub last_placed: u64,
    provisional: VecDeque<Provisional>,
    revoked: Vec<Provisional>,
    reports: Option<Sender<Report>>,
}

impl Account {
    pub fn new(order: Order, reports: Option<Sender<Report>>) -> Self {
        let keeps_order = matches!(order, Order::Gapped | Order::Strict);
        Self {
            reports,
            keeps_order,
            ..Self::default()
        }
    }

    /// The totals as a program gets them.
    pub fn report_totals(&self) -> Totals {
        Totals {
            first_seq: self.bounds.first(),
            last_seq: self.bounds.last(),
            ..self.totals
        }
    }

    /// Counts and reports the next batch. Its outcome rests on entries up to `heard`.
    #[inline]
    pub fn enter(
        &mut self,
        claimed @ Claimed { report, .. }: Claimed,
        is_for_own_stream: bool,
        heard: u64,
    ) {
        let (
            Report {
                batch,
                records,
                outcome,
                refusal,
            },
            totals,
        ) = (report, &mut self.totals);
        let ticket = self
            .tickets
            .pop_front_if(|(id, _)| *id == batch)
            .inspect(|(_, ticket)| _ = ticket.set(claimed));
        let setbacks = &mut self.setbacks;
        let is_untold = u64::from(ticket.is_none());
        match outcome {
            Outcome::Committed { at, deduplicated } => {
                let entry = at
                    .filter(|_| !deduplicated)
                    .map_or(heard, |(entry, _)| entry.0);
                self.provisional.push_back(Provisional {
                    entry,
                    batch,
                    records,
                    deduplicated,
                    last_committed: totals.last_committed,
                    bounds: self.bounds,
                });
                totals.records += u64::from(records);
                totals.deduplicated += u64::from(deduplicated);
                totals.last_committed = batch;
                if is_for_own_stream {
                    self.first_session.get_or_insert(claimed.session);
                    if let Some((entry, first)) = at {
                        self.last_placed = self.last_placed.max(entry.0);
                        self.bounds
                            .include(first, records, self.keeps_order && !deduplicated);
                    } else {
                        self.bounds.include_unknown(self.keeps_order);
                    }
                }
            }
            Outcome::Refused => {
                totals.refused += 1;
                setbacks.refused += is_untold;
                setbacks.last_refusal = refusal.filter(|_| is_untold > 0).or(setbacks.last_refusal);
            }
            Outcome::Lost => {
                (totals.lost, setbacks.lost) = (totals.lost + 1, setbacks.lost + is_untold)
            }
            Outcome::Unknown => {
                (totals.unknown, setbacks.unknown) =
                    (totals.unknown + 1, setbacks.unknown + is_untold)
            }
            Outcome::Invalidated => {}
        }
        if matches!(outcome, Outcome::Unknown | Outcome::Invalidated) {
            self.first_stranded.get_or_insert(batch);
        }
        self.settled = batch;
        // The receiver is free to have lost interest.
        self.reports
            .take_if(|reports| reports.send(report).is_err());
    }

    /// The entries up to `durable` can no longer be lost.
    pub fn confirm(&mut self, durable: u64) {
        while self
            .provisional
            .pop_front_if(|commit| commit.entry <= durable)
            .is_some()
        {}
    }

    /// Takes the commits after the entry `survivor` out of the totals.
    pub fn revoke(&mut self, survivor: u64) {
        let totals = &mut self.totals;
        let mut has_later_survivor = false;
        let mut has_dropped_survivor = false;
        for commit in self.provisional.drain(..).rev() {
            if commit.entry <= survivor {
                has_later_survivor = true;
                continue;
            }
            totals.records -= u64::from(commit.records);
            totals.deduplicated -= u64::from(commit.deduplicated);
            totals.last_committed = commit.last_committed;
            self.bounds = commit.bounds;
            has_dropped_survivor = has_later_survivor;
            self.revoked.push(commit);
        }
        // The bounds are now those from before a batch that still stands.
        if has_dropped_survivor {
            self.bounds.include_unknown(self.keeps_order);
        }
    }

    /// Counts the batches up to this one in again. It was only the acknowledgement of a resend that was lost.
    pub fn reinstate(&mut self, through: BatchId) {
        for commit in self
            .revoked
            .drain(..)
            .filter(|commit| commit.batch <= through)
        {
            self.totals.records += u64::from(commit.records);
            self.totals.deduplicated += u64::from(commit.deduplicated);
            self.totals.last_committed = through.min(self.settled);
            self.bounds.include_unknown(self.keeps_order);
        }
    }
}
