//! Administrative calls from the network: who may make which, and passing them on to the server.

use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, ClientAction, CursorCaller, StreamListing, unexpected_reply,
};
use embarcadero_protocol::{Error, ErrorCode, Result, StreamRow};
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::local_log::{LocalLog, admin_socket};

use super::budget::ResourceBudget;
use super::gate::{Pass, Rights, needs_admin, require_public, unauthenticated};

/// The most calls that wait for one helper. A caller may hang up long before its turn.
const QUEUE: usize = 1024;

pub struct Switchboard {
    to_server: (BlockingPool, ResourceBudget),
    /// Readers start, and a status is wanted most, while the other calls are stuck.
    for_lookups: (BlockingPool, ResourceBudget),
    for_status: (BlockingPool, ResourceBudget),
    for_members: (BlockingPool, ResourceBudget),
}

impl Switchboard {
    pub fn new(helper: impl Fn(&'static str) -> Result<BlockingPool>) -> Result<Self> {
        let line = |name| helper(name).map(|helper| (helper, ResourceBudget::new(QUEUE)));
        Ok(Self {
            to_server: line("emb-calls")?,
            for_lookups: line("emb-lookups")?,
            for_status: line("emb-status")?,
            for_members: line("emb-relay")?,
        })
    }

    pub fn put_through(
        &self,
        json: &[u8],
        pass: &Pass,
        rights: Rights,
        log: &LocalLog,
    ) -> Result<BlockingTask<Result<AdminReply>>> {
        let call = serde_json::from_slice(json).map_err(|why| {
            Error::invalid(format!("the broker does not understand the call: {why}"))
        })?;
        let call = if pass.is_member {
            call
        } else {
            authorize(call, pass, rights)?
        };
        let (helper, queue) = match call {
            // The other helpers may all be waiting for the member that has passed this on.
            _ if pass.is_member => &self.for_members,
            AdminCall::Status | AdminCall::Lineage => &self.for_status,
            AdminCall::Stream { .. } | AdminCall::Cursor { .. } | AdminCall::CheckProof { .. } => {
                &self.for_lookups
            }
            _ => &self.to_server,
        };
        let place = queue.try_acquire(1).ok_or_else(|| {
            Error::new(
                ErrorCode::TableFull,
                format!("{QUEUE} calls wait at the broker already"),
            )
        })?;
        let actor = pass.actor.clone();
        let is_member = pass.is_member;
        let log = log.clone();
        Ok(helper.run(move || {
            let _place = place;
            if is_member {
                log.call_own_server(&call, admin_socket::ADMIN_TIMEOUT)
            } else if rights == Rights::AdministerPublic {
                answer_publicly(call, &actor, &log)
            } else {
                answer(call, &actor, &log)
            }
        }))
    }
}

fn own_client(name: String, actor: &str) -> AdminCall {
    AdminCall::Client {
        action: ClientAction::Show,
        name,
        actor: Some(actor.into()),
    }
}

/// Replaces whatever a call says of its caller with what the connection has proved.
fn identify(call: &mut AdminCall, pass: &Pass, rights: Rights) {
    let is_admin = rights == Rights::Administer;
    let caller = CursorCaller {
        actor: pass.actor.clone(),
        has_token: pass.has_token(),
        is_admin,
    };
    let actor = match call {
        AdminCall::Stream { actor, .. } => actor,
        AdminCall::Streams { actor, .. } if !is_admin => actor,
        AdminCall::Cursor { of, .. }
        | AdminCall::SetCursor { of, .. }
        | AdminCall::DeleteCursor { of, .. } => {
            of.caller = Some(caller);
            &mut of.actor
        }
        AdminCall::Cursors { caller: claimed } => {
            *claimed = Some(caller);
            return;
        }
        _ => return,
    };
    // Only an administrator can make a call that is for nobody, and so passes over membership.
    if actor.is_some() || !is_admin {
        *actor = Some(pass.actor.clone());
    }
}

fn authorize(mut call: AdminCall, pass: &Pass, rights: Rights) -> Result<AdminCall> {
    identify(&mut call, pass, rights);
    let administers_public = rights == Rights::AdministerPublic;
    let is_allowed = match &call {
        AdminCall::TokenHashes => {
            return Err(unauthenticated("tokens' hashes stay on the server's host"));
        }
        _ if rights == Rights::Administer => true,
        AdminCall::Cursor { of, .. }
        | AdminCall::SetCursor { of, .. }
        | AdminCall::DeleteCursor { of, .. }
            if of.owner.as_ref().is_some_and(|owner| *owner != pass.actor) =>
        {
            return Err(needs_admin("another actor's cursor"));
        }
        // What publishers, readers and the members of a delegation group need for themselves.
        AdminCall::Status
        | AdminCall::CheckProof { .. }
        | AdminCall::Lineage
        | AdminCall::Checkpoint {
            client: Some(_), ..
        }
        | AdminCall::Stream { .. }
        | AdminCall::Cursor { .. }
        | AdminCall::SetCursor {
            seen_in: Some(_), ..
        } => true,
        AdminCall::Cursors { .. }
        | AdminCall::SetCursor { .. }
        | AdminCall::DeleteCursor { .. } => pass.has_token() || administers_public,
        AdminCall::Client {
            action: ClientAction::Show,
            name,
            actor,
        } if !administers_public && actor.as_ref().is_none_or(|it| *it == pass.actor) => {
            return Ok(own_client(name.clone(), &pass.actor));
        }
        // `answer_publicly` keeps these from what is private.
        AdminCall::Streams { .. }
        | AdminCall::CreateStreams { private: false, .. }
        | AdminCall::Client { .. }
        | AdminCall::List
        | AdminCall::Holding
        | AdminCall::Settings
        | AdminCall::Handover { .. } => administers_public,
        _ => false,
    };
    if is_allowed {
        Ok(call)
    } else {
        Err(needs_admin("this call"))
    }
}

/// Answers an anonymous connection that administers what is public.
fn answer_publicly(mut call: AdminCall, actor: &str, log: &LocalLog) -> Result<AdminReply> {
    // Another actor's client may be a token's, or may write to a private stream.
    if let AdminCall::Client { actor: whose, .. } = &mut call
        && whose.as_deref() != Some(actor)
        && let Err(refusal) = require_public(log, "another actor's client")
    {
        if whose.is_some() || refusal.code() != ErrorCode::Unauthenticated {
            return Err(refusal);
        }
        *whose = Some(actor.into());
    }
    let page_size = match call {
        AdminCall::Streams { count, .. } => Some(count.min(StreamListing::PAGE_ROWS) as usize),
        _ => None,
    };
    let lists_clients = matches!(call, AdminCall::List | AdminCall::Holding);
    let mut reply = answer(call, actor, log)?;
    match &mut reply {
        AdminReply::Streams(listing) if let Some(page_size) = page_size => {
            // Clients count a full page's rows to find the next page, so there a hidden stream
            // leaves an empty row. The last page needs none.
            if listing.streams.len() < page_size {
                listing.streams.retain(|row| !row.private);
            }
            for row in listing.streams.iter_mut().filter(|row| row.private) {
                *row = StreamRow {
                    id: row.id,
                    private: true,
                    ..StreamRow::default()
                };
            }
        }
        AdminReply::Clients(_) if lists_clients => require_public(log, "listing its clients")?,
        _ => {}
    }
    Ok(reply)
}

fn answer(call: AdminCall, actor: &str, log: &LocalLog) -> Result<AdminReply> {
    if let AdminCall::Lineage = call {
        let lineage = RegionFile::read(&*log.disk)?.map(|locator| locator.history);
        return Ok(AdminReply::Lineage(lineage.unwrap_or_default()));
    }
    let AdminCall::Checkpoint {
        client: Some(name),
        stream,
        ..
    } = call
    else {
        return log.call(&call);
    };
    match log.call(&own_client(name, actor))? {
        AdminReply::Clients(found) if found.len() == 1 => log.call(&AdminCall::Checkpoint {
            session: found[0].session,
            stream,
            client: None,
        }),
        _ => Err(unexpected_reply()),
    }
}
