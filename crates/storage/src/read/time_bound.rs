//! Decides which entries come before a given time, in a log whose timestamps go backwards wherever
//! the server's clock was corrected.

use std::ops::Range;
use std::time::SystemTime;

use embarcadero_protocol::{LogTimestamp, Result};

use super::log_cursor::{LogCursor, LogCursorError};
use crate::journal::{ClockCorrection, IncarnationAndClockIndex};

/// Splits the log in two at the time `since`: a prefix of entries that are before that time, and
/// all the remaining entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SinceTimeBoundary {
    since: LogTimestamp,
    /// The entries up to this one are before `since`, whatever their timestamps say.
    before_through: u64,
    /// From `before_through` up to this entry, timestamps never go backwards, and they decide. No
    /// later entry is before `since`.
    compared_through: u64,
}

impl SinceTimeBoundary {
    /// No entry is before this bound.
    pub const NONE: Self = Self {
        since: LogTimestamp(0),
        before_through: 0,
        compared_through: 0,
    };

    /// Returns the bound at the time `since`, in the part of the log that the cursor can see.
    pub fn find(since: LogTimestamp, cursor: &LogCursor) -> Result<Self> {
        let mut corrections: Vec<_> = if cursor.has_journal() {
            IncarnationAndClockIndex::read(cursor.journal()?.disk())?
                .unwrap_or_default()
                .corrections
                .into()
        } else {
            corrections_in_region(cursor)
        };
        corrections.retain(|correction| (1..=cursor.visible()).contains(&correction.seq));
        let now = SystemTime::now().into();
        Self::new(since, &corrections, now, |entries| {
            first_time_in(cursor, entries, since)
        })
    }

    /// Clock corrections divide the log into ranges in which timestamps never go backwards. The
    /// bound lies in the first range that reaches `since`, with one exception: a range that reaches
    /// `since` only with timestamps that were corrected afterwards and are later than the wall
    /// clock `now`. Such timestamps were wrong, so their entries count as no later than their
    /// correction. Any other timestamp is believed, since the correction may have been the mistake.
    ///
    /// `first_time` returns the first timestamp in a range of entries that is not before `since`,
    /// if that entry is still kept.
    fn new(
        since: LogTimestamp,
        corrections: &[ClockCorrection],
        now: LogTimestamp,
        first_time: impl Fn(Range<u64>) -> Result<Option<LogTimestamp>>,
    ) -> Result<Self> {
        // If this host's clock is behind the time that the client asks for, the clock cannot prove
        // any timestamp wrong.
        let trusts_now = since.since(now) <= LogTimestamp::ABSORBED_STEP;
        let mut range_start = 1;
        let mut found = None;
        for &ClockCorrection { seq, before, after } in corrections {
            let range = range_start..seq;
            range_start = seq;
            if before >= since {
                found.get_or_insert(range.clone());
                let is_believed = before <= now
                    || !trusts_now
                    || first_time(range)?.is_some_and(|time| time <= now);
                if is_believed {
                    break;
                }
            }
            if after < since {
                found = None;
            }
        }
        let range = found.unwrap_or(range_start..u64::MAX);
        Ok(Self {
            since,
            before_through: range.start - 1,
            compared_through: range.end - 1,
        })
    }

    /// True if the entry `seq`, whose timestamp is `time`, is before the bound.
    #[inline]
    pub fn is_before(&self, seq: u64, time: LogTimestamp) -> bool {
        seq <= self.before_through || (seq <= self.compared_through && time < self.since)
    }

    /// True once [`pass`](Self::pass) has seen an entry that is not before the bound.
    pub fn has_been_reached(&self) -> bool {
        self.compared_through < u64::MAX - 1
    }

    /// Returns the last entry that is before the bound, or `None` if no entry that the cursor can
    /// see is after it.
    pub fn last_entry_before(&self, cursor: &LogCursor) -> Result<Option<u64>> {
        let mut fork = cursor.fork();
        if cursor.has_journal() {
            fork.seek(|position| self.is_before(position.seq, position.time))?;
        }
        while fork.position() < cursor.visible() {
            match fork.advance() {
                Ok(Some((_, time))) if self.is_before(fork.position(), time) => {}
                Ok(Some(_)) => return Ok(Some(fork.position() - 1)),
                Ok(None) => break,
                Err(LogCursorError::Journal(error)) => return Err(error),
                Err(_) if cursor.has_journal() => fork.fall_back_to_journal(fork.position()),
                Err(_) => {
                    let oldest = cursor.region().map_or(0, |it| it.slot.goi().oldest());
                    fork.go_to(oldest.max(fork.position() + 1));
                }
            }
        }
        Ok(None)
    }

    /// Like [`is_before`](Self::is_before), for a reader that passes each entry in turn. Once the
    /// reader has reached the bound, a later correction of the clock hides no entry.
    #[inline]
    pub fn pass(&mut self, seq: u64, time: LogTimestamp) -> bool {
        let is_before = self.is_before(seq, time);
        if !is_before {
            self.compared_through = self.compared_through.min(seq - 1);
        }
        is_before
    }
}

/// Returns the first timestamp that is not before `since`, among those of `entries` that are kept.
fn first_time_in(
    cursor: &LogCursor,
    entries: Range<u64>,
    since: LogTimestamp,
) -> Result<Option<LogTimestamp>> {
    let mut fork = cursor.fork();
    if cursor.has_journal() {
        fork.seek(|position| {
            position.seq < entries.start || (position.seq < entries.end && position.time < since)
        })?;
    } else {
        let oldest = cursor
            .region()
            .map_or(0, |region| region.slot.goi().oldest());
        fork.go_to(oldest.max(entries.start - 1));
    }
    while fork.position() + 1 < entries.end {
        match fork.advance() {
            Ok(Some((_, time))) if fork.position() >= entries.start && time >= since => {
                return Ok(Some(time));
            }
            Ok(Some(_)) => {}
            Err(LogCursorError::Journal(error)) => return Err(error),
            Err(_) if cursor.has_journal() => fork.fall_back_to_journal(fork.position()),
            Ok(None) | Err(_) => break,
        }
    }
    Ok(None)
}

/// Finds the clock corrections of a log without a journal, by scanning the GOI.
fn corrections_in_region(cursor: &LogCursor) -> Vec<ClockCorrection> {
    let goi = cursor
        .region()
        .expect("a log without a journal has a region")
        .slot
        .goi();
    let mut corrections = Vec::new();
    let mut before = LogTimestamp(0);
    let mut words = [[0; 8]];
    for position in goi.oldest()..cursor.visible() {
        if goi.copy(position, &mut words).is_ok() {
            // An entry's last word is its timestamp.
            let after = LogTimestamp(words[0][7]);
            if after < before {
                corrections.push(ClockCorrection {
                    seq: position + 1,
                    before,
                    after,
                });
            }
            before = after;
        }
    }
    corrections
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the timestamps that a reader gets from a log whose timestamps are `times`.
    fn read_since(times: &[u64], since: u64, now: u64) -> Vec<u64> {
        let corrections = times
            .windows(2)
            .zip(2..)
            .filter(|(pair, _)| pair[1] < pair[0])
            .map(|(pair, seq)| ClockCorrection {
                seq,
                before: LogTimestamp(pair[0]),
                after: LogTimestamp(pair[1]),
            });
        let first_time = |entries: Range<u64>| {
            let mut range = times[entries.start as usize - 1..entries.end as usize - 1].iter();
            Ok(range
                .find(|&&time| time >= since)
                .map(|&time| LogTimestamp(time)))
        };
        let corrections: Vec<_> = corrections.collect();
        let bound = SinceTimeBoundary::new(
            LogTimestamp(since),
            &corrections,
            LogTimestamp(now),
            first_time,
        )
        .unwrap();
        let wanted = times
            .iter()
            .zip(1..)
            .filter(|&(&time, seq)| !bound.is_before(seq, LogTimestamp(time)));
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
    fn second_wrong_clock_hides_no_entry_that_was_stamped_rightly() {
        let times = [110, 120, 9000, 1, 130];
        assert_eq!(read_since(&times, 115, 150), [120, 9000, 1, 130]);
        assert_eq!(read_since(&times, 125, 150), [130]);
        assert_eq!(read_since(&[110, 9000, 5000, 130], 135, 150), [0; 0]);
    }

    #[test]
    fn clock_that_is_behind_the_time_asked_for_hides_nothing() {
        const MINUTE: u64 = 60_000_000_000;
        assert_eq!(
            read_since(&[9 * MINUTE, MINUTE], 8 * MINUTE, 2 * MINUTE),
            [9 * MINUTE, MINUTE]
        );
    }

    #[test]
    fn correction_after_a_reader_has_started_hides_nothing_from_it() {
        let mut bound =
            SinceTimeBoundary::new(LogTimestamp(20), &[], LogTimestamp(20), |_| Ok(None)).unwrap();
        let hidden =
            [(1, 10), (2, 25), (3, 5)].map(|(seq, time)| bound.pass(seq, LogTimestamp(time)));
        assert_eq!(hidden, [true, false, false]);
    }
}
