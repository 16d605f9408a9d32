//! Simulated SIGKILL, for tests that run many processes' code on one thread.
//!
//! With debug assertions on, every published cursor is a point at which its writer can die. Without
//! them the check compiles to nothing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Safe,
    /// It passes this many more points.
    Doomed(u32),
    Dead,
}

thread_local!(static LIFE: Cell<Life> = const { Cell::new(Life::Safe) });

struct Killed;

/// Runs `work`, and kills it if it comes to more than `points` points.
pub fn after<T>(points: u32, work: impl FnOnce() -> T) -> Option<T> {
    LIFE.set(Life::Doomed(points));
    let result = catch_unwind(AssertUnwindSafe(work));
    LIFE.set(Life::Safe);
    match result {
        Err(panic) if !panic.is::<Killed>() => resume_unwind(panic),
        result => result.ok(),
    }
}

/// Drops what a killed process held: its locks go, and it publishes nothing.
pub fn bury<T>(remains: T) {
    LIFE.set(Life::Dead);
    drop(remains);
    LIFE.set(Life::Safe);
}

/// A point at which the caller may be killed. Says whether it is alive to do what comes next.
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
