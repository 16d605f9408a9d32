//! Embarcadero gives many writers one total order, at memory speed.
//!
//! Publishers write batches into shared memory, or send them through brokers over TCP. A sequencer puts each publisher's batches back in the
//! order in which they were sent, numbers them, and shows them to every reader in the same order.
//!
//! ```
//! use embarcadero::{Log, Sequencer, Settings};
//! # let dir = tempfile::tempdir()?;
//! # let settings = Settings::default().with("region.size", "16MiB")?;
//!
//! let _sequencer = Sequencer::start(&dir, &settings)?; // or `embarcadero serve --dir …`
//!
//! let log = Log::attach(&dir)?; // or `Log::connect("host-1:7400,host-2:7400")`
//! let mut publisher = log.publisher().client("gateway-1").open()?;
//! publisher.send(b"buy 100 ACME")?;
//! publisher.flush()?; // it is ordered and on disk
//!
//! for record in log.reader().from(1).open()? {
//!     let record = record?;
//!     println!("{} {}", record.stream_seq, String::from_utf8_lossy(&record.data));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Start with [`Log`], then [`Publisher`] and [`Reader`]. [`Stream`] shows streams, keys and conditional appends.
//!
//! | feature | adds |
//! | --- | --- |
//! | none | publishing, reading and administrative calls, through shared memory and plain TCP |
//! | `tls` | TLS to brokers |
//! | `delegation` | the module `delegation`, for several parties that update one state, and `tls` |
//! | `server` | `Sequencer`, `SteppedSequencer`, `Broker` and `Settings`, and `tls` |
//! | `cli` (default) | the `embarcadero` command, and `server` |

#![deny(unsafe_code)]
// Both sides of the protocol share its code, and a smaller build uses only a part.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "server")]
#[forbid(unsafe_code)]
mod broker;
#[cfg(feature = "cli")]
#[forbid(unsafe_code)]
mod cli;
#[forbid(unsafe_code)]
mod client;
#[cfg(any(feature = "server", feature = "delegation"))]
#[forbid(unsafe_code)]
mod committee;
#[cfg(feature = "delegation")]
#[forbid(unsafe_code)]
pub mod delegation;
#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
mod index;
#[forbid(unsafe_code)]
mod journal;
#[forbid(unsafe_code)]
mod net;
#[cfg(feature = "server")]
#[forbid(unsafe_code)]
mod node;
#[forbid(unsafe_code)]
mod protocol;
#[cfg(feature = "server")]
#[forbid(unsafe_code)]
mod sequencer;
#[forbid(unsafe_code)]
mod streams;
mod sys;

pub use client::{
    Ack, Batch, BatchId, Brokers, Claim, ClientInfo, ClientState, ClientStream, CursorInfo,
    Delivery, Event, EventKind, Item, Level, Log, Outcome, Publisher, PublisherBuilder, Reader,
    ReaderBuilder, Receipt, Record, Report, Status, Stream, SuspendedMember, TokenInfo, TokenKind,
    Totals, Visibility,
};
pub use error::{Error, ErrorCode, Result};
#[cfg(feature = "server")]
pub use node::{Broker, Sequencer, Settings, SteppedSequencer};
pub use protocol::{ClientSeq, GlobalSeq, Key, Order, SessionId, StreamSeq};

/// For this project's own binary, tests and benchmarks. Any release may change it.
#[doc(hidden)]
pub mod unstable {
    #[cfg(feature = "cli")]
    pub use crate::cli::main;
    pub use crate::client::{Core, Fate, GoiCursor, Stopwatch};
    #[cfg(feature = "cli")]
    pub use crate::node::care::verify;
    #[cfg(feature = "server")]
    pub use crate::node::{Assembly, Exporter, is_start_over, member::Joining};

    #[cfg(feature = "delegation")]
    pub mod delegation {
        pub use crate::committee::Ring;
        pub use crate::delegation::machine::*;
    }

    pub mod journal {
        pub use crate::journal::*;
    }

    pub mod protocol {
        pub use crate::protocol::*;
    }

    /// Brokers and their clients on a network that may be simulated.
    pub mod net {
        #[cfg(feature = "server")]
        pub use crate::broker::{Hub, Limits, OneByOne};
        pub use crate::net::{Dialer, Network, Readiness, Stream, Vigil};

        #[cfg(feature = "server")]
        pub fn has_uring() -> bool {
            crate::sys::sockets::SocketRing::new(1).is_ok()
        }

        pub fn connect(
            network: std::sync::Arc<dyn Network>,
            stopwatch: super::Stopwatch,
            policy: super::protocol::Policy,
        ) -> crate::Log {
            crate::Log(crate::client::Route::Remote(
                crate::client::remote::Remote::over(network, stopwatch, policy),
            ))
        }
    }

    pub mod streams {
        pub use crate::streams::*;
    }

    pub mod outbox {
        pub use crate::client::outbox::*;
    }

    #[cfg(feature = "server")]
    pub mod sequencer {
        pub use crate::sequencer::*;
    }

    #[cfg(feature = "server")]
    pub mod cores {
        pub use crate::sys::cores::*;
    }

    pub fn region(log: &crate::Log) -> embarcadero_shm::Region {
        log.local()
            .and_then(|log| log.region())
            .expect("the log has a region")
    }

    /// What clients are told has survived of a region, once it has been given up.
    pub fn survivor_of(disk: &dyn journal::Disk, incarnation: u64) -> Option<u64> {
        let locator = crate::client::locator::Locator::read(disk).ok()??;
        (locator.identity().incarnation > incarnation).then(|| locator.survivor_of(incarnation).0)
    }

    /// Steps one of a sequencer's agents, if it has so many. They are numbered in the order of the stages.
    #[cfg(feature = "server")]
    pub fn step_agent(sequencer: &mut crate::SteppedSequencer, index: usize) -> bool {
        sequencer.step_agent(index)
    }

    /// Steps a sequencer on virtual time.
    #[cfg(feature = "server")]
    pub fn step_at(sequencer: &mut crate::SteppedSequencer, now: protocol::Now) -> bool {
        sequencer.step_at(now)
    }
}
