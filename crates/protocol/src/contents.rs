//! What a batch's payload holds: its origin, its checkpoint, its records and its conditions. Its flags say
//! whether it has the second and the last.

use crate::records::Records;
use crate::{Batch, Conditions, Key, Origin};

/// Sixteen bytes of a publisher's own, such as its place in its input.
pub type Checkpoint = [u8; 16];

/// A batch's payload, taken apart.
pub struct Contents<'a> {
    /// Its client's name, if it has one.
    pub client: Option<&'a str>,
    /// Whom the client acted for.
    pub actor: &'a str,
    /// Its checkpoint, if it has one.
    pub checkpoint: Option<Checkpoint>,
    /// Its records, which are not yet known to be whole.
    pub records: Records<'a>,
    /// Its idempotency key, if it has one.
    pub key: Option<Key>,
}

impl<'a> Contents<'a> {
    /// The most bytes in a payload beside its records. An open's has no more.
    pub const MAX_OVERHEAD: usize = Origin::MAX_LEN + size_of::<Checkpoint>() + Conditions::MAX_LEN;

    /// `None` if no correct publisher wrote it.
    #[inline]
    pub fn parse(flags: u8, payload: &'a [u8]) -> Option<Self> {
        let (client, actor, rest) = Origin::split(payload)?;
        let (checkpoint, rest) = match flags & Batch::CHECKPOINT {
            0 => (None, rest),
            _ => rest
                .split_first_chunk()
                .map(|(first, rest)| (Some(*first), rest))?,
        };
        let framed = &rest[..rest.len().checked_sub(Conditions::len(flags))?];
        let key = Conditions::parse(flags, rest)?.key.map(|(key, _)| key);
        Some(Self {
            client,
            actor,
            checkpoint,
            records: Records(framed),
            key,
        })
    }

    /// What lies before a payload's records, and what after them. Together they are a payload with none.
    pub fn without_records(flags: u8, payload: &[u8]) -> Option<[&[u8]; 2]> {
        let [name, actor] = payload.first_chunk()?.map(usize::from);
        let checkpoint = usize::from(flags & Batch::CHECKPOINT != 0) * size_of::<Checkpoint>();
        let (before, rest) = payload.split_at_checked(2 + name + actor + checkpoint)?;
        Some([
            before,
            &rest[rest.len().checked_sub(Conditions::len(flags))?..],
        ])
    }
}
