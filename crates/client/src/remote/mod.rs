//! Reaching a log over TCP: the addresses and credentials of its brokers, and the state that all
//! connections of one `Log` share.

mod admin_client;
mod broker_pool;
mod expected_log;
mod multiplexer;
mod requests;
mod shared_connection;
mod silence;
mod subscription;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "tls")]
use embarcadero_io::net::committee_key::CommitteeTlsKey;
use embarcadero_io::net::{BrokerNetwork, HostPort, LoopbackOnlyNetwork, Socket, TcpNetwork};
use embarcadero_io::{DEFAULT_TIMEOUT, MonotonicClock};
use embarcadero_protocol::{Error, Result, ServerPolicyForClients, StoredToken};
use embarcadero_shm::fork::ForkSafeMutex;
use embarcadero_storage::history::inherited_entries::IncarnationHistoryCache;
#[cfg(feature = "shm")]
use {
    embarcadero_io::net::UnixNetwork,
    embarcadero_storage::local_log::{LocalLog, admin_socket},
};

pub use self::admin_client::RemoteAdminClient;
pub use self::broker_pool::{BrokerConnectPolicy, BrokerPool, BrokerPoolEvent};
use self::expected_log::ExpectedLogId;
pub(crate) use self::shared_connection::SharedConnection;
pub(crate) use self::subscription::RemoteSubscription;

/// The most brokers that a client can use. A publisher keeps one bit of a `u64` for each broker.
pub const MAX_BROKERS: usize = 64;

/// Which brokers to [connect](crate::Log::connect) to, and how. A string of addresses converts into
/// this type.
///
/// ```
/// let brokers = embarcadero::Brokers::new("log-1.example.com:7400,log-2.example.com:7400")
///     .token("emb_…")
///     .tls_ca("/etc/embarcadero/ca.pem");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Brokers {
    addresses: String,
    token: Option<String>,
    tls_ca: Option<PathBuf>,
    is_insecure: bool,
    timeout: Duration,
}

impl Brokers {
    /// Takes up to 64 brokers of one log, each as `HOST:PORT`, with commas between them.
    pub fn new(addresses: impl Into<String>) -> Self {
        Self {
            addresses: addresses.into(),
            token: None,
            tls_ca: None,
            is_insecure: false,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Sets the secret to authenticate with, from [`Log::create_token`](crate::Log::create_token).
    /// Without TLS the secret is sent only to loopback addresses, unless the brokers are marked
    /// [`insecure`](Self::insecure).
    pub fn token(self, secret: impl Into<String>) -> Self {
        Self {
            token: Some(secret.into()),
            ..self
        }
    }

    /// Uses TLS, and trusts the certificates in this PEM file and no others.
    #[cfg(feature = "tls")]
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self {
            tls_ca: Some(path.into()),
            ..self
        }
    }

    /// Allows the token to be sent without TLS to any address, for a network that is trusted.
    pub fn insecure(self) -> Self {
        Self {
            is_insecure: true,
            ..self
        }
    }

    /// Sets how long connecting, and each administrative call, waits for a sign of life. The
    /// default is 30 seconds. Publishers and readers have their own timeouts.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the certificates from a member's configuration, if it has any. In a build without TLS,
    /// connecting then fails with an explanation.
    #[cfg(feature = "shm")]
    pub(crate) fn optional_tls_ca(self, tls_ca: Option<PathBuf>) -> Self {
        Self { tls_ca, ..self }
    }

    /// Parses the addresses, and loads the trusted certificates.
    fn network(&self) -> Result<TcpNetwork> {
        let mut addresses = Vec::new();
        for text in self
            .addresses
            .split(',')
            .map(str::trim)
            .filter(|text| !text.is_empty())
        {
            let address = HostPort::parse(text)?;
            if !addresses.contains(&address) {
                addresses.push(address);
            }
            if addresses.len() > MAX_BROKERS {
                return Err(Error::invalid(format!(
                    "a client can use {MAX_BROKERS} brokers at most"
                )));
            }
        }
        if addresses.is_empty() {
            return Err(Error::invalid("no broker is named")
                .with_help("write HOST:PORT, with commas between several"));
        }
        if self.tls_ca.is_some() && !cfg!(feature = "tls") {
            return Err(Error::invalid(
                "the brokers speak TLS, and this program was built without TLS",
            )
            .with_help("turn on the feature `tls`"));
        }
        Ok(TcpNetwork {
            addresses: addresses.into(),
            #[cfg(feature = "tls")]
            tls: self
                .tls_ca
                .as_deref()
                .map(embarcadero_io::net::tls::TlsConnector::trusting)
                .transpose()?,
        })
    }
}

impl<T: AsRef<str>> From<T> for Brokers {
    fn from(addresses: T) -> Self {
        Self::new(addresses.as_ref())
    }
}

/// Leaves the token out.
impl fmt::Debug for Brokers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Brokers")
            .field("addresses", &self.addresses)
            .field("tls_ca", &self.tls_ca)
            .finish_non_exhaustive()
    }
}

/// A log that is reached through brokers: the state that the publishers, readers and administrative
/// calls of one [`Log`](crate::Log) share. Each publisher, and each blocking call, has its own
/// connections.
#[derive(Clone)]
pub struct RemoteLog {
    pub network: Arc<dyn BrokerNetwork>,
    pub clock: MonotonicClock,
    pub timeout: Duration,
    token: Arc<str>,
    /// Set for a client that is a committee member, or that can read the committee's region.
    #[cfg(feature = "tls")]
    member_key: Option<CommitteeTlsKey>,
    /// The policy in the latest welcome from any broker.
    policy: ForkSafeMutex<ServerPolicyForClients>,
    pub(crate) known_history: IncarnationHistoryCache,
    /// `None` for a follower or a member, which compares each welcome with the log in its own data
    /// directory.
    expected_log: Option<ForkSafeMutex<ExpectedLogId>>,
}

impl RemoteLog {
    /// Blocks until a broker serves the log. Also returns the error of each unusable broker.
    pub fn connect(brokers: &Brokers) -> Result<(Self, Vec<Error>)> {
        let remote = Self {
            expected_log: Some(ForkSafeMutex::default()),
            ..Self::new(brokers)?
        };
        let errors =
            BrokerPool::new(&remote, BrokerConnectPolicy::All, remote.timeout)?.probe_brokers()?;
        Ok((remote, errors))
    }

    /// Returns a log for `brokers`, without connecting to any of them.
    pub fn new(brokers: &Brokers) -> Result<Self> {
        let token = brokers
            .token
            .as_deref()
            .map(StoredToken::parse_secret)
            .transpose()?;
        let tcp = brokers.network()?;
        let network: Arc<dyn BrokerNetwork> =
            if token.is_some() && brokers.tls_ca.is_none() && !brokers.is_insecure {
                Arc::new(LoopbackOnlyNetwork(tcp))
            } else {
                Arc::new(tcp)
            };
        let remote = Self::on_network(
            network,
            MonotonicClock::real(),
            ServerPolicyForClients::default(),
        );
        Ok(Self {
            timeout: brokers.timeout,
            token: token.unwrap_or_default().into(),
            ..remote
        })
    }

    /// Returns a copy that proves to the brokers that it holds their committee's secret.
    #[cfg(feature = "tls")]
    pub fn as_member(&self, secret: &str) -> Result<Self> {
        Ok(Self {
            member_key: Some(CommitteeTlsKey::new(secret)?),
            ..self.clone()
        })
    }

    /// Always fails, since proving the committee's secret needs TLS.
    #[cfg(not(feature = "tls"))]
    pub fn as_member(&self, _secret: &str) -> Result<Self> {
        Err(Error::invalid(
            "calling a member on another host needs TLS, and this program was built without TLS",
        )
        .with_help("turn on the feature `tls`"))
    }

    /// Wraps a newly dialled socket in the members' TLS, if this client has a member key.
    fn secure(&self, socket: Box<dyn Socket>) -> std::io::Result<Box<dyn Socket>> {
        #[cfg(feature = "tls")]
        if let Some(key) = &self.member_key {
            return key.secure_dialed(socket);
        }
        Ok(socket)
    }

    /// Returns a log whose brokers are on `network`, which may be simulated.
    pub fn on_network(
        network: Arc<dyn BrokerNetwork>,
        clock: MonotonicClock,
        policy: ServerPolicyForClients,
    ) -> Self {
        Self {
            network,
            clock,
            timeout: DEFAULT_TIMEOUT,
            token: "".into(),
            #[cfg(feature = "tls")]
            member_key: None,
            policy: ForkSafeMutex::new(policy),
            known_history: IncarnationHistoryCache::default(),
            expected_log: None,
        }
    }

    /// Returns a log for publishers, whose one broker is the leader's. The cluster member that
    /// serves `local` relays the connections.
    #[cfg(feature = "shm")]
    pub(crate) fn through_member(local: &LocalLog) -> Result<Self> {
        let dir = local.disk.location().to_owned();
        let actor = embarcadero_io::process_actor();
        let network = UnixNetwork {
            name: format!("the member in {dir:?}"),
            connect: Arc::new(move || admin_socket::connect_relay(&dir, &actor, None)),
        };
        let policy = local.served_region()?.policy();
        Ok(Self {
            known_history: local.known_history.clone(),
            ..Self::on_network(Arc::new(network), local.clock.clone(), policy)
        })
    }

    /// Returns the policy in the latest welcome from any broker.
    pub fn policy(&self) -> ServerPolicyForClients {
        *self.policy.lock()
    }
}
