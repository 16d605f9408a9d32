//! The order in which a committee's members are preferred as the active member. Every member
//! computes the same order, by consistent hashing of the members' names and the log's length.

use std::num::NonZeroU64;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// With one position for each member, the members' shares of the ring would differ severalfold.
const POSITIONS_PER_MEMBER: u64 = 1024;

/// A hash ring with many positions for each member. The log is cut into ranges of equal length.
/// Each range has a position too, and members rank by their distance from it.
pub struct MemberRankingRing {
    circumference: u64,
    /// The sorted positions of each member.
    positions: Vec<Vec<u64>>,
    range_length: NonZeroU64,
    position_of_range: fn(u64) -> u64,
}

impl MemberRankingRing {
    /// Places the members on the ring. A ranking names each member by its index in `names`.
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>, range_length: NonZeroU64) -> Self {
        let place = |name: &str| {
            let mut positions: Vec<_> = (0..POSITIONS_PER_MEMBER)
                .map(|seed| xxh3_64_with_seed(name.as_bytes(), seed) >> 1)
                .collect();
            positions.sort_unstable();
            positions
        };
        Self {
            circumference: 1 << 63,
            positions: names.into_iter().map(|name| place(name.as_ref())).collect(),
            range_length,
            position_of_range: |range| xxh3_64(&range.to_le_bytes()) >> 1,
        }
    }

    /// The number of the range that a log of this length is in.
    pub fn range_of(&self, length: u64) -> u64 {
        length / self.range_length
    }

    /// The members' indexes for a log of this length, best first.
    pub fn ranking(&self, length: u64) -> Vec<usize> {
        let target = (self.position_of_range)(self.range_of(length));
        let distance = |position: u64| {
            let one_way = position.abs_diff(target);
            one_way.min(self.circumference - one_way)
        };
        // A member's nearest position is one of the two on either side of the target.
        let nearest = |positions: &[u64]| {
            let count = positions.len();
            let index = positions.partition_point(|&position| position < target);
            let before = positions[(index + count - 1) % count];
            let after = positions[index % count];
            distance(before).min(distance(after))
        };
        let mut members: Vec<_> = (0..self.positions.len()).collect();
        members.sort_by_cached_key(|&member| nearest(&self.positions[member]));
        members
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearest_member_leads_a_range_and_the_next_nearest_stands_in() {
        let [a, b, c, d] = [0, 1, 2, 3];
        let ring = MemberRankingRing {
            circumference: 360,
            positions: vec![vec![315], vec![45], vec![225], vec![135]],
            range_length: NonZeroU64::new(4).unwrap(),
            position_of_range: |range| [310, 55, 120][range as usize],
        };
        let leaders: Vec<_> = (0..12).map(|length| ring.ranking(length)[0]).collect();
        assert_eq!(leaders, [a, a, a, a, b, b, b, b, d, d, d, d]);
        assert_eq!(ring.ranking(0), [a, c, b, d]);
    }

    #[test]
    fn every_member_leads_about_equally_often_and_so_does_every_stand_in() {
        let names = ["a", "b", "c", "host-4.example.com", "e", "f", "g", "h"];
        for members in 2..=names.len() {
            let ring = MemberRankingRing::new(&names[..members], NonZeroU64::new(1000).unwrap());
            let ranges = 10_000 * members;
            let mut counts = vec![[0; 2]; members];
            for ranking in (0..ranges as u64).map(|range| ring.ranking(range * 1000)) {
                counts[ranking[0]][0] += 1;
                counts[ranking[1]][1] += 1;
            }
            let is_fair = counts
                .iter()
                .flatten()
                .all(|count| (9_000..=11_000).contains(count));
            assert!(is_fair, "{counts:?}");
        }
    }

    /// Members of different releases must agree on the ranking.
    #[test]
    fn ranking_never_changes() {
        let ring = MemberRankingRing::new(["a", "b", "c"], NonZeroU64::MIN);
        let leaders: Vec<_> = (0..12).map(|length| ring.ranking(length)[0]).collect();
        assert_eq!(leaders, [2, 0, 1, 1, 0, 2, 2, 2, 1, 0, 1, 0]);
    }
}
