//! The calls about named clients. Only the shards know the sessions, so these calls ask them.

use std::cmp::Reverse;
use std::iter::successors;
use std::time::Instant;

use embarcadero_protocol::admin::{
    AdminReply, ClientAction, ClientInfo, ClientState, ClientStream,
};
use embarcadero_protocol::{
    ClientIdentity, Error, ErrorCode, MonotonicTime, Order, Result, SessionEndCause, SessionId,
    StreamId,
};
use embarcadero_sequencer::ClientSessionRow;

use super::{AdminService, SEQUENCER_TIMEOUT};
use crate::pipeline::{ShardQueryClient, ShardQueryKind};

/// The most streams of a client that are copied under one hold of the metadata lock, which blocks
/// the journal. Also the most sessions that are listed as holding.
const PAGE: usize = 1024;

impl AdminService {
    pub(super) fn clients(&self) -> Result<AdminReply> {
        let (now, shards, mut clients) = (
            self.clock.now().monotonic,
            self.office()?.shards.lock().shards(),
            Vec::new(),
        );
        for shard in 0..shards {
            let mut page = Some(0);
            while let Some(from) = page {
                page = self.ask(shard, ShardQueryKind::ClientPage(from), now, &mut clients)?;
            }
        }
        clients.sort_by(|a, b| (&a.name, &a.actor).cmp(&(&b.name, &b.actor)));
        Ok(AdminReply::Clients(clients))
    }

    pub(super) fn holding(&self) -> Result<AdminReply> {
        let (shards, mut clients) = (self.office()?.shards.lock().shards(), Vec::new());
        (0..shards).try_for_each(|it| {
            self.ask(
                it,
                ShardQueryKind::HoldingSessions,
                MonotonicTime(0),
                &mut clients,
            )
            .map(drop)
        })?;
        clients.sort_by_key(|client| (Reverse(client.held), client.session));
        clients.truncate(PAGE);
        Ok(AdminReply::Clients(clients))
    }

    pub(super) fn client(
        &self,
        action: ClientAction,
        name: String,
        actor: Option<String>,
    ) -> Result<AdminReply> {
        let (shard, mut clients) = (
            ClientIdentity::bucket_of(&name) % self.office()?.shards.lock().shards(),
            Vec::new(),
        );
        self.ask(
            shard,
            ShardQueryKind::Client {
                action,
                name: name.clone(),
                actor: actor.clone(),
            },
            self.clock.now().monotonic,
            &mut clients,
        )?;
        check_action(action, &name, actor.as_deref(), &clients).map_or(Ok(()), Err)?;
        if action == ClientAction::Show {
            clients[0].streams = self.streams_of(clients[0].session)?;
        }
        Ok(AdminReply::Clients(clients))
    }

    fn streams_of(&self, session: SessionId) -> Result<Vec<ClientStream>> {
        let mut found = Vec::new();
        let mut from = StreamId::DEFAULT;
        loop {
            let registry = self.metadata.lock();
            let next = |from| registry.clients.next_stream_of(session, from);
            let page: Vec<_> = successors(next(from), |(id, ..)| next(StreamId(id.0 + 1)))
                .take(PAGE)
                .collect();
            drop(registry);
            let Some(&(last, ..)) = page.last() else {
                return Ok(found);
            };
            let rows = self.rows(page.iter().map(|it| it.0).collect())?;
            found.extend(
                rows.into_iter()
                    .zip(page)
                    .map(|(row, (_, standing, checkpoint))| {
                        ClientStream::new(row.name, standing.records, standing.last_seq, checkpoint)
                    }),
            );
            from = StreamId(last.0 + 1);
        }
    }

    fn ask(
        &self,
        shard: usize,
        ask: ShardQueryKind,
        after: MonotonicTime,
        clients: &mut Vec<ClientInfo>,
    ) -> Result<Option<u32>> {
        let office = self.office()?;
        let mut desk = office.shards.lock();
        let deadline = Instant::now() + SEQUENCER_TIMEOUT;
        let reply = desk
            .query(shard, ask, after, deadline, ShardQueryClient::sleep_briefly)
            .ok_or_else(|| {
                let why = format!(
                    "the sequencer has not taken the call in {SEQUENCER_TIMEOUT:?}, and may yet"
                );
                Error::new(ErrorCode::OutcomeUnknown, why)
                    .with_help("see whether a reliable reader is holding the log back")
            })?;
        clients.extend(reply.rows.iter().map(describe));
        Ok(reply.next_page)
    }
}

/// Fails unless the name matches exactly one client, and the action applies to that client.
fn check_action(
    action: ClientAction,
    name: &str,
    actor: Option<&str>,
    clients: &[ClientInfo],
) -> Option<Error> {
    Some(match (action, clients) {
        (_, []) => {
            let whose = actor
                .map(|actor| format!(" of the actor {actor:?}"))
                .unwrap_or_default();
            Error::new(
                ErrorCode::UnknownClient,
                format!("there is no client {name:?}{whose}"),
            )
        }
        (_, [_, _, ..]) => {
            let actors: Vec<_> = clients.iter().map(|client| &client.actor).collect();
            Error::invalid(format!("the actors {actors:?} each have a client {name:?}"))
                .with_help("name one with --actor")
        }
        (ClientAction::Skip, [client]) if client.order != Order::Gapped => Error::invalid(format!(
            "client {name:?} uses Order {}, and only Order 4 allows gaps",
            u8::from(client.order)
        )),
        (ClientAction::Skip, [ClientInfo { gap: None, .. }]) => {
            Error::invalid(format!("client {name:?} has no gap to skip"))
        }
        _ => return None,
    })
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
