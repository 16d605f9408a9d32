//! The messages between members, and a connection that carries them.
//!
//! A member connects to another's broker, and sends the wire protocol's `Peer` frame. Each later
//! frame is an `Error` frame, or has the kind 0 and a message in `postcard`'s encoding. Replies
//! come in the order of their requests.

use std::collections::BTreeMap;
use std::time::Duration;

use embarcadero_io::net::{AsyncSocket, handshake};
use embarcadero_protocol::wire::{self, BrokerFrame, WireFrame};
use embarcadero_protocol::{Error, Result};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::storage::AppliedPoint;
use super::types::{LogId, NodeId, RaftTypes, StoredMembership, Vote};

/// Members with different versions refuse each other.
pub const VERSION: u32 = 1;
const MESSAGE_KIND: u8 = 0;
const MAX_MESSAGE_BYTES: usize = u32::MAX as usize;

/// The first message on a connection.
#[derive(Serialize, Deserialize)]
pub enum PeerGreeting {
    Hello(PeerHello),
    /// Asks whether `secret` is the one that the receiver sends to the member `asker`.
    Verify {
        asker: String,
        secret: u128,
    },
}

#[derive(Serialize, Deserialize)]
pub struct PeerHello {
    pub version: u32,
    pub from: String,
    pub to: String,
    pub secret: u128,
    pub ids: LogAndClusterIds,
}

/// The log and the cluster that a member's directory belongs to, as far as it belongs to any.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LogAndClusterIds {
    pub log: Option<u128>,
    pub cluster: Option<u128>,
}

impl LogAndClusterIds {
    /// Fails if the member `name`, which has these ids, belongs to another log or cluster
    /// than the member `other_name`.
    pub fn require_same(self, name: &str, other: Self, other_name: &str) -> Result<()> {
        let differ = |a: Option<u128>, b: Option<u128>| a.zip(b).is_some_and(|(a, b)| a != b);
        let what = if differ(self.log, other.log) {
            "log"
        } else if differ(self.cluster, other.cluster) {
            "cluster"
        } else {
            return Ok(());
        };
        let why = format!("member {name:?} belongs to another {what} than member {other_name:?}");
        Err(Error::invalid(why).with_help(
            "check each member's --dir; to make a member copy this cluster's log, start it on an \
             empty directory",
        ))
    }
}

#[derive(Serialize, Deserialize)]
pub enum PeerRequest {
    Describe,
    /// A call for Raft, which only the member with this id may answer.
    Raft(NodeId, RaftRequest),
    /// Asks the leader for the index of a Raft entry that is as late as any committed one.
    ReadIndex,
    /// An administrative call for the leader, in JSON.
    Call(ByteBuf),
    /// Asks a member for its files. The replies are `File`, and last `CopyEnd`.
    Copy(CopyExtent),
}

/// How far a copy of the journal must reach, so that its receiver forgets no committed entry.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum CopyExtent {
    /// The receiver may be giving up entries that it has acknowledged. Only a leader with a
    /// majority knows which entries are committed.
    AllCommitted,
    /// The receiver lacks this committed entry, so none of its later entries can ever be committed.
    /// Such a copy needs no majority, which may well be waiting for the receiver.
    Through(LogId),
}

#[derive(Serialize, Deserialize)]
pub enum RaftRequest {
    Append(AppendEntriesRequest<RaftTypes>),
    Vote(VoteRequest<RaftTypes>),
    PreVote(VoteRequest<RaftTypes>),
    TransferLeader(TransferLeaderRequest<RaftTypes>),
    /// Tells a member that the leader has purged entries which it lacks, up to this committed one.
    /// Unless the member has that entry by now, it copies the leader's files.
    RequireEntry(Vote, LogId),
}

#[derive(Serialize, Deserialize)]
pub enum PeerReply {
    Accepted,
    Description(PeerDescription),
    Append(AppendReply),
    Vote(VoteResponse<RaftTypes>),
    TransferLeader(TransferLeaderResponse<RaftTypes>),
    RequiredEntry {
        vote: Option<Vote>,
        has_entry: bool,
    },
    ReadIndex(u64),
    Call(ByteBuf),
    File {
        name: String,
        offset: u64,
        crc: u32,
        bytes: ByteBuf,
    },
    CopyEnd(Box<CopyEnd>),
}

/// An [`AppendResult`] in a form that can be serialized.
#[derive(Serialize, Deserialize)]
pub enum AppendReply {
    Matched(Option<LogId>),
    Conflict {
        log_id: LogId,
        hint: Option<Vec<LogId>>,
    },
    HigherVote(Vote),
}

impl From<AppendResult<RaftTypes>> for AppendReply {
    fn from(result: AppendResult<RaftTypes>) -> Self {
        match result {
            Ok(matched) => Self::Matched(matched),
            Err(AppendError::Conflict { log_id, hint }) => Self::Conflict {
                log_id,
                hint: hint.map(|hint| hint.log_ids),
            },
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl From<AppendReply> for AppendResult<RaftTypes> {
    fn from(reply: AppendReply) -> Self {
        match reply {
            AppendReply::Matched(matched) => Ok(matched),
            AppendReply::Conflict { log_id, hint } => Err(AppendError::Conflict {
                log_id,
                hint: hint.map(ConflictHint::new),
            }),
            AppendReply::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}

/// What a member needs, beside the files, to continue from a copy of the leader's journal.
#[derive(Serialize, Deserialize)]
pub struct CopyEnd {
    pub log: u128,
    pub cluster: u128,
    pub first_segment: u64,
    /// The number for the empty segment that follows the copied ones.
    pub next_segment: u64,
    pub has_streams: bool,
    pub applied: AppliedPoint,
}

/// The members' names and addresses.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MemberList {
    /// The Raft entry that the list is from, or `None` for the list in `cluster.members`.
    pub version: Option<LogId>,
    pub addresses: BTreeMap<String, String>,
}

impl MemberList {
    pub fn of(membership: &StoredMembership) -> Self {
        let nodes = membership.nodes();
        Self {
            version: *membership.log_id(),
            addresses: nodes
                .map(|(_, node)| (node.name.clone(), node.address.clone()))
                .collect(),
        }
    }
}

/// What a member's directory holds.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum DirectoryContents {
    /// The member has not looked yet, or the directory has been a member's.
    #[default]
    MemberFiles,
    Nothing,
    LoneJournal,
}

/// What a member tells the others about itself, several times a second.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PeerDescription {
    pub node: NodeId,
    pub directory: DirectoryContents,
    pub ids: LogAndClusterIds,
    pub members: MemberList,
    /// With this key, the member's broker accepts the publishers that other members relay.
    pub relay_key: u128,
    /// Whether the member takes part in Raft. If not, only `is_disk_full` of the later fields is
    /// ever set.
    pub is_running: bool,
    /// Whether it is the leader, and in touch with a majority.
    pub is_leader: bool,
    /// Whether it has founded the cluster, and waits for the other founding members.
    pub is_forming: bool,
    /// Whether it hears from the leader, and has nearly all committed entries.
    pub is_caught_up: bool,
    /// Whether it has the region and the state that it needs to order at once.
    pub is_prepared: bool,
    /// Whether its last attempt to reserve a region to order in has failed.
    pub lacks_region_memory: bool,
    pub is_leaving: bool,
    pub is_damaged: bool,
    pub is_disk_full: bool,
    pub is_disk_stalled: bool,
    /// The last entry that is durable and on the member's disk.
    pub durable_seq: u64,
    pub cleaning: embarcadero_storage::journal::CleaningStatus,
}

impl PeerDescription {
    /// Why the member should not become the leader, as a phrase to follow its name.
    pub fn unfit_to_lead(&self) -> Option<&'static str> {
        if self.is_leaving {
            Some("is stopping")
        } else if self.is_disk_full {
            Some("has a full disk")
        } else if self.is_disk_stalled {
            Some("has a disk that does not respond")
        } else if self.is_damaged {
            Some("has a damaged journal")
        } else if self.lacks_region_memory {
            Some("has no memory for a region")
        } else {
            None
        }
    }
}

/// A connection between two members. Sending only queues a message, which the next wait writes.
pub struct PeerConnection {
    pub socket: AsyncSocket,
    /// Until the other end has been authenticated, it can send only small frames.
    pub is_trusted: bool,
}

impl PeerConnection {
    pub fn new(socket: AsyncSocket) -> Self {
        Self {
            socket,
            is_trusted: false,
        }
    }

    pub fn send(&mut self, message: &impl Serialize) {
        let buffer = self.socket.socket.write_buffer();
        let start = buffer.len();
        buffer.extend_from_slice(&[0; wire::LENGTH_BYTES]);
        buffer.push(MESSAGE_KIND);
        postcard::to_io(message, &mut *buffer).expect("a vector takes any value");
        let len = (buffer.len() - start - wire::LENGTH_BYTES) as u32;
        buffer[start..][..wire::LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
    }

    pub fn send_result(&mut self, result: Result<PeerReply>) {
        match result {
            Ok(reply) => self.send(&reply),
            Err(error) => handshake::send_error(&mut self.socket.socket, &error),
        }
    }

    /// Waits for the next message. An `Error` frame is returned as the error. Safe to cancel.
    pub async fn receive<Message: DeserializeOwned>(&mut self) -> Result<Message> {
        let max_len = if self.is_trusted {
            MAX_MESSAGE_BYTES
        } else {
            wire::MAX_CONTROL_FRAME
        };
        self.socket.receive_frame(max_len).await?;
        let frame = self.socket.socket.take_frame();
        match self.socket.socket.frame_bytes(frame) {
            [MESSAGE_KIND, message @ ..] => postcard::from_bytes(message)
                .map_err(|_| Error::unavailable("a message is damaged, or is of another release")),
            frame => match BrokerFrame::decode(frame) {
                Ok(BrokerFrame::Error { json }) => Err(Error::from_json(json.0)),
                _ => Err(unexpected_message()),
            },
        }
    }

    /// Sends a message, and waits for its reply. After an error, the connection must be dropped.
    pub async fn call(&mut self, message: &impl Serialize, timeout: Duration) -> Result<PeerReply> {
        self.send(message);
        within(timeout, self.receive()).await
    }
}

pub fn unexpected_message() -> Error {
    Error::unavailable("the member does not answer as a member of this release would")
}

/// Fails if a wait for another member takes longer than `timeout`.
pub async fn within<T>(timeout: Duration, wait: impl Future<Output = Result<T>>) -> Result<T> {
    match tokio::time::timeout(timeout, wait).await {
        Ok(result) => result,
        Err(_) => Err(Error::unavailable(format_args!(
            "no answer has come in {timeout:?}"
        ))),
    }
}
