//! The read engine. It reads a log in order, from the region or the journal, for local readers and
//! for brokers.

mod goi;
mod index_seek;
pub mod log_cursor;
pub mod offline;
mod record_count;
mod replay_sources;
mod retrace;
mod scan;
mod seek;
mod stream_cache;
mod time_bound;

use std::time::Duration;

use embarcadero_protocol::{Error, ErrorCode};

pub use goi::GoiCursor;
pub use replay_sources::RegionReplaySource;
pub use scan::{ClientNameAccess, LogScan, ReadQuery, ScanItem, ScanItemBody};
pub use stream_cache::SharedStreamMeta;

/// How long a new reader waits for what has been ordered to reach the disk.
pub const INITIAL_SYNC_WAIT: Duration = Duration::from_secs(1);

pub fn rewound(survivor: u64) -> Error {
    Error::new(ErrorCode::Rewound, format!("the entries after {survivor} may not be in the log as they were read"))
        .with_help("they were lost with the region before they were durable, or a repaired or copied log cannot vouch for them; read again from there")
        .with_number(survivor)
}
