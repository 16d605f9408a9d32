//! Keeps all the publishers, readers and calls of one [`Log`](crate::Log) on the same log,
//! whichever broker each of them reaches.

/// The log that every broker must serve, which is the log named in the first welcome.
#[derive(Default)]
pub struct ExpectedLogId {
    id: Option<u128>,
    has_journal: bool,
    /// One bit for each broker that has been admitted, by the broker's index.
    admitted_brokers: u64,
}

impl ExpectedLogId {
    /// Records a broker's welcome. Returns false if that broker serves another log.
    ///
    /// Without a journal, each start of the server begins a new log. The new log is accepted only
    /// from a broker that has served an earlier one, which shows that the new log is the successor.
    pub fn admit(&mut self, broker: usize, log: u128, has_journal: bool) -> bool {
        let is_successor = !self.has_journal && self.admitted_brokers & (1 << broker) != 0;
        if self.id.is_some_and(|id| id != log) && !is_successor {
            return false;
        }
        self.id = Some(log);
        self.has_journal = has_journal;
        self.admitted_brokers |= 1 << broker;
        true
    }
}
