//! One file of the index: rows in order of stream and entry, in blocks that each have a checksum.

use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result, StreamId, StreamSeq, crc32c, crc32c_append};
use serde::{Deserialize, Serialize};

use crate::journal::{Disk, DiskFile, FrameLocation, damaged, damaged_at, write_failed};

const BLOCK_LEN: usize = 4096;
const ROW_LEN: usize = 32;
/// The space of a block's last row holds the checksum.
const ROWS_PER_BLOCK: usize = BLOCK_LEN / ROW_LEN - 1;
/// Bytes that are gathered before they are written.
const WRITE_BUFFER_LEN: usize = 64 * BLOCK_LEN;

/// Points to one stream's batches in one frame. Within a stream, `entry` and `last_record` both
/// grow from row to row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexRow {
    /// The stream.
    pub stream: StreamId,
    /// The entry of the last of those batches.
    pub entry: u64,
    /// The last record of that batch.
    pub last_record: StreamSeq,
    /// The frame that has the batches.
    pub frame: FrameLocation,
}

impl IndexRow {
    /// Only the low 32 bits of the segment's number are stored. A reader that finds no frame at
    /// the stored location scans the journal instead.
    fn encode(&self) -> [[u8; 8]; 4] {
        let Self {
            stream,
            entry,
            last_record: last,
            frame: spot,
        } = *self;
        [
            spot.segment << 32 | u64::from(stream.0),
            entry,
            last.0,
            spot.offset,
        ]
        .map(u64::to_le_bytes)
    }

    fn decode(bytes: &[u8]) -> Self {
        let [both, entry, last, offset] =
            std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        Self {
            stream: StreamId(both as u32),
            entry,
            last_record: StreamSeq(last),
            frame: FrameLocation {
                segment: both >> 32,
                offset,
            },
        }
    }
}

/// Describes the index file that has the rows for a range of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexFile {
    /// The entry before the first one that the file covers.
    pub after: u64,
    /// The last entry that the file covers.
    pub through: u64,
    /// The number of rows.
    pub rows: u64,
}

impl IndexFile {
    pub(super) const PREFIX: &str = "index-";

    /// The file's name.
    pub fn name(&self) -> String {
        format!("{}{}-{}", Self::PREFIX, self.after + 1, self.through)
    }

    /// The checksum also covers the file's range and the block's number, so that a misplaced block
    /// fails it.
    fn checksum(&self, block: u64, bytes: &[u8]) -> [u8; 4] {
        let place = crc32c(
            [self.after, self.through, block]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        crc32c_append(place, &bytes[..BLOCK_LEN - 4]).to_le_bytes()
    }
}

/// Reads the rows of an index file in any order, and fastest in ascending order.
pub struct IndexFileReader {
    info: IndexFile,
    path: PathBuf,
    /// `None` after [`close`](Self::close).
    file: Option<Arc<dyn DiskFile>>,
    block: Box<[u8; BLOCK_LEN]>,
    loaded: Option<u64>,
}

impl IndexFileReader {
    /// Opens an index file.
    pub fn open(disk: &dyn Disk, run: IndexFile) -> Result<Self> {
        let mut reader = Self {
            info: run,
            path: disk.path(&run.name()),
            file: None,
            block: Box::new([0; _]),
            loaded: None,
        };
        reader.reopen(disk).map(|()| reader)
    }

    /// Releases the file descriptor, and keeps the loaded block.
    pub(super) fn close(&mut self) {
        self.file = None;
    }

    /// Opens the file again, unless the row `at` is in the loaded block.
    pub(super) fn reopen_for(&mut self, disk: &dyn Disk, at: u64) -> Result<()> {
        if self.loaded == Some(at / ROWS_PER_BLOCK as u64) {
            Ok(())
        } else {
            self.reopen(disk)
        }
    }

    fn reopen(&mut self, disk: &dyn Disk) -> Result<()> {
        let missing = || damaged(format!("{:?} is missing", self.path));
        self.file = Some(disk.find(&self.info.name())?.ok_or_else(missing)?);
        Ok(())
    }

    /// The description of the file that is being read.
    pub fn info(&self) -> IndexFile {
        self.info
    }

    /// The row with this number, counting from zero.
    #[inline]
    pub fn row(&mut self, at: u64) -> Result<IndexRow> {
        let block = at / ROWS_PER_BLOCK as u64;
        let within = at as usize % ROWS_PER_BLOCK;
        if self.loaded != Some(block) {
            self.load(block)?;
        }
        Ok(IndexRow::decode(&self.block[within * ROW_LEN..][..ROW_LEN]))
    }

    fn load(&mut self, block: u64) -> Result<()> {
        let file = self.file.as_ref().expect("it is open");
        let offset = block * BLOCK_LEN as u64;
        self.loaded = None;
        let read = file
            .read(offset, &mut *self.block)
            .map_err(|why| damaged_at(&self.path, offset, why))?;
        if read < BLOCK_LEN
            || self.block[BLOCK_LEN - 4..] != self.info.checksum(block, &*self.block)
        {
            return Err(damaged_at(&self.path, offset, "a block fails its checksum"));
        }
        self.loaded = Some(block);
        Ok(())
    }

    /// The number of leading rows for which `is_early` is true, found by binary search.
    pub fn partition_point(&mut self, is_early: impl Fn(&IndexRow) -> bool) -> Result<u64> {
        let mut low = 0;
        let mut high = self.info.rows;
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if is_early(&self.row(middle)?) {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        Ok(low)
    }
}

/// Writes an index file. The rows must be pushed in ascending order.
pub struct IndexFileWriter {
    info: IndexFile,
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    written: u64,
    buffer: Vec<u8>,
}

impl IndexFileWriter {
    /// Creates the file for the entries after `after`, up to and including `through`.
    pub fn create(disk: &dyn Disk, after: u64, through: u64) -> Result<Self> {
        let run = IndexFile {
            after,
            through,
            rows: 0,
        };
        let path = disk.path(&run.name());
        let file = disk.open(&run.name(), true).map_err(write_failed(&path))?;
        Ok(Self {
            info: run,
            path,
            file,
            written: 0,
            buffer: Vec::new(),
        })
    }

    /// The description of the file, with the rows pushed so far.
    pub fn info(&self) -> &IndexFile {
        &self.info
    }

    /// Adds a row.
    #[inline]
    pub fn push(&mut self, row: &IndexRow) -> Result<()> {
        self.buffer.extend_from_slice(row.encode().as_flattened());
        self.info.rows += 1;
        if self.buffer.len() % BLOCK_LEN == ROWS_PER_BLOCK * ROW_LEN {
            self.seal_block();
        }
        if self.buffer.len() < WRITE_BUFFER_LEN {
            Ok(())
        } else {
            self.write_buffer()
        }
    }

    fn seal_block(&mut self) {
        let start = self.buffer.len() / BLOCK_LEN * BLOCK_LEN;
        self.buffer.resize(start + BLOCK_LEN, 0);
        let checksum = self.info.checksum(
            (self.written + start as u64) / BLOCK_LEN as u64,
            &self.buffer[start..],
        );
        self.buffer[start + BLOCK_LEN - 4..].copy_from_slice(&checksum);
    }

    fn write_buffer(&mut self) -> Result<()> {
        self.file
            .write(self.written, &self.buffer)
            .map_err(write_failed(&self.path))?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// Writes the buffered rows, and syncs the file.
    pub fn finish(mut self) -> Result<IndexFile> {
        if !self.buffer.len().is_multiple_of(BLOCK_LEN) {
            self.seal_block();
        }
        self.write_buffer()?;
        self.file
            .sync()
            .map_err(Error::file("sync", &self.path))
            .map(|()| self.info)
    }
}
