//! What a walk has found, and how a program is shown it.

use embarcadero_protocol::records::Lines;
use embarcadero_protocol::{Batch, EventKind, GlobalSeq, LogTime, SessionId, StreamSeq};

use super::Walk;

/// An item whose bytes are in the feed.
#[derive(Clone, Copy)]
pub struct Found {
    pub global_seq: GlobalSeq,
    pub time: LogTime,
    pub what: What,
}

#[derive(Clone, Copy)]
pub enum What {
    /// With its first record's numbers in its stream and in the scope, and how many records to skip.
    Batch {
        batch: Batch,
        first: StreamSeq,
        position: StreamSeq,
        skip: u64,
    },
    Event(SessionId, EventKind),
}

impl Walk {
    /// The payload of the batch that was found last.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.feed.payload()
    }

    /// That batch's records, joined, if the reader has asked for that.
    #[inline]
    pub fn lines(&self) -> Option<&Lines> {
        self.lines.as_ref()
    }

    /// The name of a session's client, if the reader has asked for events and has seen it.
    pub fn client_of(&self, session: SessionId) -> Option<&str> {
        self.names.as_ref()?.get(&session).map(String::as_str)
    }

    /// The name of the stream of the batch that it has just found.
    #[inline]
    pub fn stream_of(&self, batch: &Batch) -> &str {
        self.atlas.name(batch.stream())
    }
}
