//! What very many live idempotency keys cost a real server: in memory, in the rate of appends with
//! new keys, in the time of a retry, and at a restart.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use embarcadero::{Batch, Log};
use tempfile::TempDir;

use crate::targets::served::StoppedOnDrop;

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Lets the server finish its snapshot, so that neither side's writes slow the other's run.
const SETTLING_TIME: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct KeysBench {
    /// Live keys. Each takes about 120 bytes of disk
    #[arg(long, default_value_t = 100_000_000, value_parser = value_parser!(u64).range(1..))]
    keys: u64,
    /// The keys of one timed run
    #[arg(long, default_value_t = 5_000_000, value_parser = value_parser!(u64).range(1..))]
    run: u64,
    /// Timed runs of each side
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// The `embarcadero` program that serves the baseline, an empty log [default: this build]
    #[arg(long, value_name = "PROGRAM")]
    baseline: Option<PathBuf>,
    /// A setting for both servers
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

struct ServedLog {
    log: Log,
    server: StoppedOnDrop,
}

impl ServedLog {
    /// Sends each number as a batch of its own, with that number as its key. Returns the batches
    /// for each second until all were durable, and how many were deduplicated.
    fn append(&self, numbers: Range<u64>) -> Result<(f64, u64)> {
        let mut publisher = self.log.publisher().open()?;
        let mut batch = Batch::new();
        let count = numbers.end - numbers.start;
        let since = Instant::now();
        for number in numbers {
            batch.clear();
            batch.push([number.to_le_bytes(); 4].as_flattened());
            batch.set_key(u128::from(number));
            publisher.send_batch(&batch)?;
        }
        let totals = publisher.close()?;
        let rate = count as f64 / since.elapsed().as_secs_f64();
        Ok((rate, totals.deduplicated))
    }

    fn append_new(&self, numbers: Range<u64>) -> Result<f64> {
        let (rate, deduplicated) = self.append(numbers)?;
        ensure!(deduplicated == 0, "a new key was taken for an old one");
        Ok(rate)
    }

    fn retry(&self, numbers: Range<u64>) -> Result<f64> {
        let (rate, deduplicated) = self.append(numbers.clone())?;
        ensure!(
            deduplicated == numbers.count() as u64,
            "a retry was appended again"
        );
        Ok(rate)
    }

    /// The server's private memory in bytes.
    fn memory(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.server.0.id()))?;
        let field = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        let kibibytes = field.context("it has no RssAnon")?.trim_end_matches("kB");
        Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl KeysBench {
    fn serve(&self, dir: &Path, program: Option<&Path>) -> Result<ServedLog> {
        let mut command = crate::embarcadero("serve", dir);
        if let Some(program) = program {
            command = Command::new(program);
            command.args(["serve", "--dir"]).arg(dir);
        }
        command.arg("--set=journal.retain_size=1GiB");
        command.args(self.set.iter().map(|it| format!("--set={it}")));
        let mut server = StoppedOnDrop(command.stderr(Stdio::null()).spawn()?);
        let since = Instant::now();
        loop {
            if let Ok(log) = Log::attach(dir)
                && log.status().is_ok()
            {
                return Ok(ServedLog { log, server });
            }
            ensure!(server.0.try_wait()?.is_none(), "the server has ended");
            ensure!(since.elapsed() < START_TIMEOUT, "the server does not start");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn measure(&self, as_json: bool) -> Result<()> {
        let dir = TempDir::new()?;
        let full = self.serve(dir.path(), None)?;
        // By a fifth of the keys, the memory for recent keys and for snapshots is all in use.
        let early = self.keys / 5;
        full.append_new(0..early)?;
        std::thread::sleep(SETTLING_TIME);
        let early_memory = full.memory()?;
        let filling_rate = full.append_new(early..self.keys)?;
        std::thread::sleep(SETTLING_TIME);
        let memory = full.memory()?;

        let mut rates = Vec::new();
        let mut baseline_rates = Vec::new();
        for round in 0..self.rounds {
            let empty_dir = TempDir::new()?;
            let empty = self.serve(empty_dir.path(), self.baseline.as_deref())?;
            baseline_rates.push(empty.append_new(0..self.run)?);
            drop((empty, empty_dir));
            let first = self.keys + round * self.run;
            rates.push(full.append_new(first..first + self.run)?);
            if round + 1 < self.rounds {
                std::thread::sleep(SETTLING_TIME);
            }
        }

        let mut server = full.server;
        server.0.kill()?;
        server.0.wait()?;
        let since = Instant::now();
        let restarted = self.serve(dir.path(), None)?;
        restarted.retry(0..1)?;
        let restart = since.elapsed();
        let retry_rate = restarted.retry(0..self.keys.min(100_000))?;

        let rate = median(rates);
        let baseline_rate = median(baseline_rates);
        let bytes_per_key = (memory - early_memory) / (self.keys - early) as f64;
        if as_json {
            let figures = serde_json::json!({
                "memory": memory, "bytes_per_key": bytes_per_key, "filling_rate": filling_rate,
                "rate": rate, "baseline_rate": baseline_rate, "retry_rate": retry_rate,
                "restart_seconds": restart.as_secs_f64(),
            });
            println!("{figures}");
        } else {
            println!(
                "memory    {:.0} MB with {} keys, and {bytes_per_key:.1} bytes for each of the last four fifths",
                memory / 1e6,
                self.keys
            );
            println!("filling   {filling_rate:.0} batches/s");
            println!(
                "new keys  {rate:.0} batches/s, {:.2} of the baseline's {baseline_rate:.0}",
                rate / baseline_rate
            );
            println!("restart   {restart:.2?} from SIGKILL until the oldest key was deduplicated");
            println!("retries   {retry_rate:.0} batches/s with the oldest keys");
        }
        Ok(())
    }
}
