//! Decides which committee member may commit: Disk Paxos, with the region as the disk.
//!
//! The active member stores its proposal and then reads the other members' claims. A member that
//! wants to take over stores its claim and then reads the proposal. With a full fence between the
//! store and the read, at least one of the two sees the other. So every committed entry was
//! proposed before any later claimer read the proposal, and is in that claimer's copy of the log.
//!
//! This file is the whole protocol. It runs on the region, and in `tests/ballot.rs` on a model of
//! memory with store buffers.

/// The three shared words that each member has in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BallotField {
    /// The highest term that the member has tried to start.
    Claim,
    /// The last term that the member has started.
    Term,
    /// The last entry in the member's slot that may have been committed.
    Proposed,
}

/// One member's access to the memory that the committee shares.
pub trait BallotMemory {
    /// This member's index, and the number of members.
    fn own_index_and_count(&self) -> (usize, usize);
    /// Reads a field of any member.
    fn load(&mut self, member: usize, field: BallotField) -> u64;
    /// Writes a field of this member.
    fn store(&mut self, field: BallotField, value: u64);
    /// Lets no later load overtake an earlier store.
    fn fence(&mut self);
    /// Copies the slot of member `source`, up to entry `proposed`, into this member's slot. The
    /// source may be changing its slot meanwhile. Returns false if the copy is not possible.
    fn copy_slot(&mut self, source: usize, proposed: u64) -> bool;
}

fn highest_other_claim(memory: &mut impl BallotMemory) -> u64 {
    let (me, members) = memory.own_index_and_count();
    (0..members)
        .filter(|&member| member != me)
        .map(|member| memory.load(member, BallotField::Claim))
        .max()
        .unwrap_or(0)
}

/// True if no other member has claimed a term after `term`.
#[inline]
pub fn is_highest_claim(memory: &mut impl BallotMemory, term: u64) -> bool {
    highest_other_claim(memory) < term
}

/// Proposes the entries up to `head`, which are in this member's slot. Returns true if the member
/// may commit them in `term`.
#[inline]
pub fn propose(memory: &mut impl BallotMemory, term: u64, head: u64) -> bool {
    memory.store(BallotField::Proposed, head);
    memory.fence();
    is_highest_claim(memory, term)
}

/// Starts a new term, unless another member claims a later term meanwhile. Returns the term, and
/// the last entry taken over. The caller must [`propose`] the entries again before committing them.
pub fn take_over(memory: &mut impl BallotMemory) -> Option<(u64, u64)> {
    let (me, members) = memory.own_index_and_count();
    // A term encodes a count and the member's index, so no two members claim the same term.
    let count =
        highest_other_claim(memory).max(memory.load(me, BallotField::Claim)) / members as u64 + 1;
    let term = count * members as u64 + me as u64;
    memory.store(BallotField::Claim, term);
    memory.fence();

    let source = (0..members)
        .max_by_key(|&member| (memory.load(member, BallotField::Term), member == me))?;
    // A later claimer may have chosen its source before the term of `source` started, and so be
    // copying this member's slot. A member that has lost must therefore not rewrite its slot.
    if !is_highest_claim(memory, term) {
        return None;
    }
    let proposed = memory.load(source, BallotField::Proposed);
    // Because of the check above, the source rewrites what it has proposed only under a higher
    // claim. So if this claim is still the highest after the copy, the copy is not torn.
    if !((source == me || memory.copy_slot(source, proposed)) && is_highest_claim(memory, term)) {
        return None;
    }
    // The proposal is stored first, so a member that reads the term reads a proposal of that term.
    memory.store(BallotField::Proposed, proposed);
    memory.store(BallotField::Term, term);
    Some((term, proposed))
}
