//! The calls about named clients. Only the shards know the sessions, so these calls ask them.

use std::cmp::Reverse;
use std::iter::successors;
use std::time::Instant;

use embarcadero_protocol::admin::{
    AdminReply, ClientAdminAction, ClientInfo, ClientState, ClientStream,
};
use embarcadero_protocol::{
    ClientIdentity, Error, ErrorCode, MonotonicTime, Order, Result, SessionEndCause, SessionId,
    StreamId,
};
use embarcadero_sequencer::ClientSessionRow;

use super::{AdminService, SEQUENCER_TIMEOUT, streams};
use crate::pipeline::{ShardQueryClient, ShardQueryKind};

/// The most streams of a client that are copied under one hold of the metadata lock, which blocks
/// the journal. Also the most sessions that are listed as holding.
const PAGE: usize = 1024;

/// Lists every named client, sorted by name and actor.
pub(super) fn list(admin: &AdminService) -> Result<AdminReply> {
    let now = admin.clock.now().monotonic;
    let mut clients = Vec::new();
    for shard in 0..shard_count(admin)? {
        let mut next_page = Some(0);
        while let Some(from) = next_page {
            let query = ShardQueryKind::ClientPage(from);
            next_page = query_shard(admin, shard, query, now, &mut clients)?;
        }
    }
    clients.sort_by(|a, b| (&a.name, &a.actor).cmp(&(&b.name, &b.actor)));
    Ok(AdminReply::Clients(clients))
}

/// Lists the sessions that have batches in a hold buffer, those with the most first.
pub(super) fn list_holding(admin: &AdminService) -> Result<AdminReply> {
    let mut clients = Vec::new();
    for shard in 0..shard_count(admin)? {
        let query = ShardQueryKind::HoldingSessions;
        query_shard(admin, shard, query, MonotonicTime(0), &mut clients)?;
    }
    clients.sort_by_key(|client| (Reverse(client.held), client.session));
    clients.truncate(PAGE);
    Ok(AdminReply::Clients(clients))
}

/// Shows one client, skips its gap, or deletes it.
pub(super) fn apply_action(
    admin: &AdminService,
    action: ClientAdminAction,
    name: String,
    actor: Option<String>,
) -> Result<AdminReply> {
    let shard = ClientIdentity::bucket_of(&name) % shard_count(admin)?;
    let query = ShardQueryKind::Client {
        action,
        name: name.clone(),
        actor: actor.clone(),
    };
    let now = admin.clock.now().monotonic;
    let mut clients = Vec::new();
    query_shard(admin, shard, query, now, &mut clients)?;
    check_action(action, &name, actor.as_deref(), &clients)?;
    if action == ClientAdminAction::Show {
        clients[0].streams = streams_of(admin, clients[0].session)?;
    }
    Ok(AdminReply::Clients(clients))
}

/// What a client has published in each stream.
fn streams_of(admin: &AdminService, session: SessionId) -> Result<Vec<ClientStream>> {
    let mut found = Vec::new();
    let mut from = StreamId::DEFAULT;
    loop {
        let metadata = admin.metadata.lock();
        let next = |from| metadata.clients.next_stream_of(session, from);
        let page: Vec<_> = successors(next(from), |(id, ..)| next(StreamId(id.0 + 1)))
            .take(PAGE)
            .collect();
        drop(metadata);
        let Some(&(last, ..)) = page.last() else {
            return Ok(found);
        };
        let rows = streams::rows(admin, page.iter().map(|&(id, ..)| id))?;
        for (row, (_, progress, checkpoint)) in rows.into_iter().zip(page) {
            found.push(ClientStream::new(
                row.name,
                progress.records,
                progress.last_seq,
                checkpoint,
            ));
        }
        from = StreamId(last.0 + 1);
    }
}

fn shard_count(admin: &AdminService) -> Result<usize> {
    Ok(admin.pipeline()?.shards.lock().shards())
}

/// Runs a query on a shard, once the shard has seen everything published before `after`. Appends
/// the result to `clients`, and returns where the next page starts if there is one.
fn query_shard(
    admin: &AdminService,
    shard: usize,
    query: ShardQueryKind,
    after: MonotonicTime,
    clients: &mut Vec<ClientInfo>,
) -> Result<Option<u32>> {
    let pipeline = admin.pipeline()?;
    let mut shards = pipeline.shards.lock();
    let deadline = Instant::now() + SEQUENCER_TIMEOUT;
    let pause = ShardQueryClient::sleep_briefly;
    let Some(reply) = shards.query(shard, query, after, deadline, pause) else {
        let why = format!(
            "the sequencer has not answered the call in {SEQUENCER_TIMEOUT:?}, and may still \
             carry it out"
        );
        return Err(Error::new(ErrorCode::OutcomeUnknown, why)
            .with_help("check whether a reliable reader is holding the log back"));
    };
    clients.extend(reply.rows.iter().map(describe));
    Ok(reply.next_page)
}

/// Explains why the shard did not take an action. The name must match exactly one client, and the
/// action must apply to that client.
fn check_action(
    action: ClientAdminAction,
    name: &str,
    actor: Option<&str>,
    clients: &[ClientInfo],
) -> Result<()> {
    let client = match clients {
        [client] => client,
        [] => {
            let why = match actor {
                Some(actor) => format!("there is no client {name:?} of the actor {actor:?}"),
                None => format!("there is no client {name:?}"),
            };
            return Err(Error::new(ErrorCode::UnknownClient, why));
        }
        _ => {
            let actors: Vec<_> = clients.iter().map(|client| &client.actor).collect();
            let why = format!("the actors {actors:?} each have a client {name:?}");
            return Err(Error::invalid(why).with_help("name one with --actor"));
        }
    };
    if action != ClientAdminAction::Skip {
        return Ok(());
    }
    if client.order != Order::Gapped {
        return Err(Error::invalid(format!(
            "client {name:?} uses Order {}, and only Order 4 allows gaps",
            u8::from(client.order)
        )));
    }
    if client.gap.is_none() {
        return Err(Error::invalid(format!(
            "client {name:?} has no gap to skip"
        )));
    }
    Ok(())
}

fn describe(row: &ClientSessionRow) -> ClientInfo {
    let state = match row.ended {
        None => ClientState::Open,
        // A fenced session is followed at once by another, and a deleted one by nothing.
        Some(SessionEndCause::Closed | SessionEndCause::Fenced | SessionEndCause::Deleted) => {
            ClientState::Closed
        }
        Some(SessionEndCause::Abandoned) => ClientState::Abandoned,
        Some(SessionEndCause::Expired) => ClientState::Expired,
        Some(SessionEndCause::Invalidated) => ClientState::Invalidated,
        Some(SessionEndCause::Banned) => ClientState::Banned,
    };
    let name = row.identity.client().unwrap_or_default().into();
    let actor = row.identity.actor().into();
    let mut info = ClientInfo::new(name, actor, row.session, row.order, state, row.last);
    info.held = row.held;
    info.gap = row.gap;
    info
}
