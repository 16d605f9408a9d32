//! The process's file descriptors, divided so that no kind of client can take those that the
//! journal needs, or all of those that another kind needs.
//!
//! All clients draw on one count, and each kind stops at its own ceiling. Connections stop first,
//! so a full broker leaves descriptors for calls, and waiting calls leave some for a health check.

use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit};

use super::budget::ResourceBudget;

/// Descriptors that no client can have: the journal's, the index's and the server's own.
const RESERVED: u64 = 96;

static IN_USE: LazyLock<ResourceBudget> = LazyLock::new(|| ResourceBudget::new(0));

/// A kind of client that can hold file descriptors for as long as it likes.
#[derive(Clone, Copy)]
pub enum FileDescriptorConsumer {
    /// A broker's connection, or the journal file that a reader or a copy keeps open.
    Connection,
    /// A call that waits for its turn at the server.
    Call,
    /// A request for `/metrics` or `/health`.
    Scrape,
}

impl FileDescriptorConsumer {
    /// The budget of this kind under the current `ulimit -n`.
    pub fn budget(self) -> ResourceBudget {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 30));
        let for_clients = limit.saturating_sub(RESERVED).max(limit / 4);
        let for_scrapes = (for_clients / 16).clamp(1, 32);
        let for_calls = (for_clients / 6).clamp(1, 256);
        let left_to_others = match self {
            Self::Connection => for_calls + for_scrapes,
            Self::Call => for_scrapes,
            Self::Scrape => 0,
        };
        IN_USE.with_capacity(for_clients.saturating_sub(left_to_others) as usize)
    }
}
