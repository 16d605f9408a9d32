//! What a publisher needs of its transport, which is lanes in shared memory or connections to brokers.

use std::time::Duration;

use embarcadero_io::net::WaitHandle;
use embarcadero_protocol::{Error, MonotonicTime, RegionIdentity, SessionId, StreamId};

use super::run::SessionState;
use crate::Batch;
use crate::outbox::{BatchId, Outcome};
use crate::streams::StreamAddress;
use crate::wrapping::BatchOptions;

/// What an injected fault does to one copy of a batch, as a network might.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFault {
    Deliver,
    Delay(Duration),
    Duplicate(Duration),
    Drop,
}

/// Decides the fate of a batch's copy. The first is copy zero.
pub type Faults = Box<dyn FnMut(BatchId, u32) -> InjectedFault + Send>;

/// Ends a publisher. The batches that are on their way get this outcome.
pub struct Failure(pub Outcome, pub Error);

/// How a batch's bytes are laid out: `origin` of them, and then its records in their wrapping.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    origin: u8,
    /// Those of its wrapping.
    pub flags: u8,
    /// Of its framed records.
    pub size: u32,
}

impl Shape {
    #[inline]
    pub fn new(origin: usize, size: usize, wrapping: &BatchOptions) -> Self {
        Self {
            origin: origin as u8,
            flags: wrapping.flags(),
            size: size as u32,
        }
    }

    /// Where the records lie.
    #[inline]
    pub fn framed(self) -> std::ops::Range<usize> {
        let start = usize::from(self.origin) + BatchOptions::margins(self.flags).0;
        start..start + self.size as usize
    }
}

/// What a reserved batch is sent with.
#[derive(Clone, Copy)]
pub struct Cargo<'a> {
    /// The stream that it names, if it names one.
    pub stream: Option<StreamId>,
    pub records: u32,
    /// The end of its framed records, which is copied as the checksum is taken. Any bytes before that are
    /// [in place](Link::framed).
    pub tail: &'a [u8],
}

/// A retained batch.
pub struct Body {
    pub records: u32,
    pub shape: Shape,
    /// The one that it names, if it names one.
    pub stream: Option<StreamId>,
    pub crc: u32,
    pub copies: u32,
    pub bytes: Bytes,
    /// Over TCP: a bit for each broker that is to answer a copy.
    pub carriers: u64,
    /// Over TCP: the copies that have had no answer. Any of them may be in the log.
    pub unanswered: u32,
}

pub enum Bytes {
    InLane { port: usize, at: u64, len: usize },
    Owned(Vec<u8>),
}

impl Body {
    /// One that has yet to be sent.
    pub fn new(
        Cargo {
            stream, records, ..
        }: Cargo,
        shape: Shape,
        crc: u32,
        bytes: Bytes,
    ) -> Self {
        Self {
            records,
            shape,
            stream,
            crc,
            copies: 0,
            bytes,
            carriers: 0,
            unanswered: 0,
        }
    }

    /// A broker is given a copy, or word that there will be none, and owes an answer.
    pub fn hand_to(&mut self, broker: usize) {
        self.carriers |= 1 << broker;
        self.unanswered += 1;
    }

    /// Its bytes, once they are its own.
    pub fn payload(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Owned(payload) => payload,
            Bytes::InLane { .. } => unreachable!("it is copied out of its lane first"),
        }
    }

    /// What its program gave, once its bytes are its own. Its stream is no newer than `newest_stream`.
    pub fn to_batch(&self, newest_stream: Option<StreamAddress>) -> Batch {
        let Shape {
            origin,
            flags,
            size,
        } = self.shape;
        let (wrapping, framed) =
            BatchOptions::read(flags, size as usize, &self.payload()[origin.into()..]);
        Batch {
            framed: framed.to_vec(),
            records: self.records,
            stream: self
                .stream
                .zip(newest_stream)
                .map(|(id, newest)| StreamAddress { id, ..newest }),
            options: wrapping,
            ..Batch::new()
        }
    }
}

/// Nothing here blocks.
pub trait Transport: Send {
    /// Whether a verdict is known to be waiting, or one that is `durable`. It is asked for every record.
    fn has_news(&self, durable: bool) -> bool;

    /// Whether it has looked for news so lately that a send need not pay for another look.
    fn is_fresh(&self, _now: MonotonicTime) -> bool {
        false
    }

    /// Whether bytes of what was sent are still in this process.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Whether it waits for the sequencer to take the session up again.
    fn is_resuming(&self, run: &SessionState) -> bool;

    /// Whether the request to close has been answered, or will not be.
    fn is_closed(&self) -> bool;

    /// Whether a request to close may be lost unless its answer is waited for.
    fn must_see_close(&self) -> bool {
        false
    }

    /// The log's id and its incarnation, which are zero until they are known.
    fn identity(&self) -> RegionIdentity;

    /// The last entry that is known to be on disk.
    fn durable(&self) -> u64;

    /// Changes whenever something may have happened that a caller waits for.
    fn stamp(&self) -> u64;

    /// Waits for that.
    fn vigil(&self) -> WaitHandle;

    /// Makes room for a new batch with `size` bytes of framed records, if there is any.
    fn reserve(&mut self, run: &SessionState, size: usize, wrapping: &BatchOptions) -> bool;

    /// Where the reserved batch's framed records go.
    fn framed(&mut self) -> &mut [u8];

    /// Sends the reserved batch, and has the outbox retain it.
    fn send(&mut self, run: &mut SessionState, cargo: Cargo, now: MonotonicTime) -> BatchId;

    /// Gives the outbox the new verdicts and notices.
    fn receive(&mut self, run: &mut SessionState, now: MonotonicTime) -> Result<(), Failure>;

    /// Asks for a session if there is none, and sends what the outbox wants sent while there is room.
    fn transmit(&mut self, run: &mut SessionState, now: MonotonicTime);

    /// Follows the log to its next server, and says whether it has. It fails if what the publisher
    /// `is_waiting` for will never come.
    fn check_health(
        &mut self,
        run: &mut SessionState,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, Failure>;

    /// The outcome of the retained batches, if the publisher stops as it finds a new server.
    fn outcome_if_stopped(&self) -> Outcome;

    /// Asks to end the session, if there is room to.
    fn close(&mut self, session: SessionId, now: MonotonicTime);

    /// Makes the bytes of a batch its own.
    fn reclaim(&self, _body: &mut Body) {}

    /// A batch has its outcome.
    fn retire(&mut self, _body: Body) {}

    /// Lets go of the region or the brokers, for good.
    fn let_go(&mut self);
}
