//! Answers administrative calls on the data directory's socket, one at a time.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::agents::{Ask, Desk};
use super::clerk::Clerk;
use super::clock::Clock;
use crate::client::admin::{Action, Call, ClientInfo, ClientState, Reply};
use crate::protocol::{EndCause, Order, Origin, Tick};
use crate::sequencer::ClientRow;
use crate::sys::Shared;
use crate::{Error, ErrorCode, Result};

const MAX_CALL: u64 = 4096;
/// How long a caller may take over each read or write, while others wait.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);
const SEQUENCER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Admin {
    pub desk: Shared<Desk>,
    pub clerk: Clerk,
    pub clock: Clock,
    pub settings: String,
}

impl Admin {
    pub fn serve(&self, socket: &UnixStream) -> std::io::Result<()> {
        socket.set_read_timeout(Some(CALLER_TIMEOUT))?;
        socket.set_write_timeout(Some(CALLER_TIMEOUT))?;
        let mut line = Vec::new();
        BufReader::new(socket.take(MAX_CALL)).read_until(b'\n', &mut line)?;
        let reply = serde_json::from_slice(&line)
            .map_err(|why| {
                Error::invalid(format!("the server does not understand the call: {why}"))
            })
            .and_then(|call| self.answer(call));
        let mut out = BufWriter::new(socket);
        serde_json::to_writer(&mut out, &reply.unwrap_or_else(Reply::Error))?;
        out.flush()
    }

    /// Waits until all that has been published so far is committed, or is held.
    pub fn drain(&self, timeout: Duration, mut pause: impl FnMut()) -> bool {
        let (after, deadline) = (self.clock.now().tick, Instant::now() + timeout);
        let mut desk = self.desk.lock();
        (0..desk.shards())
            .all(|it| desk.ask(it, Ask::Nothing, after, deadline, &mut pause).is_some())
    }

    fn answer(&self, call: Call) -> Result<Reply> {
        let now = self.clock.now().tick;
        let shards = self.desk.lock().shards();
        let clerk = &self.clerk;
        match call {
            Call::Checkpoint { session, .. } => clerk.checkpoint(session),
            Call::Cursors => clerk.cursors(None),
            Call::Cursor { name } => clerk.cursors(Some(&name)),
            Call::SetCursor { name, position, seen_in } => {
                clerk.set_cursor(name, position, seen_in)
            }
            Call::DeleteCursor { name } => clerk.delete_cursor(name),
            Call::Tokens => Ok(clerk.tokens()),
            Call::TokenHashes => Ok(clerk.token_hashes()),
            Call::CreateToken { name, user, admin } => clerk.create_token(name, user, admin),
            Call::RevokeToken { name } => clerk.revoke_token(name),
            Call::Status => Err(Error::invalid("the status is read from the region")),
            Call::Settings => Ok(Reply::Settings(self.settings.clone())),
            Call::List => {
                let mut clients = Vec::new();
                for shard in 0..shards {
                    let mut page = Some(0);
                    while let Some(from) = page {
                        page = self.ask(shard, Ask::Page(from), now, &mut clients)?;
                    }
                }
                clients.sort_by(|a, b| (&a.name, &a.actor).cmp(&(&b.name, &b.actor)));
                Ok(Reply::Clients(clients))
            }
            Call::Client { action, name, actor } => {
                let (shard, mut clients) = (Origin::bucket_of(&name) % shards, Vec::new());
                self.ask(
                    shard,
                    Ask::Client { action, name: name.clone(), actor },
                    now,
                    &mut clients,
                )?;
                objection(action, &name, &clients).map_or(Ok(Reply::Clients(clients)), Err)
            }
        }
    }

    fn ask(
        &self,
        shard: usize,
        ask: Ask,
        after: Tick,
        clients: &mut Vec<ClientInfo>,
    ) -> Result<Option<u32>> {
        let mut desk = self.desk.lock();
        let deadline = Instant::now() + SEQUENCER_TIMEOUT;
        let reply = desk.ask(shard, ask, after, deadline, Desk::nap).ok_or_else(|| {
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

/// Why an action on the clients that a name stands for was not taken.
fn objection(action: Action, name: &str, clients: &[ClientInfo]) -> Option<Error> {
    Some(match (action, clients) {
        (_, []) => Error::new(ErrorCode::UnknownClient, format!("there is no client {name:?}")),
        (_, [_, _, ..]) => {
            let actors: Vec<_> = clients.iter().map(|client| &client.actor).collect();
            Error::invalid(format!("the actors {actors:?} each have a client {name:?}"))
                .with_help("name the actor")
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
    ClientInfo {
        name: row.origin.client().unwrap_or_default().into(),
        actor: row.origin.actor().into(),
        session: row.session,
        order: row.order,
        state: match row.ended {
            None => ClientState::Open,
            // A fenced session is followed at once by another, and a deleted one by nothing.
            Some(EndCause::Closed | EndCause::Fenced | EndCause::Deleted) => ClientState::Closed,
            Some(EndCause::Abandoned) => ClientState::Abandoned,
            Some(EndCause::Expired) => ClientState::Expired,
            Some(EndCause::Invalidated) => ClientState::Invalidated,
            Some(EndCause::Banned) => ClientState::Banned,
        },
        last_client_seq: row.last,
        held: row.held,
        gap: row.gap,
    }
}
