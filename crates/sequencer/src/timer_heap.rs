//! A preallocated binary heap of timers. Each timer has a key by which it is moved or cancelled.

use embarcadero_protocol::MonotonicTime;

const UNSET: u32 = u32::MAX;

pub struct TimerHeap {
    heap: Vec<(MonotonicTime, u32)>,
    /// The position in `heap` of each key's timer.
    places: Vec<u32>,
}

impl TimerHeap {
    /// Creates an empty heap. Keys must be small integers, because they index an array.
    pub fn new(capacity: u32) -> Self {
        let capacity = capacity as usize;
        Self {
            heap: Vec::with_capacity(capacity),
            places: Vec::with_capacity(capacity),
        }
    }

    /// The key of the earliest timer, if that timer is due.
    pub fn due(&self, now: MonotonicTime) -> Option<u32> {
        self.heap
            .first()
            .filter(|(at, _)| *at <= now)
            .map(|&(_, key)| key)
    }

    pub fn keys(&self) -> impl Iterator<Item = u32> {
        self.heap.iter().map(|&(_, key)| key)
    }

    pub fn set(&mut self, key: u32, at: MonotonicTime) {
        if self.places.len() <= key as usize {
            self.places.resize(key as usize + 1, UNSET);
        }
        let mut place = self.places[key as usize] as usize;
        if place == UNSET as usize {
            place = self.heap.len();
            self.heap.push((at, key));
        }
        self.settle(place, (at, key));
    }

    pub fn cancel(&mut self, key: u32) {
        let place = std::mem::replace(&mut self.places[key as usize], UNSET) as usize;
        let last = self.heap.pop().expect("a timer that is cancelled was set");
        if place < self.heap.len() {
            self.settle(place, last);
        }
    }

    /// Moves the hole at `position` up or down until `timer` belongs in it, and puts `timer` there.
    fn settle(&mut self, mut place: usize, timer: (MonotonicTime, u32)) {
        while place > 0 && self.heap[(place - 1) / 2].0 > timer.0 {
            self.put(place, self.heap[(place - 1) / 2]);
            place = (place - 1) / 2;
        }
        while let Some(child) = (2 * place + 1..self.heap.len().min(2 * place + 3))
            .min_by_key(|&child| self.heap[child].0)
            .filter(|&child| self.heap[child].0 < timer.0)
        {
            self.put(place, self.heap[child]);
            place = child;
        }
        self.put(place, timer);
    }

    fn put(&mut self, place: usize, timer: (MonotonicTime, u32)) {
        self.heap[place] = timer;
        self.places[timer.1 as usize] = place as u32;
    }
}
