//! Controls how much memory glibc's allocator keeps.

/// Returns the heap's free pages to the kernel. glibc otherwise keeps them after a burst of large
/// allocations.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions, and takes the allocator's own locks.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

/// Bounds the allocator's arenas. glibc reserves 64 MiB of address space for each, and by default
/// makes one for each thread. This must be called before the process starts a thread.
pub fn limit_arenas(arenas: i32) {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` has no preconditions, and takes the allocator's own locks.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, arenas);
    }
    #[cfg(not(target_env = "gnu"))]
    let _ = arenas;
}
