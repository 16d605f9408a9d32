//! A counted resource that connections share: bytes of memory, or file descriptors.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A non-blocking semaphore. Clones share the count of what is in use, which is accessed with
/// `Relaxed` ordering since it publishes no other data.
#[derive(Clone)]
pub struct ResourceBudget {
    used: Arc<AtomicUsize>,
    capacity: usize,
}

/// A share of a [`ResourceBudget`]. Dropping the permit returns the share.
pub struct BudgetPermit {
    used: Arc<AtomicUsize>,
    amount: usize,
}

impl ResourceBudget {
    pub fn new(capacity: usize) -> Self {
        Self {
            used: Arc::default(),
            capacity,
        }
    }

    /// A budget with another limit on the same count.
    pub fn with_capacity(&self, capacity: usize) -> Self {
        Self {
            used: self.used.clone(),
            capacity,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn has_room(&self, amount: usize) -> bool {
        self.fits(self.used.load(Relaxed), amount)
    }

    /// The first share is always given, so that no capacity is too small to make progress.
    fn fits(&self, used: usize, amount: usize) -> bool {
        used == 0 || used + amount <= self.capacity
    }

    pub fn try_acquire(&self, amount: usize) -> Option<BudgetPermit> {
        self.used
            .fetch_update(Relaxed, Relaxed, |used| {
                self.fits(used, amount).then(|| used + amount)
            })
            .ok()?;
        Some(BudgetPermit {
            used: self.used.clone(),
            amount,
        })
    }
}

impl BudgetPermit {
    pub fn amount(&self) -> usize {
        self.amount
    }
}

impl Drop for BudgetPermit {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Relaxed);
    }
}
