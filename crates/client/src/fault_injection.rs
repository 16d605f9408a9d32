//! Drops, delays and duplicates a publisher's batches on purpose, as a network might. The demo, the
//! tests and the benchmarks use this. It wraps a transport, and the publisher knows nothing of it.

use std::time::Duration;

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_protocol::MonotonicTime;

use crate::batch::BatchOptions;
use crate::outbox::{BatchId, TransportDeliveryGuarantee};
use crate::publisher::PublisherBuilder;
use crate::publisher::errors::PublisherFailure;
use crate::publisher::retained::{BatchRef, OutgoingHeader, RetainedBatch};
use crate::publisher::session::PublisherSessionState;
use crate::publisher::transport::{
    SendResult, SessionControlRequest, Transport, TransportEvent, TransportStatus,
};

/// What happens to one copy of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFault {
    /// The copy is sent as usual.
    Deliver,
    /// The copy is sent after this time.
    Delay(Duration),
    /// The copy is sent now, and again after this time.
    Duplicate(Duration),
    /// The copy is never sent.
    Drop,
}

/// Adds [`faults`](Self::faults) to [`PublisherBuilder`].
pub trait InjectFaults {
    /// Calls `choose` for each copy of each batch, with the batch's id and the copy's number. The
    /// first copy has the number zero.
    fn faults(self, choose: impl FnMut(BatchId, u32) -> InjectedFault + Send + 'static) -> Self;
}

impl InjectFaults for PublisherBuilder {
    fn faults(self, choose: impl FnMut(BatchId, u32) -> InjectedFault + Send + 'static) -> Self {
        self.wrap_transport(Box::new(|inner| {
            Box::new(FaultyTransport {
                inner,
                choose: Box::new(choose),
                last_choice: None,
                delayed: Vec::new(),
            })
        }))
    }
}

/// A transport that applies faults to the batches on their way to `inner`.
struct FaultyTransport {
    inner: Box<dyn Transport>,
    choose: Box<dyn FnMut(BatchId, u32) -> InjectedFault + Send>,
    /// Kept so that a copy that finds no room gets the same fault at the next attempt.
    last_choice: Option<FaultForBatchCopy>,
    delayed: Vec<FaultDelayedBatch>,
}

#[derive(Clone, Copy)]
struct FaultForBatchCopy {
    batch: BatchId,
    copy: u32,
    fault: InjectedFault,
}

struct FaultDelayedBatch {
    due: MonotonicTime,
    header: OutgoingHeader,
    batch: RetainedBatch,
}

impl FaultyTransport {
    fn fault_for(&mut self, batch: BatchId, copy: u32) -> InjectedFault {
        if let Some(choice) = self.last_choice
            && choice.batch == batch
            && choice.copy == copy
        {
            return choice.fault;
        }
        let fault = (self.choose)(batch, copy);
        self.last_choice = Some(FaultForBatchCopy { batch, copy, fault });
        fault
    }
}

impl Transport for FaultyTransport {
    fn client_identity(
        &self,
        session: &PublisherSessionState,
    ) -> embarcadero_protocol::ClientIdentity {
        self.inner.client_identity(session)
    }

    fn send(
        &mut self,
        header: &OutgoingHeader,
        batch: &mut RetainedBatch,
        now: MonotonicTime,
    ) -> SendResult {
        let fault = self.fault_for(header.batch, batch.copies_sent);
        let result = match fault {
            InjectedFault::Deliver => return self.inner.send(header, batch, now),
            InjectedFault::Duplicate(_) => self.inner.send(header, batch, now),
            InjectedFault::Delay(_) | InjectedFault::Drop => {
                SendResult::Sent(TransportDeliveryGuarantee::Uncertain)
            }
        };
        self.inner.copy_out(batch);
        if let InjectedFault::Delay(delay) | InjectedFault::Duplicate(delay) = fault
            && let SendResult::Sent(_) = result
        {
            self.delayed.push(FaultDelayedBatch {
                due: now + delay,
                header: OutgoingHeader {
                    needs_other_route: false,
                    ..*header
                },
                batch: batch.clone(),
            });
        }
        result
    }

    fn flush(&mut self, session: &PublisherSessionState, now: MonotonicTime) {
        self.delayed.retain_mut(|copy| {
            // The verdict on a copy from an earlier session would be taken for the current one's.
            if Some(copy.header.session) != session.outbox.session() {
                return false;
            }
            now < copy.due
                || self.inner.send(&copy.header, &mut copy.batch, now) == SendResult::NoRoom
        });
        self.inner.flush(session, now);
    }

    fn send_control(&mut self, request: SessionControlRequest, now: MonotonicTime) -> SendResult {
        if let SessionControlRequest::Close(_) = request {
            self.delayed.clear();
        }
        self.inner.send_control(request, now)
    }

    fn next_event(
        &mut self,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Result<Option<TransportEvent>, PublisherFailure> {
        let event = self.inner.next_event(session, now)?;
        // A copy that was meant for one region never reaches the next.
        if let Some(
            TransportEvent::LeavingRegion { .. } | TransportEvent::BrokersChangedRegion { .. },
        ) = event
        {
            self.delayed.clear();
        }
        Ok(event)
    }

    fn status(&self, session: &PublisherSessionState) -> TransportStatus {
        TransportStatus {
            needs_clock: true,
            ..self.inner.status(session)
        }
    }

    // The short cuts would bypass the faults, so they keep their defaults. The remaining methods
    // only delegate.

    fn reserve(
        &mut self,
        session: &PublisherSessionState,
        records_len: usize,
        options: &BatchOptions,
    ) -> bool {
        self.inner.reserve(session, records_len, options)
    }

    fn reserved_records(&mut self) -> &mut [u8] {
        self.inner.reserved_records()
    }

    fn exchange_reserved(&mut self, payload: &mut Vec<u8>) -> bool {
        self.inner.exchange_reserved(payload)
    }

    fn seal(&mut self, batch: BatchRef) -> RetainedBatch {
        self.inner.seal(batch)
    }

    fn copy_out(&mut self, batch: &mut RetainedBatch) {
        self.inner.copy_out(batch);
    }

    fn release(&mut self, id: BatchId, buffer: Vec<u8>) {
        self.inner.release(id, buffer);
    }

    fn check_health(
        &mut self,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, PublisherFailure> {
        self.inner.check_health(is_waiting, now)
    }

    fn disconnect(&mut self) {
        self.inner.disconnect();
    }

    fn has_unread_verdict(&self, durable: bool) -> bool {
        self.inner.has_unread_verdict(durable)
    }

    fn polled_recently(&self, now: MonotonicTime) -> bool {
        self.inner.polled_recently(now)
    }

    fn has_unsent(&self) -> bool {
        self.inner.has_unsent()
    }

    fn durable(&self) -> u64 {
        self.inner.durable()
    }

    fn stamp(&self) -> u64 {
        self.inner.stamp()
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        self.inner.wait_handle()
    }
}
