//! What a journal must hold. Without this, a lost file would look like a shorter log.

use embarcadero_protocol::Result;
use serde::{Deserialize, Serialize};

use super::envelope::Envelope;
use super::format::segment_number;
use super::{Disk, Point, SegmentHeader, damaged, segment_name};

/// Version 2 added `has_streams`, and version 3 `committee_durable`.
const ENVELOPE: Envelope = Envelope {
    magic: *b"EMBRCMAN",
    additions: &[&[false as u8], &[0]],
};

/// The journal's segments, and how far they are known to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The log's id.
    pub log: u128,
    /// The first segment that retention has kept.
    pub first: u64,
    /// The last segment, or zero in a log that has none yet.
    pub last: u64,
    /// Everything before this was on disk.
    pub durable: Point,
    /// Whether that is the end, as it is after a clean stop.
    pub is_closed: bool,
    /// Whether there may be streams beside the default one. Until then, a [`Point`] counts its records.
    pub has_streams: bool,
    /// In a member's journal, the last entry that is known to be durable in the committee. The log may go on
    /// without the later ones. In any other journal, all that is on disk is durable.
    pub committee_durable: Option<u64>,
}

impl Manifest {
    /// Its file.
    pub const FILE: &str = "manifest";

    /// The directory's manifest, or `None` if the directory holds no journal.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        let manifest = match ENVELOPE.read(disk, Self::FILE)? {
            // A new log's manifest comes before its first segment, so it is looked for again.
            None if !Self::segments_in(disk)?.is_empty() => {
                let missing = || damaged(format!("{:?} is missing", disk.path(Self::FILE)));
                ENVELOPE
                    .read(disk, Self::FILE)?
                    .ok_or_else(missing)
                    .map(Some)?
            }
            manifest => manifest,
        };
        let is_possible = |it: &Self| {
            it.last < Point::LIMIT
                && (1..=it.last.max(1)).contains(&it.first)
                && it.durable.is_possible()
        };
        match manifest.as_ref().is_none_or(is_possible) {
            true => Ok(manifest),
            false => Err(damaged(format!(
                "{:?} has numbers that no log can have",
                disk.path(Self::FILE)
            ))),
        }
    }

    /// What the segments in a directory say that its manifest was, if any of them can.
    pub fn guess(disk: &dyn Disk) -> Result<Option<Self>> {
        let numbers = Self::segments_in(disk)?;
        let log = numbers.iter().rev().find_map(|&number| {
            let mut bytes = [0; SegmentHeader::LEN as usize];
            disk.open(&segment_name(number), false)
                .and_then(|file| file.read(0, &mut bytes))
                .ok()?;
            Some(SegmentHeader::decode(&bytes)?.0.log)
        });
        Ok(log.map(|log| Self {
            log,
            first: numbers[0],
            last: numbers[numbers.len() - 1],
            durable: Point::default(),
            is_closed: false,
            has_streams: true,
            committee_durable: None,
        }))
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(Self::FILE, "manifest.spare", &ENVELOPE.seal(self))
    }

    /// The segments that really are in a directory, in order.
    pub fn segments_in(disk: &dyn Disk) -> Result<Vec<u64>> {
        let mut numbers: Vec<_> = disk
            .names()?
            .iter()
            .filter_map(|it| segment_number(it))
            .collect();
        numbers.sort_unstable();
        Ok(numbers)
    }
}
