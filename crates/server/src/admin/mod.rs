//! Answers administrative calls on the data directory's socket.
//!
//! Calls that change something, or that take long, are queued and answered one at a time. The
//! lookups that publishers and readers make as they start bypass that queue.
//!
//! This file decides which calls the server answers in its current role, and dispatches each to
//! the child module for its subject.

mod cleaning;
mod clients;
mod confinement;
mod cursor_lag;
mod cursors;
mod groups;
mod handover;
mod kafka;
mod removal;
mod stream_settings;
mod streams;
mod tenant_quota;
mod tokens;
mod writer;

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::{Duration, Instant};

pub use cursor_lag::CursorLagCache;
pub use cursors::CursorLags;
use embarcadero_io::SharedMutex;
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, CursorMove, no_journal, not_a_cluster, read_only_follower,
};
use embarcadero_protocol::group::GroupInfo;
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Error, MetadataRecord, OutgoingLaneHeader, Result, wire};
use embarcadero_sequencer::SequencerLimits;
use embarcadero_shm::TokenDigestWriter;
use embarcadero_shm::committee::CommitteeSharedState;
use embarcadero_shm::fork::CloseOnFork;
use embarcadero_storage::journal::{CleaningStatus, JournalCatalog};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::admin_socket::too_many_calls;
use embarcadero_storage::local_log::cursor_saves::reply_to_each;
use embarcadero_storage::metadata::MetadataState;
pub use kafka::KafkaState;
pub use writer::AdminEntryAppender;

use crate::clock::ServerClock;
use crate::groups::GroupInbox;
use crate::pipeline::{PipelineQueryClients, ShardQueryKind};

/// How long a caller may take over each read or write, while others wait.
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a call waits for the answer of a shard or of the GOI writer.
const SEQUENCER_TIMEOUT: Duration = Duration::from_secs(5);

/// The most calls that wait for their turn. Further calls are refused.
pub const MAX_QUEUED_CALLS: usize = 256;

/// What only a cluster's member knows about itself.
pub trait ClusterView: Send + Sync {
    /// Adds the leader and the members to a status that has been read from the member's region.
    fn complete_status(&self, status: &mut Status);

    /// What a member has last said of its cleaner, unless the member is down.
    fn cleaning_status(&self, member: &str) -> Option<CleaningStatus>;

    /// A count that grows while the member's main loop runs.
    fn main_loop_steps(&self) -> u64;
}

/// Answers administrative calls, and holds the parts of a server that the calls need.
pub struct AdminService {
    /// The channels to the sequencer. `None` while this server is not the one that orders.
    pub pipeline: SharedMutex<Option<PipelineQueryClients>>,
    /// The index of the committee member that a `handover` call wants to become active.
    pub handover_target: SharedMutex<Option<usize>>,
    pub writer: AdminEntryAppender,
    pub metadata: SharedMutex<MetadataState>,
    /// `None` with the journal off.
    pub catalog: Option<Arc<JournalCatalog>>,
    pub cursor_lag_cache: CursorLagCache,
    pub log: LocalLog,
    pub group_inbox: GroupInbox,
    pub kafka: KafkaState,
    pub token_digest: SharedMutex<TokenDigestWriter>,
    pub clock: ServerClock,
    pub max_cursors: usize,
    pub limits: SequencerLimits,
    /// The server's settings, as TOML.
    pub settings: String,
    pub cluster: Option<Box<dyn ClusterView>>,
}

pub type ReplySender = Box<dyn FnOnce(Result<AdminReply>) + Send>;

/// A call that waits for its turn, with the function that sends its reply.
pub struct QueuedAdminCall {
    call: AdminCall,
    reply_to: ReplySender,
}

impl QueuedAdminCall {
    pub fn new(
        call: AdminCall,
        reply_to: impl FnOnce(Result<AdminReply>) + Send + 'static,
    ) -> Self {
        let reply_to = Box::new(reply_to);
        Self { call, reply_to }
    }

    /// Keeps `resource` until the reply has been sent.
    pub fn holding(self, resource: impl Send + 'static) -> Self {
        let reply_to = self.reply_to;
        Self::new(self.call, move |reply| {
            reply_to(reply);
            drop(resource);
        })
    }

    /// Tells the caller that the queue is full. A worker, or a reader that saves a cursor, then
    /// tries again.
    pub fn reject(self) {
        (self.reply_to)(overload_reply(&self.call));
    }
}

/// The reply to a call that the server has no room for.
pub fn overload_reply(call: &AdminCall) -> Result<AdminReply> {
    match call {
        AdminCall::SetCursor(_) | AdminCall::SetCursors { .. } | AdminCall::Work(_) => {
            Ok(AdminReply::Busy)
        }
        _ => Err(too_many_calls()),
    }
}

/// Decodes the line that a caller has sent on the admin socket.
pub fn decode_call(line: &[u8]) -> Result<AdminCall> {
    serde_json::from_slice(line)
        .map_err(|why| Error::invalid(format!("the server does not understand the call: {why}")))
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
        BufReader::new(socket.get()?.take(wire::MAX_INTERNAL_CALL as u64))
            .read_until(b'\n', &mut line)?;
        let reply = match decode_call(&line) {
            Ok(call) if Self::is_quick(&call) => self.answer(call),
            Ok(call) => {
                // A caller that has gone needs no answer.
                let reply_to = move |reply| drop(send_reply(&socket, reply));
                return Ok(Some(QueuedAdminCall::new(call, reply_to)));
            }
            Err(error) => Err(error),
        };
        send_reply(&socket, reply)?;
        Ok(None)
    }

    /// Gives a worker's call to the groups' coordinator, and puts any other call in `queue`.
    pub fn enqueue(&self, queued: QueuedAdminCall, queue: &SyncSender<QueuedAdminCall>) {
        if let AdminCall::Work(request) = queued.call {
            self.group_inbox.add_call(request, queued.reply_to);
        } else if let Err(TrySendError::Full(queued)) = queue.try_send(queued) {
            queued.reject();
        }
    }

    /// The groups that the metrics exporter shows.
    pub fn groups_for_metrics(&self, shows_public_names: bool) -> Result<Vec<GroupInfo>> {
        groups::for_metrics(self, shows_public_names)
    }

    /// True for the lookups, which bypass the queue.
    pub fn is_quick(call: &AdminCall) -> bool {
        matches!(
            call,
            AdminCall::Stream { .. }
                | AdminCall::Streams { .. }
                | AdminCall::Cursor { .. }
                | AdminCall::Checkpoint { .. }
                | AdminCall::CheckProof { .. }
                | AdminCall::IsPublic
                | AdminCall::TokenHashes
                | AdminCall::Kafka { is_quick: true, .. }
        )
    }

    /// Answers calls in turn. The cursor saves that follow each other share their wait for the
    /// disk, and so do the commits of Kafka's groups.
    pub fn serve(&self, queued: Vec<QueuedAdminCall>) {
        let mut moves = Vec::new();
        let mut movers = Vec::new();
        let mut commits = Vec::new();
        for QueuedAdminCall { call, reply_to } in queued {
            if let AdminCall::SetCursor(cursor_move) = call {
                moves.push(cursor_move);
                movers.push(reply_to);
            } else if let Some(commit) = kafka::as_commit(&call) {
                commits.push((commit, reply_to));
            } else {
                self.serve_moves(std::mem::take(&mut moves), std::mem::take(&mut movers));
                kafka::serve_commits(self, std::mem::take(&mut commits));
                reply_to(self.answer(call));
            }
        }
        self.serve_moves(moves, movers);
        kafka::serve_commits(self, commits);
    }

    fn serve_moves(&self, moves: Vec<CursorMove>, movers: Vec<ReplySender>) {
        if moves.is_empty() {
            return;
        }
        let replies = reply_to_each(self.answer(AdminCall::SetCursors { moves }), movers.len());
        for (reply_to, reply) in movers.into_iter().zip(replies) {
            reply_to(reply);
        }
    }

    /// Waits until everything published so far is committed or held. Returns false on a timeout.
    pub fn drain(&self, timeout: Duration, mut pause: impl FnMut()) -> bool {
        let after = self.clock.now().monotonic;
        let deadline = Instant::now() + timeout;
        let Ok(pipeline) = self.pipeline() else {
            return true;
        };
        let mut shards = pipeline.shards.lock();
        for shard in 0..shards.shards() {
            let reply = shards.query(shard, ShardQueryKind::Ping, after, deadline, &mut pause);
            if reply.is_none() {
                return false;
            }
        }
        true
    }

    /// The number of cursors and their largest lags, for the metrics exporter.
    pub fn cursor_lags(&self, shows_public_names: bool) -> Result<CursorLags> {
        cursors::lags(self, shows_public_names)
    }

    /// Publishes the digest of the tokens in the region, so that brokers notice a change.
    pub fn publish_token_digest(&self) {
        // In a cluster, the thread that applies the entries publishes the digest.
        if self.cluster.is_some() {
            return;
        }
        let mut writer = self.token_digest.lock();
        // After a takeover the metadata may be older than the digest that the previous active
        // member published. Publish nothing until the metadata has caught up.
        if let Some(synced) = self.writer.region.active_slot().synced() {
            let has_caught_up = self
                .pipeline()
                .is_ok_and(|pipeline| synced >= pipeline.inherited_through);
            if !has_caught_up {
                return;
            }
        }
        writer.publish(self.metadata.lock().tokens.digest());
    }

    /// Executes a call if this server's role allows that.
    pub fn answer(&self, call: AdminCall) -> Result<AdminReply> {
        if matches!(call, AdminCall::Settings) {
            return self.execute(call);
        }
        if let Some(committee) = self.writer.region.committee() {
            return self.answer_as_member(&committee, call);
        }
        if self.writer.region.policy().is_follower {
            return self.answer_as_follower(call);
        }
        self.execute(call)
    }

    fn answer_as_follower(&self, call: AdminCall) -> Result<AdminReply> {
        match call {
            AdminCall::Tokens | AdminCall::TokenHashes | AdminCall::IsPublic => self.execute(call),
            // On this error the caller looks the streams up in the journal.
            AdminCall::Stream { .. } | AdminCall::Streams { .. } => {
                Err(Error::unavailable("a follower has no sequencer"))
            }
            _ => Err(read_only_follower()),
        }
    }

    /// Only a committee's active member executes calls. On `NotActive` the caller tries another.
    fn answer_as_member(
        &self,
        committee: &CommitteeSharedState,
        call: AdminCall,
    ) -> Result<AdminReply> {
        let Ok(term) = self.pipeline().map(|pipeline| pipeline.term) else {
            return Ok(AdminReply::NotActive);
        };
        let is_active = || {
            committee
                .members
                .iter()
                .all(|member| member.claim() <= term)
        };
        if !is_active() {
            return Ok(AdminReply::NotActive);
        }
        let is_idempotent = call.is_idempotent();
        let is_handover = matches!(call, AdminCall::Handover { .. });
        let needs_metadata = !matches!(
            call,
            AdminCall::Stream { .. }
                | AdminCall::Streams { .. }
                | AdminCall::Members { .. }
                | AdminCall::SuspendedMembers
                | AdminCall::Clients
                | AdminCall::HoldingSessions
                | AdminCall::Handover { .. }
                | AdminCall::Kafka { is_quick: true, .. }
        );
        // Other members' journals may have made entries durable that this server has not applied.
        let durable = self.writer.region.active_slot().durable();
        let reply = self
            .writer
            .wait_until(|| !needs_metadata || self.writer.durable_and_applied() >= durable)
            .and_then(|()| self.execute(call));
        if is_handover && reply.is_ok() {
            return reply;
        }
        // If this member was deposed during the call, the reply may rest on stale state.
        let is_still_active = is_active() && (self.writer.is_running)();
        if !is_still_active && is_idempotent {
            return Ok(AdminReply::NotActive);
        }
        reply
    }

    fn execute(&self, call: AdminCall) -> Result<AdminReply> {
        if matches!(
            call,
            AdminCall::Clients | AdminCall::Client { .. } | AdminCall::Cursors { .. }
        ) {
            self.metadata.lock().drop_deleted_streams();
        }
        match call {
            AdminCall::Settings => Ok(AdminReply::Settings(self.settings.clone())),
            AdminCall::Status => Err(Error::invalid(
                "the admin socket does not serve the status: read it from the region",
            )),
            AdminCall::IncarnationHistory => Err(Error::invalid(
                "the admin socket does not serve the incarnation history: read it from the data \
                 directory",
            )),
            AdminCall::Clients => clients::list(self),
            AdminCall::HoldingSessions => clients::list_holding(self),
            AdminCall::Client {
                action,
                name,
                actor,
            } => clients::apply_action(self, action, name, actor),
            AdminCall::Checkpoint {
                session, stream, ..
            } => {
                self.require_journal()?;
                Ok(AdminReply::Checkpoint(
                    self.metadata.lock().clients.checkpoint(session, stream),
                ))
            }
            AdminCall::Cursors { caller } => cursors::list(self, caller.as_ref()),
            AdminCall::Cursor { name, of } => cursors::get(self, name, &of),
            AdminCall::SetCursor(_) => unreachable!("`serve` turns it into `SetCursors`"),
            AdminCall::SetCursors { moves } => cursors::set(self, moves),
            AdminCall::DeleteCursor { name, of } => cursors::delete(self, name, &of),
            AdminCall::Tokens => Ok(tokens::list(self)),
            AdminCall::TokenHashes => Ok(tokens::hashes(self)),
            AdminCall::CheckProof { name, proof } => tokens::check_proof(self, &name, &proof),
            AdminCall::CreateToken {
                name,
                user,
                admin,
                limits,
            } => tokens::create(self, name, user, admin, limits),
            AdminCall::RotateToken { name, grace_ms } => {
                tokens::rotate(self, name, Duration::from_millis(grace_ms))
            }
            AdminCall::RevokeToken { name } => tokens::revoke(self, name),
            AdminCall::ResumeToken { name } => tokens::resume(self, name),
            AdminCall::IsPublic => Ok(AdminReply::IsPublic(self.metadata.lock().is_public())),
            AdminCall::Stream { name, actor } => {
                streams::find(self, name, actor).map(AdminReply::Streams)
            }
            AdminCall::Streams {
                from,
                count,
                actor,
                erased_from,
                ..
            } => streams::page(self, from, count, actor, erased_from).map(AdminReply::Streams),
            AdminCall::CreateStreams {
                names,
                private,
                settings,
                tenant,
            } => streams::create(self, &names, private, settings, tenant.as_deref()),
            AdminCall::ConfigureStream { stream, settings } => {
                stream_settings::configure(self, stream, settings)
            }
            AdminCall::DeleteStreams { names } => removal::delete(self, names),
            AdminCall::TrimStream { stream, before } => removal::trim(self, stream, before),
            AdminCall::EraseRecords {
                stream,
                records,
                tenant,
            } => removal::erase(self, stream, records, tenant.as_deref()),
            AdminCall::Clean { entry } => cleaning::clean(self, entry),
            AdminCall::Grant {
                stream,
                member,
                read_only,
                tenant,
            } => streams::grant(self, stream, &member, read_only, tenant.as_deref()),
            AdminCall::Revoke { stream, member } => streams::revoke(self, stream, &member),
            AdminCall::CreateGroup {
                name,
                settings,
                tenant,
            } => groups::create(self, name, settings, tenant.as_deref()),
            AdminCall::Groups { name, prefix } => {
                groups::describe(self, name.as_deref(), &prefix).map(AdminReply::Groups)
            }
            AdminCall::DeleteGroup { name } => groups::delete(self, &name),
            AdminCall::Kafka { request, .. } => kafka::answer(self, &request),
            AdminCall::Work(_) => unreachable!("`enqueue` gives it to the coordinator"),
            AdminCall::Members { stream, read_only } => streams::members(self, stream, read_only),
            AdminCall::SuspendedMembers => streams::suspended_members(self),
            AdminCall::Handover { member } => handover::hand_over(self, &member),
            AdminCall::AddMember { .. }
            | AdminCall::RemoveMember { .. }
            | AdminCall::ReadBarrier
            | AdminCall::Relay { .. } => Err(not_a_cluster()),
        }
    }

    fn pipeline(&self) -> Result<PipelineQueryClients> {
        let error = || Error::unavailable("this server is not the active one");
        self.pipeline.lock().clone().ok_or_else(error)
    }

    /// Changes the metadata, and returns once the change is durable.
    fn write_metadata(&self, record: MetadataRecord) -> Result<AdminReply> {
        self.write_metadata_records(vec![record])
    }

    fn write_metadata_records(&self, records: Vec<MetadataRecord>) -> Result<AdminReply> {
        if self.writer.has_journal() {
            let encode = |it| postcard::to_allocvec(it).expect("writing to a vector cannot fail");
            let payloads: Vec<_> = records.iter().map(encode).collect();
            self.writer
                .submit(&payloads, |crc| OutgoingLaneHeader::Metadata { crc })?;
        } else {
            // Without a journal nothing applies the log to the metadata, so apply the change here.
            for record in records {
                self.metadata.lock().apply_record(record);
            }
        }
        self.publish_token_digest();
        Ok(AdminReply::Done)
    }

    /// Records in the manifest that a revocation or a removal is durable. Until then, recovery
    /// would take damage to its entry for a torn tail, and so undo the `change`.
    fn persist_durable_position(&self, change: &str) -> Result<AdminReply> {
        if let Some(catalog) = &self.catalog {
            let durable = self.writer.region.active_slot().durable();
            catalog.record_durable(false, durable).map_err(|error| {
                error.with_consequence(format_args!(
                    "the {change} is in effect, but damage to the journal's end could undo it \
                     until the manifest is written",
                ))
            })?;
        }
        Ok(AdminReply::Done)
    }

    fn require_journal(&self) -> Result<()> {
        if !self.writer.has_journal() {
            return Err(no_journal("it keeps no cursors or checkpoints"));
        }
        Ok(())
    }
}

fn stopping_error() -> Error {
    Error::unavailable("the server is stopping")
}
