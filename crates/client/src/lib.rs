//! What a program uses to publish, read and administer a log.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(not(any(feature = "shm", feature = "tcp")))]
compile_error!("turn on the feature `shm`, the feature `tcp`, or both");

mod batch;
mod log;
#[doc(hidden)]
pub mod outbox;
mod publisher;
mod reader;
#[cfg(feature = "shm")]
#[doc(hidden)]
pub mod relay;
#[cfg(feature = "tcp")]
#[doc(hidden)]
pub mod remote;
mod streams;
mod wrapping;

pub use batch::Batch;
pub use log::Log;
use log::LogBackend;
pub use outbox::{BatchId, Outcome};
#[doc(hidden)]
pub use publisher::TOO_LARGE_HELP;
pub use publisher::{
    Ack, Claim, InjectedFault, Publisher, PublisherBuilder, PublisherCore, Receipt, Report, Totals,
};
pub use reader::{Delivery, Event, Item, Level, Reader, ReaderBuilder, Record};
#[cfg(feature = "tcp")]
pub use remote::Brokers;
pub use streams::{Stream, Visibility};
