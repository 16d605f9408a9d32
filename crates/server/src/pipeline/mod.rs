//! The pipeline that takes headers from the lanes, orders them, and writes them to the GOI.
//!
//! A batch passes through three stages, which do the region's I/O around the pure decisions of the
//! sequencer crate:
//!
//! 1. `collector.rs` takes the batch's header from its lane, and gives it to a shard.
//! 2. `shard_stage.rs` has the shard decide whether the batch is next in its session.
//! 3. `goi_writer.rs` numbers the batch, writes its entry and verdict, and commits.
//!
//! In the *fused* topology each stage calls the next directly, on one thread. In the *sharded*
//! topology the stages run on their own threads, and `sharded.rs` joins them with rings.
//!
//! A batch whose idempotency key may be in a file stops before step 3, in `waiting.rs`, until
//! `key_lookup.rs` has read the file.

mod builder;
mod collector;
mod goi_writer;
mod key_lookup;
mod lane_payloads;
mod query;
mod shadow;
mod shard_stage;
mod sharded;
mod waiting;

pub use builder::{Pipeline, PipelineBuilder, ThreadAgents, ThreadKind};
use embarcadero_protocol::ClockReading;
pub use query::{PipelineQueryClients, ShardQueryClient, ShardQueryKind};

/// A part of the pipeline that a thread runs by calling `step` in a loop.
pub trait Agent: Send {
    /// Does a bounded amount of work without blocking. Returns true if there was any work beside
    /// timekeeping, in which case the thread should not sleep.
    fn step(&mut self, now: ClockReading) -> bool;

    /// A far cheaper poll than a step, for a thread that spins. If it returns false, the next step
    /// can wait for a few microseconds.
    fn has_input(&mut self) -> bool {
        true
    }

    /// True if the agent has no deadline and waits for nothing but new input, so that its thread
    /// can sleep for longer.
    fn is_quiescent(&self) -> bool {
        false
    }
}
