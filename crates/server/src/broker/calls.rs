//! Administrative calls from the network: who may make which, and passing them on to the server.

use embarcadero_io::{Helper, Task};
use embarcadero_protocol::admin::{Action, Call, CursorCaller, Listing, Reply, unexpected_reply};
use embarcadero_protocol::{Error, ErrorCode, Result, StreamRow};
use embarcadero_storage::history::locator::Locator;
use embarcadero_storage::local::{Local, admin_socket};

use super::budget::Budget;
use super::gate::{Pass, Rights, needs_admin, require_public, unauthenticated};

/// The most calls that wait for one helper. A caller may hang up long before its turn.
const QUEUE: usize = 1024;

pub struct Switchboard {
    to_server: (Helper, Budget),
    /// Readers start, and a status is wanted most, while the other calls are stuck.
    for_lookups: (Helper, Budget),
    for_status: (Helper, Budget),
    for_members: (Helper, Budget),
}

impl Switchboard {
    pub fn new(helper: impl Fn(&'static str) -> Result<Helper>) -> Result<Self> {
        let line = |name| helper(name).map(|helper| (helper, Budget::new(QUEUE)));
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
        log: &Local,
    ) -> Result<Task<Result<Reply>>> {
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
            Call::Status | Call::Lineage => &self.for_status,
            Call::Stream { .. } | Call::Cursor { .. } | Call::CheckProof { .. } => {
                &self.for_lookups
            }
            _ => &self.to_server,
        };
        let place = queue.take(1).ok_or_else(|| {
            Error::new(
                ErrorCode::TableFull,
                format!("{QUEUE} calls wait at the broker already"),
            )
        })?;
        let (actor, is_member, log) = (pass.actor.clone(), pass.is_member, log.clone());
        Ok(helper.run(move || {
            let _place = place;
            if is_member {
                log.ask_here(&call, admin_socket::TIMEOUT)
            } else if rights == Rights::AdministerPublic {
                answer_publicly(call, &actor, &log)
            } else {
                answer(call, &actor, &log)
            }
        }))
    }
}

fn own_client(name: String, actor: &str) -> Call {
    Call::Client {
        action: Action::Show,
        name,
        actor: Some(actor.into()),
    }
}

/// Replaces whatever a call says of its caller with what the connection has proved.
fn identify(call: &mut Call, pass: &Pass, rights: Rights) {
    let is_admin = rights == Rights::Administer;
    let caller = CursorCaller {
        actor: pass.actor.clone(),
        has_token: pass.has_token(),
        is_admin,
    };
    let actor = match call {
        Call::Stream { actor, .. } => actor,
        Call::Streams { actor, .. } if !is_admin => actor,
        Call::Cursor { of, .. } | Call::SetCursor { of, .. } | Call::DeleteCursor { of, .. } => {
            of.caller = Some(caller);
            &mut of.actor
        }
        Call::Cursors { caller: claimed } => {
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

fn authorize(mut call: Call, pass: &Pass, rights: Rights) -> Result<Call> {
    identify(&mut call, pass, rights);
    let administers_public = rights == Rights::AdministerPublic;
    let is_allowed = match &call {
        Call::TokenHashes => {
            return Err(unauthenticated("tokens' hashes stay on the server's host"));
        }
        _ if rights == Rights::Administer => true,
        Call::Cursor { of, .. } | Call::SetCursor { of, .. } | Call::DeleteCursor { of, .. }
            if of.owner.as_ref().is_some_and(|owner| *owner != pass.actor) =>
        {
            return Err(needs_admin("another actor's cursor"));
        }
        // What publishers, readers and the members of a delegation group need for themselves.
        Call::Status
        | Call::CheckProof { .. }
        | Call::Lineage
        | Call::Checkpoint {
            client: Some(_), ..
        }
        | Call::Stream { .. }
        | Call::Cursor { .. }
        | Call::SetCursor {
            seen_in: Some(_), ..
        } => true,
        Call::Cursors { .. } | Call::SetCursor { .. } | Call::DeleteCursor { .. } => {
            pass.has_token() || administers_public
        }
        Call::Client {
            action: Action::Show,
            name,
            actor,
        } if !administers_public && actor.as_ref().is_none_or(|it| *it == pass.actor) => {
            return Ok(own_client(name.clone(), &pass.actor));
        }
        // `answer_publicly` keeps these from what is private.
        Call::Streams { .. }
        | Call::CreateStreams { private: false, .. }
        | Call::Client { .. }
        | Call::List
        | Call::Holding
        | Call::Settings
        | Call::Handover { .. } => administers_public,
        _ => false,
    };
    if is_allowed {
        Ok(call)
    } else {
        Err(needs_admin("this call"))
    }
}

/// Answers an anonymous connection that administers what is public.
fn answer_publicly(mut call: Call, actor: &str, log: &Local) -> Result<Reply> {
    // Another actor's client may be a token's, or may write to a private stream.
    if let Call::Client { actor: whose, .. } = &mut call
        && whose.as_deref() != Some(actor)
        && let Err(refusal) = require_public(log, "another actor's client")
    {
        if whose.is_some() || refusal.code() != ErrorCode::Unauthenticated {
            return Err(refusal);
        }
        *whose = Some(actor.into());
    }
    let page_size = match call {
        Call::Streams { count, .. } => Some(count.min(Listing::PAGE) as usize),
        _ => None,
    };
    let lists_clients = matches!(call, Call::List | Call::Holding);
    let mut reply = answer(call, actor, log)?;
    match &mut reply {
        Reply::Streams(listing) if let Some(page_size) = page_size => {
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
        Reply::Clients(_) if lists_clients => require_public(log, "listing its clients")?,
        _ => {}
    }
    Ok(reply)
}

fn answer(call: Call, actor: &str, log: &Local) -> Result<Reply> {
    if let Call::Lineage = call {
        let lineage = Locator::read(&*log.disk)?.map(|locator| locator.lineage);
        return Ok(Reply::Lineage(lineage.unwrap_or_default()));
    }
    let Call::Checkpoint {
        client: Some(name),
        stream,
        ..
    } = call
    else {
        return log.call(&call);
    };
    match log.call(&own_client(name, actor))? {
        Reply::Clients(found) if found.len() == 1 => log.call(&Call::Checkpoint {
            session: found[0].session,
            stream,
            client: None,
        }),
        _ => Err(unexpected_reply()),
    }
}
