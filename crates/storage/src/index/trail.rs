//! Following one stream's rows from run to run.

use embarcadero_protocol::{Result, StreamId};

use super::{Index, Row, RunReader};
use crate::journal::Disk;

/// A place among one stream's rows, which moves only forward. It keeps no file open.
pub struct Trail {
    stream: StreamId,
    /// The runs before this one are done with.
    run: usize,
    /// In that run, once it has been entered: the next row to look at.
    place: Option<(RunReader, u64)>,
}

impl Trail {
    /// One at the start.
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            run: 0,
            place: None,
        }
    }

    /// The first row with an entry after `position`, in the same index as at every earlier call.
    pub fn next(&mut self, index: &Index, disk: &dyn Disk, position: u64) -> Result<Option<Row>> {
        while let Some(&run) = index.runs.get(self.run) {
            if self.place.is_none() && run.through > position {
                let mut reader = RunReader::open(disk, run)?;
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
            (self.run, self.place) = (self.run + 1, None);
        }
        Ok(None)
    }
}
