//! The layout of a batch's payload: the client's identity, a checkpoint, the records and the append
//! conditions. The batch's flags say whether the checkpoint and the conditions are present.

use crate::records::RecordIter;
use crate::{AppendConditions, BatchHeader, Checkpoint, ClientIdentity, Key, attributes};

/// The parsed payload of a batch.
pub struct BatchPayload<'a> {
    /// The client's name, or `None` for an anonymous client.
    pub client: Option<&'a str>,
    /// The actor on whose behalf the client published.
    pub actor: &'a str,
    /// The checkpoint, if the batch has one.
    pub checkpoint: Option<Checkpoint>,
    /// The records. Parsing does not check their length prefixes.
    pub records: RecordIter<'a>,
    /// True if each record begins with its attributes. Parsing does not check those either.
    pub has_attributes: bool,
    /// The idempotency key, if the batch has one.
    pub key: Option<Key>,
}

impl<'a> BatchPayload<'a> {
    /// The most bytes that a payload has beside its records. This also bounds an open's payload.
    pub const MAX_OVERHEAD: usize =
        ClientIdentity::MAX_LEN + size_of::<Checkpoint>() + AppendConditions::MAX_LEN;

    /// Parses a payload. Returns `None` if no correct publisher could have written it.
    #[inline]
    pub fn parse(flags: u8, payload: &'a [u8]) -> Option<Self> {
        let (client, actor, rest) = ClientIdentity::split(payload)?;
        let (checkpoint, rest) = if flags & BatchHeader::CHECKPOINT != 0 {
            let (checkpoint, rest) = rest.split_first_chunk()?;
            (Some(*checkpoint), rest)
        } else {
            (None, rest)
        };
        let framed = &rest[..rest
            .len()
            .checked_sub(AppendConditions::encoded_len(flags))?];
        let key = AppendConditions::parse(flags, rest)?
            .key
            .map(|(key, _)| key);
        Some(Self {
            client,
            actor,
            checkpoint,
            records: RecordIter(framed),
            has_attributes: flags & BatchHeader::ATTRIBUTES != 0,
            key,
        })
    }

    /// True unless the records have attributes that no correct publisher could have written.
    #[inline]
    pub fn has_valid_attributes(&self) -> bool {
        !self.has_attributes || attributes::are_valid(self.records.clone())
    }

    /// The bytes before a payload's records, and the bytes after them. Joined, the two parts form a
    /// valid payload with no records.
    pub fn without_records(flags: u8, payload: &[u8]) -> Option<[&[u8]; 2]> {
        let [name, actor] = payload.first_chunk()?.map(usize::from);
        let checkpoint =
            usize::from(flags & BatchHeader::CHECKPOINT != 0) * size_of::<Checkpoint>();
        let (before, rest) = payload.split_at_checked(2 + name + actor + checkpoint)?;
        Some([
            before,
            &rest[rest
                .len()
                .checked_sub(AppendConditions::encoded_len(flags))?..],
        ])
    }
}
