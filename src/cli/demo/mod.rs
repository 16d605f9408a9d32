//! `demo`: runs clients, brokers, a reader and a sequencer, each in a child process. Under load it
//! kills a broker and then the sequencer. The replacement sequencer runs in this process.

mod clients;
mod input;
mod process;
mod publisher;
mod reader;
mod report;
mod sizing;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use clients::{BROKERS, CLIENTS, END_CLIENT};
use embarcadero_io::cores;
use embarcadero_io::signals::{self, StopSignal};
use embarcadero_protocol::Counter;
use embarcadero_server::{Topology, region_lifecycle};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::Directory;
use hdrhistogram::Histogram;
use input::DemoInput;
use process::DemoChildProcess;
use report::SequencerCrashReport;

use super::config::SettingsFlags;
use super::output;
use crate::{Ack, Broker, Error, Log, Result, Sequencer, Settings};

const SETTINGS_FILE: &str = "demo.toml";
/// Timers that are shorter than a shared host's defaults, so that the injected faults pass quickly.
/// On a busy host the short hold declares many gaps, so the ban thresholds are raised to keep the
/// Order 4 client from being banned.
const SETTINGS: [(&str, &str); 6] = [
    ("region.lanes", "16"),
    ("retry.first_request", "5ms"),
    ("retry.resend_after", "50ms"),
    ("order4.hold", "100ms"),
    ("order4.ban_gaps", "1000000"),
    ("order4.ban_batches", "1000000"),
];
const PROBES: u32 = 20_000;
const PROBE_TIME: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero demo /var/lib/dpkg/status")]
pub struct DemoArgs {
    /// Text whose lines each client publishes; `-` is standard input [default: a generated order flow]
    file: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
}

/// The hidden subcommand that runs one of the demo's child processes.
#[derive(Subcommand)]
pub enum DemoChildCommand {
    Broker {
        dir: PathBuf,
    },
    Publisher {
        dir: PathBuf,
        brokers: String,
        role: usize,
    },
    Reader {
        dir: PathBuf,
        brokers: String,
    },
    Sequencer {
        dir: PathBuf,
    },
}

impl DemoChildCommand {
    pub fn run(self) -> Result<()> {
        signals::die_with_parent()?;
        // Prints a line to tell the parent that this child is ready, and waits for the go-ahead.
        let cue = |news: &str| {
            output::print(news)?;
            std::io::stdin()
                .read_line(&mut String::new())
                .map(drop)
                .map_err(Error::system("hear from the demo"))
        };
        let settings = |dir: &Path| Settings::default().with_file(dir.join(SETTINGS_FILE));
        match self {
            Self::Broker { dir } => {
                let broker = Broker::start(&Log::attach(&dir)?, "127.0.0.1:0", &settings(&dir)?)?;
                cue(&broker.address().to_string())
            }
            Self::Publisher { dir, brokers, role } => {
                let log = Log::connect(brokers)?;
                let input = DemoInput::load(&dir)?;
                output::print_json(&publisher::run(&log, &input, role, || cue("ready"))?)
            }
            Self::Sequencer { dir } => {
                let _sequencer = Sequencer::start(&dir, &settings(&dir)?)?;
                cue("ready")
            }
            Self::Reader { dir, brokers } => {
                let log = Log::connect(brokers)?;
                let input = DemoInput::load(&dir)?;
                output::print_json(&reader::run(&log, &input, || cue("ready"))?)
            }
        }
    }
}

impl DemoArgs {
    pub fn run(self) -> Result<()> {
        let defaults = SETTINGS
            .iter()
            .try_fold(Settings::default(), |it, (key, value)| it.with(key, value))?;
        let (settings, input_size) = sizing::fit_to_memory(self.settings.apply_to(defaults)?)?;
        let input = match &self.file {
            Some(file) => {
                DemoInput::read(file, settings.resolve().max_batch.0 as usize, input_size)?
            }
            None => DemoInput::generate_orders(input_size),
        };
        // From here on there is something to clean up. Everything is dropped in reverse order.
        let stop = StopSignal::for_command()?;
        let dir = tempfile::Builder::new()
            .prefix("embarcadero-demo-")
            .tempdir();
        let dir = dir.map_err(Error::system("create a temporary directory"))?;
        let topology = Topology::plan(&settings.resolve(), &cores::allowed())?;
        let _sweeper = RegionCleanupGuard(dir.path());
        std::fs::write(dir.path().join(SETTINGS_FILE), settings.to_string())
            .map_err(Error::file("write to", dir.path()))?;
        let mut doomed = DemoChildProcess::start("sequencer", dir.path(), &[])?;
        doomed.wait_until_ready()?;
        let log = Log::attach(&dir)?;
        let region = log.local()?.region()?;
        let policy = log.policy()?;
        input.save(dir.path(), policy.max_record as usize)?;
        report::print_setup(&region, &topology, &input, self.file.as_deref())?;

        let mut brokers = (0..BROKERS)
            .map(|_| DemoChildProcess::start("broker", dir.path(), &[]))
            .collect::<Result<Vec<_>>>()?;
        let addresses = brokers
            .iter_mut()
            .map(DemoChildProcess::wait_until_ready)
            .collect::<Result<Vec<_>>>()?;
        // The reader uses only the brokers that are not killed. It then never reconnects, so it
        // sees every session open and knows the session's client name.
        let all = addresses.join(",");
        let lasting = addresses[..BROKERS - 1].join(",");
        let mut reader = DemoChildProcess::start("reader", dir.path(), &[&lasting])?;
        let publishers = (0..CLIENTS.len()).map(|role| {
            DemoChildProcess::start("publisher", dir.path(), &[&all, &role.to_string()])
        });
        let mut publishers = publishers.collect::<Result<Vec<_>>>()?;
        publishers
            .iter_mut()
            .chain([&mut reader])
            .try_for_each(|part| part.wait_until_ready().map(drop))?;
        publishers
            .iter_mut()
            .chain([&mut reader])
            .try_for_each(DemoChildProcess::send_go)?;
        let third = (input.batches().len() * CLIENTS.len() / 3) as u64;
        let mut await_batches = |count| {
            while region.active_slot().total_counters()[Counter::Batches] < count
                && !stop.is_raised()
                && !publishers.iter_mut().all(DemoChildProcess::has_exited)
            {
                std::thread::sleep(Duration::from_micros(200));
            }
        };
        await_batches(third / 2);
        brokers.pop();
        let (crash, _sequencer) = if policy.has_journal {
            await_batches(third);
            let (crash, sequencer) =
                kill_and_restart_sequencer(doomed, &region, dir.path(), &settings)?;
            (Some(crash), Some(sequencer))
        } else {
            (None, None)
        };
        let sent = publishers
            .iter_mut()
            .map(|it| it.wait_for_report(&stop))
            .collect::<Result<Vec<_>>>()?;
        let mut counters = log.status()?.counters;
        crash
            .iter()
            .flat_map(|crash| crash.counters.0.iter().enumerate())
            .for_each(|(index, count)| counters.0[index] += count);
        log.publisher().client(END_CLIENT).open()?.send(b"")?;
        let received = reader.wait_for_report(&stop)?;

        let remote = Log::connect(&addresses[0])?;
        let mut latencies = Vec::new();
        for (ack, goal) in [(Ack::Ordered, "ordered"), (Ack::Durable, "on disk")]
            .into_iter()
            .take(1 + usize::from(policy.has_journal))
        {
            for (log, way) in [(&log, "shared memory"), (&remote, "TCP")] {
                latencies.push((format!("{goal}, through {way}"), measure_latency(log, ack)?));
            }
        }
        report::print_results(
            &input,
            &sent,
            &received,
            &counters,
            crash.as_ref(),
            &latencies,
        )
    }
}

/// Kills the sequencer's process, and starts a replacement in this process.
fn kill_and_restart_sequencer(
    doomed: DemoChildProcess,
    region: &Region,
    dir: &Path,
    settings: &Settings,
) -> Result<(SequencerCrashReport, Sequencer)> {
    drop(doomed);
    let seat = region.active_slot();
    let since = Instant::now();
    let committed = seat.committed();
    let durable = seat.durable();
    let counters = seat.total_counters();
    let sequencer = Sequencer::start(dir, settings)?;
    Ok((
        SequencerCrashReport {
            committed,
            durable,
            counters,
            outage: since.elapsed(),
        },
        sequencer,
    ))
}

/// Removes the region of a sequencer that was killed and not replaced.
struct RegionCleanupGuard<'a>(&'a Path);

impl Drop for RegionCleanupGuard<'_> {
    fn drop(&mut self) {
        if let Ok(Ok(Some(locator))) = Directory::open(self.0).map(|dir| RegionFile::read(&dir)) {
            let _ = region_lifecycle::remove_previous_region(&locator);
        }
    }
}

/// Times one record after another, from `send` until its acknowledgement.
fn measure_latency(log: &Log, ack: Ack) -> Result<Histogram<u64>> {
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
