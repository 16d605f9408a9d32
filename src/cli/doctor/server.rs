//! Finds the server that `doctor` examines, and answers the questions that several checks share:
//! its region, its cores and its resource limits.

use std::path::{Path, PathBuf};

use embarcadero_io::cores;
use embarcadero_server::settings::{ProcessLimits, ResolvedSettings, TuningProfile};
use embarcadero_server::{SequencerTopology, region_lifecycle};
use embarcadero_shm::{Region, RegionBackingKind};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Directory;
use embarcadero_storage::local_log::admin_socket;
use nix::sys::socket::{getsockopt, sockopt};

use super::host::DoctorHostFiles;
use crate::cli::config::SettingsFlags;
use crate::cli::output;
use crate::{Error, Log, Result, Settings, Status};

/// The server under examination: a running one, or one that would start with the given settings.
pub struct DoctorTargetServer {
    pub host: DoctorHostFiles,
    pub dir: Option<PathBuf>,
    pub settings: ResolvedSettings,
    /// The status of the running server, if there is one.
    pub status: Option<Status>,
    /// Why a running server's status could not be read.
    pub attach_error: Option<Error>,
    /// The running server's directory in `/proc`, or else this process's.
    pub proc_dir: String,
}

/// The region under examination: the log's own, or the one that a server would create.
pub struct DoctorTargetRegion {
    pub path: PathBuf,
    pub backing: RegionBackingKind,
    pub size: u64,
    pub max_record: u32,
}

/// One line of `/proc/PID/limits`. `None` means unlimited.
pub struct SoftAndHardRlimit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl DoctorTargetServer {
    /// Picks the running server of `dir` if there is one and `flags` changes no setting.
    pub fn find(dir: Option<PathBuf>, flags: &SettingsFlags, root: &Path) -> Result<Self> {
        let socket = match &dir {
            Some(dir) if flags.is_empty() => admin_socket::connect(dir).ok(),
            _ => None,
        };
        output::note(match socket {
            Some(_) => "Checking the server of that directory.",
            None => "Checking this host for a server that you would start.",
        });
        let mut settings = flags.apply_to(Settings::default())?;
        let mut proc_dir = String::from("proc/self");
        let mut status = None;
        let mut attach_error = None;
        if let (Some(dir), Some(socket)) = (&dir, socket) {
            // The process id is zero if the server is in another PID namespace.
            if let Ok(peer) = getsockopt(&socket, sockopt::PeerCredentials)
                && peer.pid() > 0
            {
                proc_dir = format!("proc/{}", peer.pid());
            }
            // The server waits for a call on this socket, and answers no other until it is closed.
            drop(socket);
            match query_server(dir) {
                Ok((server_status, server_settings)) => {
                    status = Some(server_status);
                    settings = server_settings;
                }
                Err(error) => attach_error = Some(error),
            }
        }
        let mut settings = settings.resolve();
        settings.process = ProcessLimits::read(root, &proc_dir);
        Ok(Self {
            host: DoctorHostFiles(root.into()),
            dir,
            settings,
            status,
            attach_error,
            proc_dir,
        })
    }

    /// The log's existing region, which a server is using or the next server will adopt.
    fn existing_region(&self) -> Option<Region> {
        let dir = Directory::open(self.dir.as_ref()?).ok()?;
        let region_file = RegionLocatorFile::read(&dir).ok()??;
        region_file.open_region().ok()?
    }

    /// The existing region, or else the first usable place for a new one. If no place is usable,
    /// returns the error of the last.
    pub fn region(&self) -> Result<DoctorTargetRegion> {
        if let Some(region) = self.existing_region() {
            return Ok(DoctorTargetRegion {
                path: region.path().into(),
                backing: region.backing(),
                size: region.size(),
                max_record: self.settings.policy(region.geometry()).max_record,
            });
        }
        let locations = self.settings.placement().locations("embarcadero-…");
        locations
            .into_iter()
            .map(|location| {
                let location = location?;
                let geometry = region_lifecycle::geometry(&self.settings, location.size())?;
                Ok(DoctorTargetRegion {
                    path: location.path().into(),
                    backing: location.backing(),
                    size: location.size(),
                    max_record: self.settings.policy(&geometry).max_record,
                })
            })
            .reduce(Result::or)
            .expect("there is always a location to try")
    }

    pub fn is_on(&self, backing: RegionBackingKind) -> bool {
        self.region().is_ok_and(|region| region.backing == backing)
    }

    /// The union of the cores of all the process's threads, since a server pins some threads.
    pub fn allowed_cores(&self) -> Vec<usize> {
        let threads = self.host.list(format!("{}/task", self.proc_dir));
        let lists: Vec<_> = threads
            .iter()
            .filter_map(|thread| self.host.field(thread.join("status"), "Cpus_allowed_list:"))
            .collect();
        cores::parse_list(&lists.join(",")).unwrap_or_else(cores::allowed)
    }

    pub fn topology(&self) -> Result<SequencerTopology> {
        SequencerTopology::plan(&self.settings, &self.allowed_cores())
    }

    /// The cores to which the sequencer's threads are pinned.
    pub fn pinned_cores(&self) -> Vec<usize> {
        match self.topology() {
            Ok(topology) => topology.threads.iter().map(|thread| thread.core).collect(),
            Err(_) => Vec::new(),
        }
    }

    pub fn is_dedicated(&self) -> bool {
        self.settings.profile == TuningProfile::Dedicated
    }

    /// The process's limits on the resource that `/proc/PID/limits` calls `name`.
    pub fn limit(&self, name: &str) -> SoftAndHardRlimit {
        let line = self
            .host
            .field(format!("{}/limits", self.proc_dir), name)
            .unwrap_or_default();
        let mut values = line.split_whitespace().map(|value| value.parse().ok());
        let soft = values.next().flatten();
        let hard = values.next().flatten();
        SoftAndHardRlimit { soft, hard }
    }
}

fn query_server(dir: &Path) -> Result<(Status, Settings)> {
    let log = Log::attach(dir)?;
    let status = log.status()?;
    Ok((status, Settings::from_server_output(&log.settings()?)))
}
