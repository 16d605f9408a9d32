//! The batches, events and records that a reader returns.

use std::collections::HashSet;
use std::time::SystemTime;

use embarcadero_protocol::attributes::{self, RecordHeaders, RecordView};
use embarcadero_protocol::records::{DelimitedRecords, RecordIter};
use embarcadero_protocol::{ClientSeq, EventKind, GlobalSeq, Key, SessionId, StreamSeq};

use crate::name::Name;

/// A batch or an event, borrowed from the reader.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Item<'a> {
    /// The committed records of one batch.
    Batch(Delivery<'a>),
    /// A gap, an invalidation, a ban or a removal. Only a reader that asked for events gets these.
    Event(Event<'a>),
}

/// The records of one batch that the reader asked for. If some of a batch's records have been
/// removed, each run of the others is a delivery of its own.
#[derive(Clone, Debug)]
pub struct Delivery<'a> {
    /// The batch's entry in the log.
    pub global_seq: GlobalSeq,
    /// The name of the batch's stream.
    pub stream: &'a str,
    /// The first record's number in its stream. The other records are numbered consecutively.
    pub stream_seq: StreamSeq,
    /// The first record's [position](Record::position).
    pub position: StreamSeq,
    /// The name of the client that sent the batch, or `None` for an anonymous client.
    pub client: Option<&'a str>,
    /// The actor that the client acted for.
    pub actor: &'a str,
    /// The session that sent the batch.
    pub session: SessionId,
    /// The batch's number in its session.
    pub client_seq: ClientSeq,
    /// When the batch was ordered, by the server's wall clock. Times go backwards where that clock
    /// was corrected.
    pub time: SystemTime,
    pub(crate) records: RecordIter<'a>,
    #[doc(hidden)]
    pub has_attributes: bool,
    /// The batch's idempotency key.
    #[doc(hidden)]
    pub key: Option<Key>,
    /// The same records as one text, if the reader joins lines and has skipped none of the batch.
    #[doc(hidden)]
    pub lines: Option<&'a DelimitedRecords>,
}

impl<'a> Delivery<'a> {
    /// Returns the records' values, in order. A null value is empty here.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let has_attributes = self.has_attributes;
        let records = self.records.clone();
        records.map(move |record| attributes::split_off_value(record, has_attributes).1)
    }

    /// Returns the records with their record keys, headers and timestamps, in order.
    #[inline]
    pub fn records_with_attributes(&self) -> impl Iterator<Item = RecordView<'a>> + use<'a> {
        let has_attributes = self.has_attributes;
        let records = self.records.clone();
        records.map(move |record| RecordView::of(record, has_attributes))
    }

    /// Drops the records after the position `last`.
    #[inline]
    pub(super) fn truncate_after(&mut self, last: u64) {
        if last == u64::MAX {
            return;
        }
        let mut rest = self.records.clone();
        let kept = (last + 1).saturating_sub(self.position.0);
        rest.by_ref()
            .take(kept.try_into().unwrap_or(usize::MAX))
            .for_each(drop);
        if !rest.0.is_empty() {
            self.records.0 = &self.records.0[..self.records.0.len() - rest.0.len()];
            self.lines = None;
        }
    }
}

/// A gap in a session, a session's end by invalidation or ban, or a removal from a stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The event's entry in the log.
    pub global_seq: GlobalSeq,
    /// The session that the event concerns. It is zero in a removal.
    pub session: SessionId,
    /// The client's name, if the client has one and the reader has seen the session before. Through
    /// a broker of a log with streams, another actor's client is named only once the reader has
    /// read a batch of that session.
    pub client: Option<&'a str>,
    /// The stream of a deletion, a trim or an erasure.
    pub stream: Option<&'a str>,
    /// When the event happened.
    pub time: SystemTime,
    /// Which kind of event this is.
    pub kind: EventKind,
}

impl<'a> Event<'a> {
    /// `name` is that of a removal's stream, or else that of the session's client.
    pub(super) fn new(
        global_seq: GlobalSeq,
        time: SystemTime,
        session: SessionId,
        kind: EventKind,
        name: Option<&'a str>,
    ) -> Self {
        Self {
            global_seq,
            session,
            client: name.filter(|_| !kind.is_removal()),
            stream: name.filter(|_| kind.is_removal()),
            time,
            kind,
        }
    }
}

/// An owned copy of one record, with the fields of its batch's [`Delivery`]. Only `data` is
/// allocated for each record, and its attributes if it has any.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The batch's entry in the log.
    pub global_seq: GlobalSeq,
    /// The name of the record's stream.
    pub stream: Name,
    /// The record's number in its stream.
    pub stream_seq: StreamSeq,
    /// The number to [save a cursor](crate::Reader::save_cursor) at. It equals `stream_seq`, except
    /// for a reader of [all](crate::ReaderBuilder::all) streams or of
    /// [several](crate::ReaderBuilder::streams), where it counts all of the log's records.
    pub position: StreamSeq,
    /// The name of the client that sent the record, or `None` for an anonymous client.
    pub client: Option<Name>,
    /// The actor that the client acted for.
    pub actor: Name,
    /// The session that sent the record.
    pub session: SessionId,
    /// The batch's number in its session.
    pub client_seq: ClientSeq,
    /// When the batch was ordered, by the server's wall clock. Times go backwards where that clock
    /// was corrected.
    pub time: SystemTime,
    /// The bytes that were sent. They are empty if the value [is null](Self::is_null).
    pub data: Vec<u8>,
    /// The encoding of the attributes, which is empty if there are none.
    pub(crate) attributes: Box<[u8]>,
}

impl Record {
    /// The record key, if the record has one.
    pub fn record_key(&self) -> Option<&[u8]> {
        self.attributes().record_key
    }

    /// The headers, in the order sent.
    pub fn headers(&self) -> RecordHeaders<'_> {
        self.attributes().headers
    }

    /// The producer's timestamp, if the record has one. [`time`](Self::time) is the server's.
    pub fn timestamp(&self) -> Option<SystemTime> {
        self.attributes().timestamp
    }

    /// True if the record was sent with a null value.
    pub fn is_null(&self) -> bool {
        self.attributes().data.is_none()
    }

    fn attributes(&self) -> RecordView<'_> {
        RecordView::of(&self.attributes, !self.attributes.is_empty())
    }
}

/// Makes owned records, which share their names.
#[derive(Default)]
pub(super) struct RecordCopier {
    names: HashSet<Name>,
}

impl RecordCopier {
    /// The most names that are remembered. Beyond this, all are forgotten.
    const MAX_NAMES: usize = 1 << 16;

    /// Returns an owned copy of each of a batch's records.
    pub fn copy<'a>(&mut self, batch: &'a Delivery<'a>) -> impl Iterator<Item = Record> + use<'a> {
        let stream = self.name(batch.stream);
        let client = batch.client.map(|client| self.name(client));
        let actor = self.name(batch.actor);
        let records = batch.records.clone();
        let parts = records.map(|record| attributes::split_off_value(record, batch.has_attributes));
        parts
            .zip(0..)
            .map(move |((attributes, data), offset)| Record {
                global_seq: batch.global_seq,
                stream: stream.clone(),
                stream_seq: StreamSeq(batch.stream_seq.0 + offset),
                position: StreamSeq(batch.position.0 + offset),
                client: client.clone(),
                actor: actor.clone(),
                session: batch.session,
                client_seq: batch.client_seq,
                time: batch.time,
                data: data.into(),
                attributes: match attributes {
                    attributes::NO_ATTRIBUTES => Box::default(),
                    encoded => encoded.into(),
                },
            })
    }

    fn name(&mut self, text: &str) -> Name {
        if let Some(name) = self.names.get(text) {
            return name.clone();
        }
        if self.names.len() >= Self::MAX_NAMES {
            self.names.clear();
        }
        let name = Name::from(text);
        self.names.insert(name.clone());
        name
    }
}
