//! A committee member's ownership of its slot: joining, status, takeover and closing the region.

use std::sync::Arc;

use embarcadero_protocol::{LaneId, POLICY_WORDS};

use crate::ballot;
use crate::committee::{MemberStatusWord, SharedBlob};
use crate::dead_owners::DeadOwnerScan;
use crate::error::RegionError;
use crate::handles::{BackgroundRegionHandles, SequencerRegionHandles};
use crate::layout::{BLOB_WORDS, member, member_slot};
use crate::lock::{RegionLock, RegionLockTarget};
use crate::member_slot::{
    MemberCommitRight, MemberSlotState, MemberSlotView, MemberSlotWriter, RegionBallotMemory,
    mark_serving,
};
use crate::memory::{LINE, SharedWords, full_fence};
use crate::pin::ReaderPinTable;
use crate::region::Region;

/// Holds the lock on one member's slot. Dropping this value leaves the slot as a crash would.
pub struct CommitteeSlotLock {
    region: Region,
    slot: MemberSlotView,
    words: SharedWords,
    pins: ReaderPinTable,
    lock: Arc<RegionLock>,
    /// The last term's `MemberCommitRight` holds a clone for as long as that term may write the
    /// slot.
    writer_token: Arc<()>,
}

impl CommitteeSlotLock {
    /// Claims the slot of the member that was given to [`Region::for_member`].
    pub fn claim(region: &Region) -> Result<Self, RegionError> {
        let index = region.member().expect("Region::for_member has been called");
        Ok(Self {
            lock: region.lock_member_slot(index)?,
            region: region.clone(),
            slot: region.member_slot(index),
            words: region.areas().member(index),
            pins: ReaderPinTable::new(region.areas()),
            writer_token: Arc::default(),
        })
    }

    /// Assigns the slot and its lanes to the host whose boot id is `boot_id`. Returns false while
    /// clients of the device's previous region still hold one of the lanes or reader slots.
    pub fn bind_to_host(&mut self, boot_id: u64) -> bool {
        self.words.invalidate(0, self.words.words());
        let previous_boot_id = self.words.observe(member::BOOT_ID);
        if previous_boot_id != boot_id && self.region.spans_hosts() {
            let is_first_use = previous_boot_id == 0;
            if is_first_use && self.has_local_clients() {
                return false;
            }
            self.invalidate_own_areas(is_first_use);
        }
        self.words.publish(member::BOOT_ID, boot_id);
        true
    }

    /// The lanes whose owners run on this member's host, including the server's own lane.
    fn own_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.region
            .lane_ids()
            .filter(|&lane| self.region.geometry().host_of(lane) == self.slot.index())
    }

    /// True if a process on this host holds one of this member's lanes or reader slots.
    fn has_local_clients(&self) -> bool {
        let lanes = self.own_lanes().map(RegionLockTarget::Lane);
        let readers = self
            .region
            .local_reader_slots()
            .map(RegionLockTarget::Reader);
        lanes
            .chain(readers)
            .any(|target| self.region.mapping().is_held(target))
    }

    /// Drops this host's cached copies of the areas that it writes. The host may have stale copies
    /// of cache lines that it is about to write in part.
    fn invalidate_own_areas(&self, is_first_use: bool) {
        let areas = self.region.areas();
        let index = self.slot.index();
        let invalidate = |words: &SharedWords| words.invalidate(0, words.words());
        invalidate(&self.slot.control);
        invalidate(&areas.goi(index));
        invalidate(&areas.counters(index));
        for lane in self.region.lane_ids() {
            let replies = areas.replies(index, lane);
            invalidate(&replies.control);
            invalidate(&replies.verdicts);
            invalidate(&replies.extras);
        }
        let mut client_cursors = Vec::new();
        for lane in self.own_lanes() {
            let lane = areas.lane(lane);
            invalidate(&lane.headers);
            invalidate(&lane.payload);
            client_cursors.push(lane.control);
        }
        client_cursors.extend(
            self.region
                .local_reader_slots()
                .map(|slot| areas.reader(slot)),
        );
        for cursors in client_cursors {
            invalidate(&cursors);
            // A client of the previous region may have woken and written its cursors since the
            // device was wiped.
            if is_first_use {
                for at in 0..cursors.words() {
                    cursors.store(at, [0]);
                }
                cursors.write_back(0, cursors.words());
            }
        }
    }

    /// Publishes a summary of what the member's data directory holds, for a cold start.
    pub fn publish_journal_summary(&mut self, bytes: &[u8]) {
        SharedBlob(self.words.window(member::JOURNAL_SUMMARY, BLOB_WORDS)).write(bytes);
    }

    /// Sets [`CommitteeMemberView::cleaning`](crate::committee::CommitteeMemberView::cleaning).
    pub fn publish_cleaning(&mut self, answered: u64, leftovers: u64) {
        // The request goes last, so a member that sees it never reads an earlier request's
        // leftovers.
        for (word, value) in [
            (member::CLEANING_LEFTOVERS, leftovers),
            (member::CLEANED_THROUGH, answered),
        ] {
            if self.words.observe(word) != value {
                self.words.publish(word, value);
            }
        }
    }

    /// Publishes the member's status and a heartbeat. Wakes the other members if the status is new.
    pub fn publish_status(&mut self, status: MemberStatusWord) {
        let is_new = self.words.observe(member::STATUS) != status.encode();
        if is_new {
            self.words.publish(member::STATUS, status.encode());
        }
        // The heartbeat goes last, so a member that sees it move never reads the status of an
        // earlier process.
        self.words
            .publish(member::HEARTBEAT, self.words.observe(member::HEARTBEAT) + 1);
        if is_new {
            self.region.areas().committee_doorbell().ring();
        }
    }

    /// Publishes the last entry in the member's journal, before the journal agent has started.
    pub fn publish_synced(&mut self, synced: u64) {
        self.words.publish(member::SYNCED, synced);
    }

    /// The handles for work that the member does whether or not it is the active member.
    pub fn background_handles(&self) -> BackgroundRegionHandles {
        self.region.prefault();
        let report = self.region.spans_hosts().then(|| self.words.clone());
        let dead_owner_scan =
            DeadOwnerScan::new(self.region.mapping().clone(), self.pins.clone(), report);
        BackgroundRegionHandles::new(&self.slot, dead_owner_scan, &self.lock)
    }

    /// If the slot has never been used, proposes the region's first entry, which follows entry
    /// `base`. The member takes that proposal over if no other member has started a term.
    pub fn propose_first_entry(&mut self, base: u64, entry: [u64; LINE]) {
        if self.words.observe(member::CLAIM) == 0 {
            let goi = self.region.areas().goi(self.slot.index());
            goi.ring().store(base, entry);
            goi.flush_slots(LINE, base, base + 1, SharedWords::write_back);
            self.slot.control.publish(member_slot::GOI_RECLAIMED, base);
            self.slot.control.publish(member_slot::COMMITTED, base);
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
    ) -> Option<SequencerRegionHandles> {
        assert!(
            Arc::get_mut(&mut self.writer_token).is_some(),
            "the previous term can still write the member slot"
        );
        mark_serving(&self.slot.control, policy);
        let mut ballot_memory = RegionBallotMemory::new(self.region.areas(), self.slot.index());
        let (term, proposed) = ballot::take_over(&mut ballot_memory)?;
        let commit_guard = Some(MemberCommitRight::new(
            ballot_memory,
            term,
            copies,
            self.writer_token.clone(),
        ));
        let pins = self.pins.clone();
        let lock = Some(self.lock.clone());
        let mut writer =
            MemberSlotWriter::new(&self.slot, proposed, true, pins, commit_guard, lock);
        writer.commit();
        self.region.progress_doorbell().ring();
        (!writer.is_deposed())
            .then(|| SequencerRegionHandles::new(writer, self.slot.clone(), &self.lock))
    }

    /// Marks the region as closed, permanently. If this member is active and every entry is
    /// durable, clients are told that nothing more will be committed. Otherwise clients learn from
    /// the next region which entries have survived.
    pub fn close(&mut self) {
        self.words.publish(member::CLOSING, 1);
        // Pairs with the fence in `ballot::take_over`, after which a member that copies a slot
        // reads `CLOSING`.
        full_fence();
        let mut ballot_memory = RegionBallotMemory::new(self.region.areas(), self.slot.index());
        if ballot::is_highest_claim(&mut ballot_memory, self.slot.term())
            && self.slot.durable() == self.words.observe(member::PROPOSED)
        {
            self.slot
                .control
                .publish(member_slot::STATE, MemberSlotState::Stopped as u64);
        }
        self.region.progress_doorbell().ring();
        self.region.areas().committee_doorbell().ring();
    }
}
