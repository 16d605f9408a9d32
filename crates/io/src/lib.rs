//! The operating system's facilities as the other crates use them: sockets, TLS, io_uring, waiting,
//! threads and their placement. All `unsafe` code for system calls is in this crate.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![deny(unsafe_code)]

#[cfg(feature = "server")]
mod aligned_buffer;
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
#[allow(unsafe_code)]
mod revocable_appender;
mod shared_mutex;
#[cfg(feature = "process")]
pub mod signals;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod socket_ring;
#[allow(unsafe_code)]
pub mod tcp;
mod thread_cache;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod write_sync_ring;

use std::fs;
use std::sync::LazyLock;
use std::thread::JoinHandle;

#[cfg(feature = "server")]
pub use aligned_buffer::PageAlignedBuffer;
pub use blocking_pool::{
    BlockingPool, BlockingTask, PoolOffloadableValue, TaskCompleter, block_on_waker,
    current_thread_waker,
};
pub use clock::{DEFAULT_TIMEOUT, HEALTH_CHECK_INTERVAL, MonotonicClock, ServerSilenceDeadline};
use embarcadero_protocol::{Error, Result};
pub use idle::IdleStrategy;
use nix::unistd::{User, geteuid};
#[cfg(feature = "process")]
pub use pipes::{is_hung_up, wait_until_readable};
pub use revocable_appender::{AppenderRevoker, RecordBuffer, RevocableAppender};
pub use shared_mutex::SharedMutex;
pub use thread_cache::{CachedThread, ThreadCache};

/// The kernel interface through which a server or a broker does its I/O: the setting `io.backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoBackend {
    Uring,
    /// epoll for sockets, and one system call for each read, write and sync.
    Poll,
}

/// The name of this process's effective user, or the user's id if it has no name.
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

/// The kernel's id for this boot of the host, or an empty string if the kernel does not give one.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}

/// The actor for which this process acts on the log's own host: `user:NAME`, or `user:UID` if the
/// name is too long.
pub fn process_actor() -> String {
    // Stored clients and grants depend on this limit, so it must not change when the limit on an
    // actor's length does.
    const MAX_USER_NAME_BYTES: usize = 35;
    let name = user_name();
    if name.len() <= MAX_USER_NAME_BYTES {
        format!("user:{name}")
    } else {
        format!("user:{}", geteuid())
    }
}
