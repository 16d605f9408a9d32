//! The log on disk: numbered segments of checksummed frames, and a manifest that lists them.
//!
//! The journal stores entries and their payloads, and does not interpret them. All of its I/O goes
//! through [`Disk`], so the same code runs on a directory and in the simulator.

mod background_read;
#[cfg(feature = "write")]
mod catalog;
mod cursor;
mod directory;
mod disk;
pub mod file_format;
#[cfg(feature = "write")]
pub mod integrity_scan;
mod manifest;
#[cfg(feature = "write")]
mod marks;
#[cfg(feature = "write")]
pub mod removal_file;
mod segment_format;
mod segment_list;
mod segment_reader;
#[cfg(feature = "write")]
mod segment_rewriter;
mod tail;
mod timeline;
#[cfg(feature = "write")]
mod write_backend;
#[cfg(feature = "write")]
mod write_group;
#[cfg(feature = "write")]
mod writer;

pub use background_read::BackgroundReadOptions;
#[cfg(feature = "write")]
pub use catalog::{CleaningStatus, CommittedPrefix, JournalCatalog};
pub use cursor::{JournalCursor, ReadOnlyJournal, SegmentFrameLocation};
pub use directory::{Directory, DirectoryLock};
pub use disk::{Disk, DiskFile, DiskSpace, ignore_disk_full, is_out_of_space, write_failed};
use embarcadero_protocol::{Error, ErrorCode};
pub use manifest::JournalManifest;
#[cfg(feature = "write")]
pub use marks::MarkedWriteGroupCursor;
#[cfg(feature = "write")]
pub(crate) use segment_format::{ENTRY_LEN, read_words};
pub use segment_format::{
    LogPosition, SegmentFrameHeader, SegmentHeader, segment_name, segment_number,
};
pub use segment_list::MERGE_FILE;
#[cfg(feature = "write")]
pub use segment_rewriter::SegmentRewriter;
pub use tail::JournalTail;
pub use timeline::{ClockCorrection, IncarnationAndClockHistory, IncarnationAndClockIndex};
#[cfg(feature = "write")]
pub use write_backend::{
    JournalWriteBackend, JournalWriteFailure, JournalWriteRequest, PwriteBackend, UringWriteBackend,
};
#[cfg(feature = "write")]
pub use write_group::{GroupCommitBuffer, PayloadCopyResult};
#[cfg(feature = "write")]
pub use writer::JournalWriter;

/// The error for a stored file that is missing, or whose bytes are not the ones that were written.
pub fn damaged(message: String) -> Error {
    Error::new(ErrorCode::Damaged, message)
        .with_help("restore a backup, or see what `embarcadero repair` would give up")
}

/// A [`damaged`] error that names the file and the offset of the damage.
pub fn damaged_at(path: &std::path::Path, offset: u64, why: impl std::fmt::Display) -> Error {
    damaged(format!("{path:?} at offset {offset}: {why}")).with_number(offset)
}

/// The file that commits a truncation or a snapshot install. While a directory has this file, some
/// of the journal's files are being replaced, and they may not fit together.
pub const REWRITE_PLAN_FILE: &str = "graft";

/// The file that makes a directory a cluster member's.
pub const CLUSTER_FILE: &str = "cluster";

/// The file in which the cleaner notes how far it has come.
pub const CLEANER_FILE: &str = "cleaner";

/// The error for a directory whose `region` file says that it has a journal, and that has none.
pub fn journal_missing(disk: &dyn Disk) -> Error {
    damaged(format!("the journal's files are missing from {:?}", disk.location()))
        .with_help("put the files back or restore a backup; to go on without them, move this directory away, and a member then copies the log from the others")
}

/// The error for a reader whose next entry has been removed by retention.
pub fn trimmed() -> Error {
    Error::new(
        ErrorCode::Trimmed,
        "retention has removed what was yet to be read",
    )
}
