//! The read engine, which reads a log in order for local readers and for brokers.
//!
//! [`log_cursor::LogCursor`] returns every entry, from the region or from the journal. [`LogScan`]
//! drives a cursor, and picks out the batches and events that one reader asked for. Neither waits
//! for new entries: waiting is up to the client's `Reader` and to the broker.

mod index_seek;
pub mod log_cursor;
mod record_count;
mod replay_sources;
mod scan;
mod start;
mod stream_cache;
mod time_bound;

pub use log_cursor::GoiCursor;
pub use replay_sources::RegionReplaySource;
pub use scan::{
    ClientNameVisibility, INITIAL_SYNC_WAIT, LogScan, ReadQuery, ScanItem, ScanItemBody, rewound,
};
