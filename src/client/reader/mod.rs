//! The reader as programs see it: it waits, around a [`Walk`] that does not.

mod builder;
mod feed;
mod item;
mod seek;
mod walk;

use std::time::{Duration, Instant};

pub use builder::{Level, ReaderBuilder};
use embarcadero_shm::Identity;
use feed::{Feed, Live};
pub use item::{Delivery, Event, EventKind, Item, Record};
use seek::Start;
use walk::{Found, Walk};

use super::Log;
use super::admin::Call;
use super::locator::Locator;
use super::watch::{CHECK_EVERY, News, Outage, Watch};
use crate::journal::Journal;
use crate::protocol::{Policy, StreamSeq};
use crate::sys::Idler;
use crate::{Error, ErrorCode, Result};

/// How long a new reader waits for what has been ordered to reach the disk.
const SYNC_PATIENCE: Duration = Duration::from_secs(1);

/// Reads the log in order. It returns intact bytes or an error that says why it cannot. It reads
/// the journal or the region, whichever has the next entry, and goes on through a restart.
///
/// As an iterator it returns a copy of each record. [`next_item`](Self::next_item) returns whole
/// batches, and events, without allocating; use one or the other. After [`ErrorCode::Corrupt`] the
/// reader goes on with the next batch. Any other error is its last word.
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
    walk: Walk,
    idler: Idler,
    watch: Watch,
    /// Its cursor, and where that is known to be.
    cursor: Option<String>,
    saved: Option<StreamSeq>,
    records: std::vec::IntoIter<Record>,
    failed: bool,
}

/// A feed and a watch for a log that has no region.
fn at_rest(log: &Log, timeout: Duration) -> Result<(Feed, Watch)> {
    let Some(journal) = Journal::open(&log.disk)? else {
        return Err(super::log::no_server(log.disk.location()));
    };
    // If it ends before it should, the reader comes to the damage and names it.
    let end = match journal.tail(0) {
        Err(error) if error.code() == ErrorCode::Damaged => u64::MAX,
        tail => {
            tail.and_then(|tail| journal.sync_tail().map(|()| tail.end.seq.max(tail.vouched)))?
        }
    };
    let first = Identity { log: journal.manifest.log, incarnation: 0 };
    let identity = Locator::read(&*log.disk)?.map_or(first, |locator| locator.identity());
    let feed = Feed::new(Some(log.disk.clone()), end, true);
    Ok((feed, Watch::without_region(log, identity, timeout)))
}

impl Reader {
    fn new(builder: ReaderBuilder) -> Result<Self> {
        let ReaderBuilder { log, start, cursor, level, follow, mut reliable, events, timeout } =
            builder;
        let saved =
            cursor.clone().map(|name| log.ask_about_cursors(&Call::Cursor { name })).transpose()?;
        let saved = saved.and_then(|mut found| found.pop()).map(|cursor| cursor.position);
        let start = saved.map_or(start, |position| Start::Record(StreamSeq(position.0 + 1)));
        let region = log.locate()?;
        let (feed, watch) = match region.as_ref().map(|region| (region, Policy::of(region).journal))
        {
            None => at_rest(&log, timeout)?,
            Some((_, false)) if level == Some(Level::Durable) => {
                return Err(super::no_journal("nothing becomes durable"));
            }
            Some((region, journal)) => {
                // With no server and none to come, nothing moves, and there is nobody to ask.
                reliable &= journal || Outage::require_none(region).is_ok();
                let durable_only = journal && level != Some(Level::Ordered);
                (
                    Feed::new(journal.then(|| log.disk.clone()), 0, durable_only),
                    Watch::new(&log, region, timeout),
                )
            }
        };
        let mut walk = Walk::new(feed, start, follow, reliable, events);
        walk.switch(region.as_ref(), u64::MAX)?;
        let idler = Idler::new(region.is_some_and(|region| Policy::of(&region).spin_only));
        Ok(Self {
            walk,
            idler,
            watch,
            cursor,
            saved,
            records: Vec::new().into_iter(),
            failed: false,
        })
    }

    fn await_place(&mut self) -> Result<()> {
        // So that it has what was acknowledged as ordered just before it was opened.
        let ordered = self.walk.feed.live().map_or(0, |Live { seat, .. }| seat.committed());
        let since = Instant::now();
        loop {
            let Self { idler, walk, watch, .. } = self;
            let is_impatient = since.elapsed() > SYNC_PATIENCE || !watch.is_served();
            let placed = || match is_impatient || walk.feed.refresh() >= ordered {
                true => walk.place().map(|placed| placed.then_some(())).transpose(),
                false => None,
            };
            if let Some(placed) = idler.wait(&watch.bell(), CHECK_EVERY, placed) {
                return placed;
            }
            self.check_health()?;
        }
    }

    /// Follows the log to its next server, or says why there will be none.
    fn check_health(&mut self) -> Result<()> {
        match self.watch.check(true) {
            None => Ok(()),
            Some(News::Moved { next, survivor, is_exact }) => {
                next.iter().for_each(|region| self.watch.follow(region));
                let certain =
                    if is_exact { survivor } else { survivor.min(self.walk.feed.durable()) };
                self.walk.switch(next.as_ref(), certain)
            }
            Some(News::Failed { error, .. }) => Err(error),
        }
    }

    /// Moves the reader's [cursor](ReaderBuilder::cursor) to the record `delivered`, durably. Call it
    /// once the program is done with the records up to that one: a run that dies before then gets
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
    ///     reader.save_cursor(record.stream_seq)?;
    /// }
    /// assert_eq!(log.reader().cursor("billing").open()?.count(), 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_cursor(&mut self, delivered: StreamSeq) -> Result<()> {
        let name =
            self.cursor.clone().ok_or_else(|| Error::invalid("this reader has no cursor"))?;
        let (position, mut retries) = (delivered.0, 2);
        while self.saved != Some(delivered) {
            let call = Call::SetCursor {
                name: name.clone(),
                position,
                seen_in: Some(self.watch.incarnation()),
            };
            match self.walk.unpinned(|| self.watch.log().call(&call)) {
                Err(error)
                    if error.code() == ErrorCode::NoServer
                        && (!self.watch.is_served() || retries > 0) =>
                {
                    // One that has just died may have a successor already.
                    retries = u32::saturating_sub(retries, self.watch.is_served().into());
                    std::thread::sleep(CHECK_EVERY);
                    self.check_health().inspect_err(|_| self.failed = true)?;
                }
                reply => self.saved = reply.map(|_| Some(delivered))?,
            }
        }
        Ok(())
    }

    /// The last record that it has returned or passed over, once it has come to its start.
    pub(crate) fn passed(&self) -> Option<StreamSeq> {
        self.walk.passed()
    }

    /// The next batch or event, waiting for one if the reader follows. `None` is the end.
    pub fn next_item(&mut self) -> Result<Option<Item<'_>>> {
        self.next_item_within(Duration::MAX)
    }

    /// Like [`next_item`](Self::next_item), but `None` may also mean that `timeout` has passed;
    /// [`is_finished`](Self::is_finished) tells which. With zero it never waits.
    #[inline]
    pub fn next_item_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        if self.failed {
            return Ok(None);
        }
        let found = match self.walk.find() {
            Ok(None) if !self.walk.is_at_end() => self.wait(timeout),
            found => found,
        };
        if found.as_ref().is_err_and(|error| error.code() != ErrorCode::Corrupt) {
            self.failed = true;
            self.walk.unpin();
        }
        Ok(found?.map(|found| self.walk.view(found)))
    }

    /// Whether the reader has returned all that it ever will.
    pub fn is_finished(&self) -> bool {
        self.failed || self.walk.is_at_end()
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Found>> {
        let since = Instant::now();
        loop {
            let left = timeout.saturating_sub(since.elapsed()).min(CHECK_EVERY);
            let Self { idler, walk, watch, .. } = self;
            if !left.is_zero()
                && let Some(found) = idler.wait(&watch.bell(), left, || walk.find().transpose())
            {
                return found.map(Some);
            }
            match self.check_health() {
                // What the server committed before it went is still there to be read.
                Err(error) if error.code() == ErrorCode::NoServer => {
                    self.walk.unpin();
                    let found = self.walk.find()?;
                    return if found.is_some() || self.walk.is_at_end() {
                        Ok(found)
                    } else {
                        Err(error)
                    };
                }
                checked => checked?,
            }
            if left.is_zero() || self.walk.is_at_end() {
                return Ok(None);
            }
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        loop {
            if let Some(record) = self.records.next() {
                return Some(Ok(record));
            }
            match self.next_item().transpose()? {
                Ok(Item::Batch(batch)) => self.records = batch.to_records().into_iter(),
                Ok(Item::Event(_)) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl std::fmt::Debug for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
