//! What a walk has found, and how a program is shown it.

use super::Walk;
use crate::client::reader::{Delivery, Event, EventKind, Item};
use crate::protocol::{Batch, Contents, GlobalSeq, LogTime, SessionId, StreamSeq};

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
    /// The name of a session's client, if the reader has asked for events and has seen it.
    pub fn client_of(&self, session: SessionId) -> Option<&str> {
        self.names.as_ref()?.get(&session).map(String::as_str)
    }

    /// The name of the stream of the batch that it has just found.
    #[inline]
    pub fn stream_of(&self, batch: &Batch) -> &str {
        self.atlas.name(batch.stream())
    }

    #[inline]
    pub fn view(
        &self,
        Found {
            global_seq,
            time,
            what,
        }: Found,
    ) -> Item<'_> {
        let time = time.into();
        match what {
            What::Batch {
                batch,
                first,
                position,
                skip,
            } => {
                let (session, client_seq) = (batch.session(), batch.client_seq());
                let Contents {
                    client,
                    actor,
                    mut records,
                    key,
                    ..
                } = Contents::parse(batch.flags(), self.feed.payload()).expect("it was checked");
                records.by_ref().take(skip as usize).for_each(drop);
                let (stream, [stream_seq, position]) = (
                    self.stream_of(&batch),
                    [first, position].map(|it| StreamSeq(it.0 + skip)),
                );
                Item::Batch(Delivery {
                    global_seq,
                    stream,
                    stream_seq,
                    position,
                    client,
                    actor,
                    session,
                    client_seq,
                    time,
                    records,
                    key,
                    lines: self.lines.as_ref().filter(|_| skip == 0),
                })
            }
            What::Event(session, kind) => Item::Event(Event {
                global_seq,
                session,
                client: self.client_of(session),
                time,
                kind,
            }),
        }
    }
}
