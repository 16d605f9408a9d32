//! The parts that `serve`, `follow` and `broker` share: brokers, the metrics exporter, notifications
//! to systemd, and signals.

use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use clap::Args;
use embarcadero_io::net::tls::Acceptor;
use embarcadero_io::signals::{ReloadSignal, StopSignal};
use embarcadero_io::{Shared, Stopwatch, cores};
use embarcadero_server::{Bound, Exporter, Host, Liveness, Node};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Directory;

use super::broker::{self, Listen};
use super::config::SettingsFlags;
use super::logging::LogFlags;
use super::supervisor::Supervisor;
use crate::{Broker, Log, Result, Settings};

#[derive(Args)]
pub struct ServiceFlags {
    #[command(flatten)]
    pub listen: Listen,
    /// Serve Prometheus metrics at /metrics, and the probes /live and /ready, on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = broker::address)]
    metrics: Option<String>,
    #[command(flatten)]
    pub settings: SettingsFlags,
    #[command(flatten)]
    pub logs: LogFlags,
}

pub struct Service {
    stop: StopSignal,
    reload: ReloadSignal,
    tls: Option<Acceptor>,
    bound: Vec<Bound>,
    brokers: Vec<Broker>,
    exporter: Option<Exporter>,
    supervisor: Supervisor,
    /// The liveness check of the server's latest start.
    liveness: Shared<Liveness>,
    /// The threads that existed before the server started its own.
    threads: Vec<nix::unistd::Pid>,
    /// Logs what has started.
    announce: Box<dyn Fn(&Node)>,
}

impl Service {
    /// Binds the sockets before the server starts, so that a bad address fails before the log is
    /// touched, and early clients wait in the kernel's queue.
    pub fn bind(
        flags: &ServiceFlags,
        settings: &Settings,
        announce: impl Fn(&Node) + 'static,
    ) -> Result<Self> {
        let mut service = Self::start(flags)?;
        service.announce = Box::new(announce);
        service.listen(&flags.listen, settings)?;
        Ok(service)
    }

    /// Installs the signal handlers and starts answering probes. Brokers need a later call to
    /// [`listen`](Self::listen).
    pub fn start(flags: &ServiceFlags) -> Result<Self> {
        let stop = StopSignal::for_service()?;
        let reload = ReloadSignal::install()?;
        let exporter = flags.metrics.as_deref().map(Exporter::start).transpose()?;
        if let Some(exporter) = &exporter {
            tracing::info!(address = %exporter.address(), "exporting /metrics, /live and /ready");
        }
        let liveness = Shared::new(Liveness::default());
        let latest = liveness.clone();
        let supervisor = Supervisor::start(move || {
            // A check can take seconds, so it is made without the lock.
            let liveness = latest.lock().clone();
            liveness.is_live()
        })?;
        Ok(Self {
            stop,
            reload,
            tls: None,
            bound: Vec::new(),
            brokers: Vec::new(),
            exporter,
            supervisor,
            liveness,
            threads: Vec::new(),
            announce: Box::new(|_| {}),
        })
    }

    /// Loads the certificate, and binds the brokers' sockets.
    pub fn listen(&mut self, listen: &Listen, settings: &Settings) -> Result<()> {
        if !listen.is_empty() {
            self.tls = Bound::acceptor(settings)?;
        }
        self.bound = listen.bind(settings, self.tls.as_ref())?;
        if let (Some(exporter), Some(tls)) = (&self.exporter, &self.tls) {
            exporter.watch_certificate(tls.clone());
        }
        self.threads = cores::threads();
        Ok(())
    }

    /// Reports that a process which has only brokers is serving `log`.
    pub fn brokers_started(&mut self, log: &Log) {
        if let Some(exporter) = &self.exporter {
            exporter.watch_broker(log.clone());
        }
        self.supervisor.ready();
    }

    pub fn listens(&self) -> bool {
        !(self.bound.is_empty() && self.brokers.is_empty())
    }

    /// Opens the log of a directory whose server may restart many times, and starts the brokers,
    /// which keep serving through those restarts.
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

    /// Keeps the other threads off the server's pinned cores. Threads that they start inherit this.
    pub fn make_way(&self, node: &Node) {
        self.threads
            .iter()
            .for_each(|&it| _ = cores::confine(it, &node.threads.spare_cores));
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
        self.exporter
            .iter()
            .for_each(|exporter| exporter.watch_node(node));
        (self.announce)(node);
        *self.liveness.lock() = Liveness::of(node);
        self.supervisor.ready();
    }

    fn is_stopping(&mut self) -> Result<bool> {
        self.brokers.iter().try_for_each(Broker::check)?;
        if self.reload.take() {
            match &self.tls {
                Some(tls) => tls.reload(),
                None => tracing::info!("ignoring SIGHUP: there is no certificate to reload"),
            }
        }
        let is_stopping = self.stop.is_raised();
        if is_stopping {
            self.supervisor.stopping();
        }
        Ok(is_stopping)
    }
}

pub fn describe_region(region: &Region) -> String {
    let (path, size, backing) = (
        region.path(),
        ByteSize(region.size()),
        region.backing().name(),
    );
    format!(
        "{path:?} ({size} of {backing}, {} lanes)",
        region.geometry().client_lanes()
    )
}
