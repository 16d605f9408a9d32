//! The reference model: the sequencer's rules written as plainly as possible, with maps, sets and
//! scans, and without fixed arrays, timers or a fast path. Property tests and shadow mode compare
//! the real sequencer with it.
//!
//! [`ShardModel`] models one shard, except for its retry requests, which are only advice.
//! [`StreamRulesModel`] decides on the shards' entries, and must be given them in the log's order.

mod shard;
mod stream_rules;

pub use shard::ShardModel;
pub use stream_rules::StreamRulesModel;
