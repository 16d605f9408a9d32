//! Simulated SIGKILL, for tests that run the code of many processes on one thread.
//!
//! With debug assertions on, every published cursor is a *crash point* at which its writer can
//! die. Without debug assertions the check compiles to nothing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Copy, PartialEq)]
enum CrashState {
    Disarmed,
    /// The thread survives this many more crash points.
    CrashAfter(u32),
    Crashed,
}

thread_local!(static STATE: Cell<CrashState> = const { Cell::new(CrashState::Disarmed) });

/// The panic payload that unwinds the killed code.
struct SimulatedKill;

/// Runs `work`, and kills it at the crash point after the first `points`. Returns `None` if killed.
pub fn kill_after<T>(points: u32, work: impl FnOnce() -> T) -> Option<T> {
    STATE.set(CrashState::CrashAfter(points));
    let result = catch_unwind(AssertUnwindSafe(work));
    STATE.set(CrashState::Disarmed);
    match result {
        Err(panic) if !panic.is::<SimulatedKill>() => resume_unwind(panic),
        result => result.ok(),
    }
}

/// Drops a value as if its process had been killed: its locks are released, and its destructors
/// publish nothing.
pub fn drop_as_killed<T>(remains: T) {
    STATE.set(CrashState::Crashed);
    drop(remains);
    STATE.set(CrashState::Disarmed);
}

/// A crash point. Returns false if the caller counts as dead, and must skip its next write.
#[inline]
pub fn point() -> bool {
    match STATE.get() {
        CrashState::Disarmed => {}
        CrashState::Crashed => return false,
        CrashState::CrashAfter(0) => {
            STATE.set(CrashState::Crashed);
            resume_unwind(Box::new(SimulatedKill));
        }
        CrashState::CrashAfter(left) => STATE.set(CrashState::CrashAfter(left - 1)),
    }
    true
}
