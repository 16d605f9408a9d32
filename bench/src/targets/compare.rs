//! Alternating a row's sides, and comparing the runs that had the same placement of the cores.

use std::fmt;

use anyhow::{Result, bail};
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::TargetsBench;
use crate::core_distance::CoreDistance;
use crate::ratio::summarize;

/// The share of our appends that a row with contention must stay under.
const MAX_REFUSED: f64 = 0.01;

/// What one run has measured.
#[derive(Clone, Copy)]
pub enum Measurement {
    Rate(f64),
    /// A rate, and the share of the appends that were refused.
    Contended(f64, f64),
    /// The p50 and the p99.
    Nanoseconds(f64, f64),
}

impl Measurement {
    pub fn of(times: &Histogram<u64>) -> Self {
        Self::Nanoseconds(
            times.value_at_quantile(0.5) as f64,
            times.value_at_quantile(0.99) as f64,
        )
    }

    fn refused(self) -> Option<f64> {
        if let Self::Contended(_, share) = self {
            Some(share)
        } else {
            None
        }
    }

    fn numbers(self) -> Vec<f64> {
        match self {
            Self::Rate(rate) | Self::Contended(rate, _) => vec![rate],
            Self::Nanoseconds(p50, p99) => vec![p50, p99],
        }
    }
}

/// What the ratio of ours to the baseline is to be.
#[derive(Clone, Copy)]
pub enum RatioTarget {
    AtLeast(f64),
    AtMost(f64),
}

impl RatioTarget {
    pub fn ratio(self) -> f64 {
        let (Self::AtLeast(ratio) | Self::AtMost(ratio)) = self;
        ratio
    }

    fn is_met_by(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(least) => ratio >= least,
            Self::AtMost(most) => ratio <= most,
        }
    }
}

pub type MeasureFn = fn(&TargetsBench) -> Result<Measurement>;
pub type NamedMeasureFn = (&'static str, MeasureFn);

#[derive(Clone, Copy)]
pub struct SpeedTarget {
    pub name: &'static str,
    pub unit: &'static str,
    /// Gives `None` for a row that is only reported.
    pub goal: fn(CoreDistance) -> Option<RatioTarget>,
    pub ours: MeasureFn,
    /// The best baseline counts.
    pub baselines: &'static [NamedMeasureFn],
}

/// The lowest, the median and the highest of one side's runs.
type Spread = [f64; 3];

/// One number of ours beside the baselines'.
pub struct BaselineComparison {
    ours: Spread,
    /// Each baseline's name and figures, with the best first.
    baselines: Vec<(&'static str, Spread)>,
}

/// A row under one placement.
pub struct SpeedTargetResult {
    pub row: SpeedTarget,
    pub placement: CoreDistance,
    /// The fewest runs that any side has had.
    runs: usize,
    /// One comparison for a rate, or two for the p50 and the p99.
    pub comparisons: Vec<BaselineComparison>,
    /// The highest share of appends that any run of ours had refused, where there is contention.
    refused: Option<f64>,
}

impl SpeedTarget {
    /// One of this row's figures or ratios, turned so that more is better.
    pub fn merit(&self, value: f64) -> f64 {
        if self.unit == "ns" {
            value.recip()
        } else {
            value
        }
    }

    pub fn measure(&self, options: &TargetsBench) -> Result<Vec<SpeedTargetResult>> {
        let sides: Vec<_> = [("ours", self.ours)]
            .into_iter()
            .chain(self.baselines.iter().copied())
            .collect();
        let mut runs = vec![Vec::new(); sides.len()];
        for _ in 0..CoreDistance::MAX_ROUNDS_FACTOR * options.rounds {
            for ((name, run), runs) in sides.iter().zip(&mut runs) {
                let (figure, placement) = CoreDistance::during(|| run(options))?;
                let shown: Vec<_> = figure
                    .numbers()
                    .into_iter()
                    .map(|it| SiFormatted(it).to_string())
                    .collect();
                eprintln!(
                    "  {} {name}: {} {}, {}",
                    self.name,
                    shown.join(" and "),
                    self.unit,
                    CoreDistance::name(placement)
                );
                runs.push((figure, placement));
            }
            let results = [CoreDistance::Near, CoreDistance::Far]
                .into_iter()
                .filter_map(|it| self.result(&runs, it));
            let results: Vec<_> = results
                .filter(|it| it.runs >= options.rounds as usize)
                .collect();
            if !results.is_empty() {
                return Ok(results);
            }
        }
        bail!("the host keeps moving the cores")
    }

    fn result(
        &self,
        runs: &[Vec<(Measurement, Option<CoreDistance>)>],
        placement: CoreDistance,
    ) -> Option<SpeedTargetResult> {
        let placed = |side: &Vec<(Measurement, _)>| {
            side.iter()
                .filter(|run| run.1 == Some(placement))
                .map(|run| run.0.numbers())
                .collect()
        };
        let sides: Vec<Vec<_>> = runs.iter().map(placed).collect();
        let compare = |number: usize| {
            let spreads = sides
                .iter()
                .map(|side| Some(summarize(side.iter().map(|run| run[number]).collect())?.0));
            let spreads: Vec<_> = spreads.collect::<Option<_>>()?;
            let names = self.baselines.iter().map(|&(name, _)| name);
            let mut baselines: Vec<_> = names.zip(spreads[1..].iter().copied()).collect();
            baselines.sort_by(|(_, a), (_, b)| self.merit(b[1]).total_cmp(&self.merit(a[1])));
            Some(BaselineComparison {
                ours: spreads[0],
                baselines,
            })
        };
        let comparisons = (0..sides[0].first()?.len())
            .map(compare)
            .collect::<Option<_>>()?;
        Some(SpeedTargetResult {
            row: *self,
            placement,
            runs: sides.iter().map(Vec::len).min()?,
            comparisons,
            refused: runs[0]
                .iter()
                .filter_map(|run| run.0.refused())
                .reduce(f64::max),
        })
    }
}

impl BaselineComparison {
    /// Our median over the best baseline's, if the row has a baseline.
    pub fn ratio(&self) -> Option<f64> {
        let (_, best) = self.baselines.first()?;
        Some(self.ours[1] / best[1])
    }

    fn to_json(&self) -> Value {
        let best = self.baselines.first();
        let medians = self.baselines.iter().map(|&(name, it)| (name, it[1]));
        json!({
            "ours": self.ours[1],
            "ours_spread": [self.ours[0], self.ours[2]],
            "against": best.map(|(name, _)| name),
            "baseline": best.map(|(_, it)| it[1]),
            "baseline_spread": best.map(|(_, it)| [it[0], it[2]]),
            "baselines": Value::from_iter(medians),
            "ratio": self.ratio(),
        })
    }
}

impl SpeedTargetResult {
    pub fn goal(&self) -> Option<RatioTarget> {
        (self.row.goal)(self.placement)
    }

    /// Whether a comparison meets the row's target, or `None` if the row has none.
    pub fn meets(&self, comparison: &BaselineComparison) -> Option<bool> {
        let is_fast_enough = self.goal()?.is_met_by(comparison.ratio()?);
        Some(is_fast_enough && self.refused.is_none_or(|share| share < MAX_REFUSED))
    }

    /// Each comparison, with its label.
    pub fn labelled(&self) -> impl Iterator<Item = (String, &BaselineComparison)> {
        let suffixes: &[_] = if self.comparisons.len() == 1 {
            &[""]
        } else {
            &[" p50", " p99"]
        };
        let label = |suffix| {
            format!(
                "{}{suffix} ({})",
                self.row.name,
                CoreDistance::name(Some(self.placement))
            )
        };
        suffixes.iter().map(label).zip(&self.comparisons)
    }

    pub fn print(&self, as_json: bool) {
        let SpeedTarget { name, unit, .. } = self.row;
        let target = self.goal().map(RatioTarget::ratio);
        if as_json {
            let mut line = self.comparisons[0].to_json();
            let is_met = |it| self.meets(it) == Some(true);
            let met = target.map(|_| self.comparisons.iter().all(is_met));
            let placement = CoreDistance::name(Some(self.placement));
            let p99 = self.comparisons.get(1).map(BaselineComparison::to_json);
            let Value::Object(rest) = json!({ "name": name, "unit": unit, "met": met, "target": target, "placement": placement, "runs": self.runs, "p99": p99, "refused": self.refused })
            else {
                unreachable!("it is written as one")
            };
            for (key, value) in rest {
                line[key] = value;
            }
            return println!("{line}");
        }
        let show = |[lowest, median, highest]: Spread| {
            format!(
                "{} {unit} ({} to {})",
                SiFormatted(median),
                SiFormatted(lowest),
                SiFormatted(highest)
            )
        };
        for (label, it) in self.labelled() {
            let ratio = it.ratio().map(|ratio| format!("{ratio:.2}x"));
            let verdict = match self.meets(it).zip(target) {
                Some((true, target)) => format!("meets {target}"),
                Some((false, target)) => format!("MISSES {target}"),
                None => "no target".into(),
            };
            let best = it.baselines.first();
            let baseline = best.map(|&(name, spread)| format!(", {name} {}", show(spread)));
            println!(
                "{label:27} {:>7} {verdict:11}  ours {}{}",
                ratio.unwrap_or_default(),
                show(it.ours),
                baseline.unwrap_or_default()
            );
        }
        if let Some(share) = self.refused {
            println!(
                "{:27} at most {:.3}% of our appends were refused",
                "",
                100.0 * share
            );
        }
    }
}

/// A number with three or four digits.
struct SiFormatted(f64);

impl fmt::Display for SiFormatted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [(1e9, "G"), (1e6, "M"), (1e3, "k")]
            .into_iter()
            .find(|(unit, _)| self.0 >= *unit)
        {
            Some((unit, suffix)) => {
                write!(
                    f,
                    "{:.*}{suffix}",
                    if self.0 < 10.0 * unit { 2 } else { 1 },
                    self.0 / unit
                )
            }
            None => write!(f, "{:.0}", self.0),
        }
    }
}
