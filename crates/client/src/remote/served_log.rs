//! Keeping all the publishers, readers and calls of one [`Log`](crate::Log) on one log, whichever
//! broker each of them reaches.

/// The log that the first welcome has named.
#[derive(Default)]
pub struct ServedLog {
    id: Option<u128>,
    has_journal: bool,
    /// A bit for each broker that has been admitted.
    brokers: u64,
}

impl ServedLog {
    /// Returns false if the broker with this index serves another log.
    ///
    /// Without a journal, each start of the server begins a new log. Only a broker that has served
    /// an earlier one can show that a new log is its successor.
    pub fn admit(&mut self, broker: usize, log: u128, has_journal: bool) -> bool {
        let is_successor = !self.has_journal && self.brokers & (1 << broker) != 0;
        if self.id.is_some_and(|id| id != log) && !is_successor {
            return false;
        }
        self.id = Some(log);
        self.has_journal = has_journal;
        self.brokers |= 1 << broker;
        true
    }
}
