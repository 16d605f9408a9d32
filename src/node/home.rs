//! A server's hold on its data directory and its region, and the cleaning up of both.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use embarcadero_shm::{Geometry, Identity, Region, Site};

use super::settings::Values;
use crate::client::admin::SOCKET;
use crate::client::locator::{self, Locator};
use crate::{Error, Result, sys};

pub struct Home {
    pub dir: PathBuf,
    pub region: Region,
    /// The directory itself is what is locked, so there is no lock file for anyone to delete.
    lock: File,
}

impl Home {
    /// Takes the directory, and begins a new log in a new region.
    pub fn create(dir: &Path, settings: &Values) -> Result<Self> {
        fs::create_dir_all(dir).map_err(Error::file("create the directory", dir))?;
        let dir = std::path::absolute(dir).map_err(Error::file("resolve", dir))?;
        let lock = File::open(&dir).map_err(Error::file("open", &dir))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::file("serve", &dir)("another server is already serving it")
                    .with_help("stop that one, or choose another directory")
            }
            TryLockError::Error(error) => Error::file("lock", &dir)(error),
        })?;
        if let Some(left) = Locator::read(&dir)? {
            Region::remove_leftover(&left.path, left.identity()).map_err(|error| {
                Error::region(error).within("cannot clear away the last server's region")
            })?;
            tracing::warn!(
                "the last server did not stop cleanly; with the journal off, its log is gone"
            );
        }
        let region = place_region(&dir, settings).inspect_err(|_| forget(&dir))?;
        Ok(Self { dir, region, lock })
    }

    pub fn listen(&self, mode: u32) -> Result<UnixListener> {
        let socket = self.dir.join(SOCKET);
        let _ = fs::remove_file(&socket);
        sys::with_short_path(&self.dir, SOCKET, UnixListener::bind)
            .and_then(|listener| {
                fs::set_permissions(&socket, Permissions::from_mode(mode)).map(|()| listener)
            })
            .map_err(Error::file("listen on", &socket))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        match self.region.remove() {
            Ok(()) => forget(&self.dir),
            Err(error) => tracing::error!("{error}"),
        }
        // Closing is not enough while a forked child shares the open file.
        let _ = self.lock.unlock();
    }
}

fn forget(dir: &Path) {
    for name in [SOCKET, locator::FILE] {
        let _ = fs::remove_file(dir.join(name));
    }
}

fn place_region(dir: &Path, settings: &Values) -> Result<Region> {
    let mut log = [0; 16];
    getrandom::fill(&mut log).map_err(Error::system("choose the log's id"))?;
    let identity = Identity { log: u128::from_le_bytes(log), incarnation: 1 };
    let create = |site: Result<Site, _>| {
        let site = site.map_err(Error::region)?;
        let geometry =
            Geometry::fit(site.size(), settings.lanes.0 as u16, 1).map_err(Error::region)?;
        // First, so that a crash cannot leave a region that nothing points to.
        Locator::write(dir, site.path(), identity)?;
        Region::create(&site, geometry, settings.coherence, identity).map_err(Error::region)
    };
    let mut sites = settings.placement().sites(&format!("embarcadero-{:032x}", identity.log));
    let last_resort = sites.pop().expect("there is always a site to try");
    for site in sites {
        match create(site) {
            Ok(region) => return Ok(region),
            Err(error) => tracing::warn!("not using huge pages: {error}"),
        }
    }
    create(last_resort)
}
