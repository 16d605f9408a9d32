//! [`Publisher`]: the handle that a program sends with. It takes the lock around a
//! [`PublisherCore`], which never blocks, and does the waiting.
//!
//! A batch passes through three files on its way out:
//!
//! 1. Here, [`Publisher::send`] gives the record to the core.
//! 2. `core.rs` gathers records into a batch, and gives the batch to the transport.
//! 3. `shm.rs` writes the batch into a lane, or `tcp.rs` gives it to the connection to a broker.
//!
//! | other file | holds |
//! | --- | --- |
//! | `builder.rs` | the options, and the choice of transport |
//! | `accumulator.rs` | the batch being filled, and the lock-free way to add to it in a burst |
//! | `flusher.rs` | the lock, and the thread that sends while the program is busy elsewhere |
//! | `transport.rs` | the trait that `shm.rs` and `tcp.rs` implement, and their events |
//! | `session.rs`, `retained.rs` | the session's state, and the batches in flight |
//! | `outcomes.rs`, `append.rs`, `append_queue.rs`, `errors.rs` | what the program is told about its batches |

mod accumulator;
mod append;
mod append_queue;
mod builder;
mod core;
pub(crate) mod errors;
mod flusher;
mod outcomes;
pub(crate) mod retained;
pub(crate) mod session;
#[cfg(feature = "shm")]
mod shm;
#[cfg(feature = "tcp")]
mod tcp;
pub(crate) mod transport;

use std::future::poll_fn;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use embarcadero_io::{BlockingPool, HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::admin::{AdminCall, AdminReply, unexpected_reply};
use embarcadero_protocol::attributes::NewRecord;
use embarcadero_protocol::records::RecordLengthPrefix;
use embarcadero_protocol::{ClientSeq, Error, ErrorCode, Result, SessionId, StreamSeq};
use embarcadero_shm::fork::{ForkGeneration, NoDropAfterFork};

pub use self::append::Receipt;
use self::append::{PendingAppend, StreamSeqRangeSearch};
pub use self::builder::{Ack, PublisherBuilder};
pub use self::core::PublisherCore;
pub use self::errors::TOO_LARGE_HELP;
use self::flusher::{FlusherThread, PublisherLock, PublisherLockedState};
use self::outcomes::FailedBatchCounts;
pub use self::outcomes::{Report, Totals};
use crate::batch::Batch;
use crate::log::Log;
use crate::outbox::BatchId;

/// Sends records in one session.
///
/// The publisher gathers records into batches by itself. A record is sent at once when the
/// publisher has no batch in flight. Records that come less than 200 ns apart share a batch for 16
/// µs, and no record waits much longer than 200 µs.
///
/// Every batch is retained until its outcome, and is sent again if the sequencer asks. The
/// publisher's own thread does that if the program is busy elsewhere. The session survives a crash
/// or a restart of the server, or of any broker.
///
/// Once thousands of records have come less than 200 ns apart, the process makes the system call
/// `membarrier`. A seccomp filter may refuse that call with an error, which only makes each `send`
/// take a lock.
///
/// A clone is another handle on the same session, for another thread. While there are several
/// handles, each `send` takes a lock. Dropping the last handle flushes, for the
/// [timeout](PublisherBuilder::timeout) at most, and closes the session.
///
/// A publisher belongs to the process that opened it. In a forked child its calls fail, and
/// dropping it does nothing, so the child must open its own.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// let mut publisher = log.publisher().open()?;
/// std::thread::scope(|scope| {
///     for desk in ["rates", "credit"] {
///         let mut publisher = publisher.clone();
///         scope.spawn(move || publisher.send(desk.as_bytes()));
///     }
/// });
/// assert_eq!(publisher.flush()?.records, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Publisher {
    lock: PublisherLock,
    owner: Arc<SessionCloseGuard>,
    idle: IdleStrategy,
    /// Failure counts at this handle's last flush, so that each handle reports a failure once.
    failures_at_last_flush: FailedBatchCounts,
    /// Holds a claimed record that is not written in a lane, after its length prefix.
    claim_buffer: Vec<u8>,
}

impl Publisher {
    fn start(core: PublisherCore, ack: Ack, timeout: Duration) -> Result<Self> {
        let idle = IdleStrategy::new(core.session.policy.spin_only);
        let uses_shared_memory = core.transport_status().uses_shared_memory;
        let flusher = FlusherThread::start(core)?;
        Ok(Self {
            lock: flusher.lock.clone(),
            owner: Arc::new(SessionCloseGuard {
                flusher: NoDropAfterFork::new(flusher),
                ack,
                idle: idle.clone(),
                timeout,
                uses_shared_memory,
            }),
            idle,
            failures_at_last_flush: FailedBatchCounts::default(),
            claim_buffer: Vec::new(),
        })
    }

    /// Sends a copy of a record, waiting for room if need be. Returns the id of the record's batch.
    #[inline(always)]
    pub fn send(&mut self, record: &[u8]) -> Result<BatchId> {
        if let Some(id) = self.send_without_lock(record) {
            return Ok(id);
        }
        match self.try_send_with_lock(record)? {
            Some(id) => Ok(id),
            None => self.send_when_there_is_room(record),
        }
    }

    /// Like [`send`](Self::send), but returns `None`, having sent nothing, if there is no room now.
    #[inline]
    pub fn try_send(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        match self.send_without_lock(record) {
            Some(id) => Ok(Some(id)),
            None => self.try_send_with_lock(record),
        }
    }

    /// The part of [`send`](Self::send) that calls nothing, for the C library. Returns false,
    /// having sent nothing, unless the record is short and comes in a sustained burst.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_send_short(&mut self, record: &[u8]) -> bool {
        self.lock.owner.is_current()
            && self
                .lock
                .burst
                .as_mut()
                .is_some_and(|it| it.send_short(record))
    }

    /// The fast path, which the session's only handle takes during a sustained burst. The lock
    /// would cost such a burst more than its records do.
    #[inline(always)]
    fn send_without_lock(&mut self, record: &[u8]) -> Option<BatchId> {
        if !self.lock.owner.is_current() {
            return None;
        }
        self.lock.burst.as_mut()?.send(record)
    }

    #[cold]
    fn send_when_there_is_room(&mut self, record: &[u8]) -> Result<BatchId> {
        self.block_on(|core| core.try_send(record))
    }

    #[inline(never)]
    fn try_send_with_lock(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        self.attempt_with_lock(|core| core.try_send(record))
    }

    /// Makes one attempt to send a record, and lets the next ones bypass the lock if they are a
    /// burst.
    #[inline(always)]
    fn attempt_with_lock(
        &mut self,
        send: impl FnMut(&mut PublisherCore) -> Result<Option<BatchId>>,
    ) -> Result<Option<BatchId>> {
        self.lock.require_same_process()?;
        self.lock.burst = None;
        let mut locked = self.lock.mutex.lock();
        let sent = locked.attempt_in_turn(&mut None, send);
        locked.wake_flusher_if_needed();
        if self.is_only_handle() && !locked.appends.has_unsent() {
            self.lock.burst = locked.core.burst_appender();
        }
        sent
    }

    /// How often a wait for an answer may spin before it releases the lock. Only the flusher can be
    /// kept waiting by the session's only handle.
    #[inline]
    fn spins_under_lock(&self) -> u32 {
        if self.is_only_handle() {
            self.idle.spins()
        } else {
            0
        }
    }

    #[inline]
    fn is_only_handle(&self) -> bool {
        Arc::strong_count(&self.owner) == 1
    }

    /// Like [`send`](Self::send), for a record with a record key, headers, a timestamp or a null
    /// value. Fails with `TOO_LARGE` if an attribute is over its limit.
    pub fn send_record(&mut self, record: &NewRecord) -> Result<BatchId> {
        if let Some(data) = record.plain_data() {
            return self.send(data);
        }
        if self.lock.owner.is_current()
            && let Some(id) = self
                .lock
                .burst
                .as_mut()
                .and_then(|burst| burst.send_record(record))
        {
            return Ok(id);
        }
        match self.attempt_with_lock(|core| core.try_send_record(record))? {
            Some(id) => Ok(id),
            None => self.block_on(|core| core.try_send_record(record)),
        }
    }

    /// Sends these records as one batch, which is committed whole or not at all.
    pub fn send_batch(&mut self, batch: &Batch) -> Result<BatchId> {
        self.block_on(|core| core.try_send_batch(batch))
    }

    /// Sends a batch, waits for its own [acknowledgement](PublisherBuilder::ack), and says where
    /// the batch is. A refusal is this call's error, and no [`flush`](Self::flush) repeats it
    /// unless it has [ended the session](PublisherBuilder::stop_on_refusal). Later appends then get
    /// [`ErrorCode::SessionInvalidated`].
    ///
    /// A publisher that independent requests share wants
    /// [`stop_on_refusal(false)`](PublisherBuilder::stop_on_refusal), or else one request's refusal
    /// fails all the others.
    ///
    /// Clones of a publisher can append at the same time. To keep many batches in flight from one
    /// thread, use [`append_async`](Self::append_async), or [`send_batch`](Self::send_batch) and
    /// [`outcomes`](PublisherBuilder::outcomes).
    pub fn append(&mut self, batch: &Batch) -> Result<Receipt> {
        let pending = self.block_on(|core| PendingAppend::try_begin(core, batch))?;
        let mut spins = self.spins_under_lock();
        let settled = self.block_on(|core| pending.try_finish(core, std::mem::take(&mut spins)))?;
        match Receipt::from_outcome(settled.report.outcome) {
            Some(receipt) => Ok(receipt),
            None => pending.find_in_log(&self.log(), settled),
        }
    }

    /// Lends `len` bytes to write a record in, waiting for room if need be.
    ///
    /// If this is the session's only handle and the log is attached through its directory, the
    /// bytes are in shared memory, and are never copied. Otherwise they are a buffer, so that the
    /// other handles can send meanwhile, even from the same thread or task. Over TCP, the publisher
    /// sends from that buffer and retains it, with no copy. The record takes its place in the
    /// session's order when it is committed.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let mut publisher = server.log().publisher().open()?;
    /// let mut claim = publisher.claim(8)?;
    /// claim.bytes().copy_from_slice(&42u64.to_le_bytes());
    /// claim.commit();
    /// # assert_eq!(publisher.flush()?.records, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn claim(&mut self, len: usize) -> Result<Claim<'_>> {
        let owner = self.lock.owner;
        // The claim borrows this handle, so no clone can appear while the claim lasts.
        if self.owner.uses_shared_memory && self.is_only_handle() {
            let lock = &self.lock;
            return retry_until_done(lock, &mut self.idle, || {
                let mut locked = lock.lock();
                let Some(offset) = locked.attempt_in_turn(&mut None, |core| core.try_claim(len))?
                else {
                    return Ok(None);
                };
                let storage = ClaimStorage::Lane { locked, offset };
                Ok(Some(Claim { storage, owner }))
            });
        }
        // The room is not kept. Waiting for it checks the size, and makes a wait in `commit` rare.
        self.block_on(|core| core.try_claim(len))?;
        let prefix = RecordLengthPrefix::new(len as u32);
        let offset = prefix.as_bytes().len();
        self.claim_buffer.resize(offset + len, 0);
        self.claim_buffer[..offset].copy_from_slice(prefix.as_bytes());
        let storage = ClaimStorage::Buffer {
            publisher: self,
            offset,
        };
        Ok(Claim { storage, owner })
    }

    /// Sends the record that starts at `offset` in the claim buffer.
    fn send_claim_buffer(&mut self, offset: usize) -> BatchId {
        let mut framed = std::mem::take(&mut self.claim_buffer);
        let id = match self.block_on(|core| core.try_send_framed(&mut framed)) {
            Ok(id) => id,
            Err(error) => self
                .lock
                .with_core(|core| core.hand_back(&framed[offset..], error)),
        };
        self.claim_buffer = framed;
        id
    }

    /// Waits until everything sent so far has the [acknowledgement](PublisherBuilder::ack) asked
    /// for.
    ///
    /// Fails if batches have been lost or refused since this handle's last flush, even if the
    /// session goes on. After an error that ends the session,
    /// [`take_uncommitted`](Self::take_uncommitted) returns the batches that were not committed.
    pub fn flush(&mut self) -> Result<Totals> {
        self.flush_with(self.owner.ack)
    }

    /// Like [`flush`](Self::flush), but returns `None` if it would have to wait.
    pub fn try_flush(&mut self) -> Result<Option<Totals>> {
        self.lock.require_same_process()?;
        let ack = self.owner.ack;
        let flushed = self.lock.attempt_in_turn(&mut None, |core| {
            try_flush_through(core, core.newest_batch(), ack, 0)
        })?;
        flushed.map(|it| self.report_flush(it)).transpose()
    }

    /// Waits for every outcome, even if no acknowledgement was asked for.
    #[doc(hidden)]
    pub fn wait_for_outcomes(&mut self) -> Result<Totals> {
        self.flush_with(Ack::Ordered)
    }

    fn flush_with(&mut self, ack: Ack) -> Result<Totals> {
        self.lock.require_same_process()?;
        self.lock.burst = None;
        let spins = self.spins_under_lock();
        let mut locked = self.lock.mutex.lock();
        // The flush does not wait for the batches that other handles send after it has begun.
        let mut through = None;
        let mut attempt = |core: &mut PublisherCore, spins| {
            let through = *through.get_or_insert(core.newest_batch());
            try_flush_through(core, through, ack, spins)
        };
        let flushed = locked.attempt_in_turn(&mut None, |core| attempt(core, spins));
        locked.wake_flusher_if_needed();
        drop(locked);
        let flushed = match flushed? {
            Some(flushed) => flushed,
            None => self.block_on(|core| attempt(core, 0))?,
        };
        self.report_flush(flushed)
    }

    /// Fails if any batch has failed since this handle's last flush.
    #[inline(always)]
    fn report_flush(&mut self, flushed: CountsAtFlush) -> Result<Totals> {
        let earlier = std::mem::replace(&mut self.failures_at_last_flush, flushed.failures);
        if self.owner.ack != Ack::None
            && let Some(error) = flushed.failures.error_since(&earlier)
        {
            return Err(error);
        }
        Ok(flushed.totals)
    }

    /// Waits for every outcome and, if this is the last handle, ends the session.
    pub fn close(mut self) -> Result<Totals> {
        self.lock.require_same_process()?;
        let totals = self.wait_for_outcomes();
        if let Some(mut owner) = Arc::into_inner(self.owner) {
            owner.close_session();
            owner.wait_until(|core| core.transport_status().is_closed);
        }
        totals
    }

    /// Returns the error that has ended the session, if there is one.
    #[doc(hidden)]
    pub fn require_alive(&self) -> Result<()> {
        self.lock.require_same_process()?;
        self.lock.lock().core.require_alive()
    }

    /// What has become of the batches so far.
    pub fn totals(&self) -> Totals {
        self.with_core_or_default(|core| core.totals())
    }

    /// How far this client's previous session got, or zero. `None` until the session is open.
    pub fn previous(&self) -> Option<ClientSeq> {
        self.with_core_or_default(|core| core.session.previous)
    }

    /// The last [checkpoint](Batch::set_checkpoint) that this client has committed to the
    /// publisher's own stream, in this session or an earlier one. Ask before sending anything to
    /// learn where to resume.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// let mut batch = embarcadero::Batch::new();
    /// batch.push(b"row 7");
    /// batch.set_checkpoint(7u128.to_le_bytes());
    /// log.publisher().client("importer").open()?.send_batch(&batch)?;
    ///
    /// let mut resumed = log.publisher().client("importer").open()?;
    /// assert_eq!(resumed.checkpoint()?.map(u128::from_le_bytes), Some(7));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn checkpoint(&mut self) -> Result<Option<[u8; 16]>> {
        self.lock.require_same_process()?;
        self.lock.with_core(|core| core.require_checkpoints())?;
        let session = self.wait_for_session()?;
        let call = self.lock.with_core(|core| AdminCall::Checkpoint {
            session,
            stream: core.session.own_stream(),
            client: core.session.config.client.clone(),
        });
        let log = self.log();
        let started = Instant::now();
        loop {
            match log.call(&call) {
                Ok(AdminReply::Checkpoint(checkpoint)) => return Ok(checkpoint),
                Ok(_) => return Err(unexpected_reply()),
                Err(error)
                    if error.code() == ErrorCode::NoServer
                        && started.elapsed() < self.owner.timeout =>
                {
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The batches that were handed back when the session ended, in the order sent, including any
    /// whose refusal ended it. None of them is in the log, so a new publisher can
    /// [send](Self::send_batch) them.
    pub fn take_uncommitted(&mut self) -> Vec<Batch> {
        self.with_core_or_default(PublisherCore::take_uncommitted)
    }

    /// The numbers of the publisher's first and last records in its own stream. The verdict on a
    /// resend has no numbers, so this may have to find them in the log.
    #[doc(hidden)]
    pub fn stream_seq_range(&self) -> (Option<StreamSeq>, Option<StreamSeq>) {
        let search = StreamSeqRangeSearch::new(&self.lock.lock().core);
        (search.first(), search.last())
    }

    fn wait_for_session(&mut self) -> Result<SessionId> {
        self.block_on(|core| {
            core.advance();
            core.require_alive()?;
            Ok(core.session())
        })
    }

    fn log(&self) -> Log {
        self.lock.lock().core.log.clone()
    }

    /// For the calls that cannot fail. A forked child gets the default value.
    fn with_core_or_default<T: Default>(&self, work: impl FnOnce(&mut PublisherCore) -> T) -> T {
        if self.lock.owner.is_current() {
            self.lock.with_core(work)
        } else {
            T::default()
        }
    }

    /// Repeats `attempt` under the lock until it fails or gives a value.
    #[inline]
    fn block_on<T>(
        &mut self,
        mut attempt: impl FnMut(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<T> {
        self.lock.burst = None;
        let mut turn = None;
        retry_until_done(&self.lock, &mut self.idle, || {
            self.lock.attempt_in_turn(&mut turn, &mut attempt)
        })
    }
}

/// The async calls never block, and work on any executor: the publisher's own thread wakes the
/// task.
impl Publisher {
    /// Like [`send`](Self::send). Safe to cancel: the record has then not been sent.
    pub async fn send_async(&mut self, record: &[u8]) -> Result<BatchId> {
        self.retry_async(|core| core.try_send(record)).await
    }

    /// Like [`send_record`](Self::send_record). Safe to cancel: the record has then not been sent.
    pub async fn send_record_async(&mut self, record: &NewRecord<'_>) -> Result<BatchId> {
        self.retry_async(|core| core.try_send_record(record)).await
    }

    /// Like [`send_batch`](Self::send_batch). Safe to cancel: the batch has then not been sent.
    pub async fn send_batch_async(&mut self, batch: &Batch) -> Result<BatchId> {
        self.retry_async(|core| core.try_send_batch(batch)).await
    }

    /// Like [`append`](Self::append). The future borrows neither the publisher nor the batch, so
    /// one task can keep thousands in flight.
    ///
    /// The batch takes its place in the session's order at this call, and is sent without being
    /// polled. If there is no room, a copy waits in the publisher for as long as the future lives.
    /// Not safe to cancel: the batch may or may not be appended, which a
    /// [key](Batch::set_key) makes safe to repeat.
    ///
    /// ```
    /// # async fn import(log: embarcadero::Log, rows: Vec<String>) -> embarcadero::Result<()> {
    /// let publisher = log.publisher().stop_on_refusal(false).open_async().await?;
    /// let appends = rows.iter().map(|row| {
    ///     let mut batch = embarcadero::Batch::new();
    ///     batch.push(row.as_bytes());
    ///     publisher.append_async(&batch)
    /// });
    /// let receipts = futures_util::future::try_join_all(appends).await?;
    /// # Ok(()) }
    /// ```
    pub fn append_async(
        &self,
        batch: &Batch,
    ) -> impl Future<Output = Result<Receipt>> + Send + use<> {
        let begun = self.lock.require_same_process().map(|()| {
            let locked = &mut *self.lock.lock();
            if locked.appends.is_empty() {
                locked.wake_flusher();
            }
            (
                locked.appends.begin(&mut locked.core, batch),
                locked.core.log.clone(),
            )
        });
        let owner = self.lock.owner;
        async move {
            let (task, log) = begun?;
            owner.require_current().map_err(Error::inherited)?;
            let (pending, settled) = task.await?;
            match Receipt::from_outcome(settled.report.outcome) {
                Some(receipt) => Ok(receipt),
                None => pending.find_in_log_async(&log, settled).await,
            }
        }
    }

    /// Like [`flush`](Self::flush). Safe to cancel.
    pub async fn flush_async(&mut self) -> Result<Totals> {
        let mut through = None;
        let ack = self.owner.ack;
        let attempt = |core: &mut PublisherCore| {
            let through = *through.get_or_insert(core.newest_batch());
            try_flush_through(core, through, ack, 0)
        };
        let flushed = self.retry_async(attempt).await?;
        self.report_flush(flushed)
    }

    /// Like [`checkpoint`](Self::checkpoint). Safe to cancel. It uses a thread until it has ended.
    pub async fn checkpoint_async(&mut self) -> Result<Option<[u8; 16]>> {
        let mut handle = self.clone();
        BlockingPool::once(move || handle.checkpoint()).await
    }

    /// Like [`close`](Self::close). Use it for the last handle, whose drop would block. It uses a
    /// thread until it has ended, and goes on if it is cancelled after its first poll.
    pub async fn close_async(self) -> Result<Totals> {
        BlockingPool::once(|| self.close()).await
    }

    /// The async form of [`block_on`](Self::block_on).
    async fn retry_async<T>(
        &self,
        mut attempt: impl FnMut(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut turn = None;
        poll_fn(|context| {
            self.lock.require_same_process()?;
            self.lock.poll(context.waker(), |locked| {
                locked.attempt_in_turn(&mut turn, &mut attempt).transpose()
            })
        })
        .await
    }
}

impl std::fmt::Debug for Publisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Publisher")
            .field("totals", &self.totals())
            .finish_non_exhaustive()
    }
}

/// Repeats `attempt` until it fails or gives a value. Between attempts it waits for the transport
/// to make progress, and checks the server's health.
#[inline]
fn retry_until_done<T>(
    lock: &PublisherLock,
    idle: &mut IdleStrategy,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    lock.require_same_process()?;
    if let Some(result) = attempt().transpose() {
        return result;
    }
    loop {
        let wait_handle = lock.lock().core.transport.wait_handle();
        match wait_handle.wait(idle, HEALTH_CHECK_INTERVAL, || attempt().transpose()) {
            Some(result) => return result,
            None => lock.with_core(PublisherCore::check_health),
        }
    }
}

/// The publisher's counts at the moment that a flush completed.
struct CountsAtFlush {
    totals: Totals,
    failures: FailedBatchCounts,
}

/// Sends the batches up to `through`. Returns `None` until they have the acknowledgement `ack`, for
/// which it spins up to `spins` times.
#[inline(always)]
fn try_flush_through(
    core: &mut PublisherCore,
    through: BatchId,
    ack: Ack,
    spins: u32,
) -> Result<Option<CountsAtFlush>> {
    let is_sent = |core: &PublisherCore| core.session.outbox.next_id() > through;
    if is_sent(core) {
        // Records that came after the flush began are left to fill their batch.
        core.advance_after_spin(if ack == Ack::None { 0 } else { spins });
    } else {
        core.try_send_accumulated()?;
        core.write_unsent();
    }
    // A failure that came after these batches were committed does not fail their flush.
    let first_abandoned = core.session.outcomes.first_abandoned;
    if core.totals().last_committed < through || first_abandoned.is_some_and(|id| id <= through) {
        core.require_alive()?;
    }
    let is_done = if ack == Ack::None {
        is_sent(core) && !core.transport.has_unsent()
    } else {
        core.is_settled_through(through)
    };
    Ok(is_done.then(|| CountsAtFlush {
        totals: core.totals(),
        failures: core.session.outcomes.failures,
    }))
}

/// Shared by all handles of a publisher. It closes the session, and stops the flusher, when the
/// last handle is dropped.
struct SessionCloseGuard {
    flusher: NoDropAfterFork<FlusherThread>,
    ack: Ack,
    idle: IdleStrategy,
    timeout: Duration,
    uses_shared_memory: bool,
}

impl SessionCloseGuard {
    /// Drives the publisher until `is_done`, a failure or the timeout.
    fn wait_until(&mut self, is_done: impl Fn(&PublisherCore) -> bool) {
        let started = Instant::now();
        let lock = &self.flusher.lock;
        let _ = retry_until_done(lock, &mut self.idle, || {
            let done = lock.attempt_in_turn(&mut None, |core| {
                core.try_send_accumulated()?;
                core.advance();
                Ok(is_done(core).then_some(()))
            })?;
            Ok(done.or((started.elapsed() > self.timeout).then_some(())))
        });
    }

    fn close_session(&mut self) {
        self.wait_until(|core| core.is_settled_through(core.newest_batch()));
        self.flusher.lock.with_core(PublisherCore::close);
        self.wait_until(|core| {
            let status = core.transport_status();
            !status.must_wait_for_close || status.is_closed
        });
    }
}

impl Drop for SessionCloseGuard {
    fn drop(&mut self) {
        if self.flusher.owner().is_current() {
            self.close_session();
        }
    }
}

/// Room for one record, from [`Publisher::claim`]. Dropping a claim sends nothing.
///
/// # Panics
/// The methods panic in a child that was forked while the claim was held.
#[must_use = "a claim sends nothing until it is committed"]
pub struct Claim<'a> {
    storage: ClaimStorage<'a>,
    owner: ForkGeneration,
}

/// Where the bytes of a [`Claim`] are.
enum ClaimStorage<'a> {
    /// At `offset` in the records that are reserved in a lane. The publisher stays locked.
    Lane {
        locked: MutexGuard<'a, PublisherLockedState>,
        offset: usize,
    },
    /// At `offset` in the handle's `claim_buffer`. The publisher is not locked.
    Buffer {
        publisher: &'a mut Publisher,
        offset: usize,
    },
}

impl Claim<'_> {
    /// The record's bytes. Until they are written, they are whatever the lane or the buffer held
    /// before.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.assert_not_forked();
        match &mut self.storage {
            ClaimStorage::Lane { locked, offset } => {
                &mut locked.core.transport.reserved_records()[*offset..]
            }
            ClaimStorage::Buffer { publisher, offset } => &mut publisher.claim_buffer[*offset..],
        }
    }

    /// Sends the record as a batch of its own. If other handles have used up the room since the
    /// claim, this waits for more, as [`send`](Publisher::send) does. If the session has ended
    /// since, the record is [handed back](Publisher::take_uncommitted), and the next call that can
    /// fail says why.
    pub fn commit(self) -> BatchId {
        self.assert_not_forked();
        match self.storage {
            ClaimStorage::Lane { mut locked, .. } => {
                let id = locked.core.commit_claim(&[]);
                locked.wake_flusher_if_needed();
                id
            }
            ClaimStorage::Buffer { publisher, offset } => publisher.send_claim_buffer(offset),
        }
    }

    fn assert_not_forked(&self) {
        self.owner
            .require_current()
            .expect("a claim cannot be used after a fork");
    }
}
