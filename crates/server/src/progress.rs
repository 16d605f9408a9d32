//! How far a long task has got. It is an event for `tracing`, so that any program can show it.

pub const TARGET: &str = "embarcadero::progress";

/// A task is over once `done` reaches its `total`, which is `u64::MAX` if it is unknown.
pub fn report(task: &'static str, unit: &'static str, done: u64, total: u64) {
    tracing::trace!(target: TARGET, task, unit, done, total);
}
