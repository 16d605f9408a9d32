//! What is remembered of one session: 16 bytes that every batch touches, and the rest.

use embarcadero_protocol::{ClientIdentity, ClientSeq, Order, SessionEndCause, SessionId};
use serde::{Deserialize, Serialize};

use crate::hold_buffer::GapStateId;
use crate::sorted_lists::SortedList;

/// All that a batch which arrives in its turn needs.
#[derive(Clone, Copy)]
pub struct HotSessionState {
    /// The lowest `client_seq` without an outcome.
    pub next: u64,
    /// The generation, with [`Self::DETOUR`] set unless a batch in its turn can simply be passed on.
    pub gate: u32,
    /// The log's age at the session's last entry, in seconds.
    pub active_at: u32,
}

const _: () = assert!(size_of::<HotSessionState>() == 16 && size_of::<ColdSessionState>() <= 160);

impl HotSessionState {
    pub const DETOUR: u32 = !SessionId::LAST_GENERATION;

    pub fn generation(&self) -> u32 {
        self.gate & !Self::DETOUR
    }

    /// The last `client_seq` before the first without an outcome.
    pub fn last(&self) -> ClientSeq {
        ClientSeq(self.next - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionSlotStatus {
    Open,
    /// Invalidated or banned. It still repeats its outcomes.
    Broken(SessionEndCause),
    /// Ended for good. Only a named client is remembered after that.
    Over(SessionEndCause),
    /// The slot waits for another session.
    Free,
}

/// A client's recent Order 4 gaps.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RecentGapCounts {
    /// When the minute began or, for a banned client, the ban.
    pub since: u32,
    pub gaps: u32,
    pub batches: u32,
}

/// An index, or none, in four bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OptionalIndex(u32);

impl OptionalIndex {
    pub const NONE: Self = Self(u32::MAX);

    pub fn to(index: u32) -> Self {
        Self(index)
    }

    pub fn get(self) -> Option<u32> {
        (self != Self::NONE).then_some(self.0)
    }
}

/// The rest of a session.
#[derive(Clone, Copy)]
pub struct ColdSessionState {
    pub status: SessionSlotStatus,
    pub order: Order,
    pub window: u16,
    /// Its [`GapStateId`], while it holds something. This alone is not a fold of the log.
    pub stall: OptionalIndex,
    /// Numbers above `next`. In Order 2, those with an outcome; in Orders 4 and 5, those returned.
    pub ahead: SortedList,
    /// Recent numbers that were declared lost.
    pub lost: SortedList,
    /// Nothing is held for this many more numbers, as `ahead` had no room for one that was returned.
    pub unheld: u16,
    pub has_lost: bool,
    /// `lost` had no room for a range, so it can no longer vouch for any number.
    pub forgot: bool,
    /// Whether the slot is in the expiry queue.
    pub queued: bool,
    pub strikes: RecentGapCounts,
    /// The generation at which this client got the slot. Those since then are its fenced sessions.
    pub first_generation: u32,
    /// The next slot whose name has the same hash, or the next free slot.
    pub chain: OptionalIndex,
    pub origin: ClientIdentity,
}

impl ColdSessionState {
    /// A slot that no session has had.
    pub const VACANT: Self = Self {
        status: SessionSlotStatus::Free,
        order: Order::Strict,
        window: 0,
        stall: OptionalIndex::NONE,
        ahead: SortedList::EMPTY,
        lost: SortedList::EMPTY,
        unheld: 0,
        has_lost: false,
        forgot: false,
        queued: false,
        strikes: RecentGapCounts {
            since: 0,
            gaps: 0,
            batches: 0,
        },
        first_generation: 0,
        chain: OptionalIndex::NONE,
        origin: ClientIdentity::UNKNOWN,
    };

    pub fn stall(&self) -> Option<GapStateId> {
        self.stall.get()
    }

    /// Whether it has yet to end for good.
    pub fn is_live(&self) -> bool {
        matches!(
            self.status,
            SessionSlotStatus::Open | SessionSlotStatus::Broken(_)
        )
    }

    pub fn end_cause(&self) -> Option<SessionEndCause> {
        match self.status {
            SessionSlotStatus::Broken(cause) | SessionSlotStatus::Over(cause) => Some(cause),
            SessionSlotStatus::Open | SessionSlotStatus::Free => None,
        }
    }

    pub fn is_plain(&self) -> bool {
        self.status == SessionSlotStatus::Open
            && self.stall == OptionalIndex::NONE
            && self.ahead.is_empty()
            && self.unheld == 0
    }
}
