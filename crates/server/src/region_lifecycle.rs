//! A data directory's region: finding the one that the last server left, placing a new one, and
//! clearing one away.

use std::path::Path;

use embarcadero_protocol::{Error, RegionIdentity, Result};
use embarcadero_shm::{CandidateLocation, MemberSlotState, Region, RegionGeometry};
use embarcadero_storage::history::region_file::{MemberIdentity, RegionFile};
use embarcadero_storage::journal::Disk;

use crate::settings::ResolvedSettings;

/// What to do about a member's damaged directory.
pub const RECOPY_HELP: &str = "if another member has the log, empty the directory by moving its files elsewhere, and start the member, which then copies the log; keep those files until it has caught up";

pub fn random_id() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::system("choose a random id"))?;
    Ok(u128::from_le_bytes(bytes))
}

/// Whether a region has nothing that its journals have not.
pub fn is_disposable(region: &Region) -> bool {
    region.active_slot().state() == MemberSlotState::Stopped
        || region.policy().is_follower
        || region
            .committee()
            .is_some_and(|committee| committee.is_closing())
}

pub fn committee_region_in_use(region: &Region) -> Error {
    Error::invalid(format!("this directory is that of a member whose committee still has its region, {:?}", region.path()))
        .with_help("start it with --member and that committee's settings; to change those, first stop every member cleanly")
}

/// Refuses to go on with a member's directory unless each of its fellows is among `members`, or has been
/// given up in so many words.
pub fn require_members_accounted_for(
    locator: Option<&RegionFile>,
    without: &[String],
    members: &[&str],
) -> Result<()> {
    let Some(MemberIdentity {
        names, slot: seat, ..
    }) = locator.and_then(|it| it.member.as_ref())
    else {
        return Ok(());
    };
    let is_dropped = |name: &&String| {
        **name != names[*seat] && !members.contains(&name.as_str()) && !without.contains(name)
    };
    let dropped: Vec<_> = names
        .iter()
        .filter(is_dropped)
        .map(String::as_str)
        .collect();
    if dropped.is_empty() {
        return Ok(());
    }
    let why = format!(
        "this directory is that of {:?} in the committee {names:?}, and {dropped:?} may have entries that it lacks",
        names[*seat]
    );
    Err(Error::invalid(why).with_help(format!(
        "start it with --member and the whole list; or, to give those members up for good, pass --without {}",
        dropped.join(",")
    )))
}

/// The region that a crash has left of this log, with all that was ordered in it.
pub fn surviving_region(locator: Option<&RegionFile>, log: u128) -> Result<Option<Region>> {
    let locator = locator.filter(|it| it.has_journal && it.identity().log == log);
    match locator.map(RegionFile::open_region).transpose()?.flatten() {
        Some(region) if is_disposable(&region) => Ok(None),
        Some(region) if region.member().is_some() => Err(committee_region_in_use(&region)),
        Some(region) if !region.is_owned_by_this_user() => Err(
            Error::file("adopt", region.path())("it belongs to another user")
                .with_help("start the server as the user that ran it before"),
        ),
        region => Ok(region),
    }
}

/// Removes the region that a locator names, if it is still there and is not another directory's.
pub fn remove_previous_region(locator: &RegionFile) -> Result<()> {
    locator.remove_region().map_err(|error| {
        Error::from(error).with_context("cannot clear away the last server's region")
    })
}

/// After a start has failed, removes a region in which no sequencer has ever started. No server
/// adopts such a region, so it would only hold memory.
pub fn remove_if_unused(region: &Region) {
    if region.active_slot().term() == 0
        && let Err(error) = region.remove()
    {
        tracing::warn!("{error}");
    }
}

/// Replaces the region of the locator `before` with one for the new `locator`.
pub fn replace_region(
    disk: &dyn Disk,
    settings: &ResolvedSettings,
    mut locator: RegionFile,
    before: Option<&RegionFile>,
) -> Result<Region> {
    let name = format!("embarcadero-{:032x}", random_id()?);
    if let Some(before) = before {
        refuse_impossible_settings(settings, &name, before)?;
        remove_previous_region(before)?;
    }
    // First, so that a crash cannot leave a region that nothing points to.
    create_region(settings, &name, locator.identity(), |path| {
        locator.path = path.into();
        locator.write(disk)
    })
}

/// Makes a region at the best site that has room for it, which is first shown to `announce`.
pub fn create_region(
    settings: &ResolvedSettings,
    name: &str,
    identity: RegionIdentity,
    mut announce: impl FnMut(&Path) -> Result<()>,
) -> Result<Region> {
    let mut create = |site: Result<CandidateLocation, embarcadero_shm::RegionError>| {
        let site = site.map_err(Error::from)?;
        let geometry = geometry(settings, site.size())?;
        announce(site.path())?;
        Ok::<_, Error>(
            Region::create(&site, geometry, settings.coherence, identity).map_err(Error::from),
        )
    };
    let mut sites = settings.placement().locations(name);
    let last_resort = sites.pop().expect("there is always a site to try");
    for site in sites {
        if let Ok(site) = site
            && geometry(settings, site.size()).is_ok()
        {
            match create(Ok(site))? {
                Ok(region) => return Ok(region),
                Err(error) => tracing::warn!("not using huge pages: {error}"),
            }
        }
    }
    create(last_resort)?
}

pub fn geometry(settings: &ResolvedSettings, size: u64) -> Result<RegionGeometry> {
    let geometry = RegionGeometry::fit(size, settings.lanes.0 as u16, settings.member_slots())
        .map_err(Error::from)?;
    settings.limits(&geometry).map(|_| geometry)
}

/// With the journal off, the last region is all there is of its log. Settings that could not work
/// even in its place must not cost that.
fn refuse_impossible_settings(
    settings: &ResolvedSettings,
    name: &str,
    before: &RegionFile,
) -> Result<()> {
    use embarcadero_shm::RegionError::{NoSpace, Occupied};
    let Ok(Some(region)) = before.open_region() else {
        return Ok(());
    };
    settings
        .size
        .map(|size| geometry(settings, size.0))
        .transpose()?;
    let is_hopeless = |site: &Result<CandidateLocation, embarcadero_shm::RegionError>| match site {
        Err(NoSpace { wanted, free, .. }) => *wanted > free + region.size(),
        Err(Occupied { path }) => path != region.path(),
        site => site.is_err(),
    };
    let mut sites = settings.placement().locations(name);
    match sites.iter().all(is_hopeless).then(|| sites.pop()).flatten() {
        Some(Err(error)) => Err(Error::from(error)),
        _ => Ok(()),
    }
}
