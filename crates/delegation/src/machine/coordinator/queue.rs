//! The intents that a coordinator has accepted, and the round robin in which senders assemble them.

use std::collections::{HashSet, VecDeque};

use embarcadero_protocol::Key;

use crate::machine::MAX_PENDING;

pub struct IntentQueue {
    /// The intents that wait for a turn, by sender.
    waiting: Vec<VecDeque<Key>>,
    /// The waiting intents, and those that are being assembled or are in the chain.
    known: HashSet<Key>,
    last_served: usize,
}

impl IntentQueue {
    pub fn new(members: usize) -> Self {
        Self {
            waiting: vec![VecDeque::new(); members],
            known: HashSet::new(),
            last_served: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    /// Queues a sender's intents. An intent that is delegated again keeps its place.
    pub fn admit(&mut self, sender: usize, intents: Vec<Key>) {
        let room = MAX_PENDING.saturating_sub(self.waiting[sender].len());
        let new = intents
            .into_iter()
            .filter(|&intent| self.known.insert(intent));
        self.waiting[sender].extend(new.take(room));
    }

    /// Registers an intent that is already in the chain.
    pub fn adopt(&mut self, sender: usize, intent: Key) {
        if !self.known.insert(intent) {
            self.waiting[sender].retain(|&waiting| waiting != intent);
        }
    }

    /// Returns an intent to the front of its sender's queue.
    pub fn put_back(&mut self, sender: usize, intent: Key) {
        self.waiting[sender].push_front(intent);
    }

    /// Forgets an intent that has left the queue.
    pub fn forget(&mut self, intent: &Key) {
        self.known.remove(intent);
    }

    pub fn waiting_of(&self, sender: usize) -> impl Iterator<Item = Key> {
        self.waiting[sender].iter().copied()
    }

    /// Forgets and returns the sender's waiting intents.
    pub fn take_waiting(&mut self, sender: usize) -> Vec<Key> {
        let intents: Vec<_> = self.waiting[sender].drain(..).collect();
        for intent in &intents {
            self.known.remove(intent);
        }
        intents
    }

    /// Picks the next sender that has waiting intents, and takes up to `count` of them.
    pub fn next_turn(&mut self, count: usize) -> Option<(usize, Vec<Key>)> {
        let members = self.waiting.len();
        let mut senders = (1..=members).map(|later| (self.last_served + later) % members);
        self.last_served = senders.find(|&sender| !self.waiting[sender].is_empty())?;
        let waiting = &mut self.waiting[self.last_served];
        Some((
            self.last_served,
            waiting.drain(..count.min(waiting.len())).collect(),
        ))
    }
}
