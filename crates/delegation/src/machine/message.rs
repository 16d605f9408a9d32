//! The messages between a group's members. Any message may be lost, but none arrives twice.

#![allow(missing_docs, reason = "each message's line describes its fields")]

use embarcadero_protocol::Key;
use serde::{Deserialize, Serialize};

use super::chain::{PlannedRecord, PlannedRecordChain};

/// Numbers the versions of a coordinator's chain. Within an epoch, links are only added.
pub type ChainEpoch = u64;

/// A member's refusal to endorse one link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndorsementObjection {
    pub position: u64,
    pub reason: String,
}

/// A message between members. A `height` is the last record that the message's author has read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DelegationMessage {
    /// A sender asks a coordinator to take these intents on.
    Delegate { height: u64, intents: Vec<Key> },
    /// The coordinator has accepted a delegation.
    Accepted,
    /// The member will not coordinate: it is in another range, or a better-ranked member is active.
    Rejected { height: u64, intents: Vec<Key> },
    /// The coordinator had accepted these intents, but stepped down before it dispatched them.
    Returned { height: u64, intents: Vec<Key> },
    /// A coordinator is alive, and has these of the recipient's intents in flight. `awaited` lists
    /// the members whose answers are overdue.
    Heartbeat {
        height: u64,
        intents: Vec<Key>,
        awaited: Vec<usize>,
    },
    /// More of a coordinator's chain, to be endorsed.
    Links {
        epoch: ChainEpoch,
        height: u64,
        chain: PlannedRecordChain,
    },
    /// Gives the sender a turn to add these intents to the chain, which ends at `after`. No turn is
    /// offered twice.
    Assemble {
        epoch: ChainEpoch,
        after: u64,
        intents: Vec<Key>,
    },
    /// The chain's next links. The coordinator forgets the turn's other intents.
    Assembled {
        epoch: ChainEpoch,
        after: u64,
        links: Vec<PlannedRecord>,
    },
    /// A member has checked the chain up to `through`, and objects only to the listed links.
    Endorsed {
        epoch: ChainEpoch,
        through: u64,
        objections: Vec<EndorsementObjection>,
    },
    /// Asks the recipient whether its own links from `first` to `last` may be dispatched.
    Confirm {
        epoch: ChainEpoch,
        first: u64,
        last: u64,
    },
    /// The sender's links up to `through` may be dispatched.
    Granted { epoch: ChainEpoch, through: u64 },
    /// The intent of the link at `position` is with another coordinator now, or has ended.
    Denied { epoch: ChainEpoch, position: u64 },
    /// What a coordinator had dispatched when it stopped, for its successor to build on.
    HandOn { chain: PlannedRecordChain },
    /// The coordinator's appends or reads make no progress. It has forgotten all intents, and wants
    /// none for a while.
    Resigned,
}

impl DelegationMessage {
    /// Whether the member indexes and positions are safe to compute with, in a group of this size.
    pub fn is_in_bounds(&self, members: usize) -> bool {
        let has_known_sender = |link: &PlannedRecord| link.sender < members;
        match self {
            Self::Links { chain, .. } | Self::HandOn { chain } => {
                chain.base() < u64::MAX / 2
                    && chain.links_after(0).all(|(_, link)| has_known_sender(link))
            }
            Self::Heartbeat { awaited, .. } => awaited.iter().all(|&member| member < members),
            Self::Assembled { links, .. } => links.iter().all(has_known_sender),
            Self::Endorsed { through, .. } | Self::Granted { through, .. } => {
                *through < u64::MAX / 2
            }
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DelegationMessage::*;
    use super::*;

    /// Members of different releases must understand each other.
    #[test]
    fn encoding_never_changes() {
        let epoch = 1;
        let height = 2;
        let intents = || vec![Key([b'k'; 16])];
        let link = |result| PlannedRecord {
            intent: intents()[0],
            sender: 3,
            result,
        };
        let links = vec![link(Err("no".into()))];
        let mut chain = PlannedRecordChain::empty_at(4);
        chain.push(link(Ok(b"r".into())));
        let messages: [(DelegationMessage, &[u8]); 14] = [
            (
                Delegate {
                    height,
                    intents: intents(),
                },
                b"\0\x02\x01kkkkkkkkkkkkkkkk",
            ),
            (Accepted, b"\x01"),
            (
                Rejected {
                    height,
                    intents: vec![],
                },
                b"\x02\x02\0",
            ),
            (
                Returned {
                    height,
                    intents: vec![],
                },
                b"\x03\x02\0",
            ),
            (
                Heartbeat {
                    height,
                    intents: vec![],
                    awaited: vec![3],
                },
                b"\x04\x02\0\x01\x03",
            ),
            (Resigned, b"\x0d"),
            (
                Links {
                    epoch,
                    height,
                    chain,
                },
                b"\x05\x01\x02\x04\x01kkkkkkkkkkkkkkkk\x03\0\x01r",
            ),
            (
                Assemble {
                    epoch,
                    after: 2,
                    intents: vec![],
                },
                b"\x06\x01\x02\0",
            ),
            (
                Assembled {
                    epoch,
                    after: 2,
                    links,
                },
                b"\x07\x01\x02\x01kkkkkkkkkkkkkkkk\x03\x01\x02no",
            ),
            (
                Endorsed {
                    epoch,
                    through: 2,
                    objections: vec![EndorsementObjection {
                        position: 2,
                        reason: "no".into(),
                    }],
                },
                b"\x08\x01\x02\x01\x02\x02no",
            ),
            (
                Confirm {
                    epoch,
                    first: 2,
                    last: 3,
                },
                b"\x09\x01\x02\x03",
            ),
            (Granted { epoch, through: 2 }, b"\x0a\x01\x02"),
            (Denied { epoch, position: 2 }, b"\x0b\x01\x02"),
            (
                HandOn {
                    chain: PlannedRecordChain::empty_at(300),
                },
                b"\x0c\xac\x02\0",
            ),
        ];
        for (message, bytes) in messages {
            assert_eq!(
                postcard::to_allocvec(&message).unwrap(),
                bytes,
                "{message:?}"
            );
            assert_eq!(postcard::from_bytes(bytes), Ok(message));
        }
    }
}
