//! Administrative calls from the network: who may make which, and passing them on to the server.

use super::gate::unauthenticated;
use crate::client::admin::{Action, Call, Reply};
use crate::client::local::Local;
use crate::client::unexpected_reply;
use crate::{Error, Result};

/// It blocks.
pub fn answer(json: &[u8], actor: String, is_admin: bool, log: &Local) -> Result<Reply> {
    let call = serde_json::from_slice(json)
        .map_err(|why| Error::invalid(format!("the broker does not understand the call: {why}")))?;
    let own = |name| Call::Client { action: Action::Show, name, actor: Some(actor.clone()) };
    log.call(&match call {
        Call::TokenHashes => {
            return Err(unauthenticated("tokens' hashes stay on the server's host"));
        }
        Call::Checkpoint { client: Some(name), .. } => match log.call(&own(name))? {
            Reply::Clients(found) if found.len() == 1 => {
                Call::Checkpoint { session: found[0].session, client: None }
            }
            _ => return Err(unexpected_reply()),
        },
        call if is_admin => call,
        // What publishers and readers need for themselves.
        Call::Status | Call::Cursor { .. } | Call::SetCursor { seen_in: Some(_), .. } => call,
        Call::Client { action: Action::Show, name, actor: whose }
            if whose.as_ref().is_none_or(|it| *it == actor) =>
        {
            own(name)
        }
        _ => {
            return Err(unauthenticated("this call needs an admin token")
                .with_help("make one with `embarcadero token create NAME --admin --dir DIR`"));
        }
    })
}
