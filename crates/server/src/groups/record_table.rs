//! A map from a record's stream and number to a large value. Records come and go in runs, and a
//! slab keeps each run's values together in memory, where a hash table would scatter them.

use embarcadero_protocol::StreamId;
use foldhash::HashMap;
use slab::Slab;

type StreamAndSeq = (StreamId, u64);

/// The consecutive records that share one row of the hash table.
const ROW_RECORDS: u64 = 16;
const NO_VALUE: u32 = u32::MAX;
const EMPTY_ROW: [u32; ROW_RECORDS as usize] = [NO_VALUE; _];

pub struct RecordTable<T> {
    /// The indexes in `values`.
    rows: HashMap<StreamAndSeq, [u32; ROW_RECORDS as usize]>,
    values: Slab<T>,
}

fn row_and_column(&(stream, number): &StreamAndSeq) -> (StreamAndSeq, usize) {
    (
        (stream, number / ROW_RECORDS),
        (number % ROW_RECORDS) as usize,
    )
}

impl<T> RecordTable<T> {
    pub fn new() -> Self {
        Self {
            rows: HashMap::default(),
            values: Slab::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    #[inline]
    fn index_of(&self, record: &StreamAndSeq) -> Option<usize> {
        let (row, column) = row_and_column(record);
        let index = self.rows.get(&row)?[column];
        (index != NO_VALUE).then_some(index as usize)
    }

    pub fn contains_key(&self, record: &StreamAndSeq) -> bool {
        self.index_of(record).is_some()
    }

    pub fn get(&self, record: &StreamAndSeq) -> Option<&T> {
        Some(&self.values[self.index_of(record)?])
    }

    pub fn get_mut(&mut self, record: &StreamAndSeq) -> Option<&mut T> {
        let index = self.index_of(record)?;
        Some(&mut self.values[index])
    }

    /// The table must not have the record yet.
    pub fn insert(&mut self, record: StreamAndSeq, value: T) {
        let (row, column) = row_and_column(&record);
        let index = &mut self.rows.entry(row).or_insert(EMPTY_ROW)[column];
        assert_eq!(*index, NO_VALUE, "a record is queued once");
        *index = self.values.insert(value) as u32;
    }

    pub fn remove(&mut self, record: &StreamAndSeq) -> Option<T> {
        let (row, column) = row_and_column(record);
        let indexes = self.rows.get_mut(&row)?;
        let index = std::mem::replace(&mut indexes[column], NO_VALUE);
        if *indexes == EMPTY_ROW {
            self.rows.remove(&row);
        }
        self.values.try_remove(index as usize)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.values.iter().map(|(_, value)| value)
    }
}

impl<T> std::ops::Index<&StreamAndSeq> for RecordTable<T> {
    type Output = T;

    fn index(&self, record: &StreamAndSeq) -> &T {
        self.get(record).expect("the record is in the table")
    }
}
