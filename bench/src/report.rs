//! Prints one run.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::counters::PerfReading;
use crate::producer::BatchCounts;
use crate::run::WorkloadResult;

const QUANTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
const SEQUENCER_COUNTERS: [&str; 8] = [
    "out_of_order",
    "returned",
    "order4_retry_requests",
    "order5_retry_requests",
    "order5_retries_succeeded",
    "gaps",
    "invalidated",
    "banned",
];

pub fn print(outcome: &WorkloadResult, as_json: bool) {
    let BatchCounts {
        sent,
        committed,
        dropped,
        vanished,
        lost,
        handed_back,
        order5,
    } = outcome.counts;
    let latency =
        QUANTILES.map(|(name, quantile)| (name, outcome.latency.value_at_quantile(quantile)));
    let counted =
        SEQUENCER_COUNTERS.map(|name| (name, outcome.status.counter(name).expect("it exists")));
    if as_json {
        let object = |pairs: &[(&str, u64)]| {
            pairs
                .iter()
                .map(|&(k, v)| (k.into(), v.into()))
                .collect::<Map<_, _>>()
        };
        let perf = outcome
            .counters
            .iter()
            .map(|it| (it.name.into(), Value::from(it.value.clone().ok())));
        let report = json!({
            "batches_per_second": outcome.rate(), "seconds": outcome.time.as_secs_f64(),
            "sent": sent, "committed": committed, "dropped": dropped, "vanished": vanished,
            "lost": lost, "handed_back": handed_back,
            "order5": {
                "retry_requests": order5.retry_requests, "retries": order5.retries,
                "invalidations": order5.invalidations, "dropped_on_invalidation": order5.dropped_on_invalidation,
            },
            "latency_ns": (!outcome.latency.is_empty()).then(|| object(&latency)), "sequencer": object(&counted), "perf": perf.collect::<Map<_, _>>(),
        });
        return println!("{report}");
    }
    let list = |items: Vec<String>| items.join(", ");
    println!(
        "sequencer  {}; region on {}",
        outcome.topology, outcome.backing
    );
    println!(
        "rate       {:.3} M batches/s for {:.2?}",
        outcome.rate() / 1e6,
        outcome.time
    );
    let latency =
        latency.map(|(name, nanos)| format!("{name} {:.1?}", Duration::from_nanos(nanos)));
    if !outcome.latency.is_empty() {
        println!(
            "latency    {}, from the intended send time",
            list(latency.into())
        );
    }
    println!(
        "checked    {sent} sent = {committed} committed + {lost} lost + {handed_back} handed back + {vanished} dropped in Order 0"
    );
    println!(
        "faults     {dropped} dropped, {}",
        list(
            counted
                .map(|(name, count)| format!("{count} {name}"))
                .into()
        )
    );
    for (is_hardware, title) in [(true, "hardware"), (false, "software")] {
        let readings = outcome
            .counters
            .iter()
            .filter(|it| it.is_hardware == is_hardware);
        let per_batch = |it: &PerfReading| {
            Some(format!(
                "{:.3} {}",
                *it.value.as_ref().ok()? as f64 / committed.max(1) as f64,
                it.name
            ))
        };
        match (
            readings.clone().filter_map(per_batch).collect::<Vec<_>>(),
            readings.filter_map(|it| it.value.clone().err()).next(),
        ) {
            (counted, Some(why)) if counted.is_empty() => {
                println!("{title}   this machine gives no {title} counters: {why}")
            }
            (counted, _) => {
                println!(
                    "{title}   the sequencer's, for each batch: {}",
                    list(counted)
                )
            }
        }
    }
}

/// Compares two rates in bytes a second, each as its lowest, its median and its highest.
pub fn print_ratio(ours: [f64; 3], name: &str, baseline: [f64; 3], as_json: bool) {
    let ratio = ours[1] / baseline[1];
    let show = |[lowest, median, highest]: [f64; 3]| {
        format!(
            "{:.0} MB/s ({:.0} to {:.0})",
            median / 1e6,
            lowest / 1e6,
            highest / 1e6
        )
    };
    if as_json {
        println!(
            "{}",
            serde_json::json!({ "ours": ours[1], "baseline": baseline[1], "unit": "bytes/s", "ratio": ratio })
        )
    } else {
        println!(
            "{ratio:.2}x   ours {}, {name} {}",
            show(ours),
            show(baseline)
        )
    }
}

/// Fails early for a bad path, and not after minutes of measuring. An existing file keeps its
/// bytes.
pub fn require_writable(path: &std::path::Path) -> anyhow::Result<()> {
    let opened = std::fs::File::options()
        .create(true)
        .append(true)
        .open(path);
    anyhow::Context::with_context(opened.map(drop), || format!("cannot write {path:?}"))
}
