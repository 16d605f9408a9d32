//! Who may commit: Disk Paxos, with the region as the disk.
//!
//! The active member stores what it proposes and then reads the claims. A claimer stores its claim and then
//! reads what is proposed. With a full fence in between, at least one of them sees the other. So whatever is
//! committed was proposed before a later claimer looked, and is in that one's copy.
//!
//! This is all of the protocol. It runs on the region, and in `tests/ballot.rs` on a model of memory.

/// The words that each member has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    /// The highest term that it has tried to start.
    Claim,
    /// The last term that it has started.
    Term,
    /// The last entry in its seat that may have been committed.
    Proposed,
}

/// The memory that members share, as one of them uses it.
pub trait Board {
    /// Which member that is, and how many there are.
    fn place(&self) -> (usize, usize);
    /// Reads any member's word.
    fn load(&mut self, member: usize, word: Word) -> u64;
    /// Writes its own.
    fn store(&mut self, word: Word, value: u64);
    /// Lets no later load overtake an earlier store.
    fn fence(&mut self);
    /// Copies another's seat, up to an entry, into its own. The other may be changing it. Says whether it could.
    fn copy(&mut self, source: usize, proposed: u64) -> bool;
}

fn highest_rival(board: &mut impl Board) -> u64 {
    let (me, members) = board.place();
    (0..members)
        .filter(|&it| it != me)
        .map(|it| board.load(it, Word::Claim))
        .max()
        .unwrap_or(0)
}

/// Whether no later term has been claimed.
#[inline]
pub fn stands(board: &mut impl Board, term: u64) -> bool {
    highest_rival(board) < term
}

/// Says whether the entries up to `head`, which are in the member's seat, may be committed in its term.
#[inline]
pub fn propose(board: &mut impl Board, term: u64, head: u64) -> bool {
    board.store(Word::Proposed, head);
    board.fence();
    stands(board, term)
}

/// Starts a term, unless a later one is claimed meanwhile. Returns it, and the last entry that it has taken
/// over. Those entries are committed only once they have been [`propose`]d again.
pub fn take_over(board: &mut impl Board) -> Option<(u64, u64)> {
    let (me, members) = board.place();
    // A term is a count and its member, so no two claims are equal.
    let count = highest_rival(board).max(board.load(me, Word::Claim)) / members as u64 + 1;
    let term = count * members as u64 + me as u64;
    board.store(Word::Claim, term);
    board.fence();

    let source = (0..members).max_by_key(|&it| (board.load(it, Word::Term), it == me))?;
    // A later claimer may have looked before that term started, and be copying this member's seat.
    if !stands(board, term) {
        return None;
    }
    let proposed = board.load(source, Word::Proposed);
    // By the same check, the source changes what it has proposed only under a claim that is higher.
    if !((source == me || board.copy(source, proposed)) && stands(board, term)) {
        return None;
    }
    // In this order, whoever reads the term reads a proposal of that term.
    board.store(Word::Proposed, proposed);
    board.store(Word::Term, term);
    Some((term, proposed))
}
