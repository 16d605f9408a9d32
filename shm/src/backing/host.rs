//! Reads the host's devdax sizes, huge page pools and free memory from `/proc` and `/sys`.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::statfs::Statfs;

use super::RegionBackingKind;
use crate::error::RegionError;

fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The mappable size of a devdax device, whose `st_size` is zero.
pub fn device_size(path: &Path, device: u64) -> Result<u64, RegionError> {
    let sysfs = format!(
        "/sys/dev/char/{}:{}",
        libc::major(device),
        libc::minor(device)
    );
    let sysfs = Path::new(&sysfs);
    let is_dax = fs::read_link(sysfs.join("subsystem")).is_ok_and(|link| link.ends_with("dax"));
    let align = read_number(sysfs.join("align"))
        .filter(|&align| align > 0)
        .unwrap_or(2 << 20);
    match read_number(sysfs.join("size")) {
        Some(size) if is_dax && size >= align => Ok(size / align * align),
        _ => Err(RegionError::NotARegion {
            path: path.to_owned(),
            why: "it is not a devdax device",
        }),
    }
}

/// The mount points of hugetlbfs.
pub fn huge_page_mounts() -> Vec<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let mount_point = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, "hugetlbfs", ..] => Some(point.replace("\\040", " ").into()),
        _ => None,
    };
    mounts.lines().filter_map(mount_point).collect()
}

/// The bytes that a new file on this file system could take. `free_memory` is the memory that the
/// process may still be charged for, which limits a file on tmpfs.
pub fn free_bytes(file_system: &Statfs, free_memory: u64) -> u64 {
    let block = file_system.block_size() as u64;
    // A file system mounted without a size reports no blocks.
    let quota = match file_system.blocks() {
        0 => u64::MAX,
        _ => file_system.blocks_available().saturating_mul(block),
    };
    quota.min(match RegionBackingKind::of(file_system) {
        RegionBackingKind::HugePages => free_huge_pages(block) * block,
        RegionBackingKind::Tmpfs => free_memory.min(available_memory().unwrap_or(u64::MAX)),
        RegionBackingKind::Device | RegionBackingKind::File => u64::MAX,
    })
}

fn free_huge_pages(page: u64) -> u64 {
    let pool = |name| {
        read_number(format!(
            "/sys/kernel/mm/hugepages/hugepages-{}kB/{name}",
            page >> 10
        ))
    };
    pool("free_hugepages")
        .unwrap_or(0)
        .saturating_sub(pool("resv_hugepages").unwrap_or(0))
}

/// The host's `MemAvailable`. A tmpfs may be larger than the host's memory, and filling such a
/// tmpfs triggers the OOM killer.
fn available_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}
