//! The errors of placing, creating and opening a region.

use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

/// A failure to place, create or open a region. [`RegionError::help`] says what to do about it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message is its documentation")]
pub enum RegionError {
    #[error("cannot {action} {path:?}: {source}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot reserve {} in {path:?}: {} is free", ByteSize(*wanted), ByteSize(*free))]
    NoSpace {
        path: PathBuf,
        wanted: u64,
        free: u64,
    },
    #[error("cannot fit {} in the device {path:?}, which has {}", ByteSize(*wanted), ByteSize(*size))]
    DeviceTooSmall {
        path: PathBuf,
        wanted: u64,
        size: u64,
    },
    #[error("a region of {} is too small for {lanes} lanes, which need {}", ByteSize(*size), ByteSize(*least))]
    TooSmall { size: u64, lanes: u16, least: u64 },
    #[error(
        "the region {path:?} was made by another release: it has layout version {found}, and this program needs version {expected}"
    )]
    LayoutVersion {
        path: PathBuf,
        found: u64,
        expected: u64,
    },
    #[error("{path:?} is not a usable region: {why}")]
    NotARegion { path: PathBuf, why: &'static str },
    #[error("{path:?} already exists and is not this log's region")]
    Occupied { path: PathBuf },
    #[error("the device {path:?} holds data that is not this log's")]
    ForeignBytes { path: PathBuf },
    #[error("{path:?} is still in use by another process")]
    InUse { path: PathBuf },
    #[error("this processor cannot flush cache lines from user space")]
    NoFlush,
}

impl RegionError {
    /// What the user can do next, if the message does not make that plain.
    pub fn help(&self) -> Option<&'static str> {
        Some(match self {
            Self::Io { .. } | Self::NotARegion { .. } => return None,
            Self::NoSpace { .. } => {
                "lower region.size, or make room (a container gets more with --shm-size and --memory)"
            }
            Self::DeviceTooSmall { .. } => {
                "lower region.size, or leave it at \"auto\" for the whole device"
            }
            Self::TooSmall { .. } => "raise region.size, or lower region.lanes",
            Self::LayoutVersion { .. } => {
                "use the same release for the server and its local clients; if the region's server has crashed, start it once more with its own release and stop it cleanly, or delete the region's file, which loses only records that were not yet durable"
            }
            Self::Occupied { .. } => {
                "choose another region.path; this may be the region of another log, with records that are not yet on disk, and `embarcadero doctor` says whether that log is gone"
            }
            Self::ForeignBytes { .. } => "to destroy that data, set region.overwrite_device=true",
            Self::InUse { .. } => "stop the server and the clients that are attached to it",
            Self::NoFlush => "set region.coherence=coherent",
        })
    }

    pub(crate) fn io<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source: source.into(),
        }
    }
}

#[doc(hidden)]
impl From<RegionError> for embarcadero_protocol::Error {
    fn from(error: RegionError) -> Self {
        let converted = Self::new(embarcadero_protocol::ErrorCode::System, error.to_string());
        match error.help() {
            Some(help) => converted.with_help(help),
            None => converted,
        }
    }
}
