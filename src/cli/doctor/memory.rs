//! The checks of where the region is, or would be.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use embarcadero_server::region_lifecycle;
use embarcadero_shm::{BackingKind, Region, huge_page_mounts};
use embarcadero_storage::history::committee_messages::JournalSummary;
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::Directory;
use nix::unistd::{AccessFlags, access, geteuid};

use super::FindingSeverity::{Fail, Note, Warn};
use super::host::leading_number;
use super::{CheckedServer, DoctorFinding, ok};
use crate::{Error, Result};

const HUGE_PAGES_FIX: &str = "sudo tune.sh apply hugepages --user USER, and restart the server";
/// systemd-logind never removes the files of users up to this id.
const LAST_SYSTEM_USER: u32 = 999;

pub struct RegionLocation {
    pub path: PathBuf,
    pub backing: String,
    pub size: u64,
    max_record: u32,
}

impl CheckedServer {
    /// The log's existing region, which a server is using or the next server will adopt.
    fn region(&self) -> Option<Region> {
        RegionFile::read(&Directory::open(self.dir.as_ref()?).ok()?)
            .ok()??
            .open_region()
            .ok()?
    }

    pub fn region_location(&self) -> Result<RegionLocation> {
        if let Some(region) = self.region() {
            let path = region.path().into();
            let backing = region.backing().name().into();
            let size = region.size();
            return Ok(RegionLocation {
                path,
                backing,
                size,
                max_record: self.settings.policy(region.geometry()).max_record,
            });
        }
        let mut places = self
            .settings
            .placement()
            .locations("embarcadero-…")
            .into_iter()
            .map(|site| {
                let site = site.map_err(Error::from)?;
                let max_record = self
                    .settings
                    .policy(&region_lifecycle::geometry(&self.settings, site.size())?)
                    .max_record;
                Ok(RegionLocation {
                    path: site.path().into(),
                    backing: site.backing().name().into(),
                    size: site.size(),
                    max_record,
                })
            });
        let first = places.next().expect("there is always a site to try");
        places.fold(first, Result::or)
    }

    pub fn is_on(&self, backing: BackingKind) -> bool {
        self.region_location()
            .is_ok_and(|place| place.backing == backing.name())
    }
}

pub fn backing(patient: &CheckedServer) -> DoctorFinding {
    let RegionLocation {
        path,
        backing,
        size,
        max_record,
    } = match patient.region_location() {
        Ok(place) => place,
        Err(error) => return error.into(),
    };
    let what = format!("{} of {backing} at {path:?}", ByteSize(size));
    match patient.attach_error.as_ref() {
        Some(error) => Fail.found(
            format!(
                "a server holds the directory, and no client can attach: {}",
                error.message()
            ),
            "wait if it is starting; otherwise restart it, and see remove_ipc",
        ),
        _ if backing == BackingKind::File.name() => Warn.found(
            format!("{what} is written back to a disk, which stalls the sequencer"),
            "set region.path to huge pages or /dev/shm",
        ),
        _ if u64::from(max_record) < patient.settings.max_batch.0 => Note.found(
            format!(
                "{what} has room for records of only {}",
                ByteSize(max_record.into())
            ),
            "raise region.size (in a container, --shm-size too), or lower region.lanes",
        ),
        _ => ok(what),
    }
}

pub fn huge_pages(patient: &CheckedServer) -> DoctorFinding {
    let field = |name| {
        patient
            .host
            .field("proc/meminfo", name)
            .and_then(|it| leading_number(&it))
            .unwrap_or(0)
    };
    let free = ByteSize::kib(
        field("HugePages_Free:").saturating_sub(field("HugePages_Rsvd:")) * field("Hugepagesize:"),
    );
    let is_mounted = huge_page_mounts()
        .iter()
        .any(|mount| access(mount, AccessFlags::W_OK).is_ok());
    match (free.0, is_mounted) {
        _ if patient.is_on(BackingKind::HugePages) => {
            ok(format!("the region is on them, and {free} are free"))
        }
        _ if patient.is_on(BackingKind::Device) => ok("a device needs none"),
        (0, _) => Note.found(
            "none are free, so the sequencer has more TLB misses",
            HUGE_PAGES_FIX,
        ),
        (_, false) => Note.found(
            format!("{free} are free, and this user can write to no hugetlbfs mount"),
            HUGE_PAGES_FIX,
        ),
        (_, true) => Note.found(
            format!("{free} are free, and the region is not on them"),
            "leave region.path at \"auto\", see that region.size fits, and restart the server",
        ),
    }
}

pub fn numa(patient: &CheckedServer) -> DoctorFinding {
    let host = &patient.host;
    let nodes = host.cores("sys/devices/system/node/online");
    if nodes.len() < 2 {
        return ok("there is one node");
    }
    let cores = patient.pinned_cores();
    let has_core = |node: &usize| {
        host.cores(format!("sys/devices/system/node/node{node}/cpulist"))
            .iter()
            .any(|it| cores.contains(it))
    };
    let near: BTreeSet<_> = nodes.into_iter().filter(has_core).collect();
    let memory = patient
        .region_location()
        .map(|place| numa_nodes_of(patient, &place.path))
        .unwrap_or_default();
    if near.len() > 1 {
        Note.found(
            format!("the sequencer's cores {cores:?} are on the nodes {near:?}"),
            "choose sequencer.cores on one node",
        )
    } else if !memory.is_subset(&near) {
        let fix = "choose sequencer.cores on the memory's node, or start the server under `numactl --preferred`";
        Note.found(
            format!("the sequencer is on node {near:?}, and the region on {memory:?}"),
            fix,
        )
    } else if host
        .text("proc/sys/kernel/numa_balancing")
        .is_some_and(|it| it != "0")
    {
        Note.found(
            "automatic balancing is on, and unmaps pages to sample them",
            "sudo tune.sh apply numa",
        )
    } else {
        ok(format!(
            "the sequencer is on node {near:?}, and no part of the region is known to be elsewhere"
        ))
    }
}

/// The NUMA node that a device is attached to, or the nodes of the region file's pages that the
/// server has touched.
fn numa_nodes_of(patient: &CheckedServer, path: &Path) -> BTreeSet<usize> {
    if patient.is_on(BackingKind::Device) {
        let device = Path::new("sys/bus/dax/devices").join(path.file_name().unwrap_or_default());
        return patient
            .host
            .text(device.join("numa_node"))
            .and_then(|it| it.parse().ok())
            .into_iter()
            .collect();
    }
    let maps = patient
        .host
        .text(format!("{}/numa_maps", patient.proc_dir))
        .unwrap_or_default();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let fields = maps
        .lines()
        .filter(|line| line.contains(&*name))
        .flat_map(str::split_whitespace);
    fields
        .filter_map(|field| field.strip_prefix('N')?.split_once('=')?.0.parse().ok())
        .collect()
}

pub fn remove_ipc(patient: &CheckedServer) -> DoctorFinding {
    let host = &patient.host;
    let mut drop_ins: Vec<_> = ["usr/lib", "run", "etc"]
        .into_iter()
        .flat_map(|it| host.list(format!("{it}/systemd/logind.conf.d")))
        .collect();
    drop_ins.retain(|path| path.extension().is_some_and(|it| it == "conf"));
    drop_ins.sort_by_key(|path| path.file_name().map(ToOwned::to_owned));
    let files = [
        "usr/lib/systemd/logind.conf".into(),
        "etc/systemd/logind.conf".into(),
    ]
    .into_iter()
    .chain(drop_ins);
    let text = files
        .filter_map(|path: PathBuf| host.text(path))
        .collect::<Vec<_>>()
        .join("\n");
    let mut values = text.lines().filter_map(|line| {
        line.split_once('=')
            .filter(|(key, _)| key.trim() == "RemoveIPC")
    });
    let is_off = values.next_back().is_some_and(|(_, value)| {
        ["no", "n", "false", "f", "off", "0"].contains(&&*value.trim().to_lowercase())
    });
    let user = host
        .field(format!("{}/status", patient.proc_dir), "Uid:")
        .and_then(|it| leading_number(&it))
        .map_or(geteuid().as_raw(), |it| it as u32);
    match patient.region_location() {
        Ok(place) if !place.path.starts_with("/dev/shm") => ok("the region is not in /dev/shm"),
        _ if is_off || !host.exists("run/systemd/system") => ok("systemd-logind deletes nothing at logout"),
        _ if user <= LAST_SYSTEM_USER => ok("it does not apply to a system user"),
        _ => Warn.found(
            "systemd-logind deletes the region when its user logs out",
            "serve as a system user, or on huge pages, or set RemoveIPC=no in /etc/systemd/logind.conf",
        ),
    }
}

pub fn left_regions(patient: &CheckedServer) -> DoctorFinding {
    let configured = patient.settings.path.iter().map(|path| {
        if path.is_dir() {
            path.clone()
        } else {
            path.with_file_name("")
        }
    });
    let dirs: BTreeSet<_> = huge_page_mounts()
        .into_iter()
        .chain(["/dev/shm".into()])
        .chain(configured)
        .collect();
    let is_region = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"embarcadero-"))
            || Some(path) == patient.settings.path.as_ref()
    };
    let files = dirs
        .iter()
        .flat_map(|dir| patient.host.list(dir))
        .filter(|path| is_region(path) && path.is_file());
    let mut left = Vec::new();
    let mut bytes = 0;
    let mut waiting = 0;
    for (path, region) in files.map(|path| (path.clone(), Region::open(&path))) {
        match region {
            Ok(region) if region.is_served() => {}
            Ok(region) if has_data_directory(&region) => waiting += 1,
            Ok(region) => {
                bytes += path.metadata().map_or(0, |it| it.size());
                left.push(format!("{path:?} of {:?}", region.data_dir()));
            }
            // The file belongs to another user, or has another release's layout.
            Err(_) => {}
        }
    }
    match (&left[..], waiting) {
        ([], 0) => ok("there are none that this user can open"),
        ([], _) => ok(format!("{waiting} wait for their logs to be served again, and may hold records that are not yet on disk")),
        _ => Warn.found(
            format!("{} are held for logs that are gone: {}", ByteSize(bytes), left.join(", ")),
            "serve a log that has only moved, is in another container, or is on a disk that is not mounted; remove the file only if its log has been deleted",
        ),
    }
}

/// Whether a data directory of the region's log still exists, so a server would adopt the region.
fn has_data_directory(region: &Region) -> bool {
    let members = region
        .committee()
        .map(|committee| committee.members)
        .unwrap_or_default();
    let member_homes = members
        .iter()
        .filter_map(JournalSummary::of)
        .map(|testimony| testimony.data_dir);
    member_homes
        .chain([region.data_dir()])
        .any(|home| match Directory::open(&home) {
            Ok(dir) => RegionFile::read(&dir).map_or(true, |it| {
                it.is_some_and(|it| it.identity() == region.identity())
            }),
            Err(error) => error.kind() != std::io::ErrorKind::NotFound,
        })
}
