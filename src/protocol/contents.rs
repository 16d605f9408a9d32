//! What a batch's payload holds: its origin, the optional fields that its flags name, its records.

use super::records::Records;
use super::{Batch, Origin};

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
}

impl<'a> Contents<'a> {
    /// The most bytes before the records.
    pub const MAX_PREAMBLE: usize = Origin::MAX_LEN + size_of::<Checkpoint>();

    /// `None` if no correct publisher wrote it.
    #[inline]
    pub fn parse(batch: &Batch, payload: &'a [u8]) -> Option<Self> {
        Self::split(payload, batch.has(Batch::CHECKPOINT))
    }

    /// The same, for a payload that has come without its header.
    #[inline]
    pub fn split(payload: &'a [u8], has_checkpoint: bool) -> Option<Self> {
        let (client, actor, rest) = Origin::split(payload)?;
        let (checkpoint, framed) = match has_checkpoint {
            true => rest.split_first_chunk().map(|(first, rest)| (Some(*first), rest))?,
            false => (None, rest),
        };
        Some(Self { client, actor, checkpoint, records: Records(framed) })
    }
}
