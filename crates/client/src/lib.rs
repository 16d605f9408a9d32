//! What a program uses to publish, read and administer a log.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(not(any(feature = "shm", feature = "tcp")))]
compile_error!("turn on the feature `shm`, the feature `tcp`, or both");

mod async_calls;
mod batch;
#[doc(hidden)]
pub mod fault_injection;
mod groups;
#[cfg(feature = "shm")]
mod local_io;
mod log;
mod name;
#[doc(hidden)]
pub mod outbox;
mod per_process;
mod publisher;
mod reader;
#[cfg(feature = "shm")]
#[doc(hidden)]
pub mod relay;
#[cfg(feature = "tcp")]
#[doc(hidden)]
pub mod remote;
mod removal;
mod streams;

pub use batch::Batch;
pub use groups::{Job, Worker};
pub use log::Log;
pub use name::Name;
pub use outbox::{BatchId, Outcome};
pub use publisher::{Ack, Claim, Publisher, PublisherBuilder, Receipt, Report, Totals};
#[doc(hidden)]
pub use publisher::{PublisherCore, TOO_LARGE_HELP};
pub use reader::{Delivery, Event, Item, Level, Reader, ReaderBuilder, Record};
#[cfg(feature = "tcp")]
pub use remote::Brokers;
pub use streams::{Stream, StreamUsage, Visibility};
