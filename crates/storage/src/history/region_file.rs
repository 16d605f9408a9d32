//! The file `region` in a data directory. It says where the log's region is, and how many entries
//! each of the log's earlier incarnations passed on to the next.

use std::path::PathBuf;

use embarcadero_protocol::{
    Error, IncarnationHistory, IncarnationStart, LogTimestamp, RegionIdentity, Result,
};
use embarcadero_shm::Region;
use serde::{Deserialize, Serialize};

use crate::history::committee_messages::{ColdStartDecision, MemberJournalSummary};
use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{Directory, Disk};

/// Version 2 added `member` and `is_follower`. Release 0.1 writes version 1 for a lone server.
const FORMAT: VersionedFileCodec =
    VersionedFileCodec::new(*b"EMBRCLOC").with_versions(1, &[&[0, 0]]);
/// The most incarnations that the file lists. A client that sleeps through this many restarts
/// cannot tell which entries have survived them.
pub const MAX_HISTORY_LEN: usize = 64;

/// The contents of a data directory's file `region`.
#[derive(Clone, Serialize, Deserialize)]
pub struct RegionLocatorFile {
    /// The region's file or device.
    pub path: PathBuf,
    log_id: u128,
    /// Whether the log has a journal.
    pub has_journal: bool,
    /// The latest incarnations, oldest first. The last is the region's.
    pub history: IncarnationHistory,
    /// The directory in which the file was written. This decides only who may use the region. All
    /// other fields describe the journal, and so are true of a copy of the directory too.
    written_in: DirectoryInode,
    /// The directory from which the file was read.
    #[serde(skip)]
    read_from: DirectoryInode,
    /// The boot in which the file was written. A region in a file or on a device is still there
    /// after a power cut, but only in part, so a region from another boot is never used.
    boot_id: String,
    /// `None` unless the directory belongs to a committee's member.
    pub member: Option<DirectoryMembership>,
    /// Whether the directory is a follower's or a cluster member's, whose incarnations other
    /// servers may have chosen.
    pub is_follower: bool,
}

/// Chooses the incarnation after `last`. The number is random, so that two copies of a directory
/// continue with different incarnations whatever their clocks show.
///
/// While the wall clock is ahead of `last`, the number lies just above the time in microseconds, so
/// that a committee prefers the later of two histories. The number stays below 2^53, because
/// clients send it as a number in JSON.
pub fn incarnation_after(last: u64, now: LogTimestamp, random: u64) -> u64 {
    let microseconds = (now.0 / 1000).min(1 << 52);
    // A clock that is behind no longer tells two starts apart, so the further behind it is, the
    // larger the random part.
    let choices = last.saturating_sub(microseconds).clamp(1 << 10, 1 << 32);
    last.max(microseconds) + 1 + random % choices
}

/// Says which member of which committee a directory belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct DirectoryMembership {
    /// The names of all of the committee's members, in the order of their slots.
    pub names: Vec<String>,
    /// This member's position in `names`.
    pub slot: usize,
    /// The certificates to trust, if the members' brokers speak TLS.
    pub ca_file: Option<PathBuf>,
}

/// How many entries of an earlier incarnation are in the current one.
#[derive(Clone, Copy)]
pub struct SurvivingEntryCount {
    /// The last entry that can still be in the log.
    pub through: u64,
    /// Whether all entries up to `through` certainly are. If not, the history is too short to tell.
    pub is_exact: bool,
}

/// Tells a directory from its copies.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct DirectoryInode {
    device: u64,
    inode: u64,
}

impl DirectoryInode {
    fn of(disk: &dyn Disk) -> Result<Self> {
        let (device, inode) = disk
            .device_and_inode()
            .map_err(Error::file("examine", disk.location()))?;
        Ok(Self { device, inode })
    }
}

impl RegionLocatorFile {
    pub const FILE: &str = "region";
    pub const SPARE: &str = "region.spare";
    /// A file of the same format, for the region that a cluster's member holds ready for leading.
    pub const SPARE_REGION_FILE: &str = "region.standby";

    /// Reads the directory's file, if it has one.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        Self::read_named(disk, Self::FILE)
    }

    /// Reads the directory's [`SPARE_REGION_FILE`](Self::SPARE_REGION_FILE). That region gets its
    /// incarnation when it is put to use, so the result has whichever incarnation the region has
    /// now.
    pub fn read_spare_region(disk: &dyn Disk) -> Result<Option<Self>> {
        let mut file = Self::read_named(disk, Self::SPARE_REGION_FILE)?;
        if let Some(file) = &mut file
            && let Ok(region) = Region::open(&file.path)
            && let Some(latest) = file.history.last_mut()
        {
            latest.incarnation = region.identity().incarnation;
        }
        Ok(file)
    }

    fn read_named(disk: &dyn Disk, name: &str) -> Result<Option<Self>> {
        let read_from = DirectoryInode::of(disk)?;
        let stored = FORMAT.read::<Self>(disk, name)?;
        Ok(stored.map(|stored| Self {
            read_from,
            ..stored
        }))
    }

    /// Whether the file was written in this boot, in a directory with the same device and inode.
    pub fn is_unmoved(&self) -> bool {
        self.written_in == self.read_from && self.boot_id == embarcadero_io::boot_id()
    }

    /// Whether the directory may use and remove this region. A copy of the directory must not.
    ///
    /// A remount or a reboot can change the device number and keep the inode, but so does a
    /// snapshot of the volume. A directory with a new device number therefore counts as the
    /// original only if no server holds its member slot, and no other directory at the original's
    /// path names the region.
    fn owns_region(&self, region: &Region) -> bool {
        if self.is_unmoved() {
            return true;
        }
        let slot = self.member.as_ref().map_or(0, |member| member.slot);
        if self.written_in.inode != self.read_from.inode || region.is_member_slot_held(slot) {
            return false;
        }
        let original_path = match region.committee() {
            Some(committee) => {
                let summary = committee
                    .members
                    .get(slot)
                    .and_then(MemberJournalSummary::of);
                summary.unwrap_or_default().data_dir
            }
            None => region.data_dir(),
        };
        let Ok(directory) = Directory::open(&original_path) else {
            return true;
        };
        match Self::read(&directory) {
            Ok(Some(other)) => {
                other.read_from == self.read_from || other.identity() != self.identity()
            }
            Ok(None) => true,
            Err(_) => false,
        }
    }

    /// Removes the region, even a half-created one, if it exists and belongs to this directory.
    pub fn remove_region(&self) -> Result<(), embarcadero_shm::RegionError> {
        let is_owned = match Region::open(&self.path) {
            Ok(region) => self.owns_region(&region),
            Err(_) => self.written_in.inode == self.read_from.inode,
        };
        if !is_owned {
            return Ok(());
        }
        Region::remove_leftover(&self.path, self.identity())
    }

    /// Records the directory's current device number after a remount, so that clients use the
    /// region while a server holds it.
    pub fn record_remount(&self, disk: &dyn Disk) -> Result<()> {
        if self.is_unmoved() {
            return Ok(());
        }
        Self {
            written_in: self.read_from,
            ..self.clone()
        }
        .write(disk)
    }

    /// The file for a new region, whose `path` is set once it has been created. The region inherits
    /// the entries up to `base`, which is `None` without a journal. The history continues that of
    /// `before`, if that is the same log's.
    pub fn new(
        disk: &dyn Disk,
        identity: RegionIdentity,
        base: Option<u64>,
        before: Option<&Self>,
    ) -> Result<Self> {
        let mut history = match before {
            Some(before) if before.log_id == identity.log => before.history.clone(),
            _ => IncarnationHistory::new(),
        };
        history.drain(..history.len().saturating_sub(MAX_HISTORY_LEN - 1));
        history.push(IncarnationStart {
            incarnation: identity.incarnation,
            base: base.unwrap_or(0),
        });
        let directory = DirectoryInode::of(disk)?;
        Ok(Self {
            path: PathBuf::new(),
            log_id: identity.log,
            has_journal: base.is_some(),
            history,
            written_in: directory,
            read_from: directory,
            boot_id: embarcadero_io::boot_id().into(),
            member: None,
            is_follower: false,
        })
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        self.write_named(disk, Self::FILE)
    }

    /// Replaces the file `name`, durably.
    pub fn write_named(&self, disk: &dyn Disk, name: &str) -> Result<()> {
        if self.path.to_str().is_none() {
            return Err(Error::invalid(format!(
                "the region's path {:?} is not UTF-8",
                self.path
            )));
        }
        disk.replace(name, &Self::spare_name(name), &FORMAT.encode(self))
    }

    /// The spare of the file `name`. Each file has its own, since different
    /// threads write them.
    pub fn spare_name(name: &str) -> String {
        format!("{name}.spare")
    }

    /// Whether the directory is a lone server's, which chooses its own incarnations.
    pub fn is_lone(&self) -> bool {
        self.member.is_none() && !self.is_follower
    }

    pub fn identity(&self) -> RegionIdentity {
        RegionIdentity {
            log: self.log_id,
            incarnation: self.history.last().map_or(0, |latest| latest.incarnation),
        }
    }

    /// If the history has only the new incarnation, puts before it the incarnation that wrote the
    /// journal's last entry. Earlier incarnations stay unknown, and may be of another history.
    pub fn set_parent_incarnation(&mut self, parent: u64) {
        if self.history.len() == 1 && parent > 0 {
            self.history.insert(
                0,
                IncarnationStart {
                    incarnation: parent,
                    base: 0,
                },
            );
        }
    }

    /// Whether an incarnation is of another history, which diverged from this one at an unknown
    /// entry.
    pub fn is_foreign_incarnation(&self, incarnation: u64) -> bool {
        self.history[0].incarnation < incarnation
            && self
                .history
                .iter()
                .all(|start| start.incarnation != incarnation)
    }

    /// Whether the history is true of a journal whose last entry is `end`, written by
    /// `incarnation`. That is false if another history's files have been copied into the directory.
    /// The history that a repair leaves claims nothing about the past, and so always matches.
    pub fn matches_journal(&self, incarnation: u64, end: u64) -> bool {
        matches!(self.history[..], [only] if only.incarnation > incarnation)
            || self.surviving_entries(incarnation).through >= end
    }

    /// How many of an incarnation's entries are still in the log. A client with incarnation 0 read
    /// this journal before the directory had a `region` file, and only a member can have truncated
    /// the journal since.
    pub fn surviving_entries(&self, incarnation: u64) -> SurvivingEntryCount {
        if self.is_foreign_incarnation(incarnation) {
            return SurvivingEntryCount {
                through: 0,
                is_exact: false,
            };
        }
        let skips_parent = incarnation == 0
            && self.member.is_none()
            && matches!(self.history[..], [IncarnationStart { base: 0, .. }, _, ..]);
        let later = self
            .history
            .iter()
            .skip(skips_parent.into())
            .filter(|start| start.incarnation > incarnation);
        SurvivingEntryCount {
            through: later.map(|start| start.base).min().unwrap_or(u64::MAX),
            is_exact: self.history[0].incarnation <= incarnation + 1,
        }
    }

    /// The region, if it is still there, belongs to this directory, and a sequencer has started in
    /// it.
    pub fn open_region(&self) -> Result<Option<Region>> {
        if self.boot_id != embarcadero_io::boot_id() {
            return Ok(None);
        }
        let region = match Region::open(&self.path) {
            Err(embarcadero_shm::RegionError::NotARegion { .. }) => return Ok(None),
            Err(embarcadero_shm::RegionError::Io { source, .. })
                if source.kind() == std::io::ErrorKind::NotFound =>
            {
                return Ok(None);
            }
            region => region.map_err(Error::from)?,
        };
        let fits = region.identity() == self.identity()
            && region.geometry().is_committee == self.member.is_some()
            && region.active_slot().term() > 0
            && self.owns_region(&region);
        if !fits {
            return Ok(None);
        }
        match &self.member {
            Some(member) => Ok(Some(region.for_member(member.slot))),
            None => Ok(Some(region)),
        }
    }

    /// Whether clients may use the region. A committee's region admits them once its first entry is
    /// durable. Until then too few journals may have the entries that it inherits, and the next
    /// region may inherit fewer.
    pub fn admits_clients(&self, region: &Region) -> bool {
        let Some(committee) = region.committee() else {
            return true;
        };
        let Some(decision) = ColdStartDecision::of(&committee) else {
            return false;
        };
        // A member that was left out may have accepted another start for this incarnation.
        let start = decision.new_incarnation();
        self.history.last() == Some(&start) && region.active_slot().durable() > start.base
    }
}
