//! The reader as programs see it, around a [`Source`] on this host or behind brokers.

mod awaiting;
mod builder;
mod item;
mod local_source;
mod remote_source;
mod view;

use std::collections::VecDeque;
use std::time::Duration;

use awaiting::Loan;
use embarcadero_io::BlockingPool;
use embarcadero_protocol::admin::{AdminCall, CursorCaller, CursorSelector, no_journal};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{NO_END, ReadStart};
use embarcadero_protocol::{Error, ErrorCode, ReadScope, Result, StreamSeq};
use embarcadero_shm::fork::ForkGeneration;
use embarcadero_storage::read::ReadQuery;
use local_source::LocalSource;
use remote_source::RemoteSource;

use crate::LogBackend;

pub use builder::{Level, ReaderBuilder};
pub use item::{Delivery, Event, Item, Record};

/// Where a reader gets its items. An error other than [`ErrorCode::Corrupt`] is its last word.
trait ReaderSource: Send + Sync {
    /// Has it join each batch's records as it checks them.
    fn join_into(&mut self, lines: DelimitedRecords);
    /// Looks for the start, without waiting.
    fn begin(&mut self) -> Result<()>;
    fn await_place(&mut self) -> Result<()>;
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>>;
    fn is_at_end(&self) -> bool;
    /// The last record that it has returned or passed over, once it has come to its start.
    fn passed(&self) -> Option<StreamSeq>;
    /// The inner error is a refusal, after which it can go on.
    fn save_cursor(&mut self, cursor: &NamedCursor, position: StreamSeq) -> Result<Result<()>>;
}

#[derive(Clone)]
struct NamedCursor {
    name: String,
    of: CursorSelector,
}

impl NamedCursor {
    /// The call that moves it to a record which was read in this incarnation.
    fn moving(&self, StreamSeq(position): StreamSeq, incarnation: u64) -> AdminCall {
        let Self { name, of } = self.clone();
        AdminCall::SetCursor {
            name,
            of,
            position,
            seen_in: Some(incarnation),
        }
    }
}

/// Reads the log in order. It returns intact bytes or an error that says why it cannot. It reads
/// the journal or the region, whichever has the next entry, and goes on through a restart. Over TCP
/// it moves to another broker when its own fails, with no hole and no repeat.
///
/// As an iterator it returns a copy of each record. [`next_item`](Self::next_item) returns whole
/// batches, and events, without allocating; use one or the other. After [`ErrorCode::Corrupt`] the
/// reader goes on with the next batch. Any other error is its last word.
///
/// A reader belongs to the process that opened it. In a forked child it ends with an error, and dropping
/// it does nothing, so the child opens its own.
///
/// ```
/// use embarcadero::Item;
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// let mut reader = log.reader().follow().reliable().open()?;
/// log.publisher().open()?.send(b"tick")?;
/// if let Some(Item::Batch(batch)) = reader.next_item()? {
///     assert!(batch.records().eq([b"tick"]));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Reader {
    /// `None` while it is on `loan` to the `helper`, which works for an executor's task.
    source: Option<Box<dyn ReaderSource>>,
    loan: Option<Loan>,
    helper: Option<BlockingPool>,
    /// Its cursor, and where that is known to be.
    cursor: Option<NamedCursor>,
    saved: Option<StreamSeq>,
    /// What has been taken from the source and not yet returned.
    records: VecDeque<Result<Record>>,
    failed: bool,
    owner: ForkGeneration,
}

fn is_last_word(error: &Error) -> bool {
    error.code() != ErrorCode::Corrupt
}

fn nothing_durable() -> Error {
    no_journal("nothing becomes durable")
}

impl Reader {
    fn new(builder: ReaderBuilder) -> Result<Self> {
        let ReaderBuilder {
            log,
            scope,
            stream,
            start,
            cursor,
            level,
            follow,
            reliable,
            events,
            timeout,
            line_end,
        } = builder;
        let (stream, address) = stream.unzip();
        let cursor = cursor.map(|name| NamedCursor {
            name,
            of: CursorSelector {
                actor: Some(embarcadero_io::process_actor()),
                ..CursorSelector::new(
                    stream,
                    scope == ReadScope::All,
                    None,
                    CursorCaller::local(embarcadero_io::process_actor()),
                )
            },
        });
        let saved = cursor
            .clone()
            .map(|NamedCursor { name, of }| log.query_cursors(&AdminCall::Cursor { name, of }))
            .transpose()?;
        let saved = saved
            .and_then(|mut found| found.pop())
            .map(|cursor| cursor.position);
        let start = saved.map_or(start, |position| {
            ReadStart::Record(StreamSeq(position.0 + 1))
        });
        let end = if follow { NO_END } else { 0 };
        let durable = level != Some(Level::Ordered);
        let query = ReadQuery {
            scope,
            start,
            end,
            durable,
            reliable,
            events,
        };
        let needs_journal = level == Some(Level::Durable);
        let mut source: Box<dyn ReaderSource> = match &log.0 {
            LogBackend::Local(local) => Box::new(LocalSource::new(
                local,
                query,
                address,
                needs_journal,
                timeout,
            )?),
            LogBackend::Remote(remote) if needs_journal && !remote.policy().has_journal => {
                return Err(nothing_durable());
            }
            LogBackend::Remote(remote) => {
                Box::new(RemoteSource::new(remote, query, address, timeout)?)
            }
        };
        for end in line_end.into_iter() {
            source.join_into(DelimitedRecords::new(end));
        }
        let (loan, helper, records, failed) = Default::default();
        Ok(Self {
            source: Some(source),
            loan,
            helper,
            cursor,
            saved,
            records,
            failed,
            owner: ForkGeneration::current(),
        })
    }

    /// In a forked child, ends the reader without touching what it shares with the parent. Returns the
    /// error to report, the first time.
    #[cold]
    fn abandon_in_child(&mut self) -> Option<Error> {
        let cause = self.owner.require_current().err()?;
        let is_first_time = self.source.is_some() || self.loan.is_some();
        std::mem::forget((self.source.take(), self.loan.take(), self.helper.take()));
        self.records.clear();
        self.failed = true;
        is_first_time.then(|| Error::inherited(cause))
    }

    #[inline]
    fn source(&mut self) -> &mut dyn ReaderSource {
        if self.loan.is_some() {
            self.call_in_loan();
        }
        self.source.as_deref_mut().expect("it is not on loan")
    }

    /// Moves the reader's [cursor](ReaderBuilder::cursor) to the record whose
    /// [position](Record::position) is `delivered`, durably. Call it once the program is done with the records up to that one: a run that dies before then gets
    /// them again.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// # log.publisher().open()?.send(b"invoice 1")?;
    /// let mut reader = log.reader().cursor("billing").open()?;
    /// while let Some(record) = reader.next().transpose()? {
    ///     reader.save_cursor(record.position)?;
    /// }
    /// assert_eq!(log.reader().cursor("billing").open()?.count(), 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_cursor(&mut self, delivered: StreamSeq) -> Result<()> {
        self.owner.require_current().map_err(Error::inherited)?;
        let Some(cursor) = self.cursor_to_move(delivered)? else {
            return Ok(());
        };
        let saved = self.source().save_cursor(&cursor, delivered);
        self.note_saved(delivered, saved)
    }

    fn cursor_to_move(&self, delivered: StreamSeq) -> Result<Option<NamedCursor>> {
        let cursor = self
            .cursor
            .clone()
            .ok_or_else(|| Error::invalid("this reader has no cursor"))?;
        Ok(Some(cursor).filter(|_| self.saved != Some(delivered)))
    }

    fn note_saved(&mut self, delivered: StreamSeq, saved: Result<Result<()>>) -> Result<()> {
        saved
            .inspect_err(|_| self.failed = true)?
            .map(|()| self.saved = Some(delivered))
    }

    /// The last record that it has returned or passed over, once it has come to its start.
    #[doc(hidden)]
    pub fn last_passed(&self) -> Option<StreamSeq> {
        self.source.as_ref()?.passed()
    }

    /// The next batch or event, waiting for one if the reader follows. `None` is the end.
    pub fn next_item(&mut self) -> Result<Option<Item<'_>>> {
        self.next_item_within(Duration::MAX)
    }

    /// Like [`next_item`](Self::next_item), but `None` may also mean that `timeout` has passed;
    /// [`is_finished`](Self::is_finished) tells which. With zero it never waits for records,
    /// though it may for the server to say what a stream is, the first time that it meets one.
    #[inline]
    pub fn next_item_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map_or(Ok(None), Err);
        }
        self.source();
        match self.source.as_mut().filter(|_| !self.failed) {
            Some(source) => source
                .next_within(timeout)
                .inspect_err(|error| self.failed = is_last_word(error)),
            None => Ok(None),
        }
    }

    /// Whether the reader has returned all that it ever will.
    pub fn is_finished(&self) -> bool {
        self.records.is_empty()
            && (self.failed
                || self
                    .source
                    .as_ref()
                    .is_some_and(|source| source.is_at_end()))
    }
}

impl Iterator for Reader {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map(Err);
        }
        self.source();
        loop {
            if let Some(record) = self.records.pop_front() {
                return Some(record);
            }
            match self.next_item().transpose()? {
                Ok(Item::Batch(batch)) => self.records = batch.to_records().map(Ok).collect(),
                Ok(Item::Event(_)) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.abandon_in_child();
    }
}

impl std::fmt::Debug for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader")
            .field("finished", &self.is_finished())
            .finish_non_exhaustive()
    }
}
