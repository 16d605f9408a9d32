//! Writes the server's own changes through its lane and the log, like any batch, and waits until
//! they are durable.

use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{
    Error, ErrorCode, OutgoingLaneHeader, Result, StreamAdminChangeKind, StreamId, Verdict, crc32c,
};
use embarcadero_shm::{MemberSlotView, Region};

use super::stopping_error;

/// How long a change may take to reach the disk, while other callers wait.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Appends administrative changes to the log.
pub struct AdminEntryAppender {
    pub region: Region,
    /// Returns false once the server has begun to stop.
    pub is_running: Box<dyn Fn() -> bool + Send + Sync>,
    /// Held while the server's lane is in use. Administrative calls and groups share the lane.
    pub lane_lock: SharedMutex<()>,
}

impl AdminEntryAppender {
    pub(super) fn has_journal(&self) -> bool {
        self.region.policy().has_journal
    }

    pub(super) fn max_payload(&self) -> usize {
        self.region.geometry().max_payload() as usize
    }

    /// The last durable entry. Without a journal, an ordered entry counts as durable.
    pub(super) fn durable_in(&self, slot: &MemberSlotView) -> u64 {
        if self.has_journal() {
            slot.durable()
        } else {
            slot.committed()
        }
    }

    /// The last entry that is durable, and is also in this server's own journal and metadata.
    pub(super) fn durable_and_applied(&self) -> u64 {
        self.durable_and_applied_in(&self.region.active_slot())
    }

    fn durable_and_applied_in(&self, slot: &MemberSlotView) -> u64 {
        self.durable_in(slot).min(slot.synced().unwrap_or(u64::MAX))
    }

    /// Appends the payloads without waiting between them, and returns their verdicts in order.
    /// `request` makes a payload's header from its checksum.
    pub(crate) fn submit(
        &self,
        payloads: &[impl AsRef<[u8]>],
        request: impl Fn(u32) -> OutgoingLaneHeader,
    ) -> Result<Vec<Verdict>> {
        self.submit_each(payloads, |_, crc| request(crc))
    }

    /// Submits one change of this kind for each payload.
    pub(super) fn change_stream(
        &self,
        kind: StreamAdminChangeKind,
        stream: StreamId,
        payloads: &[impl AsRef<[u8]>],
    ) -> Result<Vec<Verdict>> {
        self.submit(payloads, |crc| OutgoingLaneHeader::ChangeStream {
            kind,
            stream,
            crc,
        })
    }

    /// Like [`submit`](Self::submit), but `request` also gets the payload's index.
    pub(crate) fn submit_each(
        &self,
        payloads: &[impl AsRef<[u8]>],
        request: impl Fn(usize, u32) -> OutgoingLaneHeader,
    ) -> Result<Vec<Verdict>> {
        let limit = self.max_payload();
        if payloads
            .iter()
            .any(|payload| payload.as_ref().len() > limit)
        {
            let why = format!("the change has over {limit} bytes, which is all that a lane takes");
            return Err(Error::new(ErrorCode::TooLarge, why).with_help("raise region.size"));
        }
        let _lock = self.lane_lock.lock();
        let Some(mut lane) = self.region.claim_server_lane()? else {
            return Err(Error::system("use the server's lane")(
                "the lane holds invalid data; try again",
            ));
        };
        let mut unsent = payloads;
        let mut first_position = None;
        let mut verdicts = Vec::new();
        self.wait_until(|| {
            let slot = self.region.active_slot();
            lane.follow(&slot);
            lane.poll(self.durable_and_applied_in(&slot), |position, raw| {
                // Earlier verdicts belong to an earlier call that timed out.
                if first_position.is_some_and(|first| position >= first) {
                    verdicts.push((position, Verdict::of(raw)));
                }
            });
            while let [payload, rest @ ..] = unsent {
                let payload = payload.as_ref();
                if !lane.reserve(payload.len()) {
                    break;
                }
                lane.payload().copy_from_slice(payload);
                let header = request(payloads.len() - unsent.len(), crc32c(payload));
                let position = lane.push(header.encode()).0;
                first_position.get_or_insert(position);
                unsent = rest;
            }
            lane.publish();
            verdicts.len() == payloads.len()
        })?;
        verdicts.sort_unstable_by_key(|&(position, _)| position);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }

    /// Waits until every entry that is ordered now is durable and in the metadata.
    pub(super) fn wait_until_ordered_is_applied(&self) -> Result<()> {
        let ordered = self.region.active_slot().committed();
        self.wait_until(|| self.durable_and_applied() >= ordered)
    }

    /// Checks `is_done` each time that the log makes progress. Fails if the server stops, or after
    /// `TIMEOUT`.
    pub(super) fn wait_until(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let doorbell = self.region.progress_doorbell();
        let started = Instant::now();
        loop {
            let armed = doorbell.arm();
            if is_done() {
                return Ok(());
            }
            if !(self.is_running)() {
                return Err(stopping_error());
            }
            if started.elapsed() > TIMEOUT {
                let why = format!(
                    "the change has not reached the disk in {TIMEOUT:?}, and may still take effect"
                );
                return Err(Error::new(ErrorCode::OutcomeUnknown, why).with_help(
                    "`embarcadero status` shows whether a disk is full, a member is down, or a \
                     reliable reader is holding the log back",
                ));
            }
            armed.wait(Duration::from_millis(10));
        }
    }
}
