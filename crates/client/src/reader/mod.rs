//! [`Reader`], which returns a log's records in order.
//!
//! A reader takes its items from a source. This file adds what the sources have in common: the
//! iterator and the stream, the named cursor, the waiting and the check for a fork.
//!
//! | source | for |
//! | --- | --- |
//! | `local_source.rs` | blocking calls on the log's own host |
//! | `polled_local_source.rs` | async calls there |
//! | `remote_source.rs` | all calls through brokers |
//! | `reverse_source.rs` | reading backwards, with pages from one of the last two |

mod builder;
mod frame_buffer;
mod item;
#[cfg(feature = "shm")]
mod local_source;
#[cfg(feature = "shm")]
mod polled_local_source;
#[cfg(feature = "tcp")]
mod remote_source;
mod reverse_source;
mod source;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use embarcadero_io::block_on_waker;
use embarcadero_protocol::{Error, Result, StreamId, StreamSeq};
use embarcadero_shm::fork::ForkGeneration;
#[cfg(feature = "shm")]
use embarcadero_storage::read::ScanItem;

pub use self::builder::{Level, ReaderBuilder};
use self::item::RecordCopier;
pub use self::item::{Delivery, Event, Item, Record};
#[cfg(feature = "shm")]
use self::local_source::LocalSource;
#[cfg(feature = "shm")]
use self::polled_local_source::PolledLocalSource;
use self::source::{NamedCursor, PolledSource, SaveCursorError, is_fatal};
#[cfg(feature = "shm")]
use crate::local_io::LocalIo;
#[cfg(feature = "shm")]
use crate::per_process::PerProcess;
use crate::streams::Stream;

/// Reads the log in order. A reader returns intact bytes, or an error that says why it cannot.
///
/// The reader takes each entry from the region or the journal, whichever has it, and continues
/// through a restart of the server. Over TCP it moves to another broker when its own fails, and
/// neither skips nor repeats a record.
///
/// As an iterator, a reader returns a copy of each record. [`next_item`](Self::next_item) returns
/// whole batches, and events, without allocating. Use one or the other. An error ends the
/// reader, unless [`Error::reader_continues`] says otherwise.
///
/// A reader is also a [`futures_core::Stream`] of records, on any executor, and has no thread or
/// connection of its own. Since it is an iterator too, `next` and `map` are ambiguous where
/// `StreamExt` is in scope. Use `try_next` or [`next_async`](Self::next_async) there, or make it a
/// stream alone with `TryStreamExt::into_stream`.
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
    /// `None` in a forked child.
    source: Option<Source>,
    cursor: Option<NamedCursor>,
    /// The position of a save that has begun, and whose result has not been collected.
    pending_save: Option<StreamSeq>,
    /// Set for a reader of several streams.
    selected: Option<SelectedNames>,
    /// The position of the last record that the reader wants. A batch may reach beyond it.
    last_position: u64,
    /// The records that have been taken from the source and not returned yet.
    records: VecDeque<Record>,
    copier: RecordCopier,
    has_failed: bool,
    /// Identifies the process that opened the reader.
    owner: ForkGeneration,
}

/// Where a reader gets its items.
enum Source {
    /// Becomes `Polled` at the first async call.
    #[cfg(feature = "shm")]
    Blocking {
        source: Box<LocalSource>,
        /// The item that the source has found last.
        found: Option<ScanItem>,
        io: PerProcess<LocalIo>,
    },
    Polled(Box<dyn PolledSource>),
}

/// The streams of a reader of several. The source may have fetched records of one that has been
/// removed since.
struct SelectedNames {
    /// A name has several ids if its stream has been deleted and created again.
    names: HashMap<String, BTreeSet<StreamId>>,
    prefixes: Vec<String>,
    has_removed: bool,
}

impl SelectedNames {
    fn includes(&self, name: &str) -> bool {
        self.names.contains_key(name) || self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    fn add(&mut self, stream: &Stream) {
        let ids = self.names.entry(stream.name.clone()).or_default();
        ids.insert(stream.address.id);
    }

    fn remove(&mut self, stream: &Stream) {
        self.has_removed = true;
        if let Some(ids) = self.names.get_mut(&stream.name) {
            ids.remove(&stream.address.id);
            if ids.is_empty() {
                self.names.remove(&stream.name);
            }
        }
    }
}

impl Source {
    #[inline]
    fn item(&self) -> Item<'_> {
        match self {
            #[cfg(feature = "shm")]
            Self::Blocking { source, found, .. } => {
                source.to_item(found.expect("the source has advanced"))
            }
            Self::Polled(source) => source.item(),
        }
    }

    /// Moves to the next item. Returns false at the end, or once `timeout` has passed.
    #[inline]
    fn advance_within(&mut self, timeout: Duration) -> Result<bool> {
        match self {
            #[cfg(feature = "shm")]
            Self::Blocking { source, found, .. } => {
                *found = source.next_within(timeout)?;
                Ok(found.is_some())
            }
            Self::Polled(source) => {
                block_on_source(&mut **source, timeout, PolledSource::poll_advance)
                    .unwrap_or(Ok(false))
            }
        }
    }
}

/// Blocks until `poll` is ready. Returns `None` if `timeout` passes first.
fn block_on_source<S: PolledSource + ?Sized, T>(
    source: &mut S,
    timeout: Duration,
    poll: impl Fn(&mut S, &Waker) -> Poll<T>,
) -> Option<T> {
    let mut attempt = |waker: &Waker| match poll(source, waker) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    };
    // The first attempt allocates no waker.
    let mut value = attempt(Waker::noop());
    if value.is_none() && !timeout.is_zero() {
        value = block_on_waker(timeout, attempt);
    }
    if value.is_none() {
        source.stop_waiting();
    }
    value
}

/// Blocks until `poll` is ready.
pub(crate) fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    let attempt = |waker: &Waker| match poll(waker) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    };
    block_on_waker(Duration::MAX, attempt).expect("the wait has no limit")
}

/// Reading.
impl Reader {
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
        Ok(self.advance_within(timeout)?.then(|| self.item()))
    }

    /// Like [`next_item`](Self::next_item), but never blocks. Safe to cancel: the next call misses
    /// nothing.
    pub async fn next_item_async(&mut self) -> Result<Option<Item<'_>>> {
        let has_item = poll_fn(|context| self.poll_advance(context.waker())).await?;
        Ok(has_item.then(|| self.item()))
    }

    /// Like [`next`](Iterator::next), but never blocks. Works on any executor. Safe to cancel: the
    /// next call misses nothing.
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
        poll_fn(|context| self.poll_record(context.waker())).await
    }

    /// Returns the records that are left of the batch from which the iterator took its last record.
    #[doc(hidden)]
    pub fn rest_of_batch(&mut self) -> impl Iterator<Item = Record> {
        self.records.drain(..)
    }

    /// True if the reader has returned all that it ever will.
    pub fn is_finished(&self) -> bool {
        let is_at_end = match &self.source {
            #[cfg(feature = "shm")]
            Some(Source::Blocking { source, .. }) => source.scan.is_at_end(),
            Some(Source::Polled(source)) => source.is_at_end(),
            None => true,
        };
        self.records.is_empty() && (self.has_failed || is_at_end)
    }

    /// Returns the last record that the reader has returned or skipped, once it has reached its
    /// start.
    #[doc(hidden)]
    pub fn last_passed(&self) -> Option<StreamSeq> {
        let passed = match self.source.as_ref()? {
            #[cfg(feature = "shm")]
            Source::Blocking { source, .. } => source.scan.last_passed(),
            Source::Polled(source) => source.last_passed(),
        };
        let passed = passed?.min(StreamSeq(self.last_position));
        // A range may end before the cursor, which must not move back.
        let saved = self.cursor.as_ref().and_then(|cursor| cursor.saved);
        (Some(passed) >= saved).then_some(passed)
    }

    #[inline]
    fn advance_within(&mut self, timeout: Duration) -> Result<bool> {
        if !self.owner.is_current() {
            return self.abandon_in_child().map_or(Ok(false), Err);
        }
        while let Some(source) = self.source.as_mut().filter(|_| !self.has_failed) {
            let advanced = source.advance_within(timeout);
            if !self.check_advance(advanced)? {
                break;
            }
            if self.is_item_selected() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn poll_advance(&mut self, waker: &Waker) -> Poll<Result<bool>> {
        if !self.owner.is_current() {
            return Poll::Ready(self.abandon_in_child().map_or(Ok(false), Err));
        }
        while !self.has_failed {
            let advanced = ready!(self.polled_source()?.poll_advance(waker));
            if !self.check_advance(advanced)? {
                break;
            }
            if self.is_item_selected() {
                return Poll::Ready(Ok(true));
            }
        }
        Poll::Ready(Ok(false))
    }

    #[inline]
    fn check_advance(&mut self, advanced: Result<bool>) -> Result<bool> {
        advanced.inspect_err(|error| self.has_failed = is_fatal(error))
    }

    #[inline]
    fn is_item_selected(&self) -> bool {
        match self
            .selected
            .as_ref()
            .filter(|selected| selected.has_removed)
        {
            Some(selected) => match self.item() {
                Item::Batch(batch) => selected.includes(batch.stream),
                Item::Event(event) => event.stream.is_none_or(|name| selected.includes(name)),
            },
            None => true,
        }
    }

    #[inline]
    fn item(&self) -> Item<'_> {
        current_item(&self.source, self.last_position)
    }

    fn poll_record(&mut self, waker: &Waker) -> Poll<Option<Result<Record>>> {
        while self.records.is_empty() || !self.owner.is_current() {
            if !ready!(self.poll_advance(waker))? {
                return Poll::Ready(None);
            }
            self.copy_records();
        }
        Poll::Ready(self.records.pop_front().map(Ok))
    }

    fn copy_records(&mut self) {
        if let Item::Batch(batch) = current_item(&self.source, self.last_position) {
            self.records.extend(self.copier.copy(&batch));
        }
    }

    /// Returns the source in the form that never blocks.
    fn polled_source(&mut self) -> Result<&mut dyn PolledSource> {
        self.owner.require_current().map_err(Error::inherited)?;
        #[cfg(feature = "shm")]
        if let Some(Source::Blocking { source, io, .. }) = &self.source {
            let io = io.get_or_start(|| LocalIo::start(source.monitor.log()))?;
            if let Some(Source::Blocking { source, .. }) = self.source.take() {
                self.source = Some(Source::Polled(Box::new(PolledLocalSource::wrap(
                    io, *source,
                ))));
            }
        }
        match &mut self.source {
            Some(Source::Polled(source)) => Ok(&mut **source),
            _ => unreachable!("only a forked child has no source"),
        }
    }

    /// In a forked child, ends the reader without touching anything that it shares with the parent.
    /// Returns the error to report, on the first call only.
    #[cold]
    fn abandon_in_child(&mut self) -> Option<Error> {
        let cause = self.owner.require_current().err()?;
        let is_first_call = self.source.is_some();
        std::mem::forget(self.source.take());
        self.records.clear();
        self.has_failed = true;
        is_first_call.then(|| Error::inherited(cause))
    }
}

#[inline]
fn current_item(source: &Option<Source>, last_position: u64) -> Item<'_> {
    let mut item = source.as_ref().expect("the source has advanced").item();
    if let Item::Batch(batch) = &mut item {
        batch.truncate_after(last_position);
    }
    item
}

/// Changing the streams of a reader of [several](ReaderBuilder::streams).
impl Reader {
    /// Adds a stream. The reader misses none of the records that are appended to it after this call
    /// has returned. It may also return some earlier ones, but none that lies before a record that
    /// it has returned already. If the broker has no room for another stream, this fails with
    /// `TABLE_FULL`, and the reader keeps its other streams.
    ///
    /// ```
    /// # use embarcadero::Visibility;
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// let rooms = log.create_streams(["lobby", "launch"], Visibility::Public)?;
    /// let mut reader = log.reader().streams(&rooms[..1]).follow().open()?;
    /// reader.add_stream(&rooms[1])?;
    /// log.publisher().stream(&rooms[1]).open()?.send(b"go")?;
    /// assert_eq!(reader.next().unwrap()?.stream, "launch");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_stream(&mut self, stream: &Stream) -> Result<()> {
        self.select(stream, true)?;
        if let Some(Source::Polled(source)) = &mut self.source {
            block_on(|waker| source.poll_selected(waker))?;
        }
        Ok(())
    }

    /// Like [`add_stream`](Self::add_stream), but never blocks. If it is cancelled, the stream may
    /// still be added, and the call can be repeated.
    pub async fn add_stream_async(&mut self, stream: &Stream) -> Result<()> {
        self.polled_source()?;
        self.select(stream, true)?;
        let source = self.polled_source()?;
        poll_fn(|context| source.poll_selected(context.waker())).await
    }

    /// Removes a stream, and never blocks. The reader returns no more of its records, unless the
    /// stream has one of the reader's prefixes.
    pub fn remove_stream(&mut self, stream: &Stream) -> Result<()> {
        self.select(stream, false)
    }

    fn select(&mut self, stream: &Stream, is_selected: bool) -> Result<()> {
        self.owner.require_current().map_err(Error::inherited)?;
        let (Some(selected), Some(source)) = (&mut self.selected, &mut self.source) else {
            return Err(
                Error::invalid("only a reader of several streams can change its streams")
                    .with_help("open it with `ReaderBuilder::streams`, which takes any number"),
            );
        };
        match source {
            #[cfg(feature = "shm")]
            Source::Blocking { source, .. } => drop(source.select(stream.address, is_selected)?),
            Source::Polled(source) => source.select(stream.address, is_selected)?,
        }
        if is_selected {
            selected.add(stream);
        } else {
            selected.remove(stream);
            self.records
                .retain(|record| selected.includes(&record.stream));
        }
        Ok(())
    }
}

/// Cursors.
impl Reader {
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
        #[cfg(feature = "shm")]
        if let Some(Source::Blocking { source, .. }) = &mut self.source {
            let cursor = self.cursor.as_ref().ok_or_else(no_cursor)?;
            if cursor.saved == Some(delivered) {
                return Ok(());
            }
            let result = source.save_cursor(cursor, delivered);
            return self.record_save(delivered, result);
        }
        let mut has_begun = false;
        block_on(|waker| self.poll_save(delivered, &mut has_begun, waker))
    }

    /// Like [`save_cursor`](Self::save_cursor), but never blocks. Works on any executor. If it is
    /// cancelled, the cursor may still move, but never after a later save has moved it.
    pub async fn save_cursor_async(&mut self, delivered: StreamSeq) -> Result<()> {
        let mut has_begun = false;
        poll_fn(|context| self.poll_save(delivered, &mut has_begun, context.waker())).await
    }

    fn poll_save(
        &mut self,
        position: StreamSeq,
        has_begun: &mut bool,
        waker: &Waker,
    ) -> Poll<Result<()>> {
        loop {
            if let Some(pending) = self.pending_save {
                let result = ready!(self.polled_source()?.poll_save(waker));
                self.pending_save = None;
                let is_fatal = matches!(result, Err(SaveCursorError::Fatal(_)));
                let result = self.record_save(pending, result);
                // The failure of a cancelled save matters only if it has ended the reader, or if
                // this call repeats that save.
                if *has_begun || is_fatal || pending == position {
                    return Poll::Ready(result);
                }
            }
            let cursor = self.cursor.clone().ok_or_else(no_cursor)?;
            let source = self.polled_source()?;
            if cursor.saved == Some(position) {
                return Poll::Ready(Ok(()));
            }
            source.begin_save(&cursor, position);
            self.pending_save = Some(position);
            *has_begun = true;
        }
    }

    fn record_save(
        &mut self,
        position: StreamSeq,
        result: Result<(), SaveCursorError>,
    ) -> Result<()> {
        if let Some(cursor) = &mut self.cursor {
            // A save that has failed may have taken effect all the same.
            cursor.saved = result.is_ok().then_some(position);
        }
        match result {
            Ok(()) => Ok(()),
            Err(SaveCursorError::Refused(error)) => Err(error),
            Err(SaveCursorError::Fatal(error)) => {
                self.has_failed = true;
                Err(error)
            }
        }
    }
}

fn no_cursor() -> Error {
    Error::invalid("this reader has no cursor").with_help("name one with `ReaderBuilder::cursor`")
}

impl Iterator for Reader {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        while self.records.is_empty() || !self.owner.is_current() {
            match self.advance_within(Duration::MAX) {
                Ok(true) => self.copy_records(),
                Ok(false) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
        self.records.pop_front().map(Ok)
    }
}

/// Polling never blocks, and a poll that is not repeated loses nothing.
///
/// ```
/// use futures_util::TryStreamExt;
/// # async fn mirror(log: embarcadero::Log) -> embarcadero::Result<()> {
/// let mut reader = log.reader().prefix("room/").follow().open_async().await?;
/// while let Some(record) = reader.try_next().await? {
///     println!("{} #{}", record.stream, record.stream_seq);
/// }
/// # Ok(()) }
/// ```
impl futures_core::Stream for Reader {
    type Item = Result<Record>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Record>>> {
        self.get_mut().poll_record(context.waker())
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
