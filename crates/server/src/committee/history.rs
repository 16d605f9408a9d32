//! Which journal a new region goes on from, and how much of any other is a part of the same history.

use embarcadero_protocol::LogTime;
use embarcadero_storage::history::notes::{CommitteeConfig, HistoryDecision, JournalSummary};
use embarcadero_storage::history::region_file::{MAX_HISTORY_LEN, incarnation_after};

/// That of the latest incarnation, and then the longest.
fn best_journal(testimonies: &[JournalSummary]) -> (usize, &JournalSummary) {
    let merit = |(_, it): &(_, &JournalSummary)| (it.incarnation, it.end, !it.is_stranger);
    testimonies
        .iter()
        .enumerate()
        .max_by_key(merit)
        .expect("one has come")
}

/// The best journal, if it has gone its own way outside the committee, and would displace another. Only an
/// operator can choose between those.
pub fn diverged_best_journal(testimonies: &[JournalSummary]) -> Option<usize> {
    let (index, best) = best_journal(testimonies);
    let members = || {
        testimonies
            .iter()
            .filter(|it| it.log.is_some() && !it.is_stranger)
    };
    let is_known = members()
        .flat_map(|it| &it.lineage)
        .any(|it| it.0 == best.incarnation);
    let is_displaced = |other: &JournalSummary| {
        other.log.is_some() && (!other.is_stranger || other.incarnation != best.incarnation)
    };
    (best.is_stranger && !is_known && testimonies.iter().any(is_displaced)).then_some(index)
}

/// The members that have come with an empty directory, if a durable entry may have been in no journal but theirs
/// and those that the operator has given up. `heard` has a testimony for each seat whose member has come.
pub fn blank_members_to_await<'a>(
    heard: &[Option<JournalSummary>],
    charter: &'a CommitteeConfig,
) -> Vec<&'a str> {
    let was_member = |seat: &usize| {
        heard
            .iter()
            .flatten()
            .flat_map(|it| &it.earlier_members)
            .any(|it| it == charter.name(*seat))
    };
    let given_up = charter.without.iter().copied().filter(was_member).count();
    let blank: Vec<_> = (0..heard.len())
        .filter(|seat| heard[*seat].as_ref().is_some_and(|it| it.is_blank))
        .filter(|seat| was_member(seat) && !charter.without.contains(seat))
        .map(|seat| charter.name(seat))
        .collect();
    if blank.len() + given_up >= charter.copies {
        blank
    } else {
        Vec::new()
    }
}

/// All are of the log `log`, or empty.
pub fn decide(
    testimonies: &[JournalSummary],
    log: u128,
    now: LogTime,
    random: u64,
) -> HistoryDecision {
    let (_, best) = best_journal(testimonies);
    // An incarnation that members have accepted keeps its number, even if it never reached a journal.
    let accepted = testimonies
        .iter()
        .filter_map(|it| it.lineage.last())
        .map(|it| it.0);
    let last = accepted.fold(best.incarnation, u64::max);
    let incarnation = incarnation_after(last, now, random);
    let kept = &best.lineage[..best.lineage.partition_point(|it| it.0 <= best.incarnation)];
    let kept = &kept[kept.len().saturating_sub(MAX_HISTORY_LEN - 1)..];
    let lineage = [kept, &[(incarnation, best.end)]].concat();
    HistoryDecision {
        log,
        lineage,
        parent: best.incarnation,
        time: best.time,
    }
}

/// A journal's entries up to this one are the log's, as far as it has them. In doubt it is zero.
pub fn last_shared_entry(own: &JournalSummary, decision: &HistoryDecision) -> u64 {
    let is_in = |lineage: &[(u64, u64)]| lineage.iter().any(|it| it.0 == own.incarnation);
    // A directory that was restored or copied has no lineage, and is known only by its journal.
    let by_number = if is_in(&decision.lineage) {
        !is_in(&own.lineage)
    } else {
        own.incarnation == decision.parent
    };
    let common = own
        .lineage
        .iter()
        .rfind(|it| decision.lineage.contains(it))
        .map(|it| it.0);
    let Some(common) = common.max(by_number.then_some(own.incarnation)) else {
        return 0;
    };
    let later = own
        .lineage
        .iter()
        .chain(&decision.lineage)
        .filter(|it| it.0 > common);
    later.map(|it| it.1).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn journal(incarnation: u64, end: u64, lineage: &[(u64, u64)]) -> JournalSummary {
        JournalSummary {
            incarnation,
            end,
            lineage: lineage.into(),
            ..JournalSummary::default()
        }
    }

    fn decide(testimonies: &[JournalSummary], log: u128) -> HistoryDecision {
        super::decide(testimonies, log, LogTime(0), 0)
    }

    #[test]
    fn halves_that_go_on_from_the_same_entry_at_the_same_time_share_nothing_after_it() {
        let half = |random| super::decide(&[journal(1, 50, &[(1, 0)])], 7, LogTime(0), random);
        let first = half(5);
        let second = half(6);
        assert_eq!(
            last_shared_entry(&journal(first.beginning().0, 55, &first.lineage), &second),
            50
        );
    }

    #[test]
    fn history_that_was_left_behind_never_beats_a_later_one() {
        let start = [journal(1, 50, &[(1, 0)]), JournalSummary::default()];
        let [earlier, later] = [(5_000_000_000, 9), (6_000_000_000, 1)].map(|(now, random)| {
            let decision = super::decide(&start, 7, LogTime(now), random);
            journal(decision.beginning().0, 60, &decision.lineage)
        });
        assert_eq!(
            decide(&[later.clone(), earlier], 7).parent,
            later.incarnation
        );
    }

    #[test]
    fn journal_that_was_served_alone_does_not_displace_others_that_were_too() {
        let stranger = |incarnation, end| JournalSummary {
            log: Some(7),
            is_stranger: true,
            ..journal(incarnation, end, &[])
        };
        assert_eq!(
            diverged_best_journal(&[stranger(1, 20), stranger(2, 11)]),
            Some(1)
        );
        assert_eq!(
            diverged_best_journal(&[stranger(1, 20), stranger(1, 10), JournalSummary::default()]),
            None
        );
    }

    #[test]
    fn later_incarnation_beats_a_longer_journal_whose_tail_is_then_not_shared() {
        let longer = journal(1, 90, &[(1, 0)]);
        let later = journal(2, 60, &[(1, 0), (2, 50)]);
        let decision = decide(
            &[longer.clone(), later.clone(), JournalSummary::default()],
            7,
        );
        assert_eq!(decision.lineage, [(1, 0), (2, 50), (3, 60)]);
        assert_eq!(
            [&longer, &later].map(|it| last_shared_entry(it, &decision)),
            [50, 60]
        );
    }

    #[test]
    fn incarnation_that_reached_only_an_absent_journal_is_cut_off_there() {
        let accepted = [(1, 0), (2, 50)];
        let decision = decide(&[journal(1, 40, &accepted), journal(1, 30, &accepted)], 7);
        assert_eq!(decision.lineage, [(1, 0), (3, 40)]);
        assert_eq!(last_shared_entry(&journal(2, 51, &accepted), &decision), 40);
        assert_eq!(
            last_shared_entry(&journal(3, 45, &decision.lineage), &decision),
            u64::MAX
        );
    }

    #[test]
    fn restored_journal_is_known_by_its_incarnation_and_an_unknown_one_shares_nothing() {
        let decision = decide(&[journal(5, 80, &[])], 7);
        assert_eq!(
            last_shared_entry(&journal(5, 70, &[(4, 10), (5, 60)]), &decision),
            80
        );
        assert_eq!(last_shared_entry(&journal(4, 70, &[(4, 10)]), &decision), 0);
        let decision = decide(&[journal(2, 60, &[(1, 0), (2, 50)])], 7);
        assert_eq!(last_shared_entry(&journal(1, 55, &[]), &decision), 50);
        assert_eq!(
            last_shared_entry(&journal(2, 55, &[(1, 0), (2, 45)]), &decision),
            45
        );
    }
}
