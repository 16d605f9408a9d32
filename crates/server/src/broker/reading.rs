//! The subscriptions of one connection, and whose turn it is.
//!
//! A connection gets more frames only once its socket has taken all that it had. A `Read` frame
//! (version 1 of the protocol) makes a connection with one subscription, for which TCP is the only
//! flow control. With `Subscribe` frames a connection is *multiplexed*: it has any number of
//! subscriptions, each with its own credit, and each group of frames follows a `Subscription` frame
//! that says whose it is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::task::Waker;

use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result, StreamId};
use embarcadero_storage::read::frames::{FILL_BYTES, INLINE_FILL_ENTRIES};
use embarcadero_storage::read::{ReadQuery, SelectionChange};

use super::auth::Principal;
use super::broker_core::server_stopped;
use super::budget::BudgetPermit;
use super::context::{BrokerContext, SubscriptionKey};
use super::restrictions::TokenRestrictions;
use super::subscription::{Subscription, SubscriptionWait};
use super::{ConnectionId, protocol_error, values_only};

/// The most fills that one connection has in the read pool, and in the replay pool.
const MAX_READ_JOBS: usize = 4;
const MAX_REPLAY_JOBS: usize = 1;
/// The most subscriptions that are served in one of a connection's rounds.
const SUBSCRIPTIONS_PER_ROUND: usize = 256;
/// The most subscriptions whose positions are looked at for one pulse.
const POSITIONS_PER_PULSE: usize = 64;
/// The most memory for changes of selections that wait for jobs. Beyond this, the connection's
/// frames wait too.
const MAX_DEFERRED_BYTES: usize = 256 << 10;

/// A subscription, with the connection's record of its turn.
struct ScheduledSubscription {
    subscription: Subscription,
    /// True while the id is in `ready`, or waits in one of the [`JobQueue`]s.
    is_queued: bool,
}

/// The subscriptions that use one pool.
#[derive(Default)]
struct JobQueue {
    waiting: VecDeque<u64>,
    running: Vec<u64>,
}

/// The state of a connection that reads the log. The queues can hold the id of a subscription that
/// has ended.
#[derive(Default)]
pub struct SubscriptionSet {
    connection: ConnectionId,
    pub is_multiplexed: bool,
    subscriptions: BTreeMap<u64, ScheduledSubscription>,
    ready: VecDeque<u64>,
    reads: JobQueue,
    replays: JobQueue,
    awaiting_entries: BTreeSet<u64>,
    awaiting_tick: BTreeSet<u64>,
    reliable: BTreeSet<u64>,
    /// The subscriptions that have ended while a pool had their scans. They count against the read
    /// jobs, so that a client cannot queue jobs without limit.
    abandoned: Vec<Subscription>,
    /// The changes of selections that wait for their subscriptions' jobs to end.
    deferred_changes: Vec<(u64, SelectionChange)>,
    /// The `Selected` and `Failed` frames that have yet to go into the write buffer.
    answers: Vec<u8>,
    /// The memory for the large batches in the write buffer.
    memory: Vec<BudgetPermit>,
    /// True if a subscription has found no memory for a large batch since the last tick.
    pub awaits_memory: bool,
    /// The last subscription whose position has been looked at.
    last_reported: u64,
    restrictions: Option<Arc<TokenRestrictions>>,
    /// Set while the token's rate allows no more frames.
    paused_until: Option<MonotonicTime>,
}

/// The client's frames.
impl SubscriptionSet {
    pub fn multiplexed(connection: ConnectionId) -> Self {
        Self {
            connection,
            is_multiplexed: true,
            ..Self::default()
        }
    }

    /// The one subscription of a `Read` frame, which has the id 0.
    pub fn single(
        connection: ConnectionId,
        query: ReadQuery,
        principal: &Principal,
        context: &mut BrokerContext,
    ) -> Result<Self> {
        let mut set = Self {
            connection,
            ..Self::default()
        };
        set.subscribe(0, query, principal, context)?;
        set.change(0, |subscription| subscription.credit = i64::MAX);
        Ok(set)
    }

    /// False while the next frame might find no room.
    pub fn takes_frames(&self) -> bool {
        let bytes = |(_, change): &(u64, SelectionChange)| change.memory_size();
        self.deferred_changes.iter().map(bytes).sum::<usize>() < MAX_DEFERRED_BYTES
    }

    /// Processes a frame about a subscription. A frame for one that has ended is ignored.
    pub fn process(
        &mut self,
        frame: ClientFrame,
        principal: &Principal,
        context: &mut BrokerContext,
    ) -> Result<()> {
        match frame {
            ClientFrame::Relax { relaxed } if !self.is_multiplexed => {
                self.change(0, |subscription| subscription.set_relaxed(relaxed));
            }
            _ if !self.is_multiplexed => return Err(misplaced_frame()),
            ClientFrame::Subscribe {
                id,
                scope,
                start,
                end,
                durable,
                reliable,
                events,
                bound,
                reports_trims,
            } => {
                let query = ReadQuery {
                    scope,
                    start,
                    end,
                    bound,
                    durable,
                    reliable,
                    events,
                    reports_trims,
                };
                self.subscribe(id, query, principal, context)?;
            }
            ClientFrame::Select {
                id,
                selected,
                streams: TrailingBytes(bytes),
            } => {
                let (ids, []) = bytes.as_chunks() else {
                    return Err(protocol_error(
                        "a list of streams ends in the middle of an id",
                    ));
                };
                let streams = ids
                    .iter()
                    .map(|&id| StreamId(u32::from_le_bytes(id)))
                    .collect();
                let change = if selected {
                    SelectionChange::Add(streams)
                } else {
                    SelectionChange::Remove(streams)
                };
                self.change_selection(id, change, context)?;
            }
            ClientFrame::SelectPrefix { id, prefix } => {
                if prefix.len() > StreamId::MAX_NAME {
                    return Err(protocol_error("a prefix is longer than any stream's name"));
                }
                self.change_selection(id, SelectionChange::AddPrefix(prefix.into()), context)?;
            }
            ClientFrame::Credit { id, bytes } => self.change(id, |subscription| {
                subscription.credit = subscription.credit.saturating_add(bytes.into());
            }),
            ClientFrame::RelaxSubscription { id, relaxed } => {
                self.change(id, |subscription| subscription.set_relaxed(relaxed));
            }
            ClientFrame::Unsubscribe { id } => self.remove(id),
            _ => return Err(misplaced_frame()),
        }
        Ok(())
    }

    fn subscribe(
        &mut self,
        id: u64,
        query: ReadQuery,
        principal: &Principal,
        context: &mut BrokerContext,
    ) -> Result<()> {
        if self.subscriptions.contains_key(&id) {
            return Err(protocol_error(format_args!(
                "the subscription {id} exists already"
            )));
        }
        // The broker would notice only at its next tick. Until then a new reader would get entries
        // that the log has lost, and miss those that the next server has acknowledged.
        if context.expect_attachment().is_superseded() {
            return Err(server_stopped());
        }
        self.restrictions = principal.restrictions.clone();
        // Otherwise a series of short reads, each on a new connection, would never be slowed.
        if let Some(limiter) = principal.read_rate() {
            self.paused_until = Some(limiter.reserve(0, context.now).start);
        }
        let key = SubscriptionKey {
            connection: self.connection,
            id,
        };
        let subscription = match Subscription::new(key, query, principal, context) {
            Ok(subscription) => subscription,
            Err(error) => return self.fail(id, error),
        };
        if subscription.is_reliable() {
            self.reliable.insert(id);
        }
        let scheduled = ScheduledSubscription {
            subscription,
            is_queued: false,
        };
        self.subscriptions.insert(id, scheduled);
        Ok(())
    }

    /// Changes a subscription, if it exists, and gives it a turn.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Subscription)) {
        if let Some(scheduled) = self.subscriptions.get_mut(&id) {
            change(&mut scheduled.subscription);
            self.schedule(id);
        }
    }

    fn change_selection(
        &mut self,
        id: u64,
        change: SelectionChange,
        context: &mut BrokerContext,
    ) -> Result<()> {
        let Some(scheduled) = self.subscriptions.get_mut(&id) else {
            return Ok(());
        };
        if scheduled.subscription.has_job() {
            self.deferred_changes.push((id, change));
            return Ok(());
        }
        if let Err(error) = scheduled.subscription.change_selection(&change, context) {
            return self.fail(id, error);
        }
        BrokerFrame::Selected { id }.encode(&mut self.answers);
        self.schedule(id);
        Ok(())
    }

    /// Ends a subscription with an error. Returns the error if it must end the connection, because
    /// the client would fare better at another broker, or has no other subscription.
    fn fail(&mut self, id: u64, error: Error) -> Result<()> {
        if !self.is_multiplexed || error.code() == ErrorCode::NoServer {
            return Err(error);
        }
        let json = TrailingBytes(&error.to_json());
        BrokerFrame::Failed { id, json }.encode(&mut self.answers);
        self.remove(id);
        Ok(())
    }

    pub fn remove(&mut self, id: u64) {
        let Some(scheduled) = self.subscriptions.remove(&id) else {
            return;
        };
        self.awaiting_entries.remove(&id);
        self.awaiting_tick.remove(&id);
        self.reliable.remove(&id);
        if scheduled.subscription.has_job() {
            self.reads.running.retain(|&other| other != id);
            self.replays.running.retain(|&other| other != id);
            self.deferred_changes.retain(|(other, _)| *other != id);
            self.abandoned.push(scheduled.subscription);
        }
        // A client that does not read must not make the queues grow.
        let queued = self.ready.len() + self.reads.waiting.len() + self.replays.waiting.len();
        if queued > 2 * self.subscriptions.len() + SUBSCRIPTIONS_PER_ROUND {
            let mut seen = BTreeSet::new();
            for queue in [
                &mut self.ready,
                &mut self.reads.waiting,
                &mut self.replays.waiting,
            ] {
                queue.retain(|id| self.subscriptions.contains_key(id) && seen.insert(*id));
            }
        }
    }
}

/// Serving.
impl SubscriptionSet {
    /// Gives a subscription a turn.
    pub fn schedule(&mut self, id: u64) {
        if let Some(scheduled) = self.subscriptions.get_mut(&id)
            && !std::mem::replace(&mut scheduled.is_queued, true)
        {
            self.ready.push_back(id);
        }
    }

    /// Replaces a subscription's credit.
    pub fn set_credit(&mut self, id: u64, bytes: usize) {
        let Some(scheduled) = self.subscriptions.get_mut(&id) else {
            return;
        };
        let had_credit = scheduled.subscription.credit > 0;
        scheduled.subscription.credit = bytes as i64;
        if bytes > 0 && !had_credit {
            self.schedule(id);
        }
    }

    /// Appends the next frames to `out`. `has_room` says that the earlier frames have been sent.
    /// Returns true if there is more to do once these have been sent too.
    pub fn serve(
        &mut self,
        out: &mut Vec<u8>,
        has_room: bool,
        context: &mut BrokerContext,
        waker: &Waker,
    ) -> Result<bool> {
        if has_room {
            self.memory.clear();
        }
        let start = out.len();
        self.paused_until.take_if(|until| *until <= context.now);
        let outcome = self.add_frames(out, has_room && self.paused_until.is_none(), context, waker);
        if out.len() > start
            && let Some(limiter) = self
                .restrictions
                .as_ref()
                .and_then(|it| it.read_rate.as_ref())
        {
            let span = limiter.reserve(out.len() - start, context.now);
            self.paused_until = (span.end > context.now).then_some(span.end);
        }
        if !self.is_multiplexed {
            values_only::remove_attributes(out, start);
        }
        outcome?;
        out.append(&mut self.answers);
        if self.paused_until.is_some() {
            return Ok(!self.memory.is_empty());
        }
        let can_start_job =
            |jobs: &JobQueue, max| !jobs.waiting.is_empty() && jobs.running.len() < max;
        Ok(!self.ready.is_empty()
            || !self.memory.is_empty()
            || can_start_job(&self.reads, self.max_read_jobs())
            || can_start_job(&self.replays, MAX_REPLAY_JOBS))
    }

    fn add_frames(
        &mut self,
        out: &mut Vec<u8>,
        has_room: bool,
        context: &mut BrokerContext,
        waker: &Waker,
    ) -> Result<()> {
        self.finish_jobs(out, context, waker)?;
        if has_room {
            self.serve_ready(out, context)?;
            self.start_jobs(context);
            // This registers the waker with the new jobs.
            self.finish_jobs(out, context, waker)?;
        }
        Ok(())
    }

    fn serve_ready(&mut self, out: &mut Vec<u8>, context: &mut BrokerContext) -> Result<()> {
        let mut scanned_entries = 0;
        for _ in 0..SUBSCRIPTIONS_PER_ROUND.min(self.ready.len()) {
            if out.len() >= FILL_BYTES || scanned_entries >= INLINE_FILL_ENTRIES {
                break;
            }
            let Some(id) = self.ready.pop_front() else {
                break;
            };
            let Some(scheduled) = self.subscriptions.get_mut(&id) else {
                continue;
            };
            scheduled.is_queued = false;
            let subscription = &mut scheduled.subscription;
            let scanned_before = subscription.scanned_through();
            let header = self.is_multiplexed.then_some(id);
            let wait = write_subscription_frames(header, subscription, out, |subscription, out| {
                subscription.serve(out, &mut self.memory, context)
            });
            scanned_entries += subscription
                .scanned_through()
                .saturating_sub(scanned_before);
            self.wait(id, wait)?;
        }
        Ok(())
    }

    fn max_read_jobs(&self) -> usize {
        MAX_READ_JOBS.saturating_sub(self.abandoned.len())
    }

    fn start_jobs(&mut self, context: &BrokerContext) {
        let max_read_jobs = self.max_read_jobs();
        for (jobs, max) in [
            (&mut self.reads, max_read_jobs),
            (&mut self.replays, MAX_REPLAY_JOBS),
        ] {
            while jobs.running.len() < max
                && let Some(id) = jobs.waiting.pop_front()
            {
                if let Some(scheduled) = self.subscriptions.get_mut(&id) {
                    scheduled.is_queued = false;
                    if scheduled.subscription.start_job(context) {
                        jobs.running.push(id);
                    }
                }
            }
        }
    }

    fn finish_jobs(
        &mut self,
        out: &mut Vec<u8>,
        context: &mut BrokerContext,
        waker: &Waker,
    ) -> Result<()> {
        self.abandoned
            .retain_mut(|it| it.try_finish_job(waker).is_none());
        for id in [&self.reads.running[..], &self.replays.running].concat() {
            let scheduled = self
                .subscriptions
                .get_mut(&id)
                .expect("`remove` forgets the job");
            let subscription = &mut scheduled.subscription;
            let Some(fill) = subscription.try_finish_job(waker) else {
                continue;
            };
            self.reads.running.retain(|&other| other != id);
            self.replays.running.retain(|&other| other != id);
            let header = self.is_multiplexed.then_some(id);
            write_subscription_frames(header, subscription, out, |_, out| {
                out.extend_from_slice(&fill.frames)
            });
            self.memory.extend(fill.memory);
            let wait = fill.end.map(|end| subscription.after_fill(end, context));
            let changes: Vec<_> = self
                .deferred_changes
                .extract_if(.., |it| it.0 == id)
                .collect();
            self.wait(id, wait)?;
            for (id, change) in changes {
                self.change_selection(id, change, context)?;
            }
        }
        Ok(())
    }

    /// Queues a subscription for whatever it now waits for.
    fn wait(&mut self, id: u64, wait: Result<SubscriptionWait>) -> Result<()> {
        match wait {
            Err(error) => return self.fail(id, error),
            Ok(SubscriptionWait::Turn) => self.schedule(id),
            Ok(SubscriptionWait::Notification) => {}
            Ok(SubscriptionWait::Job) => {
                let scheduled = self
                    .subscriptions
                    .get_mut(&id)
                    .expect("it has just been served");
                scheduled.is_queued = true;
                let jobs = if scheduled.subscription.is_replay() {
                    &mut self.replays
                } else {
                    &mut self.reads
                };
                jobs.waiting.push_back(id);
            }
            Ok(SubscriptionWait::NewEntries) => {
                self.awaiting_entries.insert(id);
            }
            Ok(SubscriptionWait::NewEntriesOrTick) => {
                self.awaiting_entries.insert(id);
                self.awaiting_tick.insert(id);
            }
            Ok(SubscriptionWait::Memory) => {
                self.awaiting_tick.insert(id);
                self.awaits_memory = true;
            }
            Ok(SubscriptionWait::Ended) => self.remove(id),
        }
        Ok(())
    }

    /// Gives a turn to the subscriptions that watch the log by themselves.
    pub fn on_new_entries(&mut self) {
        for id in std::mem::take(&mut self.awaiting_entries) {
            self.schedule(id);
        }
    }

    /// Renews the reliable readers' leases. Returns true if a subscription has been given a turn.
    pub fn tick(&mut self) -> Result<bool> {
        for id in &self.reliable {
            let scheduled = self
                .subscriptions
                .get_mut(id)
                .expect("`remove` forgets the id");
            scheduled.subscription.renew_lease()?;
        }
        self.awaits_memory = false;
        let due = std::mem::take(&mut self.awaiting_tick);
        for &id in &due {
            self.schedule(id);
        }
        Ok(!due.is_empty() || self.paused_until.is_some())
    }

    /// Tells some of the readers how far their subscriptions have come, in turn.
    pub fn report_positions(&mut self, out: &mut Vec<u8>, context: &BrokerContext) {
        let is_at_end = |(&last, _): (&u64, _)| last <= self.last_reported;
        let from = if self.subscriptions.last_key_value().is_none_or(is_at_end) {
            Bound::Unbounded
        } else {
            Bound::Excluded(self.last_reported)
        };
        let next = self.subscriptions.range_mut((from, Bound::Unbounded));
        for (&id, scheduled) in next.take(POSITIONS_PER_PULSE) {
            let header = self.is_multiplexed.then_some(id);
            write_subscription_frames(
                header,
                &mut scheduled.subscription,
                out,
                |subscription, out| {
                    if let Some(frame) = subscription.new_position(context) {
                        frame.encode(out);
                    }
                },
            );
            self.last_reported = id;
        }
    }
}

/// Queries.
impl SubscriptionSet {
    pub fn len(&self) -> usize {
        self.subscriptions.len()
    }

    pub fn contains(&self, id: u64) -> bool {
        self.subscriptions.contains_key(&id)
    }

    /// If a subscription has nothing more to give now, the entry up to which it has given all.
    pub fn caught_up_through(&self, id: u64, context: &BrokerContext) -> Option<u64> {
        let scheduled = self.subscriptions.get(&id).filter(|it| !it.is_queued)?;
        let subscription = &scheduled.subscription;
        subscription
            .followed_through(context)
            .filter(|_| subscription.has_caught_up)
    }

    pub fn awaits_entries(&self) -> bool {
        !self.awaiting_entries.is_empty()
    }

    /// True if a pool is reading for a subscription.
    pub fn has_jobs(&self) -> bool {
        !(self.reads.running.is_empty() && self.replays.running.is_empty())
    }

    /// True if the write buffer has a large batch, and so holds a share of the memory budget.
    pub fn holds_memory(&self) -> bool {
        !self.memory.is_empty()
    }

    /// Hands over the memory for the large batches among the last frames.
    pub fn take_memory(&mut self) -> Vec<BudgetPermit> {
        std::mem::take(&mut self.memory)
    }

    /// True if [`tick`](Self::tick) has work, or a timeout of the connection may run.
    pub fn needs_ticks(&self) -> bool {
        !(self.reliable.is_empty() && self.awaiting_tick.is_empty())
            || self.paused_until.is_some()
            || self.has_jobs()
            || self.holds_memory()
    }

    /// The last entry that has been passed for the slowest reader that follows the log.
    pub fn followed_through(&self, context: &BrokerContext) -> Option<u64> {
        let subscriptions = self.subscriptions.values();
        subscriptions
            .filter_map(|it| it.subscription.followed_through(context))
            .min()
    }
}

/// Lets `write` append a subscription's frames, and charges them to its credit. With an `id`, a
/// `Subscription` frame goes before them, if there are any.
fn write_subscription_frames<T>(
    id: Option<u64>,
    subscription: &mut Subscription,
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Subscription, &mut Vec<u8>) -> T,
) -> T {
    let before_header = out.len();
    if let Some(id) = id {
        BrokerFrame::Subscription { id }.encode(out);
    }
    let before_frames = out.len();
    let result = write(subscription, out);
    subscription.credit -= (out.len() - before_frames) as i64;
    if out.len() == before_frames {
        out.truncate(before_header);
    }
    result
}

pub fn misplaced_frame() -> Error {
    protocol_error("a frame does not fit what the connection is doing")
}
