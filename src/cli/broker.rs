//! `broker`: serves a log over TCP from a separate process.

use std::time::Duration;

use clap::Args;
use embarcadero_io::CHECK_EVERY;
use embarcadero_io::net::Address;
use embarcadero_io::net::tls::Acceptor;
use embarcadero_server::{Bound, Host};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::service::{Service, ServiceFlags};
use super::{Directory, wrong_usage};
use crate::{ErrorCode, Log, Result, Settings};

#[derive(Args)]
pub struct Listen {
    /// Serve TCP on this HOST:PORT, with a broker for each; port 0 is any that is free
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Vec<String>,
    /// Allow an address other than loopback without TLS and tokens
    #[arg(long)]
    pub insecure: bool,
}

pub fn address(text: &str) -> Result<String, &'static str> {
    Address::parse(text)
        .map(|_| text.into())
        .map_err(|_| "write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")
}

impl Listen {
    pub fn is_empty(&self) -> bool {
        self.listen.is_empty()
    }

    pub fn bind(&self, settings: &Settings, tls: Option<&Acceptor>) -> Result<Vec<Bound>> {
        // The usual soft limit is 1,024, for the sake of programs that use `select`.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let connections = settings
            .values()
            .sizes_with_brokers(self.listen.len())
            .connections;
        let settings = settings
            .clone()
            .with("broker.max_connections", &connections.to_string())?;
        self.listen
            .iter()
            .map(|address| Bound::new(address, &settings, tls.cloned(), self.insecure))
            .collect()
    }
}

pub fn start_all(bound: Vec<Bound>, log: &Log) -> Result<Vec<crate::Broker>> {
    let announce = |broker: &crate::Broker| {
        broker.addresses.iter().for_each(|address| {
            tracing::info!("listening on {address} with {}", broker.worker.backend)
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
pub struct Broker {
    #[command(flatten)]
    directory: Directory,
    #[command(flatten)]
    service: ServiceFlags,
}

impl Broker {
    pub fn run(self) -> Result<()> {
        self.service.logs.around(|| self.serve())
    }

    fn serve(&self) -> Result<()> {
        let flags = &self.service;
        if flags.listen.is_empty() {
            wrong_usage("say where to listen with --listen HOST:PORT");
        }
        flags.settings.over(Settings::default())?;
        let mut service = Service::start(flags)?;
        let Some((log, inherited)) = self.await_server(&mut service)? else {
            return Ok(());
        };
        service.listen(&flags.listen, &flags.settings.over(inherited)?)?;
        service.start_brokers(&log)?;
        service.brokers_started(&log);
        tracing::info!("serving {:?}", self.directory.path());
        while !service.is_stopping()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        service.end(Ok(()))
    }

    /// Returns the log and its server's settings, or `None` if a stop signal comes first.
    fn await_server(&self, service: &mut Service) -> Result<Option<(Log, Settings)>> {
        let (dir, mut has_said_so) = (self.directory.path(), false);
        while !service.is_stopping()? {
            match Log::attach(dir).and_then(|log| Ok((Settings::of_server(&log.settings()?), log)))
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
                    std::thread::sleep(CHECK_EVERY);
                }
                found => return found.map(|(settings, log)| Some((log, settings))),
            }
        }
        Ok(None)
    }
}
