//! A member's access to the log: reading the group's stream, and appending dispatched records.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use embarcadero_client::{Ack, Batch, Item, Level, Log, Publisher, Reader, ReaderBuilder, Stream};
use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::{Error, Key, MonotonicTime, Result, StreamSeq};

use crate::State;
use crate::machine::{AppendRequest, MemberMachine};

/// The most records, and bytes, that the machine is shown between two of its steps.
const SHEAF: (usize, usize) = (256, 1 << 20);
/// How often a session with appends in flight is checked for a failure.
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct GroupStream {
    pub log: Log,
    pub stream: Stream,
}

/// Records that have been read from the log but not yet given to the state machine. Every record
/// of a batch carries the batch's key.
#[derive(Default)]
pub struct ReadAheadRecords {
    records: VecDeque<(StreamSeq, Option<Key>, Range<usize>)>,
    bytes: Vec<u8>,
}

impl ReadAheadRecords {
    /// If the buffer is empty, reads more records, waiting briefly for the first. Returns whether
    /// the buffer has any.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<bool> {
        if !self.records.is_empty() {
            return Ok(true);
        }
        self.bytes.clear();
        let mut patience = HEALTH_CHECK_INTERVAL;
        while self.records.len() < SHEAF.0
            && self.bytes.len() < SHEAF.1
            && let Some(Item::Batch(batch)) = reader.next_item_within(patience)?
        {
            for (record, number) in batch.records().zip(batch.stream_seq.0..) {
                let start = self.bytes.len();
                self.bytes.extend_from_slice(record);
                self.records
                    .push_back((StreamSeq(number), batch.key, start..self.bytes.len()));
            }
            patience = Duration::ZERO;
        }
        Ok(!self.records.is_empty())
    }

    /// Gives the machine the next record. Returns whether any are left.
    pub fn deliver_next(
        &mut self,
        machine: &mut MemberMachine<impl State>,
        now: MonotonicTime,
    ) -> bool {
        if let Some((stream_seq, key, bytes)) = self.records.pop_front() {
            machine.on_record(stream_seq, key, &self.bytes[bytes], now);
        }
        !self.records.is_empty()
    }
}

impl GroupStream {
    /// A reader of the records after `after`. It reads only durable records, so the state never has
    /// to be rolled back.
    pub fn reader(&self, after: u64) -> ReaderBuilder {
        self.log
            .reader()
            .stream(&self.stream)
            .level(Level::Durable)
            .from(after + 1)
    }

    /// Appends until the channel closes. Calls `stopped` with the number of each session that fails.
    pub fn append_all(&self, appends: &Receiver<AppendRequest>, stopped: impl Fn(u64, Error)) {
        let mut current = None;
        let mut session = None::<Publisher>;
        let mut is_settled = true;
        let mut batch = Batch::new();
        loop {
            let done = match appends.recv_timeout(if is_settled { Duration::MAX } else { POLL }) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => session
                    .as_mut()
                    .map_or(Ok(true), |it| Ok(it.try_flush()?.is_some())),
                Ok(AppendRequest {
                    session: run,
                    key,
                    expect,
                    record,
                }) => {
                    batch.clear();
                    batch.push(&record);
                    batch.set_key(key);
                    batch.set_expect(expect);
                    let is_new = current.replace(run) != Some(run);
                    self.send(&mut session, is_new, &batch).map(|()| false)
                }
            };
            is_settled = done.unwrap_or_else(|error| {
                stopped(current.expect("only a run can fail"), error);
                session.take();
                true
            });
        }
    }

    /// Sends a batch, in a new session if `is_new`. The remaining batches of a failed session are
    /// dropped, because they were assembled on records that were refused.
    fn send(&self, session: &mut Option<Publisher>, is_new: bool, batch: &Batch) -> Result<()> {
        if is_new {
            *session = None;
            let publisher = self
                .log
                .publisher()
                .stream(&self.stream)
                .stop_on_refusal(true);
            *session = Some(publisher.ack(Ack::Durable).open()?);
        }
        session
            .as_mut()
            .map_or(Ok(()), |it| it.send_batch(batch).map(drop))
    }
}
