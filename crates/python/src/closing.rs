//! Keeps a close alive when its caller is interrupted, so that the next call waits for the same one.

use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::operation::Operation;

/// A close that has begun, and whose result nobody has had yet.
#[derive(Clone, Default)]
pub struct PendingClose(SharedMutex<Option<Shared<BoxFuture<'static, Result<()>>>>>);

impl PendingClose {
    pub fn begin(&self, close: impl Future<Output = Result<()>> + Send + 'static) {
        *self.0.lock() = Some(close.boxed().shared());
    }

    pub fn wait(&self) -> Operation {
        let slot = self.0.clone();
        Operation::without_result(async move {
            let Some(close) = slot.lock().clone() else {
                return Ok(());
            };
            let result = close.await;
            *slot.lock() = None;
            result
        })
    }
}
