//! The row `ipc-served`: a publisher, `embarcadero serve` and a reader as three processes, each
//! with its default settings. So every record is on disk before the reader gets it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use embarcadero::{Item, Log};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::TargetsBench;
use super::compare::Measurement;
use crate::embarcadero;
use crate::numbered::NumberedRecords;

const RECORD_SIZE: usize = 32;
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A process that is stopped, and waited for, when this is dropped.
pub struct StoppedOnDrop(pub Child);

impl Drop for StoppedOnDrop {
    fn drop(&mut self) {
        // The id of a process that has been waited for may be another's by now.
        if let Ok(None) = self.0.try_wait() {
            let _ = kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
            let _ = self.0.wait();
        }
    }
}

/// This process publishes. The clock stops when the reader has checked the last record.
pub fn stream(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    let mut serve = embarcadero("serve", dir.path());
    serve.args(options.set.iter().map(|it| format!("--set={it}")));
    let mut server = StoppedOnDrop(serve.stderr(Stdio::piped()).spawn()?);
    let started = Instant::now();
    let mut publisher = loop {
        match Log::attach(&dir).and_then(|log| log.publisher().open()) {
            Ok(publisher) => break publisher,
            Err(_) if server.0.try_wait()?.is_some() => {
                let log = std::io::read_to_string(server.0.stderr.take().expect("it is piped"))?;
                bail!("the server has ended: {log}");
            }
            Err(error) if started.elapsed() > START_TIMEOUT => return Err(error.into()),
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let mut follow = Command::new("/proc/self/exe");
    follow.arg("served-reader").arg(dir.path());
    let mut reader = StoppedOnDrop(follow.stdout(Stdio::piped()).spawn()?);
    let mut reports = BufReader::new(reader.0.stdout.take().expect("it is piped")).lines();
    let mut next_report = || reports.next().context("the reader has failed");
    next_report()??;

    let mut records = NumberedRecords::new(RECORD_SIZE);
    let since = Instant::now();
    records.send_for(&mut publisher, options.duration)?;
    publisher.flush()?;
    publisher.send(b"")?;
    publisher.flush()?;
    let read: u64 = next_report()??.parse()?;
    let time = since.elapsed();
    ensure!(
        read == records.count,
        "the reader has had {read} of {} records",
        records.count
    );
    Ok(Measurement::Rate(read as f64 / time.as_secs_f64()))
}

/// The reader's process. It prints one line once it is open. It then checks records until it gets
/// an empty one, and prints their number.
pub fn read(dir: &Path) -> Result<()> {
    let mut reader = Log::attach(dir)?.reader().follow().open()?;
    println!("open");
    let mut records = NumberedRecords::new(RECORD_SIZE);
    while let Some(Item::Batch(batch)) = reader.next_item()? {
        if batch.records().eq([b""]) {
            break;
        }
        records.check(&batch)?;
    }
    println!("{}", records.count);
    Ok(())
}
