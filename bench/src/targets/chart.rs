//! The ratios as a chart, with each row's target.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::compare::SpeedTargetResult;

const MET: RGBColor = RGBColor(0x2a, 0x7a, 0xb0);
const MISSED: RGBColor = RGBColor(0xe0, 0x82, 0x14);
const NO_TARGET: RGBColor = RGBColor(0x99, 0x99, 0x99);

pub fn draw(results: &[SpeedTargetResult], path: &Path) -> Result<()> {
    let bars: Vec<_> = results
        .iter()
        .flat_map(|it| it.labelled().map(move |(label, found)| (label, it, found)))
        .filter_map(|(label, it, found)| Some((label, it, found, found.ratio()?)))
        .collect();
    let area = SVGBackend::new(path, (820, 110 + 26 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "Speed beside the baseline: blue meets its target (the black mark), orange misses it",
            ("sans-serif", 18),
        )
        .margin(12)
        .margin_right(28)
        .x_label_area_size(44)
        .y_label_area_size(210)
        .build_cartesian_2d(
            (0.05..100.0).log_scale(),
            (0..bars.len().max(2) - 1).into_segmented(),
        )?;
    // The first row goes on top.
    let label = |at: &SegmentValue<usize>| match at {
        SegmentValue::CenterOf(at) => bars
            .iter()
            .rev()
            .nth(*at)
            .map(|bar| bar.0.clone())
            .unwrap_or_default(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_y_mesh()
        .y_labels(bars.len())
        .y_label_formatter(&label)
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .label_style(("sans-serif", 15))
        .x_desc("times as fast as the baseline (for a latency, the baseline's over ours)")
        .draw()?;
    for (at, (_, result, found, ratio)) in bars.iter().rev().enumerate() {
        let [bottom, top] = [at, at + 1].map(SegmentValue::Exact);
        let color = match result.meets(found) {
            Some(true) => MET,
            Some(false) => MISSED,
            None => NO_TARGET,
        };
        let mut bar = Rectangle::new(
            [
                (0.05, bottom.clone()),
                (result.row.merit(*ratio), top.clone()),
            ],
            color.filled(),
        );
        bar.set_margin(5, 5, 0, 0);
        chart.draw_series([bar])?;
        if let Some(goal) = result.goal() {
            let target = result.row.merit(goal.ratio());
            chart.draw_series([PathElement::new(
                [(target, bottom), (target, top)],
                BLACK.stroke_width(3),
            )])?;
        }
    }
    Ok(area.present()?)
}
