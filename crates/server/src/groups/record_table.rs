//! A map from a record's stream and number to a large value. Records come and go in runs, and a
//! slab keeps each run's values together in memory, where a hash table would scatter them.

use embarcadero_protocol::StreamId;
use foldhash::HashMap;
use slab::Slab;

type RecordNumber = (StreamId, u64);

pub struct RecordTable<T> {
    indexes: HashMap<RecordNumber, usize>,
    values: Slab<T>,
}

impl<T> RecordTable<T> {
    pub fn new() -> Self {
        Self {
            indexes: HashMap::default(),
            values: Slab::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn contains_key(&self, record: &RecordNumber) -> bool {
        self.indexes.contains_key(record)
    }

    pub fn get(&self, record: &RecordNumber) -> Option<&T> {
        Some(&self.values[*self.indexes.get(record)?])
    }

    pub fn get_mut(&mut self, record: &RecordNumber) -> Option<&mut T> {
        Some(&mut self.values[*self.indexes.get(record)?])
    }

    /// The table must not have the record yet.
    pub fn insert(&mut self, record: RecordNumber, value: T) {
        let replaced = self.indexes.insert(record, self.values.insert(value));
        assert!(replaced.is_none(), "a record is queued once");
    }

    pub fn remove(&mut self, record: &RecordNumber) -> Option<T> {
        Some(self.values.remove(self.indexes.remove(record)?))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.values.iter().map(|(_, value)| value)
    }
}

impl<T> std::ops::Index<&RecordNumber> for RecordTable<T> {
    type Output = T;

    fn index(&self, record: &RecordNumber) -> &T {
        &self.values[self.indexes[record]]
    }
}
