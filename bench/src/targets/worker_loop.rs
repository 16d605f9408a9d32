//! The workers of the row `group`: eight threads that share a backlog of numbered records, and
//! acknowledge each. The peers' program includes this file too, so that every side has the same
//! loop.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

const WORKERS: usize = 8;
/// The most records that a worker asks for at once.
const FETCH: u64 = 500;
const BACKLOG_PER_SECOND: f64 = 500_000.0;

/// One worker, with connections of its own.
pub trait GroupWorker: Send {
    /// Takes exactly `count` records. Passes each to `process`, and then acknowledges it.
    fn work(&mut self, count: usize, process: impl FnMut(&[u8]) -> Result<()>) -> Result<()>;

    /// Waits until the server has all of this worker's acknowledgements.
    fn finish(&mut self) -> Result<()>;
}

/// The number of records for a run of about this length.
pub fn backlog(duration: Duration) -> u64 {
    (BACKLOG_PER_SECOND * duration.as_secs_f64()).ceil() as u64
}

/// Returns the records each second. Each record is its number, from 0, followed by `body`.
pub fn measure<W: GroupWorker>(
    backlog: u64,
    body: &[u8],
    connect: impl FnMut(usize) -> Result<W>,
) -> Result<f64> {
    let workers: Vec<_> = (0..WORKERS).map(connect).collect::<Result<_>>()?;
    // Relaxed: the counter only divides the backlog among the workers.
    let claimed = AtomicU64::new(0);
    let run = |mut worker: W| -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        while let left @ 1.. = backlog.saturating_sub(claimed.fetch_add(FETCH, Relaxed)) {
            worker.work(left.min(FETCH) as usize, |record| {
                match record.split_first_chunk() {
                    Some((&number, rest)) if rest == body => {
                        numbers.push(u64::from_le_bytes(number))
                    }
                    _ => anyhow::bail!("a record is not what was sent"),
                }
                Ok(())
            })?;
        }
        worker.finish()?;
        Ok(numbers)
    };
    let began = Instant::now();
    let numbers: Result<Vec<_>> = std::thread::scope(|scope| {
        let threads: Vec<_> = workers
            .into_iter()
            .map(|it| scope.spawn(|| run(it)))
            .collect();
        threads
            .into_iter()
            .map(|it| it.join().expect("a worker does not panic"))
            .collect()
    });
    let time = began.elapsed();
    let mut numbers = numbers?.concat();
    numbers.sort_unstable();
    ensure!(
        numbers.into_iter().eq(0..backlog),
        "a record is missing, or has come twice"
    );
    Ok(backlog as f64 / time.as_secs_f64())
}
