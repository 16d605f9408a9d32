//! The map from a stream to the subscribers of a [`Dispatcher`](super::Dispatcher).

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use embarcadero_protocol::StreamId;

/// A subscriber's index in its dispatcher.
pub type SubscriberIndex = usize;

/// Finds a stream's subscribers, in a time that does not depend on the other streams' subscribers.
#[derive(Default)]
pub struct SubscribersByStream {
    by_id: HashMap<StreamId, BTreeSet<SubscriberIndex>>,
    /// A subscriber of all streams has the empty prefix.
    by_prefix: HashMap<String, BTreeSet<SubscriberIndex>>,
    /// How many of the keys of `by_prefix` have each length.
    prefix_lengths: BTreeMap<usize, usize>,
    /// The subscribers of several streams or all, by their actors. Such a subscriber remembers its
    /// rights in streams that it does not read, so every change of its actor's rights concerns it.
    by_actor: BTreeMap<String, BTreeSet<SubscriberIndex>>,
}

/// Removes a subscriber from the set under `key`. Returns true if that was its last subscriber.
fn remove_from<K: Hash + Eq>(
    sets: &mut HashMap<K, BTreeSet<SubscriberIndex>>,
    key: &K,
    subscriber: SubscriberIndex,
) -> bool {
    let is_last = sets
        .get_mut(key)
        .is_some_and(|set| set.remove(&subscriber) && set.is_empty());
    if is_last {
        sets.remove(key);
    }
    is_last
}

impl SubscribersByStream {
    pub fn add_stream(&mut self, stream: StreamId, subscriber: SubscriberIndex) {
        self.by_id.entry(stream).or_default().insert(subscriber);
    }

    pub fn remove_stream(&mut self, stream: StreamId, subscriber: SubscriberIndex) {
        remove_from(&mut self.by_id, &stream, subscriber);
    }

    pub fn add_prefix(&mut self, prefix: &str, subscriber: SubscriberIndex) {
        let subscribers = self.by_prefix.entry(prefix.into()).or_default();
        if subscribers.is_empty() {
            *self.prefix_lengths.entry(prefix.len()).or_default() += 1;
        }
        subscribers.insert(subscriber);
    }

    pub fn remove_prefix(&mut self, prefix: &String, subscriber: SubscriberIndex) {
        if remove_from(&mut self.by_prefix, prefix, subscriber)
            && let Some(count) = self.prefix_lengths.get_mut(&prefix.len())
        {
            *count -= 1;
            if *count == 0 {
                self.prefix_lengths.remove(&prefix.len());
            }
        }
    }

    pub fn add_actor(&mut self, actor: &str, subscriber: SubscriberIndex) {
        let subscribers = self.by_actor.entry(actor.into()).or_default();
        subscribers.insert(subscriber);
    }

    pub fn remove_actor(&mut self, actor: &str, subscriber: SubscriberIndex) {
        if let Some(set) = self.by_actor.get_mut(actor)
            && set.remove(&subscriber)
            && set.is_empty()
        {
            self.by_actor.remove(actor);
        }
    }

    /// The subscribers of a stream. One that has selected the stream in two ways comes twice.
    pub fn of_stream(&self, stream: StreamId, name: &str) -> impl Iterator<Item = SubscriberIndex> {
        let lengths = self.prefix_lengths.range(..=name.len());
        let by_prefix = lengths.filter_map(|(&len, _)| self.by_prefix.get(name.get(..len)?));
        let sets = self.by_id.get(&stream).into_iter().chain(by_prefix);
        sets.flatten().copied()
    }

    /// The subscribers that a change of a stream's members may concern. With an empty `actor`, the
    /// change may concern any actor.
    pub fn of_member_change(&self, stream: StreamId, actor: &str) -> Vec<SubscriberIndex> {
        let mut sets: Vec<_> = self.by_id.get(&stream).into_iter().collect();
        if actor.is_empty() {
            sets.extend(self.by_actor.values());
        } else {
            sets.extend(self.by_actor.get(actor));
        }
        sets.into_iter().flatten().copied().collect()
    }
}
