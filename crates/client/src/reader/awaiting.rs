//! A reader's calls for async code. Reading may wait for a disk, so a thread of the reader's own borrows
//! the source for each piece of work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::{BlockingPool, BlockingTask, HEALTH_CHECK_INTERVAL};
use embarcadero_protocol::{Error, Result, StreamSeq};

use super::{Item, Reader, ReaderSource, Record, is_last_word};

/// About the most bytes that are fetched at once.
const HAUL: usize = 256 << 10;

enum Proceeds {
    Records(VecDeque<Result<Record>>),
    Saved(StreamSeq, Result<Result<()>>),
}

/// It stays in the reader, so that nothing is lost when a future is dropped.
pub struct Loan {
    task: BlockingTask<(Box<dyn ReaderSource>, Proceeds)>,
    recall: Recall,
}

/// Ends the helper's wait for records when it is raised or dropped.
#[derive(Default)]
struct Recall(Arc<AtomicBool>);

impl Recall {
    fn raise(&self) {
        self.0.store(true, Relaxed);
    }
}

impl Drop for Recall {
    fn drop(&mut self) {
        self.raise();
    }
}

/// Waits for a record, and takes those that follow it at once too.
fn fetch(source: &mut dyn ReaderSource, is_recalled: &AtomicBool) -> Proceeds {
    let mut records = VecDeque::new();
    let mut bytes = 0;
    while bytes < HAUL && !source.is_at_end() && !is_recalled.load(Relaxed) {
        match source.next_within(if records.is_empty() {
            HEALTH_CHECK_INTERVAL
        } else {
            Duration::ZERO
        }) {
            Ok(Some(Item::Batch(batch))) => {
                let count = |record: &Record| bytes += size_of::<Record>() + record.data.len();
                records.extend(batch.to_records().inspect(count).map(Ok));
            }
            Ok(None) if !records.is_empty() => break,
            Ok(_) => {}
            Err(error) => {
                records.push_back(Err(error));
                break;
            }
        }
    }
    Proceeds::Records(records)
}

/// These never block, and work on any executor.
impl Reader {
    /// Like [`next`](Iterator::next). If it is dropped before it ends, the next call misses nothing.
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
            if self.loan.is_none()
                && let Err(error) = self.lend(fetch)
            {
                return Some(Err(error));
            }
            // The outcome of a save that was dropped matters only if it has ended the reader.
            if let Err(error) = self.await_loan().await
                && self.failed
            {
                return Some(Err(error));
            }
        }
        self.records.pop_front()
    }

    /// Like [`save_cursor`](Self::save_cursor).
    pub async fn save_cursor_async(&mut self, delivered: StreamSeq) -> Result<()> {
        self.owner.require_current().map_err(Error::inherited)?;
        self.loan.iter().for_each(|loan| loan.recall.raise());
        self.await_loan().await?;
        let Some(cursor) = self.cursor_to_move(delivered)? else {
            return Ok(());
        };
        self.lend(move |source, _| {
            Proceeds::Saved(delivered, source.save_cursor(&cursor, delivered))
        })?;
        self.await_loan().await
    }

    fn lend(
        &mut self,
        work: impl FnOnce(&mut dyn ReaderSource, &AtomicBool) -> Proceeds + Send + 'static,
    ) -> Result<()> {
        let helper = self
            .helper
            .take()
            .map_or_else(|| BlockingPool::start("emb-reader", 1), Ok)?;
        let mut source = self.source.take().expect("it is not on loan");
        let recall = Recall::default();
        let is_recalled = recall.0.clone();
        let task = self.helper.insert(helper).run(move || {
            let proceeds = work(&mut *source, &is_recalled);
            (source, proceeds)
        });
        self.loan = Some(Loan { task, recall });
        Ok(())
    }

    async fn await_loan(&mut self) -> Result<()> {
        let Some(loan) = &mut self.loan else {
            return Ok(());
        };
        let returned = (&mut loan.task).await;
        self.take_back(returned)
    }

    #[cold]
    pub(super) fn call_in_loan(&mut self) {
        let Some(Loan { task, recall }) = self.loan.take() else {
            return;
        };
        recall.raise();
        if let Err(error) = self.take_back(task.wait())
            && self.failed
        {
            self.records.push_back(Err(error));
        }
    }

    fn take_back(&mut self, (source, proceeds): (Box<dyn ReaderSource>, Proceeds)) -> Result<()> {
        self.source = Some(source);
        self.loan = None;
        match proceeds {
            Proceeds::Records(mut records) => {
                self.failed |= records
                    .back()
                    .is_some_and(|last| last.as_ref().is_err_and(is_last_word));
                self.records.append(&mut records);
                Ok(())
            }
            Proceeds::Saved(delivered, saved) => self.note_saved(delivered, saved),
        }
    }
}
