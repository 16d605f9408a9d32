//! Answers the admin socket of a member. The leader carries out nearly all calls, so any other
//! member forwards them, and a call waits through an election.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::net::{AsyncSocket, FramedSocket, UnixSocket};
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result, wire};
use embarcadero_storage::local_log::admin_socket::ADMIN_TIMEOUT;
use embarcadero_storage::local_log::read_status;
use serde_bytes::ByteBuf;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::member::{MemberProcess, RunningMember, ServedRegionHandle};
use super::messages::{PeerReply, PeerRequest, within};
use super::{membership, relay};
use crate::admin::{AdminService, QueuedAdminCall, decode_call, overload_reply};
use crate::broker::{BudgetPermit, FileDescriptorConsumer, encode_reply};

/// How long a caller may take to send its call, and to read the reply.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a call waits for a leader.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Reads one call from a connection to the admin socket, and answers it.
pub async fn serve_caller(
    process: Arc<MemberProcess>,
    socket: UnixSocket,
    descriptors: BudgetPermit,
) -> Result<()> {
    let (caller, json) = receive_call(socket).await?;
    let reply = match decode_call(&json) {
        Ok(AdminCall::Relay { actor, token }) => {
            // A relay lasts as long as a broker's connection.
            drop(descriptors);
            let Some(_descriptors) = FileDescriptorConsumer::Connection.budget().try_acquire(2)
            else {
                return relay::refuse_publisher(caller).await;
            };
            return relay::relay_publisher(&process, caller, &actor, token).await;
        }
        Ok(call) => answer(&process, call, &json).await,
        Err(error) => Err(error),
    };
    send_reply(caller, reply).await
}

/// For a process that has no file descriptors to spare: answers only the calls that its brokers and
/// its operator depend on.
pub async fn serve_or_reject(process: &MemberProcess, socket: UnixSocket) -> Result<()> {
    let (caller, json) = receive_call(socket).await?;
    match decode_call(&json)? {
        AdminCall::Relay { .. } => relay::refuse_publisher(caller).await,
        call @ (AdminCall::TokenHashes | AdminCall::ReadBarrier | AdminCall::Status) => {
            send_reply(caller, answer(process, call, &json).await).await
        }
        call => send_reply(caller, overload_reply(&call)).await,
    }
}

/// Returns the connection, and the call's line of JSON.
async fn receive_call(socket: UnixSocket) -> Result<(AsyncSocket, Vec<u8>)> {
    let socket = AsyncSocket::new(FramedSocket::new(Box::new(socket)));
    let mut caller = socket.map_err(Error::system("watch a socket"))?;
    let has_line = |socket: &FramedSocket| {
        socket.unread().contains(&b'\n') || socket.unread().len() > wire::MAX_INTERNAL_CALL
    };
    within(CALLER_TIMEOUT, caller.receive_until(has_line)).await?;
    let mut lines = caller
        .socket
        .unread()
        .split_inclusive(|&byte| byte == b'\n');
    let json = lines.next().unwrap_or_default().to_vec();
    caller.socket.consume(json.len());
    Ok((caller, json))
}

async fn send_reply(mut caller: AsyncSocket, reply: Result<AdminReply>) -> Result<()> {
    caller
        .socket
        .write_buffer()
        .append(&mut encode_reply(reply));
    within(CALLER_TIMEOUT, caller.flush()).await
}

async fn answer(process: &MemberProcess, call: AdminCall, json: &[u8]) -> Result<AdminReply> {
    if let AdminCall::Settings = call {
        return Ok(AdminReply::Settings(process.settings.clone()));
    }
    let member = match call {
        // These callers have other members to try, or want to see the member as it is.
        AdminCall::ReadBarrier | AdminCall::Status => process.member()?,
        _ => {
            let mut running = process.running.subscribe();
            drop(timeout(LEADER_TIMEOUT, running.wait_for(Option::is_some)).await);
            process.member()?
        }
    };
    let max_wait = member.peers.silence_timeout();
    match call {
        AdminCall::ReadBarrier => {
            match timeout(max_wait * 3 / 2, member.catch_up_with_leader()).await {
                Ok(()) => Ok(AdminReply::Done),
                Err(_) if member.has_recent_contact() => {
                    let name = member.peers.own_name();
                    let mut why = format!("member {name:?} has not caught up with the leader");
                    if member.describe().is_disk_full {
                        why += ", since its disk is full";
                    }
                    Err(Error::unavailable(why).with_help("read at another member"))
                }
                Err(_) => Err(member.no_leader_error()),
            }
        }
        AdminCall::TokenHashes => execute(served_region(&member).await?, call).await,
        AdminCall::Status => {
            let mut reply = Ok(AdminReply::NotActive);
            if member.has_recent_contact() && !member.is_forming() {
                reply = call_leader(process, &member, &call, json, max_wait).await;
            }
            let mut status = match reply {
                Ok(AdminReply::Status(status)) => status,
                _ => own_status(&served_region(&member).await?.admin),
            };
            status.cluster_member = Some(member.peers.own_name().into());
            Ok(AdminReply::Status(status))
        }
        _ => call_leader(process, &member, &call, json, LEADER_TIMEOUT).await,
    }
}

fn own_status(admin: &AdminService) -> Box<embarcadero_protocol::status::Status> {
    let mut status = read_status(&admin.writer.region);
    if let Some(cluster) = &admin.cluster {
        cluster.complete_status(&mut status);
    }
    Box::new(status)
}

/// Waits a moment for the member to have a region.
async fn served_region(member: &RunningMember) -> Result<ServedRegionHandle> {
    let mut regions = member.region.subscribe();
    drop(timeout(CALLER_TIMEOUT, regions.wait_for(Option::is_some)).await);
    let region = regions.borrow().clone();
    region.ok_or_else(|| {
        Error::unavailable(
            "the member serves no region yet, since the cluster is forming or its disk is stuck",
        )
        .with_help("check the member's log")
    })
}

/// Has the leader carry out a call. Waits up to `max_wait` for there to be one.
async fn call_leader(
    process: &MemberProcess,
    member: &RunningMember,
    call: &AdminCall,
    json: &[u8],
    max_wait: Duration,
) -> Result<AdminReply> {
    let deadline = Instant::now() + max_wait;
    let mut leaders = member.leader.subscribe();
    while Instant::now() < deadline {
        let leader = leaders.borrow_and_update().clone();
        let reply = match leader {
            None => AdminReply::NotActive,
            Some(leader) if leader.node == member.node() => answer_as_leader(process, json).await?,
            Some(leader) => {
                let mut is_sent = false;
                let reply_timeout = match call {
                    AdminCall::Status => max_wait,
                    _ => ADMIN_TIMEOUT,
                };
                let reply = tokio::select! {
                    reply = forward(member, &leader.name, json, reply_timeout, &mut is_sent) => reply.ok(),
                    _ = leaders.changed() => None,
                };
                match reply {
                    Some(reply) => reply,
                    None if is_sent && !call.is_idempotent() => return Err(outcome_unknown()),
                    None => AdminReply::NotActive,
                }
            }
        };
        match reply {
            AdminReply::NotActive => sleep(RETRY_INTERVAL).await,
            reply => return Ok(reply),
        }
    }
    Err(member.no_leader_error())
}

async fn forward(
    member: &RunningMember,
    leader: &str,
    json: &[u8],
    reply_timeout: Duration,
    is_sent: &mut bool,
) -> Result<AdminReply> {
    let mut connection = member.peers.connect(leader).await?;
    *is_sent = true;
    let reply = connection
        .call(&PeerRequest::Call(ByteBuf::from(json)), reply_timeout)
        .await?;
    member.peers.release(leader, connection);
    match reply {
        PeerReply::Call(json) => Ok(AdminReply::from_json(&json)),
        _ => Err(super::messages::unexpected_message()),
    }
}

fn outcome_unknown() -> Error {
    let why = "the leader has changed or did not answer, so the call may or may not have \
               been carried out";
    Error::new(ErrorCode::OutcomeUnknown, why)
}

/// Carries out a call if this member leads. On `NotActive` the caller tries again.
pub async fn answer_as_leader(process: &MemberProcess, json: &[u8]) -> Result<AdminReply> {
    let call = decode_call(json)?;
    let Some(member) = process
        .member()
        .ok()
        .filter(|it| it.own_leadership().is_some())
    else {
        return Ok(AdminReply::NotActive);
    };
    match &call {
        AdminCall::AddMember { .. } | AdminCall::RemoveMember { .. }
            if !member.has_recent_contact() =>
        {
            return Ok(AdminReply::NotActive);
        }
        AdminCall::AddMember {
            member: name,
            address,
        } => return membership::add(&member, name, address).await,
        AdminCall::RemoveMember { member: name } => return membership::remove(&member, name).await,
        _ => {}
    }

    let region = member.region.borrow().clone();
    let Some(region) = region.filter(|region| region.call_queue.is_some()) else {
        return Ok(AdminReply::NotActive);
    };
    if let AdminCall::Status = call {
        return Ok(AdminReply::Status(own_status(&region.admin)));
    }
    // Another member may have been elected, and have changed what this one is about to read.
    let admin = region.admin.clone();
    if member.apply_all_committed().await.is_err() || !(admin.writer.is_running)() {
        return Ok(AdminReply::NotActive);
    }
    match &call {
        AdminCall::Handover { member: name } if name == member.peers.own_name() => {
            Ok(AdminReply::Done)
        }
        AdminCall::Handover { member: name } => {
            drop((region, admin));
            membership::hand_over(&member, name).await
        }
        _ => {
            let is_idempotent = call.is_idempotent();
            match execute(region, call).await {
                Err(_) if !(admin.writer.is_running)() && is_idempotent => {
                    Ok(AdminReply::NotActive)
                }
                Err(_) if !(admin.writer.is_running)() => Err(outcome_unknown()),
                reply => reply,
            }
        }
    }
}

/// Runs a call on the threads that may block for it.
async fn execute(region: ServedRegionHandle, call: AdminCall) -> Result<AdminReply> {
    let ServedRegionHandle { admin, call_queue } = region;
    let Some(queue) = call_queue.filter(|_| !AdminService::is_quick(&call)) else {
        return spawn_blocking(move || admin.answer(call))
            .await
            .map_err(Error::system("answer a call"))?;
    };
    let (sender, reply) = oneshot::channel();
    let send_reply = move |reply| drop(sender.send(reply));
    admin.enqueue(QueuedAdminCall::new(call, send_reply), &queue);
    drop((queue, admin));
    // A call that is dropped unanswered has not been started.
    reply.await.unwrap_or(Ok(AdminReply::NotActive))
}
