//! `demo`: runs clients, brokers, a reader and a sequencer, each in a child process. Under load it
//! kills a broker and then the sequencer. The replacement sequencer runs in this process. Last, it
//! kills the leader of a cluster.

mod clients;
mod cluster;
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
use embarcadero_server::{SequencerTopology, region_lifecycle};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Directory;
use hdrhistogram::Histogram;
use input::DemoInput;
use process::DemoChildProcess;
use report::{DemoLatencyReport, SequencerCrashReport};

use super::config::SettingsFlags;
use super::output;
use super::serve::ServeCommandArgs;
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
/// A latency measurement ends after this many records, or after `PROBE_TIME`.
const PROBES: u32 = 20_000;
const PROBE_TIME: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero demo /var/lib/dpkg/status")]
pub struct DemoCommandArgs {
    /// A text file whose lines each client publishes; `-` is standard input [default: generated
    /// orders]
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
    Member(Box<ServeCommandArgs>),
    Publisher {
        dir: PathBuf,
        brokers: String,
        /// The client's index in `CLIENTS`.
        client: usize,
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
        let settings = |dir: &Path| Settings::default().with_file(dir.join(SETTINGS_FILE));
        let wait_for_go = || report_ready_and_wait("ready");
        match self {
            Self::Broker { dir } => {
                let broker = Broker::start(&Log::attach(&dir)?, "127.0.0.1:0", &settings(&dir)?)?;
                report_ready_and_wait(&broker.address().to_string())
            }
            Self::Member(serve) => serve.run(),
            Self::Publisher {
                dir,
                brokers,
                client,
            } => {
                let log = Log::connect(brokers)?;
                let input = DemoInput::load(&dir)?;
                output::print_json(&publisher::run(&log, &input, client, wait_for_go)?)
            }
            Self::Sequencer { dir } => {
                let _sequencer = Sequencer::start(&dir, &settings(&dir)?)?;
                wait_for_go()
            }
            Self::Reader { dir, brokers } => {
                let log = Log::connect(brokers)?;
                let input = DemoInput::load(&dir)?;
                output::print_json(&reader::run(&log, &input, wait_for_go)?)
            }
        }
    }
}

/// Prints `line` to tell the parent that this child is ready, and waits for the go-ahead. A broker
/// or a sequencer never gets one, and serves until it is killed.
fn report_ready_and_wait(line: &str) -> Result<()> {
    output::print(line)?;
    std::io::stdin()
        .read_line(&mut String::new())
        .map_err(Error::system("read from the demo's main process"))?;
    Ok(())
}

impl DemoCommandArgs {
    pub fn run(self) -> Result<()> {
        let mut defaults = Settings::default();
        for (key, value) in SETTINGS {
            defaults = defaults.with(key, value)?;
        }
        let (settings, input_size) = sizing::fit_to_memory(self.settings.apply_to(defaults)?)?;
        let input = match &self.file {
            Some(file) => {
                DemoInput::read(file, settings.resolve().max_batch.0 as usize, input_size)?
            }
            None => DemoInput::generate_orders(input_size),
        };
        // From here on there is something to clean up. Everything is dropped in reverse order.
        let stop = StopSignal::for_command()?;
        self.run_lone_server(&settings, &input, &stop)?;
        if !settings.resolve().journal_enabled {
            return Ok(());
        }
        report::print_cluster(&cluster::run(&input, &stop)?)
    }

    fn run_lone_server(
        &self,
        settings: &Settings,
        input: &DemoInput,
        stop: &StopSignal,
    ) -> Result<()> {
        let dir = temporary_directory()?;
        let topology = SequencerTopology::plan(&settings.resolve(), &cores::allowed())?;
        let _region_cleanup = RegionCleanupGuard(dir.path());
        std::fs::write(dir.path().join(SETTINGS_FILE), settings.to_string())
            .map_err(Error::file("write to", dir.path()))?;
        let mut first_sequencer = DemoChildProcess::start("sequencer", dir.path(), &[])?;
        first_sequencer.wait_until_ready()?;
        let log = Log::attach(&dir)?;
        let region = log.local()?.region()?;
        let policy = log.policy()?;
        input.save(dir.path(), policy.max_record as usize)?;
        report::print_setup(&region, &topology, input, self.file.as_deref())?;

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
        let surviving = addresses[..BROKERS - 1].join(",");
        let mut reader = DemoChildProcess::start("reader", dir.path(), &[&surviving])?;
        let mut publishers = Vec::new();
        for client in 0..CLIENTS.len() {
            let arguments = [all.as_str(), &client.to_string()];
            publishers.push(DemoChildProcess::start(
                "publisher",
                dir.path(),
                &arguments,
            )?);
        }
        for child in publishers.iter_mut().chain([&mut reader]) {
            child.wait_until_ready()?;
        }
        for child in publishers.iter_mut().chain([&mut reader]) {
            child.send_go()?;
        }

        // Kill a broker after a sixth of the batches, and the sequencer after a third.
        let third = (input.batches().len() * CLIENTS.len() / 3) as u64;
        let mut wait_for_batches = |count| {
            while region.active_slot().total_counters()[Counter::Batches] < count
                && !stop.is_raised()
                && !publishers.iter_mut().all(DemoChildProcess::has_exited)
            {
                std::thread::sleep(Duration::from_micros(200));
            }
        };
        wait_for_batches(third / 2);
        drop(brokers.pop());
        let (crash, _second_sequencer) = if policy.has_journal {
            wait_for_batches(third);
            let (crash, sequencer) =
                kill_and_restart_sequencer(first_sequencer, &region, dir.path(), settings)?;
            (Some(crash), Some(sequencer))
        } else {
            (None, None)
        };

        let mut sent = Vec::new();
        for publisher in &mut publishers {
            sent.push(publisher.wait_for_report(stop)?);
        }
        // The second sequencer has counted from zero, so add the first one's counts.
        let mut counters = log.status()?.counters;
        if let Some(crash) = &crash {
            for (total, count) in counters.0.iter_mut().zip(&crash.counters.0) {
                *total += count;
            }
        }
        log.publisher().client(END_CLIENT).open()?.send(b"")?;
        let received = reader.wait_for_report(stop)?;

        let remote = Log::connect(&addresses[0])?;
        let mut acks = vec![(Ack::Ordered, "ordered")];
        if policy.has_journal {
            acks.push((Ack::Durable, "on disk"));
        }
        let mut latencies = Vec::new();
        for (ack, goal) in acks {
            for (log, transport) in [(&log, "shared memory"), (&remote, "TCP")] {
                latencies.push(DemoLatencyReport {
                    goal,
                    transport,
                    nanoseconds: measure_latency(log, ack)?,
                });
            }
        }
        report::print_results(
            input,
            &sent,
            &received,
            &counters,
            crash.as_ref(),
            &latencies,
        )
    }
}

fn temporary_directory() -> Result<tempfile::TempDir> {
    tempfile::TempDir::with_prefix("embarcadero-demo-")
        .map_err(Error::system("create a temporary directory"))
}

/// Kills the sequencer's process, and starts a replacement in this process.
fn kill_and_restart_sequencer(
    process: DemoChildProcess,
    region: &Region,
    dir: &Path,
    settings: &Settings,
) -> Result<(SequencerCrashReport, Sequencer)> {
    drop(process);
    let slot = region.active_slot();
    let killed_at = Instant::now();
    let committed = slot.committed();
    let durable = slot.durable();
    let counters = slot.total_counters();
    let sequencer = Sequencer::start(dir, settings)?;
    let crash = SequencerCrashReport {
        committed,
        durable,
        counters,
        outage: killed_at.elapsed(),
    };
    Ok((crash, sequencer))
}

/// Removes the region of a sequencer that was killed and not replaced.
struct RegionCleanupGuard<'a>(&'a Path);

impl Drop for RegionCleanupGuard<'_> {
    fn drop(&mut self) {
        if let Ok(dir) = Directory::open(self.0)
            && let Ok(Some(region_file)) = RegionLocatorFile::read(&dir)
        {
            let _ = region_lifecycle::remove_previous_region(&region_file);
        }
    }
}

/// Times one record after another, from `send` until its acknowledgement.
fn measure_latency(log: &Log, ack: Ack) -> Result<Histogram<u64>> {
    let mut publisher = log.publisher().ack(ack).open()?;
    let mut latency = Histogram::new(3).expect("three digits are supported");
    let began = Instant::now();
    for _ in 0..PROBES {
        let sent = Instant::now();
        publisher.send(b"probe")?;
        publisher.flush()?;
        latency += sent.elapsed().as_nanos() as u64;
        if began.elapsed() >= PROBE_TIME {
            break;
        }
    }
    Ok(latency)
}
