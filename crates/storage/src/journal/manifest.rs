//! The file that lists a journal's segments. Without it, a lost segment would look like a shorter
//! log.

use std::ops::RangeInclusive;

use embarcadero_protocol::{Result, StreamScope};
use serde::{Deserialize, Serialize};

use super::file_format::VersionedFileCodec;
use super::segment_format::segment_number;
use super::{Disk, LogPosition, SegmentHeader, damaged, segment_name};

/// Release 0.1 writes version 2. Version 3 added `committee_durable` and the fields after it.
const FORMAT: VersionedFileCodec =
    VersionedFileCodec::new(*b"EMBRCMAN").with_versions(2, &[&[0; 5]]);

/// The journal's segments, and how far they are known to reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// cluster. The log may continue without the later entries. In any other journal this is
    /// `None`, and all that is on disk is durable.
    pub committee_durable: Option<u64>,
    /// Whether any entry may have removed records, or given a stream settings. It implies
    /// `has_streams`.
    pub has_removals: bool,
    /// The cleaner may have rewritten and merged the segments before this one. Zero if it has not.
    pub cleaned_before: u64,
    /// No segment has a higher [generation](SegmentHeader::generation).
    pub last_generation: u32,
    /// Whether the cleaner may have removed records by the server's retention, which another server
    /// may have kept.
    pub has_expiry: bool,
}

impl JournalManifest {
    /// The name of the manifest's file.
    pub const FILE: &str = "manifest";

    /// True if every record of the journal is in the scope. The record count of a [`LogPosition`]
    /// is then the scope's own, and a reader of the scope needs no index.
    pub fn is_all_in(&self, scope: StreamScope) -> bool {
        scope == StreamScope::All || (scope == StreamScope::DEFAULT && !self.has_streams)
    }

    /// The range of the numbers of the journal's segments.
    pub fn segments(&self) -> RangeInclusive<u64> {
        self.first_segment..=self.last_segment
    }

    /// Whether retention or the cleaner has removed entries, so that only a snapshot has their
    /// effects.
    pub fn lacks_history(&self) -> bool {
        self.first_whole_segment() > 1
    }

    /// The segment from which on the journal has every entry.
    pub fn first_whole_segment(&self) -> u64 {
        self.first_segment.max(self.cleaned_before)
    }

    /// Sets the fields that describe the cleaner's work, from the headers of a directory's
    /// segments.
    pub fn note_cleaned_segments(&mut self, disk: &dyn Disk) -> Result<()> {
        for number in Self::segments_in(disk)? {
            let file = disk.find(&segment_name(number))?;
            if let Some(header) = file.and_then(|file| SegmentHeader::read(&*file))
                && header.is_cleaned()
            {
                self.cleaned_before = self.cleaned_before.max(header.last_number + 1);
                self.last_generation = self.last_generation.max(header.generation);
            }
        }
        Ok(())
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
            && self.cleaned_before <= self.last_segment
            && self.durable.is_in_range()
    }

    /// Reconstructs a lost manifest from the directory's segments, if any has an intact header.
    pub fn reconstruct(disk: &dyn Disk) -> Result<Option<Self>> {
        let numbers = Self::segments_in(disk)?;
        let log_id = numbers.iter().rev().find_map(|&number| {
            let file = disk.open(&segment_name(number), false).ok()?;
            Some(SegmentHeader::read(&*file)?.log_id)
        });
        let Some(log_id) = log_id else {
            return Ok(None);
        };
        let mut manifest = Self {
            log_id,
            first_segment: numbers[0],
            last_segment: numbers[numbers.len() - 1],
            has_streams: true,
            has_removals: true,
            has_expiry: true,
            ..Self::default()
        };
        manifest.note_cleaned_segments(disk)?;
        manifest.last_segment = manifest.last_segment.max(manifest.cleaned_before);
        Ok(Some(manifest))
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
