//! Measures how far apart the two cores are. A host may move virtual cores within seconds, and
//! every figure that involves both cores changes severalfold when it does.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::bail;
use crossbeam_utils::CachePadded;
use embarcadero_io::cores;

const NEAR: Duration = Duration::from_nanos(250);
const SAMPLES: u64 = 21;
const TRIPS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoreDistance {
    Near,
    Far,
}

impl CoreDistance {
    /// A measurement gives up after this many times the rounds that it needs of one placement.
    pub const MAX_ROUNDS_FACTOR: u32 = 6;

    /// The result of a run, with the placement if that was the same before and after it.
    pub fn during<T>(run: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(T, Option<Self>)> {
        let before = Self::of(round_trip()?);
        let result = run()?;
        let after = Self::of(round_trip()?);
        Ok((result, (before == after).then_some(before)))
    }

    pub fn name(placement: Option<Self>) -> &'static str {
        match placement {
            Some(Self::Near) => "near",
            Some(Self::Far) => "far",
            None => "moved",
        }
    }

    fn of(round_trip: Duration) -> Self {
        if round_trip < NEAR {
            Self::Near
        } else {
            Self::Far
        }
    }
}

/// Runs `feeder` on the core that a producer gets, and `sequencer` on a fused sequencer's.
pub fn on_two_cores<T: Send>(
    feeder: impl FnOnce() + Send,
    sequencer: impl FnOnce() -> T + Send,
) -> anyhow::Result<T> {
    let [low, .., high] = cores::allowed()[..] else {
        bail!("this needs two cores")
    };
    thread::scope(|scope| {
        scope.spawn(move || (cores::pin(low), feeder()));
        let (pinned, result) = scope
            .spawn(move || (cores::pin(high), sequencer()))
            .join()
            .expect("it does not panic");
        anyhow::ensure!(pinned, "cannot pin a thread to core {high}");
        Ok(result)
    })
}

/// The median time for a cache line to go to the other core and for another to come back.
fn round_trip() -> anyhow::Result<Duration> {
    let [ping, pong] = &[0, 0].map(|zero| CachePadded::new(AtomicU64::new(zero)));
    let echo = || {
        for trip in 1..=SAMPLES * TRIPS {
            while ping.load(Acquire) != trip {}
            pong.store(trip, Release);
        }
    };
    let sample = |sample| {
        let began = Instant::now();
        for trip in sample * TRIPS + 1..=(sample + 1) * TRIPS {
            ping.store(trip, Release);
            while pong.load(Acquire) != trip {}
        }
        began.elapsed() / TRIPS as u32
    };
    let mut samples: Vec<_> = on_two_cores(echo, || (0..SAMPLES).map(sample).collect())?;
    samples.sort();
    Ok(samples[samples.len() / 2])
}
