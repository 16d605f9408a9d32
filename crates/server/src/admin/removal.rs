//! The calls that remove records.

use std::ops::RangeInclusive;

use embarcadero_protocol::admin::{AdminReply, StreamListing};
use embarcadero_protocol::tenant::share_used_up;
use embarcadero_protocol::{
    Error, ErrorCode, Refusal, Result, StreamAdminChange, StreamAdminChangeKind, StreamDescription,
    StreamId, StreamSeq, Verdict,
};

use super::tenant_quota::TenantQuota;
use super::{AdminService, groups, streams};
use crate::persistence::save_removals;

/// Makes sure that no damage to the journal can undo the removals so far.
fn persist(admin: &AdminService) -> Result<AdminReply> {
    if let Some(catalog) = &admin.catalog {
        let durable = admin.writer.durable_and_applied();
        save_removals(catalog, &admin.metadata, durable).map_err(|error| {
            error
                .with_consequence("the removal is in effect, but damage to its entry could undo it")
        })?;
    }
    admin.persist_durable_position("removal")
}

/// Fails unless the stream has had the record `last`.
fn require_record(row: &StreamDescription, last: u64) -> Result<()> {
    if last <= row.last_seq.0 {
        return Ok(());
    }
    let why = format!(
        "the stream {:?} has no record {last}: its last is {}",
        row.name, row.last_seq
    );
    Err(Error::invalid(why).with_help("nothing was removed"))
}

fn require_noted(name: &str, verdicts: &[Verdict]) -> Result<()> {
    match verdicts.iter().find(|&&verdict| verdict != Verdict::Noted) {
        None => Ok(()),
        Some(Verdict::Refused(Refusal::TableFull, _)) => {
            let why = "the log has no room to remember more erasures, so only some of the \
                       records may have been erased";
            Err(Error::new(ErrorCode::TableFull, why)
                .with_help("raise streams.max_erased, or trim a stream"))
        }
        Some(_) => Err(StreamListing::unknown_stream(name)),
    }
}

/// Deletes all of the streams, or none if any of them does not exist.
pub(super) fn delete(admin: &AdminService, mut names: Vec<String>) -> Result<AdminReply> {
    names.sort_unstable();
    names.dedup();
    if names.iter().any(|name| name == StreamId::DEFAULT_NAME) {
        return Err(Error::invalid("the stream \"default\" cannot be deleted")
            .with_help("`embarcadero stream trim` removes its records"));
    }
    let found = streams::list_named(admin, &names)?.streams;
    let is_missing = |name: &&String| found.binary_search_by(|row| row.name.cmp(name)).is_err();
    if let Some(name) = names.iter().find(is_missing) {
        return Err(StreamListing::unknown_stream(name));
    }
    groups::require_not_dead_letter_streams(admin, &found)?;
    let verdicts =
        admin
            .writer
            .change_stream(StreamAdminChangeKind::Delete, StreamId::DEFAULT, &names);
    admin.cursor_lag_cache.invalidate_all();
    let verdicts = verdicts?;
    persist(admin)?;
    for (name, verdict) in names.iter().zip(verdicts) {
        require_noted(name, &[verdict])?;
    }
    Ok(AdminReply::Done)
}

pub(super) fn trim(admin: &AdminService, name: String, before: StreamSeq) -> Result<AdminReply> {
    let row = streams::find_row(admin, name)?;
    let last = before.0.saturating_sub(1);
    require_record(&row, last)?;
    if last > 0 {
        let payload = StreamAdminChange::encode_range(1..=last);
        require_noted(
            &row.name,
            &admin
                .writer
                .change_stream(StreamAdminChangeKind::Trim, row.id, &[payload])?,
        )?;
    }
    persist(admin)
}

pub(super) fn erase(
    admin: &AdminService,
    name: String,
    mut records: Vec<StreamSeq>,
    tenant: Option<&str>,
) -> Result<AdminReply> {
    let row = streams::find_row(admin, name)?;
    records.sort_unstable();
    if records.first() == Some(&StreamSeq(0)) {
        return Err(Error::invalid(
            "there is no record 0: a stream's first record is 1",
        ));
    }
    require_record(&row, records.last().map_or(0, |last| last.0))?;
    let runs = records.chunk_by(|earlier, later| later.0 - earlier.0 <= 1);
    let ranges = runs.map(|run| RangeInclusive::new(run[0].0, run[run.len() - 1].0));
    let payloads: Vec<_> = ranges.map(StreamAdminChange::encode_range).collect();
    let table = TenantQuota {
        capacity: admin.limits.max_erased_ranges as usize,
        used: |table| table.erasures().range_count(),
        used_by_stream: |table, id| table.erasures().overlapping(id, 0..=u64::MAX).count(),
    };
    if !table.has_room(admin, tenant, payloads.len())? {
        return Err(share_used_up("streams.max_erased"));
    }
    let verdicts = admin
        .writer
        .change_stream(StreamAdminChangeKind::Erase, row.id, &payloads)?;
    persist(admin)?;
    require_noted(&row.name, &verdicts)?;
    Ok(AdminReply::Done)
}
