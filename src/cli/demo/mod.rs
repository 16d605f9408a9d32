//! `demo`: a sequencer in this process, and clients and a reader in processes of their own.

mod cast;
mod input;
mod publisher;
mod reader;
mod report;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use cast::{CAST, END_CLIENT};
use clap::{Args, Subcommand};
use hdrhistogram::Histogram;
use input::Input;
use serde::de::DeserializeOwned;

use super::config::SettingsFlags;
use super::output;
use crate::sys::signals::{self, StopSignal};
use crate::{Error, Log, Result, Sequencer, Settings};

/// Shorter timers than a shared host's defaults, so that the injected faults pass quickly.
const SETTINGS: [(&str, &str); 4] = [
    ("region.lanes", "16"),
    ("retry.first_request", "2ms"),
    ("retry.resend_after", "50ms"),
    ("order4.hold", "50ms"),
];
const PROBES: u32 = 20_000;
const PROBE_TIME: Duration = Duration::from_millis(500);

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
        let sequencer = Sequencer::start(&dir, &settings)?;
        input.save(dir.path(), sequencer.log().policy().max_record as usize)?;
        report::setting(&sequencer, &input, self.file.as_deref())?;

        let mut reader = Process::start("reader", dir.path(), None)?;
        let publishers =
            (0..CAST.len()).map(|role| Process::start("publisher", dir.path(), Some(role)));
        let mut publishers = publishers.collect::<Result<Vec<_>>>()?;
        publishers.iter_mut().chain([&mut reader]).try_for_each(Process::await_ready)?;
        publishers.iter_mut().chain([&mut reader]).try_for_each(Process::cue)?;
        let sent = publishers.iter_mut().map(|it| it.report(&stop)).collect::<Result<Vec<_>>>()?;
        let (log, status) = (sequencer.log(), sequencer.log().status()?);
        log.publisher().client(END_CLIENT).open()?.send(b"")?;
        let received = reader.report(&stop)?;
        report::results(&input, &sent, &received, &status, &probe(&log)?)
    }
}

/// Times one record after another, from `send` until it is known to be ordered.
fn probe(log: &Log) -> Result<Histogram<u64>> {
    let mut publisher = log.publisher().open()?;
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

/// A part that is running. Dropping it kills it.
struct Process {
    name: &'static str,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    fn start(name: &'static str, dir: &Path, role: Option<usize>) -> Result<Self> {
        let mut child =
            Command::new(std::env::current_exe().map_err(Error::system("find this program"))?)
                .args(["demo-part", name])
                .arg(dir)
                .args(role.map(|role| role.to_string()))
                // A group of its own keeps Ctrl-C from it: the demo ends its parts itself.
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .map_err(Error::system("start a part of the demo"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { name, child, output })
    }

    fn await_ready(&mut self) -> Result<()> {
        match self.output.read_line(&mut String::new()) {
            Ok(1..) => Ok(()),
            _ => Err(self.failed()),
        }
    }

    fn cue(&mut self) -> Result<()> {
        let mut input = self.child.stdin.take().expect("it is cued once");
        input.write_all(b"\n").map_err(|_| self.failed())
    }

    fn report<T: DeserializeOwned>(&mut self, stop: &StopSignal) -> Result<T> {
        while !stop.is_raised() {
            if self.child.try_wait().map_err(|_| self.failed())?.is_some() {
                return serde_json::from_reader(&mut self.output).map_err(|_| self.failed());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Err(Error::system("finish the demo")("it was interrupted"))
    }

    fn failed(&self) -> Error {
        Error::system("finish the demo")(format!("a {} has failed", self.name))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
