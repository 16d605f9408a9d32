//! What a walk has found, and how a program is shown it.

use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{BatchHeader, EventKind, GlobalSeq, LogTime, SessionId, StreamSeq};

use super::LogScan;

/// An item whose bytes are in the feed.
#[derive(Clone, Copy)]
pub struct ScanItem {
    pub global_seq: GlobalSeq,
    pub time: LogTime,
    pub body: ScanItemBody,
}

#[derive(Clone, Copy)]
pub enum ScanItemBody {
    /// With its first record's numbers in its stream and in the scope, and how many records to skip.
    Batch {
        batch: BatchHeader,
        first: StreamSeq,
        position: StreamSeq,
        skip: u64,
    },
    Event(SessionId, EventKind),
}

impl LogScan {
    /// The payload of the batch that was found last.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.cursor.payload()
    }

    /// That batch's records, joined, if the reader has asked for that.
    #[inline]
    pub fn lines(&self) -> Option<&DelimitedRecords> {
        self.lines.as_ref()
    }

    /// The name of a session's client, if the reader has asked for events and has seen it.
    pub fn client_name(&self, session: SessionId) -> Option<&str> {
        self.names.as_ref()?.get(&session).map(String::as_str)
    }

    /// The name of the stream of the batch that it has just found.
    #[inline]
    pub fn stream_name(&self, batch: &BatchHeader) -> &str {
        self.atlas.name(batch.stream())
    }
}
