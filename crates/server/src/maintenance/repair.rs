//! The explicit way on from damage. What cannot be read is given up and keeps its numbers: an entry
//! that has lost its payload becomes void, and a hole stands for entries that are gone. All else is
//! kept, and each file that is replaced is set aside.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use embarcadero_protocol::{
    BatchHeader, Counter, Entry, EntryWords, Error, LogTime, RegionIdentity, Result,
    StreamChangeKind,
};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::{RegionFile, incarnation_after};
use embarcadero_storage::index::IndexManifest;
use embarcadero_storage::journal::integrity_scan::IntegrityEvent;
use embarcadero_storage::journal::{
    Directory, DirectoryLock, Disk, Journal, JournalTail, LogPosition, Manifest, SegmentHeader,
    segment_name, write_failed,
};
use embarcadero_storage::snapshot::KeyFile;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::segment_rewriter::SegmentRewriter;
use crate::region_lifecycle;

const STALE_HANDLES: &str = "the streams that programs have looked up: those programs get UNKNOWN_STREAM until they look the streams up again";
const LEFT_REGION: &str = "any region that a crash has left, with its entries that are not on disk";
const TOKENS_SUSPENDED: &str = "older tokens are suspended unless a snapshot shows that they were not revoked: see `token list`, and `token resume` those that are valid";
const MEMBERS_SUSPENDED: &str = "older members are suspended unless a snapshot shows that they were not revoked: see `stream suspended`, and `stream grant` those that are valid";

/// A plan, with the lock that keeps it true.
pub struct RepairPlan {
    /// What is wrong.
    pub damage: Vec<Error>,
    /// What it would give up, for people to read.
    pub losses: Vec<String>,
    disk: Arc<dyn Disk>,
    journal: Journal,
    vouched: u64,
    /// The segments to write anew, and the other files to set aside.
    segments: BTreeSet<u64>,
    files: Vec<&'static str>,
    /// Keys that are lost, and whose files are written anew without them.
    shelves: Vec<KeyFile>,
    /// Where the first segment will start, where the last one's entries end, and where it will end.
    start: LogPosition,
    readable: LogPosition,
    end: LogPosition,
    /// Whether any entry is given up whole, and whether the last thing that was found is a flaw.
    has_hole: bool,
    ends_in_flaw: bool,
    /// Whether streams are given up with the snapshots, so that new streams may get their numbers.
    loses_streams: bool,
    _lock: DirectoryLock,
}

fn describe(from: LogPosition, to: LogPosition) -> String {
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

fn describe_void(words: &EntryWords, from: LogPosition, to: LogPosition) -> String {
    match Entry::decode(*words).map(|(entry, _)| entry) {
        Some(Entry::Metadata { .. }) => {
            format!(
                "one change to a cursor or a token (entry {}). A cursor may be back as it was, and {TOKENS_SUSPENDED}",
                to.seq
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind.creates() => {
            format!(
                "the name of a stream (entry {}), which may become \"lost-{}\"",
                to.seq, change.stream.0
            )
        }
        Some(Entry::StreamChanged(change)) if change.kind == StreamChangeKind::Revoke => {
            format!(
                "one revocation (entry {}). In its stream, {MEMBERS_SUSPENDED}",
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
                id => format!(" of the stream in row {} of `stream list`", id + 1),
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
        _ => format!("the bytes of {}", describe(from, to)),
    }
}

/// Where a region's log ends. Its counter says how many records there have been, or if an earlier
/// release has left it, its last batch.
fn end_of(region: &Region, known: LogPosition) -> LogPosition {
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
        end.time = end.time.max(LogTime(words[0][7]));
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
    /// Reads the whole journal, and changes nothing. A member's directory is repaired only `without` its
    /// fellows, whose journals it would no longer equal.
    pub fn new(dir: &Path, without: &[String]) -> Result<Self> {
        let directory = Directory::open(dir).map_err(Error::file("open", dir))?;
        let model = Manifest::segments_in(&directory)?
            .first()
            .map(|&number| segment_name(number));
        // Taking the lock creates a file, which a directory that is no log's must not get.
        if model.is_none() && !directory.short_path(Manifest::FILE).exists() {
            return Err(super::no_journal(&directory));
        }
        let directory = directory.with_permissions_of(model.as_deref().unwrap_or(Manifest::FILE));
        let (lock, disk): (_, Arc<dyn Disk>) = (directory.lock()?, Arc::new(directory));
        let locator = RegionFile::read(&*disk).ok().flatten();
        let region = locator.as_ref().and_then(|it| it.open_region().ok()?);
        if let Some(region) =
            region.filter(|it| it.member().is_some() && !region_lifecycle::is_disposable(it))
        {
            return Err(region_lifecycle::committee_region_in_use(&region)
                .with_help(region_lifecycle::RECOPY_HELP));
        }
        let mut flaws = Vec::new();
        let mut files = Vec::new();
        let journal = match super::damage(super::open(&disk))? {
            Ok(journal) => journal,
            Err(flaw) => {
                let manifest = Manifest::reconstruct(&*disk)?.ok_or_else(|| flaw.clone())?;
                flaws = vec![flaw];
                files = vec![Manifest::FILE];
                let reached = super::landmarks(&Journal::with_manifest(&disk, manifest))
                    .into_iter()
                    .map(|it| it.0);
                Journal::with_manifest(
                    &disk,
                    Manifest {
                        last_segment: reached.fold(manifest.last_segment, u64::max),
                        ..manifest
                    },
                )
            }
        };
        let region = super::region_of(&journal);
        let vouched = super::vouched(
            &journal,
            region.as_ref().map_or(0, |it| it.active_slot().durable()),
        )?;
        let (losses, segments, start, readable, end, has_hole, ends_in_flaw) = Default::default();
        let mut repair = Self {
            damage: flaws,
            losses,
            disk,
            journal,
            vouched,
            segments,
            files,
            shelves: Vec::new(),
            start,
            readable,
            end,
            has_hole,
            ends_in_flaw,
            loses_streams: false,
            _lock: lock,
        };
        let starts = repair.plan_segments()?;
        repair.plan_end(region.as_ref());
        repair.plan_snapshots(&starts)?;
        if let Err(flaw) = super::damage(RegionFile::read(&*repair.disk))? {
            repair.damage.push(flaw);
            repair.files.push(RegionFile::FILE);
            repair.losses.push(LEFT_REGION.into());
        }
        let damaged = locator.as_ref().filter(|_| repair.is_needed());
        region_lifecycle::require_members_accounted_for(damaged, without, &[]).map_err(
            |error| {
                error.with_help(format!(
                    "{}; if none has, name them all in --without",
                    region_lifecycle::RECOPY_HELP
                ))
            },
        )?;
        Ok(repair)
    }

    /// Returns where each segment will start.
    fn plan_segments(&mut self) -> Result<Vec<(u64, Option<LogPosition>)>> {
        let mut starts = Vec::new();
        let mut first = None;
        let mut number = 0;
        let journal = self.journal.clone();
        self.readable = journal.survey(self.vouched, &super::landmarks(&journal), |finding| {
            self.ends_in_flaw = match finding {
                IntegrityEvent::TornTail(_) => self.ends_in_flaw,
                _ => matches!(finding, IntegrityEvent::Damage(_)),
            };
            match finding {
                IntegrityEvent::SegmentStart(next, start) => {
                    number = next;
                    first = first.or(start);
                    starts.push((number, start));
                }
                IntegrityEvent::Entry(words, point, payload) => {
                    let (entries, records) = Entry::extent(words);
                    let before = LogPosition {
                        seq: point.seq - entries,
                        records: point.records - records,
                        ..point
                    };
                    first.get_or_insert(before);
                    self.losses.extend(
                        payload
                            .is_none()
                            .then(|| describe_void(words, before, point)),
                    );
                }
                IntegrityEvent::Damage(flaw) => {
                    self.damage.push(flaw);
                    self.segments.insert(number);
                }
                IntegrityEvent::LostEntries(from, to) => {
                    self.has_hole = true;
                    self.losses.push(describe(from, to));
                    self.segments.insert(number);
                }
                // With the manifest gone, nothing says that it was not acknowledged.
                IntegrityEvent::TornTail(_) if self.files.contains(&Manifest::FILE) => {
                    _ = self.segments.insert(number)
                }
                IntegrityEvent::TornTail(_) => {}
            }
            Ok(())
        })?;
        self.start = first.unwrap_or(journal.manifest.durable);
        if starts[0].1.is_none() {
            self.losses.push(format!(
                "whatever retention has kept before entry {}",
                self.start.seq + 1
            ));
            self.readable = if first.is_some() {
                self.readable
            } else {
                self.start
            };
        }
        Ok(starts)
    }

    /// A hole at the end takes every number that is known to have been given out. After any hole the
    /// region is given up, since its clients may rely on what was in that.
    fn plan_end(&mut self, region: Option<&Region>) {
        let Manifest {
            last_segment: last,
            durable,
            is_closed,
            ..
        } = self.journal.manifest;
        let is_unbounded = region.is_none() && self.files.contains(&Manifest::FILE);
        let may_be_short = self.readable.seq < self.vouched || self.ends_in_flaw || is_unbounded;
        self.end = self.readable;
        self.has_hole = self.has_hole || may_be_short;
        if !self.has_hole {
            return;
        }
        let known = if durable.seq > self.readable.seq {
            durable
        } else {
            self.readable
        };
        let known = region.map_or(known, |region| end_of(region, known));
        if known.seq.max(self.vouched) > self.readable.seq {
            self.end = LogPosition {
                seq: known.seq.max(self.vouched),
                ..known
            };
            self.segments.insert(last);
            self.losses
                .push(describe(self.readable, self.end) + ", at the end of the log");
        }
        if may_be_short && region.is_none() && !is_closed {
            self.losses.push(format!(
                "any records after {}: nothing says whether there were more, and THEIR NUMBERS WILL BE GIVEN OUT AGAIN",
                self.end.records
            ));
            // A revocation may be among them, and only a hole makes the server suspend what is in doubt.
            self.end.seq = self.end.seq.max(self.readable.seq + 1);
            self.segments.insert(last);
        }
        self.losses.push("the sessions of any publishers that still wait for a server, and any checkpoints and cursor changes in those entries".into());
        self.losses.push(format!(
            "any changes to tokens in those entries, so {TOKENS_SUSPENDED}"
        ));
        if self.journal.manifest.has_streams {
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

    fn plan_snapshots(&mut self, starts: &[(u64, Option<LogPosition>)]) -> Result<()> {
        let mut is_rebuildable = self.journal.manifest.first_segment == 1;
        for name in snapshot::FILES {
            let fits = |it: &Snapshot| {
                it.header.log_id == self.journal.manifest.log_id
                    && starts.contains(&(it.header.segment, Some(it.header.position)))
            };
            match super::damage(Snapshot::read(&*self.disk, name))? {
                Ok(None) => {}
                Ok(Some(copy)) if fits(&copy) => {
                    is_rebuildable = true;
                    copy.key_files
                        .into_iter()
                        .try_for_each(|shelf| self.plan_shelf(shelf))?;
                }
                unusable => {
                    self.damage.extend(unusable.err());
                    self.files.push(name);
                }
            }
        }
        if !is_rebuildable {
            self.damage.push(snapshot::no_usable_snapshot(&*self.disk));
            self.files.extend(snapshot::FILES);
            self.losses.push(format!(
                "the sessions, checkpoints, cursors, tokens, keys, and streams' names and members from before entry {}",
                self.start.seq + 1
            ));
            self.loses_streams = self.journal.manifest.has_streams;
            if self.loses_streams && !self.has_hole {
                self.losses
                    .extend([STALE_HANDLES.into(), LEFT_REGION.into()]);
            }
        }
        Ok(())
    }

    /// While the journal has all of its entries, the next start rebuilds a shelf.
    fn plan_shelf(&mut self, shelf: KeyFile) -> Result<()> {
        if self.journal.manifest.first_segment > 1
            && !self.shelves.contains(&shelf)
            && let Err(flaw) = super::damage(shelf.read(&*self.disk))?
        {
            self.damage.push(flaw);
            self.shelves.push(shelf);
            self.losses.push(format!(
                "the idempotency keys of entries {} to {}, so that a retry appends again",
                shelf.first, shelf.last
            ));
        }
        Ok(())
    }

    /// Whether there is anything to do.
    pub fn is_needed(&self) -> bool {
        !(self.segments.is_empty() && self.files.is_empty() && self.shelves.is_empty())
    }

    /// Does it, and returns the directory that has the damaged files. If this is cut short, it can
    /// be planned and done again.
    pub fn apply(self) -> Result<PathBuf> {
        let disk = &*self.disk;
        let manifest = self.journal.manifest;
        self.write_drafts()?;
        let aside = (1..)
            .map(|it| disk.path(&format!("damaged.{it}")))
            .find(|it| !it.exists())
            .expect("there is no end to them");
        let keeper = Directory::create(&aside, 0o600)?;
        let segments: Vec<_> = self.segments.iter().copied().map(segment_name).collect();
        let shelves: Vec<_> = self.shelves.iter().flat_map(KeyFile::names).collect();
        for name in segments
            .iter()
            .chain(&shelves)
            .map(String::as_str)
            .chain(self.files.iter().copied())
        {
            let from = disk.path(name);
            let to = aside.join(name);
            if from.exists() && !to.exists() {
                let copy = |_| fs::copy(&from, &to).and_then(|_| fs::File::open(&to)?.sync_all());
                fs::hard_link(&from, &to)
                    .or_else(copy)
                    .map_err(write_failed(&to))?;
            }
        }
        <dyn Disk>::sync_names(&keeper)?;

        // The files that were set aside are links, which must not be written through.
        shelves
            .iter()
            .map(String::as_str)
            .chain([IndexManifest::FILE])
            .try_for_each(|name| disk.discard(name))?;
        self.shelves
            .iter()
            .try_for_each(|shelf| shelf.write(disk, &[]))?;

        // First, since the region may be all else that knows where the log ended.
        if !self.segments.contains(&manifest.last_segment) {
            let mut tail = JournalTail::read(&self.journal, 0)?;
            if tail.end.seq < self.readable.seq {
                return Err(Error::file("repair", disk.location())(
                    "the journal's end has changed since it was read",
                )
                .with_help("run the repair again"));
            }
            tail.make_durable(disk)?;
        }
        // A repaired journal is no longer a member's.
        let manifest = Manifest {
            committee_durable: None,
            ..manifest
        };
        Manifest {
            durable: self.end,
            ..manifest
        }
        .write(disk)?;
        if self.has_hole
            || self.loses_streams
            || !matches!(RegionFile::read(disk), Ok(Some(it)) if it.member.is_none())
        {
            self.give_up_region()?;
        }
        for name in &segments {
            fs::rename(disk.path(&draft_name(name)), disk.path(name))
                .map_err(write_failed(&disk.path(name)))?;
        }
        self.files
            .iter()
            .filter(|name| snapshot::FILES.contains(name))
            .try_for_each(|name| disk.discard(name))?;
        Manifest {
            durable: self.end,
            is_closed: manifest.is_closed || self.has_hole,
            ..manifest
        }
        .write(disk)?;
        disk.sync_names()?;
        let journal = super::open(&self.disk)?;
        if manifest.first_segment > 1
            && snapshot::FILES.iter().all(|name| !disk.path(name).exists())
        {
            Snapshot::empty(
                manifest.log_id,
                manifest.first_segment,
                journal.start_of(manifest.first_segment)?,
            )
            .write(disk)?;
        }
        Ok(aside)
    }

    fn write_drafts(&self) -> Result<()> {
        let mut draft: Option<SegmentRewriter> = None;
        self.journal.survey(
            self.vouched,
            &super::landmarks(&self.journal),
            |finding| match (finding, &mut draft) {
                (IntegrityEvent::SegmentStart(number, start), draft) => {
                    draft.take().map_or(Ok(()), SegmentRewriter::finish)?;
                    if self.segments.contains(&number) {
                        let header = SegmentHeader::new(
                            self.journal.manifest.log_id,
                            number,
                            start.unwrap_or(self.start),
                        )?;
                        *draft = Some(SegmentRewriter::begin(
                            &*self.disk,
                            &draft_name(&segment_name(number)),
                            header,
                        )?);
                    }
                    Ok(())
                }
                (IntegrityEvent::Entry(words, _, payload), Some(draft)) => {
                    draft.push(*words, payload)
                }
                (IntegrityEvent::LostEntries(from, to), Some(draft)) => draft.push_hole(from, to),
                _ => Ok(()),
            },
        )?;
        if let Some(draft) = draft.as_mut().filter(|_| self.end != self.readable) {
            draft.push_hole(self.readable, self.end)?;
        }
        draft.map_or(Ok(()), SegmentRewriter::finish)
    }

    /// Clients that are still attached find their region missing from the lineage, and trust nothing.
    fn give_up_region(&self) -> Result<()> {
        let before = RegionFile::read(&*self.disk).ok().flatten();
        before
            .as_ref()
            .map_or(Ok(()), region_lifecycle::remove_previous_region)?;
        // The last incarnation's number may be gone with the rest. One is left out, so that none leads to this.
        let last = before.map_or(0, |it| it.identity().incarnation);
        let incarnation = incarnation_after(
            last,
            SystemTime::now().into(),
            region_lifecycle::random_id()? as u64,
        ) + 1;
        let identity = RegionIdentity {
            log: self.journal.manifest.log_id,
            incarnation,
        };
        RegionFile::new(&*self.disk, identity, Some(0), None)?.write(&*self.disk)
    }
}

fn draft_name(segment: &str) -> String {
    format!("{segment}.repaired")
}
