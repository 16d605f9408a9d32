//! Authorizes the administrative calls that come over TCP, and forwards them to the server.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::{BlockingPool, BlockingTask, ThreadCache};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, ClientAdminAction, CursorCallerIdentity, CursorMove, unexpected_reply,
};
use embarcadero_protocol::group::{WorkAction, WorkReply, WorkRequest};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::local_log::cursor_saves::CursorSaveQueue;
use embarcadero_storage::local_log::{LocalLog, admin_socket};

use super::auth::{AccessRights, Principal, needs_admin, require_public, unauthenticated};
use super::budget::ResourceBudget;
use super::rate_limit::RateLimiter;
use super::restrictions::TokenRestrictions;
use super::tenant_calls;

/// The most calls that are queued or running in one pool. The limit on connections does not bound
/// them, since a caller may hang up long before its call runs.
const MAX_PENDING_CALLS: usize = 1024;
const MAX_WORKER_CALLS: usize = 4096;
/// A fetch that its token's rate would delay for longer gets no records, before its caller gives
/// up.
const MAX_FETCH_DELAY: Duration = Duration::from_secs(20);

/// A call that its connection may make.
pub struct AuthorizedCall {
    call: AdminCall,
    actor: String,
    rights: AccessRights,
    is_from_member: bool,
    restrictions: Option<Arc<TokenRestrictions>>,
}

impl AuthorizedCall {
    /// Decodes and authorizes a call.
    pub fn new(json: &[u8], principal: &Principal, rights: AccessRights) -> Result<Self> {
        let call = serde_json::from_slice(json).map_err(|why| {
            Error::invalid(format!("the broker does not understand the call: {why}"))
        })?;
        Self::authorize(call, principal, rights)
    }

    pub fn authorize(
        mut call: AdminCall,
        principal: &Principal,
        rights: AccessRights,
    ) -> Result<Self> {
        if !principal.is_member {
            call = authorize(call, principal, rights)?;
        }
        Ok(Self {
            call,
            actor: principal.actor.clone(),
            rights,
            is_from_member: principal.is_member,
            restrictions: principal.restrictions.clone(),
        })
    }

    /// Has the server answer the call, and leaves out what the caller must not see. This blocks.
    pub fn answer(self, log: &LocalLog) -> Result<AdminReply> {
        let Self {
            call,
            actor,
            rights,
            is_from_member,
            restrictions,
        } = self;
        let restrictions = restrictions.as_deref();
        if is_from_member {
            log.call_own_server(&call, admin_socket::ADMIN_TIMEOUT)
        } else if let Some(limiter) = restrictions.and_then(|it| it.read_rate.as_ref())
            && let AdminCall::Work(WorkRequest {
                action: WorkAction::Fetch { .. },
                ..
            }) = call
        {
            fetch_at_rate(&call, limiter, log)
        } else if let Some(tenant) = restrictions.and_then(|it| it.tenant.as_ref()) {
            tenant_calls::answer(call, &actor, tenant, log, |call| answer(call, &actor, log))
        } else if rights == AccessRights::AdministerPublic {
            answer_publicly(call, &actor, log)
        } else {
            answer(call, &actor, log)
        }
    }

    /// True for the one call that a cluster's member answers even without a leader.
    pub fn is_status(json: &[u8]) -> bool {
        matches!(serde_json::from_slice(json), Ok(AdminCall::Status))
    }

    /// True if the call joins the queue of cursor saves, which has room for any number.
    pub fn is_cursor_save(&self) -> bool {
        matches!(self.call, AdminCall::SetCursor(_)) && !self.is_from_member
    }
}

/// Forwards administrative calls to the server. Each class of call has its own threads, so that
/// readers can start and a status can be read while other calls are stuck.
pub struct AdminProxy {
    general_pool: BlockingPool,
    lookup_pool: BlockingPool,
    status_pool: BlockingPool,
    /// For calls that another member has relayed. The other pools' threads may all be waiting for
    /// that same member. In a cluster, this pool runs the read barriers.
    pub member_pool: BlockingPool,
    save_pool: BlockingPool,
    /// A worker's call may wait for records, so each has a thread of its own.
    worker_threads: ThreadCache,
    worker_calls: ResourceBudget,
    saves: CursorSaveQueue,
}

impl AdminProxy {
    /// `start_pool` takes a name and a number of threads.
    pub fn new(start_pool: impl Fn(&'static str, usize) -> Result<BlockingPool>) -> Result<Self> {
        Ok(Self {
            general_pool: start_pool("emb-calls", 2)?,
            lookup_pool: start_pool("emb-lookups", 2)?,
            status_pool: start_pool("emb-status", 2)?,
            member_pool: start_pool("emb-relay", 2)?,
            save_pool: start_pool("emb-saves", 1)?,
            worker_threads: ThreadCache::new("emb-work"),
            worker_calls: ResourceBudget::new(MAX_WORKER_CALLS),
            saves: CursorSaveQueue::default(),
        })
    }

    fn pool_for(&self, call: &AuthorizedCall) -> &BlockingPool {
        match call.call {
            _ if call.is_from_member => &self.member_pool,
            AdminCall::SetCursor(_) => &self.save_pool,
            AdminCall::Status | AdminCall::IncarnationHistory => &self.status_pool,
            AdminCall::Stream { .. } | AdminCall::Cursor { .. } | AdminCall::CheckProof { .. } => {
                &self.lookup_pool
            }
            _ => &self.general_pool,
        }
    }

    /// False if the call must wait in its connection.
    pub fn has_room_for(&self, call: &AuthorizedCall) -> bool {
        let has_room = match call.call {
            AdminCall::Work(_) => self.worker_calls.has_room(1),
            _ => self.pool_for(call).pending_jobs() < MAX_PENDING_CALLS,
        };
        has_room
            && self
                .tenant_budget(call)
                .is_none_or(|budget| budget.has_room(1))
    }

    /// The budget that counts a tenant's calls of this kind.
    fn tenant_budget(&self, call: &AuthorizedCall) -> Option<ResourceBudget> {
        let tenant = call.restrictions.as_ref()?.tenant.as_ref()?;
        match call.call {
            AdminCall::Work(_) => Some(
                tenant
                    .worker_calls
                    .share(self.worker_calls.capacity(), self.worker_calls.used()),
            ),
            AdminCall::SetCursor(_) => None,
            _ => Some(tenant.other_calls.clone()),
        }
    }

    /// Begins to forward a call.
    pub fn forward(
        &self,
        call: AuthorizedCall,
        log: &LocalLog,
    ) -> BlockingTask<Result<AdminReply>> {
        let own_thread = match call.call {
            AdminCall::Work(_) => self.worker_threads.take().ok(),
            _ => None,
        };
        let permit = own_thread
            .as_ref()
            .and_then(|_| self.worker_calls.try_acquire(1));
        let tenant_permit = self
            .tenant_budget(&call)
            .and_then(|budget| budget.try_acquire(1));
        let pool = self.pool_for(&call);
        if !call.is_from_member
            && let AdminCall::SetCursor(cursor_move) = call.call
        {
            return self.saves.save(cursor_move, log, pool);
        }
        let log = log.clone();
        let job = move || {
            let _permits = (permit, tenant_permit);
            call.answer(&log)
        };
        match own_thread {
            Some(thread) => thread.run(job),
            None => pool.run(job),
        }
    }
}

/// Answers a worker's fetch once its token's rate allows. The waiting comes first, so that it takes
/// nothing of a lease's time.
fn fetch_at_rate(call: &AdminCall, limiter: &RateLimiter, log: &LocalLog) -> Result<AdminReply> {
    let now = log.clock.now();
    let wait = limiter.reserve(0, now).start.since(now);
    std::thread::sleep(wait.min(MAX_FETCH_DELAY));
    if wait > MAX_FETCH_DELAY {
        return Ok(AdminReply::Work(WorkReply::default()));
    }
    let reply = log.call(call)?;
    if let AdminReply::Work(work) = &reply {
        limiter.reserve(work.jobs.decoded_len(), log.clock.now());
    }
    Ok(reply)
}

/// The error for a call that cannot wait for room, because its caller has hung up.
pub fn too_many_calls() -> Error {
    let why = format!("{MAX_PENDING_CALLS} calls wait at the broker already");
    Error::new(ErrorCode::TableFull, why)
}

/// The JSON of a `Reply` or a `Response` frame.
pub fn encode_reply(reply: Result<AdminReply>) -> Vec<u8> {
    serde_json::to_vec(&reply.unwrap_or_else(AdminReply::Error)).expect("a reply is plain data")
}

fn show_client_call(name: String, actor: &str) -> AdminCall {
    AdminCall::Client {
        action: ClientAdminAction::Show,
        name,
        actor: Some(actor.into()),
    }
}

/// Replaces whatever a call claims about its caller with the identity that the connection proved.
fn set_caller(call: &mut AdminCall, principal: &Principal, rights: AccessRights) {
    let is_admin = rights == AccessRights::Administer;
    let caller = CursorCallerIdentity {
        actor: principal.actor.clone(),
        has_token: principal.has_token(),
        is_admin,
        is_tenant: principal.tenant().is_some(),
    };
    let actor = match call {
        AdminCall::Stream { actor, .. } => actor,
        AdminCall::Streams { actor, .. } if !is_admin => actor,
        AdminCall::Cursor { of, .. }
        | AdminCall::SetCursor(CursorMove { of, .. })
        | AdminCall::DeleteCursor { of, .. } => {
            of.caller = Some(caller);
            &mut of.actor
        }
        AdminCall::Work(request) => {
            request.actor = caller.actor;
            return;
        }
        AdminCall::Cursors { caller: claimed } => {
            *claimed = Some(caller);
            return;
        }
        _ => return,
    };
    // A call with no actor bypasses the streams' membership, so only an administrator may make one.
    if actor.is_some() || !is_admin {
        *actor = Some(principal.actor.clone());
    }
}

/// True if the call changes nothing but the caller's own cursors.
fn only_reads(call: &AdminCall) -> bool {
    matches!(
        call,
        AdminCall::Status
            | AdminCall::IncarnationHistory
            | AdminCall::CheckProof { .. }
            | AdminCall::Checkpoint { .. }
            | AdminCall::Stream { .. }
            | AdminCall::Streams { .. }
            | AdminCall::Members { .. }
            | AdminCall::Groups { .. }
            | AdminCall::Clients
            | AdminCall::Client {
                action: ClientAdminAction::Show,
                ..
            }
            | AdminCall::Cursor { .. }
            | AdminCall::Cursors { .. }
            | AdminCall::SetCursor(_)
            | AdminCall::DeleteCursor { .. }
    )
}

/// Returns the call as it is to be forwarded, or fails if the caller may not make it.
fn authorize(
    mut call: AdminCall,
    principal: &Principal,
    rights: AccessRights,
) -> Result<AdminCall> {
    set_caller(&mut call, principal, rights);
    if !only_reads(&call) {
        principal.require_write_access("make this call")?;
    }
    if let Some(tenant) = principal.tenant()
        && tenant_calls::authorize(&mut call, &principal.actor, tenant)?
    {
        return Ok(call);
    }
    let administers_public = rights == AccessRights::AdministerPublic;
    let is_allowed = match &call {
        AdminCall::TokenHashes => {
            return Err(unauthenticated(
                "the tokens' hashes can be read only on the server's host",
            ));
        }
        AdminCall::Relay { .. } | AdminCall::Kafka { .. } => {
            return Err(Error::invalid("a broker does not forward this call"));
        }
        _ if rights == AccessRights::Administer => true,
        AdminCall::Cursor { of, .. }
        | AdminCall::SetCursor(CursorMove { of, .. })
        | AdminCall::DeleteCursor { of, .. }
            if of
                .owner
                .as_ref()
                .is_some_and(|owner| *owner != principal.actor) =>
        {
            return Err(needs_admin("another actor's cursor"));
        }
        // Publishers, readers and the members of a delegation group need these calls.
        AdminCall::Status
        | AdminCall::Work(_)
        | AdminCall::CheckProof { .. }
        | AdminCall::IncarnationHistory
        | AdminCall::Checkpoint {
            client: Some(_), ..
        }
        | AdminCall::Stream { .. }
        | AdminCall::Cursor { .. }
        | AdminCall::SetCursor(CursorMove {
            seen_in: Some(_), ..
        }) => true,
        AdminCall::Cursors { .. } | AdminCall::SetCursor(_) | AdminCall::DeleteCursor { .. } => {
            principal.has_token() || administers_public
        }
        AdminCall::Client {
            action: ClientAdminAction::Show,
            name,
            actor,
        } if !administers_public
            && actor.as_ref().is_none_or(|actor| *actor == principal.actor) =>
        {
            return Ok(show_client_call(name.clone(), &principal.actor));
        }
        // `answer_publicly` hides private streams and their clients from these calls.
        AdminCall::Streams { .. }
        | AdminCall::CreateStreams { private: false, .. }
        | AdminCall::ConfigureStream { .. }
        | AdminCall::DeleteStreams { .. }
        | AdminCall::TrimStream { .. }
        | AdminCall::EraseRecords { .. }
        | AdminCall::Clean { .. }
        | AdminCall::CreateGroup { .. }
        | AdminCall::Groups { .. }
        | AdminCall::DeleteGroup { .. }
        | AdminCall::Client { .. }
        | AdminCall::Clients
        | AdminCall::HoldingSessions
        | AdminCall::Settings
        | AdminCall::AddMember { .. }
        | AdminCall::RemoveMember { .. }
        | AdminCall::Handover { .. } => administers_public,
        _ => false,
    };
    if is_allowed {
        Ok(call)
    } else {
        Err(needs_admin("this call"))
    }
}

/// Answers a call from a connection with [`AccessRights::AdministerPublic`].
fn answer_publicly(mut call: AdminCall, actor: &str, log: &LocalLog) -> Result<AdminReply> {
    // Another actor's client may be a token's, or may write to a private stream.
    if let AdminCall::Client {
        actor: client_actor,
        ..
    } = &mut call
        && client_actor.as_deref() != Some(actor)
        && let Err(refusal) = require_public(log, "another actor's client")
    {
        if client_actor.is_some() || refusal.code() != ErrorCode::Unauthenticated {
            return Err(refusal);
        }
        *client_actor = Some(actor.into());
    }
    let changed_streams = match &call {
        AdminCall::DeleteStreams { names } => &names[..],
        AdminCall::ConfigureStream { stream, .. }
        | AdminCall::TrimStream { stream, .. }
        | AdminCall::EraseRecords { stream, .. } => std::slice::from_ref(stream),
        _ => &[],
    };
    for name in changed_streams {
        let lookup = AdminCall::Stream {
            name: name.clone(),
            actor: None,
        };
        if !matches!(log.call(&lookup)?, AdminReply::Streams(found) if !found.streams[0].private) {
            return Err(needs_admin("changing a private stream"));
        }
    }
    if let AdminCall::CreateStreams { names, .. } = &call {
        refuse_names_of_tenants(names, log)?;
    }
    if let AdminCall::CreateGroup { .. }
    | AdminCall::Groups { .. }
    | AdminCall::DeleteGroup { .. } = call
    {
        require_public(log, "managing groups")?;
    }
    // A new member gets a copy of the whole log.
    if let AdminCall::AddMember { .. } | AdminCall::RemoveMember { .. } = call {
        require_public(log, "changing the cluster's members")?;
    }
    let page_size = call.page_size();
    let lists_clients = matches!(call, AdminCall::Clients | AdminCall::HoldingSessions);
    let mut reply = answer(call, actor, log)?;
    match &mut reply {
        AdminReply::Streams(listing) if let Some(page_size) = page_size => {
            listing.hide_rows(page_size, |row| row.private);
        }
        AdminReply::Clients(_) if lists_clients => {
            require_public(log, "listing the log's clients")?
        }
        _ => {}
    }
    Ok(reply)
}

/// A public stream within a tenant's prefix would take the name, and a part of the tenant's share.
fn refuse_names_of_tenants(names: &[String], log: &LocalLog) -> Result<()> {
    let AdminReply::Tokens(tokens) = log.call(&AdminCall::Tokens)? else {
        return Err(unexpected_reply());
    };
    let mut prefixes = tokens
        .iter()
        .filter_map(|token| token.limits.prefix.as_ref());
    if prefixes.any(|prefix| names.iter().any(|name| name.starts_with(prefix))) {
        return Err(needs_admin("creating a stream within a tenant's prefix"));
    }
    Ok(())
}

/// Answers an authorized call. The incarnation history comes from the data directory, and a
/// checkpoint by client name takes two calls to the server.
fn answer(call: AdminCall, actor: &str, log: &LocalLog) -> Result<AdminReply> {
    if let AdminCall::IncarnationHistory = call {
        let history = RegionLocatorFile::read(&*log.disk)?.map(|region_file| region_file.history);
        return Ok(AdminReply::IncarnationHistory(history.unwrap_or_default()));
    }
    let AdminCall::Checkpoint {
        client: Some(name),
        stream,
        ..
    } = call
    else {
        return log.call(&call);
    };
    match log.call(&show_client_call(name, actor))? {
        AdminReply::Clients(clients) if clients.len() == 1 => log.call(&AdminCall::Checkpoint {
            session: clients[0].session,
            stream,
            client: None,
        }),
        _ => Err(unexpected_reply()),
    }
}
