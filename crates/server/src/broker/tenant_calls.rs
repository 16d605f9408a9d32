//! The administrative calls of a tenant. A refusal depends only on the call, never on what exists,
//! and a reply has nothing of the streams and clients that are not the tenant's.

use std::collections::BTreeSet;

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, Result};
use embarcadero_storage::local_log::LocalLog;

use super::auth::{needs_admin, unauthenticated};
use super::restrictions::Tenant;

fn outside_prefix(name: &str, tenant: &Tenant) -> Error {
    let prefix = &tenant.prefix;
    unauthenticated(&format!(
        "{name:?} is outside the token's prefix {prefix:?}"
    ))
}

/// Checks the calls for which a tenant has other rights than a plain token, and confines them to
/// the tenant. Returns false for any other call.
pub fn authorize(call: &mut AdminCall, actor: &str, tenant: &Tenant) -> Result<bool> {
    let require_own = |name: &String| {
        if tenant.owns(name) {
            Ok(())
        } else {
            Err(outside_prefix(name, tenant))
        }
    };
    let prefix = Some(tenant.prefix.to_string());
    match call {
        AdminCall::Status => {
            let why = "the status counts what all tenants do, so it needs a token without a prefix";
            return Err(unauthenticated(why));
        }
        AdminCall::CreateStreams {
            names,
            private,
            tenant,
            ..
        } => {
            names.iter().try_for_each(require_own)?;
            *private = true;
            *tenant = prefix;
        }
        AdminCall::DeleteStreams { names } => names.iter().try_for_each(require_own)?,
        AdminCall::EraseRecords { stream, tenant, .. }
        | AdminCall::Grant { stream, tenant, .. } => {
            require_own(stream)?;
            *tenant = prefix;
        }
        AdminCall::ConfigureStream { stream: name, .. }
        | AdminCall::TrimStream { stream: name, .. }
        | AdminCall::Revoke { stream: name, .. }
        | AdminCall::Members { stream: name, .. }
        | AdminCall::DeleteGroup { name }
        | AdminCall::Groups {
            name: Some(name), ..
        } => require_own(name)?,
        AdminCall::Work(request) => require_own(&request.group)?,
        // `answer` checks the listed streams, which the tenant may have been granted.
        AdminCall::CreateGroup {
            name,
            settings,
            tenant,
        } => {
            require_own(name)?;
            settings.prefix.iter().try_for_each(require_own)?;
            settings.dead_letter.iter().try_for_each(require_own)?;
            *tenant = prefix;
        }
        AdminCall::Groups { prefix: wanted, .. } => {
            if tenant.prefix.starts_with(&**wanted) {
                *wanted = tenant.prefix.to_string();
            }
            require_own(wanted)?;
        }
        AdminCall::Client { actor: owner, .. } => {
            if owner.get_or_insert_with(|| actor.into()) != actor {
                return Err(needs_admin("another actor's client"));
            }
        }
        AdminCall::Streams { .. } | AdminCall::Clients => {}
        _ => return Ok(false),
    }
    Ok(true)
}

/// Answers an authorized call with `forward`, and removes what the tenant must not see.
pub fn answer(
    call: AdminCall,
    actor: &str,
    tenant: &Tenant,
    log: &LocalLog,
    forward: impl FnOnce(AdminCall) -> Result<AdminReply>,
) -> Result<AdminReply> {
    let require_readable = |name: &String| {
        let actor = Some(actor.into());
        log.call(&AdminCall::Stream {
            name: name.clone(),
            actor,
        })
    };
    if let AdminCall::CreateGroup { settings, .. } = &call {
        for name in BTreeSet::from_iter(&settings.streams) {
            require_readable(name)?;
        }
    }
    let page_size = call.page_size();
    let mut reply = forward(call)?;
    match &mut reply {
        AdminReply::Streams(listing) => {
            listing.records = 0;
            if let Some(page_size) = page_size {
                listing.hide_rows(page_size, |row| !row.allowed);
            }
        }
        // The tenant may have lost the grant of a stream that one of its groups lists.
        AdminReply::Groups(groups) => {
            for group in groups {
                let mut granted = group
                    .settings
                    .streams
                    .iter()
                    .filter(|name| !tenant.owns(name));
                if granted.any(|name| require_readable(name).is_err()) {
                    group.lag = 0;
                }
            }
        }
        AdminReply::Clients(clients) => clients.retain(|client| client.actor == actor),
        _ => {}
    }
    Ok(reply)
}
