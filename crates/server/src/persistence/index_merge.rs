//! Merges neighbouring index files into one, a bounded number of rows at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use embarcadero_protocol::Result;
use embarcadero_storage::index::{IndexFile, IndexFileReader, IndexFileWriter, IndexRow};
use embarcadero_storage::journal::Disk;

/// Fewer files than this are not worth merging.
const FAN_IN: usize = 4;

/// A k-way merge of index files that is in progress.
pub struct IndexMerge {
    pub output: IndexFileWriter,
    /// Each input, with the number of its next row.
    inputs: Vec<(IndexFileReader, u64)>,
    /// The lowest remaining row of each input, with that input's position in `inputs`.
    heads: BinaryHeap<Reverse<(IndexRow, usize)>>,
    /// Rows up to this entry are left out, because retention has removed their entries.
    trimmed: u64,
}

impl IndexMerge {
    /// The newest files, if they are due for a merge: the first of them has at most a third as many
    /// rows as the others together. So there are few files, and a row is copied once each time that
    /// the index grows fourfold.
    pub fn files_due(runs: &[IndexFile]) -> Option<&[IndexFile]> {
        let mut tails = (0..runs.len())
            .map(|first| &runs[first..])
            .filter(|tail| tail.len() >= FAN_IN);
        tails.find(|tail| 3 * tail[0].rows <= tail[1..].iter().map(|run| run.rows).sum())
    }

    pub fn begin(disk: &dyn Disk, runs: &[IndexFile], trimmed: u64) -> Result<Self> {
        let mut inputs = runs
            .iter()
            .map(|&run| Ok((IndexFileReader::open(disk, run)?, 1)))
            .collect::<Result<Vec<_>>>()?;
        let firsts = inputs
            .iter_mut()
            .enumerate()
            .filter(|(_, (reader, _))| reader.info().rows > 0);
        let heads = firsts
            .map(|(input, (reader, _))| Ok(Reverse((reader.row(0)?, input))))
            .collect::<Result<_>>()?;
        let output = IndexFileWriter::create(disk, runs[0].after, runs[runs.len() - 1].through)?;
        Ok(Self {
            output,
            inputs,
            heads,
            trimmed,
        })
    }

    /// Copies up to this many rows, and returns true once the inputs are exhausted.
    pub fn advance(&mut self, rows: usize) -> Result<bool> {
        for _ in 0..rows {
            let Some(mut head) = self.heads.peek_mut() else {
                break;
            };
            let Reverse((row, input)) = &mut *head;
            if row.entry > self.trimmed {
                self.output.push(row)?;
            }
            let (reader, next) = &mut self.inputs[*input];
            if *next == reader.info().rows {
                PeekMut::pop(head);
            } else {
                *row = reader.row(*next)?;
                *next += 1;
            }
        }
        Ok(self.heads.is_empty())
    }
}
