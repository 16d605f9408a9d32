//! A memory fence that one thread has every thread of this process run: `membarrier`.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

static IS_REGISTERED: AtomicBool = AtomicBool::new(false);

fn membarrier(command: c_int) -> bool {
    // SAFETY: it takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Says whether the kernel agrees. It takes milliseconds.
pub(super) fn register() -> bool {
    let agrees = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    IS_REGISTERED.store(agrees, SeqCst);
    agrees
}

/// Whether [`on_all_threads`] is expected to be cheap. The first call has another thread ask for that.
pub fn is_ready() -> bool {
    static HAS_ASKED: AtomicBool = AtomicBool::new(false);
    if !HAS_ASKED.load(SeqCst) && !HAS_ASKED.swap(true, SeqCst) {
        drop(super::spawn("emb-barrier", || _ = register()));
    }
    IS_REGISTERED.load(SeqCst)
}

/// Returns true once every thread of the process has run a full fence, or false if the kernel refuses every
/// way of making them.
#[must_use]
pub fn on_all_threads() -> bool {
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return true;
    }
    // The program has entered a sandbox since it registered. No new caller relies on the barrier after this.
    IS_REGISTERED.store(false, SeqCst);
    preempt_all_threads().is_ok()
}

/// Runs the calling thread on each core that any thread of the process may use. Each thread that was running
/// has then been switched out, and the scheduler makes a full fence at every switch.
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
