//! The log on disk: numbered segments of checksummed frames, and a manifest that lists them.
//!
//! The journal stores entries and their payloads, and does not interpret them. All of its I/O goes
//! through [`Disk`], so the same code runs on a directory and in the simulator.

#[cfg(feature = "write")]
mod catalog;
mod cursor;
mod directory;
mod disk;
pub mod envelope;
mod format;
#[cfg(feature = "write")]
mod group;
mod manifest;
mod segment;
#[cfg(feature = "write")]
mod spool;
#[cfg(feature = "write")]
pub mod survey;
mod tail;
mod timeline;
#[cfg(feature = "write")]
mod writer;

#[cfg(feature = "write")]
pub use catalog::Catalog;
pub use cursor::{Cursor, Journal, Spot};
pub use directory::{Directory, Exclusive};
#[cfg(feature = "write")]
pub use disk::is_out_of_space;
pub use disk::write_failed;
pub use disk::{Disk, DiskFile};
pub use format::{FrameHeader, Point, SegmentHeader, segment_name, segment_number};
#[cfg(feature = "write")]
pub use group::{Filled, Group};
pub use manifest::Manifest;
#[cfg(feature = "write")]
pub use spool::{Failure, Job, PlainSpool, Spool, UringSpool};
pub use tail::Tail;
pub use timeline::{Correction, Timeline, TimelineIndex};
#[cfg(feature = "write")]
pub use writer::Writer;

use embarcadero_protocol::{Error, ErrorCode};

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
pub const GRAFT: &str = "graft";

/// The error for a directory whose `region` file says that it has a journal, and that has none.
pub fn vanished(disk: &dyn Disk) -> Error {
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
