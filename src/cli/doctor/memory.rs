//! The checks of the memory that holds the region, or would hold it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use embarcadero_shm::{Region, RegionBackingKind, huge_page_mounts};
use embarcadero_storage::history::committee_messages::MemberJournalSummary;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Directory;
use nix::unistd::{AccessFlags, access, geteuid};

use super::finding::DoctorFindingSeverity::{Fail, Note, Warn};
use super::finding::{DoctorFinding, ok};
use super::host::DoctorHostFiles;
use super::server::DoctorTargetServer;

const HUGE_PAGES_FIX: &str = "sudo tune.sh apply hugepages --user USER, and restart the server";
/// systemd-logind never removes the files of users up to this id.
const LAST_SYSTEM_USER: u32 = 999;

pub fn backing(server: &DoctorTargetServer) -> DoctorFinding {
    let region = match server.region() {
        Ok(region) => region,
        Err(error) => return error.into(),
    };
    if let Some(error) = &server.attach_error {
        return Fail.found(
            format!(
                "a server holds the directory, and no client can attach: {}",
                error.message()
            ),
            "wait if the server is starting; otherwise restart it, and see the check remove_ipc",
        );
    }
    let description = format!(
        "{} of {} at {:?}",
        ByteSize(region.size),
        region.backing.name(),
        region.path
    );
    if region.backing == RegionBackingKind::File {
        return Warn.found(
            format!("{description} is written back to a disk, which stalls the sequencer"),
            "set region.path to huge pages or /dev/shm",
        );
    }
    // A member that does not lead has a small region, and its status has the leader's limit.
    let served_limit = server.status.as_ref().map(|status| status.max_record);
    let max_record = ByteSize(served_limit.unwrap_or(region.max_record).into());
    if max_record.0 < server.settings.max_batch.0 {
        return Note.found(
            format!("{description} has room for records of only {max_record}"),
            "raise region.size (in a container, --shm-size too), or lower region.lanes",
        );
    }
    ok(description)
}

pub fn huge_pages(server: &DoctorTargetServer) -> DoctorFinding {
    let meminfo = |name| server.host.number("proc/meminfo", name).unwrap_or(0);
    let free_pages = meminfo("HugePages_Free:").saturating_sub(meminfo("HugePages_Rsvd:"));
    let free = ByteSize::kib(free_pages * meminfo("Hugepagesize:"));
    let has_writable_mount = huge_page_mounts()
        .iter()
        .any(|mount| access(mount, AccessFlags::W_OK).is_ok());
    if server.is_on(RegionBackingKind::HugePages) {
        ok(format!("the region is on huge pages, and {free} are free"))
    } else if server.is_on(RegionBackingKind::Device) {
        ok("a region on a device needs no huge pages")
    } else if free.0 == 0 {
        Note.found(
            "no huge pages are free, so the sequencer has more TLB misses",
            HUGE_PAGES_FIX,
        )
    } else if !has_writable_mount {
        Note.found(
            format!("{free} are free, but this user can write to no hugetlbfs mount"),
            HUGE_PAGES_FIX,
        )
    } else {
        Note.found(
            format!("{free} are free, but the region is not on huge pages"),
            "leave region.path at \"auto\", check that region.size fits, and restart the server",
        )
    }
}

pub fn numa(server: &DoctorTargetServer) -> DoctorFinding {
    let host = &server.host;
    let nodes = host.cores("sys/devices/system/node/online");
    if nodes.len() < 2 {
        return ok("the host has one NUMA node");
    }
    let cores = server.pinned_cores();
    let has_pinned_core = |node: &usize| {
        host.cores(format!("sys/devices/system/node/node{node}/cpulist"))
            .iter()
            .any(|core| cores.contains(core))
    };
    let core_nodes: BTreeSet<_> = nodes.into_iter().filter(has_pinned_core).collect();
    let memory_nodes = server
        .region()
        .map(|region| numa_nodes_of(server, &region.path))
        .unwrap_or_default();
    let balancing = host.text("proc/sys/kernel/numa_balancing");
    if core_nodes.len() > 1 {
        Note.found(
            format!("the sequencer's cores {cores:?} are on the nodes {core_nodes:?}"),
            "choose sequencer.cores on one node",
        )
    } else if !memory_nodes.is_subset(&core_nodes) {
        Note.found(
            format!("the sequencer is on node {core_nodes:?}, and the region on {memory_nodes:?}"),
            "choose sequencer.cores on the memory's node, or start the server under \
             `numactl --preferred`",
        )
    } else if balancing.is_some_and(|mode| mode != "0") {
        Note.found(
            "automatic balancing is on, and unmaps pages to sample them",
            "sudo tune.sh apply numa",
        )
    } else {
        ok(format!(
            "the sequencer is on node {core_nodes:?}, and no part of the region is known to be \
             elsewhere"
        ))
    }
}

/// The NUMA node that a device is attached to, or the nodes of the region file's pages that the
/// server has touched.
fn numa_nodes_of(server: &DoctorTargetServer, path: &Path) -> BTreeSet<usize> {
    let name = path.file_name().unwrap_or_default();
    if server.is_on(RegionBackingKind::Device) {
        let device = Path::new("sys/bus/dax/devices").join(name);
        let node = server.host.text(device.join("numa_node"));
        return node
            .and_then(|node| node.parse().ok())
            .into_iter()
            .collect();
    }
    let maps = server
        .host
        .text(format!("{}/numa_maps", server.proc_dir))
        .unwrap_or_default();
    let name = name.to_string_lossy();
    // A mapping's line has a field `N<node>=<pages>` for each node.
    maps.lines()
        .filter(|line| line.contains(&*name))
        .flat_map(str::split_whitespace)
        .filter_map(|field| field.strip_prefix('N')?.split_once('=')?.0.parse().ok())
        .collect()
}

pub fn remove_ipc(server: &DoctorTargetServer) -> DoctorFinding {
    let host = &server.host;
    let user = host
        .number(format!("{}/status", server.proc_dir), "Uid:")
        .map_or(geteuid().as_raw(), |uid| uid as u32);
    if server
        .region()
        .is_ok_and(|region| !region.path.starts_with("/dev/shm"))
    {
        ok("the region is not in /dev/shm")
    } else if is_remove_ipc_off(host) || !host.exists("run/systemd/system") {
        ok("systemd-logind deletes nothing at logout")
    } else if user <= LAST_SYSTEM_USER {
        ok("RemoveIPC does not apply to a system user")
    } else {
        Warn.found(
            "systemd-logind deletes the region when its user logs out",
            "serve as a system user, or on huge pages, or set RemoveIPC=no in \
             /etc/systemd/logind.conf",
        )
    }
}

/// Reads logind's configuration in systemd's order, in which the last assignment wins.
fn is_remove_ipc_off(host: &DoctorHostFiles) -> bool {
    let mut drop_ins = Vec::new();
    for prefix in ["usr/lib", "run", "etc"] {
        drop_ins.extend(host.list(format!("{prefix}/systemd/logind.conf.d")));
    }
    drop_ins.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "conf")
    });
    drop_ins.sort_by_key(|path| path.file_name().map(ToOwned::to_owned));
    let main_files = ["usr/lib/systemd/logind.conf", "etc/systemd/logind.conf"].map(PathBuf::from);
    let mut is_off = false;
    for path in main_files.into_iter().chain(drop_ins) {
        for line in host.text(path).unwrap_or_default().lines() {
            if let Some((key, value)) = line.split_once('=')
                && key.trim() == "RemoveIPC"
            {
                let value = value.trim().to_lowercase();
                is_off = matches!(value.as_str(), "no" | "n" | "false" | "f" | "off" | "0");
            }
        }
    }
    is_off
}

/// Looks for region files that hold memory although no server uses them.
pub fn left_regions(server: &DoctorTargetServer) -> DoctorFinding {
    let mut orphans = Vec::new();
    let mut orphan_bytes = 0;
    let mut waiting = 0;
    for path in region_files(server) {
        // A file that does not open belongs to another user, or has another release's layout.
        let Ok(region) = Region::open(&path) else {
            continue;
        };
        if region.is_served() {
            continue;
        }
        if has_data_directory(&region) {
            // A cluster's member holds a spare region ready, which has no incarnation yet.
            waiting += usize::from(region.identity().incarnation != 0);
        } else {
            orphan_bytes += path.metadata().map_or(0, |metadata| metadata.size());
            orphans.push(format!("{path:?} of {:?}", region.data_dir()));
        }
    }
    if !orphans.is_empty() {
        Warn.found(
            format!(
                "{} are held for logs that are gone: {}",
                ByteSize(orphan_bytes),
                orphans.join(", ")
            ),
            "remove the file only if its log has been deleted; if the log has only moved, is in \
             another container, or is on a disk that is not mounted, serve it",
        )
    } else if waiting > 0 {
        ok(format!(
            "{waiting} wait for their logs to be served again, and may hold records that are not \
             yet on disk"
        ))
    } else {
        ok("this user can open no region that is left over")
    }
}

/// The files that look like regions, in the directories where a server may put one.
fn region_files(server: &DoctorTargetServer) -> Vec<PathBuf> {
    let configured = server.settings.region_path.as_ref();
    let mut dirs: BTreeSet<_> = huge_page_mounts().into_iter().collect();
    dirs.insert("/dev/shm".into());
    if let Some(path) = configured {
        let dir = if path.is_dir() {
            path.clone()
        } else {
            path.with_file_name("")
        };
        dirs.insert(dir);
    }
    let has_region_name = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"embarcadero-") || Some(path) == configured
    };
    dirs.iter()
        .flat_map(|dir| server.host.list(dir))
        .filter(|path| has_region_name(path) && path.is_file())
        .collect()
}

/// Whether a data directory of the region's log still exists, so a server would adopt the region.
fn has_data_directory(region: &Region) -> bool {
    let members = region
        .committee()
        .map(|committee| committee.members)
        .unwrap_or_default();
    let member_dirs = members
        .iter()
        .filter_map(MemberJournalSummary::of)
        .map(|summary| summary.data_dir);
    member_dirs
        .chain([region.data_dir()])
        .any(|dir| may_name_region(&dir, region))
}

/// Whether `dir` names the region. A directory that cannot be read gets the benefit of the doubt.
fn may_name_region(dir: &Path, region: &Region) -> bool {
    let dir = match Directory::open(dir) {
        Ok(dir) => dir,
        Err(error) => return error.kind() != std::io::ErrorKind::NotFound,
    };
    let files = [
        RegionLocatorFile::read(&dir),
        RegionLocatorFile::read_spare_region(&dir),
    ];
    files.into_iter().any(|file| match file {
        Ok(Some(file)) => file.identity() == region.identity(),
        Ok(None) => false,
        Err(_) => true,
    })
}
