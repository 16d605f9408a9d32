//! `openraft`'s network adapter: the calls that Raft makes to one other member.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{Error, Result};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};
use openraft::alias::SnapshotOf;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use tokio::time::{Instant, sleep, sleep_until};

use super::messages::{PeerConnection, PeerReply, PeerRequest, RaftRequest, unexpected_message};
use super::peers::Peers;
use super::types::{MemberNode, NodeId, RaftTypes, Vote, size_of_entry};

/// The most requests, and about the most bytes, that a member has not answered. A member that is
/// slow or frozen therefore takes a bounded amount of the leader's memory and time.
const MAX_IN_FLIGHT: usize = 64;
const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
/// An answer to entries waits for the member's disk, and so may take this many times as long as
/// other answers.
const APPEND_TIMEOUT_FACTOR: u32 = 3;
/// How often the leader asks a member whether it has finished copying the leader's files.
const COPY_POLL_INTERVAL: Duration = Duration::from_millis(100);

type RpcResult<T> = Result<T, RPCError<RaftTypes>>;

pub struct RaftNetwork(pub Arc<Peers>);

impl RaftNetworkFactory<RaftTypes> for RaftNetwork {
    type Network = RaftPeer;

    async fn new_client(&mut self, target: NodeId, node: &MemberNode) -> RaftPeer {
        RaftPeer {
            peers: self.0.clone(),
            name: node.name.clone(),
            target,
        }
    }
}

pub struct RaftPeer {
    peers: Arc<Peers>,
    name: String,
    target: NodeId,
}

fn unreachable(error: Error) -> RPCError<RaftTypes> {
    RPCError::Unreachable(Unreachable::new(&error))
}

impl RaftPeer {
    async fn call(&self, request: RaftRequest) -> RpcResult<PeerReply> {
        let request = PeerRequest::Raft(self.target, request);
        self.peers
            .call(&self.name, &request)
            .await
            .map_err(unreachable)
    }

    async fn request_vote(&self, request: RaftRequest) -> RpcResult<VoteResponse<RaftTypes>> {
        match self.call(request).await? {
            PeerReply::Vote(response) => Ok(response),
            _ => Err(unreachable(unexpected_message())),
        }
    }
}

impl RaftNetworkV2<RaftTypes> for RaftPeer {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<RaftTypes>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<RaftTypes>> {
        match self.call(RaftRequest::Append(request)).await? {
            PeerReply::Append(reply) => Ok(reply.into()),
            _ => Err(unreachable(unexpected_message())),
        }
    }

    fn stream_append<'s, Requests>(
        &'s mut self,
        requests: Requests,
        _: RPCOption,
    ) -> BoxFuture<'s, RpcResult<BoxStream<'s, RpcResult<AppendResult<RaftTypes>>>>>
    where
        Requests: Stream<Item = AppendEntriesRequest<RaftTypes>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let connection = self.peers.connect(&self.name).await.map_err(unreachable)?;
            // A member with a full disk will refuse most requests.
            let description = self.peers.description(&self.name);
            let is_full = description.is_ok_and(|it| it.is_disk_full);
            let pipeline = AppendPipeline {
                max_in_flight: if is_full { 1 } else { MAX_IN_FLIGHT },
                peer: self,
                connection: Some(connection),
                requests: requests.fuse().boxed(),
                has_ended: false,
                in_flight: VecDeque::new(),
                deadline: Instant::now(),
            };
            let replies = stream::unfold(pipeline, |mut pipeline| async move {
                let reply = pipeline.next_reply().await?;
                Some((reply.map_err(unreachable), pipeline))
            });
            Ok(replies.boxed())
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<RaftTypes>> {
        self.request_vote(RaftRequest::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<RaftTypes>> {
        self.request_vote(RaftRequest::PreVote(request)).await
    }

    /// Sends no data. It makes the member copy the leader's files, and waits until it has.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<RaftTypes, ()>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<RaftTypes>, StreamingError<RaftTypes>> {
        let last = snapshot.meta.last_log_id.expect("a snapshot has an entry");
        let wait_for_copy = async {
            loop {
                let reply = self.call(RaftRequest::RequireEntry(vote, last)).await;
                if let Ok(PeerReply::RequiredEntry {
                    vote: other,
                    has_entry,
                }) = reply
                {
                    match other {
                        Some(higher) if higher > vote => return SnapshotResponse::new(higher),
                        _ if has_entry => return SnapshotResponse::new(vote),
                        _ => {}
                    }
                }
                sleep(COPY_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            response = wait_for_copy => Ok(response),
            closed = cancel => Err(StreamingError::Closed(closed)),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<RaftTypes>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<RaftTypes>> {
        match self.call(RaftRequest::TransferLeader(request)).await? {
            PeerReply::TransferLeader(response) => Ok(response),
            _ => Err(unreachable(unexpected_message())),
        }
    }
}

/// Sends a member appends without waiting between them.
struct AppendPipeline<'a> {
    peer: &'a RaftPeer,
    /// `None` after an error.
    connection: Option<PeerConnection>,
    requests: BoxStream<'static, AppendEntriesRequest<RaftTypes>>,
    has_ended: bool,
    max_in_flight: usize,
    /// The bytes of entries in each unanswered request, oldest first.
    in_flight: VecDeque<usize>,
    /// When the oldest unanswered request times out.
    deadline: Instant,
}

impl AppendPipeline<'_> {
    /// Returns `None` once the requests have ended and all have their replies, or after an error.
    async fn next_reply(&mut self) -> Option<Result<AppendResult<RaftTypes>>> {
        let result = loop {
            let is_waiting = !self.in_flight.is_empty();
            if self.has_ended && !is_waiting {
                return None;
            }
            let has_room = self.in_flight.len() < self.max_in_flight
                && self.in_flight.iter().sum::<usize>() < MAX_IN_FLIGHT_BYTES;
            let connection = self.connection.as_mut()?;
            tokio::select! {
                biased;
                request = self.requests.next(), if has_room && !self.has_ended => {
                    let Some(request) = request else {
                        self.has_ended = true;
                        continue;
                    };
                    self.in_flight.push_back(request.entries.iter().map(size_of_entry).sum());
                    connection.send(&PeerRequest::Raft(self.peer.target, RaftRequest::Append(request)));
                    if !is_waiting {
                        self.renew_deadline();
                    }
                }
                reply = connection.receive(), if is_waiting => match reply {
                    Ok(PeerReply::Append(reply)) => break Ok(reply.into()),
                    Ok(_) => break Err(unexpected_message()),
                    Err(error) => break Err(error),
                },
                () = sleep_until(self.deadline), if is_waiting => {
                    break Err(Error::unavailable("the member does not answer"));
                }
            }
        };
        if result.is_ok() {
            self.in_flight.pop_front();
            self.renew_deadline();
            self.max_in_flight = MAX_IN_FLIGHT;
        } else {
            self.connection = None;
        }
        Some(result)
    }

    fn renew_deadline(&mut self) {
        let has_entries = self.in_flight.iter().any(|&bytes| bytes > 0);
        let factor = if has_entries {
            APPEND_TIMEOUT_FACTOR
        } else {
            1
        };
        self.deadline = Instant::now() + factor * self.peer.peers.silence_timeout();
    }
}

impl Drop for AppendPipeline<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| self.in_flight.is_empty()) {
            self.peer.peers.release(&self.peer.name, connection);
        }
    }
}
