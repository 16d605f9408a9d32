//! The calls about named clients. Only the shards know the sessions, so these calls ask them.

use std::cmp::Reverse;
use std::iter::successors;
use std::time::Instant;

use embarcadero_protocol::admin::{Action, ClientInfo, ClientState, ClientStream, Reply};
use embarcadero_protocol::{
    EndCause, Error, ErrorCode, Order, Origin, Result, SessionId, StreamId, Tick,
};
use embarcadero_sequencer::ClientRow;

use super::{Admin, SEQUENCER_TIMEOUT};
use crate::pipeline::{Ask, Desk};

/// The most streams of a client that are copied under one hold of the metadata lock, which blocks
/// the journal. Also the most sessions that are listed as holding.
const PAGE: usize = 1024;

impl Admin {
    pub(super) fn clients(&self) -> Result<Reply> {
        let (now, shards, mut clients) = (
            self.clock.now().tick,
            self.office()?.desk.lock().shards(),
            Vec::new(),
        );
        for shard in 0..shards {
            let mut page = Some(0);
            while let Some(from) = page {
                page = self.ask(shard, Ask::Page(from), now, &mut clients)?;
            }
        }
        clients.sort_by(|a, b| (&a.name, &a.actor).cmp(&(&b.name, &b.actor)));
        Ok(Reply::Clients(clients))
    }

    pub(super) fn holding(&self) -> Result<Reply> {
        let (shards, mut clients) = (self.office()?.desk.lock().shards(), Vec::new());
        (0..shards)
            .try_for_each(|it| self.ask(it, Ask::Holding, Tick(0), &mut clients).map(drop))?;
        clients.sort_by_key(|client| (Reverse(client.held), client.session));
        clients.truncate(PAGE);
        Ok(Reply::Clients(clients))
    }

    pub(super) fn client(
        &self,
        action: Action,
        name: String,
        actor: Option<String>,
    ) -> Result<Reply> {
        let (shard, mut clients) = (
            Origin::bucket_of(&name) % self.office()?.desk.lock().shards(),
            Vec::new(),
        );
        self.ask(
            shard,
            Ask::Client {
                action,
                name: name.clone(),
                actor: actor.clone(),
            },
            self.clock.now().tick,
            &mut clients,
        )?;
        objection(action, &name, actor.as_deref(), &clients).map_or(Ok(()), Err)?;
        if action == Action::Show {
            clients[0].streams = self.streams_of(clients[0].session)?;
        }
        Ok(Reply::Clients(clients))
    }

    fn streams_of(&self, session: SessionId) -> Result<Vec<ClientStream>> {
        let (mut found, mut from) = (Vec::new(), StreamId::DEFAULT);
        loop {
            let registry = self.registry.lock();
            let next = |from| registry.standings.next_of(session, from);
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
        ask: Ask,
        after: Tick,
        clients: &mut Vec<ClientInfo>,
    ) -> Result<Option<u32>> {
        let office = self.office()?;
        let mut desk = office.desk.lock();
        let deadline = Instant::now() + SEQUENCER_TIMEOUT;
        let reply = desk
            .ask(shard, ask, after, deadline, Desk::nap)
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
fn objection(
    action: Action,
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
        (Action::Skip, [client]) if client.order != Order::Gapped => Error::invalid(format!(
            "client {name:?} uses Order {}, and only Order 4 allows gaps",
            u8::from(client.order)
        )),
        (Action::Skip, [ClientInfo { gap: None, .. }]) => {
            Error::invalid(format!("client {name:?} has no gap to skip"))
        }
        _ => return None,
    })
}

fn describe(row: &ClientRow) -> ClientInfo {
    let state = match row.ended {
        None => ClientState::Open,
        // A fenced session is followed at once by another, and a deleted one by nothing.
        Some(EndCause::Closed | EndCause::Fenced | EndCause::Deleted) => ClientState::Closed,
        Some(EndCause::Abandoned) => ClientState::Abandoned,
        Some(EndCause::Expired) => ClientState::Expired,
        Some(EndCause::Invalidated) => ClientState::Invalidated,
        Some(EndCause::Banned) => ClientState::Banned,
    };
    let name = row.origin.client().unwrap_or_default().into();
    let actor = row.origin.actor().into();
    let mut info = ClientInfo::new(name, actor, row.session, row.order, state, row.last);
    info.held = row.held;
    info.gap = row.gap;
    info
}
