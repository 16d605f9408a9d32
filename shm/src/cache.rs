//! Cache-line instructions: prefetches, and the write-backs and evictions of flush mode.

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    pub fn can_flush() -> bool {
        const CLFLUSHOPT_AND_CLWB: u32 = 1 << 23 | 1 << 24;
        __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx & CLFLUSHOPT_AND_CLWB == CLFLUSHOPT_AND_CLWB
    }

    /// Starts to bring the line into this core's cache.
    #[inline(always)]
    pub fn prefetch<T>(line: *const T) {
        // SAFETY: the instruction is a hint, which changes no value and faults at no address.
        unsafe {
            asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }

    /// Prefetches the line for writing, so that a later store does not wait for other cores.
    #[inline(always)]
    pub fn preown<T>(line: *const T) {
        // SAFETY: as in `prefetch`. A processor that lacks the instruction ignores it.
        unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) }
    }

    /// Starts to write the line back to memory. The next [`fence`] completes the write.
    pub fn write_back<T>(line: &T) {
        // SAFETY: the reference is to mapped memory, whose value the instruction does not change.
        // A region refuses flush mode unless `can_flush` has found the instruction.
        unsafe { asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags)) }
    }

    /// Starts to drop the line from this host's caches. The next [`fence`] completes the eviction.
    pub fn evict<T>(line: &T) {
        // SAFETY: as in `write_back`.
        unsafe { asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags)) }
    }

    /// `mfence`, because no lighter fence orders `clflushopt` before a later load.
    pub fn fence() {
        // SAFETY: the instruction has no operands, and every x86-64 processor has it.
        unsafe { asm!("mfence", options(nostack, preserves_flags)) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub fn can_flush() -> bool {
        false
    }

    /// Does nothing on this architecture.
    pub fn prefetch<T>(_: *const T) {}

    pub fn preown<T>(_: *const T) {}

    pub fn fence() {
        unreachable!("a region refuses flush mode on this architecture")
    }

    pub fn write_back<T>(_: &T) {
        fence()
    }

    pub fn evict<T>(_: &T) {
        fence()
    }
}

pub use arch::prefetch;
pub(crate) use arch::{can_flush, preown};

use crate::incoherent_hosts::{self, SimulatedCacheInstruction};

#[inline]
pub(crate) fn write_back<T>(line: &T) {
    if !incoherent_hosts::simulates(SimulatedCacheInstruction::WriteBack(
        std::ptr::from_ref(line).addr(),
    )) {
        arch::write_back(line);
    }
}

#[inline]
pub(crate) fn evict<T>(line: &T) {
    if !incoherent_hosts::simulates(SimulatedCacheInstruction::Evict(
        std::ptr::from_ref(line).addr(),
    )) {
        arch::evict(line);
    }
}

#[inline]
pub(crate) fn fence() {
    if !incoherent_hosts::simulates(SimulatedCacheInstruction::Fence) {
        arch::fence();
    }
}
