//! Updates to one stream's state by several parties, without races. It needs the feature `delegation`.
//!
//! Each party is a [`Member`] of a group, and submits *intents*. The members rank a coordinator, which has each
//! intent assembled into a record by its sender, on the state that the records before it will leave. It has the
//! members endorse the record, and appends it. The log stays right even with two coordinators, since each
//! append has a [key](crate::Batch::set_key) and an [expectation](crate::Batch::set_expect).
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

mod builder;
mod driver;
mod ledger;
#[doc(hidden)]
pub mod machine;
mod member;
mod mesh;
mod store;

pub use builder::MemberBuilder;
pub use member::{Member, Status};

use embarcadero_protocol::{Key, StreamSeq};

/// The most bytes in an intent, and in its record.
const MAX_SIZE: usize = 64 << 10;

/// What a stream's records add up to, and the rules for the next one.
///
/// The functions are also called on *speculative* states, which include records that may never be committed, so they
/// must have no other effects. Their member does nothing else meanwhile, and they must not call it. The state is cloned when the coordinator
/// changes or discards records, and not for each record. A panic counts as an error or an objection, unless
/// the record is committed.
pub trait State: Clone + Send + 'static {
    /// Makes the record that carries an intent out in this state, or says why it cannot be. Only the intent's sender
    /// calls it, and perhaps several times. A record has 1 byte to 64 KiB.
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String>;

    /// Says why a record must not follow this state. Every member calls it, and they may differ.
    fn endorse(&self, record: &[u8]) -> Result<(), String>;

    /// Moves the state past a record, in the same way on every member. It gets any record but an empty one,
    /// including those that this member objects to, and those of the stream's other writers.
    fn apply(&mut self, record: &[u8]);
}

/// What has become of an intent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct End {
    /// What [`Member::submit`] returned. It is the key of the intent's record.
    pub id: Key,
    /// What was submitted.
    pub intent: Vec<u8>,
    /// It is on disk, and never changes.
    pub outcome: Outcome,
}

/// One of the two ways in which an intent ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its record is in the stream, with this number.
    Confirmed(StreamSeq),
    /// It could not be assembled, or was not endorsed, for this reason, which is for people to read. The stream has an empty record in its place.
    Reverted(String),
}
