//! The calls about cursors. An owner can have one cursor of a name in each stream, one for
//! reading all streams together, one for reading lists of streams, and one for each set of
//! prefixes.
//!
//! A cursor's owner is an actor, or `Shared` for callers without a token. Release 0.1 stored
//! cursors without an owner. A caller who has no cursor of that name inherits such an unowned one.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{
    AdminReply, CursorCallerIdentity, CursorInfo, CursorMove, CursorSelector, StreamListing,
    check_name,
};
use embarcadero_protocol::tenant::{share_used_up, tenant_share};
use embarcadero_protocol::{
    ClientIdentity, CursorOwner, Error, ErrorCode, MetadataRecord, NamedCursorId, Result,
    StreamDescription, StreamId, StreamScope, StreamSeq,
};
use embarcadero_storage::metadata::SavedCursors;

use super::{AdminService, cursor_lag, streams};

/// The most cursors that one entry moves or deletes.
pub(super) const CURSORS_PER_ENTRY: usize = 32;
/// The most cursors that a listing copies under the metadata's lock, which the journal agent needs.
pub(super) const CURSORS_PER_LOCK: usize = 4096;
/// How many cursors get labels of their own in the metrics.
const MAX_NAMED_CURSORS: usize = 32;
/// How long a listing may read the journal to count lags.
const LISTING_BUDGET: Duration = Duration::from_secs(1);
/// The same budget for looking up one cursor. It is short because starting readers queue behind it.
const LOOKUP_BUDGET: Duration = Duration::from_millis(10);

/// A cursor that matches a call, before its lag and its stream's name are looked up.
struct MatchedCursor {
    key: NamedCursorId,
    ownership: CursorInheritance,
    position: u64,
}

/// Where a cursor's position comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CursorInheritance {
    Owned,
    /// The key's owner has no cursor yet, and inherits the position of an unowned one.
    Inherited,
    /// The unowned cursor itself. Its key has the owner `Shared`.
    Unowned,
}

impl MatchedCursor {
    /// Whether others may have made the cursor, so that only its stream's members may see it.
    fn needs_membership(&self) -> bool {
        self.ownership != CursorInheritance::Owned || self.key.owner == CursorOwner::Shared
    }
}

struct DescribedCursor {
    key: NamedCursorId,
    info: CursorInfo,
    /// Whether the cursor is shared or unowned, and in a public stream.
    is_public: bool,
}

fn reply(described: Vec<DescribedCursor>) -> AdminReply {
    AdminReply::Cursors(described.into_iter().map(|cursor| cursor.info).collect())
}

/// The part of the cursors' state that the metrics show.
#[derive(Debug, Default)]
pub struct CursorLags {
    pub count: usize,
    /// The cursors that are furthest behind, of those whose names may be shown, with the largest
    /// lag first.
    pub named: Vec<CursorInfo>,
    /// The largest lag among the cursors that may not be named.
    pub largest_other_lag: Option<u64>,
}

/// The cursors that a call is about.
struct SelectedCursors<'a> {
    name: &'a str,
    caller: CursorCallerIdentity,
    /// The owner that the call has named, if any.
    owner: Option<CursorOwner>,
}

impl<'a> SelectedCursors<'a> {
    fn new(name: &'a str, of: &CursorSelector) -> Result<Self> {
        check_name("cursor", name, ClientIdentity::MAX_NAME)?;
        let caller = of.caller.clone().unwrap_or_else(|| {
            let local = CursorCallerIdentity::local(embarcadero_io::process_actor());
            CursorCallerIdentity {
                actor: of.actor.clone().unwrap_or(local.actor),
                ..local
            }
        });
        let owner = match of.owner.as_deref() {
            None => None,
            Some(CursorOwner::SHARED) => Some(CursorOwner::Shared),
            Some(CursorOwner::UNOWNED) => {
                return Err(
                    Error::invalid("an unowned cursor can only be listed or deleted")
                        .with_help("use --actor to name the actor whose cursor you mean"),
                );
            }
            Some(actor) => {
                streams::check_actor(actor)?;
                Some(CursorOwner::Actor(actor.into()))
            }
        };
        Ok(Self {
            name,
            caller,
            owner,
        })
    }

    fn key(&self, scope: StreamScope) -> NamedCursorId {
        let owner = self
            .owner
            .clone()
            .unwrap_or_else(|| self.caller.owner_in(scope));
        NamedCursorId {
            name: self.name.into(),
            scope,
            owner,
        }
    }

    fn find(&self, cursors: &SavedCursors, scope: StreamScope) -> Option<MatchedCursor> {
        let key = self.key(scope);
        // Whether another actor's readers have a token is unknown, so assume that they have none.
        let has_token = self.caller.has_token && key.owner == self.caller.owner_in(scope);
        let position = cursors.position(&key, has_token)?;
        let ownership = if cursors.owned.contains_key(&key) {
            CursorInheritance::Owned
        } else {
            CursorInheritance::Inherited
        };
        Some(MatchedCursor {
            key,
            ownership,
            position,
        })
    }

    /// Whether the caller is an admin who has not said whose cursor is meant.
    fn is_admin_without_owner(&self) -> bool {
        self.caller.is_admin && self.owner.is_none()
    }

    /// Another owner that has a cursor of this name, in `scope` or else in any.
    fn other_owner(&self, cursors: &SavedCursors, scope: Option<StreamScope>) -> Option<String> {
        let is_wanted = |other: StreamScope| scope.is_none_or(|scope| scope == other);
        let mut owned = cursors.named(self.name);
        if let Some(key) = owned.find(|key| is_wanted(key.scope) && **key != self.key(key.scope)) {
            return Some(key.owner.as_str().into());
        }
        let mut scopes = cursors.scopes_of(self.name).into_iter();
        let others_inherit = scopes
            .any(|scope| is_wanted(scope) && cursors.is_inherited_by_others(&self.key(scope)));
        others_inherit.then(|| CursorOwner::UNOWNED.into())
    }

    /// The actor that must be a member of a private stream for the call to reach its cursors.
    fn required_member(&self, of: &CursorSelector) -> Option<String> {
        if self.caller.is_admin {
            of.actor.clone()
        } else {
            Some(self.caller.actor.clone())
        }
    }
}

/// The scope that a call names, if any. Fails if `member` is given and may not use the stream.
fn named_scope(
    admin: &AdminService,
    of: &CursorSelector,
    member: Option<String>,
) -> Result<Option<StreamScope>> {
    admin.require_journal()?;
    if of.all {
        return Ok(Some(StreamScope::All));
    }
    if let Some(prefixes) = &of.prefixes {
        return Ok(Some(StreamScope::several(prefixes)));
    }
    let is_tenant = of.caller.as_ref().is_some_and(|caller| caller.is_tenant);
    match of.stream.as_deref() {
        None => Ok(None),
        Some(StreamId::DEFAULT_NAME) if !is_tenant => Ok(Some(StreamScope::DEFAULT)),
        Some(name) => {
            let listing = streams::find(admin, name.into(), member)?;
            Ok(Some(StreamScope::Stream(listing.streams[0].id)))
        }
    }
}

/// Looks up each scope's stream, with the rights of the actor paired with it. The scope of all
/// streams is described as the default stream holding every record.
fn scope_rows(
    admin: &AdminService,
    scopes: &[(StreamScope, Option<String>)],
) -> Result<Vec<StreamDescription>> {
    let metadata = admin.metadata.lock();
    let records = metadata.records;
    let has_one_open_stream =
        metadata.last_stream() == StreamId::DEFAULT && !metadata.may_have_private_stream;
    drop(metadata);
    let whole_log = StreamDescription {
        name: StreamId::DEFAULT_NAME.into(),
        allowed: true,
        last_seq: StreamSeq(records),
        ..StreamDescription::default()
    };
    let mut rows = vec![whole_log; scopes.len()];
    let mut indexes = Vec::new();
    let mut wanted = Vec::new();
    for (index, (scope, actor)) in scopes.iter().enumerate() {
        // The sequencer is asked only if the log's own count is not the stream's.
        if let StreamScope::Stream(id) = *scope
            && !has_one_open_stream
        {
            indexes.push(index);
            wanted.push((id, actor.clone()));
        }
    }
    for (index, row) in indexes
        .into_iter()
        .zip(streams::rows_for_actors(admin, &wanted)?)
    {
        rows[index] = row;
    }
    Ok(rows)
}

/// Describes cursors to a caller. A caller who is not an admin is not shown the shared or
/// inherited cursors of streams that they may not use.
fn describe(
    admin: &AdminService,
    cursors: Vec<MatchedCursor>,
    caller: Option<&CursorCallerIdentity>,
    deadline: Instant,
) -> Result<Vec<DescribedCursor>> {
    let restricted = caller.filter(|caller| !caller.is_admin);
    let is_tenant = caller.is_some_and(|caller| caller.is_tenant);
    let reader_of = |key: &NamedCursorId| match &key.owner {
        CursorOwner::Actor(actor) => Some(actor.clone()),
        CursorOwner::Shared => restricted.map(|caller| caller.actor.clone()),
    };
    let scopes: Vec<_> = cursors
        .iter()
        .map(|cursor| (cursor.key.scope, reader_of(&cursor.key)))
        .collect();
    let mut described = Vec::new();
    for (found, row) in cursors.into_iter().zip(scope_rows(admin, &scopes)?) {
        if restricted.is_some() && !row.allowed && found.needs_membership() {
            continue;
        }
        let MatchedCursor {
            key,
            ownership,
            position,
        } = found;
        let lag = match (&key.owner, key.scope) {
            // A tenant's lag counts only the records that it may read.
            (CursorOwner::Actor(actor), scope)
                if scope == StreamScope::All || (is_tenant && scope.counts_all_streams()) =>
            {
                let with_unknown = restricted.is_none();
                cursor_lag::in_all_streams(
                    admin,
                    actor,
                    &key.name,
                    position,
                    with_unknown,
                    deadline,
                )?
            }
            _ if row.allowed => row.last_seq.0.saturating_sub(position),
            _ => 0,
        };
        let own = caller.map_or(CursorOwner::Shared, |caller| caller.owner_in(key.scope));
        let is_public =
            key.owner == CursorOwner::Shared && !key.scope.counts_all_streams() && !row.private;
        let actor = if ownership == CursorInheritance::Unowned {
            Some(CursorOwner::UNOWNED.into())
        } else {
            (key.owner != own).then(|| key.owner.as_str().into())
        };
        let stream = (!key.scope.counts_all_streams()).then_some(row.name);
        let mut info = CursorInfo::new(key.name.clone(), stream, StreamSeq(position), lag, actor);
        info.several = matches!(key.scope, StreamScope::Several(_));
        info.prefixes_hash = key.scope.prefixes_hash();
        described.push(DescribedCursor {
            key,
            info,
            is_public,
        });
    }
    Ok(described)
}

/// Only the shared and the unowned cursors of public streams can be named.
pub(super) fn lags(admin: &AdminService, shows_public_names: bool) -> Result<CursorLags> {
    let mut lags = CursorLags::default();
    describe_all(admin, None, |page| {
        lags.count += page.len();
        for DescribedCursor {
            info, is_public, ..
        } in page
        {
            if is_public && shows_public_names {
                lags.named.push(info);
            } else if !info.several {
                // The lag of a cursor of several streams counts records that its readers do not
                // want.
                lags.largest_other_lag = lags.largest_other_lag.max(Some(info.lag));
            }
        }
        lags.named.sort_by_key(|cursor| Reverse(cursor.lag));
        lags.named.truncate(MAX_NAMED_CURSORS);
    })?;
    Ok(lags)
}

pub(super) fn list(
    admin: &AdminService,
    caller: Option<&CursorCallerIdentity>,
) -> Result<AdminReply> {
    let mut listed = Vec::new();
    describe_all(admin, caller, |page| listed.extend(page))?;
    listed.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(reply(listed))
}

/// Describes the caller's own cursors, or every cursor for an admin and for `None`, a page at a
/// time.
fn describe_all(
    admin: &AdminService,
    caller: Option<&CursorCallerIdentity>,
    mut take_page: impl FnMut(Vec<DescribedCursor>),
) -> Result<()> {
    admin.require_journal()?;
    let deadline = Instant::now() + LISTING_BUDGET;
    let sees_all = caller.is_none_or(|caller| caller.is_admin);
    let mut listed = Vec::new();
    let mut after = Bound::Unbounded;
    loop {
        let metadata = admin.metadata.lock();
        let rest = metadata.cursors.owned.range((after, Bound::Unbounded));
        let mut last = None;
        for (key, &position) in rest.take(CURSORS_PER_LOCK) {
            if sees_all || caller.is_some_and(|caller| caller.owner_in(key.scope) == key.owner) {
                listed.push(MatchedCursor {
                    key: key.clone(),
                    ownership: CursorInheritance::Owned,
                    position,
                });
            }
            last = Some(key);
        }
        let Some(last) = last else { break };
        after = Bound::Excluded(last.clone());
        drop(metadata);
        if listed.len() >= CURSORS_PER_LOCK {
            take_page(describe(
                admin,
                std::mem::take(&mut listed),
                caller,
                deadline,
            )?);
        }
        std::thread::yield_now();
    }
    let metadata = admin.metadata.lock();
    for ((name, scope), cursor) in &metadata.cursors.unowned {
        let key = |owner| NamedCursorId {
            name: name.clone(),
            scope: *scope,
            owner,
        };
        let position = cursor.position;
        let Some(caller) = caller.filter(|_| !sees_all) else {
            listed.push(MatchedCursor {
                key: key(CursorOwner::Shared),
                ownership: CursorInheritance::Unowned,
                position,
            });
            continue;
        };
        let key = key(caller.owner_in(*scope));
        if metadata.cursors.inherited(&key, caller.has_token).is_some() {
            listed.push(MatchedCursor {
                key,
                ownership: CursorInheritance::Inherited,
                position,
            });
        }
    }
    drop(metadata);
    take_page(describe(admin, listed, caller, deadline)?);
    Ok(())
}

pub(super) fn get(admin: &AdminService, name: String, of: &CursorSelector) -> Result<AdminReply> {
    let selection = SelectedCursors::new(&name, of)?;
    let scope =
        named_scope(admin, of, selection.required_member(of))?.unwrap_or(StreamScope::DEFAULT);
    let found = selection
        .find(&admin.metadata.lock().cursors, scope)
        .into_iter()
        .collect();
    describe(
        admin,
        found,
        Some(&selection.caller),
        Instant::now() + LOOKUP_BUDGET,
    )
    .map(reply)
}

/// The existing cursors of a selection, except those that the caller may not see.
fn existing(admin: &AdminService, selection: &SelectedCursors) -> Result<Vec<MatchedCursor>> {
    let metadata = admin.metadata.lock();
    let scopes = metadata.cursors.scopes_of(selection.name).into_iter();
    let found: Vec<_> = scopes
        .filter_map(|scope| selection.find(&metadata.cursors, scope))
        .collect();
    drop(metadata);
    let caller = &selection.caller;
    if caller.is_admin || !found.iter().any(MatchedCursor::needs_membership) {
        return Ok(found);
    }
    let scopes: Vec<_> = found
        .iter()
        .map(|cursor| (cursor.key.scope, Some(caller.actor.clone())))
        .collect();
    let mut visible = Vec::new();
    for (cursor, row) in found.into_iter().zip(scope_rows(admin, &scopes)?) {
        if row.allowed || !cursor.needs_membership() {
            visible.push(cursor);
        }
    }
    Ok(visible)
}

/// The scope of a selection's only cursor, or the default stream if it has none.
fn implied_scope(admin: &AdminService, selection: &SelectedCursors) -> Result<StreamScope> {
    match &existing(admin, selection)?[..] {
        [] => Ok(StreamScope::DEFAULT),
        [only] => Ok(only.key.scope),
        _ => Err(
            Error::invalid(format!("there are several cursors {:?}", selection.name))
                .with_help("say which with --stream, --all, --prefix or --several"),
        ),
    }
}

/// Refuses to create a cursor for an admin that probably means to move another owner's.
fn require_own_or_new(
    admin: &AdminService,
    selection: &SelectedCursors,
    scope: Option<StreamScope>,
) -> Result<()> {
    let cursors = &admin.metadata.lock().cursors;
    let has_own = cursors.named(selection.name).any(|key| {
        scope.is_none_or(|scope| scope == key.scope) && *key == selection.key(key.scope)
    });
    if has_own {
        return Ok(());
    }
    let Some(other) = selection.other_owner(cursors, scope) else {
        return Ok(());
    };
    let name = selection.name;
    let own = selection
        .caller
        .owner_in(scope.unwrap_or(StreamScope::DEFAULT));
    let why = if other == CursorOwner::UNOWNED {
        format!("the cursor {name:?} is unowned, so --actor must say whose cursor you mean")
    } else {
        format!("the cursor {name:?} belongs to {other:?}, so --actor must say whose you mean")
    };
    Err(Error::invalid(why).with_help(format!(
        "add --actor with the reader's actor, or `--actor {}` for a cursor of your own",
        own.as_str()
    )))
}

/// Creates or moves cursors, with one wait for the disk. A move that is refused stops no other.
pub(super) fn set(admin: &AdminService, moves: Vec<CursorMove>) -> Result<AdminReply> {
    let mut accepted = Vec::new();
    let mut outcomes = Vec::new();
    let mut created = BTreeSet::new();
    for cursor_move in &moves {
        match check_move(admin, cursor_move, &mut created) {
            Ok(key) => {
                accepted.push((key, cursor_move.position));
                outcomes.push(None);
            }
            // Each further move would wait as long for a server that is stuck.
            Err(error) if !(admin.writer.is_running)() || is_stuck(&error, cursor_move, admin) => {
                return Err(error);
            }
            Err(error) => outcomes.push(Some(error)),
        }
    }
    if !accepted.is_empty() {
        let records = accepted.chunks(CURSORS_PER_ENTRY);
        let records = records.map(|moves| MetadataRecord::SetOwnedCursors(moves.to_vec()));
        admin.write_metadata_records(records.collect())?;
    }
    Ok(AdminReply::Outcomes(outcomes))
}

/// True if a move has failed because the sequencer or the disk has not answered in time.
fn is_stuck(error: &Error, cursor_move: &CursorMove, admin: &AdminService) -> bool {
    match error.code() {
        ErrorCode::OutcomeUnknown => true,
        ErrorCode::NoServer => !is_from_other_incarnation(cursor_move, admin),
        _ => false,
    }
}

fn is_from_other_incarnation(cursor_move: &CursorMove, admin: &AdminService) -> bool {
    let current = admin.writer.region.identity().incarnation;
    cursor_move
        .seen_in
        .is_some_and(|seen_in| seen_in != current)
}

/// Returns the id of the cursor to move, or why the move is refused. `created` has the cursors that
/// earlier moves of the same call will create.
fn check_move(
    admin: &AdminService,
    cursor_move: &CursorMove,
    created: &mut BTreeSet<NamedCursorId>,
) -> Result<NamedCursorId> {
    let &CursorMove {
        ref name,
        ref of,
        position,
        seen_in,
    } = cursor_move;
    let selection = SelectedCursors::new(name, of)?;
    let member = selection.required_member(of);
    let named_scope = named_scope(admin, of, member.clone())?;
    if seen_in.is_none() && selection.is_admin_without_owner() {
        require_own_or_new(admin, &selection, named_scope)?;
    }
    let scope = match named_scope {
        Some(scope) => scope,
        // Only readers set `seen_in`, and a reader that names no stream reads the default one.
        None if seen_in.is_some() => StreamScope::DEFAULT,
        None => implied_scope(admin, &selection)?,
    };
    let key = selection.key(scope);
    if scope.counts_all_streams() && key.owner == CursorOwner::Shared {
        let streams = if scope == StreamScope::All {
            "all"
        } else {
            "several"
        };
        return Err(
            Error::invalid(format!("a cursor of {streams} streams is never shared"))
                .with_help("name its actor with --actor"),
        );
    }
    if is_from_other_incarnation(cursor_move, admin) {
        return Err(Error::unavailable(
            "the server has restarted since the record at that position was read",
        ));
    }
    let last = || {
        let row = scope_rows(admin, &[(scope, member.clone())])?.remove(0);
        match &member {
            Some(actor) if !row.allowed => Err(StreamListing::not_a_member(&row.name, actor)),
            _ => Ok(row.last_seq.0),
        }
    };
    // The record may be ordered but not yet counted in the metadata, so wait and check again.
    if position > last()? {
        admin.writer.wait_until_ordered_is_applied()?;
        let last = last()?;
        if position > last {
            return Err(Error::invalid(format!(
                "a cursor cannot be at record {position}: the last is {last}"
            )));
        }
    }
    let mut metadata = admin.metadata.lock();
    if selection.find(&metadata.cursors, scope).is_none() && !created.contains(&key) {
        metadata.drop_deleted_streams();
        let max_cursors = admin.max_cursors;
        if metadata.cursors.owned.len() + created.len() >= max_cursors {
            let why = format!("the log has {max_cursors} cursors already");
            return Err(Error::new(ErrorCode::TableFull, why)
                .with_help("delete one with `embarcadero cursor delete`, or raise cursors.max"));
        }
        let own = || {
            let pending = created.iter().filter(|other| other.owner == key.owner);
            metadata.cursors.count_of(&key.owner) + pending.count()
        };
        let used = metadata.cursors.owned.len() + created.len();
        if selection.caller.is_tenant && own() >= tenant_share(max_cursors, used) {
            return Err(share_used_up("cursors.max"));
        }
        created.insert(key.clone());
    }
    Ok(key)
}

pub(super) fn delete(
    admin: &AdminService,
    name: String,
    of: &CursorSelector,
) -> Result<AdminReply> {
    if of.owner.as_deref() == Some(CursorOwner::UNOWNED) {
        return delete_unowned(admin, name, of);
    }
    let selection = SelectedCursors::new(&name, of)?;
    // A token's actor may delete its cursor in a stream that it is no longer a member of.
    let member = selection
        .required_member(of)
        .filter(|_| !selection.caller.has_token);
    let unknown_cursor = || {
        Error::new(
            ErrorCode::UnknownCursor,
            format!("there is no cursor {name:?}"),
        )
    };
    let scope = named_scope(admin, of, member).map_err(|error| {
        // A tenant must not learn whether the stream exists.
        if selection.caller.is_tenant && error.code() == ErrorCode::UnknownStream {
            unknown_cursor()
        } else {
            error
        }
    })?;
    let mut found = existing(admin, &selection)?;
    found.retain(|cursor| scope.is_none_or(|scope| scope == cursor.key.scope));
    if found.is_empty() {
        let error = unknown_cursor();
        let other = selection.other_owner(&admin.metadata.lock().cursors, scope);
        return Err(match other.filter(|_| selection.caller.is_admin) {
            Some(other) => error.with_help(format!(
                "there is another cursor of that name; to delete it, add `--actor {other}`"
            )),
            None => error,
        });
    }
    let mut keys = Vec::new();
    for MatchedCursor { key, ownership, .. } in found {
        if key.scope.counts_all_streams() {
            admin.cursor_lag_cache.invalidate(key.owner.as_str());
        }
        // An admin's listing shows the unowned cursor and not the inherited one, so the admin
        // means the unowned cursor.
        if ownership == CursorInheritance::Inherited && selection.is_admin_without_owner() {
            admin.write_metadata(MetadataRecord::DeleteCursor {
                name: key.name,
                scope: key.scope,
            })?;
        } else {
            keys.push(key);
        }
    }
    // A name can have a cursor in every stream, and each record must fit the server's lane.
    for keys in keys.chunks(CURSORS_PER_ENTRY) {
        admin.write_metadata(MetadataRecord::DeleteOwnedCursors(keys.to_vec()))?;
    }
    Ok(AdminReply::Done)
}

/// Deletes a name's unowned cursors for all who inherit them. Only an admin gets here, because
/// only an admin can name an owner.
fn delete_unowned(admin: &AdminService, name: String, of: &CursorSelector) -> Result<AdminReply> {
    let scope = named_scope(admin, of, None)?;
    let metadata = admin.metadata.lock();
    let exists = metadata
        .cursors
        .unowned
        .keys()
        .any(|(cursor_name, cursor_scope)| {
            *cursor_name == name && scope.is_none_or(|scope| scope == *cursor_scope)
        });
    drop(metadata);
    if !exists {
        let why = format!("there is no unowned cursor {name:?}");
        return Err(Error::new(ErrorCode::UnknownCursor, why));
    }
    admin.write_metadata(match scope {
        Some(scope) => MetadataRecord::DeleteCursor { name, scope },
        None => MetadataRecord::DeleteCursors { name },
    })
}
