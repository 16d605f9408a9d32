//! The demo's clients, and the faults that each of them suffers.

use std::time::Duration;

use embarcadero_client::fault_injection::InjectedFault;

use crate::Order;

/// This client publishes a single record, which tells the reader that the other clients are done.
pub const END_CLIENT: &str = "demo-end";
pub const BROKERS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DemoFaultPattern {
    /// Some batches are dropped, and arrive when they are sent again.
    FirstSendLost,
    /// A few batches are dropped however often they are sent.
    EverySendLost,
    /// One batch is dropped, and the client says that it cannot send it again.
    CannotResend,
}

pub struct DemoClient {
    pub name: &'static str,
    pub order: Order,
    pub faults: DemoFaultPattern,
}

pub const CLIENTS: [DemoClient; 4] = [
    DemoClient {
        name: "gateway-1",
        order: Order::Strict,
        faults: DemoFaultPattern::FirstSendLost,
    },
    DemoClient {
        name: "gateway-2",
        order: Order::Strict,
        faults: DemoFaultPattern::FirstSendLost,
    },
    DemoClient {
        name: "telemetry",
        order: Order::Gapped,
        faults: DemoFaultPattern::EverySendLost,
    },
    DemoClient {
        name: "forgetful",
        order: Order::Strict,
        faults: DemoFaultPattern::CannotResend,
    },
];

impl DemoFaultPattern {
    /// How many times the client may resend a batch.
    pub fn max_resends(self) -> u32 {
        match self {
            Self::FirstSendLost => u32::MAX,
            // The client must give up eventually: if its last batch is the one that is dropped, no
            // later batch reveals the gap to the sequencer.
            Self::EverySendLost => 4,
            Self::CannotResend => 0,
        }
    }

    /// Decides what happens to one transmission of batch number `batch`, of `batches` in all.
    /// `copy` is 0 for the first transmission and counts the resends.
    pub fn fault_for(
        self,
        batch: u64,
        copy: u32,
        batches: u64,
        random: &mut fastrand::Rng,
    ) -> InjectedFault {
        // Whether this is one of `count` evenly spread batches. The last batch is spared, unless it
        // is the only one.
        let is_one_of = |count: u64| {
            let every = batches.div_ceil(count);
            (batch - 1) % every == (every - 1) / 2 && (batch < batches || batches == 1)
        };
        match self {
            Self::FirstSendLost if copy == 0 && is_one_of(12) => InjectedFault::Drop,
            Self::EverySendLost if is_one_of(3) => InjectedFault::Drop,
            Self::CannotResend if is_one_of(1) => InjectedFault::Drop,
            Self::FirstSendLost | Self::EverySendLost if copy == 0 && random.u8(..20) == 0 => {
                InjectedFault::Delay(Duration::from_micros(random.u64(20..500)))
            }
            _ => InjectedFault::Deliver,
        }
    }
}
