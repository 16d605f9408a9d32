//! Turns the signals that ask a command to stop or to reload into flags that it can poll.
//!
//! The flags are read with `Relaxed` ordering, since a signal handler publishes no other data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use embarcadero_protocol::{Error, Result};
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

fn raise_on(signal: i32, flag: &Arc<AtomicBool>) -> Result<()> {
    signal_hook::flag::register(signal, flag.clone()).map_err(Error::system("handle signals"))?;
    Ok(())
}

/// Turns the signals that end a command into a flag, so that the command can clean up.
pub struct StopSignal(Arc<AtomicBool>);

/// Turns SIGHUP into a request to reload.
pub struct ReloadSignal(Arc<AtomicBool>);

impl ReloadSignal {
    pub fn install() -> Result<Self> {
        let flag = Arc::default();
        raise_on(SIGHUP, &flag)?;
        Ok(Self(flag))
    }

    /// Whether the signal has come since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

impl StopSignal {
    /// For an interactive command, which SIGHUP stops too, since its terminal has gone.
    pub fn for_command() -> Result<Self> {
        let stop = Self::for_service()?;
        if !hangups_are_ignored() {
            raise_on(SIGHUP, &stop.0)?;
        }
        Ok(stop)
    }

    /// For a service, which only SIGINT and SIGTERM stop.
    pub fn for_service() -> Result<Self> {
        let flag = Arc::default();
        raise_on(SIGINT, &flag)?;
        raise_on(SIGTERM, &flag)?;
        Ok(Self(flag))
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// True if SIGHUP is ignored, as it is under `nohup`. Installing a handler would undo that.
fn hangups_are_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0)
}

/// Asks the kernel to kill this process when its parent dies.
pub fn die_with_parent() -> Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)
        .map_err(Error::system("follow the parent process"))
}
