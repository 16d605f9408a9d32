//! The lasting state of the groups: which records of each stream are done, and how often the others
//! have failed. Leases are not part of it.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::RangeInclusive;

use embarcadero_protocol::StreamId;
use embarcadero_protocol::group::{GroupDefinition, GroupId, GroupProgress};
use serde::{Deserialize, Serialize};

/// A group, and what its workers have finished.
#[derive(Serialize, Deserialize)]
pub struct SavedGroup {
    pub definition: GroupDefinition,
    /// Every record of the group up to this entry is done.
    pub done_through_entry: u64,
    /// Ranges of records that neither overlap nor touch: from each stream and first record to the
    /// last record. A stream has one range more than it has gaps, however many records are done.
    done: BTreeMap<(StreamId, u64), u64>,
    /// Only for records that are not done.
    pub failures: BTreeMap<(StreamId, u64), u32>,
}

impl SavedGroup {
    /// The last record of the done range that has this record.
    pub fn done_through(&self, stream: StreamId, record: u64) -> Option<u64> {
        let (_, &last) = self
            .done
            .range((stream, 0)..=(stream, record))
            .next_back()?;
        (last >= record).then_some(last)
    }

    pub fn range_count(&self) -> usize {
        self.done.len()
    }

    /// The number of these records that are not done.
    pub fn count_undone(&self, stream: StreamId, records: RangeInclusive<u64>) -> u64 {
        let (first, last) = records.into_inner();
        let ranges = self.done.range((stream, 0)..=(stream, last));
        let done: u64 = ranges
            .map(|(&(_, start), &end)| (end.min(last) + 1).saturating_sub(start.max(first)))
            .sum();
        (last + 1).saturating_sub(first) - done
    }

    /// The parts of `records` that are not done, in order.
    fn undone_parts(
        &self,
        stream: StreamId,
        records: RangeInclusive<u64>,
    ) -> Vec<RangeInclusive<u64>> {
        let (first, last) = records.into_inner();
        let mut parts = Vec::new();
        let mut done_through = self
            .done_through(stream, first)
            .unwrap_or(first.saturating_sub(1));
        for (&(_, start), &end) in self.done.range((stream, first)..=(stream, last)) {
            if start.saturating_sub(1) > done_through {
                parts.push(done_through + 1..=start - 1);
            }
            done_through = end;
        }
        if done_through < last {
            parts.push(done_through + 1..=last);
        }
        parts
    }

    fn mark_done(&mut self, stream: StreamId, records: RangeInclusive<u64>) {
        let (mut first, mut last) = records.into_inner();
        while let Some((&failed, _)) = self.failures.range((stream, first)..=(stream, last)).next()
        {
            self.failures.remove(&failed);
        }
        let after = last.saturating_add(1);
        while let Some((&(_, start), &end)) =
            self.done.range((stream, 0)..=(stream, after)).next_back()
            && end.saturating_add(1) >= first
        {
            self.done.remove(&(stream, start));
            first = first.min(start);
            last = last.max(end);
        }
        self.done.insert((stream, first), last);
    }
}

/// Records that an entry has marked as done.
pub struct DoneRecords {
    pub entry: u64,
    pub group: GroupId,
    pub stream: StreamId,
    pub records: RangeInclusive<u64>,
    /// The parts of `records` that no earlier entry has marked. Only those depend on this entry.
    newly_done: Vec<RangeInclusive<u64>>,
}

/// All of a log's groups.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedGroups {
    pub by_id: BTreeMap<GroupId, SavedGroup>,
    pub ids_by_name: BTreeMap<String, GroupId>,
    last_id: u32,
    /// Set while a coordinator runs, which takes each of these once its entry is durable.
    #[serde(skip)]
    pub undurable: Option<VecDeque<DoneRecords>>,
}

impl SavedGroups {
    pub fn named(&self, name: &str) -> Option<(GroupId, &SavedGroup)> {
        let id = *self.ids_by_name.get(name)?;
        Some((id, &self.by_id[&id]))
    }

    /// Returns a test of whether one of a stream's records from `first` on is done, and will stay
    /// so through a crash.
    pub fn durably_done(&self, id: GroupId, stream: StreamId, first: u64) -> impl Fn(u64) -> bool {
        let group = self.by_id.get(&id);
        let undurable = self.undurable.iter().flatten();
        let in_doubt: Vec<_> = undurable
            .filter(|it| it.group == id && it.stream == stream)
            .flat_map(|it| &it.newly_done)
            .filter(|records| *records.end() >= first)
            .collect();
        move |record| {
            group.is_some_and(|group| group.done_through(stream, record).is_some())
                && !in_doubt.iter().any(|records| records.contains(&record))
        }
    }

    /// The id for a new group.
    pub fn next_id(&self) -> GroupId {
        GroupId(self.last_id + 1)
    }

    /// This does nothing if a call that had timed out has taken the name or the id meanwhile.
    pub(super) fn create(
        &mut self,
        id: GroupId,
        definition: GroupDefinition,
        start: GroupProgress,
    ) {
        if id.0 <= self.last_id || self.ids_by_name.contains_key(&definition.name) {
            return;
        }
        self.last_id = id.0;
        self.ids_by_name.insert(definition.name.clone(), id);
        let group = SavedGroup {
            definition,
            done_through_entry: 0,
            done: BTreeMap::new(),
            failures: BTreeMap::new(),
        };
        self.by_id.insert(id, group);
        // The start is never in doubt, since a crash that loses it loses the group too.
        let undurable = self.undurable.take();
        self.advance(id, start, 0);
        self.undurable = undurable;
    }

    pub(super) fn delete(&mut self, id: GroupId) {
        if let Some(group) = self.by_id.remove(&id) {
            self.ids_by_name.remove(&group.definition.name);
        }
    }

    pub(super) fn advance(&mut self, id: GroupId, progress: GroupProgress, entry: u64) {
        let Some(group) = self.by_id.get_mut(&id) else {
            return;
        };
        group.done_through_entry = group.done_through_entry.max(progress.done_through_entry);
        for (stream, record, failures) in progress.failures {
            if group.done_through(stream, record).is_none() {
                let known = group.failures.entry((stream, record)).or_default();
                *known = failures.max(*known);
            }
        }
        for (stream, records) in progress.done {
            self.mark_done(id, stream, records, entry);
        }
    }

    pub(super) fn mark_done(
        &mut self,
        id: GroupId,
        stream: StreamId,
        records: RangeInclusive<u64>,
        entry: u64,
    ) {
        let Some(group) = self.by_id.get_mut(&id).filter(|_| !records.is_empty()) else {
            return;
        };
        if let Some(undurable) = &mut self.undurable {
            undurable.push_back(DoneRecords {
                entry,
                group: id,
                stream,
                records: records.clone(),
                newly_done: group.undone_parts(stream, records.clone()),
            });
        }
        group.mark_done(stream, records);
    }

    /// The rows that [`drop_streams`](Self::drop_streams) must scan.
    pub(super) fn row_count(&self) -> usize {
        self.by_id.values().map(|group| group.done.len()).sum()
    }

    pub(super) fn drop_streams(&mut self, deleted: &HashSet<StreamId>) {
        for group in self.by_id.values_mut() {
            group
                .done
                .retain(|(stream, _), _| !deleted.contains(stream));
            group
                .failures
                .retain(|(stream, _), _| !deleted.contains(stream));
        }
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::group::GroupSettings;

    use super::*;

    fn definition(name: &str, stream: StreamId) -> GroupDefinition {
        GroupDefinition {
            name: name.into(),
            settings: GroupSettings::default(),
            streams: vec![stream],
            dead_letter: None,
            is_dead_letter_private: false,
        }
    }

    fn with_one_group(stream: StreamId) -> (SavedGroups, GroupId) {
        let mut groups = SavedGroups::default();
        let id = groups.next_id();
        groups.create(id, definition("jobs", stream), GroupProgress::default());
        (groups, id)
    }

    #[test]
    fn new_groups_start_counts_at_once_and_makes_no_earlier_acknowledgement_durable() {
        let stream = StreamId(1);
        let (mut groups, id) = with_one_group(stream);
        groups.undurable = Some(VecDeque::new());
        groups.mark_done(id, stream, 1..=1, 100);
        let start = GroupProgress {
            done: vec![(stream, 1..=4)],
            ..GroupProgress::default()
        };
        let later = groups.next_id();
        groups.create(later, definition("later", stream), start);
        assert!(groups.durably_done(later, stream, 1)(4));
        assert!(!groups.durably_done(id, stream, 1)(1));
        let entries: Vec<_> = groups
            .undurable
            .iter()
            .flatten()
            .map(|it| it.entry)
            .collect();
        assert_eq!(entries, [100]);
    }

    #[test]
    fn durable_acknowledgement_stays_durable_when_a_later_range_covers_it_again() {
        let stream = StreamId(1);
        let (mut groups, id) = with_one_group(stream);
        for records in [1..=2, 4..=4, 7..=9] {
            groups.mark_done(id, stream, records, 1);
        }
        groups.undurable = Some(VecDeque::new());
        groups.mark_done(id, stream, 2..=8, 2);
        groups.mark_done(id, stream, 1..=11, 3);
        let is_done = groups.durably_done(id, stream, 1);
        let done: Vec<_> = (1..=12).filter(|&record| is_done(record)).collect();
        assert_eq!(done, [1, 2, 4, 7, 8, 9]);
    }

    #[test]
    fn one_record_that_is_never_done_leaves_two_ranges() {
        let stream = StreamId(1);
        let (mut groups, id) = with_one_group(stream);
        // 37 and 1,000 have no common factor, so this is every record once, out of order.
        for record in (0..1000)
            .map(|step| step * 37 % 1000 + 1)
            .filter(|&it| it != 5)
        {
            groups.mark_done(id, stream, record..=record, 0);
        }
        let group = &groups.by_id[&id];
        assert_eq!(group.done.len(), 2);
        let through = [4, 5, 6].map(|record| group.done_through(stream, record));
        assert_eq!(through, [Some(4), None, Some(1000)]);
        assert_eq!(group.count_undone(stream, 3..=1010), 11);
        assert_eq!(group.count_undone(StreamId(2), 1..=10), 10);
    }
}
