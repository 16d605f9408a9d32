//! Handles an entry that a scan cannot read: the scan finds another way to the entry, waits, or
//! fails.

use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::ReaderPin;

use super::{JournalCatchUpWait, LogScan, ReadFault};
use crate::read::log_cursor::LogCursorError;
use crate::read::record_count::{self, RecordCount};
use crate::read::start::{self, ScanRecordProgress};

impl LogScan {
    /// Handles a fault at the entry `seq`. Returns true if the scan can continue now. `progress` is
    /// as `examine` left it, which is past the entry's records if the entry is a batch.
    #[cold]
    pub(super) fn recover(
        &mut self,
        fault: ReadFault,
        seq: u64,
        progress: ScanRecordProgress,
    ) -> Result<bool> {
        self.try_recover(fault, seq, progress).or_else(|error| {
            self.excuse_replaced_journal(error)?;
            self.retry_later(seq)
        })
    }

    fn try_recover(
        &mut self,
        fault: ReadFault,
        seq: u64,
        progress: ScanRecordProgress,
    ) -> Result<bool> {
        // While a pin holds, only a broken publisher overwrites. That counts as damage to one
        // batch, and not as lag, so the reader continues.
        let has_lagged = matches!(fault, ReadFault::Cursor(LogCursorError::Overwritten))
            && !self.cursor.has_journal()
            && self.pin.as_ref().is_none_or(ReaderPin::has_expired);
        self.restart_checks();
        if has_lagged {
            if !self.accepts_any_start() {
                return Err(lagged(seq));
            }
            self.progress = None;
            return Ok(true);
        }
        match fault {
            ReadFault::Cursor(LogCursorError::Journal(error)) => {
                if error.code() == ErrorCode::Trimmed {
                    return self.skip_expired_segments(seq, progress);
                }
                if self.retried_entry == seq {
                    return Err(error);
                }
                // The bytes that were read ahead may be a torn tail that a restart has replaced.
                self.retried_entry = seq;
                self.cursor.fall_back_to_journal(seq - 1);
                Ok(true)
            }
            ReadFault::Cursor(_) if self.cursor.has_journal() => {
                self.cursor.fall_back_to_journal(seq - 1);
                Ok(true)
            }
            ReadFault::Cursor(_) => {
                let message =
                    format!("the bytes of the batch in entry {seq} were damaged, and are gone");
                Err(self.skip_as_corrupt(seq, progress, message))
            }
            ReadFault::BadPayload { batch, first } => {
                let records = first.describe_range(batch.records());
                let stream = self.stream_name(&batch);
                let message = format!(
                    "the bytes of {records} of the stream {stream:?}, in entry {seq}, were \
                     damaged, and are gone"
                );
                Err(self.skip_as_corrupt(seq, progress, message))
            }
            ReadFault::Hole {
                records,
                is_before_start,
            } => self.skip_hole(seq, progress, records, is_before_start),
            ReadFault::StartOverwritten { first_kept } => {
                Err(start::trimmed("record", first_kept.0).with_help(start::NO_JOURNAL_HELP))
            }
            ReadFault::Trimmed { through } => Err(start::trimmed("record", through + 1)),
            ReadFault::Expired { through } => {
                // The cleaner may have removed later batches of the stream as well.
                let Some(count) = self.count_records(through)? else {
                    return self.retry_later(seq);
                };
                let trimmed = self.trimmed_through()?.unwrap_or(0);
                Err(start::trimmed(
                    "record",
                    count.records.max(through).max(trimmed) + 1,
                ))
            }
            ReadFault::StreamTrimmed(stream, through) => {
                self.retry_later(seq)?;
                Err(self.report_trim(stream, through))
            }
            ReadFault::NotKnownYet => self.retry_later(seq),
            ReadFault::StreamLookup(error) => Err(error),
        }
    }

    /// Returns `error`, unless it is damage that may disappear once the server has finished
    /// replacing the journal's files. The scan cannot continue until then.
    #[cold]
    pub(super) fn excuse_replaced_journal(&mut self, error: Error) -> Result<()> {
        if error.code() != ErrorCode::Damaged {
            return Err(error);
        }
        if !self.cursor.is_journal_being_replaced() {
            self.cursor.require_directory()?;
            return Err(error);
        }
        // An entry gets its second attempt in the new files too.
        self.retried_entry = 0;
        self.check_journal_timeout()
    }

    /// Notes that the next entry must come from the journal of a member that is behind. Fails once
    /// that journal has not grown for `journal_timeout`.
    #[cold]
    pub(super) fn check_journal_timeout(&mut self) -> Result<()> {
        let stored = self.cursor.stored();
        let now = self.clock.now();
        let wait = match self.journal_wait {
            Some(wait) if wait.stored == stored => wait,
            _ => JournalCatchUpWait { stored, since: now },
        };
        self.journal_wait = Some(wait);
        if now.since(wait.since) <= self.journal_timeout {
            return Ok(());
        }
        let message =
            format!("this member's journal has not grown beyond entry {stored}, and the log has");
        Err(Error::unavailable(message)
            .with_help("start the member, or read through another member"))
    }

    /// Moves back so that a later call reads the entry `seq` again. Returns false, since the scan
    /// cannot continue now.
    fn retry_later(&mut self, seq: u64) -> Result<bool> {
        self.cursor.go_to(seq - 1);
        Ok(false)
    }

    /// Moves past the entry `seq`, and returns the error that tells the program of the loss.
    fn skip_as_corrupt(
        &mut self,
        seq: u64,
        progress: ScanRecordProgress,
        message: String,
    ) -> Error {
        self.progress = Some(progress);
        self.last_delivered_entry = self.cursor.position();
        Error::new(ErrorCode::Corrupt, message).with_number(seq)
    }

    /// True if the reader can start again at whichever record is the oldest now. The oldest records
    /// are the next to be removed, so a reader that asked for the first kept record accepts any
    /// until it has been given one, unless it has lost a pin on earlier records.
    fn accepts_any_start(&self) -> bool {
        self.start == ReadStart::FirstKept
            && self.last_delivered_entry == 0
            && !self.pin.as_ref().is_some_and(ReaderPin::has_expired)
    }

    /// Counts the scope's records up to the cursor's position. `journal_count` is the answer if the
    /// scope has all of the journal's records. Returns `None` if the count cannot be found yet.
    fn count_records(&mut self, journal_count: u64) -> Result<Option<RecordCount>> {
        let Some(stream) = record_count::stream_to_count(&self.cursor, self.streams.scope)? else {
            return Ok(Some(RecordCount::exactly(journal_count)));
        };
        let position = self.cursor.position();
        record_count::count_in_stream(&self.cursor, &mut self.streams, stream, position)
    }

    /// Moves past the hole at the entry `seq`, which stands for `lost_records` in all streams.
    /// Fails with [`ErrorCode::Corrupt`] if the reader wanted any of those records.
    fn skip_hole(
        &mut self,
        seq: u64,
        progress: ScanRecordProgress,
        lost_records: u64,
        is_before_start: bool,
    ) -> Result<bool> {
        let journal_count = (progress.next + lost_records).saturating_sub(1);
        let Some(count) = self.count_records(journal_count)? else {
            return self.retry_later(seq);
        };
        self.streams.skip_to(self.cursor.position());
        if is_before_start {
            self.progress = Some(ScanRecordProgress {
                next: count.next_record(),
                ..progress
            });
            return Ok(true);
        }
        let first_lost = progress.next.max(progress.first_wanted);
        let last_lost = count.records;
        let after_hole = ScanRecordProgress {
            next: last_lost + 1,
            ..progress
        };
        if first_lost.max(1) > last_lost {
            self.progress = Some(after_hole);
            return Ok(true);
        }
        let message = if first_lost == 0 {
            format!("a repair may have given up records, up to {last_lost}")
        } else {
            format!("a repair has given up the records {first_lost} to {last_lost}")
        };
        Err(self.skip_as_corrupt(seq, after_hole, message))
    }

    /// Moves to the first kept entry, after retention has removed the entry `seq`. Fails if the
    /// reader has missed anything that it wanted.
    fn skip_expired_segments(&mut self, seq: u64, progress: ScanRecordProgress) -> Result<bool> {
        let first_kept = self.cursor.seek(|_| false)?;
        let Some(removed) = self.count_records(first_kept.records)? else {
            return self.retry_later(seq);
        };
        let is_before_start = match self.start {
            ReadStart::Entry(entry) => first_kept.seq < entry.0,
            ReadStart::Since(_) => self.time_bound.is_before(first_kept.seq, first_kept.time),
            _ => removed.records + 1 < progress.first_wanted,
        };
        let has_missed_nothing =
            removed.records < progress.first_wanted.max(progress.next) && !self.wants_events();
        if !(self.accepts_any_start() || is_before_start || has_missed_nothing) {
            return Err(start::trimmed("record", removed.records + 1));
        }
        self.progress = Some(ScanRecordProgress {
            next: removed.next_record(),
            ..progress
        });
        self.streams.skip_to(first_kept.seq);
        Ok(true)
    }
}

fn lagged(seq: u64) -> Error {
    let message = format!("entry {seq} was overwritten before it was read");
    Error::new(ErrorCode::Lagged, message)
        .with_help("use a reliable reader, which makes publishers wait, or turn the journal on")
        .with_number(seq)
}
