//! Runs the [ballot](super::ballot) on a real region: copies the previous leader's slot at a
//! takeover, and checks before each commit that no other member has claimed a later term.

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use super::ballot::{self, BallotField, BallotMemory};
use crate::layout::{RegionAreas, mailbox, member, seat};
use crate::memory::{LINE, SharedWords, full_fence, validation_fence};
use crate::{BroadcastWriter, MemberSlotView, RegionGeometry};

/// One member's access to every member's ballot fields and slot in the region.
pub(super) struct RegionBallotMemory {
    areas: RegionAreas,
    me: usize,
    members: Box<[SharedWords]>,
    slots: Box<[SharedWords]>,
    /// The released, durable and committed watermarks of the slot that was copied.
    watermarks: [u64; 3],
}

impl RegionBallotMemory {
    pub fn new(parts: &RegionAreas, me: usize) -> Self {
        let members = parts.members();
        let seats = (0..members.len())
            .map(|seat| parts.slot_control(seat))
            .collect();
        Self {
            areas: parts.clone(),
            me,
            members,
            slots: seats,
            watermarks: [0; 3],
        }
    }

    #[inline]
    fn locate(&self, member: usize, word: BallotField) -> (&SharedWords, usize) {
        match word {
            BallotField::Claim => (&self.members[member], member::CLAIM),
            BallotField::Proposed => (&self.members[member], member::PROPOSED),
            BallotField::Term => (&self.slots[member], seat::TERM),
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
            let first = oldest.max(self.slots[self.me].observe(seat::COMMITTED));
            if first > proposed || proposed - oldest > self.areas.geometry.goi_slots.into() {
                return false;
            }
            self.raise(seat::GOI_RECLAIMED, oldest);
            // Pairs with the fence in `BroadcastReader::copy`.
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
        let [from, into] = [source, self.me].map(|seat| self.areas.replies(seat, lane));
        // `ANSWERED` is read before `COLLECTED`, so every answered header counts as collected.
        let cursors = [
            mailbox::ANSWERED,
            mailbox::QUARANTINE,
            mailbox::COLLECTED,
            mailbox::COLLECTED + 1,
        ];
        let values = cursors.map(|cursor| from.control.observe(cursor));
        // This member's slot may have verdicts that the source never reached, from a term in which
        // this member was deposed.
        let slots = from.slots_used().max(into.slots_used());
        into.verdicts.copy_from(&from.verdicts, 0, 2 * slots);
        into.extras.copy_from(&from.extras, 0, slots);
        into.revoke_among(slots, proposed);
        let changed = cursors
            .into_iter()
            .zip(values)
            .filter(|&(at, it)| into.control.observe(at) != it);
        changed.for_each(|(at, value)| into.control.publish(at, value));
    }
}

impl BallotMemory for RegionBallotMemory {
    #[inline]
    fn own_index_and_count(&self) -> (usize, usize) {
        (self.me, self.members.len())
    }

    #[inline]
    fn load(&mut self, member: usize, word: BallotField) -> u64 {
        let (words, at) = self.locate(member, word);
        words.observe(at)
    }

    #[inline]
    fn store(&mut self, word: BallotField, value: u64) {
        // Only now is the copy known to be whole. Clients follow this slot as soon as the term is
        // stored, so the watermarks go first.
        if word == BallotField::Term {
            let cursors = [seat::RELEASED, seat::DURABLE, seat::COMMITTED];
            cursors
                .into_iter()
                .zip(self.watermarks)
                .rev()
                .for_each(|(at, it)| self.raise(at, it));
        }
        let (words, at) = self.locate(self.me, word);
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
            .any(|it| it.observe(member::CLOSING) != 0)
        {
            return false;
        }
        let from = MemberSlotView::new(&self.areas, source, None);
        let own = &self.slots[self.me];
        if !self.copy_entries(&from, proposed) {
            return false;
        }
        (0..self.areas.geometry.lanes)
            .for_each(|it| self.copy_verdicts(source, LaneId(it), proposed));
        // Notices are repeated until they are acted on, so only their numbering is carried over.
        let notices = from.notices().head().max(own.observe(seat::NOTICES_HEAD));
        self.raise(seat::NOTICES_RECLAIMED, notices);
        self.raise(seat::NOTICES_HEAD, notices);
        self.raise(seat::HEARTBEAT, from.heartbeat());
        own.publish(seat::TOKENS, from.token_digest());
        // Reading in this order keeps released <= durable <= committed.
        self.watermarks = [from.released(), from.durable(), from.committed()];
        validation_fence();
        true
    }
}

/// A member's right to commit, which lasts until another member claims a later term.
pub(crate) struct CommitGuard {
    ballot: RegionBallotMemory,
    term: u64,
    copies: usize,
    /// `durable_seq` as it was last counted, and as it was last published.
    durable: (u64, u64),
    pub is_revoked: bool,
    _exclusive: Arc<()>,
}

impl CommitGuard {
    pub(super) fn new(
        benches: RegionBallotMemory,
        term: u64,
        copies: usize,
        exclusive: Arc<()>,
    ) -> Self {
        let durable = benches.slots[benches.me].observe(seat::DURABLE);
        Self {
            ballot: benches,
            term,
            copies,
            durable: (durable, durable),
            is_revoked: false,
            _exclusive: exclusive,
        }
    }

    /// Advances the durable watermark to the last entry that `copies` journals have. Returns the
    /// last durable entry that is in this member's journal too, since the member answers
    /// administrative calls from its own journal.
    pub fn update_durable(&mut self) -> u64 {
        let RegionBallotMemory {
            me,
            members,
            slots: seats,
            ..
        } = &self.ballot;
        let mut synced = [0; RegionGeometry::MAX_MEMBERS as usize];
        synced
            .iter_mut()
            .zip(members)
            .for_each(|(it, words)| *it = words.observe(member::SYNCED));
        let own = synced[*me];
        synced.sort_unstable_by(|a, b| b.cmp(a));
        // Journals may have entries that an earlier term committed and this term has yet to commit.
        let counted = synced[self.copies - 1].min(seats[*me].observe(seat::COMMITTED));
        self.durable.0 = self.durable.0.max(counted);
        own.min(self.durable.0)
    }

    /// Proposes the entries pushed to `goi`, and returns true if they may be committed.
    pub fn confirm(&mut self, goi: &BroadcastWriter) -> bool {
        self.is_revoked = self.is_revoked
            || if goi.has_unpublished() {
                goi.write_back();
                !ballot::propose(&mut self.ballot, self.term, goi.head())
            } else {
                !ballot::is_highest_claim(&mut self.ballot, self.term)
            };
        !self.is_revoked
    }

    /// Publishes the durable watermark, and returns true if it has moved.
    pub fn publish_durable(&mut self) -> bool {
        let is_new = std::mem::replace(&mut self.durable.1, self.durable.0) != self.durable.0;
        if is_new {
            self.ballot.slots[self.ballot.me].publish(seat::DURABLE, self.durable.0);
        }
        is_new
    }
}
