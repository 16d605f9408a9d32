//! Aeron IPC: the C client and an embedded C media driver.

use std::ffi::{CStr, CString};
use std::hint::spin_loop;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::{Context, Result};
use rusteron_client::{
    Aeron, AeronBufferClaim, AeronContext, AeronExclusivePublication, AeronImage,
    AeronSubscription, Handlers,
};
use rusteron_media_driver::bindings::aeron_threading_mode_t::AERON_THREADING_MODE_SHARED;
use rusteron_media_driver::{AeronDriver, AeronDriverContext, EmbeddedMediaDriver};
use tempfile::TempDir;

use crate::ipc::{Channel, Receiver, Sender, Transport, on_receivers_core, until};
use crate::record::Records;
use crate::stop;

/// The largest message size. An Aeron claim and its 32-byte header must fit in one frame.
pub const MAX_SIZE: usize = MAX_FRAME - 32;
const MAX_FRAME: usize = 65_504;
const FRAGMENTS_PER_POLL: usize = 256;
const IPC: &CStr = c"aeron:ipc";
const TIMEOUT: Duration = Duration::from_secs(10);

/// The size of a publication's terms, and how long the driver sleeps between its rounds. Smaller
/// terms need more rounds, which take time from the receiver.
pub struct TermTuning {
    bytes: usize,
    driver_sleep: &'static CStr,
}

impl TermTuning {
    pub const LARGE: Self = Self {
        bytes: 64 << 20,
        driver_sleep: c"1ms",
    };
    /// These terms stay in the last-level cache.
    pub const SMALL: Self = Self {
        bytes: 4 << 20,
        driver_sleep: c"100us",
    };
}

pub struct Driver {
    // This field is declared first, so that the driver stops before its directory is removed.
    _running: EmbeddedMediaDriver,
    _scratch: TempDir,
    dir: CString,
}

impl Driver {
    pub fn start(terms: TermTuning) -> Result<Self> {
        let scratch = TempDir::with_prefix_in("embarcadero-peers-", "/dev/shm")?;
        let dir = CString::new(scratch.path().join("aeron").into_os_string().into_vec())?;
        let context = AeronDriverContext::new()?;
        context.set_dir(&dir)?;
        context.set_ipc_term_buffer_length(terms.bytes)?;
        context.set_ipc_mtu_length(MAX_FRAME)?;
        context.set_term_buffer_sparse_file(false)?;
        // IPC needs the driver only to zero old terms and to move the publisher's limit. One thread
        // that sleeps between rounds is enough, and takes the least CPU time from the two polling
        // threads.
        context.set_threading_mode(AERON_THREADING_MODE_SHARED)?;
        context.set_shared_idle_strategy_init_args(terms.driver_sleep)?;
        context.set_shared_idle_strategy(c"sleep-ns")?;
        // The driver runs on the receiver's core, because the receiver has time to spare and the
        // sender has none. The scheduler sometimes puts an unpinned driver on the sender's core,
        // and the rate then falls by half or more.
        let running = on_receivers_core(|| AeronDriver::launch_embedded_guard(context, false))?;
        Ok(Self {
            _running: running,
            _scratch: scratch,
            dir,
        })
    }

    fn client(&self) -> Result<Aeron> {
        let context = AeronContext::new()?;
        context.set_dir(&self.dir)?;
        // Without pre-touching, the timing would include the page faults of the first pass through
        // the terms.
        context.set_pre_touch_mapped_memory(true)?;
        // The default handler exits, which would leave the terms in /dev/shm.
        context.set_error_handler(Some(|_: i32, error: &str| stop::because(error)))?;
        let client = Aeron::new(&context)?;
        client.start()?;
        Ok(client)
    }
}

impl Transport for Driver {
    fn sender(&self, channel: Channel) -> Result<impl Sender> {
        let adding = self
            .client()?
            .async_add_exclusive_publication(IPC, channel as i32)?;
        let publication = adding
            .poll_blocking(TIMEOUT)
            .context("cannot add a publication")?;
        until(|| publication.is_connected())?;
        Ok(Publication {
            publication,
            claim: AeronBufferClaim::new_zeroed_on_stack(),
        })
    }

    fn receiver(&self, channel: Channel) -> Result<impl Receiver> {
        let adding = self.client()?.async_add_subscription(
            IPC,
            channel as i32,
            Handlers::NONE,
            Handlers::NONE,
        )?;
        let subscription = adding
            .poll_blocking(TIMEOUT)
            .context("cannot add a subscription")?;
        until(|| subscription.is_connected())?;
        // Polling the only image directly skips the subscription's loop over its images.
        let image = subscription
            .image_at_index(0)
            .context("the publisher has gone")?;
        Ok(Subscription {
            image,
            _subscription: subscription,
        })
    }
}

struct Publication {
    publication: AeronExclusivePublication,
    claim: AeronBufferClaim,
}

impl Sender for Publication {
    #[inline]
    fn send(&mut self, records: &mut Records) -> Result<()> {
        while let Err(refusal) = self
            .publication
            .try_claim(records.message_size(), &self.claim)
        {
            anyhow::ensure!(refusal.is_retryable(), "cannot publish: {refusal}");
            stop::check()?;
            spin_loop();
        }
        records.write_next(self.claim.data_mut());
        self.claim.commit()?;
        Ok(())
    }
}

struct Subscription {
    image: AeronImage,
    _subscription: AeronSubscription,
}

impl Receiver for Subscription {
    #[inline]
    fn poll(&mut self, records: &mut Records) -> Result<bool> {
        let mut checked = Ok(());
        let check = |record: &[u8], _| {
            if checked.is_ok() {
                checked = records.check_next(record);
            }
        };
        let count = self.image.poll_fn(check, FRAGMENTS_PER_POLL)?;
        checked.map(|()| count > 0)
    }
}
