//! [`Transport`], the interface through which a publisher reaches the sequencer.
//!
//! Calls go one way. The publisher's core calls the transport and lends it the session's state to
//! read. The transport answers with results and [`TransportEvent`]s, and only the core changes the
//! session. `shm.rs` implements the interface with lanes, and `tcp.rs` with broker connections.

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_protocol::{
    ClientIdentity, ClientSeq, GlobalSeq, MonotonicTime, Refusal, RegionIdentity,
    ServerPolicyForClients, SessionId, SessionNotice, StreamSeq, Verdict,
};

use super::errors::PublisherFailure;
use super::retained::{BatchRef, OutgoingHeader, RetainedBatch};
use super::session::{PublisherSessionState, SessionEnd};
use crate::batch::BatchOptions;
use crate::outbox::{BatchId, Outcome, TransportDeliveryGuarantee};

/// Carries one session's batches to the sequencer, and the sequencer's answers back. No method
/// blocks.
///
/// A new batch takes three calls: [`reserve`](Self::reserve), [`seal`](Self::seal) and
/// [`send`](Self::send). A resend takes only `send`.
pub trait Transport: Send {
    /// Reserves room for a new batch with `records_len` bytes of framed records, and writes
    /// `options` around that room. Returns false if there is no room now. Any later call that
    /// sends something else cancels the reservation.
    fn reserve(
        &mut self,
        session: &PublisherSessionState,
        records_len: usize,
        options: &BatchOptions,
    ) -> bool;

    /// The client's name and actor, as they begin each payload in the log.
    fn client_identity(&self, session: &PublisherSessionState) -> ClientIdentity;

    /// The reserved room for the framed records.
    fn reserved_records(&mut self) -> &mut [u8];

    /// If the reserved room is a buffer, swaps it with `payload` and returns true. The room must
    /// have been reserved for `payload.len()` bytes of records, with no options.
    fn exchange_reserved(&mut self, payload: &mut Vec<u8>) -> bool;

    /// Copies the records into the reserved room and computes the checksum. The caller must pass
    /// the result to [`send`](Self::send) or [`copy_out`](Self::copy_out) next.
    fn seal(&mut self, batch: BatchRef) -> RetainedBatch;

    /// Sends one copy of a batch. A batch that has just been sealed is always sent.
    fn send(
        &mut self,
        header: &OutgoingHeader,
        batch: &mut RetainedBatch,
        now: MonotonicTime,
    ) -> SendResult;

    /// A short cut through `reserve`, `seal` and `send`, for a batch of one record with no options.
    /// Returns `None`, having sent nothing, if the record must take those steps. Otherwise the
    /// batch is [in a lane](TransportDeliveryGuarantee::InLane).
    fn send_lone_record(&mut self, _: &OutgoingHeader, _record: &[u8]) -> Option<RetainedBatch> {
        None
    }

    /// Sends a request that has no payload.
    fn send_control(&mut self, request: SessionControlRequest, now: MonotonicTime) -> SendResult;

    /// Asks to open or resume the session if that is needed, and passes on everything buffered.
    fn flush(&mut self, session: &PublisherSessionState, now: MonotonicTime);

    /// Moves a batch's payload out of the transport's memory into a buffer of the batch's own.
    fn copy_out(&mut self, batch: &mut RetainedBatch);

    /// Takes back the buffer of a batch that has its outcome. Batches are released in order. A
    /// batch whose payload never left its lane has no buffer, and is not released.
    fn release(&mut self, id: BatchId, buffer: Vec<u8>);

    /// Returns the next event. The caller must apply each event to `session` before it asks for
    /// the next, and must keep asking until it gets `None`. The call after that polls again.
    fn next_event(
        &mut self,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Result<Option<TransportEvent>, PublisherFailure>;

    /// Checks whether the server has been replaced or has gone. The timeout runs only while the
    /// publisher `is_waiting`. Returns true if [`next_event`](Self::next_event) has a change to
    /// report.
    fn check_health(
        &mut self,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, PublisherFailure>;

    /// Releases the region or the connections for good.
    fn disconnect(&mut self);

    /// True if a verdict is known to be waiting. With `durable`, only verdicts on disk count. This
    /// is called for each record, so it must be cheap.
    fn has_unread_verdict(&self, durable: bool) -> bool;

    /// A short cut for a caller that waits for the only batch in flight. Spins up to `spins` times
    /// for that batch's verdict, and takes the verdict if it is a commit. With `durable`, only a
    /// verdict on disk counts. Anything else is left for [`next_event`](Self::next_event), and a
    /// transport that cannot tell without a system call returns at once.
    fn spin_for_commit(&mut self, _durable: bool, _spins: u32) -> Option<LoneCommit> {
        None
    }

    /// True if the last poll was so recent that a send need not pay for another.
    fn polled_recently(&self, now: MonotonicTime) -> bool;

    /// True if bytes that were sent are still buffered in this process.
    fn has_unsent(&self) -> bool;

    /// The last entry that is known to be on disk.
    fn durable(&self) -> u64;

    /// A value that changes whenever something may have happened that a caller waits for.
    fn stamp(&self) -> u64;

    /// Returns a handle that blocks until [`stamp`](Self::stamp) changes.
    fn wait_handle(&self) -> ProgressWaitHandle;

    /// The facts that the publisher needs only when it is starting, idle, closing or failing.
    fn status(&self, session: &PublisherSessionState) -> TransportStatus;
}

/// The result of [`Transport::spin_for_commit`].
pub struct LoneCommit {
    pub batch: BatchId,
    pub entry: GlobalSeq,
    /// The number of the batch's first record.
    pub first: StreamSeq,
    /// The value of [`Transport::durable`].
    pub durable: u64,
}

/// What a transport did with a copy of a batch, or with a control request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendResult {
    /// The transport has taken the copy or request.
    Sent(TransportDeliveryGuarantee),
    /// Nothing was sent, because every broker that could take a copy already carries one.
    #[cfg_attr(not(feature = "tcp"), expect(dead_code))]
    AlreadyInFlight,
    /// Nothing was sent, and the caller should try again later.
    NoRoom,
}

/// A request to the sequencer that has no payload.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "shm"), expect(dead_code))]
pub enum SessionControlRequest {
    /// Says that this batch will not be sent again.
    CannotRetry {
        batch: BatchId,
        session: SessionId,
        client_seq: ClientSeq,
    },
    /// Ends the session.
    Close(SessionId),
}

/// Something that a transport has learned, for the core to apply to the session.
/// Each transport reports only some of the variants.
#[cfg_attr(not(all(feature = "shm", feature = "tcp")), expect(dead_code))]
pub enum TransportEvent {
    /// The transport has reached a server, whose limits may differ from the previous server's.
    Connected {
        identity: RegionIdentity,
        policy: ServerPolicyForClients,
    },
    /// The log's entry `entry` opened a session. The client's session before it got as far as
    /// `previous`.
    SessionOpened {
        session: SessionId,
        entry: GlobalSeq,
        previous: ClientSeq,
    },
    /// The sequencer refused to open a session.
    OpenRefused { refusal: Refusal, last: ClientSeq },
    /// The sequencer's answer to a request to resume the session in a new region.
    ResumeAnswered(Verdict),
    /// The verdict that the log's entry `entry` gave on a copy of a batch, or on its cannot-retry.
    Verdict {
        batch: BatchId,
        verdict: Verdict,
        entry: GlobalSeq,
    },
    /// A retry request, or an event of the session. An event rests on the log's entries up to
    /// `entry`; for a retry request `entry` is zero.
    Notice {
        notice: SessionNotice,
        entry: GlobalSeq,
    },
    /// The copies of these batches that are in flight may never arrive, or never be answered.
    Missing(Vec<BatchId>),
    /// No verdict will come for this batch, so it must be sent again when its turn comes.
    Postponed(BatchId),
    /// A broker has reported the session's end, and other brokers may still owe verdicts.
    SessionEnding,
    /// The session has ended, and every verdict that will ever come has been reported.
    SessionEnded(SessionEnd),
    /// The transport is leaving a region whose entries after `survivor` are lost. It has reported
    /// every verdict up to `survivor`, so a batch without an outcome is not in the log. The
    /// payloads in its lanes stay readable until the next call of `next_event`.
    LeavingRegion { survivor: u64 },
    /// The brokers serve a new region, and the old region's entries after `survivor` are lost. A
    /// batch without an outcome may or may not be in the log.
    BrokersChangedRegion { survivor: u64 },
}

/// See [`Transport::status`].
pub struct TransportStatus {
    /// True if the reserved room is in shared memory, so that a record written there is not copied.
    pub uses_shared_memory: bool,
    /// True if the transport has timers, so that it needs the exact time with each new batch, and a
    /// recent poll before it. This never changes.
    pub needs_clock: bool,
    /// True while the transport waits for the sequencer to take the session up again.
    pub is_resuming: bool,
    /// True once the request to close has been answered, or never will be.
    pub is_closed: bool,
    /// True if the request to close may be lost unless the publisher waits for its answer.
    pub must_wait_for_close: bool,
    /// The outcome of the retained batches if the publisher gives up on finding a new server.
    pub outcome_if_abandoned: Outcome,
}
