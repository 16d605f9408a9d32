//! A seat as its clients see it.

use embarcadero_protocol::{LaneId, POLICY_WORDS};

use crate::RingReader;
use crate::layout::{COUNTER_BLOCKS, COUNTERS_PER_BLOCK, Parts, lane, mailbox, member, seat};
use crate::memory::{LINE, Memory};

/// What a seat's sequencer last said of itself. One that died may still say `Serving`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeatState {
    /// It has not started.
    Vacant,
    /// It is ordering.
    Serving,
    /// It has committed its last entry, and the region is given up.
    Stopped,
}

/// What a lane holds at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaneLoad {
    /// Headers that no collector has taken yet.
    pub backlog: u64,
    /// The share of its headers or of its bytes, whichever is larger, that cannot be reused yet.
    pub fill: f64,
}

/// A seat as clients see it.
#[derive(Clone)]
pub struct SeatView {
    pub(crate) parts: Parts,
    index: usize,
    pub(crate) control: Memory,
    /// In a committee, the control words of every seat.
    rivals: Box<[Memory]>,
    /// The words of the member whose journal its user has.
    journal: Option<Memory>,
}

impl SeatView {
    pub(crate) fn new(parts: &Parts, index: usize, member: Option<usize>) -> Self {
        let rivals = (0..parts.geometry.seats.into()).filter(|_| parts.geometry.is_committee);
        Self {
            parts: parts.clone(),
            index,
            control: parts.seat_control(index),
            rivals: rivals.map(|seat| parts.seat_control(seat)).collect(),
            journal: member.map(|seat| parts.member(seat)),
        }
    }

    /// Which seat it is.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Becomes the view of the seat with the highest started term, and says whether that is another.
    /// Watermarks, entries and verdicts must all be taken from one seat.
    #[inline]
    pub fn follow(&mut self) -> bool {
        let rivals = self.rivals.iter().enumerate();
        match rivals.max_by_key(|&(index, it)| (it.observe(seat::TERM), index == self.index)) {
            Some((index, control)) if index != self.index => {
                (self.index, self.control) = (index, control.clone());
                true
            }
            _ => false,
        }
    }

    /// The term that the seat has started, or zero.
    pub fn term(&self) -> u64 {
        self.control.observe(seat::TERM)
    }

    /// What its sequencer last said of itself.
    pub fn state(&self) -> SeatState {
        match self.control.observe(seat::STATE) {
            state if state == SeatState::Serving as u64 => SeatState::Serving,
            state if state == SeatState::Stopped as u64 => SeatState::Stopped,
            _ => SeatState::Vacant,
        }
    }

    /// A counter that moves while the sequencer runs. Observers time it by their own clocks.
    pub fn heartbeat(&self) -> u64 {
        self.control.observe(seat::HEARTBEAT)
    }

    /// Every entry up to here is ordered.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.control.observe(seat::COMMITTED)
    }

    /// Every entry up to here is on disk, in as many journals as are needed.
    #[inline]
    pub fn durable(&self) -> u64 {
        self.control.observe(seat::DURABLE)
    }

    /// In a committee, the last entry in the one journal that its user has.
    #[inline]
    pub fn synced(&self) -> Option<u64> {
        self.journal.as_ref().map(|it| it.observe(member::SYNCED))
    }

    /// The highest `durable_seq` of any seat. A member that was deposed a moment ago may have the highest.
    pub fn durable_in_any(&self) -> u64 {
        self.rivals
            .iter()
            .map(|it| it.observe(seat::DURABLE))
            .fold(self.durable(), u64::max)
    }

    /// The space of every entry up to here may be reused.
    #[inline]
    pub fn released(&self) -> u64 {
        self.control.observe(seat::RELEASED)
    }

    /// Changes whenever a watermark moves, a notice is added, or another seat starts a term.
    #[inline]
    pub fn stamp(&self) -> u64 {
        let cursors = [
            seat::COMMITTED,
            seat::RELEASED,
            seat::NOTICES_HEAD,
            seat::DURABLE,
        ];
        let terms = self.rivals.iter().map(|it| it.observe(seat::TERM) << 32);
        let own = cursors
            .into_iter()
            .map(|cursor| self.control.observe(cursor));
        own.chain(terms)
            .chain(self.synced())
            .fold(0, u64::wrapping_add)
    }

    /// A digest of the log's tokens, which tells brokers when to ask for them again.
    pub fn tokens(&self) -> u64 {
        self.control.observe(seat::TOKENS)
    }

    /// The settings that the sequencer started its term with.
    pub fn policy(&self) -> [u64; POLICY_WORDS] {
        std::array::from_fn(|i| self.control.observe(seat::POLICY + i))
    }

    /// The GOI. The entry at position `n` has `global_seq` `n + 1`.
    pub fn goi(&self) -> RingReader {
        self.ring(
            self.parts.goi(self.index),
            seat::COMMITTED,
            seat::GOI_RECLAIMED,
        )
    }

    /// The notices to all sessions.
    pub fn notices(&self) -> RingReader {
        self.ring(
            self.parts.notices(self.index),
            seat::NOTICES_HEAD,
            seat::NOTICES_RECLAIMED,
        )
    }

    /// `N` of each agent's counters, from the one numbered `at`.
    pub fn counters<const N: usize>(&self, at: usize) -> impl Iterator<Item = [u64; N]> {
        let counters = self.parts.counters(self.index);
        (0..COUNTER_BLOCKS).map(move |block| {
            let at = block * COUNTERS_PER_BLOCK + at;
            counters.invalidate(at, N);
            counters.load(at)
        })
    }

    /// How full a lane is. Its owner frees space only when it needs some, so this looks at the verdicts.
    pub fn load_of(&self, id: LaneId) -> LaneLoad {
        let (lane, mailbox) = (self.parts.lane(id), self.parts.mailbox(self.index, id));
        let [free, head, payload_head] =
            [lane::FREE, lane::HEAD, lane::PAYLOAD_HEAD].map(|it| lane.control.observe(it));
        let backlog = head.saturating_sub(mailbox.control.observe(mailbox::COLLECTED));
        if self.is_quarantined(id) || backlog > lane.slots() || free > head {
            return LaneLoad::default();
        }
        let in_use = free.max(head.saturating_sub(lane.slots()))..head;
        let (first, _) = mailbox
            .verdicts()
            .read_run(in_use, self.released(), |_, _| {});
        let payload_at = lane.headers.observe((first % lane.slots()) as usize * LINE);
        let bytes = if first < head {
            payload_head.saturating_sub(payload_at)
        } else {
            0
        };
        let fill = f64::max(
            (head - first) as f64 / lane.slots() as f64,
            bytes as f64 / lane.bytes() as f64,
        );
        LaneLoad {
            backlog,
            fill: fill.min(1.0),
        }
    }

    /// Whether the sequencer ignores the lane, because it found garbage there.
    pub fn is_quarantined(&self, lane: LaneId) -> bool {
        self.parts
            .mailbox(self.index, lane)
            .control
            .observe(mailbox::QUARANTINE)
            != 0
    }

    fn ring(&self, slots: Memory, head_at: usize, reclaimed_at: usize) -> RingReader {
        RingReader {
            slots,
            control: self.control.clone(),
            head_at,
            reclaimed_at,
        }
    }
}
