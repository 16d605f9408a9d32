//! The public [`Broker`], and the rule that listening beyond loopback needs TLS and tokens.

use std::net::SocketAddr;

use embarcadero_client::Log;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_io::net::{HostPort, Listener, LoopbackOnlyReason};
use embarcadero_kafka::handlers::TopicDefaults;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::NoDropAfterFork;

use super::BrokerLimits;
use super::gateway::PeerGateway;
use super::kafka::KafkaListenerSettings;
use super::thread::BrokerThread;
use crate::Settings;

/// Serves a log on this host over TCP, on threads of its own, exactly as `embarcadero broker` does.
/// The broker goes on through restarts of the server. Dropping the broker stops it, once its
/// clients have their answers. Dropping it in a forked child does nothing.
///
/// See [`Log::connect`] for an example.
pub struct Broker {
    #[doc(hidden)]
    pub thread: NoDropAfterFork<BrokerThread>,
    #[doc(hidden)]
    pub addresses: Vec<SocketAddr>,
}

/// A broker that has bound its port, and does not serve yet.
pub struct BrokerWithBoundPort {
    listener: Listener,
    settings: Settings,
    kafka: Option<KafkaListenerSettings>,
}

impl BrokerWithBoundPort {
    /// Loads the certificate that the settings name, if they name one. All of a process's brokers
    /// can share the result.
    pub fn load_certificate(settings: &Settings) -> Result<Option<TlsAcceptor>> {
        let resolved = settings.resolve();
        match (&resolved.tls_cert.0, &resolved.tls_key.0) {
            (Some(certificate), Some(key)) => TlsAcceptor::new(&certificate.0, &key.0).map(Some),
            (None, None) => Ok(None),
            _ => Err(Error::invalid(
                "tls.cert and tls.key go together: set both, or neither",
            )),
        }
    }

    /// Binds `address`. Unless `is_insecure`, an address other than loopback needs TLS and tokens.
    pub fn bind(
        address: &str,
        settings: &Settings,
        tls: Option<TlsAcceptor>,
        is_insecure: bool,
    ) -> Result<Self> {
        let resolved = settings.resolve();
        let missing = match (tls.is_some(), resolved.auth_required) {
            (true, true) => None,
            (true, false) => Some("tokens (auth.required=true)"),
            (false, true) => Some("TLS (tls.cert and tls.key)"),
            (false, false) => Some("TLS (tls.cert and tls.key) and tokens (auth.required=true)"),
        };
        let missing_protection = match missing {
            Some(description) if !is_insecure => Some(LoopbackOnlyReason {
                description,
                help: "set that, or on a network that you trust pass --insecure",
            }),
            _ => None,
        };
        Ok(Self {
            listener: Listener::bind(&HostPort::parse(address)?, missing_protection, tls)?,
            settings: settings.clone(),
            kafka: None,
        })
    }

    /// Like [`bind`](Self::bind), for a broker whose clients speak Kafka's protocol.
    pub fn bind_for_kafka(
        address: &str,
        settings: &Settings,
        tls: Option<TlsAcceptor>,
        is_insecure: bool,
    ) -> Result<Self> {
        let has_tls = tls.is_some();
        let mut bound = Self::bind(address, settings, tls, is_insecure)?;
        let resolved = settings.resolve();
        let own = bound.listener.addresses()[0];
        let HostPort { host, port } = match resolved.kafka_advertise {
            Some(advertised) => advertised,
            None if own.ip().is_unspecified() => {
                let host =
                    nix::unistd::gethostname().map_err(Error::system("get the host's name"))?;
                HostPort {
                    host: host.to_string_lossy().into(),
                    port: own.port(),
                }
            }
            None => HostPort {
                port: own.port(),
                ..HostPort::parse(address)?
            },
        };
        let defaults = TopicDefaults {
            auto_create: resolved.kafka_auto_create,
            partitions: resolved.kafka_partitions.0,
        };
        bound.kafka = Some(KafkaListenerSettings {
            host,
            port,
            has_tls,
            defaults,
        });
        Ok(bound)
    }

    /// The address that Kafka's clients are told to connect to, if the broker is for those.
    pub fn advertised_to_kafka(&self) -> Option<HostPort> {
        let kafka = self.kafka.as_ref()?;
        Some(HostPort {
            host: kafka.host.clone(),
            port: kafka.port,
        })
    }

    /// Claims a lane in `log`, and starts the broker's thread. `gateway` leads to the cluster's
    /// member in this process, if there is one.
    pub fn serve(self, log: &Log, gateway: Option<PeerGateway>) -> Result<Broker> {
        let resolved = self.settings.resolve();
        let addresses = self.listener.addresses().to_vec();
        let limits = BrokerLimits {
            needs_tokens: resolved.auth_required,
            max_connections: resolved.sizes().connections as usize,
            max_subscriptions: resolved.sizes().subscriptions as usize,
            timeout: resolved.broker_timeout,
            large_frame_bytes: resolved.sizes().large_frames as usize,
            frames_per_epoch: resolved.frames_per_epoch.0,
        };
        let thread = BrokerThread::start(
            log,
            self.listener,
            limits,
            resolved.io_backend,
            gateway,
            self.kafka,
        )?;
        Ok(Broker {
            thread: NoDropAfterFork::new(thread),
            addresses,
        })
    }
}

impl Broker {
    /// Listens on `HOST:PORT`, where port 0 means any free port. The broker takes a lane, and uses
    /// the settings `tls.*`, `auth.*`, `broker.*` and `io.backend`. An address other than loopback
    /// needs TLS and tokens. The broker refuses a certificate that has expired, and reloads the
    /// certificate when its files change.
    pub fn start(log: &Log, address: &str, settings: &Settings) -> Result<Self> {
        let tls = BrokerWithBoundPort::load_certificate(settings)?;
        BrokerWithBoundPort::bind(address, settings, tls, false)?.serve(log, None)
    }

    /// The address on which the broker listens.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Fails if the broker has halted, which happens only if its thread panics.
    pub fn check(&self) -> Result<()> {
        self.thread
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.thread.check()
    }
}
