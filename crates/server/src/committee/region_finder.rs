//! A committee's region: finding it, making it, refusing one that is another's, and giving it up.

use std::path::{Path, PathBuf};
use std::time::Duration;

use embarcadero_protocol::{Error, MonotonicTime, RegionIdentity, Result, StoredToken};
use embarcadero_shm::committee::{CommitteeSharedState, MemberPhase, MemberStatusWord};
use embarcadero_shm::{BackingKind, Coherence, Region, RegionError};
use embarcadero_storage::history::committee_messages::{self, CommitteeConfig};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::controller::MemberContext;
use crate::region_lifecycle;
use crate::settings::{CommitteeSettings, ResolvedSettings};

const PREFIX: &str = "embarcadero-committee-";
/// How long members have to let go of a device whose region has been given up.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(5);

/// Stands for this start of this host.
pub fn boot_hash() -> u64 {
    xxh3_64(embarcadero_io::boot_id().as_bytes()) | 1
}

/// Where a member expects its committee.
pub struct CommitteeRegionFinder {
    /// The members need no other way to find each other, since it is made from their list.
    name: String,
    paths: Vec<PathBuf>,
    clear_by: Option<MonotonicTime>,
}

impl CommitteeRegionFinder {
    pub fn new(settings: &ResolvedSettings, roster: &CommitteeSettings) -> Result<Self> {
        let name = format!(
            "{PREFIX}{:032x}",
            xxh3_128(&committee_messages::encode(&roster.members))
        );
        let venue = Self {
            paths: settings.placement().candidate_paths(&name),
            name,
            clear_by: None,
        };
        venue.refuse_namesakes(roster).map(|()| venue)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.paths.iter().any(|it| it == path)
    }

    /// Another list gives another name. So this looks for a committee that is running on the same addresses.
    fn refuse_namesakes(&self, roster: &CommitteeSettings) -> Result<()> {
        let directories = self
            .paths
            .iter()
            .filter(|it| it.ends_with(&self.name))
            .filter_map(|it| it.parent());
        let files = directories.flat_map(std::fs::read_dir).flatten().flatten();
        let others = files.filter(|it| {
            it.file_name()
                .to_str()
                .is_some_and(|it| it.starts_with(PREFIX) && it != self.name)
        });
        for region in others
            .flat_map(|it| Region::open(&it.path()))
            .filter(Region::is_served)
        {
            let charter = region.committee().as_ref().and_then(CommitteeConfig::of);
            let shares = |it: &CommitteeConfig| {
                it.members.iter().any(|its| {
                    roster
                        .members
                        .iter()
                        .any(|ours| ours.address == its.address)
                })
            };
            charter
                .filter(shares)
                .map_or(Ok(()), |charter| require_same(&region, &charter, roster))?;
        }
        Ok(())
    }

    /// The region, if it is there or this member is the one to make it.
    pub fn find(
        &mut self,
        settings: &ResolvedSettings,
        roster: &CommitteeSettings,
        now: MonotonicTime,
    ) -> Result<Option<(Region, CommitteeConfig)>> {
        let is_founder = roster.founder() == roster.own_slot;
        for path in self.paths.iter().filter(|path| path.exists()) {
            let region = match Region::open(path) {
                Err(RegionError::NotARegion { .. }) if is_founder => {
                    Region::remove_leftover(path, RegionIdentity::default())
                        .map_err(Error::from)?;
                    continue;
                }
                Err(RegionError::NotARegion { .. }) => return Ok(None),
                Err(RegionError::Io { .. }) if !path.exists() => return Ok(None),
                region => region.map_err(Error::from)?,
            };
            let Some(committee) = region.committee() else {
                // Whether a device may be overwritten is decided as it is for a lone server.
                if region.backing() == BackingKind::Device {
                    continue;
                }
                return Err(Error::from(RegionError::Occupied { path: path.clone() }));
            };
            if !region.is_owned_by_this_user() {
                return Err(Error::file("join", path)("it belongs to another user")
                    .with_help("run every member as the same user"));
            }
            let is_stale = is_stale(&region, &committee, roster.own_slot)
                || is_abandoned(&region, &committee, roster);
            if let Some(charter) =
                CommitteeConfig::of(&committee).filter(|_| !(is_stale || committee.is_closing()))
            {
                require_same(&region, &charter, roster)?;
                return Ok(Some((region.for_member(roster.own_slot), charter)));
            }
            let is_clear = is_stale
                || region.backing() != BackingKind::Device
                || committee
                    .members
                    .iter()
                    .all(|member| member.status().phase == MemberPhase::Absent)
                || now >= *self.clear_by.get_or_insert(now + CLEAR_TIMEOUT);
            if !(is_founder && is_clear) {
                return Ok(None);
            }
            region.remove().map_err(Error::from)?;
        }
        self.clear_by = None;
        is_founder.then(|| self.found(settings, roster)).transpose()
    }

    fn found(
        &self,
        settings: &ResolvedSettings,
        roster: &CommitteeSettings,
    ) -> Result<(Region, CommitteeConfig)> {
        let CommitteeSettings {
            members,
            own_slot: me,
            copies,
            without,
            ..
        } = roster.clone();
        let secret = format!(
            "{}{:032x}{:032x}",
            StoredToken::PREFIX,
            region_lifecycle::random_id()?,
            region_lifecycle::random_id()?
        );
        let charter = CommitteeConfig {
            members,
            copies,
            founder: me,
            without,
            secret,
        };
        let region = region_lifecycle::create_region(
            settings,
            &self.name,
            RegionIdentity::default(),
            |_| Ok(()),
        )?;
        region
            .committee()
            .expect("it has seats")
            .config()
            .write(&committee_messages::encode(&charter));
        Ok((region.for_member(me), charter))
    }
}

/// Whether a region has outlived its only host, whose caches and page cache have then taken a part of it along.
fn is_stale(region: &Region, committee: &CommitteeSharedState, me: usize) -> bool {
    let boots = || {
        committee
            .members
            .iter()
            .map(|member| member.boot_id())
            .filter(|&it| it != 0)
    };
    let ours = if region.spans_hosts() {
        committee.members.get(me).map(|member| member.boot_id())
    } else {
        boots().next()
    };
    let is_written_through =
        region.backing() == BackingKind::Device && region.coherence() == Coherence::Flush;
    !is_written_through
        && ours.is_some_and(|ours| ours != 0 && ours != boot_hash() && boots().all(|it| it == ours))
}

/// Whether members with other settings have all left a region in which no term has started. It holds nothing.
fn is_abandoned(
    region: &Region,
    committee: &CommitteeSharedState,
    roster: &CommitteeSettings,
) -> bool {
    !region.spans_hosts()
        && !region.is_served()
        && region.active_slot().term() == 0
        && CommitteeConfig::of(committee)
            .is_some_and(|it| require_same(region, &it, roster).is_err())
}

fn require_same(
    region: &Region,
    charter: &CommitteeConfig,
    roster: &CommitteeSettings,
) -> Result<()> {
    let list = |members: &[committee_messages::MemberEndpoint]| {
        members
            .iter()
            .map(|member| format!("{} = {}", member.name, member.address))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let (what, theirs, ours) = match charter {
        CommitteeConfig { members, .. } if *members != roster.members => {
            ("member list", list(members), list(&roster.members))
        }
        CommitteeConfig { copies, .. } if *copies != roster.copies => (
            "committee.copies",
            copies.to_string(),
            roster.copies.to_string(),
        ),
        _ => return Ok(()),
    };
    let why = format!(
        "the committee in {:?} has a different {what}: {theirs}; this member has {ours}",
        region.path()
    );
    Err(Error::invalid(why)
        .with_help("give every member the same; to change it, first stop them all cleanly"))
}

/// Tells the others that this member has gone. If it `closes` the region, the next start makes a new one.
pub fn leave(
    MemberContext {
        region,
        committee,
        membership,
        ..
    }: &mut MemberContext,
    closes: bool,
) -> Result<()> {
    if closes {
        membership.close();
    }
    membership.publish_status(MemberStatusWord {
        is_leaving: true,
        ..MemberStatusWord::default()
    });
    // A device that has been formatted since is no longer closing.
    if closes && committee.is_closing() {
        region.remove().map_err(Error::from)
    } else {
        Ok(())
    }
}
