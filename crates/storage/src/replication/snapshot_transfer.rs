//! Starts a copy of a log whose first entries retention has removed.
//!
//! The source sends its snapshot, the key files, and the segments before the snapshot. The copy
//! installs those in place of its own journal, and then fetches the entries after the snapshot. A
//! cluster's leader also sends the committed segments after the snapshot.

use std::ops::RangeInclusive;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};

use super::rewrite_plan::{
    JournalRewritePlan, PlannedManifest, discard_uncommitted, incoming_files, incoming_name,
};
use crate::journal::{
    Disk, DiskFile, LogPosition, ReadOnlyJournal, SegmentFrameLocation, SegmentHeader, damaged,
    segment_name, segment_number, write_failed,
};
use crate::keys::KeyFileMeta;
use crate::snapshot::{self, Snapshot};

/// The most bytes of a file in one chunk, and about the most that a chunk of entries should have.
pub const CHUNK_LEN: usize = 128 << 10;

/// One message of a snapshot transfer.
pub enum SnapshotChunk<'a> {
    /// A piece of a file, for [`SnapshotReceiver::write_chunk`].
    File {
        name: &'a str,
        offset: u64,
        bytes: &'a [u8],
    },
    /// Every file has been sent. The fields are for [`SnapshotReceiver::install`].
    End {
        first_segment: u64,
        has_streams: bool,
    },
}

/// Reads the files of a snapshot transfer, one chunk at a time, while their server keeps running.
pub struct SnapshotSender {
    journal: ReadOnlyJournal,
    /// The names of the key files that have yet to be sent, the next one last. Each comes with the
    /// name of its other copy.
    key_files: Vec<[String; 2]>,
    /// The oldest segment that has been opened. Segments are sent newest first, so retention can
    /// only shorten the transfer.
    first_segment: u64,
    snapshot_segment: u64,
    /// Set if the transfer goes on past the snapshot, up to this location.
    end: Option<SegmentFrameLocation>,
    /// The name and contents of the file that is being sent, and the offset of its next chunk.
    name: String,
    contents: SnapshotTransferFile,
    offset: u64,
    buffer: Vec<u8>,
}

/// Where the bytes of the file that is being sent come from.
enum SnapshotTransferFile {
    /// The snapshot is read whole at the start, because a later snapshot overwrites its file.
    InMemory(Vec<u8>),
    OnDisk {
        file: Arc<dyn DiskFile>,
        max_len: u64,
    },
}

impl SnapshotSender {
    /// Returns `None` unless the journal has a good snapshot with no entry after `max_seq`.
    pub fn new(journal: ReadOnlyJournal, max_seq: u64) -> Result<Option<Self>> {
        let disk = journal.disk();
        let read_usable = |name| {
            let bytes = disk.read(name).ok()??;
            let Snapshot {
                header, key_files, ..
            } = Snapshot::decode(&disk.path(name), bytes.clone()).ok()?;
            header.require_match(&journal, name).ok()?;
            (header.position.seq <= max_seq).then_some((header, key_files.files, bytes))
        };
        let Some((header, mut key_files, bytes)) =
            snapshot::FILES.into_iter().find_map(read_usable)
        else {
            return Ok(None);
        };
        KeyFileMeta::sort_for_copy(&mut key_files);
        let both_copies = |file: &KeyFileMeta| {
            let [first, second] = file.names();
            [[first.clone(), second.clone()], [second, first]]
        };
        let key_files = key_files.iter().rev().flat_map(both_copies).collect();
        Ok(Some(Self {
            journal,
            key_files,
            first_segment: header.segment,
            snapshot_segment: header.segment,
            end: None,
            name: snapshot::FILES[0].into(),
            contents: SnapshotTransferFile::InMemory(bytes),
            offset: 0,
            buffer: vec![0; CHUNK_LEN],
        }))
    }

    /// Makes the transfer include the frames from the snapshot up to `end`, and check each segment
    /// before it is sent. Returns the number of the segment that is to follow them in the copy, or
    /// `None` if the snapshot is beyond `end`.
    pub fn extend_to(&mut self, end: SegmentFrameLocation) -> Option<u64> {
        if self.first_segment > end.segment {
            return None;
        }
        self.first_segment = end.segment + u64::from(end.offset > SegmentHeader::LEN);
        self.end = Some(end);
        Some(self.first_segment)
    }

    /// The next message to send. This blocks while it reads the disk.
    pub fn next_chunk(&mut self) -> Result<SnapshotChunk<'_>> {
        loop {
            let offset = self.offset;
            let len = self.fill_buffer()?;
            if len > 0 {
                self.offset += len as u64;
                return Ok(SnapshotChunk::File {
                    name: &self.name,
                    offset,
                    bytes: &self.buffer[..len],
                });
            }
            if !self.open_next_file()? {
                return Ok(SnapshotChunk::End {
                    first_segment: self.first_segment,
                    has_streams: self.journal.manifest.has_streams,
                });
            }
        }
    }

    fn fill_buffer(&mut self) -> Result<usize> {
        match &self.contents {
            SnapshotTransferFile::InMemory(bytes) => {
                let unsent = &bytes[self.offset as usize..];
                let len = unsent.len().min(CHUNK_LEN);
                self.buffer[..len].copy_from_slice(&unsent[..len]);
                Ok(len)
            }
            SnapshotTransferFile::OnDisk { file, max_len } => {
                let len = (max_len - self.offset).min(CHUNK_LEN as u64) as usize;
                file.read(self.offset, &mut self.buffer[..len])
                    .map_err(Error::file("read", &self.journal.disk().path(&self.name)))
            }
        }
    }

    /// Returns false if there are no more files.
    fn open_next_file(&mut self) -> Result<bool> {
        while let Some([name, other_copy]) = self.key_files.pop() {
            let disk = self.journal.disk();
            let file = match disk.find(&name)? {
                None => disk.find(&other_copy)?,
                found => found,
            };
            // The server may have removed the file meanwhile.
            if let Some(file) = file {
                self.begin_file(name, file, u64::MAX);
                return Ok(true);
            }
        }
        let previous = self
            .journal
            .open_for_copy_before(self.first_segment, self.snapshot_segment)?;
        let Some((number, file)) = previous else {
            return Ok(false);
        };
        let end = self.end.filter(|end| end.segment == number);
        let end_offset = end.map(|end| end.offset);
        self.begin_file(segment_name(number), file, end_offset.unwrap_or(u64::MAX));
        if self.end.is_some() {
            self.journal.check_segment(number, end_offset)?;
        }
        self.first_segment = number;
        Ok(true)
    }

    fn begin_file(&mut self, name: String, file: Arc<dyn DiskFile>, max_len: u64) {
        self.name = name;
        self.contents = SnapshotTransferFile::OnDisk { file, max_len };
        self.offset = 0;
    }
}

/// What a transfer that goes on past its snapshot adds to the copy.
pub struct TransferExtension<'a> {
    /// The new, empty segment that follows the transferred ones, and its start.
    pub last_segment: u64,
    pub end: LogPosition,
    /// The names and contents of further files, which change in the same step as the journal.
    pub files: &'a [(&'a str, &'a [u8])],
}

/// Stores the files of a snapshot transfer beside a journal, and then replaces the journal by them.
pub struct SnapshotReceiver {
    disk: Arc<dyn Disk>,
}

impl SnapshotReceiver {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk }
    }

    /// Removes the files of any unfinished transfer. Call this before asking a source for a copy.
    pub fn begin(&self) -> Result<()> {
        discard_uncommitted(&*self.disk)
    }

    /// Whether a transfer can have a file of this name. No such name leads out of the directory.
    pub fn accepts_file(name: &str) -> bool {
        name == snapshot::FILES[0] || segment_number(name).is_some() || KeyFileMeta::is_name(name)
    }

    /// Stores a piece of a file under a temporary name.
    pub fn write_chunk(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        if !Self::accepts_file(name) {
            return Err(Error::invalid(format!(
                "the source sent the file {name:?}, which is no part of a snapshot"
            )));
        }
        let name = incoming_name(name);
        self.disk
            .open(&name, true)
            .and_then(|file| file.write(offset, bytes))
            .map_err(write_failed(&self.disk.path(&name)))
    }

    /// Checks that the transfer is complete, and commits to replacing the journal by it. The old
    /// files stay in place until the journal is closed and
    /// [`finish_pending`](super::finish_pending) is called.
    pub fn install(
        &self,
        log_id: u128,
        first_segment: u64,
        has_streams: bool,
        extension: Option<TransferExtension>,
    ) -> Result<()> {
        let disk = &*self.disk;
        let incomplete = || damaged("the other journal has changed while it was copied".into());
        let [first_copy, second_copy] = snapshot::FILES.map(incoming_name);
        let Snapshot {
            header, key_files, ..
        } = Snapshot::read(disk, &first_copy)?.ok_or_else(incomplete)?;
        let extension = extension.unwrap_or(TransferExtension {
            last_segment: header.segment,
            end: header.position,
            files: &[],
        });
        let received = incoming_files(disk)?;
        let mut needed = key_files.files.iter().flat_map(KeyFileMeta::names);
        let mut next_segment = first_segment;
        while next_segment < extension.last_segment {
            let file = disk.find(&incoming_name(&segment_name(next_segment)))?;
            let header = SegmentHeader::read(&*file.ok_or_else(incomplete)?);
            next_segment = header.map_or(0, |it| it.last_number).max(next_segment) + 1;
        }
        if header.log_id != log_id
            || !(1..=header.segment).contains(&first_segment)
            || extension.last_segment < header.segment
            || next_segment != extension.last_segment
            || !needed.all(|name| received.contains(&name))
        {
            return Err(incomplete());
        }
        for name in &received {
            let name = incoming_name(name);
            disk.open(&name, true)
                .and_then(|file| file.sync())
                .map_err(Error::file("sync", &disk.path(&name)))?;
        }
        disk.write(&second_copy, &disk.read(&first_copy)?.unwrap_or_default())?;
        for (name, bytes) in extension.files {
            disk.write(&incoming_name(name), bytes)?;
        }
        let no_segments = RangeInclusive::new(1, 0);
        let plan = JournalRewritePlan {
            manifest: PlannedManifest {
                log_id,
                first_segment,
                last_segment: extension.last_segment,
                durable: extension.end,
                is_closed: false,
                has_streams,
            },
            aside_segments: no_segments,
            aside_prefix: String::new(),
            obsolete_files: Vec::new(),
        };
        plan.commit(disk)
    }
}
