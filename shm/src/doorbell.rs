//! Wake-ups through a futex word. Ringing costs a system call only when a thread sleeps on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::memory::{AtomicU64, STRIDE, SharedWords, full_fence};

/// The word's low bit, set while threads may be asleep. A ringer that finds the bit set adds one,
/// which clears the bit and changes the word.
const SLEEPERS: u64 = 1;
/// How often a sleeper wakes to look for changes made by other hosts.
const POLL_INTERVAL: Duration = Duration::from_micros(250);

/// Wakes the waiting threads of one host.
///
/// A doorbell does not count its sleepers, so a thread that dies asleep leaves nothing to clean
/// up. A doorbell only shortens waits: every wait also has a timeout.
#[derive(Clone)]
pub struct Doorbell {
    word: SharedWords,
    max_wait: Duration,
}

/// A registration to be woken by any ring that follows [`Doorbell::arm`].
pub struct ArmedDoorbell<'a> {
    word: &'a AtomicU64,
    armed: u64,
    max_wait: Duration,
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

impl Doorbell {
    /// A waker that rings this doorbell.
    pub fn waker(&self) -> Waker {
        Waker::from(Arc::new(self.clone()))
    }

    pub(crate) fn shared(line: SharedWords) -> Self {
        Self {
            word: line,
            max_wait: Duration::MAX,
        }
    }

    /// A doorbell for the threads of this process only.
    pub fn private() -> Self {
        Self::shared(SharedWords::private(2 * STRIDE).window(STRIDE, 1))
    }

    /// A private doorbell whose waits end after `POLL_INTERVAL`. It is for changes that may also
    /// come from another host, which cannot ring.
    pub(crate) fn polled() -> Self {
        Self {
            max_wait: POLL_INTERVAL,
            ..Self::private()
        }
    }

    /// Prepares to sleep. The caller must check its condition once more before it calls
    /// [`ArmedDoorbell::wait`].
    pub fn arm(&self) -> ArmedDoorbell<'_> {
        let word = &self.word.all()[0];
        let armed = word.fetch_or(SLEEPERS, Relaxed) | SLEEPERS;
        // Pairs with the fence in `take_sleepers`: either this thread sees what the ringer has
        // published, or the ringer sees the `SLEEPERS` bit.
        full_fence();
        ArmedDoorbell {
            word,
            armed,
            max_wait: self.max_wait,
        }
    }

    /// Wakes all sleepers. Call this after publishing the change that they wait for.
    #[inline]
    pub fn ring(&self) {
        if self.take_sleepers() {
            futex(&self.word.all()[0], libc::FUTEX_WAKE, i32::MAX as u32, None);
        }
    }

    /// Clears the `SLEEPERS` bit, and returns true if it was set.
    #[inline]
    pub(crate) fn take_sleepers(&self) -> bool {
        let word = &self.word.all()[0];
        // Pairs with the fence in `arm`.
        full_fence();
        let seen = word.load(Relaxed);
        if seen & SLEEPERS == 0 {
            return false;
        }
        // If the exchange fails, another ringer has changed the word already.
        let _ = word.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed);
        true
    }
}

impl ArmedDoorbell<'_> {
    /// Sleeps until a ring, a signal or the timeout.
    pub fn wait(self, timeout: Duration) {
        let timeout = timeout.min(self.max_wait);
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs().try_into().unwrap_or(i32::MAX.into()),
            tv_nsec: timeout.subsec_nanos().into(),
        };
        futex(
            self.word,
            libc::FUTEX_WAIT,
            self.armed as u32,
            Some(&timeout),
        );
    }
}

const _: () = assert!(
    cfg!(target_endian = "little"),
    "the futex is the word's low half"
);

#[cold]
fn futex(word: &AtomicU64, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) {
    let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid for the call, which only reads through them. The result is
    // ignored because every failure means "check the condition again", which callers do anyway.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            std::ptr::from_ref(word),
            operation,
            value,
            timeout,
        )
    };
}
