//! Durable publishing as a share of what the disk takes from plain writes, from alternating runs.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{Args, value_parser};
use embarcadero::{Ack, Log, Sequencer, Settings};

use crate::numbered::NumberedRecords;
use crate::ratio::summarize;
use crate::{report, workload};

/// The size of a plain write.
const BLOCK: usize = 8 << 20;

#[derive(Args)]
pub struct DurableBench {
    /// A directory on the disk to measure [default: the temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The records' bytes in one run
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    size: ByteSize,
    /// Bytes in each record: 8 or more
    #[arg(long, value_name = "SIZE", default_value = "1KiB")]
    record_size: ByteSize,
    /// Runs of each
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long the machine rests before each run
    #[arg(long, value_name = "T", default_value = "5s", value_parser = humantime::parse_duration)]
    pause: Duration,
    /// Instead, fill and free page cache before each run
    #[arg(long, conflicts_with = "pause")]
    warm: bool,
    /// A setting for the sequencer
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

impl DurableBench {
    pub fn compare(&self, as_json: bool) -> Result<()> {
        ensure!(
            (8..=self.size.0).contains(&self.record_size.0),
            "a record needs 8 bytes for its number, and a run needs a record"
        );
        let mut rates = [const { Vec::new() }; 3];
        for _ in 0..self.rounds {
            let round = [
                self.in_scratch(|dir| self.publish(dir))?,
                self.in_scratch(|dir| self.write(dir, true))?,
                self.in_scratch(|dir| self.write(dir, false))?,
            ];
            let [ours, each, last] = round.map(|rate| rate / 1e6);
            eprintln!(
                "ours {ours:4.0} MB/s   fsync each 8 MiB {each:4.0} MB/s   fsync at the end {last:4.0} MB/s"
            );
            for (rates, rate) in rates.iter_mut().zip(round) {
                rates.push(rate);
            }
        }
        let [ours, each, last] = rates.map(|rates| summarize(rates).expect("there was a round").0);
        let baseline = if each[1] > last[1] { each } else { last };
        report::print_ratio(ours, "the faster way to write plainly", baseline, as_json);
        Ok(())
    }

    /// Runs a measurement in a new directory. The directory's removal is synced, so that the next
    /// run does not pay for it.
    fn in_scratch(&self, run: impl FnOnce(&Path) -> Result<f64>) -> Result<f64> {
        let parent = self.dir.clone().unwrap_or_else(std::env::temp_dir);
        let rate = run(tempfile::tempdir_in(&parent)?.path())?;
        File::open(parent)?.sync_all()?;
        Ok(rate)
    }

    /// Prepares the page cache, and starts the clock. In a virtual machine, memory that has been
    /// free for seconds is several times slower to touch than memory that a deleted file has just
    /// freed. Each run must find the same kind of memory, whichever run came before.
    fn start_clock(&self, dir: &Path) -> Result<Instant> {
        if self.warm {
            let mut file = tempfile::tempfile_in(dir)?;
            let block = vec![1; BLOCK];
            (0..=self.size.0 + self.size.0 / 4)
                .step_by(BLOCK)
                .try_for_each(|_| file.write_all(&block))?;
        } else {
            std::thread::sleep(self.pause);
        }
        Ok(Instant::now())
    }

    /// Publishes with one `send` for each record. The clock stops when the last record is on disk.
    fn publish(&self, dir: &Path) -> Result<f64> {
        let sequencer = Sequencer::start(dir, &workload::change(Settings::default(), &self.set)?)?;
        let mut publisher = sequencer.log().publisher().ack(Ack::Durable).open()?;
        let mut records = NumberedRecords::new(self.record_size.0 as usize);
        let count = self.size.0 / self.record_size.0;
        let since = self.start_clock(dir)?;
        for _ in 0..count {
            publisher.send(records.next())?;
        }
        publisher.flush()?;
        let time = since.elapsed();
        publisher.close()?;
        sequencer.stop()?;
        records.check_log(&Log::attach(dir)?)?;
        Ok((count * self.record_size.0) as f64 / time.as_secs_f64())
    }

    fn write(&self, dir: &Path, sync_each: bool) -> Result<f64> {
        let mut file = File::create(dir.join("plain"))?;
        let block = noise(BLOCK);
        let since = self.start_clock(dir)?;
        for written in (0..self.size.0).step_by(BLOCK) {
            file.write_all(&block[..BLOCK.min((self.size.0 - written) as usize)])?;
            if sync_each {
                file.sync_data()?;
            }
        }
        file.sync_data()?;
        Ok(self.size.0 as f64 / since.elapsed().as_secs_f64())
    }
}
