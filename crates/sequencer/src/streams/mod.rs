//! What is known of the streams: their names, counts, members and idempotency keys, as folds of the log.
//!
//! The sequencer decides by these tables, and a reader with no server folds its own. Once a table has its
//! memory reserved, it allocates nothing, and no one change to it takes long.

mod finder;
mod keys;
mod listing;
mod members;
mod table;

pub use finder::Tag;
pub use keys::{KeyRow, Keys};
pub use table::{Count, Streams, StreamsV3};
