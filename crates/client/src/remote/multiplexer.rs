//! [`Multiplexer`]: all the subscriptions and async calls of one `Log`, on one connection to one
//! broker. When that broker fails, they all move to another.
//!
//! The multiplexer never blocks and has no thread, so the simulator runs it unchanged. It collects
//! the wakers of the readers and callers that can go on, for its owner to wake without its lock.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Poll, Waker};
use std::time::Duration;

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_io::{BlockingTask, HEALTH_CHECK_INTERVAL};
use embarcadero_protocol::admin::{AdminCall, AdminReply, CursorMove};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, RegionIdentity, Result};
use embarcadero_storage::history::inherited_entries::InheritedEntriesByIncarnation;

use super::RemoteLog;
use super::admin_client::{encode_call, outcome_unknown};
use super::broker_pool::{BrokerConnectPolicy, BrokerPool, BrokerPoolEvent, restarting};
use super::requests::{PendingCall, PendingCalls};
use super::silence::{ContactCounts, SilenceTimer};
use super::subscription::{DamagedInTransit, RemoteSubscription, SubscriptionState};
use crate::streams::VersionedStreamId;

/// About the most bytes of frames that one step takes, while the readers wait for the lock.
const BYTES_PER_STEP: usize = 256 << 10;
/// The most bytes by which all the subscriptions' windows together grow.
const MAX_EXTRA_WINDOW: usize = 64 << 20;
/// A connection that has had no subscription or call for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The most time that one tick counts, so that a pause of this process does not count against the
/// server.
const MAX_TICK: Duration = HEALTH_CHECK_INTERVAL.saturating_mul(4);

/// The state of a `Log`'s shared connection.
pub struct Multiplexer {
    remote: RemoteLog,
    /// `None` while nothing needs a broker.
    pool: Option<BrokerPool>,
    /// The index of the broker that is connected.
    broker: Option<usize>,
    subscriptions: BTreeMap<u64, RemoteSubscription>,
    unsent: BTreeSet<u64>,
    /// The subscriptions for which the broker had no room, each with that error.
    refused: Vec<(u64, Error)>,
    /// The number of subscriptions that are `Active`.
    active: usize,
    /// The subscription that the last `Subscription` frame has named.
    receiving: u64,
    spare_window: usize,
    calls: PendingCalls,
    /// The last id of a subscription or a call. No id is used twice.
    last_id: u64,
    contact: ContactCounts,
    /// The pool's own count of signs of life, when it was last added to `contact`.
    pool_signs_of_life: u64,
    /// The time of the last tick, and the signs of life until then.
    ticked_at: MonotonicTime,
    ticked_signs_of_life: u64,
    used_at: MonotonicTime,
    /// The incarnation of the last stream handle that has made the multiplexer connect again.
    reconnected_for: RegionIdentity,
    /// The region that the last closed pool has reached.
    last_identity: RegionIdentity,
    pub wakers: Vec<Waker>,
}

const SUBSCRIBED: &str = "a reader removes its subscription only when it is done with it";

/// The calls of readers and callers.
impl Multiplexer {
    pub fn subscribe(
        &mut self,
        mut subscription: RemoteSubscription,
        is_continuation: bool,
    ) -> u64 {
        let id = self.begin();
        // A continuation keeps the timer that counts all contact since the multiplexer began.
        if !is_continuation {
            subscription.timer = SilenceTimer::new(subscription.timer.timeout, self.contact);
        }
        self.subscriptions.insert(id, subscription);
        self.unsent.insert(id);
        id
    }

    pub fn unsubscribe(&mut self, id: u64) {
        self.cancel(id, None);
        let subscription = self.subscriptions.remove(&id).expect(SUBSCRIBED);
        self.spare_window += subscription.extra_window();
    }

    /// Ready once a broker has found the subscription's start.
    pub fn poll_start(&mut self, id: u64, waker: &Waker) -> Poll<Result<()>> {
        self.apply_timeout(id);
        let subscription = self.subscription(id);
        if subscription.has_start {
            return Poll::Ready(Ok(()));
        }
        if subscription.state == SubscriptionState::Finished {
            return Poll::Ready(subscription.failure.take().map_or(Ok(()), Err));
        }
        subscription.wait(waker);
        Poll::Pending
    }

    /// Puts the frames that have arrived into the empty buffer `frames`. Gives false at the end.
    pub fn poll_frames(
        &mut self,
        id: u64,
        frames: &mut Vec<u8>,
        waker: &Waker,
    ) -> Poll<Result<bool>> {
        self.apply_timeout(id);
        let subscription = self.subscriptions.get_mut(&id).expect(SUBSCRIBED);
        if subscription.has_frames() {
            if let Some(bytes) = subscription.take_frames(frames, &mut self.spare_window) {
                self.send(ClientFrame::Credit { id, bytes });
            }
            return Poll::Ready(Ok(true));
        }
        if subscription.state == SubscriptionState::Finished {
            return Poll::Ready(subscription.failure.take().map_or(Ok(false), Err));
        }
        subscription.wait(waker);
        Poll::Pending
    }

    /// Ends a subscription whose timer has run out, unless the server has come back since.
    fn apply_timeout(&mut self, id: u64) {
        let contact = self.contact;
        let subscription = self.subscription(id);
        if let Some(error) = subscription.timed_out.take()
            && subscription.timer.is_still_silent(contact)
        {
            self.cancel(id, Some(error));
        }
    }

    /// What the incarnation of a subscription's frames has inherited, and the last entry that the
    /// frames rely on.
    pub fn history(&mut self, id: u64) -> (InheritedEntriesByIncarnation, u64) {
        let subscription = self.subscriptions.get(&id).expect(SUBSCRIBED);
        let inherited = self
            .remote
            .known_history
            .inherited_by(subscription.identity);
        (inherited, subscription.depends_on)
    }

    /// Stops the subscription's timeout, until its reader waits again.
    pub fn stop_waiting(&mut self, id: u64) {
        let subscription = self.subscription(id);
        subscription.has_polled |= subscription.waker.take().is_some();
    }

    /// Adds a stream to a subscription to several, or removes it.
    pub fn select(&mut self, id: u64, stream: VersionedStreamId, is_selected: bool) -> Result<()> {
        let inherited = self.inherited_entries();
        let subscription = self.subscription(id);
        let is_new = is_selected && !subscription.streams.handles.contains_key(&stream.id);
        subscription
            .streams
            .select(stream, is_selected, &inherited)?;
        subscription.selection_failure = None;
        if is_new {
            subscription.unconfirmed_streams.insert(stream.id);
        } else if !is_selected {
            subscription.unconfirmed_streams.remove(&stream.id);
        }
        if self.subscription(id).state != SubscriptionState::Active {
            return Ok(());
        }
        if let Err(error) = stream.require_in(&inherited)
            && is_selected
        {
            if self.reconnect_for(&stream) {
                return Ok(());
            }
            let subscription = self.subscription(id);
            subscription.streams.handles.remove(&stream.id);
            subscription.unconfirmed_streams.remove(&stream.id);
            return Err(error);
        }
        if let (Some(pool), Some(broker)) = (&mut self.pool, self.broker) {
            let subscription = self.subscriptions.get_mut(&id).expect(SUBSCRIBED);
            subscription.send_selection(id, &[stream.id], is_selected, |frame| {
                pool.send(broker, frame)
            });
        }
        Ok(())
    }

    /// Ready once a broker has accepted the added streams, and none reads with an earlier
    /// selection.
    pub fn poll_selected(&mut self, id: u64, waker: &Waker) -> Poll<Result<()>> {
        self.apply_timeout(id);
        let subscription = self.subscription(id);
        if let Some(error) = &subscription.failure {
            return Poll::Ready(Err(error.clone()));
        }
        if let Some(error) = subscription.selection_failure.take() {
            return Poll::Ready(Err(error));
        }
        let is_selected = match subscription.state {
            SubscriptionState::Unsent => subscription.unconfirmed_streams.is_empty(),
            SubscriptionState::Active => subscription.unconfirmed_selects == 0,
            SubscriptionState::Finished => true,
        };
        if is_selected {
            return Poll::Ready(Ok(()));
        }
        subscription.waker = Some(waker.clone());
        Poll::Pending
    }

    pub fn call(&mut self, call: AdminCall) -> BlockingTask<Result<AdminReply>> {
        self.add_call(call, None, self.remote.timeout)
    }

    /// Saves a cursor at a record that the subscription has received. If the server restarts, the
    /// save goes on only if the log still has that record.
    pub fn save_cursor(
        &mut self,
        id: u64,
        cursor_move: CursorMove,
    ) -> BlockingTask<Result<AdminReply>> {
        // The cursor is saved in the log, so the reader must not hold the log back meanwhile.
        self.set_relaxed(id, true);
        let timeout = self.subscription(id).timer.timeout;
        self.add_call(AdminCall::SetCursor(cursor_move), Some(id), timeout)
    }

    fn add_call(
        &mut self,
        call: AdminCall,
        saves_for: Option<u64>,
        timeout: Duration,
    ) -> BlockingTask<Result<AdminReply>> {
        let id = if saves_for.is_some() {
            self.next_id()
        } else {
            self.begin()
        };
        let (task, completer) = BlockingTask::pending();
        let pending = PendingCall {
            call,
            saves_for,
            completer,
            timer: SilenceTimer::new(timeout, self.contact),
            started_at: self.remote.clock.now(),
        };
        self.calls.add(id, pending);
        task
    }

    /// Returns the id for a new reader or call, which gets a fresh attempt at each broker.
    fn begin(&mut self) -> u64 {
        if let (Some(pool), None) = (&mut self.pool, self.broker) {
            pool.redial_now();
            pool.wait_handle().wake();
        }
        self.next_id()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// The calls of the owner.
impl Multiplexer {
    pub fn new(remote: RemoteLog) -> Self {
        Self {
            ticked_at: remote.clock.now(),
            used_at: remote.clock.now(),
            remote,
            pool: None,
            broker: None,
            subscriptions: BTreeMap::new(),
            unsent: BTreeSet::new(),
            refused: Vec::new(),
            active: 0,
            receiving: 0,
            spare_window: MAX_EXTRA_WINDOW,
            calls: PendingCalls::default(),
            last_id: 0,
            contact: ContactCounts::default(),
            pool_signs_of_life: 0,
            ticked_signs_of_life: 0,
            reconnected_for: RegionIdentity::default(),
            last_identity: RegionIdentity::default(),
            wakers: Vec::new(),
        }
    }

    /// Blocks until a socket is ready. `None` while there is no connection to watch.
    pub fn wait_handle(&self) -> Option<ProgressWaitHandle> {
        self.pool.as_ref().map(BrokerPool::wait_handle)
    }

    /// True if a step would begin to connect.
    pub fn needs_pool(&self) -> bool {
        self.pool.is_none() && !(self.unsent.is_empty() && self.calls.is_empty())
    }

    /// Connects, takes the frames that have arrived, and runs the timeouts. Returns true if more
    /// frames may have arrived.
    pub fn step(&mut self) -> bool {
        let now = self.remote.clock.now();
        if self.needs_pool() {
            self.ticked_at = now;
            self.pool_signs_of_life = 0;
            match BrokerPool::new(&self.remote, BrokerConnectPolicy::One, self.remote.timeout) {
                Ok(pool) if self.has_continuation() => {
                    self.pool = Some(pool.with_known_log(self.last_identity));
                }
                Ok(pool) => self.pool = Some(pool),
                Err(error) => self.fail_all(&error, true),
            }
        }
        let Some(pool) = &mut self.pool else {
            return false;
        };
        pool.maintain(now);
        self.handle_events();
        let has_more = self.receive_frames(now);
        if now.since(self.ticked_at) >= HEALTH_CHECK_INTERVAL {
            self.tick(now);
        }
        self.handle_events();
        if let Some(pool) = self
            .pool
            .as_ref()
            .filter(|pool| self.broker.is_none() && pool.have_all_failed())
        {
            let error = pool.unreachable_error();
            self.fail_uncontacted(&error);
        }
        self.send_pending();
        if !(self.subscriptions.is_empty() && self.calls.is_empty()) {
            self.used_at = now;
        } else if self.broker.is_none() || now.since(self.used_at) > IDLE_TIMEOUT {
            self.close();
        }
        has_more
    }

    /// True if a subscription continues a reader of the last connection's log.
    fn has_continuation(&self) -> bool {
        let has_had_contact = |id| self.subscriptions[id].timer.has_had_contact(self.contact);
        self.last_identity != RegionIdentity::default() && self.unsent.iter().any(has_had_contact)
    }

    /// Sends what the broker has yet to be told, as far as the socket takes it.
    pub fn send_pending(&mut self) {
        while self.broker.is_some()
            && let Some(id) = self.unsent.pop_first()
        {
            self.send_subscription(id);
        }
        while self.broker.is_some()
            && let Some(id) = self.calls.next_to_send()
        {
            self.send_call(id);
        }
        if let Some(pool) = &mut self.pool {
            pool.flush();
        }
    }

    /// Closes the connection. A later reader or call opens another.
    pub fn close(&mut self) {
        self.on_disconnect();
        if let Some(mut pool) = self.pool.take() {
            if pool.identity() != RegionIdentity::default() {
                self.last_identity = pool.identity();
            }
            pool.shut_down();
        }
    }
}

/// Sending.
impl Multiplexer {
    /// Sends a frame to the connected broker, if there is one.
    fn send(&mut self, frame: ClientFrame) {
        if let (Some(pool), Some(broker)) = (&mut self.pool, self.broker) {
            pool.send(broker, frame);
        }
    }

    /// Call this before asking the broker for anything. A broker that owed nothing sent no pulses.
    fn expect_answer(&mut self) {
        if !self.is_owed_answer()
            && let (Some(pool), Some(broker)) = (&mut self.pool, self.broker)
        {
            pool.reset_silence(broker, self.remote.clock.now());
        }
    }

    fn is_owed_answer(&self) -> bool {
        self.active > 0 || self.calls.has_any_in_flight()
    }

    fn send_subscription(&mut self, id: u64) {
        let inherited = self.inherited_entries();
        let mut handles = self.subscription(id).streams.handles.values();
        let invalid =
            handles.find_map(|stream| Some((*stream, stream.require_in(&inherited).err()?)));
        if let Some((stream, error)) = invalid {
            self.unsent.insert(id);
            if !self.reconnect_for(&stream) {
                self.finish(id, Some(error));
            }
            return;
        }
        self.expect_answer();
        let (Some(pool), Some(broker)) = (&mut self.pool, self.broker) else {
            unreachable!("the caller has seen a broker");
        };
        let subscription = self.subscriptions.get_mut(&id).expect(SUBSCRIBED);
        subscription.subscribe(id, |frame| pool.send(broker, frame));
        subscription.state = SubscriptionState::Active;
        subscription.identity = pool.identity();
        self.active += 1;
    }

    /// A stream may have been looked up after a restart that the connected broker has yet to
    /// notice. Connects again, once for each such incarnation, and returns true if it does.
    fn reconnect_for(&mut self, stream: &VersionedStreamId) -> bool {
        let (Some(pool), Some(broker)) = (&mut self.pool, self.broker) else {
            return false;
        };
        let seen_in = RegionIdentity {
            log: stream.log,
            incarnation: stream.incarnation,
        };
        if seen_in.incarnation <= pool.incarnation() || self.reconnected_for == seen_in {
            return false;
        }
        self.reconnected_for = seen_in;
        pool.disconnect(broker, restarting(), self.remote.clock.now());
        pool.redial_now();
        self.handle_events();
        true
    }

    fn send_call(&mut self, id: u64) {
        let pending = self.calls.get_mut(id).expect("an unsent call is pending");
        if pending.completer.is_abandoned() {
            return self.complete_call(id, Ok(AdminReply::Done));
        }
        if let AdminCall::SetCursor(cursor_move) = &mut pending.call
            && let Some(subscription) = pending.saves_for.and_then(|id| self.subscriptions.get(&id))
        {
            cursor_move.seen_in = Some(subscription.identity.incarnation);
        }
        match encode_call(&pending.call) {
            Ok(json) => {
                self.expect_answer();
                self.calls.on_sent(id, json.len());
                let json = TrailingBytes(&json);
                self.send(ClientFrame::Request { id, json });
            }
            Err(error) => self.complete_call(id, Err(error)),
        }
    }

    /// Tells the broker to let publishers pass a reliable reader, or to hold them back again.
    fn set_relaxed(&mut self, id: u64, relaxed: bool) {
        let Some(subscription) = self
            .subscriptions
            .get_mut(&id)
            .filter(|it| it.is_reliable())
        else {
            return;
        };
        subscription.is_relaxed = relaxed;
        if subscription.state == SubscriptionState::Active {
            self.send(ClientFrame::RelaxSubscription { id, relaxed });
        }
    }
}

/// Receiving.
impl Multiplexer {
    fn handle_events(&mut self) {
        while let Some(pool) = &mut self.pool {
            match pool.next_event() {
                Ok(None) => return,
                Ok(Some(BrokerPoolEvent::Connected(broker))) => {
                    self.broker = Some(broker);
                    self.contact.broker_frames += 1;
                }
                Ok(Some(BrokerPoolEvent::Disconnected(_))) => self.on_disconnect(),
                Ok(Some(BrokerPoolEvent::RegionReplaced { survivor, is_exact })) => {
                    let durable = pool.durable();
                    let incarnation = pool.incarnation();
                    self.rewind(survivor, is_exact, durable, incarnation);
                }
                Err(error) => {
                    // What has ended an old connection need not end a reader that has just begun.
                    let is_first_attempt = pool.identity() == RegionIdentity::default();
                    self.close();
                    self.fail_all(&error, is_first_attempt);
                }
            }
        }
    }

    fn on_disconnect(&mut self) {
        self.broker = None;
        self.receiving = 0;
        self.active = 0;
        for (&id, subscription) in &mut self.subscriptions {
            if subscription.state == SubscriptionState::Active {
                subscription.state = SubscriptionState::Unsent;
                self.unsent.insert(id);
                if subscription.unconfirmed_selects > 0 {
                    self.wakers.extend(subscription.waker.take());
                }
            }
        }
        for id in self.calls.on_disconnect() {
            self.complete_call(id, Err(outcome_unknown()));
        }
    }

    /// Carries the subscriptions over to a new region, which has the entries up to `survivor`.
    fn rewind(&mut self, survivor: u64, is_exact: bool, durable: u64, incarnation: u64) {
        let mut ended = Vec::new();
        for (&id, subscription) in &mut self.subscriptions {
            if subscription.lost_history.is_some() {
                continue;
            }
            match subscription.rewind(survivor, is_exact, durable) {
                Ok(is_done) => {
                    subscription.identity.incarnation = incarnation;
                    ended.extend(is_done.then_some((id, None)));
                }
                Err(error) => {
                    subscription.lost_history = Some(error.clone());
                    ended.push((id, Some(error)));
                }
            }
        }
        for (id, failure) in ended {
            self.finish(id, failure);
        }
    }

    /// Returns true if it has stopped before the socket was empty.
    fn receive_frames(&mut self, now: MonotonicTime) -> bool {
        let mut bytes = 0;
        while bytes < BYTES_PER_STEP
            && let (Some(pool), Some(broker)) = (&mut self.pool, self.broker)
            && let Some(range) = pool.next_frame(broker, now)
        {
            bytes += range.len();
            match pool.decode_frame(broker, range.clone()) {
                BrokerFrame::Subscription { id } => {
                    self.receiving = id;
                    self.contact.broker_frames += 1;
                }
                BrokerFrame::Selected { id } => self.on_selected(id),
                BrokerFrame::Failed { id, json } => {
                    let error = Error::from_json(json.0);
                    let has_journal = pool.policy().has_journal;
                    self.on_failed(id, error, has_journal);
                }
                BrokerFrame::Response { id, json } => {
                    let reply = AdminReply::from_json(json.0).into_result();
                    self.on_response(id, reply, now);
                }
                frame => {
                    let subscription = self.subscriptions.get_mut(&self.receiving);
                    let Some(subscription) =
                        subscription.filter(|it| it.state == SubscriptionState::Active)
                    else {
                        continue;
                    };
                    let is_batch = matches!(frame, BrokerFrame::Records { .. });
                    let received = subscription.receive(frame, pool.frame_bytes(broker, range));
                    self.wakers.extend(subscription.waker.take());
                    match received {
                        Ok(true) => self.cancel(self.receiving, None),
                        Ok(false) if is_batch => pool.note_intact_batch(),
                        Ok(false) => {}
                        Err(DamagedInTransit) => {
                            // The next connection asks for the same batch again.
                            let error =
                                Error::new(ErrorCode::Corrupt, "a batch was damaged on its way");
                            pool.disconnect(broker, error, now);
                        }
                    }
                }
            }
        }
        if let Some(pool) = &self.pool {
            self.contact.signs_of_life += pool.signs_of_life() - self.pool_signs_of_life;
            self.pool_signs_of_life = pool.signs_of_life();
        }
        bytes >= BYTES_PER_STEP
    }

    fn on_selected(&mut self, id: u64) {
        if let Some(subscription) = self.subscriptions.get_mut(&id) {
            subscription.unconfirmed_selects = subscription.unconfirmed_selects.saturating_sub(1);
            if subscription.unconfirmed_selects == 0 {
                subscription.unconfirmed_streams.clear();
                self.wakers.extend(subscription.waker.take());
            }
        }
    }

    fn on_failed(&mut self, id: u64, error: Error, has_journal: bool) {
        let Some(subscription) = self
            .subscriptions
            .get_mut(&id)
            .filter(|it| it.state == SubscriptionState::Active)
        else {
            return;
        };
        // A reader that has moved from another broker may have to wait for its old place to be
        // freed.
        if error.code() == ErrorCode::TableFull && subscription.has_start {
            subscription.state = SubscriptionState::Unsent;
            self.wakers.extend(subscription.waker.take());
            self.active -= 1;
            if subscription.unconfirmed_streams.is_empty() {
                self.refused.push((id, error));
                return;
            }
            // The reader goes on at once, without the streams that it has just asked for.
            for stream in std::mem::take(&mut subscription.unconfirmed_streams) {
                subscription.streams.handles.remove(&stream);
            }
            subscription.selection_failure = Some(error);
            self.unsent.insert(id);
        } else {
            let error = subscription.report_lag(error, has_journal);
            self.finish(id, Some(error));
        }
    }

    fn on_response(&mut self, id: u64, reply: Result<AdminReply>, now: MonotonicTime) {
        self.calls.on_reply(id);
        let Some(pending) = self.calls.get_mut(id) else {
            return;
        };
        // A save waits for a server that is restarting, as the reader itself would.
        if reply
            .as_ref()
            .is_err_and(|error| error.code() == ErrorCode::NoServer)
            && let Some(subscription) = pending.saves_for.and_then(|id| self.subscriptions.get(&id))
        {
            if let Some(error) = subscription.lost_history.clone() {
                return self.complete_call(id, Err(error));
            }
            if now.since(pending.started_at) < pending.timer.timeout {
                return self.calls.postpone(id);
            }
        }
        self.complete_call(id, reply);
    }
}

/// Timeouts and endings.
impl Multiplexer {
    fn tick(&mut self, now: MonotonicTime) {
        let elapsed = now.since(self.ticked_at).min(MAX_TICK);
        self.ticked_at = now;
        self.calls.resume_postponed();
        for (id, error) in std::mem::take(&mut self.refused) {
            if let Some(subscription) = self.subscriptions.get_mut(&id)
                && subscription.state == SubscriptionState::Unsent
            {
                subscription.refused_for += elapsed;
                if subscription.refused_for > subscription.timer.timeout {
                    self.finish(id, Some(error));
                } else {
                    self.unsent.insert(id);
                }
            }
        }
        let is_owed_answer = self.is_owed_answer();
        if let (Some(pool), Some(broker), true) = (&mut self.pool, self.broker, is_owed_answer) {
            pool.disconnect_if_silent(broker, now);
        }
        let signs_of_life = self.contact.signs_of_life;
        if std::mem::replace(&mut self.ticked_signs_of_life, signs_of_life) == signs_of_life {
            self.count_silence(elapsed);
        }
    }

    /// Fails the readers and the calls that have waited too long for a sign of life.
    fn count_silence(&mut self, elapsed: Duration) {
        let Some(pool) = &self.pool else { return };
        let contact = self.contact;
        for subscription in self.subscriptions.values_mut() {
            if !subscription.timer.is_still_silent(contact) {
                subscription.unpolled_for = Duration::ZERO;
            }
            // A reader that polls now and then has waited in between, too.
            subscription.unpolled_for = (subscription.unpolled_for + elapsed).min(MAX_TICK);
            let is_waiting =
                std::mem::take(&mut subscription.has_polled) || subscription.waker.is_some();
            if !is_waiting || subscription.state == SubscriptionState::Finished {
                continue;
            }
            let waited = std::mem::take(&mut subscription.unpolled_for);
            subscription.timed_out = None;
            if subscription.timer.add_silence(waited, contact) {
                subscription.timed_out = Some(pool.timeout_error(subscription.timer.timeout));
                self.wakers.extend(subscription.waker.take());
            }
        }
        let mut expired_calls = Vec::new();
        for id in self.calls.ids_where(|pending| {
            pending.completer.is_abandoned() || pending.timer.add_silence(elapsed, contact)
        }) {
            let is_in_flight = self.calls.is_in_flight(id);
            let pending = self.calls.get_mut(id).expect("the id has just been listed");
            let error = if is_in_flight && !pending.call.is_idempotent() {
                outcome_unknown()
            } else {
                pool.timeout_error(pending.timer.timeout)
            };
            expired_calls.push((id, error));
        }
        for (id, error) in expired_calls {
            self.complete_call(id, Err(error));
        }
    }

    /// Fails the readers and the calls that no broker has answered since they began. They do not
    /// wait for a broker to come back.
    fn fail_uncontacted(&mut self, error: &Error) {
        let contact = self.contact;
        let is_uncontacted = |id: &u64| !self.subscriptions[id].timer.has_had_contact(contact);
        let uncontacted: Vec<_> = self.unsent.iter().copied().filter(is_uncontacted).collect();
        for id in uncontacted {
            self.finish(id, Some(error.clone()));
        }
        for id in self
            .calls
            .ids_where(|it| it.saves_for.is_none() && !it.timer.has_had_contact(contact))
        {
            self.complete_call(id, Err(error.clone()));
        }
    }

    /// Fails everything, after the connection has been given up. Unless `includes_uncontacted`, the
    /// readers and calls that no broker has answered yet get another connection.
    fn fail_all(&mut self, error: &Error, includes_uncontacted: bool) {
        let contact = self.contact;
        let is_affected =
            |timer: &SilenceTimer| includes_uncontacted || timer.has_had_contact(contact);
        let mut failed = Vec::new();
        for (&id, subscription) in &mut self.subscriptions {
            if is_affected(&subscription.timer) {
                subscription
                    .lost_history
                    .get_or_insert_with(|| error.clone());
                failed.push(id);
            }
        }
        for id in failed {
            self.finish(id, Some(error.clone()));
        }
        for id in self.calls.ids_where(|pending| is_affected(&pending.timer)) {
            self.complete_call(id, Err(error.clone()));
        }
    }

    /// Ends a subscription, and tells the broker if the broker still has it.
    fn cancel(&mut self, id: u64, failure: Option<Error>) {
        if self.subscription(id).state == SubscriptionState::Active {
            self.send(ClientFrame::Unsubscribe { id });
        }
        self.finish(id, failure);
    }

    /// Ends a subscription, unless it has ended already.
    fn finish(&mut self, id: u64, failure: Option<Error>) {
        let subscription = self.subscriptions.get_mut(&id).expect(SUBSCRIBED);
        match std::mem::replace(&mut subscription.state, SubscriptionState::Finished) {
            SubscriptionState::Finished => return,
            SubscriptionState::Active => self.active -= 1,
            SubscriptionState::Unsent => {
                self.unsent.remove(&id);
            }
        }
        subscription.failure = failure;
        self.wakers.extend(subscription.waker.take());
    }

    fn complete_call(&mut self, id: u64, reply: Result<AdminReply>) {
        let Some(pending) = self.calls.remove(id) else {
            return;
        };
        if let Some(subscription) = pending.saves_for {
            self.set_relaxed(subscription, false);
        }
        self.wakers.extend(pending.completer.complete(reply));
    }

    fn subscription(&mut self, id: u64) -> &mut RemoteSubscription {
        self.subscriptions.get_mut(&id).expect(SUBSCRIBED)
    }

    fn inherited_entries(&self) -> InheritedEntriesByIncarnation {
        let identity = self.pool.as_ref().map(BrokerPool::identity);
        self.remote
            .known_history
            .inherited_by(identity.unwrap_or_default())
    }
}
