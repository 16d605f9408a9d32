//! What stands around a server in its process: its brokers, its exporter, its supervisor, and the signal to stop.

use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use clap::Args;
use embarcadero_shm::Region;

use super::broker::{self, Listen};
use super::config::SettingsFlags;
use super::logging::LogFlags;
use super::supervisor::Supervisor;
use crate::client::Stopwatch;
use crate::journal::Directory;
use crate::node::{Bound, Exporter, Host, Node};
use crate::sys::cores;
use crate::sys::signals::StopSignal;
use crate::{Broker, Log, Result, Settings};

#[derive(Args)]
pub struct ServiceFlags {
    #[command(flatten)]
    listen: Listen,
    /// Serve Prometheus metrics at /metrics, and a health check at /health, on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = broker::address)]
    metrics: Option<String>,
    #[command(flatten)]
    pub settings: SettingsFlags,
    #[command(flatten)]
    pub logs: LogFlags,
}

pub struct Service {
    stop: StopSignal,
    bound: Vec<Bound>,
    brokers: Vec<Broker>,
    exporter: Option<Exporter>,
    supervisor: Option<Supervisor>,
    /// Those that were there before the server's own.
    threads: Vec<nix::unistd::Pid>,
    /// Logs what has started.
    announce: Box<dyn Fn(&Node)>,
    rounds: u64,
}

impl Service {
    /// Takes the sockets first, so that a mistake costs no log, and early clients wait in the kernel's queue.
    pub fn bind(
        flags: &ServiceFlags,
        settings: &Settings,
        announce: impl Fn(&Node) + 'static,
    ) -> Result<Self> {
        let (stop, bound) = (StopSignal::install()?, flags.listen.bind(settings)?);
        let exporter = flags.metrics.as_deref().map(Exporter::start).transpose()?;
        exporter.iter().for_each(
            |it| tracing::info!(address = %it.address(), "exporting /metrics and /health"),
        );
        let (threads, announce) = (cores::threads(), Box::new(announce));
        Ok(Self {
            stop,
            bound,
            brokers: Vec::new(),
            exporter,
            supervisor: None,
            threads,
            announce,
            rounds: 0,
        })
    }

    pub fn listens(&self) -> bool {
        !(self.bound.is_empty() && self.brokers.is_empty())
    }

    /// The log of a directory whose server may start many times, and which its brokers serve throughout.
    pub fn open(&mut self, dir: &Path, settings: &Settings) -> Result<Log> {
        let directory = Directory::create(dir, settings.values().mode.0)?;
        drop(directory.lock()?);
        let log = Log::on(Arc::new(directory), Stopwatch::real());
        self.start_brokers(&log)?;
        self.threads = cores::threads();
        Ok(log)
    }

    pub fn start_brokers(&mut self, log: &Log) -> Result<()> {
        self.brokers = broker::start_all(std::mem::take(&mut self.bound), log)?;
        Ok(())
    }

    /// Keeps the threads that are not the server's off its pinned cores, as are those that they start.
    pub fn make_way(&self, node: &Node) {
        self.threads.iter().for_each(|&it| _ = cores::confine(it, &node.threads.spare_cores));
    }

    /// Says whether it is to stop. The supervisor's watchdog is fed while `heartbeat` moves.
    pub fn tend(&mut self, heartbeat: impl FnOnce() -> u64) -> Result<bool> {
        self.brokers.iter().try_for_each(Broker::check)?;
        self.supervisor.iter_mut().zip([heartbeat]).for_each(|(it, heartbeat)| it.vouch(heartbeat));
        let is_stopping = self.stop.is_raised();
        self.supervisor.take_if(|_| is_stopping).into_iter().for_each(Supervisor::stopping);
        Ok(is_stopping)
    }

    /// The brokers stop last, so that they pass on the server's final verdicts.
    pub fn end(self, result: Result<()>) -> Result<()> {
        result.and(self.brokers.iter().try_for_each(Broker::check))?;
        drop(self);
        tracing::info!("stopped");
        Ok(())
    }
}

impl Host for Service {
    fn started(&mut self, node: &Node) {
        self.make_way(node);
        self.exporter.iter().for_each(|exporter| exporter.watch_node(node));
        (self.announce)(node);
        self.supervisor.get_or_insert_with(Supervisor::ready);
    }

    fn is_stopping(&mut self) -> Result<bool> {
        self.rounds += 1;
        let rounds = self.rounds;
        self.tend(|| rounds)
    }
}

pub fn describe_region(region: &Region) -> String {
    let (path, size, backing) = (region.path(), ByteSize(region.size()), region.backing().name());
    format!("{path:?} ({size} of {backing}, {} lanes)", region.geometry().client_lanes())
}
