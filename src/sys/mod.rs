//! What the rest needs of the operating system.

#[allow(unsafe_code)]
mod barrier;
#[allow(unsafe_code)]
mod biased;
#[cfg(feature = "server")]
pub mod cores;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod heap;
mod helper;
mod idle;
#[cfg(feature = "server")]
mod pages;
#[cfg(feature = "cli")]
mod pipes;
mod shared;
#[cfg(feature = "cli")]
pub mod signals;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod sockets;
#[allow(unsafe_code)]
pub mod tcp;
#[cfg(feature = "server")]
#[allow(unsafe_code)]
pub mod uring;

use std::fs;
use std::sync::LazyLock;
use std::thread::JoinHandle;

pub use biased::{Biased, Guard};
pub use helper::{Helper, Task};
pub use idle::Idler;
use nix::unistd::{User, geteuid};
#[cfg(feature = "server")]
pub use pages::Pages;
#[cfg(feature = "cli")]
pub use pipes::{is_hung_up, is_readable};
pub use shared::Shared;

use crate::{Error, Result};

/// The name that this process runs under, or its number if it has none.
pub fn login() -> String {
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
