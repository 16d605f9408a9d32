//! The file that lists a journal's segments. Without it, a lost segment would look like a shorter
//! log.

use std::ops::RangeInclusive;

use embarcadero_protocol::{Result, StreamScope};
use serde::{Deserialize, Serialize};

use super::file_format::VersionedFileCodec;
use super::segment_format::segment_number;
use super::{Disk, LogPosition, SegmentHeader, damaged, segment_name};

/// Release 0.1 writes version 2. Version 3 added `committee_durable`.
const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCMAN").with_versions(2, &[&[0]]);

/// The journal's segments, and how far they are known to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalManifest {
    /// The log's id.
    pub log_id: u128,
    /// The first segment that retention has kept.
    pub first_segment: u64,
    /// The last segment, or zero in a log that has no segment yet.
    pub last_segment: u64,
    /// Every entry before this position was on disk when the manifest was written.
    pub durable: LogPosition,
    /// Whether `durable` is the end of the journal, as it is after a clean stop.
    pub is_closed: bool,
    /// Whether there may be streams beside the default one. While there are none, the record count
    /// of a [`LogPosition`] is the default stream's.
    pub has_streams: bool,
    /// In a member's journal, the last entry that is known to be durable in the committee or the
    /// cluster. The log may continue without the later entries. In any other journal this is `None`, and all that
    /// is on disk is durable.
    pub committee_durable: Option<u64>,
}

impl JournalManifest {
    /// The name of the manifest's file.
    pub const FILE: &str = "manifest";

    /// True if every record of the journal is in the scope. The record count of a [`LogPosition`]
    /// is then the scope's own, and a reader of the scope needs no index.
    pub fn is_all_in(&self, scope: StreamScope) -> bool {
        scope == StreamScope::All || (scope == StreamScope::DEFAULT && !self.has_streams)
    }

    /// The numbers of the journal's segments.
    pub fn segments(&self) -> RangeInclusive<u64> {
        self.first_segment..=self.last_segment
    }

    /// Whether retention has removed the log's first entries.
    pub fn is_trimmed(&self) -> bool {
        self.first_segment > 1
    }

    /// The directory's manifest, or `None` if the directory holds no journal.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        let manifest: Self = match FORMAT.read(disk, Self::FILE)? {
            Some(manifest) => manifest,
            None if Self::segments_in(disk)?.is_empty() => return Ok(None),
            // A server may be creating the log right now. It writes the manifest before the first
            // segment, so a second read finds the manifest.
            None => FORMAT
                .read(disk, Self::FILE)?
                .ok_or_else(|| damaged(format!("{:?} is missing", disk.path(Self::FILE))))?,
        };
        if !manifest.is_in_range() {
            let path = disk.path(Self::FILE);
            return Err(damaged(format!(
                "{path:?} has numbers that no log can have"
            )));
        }
        Ok(Some(manifest))
    }

    fn is_in_range(&self) -> bool {
        self.last_segment < LogPosition::LIMIT
            && (1..=self.last_segment.max(1)).contains(&self.first_segment)
            && self.durable.is_in_range()
    }

    /// Reconstructs a lost manifest from the directory's segments, if any has an intact header.
    pub fn reconstruct(disk: &dyn Disk) -> Result<Option<Self>> {
        let numbers = Self::segments_in(disk)?;
        let log_id = numbers.iter().rev().find_map(|&number| {
            let mut bytes = [0; SegmentHeader::LEN as usize];
            disk.open(&segment_name(number), false)
                .and_then(|file| file.read(0, &mut bytes))
                .ok()?;
            let (header, _version) = SegmentHeader::decode(&bytes)?;
            Some(header.log_id)
        });
        Ok(log_id.map(|log_id| Self {
            log_id,
            first_segment: numbers[0],
            last_segment: numbers[numbers.len() - 1],
            durable: LogPosition::default(),
            is_closed: false,
            has_streams: true,
            committee_durable: None,
        }))
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(Self::FILE, "manifest.spare", &FORMAT.encode(self))
    }

    /// The numbers of the segments whose files are in a directory, in ascending order.
    pub fn segments_in(disk: &dyn Disk) -> Result<Vec<u64>> {
        let mut numbers: Vec<_> = disk
            .names()?
            .iter()
            .filter_map(|name| segment_number(name))
            .collect();
        numbers.sort_unstable();
        Ok(numbers)
    }
}
