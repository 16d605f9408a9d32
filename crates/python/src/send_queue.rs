//! The sends of one publisher that wait for room. They go in the order of their calls.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use embarcadero_io::SharedMutex;

/// The waker of each send, by the send's number.
#[derive(Clone, Default)]
pub struct SendQueue(SharedMutex<BTreeMap<u64, Waker>>);

/// A send's place in the queue. Dropping it lets the next send go.
pub struct QueuePlace {
    queue: SendQueue,
    number: u64,
}

impl SendQueue {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn join(&self) -> QueuePlace {
        let mut wakers = self.0.lock();
        let number = wakers.last_key_value().map_or(0, |(last, _)| last + 1);
        wakers.insert(number, Waker::noop().clone());
        QueuePlace {
            queue: self.clone(),
            number,
        }
    }
}

impl QueuePlace {
    pub async fn wait_until_first(&self) {
        poll_fn(|context| {
            let mut wakers = self.queue.0.lock();
            if wakers.keys().next() == Some(&self.number) {
                return Poll::Ready(());
            }
            wakers.insert(self.number, context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut wakers = self.queue.0.lock();
        wakers.remove(&self.number);
        if let Some(first) = wakers.values().next() {
            first.wake_by_ref();
        }
    }
}
