//! Finds a journal's segments, whose numbers have gaps where the cleaner has merged some.
//!
//! A merged segment has the number of its first input, and its header names the last. The cleaner
//! removes the other inputs only once the merged segment is in place. So after a crash, and for a
//! moment while a server runs, a directory can have *leftovers*. Those may have records that the
//! merged segment has lost, so a journal that is opened then treats them as removed. It knows them
//! from [`MERGE_FILE`], which stays until the last is gone.
//!
//! A journal that was opened before the merge may still use the leftovers, since they have the same
//! entries at the same positions. Leftovers are removed newest first, each durably. If there were a
//! gap between two, a reader could go from one to the other past expired records, and miss the
//! entry that says so.

use std::ops::Range;
use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{
    Disk, DiskFile, JournalManifest, ReadOnlyJournal, SegmentHeader, damaged, segment_name, trimmed,
};

/// The name of a merged segment while it is written, and then of its first input until the other
/// inputs are removed.
pub const MERGE_FILE: &str = "cleaning";

/// Why a segment has no file.
pub(super) enum SegmentAbsence {
    /// Retention has removed it.
    Trimmed,
    /// Its entries are in the merged segment with this number.
    MergedInto(u64),
    Lost,
}

impl ReadOnlyJournal {
    /// A segment's header.
    pub fn header_of(&self, number: u64) -> Result<SegmentHeader> {
        Ok(self.open_segment(number)?.header)
    }

    /// The numbers of the segments, without leftovers, and with any segment that is missing.
    pub fn segment_numbers(&self) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        let mut number = self.manifest.first_segment;
        while number <= self.manifest.last_segment {
            numbers.push(number);
            number = self.number_after(number)?;
        }
        Ok(numbers)
    }

    /// The number of the next segment. If this segment's header is lost, that is the next file's.
    pub fn number_after(&self, number: u64) -> Result<u64> {
        let cleaned_before = self.manifest.cleaned_before;
        if number >= cleaned_before {
            return Ok(number + 1);
        }
        match self.header_of(number) {
            Ok(header) => Ok(header.last_number + 1),
            Err(error) if matches!(error.code(), ErrorCode::Damaged | ErrorCode::Trimmed) => {
                let existing = JournalManifest::segments_in(self.disk())?;
                let next = existing.into_iter().find(|&other| other > number);
                Ok(next.map_or(cleaned_before, |next| next.min(cleaned_before)))
            }
            Err(error) => Err(error),
        }
    }

    /// Fails unless every segment's file exists.
    pub fn require_segments(&self) -> Result<()> {
        let found = JournalManifest::segments_in(self.disk())?;
        for number in self.segment_numbers()? {
            if found.binary_search(&number).is_err() {
                return Err(self.missing_segment_error(number));
            }
        }
        Ok(())
    }

    pub(super) fn explain_absence(&self, number: u64) -> SegmentAbsence {
        let manifest = || JournalManifest::read(self.disk()).ok().flatten();
        if manifest().is_some_and(|it| (it.first_segment..it.cleaned_before).contains(&number)) {
            let existing = JournalManifest::segments_in(self.disk()).unwrap_or_default();
            for &earlier in existing.iter().rev().filter(|&&it| it < number) {
                if let Ok(Some(segment)) = self.try_open_segment(earlier)
                    && segment.header.last_number >= number
                {
                    return SegmentAbsence::MergedInto(earlier);
                }
            }
        }
        if manifest().is_some_and(|it| it.first_segment > number) {
            SegmentAbsence::Trimmed
        } else {
            SegmentAbsence::Lost
        }
    }

    /// The error for a segment that does not exist: `TRIMMED` if retention or the cleaner has
    /// removed it, and otherwise `DAMAGED`.
    pub fn missing_segment_error(&self, number: u64) -> Error {
        match self.explain_absence(number) {
            SegmentAbsence::Trimmed | SegmentAbsence::MergedInto(_) => trimmed(),
            SegmentAbsence::Lost => {
                let path = self.disk().path(&segment_name(number));
                damaged(format!("{path:?} is missing"))
            }
        }
    }

    /// Opens the segment before the segment `number`, for a copy that goes from the newest segment
    /// to the oldest while a server runs. Returns `None` if retention has removed it.
    ///
    /// The copy has a snapshot of the start of `snapshot_segment`, and needs all the entries after
    /// that. So this fails with `TRIMMED` if the cleaner has got beyond that snapshot.
    pub fn open_for_copy_before(
        &self,
        number: u64,
        snapshot_segment: u64,
    ) -> Result<Option<(u64, Arc<dyn DiskFile>)>> {
        let mut wanted = number - 1;
        while wanted >= self.manifest.first_segment {
            if let Some(file) = self.disk().find(&segment_name(wanted))? {
                let header = SegmentHeader::read(&*file);
                if header.is_some_and(|it| it.is_cleaned() && it.last_number >= snapshot_segment) {
                    return Err(trimmed());
                }
                return Ok(Some((wanted, file)));
            }
            match self.explain_absence(wanted) {
                SegmentAbsence::MergedInto(earlier) => wanted = earlier,
                SegmentAbsence::Trimmed if wanted < snapshot_segment => break,
                _ => return Err(self.missing_segment_error(wanted)),
            }
        }
        Ok(None)
    }
}

impl JournalManifest {
    /// The numbers that leftovers can have in this manifest's directory at this moment.
    pub(super) fn leftover_numbers(&self, disk: &dyn Disk) -> Result<Range<u64>> {
        let header_in = |name: &str| -> Result<Option<SegmentHeader>> {
            let header = disk
                .find(name)?
                .and_then(|file| SegmentHeader::read(&*file));
            Ok(header.filter(|header| header.log_id == self.log_id))
        };
        if self.cleaned_before > 0
            && let Some(first_input) = header_in(MERGE_FILE)?
            && let Some(merged) = header_in(&segment_name(first_input.number))?
        {
            return Ok(merged.number + 1..merged.last_number + 1);
        }
        Ok(0..0)
    }

    /// Durably removes the leftovers of merges from this manifest's directory.
    pub fn remove_leftovers(&self, disk: &dyn Disk) -> Result<()> {
        let mut covered_through = 0;
        let mut leftovers = Vec::new();
        for number in Self::segments_in(disk)? {
            if number <= covered_through {
                leftovers.push(segment_name(number));
            } else if (self.first_segment..self.cleaned_before).contains(&number)
                && let Some(file) = disk.find(&segment_name(number))?
                && let Some(header) = SegmentHeader::read(&*file)
                && (header.log_id, header.number) == (self.log_id, number)
            {
                covered_through = header.last_number;
            }
        }
        if leftovers.is_empty() {
            return Ok(());
        }
        // The merged segment's name must be on disk before its inputs are not.
        disk.sync_names()?;
        for name in leftovers.iter().rev() {
            disk.discard(name)?;
            disk.sync_names()?;
        }
        Ok(())
    }
}
