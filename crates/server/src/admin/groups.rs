//! The calls that create, list and delete groups. The workers' calls go to `groups/`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use embarcadero_protocol::admin::{AdminReply, StreamListing, check_name, no_journal};
use embarcadero_protocol::group::{
    GroupDefinition, GroupId, GroupInfo, GroupProgress, GroupSettings, GroupStart,
};
use embarcadero_protocol::tenant::{share_used_up, tenant_share};
use embarcadero_protocol::wire::{ReadBound, ReadStart};
use embarcadero_protocol::{
    Error, ErrorCode, GlobalSeq, MetadataRecord, Result, StreamDescription, StreamId, StreamScope,
    StreamSeq,
};
use embarcadero_storage::read::{LogScan, ReadQuery, ScanItemBody};

use super::{AdminService, streams};
use crate::groups::{CoordinatorAppends, MAX_GROUPS, unknown_group};

const ACK_WAIT: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(7 * 86_400);
/// The most groups that the metrics name.
const MAX_NAMED_IN_METRICS: usize = 100;

fn check_settings(name: &str, settings: &GroupSettings) -> Result<()> {
    check_name("group", name, GroupSettings::MAX_NAME)?;
    let problem: String = if settings.streams.is_empty() && settings.prefix.is_none() {
        "a group needs a stream or a prefix".into()
    } else if settings.streams.len() > GroupSettings::MAX_STREAMS {
        let limit = GroupSettings::MAX_STREAMS;
        format!("a group can list {limit} streams; give more of them a common prefix")
    } else if settings
        .prefix
        .as_ref()
        .is_some_and(|it| it.len() > StreamId::MAX_NAME)
    {
        format!("a prefix has {} bytes at most", StreamId::MAX_NAME)
    } else if !ACK_WAIT.contains(&settings.ack_wait) {
        "a group's ack-wait must be from 10 ms to 7 days".into()
    } else if settings.max_attempts == 0 {
        "a group's max-attempts must be at least 1".into()
    } else if settings
        .dead_letter
        .as_ref()
        .is_some_and(|it| settings.streams.contains(it))
    {
        "the dead-letter stream cannot be one of the group's own streams".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

/// Creating a group that exists with the same settings changes nothing. A start by time is not
/// compared, since a script that says "an hour ago" means another time in each run.
pub(super) fn create(
    admin: &AdminService,
    name: String,
    mut settings: GroupSettings,
    tenant: Option<&str>,
) -> Result<AdminReply> {
    if !admin.writer.has_journal() {
        return Err(no_journal("it has no groups"));
    }
    settings.streams.sort_unstable();
    settings.streams.dedup();
    check_settings(&name, &settings)?;
    let start = settings.start;
    if let GroupStart::Since(_) = start {
        settings.start = GroupStart::default();
    }
    let find = |name: &String| streams::find_row(admin, name.clone());
    let ids = settings.streams.iter().map(|name| Ok(find(name)?.id));
    let dead_letter = settings.dead_letter.as_ref().map(find).transpose()?;
    let definition = GroupDefinition {
        streams: ids.collect::<Result<_>>()?,
        is_dead_letter_private: dead_letter.as_ref().is_some_and(|row| row.private),
        dead_letter: dead_letter.map(|row| row.id),
        name,
        settings,
    };
    // An earlier call may have timed out with its creation pending. Wait until that shows.
    admin.writer.wait_until_ordered_is_applied()?;
    let Some(group) = id_for_new(admin, &definition, tenant)? else {
        return Ok(AdminReply::Done);
    };

    let mut rows = list_streams(admin, std::slice::from_ref(&definition))?;
    rows.retain(|row| includes(&definition, row));
    let mut start = find_start(admin, &definition, &rows, start)?;
    // Only the lag depends on the ranges of a prefix's streams, so those can follow the creation.
    let later = GroupProgress {
        done: start
            .done
            .split_off(start.done.len().min(GroupSettings::MAX_STREAMS)),
        ..GroupProgress::default()
    };
    admin.write_metadata(MetadataRecord::CreateGroup {
        group,
        definition,
        start,
    })?;
    if !later.done.is_empty() {
        let writes = CoordinatorAppends {
            progress: vec![(group, later)],
            dead_letters: Vec::new(),
        };
        writes.append(&admin.writer)?;
    }
    Ok(AdminReply::Done)
}

/// Returns `None` if the group exists already.
fn id_for_new(
    admin: &AdminService,
    new: &GroupDefinition,
    tenant: Option<&str>,
) -> Result<Option<GroupId>> {
    let groups = &admin.metadata.lock().groups;
    if let Some((_, existing)) = groups.named(&new.name) {
        let old = &existing.definition;
        if old.settings == new.settings
            && old.streams == new.streams
            && old.dead_letter == new.dead_letter
        {
            return Ok(None);
        }
        let why = format!(
            "there is a group {:?} already, with other settings or streams",
            new.name
        );
        return Err(Error::invalid(why).with_help("delete it first, or choose another name"));
    }
    if groups.by_id.len() >= MAX_GROUPS {
        let why = format!("the log has {MAX_GROUPS} groups already");
        return Err(Error::new(ErrorCode::TableFull, why));
    }
    if let Some(prefix) = tenant {
        let names = groups.ids_by_name.keys();
        let own = names.filter(|name| name.starts_with(prefix)).count();
        if own >= tenant_share(MAX_GROUPS, groups.by_id.len()) {
            return Err(share_used_up("the log's groups"));
        }
    }
    Ok(Some(groups.next_id()))
}

/// The progress of a group that has finished everything before its start.
fn find_start(
    admin: &AdminService,
    definition: &GroupDefinition,
    rows: &[StreamDescription],
    start: GroupStart,
) -> Result<GroupProgress> {
    let mut progress = GroupProgress::default();
    let durable = admin.writer.durable_and_applied();
    let all = StreamScope::All;
    progress.done_through_entry = match (start, rows) {
        (GroupStart::FirstKept | GroupStart::From(0), _) => return Ok(progress),
        (GroupStart::From(first), [only]) if definition.settings.prefix.is_none() => {
            if first > only.last_seq.0 + 1 {
                return Err(start_beyond_end(first, "record", only.last_seq.0));
            }
            let scope = StreamScope::Stream(only.id);
            let found = first_batch(admin, scope, ReadStart::Record(StreamSeq(first)), durable)?;
            progress.done_through_entry = found.map_or(durable, |(entry, _)| entry.0 - 1);
            progress.done.push((only.id, 1..=first - 1));
            return Ok(progress);
        }
        (GroupStart::From(first), _) if first > durable + 1 => {
            return Err(start_beyond_end(first, "entry", durable));
        }
        (GroupStart::From(first), _) => first - 1,
        (GroupStart::Since(time), _) => first_batch(admin, all, ReadStart::Since(time), durable)?
            .map_or(durable, |(entry, _)| entry.0 - 1),
    };
    let start = ReadStart::Entry(GlobalSeq(progress.done_through_entry + 1));
    // The rows were listed before the entries up to `listed` were ordered.
    let listed = admin.writer.region.active_slot().committed();
    admin
        .writer
        .wait_until(|| admin.writer.durable_and_applied() >= listed)?;
    for row in rows
        .iter()
        .filter(|row| row.created.0 <= progress.done_through_entry)
    {
        match first_batch(admin, StreamScope::Stream(row.id), start, listed) {
            Ok(Some((_, first))) => progress.done.push((row.id, 1..=first.0 - 1)),
            Ok(None) => progress.done.push((row.id, 1..=row.last_seq.0)),
            // The stream has lost its records up to beyond the start.
            Err(error) if matches!(error.code(), ErrorCode::Trimmed | ErrorCode::UnknownStream) => {
            }
            Err(error) => return Err(error),
        }
    }
    Ok(progress)
}

fn start_beyond_end(first: u64, unit: &str, last: u64) -> Error {
    Error::invalid(format!(
        "a group cannot start at {first}, since the last {unit} is {last}"
    ))
}

/// The entry and the first record of the first batch from `start` up to the durable entry `end`.
fn first_batch(
    admin: &AdminService,
    scope: StreamScope,
    start: ReadStart,
    end: u64,
) -> Result<Option<(GlobalSeq, StreamSeq)>> {
    let query = ReadQuery {
        scope,
        start,
        end,
        bound: ReadBound::None,
        durable: true,
        reliable: false,
        events: false,
        reports_trims: false,
    };
    let mut scan = LogScan::in_region(&admin.log, &admin.writer.region, query, None)?;
    let mut found = Ok(None);
    admin.writer.wait_until(|| {
        found = scan.next_item();
        !matches!(found, Ok(None)) || scan.is_at_end()
    })?;
    Ok(found?.and_then(|item| match item.body {
        ScanItemBody::Batch { first, .. } => Some((item.global_seq, first)),
        ScanItemBody::Event(..) => None,
    }))
}

pub(super) fn delete(admin: &AdminService, name: &str) -> Result<AdminReply> {
    let found = admin.metadata.lock().groups.named(name).map(|(id, _)| id);
    let group = found.ok_or_else(|| unknown_group(name))?;
    admin.write_metadata(MetadataRecord::DeleteGroup { group })
}

/// Fails if any of these streams takes a group's dead letters, which would then have nowhere to go.
pub(super) fn require_not_dead_letter_streams(
    admin: &AdminService,
    rows: &[StreamDescription],
) -> Result<()> {
    let metadata = admin.metadata.lock();
    let groups = metadata.groups.by_id.values();
    let targets: BTreeSet<_> = groups
        .filter_map(|group| group.definition.dead_letter)
        .collect();
    match rows.iter().find(|row| targets.contains(&row.id)) {
        Some(row) => {
            let why = format!(
                "nothing is deleted: {:?} is the dead-letter stream of a group",
                row.name
            );
            Err(Error::invalid(why).with_help("delete the group first, or trim the stream"))
        }
        None => Ok(()),
    }
}

fn includes(definition: &GroupDefinition, row: &StreamDescription) -> bool {
    let prefix = definition.settings.prefix.as_deref();
    let has_prefix = prefix.is_some_and(|prefix| row.name.starts_with(prefix));
    (has_prefix || definition.streams.contains(&row.id)) && definition.dead_letter != Some(row.id)
}

/// The rows of the streams that any of these groups has, sorted by name. The table has no order of
/// names, so a prefix takes a pass over all streams.
fn list_streams(
    admin: &AdminService,
    groups: &[GroupDefinition],
) -> Result<Vec<StreamDescription>> {
    let mut rows = Vec::new();
    if groups.iter().all(|group| group.settings.prefix.is_none()) {
        rows = streams::rows(admin, groups.iter().flat_map(|group| group.streams.clone()))?;
    } else {
        for first in (0..).step_by(StreamListing::PAGE_ROWS as usize) {
            let page = streams::page(admin, StreamId(first), StreamListing::PAGE_ROWS, None, None)?;
            let is_last = page.streams.len() < StreamListing::PAGE_ROWS as usize;
            rows.extend(page.streams.into_iter().filter(|row| !row.deleted));
            if is_last {
                break;
            }
        }
    }
    rows.sort_unstable_by(|a, b| (&a.name, a.id).cmp(&(&b.name, b.id)));
    rows.dedup_by_key(|row| row.id);
    Ok(rows)
}

/// Describes the group `name`, or else all groups whose names begin with `prefix`.
pub(super) fn describe(
    admin: &AdminService,
    name: Option<&str>,
    prefix: &str,
) -> Result<Vec<GroupInfo>> {
    let mut wanted = BTreeMap::new();
    for (&id, group) in &admin.metadata.lock().groups.by_id {
        let own_name = &group.definition.name;
        if own_name.starts_with(prefix) && name.is_none_or(|name| name == own_name) {
            wanted.insert(own_name.clone(), (id, group.definition.clone()));
        }
    }
    let (ids, definitions): (Vec<_>, Vec<_>) = wanted.into_values().unzip();
    if ids.is_empty() {
        return name.map_or(Ok(Vec::new()), |name| Err(unknown_group(name)));
    }
    let rows = list_streams(admin, &definitions)?;
    let activities = admin.group_inbox.activity()?;
    let mut infos = Vec::new();
    for (id, definition) in ids.into_iter().zip(definitions) {
        let activity = activities.get(&id).copied().unwrap_or_default();
        let mut info = GroupInfo::default();
        info.lag = activity
            .lag
            .unwrap_or_else(|| count_lag(admin, id, &definition, &rows));
        info.leases = activity.leases;
        info.oldest_lease = activity.oldest_lease;
        info.workers = activity.workers;
        let metadata = admin.metadata.lock();
        info.failing = metadata
            .groups
            .by_id
            .get(&id)
            .map_or(0, |it| it.failures.len() as u64);
        info.name = definition.name;
        info.settings = definition.settings;
        // A listed stream that has been deleted is no longer one of the group's.
        info.settings.streams.retain(|name| {
            let named = &rows[rows.partition_point(|row| row.name < *name)..];
            let mut named = named.iter().take_while(|row| row.name == *name);
            named.any(|row| !row.deleted && definition.streams.contains(&row.id))
        });
        infos.push(info);
    }
    Ok(infos)
}

/// `rows` are sorted by name. Records that are erased or have expired count until a worker has
/// passed them.
fn count_lag(
    admin: &AdminService,
    id: GroupId,
    definition: &GroupDefinition,
    rows: &[StreamDescription],
) -> u64 {
    let starting_with = |prefix: &str| {
        let later = &rows[rows.partition_point(|row| *row.name < *prefix)..];
        &later[..later.partition_point(|row| row.name.starts_with(prefix))]
    };
    let settings = &definition.settings;
    let listed = settings
        .streams
        .iter()
        .filter_map(|name| starting_with(name).first());
    let matching = settings
        .prefix
        .iter()
        .flat_map(|prefix| starting_with(prefix));
    let own = listed
        .chain(matching)
        .filter(|row| includes(definition, row));
    let own: BTreeMap<_, _> = own.map(|row| (row.id, row)).collect();
    let mut lag = 0;
    for row in own.into_values() {
        // The journal agent needs the lock too, so it is not held for all streams at once.
        if let Some(saved) = admin.metadata.lock().groups.by_id.get(&id) {
            lag += saved.count_undone(row.id, row.trimmed_through.0 + 1..=row.last_seq.0);
        }
    }
    lag
}

/// The groups for a scrape. Those that are not named are merged into one with an empty name, which
/// has their largest lag and their oldest lease.
pub(super) fn for_metrics(admin: &AdminService, shows_names: bool) -> Result<Vec<GroupInfo>> {
    let mut groups = describe(admin, None, "")?;
    groups.sort_by_key(|group| std::cmp::Reverse(group.lag));
    let shows_names = shows_names && admin.metadata.lock().is_public();
    let named = if shows_names { MAX_NAMED_IN_METRICS } else { 0 };
    let others = groups.split_off(groups.len().min(named));
    if let Some(furthest_behind) = others.first() {
        let mut merged = GroupInfo::default();
        merged.lag = furthest_behind.lag;
        merged.oldest_lease = others.iter().filter_map(|group| group.oldest_lease).max();
        merged.leases = others.iter().map(|group| group.leases).sum();
        merged.workers = others.iter().map(|group| group.workers).sum();
        groups.push(merged);
    }
    Ok(groups)
}
