//! The threads of the agents that a cluster's member has in common with every other server.

use std::thread;

use embarcadero_io::heap;
use embarcadero_protocol::Result;

use crate::clock::ServerClock;
use crate::persistence::{IndexAgent, SnapshotAgent};
use crate::stop_cause::AgentStopCause;
use crate::thread_group::ThreadGroup;

/// `step` steps the snapshot agent, and returns true if the agent has more to do.
pub fn spawn_snapshot_thread(
    threads: &mut ThreadGroup,
    mut step: impl FnMut() -> Result<bool, AgentStopCause> + Send + 'static,
) -> Result<()> {
    // This starts as true because recovery, like a snapshot, leaves much free heap behind.
    let mut was_busy = true;
    threads.spawn("emb-snapshot", move || {
        let is_busy = step()?;
        if !is_busy {
            if was_busy {
                heap::trim();
            }
            thread::park_timeout(SnapshotAgent::IDLE_INTERVAL);
        }
        was_busy = is_busy;
        Ok(())
    })
}

pub fn spawn_index_thread(
    threads: &mut ThreadGroup,
    mut agent: IndexAgent,
    clock: ServerClock,
) -> Result<()> {
    threads.spawn("emb-indexer", move || {
        if !agent.step(clock.now())? {
            thread::park_timeout(SnapshotAgent::IDLE_INTERVAL);
        }
        Ok(())
    })
}
