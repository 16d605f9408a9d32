//! A seat: everything that one sequencer writes. The GOI, verdicts, notices, watermarks, counters.

use std::sync::Arc;

use crate::layout::{
    COUNTER_BLOCKS, COUNTERS_PER_BLOCK, Mailbox, POLICY_WORDS, Parts, READER_SLOTS, lane, mailbox,
    seat,
};
use crate::lock::Lock;
use crate::memory::{LINE, Memory, full_fence};
use crate::{Bell, LaneId, LaneReader, PinWatch, Pins, RawVerdict, RingReader, RingWriter};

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
    parts: Parts,
    index: usize,
    control: Memory,
}

impl SeatView {
    pub(crate) fn new(parts: &Parts, index: usize) -> Self {
        Self { parts: parts.clone(), index, control: parts.seat_control(index) }
    }

    pub(crate) fn index(&self) -> usize {
        self.index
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

    /// Every entry up to here is on disk.
    #[inline]
    pub fn durable(&self) -> u64 {
        self.control.observe(seat::DURABLE)
    }

    /// The space of every entry up to here may be reused.
    #[inline]
    pub fn released(&self) -> u64 {
        self.control.observe(seat::RELEASED)
    }

    /// Changes whenever a watermark moves or a notice is added.
    #[inline]
    pub fn stamp(&self) -> u64 {
        let cursors = [seat::COMMITTED, seat::RELEASED, seat::NOTICES_HEAD, seat::DURABLE];
        cursors.into_iter().fold(0, |sum, cursor| sum.wrapping_add(self.control.observe(cursor)))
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
        self.ring(self.parts.goi(self.index), seat::COMMITTED, seat::GOI_RECLAIMED)
    }

    /// The notices to all sessions.
    pub fn notices(&self) -> RingReader {
        self.ring(self.parts.notices(self.index), seat::NOTICES_HEAD, seat::NOTICES_RECLAIMED)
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
        let (first, _) = mailbox.verdicts().read_run(in_use, self.released(), |_, _| {});
        let payload_at = lane.headers.observe((first % lane.slots()) as usize * LINE);
        let bytes = if first < head { payload_head.saturating_sub(payload_at) } else { 0 };
        let fill = f64::max(
            (head - first) as f64 / lane.slots() as f64,
            bytes as f64 / lane.bytes() as f64,
        );
        LaneLoad { backlog, fill: fill.min(1.0) }
    }

    /// Whether the sequencer ignores the lane, because it found garbage there.
    pub fn is_quarantined(&self, lane: LaneId) -> bool {
        self.parts.mailbox(self.index, lane).control.observe(mailbox::QUARANTINE) != 0
    }

    fn ring(&self, slots: Memory, head_at: usize, reclaimed_at: usize) -> RingReader {
        RingReader { slots, control: self.control.clone(), head_at, reclaimed_at }
    }
}

/// The right to be a region's sequencer, in the pieces that its agents take.
pub struct Seat {
    /// For the GOI writer.
    pub writer: SeatWriter,
    /// For the collectors: one for each lane.
    pub lanes: Vec<LaneReader>,
    /// For the agents that count.
    pub counters: Vec<CounterBlock>,
    /// For a thread that may make system calls.
    pub pins: PinWatch,
    /// For the journal.
    pub durable: DurableMark,
    /// For whoever keeps the tokens.
    pub tokens: TokenMark,
    /// For whoever stops the others.
    pub tenure: Tenure,
}

/// The right to say what is on disk.
pub struct DurableMark {
    control: Memory,
    bells: [Bell; 2],
    _lock: Arc<Lock>,
}

impl DurableMark {
    pub(crate) fn new(view: &SeatView, lock: Arc<Lock>) -> Self {
        let bells = [view.parts.progress_bell(), view.parts.work_bell()];
        Self { control: view.control.clone(), bells, _lock: lock }
    }

    /// Publishes `durable_seq`. It wakes clients, and the GOI writer, which can then release more.
    pub fn publish(&mut self, global_seq: u64) {
        self.control.publish(seat::DURABLE, global_seq);
        self.bells.iter().for_each(Bell::ring);
    }
}

/// The right to say that the tokens have changed.
pub struct TokenMark {
    pub(crate) view: SeatView,
    pub(crate) _lock: Arc<Lock>,
}

impl TokenMark {
    /// Publishes their digest, if it is new.
    pub fn publish(&mut self, digest: u64) {
        if self.view.tokens() != digest {
            self.view.control.publish(seat::TOKENS, digest);
        }
    }
}

/// Keeps the seat while its agents stop. If it is just dropped, the seat is left as a crash would
/// leave it, for the next sequencer.
pub struct Tenure {
    pub(crate) view: SeatView,
    pub(crate) _lock: Arc<Lock>,
}

impl Tenure {
    /// Tells clients that nothing more will be committed in this region.
    pub fn stop(self) {
        self.view.control.publish(seat::STATE, SeatState::Stopped as u64);
        self.view.parts.progress_bell().ring();
    }
}

/// One agent's counters.
pub struct CounterBlock {
    pub(crate) words: Memory,
    pub(crate) _lock: Arc<Lock>,
}

impl CounterBlock {
    /// Publishes `N` counters, from the one numbered `at`.
    #[inline]
    pub fn publish<const N: usize>(&mut self, at: usize, values: [u64; N]) {
        self.words.store(at, values);
        self.words.write_back(at, N);
    }
}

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
    _lock: Option<Arc<Lock>>,
}

impl SeatWriter {
    /// `journal` is the last entry on disk, if there is a journal. A new seat begins after it, and a
    /// used one goes on from its last commit.
    pub(crate) fn new(
        view: &SeatView,
        journal: Option<u64>,
        pins: Pins,
        lock: Option<Arc<Lock>>,
    ) -> Self {
        if let Some(durable) = journal {
            let begun = [seat::COMMITTED, seat::RELEASED, seat::GOI_RECLAIMED];
            let cursors = begun.into_iter().filter(|_| view.term() == 0).chain([seat::DURABLE]);
            cursors.for_each(|cursor| view.control.publish(cursor, durable));
        }
        let lanes = (0..view.parts.geometry.lanes).map(|lane| {
            let mailbox = view.parts.mailbox(view.index, LaneId(lane));
            mailbox.revoke_after(view.committed());
            Answers {
                answered: mailbox.control.observe(mailbox::ANSWERED),
                mailbox,
                changed: false,
            }
        });
        let mut goi = RingWriter::new(view.goi());
        goi.keep_from(view.released());
        Self {
            control: view.control.clone(),
            goi,
            notices: RingWriter::new(view.notices()),
            changed_lanes: Vec::with_capacity(lanes.len()),
            lanes: lanes.collect(),
            pins,
            pinned: [0; _],
            journaled: journal.is_some(),
            released: view.released(),
            heartbeat: view.heartbeat(),
            progress: view.parts.progress_bell(),
            _lock: lock,
        }
    }

    /// Starts a term. Clients follow the seat with the highest.
    pub fn start(&mut self, term: u64, policy: [u64; POLICY_WORDS]) {
        self.control.store(seat::POLICY, policy);
        self.control.write_back(seat::POLICY, POLICY_WORDS);
        self.control.publish(seat::STATE, SeatState::Serving as u64);
        self.control.publish(seat::TERM, term);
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
                (position, RawVerdict { global_seq, code, detail })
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
        let (released, newcomer) = self.releasable();
        for lane in self.changed_lanes.drain(..) {
            let answers = &mut self.lanes[lane.index()];
            answers.changed = false;
            answers.mailbox.control.publish(mailbox::ANSWERED, answers.answered);
        }
        // Notices last: whoever reads one can also read every verdict that came before it.
        let news = self.goi.publish() | self.notices.publish() | self.release(released, newcomer);
        if news {
            self.progress.ring();
        }
        news
    }

    /// The last entry that is durable and read, and the slot and generation of a pin that is not yet in force.
    #[inline]
    fn releasable(&self) -> (u64, Option<(usize, u64)>) {
        let (mut released, mut newcomer) = (self.goi.head(), None);
        if self.journaled {
            released = self.control.observe(seat::DURABLE);
        }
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

/// How far a cursor must move to pass a position that is known only by its low half.
#[inline]
pub(crate) fn past(cursor: u64, position: u32) -> i32 {
    position.wrapping_add(1).wrapping_sub(cursor as u32) as i32
}
