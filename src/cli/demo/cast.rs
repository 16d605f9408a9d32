//! The demo's clients, and the faults that each of them suffers.

use std::time::Duration;

use embarcadero_client::Fate;

use crate::Order;

/// This client publishes a single record, which tells the reader that the other clients are done.
pub const END_CLIENT: &str = "demo-end";
pub const BROKERS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    /// Some batches are dropped, and arrive when they are sent again.
    Drops,
    /// A few batches are dropped however often they are sent.
    BlackHoles,
    /// One batch is dropped, and the client says that it cannot send it again.
    Amnesia,
}

pub struct Role {
    pub name: &'static str,
    pub order: Order,
    pub trouble: Trouble,
}

pub const CAST: [Role; 4] = [
    Role {
        name: "gateway-1",
        order: Order::Strict,
        trouble: Trouble::Drops,
    },
    Role {
        name: "gateway-2",
        order: Order::Strict,
        trouble: Trouble::Drops,
    },
    Role {
        name: "telemetry",
        order: Order::Gapped,
        trouble: Trouble::BlackHoles,
    },
    Role {
        name: "forgetful",
        order: Order::Strict,
        trouble: Trouble::Amnesia,
    },
];

impl Trouble {
    /// How many times the client may resend a batch.
    pub fn resends(self) -> u32 {
        match self {
            Self::Drops => u32::MAX,
            // The client must give up eventually: if its last batch is the one that is dropped, no
            // later batch reveals the gap to the sequencer.
            Self::BlackHoles => 4,
            Self::Amnesia => 0,
        }
    }

    /// Decides what happens to one transmission of batch number `batch`, of `batches` in all.
    /// `copy` is 0 for the first transmission and counts the resends.
    pub fn fate(self, batch: u64, copy: u32, batches: u64, random: &mut fastrand::Rng) -> Fate {
        let is_one_of = |count: u64| {
            let every = batches.div_ceil(count);
            (batch - 1) % every == (every - 1) / 2 && (batch < batches || batches == 1)
        };
        match self {
            Self::Drops if copy == 0 && is_one_of(12) => Fate::Drop,
            Self::BlackHoles if is_one_of(3) => Fate::Drop,
            Self::Amnesia if is_one_of(1) => Fate::Drop,
            Self::Drops | Self::BlackHoles if copy == 0 && random.u8(..20) == 0 => {
                Fate::Delay(Duration::from_micros(random.u64(20..500)))
            }
            _ => Fate::Deliver,
        }
    }
}
