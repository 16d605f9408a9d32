//! A data directory's region: finding the one that the last server left, placing a new one, and
//! clearing one away.

use embarcadero_shm::{Geometry, Identity, Region, SeatState, Site};

use super::settings::Values;
use crate::client::locator::Locator;
use crate::journal::Disk;
use crate::{Error, Result};

pub fn random_id() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Error::system("choose a random id"))?;
    Ok(u128::from_le_bytes(bytes))
}

/// The region that a crash has left of this log, with all that was ordered in it.
pub fn survivor(locator: Option<&Locator>, log: u128) -> Result<Option<Region>> {
    let locator = locator.filter(|it| it.journal && it.identity().log == log);
    match locator.map(Locator::open).transpose()?.flatten() {
        Some(region) if region.seat().state() == SeatState::Stopped => Ok(None),
        Some(region) if !region.is_ours() => {
            Err(Error::file("adopt", region.path())("it belongs to another user")
                .with_help("start the server as the user that ran it before"))
        }
        region => Ok(region),
    }
}

/// Removes the region that a locator names, if it is still there.
pub fn clear_away(locator: &Locator) -> Result<()> {
    Region::remove_leftover(&locator.path, locator.identity())
        .map_err(|error| Error::region(error).within("cannot clear away the last server's region"))
}

/// Replaces the region of the locator `before` with a new one. With a journal, its entries follow `base`.
pub fn place(
    disk: &dyn Disk,
    settings: &Values,
    identity: Identity,
    base: Option<u64>,
    before: Option<&Locator>,
) -> Result<Region> {
    let name = format!("embarcadero-{:032x}", random_id()?);
    if let Some(before) = before {
        refuse_early(settings, &name, before)?;
        clear_away(before)?;
    }
    let mut locator = Locator::new(disk, identity, base, before)?;
    let mut create = |site: Result<Site, _>| {
        let site = site.map_err(Error::region)?;
        let geometry = geometry(settings, site.size())?;
        // First, so that a crash cannot leave a region that nothing points to.
        locator.path = site.path().into();
        locator.write(disk)?;
        Ok(Region::create(&site, geometry, settings.coherence, identity).map_err(Error::region))
    };
    let mut sites = settings.placement().sites(&name);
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

pub fn geometry(settings: &Values, size: u64) -> Result<Geometry> {
    let geometry = Geometry::fit(size, settings.lanes.0 as u16, 1).map_err(Error::region)?;
    settings.limits(&geometry).map(|_| geometry)
}

/// With the journal off, the last region is all there is of its log. Settings that could not work
/// even in its place must not cost that.
fn refuse_early(settings: &Values, name: &str, before: &Locator) -> Result<()> {
    use embarcadero_shm::Error::{NoSpace, Occupied};
    let Ok(Some(region)) = before.open() else { return Ok(()) };
    settings.size.map(|size| geometry(settings, size.0)).transpose()?;
    let is_hopeless = |site: &Result<Site, _>| match site {
        Err(NoSpace { wanted, free, .. }) => *wanted > free + region.size(),
        Err(Occupied { path }) => path != region.path(),
        site => site.is_err(),
    };
    let mut sites = settings.placement().sites(name);
    match sites.iter().all(is_hopeless).then(|| sites.pop()).flatten() {
        Some(Err(error)) => Err(Error::region(error)),
        _ => Ok(()),
    }
}
