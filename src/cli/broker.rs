//! `broker`: serves a log over TCP from a separate process.

use std::time::Duration;

use clap::Args;
use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_io::net::HostPort;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_server::{BoundBroker, LifecycleHooks};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::service::{ServiceFlags, ServiceProcess};
use super::{DataDirFlag, exit_with_usage_error};
use crate::{ErrorCode, Log, Result, Settings};

#[derive(Args)]
pub struct ListenFlags {
    /// Serve TCP on this HOST:PORT, with a broker for each; port 0 is any that is free
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Vec<String>,
    /// Allow an address other than loopback without TLS and tokens
    #[arg(long)]
    pub insecure: bool,
}

pub fn parse_address(text: &str) -> Result<String, &'static str> {
    HostPort::parse(text)
        .map(|_| text.into())
        .map_err(|_| "write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")
}

impl ListenFlags {
    pub fn is_empty(&self) -> bool {
        self.listen.is_empty()
    }

    pub fn bind(&self, settings: &Settings, tls: Option<&TlsAcceptor>) -> Result<Vec<BoundBroker>> {
        // The usual soft limit is 1,024, for the sake of programs that use `select`.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let connections = settings
            .resolve()
            .sizes_with_brokers(self.listen.len())
            .connections;
        let settings = settings
            .clone()
            .with("broker.max_connections", &connections.to_string())?;
        self.listen
            .iter()
            .map(|address| BoundBroker::bind(address, &settings, tls.cloned(), self.insecure))
            .collect()
    }
}

pub fn start_all(bound: Vec<BoundBroker>, log: &Log) -> Result<Vec<crate::Broker>> {
    let announce = |broker: &crate::Broker| {
        broker.addresses.iter().for_each(|address| {
            tracing::info!("listening on {address} with {}", broker.thread.backend_name)
        });
    };
    bound
        .into_iter()
        .map(|bound| bound.serve(log).inspect(announce))
        .collect()
}

#[derive(Args)]
#[command(
    after_help = "It starts from its server's settings, and waits for a server if there is none.\n\n\
    Example:\n  embarcadero broker --dir /tmp/log --listen 127.0.0.1:7401"
)]
pub struct BrokerArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    #[command(flatten)]
    service: ServiceFlags,
}

impl BrokerArgs {
    pub fn run(self) -> Result<()> {
        self.service.logging.run_with_logging(|| self.serve())
    }

    fn serve(&self) -> Result<()> {
        let flags = &self.service;
        if flags.listen.is_empty() {
            exit_with_usage_error("say where to listen with --listen HOST:PORT");
        }
        flags.settings.apply_to(Settings::default())?;
        let mut service = ServiceProcess::start(flags)?;
        let Some((log, inherited)) = self.wait_for_server(&mut service)? else {
            return Ok(());
        };
        service.listen(&flags.listen, &flags.settings.apply_to(inherited)?)?;
        service.start_brokers(&log)?;
        service.brokers_started(&log);
        tracing::info!("serving {:?}", self.directory.path());
        while !service.should_stop()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        service.shut_down(Ok(()))
    }

    /// Returns the log and its server's settings, or `None` if a stop signal comes first.
    fn wait_for_server(&self, service: &mut ServiceProcess) -> Result<Option<(Log, Settings)>> {
        let dir = self.directory.path();
        let mut has_said_so = false;
        while !service.should_stop()? {
            match Log::attach(dir)
                .and_then(|log| Ok((Settings::from_server_output(&log.settings()?), log)))
            {
                Err(error) if error.code() == ErrorCode::NoServer => {
                    if !std::mem::replace(&mut has_said_so, true) {
                        let note = if dir.exists() {
                            ""
                        } else {
                            ", which does not exist yet"
                        };
                        tracing::info!("waiting for a server of {dir:?}{note}");
                    }
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
                }
                found => return found.map(|(settings, log)| Some((log, settings))),
            }
        }
        Ok(None)
    }
}
