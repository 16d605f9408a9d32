//! A publisher's calls for async code. They need no runtime: the publisher's own thread wakes the task.

use std::future::poll_fn;

use embarcadero_io::BlockingPool;
use embarcadero_protocol::{Error, Result};

use super::{Publisher, PublisherCore, Totals, try_flush};
use crate::{Batch, BatchId};

/// These never block, and work on any executor. A send that is dropped before it ends has sent nothing.
impl Publisher {
    /// Like [`send`](Self::send).
    pub async fn send_async(&mut self, record: &[u8]) -> Result<BatchId> {
        self.until(|core| core.try_send(record)).await
    }

    /// Like [`send_batch`](Self::send_batch).
    pub async fn send_batch_async(&mut self, batch: &Batch) -> Result<BatchId> {
        self.until(|core| core.try_send_batch(batch)).await
    }

    /// Like [`flush`](Self::flush).
    pub async fn flush_async(&mut self) -> Result<Totals> {
        let newest = self.with_or_default(|core| core.newest());
        let ack = self.session.ack;
        let flushed = self.until(|core| try_flush(core, newest, ack)).await?;
        self.review(flushed)
    }

    /// Like [`checkpoint`](Self::checkpoint).
    pub async fn checkpoint_async(&mut self) -> Result<Option<[u8; 16]>> {
        let mut handle = self.clone();
        BlockingPool::once(move || handle.checkpoint()).await
    }

    /// Like [`close`](Self::close). Use it for the last handle, since dropping that one waits.
    pub async fn close_async(self) -> Result<Totals> {
        BlockingPool::once(|| self.close()).await
    }

    pub(super) async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<T> {
        poll_fn(|context| {
            self.tender
                .owner
                .require_current()
                .map_err(Error::inherited)?;
            self.tender
                .poll(context.waker(), |core| attempt(core).transpose())
        })
        .await
    }
}
