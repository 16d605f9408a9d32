//! The sequencer's stages, as agents: each does a bounded piece of work and returns.
//!
//! A collector feeds an [`HeaderSink`], and a shard feeds an [`Outlet`]. Fused, those are the
//! next stage itself, and the calls are direct. Sharded, they are links to other threads.

mod builder;
mod collector;
mod goi_writer;
mod query;
mod shadow;
mod shard_stage;
mod sharded;
mod tray;

pub use builder::{AgentGroup, Pipeline, PipelineBuilder};
pub use query::{PipelineQueryClients, ShardQueryClient, ShardQueryKind};

use embarcadero_protocol::{BatchHeader, ClockReading, LaneHeader, MonotonicTime};
use embarcadero_sequencer::{LaneProgress, ShardOutput};

use self::query::ShardQuery;

pub trait Agent: Send {
    /// Does what there is to do, without blocking. Returns whether that was anything but timekeeping.
    fn step(&mut self, now: ClockReading) -> bool;
}

/// One collector's word that it has drained all that its lanes held at some time.
#[derive(Clone, Copy)]
struct CompletedLaneSweep {
    collector: usize,
    began: MonotonicTime,
    /// One of the lanes is full, and waits for a reliable reader.
    blocked: bool,
}

/// Takes what a collector finds. Each of `header`, `mark` and `sweep` needs `has_room` first.
trait HeaderSink: Send {
    fn begin(&mut self, now: ClockReading);
    fn has_room(&self) -> bool;
    /// Takes as many as it has room for, and returns how many that was.
    fn batches(&mut self, batches: &[BatchHeader]) -> usize;
    /// The same, but it may add those whose turn has not come to `aside`, and spoil those that it takes.
    /// With `again`, they were set aside before.
    fn sift(
        &mut self,
        batches: &mut [BatchHeader],
        _aside: &mut Vec<BatchHeader>,
        _again: bool,
    ) -> usize {
        self.batches(batches)
    }
    /// Any other header.
    fn header(&mut self, header: LaneHeader);
    fn mark(&mut self, mark: LaneProgress);
    fn sweep(&mut self, sweep: CompletedLaneSweep);
    /// Ends a step, and says whether later stages did any work in it.
    fn finish(&mut self) -> bool;
}

/// Takes what a shard decides.
trait DecisionSink: ShardOutput + Send {
    fn begin(&mut self, now: ClockReading);
    /// Hands a query back once everything before it is committed.
    fn reply(&mut self, query: Box<ShardQuery>);
    /// Ends a step, and says whether anything was passed on.
    fn finish(&mut self) -> bool;
}
