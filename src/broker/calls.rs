//! Administrative calls from the network: who may make which, and passing them on to the server.

use super::budget::Budget;
use super::gate::{Pass, needs_admin, unauthenticated};
use crate::client::admin::{self, Action, Call, CursorOf, Reply};
use crate::client::local::Local;
use crate::client::unexpected_reply;
use crate::sys::{Helper, Task};
use crate::{Error, ErrorCode, Result};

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
        is_admin: bool,
        log: &Local,
    ) -> Result<Task<Result<Reply>>> {
        let call = serde_json::from_slice(json).map_err(|why| {
            Error::invalid(format!("the broker does not understand the call: {why}"))
        })?;
        let call = if pass.is_member { call } else { authorize(call, &pass.actor, is_admin)? };
        let (helper, queue) = match call {
            // The other helpers may all be waiting for the member that has passed this on.
            _ if pass.is_member => &self.for_members,
            Call::Status => &self.for_status,
            Call::Stream { .. } | Call::Cursor { .. } => &self.for_lookups,
            _ => &self.to_server,
        };
        let place = queue.take(1).ok_or_else(|| {
            Error::new(ErrorCode::TableFull, format!("{QUEUE} calls wait at the broker already"))
        })?;
        let (actor, is_member, log) = (pass.actor.clone(), pass.is_member, log.clone());
        Ok(helper.run(move || {
            let _place = place;
            if is_member { log.ask_here(&call, admin::TIMEOUT) } else { answer(call, &actor, &log) }
        }))
    }
}

fn own_client(name: String, actor: &str) -> Call {
    Call::Client { action: Action::Show, name, actor: Some(actor.into()) }
}

fn authorize(mut call: Call, actor: &str, is_admin: bool) -> Result<Call> {
    // Only an administrator can make a call that is for nobody, and so passes over membership.
    if let Call::Stream { actor: whose, .. }
    | Call::Cursor { of: CursorOf { actor: whose, .. }, .. }
    | Call::SetCursor { of: CursorOf { actor: whose, .. }, .. } = &mut call
        && (whose.is_some() || !is_admin)
    {
        *whose = Some(actor.into());
    }
    match call {
        Call::TokenHashes => Err(unauthenticated("tokens' hashes stay on the server's host")),
        call if is_admin => Ok(call),
        // What publishers and readers need for themselves.
        Call::Status
        | Call::Checkpoint { client: Some(_), .. }
        | Call::Stream { .. }
        | Call::Cursor { .. }
        | Call::SetCursor { seen_in: Some(_), .. } => Ok(call),
        Call::Client { action: Action::Show, name, actor: whose }
            if whose.as_ref().is_none_or(|it| it == actor) =>
        {
            Ok(own_client(name, actor))
        }
        _ => Err(needs_admin("this call")),
    }
}

fn answer(call: Call, actor: &str, log: &Local) -> Result<Reply> {
    let Call::Checkpoint { client: Some(name), stream, .. } = call else { return log.call(&call) };
    match log.call(&own_client(name, actor))? {
        Reply::Clients(found) if found.len() == 1 => {
            log.call(&Call::Checkpoint { session: found[0].session, stream, client: None })
        }
        _ => Err(unexpected_reply()),
    }
}
