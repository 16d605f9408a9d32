//! Finds a committee's region, creates it if this member is the founder, and refuses the region of
//! a committee with other settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use embarcadero_protocol::{Error, MonotonicTime, RegionIdentity, Result, StoredToken};
use embarcadero_shm::committee::{CommitteeSharedState, MemberReadinessPhase};
use embarcadero_shm::{Coherence, Region, RegionBackingKind, RegionError};
use embarcadero_storage::history::committee_messages::{self, CommitteeConfig, MemberEndpoint};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::region_lifecycle;
use crate::settings::{CommitteeSettings, ResolvedSettings};

/// The start of the file name of every committee's region.
const NAME_PREFIX: &str = "embarcadero-committee-";
/// How long the founder waits for the other members to leave a device whose region has been closed.
const VACATE_TIMEOUT: Duration = Duration::from_secs(5);

/// Identifies this boot of this host. It is never zero.
pub(super) fn boot_hash() -> u64 {
    xxh3_64(embarcadero_io::boot_id().as_bytes()) | 1
}

/// Looks for a committee's region in the places where the settings allow it to be.
pub(super) struct CommitteeRegionFinder {
    /// The region's file name. It is a hash of the member list, so the members need no other way to
    /// find each other.
    name: String,
    paths: Vec<PathBuf>,
    vacate_deadline: Option<MonotonicTime>,
}

impl CommitteeRegionFinder {
    /// Fails if a committee with another member list is running on one of the same addresses.
    pub fn new(settings: &ResolvedSettings, committee: &CommitteeSettings) -> Result<Self> {
        let hash = xxh3_128(&committee_messages::encode(&committee.members));
        let name = format!("{NAME_PREFIX}{hash:032x}");
        let finder = Self {
            paths: settings.placement().candidate_paths(&name),
            name,
            vacate_deadline: None,
        };
        finder.refuse_overlapping_committees(committee)?;
        Ok(finder)
    }

    /// True if this committee's region may be at `path`.
    pub fn searches(&self, path: &Path) -> bool {
        self.paths.iter().any(|candidate| candidate == path)
    }

    /// A different member list gives a different file name, so a member with a wrong list would
    /// never meet its committee. This looks for that committee among the neighbouring files.
    fn refuse_overlapping_committees(&self, committee: &CommitteeSettings) -> Result<()> {
        let is_own_address = |theirs: &MemberEndpoint| {
            let mut members = committee.members.iter();
            members.any(|ours| ours.address == theirs.address)
        };
        for path in self.other_committees_paths() {
            if let Ok(region) = Region::open(&path)
                && region.is_served()
                && let Some(config) = region.committee().as_ref().and_then(CommitteeConfig::of)
                && config.members.iter().any(is_own_address)
            {
                require_same_settings(&region, &config, committee)?;
            }
        }
        Ok(())
    }

    /// The regions of other committees, in the directories where this committee's may be.
    fn other_committees_paths(&self) -> Vec<PathBuf> {
        let mut others = Vec::new();
        for path in &self.paths {
            if path.ends_with(&self.name)
                && let Some(directory) = path.parent()
                && let Ok(files) = std::fs::read_dir(directory)
            {
                for file in files.flatten() {
                    if let Some(name) = file.file_name().to_str()
                        && name.starts_with(NAME_PREFIX)
                        && name != self.name
                    {
                        others.push(file.path());
                    }
                }
            }
        }
        others
    }

    /// Opens the committee's region for this member. If there is no usable region, the founder
    /// creates one, and any other member gets `None` and must try again later.
    pub fn find_or_create(
        &mut self,
        settings: &ResolvedSettings,
        committee: &CommitteeSettings,
        now: MonotonicTime,
    ) -> Result<Option<(Region, CommitteeConfig)>> {
        let is_founder = committee.is_founder();
        for path in self.paths.iter().filter(|path| path.exists()) {
            let region = match Region::open(path) {
                Ok(region) => region,
                Err(RegionError::NotARegion { .. }) if is_founder => {
                    Region::remove_leftover(path, RegionIdentity::default())?;
                    continue;
                }
                Err(RegionError::NotARegion { .. }) => return Ok(None),
                Err(RegionError::Io { .. }) if !path.exists() => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            let Some(shared) = region.committee() else {
                // Creating the region decides whether a device may be overwritten, as it does for a
                // lone server.
                if region.backing() == RegionBackingKind::Device {
                    continue;
                }
                return Err(RegionError::Occupied { path: path.clone() }.into());
            };
            if !region.is_owned_by_this_user() {
                return Err(Error::file("join", path)("it belongs to another user")
                    .with_help("run every member as the same user"));
            }

            let is_dead = has_outlived_its_host(&region, &shared, committee.own_slot)
                || is_abandoned(&region, &shared, committee);
            if let Some(config) = CommitteeConfig::of(&shared)
                && !is_dead
                && !shared.is_closing()
            {
                require_same_settings(&region, &config, committee)?;
                return Ok(Some((region.for_member(committee.own_slot), config)));
            }

            // The region is unusable, and the founder replaces it. On a device the new region
            // overwrites the old one, so the other members must have left that first.
            let mut members = shared.members.iter();
            let may_remove = is_dead
                || region.backing() != RegionBackingKind::Device
                || members.all(|member| member.status().phase == MemberReadinessPhase::Absent)
                || now >= *self.vacate_deadline.get_or_insert(now + VACATE_TIMEOUT);
            if !is_founder || !may_remove {
                return Ok(None);
            }
            region.remove()?;
        }
        self.vacate_deadline = None;
        if is_founder {
            self.create(settings, committee).map(Some)
        } else {
            Ok(None)
        }
    }

    fn create(
        &self,
        settings: &ResolvedSettings,
        committee: &CommitteeSettings,
    ) -> Result<(Region, CommitteeConfig)> {
        let config = CommitteeConfig {
            members: committee.members.clone(),
            copies: committee.copies,
            founder: committee.own_slot,
            without: committee.without.clone(),
            secret: format!(
                "{}{:032x}{:032x}",
                StoredToken::PREFIX,
                region_lifecycle::random_id()?,
                region_lifecycle::random_id()?
            ),
        };
        // The founder sets the identity later, when it has chosen the journal to continue.
        let identity = RegionIdentity::default();
        let region = region_lifecycle::create_region(settings, &self.name, identity, |_| Ok(()))?;
        let shared = region.committee().expect("the settings are a member's");
        shared.config().write(&committee_messages::encode(&config));
        Ok((region.for_member(committee.own_slot), config))
    }
}

/// True if the region was used by only one host, which has rebooted since. Whatever was in that
/// host's CPU caches and page cache is then missing from the region.
fn has_outlived_its_host(region: &Region, shared: &CommitteeSharedState, own_slot: usize) -> bool {
    if region.backing() == RegionBackingKind::Device && region.coherence() == Coherence::Flush {
        // Every store has been written through to the device.
        return false;
    }
    let mut boots = shared
        .members
        .iter()
        .map(|member| member.boot_id())
        .filter(|&boot| boot != 0);
    let this_hosts_boot = if region.spans_hosts() {
        shared.members.get(own_slot).map(|member| member.boot_id())
    } else {
        boots.clone().next()
    };
    this_hosts_boot.is_some_and(|recorded| {
        recorded != 0 && recorded != boot_hash() && boots.all(|boot| boot == recorded)
    })
}

/// True if members with other settings have all left a region in which no term has started. Such a
/// region holds no entry.
fn is_abandoned(
    region: &Region,
    shared: &CommitteeSharedState,
    committee: &CommitteeSettings,
) -> bool {
    !region.spans_hosts()
        && !region.is_served()
        && region.active_slot().term() == 0
        && CommitteeConfig::of(shared)
            .is_some_and(|config| require_same_settings(region, &config, committee).is_err())
}

/// Fails if the committee in a region has another member list, or another number of copies, than
/// this member's settings.
fn require_same_settings(
    region: &Region,
    config: &CommitteeConfig,
    committee: &CommitteeSettings,
) -> Result<()> {
    let mismatch = |setting: &str, theirs: String, ours: String| {
        Error::invalid(format!(
            "the committee in {:?} has a different {setting}: {theirs}; this member has {ours}",
            region.path()
        ))
        .with_help(
            "give every member the same setting; to change it, first stop all members cleanly",
        )
    };
    if config.members != committee.members {
        let theirs = format_members(&config.members);
        let ours = format_members(&committee.members);
        return Err(mismatch("member list", theirs, ours));
    }
    if config.copies != committee.copies {
        let theirs = config.copies.to_string();
        let ours = committee.copies.to_string();
        return Err(mismatch("committee.copies", theirs, ours));
    }
    Ok(())
}

fn format_members(members: &[MemberEndpoint]) -> String {
    let rows: Vec<_> = members
        .iter()
        .map(|member| format!("{} = {}", member.name, member.address))
        .collect();
    rows.join(", ")
}
