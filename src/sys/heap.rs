//! Giving memory back.

/// Returns the heap's free pages to the kernel. glibc keeps them after large, passing work.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and takes the allocator's own locks.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
