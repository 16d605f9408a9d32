//! Follows one stream's rows through the files of the index.

use embarcadero_protocol::{Result, StreamId};

use super::{IndexFileReader, IndexManifest, IndexRow};
use crate::journal::Disk;

/// A position among one stream's index rows, which only moves forward. It keeps no file open.
pub struct IndexCursor {
    stream: StreamId,
    /// The current file's position in the index's list.
    run: usize,
    /// Once the current file has been searched: its reader, and the next row to look at.
    place: Option<(IndexFileReader, u64)>,
}

impl IndexCursor {
    /// A cursor before the stream's first row.
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            run: 0,
            place: None,
        }
    }

    /// The stream's first row whose entry is after `position`. Every call must pass the same index.
    pub fn next(
        &mut self,
        index: &IndexManifest,
        disk: &dyn Disk,
        position: u64,
    ) -> Result<Option<IndexRow>> {
        while let Some(&run) = index.files.get(self.run) {
            if self.place.is_none() && run.through > position {
                let mut reader = IndexFileReader::open(disk, run)?;
                let at = reader
                    .partition_point(|row| (row.stream, row.entry) <= (self.stream, position))?;
                self.place = Some((reader, at));
            }
            while let Some((reader, at)) = self.place.as_mut().filter(|(_, at)| *at < run.rows) {
                let row = reader.reopen_for(disk, *at).and_then(|()| reader.row(*at));
                reader.close();
                match row? {
                    row if row.stream != self.stream => break,
                    row if row.entry > position => return Ok(Some(row)),
                    _ => *at += 1,
                }
            }
            self.run += 1;
            self.place = None;
        }
        Ok(None)
    }
}
