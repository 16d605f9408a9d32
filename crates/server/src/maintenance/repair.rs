//! Repairs a damaged journal, on an operator's request.
//!
//! Entries that cannot be read are given up, and keep their numbers: an entry that has lost its
//! payload becomes void, and a hole stands for entries that are gone. A deletion, a trim or an
//! erasure among them is put back from the file of removals. Everything else is kept, and each file
//! that is replaced is set aside in a directory `damaged.N`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use embarcadero_protocol::{
    BatchHeader, Counter, Entry, EntryWords, Error, LogTimestamp, RegionIdentity, Result,
    StreamAdminChangeKind, StreamScope,
};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::{RegionLocatorFile, incarnation_after};
use embarcadero_storage::index::IndexManifest;
use embarcadero_storage::journal::integrity_scan::{
    self, IntegrityScanFinding, IntegrityScanHints,
};
use embarcadero_storage::journal::removal_file::{self, RemovalEntries};
use embarcadero_storage::journal::{
    CLEANER_FILE, Directory, DirectoryLock, Disk, JournalManifest, JournalTail, LogPosition,
    ReadOnlyJournal, SegmentHeader, SegmentRewriter, segment_name, write_failed,
};
use embarcadero_storage::keys::KeyFileMeta;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::inspect::{
    any_region, catch_damage, durable_seq_of, no_journal, open_journal, scan_hints,
    snapshot_positions, unshared_region,
};
use crate::region_lifecycle;

// Parts of the list of losses that an operator is shown.
const STALE_HANDLES: &str = "the streams that programs have looked up: those programs get UNKNOWN_STREAM until they look the streams up again";
const LEFT_REGION: &str = "any region that a crash has left, with its entries that are not on disk";
const TOKENS_SUSPENDED: &str = "older tokens are suspended unless a snapshot shows that they were not revoked: see `token list`, and `token resume` those that are valid";
const MEMBERS_SUSPENDED: &str = "older members are suspended unless a snapshot shows that they were not revoked: see `stream suspended`, and `stream grant` those that are valid";

/// What a repair would give up and change. The plan holds the directory's lock, so it stays true
/// until it is applied.
pub struct RepairPlan {
    /// The damage that was found.
    pub damage: Vec<Error>,
    /// What the repair would give up, for an operator to read.
    pub losses: Vec<String>,
    disk: Arc<dyn Disk>,
    journal: ReadOnlyJournal,
    hints: IntegrityScanHints,
    /// The removals that no snapshot may have.
    removals: RemovalEntries,
    segments_to_rewrite: BTreeSet<u64>,
    /// The damaged files other than segments and key files.
    files_to_replace: Vec<&'static str>,
    /// The key files that have no good copy. They are written again with no keys.
    lost_key_files: Vec<KeyFileMeta>,
    /// Where the first segment will start.
    start: LogPosition,
    /// The position after the last readable entry.
    readable_end: LogPosition,
    /// Where the repaired journal will end. A hole takes any numbers after `readable_end`.
    end: LogPosition,
    /// Whether any entry is given up whole.
    has_hole: bool,
    /// Whether the last thing that the scan found, apart from a torn tail, is damage.
    ends_in_damage: bool,
    /// Whether streams are given up with the snapshots, so that new streams may get their numbers.
    loses_streams: bool,
    _lock: DirectoryLock,
}

/// For each segment's number, the position at which it will start, if that is known.
type SegmentStarts = BTreeMap<u64, Option<LogPosition>>;

fn describe_range(from: LogPosition, to: LogPosition) -> String {
    let entries = if from.seq + 1 == to.seq {
        format!("entry {}", to.seq)
    } else {
        format!("entries {} to {}", from.seq + 1, to.seq)
    };
    match to.records - from.records {
        0 => format!("{entries}, with no records"),
        1 => format!("record {} ({entries})", to.records),
        _ => format!("records {} to {} ({entries})", from.records + 1, to.records),
    }
}

/// Says what is lost with the payload of the entry between these positions.
fn describe_void(words: &EntryWords, from: LogPosition, to: LogPosition) -> String {
    match Entry::decode(*words).map(|(entry, _)| entry) {
        Some(Entry::Metadata { .. }) => {
            format!(
                "one change to a cursor, a group or a token (entry {}). A cursor or a group may be back as it was, and {TOKENS_SUSPENDED}",
                to.seq
            )
        }
        Some(Entry::Acknowledged { .. }) => {
            format!(
                "some acknowledgements (entry {}), whose records a group may deliver again",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind.creates() => {
            format!(
                "the name of a stream (entry {}), which may become \"lost-{}\"",
                to.seq, change.stream.0
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind == StreamAdminChangeKind::Confine => {
            format!(
                "a tenant's prefix (entry {}), so {TOKENS_SUSPENDED}",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change))
            if change.kind == StreamAdminChangeKind::GrantReadOnly =>
        {
            format!(
                "one read-only grant (entry {}). In its stream, {MEMBERS_SUSPENDED}",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind == StreamAdminChangeKind::Revoke => {
            format!(
                "one revocation (entry {}). In its stream, {MEMBERS_SUSPENDED}",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind.removes() => {
            format!(
                "nothing of the removal in entry {}, which stays in effect",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind == StreamAdminChangeKind::Configure => {
            format!(
                "the settings of a stream (entry {}), which may keep its records for ever until they are set again",
                to.seq
            )
        }
        Some(Entry::StreamChanged(_)) => {
            format!("one grant (entry {}), which may be undone", to.seq)
        }
        Some(Entry::Opened { session, .. }) => {
            format!(
                "the name and first checkpoint of session {session} (entry {}), unless it has sent a batch",
                to.seq
            )
        }
        Some(Entry::Committed { batch, first }) => {
            let stream = match batch.stream().0 {
                0 => String::new(),
                id => format!(" of the stream with the id {id} in `stream list --json`"),
            };
            let key = if batch.has_any_flag(BatchHeader::KEY) {
                ", and perhaps its idempotency key"
            } else {
                ""
            };
            format!(
                "the bytes of {}{stream} (entry {}){key}",
                first.describe_range(batch.records()),
                to.seq
            )
        }
        _ => format!("the bytes of {}", describe_range(from, to)),
    }
}

/// Where the log in a region ends, given that it reaches `known` at least. The number of records is
/// the largest of `known`'s, the region's counter, and the last record of the region's last batch.
fn end_of_region(region: &Region, known: LogPosition) -> LogPosition {
    let goi = region.active_slot().goi();
    let mut words = [[0; 8]];
    let records = known
        .records
        .max(region.active_slot().total_counters()[Counter::LogRecords]);
    let mut end = LogPosition {
        seq: goi.head(),
        records,
        ..known
    };
    for position in (goi.oldest()..goi.head()).rev() {
        goi.copy(position, &mut words)
            .expect("no server is running");
        end.time = end.time.max(LogTimestamp(words[0][7]));
        if let Some((batch, first)) = Entry::decode_committed(&words[0]) {
            return LogPosition {
                records: records.max(first.last_of(batch.records()).0),
                ..end
            };
        }
    }
    end
}

impl RepairPlan {
    /// Reads the whole journal, and changes nothing. A member's directory is repaired only if
    /// `without` names all the other members, because its journal would no longer equal theirs.
    pub fn new(dir: &Path, without: &[String]) -> Result<Self> {
        let directory = open_directory(dir)?;
        let lock = directory.lock()?;
        let disk: Arc<dyn Disk> = Arc::new(directory);
        crate::region_lifecycle::refuse_cluster_member(&*disk)?;
        let region_file = RegionLocatorFile::read(&*disk).ok().flatten();
        if let Some(region) = any_region(&*disk)
            && region.member().is_some()
            && !region_lifecycle::is_disposable(&region)
        {
            return Err(region_lifecycle::committee_region_in_use(&region)
                .with_help(region_lifecycle::RECOPY_HELP));
        }

        let mut damage = Vec::new();
        let mut files_to_replace = Vec::new();
        let journal = match catch_damage(open_journal(&disk))? {
            Ok(journal) => journal,
            Err(error) => {
                let Some(manifest) = reconstruct_manifest(&*disk)? else {
                    return Err(error);
                };
                damage.push(error);
                files_to_replace.push(JournalManifest::FILE);
                ReadOnlyJournal::with_manifest(&disk, manifest)
            }
        };
        let region = unshared_region(&journal);
        let removals = catch_damage(removal_file::read(&*disk))?.unwrap_or_default();
        let last_removal = removals.keys().next_back().copied().unwrap_or(0);
        let mut plan = Self {
            damage,
            losses: Vec::new(),
            disk,
            hints: scan_hints(&journal, durable_seq_of(region.as_ref()).max(last_removal))?,
            removals,
            journal,
            segments_to_rewrite: BTreeSet::new(),
            files_to_replace,
            lost_key_files: Vec::new(),
            start: LogPosition::default(),
            readable_end: LogPosition::default(),
            end: LogPosition::default(),
            has_hole: false,
            ends_in_damage: false,
            loses_streams: false,
            _lock: lock,
        };
        let starts = plan.plan_segments()?;
        plan.plan_end(region.as_ref());
        plan.plan_snapshots(&starts)?;
        if let Err(error) = catch_damage(RegionLocatorFile::read(&*plan.disk))? {
            plan.damage.push(error);
            plan.files_to_replace.push(RegionLocatorFile::FILE);
            plan.losses.push(LEFT_REGION.into());
        }
        if plan.is_needed() {
            let help = format!(
                "{}; if none has, name them all in --without",
                region_lifecycle::RECOPY_HELP
            );
            region_lifecycle::require_members_accounted_for(region_file.as_ref(), without, &[])
                .map_err(|error| error.with_help(help))?;
        }
        Ok(plan)
    }

    /// Scans the segments, and notes which must be rewritten and what they have lost.
    fn plan_segments(&mut self) -> Result<SegmentStarts> {
        let is_manifest_lost = self.files_to_replace.contains(&JournalManifest::FILE);
        let mut starts = SegmentStarts::new();
        let mut first_known = None;
        let mut segment = 0;
        self.readable_end = integrity_scan::scan(&self.journal, &self.hints, |event| {
            if !matches!(event, IntegrityScanFinding::TornTail { .. }) {
                self.ends_in_damage = matches!(event, IntegrityScanFinding::Damage(_));
            }
            match event {
                IntegrityScanFinding::SegmentStart { number, start, .. } => {
                    segment = number;
                    first_known = first_known.or(start);
                    starts.insert(number, start);
                }
                IntegrityScanFinding::Entry {
                    words,
                    end,
                    payload,
                } => {
                    let (entries, records) = Entry::extent(words);
                    let before = LogPosition {
                        seq: end.seq - entries,
                        records: end.records - records,
                        time: end.time,
                    };
                    first_known.get_or_insert(before);
                    if payload.is_none() {
                        self.losses.push(describe_void(words, before, end));
                    }
                }
                IntegrityScanFinding::Damage(error) => {
                    self.damage.push(error);
                    self.segments_to_rewrite.insert(segment);
                }
                IntegrityScanFinding::LostEntries { from, to } => {
                    self.has_hole = true;
                    self.losses.push(describe_range(from, to));
                    self.segments_to_rewrite.insert(segment);
                }
                IntegrityScanFinding::TornTail { .. } => {
                    // Without the manifest, nothing shows that this write was never acknowledged.
                    if is_manifest_lost {
                        self.segments_to_rewrite.insert(segment);
                    }
                }
            }
            Ok(())
        })?;
        self.start = first_known.unwrap_or(self.journal.manifest.durable);
        if let Some((_, None)) = starts.first_key_value() {
            self.losses.push(format!(
                "whatever retention has kept before entry {}",
                self.start.seq + 1
            ));
            if first_known.is_none() {
                self.readable_end = self.start;
            }
        }
        Ok(starts)
    }

    /// A hole at the end takes every number that is known to have been given out. After any hole
    /// the region is given up, since its clients may rely on the entries in the hole.
    fn plan_end(&mut self, region: Option<&Region>) {
        let JournalManifest {
            last_segment: last,
            durable,
            is_closed,
            ..
        } = self.journal.manifest;
        let is_end_unknown =
            region.is_none() && self.files_to_replace.contains(&JournalManifest::FILE);
        let may_be_short = self.readable_end.seq < self.hints.known_synced
            || self.ends_in_damage
            || is_end_unknown;
        self.end = self.readable_end;
        self.has_hole |= may_be_short;
        if !self.has_hole {
            return;
        }
        let known = if durable.seq > self.readable_end.seq {
            durable
        } else {
            self.readable_end
        };
        let known = region.map_or(known, |region| end_of_region(region, known));
        if known.seq.max(self.hints.known_synced) > self.readable_end.seq {
            self.end = LogPosition {
                seq: known.seq.max(self.hints.known_synced),
                ..known
            };
            self.segments_to_rewrite.insert(last);
            self.losses
                .push(describe_range(self.readable_end, self.end) + ", at the end of the log");
        }
        if may_be_short && region.is_none() && !is_closed {
            self.losses.push(format!(
                "any records after {}: nothing says whether there were more, and THEIR NUMBERS WILL BE GIVEN OUT AGAIN",
                self.end.records
            ));
            // A revocation may be among those records, and only a hole makes the server suspend
            // the tokens and members that are in doubt.
            self.end.seq = self.end.seq.max(self.readable_end.seq + 1);
            self.segments_to_rewrite.insert(last);
        }
        self.losses.push("the sessions of any publishers that still wait for a server, and any checkpoints and cursor changes in those entries".into());
        self.losses.push(format!(
            "any changes to tokens in those entries, so {TOKENS_SUSPENDED}"
        ));
        if !self.journal.manifest.is_all_in(StreamScope::DEFAULT) {
            self.losses.push(
                "any streams, grants, revocations and keys in those entries. Their records are counted here across all \
                 streams, and each stream that has no later record skips that many numbers"
                    .into(),
            );
            self.losses.push(format!(
                "the certainty of who is a member, so {MEMBERS_SUSPENDED}"
            ));
            self.losses.push(STALE_HANDLES.into());
        }
    }

    fn plan_snapshots(&mut self, starts: &SegmentStarts) -> Result<()> {
        let manifest = self.journal.manifest;
        let fits = |copy: &Snapshot| {
            copy.header.log_id == manifest.log_id
                && starts.get(&copy.header.segment) == Some(&Some(copy.header.position))
        };
        let mut has_good_copy = false;
        for name in snapshot::FILES {
            match catch_damage(Snapshot::read(&*self.disk, name))? {
                Ok(None) => {}
                Ok(Some(copy)) if fits(&copy) => {
                    has_good_copy = true;
                    for key_file in copy.key_files.files {
                        self.plan_key_file(key_file, name)?;
                    }
                }
                Ok(Some(_)) => self.files_to_replace.push(name),
                Err(error) => {
                    self.damage.push(error);
                    self.files_to_replace.push(name);
                }
            }
        }
        if manifest.lacks_history() && !has_good_copy {
            self.damage.push(snapshot::no_usable_snapshot(&*self.disk));
            self.files_to_replace.extend(snapshot::FILES);
            self.losses.push(format!(
                "the sessions, checkpoints, cursors, tokens, keys, and streams' names and members from before entry {}",
                self.start.seq + 1
            ));
            self.loses_streams = !manifest.is_all_in(StreamScope::DEFAULT);
            if self.loses_streams && !self.has_hole {
                self.losses
                    .extend([STALE_HANDLES.into(), LEFT_REGION.into()]);
            }
        }
        Ok(())
    }

    /// While the journal has all of its entries, the next start rebuilds a lost key file, once the
    /// snapshot that lists the file is gone.
    fn plan_key_file(&mut self, key_file: KeyFileMeta, snapshot: &'static str) -> Result<()> {
        if self.lost_key_files.contains(&key_file) || self.files_to_replace.contains(&snapshot) {
            return Ok(());
        }
        let Err(error) = catch_damage(key_file.read(&*self.disk))? else {
            return Ok(());
        };
        self.damage.push(error);
        if self.journal.manifest.lacks_history() {
            self.lost_key_files.push(key_file);
            self.losses.push(format!(
                "the idempotency keys of entries {} to {}, so that a retry appends again",
                key_file.first, key_file.last
            ));
        } else {
            self.files_to_replace.push(snapshot);
        }
        Ok(())
    }

    /// Whether the plan changes anything.
    pub fn is_needed(&self) -> bool {
        !self.segments_to_rewrite.is_empty()
            || !self.files_to_replace.is_empty()
            || !self.lost_key_files.is_empty()
    }

    /// Repairs the journal, and returns the directory that has the damaged files. A repair that is
    /// interrupted can be planned and applied again.
    pub fn apply(self) -> Result<PathBuf> {
        let disk = &*self.disk;
        self.write_replacement_segments()?;
        let aside = self.set_damaged_files_aside()?;

        // The files that were set aside are hard links, so they must not be written in place.
        for name in self.lost_key_files.iter().flat_map(KeyFileMeta::names) {
            disk.discard(&name)?;
        }
        disk.discard(IndexManifest::FILE)?;
        disk.discard(CLEANER_FILE)?;
        for key_file in &self.lost_key_files {
            key_file.write_empty(disk)?;
        }

        // The manifest records the log's end before the region is given up, because the region may
        // be the only other witness of that end. A repaired journal is no longer a member's.
        let mut manifest = JournalManifest {
            durable: self.end,
            committee_durable: None,
            has_removals: self.journal.manifest.has_removals || !self.removals.is_empty(),
            ..self.journal.manifest
        };
        if !self.segments_to_rewrite.contains(&manifest.last_segment) {
            self.make_tail_durable()?;
        }
        manifest.write(disk)?;
        let can_keep_region = !self.has_hole
            && !self.loses_streams
            && matches!(RegionLocatorFile::read(disk), Ok(Some(file)) if file.member.is_none());
        if !can_keep_region {
            self.give_up_region()?;
        }

        for &number in &self.segments_to_rewrite {
            let path = disk.path(&segment_name(number));
            fs::rename(disk.path(&replacement_name(number)), &path).map_err(write_failed(&path))?;
        }
        for name in &self.files_to_replace {
            if snapshot::FILES.contains(name) {
                disk.discard(name)?;
            }
        }
        manifest.is_closed |= self.has_hole;
        manifest.write(disk)?;
        disk.sync_names()?;

        let journal = open_journal(&self.disk)?;
        let has_snapshot = snapshot::FILES.iter().any(|name| disk.path(name).exists());
        if manifest.lacks_history() && !has_snapshot {
            let start = journal.start_of(manifest.first_segment)?;
            Snapshot::empty(manifest.log_id, manifest.first_segment, start).write(disk)?;
        }
        Ok(aside)
    }

    /// Scans the journal again, and writes each damaged segment's replacement beside it.
    fn write_replacement_segments(&self) -> Result<()> {
        let disk = &*self.disk;
        let manifest = self.journal.manifest;
        let mut rewriter: Option<SegmentRewriter> = None;
        integrity_scan::scan(&self.journal, &self.hints, |event| {
            if let IntegrityScanFinding::SegmentStart {
                number,
                last_number,
                is_cleaned,
                start,
            } = event
            {
                if let Some(mut previous) = rewriter.take() {
                    previous.finish(disk)?;
                }
                if self.segments_to_rewrite.contains(&number) {
                    let header = SegmentHeader {
                        last_number,
                        generation: if is_cleaned {
                            manifest.last_generation.max(1)
                        } else {
                            0
                        },
                        ..SegmentHeader::new(manifest.log_id, number, start.unwrap_or(self.start))?
                    };
                    rewriter = Some(SegmentRewriter::begin(
                        disk,
                        &replacement_name(number),
                        header,
                    )?);
                }
            }
            let Some(rewriter) = &mut rewriter else {
                return Ok(());
            };
            match event {
                IntegrityScanFinding::Entry { words, payload, .. } => {
                    rewriter.push(*words, payload);
                    if !Entry::is_continued(words) {
                        rewriter.allow_frame_end(disk)?;
                    }
                }
                IntegrityScanFinding::LostEntries { from, to } => {
                    self.replace_lost_entries(rewriter, from, to)
                }
                _ => {}
            }
            Ok(())
        })?;
        if let Some(mut last) = rewriter {
            if self.end != self.readable_end {
                self.replace_lost_entries(&mut last, self.readable_end, self.end);
            }
            last.finish(disk)?;
        }
        Ok(())
    }

    /// Writes the removals that were between these positions, and holes for the other entries. The
    /// first hole takes all the records.
    fn replace_lost_entries(
        &self,
        rewriter: &mut SegmentRewriter,
        mut from: LogPosition,
        to: LogPosition,
    ) {
        for (&seq, words) in self
            .removals
            .range(from.seq + 1..)
            .take_while(|it| *it.0 <= to.seq)
        {
            let mut words = *words;
            // The entry after these needs the time that the last of them had.
            words[7] = to.time.0;
            if seq > from.seq + 1 {
                let before = LogPosition { seq: seq - 1, ..to };
                rewriter.push_hole(from, before);
                from = before;
            }
            rewriter.push(words, None);
            from.advance(&words);
        }
        if from.seq < to.seq {
            rewriter.push_hole(from, to);
        }
    }

    /// Links or copies every file that will be replaced into a new directory, and returns its path.
    fn set_damaged_files_aside(&self) -> Result<PathBuf> {
        let aside = (1..)
            .map(|number| self.disk.path(&format!("damaged.{number}")))
            .find(|path| !path.exists())
            .expect("some number is unused");
        let directory: &dyn Disk = &Directory::create(&aside, 0o600)?;
        let segments = self.segments_to_rewrite.iter().copied().map(segment_name);
        let key_files = self.lost_key_files.iter().flat_map(KeyFileMeta::names);
        let others = self.files_to_replace.iter().map(|&name| name.to_owned());
        for name in segments.chain(key_files).chain(others) {
            let from = self.disk.path(&name);
            let to = aside.join(&name);
            if from.exists() && !to.exists() && fs::hard_link(&from, &to).is_err() {
                fs::copy(&from, &to)
                    .and_then(|_| fs::File::open(&to)?.sync_all())
                    .map_err(write_failed(&to))?;
            }
        }
        directory.sync_names()?;
        Ok(aside)
    }

    fn make_tail_durable(&self) -> Result<()> {
        let mut tail = JournalTail::read(&self.journal, 0)?;
        if tail.end.seq < self.readable_end.seq {
            let why = "the journal's end has changed since it was read";
            return Err(
                Error::file("repair", self.disk.location())(why).with_help("run the repair again")
            );
        }
        tail.make_durable(&*self.disk)
    }

    /// Removes the region, and starts a new history. Clients that are still attached then find
    /// their incarnation missing from the history, and trust nothing that they have seen.
    fn give_up_region(&self) -> Result<()> {
        let mut last_incarnation = 0;
        if let Ok(Some(previous)) = RegionLocatorFile::read(&*self.disk) {
            region_lifecycle::remove_previous_region(&previous)?;
            last_incarnation = previous.identity().incarnation;
        }
        // The last incarnation's number may have been lost too. One number is skipped, so that no
        // earlier incarnation can pass for the direct predecessor of this one.
        let random = region_lifecycle::random_id()? as u64;
        let identity = RegionIdentity {
            log: self.journal.manifest.log_id,
            incarnation: incarnation_after(last_incarnation, SystemTime::now().into(), random) + 1,
        };
        RegionLocatorFile::new(&*self.disk, identity, Some(0), None)?.write(&*self.disk)
    }
}

/// Opens a log's directory, in which new files will get the owner and permissions of the old ones.
fn open_directory(dir: &Path) -> Result<Directory> {
    let directory = Directory::open(dir).map_err(Error::file("open", dir))?;
    let model = match JournalManifest::segments_in(&directory)?.first() {
        Some(&number) => segment_name(number),
        None if directory.short_path(JournalManifest::FILE).exists() => {
            JournalManifest::FILE.to_owned()
        }
        // Taking the lock would create a file, which a directory without a log must not get.
        None => return Err(no_journal(&directory)),
    };
    Ok(directory.with_permissions_of(&model))
}

/// A manifest for the segments that exist, and for any later segment that a snapshot names.
fn reconstruct_manifest(disk: &dyn Disk) -> Result<Option<JournalManifest>> {
    let Some(mut manifest) = JournalManifest::reconstruct(disk)? else {
        return Ok(None);
    };
    if let Some((&segment, _)) = snapshot_positions(disk, manifest.log_id).last_key_value() {
        manifest.last_segment = manifest.last_segment.max(segment);
    }
    Ok(Some(manifest))
}

/// The temporary name of a segment's replacement.
fn replacement_name(segment: u64) -> String {
    format!("{}.repaired", segment_name(segment))
}
