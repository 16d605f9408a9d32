//! What the rest needs of the operating system.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![deny(unsafe_code)]

#[cfg(feature = "server")]
mod aligned_buffer;
#[allow(unsafe_code)]
mod biased_mutex;
mod blocking_pool;
mod clock;
#[cfg(feature = "server")]
pub mod cores;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod heap;
mod idle;
#[allow(unsafe_code)]
mod membarrier;
pub mod net;
#[cfg(feature = "process")]
mod pipes;
mod shared_mutex;
#[cfg(feature = "process")]
pub mod signals;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod socket_ring;
#[allow(unsafe_code)]
pub mod tcp;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod write_sync_ring;

use std::fs;
use std::sync::LazyLock;
use std::thread::JoinHandle;

use embarcadero_protocol::{Error, Result};
use nix::unistd::{User, geteuid};

#[cfg(feature = "server")]
pub use aligned_buffer::PageAlignedBuffer;
pub use biased_mutex::{BiasedMutex, BiasedMutexGuard};
pub use blocking_pool::{BlockingPool, BlockingTask};
pub use clock::{DEFAULT_TIMEOUT, Deadline, HEALTH_CHECK_INTERVAL, MonotonicClock};
pub use idle::IdleStrategy;
#[cfg(feature = "process")]
pub use pipes::{is_hung_up, wait_until_readable};
pub use shared_mutex::SharedMutex;

/// The name that this process runs under, or its number if it has none.
pub fn user_name() -> String {
    let uid = geteuid();
    User::from_uid(uid)
        .ok()
        .flatten()
        .map_or_else(|| uid.to_string(), |user| user.name)
}

/// Starts a thread with a name that shows in `top` and `perf`.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(Error::system("start a thread"))
}

/// Changes whenever the host starts. Empty if the kernel does not say.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}

/// Whom this process acts for, on the log's own host.
pub fn process_actor() -> String {
    // Stored clients and grants depend on this limit, so it does not follow that of an actor.
    const LONGEST_LOGIN: usize = 35;
    let by_name = Some(user_name())
        .filter(|it| it.len() <= LONGEST_LOGIN)
        .map(|it| format!("user:{it}"));
    by_name.unwrap_or_else(|| format!("user:{}", nix::unistd::geteuid()))
}
