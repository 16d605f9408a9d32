//! One file of the index: rows in order of stream and entry, in blocks that each have a checksum.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result, StreamId, StreamSeq, crc32c, crc32c_append};
use serde::{Deserialize, Serialize};

use crate::journal::{Disk, DiskFile, SegmentFrameLocation, damaged, damaged_at, write_failed};

const BLOCK_LEN: usize = 4096;
const ROW_LEN: usize = 32;
/// The space of a block's last row holds the checksum.
const ROWS_PER_BLOCK: usize = BLOCK_LEN / ROW_LEN - 1;
/// A row has its generation above this many bits of its offset.
const OFFSET_BITS: u32 = 40;
/// Bytes that are gathered before they are written.
const WRITE_BUFFER_LEN: usize = 64 * BLOCK_LEN;

/// The stream id of the rows for holes. A repair leaves holes, and they concern every stream.
pub const HOLES: StreamId = StreamId(u32::MAX);

/// Points to one stream's batches in one frame. Within a stream, `entry` and `last_record` both
/// grow from row to row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexRow {
    pub stream: StreamId,
    /// The entry of the last of those batches.
    pub entry: u64,
    /// The last record of that batch.
    pub last_record: StreamSeq,
    /// The frame that has the batches.
    pub frame: SegmentFrameLocation,
    /// The [generation](crate::journal::SegmentHeader::indexed_generation) that the frame's segment
    /// had. If the segment has another now, only `entry` leads to the frame.
    pub generation: u32,
}

impl IndexRow {
    /// Only the low 32 bits of the segment's number are stored. A reader that finds no frame at
    /// the stored location scans the journal instead.
    fn encode(&self) -> [[u8; 8]; 4] {
        let segment_and_stream = self.frame.segment << 32 | u64::from(self.stream.0);
        [
            segment_and_stream,
            self.entry,
            self.last_record.0,
            u64::from(self.generation) << OFFSET_BITS | self.frame.offset,
        ]
        .map(u64::to_le_bytes)
    }

    fn decode(bytes: &[u8]) -> Self {
        let [segment_and_stream, entry, last, offset] =
            std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        Self {
            stream: StreamId(segment_and_stream as u32),
            entry,
            last_record: StreamSeq(last),
            frame: SegmentFrameLocation {
                segment: segment_and_stream >> 32,
                offset: offset & ((1 << OFFSET_BITS) - 1),
            },
            generation: (offset >> OFFSET_BITS) as u32,
        }
    }
}

/// Describes the index file that has the rows for a range of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexFileMeta {
    /// The entry before the first one that the file covers.
    pub after: u64,
    /// The last entry that the file covers.
    pub through: u64,
    /// The number of rows.
    pub rows: u64,
    /// The rows describe the cleaned segments of this generation and earlier ones. The index's
    /// manifest stores this in a list of its own.
    #[serde(skip)]
    pub generation: u32,
}

impl IndexFileMeta {
    pub(super) const PREFIX: &str = "index-";

    /// The file's name.
    pub fn name(&self) -> String {
        let name = format!("{}{}-{}", Self::PREFIX, self.after + 1, self.through);
        match self.generation {
            0 => name,
            generation => format!("{name}-{generation}"),
        }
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
    info: IndexFileMeta,
    path: PathBuf,
    /// `None` after [`row_and_close`](Self::row_and_close).
    file: Option<Arc<dyn DiskFile>>,
    block: Box<[u8; BLOCK_LEN]>,
    /// The number of the block that is in `block`.
    loaded: Option<u64>,
}

impl IndexFileReader {
    /// Opens an index file.
    pub fn open(disk: &dyn Disk, info: IndexFileMeta) -> Result<Self> {
        let mut reader = Self {
            info,
            path: disk.path(&info.name()),
            file: None,
            block: Box::new([0; _]),
            loaded: None,
        };
        reader.reopen(disk)?;
        Ok(reader)
    }

    /// Reads a row, and then releases the file descriptor. The file is opened again only if the row
    /// is not in the loaded block.
    pub(super) fn row_and_close(&mut self, disk: &dyn Disk, number: u64) -> Result<IndexRow> {
        if self.loaded != Some(number / ROWS_PER_BLOCK as u64) {
            self.reopen(disk)?;
        }
        let row = self.row(number);
        self.file = None;
        row
    }

    fn reopen(&mut self, disk: &dyn Disk) -> Result<()> {
        let missing = || damaged(format!("{:?} is missing", self.path));
        self.file = Some(disk.find(&self.info.name())?.ok_or_else(missing)?);
        Ok(())
    }

    /// The description of the file that is being read.
    pub fn info(&self) -> IndexFileMeta {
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

    /// Fails if any of these rows is in a damaged block.
    pub fn check_rows(&mut self, rows: Range<u64>) -> Result<()> {
        for number in rows {
            self.row(number)?;
        }
        Ok(())
    }

    fn load(&mut self, block: u64) -> Result<()> {
        let file = self
            .file
            .as_ref()
            .expect("a closed reader is reopened before it loads a block");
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
            if is_early(&self.row(middle)?) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }
}

/// Writes an index file. The rows must be pushed in ascending order.
pub struct IndexFileWriter {
    info: IndexFileMeta,
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    written: u64,
    buffer: Vec<u8>,
}

impl IndexFileWriter {
    /// Creates the file for the entries after `after`, up to and including `through`.
    pub fn create(disk: &dyn Disk, after: u64, through: u64, generation: u32) -> Result<Self> {
        let info = IndexFileMeta {
            after,
            through,
            rows: 0,
            generation,
        };
        let path = disk.path(&info.name());
        let file = disk.open(&info.name(), true).map_err(write_failed(&path))?;
        Ok(Self {
            info,
            path,
            file,
            written: 0,
            buffer: Vec::new(),
        })
    }

    /// The description of the file, with the rows pushed so far.
    pub fn info(&self) -> &IndexFileMeta {
        &self.info
    }

    #[inline]
    pub fn push(&mut self, row: &IndexRow) -> Result<()> {
        self.buffer.extend_from_slice(row.encode().as_flattened());
        self.info.rows += 1;
        if self.buffer.len() % BLOCK_LEN == ROWS_PER_BLOCK * ROW_LEN {
            self.seal_block();
        }
        if self.buffer.len() >= WRITE_BUFFER_LEN {
            self.write_buffer()?;
        }
        Ok(())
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
    pub fn finish(mut self) -> Result<IndexFileMeta> {
        if !self.buffer.len().is_multiple_of(BLOCK_LEN) {
            self.seal_block();
        }
        self.write_buffer()?;
        self.file.sync().map_err(Error::file("sync", &self.path))?;
        Ok(self.info)
    }
}
