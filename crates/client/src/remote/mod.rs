//! Reaching a log over TCP: the addresses and credentials of its brokers, and the state that all
//! connections of one `Log` share.

mod admin_client;
mod broker_pool;
mod expected_log;
mod reasons;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::net::{HostPort, LoopbackOnlyNetwork, Network, Socket, TcpNetwork};
use embarcadero_io::{DEFAULT_TIMEOUT, MonotonicClock};
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, Result, StoredToken};
use embarcadero_shm::fork::ForkSafeCache;
use embarcadero_storage::history::inherited_entries::IncarnationHistoryCache;

use self::expected_log::ExpectedLog;

pub use admin_client::RemoteAdminClient;
pub use broker_pool::{BrokerPool, ConnectTo, PoolEvent};

#[cfg(feature = "tls")]
use embarcadero_io::net::committee_key::CommitteeKey;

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
    pub(super) addresses: String,
    pub(super) token: Option<String>,
    pub(super) tls_ca: Option<PathBuf>,
    pub(super) is_insecure: bool,
    pub(super) timeout: Duration,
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
                "the brokers speak TLS, and this program was built without",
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

/// Returns the token's secret in `text`, without the byte order mark and white space of a file.
pub fn parse_secret(text: &str) -> Result<&str> {
    Some(text.trim_start_matches('\u{FEFF}').trim())
        .filter(|it| StoredToken::is_secret(it))
        .ok_or_else(|| {
            Error::new(
                ErrorCode::Unauthenticated,
                "that is not a token, which is \"emb_\" and 64 hexadecimal digits",
            )
            .with_help(
                "give the line that `embarcadero token create` has printed, alone and in UTF-8",
            )
        })
}

/// A log that is reached through brokers: the state that the publishers, readers and administrative
/// calls of one [`Log`](crate::Log) share. Each of those has its own connections.
#[derive(Clone)]
pub struct RemoteLog {
    pub network: Arc<dyn Network>,
    pub clock: MonotonicClock,
    pub timeout: Duration,
    token: Arc<str>,
    /// Set for a client that is a committee member, or that can read the committee's region.
    #[cfg(feature = "tls")]
    member_key: Option<CommitteeKey>,
    /// The policy in the latest welcome from any broker.
    policy: ForkSafeCache<ClientPolicy>,
    pub(super) known_history: IncarnationHistoryCache,
    /// `None` for a follower or a member, which compares each welcome with the log in its own data
    /// directory.
    expected_log: Option<ForkSafeCache<ExpectedLog>>,
}

impl RemoteLog {
    /// Blocks until a broker serves the log. Also returns the error of each unusable broker.
    pub fn connect(brokers: &Brokers) -> Result<(Self, Vec<Error>)> {
        let remote = Self {
            expected_log: Some(ForkSafeCache::default()),
            ..Self::new(brokers)?
        };
        BrokerPool::new(&remote, ConnectTo::All, remote.timeout)?
            .probe_brokers()
            .map(|absent| (remote, absent))
    }

    /// Returns a log for `brokers`, without connecting to any of them.
    pub fn new(brokers: &Brokers) -> Result<Self> {
        let token = brokers.token.as_deref().map(parse_secret).transpose()?;
        let tcp = brokers.network()?;
        let network: Arc<dyn Network> =
            if token.is_some() && brokers.tls_ca.is_none() && !brokers.is_insecure {
                Arc::new(LoopbackOnlyNetwork(tcp))
            } else {
                Arc::new(tcp)
            };
        let remote = Self::on_network(network, MonotonicClock::real(), ClientPolicy::default());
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
            member_key: Some(CommitteeKey::new(secret)?),
            ..self.clone()
        })
    }

    /// Always fails, since proving the committee's secret needs TLS.
    #[cfg(not(feature = "tls"))]
    pub fn as_member(&self, _secret: &str) -> Result<Self> {
        Err(Error::invalid(
            "calling a member on another host needs TLS, and this program was built without",
        )
        .with_help("turn on the feature `tls`"))
    }

    /// Wraps a newly dialled socket in the members' TLS, if this client has a member key.
    fn secure(&self, stream: Box<dyn Socket>) -> std::io::Result<Box<dyn Socket>> {
        #[cfg(feature = "tls")]
        if let Some(key) = &self.member_key {
            return key.secure_dialed(stream);
        }
        Ok(stream)
    }

    /// Returns a log whose brokers are on `network`, which may be simulated.
    pub fn on_network(
        network: Arc<dyn Network>,
        stopwatch: MonotonicClock,
        policy: ClientPolicy,
    ) -> Self {
        Self {
            network,
            clock: stopwatch,
            timeout: DEFAULT_TIMEOUT,
            token: "".into(),
            #[cfg(feature = "tls")]
            member_key: None,
            policy: ForkSafeCache::new(policy),
            known_history: IncarnationHistoryCache::default(),
            expected_log: None,
        }
    }

    pub fn policy(&self) -> ClientPolicy {
        *self.policy.lock()
    }
}
