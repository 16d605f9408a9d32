//! The row `group`: workers over TCP, whose acknowledgements are durable when the clock stops.

use std::time::Duration;

use anyhow::{Result, ensure};
use embarcadero::{Batch, Broker, GroupSettings, Log, Sequencer, Worker};

use super::TargetsBench;
use super::compare::Measurement;
use super::remote::RECORD_SIZE;
use super::worker_loop::{self, GroupWorker};
use crate::numbered::NumberedRecords;

const TIMEOUT: Duration = Duration::from_secs(30);

impl GroupWorker for Worker {
    fn work(
        &mut self,
        mut count: usize,
        mut process: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while count > 0 {
            let jobs = self.next_jobs(count, TIMEOUT)?;
            ensure!(!jobs.is_empty(), "a worker has had nothing");
            count -= jobs.len();
            for job in jobs {
                process(&job.record.data)?;
                self.acknowledge(&job)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.flush()?)
    }
}

/// Each record is a batch of its own, as each is a message of its own in the baseline.
pub fn work(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let log = sequencer.log();
    let backlog = worker_loop::backlog(options.duration);
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let mut publisher = log.publisher().open()?;
    for _ in 0..backlog {
        let mut batch = Batch::new();
        batch.push(records.next());
        publisher.send_batch(&batch)?;
    }
    publisher.close()?;
    log.create_group("g", GroupSettings::of_streams(["default"]))?;

    let broker = Broker::start(&log, "127.0.0.1:0", &settings)?;
    let connect = |_| Ok(Log::connect(broker.address().to_string())?.worker("g")?);
    let rate = worker_loop::measure(backlog, records.body(), connect)?;
    ensure!(log.group("g")?.lag == 0, "a record is not acknowledged");
    drop(broker);
    sequencer.stop()?;
    Ok(Measurement::Rate(rate))
}
