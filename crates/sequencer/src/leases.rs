//! Decides between a lease's expiry and an atomic batch that acknowledges the lease.
//!
//! The group coordinator grants and revokes leases on its own thread, and the GOI writer claims
//! them. Each lease has one word, and whichever side exchanges that word first has won. The table
//! lasts for one term, so no lease from before a restart or a takeover can be claimed.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::group::Lease;

const PAGE_SLOTS: usize = 4096;
/// The words of a slot that has no lease, and of one whose lease a batch has claimed.
const FREE: u64 = 0;
const CLAIMED: u64 = 1;

/// One word for each lease. The words publish no other data, so every access is relaxed.
pub struct LeaseTable {
    /// The coordinator allocates a page when it first needs the page.
    pages: Box<[OnceLock<Box<[AtomicU64]>>]>,
    hasher: RandomState,
    /// The number of nonces so far. One table can serve several coordinators in turn.
    nonces: AtomicU64,
}

impl Default for LeaseTable {
    fn default() -> Self {
        Self {
            pages: (0..Self::SLOTS / PAGE_SLOTS)
                .map(|_| OnceLock::new())
                .collect(),
            hasher: RandomState::new(),
            nonces: AtomicU64::new(0),
        }
    }
}

impl LeaseTable {
    pub const SLOTS: usize = 1 << 20;

    /// A number that no client can predict, and that no earlier lease has had.
    pub fn new_nonce(&self) -> u64 {
        self.hasher.hash_one(self.nonces.fetch_add(1, Relaxed))
    }

    /// The word of a lease that is held. It depends on every field, so that a worker cannot point
    /// its lease at another record.
    fn seal(&self, lease: &Lease) -> u64 {
        self.hasher.hash_one(lease.encode()).max(CLAIMED + 1)
    }

    fn word(&self, lease: &Lease) -> Option<&AtomicU64> {
        let slot = lease.slot as usize;
        Some(&self.pages.get(slot / PAGE_SLOTS)?.get()?[slot % PAGE_SLOTS])
    }

    fn exchange(&self, lease: &Lease, from: u64, to: u64) -> bool {
        let word = self.word(lease);
        word.is_some_and(|word| word.compare_exchange(from, to, Relaxed, Relaxed).is_ok())
    }

    /// The lease's slot must not be in use.
    pub fn grant(&self, lease: &Lease) {
        let slot = lease.slot as usize;
        let new_page = || (0..PAGE_SLOTS).map(|_| AtomicU64::new(FREE)).collect();
        let page = self.pages[slot / PAGE_SLOTS].get_or_init(new_page);
        page[slot % PAGE_SLOTS].store(self.seal(lease), Relaxed);
    }

    /// Ends the last lease that has been granted in its slot. Returns false if a batch has claimed
    /// it.
    pub fn revoke(&self, lease: &Lease) -> bool {
        let end_if_held = |word| (word > CLAIMED).then_some(FREE);
        self.word(lease)
            .is_some_and(|word| word.fetch_update(Relaxed, Relaxed, end_if_held).is_ok())
    }

    pub fn is_claimed(&self, lease: &Lease) -> bool {
        self.word(lease)
            .is_some_and(|word| word.load(Relaxed) == CLAIMED)
    }

    /// Claims all of the leases, or none if any of them has gone.
    pub(crate) fn claim(&self, leases: &[Lease]) -> bool {
        let claim = |lease: &&Lease| self.exchange(lease, self.seal(lease), CLAIMED);
        let claimed = leases.iter().take_while(claim).count();
        if claimed < leases.len() {
            self.release(&leases[..claimed]);
        }
        claimed == leases.len()
    }

    /// Undoes a claim, for a batch that is not appended after all.
    pub(crate) fn release(&self, leases: &[Lease]) {
        for lease in leases {
            self.exchange(lease, CLAIMED, self.seal(lease));
        }
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::StreamId;
    use embarcadero_protocol::group::GroupId;

    use super::*;

    #[test]
    fn lease_is_claimed_or_revoked_but_never_both_and_never_for_another_record() {
        let table = LeaseTable::default();
        let [first, second] = [1, 2].map(|number| Lease {
            group: GroupId(1),
            stream: StreamId(1),
            first: number,
            last: number,
            slot: number as u32,
            nonce: table.new_nonce(),
        });
        table.grant(&first);
        table.grant(&second);
        assert!(!table.claim(&[Lease { last: 9, ..first }]));
        assert!(!table.claim(&[Lease {
            slot: u32::MAX,
            ..first
        }]));
        assert!(table.revoke(&second));
        assert!(!table.claim(&[first, second]));
        assert!(table.claim(&[first]));
        assert!(!table.revoke(&first) && !table.claim(&[first]));
    }
}
