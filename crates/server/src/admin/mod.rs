//! Answers administrative calls on the data directory's socket.
//!
//! Calls that change something, or that take long, are queued and answered one at a time. The
//! lookups that publishers and readers make as they start bypass that queue.

mod clients;
mod cursors;
mod lag;
mod roles;
mod streams;
mod tokens;
mod writer;

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::admin::{AdminCall, AdminReply, check_name};
use embarcadero_protocol::{
    Error, ErrorCode, LaneRequest, MetadataRecord, Result, StreamChangeKind, wire,
};
use embarcadero_shm::TokenDigestWriter;
use embarcadero_shm::fork::CloseOnFork;
use embarcadero_storage::journal::SegmentCatalog;

use crate::clock::ServerClock;
use crate::persistence::MetadataState;
use crate::pipeline::{PipelineQueryClients, ShardQueryKind};

pub use lag::CursorBacklogCache;
pub use writer::AdminWriter;

/// How long a caller may take over each read or write, while others wait.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);
const SEQUENCER_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers administrative calls, and holds the parts of a server that the calls need.
pub struct AdminService {
    /// The channels to the sequencer. `None` while this server is not the one that orders.
    pub office: SharedMutex<Option<PipelineQueryClients>>,
    /// The index of the committee member that a `handover` call wants to become active.
    pub handover_target: SharedMutex<Option<usize>>,
    pub writer: AdminWriter,
    pub metadata: SharedMutex<MetadataState>,
    /// `None` with the journal off.
    pub catalog: Option<Arc<SegmentCatalog>>,
    pub backlogs: CursorBacklogCache,
    pub token_mark: SharedMutex<TokenDigestWriter>,
    pub clock: ServerClock,
    pub settings: String,
}

/// A call that waits for its turn, with the socket on which to reply.
pub struct QueuedAdminCall(CloseOnFork<UnixStream>, AdminCall);

impl QueuedAdminCall {
    pub fn reject(self) -> io::Result<()> {
        let error = Error::new(
            ErrorCode::TableFull,
            "too many calls wait at the server already",
        );
        send_reply(
            &self.0,
            Err(error.with_help("see whether the disk is full or slow, and try again")),
        )
    }
}

fn send_reply(socket: &CloseOnFork<UnixStream>, reply: Result<AdminReply>) -> io::Result<()> {
    let mut out = BufWriter::new(socket.get()?);
    serde_json::to_writer(&mut out, &reply.unwrap_or_else(AdminReply::Error))?;
    out.flush()
}

impl AdminService {
    /// Reads a call, and answers it unless it must wait for its turn.
    pub fn receive(&self, socket: CloseOnFork<UnixStream>) -> io::Result<Option<QueuedAdminCall>> {
        socket.get()?.set_read_timeout(Some(CALLER_TIMEOUT))?;
        socket.get()?.set_write_timeout(Some(CALLER_TIMEOUT))?;
        let mut line = Vec::new();
        // Allow twice the wire's limit, because a broker adds fields to a call that it forwards.
        BufReader::new(socket.get()?.take(2 * wire::MAX_CALL_FRAME as u64))
            .read_until(b'\n', &mut line)?;
        let reply = match serde_json::from_slice(&line) {
            Ok(
                call @ (AdminCall::Stream { .. }
                | AdminCall::Streams { .. }
                | AdminCall::Cursor { .. }
                | AdminCall::Checkpoint { .. }
                | AdminCall::CheckProof { .. }
                | AdminCall::IsPublic
                | AdminCall::TokenHashes),
            ) => self.answer(call),
            Ok(call) => return Ok(Some(QueuedAdminCall(socket, call))),
            Err(why) => Err(Error::invalid(format!(
                "the server does not understand the call: {why}"
            ))),
        };
        send_reply(&socket, reply).map(|()| None)
    }

    pub fn serve(&self, QueuedAdminCall(socket, call): QueuedAdminCall) -> io::Result<()> {
        send_reply(&socket, self.answer(call))
    }

    /// Waits until all that has been published so far is committed, or is held.
    pub fn drain(&self, timeout: Duration, mut pause: impl FnMut()) -> bool {
        let after = self.clock.now().monotonic;
        let deadline = Instant::now() + timeout;
        let Ok(office) = self.office() else {
            return true;
        };
        let mut desk = office.shards.lock();
        (0..desk.shards()).all(|it| {
            desk.query(it, ShardQueryKind::Ping, after, deadline, &mut pause)
                .is_some()
        })
    }

    fn office(&self) -> Result<PipelineQueryClients> {
        let error = || Error::new(ErrorCode::NoServer, "this server is not the active one");
        self.office.lock().clone().ok_or_else(error)
    }

    fn execute(&self, call: AdminCall) -> Result<AdminReply> {
        match call {
            AdminCall::Settings => Ok(AdminReply::Settings(self.settings.clone())),
            AdminCall::Status => Err(Error::invalid("the status is read from the region")),
            AdminCall::Lineage => Err(Error::invalid(
                "the lineage is read from the data directory",
            )),
            AdminCall::List => self.clients(),
            AdminCall::Holding => self.holding(),
            AdminCall::Client {
                action,
                name,
                actor,
            } => self.client(action, name, actor),
            AdminCall::Checkpoint {
                session, stream, ..
            } => {
                self.require_journal()?;
                Ok(AdminReply::Checkpoint(
                    self.metadata.lock().clients.checkpoint(session, stream),
                ))
            }
            AdminCall::Cursors { caller } => self.list_cursors(caller.as_ref()),
            AdminCall::Cursor { name, of } => self.cursor(name, &of),
            AdminCall::SetCursor {
                name,
                of,
                position,
                seen_in,
            } => self.set_cursor(name, &of, position, seen_in),
            AdminCall::DeleteCursor { name, of } => self.delete_cursor(name, &of),
            AdminCall::Tokens => Ok(self.tokens()),
            AdminCall::TokenHashes => Ok(self.token_hashes()),
            AdminCall::CheckProof { name, proof } => self.check_proof(&name, &proof),
            AdminCall::CreateToken { name, user, admin } => self.create_token(name, user, admin),
            AdminCall::RevokeToken { name } => self.revoke_token(name),
            AdminCall::ResumeToken { name } => self.resume_token(name),
            AdminCall::IsPublic => Ok(AdminReply::IsPublic(self.metadata.lock().is_public())),
            AdminCall::Stream { name, actor } => self.stream(name, actor).map(AdminReply::Streams),
            AdminCall::Streams { from, count, actor } => {
                self.streams(from, count, actor).map(AdminReply::Streams)
            }
            AdminCall::CreateStreams { names, private } => self.create_streams(&names, private),
            AdminCall::Grant { stream, member } => {
                self.change_members(StreamChangeKind::Grant, stream, &member)
            }
            AdminCall::Revoke { stream, member } => {
                self.change_members(StreamChangeKind::Revoke, stream, &member)
            }
            AdminCall::Members { stream } => self.members(stream),
            AdminCall::SuspendedMembers => self.suspended_members(),
            AdminCall::Handover { member } => self.hand_over(&member),
        }
    }

    /// Changes the metadata, and returns once the change is durable.
    fn write_metadata(&self, memo: MetadataRecord) -> Result<AdminReply> {
        if self.writer.has_journal() {
            let bytes = postcard::to_allocvec(&memo).expect("a vector takes any value");
            self.writer
                .submit(&[bytes], |crc| LaneRequest::Metadata { crc })?;
        } else {
            self.metadata.lock().apply_record(memo)
        }
        self.publish_token_digest();
        Ok(AdminReply::Done)
    }

    /// Records in the manifest that a revocation is durable. Until then, recovery would take damage
    /// to the revocation's entry for a torn tail, and so undo the revocation.
    fn persist_revocation(&self) -> Result<AdminReply> {
        if let Some(catalog) = &self.catalog {
            catalog.record_durable(false, self.writer.region.active_slot().durable()).map_err(|error| {
                error.with_consequence(
                    "the revocation is in effect, but damage to the journal's end could undo it until the manifest is written",
                )
            })?;
        }
        Ok(AdminReply::Done)
    }

    fn require_journal(&self) -> Result<()> {
        let error =
            || embarcadero_protocol::admin::no_journal("it keeps no cursors or checkpoints");
        self.writer.has_journal().then_some(()).ok_or_else(error)
    }
}

fn stopping_error() -> Error {
    Error::new(ErrorCode::NoServer, "the server is stopping")
}
