//! The index: for each stream, the frames of the journal that have its batches.
//!
//! The index is a few sorted files that never change, and a manifest that lists them. So any
//! process can read it, with or without a server. It is derived from the journal: where the index
//! is missing, damaged or behind, a reader scans the journal instead.

mod build;
mod cursor;
mod file;
mod manifest;
mod merge;

pub use build::{ENTRIES_PER_FILE, IndexFileRebuild, write_index_file};
pub use cursor::IndexCursor;
pub use file::{HOLES, IndexFileMeta, IndexFileReader, IndexFileWriter, IndexRow};
pub use manifest::{IndexEndSegment, IndexManifest};
pub use merge::IndexMerge;
