//! Serves a connection from another member.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::net::AsyncSocket;
use embarcadero_protocol::{Error, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use serde_bytes::ByteBuf;
use tokio::task::coop::unconstrained;

use super::member::{MemberProcess, PurgedEntry, RunningMember};
use super::messages::{
    PeerConnection, PeerGreeting, PeerHello, PeerReply, PeerRequest, RaftRequest, within,
};
use super::types::NodeId;
use super::{calls, copy};
use crate::broker::{PeerSocket, encode_reply};

/// How long a caller has to authenticate.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// The most requests of one connection that are being answered at once.
const MAX_PENDING_REQUESTS: usize = 256;

/// Returns when the connection ends.
pub async fn serve_peer(process: Arc<MemberProcess>, accepted: PeerSocket) {
    let Ok(socket) = AsyncSocket::new(accepted.socket) else {
        return;
    };
    let mut connection = PeerConnection::new(socket);
    let outcome = match within(GREETING_TIMEOUT, connection.receive()).await {
        Ok(PeerGreeting::Verify { asker, secret }) => process.peers.confirm_secret(&asker, secret),
        Ok(PeerGreeting::Hello(hello)) => {
            let Err(error) = serve_requests(&process, &hello, &mut connection).await;
            Err(error)
        }
        Err(error) => Err(error),
    };
    connection.send_result(outcome);
    let _ = within(GREETING_TIMEOUT, connection.socket.flush()).await;
    drop(accepted.descriptor);
}

async fn serve_requests(
    process: &MemberProcess,
    hello: &PeerHello,
    connection: &mut PeerConnection,
) -> Result<std::convert::Infallible> {
    process.peers.authenticate(hello).await?;
    connection.is_trusted = true;
    connection.send(&PeerReply::Accepted);
    let mut pending = FuturesOrdered::new();
    loop {
        let request = tokio::select! {
            biased;
            Some(reply) = pending.next() => {
                connection.send_result(reply);
                continue;
            }
            request = connection.receive(), if pending.len() < MAX_PENDING_REQUESTS => request?,
        };
        process.peers.admit(hello)?;
        if let PeerRequest::Copy(extent) = request {
            copy::send_journal(process.member()?, &hello.from, extent, connection).await?;
        } else {
            // The first poll hands an append to Raft. tokio must not make that poll yield, or a
            // later append could get there first.
            pending.push_back(unconstrained(answer(process, hello, request)));
        }
    }
}

async fn answer(
    process: &MemberProcess,
    hello: &PeerHello,
    request: PeerRequest,
) -> Result<PeerReply> {
    match request {
        PeerRequest::Describe => Ok(PeerReply::Description(process.describe())),
        PeerRequest::Raft(target, request) => {
            if hello.ids.cluster.is_none() {
                return Err(Error::unavailable("the caller has not joined the cluster"));
            }
            answer_raft(&*process.member()?, &hello.from, target, request).await
        }
        PeerRequest::ReadIndex => process
            .member()?
            .read_index()
            .await
            .map(PeerReply::ReadIndex),
        PeerRequest::Call(json) => {
            let reply = calls::answer_as_leader(process, &json).await;
            Ok(PeerReply::Call(ByteBuf::from(encode_reply(reply))))
        }
        PeerRequest::Copy(_) => unreachable!("a copy takes the whole connection"),
    }
}

async fn answer_raft(
    member: &RunningMember,
    caller: &str,
    target: NodeId,
    request: RaftRequest,
) -> Result<PeerReply> {
    if target != member.node() {
        return Err(Error::unavailable(
            "the member has replaced its journal, and has a new id",
        ));
    }
    fn stopped(_: impl std::error::Error) -> Error {
        Error::unavailable("the member is stopping")
    }
    let raft = &member.raft;
    Ok(match request {
        RaftRequest::Append(request) => {
            if !member
                .log
                .space
                .admit_entries(&request.entries, request.vote)
            {
                return Err(Error::unavailable("the member's disk is full"));
            }
            PeerReply::Append(raft.append_entries(request).await.map_err(stopped)?.into())
        }
        RaftRequest::Vote(request) => PeerReply::Vote(raft.vote(request).await.map_err(stopped)?),
        RaftRequest::PreVote(request) => {
            PeerReply::Vote(raft.pre_vote(request).await.map_err(stopped)?)
        }
        RaftRequest::TransferLeader(request) => PeerReply::TransferLeader(
            raft.handle_transfer_leader(request)
                .await
                .map_err(stopped)?,
        ),
        RaftRequest::RequireEntry(leader_vote, log_id) => {
            let vote = member.log.vote();
            let has_entry = member.log.has_synced_committed(log_id);
            if !has_entry && vote <= Some(leader_vote) {
                let entry = PurgedEntry {
                    log_id,
                    purged_by: caller.into(),
                };
                member.request(|requests| requests.purged_entry = Some(entry));
            }
            PeerReply::RequiredEntry { vote, has_entry }
        }
    })
}
