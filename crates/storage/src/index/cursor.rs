//! Follows one stream's rows through the files of the index.

use embarcadero_protocol::{Result, StreamId};

use super::file::{IndexFileReader, IndexRow};
use super::manifest::IndexManifest;
use crate::journal::Disk;

/// A position among one stream's index rows, which only moves forward. It keeps no file open.
pub struct IndexCursor {
    stream: StreamId,
    /// The current file's position in the index's list.
    file_number: usize,
    /// The current file's reader, once that file has been searched.
    reader: Option<IndexFileReader>,
    /// The next row of that file to look at.
    next_row: u64,
}

impl IndexCursor {
    /// A cursor before the stream's first row.
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            file_number: 0,
            reader: None,
            next_row: 0,
        }
    }

    /// The stream's first row whose entry is after `position`. Every call must pass the same index.
    pub fn next(
        &mut self,
        index: &IndexManifest,
        disk: &dyn Disk,
        position: u64,
    ) -> Result<Option<IndexRow>> {
        while let Some(&file) = index.files.get(self.file_number) {
            if self.reader.is_none() && file.through > position {
                let mut reader = IndexFileReader::open(disk, file)?;
                self.next_row = reader
                    .partition_point(|row| (row.stream, row.entry) <= (self.stream, position))?;
                self.reader = Some(reader);
            }
            while let Some(reader) = &mut self.reader
                && self.next_row < file.rows
            {
                let row = reader.row_and_close(disk, self.next_row)?;
                if row.stream != self.stream {
                    break;
                }
                if row.entry > position {
                    return Ok(Some(row));
                }
                self.next_row += 1;
            }
            self.file_number += 1;
            self.reader = None;
        }
        Ok(None)
    }
}
