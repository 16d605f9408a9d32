//! Limits how many links a coordinator has waiting, and decides when an answer is overdue. The
//! program's functions may take any time, so both adapt to how long a link takes from its turn to
//! its dispatch.

use embarcadero_protocol::MonotonicTime;

use crate::machine::group_view::DelegationGroupView;

/// The most intents in a turn.
const MAX_TURN_INTENTS: u64 = 256;
/// A stall doubles the wait for the next, up to this many times.
const MAX_BACKOFFS: u32 = 2;

/// A link whose time from its turn to its dispatch is being measured.
struct DispatchLatencySample {
    position: u64,
    turn_started: MonotonicTime,
}

/// A congestion window for links. It doubles while links are dispatched within a heartbeat
/// interval, and halves when they are not.
pub struct DispatchCongestionWindow {
    /// The most links that wait for their dispatch.
    max_waiting: u64,
    /// Whether `max_waiting` has limited a turn since it last grew.
    has_limited: bool,
    timed: Option<DispatchLatencySample>,
    stalls: u32,
}

impl DispatchCongestionWindow {
    pub const INITIAL: Self = Self {
        max_waiting: 1,
        has_limited: false,
        timed: None,
        stalls: 0,
    };

    /// The most intents in the next turn, given that `waiting` links wait for their dispatch.
    pub fn room(&self, waiting: u64) -> usize {
        self.max_waiting
            .saturating_sub(waiting)
            .min(MAX_TURN_INTENTS) as usize
    }

    /// Notes that a turn of `size` intents begins after the link `tip`.
    pub fn note_turn(&mut self, tip: u64, size: usize, waiting: u64, now: MonotonicTime) {
        self.has_limited |= waiting + size as u64 >= self.max_waiting;
        self.timed.get_or_insert(DispatchLatencySample {
            position: tip + 1,
            turn_started: now,
        });
    }

    pub fn note_dispatch(&mut self, position: u64, view: &DelegationGroupView) {
        let Some(timed) = self.timed.take_if(|timed| timed.position <= position) else {
            return;
        };
        if view.now.since(timed.turn_started) > view.heartbeat_interval() {
            self.max_waiting = self.max_waiting.div_ceil(2);
        } else {
            if self.has_limited {
                self.max_waiting <<= 1;
                self.has_limited = false;
            }
            self.stalls = 0;
        }
    }

    /// Stops timing, because the timed link may have been dropped from the chain.
    pub fn note_truncation(&mut self) {
        self.timed = None;
    }

    /// Shrinks the window to one link, because an answer is overdue or an append was not committed.
    pub fn note_stall(&mut self) {
        *self = Self {
            stalls: MAX_BACKOFFS.min(self.stalls + 1),
            ..Self::INITIAL
        };
    }

    /// Whether no link has been quick since the last stall.
    pub fn has_stalled(&self) -> bool {
        self.stalls > 0
    }

    pub fn is_overdue(&self, since: MonotonicTime, view: &DelegationGroupView) -> bool {
        view.now.since(since) > view.dead_after / 2 * (1 << self.stalls)
    }
}
