//! The parts that `serve`, `follow` and `broker` share: brokers, the metrics exporter,
//! notifications to systemd, and signals.

use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use clap::Args;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_io::signals::{ReloadSignal, StopSignal};
use embarcadero_io::{MonotonicClock, SharedMutex, cores};
use embarcadero_server::broker::PeerGateway;
use embarcadero_server::{
    BrokerWithBoundPort, LifecycleHooks, LivenessProbe, MetricsExporter, RunningServer,
};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Directory;

use super::config::SettingsFlags;
use super::listen::{self, ListenFlags};
use super::logging::LoggingFlags;
use super::systemd::SystemdNotifier;
use crate::{Broker, Log, Result, Settings};

#[derive(Args)]
pub struct ServerProcessFlags {
    #[command(flatten)]
    pub listen: ListenFlags,
    /// Serve Prometheus metrics at /metrics, and the probes /live and /ready, on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = listen::parse_address)]
    metrics: Option<String>,
    #[command(flatten)]
    pub settings: SettingsFlags,
    #[command(flatten)]
    pub logging: LoggingFlags,
}

/// Everything in a long-running process that outlives a restart of its server.
pub struct ServerProcess {
    stop: StopSignal,
    reload: ReloadSignal,
    tls: Option<TlsAcceptor>,
    /// The sockets whose brokers have not started yet.
    bound: Vec<BrokerWithBoundPort>,
    brokers: Vec<Broker>,
    /// Set before the brokers start, in the process of a cluster's member.
    pub gateway: Option<PeerGateway>,
    exporter: Option<MetricsExporter>,
    systemd: SystemdNotifier,
    /// The liveness check of the server's latest start.
    liveness: SharedMutex<LivenessProbe>,
    /// The threads that existed before the server started its own.
    other_threads: Vec<nix::unistd::Pid>,
    /// Logs what has started.
    announce: Box<dyn Fn(&RunningServer)>,
}

impl ServerProcess {
    /// Binds the sockets before the server starts, so that a bad address fails before the log is
    /// touched, and early clients wait in the kernel's queue.
    pub fn bind(
        flags: &ServerProcessFlags,
        settings: &Settings,
        announce: impl Fn(&RunningServer) + 'static,
    ) -> Result<Self> {
        let mut service = Self::start(flags)?;
        service.announce = Box::new(announce);
        service.listen(&flags.listen, settings)?;
        Ok(service)
    }

    /// Installs the signal handlers and starts answering probes. Brokers need a later call to
    /// [`listen`](Self::listen).
    pub fn start(flags: &ServerProcessFlags) -> Result<Self> {
        let stop = StopSignal::for_service()?;
        let reload = ReloadSignal::install()?;
        let exporter = flags
            .metrics
            .as_deref()
            .map(MetricsExporter::start)
            .transpose()?;
        if let Some(exporter) = &exporter {
            tracing::info!(address = %exporter.address(), "exporting /metrics, /live and /ready");
        }
        let liveness = SharedMutex::new(LivenessProbe::default());
        let latest = liveness.clone();
        let systemd = SystemdNotifier::start(move || {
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
            gateway: None,
            exporter,
            systemd,
            liveness,
            other_threads: Vec::new(),
            announce: Box::new(|_| {}),
        })
    }

    /// Loads the certificate, and binds the brokers' sockets.
    pub fn listen(&mut self, listen: &ListenFlags, settings: &Settings) -> Result<()> {
        if !listen.is_empty() {
            self.tls = BrokerWithBoundPort::load_certificate(settings)?;
        }
        self.bound = listen.bind(settings, self.tls.as_ref())?;
        if let (Some(exporter), Some(tls)) = (&self.exporter, &self.tls) {
            exporter.watch_certificate(tls.clone());
        }
        self.other_threads = cores::thread_ids();
        Ok(())
    }

    /// Reports that a process which has only brokers is serving `log`.
    pub fn brokers_started(&mut self, log: &Log) {
        if let Some(exporter) = &self.exporter {
            exporter.watch_broker(log.clone());
        }
        self.systemd.ready();
    }

    /// Opens the log of a directory whose server may restart many times, and starts the brokers,
    /// which keep serving through those restarts.
    pub fn open(&mut self, dir: &Path, settings: &Settings) -> Result<Log> {
        let directory = Directory::create(dir, settings.resolve().file_mode.0)?;
        // Fail before any broker starts if another server has the directory.
        drop(directory.lock()?);
        let log = Log::on_disk(Arc::new(directory), MonotonicClock::real());
        self.start_brokers(&log)?;
        self.other_threads = cores::thread_ids();
        Ok(log)
    }

    pub fn start_brokers(&mut self, log: &Log) -> Result<()> {
        self.brokers =
            listen::start_brokers(std::mem::take(&mut self.bound), log, self.gateway.as_ref())?;
        if let Some(exporter) = &self.exporter {
            exporter.watch_listeners(&self.brokers);
        }
        Ok(())
    }

    /// Keeps the other threads off the server's pinned cores. Threads that they start inherit this.
    fn avoid_pinned_cores(&self, server: &RunningServer) {
        for &thread in &self.other_threads {
            let _ = cores::set_affinity(thread, server.spare_cores);
        }
    }

    /// Fails if a broker's thread has failed.
    fn check_brokers(&self) -> Result<()> {
        for broker in &self.brokers {
            broker.check()?;
        }
        Ok(())
    }

    /// Stops the brokers, once the server has ended with `result`. They stop last, so that they
    /// pass on the server's final verdicts.
    pub fn shut_down(self, result: Result<()>) -> Result<()> {
        result?;
        self.check_brokers()?;
        drop(self);
        tracing::info!("stopped");
        Ok(())
    }
}

impl LifecycleHooks for ServerProcess {
    fn started(&mut self, server: &RunningServer) -> Result<()> {
        self.avoid_pinned_cores(server);
        // A lone server's brokers start only now. Other roles have started theirs in `open`.
        if !self.bound.is_empty() {
            self.start_brokers(server.log)?;
        }
        if let Some(exporter) = &self.exporter {
            exporter.watch_server(server);
        }
        (self.announce)(server);
        *self.liveness.lock() = LivenessProbe::of(server);
        self.systemd.ready();
        Ok(())
    }

    fn should_stop(&mut self) -> Result<bool> {
        self.check_brokers()?;
        if self.reload.take() {
            match &self.tls {
                Some(tls) => tls.request_reload(),
                None => tracing::info!("ignoring SIGHUP: there is no certificate to reload"),
            }
        }
        let is_stopping = self.stop.is_raised();
        if is_stopping {
            self.systemd.stopping();
        }
        Ok(is_stopping)
    }
}

pub fn describe_region(region: &Region) -> String {
    let path = region.path();
    let size = ByteSize(region.size());
    let backing = region.backing().name();
    format!(
        "{path:?} ({size} of {backing}, {} lanes)",
        region.geometry().client_lanes()
    )
}
