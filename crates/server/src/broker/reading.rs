//! From the log to a reader's socket.
//!
//! [`ReadFrameEncoder::fill`] takes batches from a [`LogScan`], and encodes each as a `Records`
//! frame in the socket's write buffer, which the broker's core writes at the end of the round. A
//! reader gets more only once its socket has taken all that it had, so TCP is the flow control.
//!
//! A reader that has caught up is served on the broker's own thread, from the region. While a
//! reader is behind, its encoder runs in the read pool, since the scan may wait for the disk.

use std::task::Waker;
use std::time::Duration;

use embarcadero_io::PoolOffloadableValue;
use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{BatchHeader, Counter, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::ReaderLease;
use embarcadero_storage::read::{
    ClientNameVisibility, INITIAL_SYNC_WAIT, LogScan, ReadQuery, ScanItem, ScanItemBody,
};

use super::budget::{BudgetPermit, ResourceBudget};
use super::context::{BrokerContext, ConnectionWaitReason};
use super::{LARGE_FRAME_BYTES, unavailable};

/// About the most bytes of frames in one fill of a reader's write buffer.
const FILL_BYTES: usize = 128 << 10;
/// About the most entries that one fill scans on the broker's thread, and in the read pool.
const INLINE_SCAN_ENTRIES: u64 = 1 << 13;
const OFFLOADED_SCAN_ENTRIES: u64 = 1 << 20;

/// How long a reader waits for the journal of a member that is behind, before the reader is sent to
/// another broker.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The shortest lease on a reliable reader's pin. It is many ticks long, however low
/// `broker.timeout` is.
const MIN_LEASE: Duration = Duration::from_secs(1);

/// Why a fill of a reader's write buffer has stopped.
#[derive(Clone, Copy)]
enum ReadEncodingStopReason {
    /// The fill has reached its limit, and the log has more.
    Behind,
    CaughtUp,
    /// The next batch needs this many bytes, and the budget for large frames has no room for them.
    NeedsMemory(usize),
    /// The reader has reached the end of its range.
    Ended,
}

/// What a fill in the read pool returns.
struct OffloadedReadResult {
    frames: Vec<u8>,
    stop: Result<ReadEncodingStopReason>,
}

/// The state of a connection that reads the log.
pub struct ReaderConnectionHandler {
    /// `None` once the reader has reached the end of its range.
    encoder: Option<PoolOffloadableValue<Box<ReadFrameEncoder>, OffloadedReadResult>>,
    last_stop: ReadEncodingStopReason,
    /// The last entry that was committed when the reader connected. The reader's start is looked up
    /// once this entry can be read, or at `start_deadline`. A reader thus sees the batches that
    /// were acknowledged as ordered just before it came.
    committed_at_connect: u64,
    start_deadline: MonotonicTime,
    is_relaxed: bool,
    /// Ends a reliable reader's pin if the broker freezes.
    lease: Option<ReaderLease>,
    _journal_descriptor: BudgetPermit,
}

impl ReaderConnectionHandler {
    pub fn new(query: ReadQuery, actor: &str, context: &BrokerContext) -> Result<Self> {
        let attachment = context.expect_attachment();
        let journal_descriptor = context.reserve_journal_descriptor()?;
        let mut scan = LogScan::in_region(&context.log, &attachment.region, query, actor.into())?;
        scan.journal_timeout = JOURNAL_TIMEOUT;
        // A follower has no sequencer to count its streams.
        let may_have_streams =
            attachment.policy.is_follower || attachment.slot.total_counters()[Counter::Streams] > 0;
        scan.name_access = if may_have_streams {
            ClientNameVisibility::Own
        } else {
            ClientNameVisibility::UntilStreams
        };
        let lease = scan.lease(MIN_LEASE.max(context.limits.timeout.saturating_mul(2)));
        let encoder = ReadFrameEncoder {
            scan,
            has_found_start: false,
            memory: None,
        };
        Ok(Self {
            encoder: Some(PoolOffloadableValue::new(Box::new(encoder))),
            last_stop: ReadEncodingStopReason::Behind,
            committed_at_connect: attachment.slot.committed(),
            start_deadline: context.now + INITIAL_SYNC_WAIT,
            is_relaxed: false,
            lease,
            _journal_descriptor: journal_descriptor,
        })
    }

    /// Fills the socket's write buffer with the next frames, if the socket has taken the last ones.
    pub fn serve(
        &mut self,
        socket: &mut FramedSocket,
        context: &BrokerContext,
        waker: &Waker,
    ) -> Result<ConnectionWaitReason> {
        let Some(offloadable) = &mut self.encoder else {
            return Ok(ConnectionWaitReason::Event);
        };
        let Some(encoder) = offloadable.get_mut() else {
            return self.finish_offloaded_fill(socket, waker);
        };
        if socket.unsent_bytes() > 0 {
            // By the time that the socket has room, the next entry may be only in the journal.
            self.last_stop = ReadEncodingStopReason::Behind;
            return Ok(ConnectionWaitReason::SocketSpace);
        }
        encoder.memory = None;
        if !encoder.has_found_start
            && encoder.scan.cursor.refresh() < self.committed_at_connect
            && context.now < self.start_deadline
        {
            return Ok(ConnectionWaitReason::NewEntries);
        }
        match self.last_stop {
            ReadEncodingStopReason::NeedsMemory(bytes)
                if !context.outbound_memory.has_room(bytes) =>
            {
                Ok(ConnectionWaitReason::Memory)
            }
            ReadEncodingStopReason::CaughtUp if encoder.has_found_start => {
                encoder.scan.set_budget(INLINE_SCAN_ENTRIES, false);
                let stop = encoder.fill(socket.write_buffer(), &context.outbound_memory)?;
                Ok(self.after_fill(stop))
            }
            _ => {
                let memory = context.outbound_memory.clone();
                let mut frames = std::mem::take(socket.write_buffer());
                offloadable.offload(&context.read_pool, move |encoder| {
                    encoder.scan.set_budget(OFFLOADED_SCAN_ENTRIES, true);
                    let stop = encoder.fill(&mut frames, &memory);
                    OffloadedReadResult { frames, stop }
                });
                self.finish_offloaded_fill(socket, waker)
            }
        }
    }

    /// Moves the frames of a fill in the read pool to the socket, if that fill has ended.
    fn finish_offloaded_fill(
        &mut self,
        socket: &mut FramedSocket,
        waker: &Waker,
    ) -> Result<ConnectionWaitReason> {
        let Some(mut fill) = self
            .encoder
            .as_mut()
            .and_then(|encoder| encoder.try_finish(waker))
        else {
            return Ok(ConnectionWaitReason::Event);
        };
        if socket.unsent_bytes() == 0 {
            *socket.write_buffer() = fill.frames;
        } else {
            socket.write_buffer().append(&mut fill.frames);
        }
        let wait = self.after_fill(fill.stop?);
        // The log may have moved while the pool had the scan, and the core will not report that
        // move again.
        if wait == ConnectionWaitReason::NewEntries && self.position().is_some() {
            return Ok(ConnectionWaitReason::NextRound);
        }
        Ok(wait)
    }

    fn after_fill(&mut self, stop: ReadEncodingStopReason) -> ConnectionWaitReason {
        if let Some(encoder) = self
            .encoder
            .as_mut()
            .and_then(PoolOffloadableValue::get_mut)
        {
            encoder.scan.cursor.release_buffers(LARGE_FRAME_BYTES);
            if self.is_relaxed {
                encoder.scan.set_relaxed(true);
            }
        }
        self.last_stop = stop;
        match stop {
            ReadEncodingStopReason::Behind => ConnectionWaitReason::SocketSpace,
            ReadEncodingStopReason::CaughtUp => ConnectionWaitReason::NewEntries,
            ReadEncodingStopReason::NeedsMemory(_) => ConnectionWaitReason::Memory,
            ReadEncodingStopReason::Ended => {
                self.encoder = None;
                ConnectionWaitReason::Event
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        self.encoder.is_none()
    }

    /// Keeps a reliable reader's pin in force. Fails if the pin has expired, so that the reader
    /// connects again and gets a new one.
    pub fn renew_lease(&mut self) -> Result<()> {
        if self.has_ended() || self.lease.as_mut().is_none_or(ReaderLease::renew) {
            return Ok(());
        }
        Err(unavailable(
            "the reader's hold has ended while the broker was frozen",
        ))
    }

    /// True if the write buffer has a large batch, and so holds a share of the memory budget.
    pub fn holds_memory(&self) -> bool {
        let encoder = self.encoder.as_ref().and_then(PoolOffloadableValue::get);
        encoder.is_some_and(|encoder| encoder.memory.is_some())
    }

    /// Handles a `Relax` frame: see [`LogScan::set_relaxed`].
    pub fn set_relaxed(&mut self, is_relaxed: bool) {
        self.is_relaxed = is_relaxed;
        if let Some(encoder) = self
            .encoder
            .as_mut()
            .and_then(PoolOffloadableValue::get_mut)
        {
            encoder.scan.set_relaxed(is_relaxed);
        }
    }

    /// The reader's `Position` frame, unless its start is unknown or its scan is in the read pool.
    pub fn position(&self) -> Option<BrokerFrame<'static>> {
        let encoder = self.encoder.as_ref()?.get()?;
        encoder.has_found_start.then(|| encoder.position())
    }
}

/// Scans the log for one reader, and encodes what it finds as frames.
struct ReadFrameEncoder {
    scan: LogScan,
    has_found_start: bool,
    /// The memory for a large batch among the frames of the last fill.
    memory: Option<BudgetPermit>,
}

impl ReadFrameEncoder {
    /// Appends frames to `out`. The caller sets the scan's budget first.
    fn fill(
        &mut self,
        out: &mut Vec<u8>,
        memory: &ResourceBudget,
    ) -> Result<ReadEncodingStopReason> {
        if !self.has_found_start {
            if !self.scan.find_start()? {
                return Ok(ReadEncodingStopReason::CaughtUp);
            }
            self.has_found_start = true;
            self.position().encode(out);
        }
        while out.len() < FILL_BYTES {
            let mut needed_memory = None;
            let reserve_memory = |payload_len| {
                // A large payload is in memory twice: in its frame, and in the scan's own copy.
                needed_memory = (payload_len > LARGE_FRAME_BYTES).then_some(2 * payload_len);
                self.memory = needed_memory.and_then(|bytes| memory.try_acquire(bytes));
                needed_memory.is_none() || self.memory.is_some()
            };
            match self.scan.next_item_if(reserve_memory) {
                Ok(Some(item)) => self.frame_for(item).encode(out),
                Ok(None) => return Ok(self.stop_scanning(needed_memory, out)),
                Err(error) if error.code() == ErrorCode::Corrupt => {
                    let json = TrailingBytes(&error.to_json());
                    BrokerFrame::Skipped { json }.encode(out);
                    self.position().encode(out);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(ReadEncodingStopReason::Behind)
    }

    /// Finds why the scan has returned no item, and tells the reader if its range has ended.
    fn stop_scanning(
        &self,
        needed_memory: Option<usize>,
        out: &mut Vec<u8>,
    ) -> ReadEncodingStopReason {
        if let Some(bytes) = needed_memory {
            ReadEncodingStopReason::NeedsMemory(bytes)
        } else if self.scan.is_out_of_budget() {
            ReadEncodingStopReason::Behind
        } else if self.scan.is_at_end() {
            self.position().encode(out);
            BrokerFrame::End {}.encode(out);
            ReadEncodingStopReason::Ended
        } else {
            ReadEncodingStopReason::CaughtUp
        }
    }

    #[inline]
    fn frame_for(&self, item: ScanItem) -> BrokerFrame<'_> {
        match item.body {
            ScanItemBody::Batch {
                batch,
                first,
                position,
                skip,
            } => BrokerFrame::Records {
                entry: item.global_seq,
                time: item.time,
                first,
                session: batch.session(),
                client_seq: batch.client_seq(),
                skip: skip as u32,
                flags: batch.flags() & (BatchHeader::CHECKPOINT | BatchHeader::CONDITION_FLAGS),
                position,
                crc: batch.payload().crc,
                stream: self.scan.stream_name(&batch),
                payload: TrailingBytes(self.scan.cursor.payload()),
            },
            ScanItemBody::Event(session, kind) => {
                let (kind, first, last) = kind.encode();
                BrokerFrame::Event {
                    entry: item.global_seq,
                    time: item.time,
                    session,
                    kind,
                    first,
                    last,
                    client: self.scan.client_name(session).unwrap_or_default(),
                }
            }
        }
    }

    /// The frame that tells the reader where to resume, at this broker or at another.
    fn position(&self) -> BrokerFrame<'static> {
        let (restart, end) = self.scan.resume_point();
        BrokerFrame::Position {
            restart,
            end,
            rests_on: self.scan.depends_on(),
            next_record: self.scan.last_passed().map_or(0, |record| record.0 + 1),
        }
    }
}
