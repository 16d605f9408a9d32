//! The file that lists the index's files.

use embarcadero_protocol::{Result, StreamId, StreamSeq};
use serde::{Deserialize, Serialize};

use super::file::{IndexFileMeta, IndexFileReader, IndexRow};
use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{Disk, ReadOnlyJournal};

/// The manifest's format version covers the index files too. Version 2 added the files'
/// generations, after the manifest's other fields.
const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCIDX").with_versions(1, &[&[0]]);
const SPARE: &str = "index.spare";

/// Identifies the segment in which an index ends, and so ties the index to one journal.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct IndexEndSegment {
    pub segment: u64,
    /// The segment's random marker.
    pub marker: u64,
}

/// The list of the index's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexManifest {
    /// The index has every row for the entries after this one.
    pub after: u64,
    /// Oldest first. Each file begins where the one before it ends.
    pub files: Vec<IndexFileMeta>,
    pub anchor: IndexEndSegment,
}

impl IndexManifest {
    /// The name of the manifest's file.
    pub const FILE: &str = "index";

    /// Returns `None` if there is no index, or if it is not the index of this journal, whose last
    /// durable entry is `durable`.
    pub fn read(journal: &ReadOnlyJournal, durable: u64) -> Result<Option<Self>> {
        let stored: Option<(Self, Vec<u32>)> = FORMAT.read(journal.disk(), Self::FILE)?;
        let Some((mut index, generations)) = stored else {
            return Ok(None);
        };
        for (file, generation) in index.files.iter_mut().zip(generations) {
            file.generation = generation;
        }
        let IndexEndSegment { segment, marker } = index.anchor;
        // The cleaner gives a segment a new marker.
        let is_of_journal = segment < journal.manifest.cleaned_before
            || journal.marker_of(segment).is_ok_and(|it| it == marker);
        Ok((index.end() <= durable && is_of_journal).then_some(index))
    }

    /// Replaces the manifest's file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        let generations: Vec<_> = self.files.iter().map(|file| file.generation).collect();
        disk.replace(Self::FILE, SPARE, &FORMAT.encode(&(self, generations)))
    }

    /// Removes every index file that is not among `kept`.
    pub fn remove_other_files<'a>(
        disk: &dyn Disk,
        kept: impl Iterator<Item = &'a IndexFileMeta>,
    ) -> Result<()> {
        let kept: Vec<_> = kept.map(IndexFileMeta::name).collect();
        for name in disk.names()? {
            if name.starts_with(IndexFileMeta::PREFIX) && !kept.contains(&name) {
                disk.discard(&name)?;
            }
        }
        Ok(())
    }

    /// The last entry that the index covers.
    pub fn end(&self) -> u64 {
        self.files.last().map_or(self.after, |file| file.through)
    }

    /// The number of files that cover no entry after `seq`.
    pub fn count_files_through(&self, seq: u64) -> usize {
        self.files.partition_point(|file| file.through <= seq)
    }

    /// A stream's last row whose records all come before `wanted`.
    pub fn last_row_before(
        &self,
        disk: &dyn Disk,
        stream: StreamId,
        wanted: StreamSeq,
    ) -> Result<Option<IndexRow>> {
        for file in self.files.iter().rev() {
            let mut reader = IndexFileReader::open(disk, *file)?;
            let earlier_rows =
                reader.partition_point(|row| (row.stream, row.last_record) < (stream, wanted))?;
            if earlier_rows > 0 {
                let row = reader.row(earlier_rows - 1)?;
                if row.stream == stream {
                    return Ok(Some(row));
                }
            }
        }
        Ok(None)
    }
}
