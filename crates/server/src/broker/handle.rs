//! A broker inside a program, and the rule that keeps it off a network unless it is protected.

use std::net::SocketAddr;

use embarcadero_client::Log;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_io::net::{self, HostPort, MissingProtection};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::ProcessBound;

use crate::Settings;
use crate::broker::{BrokerThread, Listener};

/// Serves a log on this host over TCP, on threads of its own, exactly as `embarcadero broker` does. It
/// goes on through restarts of the server. Dropping it stops it, once its clients have their answers.
/// Dropping it in a forked child does nothing.
///
/// See [`Log::connect`] for an example.
pub struct Broker {
    #[doc(hidden)]
    pub thread: ProcessBound<BrokerThread>,
    #[doc(hidden)]
    pub addresses: Vec<SocketAddr>,
}

/// A broker that has its sockets, and has yet to serve.
pub struct BoundBroker {
    listener: Listener,
    settings: Settings,
}

impl BoundBroker {
    /// Loads the certificate that the settings name, if they name one. A process's brokers can share it.
    pub fn load_certificate(settings: &Settings) -> Result<Option<TlsAcceptor>> {
        let values = settings.resolve();
        match (&values.tls_cert.0, &values.tls_key.0) {
            (Some(certificate), Some(key)) => TlsAcceptor::new(&certificate.0, &key.0).map(Some),
            (None, None) => Ok(None),
            _ => Err(Error::invalid(
                "tls.cert and tls.key go together: set both, or neither",
            )),
        }
    }

    pub fn bind(
        address: &str,
        settings: &Settings,
        tls: Option<TlsAcceptor>,
        is_insecure: bool,
    ) -> Result<Self> {
        let values = settings.resolve();
        let lacking = match (tls.is_some(), values.auth_required) {
            (true, true) => None,
            (true, false) => Some("tokens (auth.required=true)"),
            (false, true) => Some("TLS (tls.cert and tls.key)"),
            (false, false) => Some("TLS (tls.cert and tls.key) and tokens (auth.required=true)"),
        };
        let help = "set that, or on a network that you trust pass --insecure";
        let exposure = lacking
            .filter(|_| !is_insecure)
            .map(|lacking| MissingProtection {
                description: lacking,
                help,
            });
        let listener = Listener::new(net::listen(&HostPort::parse(address)?, exposure)?, tls);
        Ok(Self {
            listener: listener.map_err(Error::system("watch sockets"))?,
            settings: settings.clone(),
        })
    }

    pub fn serve(self, log: &Log) -> Result<Broker> {
        let values = self.settings.resolve();
        let addresses = self.listener.addresses().to_vec();
        Ok(Broker {
            thread: ProcessBound::new(BrokerThread::start(
                log,
                self.listener,
                super::BrokerLimits {
                    needs_tokens: values.auth_required,
                    max_connections: values.sizes().connections as usize,
                    timeout: values.broker_timeout,
                    large_frame_bytes: values.sizes().large_frames as usize,
                    frames_per_epoch: values.frames_per_epoch.0,
                },
                values.backend,
            )?),
            addresses,
        })
    }
}

impl Broker {
    /// Listens on `HOST:PORT`, where port 0 is any that is free. It takes a lane, and uses the settings
    /// `tls.*`, `auth.*`, `broker.*` and `io.backend`. An address other than loopback needs TLS and tokens.
    /// It refuses a certificate that has expired, and reloads the certificate when its files change.
    pub fn start(log: &Log, address: &str, settings: &Settings) -> Result<Self> {
        BoundBroker::bind(
            address,
            settings,
            BoundBroker::load_certificate(settings)?,
            false,
        )?
        .serve(log)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// The failure that has halted it, if one has: its thread's panic.
    pub fn check(&self) -> Result<()> {
        self.thread
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.thread.check()
    }
}
