//! The copies of a journal's bytes that its cleaner cannot reach, as far as its directory shows
//! them.

use embarcadero_protocol::Result;
use embarcadero_storage::journal::{CleaningStatus, Disk};

/// A broker makes an empty file with this prefix for each host that follows the log.
const FOLLOWER_PREFIX: &str = "follower-";
/// What a repair, a member's truncation and a start put before the names of what they set aside.
const SET_ASIDE_PREFIXES: [&str; 3] = ["damaged.", "aside-", "torn-"];

/// Names in the directory, in order.
#[derive(Default)]
pub struct UncleanedCopies {
    pub followers: Vec<String>,
    pub set_aside: Vec<String>,
}

impl UncleanedCopies {
    pub fn find(disk: &dyn Disk) -> Result<Self> {
        let mut names = disk.names()?;
        names.sort_unstable();
        let mut copies = Self::default();
        for name in names {
            if name.starts_with(FOLLOWER_PREFIX) {
                copies.followers.push(name);
            } else if SET_ASIDE_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
            {
                copies.set_aside.push(name);
            }
        }
        Ok(copies)
    }

    /// Records that a follower copies the log. `peer` is its address and port.
    pub fn note_follower(disk: &dyn Disk, peer: &str) {
        let host = peer.rsplit_once(':').map_or(peer, |(host, _port)| host);
        let host = host.replace(
            |it: char| !it.is_ascii_alphanumeric() && !".:".contains(it),
            "",
        );
        if let Err(error) = disk.open(&format!("{FOLLOWER_PREFIX}{host}"), true) {
            tracing::warn!("`clean` will not name the follower at {host}: {error}");
        }
    }

    /// The kinds of copy that there are, as constants of [`CleaningStatus`].
    pub fn leftovers(&self) -> u64 {
        (u64::from(!self.followers.is_empty()) * CleaningStatus::FOLLOWER)
            | (u64::from(!self.set_aside.is_empty()) * CleaningStatus::FILES_SET_ASIDE)
    }

    /// One sentence for each copy.
    pub fn describe(&self, disk: &dyn Disk) -> Vec<String> {
        let mut sentences = Vec::new();
        for name in &self.followers {
            sentences.push(format!(
                "a follower at {} has copied the log, and cleans its copy only while it runs; remove \
                 {:?} once it is gone",
                &name[FOLLOWER_PREFIX.len()..],
                disk.path(name)
            ));
        }
        for name in &self.set_aside {
            let path = disk.path(name);
            sentences.push(format!(
                "{path:?} was set aside, and stays until it is removed by hand"
            ));
        }
        sentences
    }
}
