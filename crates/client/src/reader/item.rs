//! What a reader returns.

use std::time::SystemTime;

use embarcadero_protocol::records::{Lines, Records};
use embarcadero_protocol::{ClientSeq, EventKind, GlobalSeq, Key, SessionId, StreamSeq};

/// A batch or an event, borrowed from the reader.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Item<'a> {
    /// Committed records.
    Batch(Delivery<'a>),
    /// Something that happened to a session. Only a reader that asked for events gets these.
    Event(Event<'a>),
}

/// The records of one batch that the reader asked for.
#[derive(Clone, Debug)]
pub struct Delivery<'a> {
    /// The batch's entry.
    pub global_seq: GlobalSeq,
    /// Its stream.
    pub stream: &'a str,
    /// The number of the first of these records. The others follow it.
    pub stream_seq: StreamSeq,
    /// That record's [position](Record::position).
    pub position: StreamSeq,
    /// The client that sent it, unless that was anonymous.
    pub client: Option<&'a str>,
    /// Whom the client acted for.
    pub actor: &'a str,
    /// Its session.
    pub session: SessionId,
    /// Its place in the session.
    pub client_seq: ClientSeq,
    /// When it was ordered, by the server's wall clock. Times go back where that clock was corrected.
    pub time: SystemTime,
    pub(crate) records: Records<'a>,
    #[doc(hidden)]
    pub key: Option<Key>,
    /// The same records, if the reader [joins](super::ReaderBuilder::joining) them and has skipped none.
    #[doc(hidden)]
    pub lines: Option<&'a Lines>,
}

impl<'a> Delivery<'a> {
    /// The records, in order.
    pub fn records(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.records.clone()
    }
}

/// Something that happened to a session.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The event's entry.
    pub global_seq: GlobalSeq,
    /// The session.
    pub session: SessionId,
    /// Its client's name, if it has one and the reader has seen the session before. Through a broker of
    /// a log with streams, another actor's client is named only once a batch of that session has been read.
    pub client: Option<&'a str>,
    /// When it happened.
    pub time: SystemTime,
    /// What happened.
    pub kind: EventKind,
}

/// A copy of one record. See [`Delivery`] for the fields that it has from its batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Its batch's entry.
    pub global_seq: GlobalSeq,
    /// Its stream.
    pub stream: String,
    /// Its place there.
    pub stream_seq: StreamSeq,
    /// What a [cursor](crate::Reader::save_cursor) is moved to. It is `stream_seq`, but for a reader of
    /// [all](crate::ReaderBuilder::all) streams it counts all of the log's records.
    pub position: StreamSeq,
    /// The client that sent it, unless that was anonymous.
    pub client: Option<String>,
    /// Whom the client acted for.
    pub actor: String,
    /// Its session.
    pub session: SessionId,
    /// Its batch's place in the session.
    pub client_seq: ClientSeq,
    /// When it was ordered, by the server's wall clock. Times go back where that clock was corrected.
    pub time: SystemTime,
    /// The bytes that were sent.
    pub data: Vec<u8>,
}

impl Delivery<'_> {
    pub(super) fn to_records(&self) -> impl Iterator<Item = Record> {
        let record = move |(data, later): (&[u8], u64)| Record {
            global_seq: self.global_seq,
            stream: self.stream.into(),
            stream_seq: StreamSeq(self.stream_seq.0 + later),
            position: StreamSeq(self.position.0 + later),
            client: self.client.map(Into::into),
            actor: self.actor.into(),
            session: self.session,
            client_seq: self.client_seq,
            time: self.time,
            data: data.into(),
        };
        self.records().zip(0..).map(record)
    }
}
