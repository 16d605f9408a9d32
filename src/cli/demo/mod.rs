//! `demo`: clients, a reader and a sequencer in processes of their own. That sequencer is killed
//! under load, and another takes over in this process.

mod cast;
mod input;
mod process;
mod publisher;
mod reader;
mod report;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cast::{CAST, END_CLIENT};
use clap::{Args, Subcommand};
use embarcadero_shm::Region;
use hdrhistogram::Histogram;
use input::Input;
use process::Process;
use report::Crash;

use super::config::SettingsFlags;
use super::output;
use crate::client::locator::Locator;
use crate::journal::Directory;
use crate::node::{Topology, home};
use crate::protocol::{Counter, Counters};
use crate::sys::cores;
use crate::sys::signals::{self, StopSignal};
use crate::{Ack, Error, Log, Result, Sequencer, Settings};

const SETTINGS_FILE: &str = "demo.toml";
/// Shorter timers than a shared host's defaults, so that the injected faults pass quickly.
const SETTINGS: [(&str, &str); 4] = [
    ("region.lanes", "16"),
    ("retry.first_request", "2ms"),
    ("retry.resend_after", "50ms"),
    ("order4.hold", "50ms"),
];
const PROBES: u32 = 20_000;
const PROBE_TIME: Duration = Duration::from_millis(300);

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero demo /var/lib/dpkg/status")]
pub struct Demo {
    /// Text whose lines each client publishes; `-` is standard input [default: a generated order flow]
    file: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
}

/// One of the demo's other processes.
#[derive(Subcommand)]
pub enum Part {
    Publisher { dir: PathBuf, role: usize },
    Reader { dir: PathBuf },
    Sequencer { dir: PathBuf },
}

impl Part {
    pub fn run(self) -> Result<()> {
        signals::die_with_parent()?;
        // Tells the parent that this part is ready, and waits for its word.
        let cue = || {
            output::print("ready")?;
            std::io::stdin()
                .read_line(&mut String::new())
                .map(drop)
                .map_err(Error::system("hear from the demo"))
        };
        match self {
            Self::Publisher { dir, role } => {
                let (log, input) = (Log::attach(&dir)?, Input::load(&dir)?);
                output::print_json(&publisher::run(&log, &input, role, cue)?)
            }
            Self::Sequencer { dir } => {
                let _sequencer = Sequencer::start(
                    &dir,
                    &Settings::default().with_file(dir.join(SETTINGS_FILE))?,
                )?;
                cue()
            }
            Self::Reader { dir } => {
                let (log, input) = (Log::attach(&dir)?, Input::load(&dir)?);
                output::print_json(&reader::run(&log, &input, cue)?)
            }
        }
    }
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let defaults = SETTINGS
            .iter()
            .try_fold(Settings::default(), |it, (key, value)| it.with(key, value))?;
        let settings = self.settings.over(defaults)?;
        let input = match &self.file {
            Some(file) => Input::read(file, settings.values().max_batch.0 as usize)?,
            None => Input::order_flow(),
        };
        // From here on there is something to clean up. Everything is dropped in reverse order.
        let stop = StopSignal::install()?;
        let dir = tempfile::Builder::new().prefix("embarcadero-demo-").tempdir();
        let dir = dir.map_err(Error::system("create a temporary directory"))?;
        let topology = Topology::plan(&settings.values(), &cores::allowed())?;
        let _sweeper = Sweeper(dir.path());
        std::fs::write(dir.path().join(SETTINGS_FILE), settings.to_string())
            .map_err(Error::file("write to", dir.path()))?;
        let mut doomed = Process::start("sequencer", dir.path(), None)?;
        doomed.await_ready()?;
        let log = Log::attach(&dir)?;
        let (region, policy) = (log.local()?.region()?, log.policy()?);
        input.save(dir.path(), policy.max_record as usize)?;
        report::setting(&region, &topology, &input, self.file.as_deref())?;

        let mut reader = Process::start("reader", dir.path(), None)?;
        let publishers =
            (0..CAST.len()).map(|role| Process::start("publisher", dir.path(), Some(role)));
        let mut publishers = publishers.collect::<Result<Vec<_>>>()?;
        publishers.iter_mut().chain([&mut reader]).try_for_each(Process::await_ready)?;
        publishers.iter_mut().chain([&mut reader]).try_for_each(Process::cue)?;
        let (crash, _sequencer) = if policy.journal {
            let third = (input.batches().len() * CAST.len() / 3) as u64;
            while Counters::of(&region.seat())[Counter::Batches] < third
                && !stop.is_raised()
                && !publishers.iter_mut().all(Process::has_ended)
            {
                std::thread::sleep(Duration::from_micros(200));
            }
            let (crash, sequencer) = replace(doomed, &region, dir.path(), &settings)?;
            (Some(crash), Some(sequencer))
        } else {
            (None, None)
        };
        let sent = publishers.iter_mut().map(|it| it.report(&stop)).collect::<Result<Vec<_>>>()?;
        let mut counters = log.status()?.counters;
        crash
            .iter()
            .flat_map(|crash| crash.counters.0.iter().enumerate())
            .for_each(|(index, count)| counters.0[index] += count);
        log.publisher().client(END_CLIENT).open()?.send(b"")?;
        let received = reader.report(&stop)?;

        let acks = [(Ack::Ordered, "ordered"), (Ack::Durable, "on disk")]
            .into_iter()
            .take(1 + usize::from(policy.journal));
        let latencies =
            acks.map(|(ack, name)| Ok((name, probe(&log, ack)?))).collect::<Result<Vec<_>>>()?;
        report::results(&input, &sent, &received, &counters, crash.as_ref(), &latencies)
    }
}

/// Kills a sequencer, and starts another.
fn replace(
    doomed: Process,
    region: &Region,
    dir: &Path,
    settings: &Settings,
) -> Result<(Crash, Sequencer)> {
    drop(doomed);
    let (seat, since) = (region.seat(), Instant::now());
    let (committed, durable, counters) = (seat.committed(), seat.durable(), Counters::of(&seat));
    let sequencer = Sequencer::start(dir, settings)?;
    Ok((Crash { committed, durable, counters, outage: since.elapsed() }, sequencer))
}

/// Removes the region of a sequencer that was killed and not replaced.
struct Sweeper<'a>(&'a Path);

impl Drop for Sweeper<'_> {
    fn drop(&mut self) {
        if let Ok(Ok(Some(locator))) = Directory::open(self.0).map(|dir| Locator::read(&dir)) {
            let _ = home::clear_away(&locator);
        }
    }
}

/// Times one record after another, from `send` until its acknowledgement.
fn probe(log: &Log, ack: Ack) -> Result<Histogram<u64>> {
    let mut publisher = log.publisher().ack(ack).open()?;
    let mut latency = Histogram::new(3).expect("three digits are supported");
    let began = Instant::now();
    for _ in (0..PROBES).take_while(|&probe| probe == 0 || began.elapsed() < PROBE_TIME) {
        let sent = Instant::now();
        publisher.send(b"probe")?;
        publisher.flush()?;
        latency += sent.elapsed().as_nanos() as u64;
    }
    Ok(latency)
}
