//! Appends to the journal, with group commit: the entries that arrive while one group is being
//! written and synced become the next group.
//!
//! While groups are small, the writer pads the segment with zeros ahead of them. A sync of blocks
//! that the file already has need not wait for the file system's own journal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{EntryWords, Error, ErrorCode, Result, crc32c};

use super::disk::{ignore_disk_full, is_out_of_space, write_failed};
use super::{
    DiskFile, GroupCommitBuffer, JournalCatalog, JournalTail, JournalWriteBackend,
    JournalWriteFailure, JournalWriteRequest, LogPosition, PayloadCopyResult, SegmentFrameLocation,
    SegmentHeader, segment_name,
};

/// A larger group gains little, and keeps its publishers waiting longer.
const GROUP_SIZE: u64 = 8 << 20;
/// The zeros that are added at a time, after `SMALL_GROUPS_BEFORE_PADDING` small groups in a row.
const PADDING_LEN: u64 = 512 << 10;
const SMALL_GROUPS_BEFORE_PADDING: u32 = 16;
/// The space that is set aside for a full disk, beyond the size of a group. A start may have to
/// rewrite the last group, which can exceed its size by one batch.
const RESERVE_BEYOND_GROUP: u64 = 5 << 20;

/// The state of the group before the one that is being filled.
enum GroupCommitState {
    /// No write is in progress. Holds the spare group, whose buffer is filled next.
    Idle(GroupCommitBuffer),
    Writing,
    /// The write found the disk full, and will be submitted again.
    DiskFull(JournalWriteRequest),
}

/// Appends entries to the last segment of a journal, and starts new segments.
pub struct JournalWriter {
    catalog: Arc<JournalCatalog>,
    backend: Box<dyn JournalWriteBackend>,
    segment_size: u64,
    header: SegmentHeader,
    file: Arc<dyn DiskFile>,
    /// The file offset after the last durable frame.
    offset: u64,
    durable: LogPosition,
    /// The number of torn bytes at `offset` that must be saved before the segment is truncated
    /// there. `None` once it has been truncated.
    torn_bytes_to_cut: Option<u64>,
    /// True until the first group has been tried. That group has the entry that begins a new
    /// incarnation, and a committee serves no reads until that entry is durable.
    is_first_group: bool,
    /// The file offset at which the zero padding ends, if there is any.
    padding_end: Option<u64>,
    small_groups_in_a_row: u32,
    /// The group that new entries are appended to.
    filling: GroupCommitBuffer,
    write_state: GroupCommitState,
}

impl JournalWriter {
    /// Continues after a tail that has been [made durable](JournalTail::make_durable), and moves
    /// any torn bytes after it to a file of their own.
    pub fn resume(
        catalog: Arc<JournalCatalog>,
        tail: &JournalTail,
        backend: Box<dyn JournalWriteBackend>,
        segment_size: u64,
    ) -> Result<Self> {
        let name = segment_name(tail.header.number);
        let file = catalog
            .disk
            .open(&name, true)
            .map_err(write_failed(&catalog.disk.path(&name)))?;
        catalog.set_durable(tail.end);
        let mut filling = GroupCommitBuffer::default();
        filling.reset(tail.end, tail.offset);
        let mut writer = Self {
            catalog,
            backend,
            segment_size,
            header: tail.header,
            file,
            offset: tail.offset,
            durable: tail.end,
            torn_bytes_to_cut: Some(tail.torn_bytes),
            is_first_group: true,
            padding_end: None,
            small_groups_in_a_row: 0,
            filling,
            write_state: GroupCommitState::Idle(GroupCommitBuffer::default()),
        };
        let disk = writer.catalog.disk.clone();
        let cut = disk.with_reserve(tail.torn_bytes, &mut || writer.cut_tail());
        // On a full disk the next write tries again. Until then the journal can still be read.
        ignore_disk_full(cut.and_then(|()| writer.keep_reserve()))?;
        Ok(writer)
    }

    fn group_size(&self) -> u64 {
        GROUP_SIZE.min(self.segment_size / 4 + 1)
    }

    fn keep_reserve(&self) -> Result<()> {
        self.catalog
            .disk
            .keep_reserve(self.group_size() + RESERVE_BEYOND_GROUP)
    }

    /// Saves any torn bytes that the last server left after the last whole frame, and truncates
    /// the segment there.
    fn cut_tail(&mut self) -> Result<()> {
        let Some(torn) = self.torn_bytes_to_cut else {
            return Ok(());
        };
        if torn > 0 {
            self.save_torn_bytes(torn)?;
            self.torn_bytes_to_cut = Some(0);
        }
        self.truncate_after_last_frame()?;
        self.torn_bytes_to_cut = None;
        Ok(())
    }

    fn truncate_after_last_frame(&self) -> Result<()> {
        let path = self.path();
        self.file
            .truncate(self.offset)
            .map_err(write_failed(&path))?;
        self.file.sync().map_err(Error::file("sync", &path))
    }

    /// The bytes are kept because a write that a crash interrupted looks the same as damage to the
    /// last acknowledged write.
    fn save_torn_bytes(&self, len: u64) -> Result<()> {
        let disk = &*self.catalog.disk;
        let mut segment = self.catalog.journal().open_segment(self.header.number)?;
        let bytes = segment.read(self.offset, len, 0)?;
        // With the checksum in the name, a second torn write at this offset gets another file.
        let name = format!(
            "torn-{:012}-{}-{:08x}",
            self.header.number,
            self.offset,
            crc32c(bytes)
        );
        if let Err(error) = disk.write(&name, bytes) {
            // The bytes are still in the segment, and a partial copy would only take up space.
            disk.discard(&name)?;
            return Err(error);
        }
        disk.sync_names()?;
        tracing::warn!(
            "cut a torn tail of {len} bytes off {:?} at offset {}, after entry {}, and saved it as {:?}; a crash during a write leaves such bytes, but so does damage to the last write",
            self.path(),
            self.offset,
            self.durable.seq,
            disk.path(&name)
        );
        Ok(())
    }

    /// The write backend's name, for the log.
    pub fn backend_name(&self) -> &'static str {
        self.backend.name()
    }

    /// The catalog of the journal that is being written.
    pub fn catalog(&self) -> &JournalCatalog {
        &self.catalog
    }

    /// The position after the last entry that has been appended.
    pub fn end(&self) -> LogPosition {
        self.filling.end()
    }

    /// The position after the last entry that is on disk.
    pub fn durable(&self) -> LogPosition {
        self.durable
    }

    /// Whether a group is being written or synced.
    pub fn is_writing(&self) -> bool {
        matches!(self.write_state, GroupCommitState::Writing)
    }

    /// The bytes that the next group can still take.
    pub fn room(&self) -> usize {
        self.group_size().saturating_sub(self.filling.size()) as usize
    }

    /// Appends some of these entries, and returns how many. See [`GroupCommitBuffer::push_frame`].
    pub fn append(
        &mut self,
        entries: &[EntryWords],
        room: usize,
        fill: impl FnMut(&EntryWords, &mut [u8]) -> PayloadCopyResult,
    ) -> usize {
        self.filling.push_frame(entries, room, fill)
    }

    /// Appends a mark. The frames since the last mark get into the same write as this mark, unless
    /// [`flush`](Self::flush) is called between them.
    pub fn append_mark(&mut self, mark: &[u8]) {
        self.filling.push_mark(mark);
    }

    /// True if everything that has been appended is on disk.
    pub fn is_synced(&self) -> bool {
        matches!(self.write_state, GroupCommitState::Idle(_)) && self.filling.size() == 0
    }

    /// True if the next [`flush`](Self::flush) takes the frames that have been appended.
    pub fn is_between_writes(&self) -> bool {
        matches!(self.write_state, GroupCommitState::Idle(_))
    }

    /// Durably removes the frames from `location` on. `position` is the position at that location.
    /// The journal must be [synced](Self::is_synced). A crash leaves some prefix of the frames.
    pub fn truncate(
        &mut self,
        location: SegmentFrameLocation,
        position: LogPosition,
    ) -> Result<()> {
        assert!(self.is_synced());
        self.cut_tail()?;
        while self.header.number > location.segment {
            // A segment that has frames counts even if the manifest does not list it.
            self.offset = SegmentHeader::LEN;
            self.truncate_after_last_frame()?;
            self.catalog.remove_last_segment()?;
            let previous = self
                .catalog
                .journal()
                .open_segment(self.header.number - 1)?;
            let name = segment_name(previous.header.number);
            let file = self.catalog.disk.open(&name, true);
            self.file = file.map_err(write_failed(&previous.path))?;
            self.header = previous.header;
        }
        self.offset = location.offset;
        self.padding_end = None;
        self.durable = position;
        self.catalog.set_durable(position);
        self.filling.reset(position, self.offset);
        self.truncate_after_last_frame()
    }

    /// Starts to write the entries that have been appended, unless a write is in progress.
    ///
    /// After `DISK_FULL`, from this or any other method, the call can be repeated. Any other error
    /// is fatal to the writer.
    pub fn flush(&mut self) -> Result<()> {
        let len = self.filling.size();
        let needs_reserve = match self.write_state {
            GroupCommitState::Idle(_) => {
                len > 0 && !(self.is_first_group && self.filling.is_small())
            }
            GroupCommitState::DiskFull(_) => true,
            GroupCommitState::Writing => false,
        };
        if needs_reserve {
            self.keep_reserve()?;
        }
        if matches!(self.write_state, GroupCommitState::Idle(_)) && len > 0 {
            self.cut_tail()?;
            if self.offset + len > self.segment_size {
                self.roll()?;
            }
            self.adjust_padding()?;
        }
        match std::mem::replace(&mut self.write_state, GroupCommitState::Writing) {
            GroupCommitState::DiskFull(request) => self.backend.submit(request),
            GroupCommitState::Idle(mut next) if len > 0 => {
                next.reset(self.filling.end(), self.offset + len);
                let mut group = std::mem::replace(&mut self.filling, next);
                group.seal(self.header.marker, self.offset);
                self.backend.submit(JournalWriteRequest {
                    file: self.file.clone(),
                    offset: self.offset,
                    group,
                });
            }
            unchanged => self.write_state = unchanged,
        }
        Ok(())
    }

    fn adjust_padding(&mut self) -> Result<()> {
        if !self.filling.is_small() {
            self.small_groups_in_a_row = 0;
            // A bulk group bypasses the page cache, so the cache must hold none of its pages.
            if self.filling.is_bulk() {
                self.cut_padding()?;
            }
            return Ok(());
        }
        self.small_groups_in_a_row = self.small_groups_in_a_row.saturating_add(1);
        let end = self.offset + self.filling.size();
        if self.small_groups_in_a_row >= SMALL_GROUPS_BEFORE_PADDING
            && self.padding_end.is_none_or(|padding_end| padding_end < end)
        {
            let padding = PADDING_LEN.min(self.segment_size.saturating_sub(end));
            self.filling.pad(padding as usize);
            self.padding_end = Some(end + padding);
        }
        Ok(())
    }

    /// Durably truncates the segment after its last frame. No write may be in progress.
    pub fn cut_padding(&mut self) -> Result<()> {
        if self
            .padding_end
            .is_some_and(|padding_end| padding_end > self.offset)
        {
            self.truncate_after_last_frame()?;
        }
        self.padding_end = None;
        Ok(())
    }

    /// Waits about `wait` for the write in progress, and returns true if its group is now durable.
    pub fn wait_for_sync(&mut self, wait: Duration) -> Result<bool> {
        let Some((mut request, mut result)) = self.backend.wait_for_completion(wait) else {
            return Ok(false);
        };
        let may_use_reserve = std::mem::take(&mut self.is_first_group) && request.group.is_small();
        let is_full =
            matches!(&result, Err(JournalWriteFailure::Write(error)) if is_out_of_space(error));
        if may_use_reserve && is_full && self.write_in_reserve(&request)? {
            result = Ok(());
        }
        match result {
            Ok(()) => {
                self.offset = request.offset + request.group.size();
                self.durable = request.group.end();
                self.catalog.set_durable(self.durable);
                self.write_state = GroupCommitState::Idle(request.group);
                Ok(true)
            }
            Err(JournalWriteFailure::Write(error)) => {
                // The disk may have room for the group without its padding.
                request.group.pad(0);
                self.write_state = GroupCommitState::DiskFull(request);
                Err(write_failed(&self.path())(error))
            }
            Err(JournalWriteFailure::Sync(error)) => Err(Error::file("sync", &self.path())(error)),
        }
    }

    /// Writes and syncs a request in the reserved space. Returns false if that was not enough.
    fn write_in_reserve(&self, request: &JournalWriteRequest) -> Result<bool> {
        let path = self.path();
        let outcome = self
            .catalog
            .disk
            .with_reserve(request.group.size(), &mut || {
                request
                    .file
                    .write(request.offset, request.group.bytes())
                    .map_err(write_failed(&path))?;
                request.file.sync().map_err(Error::file("sync", &path))
            });
        match outcome {
            Err(error) if error.code() == ErrorCode::DiskFull => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Frees the buffers that a burst has grown. Returns false if they are in use.
    pub fn free_buffers(&mut self) -> bool {
        let is_idle = self.is_synced();
        if is_idle {
            self.filling = GroupCommitBuffer::default();
            self.write_state = GroupCommitState::Idle(GroupCommitBuffer::default());
            self.filling.reset(self.durable, self.offset);
        }
        is_idle
    }

    /// The position at which the last segment begins.
    pub fn segment_start(&self) -> LogPosition {
        self.header.start
    }

    /// True if the cleaner waits for the last segment to end.
    pub fn is_seal_requested(&self) -> bool {
        self.catalog.is_seal_requested(self.header.number)
    }

    /// Starts a new segment unless a write is in progress, so that retention or the cleaner can
    /// remove entries of the current one.
    pub fn roll_if_idle(&mut self) -> Result<()> {
        match self.write_state {
            GroupCommitState::Idle(_) => self.roll(),
            _ => Ok(()),
        }
    }

    /// Starts a new segment, unless the current one is empty.
    fn roll(&mut self) -> Result<()> {
        if self.offset > SegmentHeader::LEN {
            self.cut_tail()?;
            self.cut_padding()?;
            let (header, file) = self.catalog.add_segment(self.durable)?;
            self.header = header;
            self.file = file;
            self.offset = SegmentHeader::LEN;
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.catalog.disk.path(&segment_name(self.header.number))
    }
}
