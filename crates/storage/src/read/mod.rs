//! The read engine. It reads a log in order, from the region or the journal, for local readers and
//! for brokers.

mod atlas;
pub mod feed;
mod goi;
mod guide;
pub mod offline;
mod retrace;
mod seek;
mod tally;
mod time_seek;
mod walk;

use std::time::Duration;

use embarcadero_protocol::{Error, ErrorCode};

pub use atlas::Nameplates;
pub use goi::GoiCursor;
pub use walk::{Found, NameAccess, Query, Walk, What};

/// How long a new reader waits for what has been ordered to reach the disk.
pub const SYNC_PATIENCE: Duration = Duration::from_secs(1);

pub fn rewound(survivor: u64) -> Error {
    Error::new(ErrorCode::Rewound, format!("the entries after {survivor} may not be in the log as they were read"))
        .with_help("they were lost with the region before they were durable, or a repaired or copied log cannot vouch for them; read again from there")
        .with_number(survivor)
}
