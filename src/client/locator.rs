//! The file in a data directory that says where the log's region is.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use embarcadero_shm::Identity;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub const FILE: &str = "region.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Locator {
    version: u32,
    pub path: PathBuf,
    log: u128,
    incarnation: u64,
    /// The device and inode of the directory that this was written in. A copy has others.
    home: (u64, u64),
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

fn home(dir: &Path) -> Result<(u64, u64)> {
    fs::metadata(dir).map(|it| (it.dev(), it.ino())).map_err(Error::file("examine", dir))
}

impl Locator {
    /// The directory's region, if it has one. A copied directory has none, whatever its file says.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let file = dir.join(FILE);
        let text = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(Error::file("read", &file))?,
        };
        let damaged = |error| {
            Error::file("understand", &file)(error).with_help("if no server is running, remove it")
        };
        let Versioned { version } = serde_json::from_slice(&text).map_err(damaged)?;
        if version != VERSION {
            let why = format!("it has format version {version}, and this build reads {VERSION}");
            return Err(Error::file("understand", &file)(why).with_help("use a later release"));
        }
        let locator: Self = serde_json::from_slice(&text).map_err(damaged)?;
        Ok((locator.home == home(dir)?).then_some(locator))
    }

    /// Replaces the file in one step.
    pub fn write(dir: &Path, path: &Path, Identity { log, incarnation }: Identity) -> Result<()> {
        let locator =
            Self { version: VERSION, path: path.into(), log, incarnation, home: home(dir)? };
        let (draft, file) = (dir.join("region.json.new"), dir.join(FILE));
        let text = serde_json::to_string(&locator).map_err(Error::file("record", path))?;
        // Synced, so that a power cut cannot leave an empty file that stops the next start.
        fs::write(&draft, text + "\n")
            .and_then(|()| fs::File::open(&draft)?.sync_all())
            .and_then(|()| fs::rename(&draft, &file))
            .map_err(Error::file("write", &file))
    }

    pub fn identity(&self) -> Identity {
        Identity { log: self.log, incarnation: self.incarnation }
    }
}
