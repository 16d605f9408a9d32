//! The read engine, which reads a log in order for local readers and for brokers.
//!
//! [`log_cursor::LogCursor`] returns every entry, from the region or from the journal. [`LogScan`]
//! drives a cursor, and picks out the batches and events that one reader asked for. Neither waits
//! for new entries: waiting is up to the client's `Reader` and to the broker. Readers that have
//! caught up share one scan of the log's end, through a [`Dispatcher`].

mod dispatcher;
pub mod frames;
mod index_seek;
mod last_records;
pub mod log_cursor;
mod partial_batch;
mod record_count;
mod replay_sources;
mod routes;
mod scan;
mod selection;
mod start;
mod stream_cache;
mod tail;
mod time_bound;

pub use dispatcher::{Dispatcher, DispatcherEnvironment, DrainEnd, JoinOutcome, SubscriberHandle};
pub use log_cursor::GoiCursor;
pub use replay_sources::RegionReplaySource;
pub use scan::{
    ClientNameVisibility, INITIAL_SYNC_WAIT, LogScan, ReadQuery, ScanItem, ScanItemBody, rewound,
};
pub use selection::{SelectionChange, StreamIdsAndPrefixes};
