//! A preallocated binary heap of timers. Each timer has a key by which it is moved or cancelled.

use embarcadero_protocol::MonotonicTime;

/// The position of a key that has no timer.
const UNSET: u32 = u32::MAX;

/// One element of the heap.
#[derive(Clone, Copy)]
struct ScheduledTimer {
    due: MonotonicTime,
    key: u32,
}

/// A set of timers, with the earliest on top.
pub struct TimerHeap {
    heap: Vec<ScheduledTimer>,
    /// The position in `heap` of each key's timer.
    positions: Vec<u32>,
}

impl TimerHeap {
    /// Creates an empty heap. Keys must be small integers, because they index an array.
    pub fn new(capacity: u32) -> Self {
        Self {
            heap: Vec::with_capacity(capacity as usize),
            positions: Vec::with_capacity(capacity as usize),
        }
    }

    /// The key of the earliest timer, if that timer is due.
    #[inline]
    pub fn due(&self, now: MonotonicTime) -> Option<u32> {
        let earliest = self.heap.first()?;
        (earliest.due <= now).then_some(earliest.key)
    }

    pub fn keys(&self) -> impl Iterator<Item = u32> {
        self.heap.iter().map(|timer| timer.key)
    }

    /// Sets the timer of `key`, or moves it if it is already set.
    pub fn set(&mut self, key: u32, due: MonotonicTime) {
        if self.positions.len() <= key as usize {
            self.positions.resize(key as usize + 1, UNSET);
        }
        let timer = ScheduledTimer { due, key };
        let mut position = self.positions[key as usize] as usize;
        if position == UNSET as usize {
            position = self.heap.len();
            self.heap.push(timer);
        }
        self.sift(position, timer);
    }

    /// Cancels the timer of `key`, which must be set.
    pub fn cancel(&mut self, key: u32) {
        let position = self.positions[key as usize] as usize;
        self.positions[key as usize] = UNSET;
        let last = self.heap.pop().expect("the cancelled timer was set");
        if position < self.heap.len() {
            self.sift(position, last);
        }
    }

    /// Moves the hole at `position` up or down until `timer` belongs in it, and puts `timer` there.
    fn sift(&mut self, mut position: usize, timer: ScheduledTimer) {
        while position > 0 {
            let parent = (position - 1) / 2;
            if self.heap[parent].due <= timer.due {
                break;
            }
            self.put(position, self.heap[parent]);
            position = parent;
        }
        while let Some(child) = self.earlier_child(position)
            && self.heap[child].due < timer.due
        {
            self.put(position, self.heap[child]);
            position = child;
        }
        self.put(position, timer);
    }

    fn earlier_child(&self, position: usize) -> Option<usize> {
        let children = 2 * position + 1..self.heap.len().min(2 * position + 3);
        children.min_by_key(|&child| self.heap[child].due)
    }

    fn put(&mut self, position: usize, timer: ScheduledTimer) {
        self.heap[position] = timer;
        self.positions[timer.key as usize] = position as u32;
    }
}
