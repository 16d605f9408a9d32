//! Turns what a scan of the log has found into the item that a program is shown.

use embarcadero_protocol::{BatchPayload, StreamSeq};
use embarcadero_storage::read::{LogScan, ScanItem, ScanItemBody};

use super::item::{Delivery, Event, Item};

#[inline]
pub fn view(
    walk: &LogScan,
    ScanItem {
        global_seq,
        time,
        body: what,
    }: ScanItem,
) -> Item<'_> {
    let time = time.into();
    match what {
        ScanItemBody::Batch {
            batch,
            first,
            position,
            skip,
        } => {
            let session = batch.session();
            let client_seq = batch.client_seq();
            let BatchPayload {
                client,
                actor,
                mut records,
                key,
                ..
            } = BatchPayload::parse(batch.flags(), walk.payload()).expect("it was checked");
            records.by_ref().take(skip as usize).for_each(drop);
            let (stream, [stream_seq, position]) = (
                walk.stream_name(&batch),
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
        ScanItemBody::Event(session, kind) => Item::Event(Event {
            global_seq,
            session,
            client: walk.client_name(session),
            time,
            kind,
        }),
    }
}
