//! The index: for each stream, the frames of the journal that have its batches.
//!
//! It is a few sorted runs that are never changed, and a list of them. So any process can read it, with or
//! without a server. It is derived: where it is missing, damaged or behind, a reader scans the journal.

mod run;
mod trail;

use embarcadero_protocol::{Result, StreamId, StreamSeq};
pub use run::{Row, Run, RunReader, RunWriter};
use serde::{Deserialize, Serialize};

use crate::journal::envelope::Envelope;
use crate::journal::{Disk, Journal};

pub use trail::Trail;

/// Its version is that of the runs too.
const ENVELOPE: Envelope = Envelope {
    magic: *b"EMBRCIDX",
    additions: &[],
};
const SPARE: &str = "index.spare";

/// Rows for the holes that a repair has left, which concern every stream, are filed under this.
pub const HOLES: StreamId = StreamId(u32::MAX);

/// The list of the runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Index {
    /// It has every row for the entries after this one.
    pub after: u64,
    /// Oldest first. Each begins where the one before it ends.
    pub runs: Vec<Run>,
    /// The number and the marker of the segment in which it ends.
    pub anchor: (u64, u64),
}

impl Index {
    /// Its file.
    pub const FILE: &str = "index";

    /// The index of a journal that is `durable` up to there, if it has one.
    pub fn read(journal: &Journal, durable: u64) -> Result<Option<Self>> {
        let fits = |index: &Self| {
            index.end() <= durable
                && journal
                    .marker_of(index.anchor.0)
                    .is_ok_and(|it| it == index.anchor.1)
        };
        Ok(ENVELOPE.read(journal.disk(), Self::FILE)?.filter(fits))
    }

    /// Replaces the list, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(Self::FILE, SPARE, &ENVELOPE.seal(self))
    }

    /// Removes the files of any runs but these.
    pub fn sweep<'a>(disk: &dyn Disk, kept: impl Iterator<Item = &'a Run>) -> Result<()> {
        let kept: Vec<_> = kept.map(Run::name).collect();
        let mut strays = disk
            .names()?
            .into_iter()
            .filter(|it| it.starts_with(Run::PREFIX) && !kept.contains(it));
        strays.try_for_each(|name| disk.discard(&name))
    }

    /// The last entry that it covers.
    pub fn end(&self) -> u64 {
        self.runs.last().map_or(self.after, |run| run.through)
    }

    /// A stream's last row that has only records before `wanted`.
    pub fn last_before(
        &self,
        disk: &dyn Disk,
        stream: StreamId,
        wanted: StreamSeq,
    ) -> Result<Option<Row>> {
        for run in self.runs.iter().rev() {
            let mut reader = RunReader::open(disk, *run)?;
            let later = reader.partition_point(|row| (row.stream, row.last) < (stream, wanted))?;
            if let Some(row) = later.checked_sub(1).map(|at| reader.row(at)).transpose()?
                && row.stream == stream
            {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}
