//! Holds a tenant to its share of one of the GOI writer's tables.

use embarcadero_protocol::tenant::tenant_share;
use embarcadero_protocol::{Result, StreamId};
use embarcadero_sequencer::streams::StreamTable;

use super::AdminService;
use super::streams::query_table;

/// The most slots that one query of the GOI writer examines.
const SLOTS_PER_QUERY: usize = 4096;

/// One of the GOI writer's tables whose rows belong to streams.
pub(super) struct TenantQuota {
    pub capacity: usize,
    pub used: fn(&StreamTable) -> usize,
    pub used_by_stream: fn(&StreamTable, StreamId) -> usize,
}

impl TenantQuota {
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
