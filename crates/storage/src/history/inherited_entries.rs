//! Which entries an incarnation of a log has inherited from the earlier ones. A client needs this
//! to tell whether a stream that it looked up in an earlier incarnation still has the same number.

use embarcadero_protocol::{GlobalSeq, IncarnationHistory, IncarnationStart, RegionIdentity};
use embarcadero_shm::fork::ForkSafeMutex;

/// The most incarnations that a client remembers.
const MAX_INCARNATIONS: usize = 1 << 16;

/// One incarnation, and how many entries of each earlier incarnation are in its log.
#[derive(Default)]
pub struct InheritedEntriesByIncarnation {
    pub identity: RegionIdentity,
    /// In ascending order of incarnation.
    survivors: Vec<LastSurvivingEntry>,
}

/// The last entry of an earlier incarnation that is still in the log.
struct LastSurvivingEntry {
    incarnation: u64,
    seq: u64,
}

impl InheritedEntriesByIncarnation {
    /// True if the log is known to have this entry as it was in the incarnation `seen_in`.
    #[inline]
    pub fn has_entry(&self, entry: GlobalSeq, seen_in: u64) -> bool {
        seen_in == self.identity.incarnation
            || self
                .survivors
                .binary_search_by_key(&seen_in, |survivor| survivor.incarnation)
                .is_ok_and(|index| entry.0 <= self.survivors[index].seq)
    }
}

/// The incarnation histories that the clients of one `Log` have seen, joined end to end. A server
/// remembers only its latest incarnations, and a program may hold a stream handle for longer.
#[derive(Clone, Default)]
pub struct IncarnationHistoryCache(ForkSafeMutex<KnownIncarnations>);

/// All incarnations of one log that a client knows, oldest first.
#[derive(Default)]
struct KnownIncarnations {
    log: u128,
    history: IncarnationHistory,
}

impl KnownIncarnations {
    /// The number of rows up to and including this incarnation, if it is known.
    fn rows_through(&self, log: u128, incarnation: u64) -> Option<usize> {
        let rows = self
            .history
            .partition_point(|row| row.incarnation <= incarnation);
        let is_known = self.log == log && self.history[..rows].last()?.incarnation == incarnation;
        is_known.then_some(rows)
    }
}

impl IncarnationHistoryCache {
    /// Adds the history that a directory or a broker has reported.
    pub fn learn(&self, log: u128, history: &[IncarnationStart]) {
        let (Some(first), Some(last)) = (history.first(), history.last()) else {
            return;
        };
        let mut known = self.0.lock();
        let is_behind = known
            .rows_through(log, last.incarnation)
            .is_some_and(|rows| rows < known.history.len());
        match known.rows_through(log, first.incarnation) {
            Some(_) if is_behind => {}
            // The new history's first row is skipped. It may say that nothing was inherited only
            // because its own past is unknown.
            Some(rows) => {
                known.history.truncate(rows);
                known.history.extend(
                    history
                        .iter()
                        .filter(|row| row.incarnation > first.incarnation),
                );
                let excess = known.history.len().saturating_sub(MAX_INCARNATIONS);
                known.history.drain(..excess);
            }
            None => {
                *known = KnownIncarnations {
                    log,
                    history: history.to_vec(),
                }
            }
        }
    }

    /// An incarnation whose history has not been learned has inherited nothing.
    pub fn inherited_by(&self, identity: RegionIdentity) -> InheritedEntriesByIncarnation {
        let known = self.0.lock();
        let rows = known
            .rows_through(identity.log, identity.incarnation)
            .unwrap_or(0);
        let mut survivors: Vec<LastSurvivingEntry> = Vec::new();
        let mut seq = u64::MAX;
        for &IncarnationStart { incarnation, base } in known.history[..rows].iter().rev() {
            // A follower has a row for each of its own starts in one incarnation.
            if survivors
                .last()
                .is_none_or(|later| later.incarnation != incarnation)
            {
                survivors.push(LastSurvivingEntry { incarnation, seq });
            }
            seq = seq.min(base);
        }
        survivors.reverse();
        InheritedEntriesByIncarnation {
            identity,
            survivors,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each of the incarnations 1 to 4, its last entry below 100 that `current` has.
    fn survivors(histories: &[&[(u64, u64)]], current: u64) -> [Option<u64>; 4] {
        let known = IncarnationHistoryCache::default();
        for pairs in histories {
            let history: IncarnationHistory = pairs.iter().map(|&pair| pair.into()).collect();
            known.learn(7, &history);
        }
        let inherited = known.inherited_by(RegionIdentity {
            log: 7,
            incarnation: current,
        });
        [1, 2, 3, 4]
            .map(|seen_in| (0..100).rfind(|&seq| inherited.has_entry(GlobalSeq(seq), seen_in)))
    }

    #[test]
    fn entry_survives_only_if_every_later_incarnation_has_inherited_it() {
        let history = [(1, 0), (2, 30), (4, 20)];
        assert_eq!(
            survivors(&[&history], 4),
            [Some(20), Some(20), None, Some(99)]
        );
        assert_eq!(survivors(&[&history], 2), [Some(30), Some(99), None, None]);
    }

    #[test]
    fn histories_are_joined_only_where_they_overlap() {
        let early = [(1, 0), (2, 10)];
        let joined = survivors(&[&early, &[(2, 0), (3, 20)], &early], 3);
        assert_eq!(joined, [Some(10), Some(20), Some(99), None]);
        assert_eq!(
            survivors(&[&early, &[(3, 20), (4, 30)]], 4),
            [None, None, Some(30), Some(99)]
        );
    }
}
