//! Merges neighbouring index files into one, a bounded number of rows at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use embarcadero_protocol::Result;

use super::file::{IndexFileMeta, IndexFileReader, IndexFileWriter, IndexRow};
use crate::journal::Disk;

/// Fewer files than this are not worth merging.
const MIN_INPUTS: usize = 4;

/// A k-way merge of index files that is in progress.
pub struct IndexMerge {
    output: IndexFileWriter,
    inputs: Vec<IndexMergeInput>,
    /// The lowest remaining row of each input, with that input's position in `inputs`.
    heads: BinaryHeap<Reverse<(IndexRow, usize)>>,
    /// Rows up to this entry are left out, because retention has removed their entries.
    trimmed: u64,
}

struct IndexMergeInput {
    reader: IndexFileReader,
    /// The row after the one that is in the heap.
    next_row: u64,
}

impl IndexMerge {
    /// The newest files, if they are due for a merge: the first of them has at most a third as many
    /// rows as the others together. So there are few files, and a row is copied once each time that
    /// the index grows fourfold.
    pub fn files_due(mut files: &[IndexFileMeta]) -> Option<&[IndexFileMeta]> {
        while files.len() >= MIN_INPUTS {
            let newer_rows: u64 = files[1..].iter().map(|file| file.rows).sum();
            if 3 * files[0].rows <= newer_rows {
                return Some(files);
            }
            files = &files[1..];
        }
        None
    }

    /// Opens consecutive files, and creates the output. Rows up to the entry `trimmed` are dropped.
    pub fn begin(disk: &dyn Disk, files: &[IndexFileMeta], trimmed: u64) -> Result<Self> {
        let mut inputs = Vec::new();
        let mut heads = BinaryHeap::new();
        for &file in files {
            let mut reader = IndexFileReader::open(disk, file)?;
            if file.rows > 0 {
                heads.push(Reverse((reader.row(0)?, inputs.len())));
            }
            inputs.push(IndexMergeInput {
                reader,
                next_row: 1,
            });
        }
        let generation = files.iter().map(|file| file.generation).min().unwrap_or(0);
        let through = files[files.len() - 1].through;
        let output = IndexFileWriter::create(disk, files[0].after, through, generation)?;
        Ok(Self {
            output,
            inputs,
            heads,
            trimmed,
        })
    }

    /// Describes the file that is being written.
    pub fn output(&self) -> &IndexFileMeta {
        self.output.info()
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
            let input = &mut self.inputs[*input];
            if input.next_row == input.reader.info().rows {
                PeekMut::pop(head);
            } else {
                *row = input.reader.row(input.next_row)?;
                input.next_row += 1;
            }
        }
        Ok(self.heads.is_empty())
    }

    /// Syncs the output, once the inputs are exhausted.
    pub fn finish(self) -> Result<IndexFileMeta> {
        self.output.finish()
    }
}
