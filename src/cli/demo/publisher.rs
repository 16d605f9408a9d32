//! One of the demo's clients. It stripes the input over the brokers, with faults injected.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_client::InjectedFault;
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
    /// If the session was invalidated: its last valid batch, and the number of batches handed back.
    pub invalidated: Option<(u64, u64)>,
}

pub fn run(
    log: &Log,
    input: &DemoInput,
    role: usize,
    cue: impl FnOnce() -> Result<()>,
) -> Result<DemoPublisherReport> {
    let mut random = fastrand::Rng::with_seed(role as u64);
    let role = &CLIENTS[role];
    let batches = input.batches();
    let count = batches.len() as u64;
    let builder = || {
        log.publisher()
            .client(role.name)
            .order(role.order)
            .window(WINDOW, u32::MAX)
    };
    let [delayed, dropped] = [(); 2].map(|()| Arc::new(AtomicU64::new(0)));
    let tallies = (delayed.clone(), dropped.clone());
    let mut publisher = builder()
        .resends(role.faults.max_resends())
        .faults(move |batch, copy| {
            let fate = role.faults.fault_for(batch.0, copy, count, &mut random);
            tallies
                .0
                .fetch_add(matches!(fate, InjectedFault::Delay(_)).into(), Relaxed);
            tallies
                .1
                .fetch_add((fate == InjectedFault::Drop && copy == 0).into(), Relaxed);
            fate
        })
        .open()?;
    cue()?;

    let mut unsent = &batches[..];
    let result = send(&mut publisher, &mut unsent);
    let totals = publisher.totals();
    let delayed = delayed.load(Relaxed);
    let dropped = dropped.load(Relaxed);
    let mut sent = DemoPublisherReport {
        batches: count,
        delayed,
        dropped,
        resent: totals.resends,
        lost: totals.lost,
        invalidated: None,
    };
    match result {
        Err(error) if error.code() == ErrorCode::Lost => {}
        Err(error) if error.code() == ErrorCode::SessionInvalidated => {
            // Recover as an application would: send the uncommitted batches in a new session.
            let handed_back = publisher.take_uncommitted();
            sent.invalidated = Some((totals.last_committed.0, handed_back.len() as u64));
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
