//! The cleaner's own copy of the table of streams. It has only durable entries, and does not change
//! during a round.

use embarcadero_protocol::{Entry, GlobalSeq, Result};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{ReadOnlyJournal, SegmentHeader, ignore_disk_full};
use embarcadero_storage::snapshot;
use embarcadero_storage::summary::{SegmentSummary, summarize};

const ENTRIES_PER_STEP: u64 = 1 << 15;

pub struct StreamTableReplica {
    pub table: StreamTable,
    /// The segment that has the last entry that was applied, or that begins after that entry.
    pub open_segment: u64,
    /// The summary of that segment, as far as it has been applied.
    pub open_summary: SegmentSummary,
}

impl StreamTableReplica {
    pub fn load(journal: &ReadOnlyJournal) -> Result<Self> {
        let snapshot = snapshot::read_streams(journal)?;
        let cursor = journal.cursor_after(snapshot.seq)?;
        Ok(Self {
            table: snapshot.streams,
            open_segment: cursor.segment_header().number,
            open_summary: SegmentSummary::empty(cursor.segment_header()),
        })
    }

    /// The last entry that has been applied.
    pub fn position(&self) -> u64 {
        self.open_summary.end.seq
    }

    /// Applies some entries, and stores the summary of each segment that it leaves. Returns true
    /// once it has reached the entry `through`.
    pub fn follow(&mut self, journal: &ReadOnlyJournal, through: u64) -> Result<bool> {
        let step_end = through.min(self.position() + ENTRIES_PER_STEP);
        if self.position() >= step_end {
            return Ok(true);
        }
        let mut cursor = journal.cursor_after(self.position())?.without_payloads();
        while cursor.position().seq < step_end {
            let (entry, _) = cursor.advance()?;
            let header = cursor.segment_header();
            if header.number != self.open_segment {
                let next = SegmentSummary::empty(header);
                let summary = std::mem::replace(&mut self.open_summary, next);
                let number = std::mem::replace(&mut self.open_segment, header.number);
                // The cleaner may have rewritten the segment, or have stored its summary already.
                if journal.header_of(number).is_ok_and(|sealed| {
                    summary.is_of(&sealed)
                        && SegmentSummary::read(journal.disk(), &sealed).is_none()
                }) {
                    ignore_disk_full(summary.write(journal.disk(), number))?;
                }
            }
            self.open_summary.add(&entry, cursor.words());
            let seq = GlobalSeq(cursor.position().seq);
            let payload = match entry {
                Entry::StreamChanged(_) => cursor.load_payload()?,
                _ => &[],
            };
            self.table.apply(&entry, seq, payload);
        }
        Ok(self.position() >= through)
    }
}

/// The summary of a sealed segment. If none is stored, this reads the segment, and stores one.
pub fn sealed_summary(journal: &ReadOnlyJournal, number: u64) -> Result<SegmentSummary> {
    let header = journal.header_of(number)?;
    match SegmentSummary::read(journal.disk(), &header) {
        Some(stored) => Ok(stored),
        None => store_summary(journal, &header),
    }
}

/// Reads a whole sealed segment, and stores its summary.
pub fn store_summary(journal: &ReadOnlyJournal, header: &SegmentHeader) -> Result<SegmentSummary> {
    let summary = summarize(journal, header, u64::MAX)?;
    ignore_disk_full(summary.write(journal.disk(), header.number))?;
    Ok(summary)
}
