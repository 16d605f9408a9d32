//! Latency against offered load, from a trickle to more than the sequencer takes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use plotters::prelude::*;

use crate::core_distance::CoreDistance;
use crate::ratio::median;
use crate::report::require_writable;
use crate::run::{self, WorkloadResult};
use crate::workload::Workload;

/// The loads that are offered, as shares of the most that a run without a rate has carried.
const SHARES: [f64; 11] = [0.001, 0.01, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.1];
const QUANTILES: [(&str, f64, RGBColor); 2] = [
    ("p50", 0.5, RGBColor(0x2a, 0x7a, 0xb0)),
    ("p99", 0.99, RGBColor(0xe0, 0x82, 0x14)),
];

#[derive(Args)]
pub struct LatencyCurveBench {
    /// Runs at each load that must have the same placement
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Draw the curve in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    workload: Workload,
}

type PlacedResult = (WorkloadResult, Option<CoreDistance>);

/// The medians of the runs at one load.
struct CurvePoint {
    placement: &'static str,
    offered: f64,
    carried: f64,
    nanoseconds: [f64; 2],
}

impl LatencyCurveBench {
    pub fn measure(&self, as_json: bool) -> Result<()> {
        ensure!(
            self.workload.rate.is_none(),
            "the curve chooses its own rates: leave --rate out"
        );
        self.chart.as_deref().map_or(Ok(()), require_writable)?;
        let saturated = (0..self.rounds).map(|_| Ok(self.run(None)?.0.rate()));
        let saturation = saturated
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .fold(0.0, f64::max);
        let mut loads = Vec::from(SHARES.map(|share| ((saturation * share).ceil(), Vec::new())));
        // The loads take turns, so that a bad moment of the host spoils one run of each load and
        // not all runs of one.
        for _ in 0..CoreDistance::MAX_ROUNDS_FACTOR * self.rounds {
            for (offered, runs) in &mut loads {
                runs.push(self.run(Some(*offered as u64))?);
            }
            // The cores may have been further apart when the loads were chosen.
            while let Some((offered, [.., (last, _)])) = loads.last().map(|it| (it.0, &it.1[..]))
                && last.rate() > 0.95 * offered
            {
                let more = (1.25 * offered).ceil();
                loads.push((more, vec![self.run(Some(more as u64))?]));
            }
            for placement in [CoreDistance::Near, CoreDistance::Far] {
                let points = loads
                    .iter()
                    .map(|(offered, runs)| self.point(*offered, runs, placement));
                if let Some(points) = points.collect::<Option<Vec<_>>>() {
                    for point in points.iter() {
                        point.print(as_json);
                    }
                    return self
                        .chart
                        .as_ref()
                        .map_or(Ok(()), |path| draw(&points, path));
                }
            }
        }
        bail!("the host keeps moving the cores")
    }

    /// `None` until enough of the runs have had this placement.
    fn point(
        &self,
        offered: f64,
        runs: &[PlacedResult],
        placement: CoreDistance,
    ) -> Option<CurvePoint> {
        let runs = || {
            runs.iter()
                .filter(|run| run.1 == Some(placement))
                .map(|run| &run.0)
        };
        (runs().count() >= self.rounds as usize).then(|| CurvePoint {
            placement: CoreDistance::name(Some(placement)),
            offered,
            carried: median(runs().map(WorkloadResult::rate)),
            nanoseconds: QUANTILES.map(|(_, quantile, _)| {
                median(runs().map(|run| run.latency.value_at_quantile(quantile) as f64))
            }),
        })
    }

    fn run(&self, rate: Option<u64>) -> Result<PlacedResult> {
        let mut workload = self.workload.clone();
        workload.rate = rate;
        let (outcome, placement) = CoreDistance::during(|| run::run(&workload))?;
        eprintln!(
            "  {:.3} M batches/s, {}",
            outcome.rate() / 1e6,
            CoreDistance::name(placement)
        );
        Ok((outcome, placement))
    }
}

impl CurvePoint {
    fn print(&self, as_json: bool) {
        let Self {
            placement,
            offered,
            carried,
            nanoseconds: [p50, p99],
        } = *self;
        if as_json {
            let latency = serde_json::json!({ "p50": p50, "p99": p99 });
            let line = serde_json::json!({ "placement": placement, "offered": offered, "carried": carried, "unit": "batches/s", "latency_ns": latency });
            return println!("{line}");
        }
        let [p50, p99] = [p50, p99].map(|it| Duration::from_nanos(it as u64));
        let [offered, carried] = [offered, carried].map(|it| it / 1e6);
        println!(
            "offered {offered:7.3} M/s   carried {carried:7.3} M/s   p50 {p50:8.1?}   p99 {p99:8.1?}   {placement}"
        );
    }
}

fn draw(points: &[CurvePoint], path: &Path) -> Result<()> {
    let most = |of: fn(&CurvePoint) -> f64| points.iter().map(of).fold(0.0, f64::max);
    let title = format!(
        "From the intended send time until the batch is ordered, with {} cores",
        points[0].placement
    );
    let area = SVGBackend::new(path, (820, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(
            0.0..most(|it| it.offered) * 1.03e-6,
            (100.0..most(|it| it.nanoseconds[1]) * 2.0).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_label_formatter(&|&nanoseconds| {
            format!("{:?}", Duration::from_nanos(nanoseconds.round() as u64))
        })
        .label_style(("sans-serif", 15))
        .x_desc("offered load, in millions of batches a second")
        .draw()?;
    for (at, (name, _, color)) in QUANTILES.into_iter().enumerate() {
        let line = points
            .iter()
            .map(|it| (it.offered / 1e6, it.nanoseconds[at]));
        let style = color.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(line, style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
