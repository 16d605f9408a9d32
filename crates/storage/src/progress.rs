//! Progress reports of long tasks. A report is a `tracing` event, so that any program can show it.

/// The `tracing` target of progress reports.
pub const TARGET: &str = "embarcadero::progress";

/// Reports a task's progress. The task is over once `done` reaches `total`. An unknown total is
/// `u64::MAX`.
pub fn report(task: &'static str, unit: &'static str, done: u64, total: u64) {
    tracing::trace!(target: TARGET, task, unit, done, total);
}
