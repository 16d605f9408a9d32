//! Runs the [`ballot`] on a real region: copies the previous leader's slot at a
//! takeover, and checks before each commit that no other member has claimed a later term.

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use super::view::MemberSlotView;
use crate::areas::RegionAreas;
use crate::ballot::{self, BallotField, BallotMemory};
use crate::broadcast::BroadcastRingWriter;
use crate::layout::{RegionGeometry, member, member_slot, reply};
use crate::memory::{LINE, SharedWords, full_fence, validation_fence};

/// A slot's watermarks. Each is the `global_seq` of an entry.
#[derive(Clone, Copy, Default)]
struct SlotWatermarks {
    released: u64,
    durable: u64,
    committed: u64,
}

/// One member's access to every member's ballot fields and slot in the region.
pub(crate) struct RegionBallotMemory {
    areas: RegionAreas,
    me: usize,
    members: Box<[SharedWords]>,
    slots: Box<[SharedWords]>,
    /// The watermarks of the slot that was copied.
    copied: SlotWatermarks,
}

impl RegionBallotMemory {
    pub fn new(areas: &RegionAreas, me: usize) -> Self {
        let members = areas.members();
        let slots = (0..members.len())
            .map(|index| areas.slot_control(index))
            .collect();
        Self {
            areas: areas.clone(),
            me,
            members,
            slots,
            copied: SlotWatermarks::default(),
        }
    }

    #[inline]
    fn locate(&self, member: usize, field: BallotField) -> (&SharedWords, usize) {
        match field {
            BallotField::Claim => (&self.members[member], member::CLAIM),
            BallotField::Proposed => (&self.members[member], member::PROPOSED),
            BallotField::Term => (&self.slots[member], member_slot::TERM),
        }
    }

    /// Advances a cursor of this member's slot to `value`, unless the cursor is further already.
    fn raise(&self, cursor: usize, value: u64) {
        if value > self.slots[self.me].observe(cursor) {
            self.slots[self.me].publish(cursor, value);
        }
    }

    /// Copies the source's GOI entries up to `proposed`. The entries that this member committed
    /// earlier are the same in every later slot, and stay in place for readers that still use them.
    fn copy_entries(&self, source: &MemberSlotView, proposed: u64) -> bool {
        let from = source.goi();
        let into = self.areas.goi(self.me);
        loop {
            let oldest = from.oldest();
            let first = oldest.max(self.slots[self.me].observe(member_slot::COMMITTED));
            if first > proposed || proposed - oldest > self.areas.geometry.goi_slots.into() {
                return false;
            }
            self.raise(member_slot::GOI_RECLAIMED, oldest);
            // Pairs with the fence in `BroadcastRingReader::copy`.
            full_fence();
            for (at, words) in into.spans(LINE, first, proposed) {
                into.copy_from(&from.slots, at, words);
            }
            validation_fence();
            // A source that has yet to see the claim can still overwrite released entries. If it
            // has done so, copy again.
            if from.oldest() == oldest {
                return true;
            }
        }
    }

    fn copy_verdicts(&self, source: usize, lane: LaneId, proposed: u64) {
        let [from, into] = [source, self.me].map(|index| self.areas.replies(index, lane));
        // `ANSWERED` is read before `COLLECTED`, so every answered header counts as collected.
        let cursors = [
            reply::ANSWERED,
            reply::QUARANTINE,
            reply::COLLECTED,
            reply::COLLECTED_PAYLOAD_END,
        ];
        let values = cursors.map(|cursor| from.control.observe(cursor));
        // This member's slot may have verdicts that the source never reached, from a term in which
        // this member was deposed.
        let slots = from.slots_used().max(into.slots_used());
        into.verdicts.copy_from(&from.verdicts, 0, 2 * slots);
        into.extras.copy_from(&from.extras, 0, slots);
        into.revoke_among(slots, proposed);
        for (cursor, value) in cursors.into_iter().zip(values) {
            if into.control.observe(cursor) != value {
                into.control.publish(cursor, value);
            }
        }
    }
}

impl BallotMemory for RegionBallotMemory {
    #[inline]
    fn own_index_and_count(&self) -> (usize, usize) {
        (self.me, self.members.len())
    }

    #[inline]
    fn load(&mut self, member: usize, field: BallotField) -> u64 {
        let (words, at) = self.locate(member, field);
        words.observe(at)
    }

    #[inline]
    fn store(&mut self, field: BallotField, value: u64) {
        // Only now is the copy known to be whole. Clients follow this slot as soon as the term is
        // stored, so the watermarks go first.
        if field == BallotField::Term {
            self.raise(member_slot::COMMITTED, self.copied.committed);
            self.raise(member_slot::DURABLE, self.copied.durable);
            self.raise(member_slot::RELEASED, self.copied.released);
        }
        let (words, at) = self.locate(self.me, field);
        words.publish(at, value);
    }

    #[inline]
    fn fence(&mut self) {
        full_fence();
    }

    fn copy_slot(&mut self, source: usize, proposed: u64) -> bool {
        if self
            .members
            .iter()
            .any(|words| words.observe(member::CLOSING) != 0)
        {
            return false;
        }
        let from = MemberSlotView::new(&self.areas, source, None);
        let own = &self.slots[self.me];
        if !self.copy_entries(&from, proposed) {
            return false;
        }
        for lane in 0..self.areas.geometry.lanes {
            self.copy_verdicts(source, LaneId(lane), proposed);
        }
        // Notices are repeated until they are acted on, so only their numbering is carried over.
        let notices = from
            .notices()
            .head()
            .max(own.observe(member_slot::NOTICES_HEAD));
        self.raise(member_slot::NOTICES_RECLAIMED, notices);
        self.raise(member_slot::NOTICES_HEAD, notices);
        self.raise(member_slot::HEARTBEAT, from.heartbeat());
        own.publish(member_slot::TOKEN_DIGEST, from.token_digest());
        for at in member_slot::LAST_REMOVAL_WORDS {
            self.raise(at, from.control.observe(at));
        }
        // Reading in this order keeps released <= durable <= committed.
        self.copied = SlotWatermarks {
            released: from.released(),
            durable: from.durable(),
            committed: from.committed(),
        };
        validation_fence();
        true
    }
}

/// A member's right to commit, which lasts until another member claims a later term.
pub(crate) struct MemberCommitRight {
    ballot: RegionBallotMemory,
    term: u64,
    copies: usize,
    /// `durable_seq` as it was last counted.
    durable: u64,
    published_durable: u64,
    pub is_revoked: bool,
    /// Shows the slot's owner that this term can still write the slot.
    _writer_token: Arc<()>,
}

impl MemberCommitRight {
    pub fn new(
        ballot_memory: RegionBallotMemory,
        term: u64,
        copies: usize,
        writer_token: Arc<()>,
    ) -> Self {
        let durable = ballot_memory.slots[ballot_memory.me].observe(member_slot::DURABLE);
        Self {
            ballot: ballot_memory,
            term,
            copies,
            durable,
            published_durable: durable,
            is_revoked: false,
            _writer_token: writer_token,
        }
    }

    /// Advances the durable watermark to the last entry that `copies` journals have. Returns the
    /// last durable entry that is in this member's journal too, since the member answers
    /// administrative calls from its own journal.
    pub fn update_durable(&mut self) -> u64 {
        let RegionBallotMemory {
            me, members, slots, ..
        } = &self.ballot;
        let mut synced = [0; RegionGeometry::MAX_MEMBERS as usize];
        for (synced, words) in synced.iter_mut().zip(members) {
            *synced = words.observe(member::SYNCED);
        }
        let own = synced[*me];
        synced.sort_unstable_by(|a, b| b.cmp(a));
        // Journals may have entries that an earlier term committed and this term has yet to commit.
        let counted = synced[self.copies - 1].min(slots[*me].observe(member_slot::COMMITTED));
        self.durable = self.durable.max(counted);
        own.min(self.durable)
    }

    /// Proposes the entries pushed to `goi`, and returns true if they may be committed.
    pub fn confirm(&mut self, goi: &BroadcastRingWriter) -> bool {
        if self.is_revoked {
            return false;
        }
        let may_commit = if goi.has_unpublished() {
            goi.write_back();
            ballot::propose(&mut self.ballot, self.term, goi.head())
        } else {
            ballot::is_highest_claim(&mut self.ballot, self.term)
        };
        self.is_revoked = !may_commit;
        may_commit
    }

    /// Publishes the durable watermark, and returns true if it has moved.
    pub fn publish_durable(&mut self) -> bool {
        let is_new = self.durable != self.published_durable;
        if is_new {
            self.published_durable = self.durable;
            self.ballot.slots[self.ballot.me].publish(member_slot::DURABLE, self.durable);
        }
        is_new
    }
}
