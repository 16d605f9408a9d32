//! One reader's subscription, from the log to frames.
//!
//! A subscription that has caught up gets its batches from the broker's
//! [`Dispatcher`](embarcadero_storage::read::Dispatcher). Otherwise it runs its own [`LogScan`]: on
//! the broker's thread while the region has the entries, and in a pool while the scan may have to
//! wait for the disk or the server.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use embarcadero_io::PoolOffloadableValue;
use embarcadero_protocol::admin::no_journal;
use embarcadero_protocol::tenant::share_used_up;
use embarcadero_protocol::wire::{self, BrokerFrame};
use embarcadero_protocol::{Counter, Error, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::ReaderLease;
use embarcadero_storage::read::frames::{
    self, FILL_BYTES, FillEnd, INLINE_FILL_ENTRIES, POOL_FILL_ENTRIES,
};
use embarcadero_storage::read::{
    ClientNameVisibility, DrainEnd, INITIAL_SYNC_WAIT, JoinOutcome, LogScan, ReadQuery,
    SelectionChange, SubscriberHandle,
};

use super::auth::Principal;
use super::budget::{BudgetPermit, ResourceBudget};
use super::context::{BrokerContext, SubscriptionKey};
use super::restrictions::Tenant;
use super::{LARGE_FRAME_BYTES, STREAMS_PER_SUBSCRIPTION, protocol_error};

/// A subscription is a *replay* once it has had this many bytes or fills from the journal without
/// catching up. A shorter read, such as a page of a chat, does not queue behind the replays.
const MIN_REPLAY_BYTES: usize = 2 * FILL_BYTES;
const MIN_REPLAY_FILLS: usize = 16;

/// How long a reader waits for the journal of a member that is behind, before the reader is sent to
/// another broker.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The shortest lease on a reliable reader's pin. It is many ticks long, however low
/// `broker.timeout` is.
const MIN_LEASE: Duration = Duration::from_secs(1);

/// What a subscription waits for before it can give more frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubscriptionWait {
    /// The subscription has more, and waits only for its turn.
    Turn,
    /// The client's credit, a notification from the dispatcher, or the end of a job.
    Notification,
    /// The connection must call [`Subscription::start_job`].
    Job,
    /// The log must move.
    NewEntries,
    /// The log must move, or else time must pass.
    NewEntriesOrTick,
    /// The budget for large frames must have room.
    Memory,
    Ended,
}

/// What a fill in a pool returns.
pub struct OffloadedFill {
    pub frames: Vec<u8>,
    /// The memory for a large batch among the frames.
    pub memory: Option<BudgetPermit>,
    pub end: Result<FillEnd>,
}

/// The broker's state for one reader.
pub struct Subscription {
    scan: PoolOffloadableValue<Box<LogScan>, OffloadedFill>,
    subscriber: SubscriberHandle,
    has_joined: bool,
    /// True if the subscription's last turn has found nothing more to give.
    pub has_caught_up: bool,
    /// The bytes of frames that the client has room for. A fill may overdraw this by one frame.
    pub credit: i64,
    /// True if the last fill on the broker's thread has ended because the scan would block.
    must_block: bool,
    wants_job: bool,
    /// The memory that the next batch needs, if the budget has had no room for it.
    needed_memory: Option<usize>,
    /// The fills in a pool, and their bytes, since the subscription last caught up.
    offloaded_fills: usize,
    offloaded_bytes: usize,
    /// The last entry that the scan had passed when it was last on the broker's thread.
    scanned_through: u64,
    is_following: bool,
    /// The last entry that was committed when the reader subscribed. The reader's start is looked
    /// up once this entry can be read, or at `start_deadline`. A reader thus sees the batches that
    /// were acknowledged as ordered just before it came.
    committed_at_subscribe: u64,
    start_deadline: MonotonicTime,
    is_relaxed: bool,
    /// Ends a reliable reader's pin if the broker freezes.
    lease: Option<ReaderLease>,
    reported_position: Option<BrokerFrame<'static>>,
    /// The right to keep a file of the journal open, with its buffer, from one fill to the next.
    open_journal: Option<[BudgetPermit; 2]>,
    /// The subscription's share of `broker.max_subscriptions`.
    share: Option<SubscriptionShare>,
    tenant: Option<Arc<Tenant>>,
}

/// Counts a subscription for its broker, and for its tenant if it has one.
struct SubscriptionShare {
    _of_broker: BudgetPermit,
    _of_tenant: Option<BudgetPermit>,
}

impl Subscription {
    pub fn new(
        key: SubscriptionKey,
        mut query: ReadQuery,
        principal: &Principal,
        context: &mut BrokerContext,
    ) -> Result<Self> {
        let tenant = principal.tenant().cloned();
        let share = reserve_share(0, tenant.as_deref(), context)?;
        let restrictions = principal.restrictions.as_ref();
        if query.reliable && restrictions.is_some_and(|it| !it.may_hold_log()) {
            // The journal keeps what such a reader has yet to read.
            if !context.expect_attachment().policy.has_journal {
                return Err(no_journal(
                    "a token with a prefix or a rate can have no reliable reader",
                ));
            }
            query.reliable = false;
        }
        let attachment = context.expect_attachment();
        let actor = Some(principal.actor.clone());
        let mut scan = LogScan::in_region(&context.log, &attachment.region, query, actor)?;
        scan.journal_timeout = JOURNAL_TIMEOUT;
        // A follower has no sequencer to count its streams.
        let may_have_streams = attachment.policy.is_follower
            || !query.events
            || attachment.slot.total_counters()[Counter::Streams] > 0
            || attachment.slot.last_removal_in_any() > 0;
        scan.set_name_visibility(if may_have_streams {
            ClientNameVisibility::Own
        } else {
            ClientNameVisibility::UntilStreams
        });
        if let Some(tenant) = &tenant {
            scan.confine(tenant.prefix.clone());
        }
        let committed_at_subscribe = attachment.slot.committed();
        Ok(Self {
            lease: scan.lease(MIN_LEASE.max(context.limits.timeout.saturating_mul(2))),
            subscriber: context.dispatcher.register(key, &scan),
            scan: PoolOffloadableValue::new(Box::new(scan)),
            has_joined: false,
            has_caught_up: false,
            credit: 0,
            must_block: false,
            wants_job: false,
            needed_memory: None,
            offloaded_fills: 0,
            offloaded_bytes: 0,
            scanned_through: committed_at_subscribe,
            is_following: query.end == wire::NO_END,
            committed_at_subscribe,
            start_deadline: context.now + INITIAL_SYNC_WAIT,
            is_relaxed: false,
            reported_position: None,
            open_journal: None,
            share: Some(share),
            tenant,
        })
    }

    /// Appends the next frames to `out`, if that needs no waiting. The caller charges them to
    /// [`credit`](Self::credit), and keeps `memory` until they have been sent.
    pub fn serve(
        &mut self,
        out: &mut Vec<u8>,
        memory: &mut Vec<BudgetPermit>,
        context: &mut BrokerContext,
    ) -> Result<SubscriptionWait> {
        let limit = out.len() + self.fill_bytes();
        self.wants_job = false;
        let Some(scan) = self.scan.get_mut().filter(|_| self.credit > 0) else {
            return Ok(SubscriptionWait::Notification);
        };
        self.has_caught_up = false;
        if self.has_joined {
            match context.dispatcher.drain(&self.subscriber, scan, out, limit) {
                DrainEnd::Empty => {
                    self.has_caught_up = true;
                    return Ok(SubscriptionWait::Notification);
                }
                DrainEnd::Full => return Ok(SubscriptionWait::Turn),
                DrainEnd::Left => self.has_joined = false,
            }
        }
        if let Some(bytes) = self.needed_memory
            && !context.outbound_memory.has_room(bytes)
        {
            return Ok(SubscriptionWait::Memory);
        }
        let visible = scan.cursor.refresh();
        if !scan.has_start()
            && visible < self.committed_at_subscribe
            && context.now < self.start_deadline
        {
            return Ok(SubscriptionWait::NewEntriesOrTick);
        }
        let is_in_journal = scan.cursor.position() < visible && !scan.cursor.is_in_region();
        self.wants_job = !scan.has_start() || self.must_block || is_in_journal;
        if self.wants_job {
            return Ok(SubscriptionWait::Job);
        }
        scan.set_budget(INLINE_FILL_ENTRIES, false);
        let mut permit = None;
        let end = fill(scan, out, limit, &context.outbound_memory, &mut permit);
        memory.extend(permit);
        let end = end?;
        self.must_block = end == FillEnd::OutOfBudget;
        Ok(self.after_fill(end, context))
    }

    /// The last entry that the subscription's own scan has passed.
    pub fn scanned_through(&self) -> u64 {
        self.scanned_through
    }

    fn fill_bytes(&self) -> usize {
        self.credit.clamp(0, FILL_BYTES as i64) as usize
    }

    pub fn is_replay(&self) -> bool {
        self.offloaded_bytes >= MIN_REPLAY_BYTES || self.offloaded_fills >= MIN_REPLAY_FILLS
    }

    pub fn has_job(&self) -> bool {
        self.scan.is_offloaded()
    }

    /// Begins the fill in a pool that [`serve`](Self::serve) has asked for, and returns true if it
    /// had asked for one.
    pub fn start_job(&mut self, context: &BrokerContext) -> bool {
        if !std::mem::take(&mut self.wants_job) {
            return false;
        }
        let limit = self.fill_bytes();
        let budget = context.outbound_memory.clone();
        let job = move |scan: &mut Box<LogScan>| {
            let mut frames = Vec::new();
            let mut memory = None;
            scan.set_budget(POOL_FILL_ENTRIES, true);
            let end = fill(scan, &mut frames, limit, &budget, &mut memory);
            OffloadedFill {
                frames,
                memory,
                end,
            }
        };
        match &context.replays.pacer {
            Some(pacer) if self.is_replay() => {
                let pacer = pacer.clone();
                let log = context.expect_attachment().slot.clone();
                let paced = move |scan: &mut _| pacer.run(&log, || job(scan));
                self.scan.offload(&context.replays.pool, paced);
            }
            _ => self.scan.offload(&context.read_pool, job),
        }
        true
    }

    /// Collects the fill that a pool has made, if it has ended. The caller sends its frames, and
    /// then calls [`after_fill`](Self::after_fill).
    pub fn try_finish_job(&mut self, waker: &Waker) -> Option<OffloadedFill> {
        let fill = self.scan.try_finish(waker)?;
        self.must_block = false;
        if self
            .scan
            .get()
            .is_some_and(|scan| !scan.cursor.is_in_region())
        {
            self.offloaded_fills += 1;
            self.offloaded_bytes += fill.frames.len();
        }
        Some(fill)
    }

    /// Decides what the subscription waits for after a fill, and frees what it need not keep.
    pub fn after_fill(&mut self, end: FillEnd, context: &mut BrokerContext) -> SubscriptionWait {
        let scan = self.scan.get_mut().expect("the fill has ended");
        // Thousands of subscriptions must not each keep a copy of their last payload.
        scan.cursor.release_buffers(0);
        if self.is_relaxed {
            scan.set_relaxed(true);
        }
        if scan.has_start() {
            self.scanned_through = scan.cursor.position();
        }
        if !scan.cursor.has_open_journal() {
            self.open_journal = None;
        } else if self.open_journal.is_none() {
            self.open_journal = context.reserve_open_journal();
            if self.open_journal.is_none() {
                scan.release_resources();
            }
        }
        self.needed_memory = None;
        self.has_caught_up = end == FillEnd::CaughtUp && scan.has_start();
        match end {
            FillEnd::Full | FillEnd::OutOfBudget => SubscriptionWait::Turn,
            FillEnd::NoRoom(payload_len) => {
                self.needed_memory = Some(2 * payload_len);
                SubscriptionWait::Memory
            }
            FillEnd::Ended => SubscriptionWait::Ended,
            FillEnd::CaughtUp => {
                self.offloaded_fills = 0;
                self.offloaded_bytes = 0;
                let outcome = context.dispatcher.try_join(&self.subscriber, scan);
                self.has_joined = outcome == JoinOutcome::Joined;
                if scan.cursor.is_in_region() && !scan.needs_polling() {
                    scan.release_resources();
                }
                if self.has_joined {
                    SubscriptionWait::Notification
                } else if outcome == JoinOutcome::Behind || scan.cursor.has_log_moved() {
                    // The core will not report a move that came while a pool had the scan.
                    SubscriptionWait::Turn
                } else if scan.needs_polling() {
                    SubscriptionWait::NewEntriesOrTick
                } else {
                    SubscriptionWait::NewEntries
                }
            }
        }
    }

    /// Changes the streams of a subscription to several, which must have no job.
    pub fn change_selection(
        &mut self,
        change: &SelectionChange,
        context: &mut BrokerContext,
    ) -> Result<()> {
        let scan = self
            .scan
            .get_mut()
            .expect("the caller has waited for the job");
        if scan.selection().is_none() {
            return Err(protocol_error(
                "only a subscription to several streams has a selection",
            ));
        }
        if std::mem::take(&mut self.has_joined) {
            context.dispatcher.leave(&self.subscriber, scan);
        }
        scan.change_selection(change);
        context
            .dispatcher
            .change_selection(&self.subscriber, change);
        let selection = scan.selection().expect("it has been checked");
        if selection.prefixes.len() > wire::MAX_PREFIXES {
            let why = format!("a reader can have {} prefixes at most", wire::MAX_PREFIXES);
            return Err(Error::invalid(why));
        }
        self.share = None;
        let selected = selection.ids.len() + 4 * selection.prefixes.len();
        self.share = Some(reserve_share(selected, self.tenant.as_deref(), context)?);
        Ok(())
    }

    pub fn is_reliable(&self) -> bool {
        self.lease.is_some()
    }

    /// Keeps a reliable reader's pin in force. Fails if the pin has expired, so that the reader
    /// connects again and gets a new one.
    pub fn renew_lease(&mut self) -> Result<()> {
        if self.lease.as_mut().is_none_or(ReaderLease::renew) {
            return Ok(());
        }
        Err(Error::unavailable(
            "the reader's hold has ended while the broker was frozen",
        ))
    }

    /// See [`LogScan::set_relaxed`].
    pub fn set_relaxed(&mut self, is_relaxed: bool) {
        self.is_relaxed = is_relaxed;
        if let Some(scan) = self.scan.get_mut() {
            scan.set_relaxed(is_relaxed);
        }
    }

    /// The reader's `Position` frame, if it has changed since this last returned one.
    pub fn new_position(&mut self, context: &BrokerContext) -> Option<BrokerFrame<'static>> {
        let scan = self
            .scan
            .get_mut()
            .filter(|scan| scan.has_start() && self.credit > 0)?;
        if self.has_joined
            && let Some(place) = context.dispatcher.place_of(&self.subscriber)
        {
            scan.pass_to(place);
        }
        let frame = frames::position_frame(scan);
        (self.reported_position.replace(frame) != Some(frame)).then_some(frame)
    }

    /// The last entry that has been passed for a reader that follows the log.
    pub fn followed_through(&self, context: &BrokerContext) -> Option<u64> {
        let place = self
            .has_joined
            .then(|| context.dispatcher.place_of(&self.subscriber));
        let position = place
            .flatten()
            .map_or(self.scanned_through, |place| place.entry);
        self.is_following.then_some(position)
    }
}

/// Fills `out`, and takes the memory for a large batch from `budget`.
fn fill(
    scan: &mut LogScan,
    out: &mut Vec<u8>,
    limit: usize,
    budget: &ResourceBudget,
    permit: &mut Option<BudgetPermit>,
) -> Result<FillEnd> {
    frames::fill(scan, out, limit, |payload_len| {
        if payload_len <= LARGE_FRAME_BYTES {
            return true;
        }
        // A large payload is in memory twice: in its frame, and in the scan's own copy. It also
        // takes `out` over its limit, so a fill has at most one.
        *permit = budget.try_acquire(2 * payload_len);
        permit.is_some()
    })
}

/// Takes the share of a subscription that has selected this many streams.
fn reserve_share(
    selected: usize,
    tenant: Option<&Tenant>,
    context: &BrokerContext,
) -> Result<SubscriptionShare> {
    let amount = STREAMS_PER_SUBSCRIPTION + selected;
    let mut of_tenant = None;
    if let Some(tenant) = tenant {
        let permit = tenant.subscriptions.try_acquire(
            amount,
            STREAMS_PER_SUBSCRIPTION,
            &context.subscriptions,
        );
        of_tenant = Some(permit.ok_or_else(|| share_used_up("broker.max_subscriptions"))?);
    }
    let of_broker = context.subscriptions.try_acquire(amount).ok_or_else(|| {
        let why = format!(
            "the broker has {} subscriptions already, where each {STREAMS_PER_SUBSCRIPTION} \
             listed streams count as one more",
            context.limits.max_subscriptions
        );
        Error::new(ErrorCode::TableFull, why).with_help("raise broker.max_subscriptions")
    })?;
    Ok(SubscriptionShare {
        _of_broker: of_broker,
        _of_tenant: of_tenant,
    })
}
