//! A committee member's ownership of its slot: joining, status, takeover and closing the region.

use std::sync::Arc;

use embarcadero_protocol::POLICY_WORDS;

use super::takeover::{CommitGuard, RegionBallotMemory};
use super::{MemberStatusWord, SharedBlob, ballot};
use crate::layout::{BLOB_WORDS, STRIDE, member, seat};
use crate::lock::{LockTarget, RegionLock};
use crate::member_slot::mark_serving;
use crate::memory::{LINE, SharedWords, full_fence};
use crate::{
    BackgroundHandles, DeadOwnerScan, MemberSlotState, MemberSlotView, MemberSlotWriter,
    ReaderPinTable, Region, RegionError, SequencerHandles,
};

/// Holds the lock on one member's slot. Dropping this value leaves the slot as a crash would.
pub struct CommitteeSlotOwner {
    region: Region,
    slot: MemberSlotView,
    words: SharedWords,
    pins: ReaderPinTable,
    lock: Arc<RegionLock>,
    /// The last term's `CommitGuard` holds a clone for as long as that term may write the slot.
    writer_token: Arc<()>,
}

impl CommitteeSlotOwner {
    /// Claims the slot of the member that was given to [`Region::for_member`].
    pub fn claim(region: &Region) -> Result<Self, RegionError> {
        let index = region
            .member()
            .expect("the region is used through a member");
        Ok(Self {
            lock: region.lock_member_slot(index)?,
            region: region.clone(),
            slot: region.member_slot(index),
            words: region.areas().member(index),
            pins: ReaderPinTable::new(region.areas()),
            writer_token: Arc::default(),
        })
    }

    /// Assigns the slot and its lanes to the host whose boot id is `boot`. Returns false while
    /// clients of the device's previous region still hold one of the lanes or reader slots.
    pub fn bind_to_host(&mut self, boot: u64) -> bool {
        let region = &self.region;
        let parts = self.region.areas();
        let index = self.slot.index();
        self.words.invalidate(0, self.words.words());
        let before = self.words.observe(member::BOOT);
        if before != boot && region.spans_hosts() {
            let lanes = region
                .lane_ids()
                .filter(|&it| parts.geometry.host_of(it) == index);
            let (lanes, slots): (Vec<_>, Vec<_>) =
                (lanes.collect(), region.local_reader_slots().collect());
            let mut claims = (lanes.iter().copied().map(LockTarget::Lane))
                .chain(slots.iter().copied().map(LockTarget::Reader));
            if before == 0 && claims.any(|claim| region.is_held(claim)) {
                return false;
            }
            // This host may have stale copies of cache lines that it is about to write in part.
            let forget = |words: &SharedWords| words.invalidate(0, words.words());
            [
                &self.slot.control,
                &parts.goi(index),
                &parts.counters(index),
            ]
            .into_iter()
            .for_each(forget);
            for mailbox in region.lane_ids().map(|lane| parts.replies(index, lane)) {
                [&mailbox.control, &mailbox.verdicts, &mailbox.extras]
                    .into_iter()
                    .for_each(forget);
            }
            let lanes: Vec<_> = lanes.into_iter().map(|lane| parts.lane(lane)).collect();
            lanes
                .iter()
                .flat_map(|lane| [&lane.headers, &lane.payload])
                .for_each(forget);
            let slots = slots
                .into_iter()
                .map(|slot| parts.readers().window(slot * STRIDE, STRIDE));
            for cursors in lanes.into_iter().map(|lane| lane.control).chain(slots) {
                forget(&cursors);
                // A client of the previous region may have woken and written its cursors since
                // the device was wiped.
                if before == 0 {
                    (0..cursors.words()).for_each(|at| cursors.store(at, [0]));
                    cursors.write_back(0, cursors.words());
                }
            }
        }
        self.words.publish(member::BOOT, boot);
        true
    }

    /// Publishes a summary of what the member's data directory holds, for a cold start.
    pub fn publish_journal_summary(&mut self, bytes: &[u8]) {
        SharedBlob(self.words.window(member::NOTE, BLOB_WORDS)).write(bytes);
    }

    /// Publishes the member's status and a heartbeat. Wakes the other members if the status is new.
    pub fn publish_status(&mut self, bulletin: MemberStatusWord) {
        let is_new = self.words.observe(member::BULLETIN) != bulletin.encode();
        if is_new {
            self.words.publish(member::BULLETIN, bulletin.encode());
        }
        // The heartbeat goes last, so a member that sees it move never reads the status of an
        // earlier process.
        self.words
            .publish(member::PULSE, self.words.observe(member::PULSE) + 1);
        if is_new {
            self.region.areas().committee_doorbell().ring();
        }
    }

    /// Publishes the last entry in the member's journal, before the journal agent has started.
    pub fn publish_synced(&mut self, synced: u64) {
        self.words.publish(member::SYNCED, synced);
    }

    /// The handles for work that the member does whether or not it is the active member.
    pub fn background_handles(&self) -> BackgroundHandles {
        self.region.prefault();
        let report = self.region.spans_hosts().then(|| self.words.clone());
        let patrol = DeadOwnerScan::new(self.region.clone(), self.pins.clone(), report);
        BackgroundHandles::new(&self.slot, patrol, &self.lock)
    }

    /// If the slot has never been used, proposes the region's first entry, which follows entry
    /// `base`. The member takes that proposal over if no other member has started a term.
    pub fn propose_first_entry(&mut self, base: u64, entry: [u64; LINE]) {
        if self.words.observe(member::CLAIM) == 0 {
            let goi = self.region.areas().goi(self.slot.index());
            goi.ring().store(base, entry);
            goi.flush_slots(LINE, base, base + 1, SharedWords::write_back);
            let cursors = [seat::GOI_RECLAIMED, seat::COMMITTED];
            for cursor in cursors.into_iter() {
                self.slot.control.publish(cursor, base);
            }
            self.words.publish(member::PROPOSED, base + 1);
        }
    }

    /// Starts a term and commits the entries taken over. Returns `None` if another member claims a
    /// later term meanwhile. In the new term, an entry is durable once `copies` journals have it.
    ///
    /// # Panics
    /// If the writer of this member's previous term still exists.
    pub fn take_over(
        &mut self,
        policy: [u64; POLICY_WORDS],
        copies: usize,
    ) -> Option<SequencerHandles> {
        assert!(
            Arc::get_mut(&mut self.writer_token).is_some(),
            "a seat has one writer"
        );
        mark_serving(&self.slot.control, policy);
        let mut benches = RegionBallotMemory::new(self.region.areas(), self.slot.index());
        let (term, proposed) = ballot::take_over(&mut benches)?;
        let mandate = Some(CommitGuard::new(
            benches,
            term,
            copies,
            self.writer_token.clone(),
        ));
        let pins = self.pins.clone();
        let lock = Some(self.lock.clone());
        let mut writer = MemberSlotWriter::new(&self.slot, proposed, true, pins, mandate, lock);
        writer.commit();
        self.region.progress_doorbell().ring();
        (!writer.is_deposed()).then(|| SequencerHandles::new(writer, self.slot.clone(), &self.lock))
    }

    /// Marks the region as closed, permanently. If this member is active and every entry is
    /// durable, clients are told that nothing more will be committed. Otherwise clients learn from
    /// the next region which entries have survived.
    pub fn close(&mut self) {
        self.words.publish(member::CLOSING, 1);
        // Pairs with the fence in `ballot::take_over`, after which a member that copies a slot
        // reads `CLOSING`.
        full_fence();
        let mut benches = RegionBallotMemory::new(self.region.areas(), self.slot.index());
        if ballot::is_highest_claim(&mut benches, self.slot.term())
            && self.slot.durable() == self.words.observe(member::PROPOSED)
        {
            self.slot
                .control
                .publish(seat::STATE, MemberSlotState::Stopped as u64);
        }
        self.region.progress_doorbell().ring();
        self.region.areas().committee_doorbell().ring();
    }
}
