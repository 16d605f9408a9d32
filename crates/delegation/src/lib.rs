//! Lets several parties update one stream's state without races. Needs the feature `delegation`.
//!
//! Each party is a [`Member`] of a group, and submits *intents*. The members choose a coordinator
//! by rank. The coordinator asks each intent's sender to assemble it into a record, on the state
//! that the preceding records will leave. It then asks the members to endorse the record, and
//! appends the record. The log stays correct even with two coordinators, since each append has a
//! [key](embarcadero_client::Batch::set_key) and an
//! [expectation](embarcadero_client::Batch::set_expect).
//!
//! ```
//! use std::time::Duration;
//! use embarcadero::delegation::{Member, Outcome, State};
//!
//! /// Each record sells the next of two seats.
//! #[derive(Clone, Default)]
//! struct Seats(u8);
//!
//! impl State for Seats {
//!     fn assemble(&self, guest: &[u8]) -> Result<Vec<u8>, String> {
//!         let record = [&[self.0], guest].concat();
//!         self.endorse(&record).map(|()| record)
//!     }
//!
//!     fn endorse(&self, record: &[u8]) -> Result<(), String> {
//!         if record[0] == self.0 && self.0 < 2 { Ok(()) } else { Err("sold out".into()) }
//!     }
//!
//!     fn apply(&mut self, _: &[u8]) {
//!         self.0 = self.0.saturating_add(1);
//!     }
//! }
//!
//! # let dir = tempfile::tempdir()?;
//! # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
//! # let server = embarcadero::Sequencer::start(dir.path().join("log"), &settings)?;
//! # let (log, dir) = (server.log(), dir.path().join("north"));
//! # let members = [("north", "127.0.0.1:0")];
//! // Every member names them all, as in [("north", "10.0.0.1:7600"), ("south", "10.0.0.2:7600")].
//! log.create_stream("seats", embarcadero::Visibility::Public)?;
//! let member = Member::builder(&log, "seats", "north", members).open(dir, Seats::default())?;
//! member.submit_all(["ada", "bo", "cy"])?;
//!
//! let mut outcomes = Vec::new();
//! while outcomes.len() < 3 && let Some(end) = member.next_end(Duration::from_secs(30))? {
//!     member.forget(&end);
//!     outcomes.push(end.outcome);
//! }
//! assert_eq!(outcomes[1], Outcome::Confirmed(embarcadero::StreamSeq(2)));
//! assert_eq!(outcomes[2], Outcome::Reverted("sold out".into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod driver;
mod group_stream;
#[doc(hidden)]
pub mod machine;
mod member;
mod mesh;
mod store;

use embarcadero_protocol::{Key, StreamSeq};
pub use member::{Member, MemberBuilder, Status};

/// The most bytes in an intent, and in its record.
const MAX_SIZE: usize = 64 << 10;

/// What a stream's records add up to, and the rules for the next one.
///
/// The methods are also called on *speculative* states, which include records that may never be
/// committed, so they must have no side effects. The member does nothing else during a call, and
/// the methods must not call the member. The state is cloned when the coordinator changes or
/// discards records, not for each record. A panic counts as an error or an objection, unless the
/// record is committed.
pub trait State: Clone + Send + 'static {
    /// Makes the record that carries out an intent in this state, or returns why that is
    /// impossible. Only the intent's sender calls this, perhaps several times for one intent. A
    /// record has 1 byte to 64 KiB.
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String>;

    /// Checks that a record may follow this state, or returns an objection. Every member calls
    /// this, and members may answer differently.
    fn endorse(&self, record: &[u8]) -> Result<(), String>;

    /// Moves the state past a record, in the same way on every member. This gets every record that
    /// is not empty, including those that this member objects to and those of other writers.
    fn apply(&mut self, record: &[u8]);
}

/// What has become of an intent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct End {
    /// The id that [`Member::submit`] returned, which is also the key of the intent's record.
    pub id: Key,
    /// The bytes that were submitted.
    pub intent: Vec<u8>,
    /// How the intent ended. The outcome is durable, and never changes.
    pub outcome: Outcome,
}

/// One of the two ways in which an intent ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The intent's record is in the stream, with this number.
    Confirmed(StreamSeq),
    /// The intent could not be assembled, or was not endorsed. The reason is text for people. The
    /// stream has an empty record in the intent's place.
    Reverted(String),
}
