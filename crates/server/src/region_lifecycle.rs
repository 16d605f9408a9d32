//! The life cycle of a data directory's region: finding the region that the previous server has
//! left, deciding whether it is still needed, removing it, and creating a new one.

use std::path::Path;

use embarcadero_protocol::{Entry, Error, GlobalSeq, LogTimestamp, RegionIdentity, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{
    MemberSlotState, MemberSlotWriter, Region, RegionError, RegionGeometry, RegionLocationCandidate,
};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::{CLUSTER_FILE, Disk};

use crate::settings::ResolvedSettings;

/// What to do about a member's damaged directory.
pub(crate) const RECOPY_HELP: &str = "if another member has the log, empty the directory by moving \
    its files elsewhere, and start the member, which then copies the log; keep those files until \
    the member has caught up";

/// Returns 128 bits from the operating system's random source.
pub(crate) fn random_id() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::system("choose a random id"))?;
    Ok(u128::from_le_bytes(bytes))
}

/// Returns the id of a new log. Its top bit is set so that every id has the same encoded length,
/// without which file sizes, and so simulations, would differ from run to run.
pub(crate) fn new_log_id() -> Result<u128> {
    Ok(random_id()? | 1 << 127)
}

/// The highest incarnation that a directory has used. The `region` file can be ahead of the
/// journal, if its incarnation's first entry never reached the disk.
pub(crate) fn last_incarnation(region_file: Option<&RegionLocatorFile>, in_journal: u64) -> u64 {
    let in_file = region_file.map_or(0, |file| file.identity().incarnation);
    in_file.max(in_journal)
}

/// Commits the entry that begins an incarnation in a new region, and applies it to `state`.
pub(crate) fn begin_incarnation(
    writer: &mut MemberSlotWriter,
    state: &mut SequencerState,
    incarnation: u64,
    now: LogTimestamp,
) {
    let began = Entry::IncarnationBegan { incarnation };
    let time = state.clock.time.next(now);
    writer.append(began.encode(time));
    writer.commit();
    state.apply(&began, &[], GlobalSeq(writer.head()), time);
}

/// Keeps a region out of swap, or warns that it cannot.
pub(crate) fn lock_in_memory(region: &Region) {
    if let Err(error) = region.lock_memory() {
        tracing::warn!(
            %error,
            "cannot lock the region, so it may be swapped out; raise `ulimit -l`, or use huge pages"
        );
    }
}

/// Refuses the directory of a cluster's member, whose last entries the cluster may not have kept.
pub(crate) fn refuse_cluster_member(disk: &dyn Disk) -> Result<()> {
    if disk.find(CLUSTER_FILE)?.is_none() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{:?} belongs to a cluster's member",
        disk.location()
    ))
    .with_help(
        "start it with --member and cluster.members, and it repairs itself from the others; if a \
         majority is gone for good, see `embarcadero cluster recover`",
    ))
}

/// True if a region has no entry that the journals lack, so that removing it loses nothing.
pub(crate) fn is_disposable(region: &Region) -> bool {
    region.active_slot().state() == MemberSlotState::Stopped
        || region.policy().is_follower
        || region.policy().is_cluster
        || region
            .committee()
            .is_some_and(|committee| committee.is_closing())
}

/// The error for using a member's directory outside its committee, while the committee's region
/// still exists.
pub(crate) fn committee_region_in_use(region: &Region) -> Error {
    Error::invalid(format!(
        "this directory belongs to a member whose committee still has its region, {:?}",
        region.path()
    ))
    .with_help(
        "start the server with --member and that committee's settings; to change the settings, \
         first stop every member cleanly",
    )
}

/// Refuses a member's directory unless every other member of its last committee is among `members`,
/// or is named in `without`, the list of members that the operator has given up.
pub(crate) fn require_members_accounted_for(
    region_file: Option<&RegionLocatorFile>,
    without: &[String],
    members: &[&str],
) -> Result<()> {
    let Some(identity) = region_file.and_then(|file| file.member.as_ref()) else {
        return Ok(());
    };
    let names = &identity.names;
    let own_name = &names[identity.slot];
    let dropped: Vec<&str> = names
        .iter()
        .filter(|&name| name != own_name && !without.contains(name))
        .map(String::as_str)
        .filter(|name| !members.contains(name))
        .collect();
    if dropped.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "this directory belongs to {own_name:?} in the committee {names:?}, and {dropped:?} may \
         have entries that it lacks"
    ))
    .with_help(format!(
        "start the server with --member and the whole member list; or, to give those members up \
         for good, pass --without {}",
        dropped.join(",")
    )))
}

/// Opens the region that a lone server's crash has left of the log `log_id`. The region still has
/// every entry that was ordered in it.
pub(crate) fn surviving_region(
    region_file: Option<&RegionLocatorFile>,
    log_id: u128,
) -> Result<Option<Region>> {
    let Some(file) = region_file.filter(|file| file.has_journal && file.identity().log == log_id)
    else {
        return Ok(None);
    };
    let Some(region) = file.open_region()?.filter(|region| !is_disposable(region)) else {
        return Ok(None);
    };
    if region.member().is_some() {
        return Err(committee_region_in_use(&region));
    }
    if !region.is_owned_by_this_user() {
        let error = Error::file("adopt", region.path())("it belongs to another user");
        return Err(error.with_help("start the server as the user that ran it before"));
    }
    Ok(Some(region))
}

/// Removes the region that a `region` file names, if that region still exists and is not another
/// directory's.
pub fn remove_previous_region(region_file: &RegionLocatorFile) -> Result<()> {
    region_file
        .remove_region()
        .map_err(|error| Error::from(error).with_context("cannot remove the last server's region"))
}

/// After a start has failed, removes a region in which no term has ever started. No server adopts
/// such a region, so it would only hold memory. A committee's region stays for the other members.
pub(crate) fn remove_if_unused(region: &Region) {
    if region.member().is_none()
        && region.active_slot().term() == 0
        && let Err(error) = region.remove()
    {
        tracing::warn!("{error}");
    }
}

/// Removes the region that `previous` names, creates a region for `region_file`, and writes that
/// file with the new region's path.
pub(crate) fn replace_region(
    disk: &dyn Disk,
    settings: &ResolvedSettings,
    mut region_file: RegionLocatorFile,
    previous: Option<&RegionLocatorFile>,
) -> Result<Region> {
    let name = format!("embarcadero-{:032x}", random_id()?);
    if let Some(previous) = previous {
        refuse_impossible_settings(settings, &name, previous)?;
        remove_previous_region(previous)?;
    }
    // The file is written first, so that a crash cannot leave a region that nothing points to.
    create_region(settings, &name, region_file.identity(), |path| {
        region_file.path = path.into();
        region_file.write(disk)
    })
}

/// Creates a region at the best location that has room for it. `before_create` is called with each
/// path before that path is tried.
pub(crate) fn create_region(
    settings: &ResolvedSettings,
    name: &str,
    identity: RegionIdentity,
    mut before_create: impl FnMut(&Path) -> Result<()>,
) -> Result<Region> {
    let mut locations = settings.placement().locations(name);
    let last_resort = locations.pop().expect("there is always a location to try");
    for location in locations.into_iter().flatten() {
        let Ok(geometry) = geometry(settings, location.size()) else {
            continue;
        };
        before_create(location.path())?;
        match Region::create(&location, geometry, settings.coherence, identity) {
            Ok(region) => return Ok(region),
            Err(error) => tracing::warn!("not using huge pages: {}", Error::from(error)),
        }
    }
    let location = last_resort?;
    let geometry = geometry(settings, location.size())?;
    before_create(location.path())?;
    Region::create(&location, geometry, settings.coherence, identity).map_err(Error::from)
}

/// The geometry of a region of `size` bytes. Fails if the settings do not fit such a region.
pub fn geometry(settings: &ResolvedSettings, size: u64) -> Result<RegionGeometry> {
    let geometry = RegionGeometry::fit(size, settings.lanes.0 as u16, settings.member_slots())?;
    settings.limits(&geometry)?;
    Ok(geometry)
}

/// Fails if no new region could be created even after the previous one has been removed. With the
/// journal off, the previous region is the only copy of its log, and must not be lost for nothing.
fn refuse_impossible_settings(
    settings: &ResolvedSettings,
    name: &str,
    previous: &RegionLocatorFile,
) -> Result<()> {
    let Ok(Some(region)) = previous.open_region() else {
        return Ok(());
    };
    if let Some(size) = settings.region_size {
        geometry(settings, size.0)?;
    }
    let is_impossible = |location: &Result<RegionLocationCandidate, RegionError>| match location {
        Ok(_) => false,
        Err(RegionError::NoSpace { wanted, free, .. }) => *wanted > free + region.size(),
        Err(RegionError::Occupied { path }) => path != region.path(),
        Err(_) => true,
    };
    let mut locations = settings.placement().locations(name);
    if locations.iter().all(is_impossible)
        && let Some(Err(error)) = locations.pop()
    {
        return Err(error.into());
    }
    Ok(())
}
