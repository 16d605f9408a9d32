//! Writes Raft entries to the journal with blocking calls, and finds them again after a crash.
//!
//! A Raft entry is stored as the frames of its proposal, and then a mark. An entry exists once its
//! mark does, so recovery cuts off the frames after the last mark.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{Entry, EntryWords, Error, Result, StreamId, crc32c};
use embarcadero_storage::journal::{
    Disk, DiskFile, JournalCatalog, JournalTail, JournalWriteBackend, JournalWriter,
    ReadOnlyJournal, damaged, journal_missing, write_failed,
};

use super::member_files::{MemberFiles, RaftEntryMark, StoredMemberState};
use crate::cluster::types::{EntryPayload, LogId, RaftEntry};

/// Has the index of the last Raft entry that has been synced. Without it, damage to the last write
/// would look like a torn write, and the member would silently forget what it has acknowledged.
/// Raising the index is not synced, so after a power cut it may be too low, but never too high.
pub const SYNCED_FILE: &str = "cluster.synced";

/// The Raft log of one member, open for writing.
pub struct RaftJournal {
    pub files: Arc<MemberFiles>,
    pub writer: JournalWriter,
    synced_file: Arc<dyn DiskFile>,
    /// The indexes of the last Raft entry that has been appended, that is being written, and that
    /// is on disk.
    appended: Option<u64>,
    writing: Option<u64>,
    synced: Option<u64>,
    has_admitted_streams: bool,
    has_admitted_removals: bool,
}

impl RaftJournal {
    /// Recovers the journal. Also returns the last entry of each leader in the Raft log. Fails with
    /// `DAMAGED` if an entry that was on disk is missing.
    pub fn open(
        disk: &Arc<dyn Disk>,
        state: StoredMemberState,
        backend: Box<dyn JournalWriteBackend>,
        segment_size: u64,
    ) -> Result<(Self, Vec<LogId>)> {
        let journal = ReadOnlyJournal::open(disk)?.ok_or_else(|| journal_missing(&**disk))?;
        journal.require_segments()?;
        let catalog = Arc::new(JournalCatalog::open(disk, journal.manifest.log_id)?);
        catalog.reopen(true)?;
        let mut tail = JournalTail::read(&catalog.journal(), state.applied.position.seq)?;
        tail.require_undamaged()?;
        tail.make_durable(&**disk)?;

        let applied = state.applied.clone();
        let mut term_ends = state.term_ends.clone();
        let files = Arc::new(MemberFiles::new(catalog.clone(), state));
        let mut cursor = files.mark_committed(&applied)?;
        let mut last = applied.log_id;
        while let Some(mark) = cursor.next_group(Some(tail.location()), |_, _| {})? {
            let log_id = RaftEntryMark::decode(&mark)?.log_id;
            if last.is_some_and(|last| last.index + 1 != log_id.index) {
                let why = format!("the journal in {:?} lacks Raft entries", disk.location());
                return Err(damaged(why));
            }
            term_ends.pop_if(|end| end.leader_id == log_id.leader_id);
            term_ends.push(log_id);
            last = Some(log_id);
        }
        let last = last.map(|id| id.index);
        if read_synced_index(&**disk)? > last {
            return Err(damaged(format!(
                "the journal in {:?} ends with entry {}, and more was on disk",
                disk.location(),
                cursor.position().seq
            )));
        }

        let mut writer = JournalWriter::resume(catalog, &tail, backend, segment_size)?;
        if cursor.location() < tail.location() {
            writer.truncate(cursor.location(), cursor.position())?;
        }
        let synced_file = disk.open(SYNCED_FILE, true);
        let journal = Self {
            files,
            writer,
            synced_file: synced_file.map_err(write_failed(&disk.path(SYNCED_FILE)))?,
            appended: last,
            writing: last,
            synced: last,
            has_admitted_streams: false,
            has_admitted_removals: false,
        };
        Ok((journal, term_ends))
    }

    /// The index of the last Raft entry that has been appended.
    pub fn appended(&self) -> Option<u64> {
        self.appended
    }

    /// The index of the last Raft entry that is on disk.
    pub fn synced(&self) -> Option<u64> {
        self.synced
    }

    /// Adds an entry to the next write. After `DISK_FULL` nothing has been added.
    pub fn append(&mut self, entry: &RaftEntry) -> Result<()> {
        if let EntryPayload::Normal(proposal) = &entry.payload {
            assert_eq!(
                proposal.start(),
                self.writer.end(),
                "Raft's log has no gaps"
            );
            let chunk = proposal.entries();
            if !self.has_admitted_streams
                && let Some(stream) = chunk.entries.iter().find_map(|&words| other_stream(words))
            {
                self.files.catalog.admit_stream(stream)?;
                self.has_admitted_streams = true;
            }
            if !self.has_admitted_removals && chunk.entries.iter().any(removes_or_configures) {
                self.files.catalog.admit_removals()?;
                self.has_admitted_removals = true;
            }
            chunk.append_to(&mut self.writer);
        }
        self.writer.append_mark(&RaftEntryMark::encode(entry));
        self.appended = Some(entry.log_id.index);
        Ok(())
    }

    /// Starts to write the entries that have been appended, unless a write is in progress, and
    /// waits about `wait`. Returns true if a write has been synced.
    pub fn write(&mut self, wait: Duration) -> Result<bool> {
        if self.writer.is_between_writes() {
            self.writing = self.appended;
        }
        self.writer.flush()?;
        if !self.writer.wait_for_sync(wait)? {
            return Ok(false);
        }
        self.synced = self.writing;
        // An index that stays too low only hides damage, which is no reason to stop.
        let _ = self.write_synced_index(self.synced);
        Ok(true)
    }

    /// Durably removes the entries after `index`. Every appended entry must be on disk.
    pub fn truncate_after(&mut self, index: Option<u64>) -> Result<()> {
        if index >= self.appended {
            return Ok(());
        }
        let path = self.files.catalog.journal().disk().path(SYNCED_FILE);
        self.write_synced_index(index)
            .map_err(write_failed(&path))?;
        self.synced_file
            .sync()
            .map_err(Error::file("sync", &path))?;
        let cursor = self.files.cursor_after(index)?;
        self.writer.truncate(cursor.location(), cursor.position())?;
        self.appended = index;
        self.synced = index;
        Ok(())
    }

    /// The file has the number of synced Raft entries in 8 bytes, and their CRC32C.
    fn write_synced_index(&self, index: Option<u64>) -> std::io::Result<()> {
        let count = index.map_or(0, |index| index + 1).to_le_bytes();
        let bytes = [&count[..], &crc32c(&count).to_le_bytes()].concat();
        self.synced_file.write(0, &bytes)
    }
}

/// Returns `None` also if the file is missing or torn.
fn read_synced_index(disk: &dyn Disk) -> Result<Option<u64>> {
    let bytes = disk.read(SYNCED_FILE)?.unwrap_or_default();
    Ok(match bytes.split_first_chunk() {
        Some((count, crc)) if crc == crc32c(count).to_le_bytes() => {
            u64::from_le_bytes(*count).checked_sub(1)
        }
        _ => None,
    })
}

/// The stream that an entry creates or adds to, unless that is the default stream.
fn other_stream(words: EntryWords) -> Option<StreamId> {
    let stream = match Entry::decode(words)?.0 {
        Entry::Committed { batch, .. } => batch.stream(),
        Entry::StreamChanged(change) => change.stream,
        _ => return None,
    };
    (stream != StreamId::DEFAULT).then_some(stream)
}

fn removes_or_configures(words: &EntryWords) -> bool {
    if Entry::decode_committed(words).is_some() {
        return false;
    }
    match Entry::decode(*words) {
        Some((Entry::StreamChanged(change), _)) => change.kind.removes_or_configures(),
        _ => false,
    }
}
