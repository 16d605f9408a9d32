//! A member's dealings with the log: reading its stream, and appending what it has dispatched.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::State;
use super::machine::{Append, Machine};
use crate::client::watch::CHECK_EVERY;
use crate::protocol::Tick;
use crate::{Ack, Batch, Error, Item, Key, Level, Log, Publisher, Reader, ReaderBuilder};
use crate::{Result, Stream, StreamSeq};

/// The most records, and bytes, that the machine is shown between two of its steps.
const SHEAF: (usize, usize) = (256, 1 << 20);
/// How often a session with appends on their way is asked whether it has stopped.
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct Ledger {
    pub log: Log,
    pub stream: Stream,
}

/// Records that were read together. Those of a batch all have its key.
#[derive(Default)]
pub struct Sheaf {
    records: Vec<(StreamSeq, Option<Key>, usize)>,
    bytes: Vec<u8>,
}

impl Sheaf {
    /// Waits a little for the reader's next records, and says whether there were any.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<bool> {
        self.records.clear();
        self.bytes.clear();
        let mut patience = CHECK_EVERY;
        while self.records.len() < SHEAF.0
            && self.bytes.len() < SHEAF.1
            && let Some(Item::Batch(batch)) = reader.next_item_within(patience)?
        {
            for (record, number) in batch.records().zip(batch.stream_seq.0..) {
                self.records.push((StreamSeq(number), batch.key, record.len()));
                self.bytes.extend_from_slice(record);
            }
            patience = Duration::ZERO;
        }
        Ok(!self.records.is_empty())
    }

    pub fn show(&self, machine: &mut Machine<impl State>, now: Tick) {
        let mut rest = &self.bytes[..];
        for &(stream_seq, key, len) in &self.records {
            machine.read(stream_seq, key, rest.split_off(..len).expect("it was copied"), now);
        }
    }
}

impl Ledger {
    /// It reads only what is on disk, so no state is ever taken back.
    pub fn reader(&self, after: u64) -> ReaderBuilder {
        self.log.reader().stream(&self.stream).level(Level::Durable).from(after + 1)
    }

    /// Appends until the channel closes, and tells of each run that has `stopped`.
    pub fn append_all(&self, appends: &Receiver<Append>, stopped: impl Fn(u64, Error)) {
        let (mut current, mut session, mut is_settled) = (None, None::<Publisher>, true);
        let mut batch = Batch::new();
        loop {
            let done = match appends.recv_timeout(if is_settled { Duration::MAX } else { POLL }) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    session.as_mut().map_or(Ok(true), |it| Ok(it.try_flush()?.is_some()))
                }
                Ok(Append { run, key, expect, record }) => {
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

    /// A run that has lost its session gets no other, since its later records rest on those that were refused.
    fn send(&self, session: &mut Option<Publisher>, is_new: bool, batch: &Batch) -> Result<()> {
        if is_new {
            *session = None;
            let publisher = self.log.publisher().stream(&self.stream).stop_on_refusal(true);
            *session = Some(publisher.ack(Ack::Durable).open()?);
        }
        session.as_mut().map_or(Ok(()), |it| it.send_batch(batch).map(drop))
    }
}
