//! The conditions that a stream must meet before a batch is appended to it.
//!
//! The conditions are the last bytes of the payload. The sequencer therefore fetches them with one
//! read, and a broker can extend an otherwise complete checksum with the fingerprint.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::atomic::AtomicParts;
use crate::{BatchHeader, ProducerSequence, StreamSeq};

/// An idempotency key: 16 bytes that identify one append to a stream, however often it is sent.
///
/// A string in the form of a UUID converts to that UUID's bytes. Any other string converts to its
/// XXH3-128 hash.
///
/// ```
/// # use embarcadero_protocol::Key;
/// assert_eq!(Key::from("00000000-0000-0000-0000-00000000002A"), Key::from(42u128));
/// assert_ne!(Key::from("order 42"), Key::from("order 43"));
/// ```
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// How long a [brief](Self::brief) key lives, whatever the settings say.
    pub const BRIEF_TTL: Duration = Duration::from_secs(60);
    /// The first bytes of every brief key.
    const BRIEF_PREFIX: [u8; 6] = *b"\xEBbrief";

    /// A key that lives for only [`BRIEF_TTL`](Self::BRIEF_TTL), for a writer that uses keys fast
    /// and repeats a batch soon or never. The low 80 bits of `unique` tell brief keys apart.
    pub fn brief(unique: u128) -> Self {
        let mut bytes = unique.to_be_bytes();
        bytes[..Self::BRIEF_PREFIX.len()].copy_from_slice(&Self::BRIEF_PREFIX);
        Self(bytes)
    }

    /// True for a key of the form that [`brief`](Self::brief) makes.
    #[inline]
    pub fn is_brief(&self) -> bool {
        self.0.starts_with(&Self::BRIEF_PREFIX)
    }
}

impl From<[u8; 16]> for Key {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl From<u128> for Key {
    fn from(number: u128) -> Self {
        Self(number.to_be_bytes())
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        let number = parse_uuid(text).unwrap_or_else(|| xxh3_128(text.as_bytes()));
        number.into()
    }
}

/// Parses 32 hexadecimal digits in groups of 8, 4, 4, 4 and 12.
fn parse_uuid(text: &str) -> Option<u128> {
    if !text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) {
        return None;
    }
    let mut number = 0;
    for digit in text.chars().filter(|&c| c != '-') {
        number = number << 4 | u128::from(digit.to_digit(16)?);
    }
    Some(number)
}

/// A hash of a batch's records and expected record number. It distinguishes a retry of a keyed
/// batch from a different batch that reuses the key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchContentHash(pub [u8; 8]);

impl BatchContentHash {
    /// Hashes a batch's length-prefixed records and its expected record number. The same bytes
    /// are other records if the batch's `flags` say that they have attributes.
    #[inline]
    pub fn of(flags: u8, framed: &[u8], expect: Option<StreamSeq>) -> Self {
        if flags & BatchHeader::ATOMIC != 0 {
            return Self(AtomicParts(framed).content_hash().to_le_bytes());
        }
        let mut hash = xxh3_64_with_seed(framed, expect.map_or(0, |last| !last.0));
        if flags & BatchHeader::ATTRIBUTES != 0 {
            hash = !hash;
        }
        Self(hash.to_le_bytes())
    }
}

/// The conditions of a batch. A payload stores the conditions that are present in field order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AppendConditions {
    /// The stream must end with this record.
    pub expect: Option<StreamSeq>,
    /// The stream must not have this key yet.
    pub key: Option<(Key, BatchContentHash)>,
    /// The batch must be its producer's next. Such a batch has no other condition.
    pub producer: Option<ProducerSequence>,
}

impl AppendConditions {
    /// The encoded length when every condition is present.
    pub const MAX_LEN: usize = Self::encoded_len(BatchHeader::CONDITION_FLAGS);

    /// The encoded length of the conditions that a batch with `flags` has.
    #[inline]
    pub const fn encoded_len(flags: u8) -> usize {
        (flags & BatchHeader::EXPECT != 0) as usize * size_of::<StreamSeq>()
            + (flags & BatchHeader::KEY != 0) as usize * size_of::<(Key, BatchContentHash)>()
    }

    /// Parses the conditions at the end of `payload`. Returns `None` if the payload is too short.
    #[inline]
    pub fn parse(flags: u8, mut payload: &[u8]) -> Option<Self> {
        let mut conditions = Self::default();
        if flags & BatchHeader::KEY != 0 {
            let (rest, fingerprint) = payload.split_last_chunk()?;
            let (rest, key) = rest.split_last_chunk()?;
            payload = rest;
            conditions.key = Some((Key(*key), BatchContentHash(*fingerprint)));
        }
        if flags & BatchHeader::EXPECT != 0 {
            conditions.expect = Some(StreamSeq(u64::from_le_bytes(*payload.last_chunk()?)));
        }
        if conditions.expect == Some(ProducerSequence::MARKER)
            && let Some((key, _)) = conditions.key
        {
            return Some(Self {
                producer: Some(ProducerSequence::from_key(key)),
                ..Self::default()
            });
        }
        Some(conditions)
    }

    /// Computes the fingerprint and writes it into the last bytes. Returns `None`, and writes
    /// nothing, if the batch has no key.
    #[inline]
    pub fn write_fingerprint(
        flags: u8,
        framed_and_conditions: &mut [u8],
    ) -> Option<BatchContentHash> {
        if flags & BatchHeader::KEY == 0 {
            return None;
        }
        let expect = Self::parse(flags, framed_and_conditions)?.expect;
        let framed =
            &framed_and_conditions[..framed_and_conditions.len() - Self::encoded_len(flags)];
        let fingerprint = BatchContentHash::of(flags, framed, expect);
        *framed_and_conditions.last_chunk_mut()? = fingerprint.0;
        Some(fingerprint)
    }
}
