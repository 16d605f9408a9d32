//! Checks every checksum and every ordering rule of a journal, whose server may be running.

use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{BatchHeader, Entry, EntryWords, Error, Result};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::index::{IndexFileReader, IndexManifest};
use embarcadero_storage::journal::integrity_scan::{self, IntegrityScanFinding};
use embarcadero_storage::journal::{
    Disk, IncarnationAndClockIndex, LogPosition, ReadOnlyJournal, damaged, segment_name,
};
use embarcadero_storage::progress;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::inspect::{catch_damage, durable_seq_of, open_journal, scan_hints, unshared_region};
use super::ordering_checker::OrderingChecker;
use super::stream_checker::StreamChecker;

/// The totals of what [`verify`] found in a journal.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct VerifyReport {
    pub segments: u64,
    /// The entries that were checked.
    pub entries: u64,
    /// The records in those entries.
    pub records: u64,
    /// The number of the last entry.
    pub last_global_seq: u64,
    /// Records that have a number and no bytes, because their publisher damaged them or a repair
    /// gave them up.
    pub void_records: u64,
    /// Records that have a number and no bytes, because the cleaner has removed them.
    pub removed_records: u64,
    /// Bytes at the end that were being written, and that the next start would cut off.
    pub torn_bytes: u64,
    /// The number of problems that were reported.
    pub problems: u64,
}

/// Checks the journal in a directory, and passes each problem to `on_problem`.
pub fn verify(disk: &Arc<dyn Disk>, mut on_problem: impl FnMut(Error)) -> Result<VerifyReport> {
    // The manifest is read again after the region, so that it lists every segment with an entry
    // that the region calls durable.
    let region_durable = durable_seq_of(unshared_region(&open_journal(disk)?).as_ref());
    let journal = open_journal(disk)?;
    let hints = scan_hints(&journal, region_durable)?;

    let mut verifier = JournalVerifier::new(&journal, hints.known_synced, &mut on_problem);
    let end = integrity_scan::scan(&journal, &hints, |event| {
        verifier.visit(event);
        Ok(())
    })?;
    verifier.totals.last_global_seq = end.seq;
    if end.seq < hints.known_synced {
        verifier.report_missing_entries(end.seq, hints.known_synced);
    }

    if let Err(damage) = catch_damage(RegionLocatorFile::read(&**disk))? {
        verifier.report(damage);
    }
    if let Err(damage) = catch_damage(IncarnationAndClockIndex::read(&**disk))? {
        verifier.report(damage);
    }
    // Files that are derived from the journal cannot be expected to fit a damaged one.
    if !verifier.has_found_damage {
        for problem in snapshot_problems(disk)? {
            verifier.report(problem);
        }
        if let Some(damage) = lasting_damage(|| check_key_files(&**disk))? {
            verifier.report(damage);
        }
        if let Some(damage) = lasting_damage(|| check_index(disk))? {
            let damage = damage.with_consequence("the next start rebuilds the index");
            verifier.report(damage.with_help("restart the server"));
        }
    }
    Ok(verifier.totals)
}

/// Applies the checkers to the events of an integrity scan, and counts what it sees.
struct JournalVerifier<'a> {
    disk: &'a dyn Disk,
    on_problem: &'a mut dyn FnMut(Error),
    totals: VerifyReport,
    ordering: OrderingChecker,
    streams: StreamChecker,
    /// The copies of the snapshot that fit the journal, each with its file's name.
    snapshots: Vec<(&'static str, Snapshot)>,
    /// The entry before the journal's first, and the last one expected, for progress reports.
    start_seq: u64,
    known_synced: u64,
    segment_path: PathBuf,
    /// The position after the last entry that was checked.
    position: LogPosition,
    /// The entries of a cleaned segment cannot be checked against each other.
    is_in_cleaned_segment: bool,
    has_found_damage: bool,
    /// Damage has been reported since the last entry, and explains any entries that are missing.
    is_after_damage: bool,
}

impl<'a> JournalVerifier<'a> {
    fn new(
        journal: &'a ReadOnlyJournal,
        known_synced: u64,
        on_problem: &'a mut dyn FnMut(Error),
    ) -> Self {
        let start = journal.start_of(journal.manifest.first_segment);
        let mut snapshots = Vec::new();
        for name in snapshot::FILES {
            if let Ok(Some(copy)) = Snapshot::read_matching(journal, name) {
                snapshots.push((name, copy));
            }
        }
        Self {
            disk: journal.disk(),
            on_problem,
            totals: VerifyReport::default(),
            ordering: OrderingChecker::default(),
            streams: StreamChecker::default(),
            snapshots,
            start_seq: start.map_or(0, |start| start.seq),
            known_synced,
            segment_path: journal.disk().location().to_owned(),
            position: LogPosition::default(),
            is_in_cleaned_segment: false,
            has_found_damage: false,
            is_after_damage: false,
        }
    }

    fn report(&mut self, problem: Error) {
        self.totals.problems += 1;
        (self.on_problem)(problem);
    }

    fn report_missing_entries(&mut self, last: u64, known_synced: u64) {
        if !self.is_after_damage {
            let path = &self.segment_path;
            self.report(damaged(format!(
                "{path:?} ends after entry {last}, and entries up to {known_synced} were on disk"
            )));
        }
    }

    fn visit(&mut self, event: IntegrityScanFinding) {
        match event {
            IntegrityScanFinding::SegmentStart {
                number, is_cleaned, ..
            } => {
                if std::mem::replace(&mut self.is_in_cleaned_segment, is_cleaned) || is_cleaned {
                    self.ordering.skip();
                    self.streams.skip(self.position.seq);
                }
                self.segment_path = self.disk.path(&segment_name(number));
                self.totals.segments += 1;
                if !self.has_found_damage {
                    self.check_snapshots_at(number);
                }
            }
            IntegrityScanFinding::Entry {
                words,
                end,
                payload,
            } => self.check_entry(words, end, payload),
            IntegrityScanFinding::Damage(damage) => {
                self.is_after_damage = true;
                self.has_found_damage = true;
                self.report(damage);
            }
            IntegrityScanFinding::LostEntries { from, to } => {
                self.report_missing_entries(from.seq, to.seq)
            }
            IntegrityScanFinding::TornTail { bytes } => self.totals.torn_bytes = bytes,
        }
    }

    /// Compares the snapshots that were taken at the start of this segment with the entries so far.
    fn check_snapshots_at(&mut self, segment: u64) {
        let mut problems = Vec::new();
        for (name, copy) in &self.snapshots {
            if copy.header.segment == segment
                && copy.header.position == self.position
                && let Err(why) = self.streams.compare(&copy.streams)
            {
                let path = self.disk.path(name);
                problems.push(Error::invalid(format!("{path:?} breaks a rule: {why}")));
            }
        }
        for problem in problems {
            self.report(problem);
        }
    }

    fn check_entry(&mut self, words: &EntryWords, end: LogPosition, payload: Option<&[u8]>) {
        let (entries, records) = Entry::extent(words);
        if self.position.seq + entries != end.seq {
            self.ordering.skip();
            self.streams.skip(end.seq - entries);
        }
        self.position = end;
        self.is_after_damage = false;
        self.totals.entries += entries;
        self.totals.records += records;
        let kept = kept_records(words, payload.unwrap_or_default()).unwrap_or(records);
        self.totals.removed_records += records - kept;
        if payload.is_some_and(<[u8]>::is_empty) {
            self.totals.void_records += kept;
        }

        let payload = payload.unwrap_or_default();
        if end.seq.is_multiple_of(1024) || payload.len() > 4096 {
            let done = end.seq.saturating_sub(self.start_seq);
            let total = self.known_synced.saturating_sub(self.start_seq);
            progress::report("verifying", "entries", done, total);
        }
        if let Err(why) = self.check_rules(words, end, payload) {
            let path = &self.segment_path;
            let seq = end.seq;
            self.report(Error::invalid(format!(
                "{path:?}: entry {seq} breaks a rule: {why}"
            )));
        }
    }

    fn check_rules(
        &mut self,
        words: &EntryWords,
        end: LogPosition,
        payload: &[u8],
    ) -> Result<(), String> {
        let (entry, _) = Entry::decode(*words).ok_or("it is of no known kind")?;
        if self.is_in_cleaned_segment {
            return self.streams.check_cleaned(&entry, payload);
        }
        // Both checkers must see every entry, even one that the first of them refuses.
        let ordering = self.ordering.check(&entry, end, payload);
        let streams = self.streams.check(&entry, end.seq, payload);
        ordering.and(streams)
    }
}

/// The records that the cleaner has left of an entry, or `None` if it has removed none.
fn kept_records(words: &EntryWords, payload: &[u8]) -> Option<u64> {
    match Entry::decode(*words)?.0 {
        Entry::Removed { .. } | Entry::Expired { .. } => Some(0),
        Entry::Committed { batch, .. } if batch.has_any_flag(BatchHeader::SPARSE) => {
            Some(StoredRecords::parse(&batch, payload)?.iter().count() as u64)
        }
        _ => None,
    }
}

fn snapshot_problems(disk: &Arc<dyn Disk>) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    let mut has_good_copy = false;
    for name in snapshot::FILES {
        let read = || Snapshot::read_matching(&open_journal(disk)?, name);
        // A running server may replace the snapshot after the manifest has been read.
        match catch_damage(read().or_else(|_| read()))? {
            Ok(copy) => has_good_copy |= copy.is_some(),
            Err(damage) => problems.push(damage),
        }
    }
    if !has_good_copy && open_journal(disk)?.manifest.lacks_history() {
        problems.push(snapshot::no_usable_snapshot(&**disk));
        return Ok(problems);
    }
    let add_remedy = |damage: Error| damage.with_consequence("the next start rebuilds it");
    Ok(problems.into_iter().map(add_remedy).collect())
}

/// The damage that a check finds three times in a row. A single failure proves nothing, because a
/// running server may remove a file that the check has just listed.
fn lasting_damage(check: impl Fn() -> Result<()>) -> Result<Option<Error>> {
    let outcome = check().or_else(|_| check()).or_else(|_| check());
    Ok(catch_damage(outcome)?.err())
}

fn check_key_files(disk: &dyn Disk) -> Result<()> {
    let copies = Snapshot::readable_copies(disk);
    let Some(newest) = copies.iter().max_by_key(|copy| copy.header.segment) else {
        return Ok(());
    };
    for key_file in &newest.key_files.files {
        if let Some((_, damage)) = key_file.read(disk)?.bad_copy {
            return Err(damage.with_consequence("the server mends it after its next start"));
        }
    }
    Ok(())
}

fn check_index(disk: &Arc<dyn Disk>) -> Result<()> {
    let index = IndexManifest::read(&open_journal(disk)?, u64::MAX)?.unwrap_or_default();
    // All files are opened first, because an open file outlives the merge that replaces it.
    let mut readers = Vec::new();
    for file in index.files {
        readers.push(IndexFileReader::open(&**disk, file)?);
    }
    for mut reader in readers {
        reader.check_rows(0..reader.info().rows)?;
    }
    Ok(())
}
