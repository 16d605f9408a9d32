//! The GOI writer's end of a seat.

use std::sync::Arc;

use embarcadero_protocol::{LaneId, POLICY_WORDS, RawVerdict};

use crate::committee::Mandate;
use crate::layout::{Mailbox, READER_SLOTS, mailbox, seat};
use crate::lock::Lock;
use crate::memory::{LINE, Memory, full_fence};
use crate::{Bell, Pins, RingWriter, SeatState, SeatView};

struct Answers {
    mailbox: Mailbox,
    /// One past the highest position answered.
    answered: u64,
    changed: bool,
}

/// Writes a seat's entries, verdicts and notices, and publishes them together.
pub struct SeatWriter {
    control: Memory,
    goi: RingWriter,
    notices: RingWriter,
    lanes: Box<[Answers]>,
    changed_lanes: Vec<LaneId>,
    pins: Pins,
    pinned: [u64; READER_SLOTS],
    journaled: bool,
    released: u64,
    heartbeat: u64,
    progress: Bell,
    mandate: Option<Box<Mandate>>,
    _lock: Option<Arc<Lock>>,
}

impl SeatWriter {
    /// It goes on after the entry `head`, which its seat has. With a journal, nothing is released before it
    /// is durable.
    pub(crate) fn new(
        view: &SeatView,
        head: u64,
        journaled: bool,
        pins: Pins,
        mandate: Option<Mandate>,
        lock: Option<Arc<Lock>>,
    ) -> Self {
        let lanes = (0..view.parts.geometry.lanes).map(|lane| {
            let mailbox = view.parts.mailbox(view.index(), LaneId(lane));
            mailbox.revoke_after(head);
            Answers {
                answered: mailbox.control.observe(mailbox::ANSWERED),
                mailbox,
                changed: false,
            }
        });
        let mut goi = RingWriter::new(view.goi());
        goi.keep_from(view.released());
        goi.resume_at(head);
        Self {
            control: view.control.clone(),
            goi,
            notices: RingWriter::new(view.notices()),
            changed_lanes: Vec::with_capacity(lanes.len()),
            lanes: lanes.collect(),
            pins,
            pinned: [0; _],
            journaled,
            released: view.released(),
            heartbeat: view.heartbeat(),
            progress: view.parts.progress_bell(),
            mandate: mandate.map(Box::new),
            _lock: lock,
        }
    }

    /// Starts a lone server's next term. A member's has started already.
    pub fn start(&mut self, policy: [u64; POLICY_WORDS]) {
        if self.mandate.is_none() {
            announce(&self.control, policy);
            self.control
                .publish(seat::TERM, self.control.observe(seat::TERM) + 1);
        }
    }

    /// Whether a commit has found that another member has claimed a later term. It then commits no more.
    pub fn is_deposed(&self) -> bool {
        self.mandate
            .as_ref()
            .is_some_and(|mandate| mandate.is_revoked)
    }

    /// Shows observers that the sequencer runs.
    pub fn beat(&mut self) {
        self.heartbeat += 1;
        self.control.publish(seat::HEARTBEAT, self.heartbeat);
    }

    /// Entries that can be appended before the journal or a reliable reader must move on.
    #[inline]
    pub fn room(&self) -> u64 {
        self.goi.room()
    }

    /// The last entry appended.
    pub fn head(&self) -> u64 {
        self.goi.head()
    }

    /// Appends an entry that names no header.
    pub fn append(&mut self, entry: [u64; LINE]) {
        self.goi.push(&[entry], |&entry| entry);
    }

    /// Appends an `entry` for each of these headers of one lane, and then writes each one's `verdict`:
    /// the low half of its position, a code and a detail.
    #[inline(always)]
    pub fn answer<T>(
        &mut self,
        lane: LaneId,
        headers: &[T],
        mut entry: impl FnMut(&T) -> [u64; LINE],
        mut verdict: impl FnMut(&T) -> (u32, u8, u64),
    ) {
        let (answers, first) = (&mut self.lanes[lane.index()], self.goi.head() + 1);
        let (verdicts, answered) = (answers.mailbox.verdicts(), answers.answered);
        // The verdicts' lines are taken from the lane's owner while the entries are written.
        let mut likely = answered;
        self.goi.push(
            headers,
            #[inline(always)]
            |header| {
                verdicts.preown(likely);
                likely += 1;
                entry(header)
            },
        );
        let mut furthest = 0;
        verdicts.write(headers.iter().zip(first..).map(
            #[inline(always)]
            |(header, global_seq)| {
                let (position, code, detail) = verdict(header);
                furthest = furthest.max(past(answered, position));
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

    /// Gives a header's verdict a third word.
    pub fn answer_extra(&mut self, lane: LaneId, position: u32, extra: u64) {
        let mailbox = &self.lanes[lane.index()].mailbox;
        let slot = position as usize % mailbox.extras.words();
        mailbox.extras.store(slot, [extra]);
        mailbox.extras.write_back(slot, 1);
    }

    /// Adds a notice, overwriting the oldest.
    pub fn notify(&mut self, notice: [u64; LINE]) {
        self.notices.push(&[notice], |&notice| notice);
    }

    /// Whether entries have been appended since the last commit.
    #[inline]
    pub fn has_uncommitted(&self) -> bool {
        self.goi.has_unpublished()
    }

    /// Publishes what was written, releases what is durable and read, and wakes those who wait.
    /// Returns whether there was anything new.
    pub fn commit(&mut self) -> bool {
        // First, so that the stores to the watermarks' line come together, and no client takes it between them.
        let durable = self.durable();
        let (released, newcomer) = self.releasable(durable);
        for lane in self.changed_lanes.drain(..) {
            let answers = &mut self.lanes[lane.index()];
            answers.changed = false;
            answers
                .mailbox
                .control
                .publish(mailbox::ANSWERED, answers.answered);
        }
        let mut news = false;
        if let Some(mandate) = &mut self.mandate {
            if !mandate.confirm(&self.goi) {
                return false;
            }
            news = mandate.publish_durable();
        }
        // Notices last: whoever reads one can also read every verdict that came before it.
        news |= self.goi.publish() | self.notices.publish() | self.release(released, newcomer);
        if news {
            self.progress.ring();
        }
        news
    }

    /// The last entry that no journal needs the region for.
    #[inline]
    fn durable(&mut self) -> u64 {
        match &mut self.mandate {
            Some(mandate) => mandate.count_journals(),
            None if self.journaled => self.control.observe(seat::DURABLE),
            None => self.goi.head(),
        }
    }

    /// The last entry that is durable and read, and the slot and generation of a pin that is not yet in force.
    #[inline]
    fn releasable(&self, durable: u64) -> (u64, Option<(usize, u64)>) {
        let (mut released, mut newcomer) = (durable, None);
        for index in 0..READER_SLOTS {
            if let Some((generation, position)) = self.pins.get(index) {
                // One that is still catching up in the journal holds nobody back.
                if !self.journaled || position >= self.goi.oldest() {
                    released = released.min(position);
                }
                if self.pinned[index] != generation {
                    newcomer = Some((index, generation));
                }
            }
        }
        (released, newcomer)
    }

    #[inline]
    fn release(&mut self, released: u64, newcomer: Option<(usize, u64)>) -> bool {
        let moved = released != self.released;
        if moved {
            self.released = released;
            self.goi.keep_from(released);
            self.control.publish(seat::RELEASED, released);
        }
        if let Some((index, generation)) = newcomer {
            // Puts `released` ahead of the fence in the reader's `LaneView::keeps`.
            full_fence();
            self.pinned[index] = generation;
            self.control.publish(seat::PINNED + index, generation);
        }
        moved || newcomer.is_some()
    }
}

/// Readies a seat for the store that starts its term.
pub(crate) fn announce(control: &Memory, policy: [u64; POLICY_WORDS]) {
    control.store(seat::POLICY, policy);
    control.write_back(seat::POLICY, POLICY_WORDS);
    control.publish(seat::STATE, SeatState::Serving as u64);
}

/// How far a cursor must move to pass a position that is known only by its low half.
#[inline]
pub(crate) fn past(cursor: u64, position: u32) -> i32 {
    position.wrapping_add(1).wrapping_sub(cursor as u32) as i32
}
