//! The pipeline that takes headers from the lanes, orders them, and writes them to the GOI.
//!
//! A batch passes through three files:
//!
//! 1. `ingest.rs`: a collector takes the batch's header from its lane, and gives it to a shard.
//! 2. `shard.rs` in the sequencer crate: the shard decides whether the batch is next in its
//!    session.
//! 3. `goi_writer.rs`: the GOI writer numbers the batch, writes its entry and verdict, and commits.
//!
//! In the *fused* topology each stage calls the next directly, on one thread. In the *sharded*
//! topology the stages run on their own threads, and `sharded.rs` joins them with rings.

mod builder;
mod goi_writer;
mod ingest;
mod query;
mod shadow;
mod sharded;

use embarcadero_protocol::ClockReading;

pub use builder::{Pipeline, PipelineBuilder, ThreadAgents};
pub use query::{PipelineQueryClients, ShardQueryClient, ShardQueryKind};

/// A part of the pipeline that a thread runs by calling `step` in a loop.
pub trait Agent: Send {
    /// Does a bounded amount of work without blocking. Returns true if there was any work beside
    /// timekeeping, in which case the thread should not sleep.
    fn step(&mut self, now: ClockReading) -> bool;
}
