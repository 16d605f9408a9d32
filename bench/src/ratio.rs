//! A workload's rate as a share of the ideal loop's, from alternating runs.

use std::time::Duration;

use anyhow::Result;

use crate::placement::{self, Placement};
use crate::workload::Workload;
use crate::{ideal, run};

/// A rate, with the cores' placement if that was the same before and after it was measured.
fn probed(name: &str, measure: impl FnOnce() -> Result<f64>) -> Result<(f64, Option<Placement>)> {
    let (before, rate, after) = (placement::round_trip()?, measure()?, placement::round_trip()?);
    let trip = |time: Duration| time.as_nanos();
    eprintln!(
        "{name:5} {:6.1} M/s   round trip {} ns before, {} ns after",
        rate / 1e6,
        trip(before),
        trip(after)
    );
    Ok((rate, Some(Placement::of(before)).filter(|&it| it == Placement::of(after))))
}

/// The summary of the rates that had this placement.
fn spread(runs: &[(f64, Option<Placement>)], placement: Placement) -> Option<([f64; 3], usize)> {
    summarize(runs.iter().filter(|run| run.1 == Some(placement)).map(|run| run.0).collect())
}

/// The lowest, the median and the highest of some rates, and their number.
pub fn summarize(mut rates: Vec<f64>) -> Option<([f64; 3], usize)> {
    rates.sort_by(f64::total_cmp);
    let (&lowest, count) = (rates.first()?, rates.len());
    Some(([lowest, (rates[(count - 1) / 2] + rates[count / 2]) / 2.0, rates[count - 1]], count))
}

pub fn compare(workload: &Workload, rounds: u32, as_json: bool) -> Result<()> {
    let (mut ours, mut ideals) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        ours.push(probed("ours", || Ok(run::run(workload)?.rate()))?);
        ideals.push(probed("ideal", || ideal::rate(workload.clients, workload.duration))?);
    }
    for (placement, name) in [(Placement::Near, "near"), (Placement::Far, "far")] {
        let Some((ours, ideal)) = spread(&ours, placement).zip(spread(&ideals, placement)) else {
            eprintln!("{name}: the cores were not so placed for a run of each");
            continue;
        };
        let ratio = ours.0[1] / ideal.0[1];
        if as_json {
            let report = serde_json::json!({
                "placement": name, "ours": ours.0[1], "baseline": ideal.0[1], "unit": "batches/s", "ratio": ratio,
            });
            println!("{report}");
        } else {
            let show = |(rates, count): ([f64; 3], _)| {
                let [lowest, median, highest] = rates.map(|rate| rate / 1e6);
                format!("{median:.1} M/s ({lowest:.1} to {highest:.1} in {count} runs)")
            };
            println!("{name}: {ratio:.2}x   ours {}, ideal {}", show(ours), show(ideal));
        }
    }
    Ok(())
}
