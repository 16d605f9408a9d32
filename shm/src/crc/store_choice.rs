//! Chooses, by timing both, between the two ways to copy a large payload into a lane.
//!
//! An ordinary store must first take its cache line back from the core that last read it. That is
//! cheap if the two cores share a cache, and the reader then finds the bytes there too. Otherwise
//! it can cost twice as much as a non-temporal store, which goes straight to memory. Which case
//! applies changes whenever the kernel or a hypervisor moves a thread.

use std::time::Instant;

use super::{copy_nontemporal_with_crc, copy_with_crc};

/// A smaller copy always uses ordinary stores.
pub(super) const MIN_NONTEMPORAL_BYTES: usize = 8 << 10;
/// In each series of this many large copies, one is made in each way and timed.
const COPIES_PER_TRIAL: u32 = 32;
/// The most trials that one way can be ahead by, and so the most that a change of way takes.
const MAX_LEAD: i32 = 3;

/// Copies payloads that another core reads next, with whichever kind of store is faster now.
#[derive(Default)]
pub struct AdaptivePayloadCopier {
    /// The number of large copies since the last trial began.
    copies: u32,
    /// The nanoseconds for each KiB of this trial's copy with ordinary stores.
    ordinary_cost: u64,
    /// The recent trials that non-temporal stores have won, less those that they have lost.
    nontemporal_lead: i32,
}

impl AdaptivePayloadCopier {
    /// Does what [`copy_with_crc`] does, for a checksum that starts with `into`.
    #[inline]
    pub fn copy_with_crc(&mut self, into: &mut [u8], tail: &[u8]) -> u32 {
        if tail.len() < MIN_NONTEMPORAL_BYTES {
            return copy_with_crc(0, into, tail);
        }
        self.copy_large(into, tail)
    }

    fn copy_large(&mut self, into: &mut [u8], tail: &[u8]) -> u32 {
        let turn = self.copies;
        self.copies = (turn + 1) % COPIES_PER_TRIAL;
        let is_nontemporal = match turn {
            0 => false,
            1 => true,
            _ => self.nontemporal_lead > 0,
        };
        let started = (turn <= 1).then(Instant::now);
        let crc = if is_nontemporal {
            copy_nontemporal_with_crc(0, into, tail)
        } else {
            copy_with_crc(0, into, tail)
        };
        if let Some(started) = started {
            let cost = started.elapsed().as_nanos() as u64 / (tail.len() as u64 >> 10);
            self.record_trial(is_nontemporal, cost);
        }
        crc
    }

    fn record_trial(&mut self, is_nontemporal: bool, cost: u64) {
        if is_nontemporal {
            let change = if cost < self.ordinary_cost { 1 } else { -1 };
            self.nontemporal_lead = (self.nontemporal_lead + change).clamp(-MAX_LEAD, MAX_LEAD);
        } else {
            self.ordinary_cost = cost;
        }
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::crc32c;

    use super::*;

    #[test]
    fn one_interrupted_trial_changes_nothing_and_a_lasting_change_is_followed() {
        let mut copier = AdaptivePayloadCopier::default();
        let mut prefers_nontemporal_after = |ordinary, nontemporal| {
            copier.record_trial(false, ordinary);
            copier.record_trial(true, nontemporal);
            copier.nontemporal_lead > 0
        };
        assert!((0..100).all(|_| !prefers_nontemporal_after(50, 100)));
        assert!(!prefers_nontemporal_after(1_000_000, 100));
        let switched_after = (0..100).position(|_| prefers_nontemporal_after(250, 100));
        assert_eq!(switched_after, Some(2));
    }

    #[test]
    fn every_copy_of_a_series_is_intact() {
        let mut copier = AdaptivePayloadCopier::default();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3 * COPIES_PER_TRIAL {
            let mut bytes = vec![0; MIN_NONTEMPORAL_BYTES + random.usize(..5000)];
            random.fill(&mut bytes);
            let mut into = vec![0; bytes.len()];
            assert_eq!(copier.copy_with_crc(&mut into, &bytes), crc32c(&bytes));
            assert!(into == bytes);
        }
    }
}
