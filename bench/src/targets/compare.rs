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
    /// A ratio, turned so that more is better.
    pub fn merit(self, ratio: f64) -> f64 {
        if let Self::AtLeast(_) = self {
            ratio
        } else {
            ratio.recip()
        }
    }

    pub fn ratio(self) -> f64 {
        let (Self::AtLeast(ratio) | Self::AtMost(ratio)) = self;
        ratio
    }
}

pub type MeasureFn = fn(&TargetsBench) -> Result<Measurement>;
pub type NamedMeasureFn = (&'static str, MeasureFn);

#[derive(Clone, Copy)]
pub struct SpeedTarget {
    pub name: &'static str,
    pub unit: &'static str,
    pub goal: fn(CoreDistance) -> RatioTarget,
    pub ours: MeasureFn,
    /// The best baseline counts.
    pub baselines: &'static [NamedMeasureFn],
}

/// One number of ours beside the best baseline's, each as its lowest, its median and its highest.
pub struct BaselineComparison {
    ours: [f64; 3],
    baseline: [f64; 3],
    against: &'static str,
    /// The medians of all the baselines.
    all_baselines: Vec<(&'static str, f64)>,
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
        let (sides, goal): (Vec<Vec<_>>, _) =
            (runs.iter().map(placed).collect(), (self.goal)(placement));
        let compare = |number: usize| {
            let spreads = sides
                .iter()
                .map(|side| Some(summarize(side.iter().map(|run| run[number]).collect())?.0));
            let spreads: Vec<_> = spreads.collect::<Option<_>>()?;
            let field = self
                .baselines
                .iter()
                .map(|side| side.0)
                .zip(spreads[1..].iter().copied());
            let (against, baseline) = field
                .clone()
                .max_by(|a, b| goal.merit(a.1[1]).total_cmp(&goal.merit(b.1[1])))?;
            Some(BaselineComparison {
                ours: spreads[0],
                baseline,
                against,
                all_baselines: field.map(|(name, it)| (name, it[1])).collect(),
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
    pub fn ratio(&self) -> f64 {
        self.ours[1] / self.baseline[1]
    }

    fn to_json(&self) -> Value {
        let Self {
            ours,
            baseline,
            against,
            all_baselines: field,
        } = self;
        json!({
            "ours": ours[1], "baseline": baseline[1], "ratio": self.ratio(), "against": against,
            "ours_spread": [ours[0], ours[2]], "baseline_spread": [baseline[0], baseline[2]],
            "baselines": Value::from_iter(field.iter().copied()),
        })
    }
}

impl SpeedTargetResult {
    pub fn goal(&self) -> RatioTarget {
        (self.row.goal)(self.placement)
    }

    pub fn meets(&self, comparison: &BaselineComparison) -> bool {
        self.goal().merit(comparison.ratio()) >= self.goal().merit(self.goal().ratio())
            && self.refused.is_none_or(|share| share < MAX_REFUSED)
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
        let target = self.goal().ratio();
        if as_json {
            let mut line = self.comparisons[0].to_json();
            let met = self.comparisons.iter().all(|it| self.meets(it));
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
        let show = |[lowest, median, highest]: [f64; 3]| {
            format!(
                "{} {unit} ({} to {})",
                SiFormatted(median),
                SiFormatted(lowest),
                SiFormatted(highest)
            )
        };
        for (label, it) in self.labelled() {
            let verdict = if self.meets(it) { "meets" } else { "MISSES" };
            println!(
                "{label:27} {:6.2}x {verdict:6} {target:4}   ours {}, {} {}",
                it.ratio(),
                show(it.ours),
                it.against,
                show(it.baseline)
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
