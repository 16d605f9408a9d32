//! What a run reports, and how round trips are timed for every peer.

use std::fmt;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::stop;

pub const WARM_UP: Duration = Duration::from_millis(200);

pub enum Figures {
    /// Records each second.
    Rate(f64),
    Latency {
        p50_ns: u64,
        p99_ns: u64,
    },
}

impl Figures {
    pub fn rate(records: u64, took: Duration) -> Self {
        Self::Rate(records as f64 / took.as_secs_f64())
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rate(rate) => write!(f, r#"{{"per_second": {rate:.1}}}"#),
            Self::Latency { p50_ns, p99_ns } => {
                write!(f, r#"{{"p50_ns": {p50_ns}, "p99_ns": {p99_ns}}}"#)
            }
        }
    }
}

/// Times calls of `trip` for `duration`. Each sample includes one reading of the clock.
pub fn round_trips(
    duration: Duration,
    mut trip: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Figures> {
    let mut times = Histogram::<u64>::new_with_max(60_000_000_000, 3)?;
    for phase in [WARM_UP, duration] {
        times.reset();
        let end = Instant::now() + phase;
        loop {
            stop::check()?;
            let sent = Instant::now();
            trip()?;
            let answered = Instant::now();
            times.saturating_record((answered - sent).as_nanos() as u64);
            if answered >= end {
                break;
            }
        }
    }
    let [p50_ns, p99_ns] = [0.5, 0.99].map(|quantile| times.value_at_quantile(quantile));
    Ok(Figures::Latency { p50_ns, p99_ns })
}
