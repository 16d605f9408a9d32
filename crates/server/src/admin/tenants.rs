//! Tells the GOI writer which actors are tenants, and holds a tenant to its share of the table of
//! streams.

use embarcadero_protocol::tenant::{Confinement, tenant_share};
use embarcadero_protocol::{OutgoingLaneHeader, Result, StreamAdminChangeKind, StreamId};
use embarcadero_sequencer::streams::StreamTable;

use super::AdminService;
use super::streams::query_table;

/// The most slots that one query of the GOI writer examines.
const SLOTS_PER_QUERY: usize = 4096;

/// Makes the GOI writer's record of a token's actor agree with the token's prefix. This must have
/// succeeded before anyone learns the token's secret, and before a suspended token is resumed.
///
/// Revoking a token leaves its actor confined, since brokers take a moment to close its connections.
/// Once `max_kept` actors are confined, those without a token are released.
pub(super) fn confine(admin: &AdminService, name: &str, max_kept: usize) -> Result<()> {
    let metadata = admin.metadata.lock();
    let Some(actor) = metadata.tokens.get(name).map(|token| token.actor()) else {
        return Ok(());
    };
    let prefix = metadata.tokens.limits(name).prefix;
    drop(metadata);
    let (current, mut leftover) = query_table(admin, {
        let actor = actor.clone();
        move |table, _| {
            let tenants = table.tenants();
            let all = tenants.keys().take_while(|_| tenants.len() >= max_kept);
            (
                tenants.get(&actor).cloned(),
                all.cloned().collect::<Vec<_>>(),
            )
        }
    })?;
    let metadata = admin.metadata.lock();
    let has_token = |actor: &str| {
        actor
            .split_once(':')
            .is_some_and(|(_, name)| metadata.tokens.contains(name))
    };
    leftover.retain(|actor| !has_token(actor));
    drop(metadata);

    let release = |actor| {
        Confinement {
            actor,
            prefix: None,
        }
        .encode()
    };
    let mut payloads: Vec<_> = leftover.iter().map(|actor| release(actor)).collect();
    if current != prefix {
        let prefix = prefix.as_deref();
        payloads.push(
            Confinement {
                actor: &actor,
                prefix,
            }
            .encode(),
        );
        admin.backlogs.invalidate(&actor);
    }
    if !payloads.is_empty() {
        admin
            .writer
            .submit(&payloads, |crc| OutgoingLaneHeader::ChangeStream {
                kind: StreamAdminChangeKind::Confine,
                stream: StreamId::DEFAULT,
                crc,
            })?;
    }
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
