//! Who sent something. It opens every payload, so that a batch can be read without the entries
//! before it.

use std::fmt;

use crate::{BUCKETS, Checkpoint, StreamId, Token, crc32c};

/// Whom a client acts for, without a heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Actor {
    len: u8,
    bytes: [u8; Origin::MAX_ACTOR],
}

impl Actor {
    /// The actor of a connection without a token. No token can have it, and it is a member of no stream.
    pub const ANONYMOUS: &str = "system:anonymous";

    /// `None` if the text is too long.
    pub fn new(text: &str) -> Option<Self> {
        let mut bytes = [0; _];
        bytes
            .get_mut(..text.len())?
            .copy_from_slice(text.as_bytes());
        Some(Self {
            len: text.len() as u8,
            bytes,
        })
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).expect("it was made of a text")
    }
}

impl serde::Serialize for Actor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> serde::Deserialize<'de> for Actor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(<&str>::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("not an actor"))
    }
}

/// A client's name and its actor, encoded: two length bytes, then the two texts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin([u8; Self::MAX_LEN]);

impl Origin {
    /// The longest client name, in bytes.
    pub const MAX_NAME: usize = 64;
    /// The longest actor, in bytes: `client:` and the longest name of a token.
    pub const MAX_ACTOR: usize = "client:".len() + Token::MAX_NAME;
    /// The longest encoding.
    pub const MAX_LEN: usize = 2 + Self::MAX_NAME + Self::MAX_ACTOR;

    /// Stands for an origin whose bytes were damaged.
    pub const UNKNOWN: Self = Self([0; Self::MAX_LEN]);

    /// An anonymous client has no name. Returns `None` if a text is too long or the name is empty.
    pub fn new(client: Option<&str>, actor: &str) -> Option<Self> {
        let name = client.unwrap_or_default();
        if client == Some("") || name.len() > Self::MAX_NAME || actor.len() > Self::MAX_ACTOR {
            return None;
        }
        let mut bytes = [0; Self::MAX_LEN];
        (bytes[0], bytes[1]) = (name.len() as u8, actor.len() as u8);
        bytes[2..][..name.len()].copy_from_slice(name.as_bytes());
        bytes[2 + name.len()..][..actor.len()].copy_from_slice(actor.as_bytes());
        Some(Self(bytes))
    }

    /// Splits a payload into its client, its actor, and what follows them.
    pub fn split(payload: &[u8]) -> Option<(Option<&str>, &str, &[u8])> {
        let (&[name, actor], rest) = payload.split_first_chunk()?;
        let (name, rest) = rest.split_at_checked(name.into())?;
        let (actor, rest) = rest.split_at_checked(actor.into())?;
        let name = str::from_utf8(name).ok()?;
        Some((
            (!name.is_empty()).then_some(name),
            str::from_utf8(actor).ok()?,
            rest,
        ))
    }

    /// The origin at the start of a payload.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        Self::split(payload).and_then(|(client, actor, _)| Self::new(client, actor))
    }

    /// Whether it is [`UNKNOWN`](Self::UNKNOWN). Any other has an actor.
    #[inline]
    pub fn is_unknown(&self) -> bool {
        self.0[..2] == [0, 0]
    }

    /// The encoding.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..2 + usize::from(self.0[0]) + usize::from(self.0[1])]
    }

    /// The payload of an open, which may replace the client's checkpoint in a stream.
    pub fn opening(&self, checkpoint: Option<Checkpoint>, stream: StreamId) -> Vec<u8> {
        let rest = checkpoint
            .into_iter()
            .flat_map(|it| it.into_iter().chain(stream.0.to_le_bytes()));
        self.as_bytes().iter().copied().chain(rest).collect()
    }

    /// The client's name, if it has one.
    pub fn client(&self) -> Option<&str> {
        Self::split(&self.0).and_then(|(client, ..)| client)
    }

    /// Whom the client acts for.
    pub fn actor(&self) -> &str {
        Self::split(&self.0).map_or("", |(_, actor, _)| actor)
    }

    /// The bucket in which a name's sessions live.
    pub fn bucket_of(client: &str) -> usize {
        crc32c(client.as_bytes()) as usize % BUCKETS
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.client(), self.actor())
    }
}

impl serde::Serialize for Origin {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> serde::Deserialize<'de> for Origin {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&[u8]>::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("not an origin"))
    }
}
