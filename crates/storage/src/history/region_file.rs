//! The file in a data directory that says where the log's region is, and what became of the
//! regions before it.

use std::path::PathBuf;

use embarcadero_protocol::{
    Error, IncarnationHistory, IncarnationStart, LogTime, RegionIdentity, Result,
};
use embarcadero_shm::Region;
use serde::{Deserialize, Serialize};

use crate::history::committee_messages::{HistoryDecision, JournalSummary};
use crate::journal::file_format::FileFormat;
use crate::journal::{Directory, Disk};

/// Version 2 added `member` and `is_follower`. Release 0.1 writes version 1 for a lone server.
const FORMAT: FileFormat = FileFormat::new(*b"EMBRCLOC").with_versions(1, &[&[0, 0]]);
/// A client that sleeps through this many restarts cannot tell what has survived them.
pub const MAX_HISTORY_LEN: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct RegionFile {
    pub path: PathBuf,
    log_id: u128,
    /// Whether the log has a journal.
    pub has_journal: bool,
    pub history: IncarnationHistory,
    /// The device and inode of the directory that this was written in. They decide only who may use the region.
    /// Everything else here describes the journal, and so is true of a copy too.
    written_in: (u64, u64),
    /// The device and inode of the directory that this was read from.
    #[serde(skip)]
    read_from: (u64, u64),
    /// A region in a file or on a device is still there after a power cut, but only in part.
    boot_id: String,
    pub member: Option<MemberIdentity>,
    /// It is a follower's, whose incarnations are another server's.
    pub is_follower: bool,
}

/// The incarnation after `last`: a random number, so that two copies of a directory go on to different ones
/// whatever their clocks show.
///
/// While the wall clock is ahead of `last`, the number lies just above the time in microseconds, so that a committee
/// prefers the later of two histories. It stays below 2^53, since clients send it as a number in JSON.
pub fn incarnation_after(last: u64, now: LogTime, random: u64) -> u64 {
    let microseconds = (now.0 / 1000).min(1 << 52);
    // A clock that is behind no longer helps to tell two starts apart, and the further behind, the less it orders.
    let choices = last.saturating_sub(microseconds).clamp(1 << 10, 1 << 32);
    last.max(microseconds) + 1 + random % choices
}

/// Which member of which committee a directory belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct MemberIdentity {
    pub names: Vec<String>,
    pub slot: usize,
    /// The certificates to trust, if the members' brokers speak TLS.
    pub ca_file: Option<PathBuf>,
}

fn directory_id(disk: &dyn Disk) -> Result<(u64, u64)> {
    disk.device_and_inode()
        .map_err(Error::file("examine", disk.location()))
}

impl RegionFile {
    pub const FILE: &str = "region";
    pub const SPARE: &str = "region.spare";

    /// Reads the directory's file, if it has one.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        let found_in = directory_id(disk)?;
        Ok(FORMAT.read::<Self>(disk, Self::FILE)?.map(|locator| Self {
            read_from: found_in,
            ..locator
        }))
    }

    /// Whether the directory has the device and inode that it had when the file was written, in this boot.
    pub fn is_unmoved(&self) -> bool {
        self.written_in == self.read_from && self.boot_id == embarcadero_io::boot_id()
    }

    /// Whether the directory may use and remove this region. A copy of the directory must do neither.
    ///
    /// A remount or a reboot can change the device number and keeps the inode, but so does a snapshot of the
    /// volume. A directory with a new device number therefore counts as the original only if no server is in its
    /// seat, and no other directory at the original's path names the region.
    fn owns_region(&self, region: &Region) -> bool {
        if self.is_unmoved() {
            return true;
        }
        let seat = self.member.as_ref().map_or(0, |seating| seating.slot);
        if self.written_in.1 != self.read_from.1 || region.is_member_slot_held(seat) {
            return false;
        }
        let original_path = match region.committee() {
            Some(committee) => {
                committee
                    .members
                    .get(seat)
                    .and_then(JournalSummary::of)
                    .unwrap_or_default()
                    .data_dir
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

    /// Removes the region, finished or not, if it is still there and belongs to this directory.
    pub fn remove_region(&self) -> Result<(), embarcadero_shm::RegionError> {
        let is_owned = match Region::open(&self.path) {
            Ok(region) => self.owns_region(&region),
            Err(_) => self.written_in.1 == self.read_from.1,
        };
        if !is_owned {
            return Ok(());
        }
        Region::remove_leftover(&self.path, self.identity())
    }

    /// Records the directory's present device number, so that clients use the region while it is served.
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

    /// One for a region that has yet to be placed, which takes over the entries up to `base`.
    pub fn new(
        disk: &dyn Disk,
        identity: RegionIdentity,
        base: Option<u64>,
        before: Option<&Self>,
    ) -> Result<Self> {
        let earlier = before
            .filter(|it| it.log_id == identity.log)
            .map_or(&[][..], |it| &it.history);
        let latest = [IncarnationStart {
            incarnation: identity.incarnation,
            base: base.unwrap_or(0),
        }];
        Ok(Self {
            path: PathBuf::new(),
            log_id: identity.log,
            has_journal: base.is_some(),
            history: [
                &earlier[earlier.len().saturating_sub(MAX_HISTORY_LEN - 1)..],
                &latest,
            ]
            .concat(),
            written_in: directory_id(disk)?,
            read_from: directory_id(disk)?,
            boot_id: embarcadero_io::boot_id().into(),
            member: None,
            is_follower: false,
        })
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        if self.path.to_str().is_none() {
            return Err(Error::invalid(format!(
                "the region's path {:?} is not UTF-8",
                self.path
            )));
        }
        disk.replace(Self::FILE, Self::SPARE, &FORMAT.encode(self))
    }

    /// Whether its directory alone has given out its incarnations.
    pub fn is_lone(&self) -> bool {
        self.member.is_none() && !self.is_follower
    }

    pub fn identity(&self) -> RegionIdentity {
        RegionIdentity {
            log: self.log_id,
            incarnation: self.history.last().map_or(0, |latest| latest.incarnation),
        }
    }

    /// Begins a lineage that has no past with the incarnation that the journal ends in. It cannot vouch for any
    /// before that one, which may be of another history.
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

    /// Whether an incarnation is of another history, which parted from this one nobody knows where.
    pub fn is_foreign_incarnation(&self, incarnation: u64) -> bool {
        self.history[0].incarnation < incarnation
            && self.history.iter().all(|it| it.incarnation != incarnation)
    }

    /// Whether its lineage is true of a journal that ends in `incarnation`, with the entry `end`. It is not if
    /// another history's files have been copied into the directory. A repair's claims nothing of the past.
    pub fn matches_journal(&self, incarnation: u64, end: u64) -> bool {
        matches!(self.history[..], [only] if only.incarnation > incarnation)
            || self.surviving_entries(incarnation).0 >= end
    }

    /// The last entry of an incarnation that can still be in the log, and whether all before it are. A client
    /// with incarnation 0 has read this journal before it had a locator, and only a member can have cut it since.
    pub fn surviving_entries(&self, incarnation: u64) -> (u64, bool) {
        if self.is_foreign_incarnation(incarnation) {
            return (0, false);
        }
        let skips_parent = incarnation == 0
            && self.member.is_none()
            && matches!(self.history[..], [IncarnationStart { base: 0, .. }, _, ..]);
        let later = self
            .history
            .iter()
            .skip(skips_parent.into())
            .filter(|it| it.incarnation > incarnation);
        (
            later.map(|it| it.base).min().unwrap_or(u64::MAX),
            self.history[0].incarnation <= incarnation + 1,
        )
    }

    /// The region, if it is still there, belongs to this directory, and a sequencer has started in it.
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
        Ok(fits.then(|| {
            self.member
                .iter()
                .fold(region, |region, it| region.for_member(it.slot))
        }))
    }

    /// Whether clients may enter its region. A committee's is open once its first entry is durable. Until then
    /// too few journals may have what it goes on from, and the next region may go on from less.
    pub fn admits_clients(&self, region: &Region) -> bool {
        // A member that was left out may have accepted another beginning for this incarnation.
        let is_begun = |beginning: IncarnationStart| {
            self.history.last() == Some(&beginning)
                && region.active_slot().durable() > beginning.base
        };
        region.committee().is_none_or(|it| {
            HistoryDecision::of(&it).is_some_and(|it| is_begun(it.new_incarnation()))
        })
    }
}
