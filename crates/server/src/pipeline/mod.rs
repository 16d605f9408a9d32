//! The sequencer's stages, as agents: each does a bounded piece of work and returns.
//!
//! A collector feeds an [`Intake`], and a shard feeds an [`Outlet`]. Fused, those are the
//! next stage itself, and the calls are direct. Sharded, they are links to other threads.

mod collector;
mod links;
mod query;
mod shadow;
mod stage;
mod tray;
mod wiring;
mod writer;

pub use query::{Ask, Desk, Office};
pub use wiring::{Crew, Pipeline, Wiring};

use embarcadero_protocol::{Batch, Header, Now, Tick};
use embarcadero_sequencer::{Effects, Mark};

use self::query::Query;

pub trait Agent: Send {
    /// Does what there is to do, without blocking. Returns whether that was anything but timekeeping.
    fn step(&mut self, now: Now) -> bool;
}

/// One collector's word that it has drained all that its lanes held at some time.
#[derive(Clone, Copy)]
struct Sweep {
    collector: usize,
    began: Tick,
    /// One of the lanes is full, and waits for a reliable reader.
    blocked: bool,
}

/// Takes what a collector finds. Each of `header`, `mark` and `sweep` needs `has_room` first.
trait Intake: Send {
    fn begin(&mut self, now: Now);
    fn has_room(&self) -> bool;
    /// Takes as many as it has room for, and returns how many that was.
    fn batches(&mut self, batches: &[Batch]) -> usize;
    /// The same, but it may add those whose turn has not come to `aside`, and spoil those that it takes.
    /// With `again`, they were set aside before.
    fn sift(&mut self, batches: &mut [Batch], _aside: &mut Vec<Batch>, _again: bool) -> usize {
        self.batches(batches)
    }
    /// Any other header.
    fn header(&mut self, header: Header);
    fn mark(&mut self, mark: Mark);
    fn sweep(&mut self, sweep: Sweep);
    /// Ends a step, and says whether later stages did any work in it.
    fn finish(&mut self) -> bool;
}

/// Takes what a shard decides.
trait Outlet: Effects + Send {
    fn begin(&mut self, now: Now);
    /// Hands a query back once everything before it is committed.
    fn reply(&mut self, query: Box<Query>);
    /// Ends a step, and says whether anything was passed on.
    fn finish(&mut self) -> bool;
}
