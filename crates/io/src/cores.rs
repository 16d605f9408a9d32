//! The cores that this process may use, and pinning to them.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The thread id that means "the calling thread" to the affinity calls.
pub const THIS_THREAD: Pid = Pid::from_raw(0);

/// The cores in the calling thread's affinity mask, which its cpuset bounds. Lowest first.
pub fn allowed() -> Vec<usize> {
    let mask = sched_getaffinity(THIS_THREAD).unwrap_or_default();
    (0..CpuSet::count())
        .filter(|&core| mask.is_set(core) == Ok(true))
        .collect()
}

/// The cores of the kernel's `isolcpus` option. A process does not inherit them in its affinity
/// mask, but may still pin threads to them.
pub fn isolated() -> Vec<usize> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/isolated").unwrap_or_default();
    parse_list(&list).unwrap_or_default()
}

/// Parses a list of cores such as `2-5,8`. The result has each core once, lowest first.
pub fn parse_list(list: &str) -> Option<Vec<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = first.trim().parse::<u16>().ok()?;
        let last = last.trim().parse().ok()?;
        (first <= last).then_some((first..=last).map(usize::from))
    };
    let ranges: Vec<_> = list.split(',').map(range).collect::<Option<_>>()?;
    let cores: std::collections::BTreeSet<_> = ranges.into_iter().flatten().collect();
    Some(cores.into_iter().collect())
}

/// Pins the calling thread to one core. Returns false if the kernel refuses.
pub fn pin(core: usize) -> bool {
    set_affinity(THIS_THREAD, &[core])
}

/// The ids of this process's threads.
pub fn thread_ids() -> Vec<Pid> {
    let tasks = std::fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten();
    tasks
        .filter_map(|task| task.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

/// Restricts a thread, and the threads that it starts later, to `cores`. Returns false, and changes
/// nothing, if `cores` is empty or the kernel refuses.
pub fn set_affinity(thread: Pid, cores: &[usize]) -> bool {
    let mut mask = CpuSet::new();
    !cores.is_empty()
        && cores.iter().all(|&core| mask.set(core).is_ok())
        && sched_setaffinity(thread, &mask).is_ok()
}
