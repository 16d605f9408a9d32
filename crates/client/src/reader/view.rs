//! Turns what a scan of the log has found into the item that a program is shown.

use embarcadero_protocol::{Contents, StreamSeq};
use embarcadero_storage::read::{Found, Walk, What};

use super::item::{Delivery, Event, Item};

#[inline]
pub fn view(
    walk: &Walk,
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
            } = Contents::parse(batch.flags(), walk.payload()).expect("it was checked");
            records.by_ref().take(skip as usize).for_each(drop);
            let (stream, [stream_seq, position]) = (
                walk.stream_of(&batch),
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
                lines: walk.lines().filter(|_| skip == 0),
            })
        }
        What::Event(session, kind) => Item::Event(Event {
            global_seq,
            session,
            client: walk.client_of(session),
            time,
            kind,
        }),
    }
}
