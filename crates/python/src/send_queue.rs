//! The sends of one publisher that wait for room. They go in the order of their calls, except that
//! a blocking send goes ahead if a task of its own thread is among them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::thread::{self, ThreadId};

use embarcadero_io::SharedMutex;

use crate::operation::is_blocking;

struct WaitingSend {
    thread: ThreadId,
    waker: Waker,
}

/// The sends, by their numbers.
#[derive(Clone, Default)]
pub struct SendQueue(SharedMutex<BTreeMap<u64, WaitingSend>>);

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
        let mut sends = self.0.lock();
        let number = sends.last_key_value().map_or(0, |(last, _)| last + 1);
        let send = WaitingSend {
            thread: thread::current().id(),
            waker: Waker::noop().clone(),
        };
        sends.insert(number, send);
        QueuePlace {
            queue: self.clone(),
            number,
        }
    }
}

impl QueuePlace {
    /// Waits until this send is the first. A blocking call cannot wait for a task of its own
    /// thread, and so goes ahead of it.
    pub async fn wait_for_turn(&self) {
        poll_fn(|context| {
            let mut sends = self.queue.0.lock();
            let mut earlier = sends.range(..self.number).peekable();
            if earlier.peek().is_none()
                || (is_blocking() && earlier.any(|(_, it)| it.thread == thread::current().id()))
            {
                return Poll::Ready(());
            }
            let own = sends
                .get_mut(&self.number)
                .expect("only `drop` removes the send");
            own.waker.clone_from(context.waker());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut sends = self.queue.0.lock();
        sends.remove(&self.number);
        if let Some(first) = sends.values().next() {
            first.waker.wake_by_ref();
        }
    }
}
