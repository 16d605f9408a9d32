//! Tells the GOI writer which actors are tenants.

use embarcadero_protocol::tenant::Confinement;
use embarcadero_protocol::{Error, Result, StreamAdminChangeKind, StreamId, Verdict};

use super::AdminService;
use super::streams::query_table;

/// The most actors that stay confined. That is twice the most tokens, since it includes the actors
/// whose tokens have been revoked.
const MAX_CONFINED_ACTORS: usize = 1 << 17;

/// Makes the GOI writer's record of a token's actor agree with the token's prefix. This must have
/// succeeded before anyone learns the token's secret, and before a suspended token is resumed.
pub(super) fn confine(admin: &AdminService, actor: &str, prefix: Option<&str>) -> Result<()> {
    let wanted = actor.to_owned();
    if prefix.is_none()
        && !query_table(admin, move |table, _| table.tenants().contains_key(&wanted))?
    {
        return Ok(());
    }
    admin.cursor_lag_cache.invalidate(actor);
    let result = submit(admin, &[Confinement { actor, prefix }]);
    admin.kafka.note_tenant_change();
    result
}

/// Makes room for another tenant. Revoking a token leaves its actor confined, since brokers take a
/// moment to close its connections.
pub(super) fn release_revoked_if_full(admin: &AdminService) -> Result<()> {
    let mut actors = query_table(admin, |table, _| {
        if table.tenants().len() < MAX_CONFINED_ACTORS {
            return Vec::new();
        }
        table.tenants().keys().cloned().collect()
    })?;
    let metadata = admin.metadata.lock();
    actors.retain(|actor| {
        actor
            .split_once(':')
            .is_none_or(|(_, name)| !metadata.tokens.contains(name))
    });
    drop(metadata);
    let releases = actors.iter().map(|actor| Confinement {
        actor,
        prefix: None,
    });
    submit(admin, &releases.collect::<Vec<_>>())
}

fn submit(admin: &AdminService, changes: &[Confinement]) -> Result<()> {
    let payloads: Vec<_> = changes.iter().map(|change| change.encode()).collect();
    let kind = StreamAdminChangeKind::Confine;
    let verdicts = admin
        .writer
        .change_stream(kind, StreamId::DEFAULT, &payloads)?;
    if let Some(verdict) = verdicts.iter().find(|&&it| it != Verdict::Noted) {
        return Err(Error::system("confine a token")(format!(
            "the sequencer answered {verdict:?}"
        )));
    }
    Ok(())
}
