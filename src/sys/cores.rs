//! The cores that this process may use, and pinning to them.

use core_affinity::CoreId;

/// The cores in the calling thread's affinity mask, which its cpuset bounds. Lowest first.
pub fn allowed() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect()
}

/// Pins the calling thread, and says whether the kernel let it.
pub fn pin(core: usize) -> bool {
    core_affinity::set_for_current(CoreId { id: core })
}
