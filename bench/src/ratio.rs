//! A workload's rate as a share of the ideal loop's, or of a simpler workload's, from alternating
//! runs.

use anyhow::Result;

use crate::core_distance::CoreDistance;
use crate::workload::Workload;
use crate::{ideal, run};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BaselineWorkload {
    /// The ideal loop
    Ideal,
    /// The same workload without --streams and --keys
    Plain,
    /// That without its records too
    Headers,
}

impl BaselineWorkload {
    fn rate(self, workload: &Workload) -> Result<f64> {
        let mut simpler = workload.clone();
        simpler.streams = 0;
        simpler.keys = false;
        match self {
            Self::Ideal => return ideal::rate(workload.clients, workload.duration),
            Self::Plain => {}
            Self::Headers => simpler.batch_size.0 = 0,
        }
        Ok(run::run(&simpler)?.rate())
    }
}

/// A rate, with the cores' placement if that was the same before and after it was measured.
fn probed(
    name: &str,
    measure: impl FnOnce() -> Result<f64>,
) -> Result<(f64, Option<CoreDistance>)> {
    let (rate, placement) = CoreDistance::during(measure)?;
    eprintln!(
        "{name:5} {:6.1} M/s   {}",
        rate / 1e6,
        CoreDistance::name(placement)
    );
    Ok((rate, placement))
}

/// The summary of the rates that had this placement.
fn spread(
    runs: &[(f64, Option<CoreDistance>)],
    placement: CoreDistance,
) -> Option<([f64; 3], usize)> {
    summarize(
        runs.iter()
            .filter(|run| run.1 == Some(placement))
            .map(|run| run.0)
            .collect(),
    )
}

/// The lowest, the median and the highest of some rates, and their number.
pub fn summarize(mut rates: Vec<f64>) -> Option<([f64; 3], usize)> {
    rates.sort_by(f64::total_cmp);
    let &lowest = rates.first()?;
    let count = rates.len();
    Some((
        [
            lowest,
            (rates[(count - 1) / 2] + rates[count / 2]) / 2.0,
            rates[count - 1],
        ],
        count,
    ))
}

/// # Panics
///
/// When there are no figures.
pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    summarize(figures.into_iter().collect())
        .expect("there are some")
        .0[1]
}

pub fn compare(
    workload: &Workload,
    baseline: BaselineWorkload,
    rounds: u32,
    as_json: bool,
) -> Result<()> {
    let mut ours = Vec::new();
    let mut baselines = Vec::new();
    for _ in 0..rounds {
        ours.push(probed("ours", || Ok(run::run(workload)?.rate()))?);
        baselines.push(probed("base", || baseline.rate(workload))?);
    }
    for (placement, name) in [(CoreDistance::Near, "near"), (CoreDistance::Far, "far")] {
        let Some((ours, base)) = spread(&ours, placement).zip(spread(&baselines, placement)) else {
            eprintln!("{name}: the cores were not so placed for a run of each");
            continue;
        };
        let ratio = ours.0[1] / base.0[1];
        if as_json {
            let report = serde_json::json!({
                "placement": name, "ours": ours.0[1], "baseline": base.0[1], "unit": "batches/s", "ratio": ratio,
            });
            println!("{report}");
        } else {
            let show = |(rates, count): ([f64; 3], _)| {
                let [lowest, median, highest] = rates.map(|rate| rate / 1e6);
                format!("{median:.1} M/s ({lowest:.1} to {highest:.1} in {count} runs)")
            };
            println!(
                "{name}: {ratio:.2}x   ours {}, baseline {}",
                show(ours),
                show(base)
            );
        }
    }
    Ok(())
}
