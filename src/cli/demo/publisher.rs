//! One of the demo's clients. It stripes the input over the brokers, with faults injected.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use serde::{Deserialize, Serialize};

use super::clients::CLIENTS;
use super::input::DemoInput;
use crate::{Batch, ErrorCode, Log, Publisher, Result};

/// The most batches in flight.
const WINDOW: u32 = 256;

/// What a client sent, and which faults it met.
#[derive(Default, Serialize, Deserialize)]
pub struct DemoPublisherReport {
    pub batches: u64,
    pub delayed: u64,
    pub dropped: u64,
    pub resent: u64,
    pub lost: u64,
    pub invalidation: Option<DemoInvalidation>,
}

/// Where a client's session stood when it was invalidated.
#[derive(Serialize, Deserialize)]
pub struct DemoInvalidation {
    pub last_valid_batch: u64,
    pub batches_handed_back: u64,
}

/// Counts the injected faults. The counts order no other memory, so they use `Relaxed`.
#[derive(Default)]
struct InjectedFaultCounts {
    delayed: AtomicU64,
    dropped: AtomicU64,
}

/// Publishes the input as the client `CLIENTS[index]`, once `wait_for_go` has returned.
pub fn run(
    log: &Log,
    input: &DemoInput,
    index: usize,
    wait_for_go: impl FnOnce() -> Result<()>,
) -> Result<DemoPublisherReport> {
    let mut random = fastrand::Rng::with_seed(index as u64);
    let client = &CLIENTS[index];
    let batches = input.batches();
    let count = batches.len() as u64;
    let builder = || {
        log.publisher()
            .client(client.name)
            .order(client.order)
            .window(WINDOW, u32::MAX)
    };
    let counts = Arc::new(InjectedFaultCounts::default());
    let shared_counts = counts.clone();
    let mut publisher = builder()
        .resends(client.faults.max_resends())
        .faults(move |batch, copy| {
            let fault = client.faults.fault_for(batch.0, copy, count, &mut random);
            if let InjectedFault::Delay(_) = fault {
                shared_counts.delayed.fetch_add(1, Relaxed);
            } else if fault == InjectedFault::Drop && copy == 0 {
                shared_counts.dropped.fetch_add(1, Relaxed);
            }
            fault
        })
        .open()?;
    wait_for_go()?;

    let mut unsent = &batches[..];
    let result = send(&mut publisher, &mut unsent);
    let totals = publisher.totals();
    let mut sent = DemoPublisherReport {
        batches: count,
        delayed: counts.delayed.load(Relaxed),
        dropped: counts.dropped.load(Relaxed),
        resent: totals.resends,
        lost: totals.lost,
        invalidation: None,
    };
    match result {
        Err(error) if error.code() == ErrorCode::Lost => {}
        Err(error) if error.code() == ErrorCode::SessionInvalidated => {
            // Recover as an application would: send the uncommitted batches in a new session.
            let handed_back = publisher.take_uncommitted();
            sent.invalidation = Some(DemoInvalidation {
                last_valid_batch: totals.last_committed.0,
                batches_handed_back: handed_back.len() as u64,
            });
            drop(publisher);
            let mut publisher = builder().open()?;
            send(&mut publisher, &mut &handed_back[..])?;
            send(&mut publisher, &mut unsent)?;
        }
        result => result?,
    }
    Ok(sent)
}

/// Sends and flushes `batches`. After an error, `batches` holds the ones that were not accepted.
fn send(publisher: &mut Publisher, batches: &mut &[Batch]) -> Result<()> {
    while let [batch, rest @ ..] = batches {
        publisher.send_batch(batch)?;
        *batches = rest;
    }
    publisher.flush().map(drop)
}
