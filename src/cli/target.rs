//! The flags that name the log which a command works on.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use embarcadero_io::DEFAULT_TIMEOUT;
use embarcadero_io::net::HostPort;
use embarcadero_protocol::{StoredToken, StreamId};
use embarcadero_storage::journal::{self, Disk};

use super::{exit_with_usage_error, output};
use crate::{Brokers, Error, Log, Result, Stream};

/// The most bytes read from a token file: far more than a token and any whitespace around it.
const MAX_TOKEN_FILE: u64 = 4096;

/// A log on this host.
#[derive(Args)]
pub struct DataDirFlag {
    /// The log's data directory
    #[arg(long, env = "EMBARCADERO_DIR", global = true)]
    dir: Option<PathBuf>,
}

impl DataDirFlag {
    pub fn path(&self) -> &Path {
        self.dir.as_ref().unwrap_or_else(|| {
            exit_with_usage_error("name the log with --dir DIR, or EMBARCADERO_DIR")
        })
    }

    pub fn disk(&self) -> Result<Arc<dyn Disk>> {
        Ok(Arc::new(
            journal::Directory::open(self.path()).map_err(Error::file("open", self.path()))?,
        ))
    }
}

/// A log on this host, or behind brokers. Either flag overrides both environment variables.
#[derive(Args)]
pub struct TargetLogFlags {
    #[command(flatten)]
    location: LogLocationFlags,
    /// Send the token without TLS to an address other than loopback [env: EMBARCADERO_INSECURE=1]
    #[arg(long, global = true)]
    insecure: bool,
}

/// The flags of [`TargetLogFlags`] except `--insecure`, which `follow` defines for its own
/// listeners.
#[derive(Args)]
pub struct LogLocationFlags {
    /// The log's data directory, on this host [env: EMBARCADERO_DIR]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    /// The log's brokers [env: EMBARCADERO_BROKERS]
    #[arg(long, value_name = "HOST:PORT,…", global = true)]
    brokers: Option<String>,
    /// A file with the token for the brokers [env: EMBARCADERO_TOKEN, with the token itself]
    #[arg(long, value_name = "F", global = true)]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates in this PEM file [env: EMBARCADERO_TLS_CA]
    #[arg(long, value_name = "F", global = true)]
    tls_ca: Option<PathBuf>,
}

fn env_var(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn dir_from_env() -> Option<PathBuf> {
    env_var("EMBARCADERO_DIR").map(Into::into)
}

fn brokers_from_env() -> Option<String> {
    Some(env_var("EMBARCADERO_BROKERS")?.to_string_lossy().into())
}

/// Looks up the stream that `--stream` names. Returns `None` for the default stream, which needs no
/// handle and so no call to the server.
pub fn find_stream(log: &Log, name: &str) -> Result<Option<Stream>> {
    if name == StreamId::DEFAULT_NAME {
        return Ok(None);
    }
    log.stream(name).map(Some)
}

impl TargetLogFlags {
    pub fn is_given(&self) -> bool {
        self.location.dir_and_brokers() != (None, None)
    }

    pub fn open(&self) -> Result<Log> {
        self.open_within(DEFAULT_TIMEOUT)
    }

    pub fn open_within(&self, timeout: Duration) -> Result<Log> {
        self.location.open(timeout, self.insecure)
    }
}

impl LogLocationFlags {
    fn dir_and_brokers(&self) -> (Option<PathBuf>, Option<String>) {
        if self.dir.is_some() || self.brokers.is_some() {
            return (self.dir.clone(), self.brokers.clone());
        }
        (dir_from_env(), brokers_from_env())
    }

    fn open(&self, timeout: Duration, is_insecure: bool) -> Result<Log> {
        match self.dir_and_brokers() {
            (Some(_), None) if self.token_file.is_some() || self.tls_ca.is_some() => {
                exit_with_usage_error("--token-file and --tls-ca go with --brokers")
            }
            (Some(dir), None)
                if !dir.exists()
                    && dir.to_str().is_some_and(|dir| HostPort::parse(dir).is_ok()) =>
            {
                exit_with_usage_error("--dir takes a directory; a HOST:PORT goes with --brokers")
            }
            (Some(dir), None) => Log::attach_with_timeout(&dir, timeout),
            (None, Some(addresses)) => {
                let warn = |error: Error| {
                    output::note(format_args!(
                        "warning: going on without {}",
                        error.message()
                    ))
                };
                let brokers = self.configure_brokers(addresses, is_insecure)?;
                Log::connect_reporting_absent(&brokers.timeout(timeout), warn)
            }
            (Some(_), Some(_)) => exit_with_usage_error(
                "both a directory and brokers are named; choose with either --dir or --brokers, or \
                 unset EMBARCADERO_DIR or EMBARCADERO_BROKERS",
            ),
            (None, None) => exit_with_usage_error(
                "name the log with --dir DIR or --brokers HOST:PORT, or EMBARCADERO_DIR or \
                 EMBARCADERO_BROKERS",
            ),
        }
    }

    /// Returns the source's brokers and the copy's directory, for `follow`, which needs both.
    pub fn brokers_and_copy_dir(&self, is_insecure: bool) -> Result<(Brokers, PathBuf)> {
        let addresses = self.brokers.clone().or_else(brokers_from_env);
        let dir = self.dir.clone().or_else(dir_from_env);
        let (Some(addresses), Some(dir)) = (addresses, dir) else {
            exit_with_usage_error(
                "name the log with --brokers HOST:PORT, and its copy with --dir DIR",
            );
        };
        Ok((self.configure_brokers(addresses, is_insecure)?, dir))
    }

    fn configure_brokers(&self, addresses: String, is_insecure: bool) -> Result<Brokers> {
        let mut brokers = Brokers::new(addresses);
        if let Some(token) = self.token()? {
            brokers = brokers.token(token);
        }
        if is_insecure || env_var("EMBARCADERO_INSECURE").is_some_and(|value| value == "1") {
            brokers = brokers.insecure();
        }
        let tls_ca_from_env = || env_var("EMBARCADERO_TLS_CA").map(PathBuf::from);
        if let Some(tls_ca) = self.tls_ca.clone().or_else(tls_ca_from_env) {
            brokers = brokers.tls_ca(tls_ca);
        }
        Ok(brokers)
    }

    fn token(&self) -> Result<Option<String>> {
        let Some(path) = &self.token_file else {
            return Ok(env_var("EMBARCADERO_TOKEN").map(|token| token.to_string_lossy().into()));
        };
        if path.to_str().is_some_and(StoredToken::is_secret) {
            exit_with_usage_error(
                "--token-file takes a file's name; the token itself goes in EMBARCADERO_TOKEN",
            );
        }
        let mut token = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_TOKEN_FILE).read_to_end(&mut token))
            .map_err(Error::file("read", path))?;
        Ok(Some(String::from_utf8_lossy(&token).into()))
    }
}
