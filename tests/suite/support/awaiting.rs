//! A minimal executor, and a way to run a test through shared memory and through brokers.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use embarcadero::Log;

use super::TEST_TIMEOUT;
use super::network::ServerWithBrokers;

struct TestThreadWaker(Thread);

impl Wake for TestThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs a future to completion. The `Send` bound checks that the futures suit executors that move
/// them between threads.
pub fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(TestThreadWaker(thread::current())));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let since = Instant::now();
        thread::park_timeout(TEST_TIMEOUT);
        assert!(since.elapsed() < TEST_TIMEOUT, "the task was never woken");
    }
}

pub fn on_both_transports(test: fn(&mut ServerWithBrokers, Log)) {
    let connect =
        |cluster: &ServerWithBrokers| block_on(Log::connect_async(cluster.broker_list())).unwrap();
    for open in [connect, |cluster: &ServerWithBrokers| cluster.site.log()] {
        let mut cluster = ServerWithBrokers::start(2, &[]);
        let log = open(&cluster);
        test(&mut cluster, log);
    }
}
