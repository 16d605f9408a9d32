//! The rows that go over TCP to the disk, with 100-byte records. The scheduler places the threads.

use std::time::Instant;

use anyhow::Result;
use embarcadero::{Ack, Broker, Log, Publisher, Sequencer};

use super::TargetsBench;
use super::compare::Measurement;
use crate::numbered::NumberedRecords;

/// Runs some work on a new log, and then checks what is on its disk.
fn durably(
    options: &TargetsBench,
    work: impl FnOnce(&mut NumberedRecords, &mut Publisher) -> Result<Measurement>,
) -> Result<Measurement> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let mut records = NumberedRecords::new(100);
    let sequencer = Sequencer::start(&dir, &settings)?;
    let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings)?;
    let mut publisher = Log::connect(broker.address().to_string())?
        .publisher()
        .ack(Ack::Durable)
        .open()?;
    let figure = work(&mut records, &mut publisher)?;
    publisher.close()?;
    drop(broker);
    sequencer.stop()?;
    records.check_log(&Log::attach(&dir)?).map(|()| figure)
}

pub fn stream(options: &TargetsBench) -> Result<Measurement> {
    durably(options, |records, publisher| {
        let since = Instant::now();
        records.send_for(publisher, options.duration)?;
        publisher.flush()?;
        Ok(Measurement::Rate(
            records.count as f64 / since.elapsed().as_secs_f64(),
        ))
    })
}

pub fn round_trip(options: &TargetsBench) -> Result<Measurement> {
    durably(options, |records, publisher| {
        Ok(Measurement::of(
            &records.time_each(publisher, options.duration)?,
        ))
    })
}
