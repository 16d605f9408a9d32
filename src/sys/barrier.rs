//! A memory fence that one thread has every thread of this process run: `membarrier`.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::libc::{self, c_int};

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

/// Whether [`on_all_threads`] may be relied on. The first call has another thread ask for that.
pub fn is_ready() -> bool {
    static ASKED: Once = Once::new();
    ASKED.call_once(|| drop(super::spawn("emb-barrier", || _ = register())));
    IS_REGISTERED.load(SeqCst)
}

pub fn on_all_threads() {
    // A program may have entered a sandbox since. Stores leave a core within microseconds by
    // themselves, so this time it waits, and there will be no next time.
    if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        IS_REGISTERED.store(false, SeqCst);
        std::thread::sleep(Duration::from_millis(20));
    }
}
