//! Which entries come before a time, in a log whose timestamps go back wherever its clock was corrected.

use std::time::SystemTime;

use super::feed::Feed;
use crate::Result;
use crate::journal::{Correction, TimelineIndex};
use crate::protocol::LogTime;
use crate::protocol::wire::Start;

/// Splits the log in two: the entries before a time, and all the entries from the first that is not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeBound {
    since: LogTime,
    /// The entries up to this one are before the time, whatever their timestamps say.
    before_through: u64,
    /// The timestamps decide up to this entry, and never go back in that range. No later entry is before the time.
    compared_through: u64,
}

impl TimeBound {
    /// No entry is before this bound.
    pub const NONE: Self = Self { since: LogTime(0), before_through: 0, compared_through: 0 };

    /// The bound for a reader's start, in the log as far as the feed sees it.
    pub fn of(start: Start, feed: &Feed) -> Result<Self> {
        let Start::Since(since) = start else { return Ok(Self::NONE) };
        let mut corrections: Vec<_> = if feed.has_journal() {
            TimelineIndex::read(feed.journal()?.disk())?.unwrap_or_default().corrections.into()
        } else {
            corrections_in_region(feed)
        };
        corrections.retain(|correction| (1..=feed.visible()).contains(&correction.seq));
        Ok(Self::new(since, corrections, SystemTime::now().into()))
    }

    /// `now` is the reader's wall clock. A corrected timestamp that is still in the future was wrong, so the
    /// entries before its correction count as no later than the correction. Any other timestamp is believed, since
    /// it may have been the correction that was wrong.
    fn new(
        since: LogTime,
        corrections: impl IntoIterator<Item = Correction>,
        now: LogTime,
    ) -> Self {
        let mut bound = Self { since, before_through: 0, compared_through: u64::MAX };
        for Correction { seq, before, after } in corrections {
            if before > now && after < since {
                (bound.before_through, bound.compared_through) = (seq - 1, u64::MAX);
            } else if bound.compared_through == u64::MAX {
                if before < since {
                    bound.before_through = seq - 1;
                } else {
                    bound.compared_through = seq - 1;
                }
            }
        }
        bound
    }

    /// Whether the entry `seq`, whose timestamp is `time`, is before the time.
    #[inline]
    pub fn is_before(&self, seq: u64, time: LogTime) -> bool {
        seq <= self.before_through || seq <= self.compared_through && time < self.since
    }

    /// The same for a reader that passes each entry in turn. Once it has reached the time, a later correction of
    /// the clock hides no entry from it.
    #[inline]
    pub fn pass(&mut self, seq: u64, time: LogTime) -> bool {
        let is_before = self.is_before(seq, time);
        if !is_before {
            self.compared_through = self.compared_through.min(seq - 1);
        }
        is_before
    }
}

fn corrections_in_region(feed: &Feed) -> Vec<Correction> {
    let goi = feed.live().expect("a log without a journal has a region").seat.goi();
    let mut corrections = Vec::new();
    let mut before = LogTime(0);
    let mut words = [[0; 8]];
    for position in goi.oldest()..feed.visible() {
        if goi.copy(position, &mut words).is_ok() {
            let after = LogTime(words[0][7]);
            if after < before {
                corrections.push(Correction { seq: position + 1, before, after });
            }
            before = after;
        }
    }
    corrections
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The timestamps that a reader gets from a log which has these.
    fn read_since(times: &[u64], since: u64, now: u64) -> Vec<u64> {
        let corrections =
            times.windows(2).zip(2..).filter(|(pair, _)| pair[1] < pair[0]).map(|(pair, seq)| {
                Correction { seq, before: LogTime(pair[0]), after: LogTime(pair[1]) }
            });
        let bound = TimeBound::new(LogTime(since), corrections, LogTime(now));
        let wanted =
            times.iter().zip(1..).filter(|&(&time, seq)| !bound.is_before(seq, LogTime(time)));
        wanted.map(|(&time, _)| time).collect()
    }

    #[test]
    fn entries_stamped_in_the_future_count_as_no_later_than_their_correction() {
        let times = [10, 20, 9000, 9001, 30, 40];
        assert_eq!(read_since(&times, 15, 50), [20, 9000, 9001, 30, 40]);
        assert_eq!(read_since(&times, 25, 50), [9000, 9001, 30, 40]);
        assert_eq!(read_since(&times, 35, 50), [40]);
        assert_eq!(read_since(&times, 45, 50), [0; 0]);
    }

    #[test]
    fn entries_stamped_in_the_past_hide_none_before_them() {
        let times = [110, 120, 1, 2, 130, 140];
        assert_eq!(read_since(&times, 115, 150), [120, 1, 2, 130, 140]);
        assert_eq!(read_since(&times, 135, 150), [140]);
    }

    #[test]
    fn correction_after_a_reader_has_started_hides_nothing_from_it() {
        let mut bound = TimeBound::new(LogTime(20), [], LogTime(20));
        let hidden = [(1, 10), (2, 25), (3, 5)].map(|(seq, time)| bound.pass(seq, LogTime(time)));
        assert_eq!(hidden, [true, false, false]);
    }
}
