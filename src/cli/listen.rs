//! The flags `--listen` and `--kafka`, with which `serve`, `follow` and `broker` run TCP brokers.

use clap::Args;
use embarcadero_io::net::HostPort;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_server::BrokerWithBoundPort;
use embarcadero_server::broker::PeerGateway;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{Broker, Log, Result, Settings};

#[derive(Args)]
pub struct ListenFlags {
    /// Run a TCP broker on this HOST:PORT; repeat the flag for more brokers. Port 0 picks a free
    /// port
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Vec<String>,
    /// Run a broker for Kafka's clients on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub kafka: Option<String>,
    /// Allow listening on an address other than loopback without TLS and tokens
    #[arg(long)]
    pub insecure: bool,
}

pub fn parse_address(text: &str) -> Result<String, &'static str> {
    match HostPort::parse(text) {
        Ok(_) => Ok(text.into()),
        Err(_) => Err("write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400"),
    }
}

impl ListenFlags {
    pub fn is_empty(&self) -> bool {
        self.listen.is_empty() && self.kafka.is_none()
    }

    /// Binds every address, and raises the process's limit on open files for the connections.
    pub fn bind(
        &self,
        settings: &Settings,
        tls: Option<&TlsAcceptor>,
    ) -> Result<Vec<BrokerWithBoundPort>> {
        // The usual soft limit is 1,024, for the sake of programs that use `select`.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let brokers = self.listen.len() + usize::from(self.kafka.is_some());
        let sizes = settings.resolve().sizes_with_brokers(brokers);
        let settings = settings
            .clone()
            .with("broker.max_connections", &sizes.connections.to_string())?
            .with("broker.max_subscriptions", &sizes.subscriptions.to_string())?;
        let mut bound = Vec::new();
        for address in &self.listen {
            bound.push(BrokerWithBoundPort::bind(
                address,
                &settings,
                tls.cloned(),
                self.insecure,
            )?);
        }
        if let Some(address) = &self.kafka {
            bound.push(BrokerWithBoundPort::bind_for_kafka(
                address,
                &settings,
                tls.cloned(),
                self.insecure,
            )?);
        }
        Ok(bound)
    }
}

/// Starts a broker on each bound socket, and logs its addresses.
pub fn start_brokers(
    bound: Vec<BrokerWithBoundPort>,
    log: &Log,
    gateway: Option<&PeerGateway>,
) -> Result<Vec<Broker>> {
    let mut brokers = Vec::new();
    for bound in bound {
        let advertised = bound.advertised_to_kafka();
        let broker = bound.serve(log, gateway.cloned())?;
        for address in &broker.addresses {
            let backend = broker.thread.backend_name;
            match &advertised {
                Some(advertised) => tracing::info!(
                    "listening for Kafka's clients on {address} with {backend}, advertised as {advertised}"
                ),
                None => tracing::info!("listening on {address} with {backend}"),
            }
        }
        brokers.push(broker);
    }
    Ok(brokers)
}
