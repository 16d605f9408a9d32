//! Simulated SIGKILL, for tests that run the code of many processes on one thread.
//!
//! With debug assertions on, every published cursor is a *crash point* at which its writer can
//! die. Without debug assertions the check compiles to nothing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Safe,
    /// The thread survives this many more crash points.
    Doomed(u32),
    Dead,
}

thread_local!(static LIFE: Cell<Life> = const { Cell::new(Life::Safe) });

/// The panic payload that unwinds the killed code.
struct Killed;

/// Runs `work`, and kills it at the crash point after the first `points`. Returns `None` if killed.
pub fn after<T>(points: u32, work: impl FnOnce() -> T) -> Option<T> {
    LIFE.set(Life::Doomed(points));
    let result = catch_unwind(AssertUnwindSafe(work));
    LIFE.set(Life::Safe);
    match result {
        Err(panic) if !panic.is::<Killed>() => resume_unwind(panic),
        result => result.ok(),
    }
}

/// Drops a value as if its process had been killed: its locks are released, and its destructors
/// publish nothing.
pub fn bury<T>(remains: T) {
    LIFE.set(Life::Dead);
    drop(remains);
    LIFE.set(Life::Safe);
}

/// A crash point. Returns false if the caller counts as dead, and must skip its next write.
#[inline]
pub fn point() -> bool {
    match LIFE.get() {
        Life::Safe => {}
        Life::Dead => return false,
        Life::Doomed(0) => {
            LIFE.set(Life::Dead);
            resume_unwind(Box::new(Killed));
        }
        Life::Doomed(left) => LIFE.set(Life::Doomed(left - 1)),
    }
    true
}
