//! One run: a fresh sequencer on its own threads, and producers on the other cores.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use embarcadero::{Sequencer, Status};
use embarcadero_io::cores;
use embarcadero_server::MetricsExporter;
use hdrhistogram::Histogram;

use crate::counters::{PerfCounters, PerfReading};
use crate::producer::{BatchCounts, LoadGenerator};
use crate::workload::Workload;

/// A run whose output has passed its checks.
pub struct WorkloadResult {
    pub topology: String,
    pub backing: &'static str,
    /// From the first batch sent to the last outcome.
    pub time: Duration,
    pub counts: BatchCounts,
    pub latency: Histogram<u64>,
    pub status: Status,
    pub counters: Vec<PerfReading>,
}

impl WorkloadResult {
    pub fn rate(&self) -> f64 {
        self.counts.committed as f64 / self.time.as_secs_f64()
    }
}

pub fn run(workload: &Workload) -> Result<WorkloadResult> {
    workload.validate()?;
    let dir = tempfile::tempdir()?;
    let sequencer = Sequencer::start(&dir, &workload.settings()?)?;
    let log = sequencer.log();
    let cores = cores::allowed();
    let region = log.region().unwrap();
    let exporter = workload
        .metrics
        .as_deref()
        .map(MetricsExporter::start)
        .transpose()?;
    let hold = |news| match &exporter {
        Some(exporter) => {
            exporter.watch(&sequencer);
            eprintln!(
                "{news} Metrics are on {}; press Enter to go on.",
                exporter.address()
            );
            std::io::stdin().read_line(&mut String::new()).map(drop)
        }
        None => Ok(()),
    };
    hold("Ready.")?;
    workload.create_streams(&log)?;
    // No other process attaches. Once the region is unlinked, its memory is freed however this
    // process ends.
    if region.backing() != embarcadero_shm::RegionBackingKind::Device {
        region.remove()?;
    }
    let producers =
        (0..workload.producers).map(|index| LoadGenerator::new(workload, &region, index));
    let producers = producers.collect::<Result<Vec<_>>>()?;

    let unready = &AtomicUsize::new(producers.len() + 1);
    // The sequencer takes the highest cores, so producers share the others.
    let spare_cores = cores[..(cores.len() - 1).max(1)].iter().cycle();
    let (counters, results) = thread::scope(|scope| {
        let start = |(mut producer, &core): (LoadGenerator, &usize)| {
            thread::Builder::new()
                .name("producer".into())
                .spawn_scoped(scope, move || {
                    cores::pin(core);
                    let mut waiting = Some(unready);
                    let mut arrive = || waiting.take().map(|unready| unready.fetch_sub(1, SeqCst));
                    let opened = producer
                        .open_sessions(|| {}, || arrive().is_none() && unready.load(SeqCst) == 0);
                    arrive();
                    opened
                        .and_then(|()| producer.run())
                        .map(|()| producer.finish())
                })
                .expect("a thread can be started")
        };
        let threads: Vec<_> = producers.into_iter().zip(spare_cores).map(start).collect();
        while unready.load(SeqCst) > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        let counters = PerfCounters::start();
        unready.store(0, SeqCst);
        let results: Vec<_> = threads
            .into_iter()
            .map(|it| it.join().expect("a producer has panicked"))
            .collect();
        (counters.stop(), results)
    });

    let mut time = Duration::ZERO;
    let mut counts = BatchCounts::default();
    let mut latency = Histogram::new(3)?;
    for result in results {
        let (took, part, histogram) = result?;
        time = time.max(took);
        counts += part;
        latency.add(histogram)?;
    }
    let status = log.status()?;
    ensure!(
        status.counter("batches") == Some(counts.committed),
        "the sequencer counts other batches than the log holds"
    );
    ensure!(
        workload.keys == (status.counter("keys") > Some(0)),
        "the sequencer has not kept the keys that were sent"
    );
    ensure!(
        status.counter("shadow_differences") == Some(0),
        "shadow mode has found a difference"
    );
    hold("Done.")?;
    let topology = sequencer.topology().to_string();
    let backing = region.backing().name();
    Ok(WorkloadResult {
        topology,
        backing,
        time,
        counts,
        latency,
        status,
        counters,
    })
}
