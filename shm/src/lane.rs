//! A lane: one producer's ring of 64-byte headers and ring of payload bytes. Both ends of the rings
//! are in this file, so that each atomic ordering is beside its partner.
//!
//! - [`LaneWriter`] is the producer's end. It writes payloads and headers, reads the sequencer's
//!   verdicts on them, and reuses the space that the sequencer has released.
//! - [`LaneReader`] is the sequencer's end. It copies and checks every header before the sequencer
//!   uses it, and quarantines a lane that holds garbage.
//! - [`LanePayloadView`] lets readers and the journal copy a payload, and validates the copy.
//!
//! The writer's cursors obey:
//!
//! ```text
//! headers:   free ≤ scanned ≤ published ≤ head ≤ free + slots
//! payloads:  reclaimed ≤ free_bytes ≤ payload_head ≤ reclaimed + bytes
//! ```

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::{LaneId, RawHeader, RawVerdict};

use crate::areas::{LaneAreas, RegionAreas};
use crate::broadcast::RingOverwrittenError;
use crate::cache;
use crate::doorbell::Doorbell;
use crate::layout::{lane, member_slot, reply};
use crate::lock::RegionLock;
use crate::member_slot::MemberSlotView;
use crate::memory::{LINE, PREFETCH_DISTANCE, SharedWords, full_fence, validation_fence};
use crate::verdict::LaneReplyAreas;

/// No cursor is ever this many bytes ahead of a payload that the GOI still names, and no payload is
/// this far from the previous payload. A larger distance means that the lane holds garbage.
pub(crate) const MAX_PLAUSIBLE_DISTANCE: u64 = 1 << 46;

/// Reads a lane's payloads.
#[derive(Clone)]
pub struct LanePayloadView(pub(crate) LaneAreas);

impl LanePayloadView {
    /// Copies the payload that starts at `at`. The copy is intact unless this returns
    /// [`RingOverwrittenError`].
    ///
    /// An implausible value in the lane's cursors does not count as an overwrite, so garbage there
    /// costs readers only the payloads whose checksums fail.
    pub fn copy(&self, at: u64, into: &mut [u8]) -> Result<(), RingOverwrittenError> {
        self.0.copy_payload(at, into);
        self.validate(at)
    }

    /// Like [`copy`](Self::copy), and also returns the copy's CRC32C at little extra cost.
    #[inline]
    pub fn copy_with_checksum(
        &self,
        at: u64,
        into: &mut [u8],
    ) -> (u32, Result<(), RingOverwrittenError>) {
        let mut checksum = 0;
        for (offset, piece) in self.0.pieces(at, into) {
            checksum = self.0.payload.read_with_checksum(offset, piece, checksum);
        }
        (checksum, self.validate(at))
    }

    #[inline]
    fn validate(&self, at: u64) -> Result<(), RingOverwrittenError> {
        validation_fence();
        if self.has_passed(lane::RECLAIMED, at) {
            Err(RingOverwrittenError)
        } else {
            Ok(())
        }
    }

    /// True if the payload at `at` is intact, and will stay so under a pin that is in force.
    pub fn is_retained(&self, at: u64) -> bool {
        // Pairs with the first fence in `LaneWriter::reclaim`: either this thread sees the owner's
        // `INTENT`, or the owner sees the pin and backs off.
        full_fence();
        !self.has_passed(lane::INTENT, at)
    }

    /// The number of owners that the lane has had.
    pub fn generation(&self) -> u32 {
        self.0.control.observe(lane::GENERATION) as u32
    }

    /// The number of headers published. The value is arbitrary if the lane holds garbage.
    pub fn head(&self) -> u64 {
        self.0.control.observe(lane::HEAD)
    }

    fn has_passed(&self, cursor: usize, at: u64) -> bool {
        (1..MAX_PLAUSIBLE_DISTANCE).contains(&self.0.control.observe(cursor).wrapping_sub(at))
    }
}

/// The right to write one lane.
pub struct LaneWriter {
    id: LaneId,
    lane: LaneAreas,
    replies: LaneReplyAreas,
    slot_index: usize,
    slot_control: SharedWords,
    work_doorbell: Doorbell,
    generation: u32,

    head: u64,
    published: u64,
    /// The verdicts of headers below this position have been read, except those in `waiting`.
    scanned: u64,
    /// Positions below `scanned` that had no verdict yet, because the sequencer holds them.
    waiting: Vec<u64>,
    /// Headers below this position were written by earlier owners.
    inherited: u64,
    /// Headers below this position are answered and released, so their slots can be reused.
    free: u64,
    /// The `committed_seq` at which verdicts were last read.
    polled: u64,
    /// The highest `global_seq` among the verdicts read.
    answered_through: u64,
    /// The highest `global_seq` among the headers freed.
    freed_through: u64,
    /// The last value published as `lane::WAITS_FOR`.
    waits_for: u64,

    payload_head: u64,
    /// `payload_head` modulo the ring's size.
    offset: usize,
    free_bytes: u64,
    reclaimed: u64,
    intent: u64,
    /// The length that `reserve` has made room for.
    reserved: Option<usize>,

    _lock: Option<RegionLock>,
}

impl LaneWriter {
    /// Takes over the cursors of the lane's last owner, and first repairs a quarantined lane.
    ///
    /// If the cursors are garbage that the sequencer has yet to notice, this publishes an invalid
    /// head so that the sequencer quarantines the lane, and returns `None`.
    pub(crate) fn inherit(
        areas: &RegionAreas,
        slot_index: usize,
        id: LaneId,
        lock: Option<RegionLock>,
    ) -> Option<Self> {
        let lane = areas.lane(id);
        let replies = areas.replies(slot_index, id);
        let control = &lane.control;
        let quarantine_id = replies.control.observe(reply::QUARANTINE);
        if quarantine_id != 0 && control.observe(lane::REPAIRED) != quarantine_id {
            repair(&lane, &replies, quarantine_id);
        }
        let [head, free, payload_head, reclaimed, intent] = [
            lane::HEAD,
            lane::FREE,
            lane::PAYLOAD_HEAD,
            lane::RECLAIMED,
            lane::INTENT,
        ]
        .map(|cursor| control.observe(cursor));
        let within = |low: u64, high: u64, most| high.checked_sub(low).is_some_and(|n| n <= most);
        if !(within(free, head, lane.slots())
            && within(replies.control.observe(reply::ANSWERED), head, lane.slots())
            && within(reclaimed, payload_head, lane.bytes())
            && within(reclaimed, intent, lane.bytes()))
        {
            control.publish(lane::HEAD, u64::MAX);
            areas.work_doorbell().ring();
            return None;
        }
        let generation = (control.observe(lane::GENERATION) as u32).wrapping_add(1);
        control.publish(lane::WAITS_FOR, 0);
        control.publish(lane::GENERATION, generation.into());
        let slot_control = areas.slot_control(slot_index);
        // It is unknown which entries the last owner freed, but all of them were committed.
        let freed_through = slot_control.observe(member_slot::COMMITTED);
        Some(Self {
            id,
            work_doorbell: areas.work_doorbell(),
            generation,
            head,
            published: head,
            scanned: free,
            waiting: Vec::with_capacity(lane.slots() as usize),
            inherited: head,
            free,
            polled: 0,
            answered_through: 0,
            freed_through,
            waits_for: 0,
            payload_head,
            offset: (payload_head % lane.bytes()) as usize,
            free_bytes: reclaimed,
            reclaimed,
            intent,
            reserved: None,
            lane,
            replies,
            slot_index,
            slot_control,
            _lock: lock,
        })
    }

    /// Reads verdicts from this member slot from now on. Call this after
    /// [`MemberSlotView::follow`] has found a takeover.
    #[inline]
    pub fn follow(&mut self, slot: &MemberSlotView) {
        if self.slot_index != slot.index() {
            self.slot_index = slot.index();
            self.slot_control = slot.control.clone();
            self.replies = slot.areas.replies(slot.index(), self.id);
            self.polled = 0;
        }
    }

    /// The lane's number.
    #[inline]
    pub fn id(&self) -> LaneId {
        self.id
    }

    /// A number that distinguishes this owner from the lane's earlier and later owners.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The number of pushed headers whose verdicts have not been read.
    pub fn unanswered(&self) -> u64 {
        self.head - self.scanned + self.waiting.len() as u64
    }

    /// True if the sequencer has found garbage in the lane. The sequencer then ignores the lane
    /// until it has a new owner.
    pub fn is_quarantined(&self) -> bool {
        let quarantine_id = self.replies.control.observe(reply::QUARANTINE);
        quarantine_id != 0 && self.lane.control.observe(lane::REPAIRED) != quarantine_id
    }

    /// Reserves room for one header and `len` payload bytes, or returns false if the lane is full.
    /// Space is freed only after [`poll`](Self::poll) has read its verdicts.
    ///
    /// # Panics
    /// When `len` is over a quarter of the lane.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> bool {
        assert!(
            len as u64 <= self.lane.bytes() / 4,
            "the payload is too large for the lane"
        );
        let end = self.payload_head + (self.padding(len) + len) as u64;
        let fits = (self.head - self.free < self.lane.slots()
            && end - self.reclaimed <= self.lane.bytes())
            || self.make_room(end);
        self.reserved = fits.then_some(len);
        fits
    }

    /// The payload bytes that [`reserve`](Self::reserve) has reserved.
    #[inline]
    pub fn payload(&mut self) -> &mut [u8] {
        let len = self.reserved.expect("no room is reserved");
        let at = self.start(len);
        // SAFETY: this value holds the lane's lock, so it is the only writer.
        unsafe { self.lane.payload.bytes_mut(at, len) }
    }

    /// Writes the header of the reserved payload, and returns the positions of the header and the
    /// payload. The sequencer sees the header after [`publish`](Self::publish).
    #[inline]
    pub fn push(&mut self, words: [u64; 6]) -> (u64, u64) {
        let len = self.reserved.expect("no room is reserved");
        let start = self.start(len);
        let position = self.head;
        let payload_at = self.payload_head + self.padding(len) as u64;
        let header = RawHeader {
            position: position as u32,
            payload_at,
            len: len as u32,
            words,
        };
        let headers = self.lane.headers.ring();
        headers.preown(position + PREFETCH_DISTANCE);
        headers.fill(position, header.encode());
        // A header is visible only after its payload, so the next payloads must not miss the cache.
        self.lane.payload.preown_byte(start + len + 256);
        self.end_push(1, start, len, payload_at + len as u64);
        (position, payload_at)
    }

    /// Moves past `count` new headers, whose payloads take `len` bytes from `start` in the ring,
    /// and end at `payload_head`.
    #[inline]
    fn end_push(&mut self, count: usize, start: usize, len: usize, payload_head: u64) {
        self.lane.payload.write_back_bytes(start, len);
        self.head += count as u64;
        self.payload_head = payload_head;
        self.offset = start + len;
        self.reserved = None;
    }

    /// Writes a header and a payload of `len` bytes for as many of `items` as fit contiguously, and
    /// returns the headers' positions. `write` fills a payload and returns its header's words.
    #[inline(always)]
    pub fn push_many<T>(
        &mut self,
        items: &[T],
        len: usize,
        mut write: impl FnMut(&T, &mut [u8]) -> [u64; 6],
    ) -> Range<u64> {
        let first = self.head;
        if items.is_empty() || !self.reserve(len) {
            return first..first;
        }
        let start = self.start(len);
        let mut payload_at = self.payload_head + self.padding(len) as u64;
        let bytes = self.lane.bytes();
        let contiguous_bytes = (self.reclaimed + bytes - payload_at).min(bytes - start as u64);
        let slots = self.free + self.lane.slots() - first;
        let count = items
            .len()
            .min(slots.min(contiguous_bytes.checked_div(len as u64).unwrap_or(slots)) as usize);
        // SAFETY: this value holds the lane's lock, so it is the only writer.
        let mut payloads = unsafe { self.lane.payload.bytes_mut(start, count * len) };
        let headers = self.lane.headers.ring();
        for (item, position) in items[..count].iter().zip(first..) {
            let words = write(
                item,
                payloads
                    .split_off_mut(..len)
                    .expect("the slice has a payload for each item"),
            );
            let slot = RawHeader {
                position: position as u32,
                payload_at,
                len: len as u32,
                words,
            };
            headers.preown(position + PREFETCH_DISTANCE);
            headers.fill(position, slot.encode());
            payload_at += len as u64;
        }
        self.end_push(count, start, count * len, payload_at);
        first..self.head
    }

    /// Hands the pushed headers to the sequencer, and wakes it.
    #[inline]
    pub fn publish(&mut self) {
        if self.head != self.published {
            self.lane
                .headers
                .flush_slots(LINE, self.published, self.head, SharedWords::write_back);
            self.lane
                .control
                .publish(lane::PAYLOAD_HEAD, self.payload_head);
            self.lane.control.publish(lane::HEAD, self.head);
            self.published = self.head;
            self.work_doorbell.ring();
        }
    }

    /// Tells the sequencer that batches are delayed on their way to the lane, for a reason other
    /// than a full lane. A report counts only briefly, so a frozen owner stops counting as
    /// congested.
    pub fn report_congestion(&mut self) {
        let reports = self.lane.control.observe(lane::CONGESTION_REPORTS);
        self.lane
            .control
            .publish(lane::CONGESTION_REPORTS, reports.wrapping_add(1));
    }

    /// True if a header has a verdict that has not been read. This may miss the verdict of a header
    /// that the sequencer had held.
    #[inline]
    pub fn has_unread_verdict(&self) -> bool {
        self.replies.control.observe(reply::ANSWERED) > self.scanned
    }

    /// The position of the header that awaits a verdict, if there is exactly one, and it is the
    /// newest header and this owner's.
    #[inline]
    pub fn only_unanswered(&self) -> Option<u64> {
        let is_only = self.scanned + 1 == self.published
            && self.published == self.head
            && self.waiting.is_empty()
            && self.scanned >= self.inherited;
        is_only.then_some(self.scanned)
    }

    /// The verdict of the [only unanswered](Self::only_unanswered) header, if `committed` covers
    /// it.
    #[inline]
    pub fn peek_verdict(&self, committed: u64) -> Option<RawVerdict> {
        self.replies.verdicts().read(self.scanned, committed)
    }

    /// Counts the result of [`peek_verdict`](Self::peek_verdict) as read.
    #[inline]
    pub fn consume_verdict(&mut self, verdict: RawVerdict) {
        self.scanned += 1;
        self.answered_through = self.answered_through.max(verdict.global_seq);
    }

    /// Calls `each` with the position and verdict of every header that `committed` newly covers.
    #[inline]
    pub fn poll(&mut self, committed: u64, mut each: impl FnMut(u64, RawVerdict)) {
        let verdicts = self.replies.verdicts();
        let inherited = self.inherited;
        // With one header outstanding, prefetch its verdict and skip the `ANSWERED` cursor.
        // Otherwise the wait would fetch three cache lines, one after the other.
        let has_one_outstanding = self.scanned + 1 == self.published;
        if std::mem::replace(&mut self.polled, committed) == committed {
            if has_one_outstanding {
                verdicts.prefetch(self.scanned);
            }
            return;
        }
        // First the headers that had no verdict at an earlier poll, because their batches were
        // held.
        let mut through = self.answered_through;
        self.waiting.retain(|&position| {
            let Some(verdict) = verdicts.read(position, committed) else {
                return true;
            };
            through = through.max(verdict.global_seq);
            if position >= inherited {
                each(position, verdict);
            }
            false
        });
        self.answered_through = through;
        let answered = if self.scanned == self.published
            || (has_one_outstanding && verdicts.read(self.scanned, committed).is_some())
        {
            self.published
        } else {
            self.replies
                .control
                .observe(reply::ANSWERED)
                .min(self.published)
        };
        // Then the new headers. The caller is not told about the headers of an earlier owner.
        while self.scanned < answered {
            let (scanned, through) = if self.scanned < inherited {
                verdicts.read_consecutive(
                    self.scanned..inherited.min(answered),
                    committed,
                    |_, _| {},
                )
            } else {
                verdicts.read_consecutive(self.scanned..answered, committed, &mut each)
            };
            if scanned == self.scanned {
                self.waiting.push(scanned);
            }
            self.scanned = scanned.max(self.scanned + 1);
            self.answered_through = self.answered_through.max(through);
        }
    }

    /// The third word of a verdict: the original entry of a deduplicated batch, or for an open the
    /// last batch of the previous session. Read it before the next `reserve`.
    pub fn extra(&self, position: u64) -> u64 {
        self.replies
            .extras
            .observe(position as usize % self.replies.extras.words())
    }

    /// Copies a payload out of the lane. A payload is intact until the first `reserve` after its
    /// verdict was read.
    pub fn copy_back(&self, payload_at: u64, into: &mut [u8]) {
        self.lane.copy_payload(payload_at, into);
    }

    /// The bytes to skip at the end of the ring, so that a payload of `len` bytes does not wrap.
    #[inline]
    fn padding(&self, len: usize) -> usize {
        let left = self.lane.bytes() as usize - self.offset;
        if len > left { left } else { 0 }
    }

    /// The offset in the ring at which the next payload, of `len` bytes, starts.
    #[inline]
    fn start(&self, len: usize) -> usize {
        if len > self.lane.bytes() as usize - self.offset {
            0
        } else {
            self.offset
        }
    }

    /// Frees and reclaims space for one header and for payload bytes up to `payload_end`. On
    /// failure, publishes the entry whose release the lane waits for.
    #[inline(never)]
    fn make_room(&mut self, payload_end: u64) -> bool {
        let released = self.slot_control.observe(member_slot::RELEASED);
        let unreleased = self.free_headers(released);
        let needed = payload_end.saturating_sub(self.lane.bytes());
        let blocker = if self.head - self.free == self.lane.slots() || needed > self.free_bytes {
            unreleased
        } else if needed <= self.reclaimed || self.reclaim(needed) {
            return true;
        } else {
            self.freed_through
        };
        if self.waits_for != blocker {
            self.waits_for = blocker;
            self.lane.control.publish(lane::WAITS_FOR, blocker);
        }
        false
    }

    /// Frees the oldest headers, up to the first that is unanswered or not released. Returns that
    /// header's `global_seq`, or zero if it has no verdict.
    fn free_headers(&mut self, released: u64) -> u64 {
        let answered = self.waiting.first().copied().unwrap_or(self.scanned);
        let mut free = self.free;
        let mut unreleased = 0;
        if self.answered_through <= released {
            free = answered;
            self.freed_through = self.freed_through.max(self.answered_through);
        }
        while free < answered {
            let seq = self
                .replies
                .verdicts()
                .read(free, u64::MAX)
                .map_or(0, |verdict| verdict.global_seq);
            if seq > released {
                unreleased = seq;
                break;
            }
            self.freed_through = self.freed_through.max(seq);
            free += 1;
        }
        if free != self.free {
            self.free = free;
            self.lane.control.publish(lane::FREE, free);
        }
        let first_in_use = if free == self.head {
            self.payload_head
        } else {
            RawHeader::decode(self.lane.headers.ring().load(free)).payload_at
        };
        // A header inherited from a damaged lane may hold any value.
        if (self.free_bytes..=self.payload_head).contains(&first_in_use) {
            self.free_bytes = first_in_use;
        }
        unreleased
    }

    /// Tells readers that the payload bytes below `needed` will be overwritten. It takes a 16th of
    /// the ring more, so that the fences are rare and late readers still keep most of the ring.
    fn reclaim(&mut self, needed: u64) -> bool {
        // A new reliable reader moves `released` back, to protect payloads that are free already.
        let unpinned =
            |this: &Self| this.slot_control.observe(member_slot::RELEASED) >= this.freed_through;
        if !unpinned(self) {
            return false;
        }
        let reclaimed = (needed + self.lane.bytes() / 16).min(self.free_bytes);
        self.intent = self.intent.max(reclaimed);
        self.lane.control.publish(lane::INTENT, self.intent);
        // Pairs with the fence in `LanePayloadView::is_retained`.
        full_fence();
        if !unpinned(self) {
            return false;
        }
        self.reclaimed = reclaimed;
        self.lane.control.publish(lane::RECLAIMED, reclaimed);
        // Pairs with the fence in `LanePayloadView::validate`: a reader that sees overwritten bytes
        // also sees the new `RECLAIMED`.
        full_fence();
        true
    }

    /// Fills a reserved payload of eight bytes through the atomics that `loom` models.
    #[cfg(test)]
    pub(crate) fn fill(&mut self, word: u64) {
        self.lane.payload.store(self.start(8) / 8, [word]);
    }
}

/// Rewrites a quarantined lane's cursors from the positions that the sequencer has recorded.
fn repair(lane: &LaneAreas, replies: &LaneReplyAreas, quarantine_id: u64) {
    let control = &lane.control;
    let head = replies.control.observe(reply::COLLECTED);
    let collected = replies.control.observe(reply::COLLECTED_PAYLOAD_END);
    // The last owner may have reclaimed payloads that were collected, so a plausible `RECLAIMED`
    // must not move back.
    let claimed = control.observe(lane::RECLAIMED);
    let least = collected.saturating_sub(lane.bytes());
    let reclaimed = if claimed.wrapping_sub(least) < MAX_PLAUSIBLE_DISTANCE / 2 {
        claimed
    } else {
        least
    };
    control.publish(lane::INTENT, reclaimed);
    control.publish(lane::RECLAIMED, reclaimed);
    control.publish(lane::PAYLOAD_HEAD, collected.max(reclaimed));
    control.publish(lane::FREE, head.saturating_sub(lane.slots()));
    control.publish(lane::HEAD, head);
    control.publish(lane::REPAIRED, quarantine_id);
}

/// The high half of a quarantine's id, so that no simple fill of memory looks like an echo of it.
const QUARANTINE_TAG: u64 = 0x5EA1_ED0F << 32;

/// How many headers ahead [`LaneReader::take_while`] lets its caller look.
const LOOK_AHEAD_HEADERS: usize = 8;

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
        let [quarantine_id, next, payload_end] = [
            reply::QUARANTINE,
            reply::COLLECTED,
            reply::COLLECTED_PAYLOAD_END,
        ]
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
        let last_quarantine_id = if quarantine_id == 0 {
            lane.control.observe(lane::REPAIRED)
        } else {
            quarantine_id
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
            quarantines: last_quarantine_id as u32,
            quarantined: quarantine_id != 0,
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

    /// The number of owners that the lane has had.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.lane.control.observe(lane::GENERATION) as u32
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

    /// A copy of the next header, which has not been checked. There must be a backlog.
    #[inline]
    pub fn peek(&self) -> RawHeader {
        RawHeader::decode(self.lane.headers.ring().load(self.next))
    }

    /// Copies the next headers, stores what `parse` makes of them in `into`, and returns their
    /// number. Stops before a header that is malformed or that `parse` rejects.
    #[inline(always)]
    pub fn take<T>(&mut self, into: &mut [T], parse: impl Fn(RawHeader) -> Option<T>) -> usize {
        let mut taken = 0;
        // The second round goes on from the start of the ring.
        for _ in 0..2 {
            let accept = |header, parsed: &mut T| parse(header).map(|it| *parsed = it).is_some();
            taken += self.take_while(&mut into[taken..], |_| {}, accept);
            if self.next & (self.lane.slots() - 1) != 0 {
                break;
            }
        }
        taken
    }

    /// How many of at most `limit` headers to take in one pass. A pass can look ahead only into
    /// headers that it does not take, so a long pass leaves the last few for the next one.
    #[inline]
    pub fn pass_len(&self, limit: usize) -> usize {
        let backlog = self.backlog() as usize;
        if backlog > 4 * LOOK_AHEAD_HEADERS {
            limit.min(backlog - LOOK_AHEAD_HEADERS)
        } else {
            limit
        }
    }

    /// Calls `accept` with a copy of each of the next headers and the next of `companions`, and
    /// returns the number of headers taken. Stops at the end of the ring or of `companions`, and
    /// before a header that is malformed or for which `accept` returns false.
    ///
    /// Before each header, `look_ahead` gets the unchecked first word of the producer's words in a
    /// header that is a few places further on, to prefetch what that header will need.
    #[inline(always)]
    pub fn take_while<C>(
        &mut self,
        companions: impl IntoIterator<Item = C, IntoIter: ExactSizeIterator>,
        look_ahead: impl Fn(u64),
        mut accept: impl FnMut(RawHeader, C) -> bool,
    ) -> usize {
        let companions = companions.into_iter();
        let published = self.lane.headers.ring().contiguous(self.next, self.head);
        let count = published.len().min(companions.len());
        // A prefetch beyond the published headers would take lines away from the producer.
        let prefetch_distance = (published.len() - count).min(PREFETCH_DISTANCE as usize);
        let upcoming = &published[prefetch_distance.min(LOOK_AHEAD_HEADERS)..];
        let max_payload = u64::from(self.max_payload);
        // The distance to a payload may be negative, since a crash can come between the stores of
        // the two `COLLECTED` words.
        let lowest_payload = self.payload_end.wrapping_sub(MAX_PLAUSIBLE_DISTANCE / 2);
        let mut next = self.next;
        let mut payload_end = self.payload_end;
        for ((slot, upcoming), companion) in published.iter().zip(upcoming).zip(companions) {
            cache::prefetch(std::ptr::from_ref(slot).wrapping_add(prefetch_distance));
            look_ahead(upcoming[RawHeader::FIRST_PRODUCER_WORD].load(Relaxed));
            let words = slot.each_ref().map(|word| word.load(Relaxed));
            let header = RawHeader::decode(words);
            let in_place = RawHeader::has_position_and_fits(&words, next, max_payload)
                && header.payload_at.wrapping_sub(lowest_payload) < MAX_PLAUSIBLE_DISTANCE;
            if !(in_place && accept(header, companion)) {
                break;
            }
            next += 1;
            payload_end = header.payload_at.wrapping_add(header.len.into());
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
        self.reply_control
            .publish(reply::QUARANTINE, self.quarantine_id());
    }

    #[cold]
    fn try_resume(&mut self) -> bool {
        if self.lane.control.observe(lane::REPAIRED) == self.quarantine_id() {
            self.quarantined = false;
            self.reply_control.publish(reply::QUARANTINE, 0);
        }
        !self.quarantined
    }

    fn quarantine_id(&self) -> u64 {
        QUARANTINE_TAG | u64::from(self.quarantines)
    }
}
