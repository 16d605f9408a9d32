//! What a program uses to publish, read and administer a log.

pub mod admin;
mod ancestry;
mod batch;
mod goi;
mod listing;
pub mod local;
pub mod locator;
mod log;
mod member_directory;
pub mod members;
mod offline;
pub mod outbox;
mod publisher;
pub mod reader;
pub mod relay;
pub mod remote;
mod status;
mod streams;
pub mod watch;
mod wrapping;

pub use admin::{
    ClientInfo, ClientState, ClientStream, CursorInfo, SuspendedMember, TokenInfo, TokenKind,
};
pub use batch::Batch;
pub use goi::GoiCursor;
pub use log::Log;
pub(crate) use log::{Route, no_journal, only_a_copy, unexpected_reply, unknown_token};
pub use outbox::{BatchId, Outcome};
pub(crate) use publisher::TOO_LARGE_HELP;
pub use publisher::{Ack, Claim, Core, Fate, Publisher, PublisherBuilder, Receipt, Report, Totals};
pub use reader::{Delivery, Event, EventKind, Item, Level, Reader, ReaderBuilder, Record};
pub use remote::Brokers;
pub use status::Status;
pub use streams::{Stream, Visibility};
pub use watch::Stopwatch;
