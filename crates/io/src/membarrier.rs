//! Makes every thread of this process run a memory fence, with the system call `membarrier` or, if
//! that is refused, by preempting each thread.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// True while `membarrier` is expected to work. It guards no other memory, so its SeqCst accesses
/// pair only with each other.
static IS_REGISTERED: AtomicBool = AtomicBool::new(false);

fn membarrier(command: c_int) -> bool {
    // SAFETY: the system call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Registers the process for `membarrier`, which takes milliseconds. Returns false if the kernel
/// refuses.
fn register() -> bool {
    let is_registered = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    IS_REGISTERED.store(is_registered, SeqCst);
    is_registered
}

/// True if [`fence_all_threads`] is expected to be cheap. The first call starts a thread that
/// registers the process.
pub(crate) fn is_ready() -> bool {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if !HAS_STARTED.load(SeqCst) && !HAS_STARTED.swap(true, SeqCst) {
        drop(super::spawn("emb-barrier", || _ = register()));
    }
    IS_REGISTERED.load(SeqCst)
}

/// Returns true once every thread of the process has run a full fence. Returns false if the kernel
/// refuses every way of forcing that.
#[must_use]
pub(crate) fn fence_all_threads() -> bool {
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return true;
    }
    // The program has entered a sandbox since it registered. From now on `is_ready` is false, so
    // that no new caller relies on the fence.
    IS_REGISTERED.store(false, SeqCst);
    preempt_all_threads().is_ok()
}

/// Runs the calling thread on each core that any thread of the process may use. Each thread that
/// was running has then been switched out, and the scheduler runs a full fence at every switch.
fn preempt_all_threads() -> io::Result<()> {
    const THIS_THREAD: Pid = Pid::from_raw(0);
    let mut masks = Vec::new();
    for task in std::fs::read_dir("/proc/self/task")? {
        let thread = task?
            .file_name()
            .to_string_lossy()
            .parse()
            .map_err(io::Error::other)?;
        match sched_getaffinity(Pid::from_raw(thread)) {
            Ok(mask) => masks.push(mask),
            // The thread has exited.
            Err(Errno::ESRCH) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let original = sched_getaffinity(THIS_THREAD)?;
    masks.push(original);
    let mut cores =
        (0..CpuSet::count()).filter(|&core| masks.iter().any(|mask| mask.is_set(core) == Ok(true)));
    let visited = cores.try_for_each(|core| {
        let mut only = CpuSet::new();
        only.set(core)?;
        // The call returns only once the thread runs on that core.
        sched_setaffinity(THIS_THREAD, &only)
    });
    sched_setaffinity(THIS_THREAD, &original)?;
    Ok(visited?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes these system calls fail on the calling thread.
    fn refuse(calls: &[i64]) {
        use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
        let filter = SeccompFilter::new(
            calls.iter().map(|&call| (call, Vec::new())).collect(),
            SeccompAction::Allow,
            SeccompAction::Errno(libc::EPERM as u32),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    }

    #[test]
    fn refused_membarrier_is_replaced_by_preemption_and_otherwise_reported() {
        if !register() {
            embarcadero_test_skip::skip("membarrier", "the kernel or its sandbox refuses the call");
            return;
        }
        let sandboxed = std::thread::spawn(|| {
            let affinity = || sched_getaffinity(Pid::from_raw(0));
            let before = affinity();
            refuse(&[libc::SYS_membarrier]);
            assert!(fence_all_threads());
            assert_eq!(affinity(), before);
            assert!(!IS_REGISTERED.load(SeqCst));

            refuse(&[libc::SYS_sched_setaffinity]);
            assert!(!fence_all_threads());
        });
        sandboxed.join().unwrap();
    }
}
