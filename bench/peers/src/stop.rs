//! Ends a run early by making its loops return an error, so that destructors stop the server and
//! remove its files.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};

static CAUSE: OnceLock<String> = OnceLock::new();

/// Asks the run to stop. Only the first cause is kept, because later causes follow from it.
pub fn because(cause: impl Into<String>) {
    CAUSE.get_or_init(|| cause.into());
}

#[inline]
pub fn check() -> anyhow::Result<()> {
    CAUSE
        .get()
        .map_or(Ok(()), |cause| Err(anyhow::Error::msg(cause)))
}

/// Stops the run on SIGHUP, SIGINT or SIGTERM. Call this before any other thread starts, so that
/// every thread inherits the signal mask.
pub fn on_signals() -> nix::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    thread::spawn(move || {
        signals
            .wait()
            .map(|signal| because(format!("stopped by {signal}")))
    });
    Ok(())
}

/// Stops the run after `limit`. A loop can then poll for a record that may never arrive, without
/// reading the clock.
pub fn after(limit: Duration) {
    thread::spawn(move || {
        thread::sleep(limit);
        because(format!("the run has not ended after {limit:?}"));
    });
}
