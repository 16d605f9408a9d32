//! The publisher as programs see it: handles that block, around a [`PublisherCore`] that does not.

mod account;
mod awaiting;
mod bounds;
mod builder;
mod claim;
mod core;
mod explain;
mod filling;
mod inbox;
mod lanes;
mod link;
mod receipt;
mod run;
mod stripes;
mod tender;

use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::admin::{AdminCall, AdminReply, unexpected_reply};
use embarcadero_protocol::{ClientSeq, Error, ErrorCode, Result, SessionId};
use embarcadero_shm::fork::ProcessBound;

use self::account::Setbacks;
use self::tender::{Tender, Tenure};
use crate::{Batch, BatchId};

pub use builder::{Ack, PublisherBuilder};
pub use claim::Claim;
pub use link::InjectedFault;
pub use receipt::Receipt;

pub use self::account::{Report, Totals};
pub use self::core::PublisherCore;

/// The advice that goes with a `TOO_LARGE` error.
pub const TOO_LARGE_HELP: &str =
    "split it, or raise batch.max_size, which region.size limits to a quarter of a lane";

/// Sends records in one session.
///
/// Records are gathered into batches by themselves: one goes at once when the log is idle, those that
/// come less than 200 ns apart share a batch for 16 µs, and none waits much longer than 200 µs.
///
/// Every batch is retained until its outcome, and sent again if the sequencer asks, by a thread of the
/// publisher's own if the program is busy elsewhere. The session goes on through a crash or a restart of
/// the server, or of any broker.
///
/// Once thousands of records have come that close together, the process makes the system call
/// `membarrier`. A seccomp filter may refuse that with an error, which only makes each `send` take a lock.
///
/// A clone is another handle on the same session, for another thread. While there are several, each
/// `send` takes a lock. Dropping the last handle flushes, for the [timeout](PublisherBuilder::timeout) at
/// most, and closes the session.
///
/// A publisher belongs to the process that opened it. In a forked child its calls fail, and dropping it
/// does nothing, so the child opens its own.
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
    tender: Tender,
    session: Arc<Session>,
    idler: IdleStrategy,
    /// Those at this handle's last flush. Each handle hears of each once.
    flushed: Setbacks,
    /// Holds a claimed record that is not written in place.
    claim_buffer: Vec<u8>,
}

/// What the handles share.
struct Session {
    tenure: ProcessBound<Tenure>,
    ack: Ack,
    idler: IdleStrategy,
    timeout: Duration,
    /// True if batches go through shared memory, and not through brokers.
    is_local: bool,
}

impl Publisher {
    fn new(core: PublisherCore, ack: Ack, timeout: Duration) -> Result<Self> {
        let idler = IdleStrategy::new(core.run.policy.spin_only);
        let is_local = core.log.remote().is_none();
        let tenure = ProcessBound::new(Tenure::start(core)?);
        let session = Session {
            tenure,
            ack,
            idler: idler.clone(),
            timeout,
            is_local,
        };
        let tender = session.tenure.tender.clone();
        Ok(Self {
            tender,
            session: Arc::new(session),
            idler,
            flushed: Setbacks::default(),
            claim_buffer: Vec::new(),
        })
    }

    fn await_session(&mut self) -> Result<SessionId> {
        self.block_on(|core| {
            core.advance();
            core.require_alive().map(|()| core.session())
        })
    }

    /// Sends a copy of a record, waiting for room if need be. Returns the batch that it is in.
    #[inline(always)]
    pub fn send(&mut self, record: &[u8]) -> Result<BatchId> {
        match self.tender.gather(record) {
            Some(id) => Ok(id),
            None => self.send_locked(record),
        }
    }

    #[inline(never)]
    fn send_locked(&mut self, record: &[u8]) -> Result<BatchId> {
        let is_alone = self.is_alone();
        let tender = &self.tender;
        block_on(tender, &mut self.idler, || {
            tender.try_send(record, is_alone)
        })
    }

    fn is_alone(&self) -> bool {
        Arc::strong_count(&self.session) == 1
    }

    /// Like [`send`](Self::send), but returns `None`, having sent nothing, if there is no room now.
    #[inline]
    pub fn try_send(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        match self.tender.gather(record) {
            None => self.tender.try_send(record, self.is_alone()),
            gathered => Ok(gathered),
        }
    }

    /// Sends these records as one batch, which is committed whole or not at all.
    pub fn send_batch(&mut self, batch: &Batch) -> Result<BatchId> {
        self.block_on(|core| core.try_send_batch(batch))
    }

    /// Waits until everything sent so far has the [acknowledgement](PublisherBuilder::ack) asked for.
    ///
    /// It fails if batches have been lost or refused since this handle's last flush, even where
    /// the session goes on. After an error that ends the session,
    /// [`take_uncommitted`](Self::take_uncommitted) has what was not committed.
    pub fn flush(&mut self) -> Result<Totals> {
        self.flush_for(self.session.ack)
    }

    /// Like [`flush`](Self::flush), but returns `None` if it would have to wait.
    pub fn try_flush(&mut self) -> Result<Option<Totals>> {
        self.tender
            .owner
            .require_current()
            .map_err(Error::inherited)?;
        let ack = self.session.ack;
        let flushed = self
            .tender
            .with(|core| try_flush(core, core.newest(), ack))?;
        flushed.map(|flushed| self.review(flushed)).transpose()
    }

    /// Waits for every outcome and, if this is the last handle, ends the session.
    pub fn close(mut self) -> Result<Totals> {
        self.tender
            .owner
            .require_current()
            .map_err(Error::inherited)?;
        let settled = self.wait_for_outcomes();
        if let Some(mut session) = Arc::into_inner(self.session) {
            session.close();
            session.patiently(|core| core.link.is_closed());
        }
        settled
    }

    /// Waits for every outcome, even if no acknowledgement was asked for.
    #[doc(hidden)]
    pub fn wait_for_outcomes(&mut self) -> Result<Totals> {
        self.flush_for(Ack::Ordered)
    }

    fn flush_for(&mut self, ack: Ack) -> Result<Totals> {
        let mut through = None;
        let flushed = self.block_on(|core| {
            let through = *through.get_or_insert(core.newest());
            try_flush(core, through, ack)
        })?;
        self.review(flushed)
    }

    /// The error that has ended the session, if one has.
    #[doc(hidden)]
    pub fn require_alive(&self) -> Result<()> {
        self.tender
            .owner
            .require_current()
            .map_err(Error::inherited)?;
        self.tender.lock().core.require_alive()
    }

    /// What has become of the batches so far.
    pub fn totals(&self) -> Totals {
        self.with_or_default(|core| core.totals())
    }

    /// How far this client's session before this one got, or zero. `None` until the session is open.
    pub fn previous(&self) -> Option<ClientSeq> {
        self.with_or_default(|core| core.run.previous)
    }

    /// The last [checkpoint](Batch::set_checkpoint) that this client has committed to the publisher's own
    /// stream, in this session or an earlier one. Asked for before anything is sent, it says where to go on.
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
    /// let mut next_run = log.publisher().client("importer").open()?;
    /// assert_eq!(next_run.checkpoint()?.map(u128::from_le_bytes), Some(7));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn checkpoint(&mut self) -> Result<Option<[u8; 16]>> {
        self.tender
            .owner
            .require_current()
            .map_err(Error::inherited)?;
        let (log, stream, client) = self.tender.with(|core| {
            core.require_checkpoints().map(|()| {
                (
                    core.log.clone(),
                    core.run.stream(),
                    core.run.charter.client.clone(),
                )
            })
        })?;
        let session = self.await_session()?;
        let since = Instant::now();
        loop {
            match log.call(&AdminCall::Checkpoint {
                session,
                stream,
                client: client.clone(),
            }) {
                Err(error)
                    if error.code() == ErrorCode::NoServer
                        && since.elapsed() < self.session.timeout =>
                {
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
                }
                Ok(AdminReply::Checkpoint(checkpoint)) => return Ok(checkpoint),
                reply => return reply.and(Err(unexpected_reply())),
            }
        }
    }

    /// The batches that were handed back when the session ended, in the order sent, with any whose
    /// refusal ended it. None of them is in the log, so a new publisher can [send](Self::send_batch) them.
    pub fn take_uncommitted(&mut self) -> Vec<Batch> {
        self.with_or_default(PublisherCore::take_uncommitted)
    }

    /// For the calls that cannot fail. A forked child gets the default value.
    fn with_or_default<T: Default>(&self, work: impl FnOnce(&mut PublisherCore) -> T) -> T {
        if self.tender.owner.is_current() {
            self.tender.with(work)
        } else {
            T::default()
        }
    }

    #[inline]
    fn block_on<T>(
        &mut self,
        mut attempt: impl FnMut(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<T> {
        let tender = &self.tender;
        block_on(tender, &mut self.idler, || tender.with(&mut attempt))
    }

    fn review(&mut self, (totals, setbacks): (Totals, Setbacks)) -> Result<Totals> {
        let before = std::mem::replace(&mut self.flushed, setbacks);
        let lost = setbacks.lost - before.lost;
        let unknown = setbacks.unknown - before.unknown;
        match setbacks
            .last_refusal
            .filter(|_| setbacks.refused > before.refused)
        {
            _ if self.session.ack == Ack::None => Ok(totals),
            _ if unknown > 0 => Err(explain::unknown(unknown)),
            Some(refusal) if lost > 0 => {
                Err(explain::refusal(refusal).with_consequence(explain::lost(lost)))
            }
            Some(refusal) => Err(explain::refusal(refusal)),
            None if lost > 0 => Err(explain::lost(lost)),
            None => Ok(totals),
        }
    }
}

#[inline]
fn block_on<T>(
    tender: &Tender,
    idler: &mut IdleStrategy,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    tender.owner.require_current().map_err(Error::inherited)?;
    let mut done = attempt().transpose();
    loop {
        if let Some(done) = done {
            return done;
        }
        let vigil = tender.lock().core.link.vigil();
        done = vigil.wait(idler, HEALTH_CHECK_INTERVAL, || attempt().transpose());
        if done.is_none() {
            tender.with(PublisherCore::check_health);
        }
    }
}

fn try_flush(
    core: &mut PublisherCore,
    through: BatchId,
    ack: Ack,
) -> Result<Option<(Totals, Setbacks)>> {
    let sent = |core: &PublisherCore| core.run.outbox.next_id() > through;
    // Later records are left to fill their batch.
    if sent(core) {
        core.advance();
    } else {
        core.try_seal()?;
        core.push();
    }
    // A failure that came after these batches were committed takes nothing from them.
    if core.totals().last_committed < through
        || core
            .run
            .account
            .first_stranded
            .is_some_and(|it| it <= through)
    {
        core.require_alive()?;
    }
    let done = if ack == Ack::None {
        sent(core) && !core.link.has_unsent()
    } else {
        core.is_settled(through)
    };
    Ok(done.then(|| (core.totals(), core.run.account.setbacks)))
}

impl Session {
    /// Waits until `done`, a failure or the timeout.
    fn patiently(&mut self, mut done: impl FnMut(&mut PublisherCore) -> bool) {
        let since = Instant::now();
        let tender = &self.tenure.tender;
        let _ = block_on(tender, &mut self.idler, || {
            tender.with(|core| {
                core.try_seal()?;
                core.advance();
                Ok((done(core) || since.elapsed() > self.timeout).then_some(()))
            })
        });
    }

    fn close(&mut self) {
        self.patiently(|core| core.is_settled(core.newest()));
        self.tenure.tender.with(PublisherCore::close);
        self.patiently(|core| !core.link.must_see_close() || core.link.is_closed());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.tenure.owner().is_current() {
            self.close();
        }
    }
}

impl std::fmt::Debug for Publisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Publisher")
            .field("totals", &self.totals())
            .finish_non_exhaustive()
    }
}
