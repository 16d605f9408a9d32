//! Reaching a log over TCP: the addresses and credentials of its brokers, and the state that all
//! connections of one `Log` share.

mod caller;
mod fleet;
mod reasons;
mod served_log;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::net::{Address, LoopbackOnly, Network, Stream, Tcp};
use embarcadero_io::{DEFAULT_TIMEOUT, Stopwatch};
use embarcadero_protocol::{Error, ErrorCode, Policy, Result, Token};
use embarcadero_shm::fork::ForkSafeCache;
use embarcadero_storage::history::ancestry::KnownLineage;

use self::served_log::ServedLog;

pub use caller::Caller;
pub use fleet::{Change, Fleet, Spread};

#[cfg(feature = "tls")]
use embarcadero_io::net::member::MemberKey;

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

    fn network(&self) -> Result<Tcp> {
        let mut addresses = Vec::new();
        for text in self
            .addresses
            .split(',')
            .map(str::trim)
            .filter(|text| !text.is_empty())
        {
            let address = Address::parse(text)?;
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
        Ok(Tcp {
            addresses: addresses.into(),
            #[cfg(feature = "tls")]
            tls: self
                .tls_ca
                .as_deref()
                .map(embarcadero_io::net::tls::Connector::trusting)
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
pub fn secret_in(text: &str) -> Result<&str> {
    Some(text.trim_start_matches('\u{FEFF}').trim())
        .filter(|it| Token::is_secret(it))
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
pub struct Remote {
    pub network: Arc<dyn Network>,
    pub stopwatch: Stopwatch,
    pub timeout: Duration,
    token: Arc<str>,
    /// Set for a client that is a committee member, or that can read the committee's region.
    #[cfg(feature = "tls")]
    member_key: Option<MemberKey>,
    /// The policy in the latest welcome from any broker.
    policy: ForkSafeCache<Policy>,
    pub(super) lineage: KnownLineage,
    /// `None` for a follower or a member, which compares each welcome with the log in its own data
    /// directory.
    served_log: Option<ForkSafeCache<ServedLog>>,
}

impl Remote {
    /// Blocks until a broker serves the log. Also returns the error of each unusable broker.
    pub fn connect(brokers: &Brokers) -> Result<(Self, Vec<Error>)> {
        let remote = Self {
            served_log: Some(ForkSafeCache::default()),
            ..Self::new(brokers)?
        };
        Fleet::new(&remote, Spread::All, remote.timeout)?
            .survey()
            .map(|absent| (remote, absent))
    }

    /// Returns a log for `brokers`, without connecting to any of them.
    pub fn new(brokers: &Brokers) -> Result<Self> {
        let token = brokers.token.as_deref().map(secret_in).transpose()?;
        let tcp = brokers.network()?;
        let network: Arc<dyn Network> =
            if token.is_some() && brokers.tls_ca.is_none() && !brokers.is_insecure {
                Arc::new(LoopbackOnly(tcp))
            } else {
                Arc::new(tcp)
            };
        let remote = Self::over(network, Stopwatch::real(), Policy::default());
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
            member_key: Some(MemberKey::new(secret)?),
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
    fn secure(&self, stream: Box<dyn Stream>) -> std::io::Result<Box<dyn Stream>> {
        #[cfg(feature = "tls")]
        if let Some(key) = &self.member_key {
            return key.secure_dialed(stream);
        }
        Ok(stream)
    }

    /// Returns a log whose brokers are on `network`, which may be simulated.
    pub fn over(network: Arc<dyn Network>, stopwatch: Stopwatch, policy: Policy) -> Self {
        Self {
            network,
            stopwatch,
            timeout: DEFAULT_TIMEOUT,
            token: "".into(),
            #[cfg(feature = "tls")]
            member_key: None,
            policy: ForkSafeCache::new(policy),
            lineage: KnownLineage::default(),
            served_log: None,
        }
    }

    pub fn policy(&self) -> Policy {
        *self.policy.lock()
    }
}
