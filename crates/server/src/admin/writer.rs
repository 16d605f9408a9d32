//! Writes the server's own changes through its lane and the log, like any batch, and waits until
//! they are durable.

use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, ErrorCode, LaneRequest, Result, Verdict, crc32c};
use embarcadero_shm::{MemberSlotView, Region};

use super::stopping_error;

/// How long a change may take to reach the disk, while other callers wait.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Appends administrative changes to the log.
pub struct AdminWriter {
    pub region: Region,
    /// Returns false once the server has begun to stop.
    pub is_running: Box<dyn Fn() -> bool + Send + Sync>,
}

impl AdminWriter {
    pub(super) fn has_journal(&self) -> bool {
        self.region.policy().has_journal
    }

    /// With no journal, an entry is as durable as it will ever be once it is ordered.
    pub(super) fn durable_in(&self, seat: &MemberSlotView) -> u64 {
        if self.has_journal() {
            seat.durable()
        } else {
            seat.committed()
        }
    }

    /// The last entry that is durable, and is also in this server's own journal and metadata.
    pub(super) fn durable_and_applied(&self) -> u64 {
        self.durable_and_applied_in(&self.region.active_slot())
    }

    fn durable_and_applied_in(&self, seat: &MemberSlotView) -> u64 {
        self.durable_in(seat).min(seat.synced().unwrap_or(u64::MAX))
    }

    /// Appends the payloads without waiting between them, and returns their verdicts in order.
    /// `request` makes a payload's header from its checksum.
    pub(super) fn submit(
        &self,
        payloads: &[impl AsRef<[u8]>],
        request: impl Fn(u32) -> LaneRequest,
    ) -> Result<Vec<Verdict>> {
        let lane = self.region.claim_server_lane().map_err(Error::from)?;
        let mut lane = lane
            .ok_or_else(|| Error::system("use the server's lane")("it holds garbage; try again"))?;
        let mut unsent = payloads;
        let mut first = None;
        let mut verdicts = Vec::new();
        self.wait_until(|| {
            let seat = self.region.active_slot();
            lane.follow(&seat);
            // Verdicts before `first` belong to an earlier call that timed out.
            lane.poll(self.durable_and_applied_in(&seat), |position, raw| {
                verdicts.extend(
                    first
                        .is_some_and(|first| position >= first)
                        .then(|| (position, Verdict::of(raw))),
                );
            });
            while let Some(payload) = unsent
                .first()
                .map(AsRef::as_ref)
                .filter(|it| lane.reserve(it.len()))
            {
                lane.payload().copy_from_slice(payload);
                first.get_or_insert(lane.push(request(crc32c(payload)).encode()).0);
                unsent = &unsent[1..];
            }
            lane.publish();
            verdicts.len() == payloads.len()
        })?;
        verdicts.sort_unstable_by_key(|&(position, _)| position);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }

    pub(super) fn wait_until(&self, mut holds: impl FnMut() -> bool) -> Result<()> {
        let bell = self.region.progress_doorbell();
        let since = Instant::now();
        loop {
            let alarm = bell.arm();
            if holds() {
                return Ok(());
            } else if !(self.is_running)() {
                return Err(stopping_error());
            } else if since.elapsed() > TIMEOUT {
                return Err(Error::new(
                    ErrorCode::OutcomeUnknown,
                    format!("the change has not reached the disk in {TIMEOUT:?}, and may yet"),
                )
                .with_help(
                    "`embarcadero status` shows whether a disk is full, a member is down, or a reliable reader is holding the log back",
                ));
            }
            alarm.wait(Duration::from_millis(10));
        }
    }
}
