//! A committee's region: finding it, making it, refusing one that is another's, and giving it up.

use std::path::{Path, PathBuf};
use std::time::Duration;

use embarcadero_protocol::{Error, Identity, Result, Tick, Token};
use embarcadero_shm::committee::{Bulletin, Committee, Role};
use embarcadero_shm::{Backing, Coherence, Error as RegionError, Region};
use embarcadero_storage::history::notes::{self, Charter};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::steward::Sitting;
use crate::home;
use crate::settings::{Roster, Values};

const PREFIX: &str = "embarcadero-committee-";
/// How long members have to let go of a device whose region has been given up.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(5);

/// Stands for this start of this host.
pub fn boot() -> u64 {
    xxh3_64(embarcadero_io::boot_id().as_bytes()) | 1
}

/// Where a member expects its committee.
pub struct Venue {
    /// The members need no other way to find each other, since it is made from their list.
    name: String,
    paths: Vec<PathBuf>,
    clear_by: Option<Tick>,
}

impl Venue {
    pub fn new(settings: &Values, roster: &Roster) -> Result<Self> {
        let name = format!("{PREFIX}{:032x}", xxh3_128(&notes::encode(&roster.members)));
        let venue = Self {
            paths: settings.placement().candidates(&name),
            name,
            clear_by: None,
        };
        venue.refuse_namesakes(roster).map(|()| venue)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.paths.iter().any(|it| it == path)
    }

    /// Another list gives another name. So this looks for a committee that is running on the same addresses.
    fn refuse_namesakes(&self, roster: &Roster) -> Result<()> {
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
            let charter = region.committee().as_ref().and_then(Charter::of);
            let shares = |it: &Charter| {
                it.members
                    .iter()
                    .any(|its| roster.members.iter().any(|ours| ours.1 == its.1))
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
        settings: &Values,
        roster: &Roster,
        now: Tick,
    ) -> Result<Option<(Region, Charter)>> {
        let is_founder = roster.founder() == roster.me;
        for path in self.paths.iter().filter(|path| path.exists()) {
            let region = match Region::open(path) {
                Err(RegionError::NotARegion { .. }) if is_founder => {
                    Region::remove_leftover(path, Identity::default()).map_err(Error::from)?;
                    continue;
                }
                Err(RegionError::NotARegion { .. }) => return Ok(None),
                Err(RegionError::Io { .. }) if !path.exists() => return Ok(None),
                region => region.map_err(Error::from)?,
            };
            let Some(committee) = region.committee() else {
                // Whether a device may be overwritten is decided as it is for a lone server.
                if region.backing() == Backing::Device {
                    continue;
                }
                return Err(Error::from(RegionError::Occupied { path: path.clone() }));
            };
            if !region.is_ours() {
                return Err(Error::file("join", path)("it belongs to another user")
                    .with_help("run every member as the same user"));
            }
            let is_stale = is_stale(&region, &committee, roster.me)
                || is_abandoned(&region, &committee, roster);
            if let Some(charter) =
                Charter::of(&committee).filter(|_| !(is_stale || committee.is_closing()))
            {
                require_same(&region, &charter, roster)?;
                return Ok(Some((region.through(roster.me), charter)));
            }
            let is_clear = is_stale
                || region.backing() != Backing::Device
                || committee
                    .members
                    .iter()
                    .all(|member| member.bulletin().role == Role::Absent)
                || now >= *self.clear_by.get_or_insert(now + CLEAR_TIMEOUT);
            if !(is_founder && is_clear) {
                return Ok(None);
            }
            region.remove().map_err(Error::from)?;
        }
        self.clear_by = None;
        is_founder.then(|| self.found(settings, roster)).transpose()
    }

    fn found(&self, settings: &Values, roster: &Roster) -> Result<(Region, Charter)> {
        let Roster {
            members,
            me,
            copies,
            without,
            ..
        } = roster.clone();
        let secret = format!(
            "{}{:032x}{:032x}",
            Token::PREFIX,
            home::random_id()?,
            home::random_id()?
        );
        let charter = Charter {
            members,
            copies,
            founder: me,
            without,
            secret,
        };
        let region = home::create(settings, &self.name, Identity::default(), |_| Ok(()))?;
        region
            .committee()
            .expect("it has seats")
            .charter()
            .write(&notes::encode(&charter));
        Ok((region.through(me), charter))
    }
}

/// Whether a region has outlived its only host, whose caches and page cache have then taken a part of it along.
fn is_stale(region: &Region, committee: &Committee, me: usize) -> bool {
    let boots = || {
        committee
            .members
            .iter()
            .map(|member| member.boot())
            .filter(|&it| it != 0)
    };
    let ours = match region.spans_hosts() {
        true => committee.members.get(me).map(|member| member.boot()),
        false => boots().next(),
    };
    let is_written_through =
        region.backing() == Backing::Device && region.coherence() == Coherence::Flush;
    !is_written_through
        && ours.is_some_and(|ours| ours != 0 && ours != boot() && boots().all(|it| it == ours))
}

/// Whether members with other settings have all left a region in which no term has started. It holds nothing.
fn is_abandoned(region: &Region, committee: &Committee, roster: &Roster) -> bool {
    !region.spans_hosts()
        && !region.is_served()
        && region.seat().term() == 0
        && Charter::of(committee).is_some_and(|it| require_same(region, &it, roster).is_err())
}

fn require_same(region: &Region, charter: &Charter, roster: &Roster) -> Result<()> {
    let list = |members: &[notes::Entrant]| {
        members
            .iter()
            .map(|(name, address)| format!("{name} = {address}"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let (what, theirs, ours) = match charter {
        Charter { members, .. } if *members != roster.members => {
            ("member list", list(members), list(&roster.members))
        }
        Charter { copies, .. } if *copies != roster.copies => (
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
    Sitting {
        region,
        committee,
        membership,
        ..
    }: &mut Sitting,
    closes: bool,
) -> Result<()> {
    if closes {
        membership.close();
    }
    membership.post(Bulletin {
        is_leaving: true,
        ..Bulletin::default()
    });
    // A device that has been formatted since is no longer closing.
    if closes && committee.is_closing() {
        region.remove().map_err(Error::from)
    } else {
        Ok(())
    }
}
