//! The reader as programs see it: it waits, around a [`Walk`] that does not.

mod builder;
mod item;
mod seek;
mod walk;

use std::time::{Duration, Instant};

pub use builder::ReaderBuilder;
use embarcadero_shm::READER_SLOTS;
pub use item::{Delivery, Event, EventKind, Item, Record};
use walk::{Found, Walk};

use super::watch::{CHECK_EVERY, Outage, Watch};
use crate::sys::Idler;
use crate::{Error, ErrorCode, Result};

/// Reads the log in order. It returns intact bytes or an error that says why it cannot.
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
    records: std::vec::IntoIter<Record>,
    failed: bool,
}

impl Reader {
    fn new(builder: ReaderBuilder) -> Result<Self> {
        let ReaderBuilder { log, start, follow, reliable, events, timeout } = builder;
        let region = &log.region;
        let no_slot = || {
            Error::new(
                ErrorCode::TableFull,
                format!("the log has {READER_SLOTS} reliable readers already"),
            )
        };
        // With no server left, nothing moves, and there is nobody to ask.
        let pin = (reliable && log.require_server().is_ok())
            .then(|| region.claim_pin().map_err(Error::region)?.ok_or_else(no_slot))
            .transpose()?;
        let mut walk = Walk::new(region, start, follow, events, pin);
        walk.place()?;
        let (idler, watch) = (log.idler(), Watch::new(region, timeout));
        Ok(Self { walk, idler, watch, records: Vec::new().into_iter(), failed: false })
    }

    fn await_place(&mut self) -> Result<()> {
        loop {
            let placed = || self.walk.place().map(|placed| placed.then_some(())).transpose();
            if let Some(placed) = self.idler.wait(CHECK_EVERY, placed) {
                return placed;
            }
            self.watch.check().map_or(Ok(()), |outage| Err(outage.error()))?;
        }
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
            let Self { idler, walk, .. } = self;
            let look = || walk.find().transpose();
            if !left.is_zero()
                && let Some(found) = idler.wait(left, look)
            {
                return found.map(Some);
            }
            if let Some(outage) = self.watch.check() {
                // What it committed before it went is still there to be read.
                if matches!(outage, Outage::Stopped | Outage::Died) {
                    self.walk.unpin();
                }
                return match self.walk.find()? {
                    None if !self.walk.is_at_end() => Err(outage.error()),
                    found => Ok(found),
                };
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
