//! A member's access to the log: reading the group's stream, and appending dispatched records.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use embarcadero_client::{Ack, Batch, Item, Level, Log, Publisher, Reader, ReaderBuilder, Stream};
use embarcadero_protocol::{Error, Key, MonotonicTime, Result, StreamSeq};

use crate::State;
use crate::machine::{DelegationAppendRequest, DelegationStateMachine};

/// The most records, and the most bytes, that are read for one step of the machine.
const READ_AHEAD_RECORDS: usize = 256;
const READ_AHEAD_BYTES: usize = 1 << 20;
/// How long a read waits for a record, before its thread checks whether the member has halted.
const READ_TIMEOUT: Duration = embarcadero_io::HEALTH_CHECK_INTERVAL;
/// How often a session with appends in flight is checked for a failure.
const POLL: Duration = Duration::from_millis(2);

/// The stream that a group updates.
pub struct DelegatedStream {
    pub log: Log,
    pub stream: Stream,
}

struct DelegationReadAheadRecord {
    stream_seq: StreamSeq,
    key: Option<Key>,
    /// Where the record lies in [`DelegationReadAheadBuffer::bytes`].
    bytes: Range<usize>,
}

/// Records that have been read from the log but not yet given to the state machine. Every record
/// of a batch carries the batch's key.
#[derive(Default)]
pub struct DelegationReadAheadBuffer {
    records: VecDeque<DelegationReadAheadRecord>,
    bytes: Vec<u8>,
}

impl DelegationReadAheadBuffer {
    /// If the buffer is empty, reads more records, waiting briefly for the first. Returns whether
    /// the buffer has any.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<bool> {
        if !self.records.is_empty() {
            return Ok(true);
        }
        self.bytes.clear();
        let mut timeout = READ_TIMEOUT;
        while self.records.len() < READ_AHEAD_RECORDS
            && self.bytes.len() < READ_AHEAD_BYTES
            && let Some(Item::Batch(batch)) = reader.next_item_within(timeout)?
        {
            for (record, number) in batch.records().zip(batch.stream_seq.0..) {
                let start = self.bytes.len();
                self.bytes.extend_from_slice(record);
                self.records.push_back(DelegationReadAheadRecord {
                    stream_seq: StreamSeq(number),
                    key: batch.key,
                    bytes: start..self.bytes.len(),
                });
            }
            timeout = Duration::ZERO;
        }
        Ok(!self.records.is_empty())
    }

    /// Gives the machine the next record. Returns whether any are left.
    pub fn deliver_next(
        &mut self,
        machine: &mut DelegationStateMachine<impl State>,
        now: MonotonicTime,
    ) -> bool {
        if let Some(record) = self.records.pop_front() {
            machine.on_record(
                record.stream_seq,
                record.key,
                &self.bytes[record.bytes],
                now,
            );
        }
        !self.records.is_empty()
    }
}

impl DelegatedStream {
    /// A reader of the records after `after`. It reads only durable records, so the state never has
    /// to be rolled back.
    pub fn reader(&self, after: u64) -> ReaderBuilder {
        self.log
            .reader()
            .stream(&self.stream)
            .level(Level::Durable)
            .from(after + 1)
    }

    /// Appends until the channel closes. Calls `on_failure` with the number of a failed session.
    pub fn append_all(
        &self,
        appends: &Receiver<DelegationAppendRequest>,
        on_failure: impl Fn(u64, Error),
    ) {
        let mut session = None;
        let mut publisher: Option<Publisher> = None;
        let mut is_flushed = true;
        let mut batch = Batch::new();
        loop {
            let timeout = if is_flushed { Duration::MAX } else { POLL };
            let flushed = match appends.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => match &mut publisher {
                    Some(publisher) => publisher.try_flush().map(|totals| totals.is_some()),
                    None => Ok(true),
                },
                Ok(append) => {
                    batch.clear();
                    batch.push(&append.record);
                    batch.set_key(append.key);
                    batch.set_expect(append.expect);
                    let is_new = session != Some(append.session);
                    session = Some(append.session);
                    self.send(&mut publisher, is_new, &batch).map(|()| false)
                }
            };
            match flushed {
                Ok(flushed) => is_flushed = flushed,
                Err(error) => {
                    on_failure(session.expect("only an append can fail"), error);
                    publisher = None;
                    is_flushed = true;
                }
            }
        }
    }

    /// Sends a batch, in a new session if `is_new`. The remaining batches of a failed session are
    /// dropped, because they were assembled on records that were refused.
    fn send(&self, publisher: &mut Option<Publisher>, is_new: bool, batch: &Batch) -> Result<()> {
        if is_new {
            // Close the old session first, which frees its lane.
            *publisher = None;
            let builder = self.log.publisher().stream(&self.stream);
            *publisher = Some(builder.stop_on_refusal(true).ack(Ack::Durable).open()?);
        }
        if let Some(publisher) = publisher {
            publisher.send_batch(batch)?;
        }
        Ok(())
    }
}
