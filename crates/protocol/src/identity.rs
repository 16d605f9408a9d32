//! The identity of a publisher: its client name and its actor. Every batch's payload starts with
//! the identity, so a reader can interpret a batch without any earlier entry.

use std::fmt;

use crate::{BUCKETS, Checkpoint, StoredToken, StreamId, crc32c};

/// The name of the user or service on whose behalf a client acts, stored without allocation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ActorName {
    len: u8,
    bytes: [u8; ClientIdentity::MAX_ACTOR],
}

impl ActorName {
    /// The actor of a connection without a token. No token has this actor, and it is never a member
    /// of a stream.
    pub const ANONYMOUS: &str = "system:anonymous";
    /// The actor as which the server appends dead letters. It may write to every stream.
    pub const GROUPS: &str = "system:groups";

    /// Returns `None` if `text` is longer than [`ClientIdentity::MAX_ACTOR`].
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

    /// The name as a string.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).expect("the bytes were copied from a string")
    }
}

impl serde::Serialize for ActorName {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> serde::Deserialize<'de> for ActorName {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(<&str>::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("the actor's name is too long"))
    }
}

/// A client's name and actor in their encoded form: two length bytes, then the two strings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ClientIdentity([u8; Self::MAX_LEN]);

impl ClientIdentity {
    /// The longest client name, in bytes.
    pub const MAX_NAME: usize = 64;
    /// The longest actor, in bytes: `client:` followed by the longest token name.
    pub const MAX_ACTOR: usize = "client:".len() + StoredToken::MAX_NAME;
    /// The longest encoding, in bytes.
    pub const MAX_LEN: usize = 2 + Self::MAX_NAME + Self::MAX_ACTOR;

    /// Stands in for an identity whose bytes were damaged.
    pub const UNKNOWN: Self = Self([0; Self::MAX_LEN]);

    /// Encodes an identity. `client` is `None` for an anonymous client. Returns `None` if either
    /// string is too long, or if the name is empty.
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

    /// Splits a payload into the client's name, the actor and the remaining bytes.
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

    /// Parses the identity at the start of a payload.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        Self::split(payload).and_then(|(client, actor, _)| Self::new(client, actor))
    }

    /// True for [`UNKNOWN`](Self::UNKNOWN). Every other identity has an actor.
    #[inline]
    pub fn is_unknown(&self) -> bool {
        self.0[..2] == [0, 0]
    }

    /// The length of the encoding that begins with these two bytes.
    #[inline]
    pub fn encoded_len([name, actor]: [u8; 2]) -> usize {
        2 + usize::from(name) + usize::from(actor)
    }

    /// The encoded bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..Self::encoded_len([self.0[0], self.0[1]])]
    }

    /// Builds the payload of an open. A `checkpoint` replaces the client's checkpoint in `stream`.
    pub fn open_payload(&self, checkpoint: Option<Checkpoint>, stream: StreamId) -> Vec<u8> {
        let mut payload = self.as_bytes().to_vec();
        if let Some(checkpoint) = checkpoint {
            payload.extend_from_slice(&checkpoint);
            payload.extend_from_slice(&stream.0.to_le_bytes());
        }
        payload
    }

    /// The client's name, or `None` for an anonymous client.
    pub fn client(&self) -> Option<&str> {
        Self::split(&self.0).and_then(|(client, ..)| client)
    }

    /// The actor on whose behalf the client acts.
    pub fn actor(&self) -> &str {
        Self::split(&self.0).map_or("", |(_, actor, _)| actor)
    }

    /// The bucket that holds the sessions of the clients with this name.
    pub fn bucket_of(client: &str) -> usize {
        crc32c(client.as_bytes()) as usize % BUCKETS
    }
}

impl fmt::Debug for ClientIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.client(), self.actor())
    }
}

impl serde::Serialize for ClientIdentity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> serde::Deserialize<'de> for ClientIdentity {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&[u8]>::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("the client identity is malformed"))
    }
}
