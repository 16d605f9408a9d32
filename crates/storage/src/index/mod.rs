//! The index: for each stream, the frames of the journal that have its batches.
//!
//! The index is a few sorted files that never change, and a manifest that lists them. So any
//! process can read it, with or without a server. It is derived from the journal: where the index
//! is missing, damaged or behind, a reader scans the journal instead.

mod cursor;
mod file;

use embarcadero_protocol::{Result, StreamId, StreamSeq};
pub use file::{IndexFile, IndexFileReader, IndexFileWriter, IndexRow};
use serde::{Deserialize, Serialize};

use crate::journal::file_format::FileFormat;
use crate::journal::{Disk, Journal};

pub use cursor::IndexCursor;

/// The manifest's format version covers the index files too.
const FORMAT: FileFormat = FileFormat::new(*b"EMBRCIDX");
const SPARE: &str = "index.spare";

/// The stream id of the rows for holes. A repair leaves holes, and they concern every stream.
pub const HOLES: StreamId = StreamId(u32::MAX);

/// The list of the index's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexManifest {
    /// The index has every row for the entries after this one.
    pub after: u64,
    /// Oldest first. Each file begins where the one before it ends.
    pub files: Vec<IndexFile>,
    /// The segment in which the index ends, which ties the index to one journal.
    pub anchor: (u64, u64),
}

impl IndexManifest {
    /// The name of the manifest's file.
    pub const FILE: &str = "index";

    /// Returns `None` if there is no index, or if it is not the index of this journal, whose last
    /// durable entry is `durable`.
    pub fn read(journal: &Journal, durable: u64) -> Result<Option<Self>> {
        let fits = |index: &Self| {
            index.end() <= durable
                && journal
                    .marker_of(index.anchor.0)
                    .is_ok_and(|it| it == index.anchor.1)
        };
        Ok(FORMAT.read(journal.disk(), Self::FILE)?.filter(fits))
    }

    /// Replaces the manifest's file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(Self::FILE, SPARE, &FORMAT.encode(self))
    }

    /// Removes every index file that is not among `kept`.
    pub fn remove_other_files<'a>(
        disk: &dyn Disk,
        kept: impl Iterator<Item = &'a IndexFile>,
    ) -> Result<()> {
        let kept: Vec<_> = kept.map(IndexFile::name).collect();
        let mut strays = disk
            .names()?
            .into_iter()
            .filter(|it| it.starts_with(IndexFile::PREFIX) && !kept.contains(it));
        strays.try_for_each(|name| disk.discard(&name))
    }

    /// The last entry that the index covers.
    pub fn end(&self) -> u64 {
        self.files.last().map_or(self.after, |run| run.through)
    }

    /// A stream's last row whose records all come before `wanted`.
    pub fn last_row_before(
        &self,
        disk: &dyn Disk,
        stream: StreamId,
        wanted: StreamSeq,
    ) -> Result<Option<IndexRow>> {
        for run in self.files.iter().rev() {
            let mut reader = IndexFileReader::open(disk, *run)?;
            let later =
                reader.partition_point(|row| (row.stream, row.last_record) < (stream, wanted))?;
            if let Some(row) = later.checked_sub(1).map(|at| reader.row(at)).transpose()?
                && row.stream == stream
            {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}
