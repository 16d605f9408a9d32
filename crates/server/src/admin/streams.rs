//! The calls about streams and their members. The GOI writer has the only copy of those tables, so
//! these calls query it, a page at a time.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Instant;

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::admin::{AdminReply, StreamListing, SuspendedMember, check_name};
use embarcadero_protocol::tenant::share_used_up;
use embarcadero_protocol::{
    ActorName, ClientIdentity, Error, ErrorCode, GlobalSeq, Refusal, Result, StreamAdminChangeKind,
    StreamDescription, StreamId, StreamSeq, StreamSettings, Verdict,
};
use embarcadero_sequencer::streams::StreamTable;

use super::tenant_quota::TenantQuota;
use super::{AdminService, SEQUENCER_TIMEOUT, stopping_error, stream_settings};

/// The most grants that one query of the GOI writer examines.
const GRANTS_PER_QUERY: usize = 8192;
const ROWS_PER_QUERY: usize = StreamListing::PAGE_ROWS as usize;

pub(super) fn check_actor(actor: &str) -> Result<()> {
    if let Some(("user" | "client" | "system", name)) = actor.split_once(':')
        && !name.is_empty()
        && actor.len() <= ClientIdentity::MAX_ACTOR
    {
        return Ok(());
    }
    Err(
        Error::invalid(format!("{actor:?} is not a valid actor")).with_help(
            "write user:NAME for a login or a --user token, or client:NAME for any other token",
        ),
    )
}

/// Runs `query` on the GOI writer's thread, and waits for its result.
pub(super) fn query_table<T: Send + 'static>(
    admin: &AdminService,
    query: impl FnOnce(&StreamTable, GlobalSeq) -> T + Send + 'static,
) -> Result<T> {
    let answer = admin.pipeline()?.streams.lock().query(query);
    let started = Instant::now();
    loop {
        let error = match answer.recv_timeout(HEALTH_CHECK_INTERVAL) {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if !(admin.writer.is_running)() {
            return Err(stopping_error());
        }
        if error == RecvTimeoutError::Disconnected
            || started.elapsed() >= SEQUENCER_TIMEOUT
            || admin.pipeline().is_err()
        {
            return Err(Error::unavailable("the sequencer does not answer"));
        }
    }
}

/// Lists the streams that `pick` chooses, except those whose creation is not durable yet. After a
/// crash, such a stream's number could be given to another stream.
fn list_durable(
    admin: &AdminService,
    pick: impl FnOnce(&StreamTable) -> Vec<StreamDescription> + Send + 'static,
) -> Result<StreamListing> {
    let region = &admin.writer.region;
    let identity = region.identity();
    let mut listing = query_table(admin, move |table, seq| {
        table.listing(identity, seq, pick(table))
    })?;
    let durable = GlobalSeq(admin.writer.durable_in(&region.active_slot()));
    listing.hide_created_after(durable);
    Ok(listing)
}

/// Lists the one stream of this name. Fails if there is none, or the actor may not use it.
pub(super) fn find(
    admin: &AdminService,
    name: String,
    actor: Option<String>,
) -> Result<StreamListing> {
    let listing = list_durable(admin, {
        let name = name.clone();
        let actor = actor.clone();
        move |table| table.rows_named(&name, actor.as_deref())
    })?;
    listing.require_access(&name, actor.as_deref())
}

/// Lists those of the named streams that exist, as far as the actor may know of them.
pub(super) fn find_many(
    admin: &AdminService,
    names: Vec<String>,
    actor: String,
) -> Result<StreamListing> {
    let mut listing = list_durable(admin, move |table| {
        let rows = names
            .iter()
            .flat_map(|name| table.rows_named(name, Some(&actor)));
        rows.collect()
    })?;
    listing.streams.retain(|row| !row.deleted);
    Ok(listing)
}

/// The row of the stream of this name, whoever may use it.
pub(super) fn find_row(admin: &AdminService, name: String) -> Result<StreamDescription> {
    Ok(find(admin, name, None)?.streams.remove(0))
}

pub(super) fn page(
    admin: &AdminService,
    from: StreamId,
    count: u32,
    actor: Option<String>,
    erased_from: Option<StreamSeq>,
) -> Result<StreamListing> {
    list_durable(admin, move |table| {
        table.page(from, count, actor.as_deref(), erased_from)
    })
}

/// The streams that have these numbers.
pub(super) fn rows(
    admin: &AdminService,
    ids: impl Iterator<Item = StreamId>,
) -> Result<Vec<StreamDescription>> {
    let wanted: Vec<_> = ids.map(|id| (id, None)).collect();
    rows_for_actors(admin, &wanted)
}

/// The streams that have these numbers, each with the rights of the actor paired with it.
pub(super) fn rows_for_actors(
    admin: &AdminService,
    wanted: &[(StreamId, Option<String>)],
) -> Result<Vec<StreamDescription>> {
    let mut rows = Vec::new();
    for page in wanted.chunks(ROWS_PER_QUERY) {
        let page = page.to_vec();
        rows.extend(query_table(admin, move |table, _| {
            let mut rows = Vec::with_capacity(page.len());
            for (id, actor) in page {
                // The stream may have been deleted, or a repair may have dropped it.
                rows.push(
                    table
                        .row(id, actor.as_deref())
                        .unwrap_or_else(|| StreamDescription {
                            id,
                            ..StreamDescription::default()
                        }),
                );
            }
            rows
        })?);
    }
    Ok(rows)
}

/// Creates the streams that do not exist yet, and lists all that are named. The settings are an
/// entry of their own, so a stream with neither settings nor records gets them too: the call that
/// created it may have been interrupted.
pub(super) fn create(
    admin: &AdminService,
    names: &[String],
    private: bool,
    settings: Option<StreamSettings>,
    tenant: Option<&str>,
) -> Result<AdminReply> {
    if let Some(settings) = &settings {
        stream_settings::check_settings(admin, settings)?;
    }
    for name in names {
        check_name("stream", name, StreamId::MAX_NAME)?;
    }
    // An earlier call may have timed out with its creation pending. Wait until that shows.
    admin.writer.wait_until_ordered_is_applied()?;
    let existing = list_named(admin, names)?.streams;
    let table = TenantQuota {
        capacity: admin.limits.max_streams as usize,
        used: |table| table.stream_count() as usize,
        used_by_stream: |_, _| 1,
    };
    if !table.has_room(admin, tenant, names.len() - existing.len())? {
        return Err(share_used_up("streams.max"));
    }
    for row in existing {
        if row.private != private {
            let visibility = if row.private {
                "private"
            } else {
                "not private"
            };
            return Err(Error::invalid(format!(
                "there is a stream {:?} already, and it is {visibility}",
                row.name
            )));
        }
        let is_untouched = row.settings == StreamSettings::default() && row.last_seq.0 == 0;
        if settings.is_some_and(|settings| settings != row.settings) && !is_untouched {
            let why = format!(
                "there is a stream {:?} already, with other settings",
                row.name
            );
            return Err(Error::invalid(why).with_help("`embarcadero stream set` changes them"));
        }
    }
    let kind = if private {
        StreamAdminChangeKind::CreatePrivate
    } else {
        StreamAdminChangeKind::CreatePublic
    };
    let verdicts = admin.writer.change_stream(kind, StreamId::DEFAULT, names)?;
    let mut listing = list_named(admin, names)?;
    if let Some(settings) = settings {
        let others = listing
            .streams
            .iter()
            .filter(|row| row.settings != settings);
        let ids: Vec<_> = others.map(|row| row.id).collect();
        stream_settings::configure_all(admin, &ids, settings)?;
        for row in &mut listing.streams {
            row.settings = settings;
        }
    }
    for (name, verdict) in names.iter().zip(verdicts) {
        if verdict != Verdict::Noted {
            let why = format!("the log has no room for the stream {name:?}, or any after it");
            return Err(Error::new(ErrorCode::TableFull, why).with_help("raise streams.max"));
        }
    }
    Ok(AdminReply::Streams(listing))
}

/// Lists the named streams that exist.
pub(super) fn list_named(admin: &AdminService, names: &[String]) -> Result<StreamListing> {
    let mut listing = list_durable(admin, |_| Vec::new())?;
    for page in names.chunks(ROWS_PER_QUERY) {
        let page = page.to_vec();
        let found = list_durable(admin, move |table| {
            page.iter()
                .flat_map(|name| table.rows_named(name, None))
                .collect()
        })?;
        listing
            .streams
            .extend(found.streams.into_iter().filter(|row| !row.deleted));
    }
    Ok(listing)
}

fn has_no_members(stream: &str) -> Error {
    let why = format!("stream {stream:?} is not private, so only a tenant can be its member");
    Error::invalid(why).with_help(
        "anyone else may use a public stream; `stream create --private` makes a private one",
    )
}

/// Makes an actor a member of a stream, or changes whether a member may write.
pub(super) fn grant(
    admin: &AdminService,
    stream: String,
    member: &str,
    is_read_only: bool,
    tenant: Option<&str>,
) -> Result<AdminReply> {
    check_actor(member)?;
    if member == ActorName::ANONYMOUS {
        let why = format!(
            "{member:?} cannot be a member: a connection without a token never uses a private \
             stream"
        );
        return Err(Error::invalid(why).with_help(
            "make a token with `embarcadero token create`, and grant the stream to its actor",
        ));
    }
    let row = find_row(admin, stream)?;
    let (id, actor) = (row.id, member.to_owned());
    let was_member = query_table(admin, move |table, _| table.has_member(id, &actor))?;
    let table = TenantQuota {
        capacity: admin.limits.max_members as usize,
        used: |table| table.grants().len(),
        used_by_stream: StreamTable::member_count,
    };
    if !table.has_room(admin, tenant, usize::from(!was_member))? {
        return Err(share_used_up("streams.max_members"));
    }
    if !is_read_only {
        return change_member(admin, StreamAdminChangeKind::Grant, &row, member);
    }
    change_member(admin, StreamAdminChangeKind::GrantReadOnly, &row, member)?;
    if was_member {
        return admin.persist_durable_position("loss of the right to write");
    }
    Ok(AdminReply::Done)
}

pub(super) fn revoke(admin: &AdminService, stream: String, member: &str) -> Result<AdminReply> {
    check_actor(member)?;
    let row = find_row(admin, stream)?;
    change_member(admin, StreamAdminChangeKind::Revoke, &row, member)?;
    admin.persist_durable_position("revocation")
}

fn change_member(
    admin: &AdminService,
    kind: StreamAdminChangeKind,
    row: &StreamDescription,
    member: &str,
) -> Result<AdminReply> {
    let verdicts = admin.writer.change_stream(kind, row.id, &[member]);
    // Even after a timeout the change may take effect.
    admin.cursor_lag_cache.invalidate(member);
    match verdicts?[..] {
        [Verdict::Noted] => Ok(AdminReply::Done),
        [Verdict::Refused(Refusal::NotAMember, _)] => {
            let help = "there is nothing to revoke; `embarcadero stream members` lists the members";
            Err(StreamListing::not_a_member(&row.name, member).with_help(help))
        }
        [Verdict::Refused(Refusal::UnknownStream, _)] if !row.private => {
            Err(has_no_members(&row.name))
        }
        [Verdict::Refused(Refusal::UnknownStream, _)] => {
            Err(StreamListing::unknown_stream(&row.name))
        }
        _ => Err(Error::new(
            ErrorCode::TableFull,
            "the log has no room for another member",
        )
        .with_help("raise streams.max_members")),
    }
}

/// The grants in `list` whose stream `is_wanted`. Paging is safe because grants and revocations
/// queue behind this call.
fn grants(
    admin: &AdminService,
    list: fn(&StreamTable) -> &[(StreamId, ActorName)],
    is_wanted: impl Fn(StreamId) -> bool + Copy + Send + 'static,
) -> Result<Vec<(StreamId, ActorName)>> {
    let mut grants = Vec::new();
    for page in 0.. {
        let found = query_table(admin, move |table, _| {
            let page = list(table).chunks(GRANTS_PER_QUERY).nth(page)?;
            let wanted = page.iter().copied().filter(|(id, _)| is_wanted(*id));
            Some(wanted.collect::<Vec<_>>())
        })?;
        let Some(found) = found else { break };
        grants.extend(found);
    }
    Ok(grants)
}

pub(super) fn members(
    admin: &AdminService,
    stream: String,
    only_read_only: bool,
) -> Result<AdminReply> {
    let row = find_row(admin, stream)?;
    let wanted = row.id;
    let list = if only_read_only {
        StreamTable::read_only_grants
    } else {
        StreamTable::grants
    };
    let grants = grants(admin, list, move |id| id == wanted)?;
    if grants.is_empty() && !row.private && !only_read_only {
        return Err(has_no_members(&row.name));
    }
    let mut members: Vec<_> = grants
        .iter()
        .map(|(_, actor)| actor.as_str().into())
        .collect();
    members.sort_unstable();
    Ok(AdminReply::Members(members))
}

pub(super) fn suspended_members(admin: &AdminService) -> Result<AdminReply> {
    let grants = grants(admin, StreamTable::suspended_grants, |_| true)?;
    let rows = rows(admin, grants.iter().map(|(id, _)| *id))?;
    let mut members = Vec::new();
    for (row, (_, actor)) in rows.into_iter().zip(grants) {
        members.push(SuspendedMember::new(row.name, actor.as_str().into()));
    }
    members.sort_unstable();
    Ok(AdminReply::SuspendedMembers(members))
}
