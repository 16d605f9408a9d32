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
    /// Whether the client's records equal the input, once Order 4's declared gaps are filled in.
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
struct DemoInputComparer<'a> {
    expected: &'a [u8],
    audit: DemoClientAudit,
}

impl DemoInputComparer<'_> {
    /// Checks that the input continues with `records`, and returns their number.
    fn expect<'r>(&mut self, records: impl Iterator<Item = &'r [u8]>) -> u64 {
        let mut count = 0;
        for record in records {
            if let Some([b'\n', rest @ ..]) = self.expected.strip_prefix(record) {
                self.expected = rest;
            } else {
                self.audit.is_exact = false;
            }
            count += 1;
        }
        count
    }

    fn finish(mut self) -> DemoClientAudit {
        self.audit.is_exact &= self.expected.is_empty();
        self.audit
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
    wait_for_go: impl FnOnce() -> Result<()>,
) -> Result<DemoReaderReport> {
    let batches = input.batches();
    let comparer = DemoInputComparer {
        expected: input.text(),
        audit: DemoClientAudit {
            is_exact: true,
            ..DemoClientAudit::default()
        },
    };
    let mut comparers = vec![comparer; CLIENTS.len()];
    let index_of = |name: Option<&str>| CLIENTS.iter().position(|client| Some(client.name) == name);
    let mut reader = log.reader().follow().reliable().events().open()?;
    wait_for_go()?;

    let began = Instant::now();
    let mut bytes = 0;
    let mut time = Duration::ZERO;
    while let Some(item) = reader.next_item()? {
        match item {
            Item::Batch(batch) if batch.client == Some(END_CLIENT) => break,
            Item::Batch(batch) => {
                let Some(index) = index_of(batch.client) else {
                    continue;
                };
                comparers[index].on_batch(&batch);
                bytes += batch
                    .records()
                    .map(|record| record.len() as u64)
                    .sum::<u64>();
                time = began.elapsed();
            }
            Item::Event(event) => {
                let Some(index) = index_of(event.client) else {
                    continue;
                };
                let comparer = &mut comparers[index];
                match event.kind {
                    EventKind::Gap { first, last } => {
                        let lost = &batches[first.0 as usize - 1..last.0 as usize];
                        comparer.on_gap(CLIENTS[index].order, lost);
                    }
                    EventKind::Invalidated { .. } => comparer.audit.invalidations += 1,
                    EventKind::Banned => comparer.audit.is_exact = false,
                    _ => unreachable!("every kind of event is listed"),
                }
            }
            _ => unreachable!("an item is a batch or an event"),
        }
    }
    Ok(DemoReaderReport {
        clients: comparers
            .into_iter()
            .map(DemoInputComparer::finish)
            .collect(),
        bytes,
        time,
    })
}
