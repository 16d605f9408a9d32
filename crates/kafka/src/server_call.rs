//! The calls that a listener makes to the log's active server, and their replies.

use embarcadero_protocol::admin::{AdminCall, AdminReply, unexpected_reply};
use embarcadero_protocol::group::Base64Bytes;
use embarcadero_protocol::{CursorOwner, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::KafkaError;
use crate::coordinator::{GroupDescription, JoinRequest, JoinResult, MemberName, Membership};
use crate::listeners::Announcement;

/// A list is split into calls of this many bytes, so that no call holds up the server for long.
const MAX_CALL_BYTES: usize = 44 << 10;

/// Who a Kafka client is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub actor: String,
    pub has_token: bool,
    pub is_tenant: bool,
}

impl Caller {
    /// The owner of the caller's groups, and of the cursors that are their offsets.
    pub fn owner(&self) -> CursorOwner {
        if self.has_token {
            CursorOwner::Actor(self.actor.clone())
        } else {
            CursorOwner::Shared
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerCall {
    /// The reply is a [`ListenerList`](crate::listeners::ListenerList).
    Announce(Announcement),
    /// The reply is an [`AdminReply::Streams`] of the streams that the actor may know to exist.
    FindStreams { names: Vec<String>, actor: String },
    /// The reply is the set of the topics that [a prefix splits](crate::topics::topic_split_by).
    SplitTopics,
    /// The reply is a list of [`ListedGroup`]s.
    ListGroups(Caller),
    /// The reply is a [`ConsumerGroupCallResult`].
    Group(ConsumerGroupCall),
    /// The server makes this of the commits that follow each other in its queue, so that they
    /// share one wait for the disk. The reply has a [`ConsumerGroupCallResult`] for each.
    Commits(Vec<ConsumerGroupCall>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConsumerGroupCall {
    pub caller: Caller,
    pub group: String,
    pub action: ConsumerGroupAction,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConsumerGroupCallResult {
    pub outcome: GroupOutcome,
    /// About the bytes that the call has written to the log for its group.
    pub written: usize,
}

/// No action waits for other members. If it would have to, the reply is
/// [`ConsumerGroupReply::Waiting`], and the listener asks again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConsumerGroupAction {
    Join(JoinRequest),
    /// Follows a `Join` that had to wait.
    AwaitJoin(MemberName),
    Sync {
        member: Membership,
        /// Some of the leader's assignments, by member.
        assignments: Vec<(String, Vec<u8>)>,
        /// True if another call will bring more assignments.
        has_more: bool,
    },
    Heartbeat(Membership),
    Leave(MemberName),
    Describe,
    Delete,
    Commit {
        member: Membership,
        offsets: Vec<CommittedOffset>,
    },
    /// Deletes the offsets in these streams. The reply is [`ConsumerGroupReply::Committed`].
    DeleteOffsets(Vec<String>),
    /// Lists the offsets in these streams, or in all.
    Offsets(Option<Vec<String>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ConsumerGroupReply {
    Done,
    Waiting,
    Joined(JoinResult),
    Assignment(Vec<u8>),
    Description(GroupDescription),
    /// The error of each offset, if it has not been stored.
    Committed(Vec<Option<KafkaError>>),
    Offsets(Vec<CommittedOffset>),
}

pub type GroupOutcome = Result<ConsumerGroupReply, KafkaError>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommittedOffset {
    pub stream: String,
    /// A negative offset deletes the cursor.
    pub offset: i64,
    /// Empty, or the leader's epoch and then the text that the consumer has given.
    pub metadata: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedGroup {
    pub name: String,
    pub protocol_type: String,
    pub state: String,
}

impl ServerCall {
    pub fn encode(&self) -> AdminCall {
        let is_quick = matches!(
            self,
            Self::Announce(_)
                | Self::FindStreams { .. }
                | Self::SplitTopics
                | Self::Group(ConsumerGroupCall {
                    action: ConsumerGroupAction::Heartbeat(_),
                    ..
                })
        );
        AdminCall::Kafka {
            request: encode(self),
            is_quick,
        }
    }

    pub fn decode(request: &Base64Bytes) -> Result<Self> {
        decode(request).ok_or_else(|| {
            Error::invalid("the server does not understand the Kafka listener's call")
                .with_help("use the same release for the broker and the server")
        })
    }
}

pub fn encode_reply(reply: &impl Serialize) -> AdminReply {
    AdminReply::Kafka(encode(reply))
}

pub fn decode_reply<T: DeserializeOwned>(reply: AdminReply) -> Result<T> {
    match reply {
        AdminReply::Kafka(reply) => decode(&reply).ok_or_else(unexpected_reply),
        _ => Err(unexpected_reply()),
    }
}

fn encode(value: &impl Serialize) -> Base64Bytes {
    Base64Bytes::encode(&postcard::to_allocvec(value).expect("a vector takes any value"))
}

fn decode<T: DeserializeOwned>(encoded: &Base64Bytes) -> Option<T> {
    postcard::from_bytes(&encoded.decode()?).ok()
}

/// Splits `items` into chunks that each fit one call. An item that is too large is a chunk of its
/// own.
pub(crate) fn split_into_calls<T>(mut items: &[T], size: impl Fn(&T) -> usize) -> Vec<&[T]> {
    /// More than the lengths, numbers and JSON around an item take.
    const ITEM_OVERHEAD: usize = 16;
    let mut chunks = Vec::new();
    while !items.is_empty() {
        let mut bytes = 0;
        let fitting = items.iter().take_while(|item| {
            bytes += size(item) + ITEM_OVERHEAD;
            bytes <= MAX_CALL_BYTES
        });
        let (chunk, rest) = items.split_at(fitting.count().max(1));
        chunks.push(chunk);
        items = rest;
    }
    chunks
}
