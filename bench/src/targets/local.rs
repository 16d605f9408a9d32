//! The rows that go through shared memory, with the journal off. The publisher has one core.

use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result};
use embarcadero::{Sequencer, SteppedSequencer};
use embarcadero_io::cores;

use super::TargetsBench;
use super::compare::Measurement;
use crate::core_distance::on_two_cores;
use crate::numbered::NumberedRecords;

/// Measures throughput. The other core has both the sequencer and the reader, on one thread. The
/// clock stops when the reader has checked the last record.
pub fn stream(options: &TargetsBench, size: usize) -> Result<Measurement> {
    let dir = tempfile::tempdir()?;
    let sequencer = SteppedSequencer::start(
        &dir,
        &options.settings(false)?.with("profile", "dedicated")?,
    )?;
    let log = sequencer.log();
    let sent = OnceLock::<Result<(u64, Instant)>>::new();
    let reader = log.reader().follow().in_place().start()?;
    let publish = || {
        let mut publisher = log.publisher().open()?;
        let mut records = NumberedRecords::new(size);
        let since = Instant::now();
        records.send_for(&mut publisher, options.duration)?;
        options.note_packing(&publisher.close()?);
        Ok((records.count, since))
    };
    let read = || {
        // The sequencer and the reader are dropped with this closure, or after a failure the
        // publisher would wait for them.
        let mut sequencer = sequencer;
        let mut reader = reader;
        let mut records = NumberedRecords::new(size);
        while sent
            .get()
            .is_none_or(|it| it.as_ref().is_ok_and(|(count, _)| records.count < *count))
        {
            sequencer.step();
            records.check_available(&mut reader)?;
        }
        anyhow::Ok(Instant::now())
    };
    let ended = on_two_cores(|| drop(sent.set(publish())), read)??;
    let (count, since) = sent.into_inner().context("the publisher has not ended")??;
    Ok(Measurement::Rate(
        count as f64 / (ended - since).as_secs_f64(),
    ))
}

/// Measures latency. The region keeps only the latest records, so they are checked between trips.
pub fn round_trip(options: &TargetsBench) -> Result<Measurement> {
    let dir = tempfile::tempdir()?;
    let sequencer = Sequencer::start(
        &dir,
        &options.settings(false)?.with("profile", "dedicated")?,
    )?;
    let log = sequencer.log();
    let mut records = NumberedRecords::new(32);
    let mut checked = NumberedRecords::new(32);
    let mut reader = log.reader().follow().open()?;
    let mut time = || {
        cores::pin(cores::allowed()[0]);
        let check = || checked.check_available(&mut reader);
        records.time_each(&mut log.publisher().open()?, options.duration, check)
    };
    let times =
        std::thread::scope(|scope| scope.spawn(&mut time).join().expect("it does not panic"))?;
    checked.check_available(&mut reader)?;
    checked.require_all_of(&records)?;
    Ok(Measurement::of(&times))
}
