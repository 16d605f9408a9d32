//! The demo's reader. It compares the log's records with the input, and does not rely on what the
//! clients or the sequencer report.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::clients::{CLIENTS, END_CLIENT};
use super::input::DemoInput;
use crate::{Batch, Delivery, EventKind, Item, Log, Order, Result};

/// What the reader saw of one client.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DemoClientAudit {
    pub lines: u64,
    pub gaps: u64,
    pub lost_batches: u64,
    pub invalidations: u64,
    /// Whether the client's records equal the input. For Order 4, declared gaps are filled in first.
    pub is_exact: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DemoReaderReport {
    pub clients: Vec<DemoClientAudit>,
    pub bytes: u64,
    pub time: Duration,
}

/// Compares one client's records with the part of the input that is still expected.
#[derive(Clone)]
struct InputComparer<'a> {
    expected: &'a [u8],
    audit: DemoClientAudit,
}

impl InputComparer<'_> {
    fn expect<'r>(&mut self, records: impl Iterator<Item = &'r [u8]>) -> u64 {
        let matches = |record| match self
            .expected
            .strip_prefix(record)
            .and_then(|rest| rest.strip_prefix(b"\n"))
        {
            Some(rest) => self.expected = rest,
            None => self.audit.is_exact = false,
        };
        records.map(matches).count() as u64
    }

    fn on_batch(&mut self, batch: &Delivery) {
        self.audit.lines += self.expect(batch.records());
    }

    fn on_gap(&mut self, order: Order, lost: &[Batch]) {
        self.audit.gaps += 1;
        self.audit.lost_batches += lost.len() as u64;
        self.audit.is_exact &= order == Order::Gapped;
        self.expect(lost.iter().flat_map(Batch::records));
    }
}

pub fn run(
    log: &Log,
    input: &DemoInput,
    cue: impl FnOnce() -> Result<()>,
) -> Result<DemoReaderReport> {
    let batches = input.batches();
    let check = InputComparer {
        expected: input.text(),
        audit: DemoClientAudit {
            is_exact: true,
            ..DemoClientAudit::default()
        },
    };
    let mut checks = vec![check; CLIENTS.len()];
    let role_of = |client: Option<&str>| CLIENTS.iter().position(|role| Some(role.name) == client);
    let mut reader = log.reader().follow().reliable().events().open()?;
    cue()?;

    let began = Instant::now();
    let mut bytes = 0;
    let mut time = Duration::ZERO;
    while let Some(item) = reader.next_item()? {
        match item {
            Item::Batch(batch) if batch.client == Some(END_CLIENT) => break,
            Item::Batch(batch) => {
                let Some(role) = role_of(batch.client) else {
                    continue;
                };
                checks[role].on_batch(&batch);
                bytes += batch
                    .records()
                    .map(|record| record.len() as u64)
                    .sum::<u64>();
                time = began.elapsed();
            }
            Item::Event(event) => {
                let Some(role) = role_of(event.client) else {
                    continue;
                };
                match event.kind {
                    EventKind::Gap { first, last } => {
                        checks[role].on_gap(
                            CLIENTS[role].order,
                            &batches[first.0 as usize - 1..last.0 as usize],
                        );
                    }
                    EventKind::Invalidated { .. } => checks[role].audit.invalidations += 1,
                    EventKind::Banned => checks[role].audit.is_exact = false,
                    _ => unreachable!("every kind of event is listed"),
                }
            }
            _ => unreachable!("an item is a batch or an event"),
        }
    }
    let verdict = |check: InputComparer| DemoClientAudit {
        is_exact: check.audit.is_exact && check.expected.is_empty(),
        ..check.audit
    };
    Ok(DemoReaderReport {
        clients: checks.into_iter().map(verdict).collect(),
        bytes,
        time,
    })
}
