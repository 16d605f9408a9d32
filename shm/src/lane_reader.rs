//! The sequencer's end of a lane. The sequencer copies and checks every header before using it,
//! and quarantines a lane that holds garbage.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::{LaneId, RawHeader};

use crate::areas::RegionAreas;
use crate::cache;
use crate::lane::{LaneAreas, MAX_PLAUSIBLE_DISTANCE};
use crate::layout::{lane, member_slot, reply};
use crate::memory::{LINE, PREFETCH_DISTANCE, SharedWords};

/// The high half of a quarantine token, so that no simple fill of memory looks like a token's echo.
const QUARANTINE_TAG: u64 = 0x5EA1_ED0F << 32;

/// Takes headers from one lane, in order, each once.
pub struct LaneReader {
    id: LaneId,
    lane: LaneAreas,
    reply_control: SharedWords,
    max_payload: u32,
    /// The position of the next header to take.
    next: u64,
    /// The end of the last taken header's payload.
    payload_end: u64,
    /// The head as last observed.
    head: u64,
    /// Headers that an earlier sequencer collected and never answered.
    unanswered: VecDeque<RawHeader>,
    quarantines: u32,
    quarantined: bool,
}

impl LaneReader {
    /// Continues where the last sequencer stopped. That sequencer's uncommitted verdicts must have
    /// been revoked already.
    pub(crate) fn new(areas: &RegionAreas, slot_index: usize, id: LaneId) -> Self {
        let lane = areas.lane(id);
        let replies = areas.replies(slot_index, id);
        let committed = areas
            .slot_control(slot_index)
            .observe(member_slot::COMMITTED);
        let [token, next, payload_end] =
            [reply::QUARANTINE, reply::COLLECTED, reply::COLLECTED + 1]
                .map(|word| replies.control.observe(word));
        let first = next.saturating_sub(lane.slots());
        let max_payload = areas.geometry.max_payload();
        lane.headers
            .flush_slots(LINE, first, next, SharedWords::invalidate);
        let mut unanswered = VecDeque::new();
        for position in first..next {
            if replies.verdicts().read(position, committed).is_some() {
                continue;
            }
            let mut header = RawHeader::decode(lane.headers.ring().load(position));
            if header.position != position as u32 || header.len > max_payload {
                header = RawHeader {
                    position: position as u32,
                    payload_at: 0,
                    len: 0,
                    words: [0; 6],
                };
            }
            unanswered.push_back(header);
        }
        let last_token = if token == 0 {
            lane.control.observe(lane::REPAIRED)
        } else {
            token
        };
        Self {
            id,
            unanswered,
            lane,
            reply_control: replies.control,
            max_payload,
            next,
            payload_end,
            head: next,
            quarantines: last_token as u32,
            quarantined: token != 0,
        }
    }

    /// The headers below [`position`](Self::position) that must be processed again, because an
    /// earlier sequencer took them and died before answering. An overwritten header is all zeros.
    #[inline]
    pub fn unanswered(&mut self) -> &mut VecDeque<RawHeader> {
        &mut self.unanswered
    }

    /// The lane's number.
    #[inline]
    pub fn id(&self) -> LaneId {
        self.id
    }

    /// The number of headers taken so far.
    #[inline]
    pub fn position(&self) -> u64 {
        self.next
    }

    /// One past the highest header that has a verdict.
    #[inline]
    pub fn answered(&self) -> u64 {
        self.reply_control.observe(reply::ANSWERED)
    }

    /// Where the last header's payload ends.
    #[inline]
    pub fn payload_end(&self) -> u64 {
        self.payload_end
    }

    /// True while the lane is ignored, until a new owner repairs it.
    #[inline]
    pub fn is_quarantined(&self) -> bool {
        self.quarantined
    }

    /// The `global_seq` whose release the owner last waited for, and that owner's generation.
    pub fn waits_for(&self) -> (u64, u32) {
        let control = &self.lane.control;
        (
            control.observe(lane::WAITS_FOR),
            control.observe(lane::GENERATION) as u32,
        )
    }

    /// A counter that changes whenever the lane's owner reports congestion.
    pub fn congestion_reports(&self) -> u64 {
        self.lane.control.observe(lane::CONGESTION_REPORTS)
    }

    /// True if the lane's head has moved since the last [`refresh`](Self::refresh).
    #[inline]
    pub fn has_moved(&self) -> bool {
        self.lane.control.observe(lane::HEAD) != self.head
    }

    /// Prefetches the next header, so that it crosses from the producer's core along with the head.
    #[inline]
    pub fn prefetch_next(&self) {
        if !self.lane.headers.flushes() {
            self.lane.headers.ring::<LINE>().prefetch(self.next);
        }
    }

    /// Looks for new headers, and returns the position after the last of them.
    #[inline]
    pub fn refresh(&mut self) -> u64 {
        if self.quarantined && !self.try_resume() {
            return self.head;
        }
        let head = self.lane.control.observe(lane::HEAD);
        if head != self.head {
            if head < self.head || head - self.next > self.lane.slots() {
                self.quarantine();
            } else {
                self.lane
                    .headers
                    .flush_slots(LINE, self.head, head, SharedWords::invalidate);
                self.head = head;
            }
        }
        self.head
    }

    /// The number of headers that [`refresh`](Self::refresh) has found and that are not yet taken.
    #[inline]
    pub fn backlog(&self) -> u64 {
        self.head - self.next
    }

    /// Copies the next headers, stores what `parse` makes of them in `into`, and returns their
    /// number. Stops before a header that is malformed or that `parse` rejects.
    #[inline(always)]
    pub fn take<T>(&mut self, into: &mut [T], parse: impl Fn(RawHeader) -> Option<T>) -> usize {
        let headers = self.lane.headers.ring();
        let max_payload = self.max_payload;
        let mut next = self.next;
        let mut payload_end = self.payload_end;
        let end = next + self.backlog().min(into.len() as u64);
        'stretches: while next < end {
            let slots = headers.contiguous(next, self.head);
            let last = slots.as_ptr_range().end.wrapping_sub(1);
            for (slot, parsed) in slots.iter().zip(&mut into[(next - self.next) as usize..]) {
                cache::prefetch(
                    last.min(std::ptr::from_ref(slot).wrapping_add(PREFETCH_DISTANCE as usize)),
                );
                let slot = RawHeader::decode(slot.each_ref().map(|word| word.load(Relaxed)));
                // The distance may be negative, since a crash can come between the stores of the
                // two `COLLECTED` words.
                let distance = slot
                    .payload_at
                    .wrapping_sub(payload_end)
                    .wrapping_add(MAX_PLAUSIBLE_DISTANCE / 2);
                let in_place = slot.position == next as u32
                    && slot.len <= max_payload
                    && distance < MAX_PLAUSIBLE_DISTANCE;
                let Some(header) = parse(slot).filter(|_| in_place) else {
                    break 'stretches;
                };
                *parsed = header;
                next += 1;
                payload_end = slot.payload_at.wrapping_add(slot.len.into());
            }
        }
        self.payload_end = payload_end;
        self.reply_control
            .store(reply::COLLECTED, [next, payload_end]);
        if self.reply_control.flushes() {
            // The GOI writer's fence runs on another core, and would not wait for this write-back.
            self.reply_control.write_back(reply::COLLECTED, 2);
            cache::fence();
        }
        (next - std::mem::replace(&mut self.next, next)) as usize
    }

    /// Ignores the lane from its next header on, until a new owner has repaired it.
    #[cold]
    pub fn quarantine(&mut self) {
        self.head = self.next;
        self.quarantined = true;
        self.quarantines = self.quarantines.wrapping_add(1);
        self.reply_control.publish(reply::QUARANTINE, self.token());
    }

    #[cold]
    fn try_resume(&mut self) -> bool {
        if self.lane.control.observe(lane::REPAIRED) == self.token() {
            self.quarantined = false;
            self.reply_control.publish(reply::QUARANTINE, 0);
        }
        !self.quarantined
    }

    fn token(&self) -> u64 {
        QUARANTINE_TAG | u64::from(self.quarantines)
    }
}
