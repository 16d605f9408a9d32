//! Simulated SIGKILL, for tests that run the code of many processes on one thread.
//!
//! With debug assertions on, every published cursor is a *crash point* at which its writer can
//! die. Without debug assertions the check compiles to nothing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Copy, PartialEq)]
enum CrashInjectionState {
    Disarmed,
    /// The thread survives this many more crash points.
    CrashAfter(u32),
    Crashed,
}

thread_local!(static STATE: Cell<CrashInjectionState> = const { Cell::new(CrashInjectionState::Disarmed) });

/// The panic payload that unwinds the killed code.
struct SimulatedKill;

/// Runs `work`, and kills it at the crash point after the first `points`. Returns `None` if killed.
pub fn kill_after<T>(points: u32, work: impl FnOnce() -> T) -> Option<T> {
    STATE.set(CrashInjectionState::CrashAfter(points));
    let result = catch_unwind(AssertUnwindSafe(work));
    STATE.set(CrashInjectionState::Disarmed);
    match result {
        Err(panic) if !panic.is::<SimulatedKill>() => resume_unwind(panic),
        result => result.ok(),
    }
}

/// Drops a value as if its process had been killed: its locks are released, and its destructors
/// publish nothing.
pub fn drop_as_killed<T>(remains: T) {
    STATE.set(CrashInjectionState::Crashed);
    drop(remains);
    STATE.set(CrashInjectionState::Disarmed);
}

/// A crash point. Returns false if the caller counts as dead, and must skip its next write.
#[inline]
pub fn point() -> bool {
    match STATE.get() {
        CrashInjectionState::Disarmed => {}
        CrashInjectionState::Crashed => return false,
        CrashInjectionState::CrashAfter(0) => {
            STATE.set(CrashInjectionState::Crashed);
            resume_unwind(Box::new(SimulatedKill));
        }
        CrashInjectionState::CrashAfter(left) => {
            STATE.set(CrashInjectionState::CrashAfter(left - 1))
        }
    }
    true
}
