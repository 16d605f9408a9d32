//! A member's dealings with the log: reading its stream, and appending what it has dispatched.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use embarcadero_client::{Ack, Batch, Item, Level, Log, Publisher, Reader, ReaderBuilder, Stream};
use embarcadero_io::CHECK_EVERY;
use embarcadero_protocol::{Error, Key, Result, StreamSeq, Tick};

use crate::State;
use crate::machine::{Append, Machine};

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
    records: VecDeque<(StreamSeq, Option<Key>, Range<usize>)>,
    bytes: Vec<u8>,
}

impl Sheaf {
    /// Once all have been shown, it waits a little for the reader's next. Says whether it has any.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<bool> {
        if !self.records.is_empty() {
            return Ok(true);
        }
        self.bytes.clear();
        let mut patience = CHECK_EVERY;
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

    /// Shows the machine a record, and says whether any are left.
    pub fn show_next(&mut self, machine: &mut Machine<impl State>, now: Tick) -> bool {
        if let Some((stream_seq, key, bytes)) = self.records.pop_front() {
            machine.read(stream_seq, key, &self.bytes[bytes], now);
        }
        !self.records.is_empty()
    }
}

impl Ledger {
    /// It reads only what is on disk, so no state is ever taken back.
    pub fn reader(&self, after: u64) -> ReaderBuilder {
        self.log
            .reader()
            .stream(&self.stream)
            .level(Level::Durable)
            .from(after + 1)
    }

    /// Appends until the channel closes, and tells of each run that has `stopped`.
    pub fn append_all(&self, appends: &Receiver<Append>, stopped: impl Fn(u64, Error)) {
        let (mut current, mut session, mut is_settled) = (None, None::<Publisher>, true);
        let mut batch = Batch::new();
        loop {
            let done = match appends.recv_timeout(if is_settled { Duration::MAX } else { POLL }) {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => session
                    .as_mut()
                    .map_or(Ok(true), |it| Ok(it.try_flush()?.is_some())),
                Ok(Append {
                    run,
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

    /// A run that has lost its session gets no other, since its later records rest on those that were refused.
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
