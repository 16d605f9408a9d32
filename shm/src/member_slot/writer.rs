//! The sequencer's writes to its member slot: GOI entries, verdicts, notices and watermarks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::{LaneId, POLICY_WORDS, RawHeader, RawVerdict, StreamId};

use super::takeover::MemberCommitRight;
use super::view::{MemberSlotState, MemberSlotView};
use crate::broadcast::BroadcastRingWriter;
use crate::cache;
use crate::doorbell::Doorbell;
use crate::lane::LaneReader;
use crate::layout::{READER_SLOTS, member_slot, reply};
use crate::lock::RegionLock;
use crate::memory::{LINE, PREFETCH_DISTANCE, SharedWords, fill_slot, full_fence};
use crate::pin::ReaderPinTable;
use crate::verdict::{self, LaneReplyAreas, MAX_ANSWERED_AHEAD};

/// The writer's progress in answering one lane.
struct LaneVerdictState {
    replies: LaneReplyAreas,
    /// One past the highest position answered.
    answered: u64,
    /// True if `answered` has changed since the last commit.
    changed: bool,
}

/// What [`MemberSlotWriter::answer_in_one_pass`] is to write for one header.
pub enum HeaderAnswer {
    /// The header's entry, and the detail of its verdict.
    Decided([u64; LINE], u64),
    /// Nothing for now. The header is taken, and will be answered later.
    Deferred,
    /// Nothing. The header stays in its lane, and the pass ends.
    NotTaken,
}

/// Writes a member slot's entries, verdicts and notices, and publishes them together.
pub struct MemberSlotWriter {
    control: SharedWords,
    goi: BroadcastRingWriter,
    notices: BroadcastRingWriter,
    lanes: Box<[LaneVerdictState]>,
    changed_lanes: Vec<LaneId>,
    pins: ReaderPinTable,
    pinned: [u64; READER_SLOTS],
    /// The lowest position of a pin at the last scan of the pins.
    lowest_pin: u64,
    journaled: bool,
    released: u64,
    heartbeat: u64,
    progress_doorbell: Doorbell,
    commit_guard: Option<Box<MemberCommitRight>>,
    _lock: Option<Arc<RegionLock>>,
}

impl MemberSlotWriter {
    /// Continues after entry `head`, which the slot must have. If `journaled`, no entry is released
    /// before it is durable.
    pub(crate) fn new(
        view: &MemberSlotView,
        head: u64,
        journaled: bool,
        pins: ReaderPinTable,
        commit_guard: Option<MemberCommitRight>,
        lock: Option<Arc<RegionLock>>,
    ) -> Self {
        let lanes = (0..view.areas.geometry.lanes).map(|lane| {
            let replies = view.areas.replies(view.index(), LaneId(lane));
            replies.revoke_after(head);
            LaneVerdictState {
                answered: replies.control.observe(reply::ANSWERED),
                replies,
                changed: false,
            }
        });
        let mut goi = BroadcastRingWriter::new(view.goi());
        goi.keep_from(view.released());
        goi.resume_at(head);
        Self {
            control: view.control.clone(),
            goi,
            notices: BroadcastRingWriter::new(view.notices()),
            changed_lanes: Vec::with_capacity(lanes.len()),
            lanes: lanes.collect(),
            pins,
            pinned: [0; _],
            lowest_pin: view.released(),
            journaled,
            released: view.released(),
            heartbeat: view.heartbeat(),
            progress_doorbell: view.areas.progress_doorbell(),
            commit_guard: commit_guard.map(Box::new),
            _lock: lock,
        }
    }

    /// Starts a lone server's next term. A committee member's term was started by its takeover.
    pub fn start(&mut self, policy: [u64; POLICY_WORDS]) {
        if self.commit_guard.is_none() {
            mark_serving(&self.control, policy);
            self.control.publish(
                member_slot::TERM,
                self.control.observe(member_slot::TERM) + 1,
            );
        }
    }

    /// True once a commit has found that another member has claimed a later term. The writer then
    /// commits nothing more.
    pub fn is_deposed(&self) -> bool {
        self.commit_guard
            .as_ref()
            .is_some_and(|commit_guard| commit_guard.is_revoked)
    }

    /// Shows observers that the sequencer runs.
    pub fn publish_heartbeat(&mut self) {
        self.heartbeat += 1;
        self.control.publish(member_slot::HEARTBEAT, self.heartbeat);
    }

    /// How many entries can be appended before the journal or a reliable reader must advance.
    #[inline]
    pub fn room(&self) -> u64 {
        self.goi.room()
    }

    /// The last entry appended.
    pub fn head(&self) -> u64 {
        self.goi.head()
    }

    /// Appends an entry that answers no header.
    pub fn append(&mut self, entry: [u64; LINE]) {
        self.goi.push(&[entry], |&entry| entry);
    }

    /// Appends an entry for each of these headers of one lane, and then writes their verdicts.
    /// `verdict` returns the low 32 bits of the header's position, a code and a detail.
    #[inline(always)]
    pub fn append_with_verdicts<T>(
        &mut self,
        lane: LaneId,
        headers: &[T],
        mut entry: impl FnMut(&T) -> [u64; LINE],
        mut verdict: impl FnMut(&T) -> (u32, u8, u64),
    ) {
        let answers = &mut self.lanes[lane.index()];
        let first = self.goi.head() + 1;
        let verdicts = answers.replies.verdicts();
        let answered = answers.answered;
        // While the entries are written, prefetch the verdicts' cache lines from the lane's owner.
        let mut likely_position = answered;
        self.goi.push(
            headers,
            #[inline(always)]
            |header| {
                verdicts.preown(likely_position);
                likely_position += 1;
                entry(header)
            },
        );
        let mut furthest = 0;
        verdicts.write(headers.iter().zip(first..).map(
            #[inline(always)]
            |(header, global_seq)| {
                let (position, code, detail) = verdict(header);
                furthest = furthest.max(distance_past(answered, position));
                (
                    position,
                    RawVerdict {
                        global_seq,
                        code,
                        detail,
                    },
                )
            },
        ));
        answers.answered += furthest as u64;
        if !std::mem::replace(&mut answers.changed, true) {
            self.changed_lanes.push(lane);
        }
    }

    /// Takes up to `limit` headers from a lane, and writes each header's entry and verdict as it
    /// goes, so that the cache misses on all three rings overlap. Every verdict has this `code`.
    /// Stops where [`LaneReader::take_while`] does, which also explains `look_ahead`, and at the
    /// end of the GOI's ring. Returns the number of headers taken, which is always zero in flush
    /// mode.
    #[inline(always)]
    pub fn answer_in_one_pass(
        &mut self,
        lane: &mut LaneReader,
        limit: usize,
        code: u8,
        look_ahead: impl Fn(u64),
        mut decide: impl FnMut(RawHeader) -> HeaderAnswer,
    ) -> usize {
        if self.control.flushes() {
            return 0;
        }
        let answers = &mut self.lanes[lane.id().index()];
        let start = lane.position();
        let head = self.goi.head();
        let limit = limit.min(lane.backlog() as usize).min(MAX_ANSWERED_AHEAD);
        let entries = self.goi.next_slots(limit);
        let positions = start..start + entries.len() as u64;
        let (verdicts, lap) = answers.replies.verdicts().slots(positions);
        let mut first_word = verdict::first_word(head, code, lap);
        let mut unused_entries = entries.iter();
        let mut last_written = None;
        let taken = lane.take_while(
            verdicts,
            look_ahead,
            #[inline(always)]
            |header, verdict| {
                let (words, detail) = match decide(header) {
                    HeaderAnswer::Decided(words, detail) => (words, detail),
                    HeaderAnswer::Deferred => return true,
                    HeaderAnswer::NotTaken => return false,
                };
                let entry = unused_entries
                    .next()
                    .expect("there is a slot for each verdict");
                let ahead = PREFETCH_DISTANCE as usize;
                cache::preown(std::ptr::from_ref(entry).wrapping_add(ahead));
                cache::preown(std::ptr::from_ref(verdict).wrapping_add(ahead));
                fill_slot(entry, words);
                first_word += verdict::NEXT_ENTRY;
                verdict[0].store(first_word, Relaxed);
                verdict[1].store(detail, Relaxed);
                last_written = Some(verdict);
                true
            },
        );
        let written = entries.len() - unused_entries.len();
        self.goi.resume_at(head + written as u64);
        if let Some(last) = last_written.and_then(|last| verdicts.element_offset(last)) {
            answers.answered = answers.answered.max(start + last as u64 + 1);
            if !std::mem::replace(&mut answers.changed, true) {
                self.changed_lanes.push(lane.id());
            }
        }
        taken
    }

    /// Sets [`MemberSlotView::last_removal`] for one stream, or with `None` for all of them. This
    /// must come before the commit of that entry.
    pub fn publish_last_removal(&mut self, stream: Option<StreamId>, entry: u64) {
        let words = match stream.map(member_slot::last_removal_word) {
            Some(word) => word..word + 1,
            None => member_slot::LAST_REMOVAL_WORDS,
        };
        for at in words {
            self.control.publish(at, entry);
        }
    }

    /// Gives a header's verdict a third word.
    pub fn answer_extra(&mut self, lane: LaneId, position: u32, extra: u64) {
        let replies = &self.lanes[lane.index()].replies;
        let slot = position as usize % replies.extras.words();
        replies.extras.store(slot, [extra]);
        replies.extras.write_back(slot, 1);
    }

    /// Adds a notice, overwriting the oldest.
    pub fn notify(&mut self, notice: [u64; LINE]) {
        self.notices.push(&[notice], |&notice| notice);
    }

    /// Publishes the new entries, verdicts and notices, releases the entries that are durable and
    /// read, and wakes the clients. Returns true if anything was published.
    pub fn commit(&mut self) -> bool {
        // Load this first, so that the stores to the watermarks' cache line come together, and no
        // client takes the line between them.
        let durable = self.durable();
        for lane in self.changed_lanes.drain(..) {
            let answers = &mut self.lanes[lane.index()];
            answers.changed = false;
            answers
                .replies
                .control
                .publish(reply::ANSWERED, answers.answered);
        }
        let mut has_published = false;
        if let Some(commit_guard) = &mut self.commit_guard {
            if !commit_guard.confirm(&self.goi) {
                return false;
            }
            has_published = commit_guard.publish_durable();
        }
        // Notices go after entries, so a client that reads a notice can read every earlier verdict.
        has_published |= self.goi.publish() | self.notices.publish() | self.release(durable);
        // The pins are scanned last, so that the commit does not wait for the scan.
        has_published |= self.follow_pins(durable);
        if has_published {
            self.progress_doorbell.ring();
        }
        has_published
    }

    /// The last entry that no longer has to stay in the region for the sake of a journal.
    #[inline]
    fn durable(&mut self) -> u64 {
        match &mut self.commit_guard {
            Some(commit_guard) => commit_guard.update_durable(),
            None if self.journaled => self.control.observe(member_slot::DURABLE),
            None => self.goi.head(),
        }
    }

    /// Releases the entries that are durable and that every reliable reader had read at the last
    /// scan. Returns true if that moves `released`.
    #[inline]
    fn release(&mut self, durable: u64) -> bool {
        let released = durable.min(self.lowest_pin);
        let has_moved = released != self.released;
        if has_moved {
            self.released = released;
            self.goi.keep_from(released);
            self.control.publish(member_slot::RELEASED, released);
        }
        has_moved
    }

    /// Scans the reliable readers' pins, moves `released` to match, and puts one new pin in force.
    /// Returns true if anything was published.
    fn follow_pins(&mut self, durable: u64) -> bool {
        self.lowest_pin = u64::MAX;
        let mut new_pin = None;
        let mut used_slots = self.pins.used_slots();
        while used_slots != 0 {
            let index = used_slots.trailing_zeros() as usize;
            used_slots &= used_slots - 1;
            let Some((generation, position)) = self.pins.get(index) else {
                continue;
            };
            // A reader that is still catching up from the journal holds no publisher back.
            if !self.journaled || position >= self.goi.oldest() {
                self.lowest_pin = self.lowest_pin.min(position);
                if self.pinned[index] != generation {
                    new_pin = Some((index, generation));
                }
            }
        }
        let has_moved = self.release(durable);
        if let Some((index, generation)) = new_pin {
            // Orders the store of `RELEASED` before the fence in `LanePayloadView::is_retained`.
            full_fence();
            self.pinned[index] = generation;
            self.control
                .publish(member_slot::PINNED + index, generation);
        }
        has_moved || new_pin.is_some()
    }
}

/// Publishes a slot's policy and state, ahead of the store that starts its term.
pub(crate) fn mark_serving(control: &SharedWords, policy: [u64; POLICY_WORDS]) {
    control.store(member_slot::POLICY, policy);
    control.write_back(member_slot::POLICY, POLICY_WORDS);
    control.publish(member_slot::STATE, MemberSlotState::Serving as u64);
}

/// How far a cursor must move to pass a position of which only the low 32 bits are known.
#[inline]
pub(crate) fn distance_past(cursor: u64, position: u32) -> i32 {
    position.wrapping_add(1).wrapping_sub(cursor as u32) as i32
}
