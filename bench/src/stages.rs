//! What each stage costs for a batch, and a model of the sharded topology from that.
//!
//! The stage has one core to itself. The load and the other stages take turns with it on the other
//! core, so its input and its output cross between cores, and it never waits while it is timed.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use embarcadero::SteppedSequencer;

use crate::core_distance::{CoreDistance, on_two_cores};
use crate::producer::LoadGenerator;
use crate::ratio::median;
use crate::workload::Workload;

/// A stage's name, its topology, and its index among that topology's agents.
type TimedStage = (&'static str, &'static str, usize);

const STAGES: [TimedStage; 4] = [
    ("fused", "fused", 0),
    ("collector", "sharded", 0),
    ("shard", "sharded", 1),
    ("writer", "sharded", 2),
];

pub fn measure(workload: &Workload, rounds: u32, as_json: bool) -> Result<()> {
    workload.validate()?;
    anyhow::ensure!(
        workload.producers == 1 && workload.rate.is_none() && !workload.check_in_pauses,
        "the load takes turns with the stages, which rules out --producers, --rate and --check-in-pauses"
    );
    let mut runs = STAGES.map(|_| Vec::new());
    for _ in 0..rounds {
        for (stage, runs) in STAGES.into_iter().zip(&mut runs) {
            let (cost, placement) = CoreDistance::during(|| cost(workload, stage))?;
            eprintln!(
                "  {}: {cost:.1} ns, {}",
                stage.0,
                CoreDistance::name(placement)
            );
            runs.push((cost, placement));
        }
    }
    for placement in [CoreDistance::Near, CoreDistance::Far].map(Some) {
        let placed = runs.each_ref().map(|runs| {
            runs.iter()
                .filter(|run| run.1 == placement)
                .map(|run| run.0)
                .collect::<Vec<_>>()
        });
        if placed.iter().all(|costs| !costs.is_empty()) {
            print(CoreDistance::name(placement), placed.map(median), as_json);
        }
    }
    Ok(())
}

/// Nanoseconds for each batch.
fn cost(workload: &Workload, (_, topology, timed): TimedStage) -> Result<f64> {
    let settings = [
        ("sequencer.topology", topology),
        ("sequencer.collectors", "1"),
        ("sequencer.shards", "1"),
    ]
    .into_iter()
    .try_fold(workload.settings()?, |settings, (key, value)| {
        settings.with(key, value)
    })?;
    let dir = tempfile::tempdir()?;
    let mut sequencer = SteppedSequencer::start(&dir, &settings)?;
    std::thread::scope(|scope| {
        let log = sequencer.log();
        let creating = scope.spawn(move || workload.create_streams(&log));
        while !creating.is_finished() {
            sequencer.step();
        }
        creating.join().expect("it does not panic")
    })?;
    let mut producer = LoadGenerator::new(workload, &sequencer.log().region().unwrap(), 0)?;
    // The sequencer, and the time that the timed stage has worked.
    let shared = Mutex::new((sequencer, Duration::ZERO));
    let lock = || shared.lock().expect("no step panics");
    let is_its_turn = AtomicBool::new(false);
    let outcome = std::sync::OnceLock::new();
    let step = |agent| {
        if agent != timed {
            lock().0.step_agent(agent);
            return;
        }
        is_its_turn.store(true, Release);
        while is_its_turn.load(Acquire) {
            std::hint::spin_loop()
        }
    };
    let load = || {
        let order = || (0..3).for_each(step);
        let run = || {
            producer.open_sessions(order, || true)?;
            lock().1 = Duration::ZERO;
            producer.take_turns(order)?;
            Ok(lock().1.as_nanos() as f64 / producer.counts.committed as f64)
        };
        outcome.get_or_init(run);
    };
    on_two_cores(load, || {
        while outcome.get().is_none() {
            if is_its_turn.load(Acquire) {
                let mut shared = lock();
                let began = Instant::now();
                if shared.0.step_agent(timed) {
                    shared.1 += began.elapsed();
                }
                drop(shared);
                is_its_turn.store(false, Release);
            }
        }
    })?;
    outcome.into_inner().expect("the load has ended")
}

/// Collectors and shards can be multiplied, and the GOI writer cannot.
fn print(placement: &str, [fused, collector, shard, writer]: [f64; 4], as_json: bool) {
    let [collectors, shards] = [collector, shard].map(|cost| (cost / writer).ceil() as u32);
    let [fused_rate, sharded_rate] = [fused, writer].map(|cost| 1e9 / cost);
    if as_json {
        let line = serde_json::json!({
            "placement": placement,
            "ns_per_batch": { "fused": fused, "collector": collector, "shard": shard, "writer": writer },
            "model": { "fused": fused_rate, "sharded": sharded_rate, "unit": "batches/s", "collectors": collectors, "shards": shards },
        });
        return println!("{line}");
    }
    println!(
        "{placement}: for each batch, fused {fused:.1} ns; collector {collector:.1} ns, shard {shard:.1} ns, GOI writer {writer:.1} ns"
    );
    println!(
        "{placement}: by the model, fused carries {:.0} M/s, and sharded {:.0} M/s with collectors = {collectors} and shards = {shards}",
        fused_rate / 1e6,
        sharded_rate / 1e6
    );
}
