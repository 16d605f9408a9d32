//! Tells the GOI writer which actors are tenants, and holds a tenant to its share of the table of
//! streams.

use embarcadero_protocol::tenant::{Confinement, tenant_share};
use embarcadero_protocol::{OutgoingLaneHeader, Result, StreamAdminChangeKind, StreamId};
use embarcadero_sequencer::streams::StreamTable;

use super::AdminService;
use super::streams::query_table;

/// The most slots that one query of the GOI writer examines.
const SLOTS_PER_QUERY: usize = 4096;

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
    admin.backlogs.invalidate(actor);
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
    admin
        .writer
        .submit(&payloads, |crc| OutgoingLaneHeader::ChangeStream {
            kind: StreamAdminChangeKind::Confine,
            stream: StreamId::DEFAULT,
            crc,
        })?;
    Ok(())
}

/// One of the GOI writer's tables whose rows belong to streams.
pub(super) struct SharedTable {
    pub capacity: usize,
    pub used: fn(&StreamTable) -> usize,
    pub used_by_stream: fn(&StreamTable, StreamId) -> usize,
}

impl SharedTable {
    /// True if the tenant with this prefix, if any, may take `more` rows.
    pub fn has_room(
        &self,
        admin: &AdminService,
        tenant: Option<&str>,
        more: usize,
    ) -> Result<bool> {
        let Some(prefix) = tenant.filter(|_| more > 0) else {
            return Ok(true);
        };
        let Self {
            capacity,
            used,
            used_by_stream,
        } = *self;
        let (used, slots) = query_table(admin, move |table, _| (used(table), table.slot_count()))?;
        let fits = |own: usize| own + more <= tenant_share(capacity, used + more - 1);
        // Counting takes a pass over all streams, so it is left out while the answer is certain.
        if fits(used) || !fits(0) {
            return Ok(fits(0));
        }
        let mut own = 0;
        for first in (0..slots).step_by(SLOTS_PER_QUERY) {
            let prefix = prefix.to_owned();
            own += query_table(admin, move |table, _| {
                let ids = table.ids_with_prefix(first..first + SLOTS_PER_QUERY, &prefix);
                ids.map(|id| used_by_stream(table, id)).sum::<usize>()
            })?;
        }
        Ok(fits(own))
    }
}
