//! What a walk does about an entry that it cannot have: find another way to it, wait, or say why not.

use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{BatchHeader, Error, ErrorCode, Result, StreamSeq};
use embarcadero_shm::ReaderPin;

use super::LogScan;
use crate::read::log_cursor::LogCursorError;
use crate::read::record_count::{self, RecordCount};
use crate::read::retrace;
use crate::read::seek::{self, RecordProgress};

pub enum ReadFault {
    Feed(LogCursorError),
    /// The batch with this first record has no bytes, or not those of its records.
    Void(BatchHeader, StreamSeq),
    /// A repair has given up this many records of all streams, which may lie before the start.
    Hole {
        records: u64,
        is_early: bool,
    },
    Trimmed(StreamSeq),
    /// Whether the actor may read the batch, or what its position is, is not known yet.
    Unsettled,
    Failed(Error),
}

impl LogScan {
    /// Deals with the entry `at`, and says whether the walk can go on now. `past` is the place after it.
    #[cold]
    pub(super) fn recover(
        &mut self,
        trouble: ReadFault,
        at: u64,
        past: RecordProgress,
    ) -> Result<bool> {
        self.handle(trouble, at, past)
            .or_else(|error| self.outlast(error).and_then(|_| self.put_off(at)))
    }

    /// Returns the error, unless it may pass once the member has replaced its files. The walk cannot go on till then.
    #[cold]
    pub(super) fn outlast(&mut self, error: Error) -> Result<bool> {
        if error.code() != ErrorCode::Damaged {
            return Err(error);
        }
        if !self.cursor.is_journal_being_replaced() {
            self.cursor.require_directory()?;
            return Err(error);
        }
        // The new files get their own second attempt.
        self.retried = 0;
        self.await_journal().map(|()| false)
    }

    fn handle(&mut self, trouble: ReadFault, at: u64, past: RecordProgress) -> Result<bool> {
        // Under a pin, only a broken publisher overwrites. That is damage, and the reader goes on.
        let is_lapped = matches!(trouble, ReadFault::Feed(LogCursorError::Lapped))
            && !self.cursor.has_journal()
            && self.pin.as_ref().is_none_or(ReaderPin::has_expired);
        self.look_again();
        match trouble {
            ReadFault::Feed(LogCursorError::Journal(error))
                if error.code() == ErrorCode::Trimmed =>
            {
                self.pass_trimmed(at, past)
            }
            _ if is_lapped && self.takes_any_start() => {
                self.place = None;
                Ok(true)
            }
            _ if is_lapped => Err(Error::new(
                ErrorCode::Lagged,
                format!("entry {at} was overwritten before it was read"),
            )
            .with_help(
                "a reliable reader makes publishers wait; with the journal on, none is lapped",
            )
            .with_number(at)),
            ReadFault::Trimmed(first) => {
                Err(seek::trimmed("record", first.0).with_help(retrace::HELP))
            }
            // What was read ahead may have been a torn tail that a restart has replaced since.
            ReadFault::Feed(LogCursorError::Journal(error))
                if std::mem::replace(&mut self.retried, at) == at =>
            {
                Err(error)
            }
            ReadFault::Feed(_) if self.cursor.has_journal() => {
                self.cursor.fall_back_to_journal(at - 1);
                Ok(true)
            }
            ReadFault::Void(batch, first) => {
                let records = first.describe_range(batch.records());
                let stream = self.stream_name(&batch);
                let why = format!(
                    "the bytes of {records} of the stream {stream:?}, in entry {at}, were damaged, and are gone"
                );
                Err(self.give_up(at, past, why))
            }
            ReadFault::Feed(_) => Err(self.give_up(
                at,
                past,
                format!("the bytes of the batch in entry {at} were damaged, and are gone"),
            )),
            ReadFault::Hole { records, is_early } => self.pass_hole(at, past, records, is_early),
            ReadFault::Unsettled => self.put_off(at),
            ReadFault::Failed(error) => Err(error),
        }
    }

    /// The next entry is to come from the journal of a member that is behind.
    #[cold]
    pub(super) fn await_journal(&mut self) -> Result<()> {
        let stored = self.cursor.stored();
        let now = self.stopwatch.now();
        let (_, since) = self
            .stranded
            .filter(|it| it.0 == stored)
            .unwrap_or((stored, now));
        self.stranded = Some((stored, since));
        if now.since(since) <= self.journal_timeout {
            return Ok(());
        }
        let why =
            format!("this member's journal has not grown beyond entry {stored}, and the log has");
        Err(Error::new(ErrorCode::NoServer, why)
            .with_help("start the member, or read through another"))
    }

    fn put_off(&mut self, at: u64) -> Result<bool> {
        self.cursor.go_to(at - 1);
        Ok(false)
    }

    fn give_up(&mut self, at: u64, past: RecordProgress, why: String) -> Error {
        self.place = Some(past);
        self.told = self.cursor.position();
        Error::new(ErrorCode::Corrupt, why).with_number(at)
    }

    /// The oldest records are the next to go. Until one has been returned, any will do as the first,
    /// unless the reader has lost a hold on earlier ones.
    fn takes_any_start(&self) -> bool {
        self.start == ReadStart::FirstKept
            && self.told == 0
            && !self.pin.as_ref().is_some_and(ReaderPin::has_expired)
    }

    /// The scope's records up to the feed's position, which is `by_points` if the points count those.
    fn tally(&mut self, by_points: u64) -> Result<Option<RecordCount>> {
        match record_count::stream_apart(&self.cursor, self.atlas.scope)? {
            Some(stream) => record_count::of_stream(
                &self.cursor,
                &mut self.atlas,
                stream,
                self.cursor.position(),
            ),
            None => Ok(Some(RecordCount::exactly(by_points))),
        }
    }

    fn pass_hole(
        &mut self,
        at: u64,
        place: RecordProgress,
        records: u64,
        is_early: bool,
    ) -> Result<bool> {
        let Some(tally @ RecordCount { records: last, .. }) =
            self.tally((place.upcoming + records).saturating_sub(1))?
        else {
            return self.put_off(at);
        };
        let past = RecordProgress {
            upcoming: last + 1,
            ..place
        };
        self.atlas.leap_to(self.cursor.position());
        match place.upcoming.max(place.wanted) {
            _ if is_early => {
                self.place = Some(RecordProgress {
                    upcoming: tally.upcoming(),
                    ..place
                });
                Ok(true)
            }
            first if first.max(1) > last => {
                self.place = Some(past);
                Ok(true)
            }
            0 => Err(self.give_up(
                at,
                past,
                format!("a repair may have given up records, up to {last}"),
            )),
            first => Err(self.give_up(
                at,
                past,
                format!("a repair has given up the records {first} to {last}"),
            )),
        }
    }

    /// Retention has overtaken the reader, which goes on if it has missed nothing that it wants.
    fn pass_trimmed(&mut self, at: u64, place: RecordProgress) -> Result<bool> {
        let first_kept = self.cursor.seek(|_| false)?;
        let Some(tally @ RecordCount { records, .. }) = self.tally(first_kept.records)? else {
            return self.put_off(at);
        };
        let is_before_start = match self.start {
            ReadStart::Entry(entry) => first_kept.seq < entry.0,
            ReadStart::Since(_) => self.time_bound.is_before(first_kept.seq, first_kept.time),
            _ => records + 1 < place.wanted,
        };
        let has_every_record = records < place.wanted.max(place.upcoming);
        if !(self.takes_any_start() || is_before_start || has_every_record && self.names.is_none())
        {
            return Err(seek::trimmed("record", records + 1));
        }
        self.place = Some(RecordProgress {
            upcoming: tally.upcoming(),
            ..place
        });
        self.atlas.leap_to(first_kept.seq);
        Ok(true)
    }
}
