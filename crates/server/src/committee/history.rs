//! Chooses the journal that a committee's new region continues, and finds how much of each other
//! journal belongs to the same history. These are pure functions of the members' journal summaries.

use embarcadero_protocol::{IncarnationStart, LogTimestamp};
use embarcadero_storage::history::committee_messages::{
    ColdStartDecision, CommitteeConfig, MemberJournalSummary,
};
use embarcadero_storage::history::region_file::{MAX_HISTORY_LEN, incarnation_after};

/// The index of the journal with the latest incarnation, and among those the longest.
fn best_journal(summaries: &[MemberJournalSummary]) -> usize {
    (0..summaries.len())
        .max_by_key(|&index| {
            let summary = &summaries[index];
            (summary.incarnation, summary.end, !summary.is_from_outside)
        })
        .expect("the founder's own summary is among them")
}

fn has_incarnation(history: &[IncarnationStart], incarnation: u64) -> bool {
    history.iter().any(|start| start.incarnation == incarnation)
}

/// The index of the best journal, if that journal has diverged outside the committee and would
/// displace another. Only an operator can choose between two such journals.
pub fn diverged_best_journal(summaries: &[MemberJournalSummary]) -> Option<usize> {
    let index = best_journal(summaries);
    let best = &summaries[index];
    let mut with_entries = summaries.iter().filter(|other| other.log.is_some());
    let is_known_to_a_member = with_entries
        .clone()
        .any(|other| !other.is_from_outside && has_incarnation(&other.history, best.incarnation));
    let displaces_another =
        with_entries.any(|other| !other.is_from_outside || other.incarnation != best.incarnation);
    (best.is_from_outside && !is_known_to_a_member && displaces_another).then_some(index)
}

/// The names of the members that have joined with an empty directory, if a durable entry may have
/// been only in their journals and in the journals that the operator has given up. `summaries` is
/// indexed by member slot, and has `None` for a member that has not joined.
pub fn blank_members_to_await<'a>(
    summaries: &[Option<MemberJournalSummary>],
    config: &'a CommitteeConfig,
) -> Vec<&'a str> {
    let was_member = |slot: usize| {
        summaries
            .iter()
            .flatten()
            .flat_map(|summary| &summary.earlier_members)
            .any(|name| name == config.name(slot))
    };
    let given_up = config.without.iter().filter(|&&slot| was_member(slot));
    let mut blank = Vec::new();
    for (slot, summary) in summaries.iter().enumerate() {
        let is_blank = summary.as_ref().is_some_and(|summary| summary.is_blank);
        if is_blank && was_member(slot) && !config.without.contains(&slot) {
            blank.push(config.name(slot));
        }
    }
    if blank.len() + given_up.count() >= config.copies {
        blank
    } else {
        Vec::new()
    }
}

/// Begins a new incarnation at the end of the best journal. Every journal must be of the log `log`,
/// or empty.
pub fn decide(
    summaries: &[MemberJournalSummary],
    log: u128,
    now: LogTimestamp,
    random: u64,
) -> ColdStartDecision {
    let best = &summaries[best_journal(summaries)];
    // An incarnation that members have accepted keeps its number, even if it reached no journal.
    let highest_used = summaries
        .iter()
        .filter_map(|summary| summary.history.last())
        .map(|start| start.incarnation)
        .fold(best.incarnation, u64::max);
    let reached = best
        .history
        .partition_point(|start| start.incarnation <= best.incarnation);
    let mut history = best.history[reached.saturating_sub(MAX_HISTORY_LEN - 1)..reached].to_vec();
    history.push(IncarnationStart {
        incarnation: incarnation_after(highest_used, now, random),
        base: best.end,
    });
    ColdStartDecision {
        log,
        history,
        parent: best.incarnation,
        time: best.time,
    }
}

/// The last entry that the journal `own` can share with the decided history. The journal may end
/// before that entry. In doubt, the result is zero.
pub fn last_shared_entry(own: &MemberJournalSummary, decision: &ColdStartDecision) -> u64 {
    // A restored or copied directory has no history, so only its journal's incarnation places it.
    let is_placed_by_incarnation = if has_incarnation(&decision.history, own.incarnation) {
        !has_incarnation(&own.history, own.incarnation)
    } else {
        own.incarnation == decision.parent
    };
    let last_in_both = own
        .history
        .iter()
        .rfind(|start| decision.history.contains(start))
        .map(|start| start.incarnation);
    let Some(common) = last_in_both.max(is_placed_by_incarnation.then_some(own.incarnation)) else {
        return 0;
    };
    own.history
        .iter()
        .chain(&decision.history)
        .filter(|start| start.incarnation > common)
        .map(|start| start.base)
        .min()
        .unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn journal(incarnation: u64, end: u64, history: &[(u64, u64)]) -> MemberJournalSummary {
        MemberJournalSummary {
            incarnation,
            end,
            history: history.iter().map(|&pair| pair.into()).collect(),
            ..MemberJournalSummary::default()
        }
    }

    fn pairs(decision: &ColdStartDecision) -> Vec<(u64, u64)> {
        decision.history.iter().map(|&start| start.into()).collect()
    }

    /// A journal that has followed a decision up to the entry `end`.
    fn journal_after(decision: &ColdStartDecision, end: u64) -> MemberJournalSummary {
        journal(
            decision.new_incarnation().incarnation,
            end,
            &pairs(decision),
        )
    }

    fn decide(summaries: &[MemberJournalSummary], log: u128) -> ColdStartDecision {
        super::decide(summaries, log, LogTimestamp(0), 0)
    }

    #[test]
    fn halves_that_continue_from_the_same_entry_at_the_same_time_share_nothing_after_it() {
        let half = |random| super::decide(&[journal(1, 50, &[(1, 0)])], 7, LogTimestamp(0), random);
        let first = half(5);
        let second = half(6);
        assert_eq!(last_shared_entry(&journal_after(&first, 55), &second), 50);
    }

    #[test]
    fn history_that_was_left_behind_never_beats_a_later_one() {
        let start = [journal(1, 50, &[(1, 0)]), MemberJournalSummary::default()];
        let earlier = journal_after(
            &super::decide(&start, 7, LogTimestamp(5_000_000_000), 9),
            60,
        );
        let later = journal_after(
            &super::decide(&start, 7, LogTimestamp(6_000_000_000), 1),
            60,
        );
        assert_eq!(
            decide(&[later.clone(), earlier], 7).parent,
            later.incarnation
        );
    }

    #[test]
    fn journal_that_was_served_alone_does_not_displace_others_that_were_too() {
        let outside = |incarnation, end| MemberJournalSummary {
            log: Some(7),
            is_from_outside: true,
            ..journal(incarnation, end, &[])
        };
        assert_eq!(
            diverged_best_journal(&[outside(1, 20), outside(2, 11)]),
            Some(1)
        );
        assert_eq!(
            diverged_best_journal(&[
                outside(1, 20),
                outside(1, 10),
                MemberJournalSummary::default()
            ]),
            None
        );
    }

    #[test]
    fn later_incarnation_beats_a_longer_journal_whose_tail_is_then_not_shared() {
        let longer = journal(1, 90, &[(1, 0)]);
        let later = journal(2, 60, &[(1, 0), (2, 50)]);
        let decision = decide(
            &[
                longer.clone(),
                later.clone(),
                MemberJournalSummary::default(),
            ],
            7,
        );
        assert_eq!(pairs(&decision), [(1, 0), (2, 50), (3, 60)]);
        assert_eq!(
            [&longer, &later].map(|summary| last_shared_entry(summary, &decision)),
            [50, 60]
        );
    }

    #[test]
    fn incarnation_that_reached_only_an_absent_journal_is_cut_off_there() {
        let accepted = [(1, 0), (2, 50)];
        let decision = decide(&[journal(1, 40, &accepted), journal(1, 30, &accepted)], 7);
        assert_eq!(pairs(&decision), [(1, 0), (3, 40)]);
        assert_eq!(last_shared_entry(&journal(2, 51, &accepted), &decision), 40);
        assert_eq!(
            last_shared_entry(&journal(3, 45, &pairs(&decision)), &decision),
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
