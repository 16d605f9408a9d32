//! Embarcadero gives many writers one total order, at memory speed.
//!
//! Publishers write batches into shared memory, or send them through brokers over TCP. A sequencer
//! puts each publisher's batches back in the order in which they were sent, numbers them, and shows
//! them to every reader in the same order.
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
//! Start with [`Log`], then [`Publisher`] and [`Reader`]. [`Stream`] shows streams, keys and
//! conditional appends.
//!
//! | feature | adds |
//! | --- | --- |
//! | none | publishing, reading and administrative calls, through shared memory and plain TCP |
//! | `tls` | TLS to brokers |
//! | `delegation` | the module `delegation`, for several parties that update one state, and `tls` |
//! | `server` | `Sequencer`, `SteppedSequencer`, `Broker` and `Settings`, and `tls` |
//! | `cli` (default) | the `embarcadero` command, and `server` |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

/// The `embarcadero` command. It is in the library so that the benchmarks can run it too.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[doc(inline)]
pub use embarcadero_client::{
    Ack, Batch, BatchId, Brokers, Claim, Delivery, Event, Item, Job, Level, Log, Name, Outcome,
    Publisher, PublisherBuilder, Reader, ReaderBuilder, Receipt, Record, Report, Stream,
    StreamUsage, Totals, Visibility, Worker,
};
#[cfg(feature = "delegation")]
#[doc(inline)]
pub use embarcadero_delegation as delegation;
#[doc(inline)]
pub use embarcadero_protocol::admin::{
    CleanReport, ClientInfo, ClientState, ClientStream, CursorInfo, SuspendedMember, TokenInfo,
    TokenKind,
};
#[doc(inline)]
pub use embarcadero_protocol::attributes::{NewRecord, RecordHeader, RecordHeaders, RecordView};
#[doc(inline)]
pub use embarcadero_protocol::group::{GroupInfo, GroupSettings};
#[doc(inline)]
pub use embarcadero_protocol::status::Status;
#[doc(inline)]
pub use embarcadero_protocol::tenant::TokenLimits;
#[doc(inline)]
pub use embarcadero_protocol::{
    ClientSeq, Error, ErrorCode, EventKind, GlobalSeq, Key, Order, Result, SessionId, StreamSeq,
    StreamSettings,
};
#[cfg(feature = "server")]
#[doc(inline)]
pub use embarcadero_server::{Broker, Sequencer, Settings, SteppedSequencer};
