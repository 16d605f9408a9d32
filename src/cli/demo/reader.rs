//! The demo's reader. It compares the log's records with the input, and does not rely on what the
//! clients or the sequencer report.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::cast::{CAST, END_CLIENT};
use super::input::Input;
use crate::{Batch, Delivery, EventKind, Item, Log, Order, Result};

/// What the reader saw of one client.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Seen {
    pub lines: u64,
    pub gaps: u64,
    pub lost_batches: u64,
    pub invalidations: u64,
    /// Whether the client's records equal the input. For Order 4, declared gaps are filled in first.
    pub is_exact: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Received {
    pub clients: Vec<Seen>,
    pub bytes: u64,
    pub time: Duration,
}

/// Compares one client's records with the part of the input that is still expected.
#[derive(Clone)]
struct Check<'a> {
    expected: &'a [u8],
    seen: Seen,
}

impl Check<'_> {
    fn expect<'r>(&mut self, records: impl Iterator<Item = &'r [u8]>) -> u64 {
        let matches = |record| match self
            .expected
            .strip_prefix(record)
            .and_then(|rest| rest.strip_prefix(b"\n"))
        {
            Some(rest) => self.expected = rest,
            None => self.seen.is_exact = false,
        };
        records.map(matches).count() as u64
    }

    fn batch(&mut self, batch: &Delivery) {
        self.seen.lines += self.expect(batch.records());
    }

    fn gap(&mut self, order: Order, lost: &[Batch]) {
        self.seen.gaps += 1;
        self.seen.lost_batches += lost.len() as u64;
        self.seen.is_exact &= order == Order::Gapped;
        self.expect(lost.iter().flat_map(Batch::records));
    }
}

pub fn run(log: &Log, input: &Input, cue: impl FnOnce() -> Result<()>) -> Result<Received> {
    let batches = input.batches();
    let check = Check {
        expected: input.text(),
        seen: Seen {
            is_exact: true,
            ..Seen::default()
        },
    };
    let mut checks = vec![check; CAST.len()];
    let role_of = |client: Option<&str>| CAST.iter().position(|role| Some(role.name) == client);
    let mut reader = log.reader().follow().reliable().events().open()?;
    cue()?;

    let began = Instant::now();
    let (mut bytes, mut time) = (0, Duration::ZERO);
    while let Some(item) = reader.next_item()? {
        match item {
            Item::Batch(batch) if batch.client == Some(END_CLIENT) => break,
            Item::Batch(batch) => {
                let Some(role) = role_of(batch.client) else {
                    continue;
                };
                checks[role].batch(&batch);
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
                        checks[role].gap(
                            CAST[role].order,
                            &batches[first.0 as usize - 1..last.0 as usize],
                        );
                    }
                    EventKind::Invalidated { .. } => checks[role].seen.invalidations += 1,
                    EventKind::Banned => checks[role].seen.is_exact = false,
                    _ => unreachable!("every kind of event is listed"),
                }
            }
            _ => unreachable!("an item is a batch or an event"),
        }
    }
    let verdict = |check: Check| Seen {
        is_exact: check.seen.is_exact && check.expected.is_empty(),
        ..check.seen
    };
    Ok(Received {
        clients: checks.into_iter().map(verdict).collect(),
        bytes,
        time,
    })
}
