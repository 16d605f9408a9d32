//! The memory, address space and CPU time that the kernel allows a process.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// What a process may use. `None` means that there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProcessLimits {
    /// Bytes of memory: the lowest limit of the process's cgroups, or else all that the host has.
    pub memory: Option<u64>,
    /// Bytes that the process may map, whether or not it touches them.
    pub address_space: Option<u64>,
    /// The CPU quota of the process's cgroups, in cores.
    pub cpu_quota: Option<f64>,
}

impl ProcessLimits {
    /// The limits of this process, less the address space that it had mapped at the first call.
    /// They are read once, so that every size is derived from the same numbers.
    pub fn current() -> Self {
        static LIMITS: LazyLock<ProcessLimits> = LazyLock::new(|| {
            let mut limits = ProcessLimits::read(Path::new("/"), "proc/self");
            let mapped = read_kibibytes(Path::new("/proc/self/status"), "VmSize:").unwrap_or(0);
            limits.address_space = limits
                .address_space
                .map(|limit| limit.saturating_sub(mapped));
            limits
        });
        *LIMITS
    }

    /// The limits of the process whose directory is `process`, such as `proc/self`, under `root`.
    pub fn read(root: &Path, process: &str) -> Self {
        let host_memory = read_kibibytes(&root.join("proc/meminfo"), "MemTotal:");
        let memory_groups = cgroups(root, process, "memory");
        let memory = memory_groups.iter().filter_map(|group| memory_limit(group));

        let rlimits = root.join(process).join("limits");
        let address_space = [
            read_number(&rlimits, "Max address space"),
            read_number(&rlimits, "Max data size"),
            uncommitted_memory(root),
        ];

        let cpu_groups = cgroups(root, process, "cpu");
        let quotas = cpu_groups.iter().filter_map(|group| cpu_quota(group));
        Self {
            memory: memory.chain(host_memory).min(),
            address_space: address_space.into_iter().flatten().min(),
            cpu_quota: quotas.min_by(f64::total_cmp),
        }
    }
}

/// The bytes that this process's cgroups could still be charged without a process being killed.
/// The page cache counts as free, since the kernel reclaims it.
pub fn free_cgroup_memory() -> Option<u64> {
    let free = |group: &PathBuf| {
        let statistics = group.join("memory.stat");
        let either = |v1, v2| read_number(&statistics, v1).or_else(|| read_number(&statistics, v2));
        let anonymous = either("total_rss ", "anon ").unwrap_or(0);
        let shared = either("total_shmem ", "shmem ").unwrap_or(0);
        Some(memory_limit(group)?.saturating_sub(anonymous + shared))
    };
    cgroups(Path::new("/"), "proc/self", "memory")
        .iter()
        .filter_map(free)
        .min()
}

/// The number that follows `prefix` at the start of a line. A word such as `unlimited` is `None`.
fn read_number(file: &Path, prefix: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Reads a number of KiB as `read_number` does, and returns it in bytes.
fn read_kibibytes(file: &Path, prefix: &str) -> Option<u64> {
    read_number(file, prefix).map(|kibibytes| kibibytes << 10)
}

/// With `vm.overcommit_memory=2`, every writable mapping counts against one limit for the host.
fn uncommitted_memory(root: &Path) -> Option<u64> {
    if read_number(&root.join("proc/sys/vm/overcommit_memory"), "") != Some(2) {
        return None;
    }
    let meminfo = root.join("proc/meminfo");
    Some(
        read_kibibytes(&meminfo, "CommitLimit:")?
            .saturating_sub(read_kibibytes(&meminfo, "Committed_AS:")?),
    )
}

fn memory_limit(group: &Path) -> Option<u64> {
    let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
    files
        .into_iter()
        .filter_map(|name| read_number(&group.join(name), ""))
        .min()
}

fn cpu_quota(group: &Path) -> Option<f64> {
    let (quota, period) = if let Ok(text) = fs::read_to_string(group.join("cpu.max")) {
        let (quota, period) = text.trim().split_once(' ')?;
        (quota.parse::<u64>().ok()?, period.parse::<u64>().ok()?)
    } else {
        (
            read_number(&group.join("cpu.cfs_quota_us"), "")?,
            read_number(&group.join("cpu.cfs_period_us"), "")?,
        )
    };
    Some(quota as f64 / period as f64)
}

/// The directories of the process's cgroup for one controller, and of each visible ancestor.
fn cgroups(root: &Path, process: &str, controller: &str) -> Vec<PathBuf> {
    let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
    let names_controller = |list: &str| list.split(',').any(|name| name == controller);

    // Each line is `ID:CONTROLLERS:PATH`. A controller that no line names belongs to cgroup v2.
    let memberships = read(root.join(process).join("cgroup"));
    let memberships = memberships
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let v1 = memberships
        .clone()
        .find(|(controllers, _)| names_controller(controllers));
    let v2 = memberships
        .clone()
        .find(|(controllers, _)| controllers.is_empty());
    let Some((_, group)) = v1.or(v2) else {
        return Vec::new();
    };

    // A container may have only a subtree of the hierarchy mounted.
    let mounts = read(root.join("proc/self/mountinfo"));
    let mounted = mounts.lines().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let is_wanted = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => v1.is_some() && names_controller(options),
            ["cgroup2", ..] => v1.is_none(),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3);
        let subtree = fields.next()?;
        let mount_point = fields.next()?;
        let below = Path::new(group).strip_prefix(subtree).ok()?;
        is_wanted.then(|| (root.join(mount_point.trim_start_matches('/')), below))
    });
    let usual = || {
        (
            root.join("sys/fs/cgroup"),
            Path::new(group.trim_start_matches('/')),
        )
    };
    let (mount_point, below) = mounted.unwrap_or_else(usual);
    below
        .ancestors()
        .map(|path| mount_point.join(path))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = (
        "proc/meminfo",
        "MemTotal: 8388608 kB\nCommitLimit: 4096 kB\nCommitted_AS: 1024 kB",
    );

    fn limits_of(files: &[(&str, &str)]) -> ProcessLimits {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        ProcessLimits::read(root.path(), "proc/self")
    }

    #[test]
    fn lowest_limit_among_the_ancestors_counts_in_cgroup_v2() {
        let limits = limits_of(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/a/b\n"),
            (
                "proc/self/mountinfo",
                "46 36 0:42 / /groups rw shared:9 - cgroup2 cgroup2 rw\n",
            ),
            ("groups/a/memory.max", "1000\n"),
            ("groups/a/cpu.max", "150000 100000\n"),
            ("groups/a/b/memory.max", "max\n"),
            ("groups/a/b/memory.high", "2000\n"),
            ("groups/a/b/cpu.max", "max 100000\n"),
        ]);
        assert_eq!((limits.memory, limits.cpu_quota), (Some(1000), Some(1.5)));
    }

    #[test]
    fn container_with_a_subtree_of_cgroup_v1_finds_its_limits() {
        let mounts = "1 0 0:1 /docker/x /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n\
            2 0 0:2 /docker/x /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n";
        let limits = limits_of(&[
            MEMINFO,
            (
                "proc/self/cgroup",
                "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/\n",
            ),
            ("proc/self/mountinfo", mounts),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!((limits.memory, limits.cpu_quota), (Some(1000), Some(0.5)));
    }

    #[test]
    fn address_space_is_bounded_by_either_rlimit_and_by_strict_overcommit() {
        let rlimits =
            "Max data size 7000000 unlimited bytes\nMax address space unlimited unlimited bytes";
        let unlimited = ProcessLimits {
            memory: Some(8 << 30),
            ..ProcessLimits::default()
        };
        assert_eq!(limits_of(&[MEMINFO]), unlimited);
        assert_eq!(
            limits_of(&[("proc/self/limits", rlimits)]).address_space,
            Some(7_000_000)
        );
        let strict = limits_of(&[MEMINFO, ("proc/sys/vm/overcommit_memory", "2\n")]);
        assert_eq!(strict.address_space, Some(3 << 20));
    }
}
