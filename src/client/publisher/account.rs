//! What has become of a publisher's batches: the totals, the reports, and what is handed back.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;

use crate::client::Batch;
use crate::client::outbox::{BatchId, Outcome};
use crate::protocol::StreamSeq;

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
}

/// What has become of a publisher's batches so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Records committed.
    pub records: u64,
    /// The lowest of their stream numbers.
    pub first_seq: Option<StreamSeq>,
    /// The highest.
    pub last_seq: Option<StreamSeq>,
    /// The last batch committed, or zero.
    pub last_committed: BatchId,
    /// Batches declared lost.
    pub lost: u64,
    /// Batches that were refused while their session went on.
    pub refused: u64,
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
    last_committed: BatchId,
    last_seq: Option<StreamSeq>,
}

#[derive(Default)]
pub struct Account {
    pub totals: Totals,
    /// Every batch up to this one has been accounted for.
    pub settled: BatchId,
    /// The first batch that was handed back, or whose outcome is unknown.
    pub first_stranded: Option<BatchId>,
    pub uncommitted: Vec<Batch>,
    /// Whether a batch was committed without its numbers becoming known, and the last entry whose did.
    pub has_unplaced: bool,
    pub last_placed: u64,
    provisional: VecDeque<Provisional>,
    revoked: Vec<Provisional>,
    reports: Option<Sender<Report>>,
}

impl Account {
    pub fn new(reports: Option<Sender<Report>>) -> Self {
        Self { reports, ..Self::default() }
    }

    /// Counts and reports the next batch. Its outcome rests on entries up to `heard`.
    pub fn enter(&mut self, report: Report, heard: u64) {
        let (Report { batch, records, outcome }, totals) = (report, &mut self.totals);
        match outcome {
            Outcome::Committed { at } => {
                let Totals { last_committed, last_seq, .. } = *totals;
                let entry = at.map_or(heard, |(entry, _)| entry.0);
                self.provisional.push_back(Provisional {
                    entry,
                    batch,
                    records,
                    last_committed,
                    last_seq,
                });
                totals.records += u64::from(records);
                totals.last_committed = batch;
                self.has_unplaced |= at.is_none();
                if let Some((_, first)) = at {
                    self.last_placed = self.last_placed.max(entry);
                    totals.first_seq = Some(totals.first_seq.map_or(first, |it| it.min(first)));
                    totals.last_seq =
                        totals.last_seq.max(Some(StreamSeq(first.0 + u64::from(records) - 1)));
                }
            }
            Outcome::Refused => totals.refused += 1,
            Outcome::Lost => totals.lost += 1,
            Outcome::Unknown => totals.unknown += 1,
            Outcome::Invalidated => {}
        }
        if matches!(outcome, Outcome::Unknown | Outcome::Invalidated) {
            self.first_stranded.get_or_insert(batch);
        }
        self.settled = batch;
        // The receiver is free to have lost interest.
        self.reports.take_if(|reports| reports.send(report).is_err());
    }

    /// The entries up to `durable` can no longer be lost.
    pub fn confirm(&mut self, durable: u64) {
        while self.provisional.pop_front_if(|commit| commit.entry <= durable).is_some() {}
    }

    /// Takes the commits after the entry `survivor` out of the totals.
    pub fn revoke(&mut self, survivor: u64) {
        let totals = &mut self.totals;
        for commit in self.provisional.drain(..).rev().filter(|commit| commit.entry > survivor) {
            totals.records -= u64::from(commit.records);
            (totals.last_committed, totals.last_seq) = (commit.last_committed, commit.last_seq);
            totals.first_seq = totals.first_seq.filter(|_| totals.records > 0);
            self.revoked.push(commit);
        }
    }

    /// Counts the batches up to this one in again. It was only the acknowledgement of a resend that was lost.
    pub fn reinstate(&mut self, through: BatchId) {
        for commit in self.revoked.drain(..).filter(|commit| commit.batch <= through) {
            self.totals.records += u64::from(commit.records);
            self.totals.last_committed = through.min(self.settled);
        }
    }
}
