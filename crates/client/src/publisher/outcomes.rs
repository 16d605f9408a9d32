//! [`OutcomeTracker`]: counts the outcomes of a publisher's batches, reports them to the program,
//! and keeps the batches that are handed back.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use embarcadero_protocol::{ClientSeq, Error, Order, Refusal, SessionId, StreamSeq};

use super::errors;
use crate::batch::Batch;
use crate::outbox::{BatchId, Outcome};

/// One batch's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The id that `send` returned for the batch.
    pub batch: BatchId,
    /// The number of records in the batch.
    pub records: u32,
    /// What became of the batch.
    pub outcome: Outcome,
    pub(super) refusal: Option<Refusal>,
}

impl Report {
    /// The reason, if the batch was [refused](Outcome::Refused).
    pub fn error(&self) -> Option<Error> {
        self.refusal.map(errors::refused)
    }
}

/// What has become of a publisher's batches so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Records committed.
    pub records: u64,
    /// The lowest number of a committed record in the publisher's own stream. It is `None` if there
    /// is no such record, or if the record may be in a batch that was committed without its
    /// [place](Outcome::Committed) becoming known. Atomic batches do not count here.
    pub first_seq: Option<StreamSeq>,
    /// The highest such number, or `None` for the same reasons.
    pub last_seq: Option<StreamSeq>,
    /// The last batch committed, or zero.
    pub last_committed: BatchId,
    /// Batches declared lost.
    pub lost: u64,
    /// Batches that their streams refused.
    pub refused: u64,
    /// Batches that got the result of an earlier batch with the same key. They count as committed.
    pub deduplicated: u64,
    /// Batches whose outcome cannot be known.
    pub unknown: u64,
    /// Copies sent beyond each batch's first.
    pub resends: u64,
}

/// The failed batches that `flush` must report. A batch sent by `append` is not counted, because
/// that call reports its failure.
#[derive(Clone, Copy, Default)]
pub struct FailedBatchCounts {
    lost: u64,
    unknown: u64,
    refused: u64,
    last_refusal: Option<Refusal>,
}

impl FailedBatchCounts {
    /// The error for the failures that have been added since `earlier`, if there are any.
    #[inline]
    pub fn error_since(&self, earlier: &Self) -> Option<Error> {
        if self.total() == earlier.total() {
            return None;
        }
        self.describe_since(earlier)
    }

    #[inline]
    fn total(&self) -> u64 {
        self.lost + self.unknown + self.refused
    }

    #[cold]
    fn describe_since(&self, earlier: &Self) -> Option<Error> {
        let unknown = self.unknown - earlier.unknown;
        if unknown > 0 {
            return Some(errors::unknown_outcomes(unknown));
        }
        let lost = self.lost - earlier.lost;
        match self.last_refusal.filter(|_| self.refused > earlier.refused) {
            Some(refusal) if lost > 0 => {
                Some(errors::refused(refusal).with_consequence(errors::lost(lost)))
            }
            Some(refusal) => Some(errors::refused(refusal)),
            None if lost > 0 => Some(errors::lost(lost)),
            None => None,
        }
    }
}

/// A batch's outcome, with the session and number that identify the batch in the log.
#[derive(Clone, Copy)]
pub struct BatchWithOutcome {
    pub report: Report,
    pub session: SessionId,
    pub client_seq: ClientSeq,
}

/// Receives one batch's outcome for the caller that waits for it.
pub type OutcomeCell = Arc<OnceLock<BatchWithOutcome>>;

/// The lowest and highest numbers of a publisher's records in its own stream. The verdict on a
/// resend has no numbers, so either end can be in doubt.
#[derive(Clone, Copy, Default)]
pub struct CommittedSeqRange {
    /// The lowest known number, or zero.
    lowest: u64,
    /// The highest known number, or zero.
    highest: u64,
    pub is_first_in_doubt: bool,
    pub is_last_in_doubt: bool,
}

impl CommittedSeqRange {
    pub fn first(&self) -> Option<StreamSeq> {
        (self.lowest > 0 && !self.is_first_in_doubt).then_some(StreamSeq(self.lowest))
    }

    pub fn last(&self) -> Option<StreamSeq> {
        (self.highest > 0 && !self.is_last_in_doubt).then_some(StreamSeq(self.highest))
    }

    /// Adds a batch whose numbers are known. `is_latest` says that the batch lies after all
    /// earlier batches in the stream.
    #[inline]
    fn include(&mut self, first: StreamSeq, records: u32, is_latest: bool) {
        if self.lowest == 0 || first.0 < self.lowest {
            self.lowest = first.0;
        }
        self.highest = self.highest.max(first.last_of(records).0);
        self.is_last_in_doubt &= !is_latest;
    }

    /// Adds a batch whose numbers are not known.
    fn include_unknown(&mut self, is_latest: bool) {
        self.is_first_in_doubt |= self.lowest == 0 || !is_latest;
        self.is_last_in_doubt = true;
    }
}

/// A commit that was acknowledged before it was on disk, with what is needed to undo it.
struct NotYetDurableCommit {
    entry: u64,
    batch: BatchId,
    records: u32,
    deduplicated: bool,
    last_committed_before: BatchId,
    seq_range_before: CommittedSeqRange,
}

/// Records each batch's outcome, in the order of the batches.
#[derive(Default)]
pub struct OutcomeTracker {
    /// Lacks `first_seq` and `last_seq`, which [`Self::totals`] fills in from `seq_range`.
    counts: Totals,
    pub seq_range: CommittedSeqRange,
    /// True if batches are committed in the order sent.
    keeps_order: bool,
    pub failures: FailedBatchCounts,
    /// The batches that a caller waits for, in order.
    waiters: VecDeque<(BatchId, OutcomeCell)>,
    /// Every batch up to this one has had its outcome recorded.
    pub settled_through: BatchId,
    /// The first batch whose outcome is `Invalidated` or `Unknown`.
    pub first_abandoned: Option<BatchId>,
    /// The batches to hand back to the program.
    pub uncommitted: Vec<Batch>,
    /// The first session that has committed a batch to the publisher's own stream.
    pub first_session: Option<SessionId>,
    /// The last entry of a batch in the publisher's own stream whose numbers are known.
    pub last_known_entry: u64,
    provisional: VecDeque<NotYetDurableCommit>,
    revoked: Vec<NotYetDurableCommit>,
    reports: Option<Sender<Report>>,
}

impl OutcomeTracker {
    pub fn new(order: Order, reports: Option<Sender<Report>>) -> Self {
        Self {
            reports,
            keeps_order: matches!(order, Order::Gapped | Order::Strict),
            ..Self::default()
        }
    }

    #[inline]
    pub fn totals(&self) -> Totals {
        Totals {
            first_seq: self.seq_range.first(),
            last_seq: self.seq_range.last(),
            ..self.counts
        }
    }

    pub fn count_resend(&mut self) {
        self.counts.resends += 1;
    }

    /// Returns a cell that will receive the outcome of `batch`, which must be the newest batch.
    pub fn subscribe(&mut self, batch: BatchId) -> OutcomeCell {
        let cell = OutcomeCell::default();
        self.waiters.push_back((batch, cell.clone()));
        cell
    }

    /// Counts and reports the next batch. Its outcome rests on the entries up to `latest_entry`.
    #[inline(always)]
    pub fn record(
        &mut self,
        settled: BatchWithOutcome,
        is_for_own_stream: bool,
        latest_entry: u64,
    ) {
        let report = settled.report;
        let waiter = self.waiters.pop_front_if(|(id, _)| *id == report.batch);
        if let Some((_, cell)) = &waiter {
            let _ = cell.set(settled);
        }
        let is_for_flush = waiter.is_none();
        match report.outcome {
            Outcome::Committed { at, deduplicated } => {
                let entry = match at {
                    Some((entry, _)) if !deduplicated => entry.0,
                    _ => latest_entry,
                };
                self.provisional.push_back(NotYetDurableCommit {
                    entry,
                    batch: report.batch,
                    records: report.records,
                    deduplicated,
                    last_committed_before: self.counts.last_committed,
                    seq_range_before: self.seq_range,
                });
                self.counts.records += u64::from(report.records);
                self.counts.deduplicated += u64::from(deduplicated);
                self.counts.last_committed = report.batch;
                if is_for_own_stream {
                    self.first_session.get_or_insert(settled.session);
                    if let Some((entry, first)) = at {
                        self.last_known_entry = self.last_known_entry.max(entry.0);
                        let is_latest = self.keeps_order && !deduplicated;
                        self.seq_range.include(first, report.records, is_latest);
                    } else {
                        self.seq_range.include_unknown(self.keeps_order);
                    }
                }
            }
            Outcome::Refused => {
                self.counts.refused += 1;
                if is_for_flush {
                    self.failures.refused += 1;
                    self.failures.last_refusal = report.refusal.or(self.failures.last_refusal);
                }
            }
            Outcome::Lost => {
                self.counts.lost += 1;
                self.failures.lost += u64::from(is_for_flush);
            }
            Outcome::Unknown => {
                self.counts.unknown += 1;
                self.failures.unknown += u64::from(is_for_flush);
                self.first_abandoned.get_or_insert(report.batch);
            }
            Outcome::Invalidated => {
                self.first_abandoned.get_or_insert(report.batch);
            }
        }
        self.settled_through = report.batch;
        // The program is free to drop the receiver.
        if let Some(reports) = &self.reports
            && reports.send(report).is_err()
        {
            self.reports = None;
        }
    }

    /// Forgets how to undo the commits up to the entry `durable`, which can no longer be lost.
    #[inline]
    pub fn confirm_through(&mut self, durable: u64) {
        while let Some(commit) = self.provisional.front()
            && commit.entry <= durable
        {
            self.provisional.pop_front();
        }
    }

    /// Takes the commits after the entry `survivor` out of the totals.
    pub fn revoke_after(&mut self, survivor: u64) {
        let mut has_later_survivor = false;
        let mut range_lacks_a_survivor = false;
        for commit in self.provisional.drain(..).rev() {
            if commit.entry <= survivor {
                has_later_survivor = true;
                continue;
            }
            self.counts.records -= u64::from(commit.records);
            self.counts.deduplicated -= u64::from(commit.deduplicated);
            self.counts.last_committed = commit.last_committed_before;
            self.seq_range = commit.seq_range_before;
            range_lacks_a_survivor = has_later_survivor;
            self.revoked.push(commit);
        }
        // The range has been reset to its value before a batch that is still in the log.
        if range_lacks_a_survivor {
            self.seq_range.include_unknown(self.keeps_order);
        }
    }

    /// Counts the revoked batches up to `through` as committed again. They are in the log, and only
    /// the entry that acknowledged a resend was lost.
    pub fn reinstate(&mut self, through: BatchId) {
        for commit in self.revoked.drain(..) {
            if commit.batch <= through {
                self.counts.records += u64::from(commit.records);
                self.counts.deduplicated += u64::from(commit.deduplicated);
                self.counts.last_committed = through.min(self.settled_through);
                self.seq_range.include_unknown(self.keeps_order);
            }
        }
    }
}
