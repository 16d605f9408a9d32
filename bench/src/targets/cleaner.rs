//! The row `beside-cleaner`: as `tcp-durable`, while the cleaner rewrites segments that have each
//! lost half of their batches.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embarcadero::{Ack, Batch, Broker, Log, Sequencer, Visibility};

use super::TargetsBench;
use super::compare::Measurement;
use super::remote::RECORD_SIZE;
use crate::numbered::NumberedRecords;

/// The log has this many batches for each second of a measurement, which is 1 GB.
const BATCHES_PER_SECOND: f64 = 100_000.0;
const RECORDS_PER_BATCH: usize = 100;
const SLICE: Duration = Duration::from_millis(50);

/// Writes to the streams "kept" and "doomed" in turn.
fn fill(log: &Log, batches: usize) -> Result<()> {
    let mut parts = Vec::new();
    for stream in log.create_streams(["kept", "doomed"], Visibility::Public)? {
        let mut batch = Batch::new();
        batch.set_stream(&stream);
        for _ in 0..RECORDS_PER_BATCH {
            batch.push(&[0; RECORD_SIZE]);
        }
        parts.push(batch);
    }
    let mut publisher = log.publisher().open()?;
    for batch in parts.iter().cycle().take(batches) {
        publisher.send_batch(batch)?;
    }
    publisher.close()?;
    Ok(())
}

/// Only the time in which the cleaner works is measured.
pub fn stream(options: &TargetsBench, cleans: bool) -> Result<Measurement> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let log = sequencer.log();
    fill(
        &log,
        (BATCHES_PER_SECOND * options.duration.as_secs_f64()) as usize,
    )?;
    let broker = Broker::start(&log, "127.0.0.1:0", &settings)?;
    let remote = Log::connect(broker.address().to_string())?;
    let mut publisher = remote.publisher().ack(Ack::Durable).open()?;

    let mut cleaning = None;
    if cleans {
        let first_segment = dir
            .path()
            .join(embarcadero_storage::journal::segment_name(1));
        let size = || std::fs::metadata(&first_segment).map(|it| it.len());
        let size_before = size()?;
        log.delete_stream("doomed")?;
        let log = log.clone();
        let thread = cleaning.insert(std::thread::spawn(move || log.clean()));
        while size()? >= size_before && !thread.is_finished() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let since = Instant::now();
    loop {
        records.send_for(&mut publisher, SLICE)?;
        if since.elapsed() >= options.duration
            || cleaning.as_ref().is_some_and(|it| it.is_finished())
        {
            break;
        }
    }
    publisher.flush()?;
    let rate = records.count as f64 / since.elapsed().as_secs_f64();
    publisher.close()?;
    if let Some(cleaning) = cleaning {
        let report = cleaning.join().expect("a call does not panic")?;
        ensure!(
            report.not_cleaned.is_empty(),
            "the cleaner has not finished"
        );
    }
    records.check_log(&log)?;
    drop(broker);
    sequencer.stop()?;
    Ok(Measurement::Rate(rate))
}
