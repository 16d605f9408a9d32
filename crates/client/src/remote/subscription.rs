//! The client's state for one subscription on a shared connection.
//!
//! Frames wait in an inbox until the reader takes them. As each arrives, the subscription updates
//! its query, so that another broker could continue exactly after that frame.

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Duration;

use embarcadero_protocol::wire::{
    self, BrokerFrame, ClientFrame, NO_END, ReadStart, TrailingBytes,
};
use embarcadero_protocol::{
    BatchPayload, Error, ErrorCode, EventKind, GlobalSeq, RegionIdentity, Result, StreamId,
    StreamScope, StreamSeq,
};
use embarcadero_shm::crc::payload_crc;
use embarcadero_storage::read::{ReadQuery, rewound};

use super::silence::{ContactCounts, SilenceTimer};
use crate::streams::SelectedStreams;

/// The credit of a subscription, which is about the most bytes in its inbox. The window grows while
/// the reader waits for frames that the broker has held back for lack of credit.
const MIN_WINDOW: usize = 16 << 10;
const MAX_WINDOW: usize = 4 << 20;

/// Where a subscription is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubscriptionState {
    /// The subscription waits to be sent to a broker.
    Unsent,
    Active,
    /// No broker will send anything more.
    Finished,
}

/// The error for a `Records` frame that fails its checksum.
pub struct DamagedInTransit;

/// One reader's subscription.
pub struct RemoteSubscription {
    pub state: SubscriptionState,
    /// The query with which a broker would continue after the last frame.
    query: ReadQuery,
    pub streams: SelectedStreams,
    /// The start that the program asked for.
    first_start: ReadStart,
    /// The last entry that must stay in the log for all the frames so far to remain true.
    pub depends_on: u64,
    /// The incarnation that is known to have those entries.
    pub identity: RegionIdentity,
    /// Why the log can no longer be known to have those entries.
    pub lost_history: Option<Error>,
    /// True once a broker has found the start.
    pub has_start: bool,
    /// The error that the reader gets after the frames in the inbox.
    pub failure: Option<Error>,
    /// Frames with their length fields.
    inbox: Vec<u8>,
    window: usize,
    /// The credit that the broker has, as far as the frames that have arrived tell.
    broker_credit: i64,
    /// True if the reader has found the inbox empty since it last took frames.
    has_waited: bool,
    /// The `Select` frames that the broker has yet to confirm.
    pub unconfirmed_selects: usize,
    /// The streams that the reader has added, and that no broker has accepted yet.
    pub unconfirmed_streams: BTreeSet<StreamId>,
    /// Set if the broker has had no room for those streams, until the reader has been told.
    pub selection_failure: Option<Error>,
    /// True while a reliable reader lets publishers pass, because it is saving its cursor.
    pub is_relaxed: bool,
    /// Set while the reader waits.
    pub waker: Option<Waker>,
    /// True if the reader has waited since the last check of the timeouts.
    pub has_polled: bool,
    /// The silence that has passed since the reader last waited.
    pub unpolled_for: Duration,
    pub timer: SilenceTimer,
    /// Set once the timer has run out. The reader fails only if it polls before the server is back,
    /// since a future that has been dropped leaves its waker here too.
    pub timed_out: Option<Error>,
    /// The time for which brokers have had no room for the subscription.
    pub refused_for: Duration,
}

impl RemoteSubscription {
    pub fn new(query: ReadQuery, streams: SelectedStreams, timeout: Duration) -> Self {
        Self {
            state: SubscriptionState::Unsent,
            query,
            streams,
            first_start: query.start,
            depends_on: 0,
            identity: RegionIdentity::default(),
            lost_history: None,
            has_start: false,
            failure: None,
            inbox: Vec::new(),
            window: MIN_WINDOW,
            broker_credit: 0,
            has_waited: false,
            unconfirmed_selects: 0,
            unconfirmed_streams: BTreeSet::new(),
            selection_failure: None,
            is_relaxed: false,
            waker: None,
            has_polled: false,
            unpolled_for: Duration::ZERO,
            timed_out: None,
            timer: SilenceTimer::new(timeout, ContactCounts::default()),
            refused_for: Duration::ZERO,
        }
    }

    pub fn is_reliable(&self) -> bool {
        self.query.reliable
    }

    pub fn has_frames(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The part of the window that counts against the connection's limit.
    pub fn extra_window(&self) -> usize {
        self.window - MIN_WINDOW
    }

    /// Sends the frames that make a broker continue the subscription.
    pub fn subscribe(&mut self, id: u64, mut send: impl FnMut(ClientFrame)) {
        let query = self.query;
        send(ClientFrame::Subscribe {
            id,
            scope: query.scope,
            start: query.start,
            end: query.end,
            durable: query.durable,
            reliable: query.reliable,
            events: query.events,
            bound: query.bound,
            reports_trims: query.reports_trims,
        });
        self.unconfirmed_selects = 0;
        if let StreamScope::Several(_) = query.scope {
            let streams: Vec<_> = self.streams.handles.keys().copied().collect();
            self.send_selection(id, &streams, true, &mut send);
            for prefix in &self.streams.prefixes {
                send(ClientFrame::SelectPrefix { id, prefix });
                self.unconfirmed_selects += 1;
            }
        }
        if self.is_relaxed {
            send(ClientFrame::RelaxSubscription { id, relaxed: true });
        }
        // The first credit starts the subscription.
        let bytes = self.window.saturating_sub(self.inbox.len()).max(1) as u32;
        self.broker_credit = bytes.into();
        send(ClientFrame::Credit { id, bytes });
    }

    pub fn send_selection(
        &mut self,
        id: u64,
        streams: &[StreamId],
        selected: bool,
        mut send: impl FnMut(ClientFrame),
    ) {
        for streams in streams.chunks(wire::MAX_STREAMS_PER_SELECT) {
            let bytes: Vec<u8> = streams.iter().flat_map(|it| it.0.to_le_bytes()).collect();
            let streams = TrailingBytes(&bytes);
            send(ClientFrame::Select {
                id,
                selected,
                streams,
            });
            self.unconfirmed_selects += 1;
        }
    }

    /// Checks a frame of this subscription, moves the query past it, and puts its `bytes` in the
    /// inbox. Returns true if the frame is the last.
    pub fn receive(&mut self, frame: BrokerFrame, bytes: &[u8]) -> Result<bool, DamagedInTransit> {
        self.broker_credit -= (wire::LENGTH_BYTES + bytes.len()) as i64;
        let mut is_last = false;
        match frame {
            BrokerFrame::Records {
                entry,
                position,
                flags,
                crc,
                payload: TrailingBytes(payload),
                ..
            } => {
                let parsed = BatchPayload::parse(flags, payload);
                let parsed =
                    parsed.filter(|it| payload_crc(0, payload) == crc && it.has_valid_attributes());
                let count = parsed.ok_or(DamagedInTransit)?.records.count() as u64;
                self.pass_entry(entry);
                // Continue by record where possible, since retention may remove entries with none.
                if !self.query.events || flags & wire::MORE_OF_ENTRY != 0 {
                    self.query.start =
                        ReadStart::Record(StreamSeq(position.0.saturating_add(count)));
                }
            }
            BrokerFrame::Event {
                entry,
                kind,
                first,
                last,
                ..
            } if EventKind::decode(kind, first, last).is_some() => self.pass_entry(entry),
            BrokerFrame::Position {
                restart,
                end,
                rests_on,
                ..
            } => {
                self.query.start = restart;
                self.query.end = end;
                self.has_start = true;
                self.refused_for = Duration::ZERO;
                self.depends_on = self.depends_on.max(rests_on);
                // The read is empty. Stop here, since the next broker would take an end of zero to
                // mean the current end of the log.
                is_last = end == 0;
            }
            BrokerFrame::Skipped { .. } => {}
            BrokerFrame::End {} => is_last = true,
            _ => return Ok(false),
        }
        self.inbox
            .extend_from_slice(&(bytes.len() as u32).to_le_bytes());
        self.inbox.extend_from_slice(bytes);
        Ok(is_last)
    }

    fn pass_entry(&mut self, entry: GlobalSeq) {
        self.depends_on = self.depends_on.max(entry.0);
        self.query.start = ReadStart::Entry(GlobalSeq(entry.0.saturating_add(1)));
    }

    /// Notes that the reader waits for frames.
    pub fn wait(&mut self, waker: &Waker) {
        self.has_waited = true;
        self.waker = Some(waker.clone());
    }

    /// Swaps the inbox with the empty buffer `frames`, and returns any credit that the broker
    /// should get. `spare_window` is what the connection's windows may still grow by.
    pub fn take_frames(&mut self, frames: &mut Vec<u8>, spare_window: &mut usize) -> Option<u32> {
        std::mem::swap(&mut self.inbox, frames);
        *spare_window += self.window;
        if std::mem::take(&mut self.has_waited) && frames.len() >= self.window / 2 {
            self.window = (2 * self.window).min(MAX_WINDOW).min(*spare_window);
        } else if frames.len() < self.window / 64 {
            self.window = (self.window - self.window / 8).max(MIN_WINDOW);
        }
        *spare_window -= self.window;
        let due = self.window as i64 - self.broker_credit;
        if self.state != SubscriptionState::Active || due < self.window as i64 / 4 {
            return None;
        }
        self.broker_credit += due;
        Some(due as u32)
    }

    /// Adjusts the query to a log that has kept only the entries up to `survivor`. Fails if a frame
    /// has said anything that depends on a later entry. Returns true if nothing is left to read.
    pub fn rewind(&mut self, mut survivor: u64, is_exact: bool, durable: u64) -> Result<bool> {
        // A reader of durable entries has seen only entries that were on disk.
        if !is_exact && !self.query.durable {
            survivor = survivor.min(durable);
        }
        if self.depends_on > survivor {
            return Err(rewound(survivor));
        }
        // The reader may have passed entries that held nothing for it. Their numbers are reused.
        if let ReadStart::Entry(next) = &mut self.query.start {
            let first_wanted = match self.first_start {
                ReadStart::Entry(first) => first,
                _ => GlobalSeq(1),
            };
            let first_new = GlobalSeq(survivor.saturating_add(1));
            *next = first_new.min(*next).max(first_wanted);
        }
        if self.query.end != NO_END && self.has_start {
            self.query.end = self.query.end.min(survivor);
            return Ok(self.query.end == 0);
        }
        Ok(false)
    }

    /// Turns a new broker's `TRIMMED` into `LAGGED`, if the reader had begun and the log has no
    /// journal: publishers overwrote the reader's place while it had no broker.
    pub fn report_lag(&self, error: Error, has_journal: bool) -> Error {
        let has_begun = self.depends_on > 0 || (self.query.reliable && self.has_start);
        if error.code() == ErrorCode::Trimmed && has_begun && !has_journal {
            let consequence = "the rest was overwritten while the reader changed brokers";
            return error.escalate(ErrorCode::Lagged, consequence);
        }
        error
    }
}
