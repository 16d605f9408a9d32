//! Answers administrative calls on the data directory's socket.
//!
//! Calls that change something, or that take long, are queued and answered one at a time. The
//! lookups that publishers and readers make as they start bypass that queue.

mod clerk;
mod clients;
mod cursors;
mod lag;
mod roles;
mod streams;
mod tokens;

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::Shared;
use embarcadero_protocol::admin::{Call, Reply, check_name};
use embarcadero_protocol::{ChangeKind, Error, ErrorCode, Memo, Request, Result, wire};
use embarcadero_shm::TokenMark;
use embarcadero_shm::fork::CloseOnFork;
use embarcadero_storage::journal::Catalog;

use crate::clock::Clock;
use crate::persistence::Registry;
use crate::pipeline::{Ask, Office};

pub use clerk::Clerk;
pub use lag::Backlogs;

/// How long a caller may take over each read or write, while others wait.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);
const SEQUENCER_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers administrative calls, and holds the parts of a server that the calls need.
pub struct Admin {
    /// The channels to the sequencer. `None` while this server is not the one that orders.
    pub office: Shared<Option<Office>>,
    /// The index of the committee member that a `handover` call wants to become active.
    pub heir: Shared<Option<usize>>,
    pub clerk: Clerk,
    pub registry: Shared<Registry>,
    /// `None` with the journal off.
    pub catalog: Option<Arc<Catalog>>,
    pub backlogs: Backlogs,
    pub mark: Shared<TokenMark>,
    pub clock: Clock,
    pub settings: String,
}

/// A call that waits for its turn, with the socket on which to reply.
pub struct Waiting(CloseOnFork<UnixStream>, Call);

impl Waiting {
    pub fn turn_away(self) -> io::Result<()> {
        let error = Error::new(
            ErrorCode::TableFull,
            "too many calls wait at the server already",
        );
        send(
            &self.0,
            Err(error.with_help("see whether the disk is full or slow, and try again")),
        )
    }
}

fn send(socket: &CloseOnFork<UnixStream>, reply: Result<Reply>) -> io::Result<()> {
    let mut out = BufWriter::new(socket.get()?);
    serde_json::to_writer(&mut out, &reply.unwrap_or_else(Reply::Error))?;
    out.flush()
}

impl Admin {
    /// Reads a call, and answers it unless it must wait for its turn.
    pub fn receive(&self, socket: CloseOnFork<UnixStream>) -> io::Result<Option<Waiting>> {
        socket.get()?.set_read_timeout(Some(CALLER_TIMEOUT))?;
        socket.get()?.set_write_timeout(Some(CALLER_TIMEOUT))?;
        let mut line = Vec::new();
        // Allow twice the wire's limit, because a broker adds fields to a call that it forwards.
        BufReader::new(socket.get()?.take(2 * wire::MAX_CALL as u64))
            .read_until(b'\n', &mut line)?;
        let reply = match serde_json::from_slice(&line) {
            Ok(
                call @ (Call::Stream { .. }
                | Call::Streams { .. }
                | Call::Cursor { .. }
                | Call::Checkpoint { .. }
                | Call::CheckProof { .. }
                | Call::IsPublic
                | Call::TokenHashes),
            ) => self.answer(call),
            Ok(call) => return Ok(Some(Waiting(socket, call))),
            Err(why) => Err(Error::invalid(format!(
                "the server does not understand the call: {why}"
            ))),
        };
        send(&socket, reply).map(|()| None)
    }

    pub fn serve(&self, Waiting(socket, call): Waiting) -> io::Result<()> {
        send(&socket, self.answer(call))
    }

    /// Waits until all that has been published so far is committed, or is held.
    pub fn drain(&self, timeout: Duration, mut pause: impl FnMut()) -> bool {
        let (after, deadline) = (self.clock.now().tick, Instant::now() + timeout);
        let Ok(office) = self.office() else {
            return true;
        };
        let mut desk = office.desk.lock();
        (0..desk.shards()).all(|it| {
            desk.ask(it, Ask::Nothing, after, deadline, &mut pause)
                .is_some()
        })
    }

    fn office(&self) -> Result<Office> {
        let error = || Error::new(ErrorCode::NoServer, "this server is not the active one");
        self.office.lock().clone().ok_or_else(error)
    }

    fn carry_out(&self, call: Call) -> Result<Reply> {
        match call {
            Call::Settings => Ok(Reply::Settings(self.settings.clone())),
            Call::Status => Err(Error::invalid("the status is read from the region")),
            Call::Lineage => Err(Error::invalid(
                "the lineage is read from the data directory",
            )),
            Call::List => self.clients(),
            Call::Holding => self.holding(),
            Call::Client {
                action,
                name,
                actor,
            } => self.client(action, name, actor),
            Call::Checkpoint {
                session, stream, ..
            } => {
                self.require_journal()?;
                Ok(Reply::Checkpoint(
                    self.registry.lock().standings.checkpoint(session, stream),
                ))
            }
            Call::Cursors { caller } => self.list_cursors(caller.as_ref()),
            Call::Cursor { name, of } => self.cursor(name, &of),
            Call::SetCursor {
                name,
                of,
                position,
                seen_in,
            } => self.set_cursor(name, &of, position, seen_in),
            Call::DeleteCursor { name, of } => self.delete_cursor(name, &of),
            Call::Tokens => Ok(self.tokens()),
            Call::TokenHashes => Ok(self.token_hashes()),
            Call::CheckProof { name, proof } => self.check_proof(&name, &proof),
            Call::CreateToken { name, user, admin } => self.create_token(name, user, admin),
            Call::RevokeToken { name } => self.revoke_token(name),
            Call::ResumeToken { name } => self.resume_token(name),
            Call::IsPublic => Ok(Reply::IsPublic(self.registry.lock().is_public())),
            Call::Stream { name, actor } => self.stream(name, actor).map(Reply::Streams),
            Call::Streams { from, count, actor } => {
                self.streams(from, count, actor).map(Reply::Streams)
            }
            Call::CreateStreams { names, private } => self.create_streams(&names, private),
            Call::Grant { stream, member } => {
                self.change_members(ChangeKind::Grant, stream, &member)
            }
            Call::Revoke { stream, member } => {
                self.change_members(ChangeKind::Revoke, stream, &member)
            }
            Call::Members { stream } => self.members(stream),
            Call::SuspendedMembers => self.suspended_members(),
            Call::Handover { member } => self.hand_over(&member),
        }
    }

    /// Changes the metadata, and returns once the change is durable.
    fn record(&self, memo: Memo) -> Result<Reply> {
        match self.clerk.has_journal() {
            true => {
                let bytes = postcard::to_allocvec(&memo).expect("a vector takes any value");
                self.clerk.submit(&[bytes], |crc| Request::Memo { crc })?;
            }
            // Without a journal nothing applies the log to the metadata, so apply the change here.
            false => self.registry.lock().note(memo),
        }
        self.announce_tokens();
        Ok(Reply::Done)
    }

    /// Records in the manifest that a revocation is durable. Until then, recovery would take damage
    /// to the revocation's entry for a torn tail, and so undo the revocation.
    fn vouch_for_revocation(&self) -> Result<Reply> {
        if let Some(catalog) = &self.catalog {
            catalog.vouch(false, self.clerk.region.seat().durable()).map_err(|error| {
                error.and_so(
                    "the revocation is in effect, but damage to the journal's end could undo it until the manifest is written",
                )
            })?;
        }
        Ok(Reply::Done)
    }

    fn require_journal(&self) -> Result<()> {
        let error =
            || embarcadero_protocol::admin::no_journal("it keeps no cursors or checkpoints");
        self.clerk.has_journal().then_some(()).ok_or_else(error)
    }
}

fn stopping() -> Error {
    Error::new(ErrorCode::NoServer, "the server is stopping")
}
