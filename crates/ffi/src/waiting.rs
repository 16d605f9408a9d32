//! Runs the client's futures for a call with a timeout, or for the caller's own event loop.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use embarcadero_io::block_on_waker;
use embarcadero_protocol::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

use crate::arguments::required;
use crate::emb_status;

struct EventDescriptor(OwnedFd);

impl Wake for EventDescriptor {
    fn wake(self: Arc<Self>) {
        // A write fails only if the counter is full, and the descriptor is then readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// A handle's descriptor, which exists once the caller has asked for it.
#[derive(Clone, Default)]
pub(crate) struct Notifier(Option<Arc<EventDescriptor>>);

impl Notifier {
    pub fn has_descriptor(&self) -> bool {
        self.0.is_some()
    }

    /// A new descriptor is readable, since the calls before it have not armed it.
    pub fn write_descriptor(&mut self, out: Option<&mut MaybeUninit<c_int>>) -> Result<emb_status> {
        let descriptor = match &mut self.0 {
            Some(descriptor) => descriptor,
            absent => {
                let created = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
                let created = created.map_err(Error::system("create an eventfd"))?;
                absent.insert(Arc::new(EventDescriptor(created)))
            }
        };
        required(out, "out")?.write(descriptor.0.as_raw_fd());
        Ok(emb_status::EMB_OK)
    }

    /// Returns `None` if the timeout passes first.
    pub fn run<T>(
        &self,
        timeout_ms: c_int,
        future: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let mut future = pin!(future);
        let mut poll = |waker: &Waker| match future.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        };
        let result = match &self.0 {
            Some(descriptor) if timeout_ms == 0 => poll(&descriptor.clone().into()),
            _ => block_on_waker(duration_of(timeout_ms), poll),
        };
        result.transpose()
    }
}

pub(crate) fn duration_of(timeout_ms: c_int) -> Duration {
    u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis)
}

pub(crate) fn status_of<T>(finished: Option<T>) -> emb_status {
    match finished {
        Some(_) => emb_status::EMB_OK,
        None => emb_status::EMB_AGAIN,
    }
}
