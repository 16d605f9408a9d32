//! [`Reader`], which returns a log's records in order.
//!
//! A reader takes its items from a [`ReaderSource`]: `local_source.rs` for a log on this host, and
//! `remote_source.rs` for a log behind brokers. This file adds what the two have in common: the
//! iterator, the named cursor, the async calls and the check for a fork.

mod builder;
mod item;
#[cfg(feature = "shm")]
mod local_source;
#[cfg(feature = "tcp")]
mod remote_source;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::{BlockingPool, HEALTH_CHECK_INTERVAL, PoolOffloadableValue};
use embarcadero_protocol::admin::{AdminCall, CursorSelector, no_journal};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{Error, ErrorCode, Result, StreamSeq};
use embarcadero_shm::fork::ForkGeneration;
use embarcadero_storage::read::ReadQuery;

pub use self::builder::{Level, ReaderBuilder};
pub use self::item::{Delivery, Event, Item, Record};
use crate::streams::VersionedStreamId;

/// An async reader stops fetching ahead once it has about this many bytes of records.
const MAX_FETCH_BYTES: usize = 256 << 10;

/// Reads the log in order. A reader returns intact bytes, or an error that says why it cannot.
///
/// The reader takes each entry from the region or the journal, whichever has it, and continues
/// through a restart of the server. Over TCP it moves to another broker when its own fails, and
/// neither skips nor repeats a record.
///
/// As an iterator, a reader returns a copy of each record. [`next_item`](Self::next_item) returns
/// whole batches, and events, without allocating. Use one or the other. After
/// [`ErrorCode::Corrupt`] the reader continues with the next batch. Any other error ends the
/// reader.
///
/// A reader belongs to the process that opened it. In a forked child the reader ends with an error,
/// and dropping it does nothing, so the child must open its own.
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
    /// Reading may wait for a disk, so each async call moves the source to `pool` for one job. The
    /// job stays here, so that nothing is lost when a future is dropped. `None` in a forked child.
    source: Option<PoolOffloadableValue<Box<dyn ReaderSource>, ReaderJobResult>>,
    /// Dropping this ends the current job's wait for records.
    cancel_job: Option<CancelOnDrop>,
    /// One thread, which the first async call starts.
    pool: Option<BlockingPool>,
    cursor: Option<NamedCursor>,
    /// The records that have been taken from the source and not returned yet.
    records: VecDeque<Result<Record>>,
    has_failed: bool,
    /// Identifies the process that opened the reader.
    owner: ForkGeneration,
}

impl Reader {
    fn new(source: Box<dyn ReaderSource>, cursor: Option<NamedCursor>) -> Self {
        Self {
            source: Some(PoolOffloadableValue::new(source)),
            cancel_job: None,
            pool: None,
            cursor,
            records: VecDeque::new(),
            has_failed: false,
            owner: ForkGeneration::current(),
        }
    }

    /// Returns the next batch or event, or `None` at the end. A reader that
    /// [follows](ReaderBuilder::follow) the log blocks until there is one.
    #[inline]
    pub fn next_item(&mut self) -> Result<Option<Item<'_>>> {
        self.next_item_within(Duration::MAX)
    }

    /// Like [`next_item`](Self::next_item), but `None` may also mean that `timeout` has passed;
    /// [`is_finished`](Self::is_finished) tells which.
    ///
    /// With a timeout of zero the call never waits for records. It may still wait for the server to
    /// describe a stream that the reader meets for the first time.
    #[inline]
    pub fn next_item_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map_or(Ok(None), Err);
        }
        self.reclaim_source();
        let source = self.source.as_mut().and_then(PoolOffloadableValue::get_mut);
        let Some(source) = source.filter(|_| !self.has_failed) else {
            return Ok(None);
        };
        let item = source.next_within(timeout);
        if let Err(error) = &item {
            self.has_failed = is_fatal(error);
        }
        item
    }

    /// Like [`next`](Iterator::next), but never blocks. Works on any executor. If the future is
    /// dropped before it completes, the next call misses nothing.
    ///
    /// ```
    /// # async fn mirror(log: embarcadero::Log) -> embarcadero::Result<()> {
    /// let mut reader = log.reader().follow().open_async().await?;
    /// while let Some(record) = reader.next_async().await {
    ///     println!("{}", record?.stream_seq);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn next_async(&mut self) -> Option<Result<Record>> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map(Err);
        }
        while self.records.is_empty() && !self.is_finished() {
            if !self.has_job()
                && let Err(error) = self.start_job(fetch_records)
            {
                return Some(Err(error));
            }
            // The job may be a save whose future was dropped. Its error matters only if it has
            // ended the reader.
            if let Err(error) = self.finish_job().await
                && self.has_failed
            {
                return Some(Err(error));
            }
        }
        self.records.pop_front()
    }

    /// True if the reader has returned all that it ever will.
    pub fn is_finished(&self) -> bool {
        let is_at_end = self.idle_source().is_some_and(ReaderSource::is_at_end);
        self.records.is_empty() && (self.has_failed || is_at_end)
    }

    /// Returns the last record that the reader has returned or skipped, once it has reached its
    /// start.
    #[doc(hidden)]
    pub fn last_passed(&self) -> Option<StreamSeq> {
        self.idle_source()?.last_passed()
    }

    /// Moves the reader's [cursor](ReaderBuilder::cursor), durably, to the record whose
    /// [position](Record::position) is `delivered`. Call this once the program is done with the
    /// records up to `delivered`. If the program dies before then, it gets those records again.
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
        self.reclaim_source();
        let source = self.source.as_mut().and_then(PoolOffloadableValue::get_mut);
        let source = source.expect("the source has been reclaimed");
        let result = source.save_cursor(&cursor, delivered);
        self.record_save(delivered, result)
    }

    /// Like [`save_cursor`](Self::save_cursor), but never blocks. Works on any executor.
    pub async fn save_cursor_async(&mut self, delivered: StreamSeq) -> Result<()> {
        self.owner.require_current().map_err(Error::inherited)?;
        self.cancel_job = None;
        self.finish_job().await?;
        let Some(cursor) = self.cursor_to_move(delivered)? else {
            return Ok(());
        };
        self.start_job(move |source, _| ReaderJobResult::CursorSaved {
            position: delivered,
            result: source.save_cursor(&cursor, delivered),
        })?;
        self.finish_job().await
    }

    /// Returns the reader's cursor, or `None` if the cursor is at `position` already.
    fn cursor_to_move(&self, position: StreamSeq) -> Result<Option<NamedCursor>> {
        match &self.cursor {
            Some(cursor) if cursor.saved == Some(position) => Ok(None),
            Some(cursor) => Ok(Some(cursor.clone())),
            None => Err(Error::invalid("this reader has no cursor")
                .with_help("name one with `ReaderBuilder::cursor`")),
        }
    }

    fn record_save(
        &mut self,
        position: StreamSeq,
        result: Result<(), SaveCursorError>,
    ) -> Result<()> {
        match result {
            Ok(()) => {
                if let Some(cursor) = &mut self.cursor {
                    cursor.saved = Some(position);
                }
                Ok(())
            }
            Err(SaveCursorError::Refused(error)) => Err(error),
            Err(SaveCursorError::Fatal(error)) => {
                self.has_failed = true;
                Err(error)
            }
        }
    }

    /// Returns the source, unless a job has it.
    fn idle_source(&self) -> Option<&dyn ReaderSource> {
        let source = self.source.as_ref()?.get()?;
        Some(&**source)
    }

    /// True if the source is on the pool's thread, or the result of its job is uncollected.
    #[inline]
    fn has_job(&self) -> bool {
        self.source
            .as_ref()
            .is_some_and(PoolOffloadableValue::is_offloaded)
    }

    /// Moves the source to the pool's thread, and runs `job` there. The job must stop waiting for
    /// records once its flag is set.
    fn start_job(
        &mut self,
        job: impl FnOnce(&mut dyn ReaderSource, &AtomicBool) -> ReaderJobResult + Send + 'static,
    ) -> Result<()> {
        let pool = match &mut self.pool {
            Some(pool) => pool,
            empty => empty.insert(BlockingPool::start("emb-reader", 1)?),
        };
        let is_cancelled = Arc::new(AtomicBool::new(false));
        self.cancel_job = Some(CancelOnDrop(is_cancelled.clone()));
        let source = self.source.as_mut().expect("this is not a forked child");
        source.offload(pool, move |source| job(&mut **source, &is_cancelled));
        Ok(())
    }

    /// Waits for the current job, if there is one, and applies its result.
    async fn finish_job(&mut self) -> Result<()> {
        let Some(source) = &mut self.source else {
            return Ok(());
        };
        match source.finish().await {
            Some(result) => self.apply_job_result(result),
            None => Ok(()),
        }
    }

    /// Takes the source back from the job of an async call whose future was dropped.
    #[inline]
    fn reclaim_source(&mut self) {
        if self.has_job() {
            self.cancel_and_join_job();
        }
    }

    #[cold]
    fn cancel_and_join_job(&mut self) {
        self.cancel_job = None;
        if let Some(result) = self.source.as_mut().and_then(PoolOffloadableValue::wait)
            && let Err(error) = self.apply_job_result(result)
            && self.has_failed
        {
            self.records.push_back(Err(error));
        }
    }

    fn apply_job_result(&mut self, result: ReaderJobResult) -> Result<()> {
        match result {
            ReaderJobResult::Fetched(mut records) => {
                if let Some(Err(error)) = records.back()
                    && is_fatal(error)
                {
                    self.has_failed = true;
                }
                self.records.append(&mut records);
                Ok(())
            }
            ReaderJobResult::CursorSaved { position, result } => self.record_save(position, result),
        }
    }

    /// In a forked child, ends the reader without touching anything that it shares with the parent.
    /// Returns the error to report, on the first call only.
    #[cold]
    fn abandon_in_child(&mut self) -> Option<Error> {
        let cause = self.owner.require_current().err()?;
        let is_first_call = self.source.is_some();
        std::mem::forget(self.source.take());
        std::mem::forget(self.cancel_job.take());
        std::mem::forget(self.pool.take());
        self.records.clear();
        self.has_failed = true;
        is_first_call.then(|| Error::inherited(cause))
    }
}

impl Iterator for Reader {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map(Err);
        }
        self.reclaim_source();
        loop {
            if let Some(record) = self.records.pop_front() {
                return Some(record);
            }
            match self.next_item().transpose()? {
                Ok(Item::Batch(batch)) => self.records = copy_records(&batch).map(Ok).collect(),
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

/// Where a reader gets its items. Any error that [`is_fatal`] ends the source.
trait ReaderSource: Send + Sync {
    /// Looks for the reader's start, without waiting.
    fn look_for_start(&mut self) -> Result<()>;

    /// Blocks until the reader's start is known.
    fn wait_for_start(&mut self) -> Result<()>;

    /// Returns the next item. `None` means the end, or that `timeout` has passed.
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>>;

    fn is_at_end(&self) -> bool;

    /// Returns the last record that the source has returned or skipped, once it has reached the
    /// start.
    fn last_passed(&self) -> Option<StreamSeq>;

    /// Moves `cursor` to the record `position`, and blocks until that is durable.
    fn save_cursor(
        &mut self,
        cursor: &NamedCursor,
        position: StreamSeq,
    ) -> Result<(), SaveCursorError>;
}

/// The options that either kind of [`ReaderSource`] is created with.
struct ReaderSourceOptions {
    query: ReadQuery,
    /// The stream handle behind the query's scope, to check in each incarnation of the log.
    stream: Option<VersionedStreamId>,
    /// True if the source must refuse a log that has no journal.
    needs_journal: bool,
    /// See [`ReaderBuilder::in_place`].
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    in_place: bool,
    /// How long to wait for a sign of life from the server.
    timeout: Duration,
    /// If set, the source joins each batch's records into this buffer as it checks them.
    lines: Option<DelimitedRecords>,
}

impl ReaderSourceOptions {
    /// Fails if the reader needs a journal, and the log has none.
    fn check_journal(&self, has_journal: bool) -> Result<()> {
        if self.needs_journal && !has_journal {
            return Err(no_journal("nothing becomes durable"));
        }
        Ok(())
    }
}

/// A reader's position that the server stores under a name.
#[derive(Clone)]
struct NamedCursor {
    name: String,
    selector: CursorSelector,
    /// The position that the server is known to have. `None` if the cursor does not exist yet.
    saved: Option<StreamSeq>,
}

impl NamedCursor {
    /// Returns the call that moves the cursor to a record which was read in `incarnation`.
    fn move_call(&self, position: StreamSeq, incarnation: u64) -> AdminCall {
        AdminCall::SetCursor {
            name: self.name.clone(),
            of: self.selector.clone(),
            position: position.0,
            seen_in: Some(incarnation),
        }
    }
}

/// Why a cursor was not saved.
enum SaveCursorError {
    /// The call failed, and the reader can continue.
    Refused(Error),
    /// The source failed while it waited for a server, which ends the reader.
    Fatal(Error),
}

/// The result of the blocking work behind one of a reader's async calls.
enum ReaderJobResult {
    Fetched(VecDeque<Result<Record>>),
    CursorSaved {
        position: StreamSeq,
        result: Result<(), SaveCursorError>,
    },
}

/// Sets a job's cancellation flag when it is dropped.
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        // Pairs with the load in `fetch_records`. Relaxed is enough, since the flag guards no data.
        self.0.store(true, Relaxed);
    }
}

/// True if a reader cannot continue after `error`.
fn is_fatal(error: &Error) -> bool {
    error.code() != ErrorCode::Corrupt
}

/// Returns an owned copy of each of a batch's records.
fn copy_records(batch: &Delivery<'_>) -> impl Iterator<Item = Record> {
    batch.records().zip(0..).map(|(data, offset)| Record {
        global_seq: batch.global_seq,
        stream: batch.stream.into(),
        stream_seq: StreamSeq(batch.stream_seq.0 + offset),
        position: StreamSeq(batch.position.0 + offset),
        client: batch.client.map(Into::into),
        actor: batch.actor.into(),
        session: batch.session,
        client_seq: batch.client_seq,
        time: batch.time,
        data: data.into(),
    })
}

/// The job behind [`Reader::next_async`]. Waits for one record, and then takes the records that are
/// available without waiting.
fn fetch_records(source: &mut dyn ReaderSource, is_cancelled: &AtomicBool) -> ReaderJobResult {
    let mut records = VecDeque::new();
    let mut bytes = 0;
    // The load pairs with the store in `CancelOnDrop::drop`.
    while bytes < MAX_FETCH_BYTES && !source.is_at_end() && !is_cancelled.load(Relaxed) {
        let timeout = if records.is_empty() {
            HEALTH_CHECK_INTERVAL
        } else {
            Duration::ZERO
        };
        match source.next_within(timeout) {
            Ok(Some(Item::Batch(batch))) => {
                for record in copy_records(&batch) {
                    bytes += size_of::<Record>() + record.data.len();
                    records.push_back(Ok(record));
                }
            }
            Ok(None) if !records.is_empty() => break,
            Ok(_) => {}
            Err(error) => {
                records.push_back(Err(error));
                break;
            }
        }
    }
    ReaderJobResult::Fetched(records)
}
