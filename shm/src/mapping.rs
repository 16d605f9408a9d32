//! One process's mapping of a region, and what the process can learn from the region's locks.
//!
//! Locks are visible only within one host. In a region that spans hosts, each committee member
//! therefore reports the dead owners of its own host in its status words.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use embarcadero_protocol::LaneId;

use crate::areas::RegionAreas;
use crate::backing::{MappedFile, RegionBackingKind};
use crate::cache;
use crate::error::RegionError;
use crate::lane::LanePayloadView;
use crate::layout::member;
use crate::lock::{RegionLock, RegionLockTarget};
use crate::memory::{Coherence, SharedWords};
use crate::superblock::Superblock;

/// The open file and mapped memory that all clones of a `Region` share.
pub(crate) struct RegionMapping {
    pub path: PathBuf,
    pub mapped: MappedFile,
    pub superblock: Superblock,
    pub memory: SharedWords,
    pub areas: RegionAreas,
    /// The committee member on whose host this process runs.
    pub member: OnceLock<usize>,
}

impl RegionMapping {
    /// Validates the superblock of a mapped file, and takes the shared lock that prevents
    /// formatting.
    pub fn new(path: &Path, mapped: MappedFile) -> Result<Self, RegionError> {
        let is_locked = RegionLockTarget::Mapping
            .try_share(&mapped.file)
            .map_err(RegionError::io("lock", path))?;
        if !is_locked {
            return Err(RegionError::NotARegion {
                path: path.to_owned(),
                why: "it is being formatted",
            });
        }
        // Until the superblock gives the coherence mode, assume that this host's cache is stale.
        let assumed = if cache::can_flush() {
            Coherence::Flush
        } else {
            Coherence::Coherent
        };
        let superblock = Superblock::read(&SharedWords::mapped(mapped.map.clone(), assumed), path)?;
        if !superblock.coherence.is_available() {
            return Err(RegionError::NoFlush);
        }
        let memory = SharedWords::mapped(mapped.map.clone(), superblock.coherence);
        let spans_hosts = superblock.geometry.is_committee
            && (mapped.backing == RegionBackingKind::Device
                || superblock.coherence == Coherence::Flush);
        Ok(Self {
            path: path.to_owned(),
            areas: RegionAreas::new(memory.clone(), superblock.geometry, spans_hosts),
            mapped,
            superblock,
            memory,
            member: OnceLock::new(),
        })
    }

    pub fn file(&self) -> &File {
        &self.mapped.file
    }

    pub fn member(&self) -> Option<usize> {
        self.member.get().copied()
    }

    /// True if this process runs on the host of member `host`. A lone server is member 0.
    pub fn is_on_this_host(&self, host: usize) -> bool {
        host == self.member().unwrap_or(0)
    }

    /// The status words of member `host`, if its locks cannot be seen from this process's host.
    pub fn remote_member_words(&self, host: usize) -> Option<SharedWords> {
        let is_remote = self.areas.spans_hosts() && self.member() != Some(host);
        is_remote.then(|| self.areas.member(host))
    }

    pub fn is_lane_owned(&self, lane: LaneId) -> bool {
        match self.remote_member_words(self.areas.geometry.host_of(lane)) {
            Some(report) => {
                let last_dead = report.observe(member::DEAD_OWNERS + lane.index()) as u32;
                last_dead != LanePayloadView(self.areas.lane(lane)).generation()
            }
            None => self.is_held(RegionLockTarget::Lane(lane)),
        }
    }

    pub fn is_held(&self, target: RegionLockTarget) -> bool {
        target.is_held(self.file())
    }

    pub fn try_lock(&self, target: RegionLockTarget) -> Result<Option<RegionLock>, RegionError> {
        RegionLock::try_acquire(self.file(), target).map_err(RegionError::io("lock", &self.path))
    }
}
