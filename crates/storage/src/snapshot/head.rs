//! The first part of a snapshot's file: its header and its streams. A client decodes only this
//! part, to list and read streams while no server runs.

use embarcadero_protocol::{ErrorCode, Result};
use embarcadero_sequencer::streams::{StreamTable, StreamTableV3};
use serde::{Deserialize, Serialize};

use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{LogPosition, ReadOnlyJournal, damaged};

/// The file names of the snapshot's two copies.
pub const FILES: [&str; 2] = ["snapshot.1", "snapshot.2"];

/// Release 0.1 builds snapshots of version 3. Versions 1 and 2 are read too, because that release
/// keeps such a snapshot until it starts a new segment, and writes it unchanged into the directory
/// of a member or a follower that copies the log.
pub(super) const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCSNP").with_versions(
    1,
    &[
        &[0, 0], // Version 2 added the tokens and their digest.
        &[],     // Versions 3 and 4 have decoders of their own.
        &[],
    ],
);
/// The first version that has streams.
pub(super) const WITH_STREAMS: u32 = 3;
/// The first version that has cursors' owners, suspensions, the highest token privilege and the
/// timeline.
pub(super) const WITH_OWNERS: u32 = 4;

/// Says which log a snapshot belongs to, and at which position it was taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SnapshotHeader {
    /// The log's id.
    pub log_id: u128,
    /// The first segment whose entries the snapshot does not include.
    pub segment: u64,
    /// The position at which that segment starts.
    pub position: LogPosition,
}

impl SnapshotHeader {
    /// Fails unless the journal continues from this snapshot, which was read from the file `name`.
    pub fn require_match(&self, journal: &ReadOnlyJournal, name: &str) -> Result<()> {
        if self.log_id == journal.manifest.log_id
            && journal.manifest.segments().contains(&self.segment)
            && journal.start_of(self.segment)? == self.position
        {
            return Ok(());
        }
        Err(damaged(format!(
            "{:?} does not fit the journal",
            journal.disk().path(name)
        )))
    }
}

/// The decoded first part of a snapshot's value.
pub(super) struct SnapshotHeaderAndStreams<'a> {
    pub header: SnapshotHeader,
    /// Not yet [`indexed`](StreamTable::indexed).
    pub streams: StreamTable,
    /// The bytes after the streams.
    #[cfg_attr(
        not(feature = "write"),
        expect(dead_code, reason = "only a server reads it")
    )]
    pub rest: &'a [u8],
}

impl<'a> SnapshotHeaderAndStreams<'a> {
    pub fn decode(version: u32, bytes: &'a [u8]) -> postcard::Result<Self> {
        let (header, rest) = postcard::take_from_bytes::<SnapshotHeader>(bytes)?;
        let (streams, rest) = match version {
            WITH_OWNERS.. => postcard::take_from_bytes(rest)?,
            WITH_STREAMS => {
                let (streams, rest) = postcard::take_from_bytes::<StreamTableV3>(rest)?;
                (streams.into(), rest)
            }
            _ => (
                StreamTable::with_default_stream(header.position.records),
                rest,
            ),
        };
        Ok(Self {
            header,
            streams,
            rest,
        })
    }
}

/// A log's streams as they are after one entry.
pub struct StreamTableAtEntry {
    pub streams: StreamTable,
    /// The last entry that `streams` includes.
    pub seq: u64,
}

/// The streams in the first usable copy of the snapshot. If there is none and the journal still has
/// its first entry, returns the streams of an empty log.
pub fn read_streams(journal: &ReadOnlyJournal) -> Result<StreamTableAtEntry> {
    for name in FILES {
        let copy = FORMAT.read_with(journal.disk(), name, |version, bytes| {
            let head = SnapshotHeaderAndStreams::decode(version, bytes)?;
            Ok((head.header, head.streams))
        });
        match copy {
            Ok(Some((header, streams))) if header.require_match(journal, name).is_ok() => {
                return Ok(StreamTableAtEntry {
                    streams: streams.indexed(),
                    seq: header.position.seq,
                });
            }
            Err(error) if error.code() != ErrorCode::Damaged => return Err(error),
            _ => {}
        }
    }
    if journal.manifest.lacks_history() {
        return Err(damaged(format!(
            "{:?} has no usable snapshot of its streams",
            journal.disk().location()
        )));
    }
    Ok(StreamTableAtEntry {
        streams: StreamTable::with_default_stream(0),
        seq: 0,
    })
}
