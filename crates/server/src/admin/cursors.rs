//! The calls about cursors. An owner can have one cursor of a name in each stream, and one in all
//! of them together.

use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{CursorCaller, CursorInfo, CursorOf, Listing, Reply};
use embarcadero_protocol::{
    CursorKey, CursorOwner, Error, ErrorCode, Memo, Origin, Result, Scope, StreamId, StreamRow,
    StreamSeq,
};

use super::streams::check_actor;
use super::{Admin, check_name};
use crate::persistence::Cursors;

const MAX_CURSORS: usize = 65_536;
/// The most cursors that one entry deletes.
const KEYS_IN_MEMO: usize = 32;
/// How long a listing may read the journal to count lags.
const LISTING_BUDGET: Duration = Duration::from_secs(1);
/// The same budget for looking up one cursor. It is short because starting readers queue behind it.
const LOOKUP_BUDGET: Duration = Duration::from_millis(10);

/// A cursor that is to be described.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Found {
    key: CursorKey,
    source: Source,
    position: u64,
}

/// Where a cursor's position comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Owned,
    /// An unowned cursor stands in for the key.
    Inherited,
    /// The unowned cursor itself. Its key has the owner `Shared`.
    Unowned,
}

impl Found {
    /// Whether others may have made the cursor, so that only its stream's members may see it.
    fn needs_membership(&self) -> bool {
        self.source != Source::Owned || self.key.owner == CursorOwner::Shared
    }
}

struct Described {
    info: CursorInfo,
    /// Whether the cursor is shared or unowned, and in a public stream.
    is_public: bool,
}

fn reply(described: Vec<Described>) -> Reply {
    Reply::Cursors(described.into_iter().map(|cursor| cursor.info).collect())
}

/// Every cursor, divided by whether its name may be shown to anyone.
#[derive(Debug, Default)]
pub struct CursorsByVisibility {
    /// The shared and the unowned cursors of public streams.
    pub public: Vec<CursorInfo>,
    pub private: Vec<CursorInfo>,
}

/// The cursors that a call is about.
struct Selection<'a> {
    name: &'a str,
    caller: CursorCaller,
    /// The owner that the call has named, if any.
    owner: Option<CursorOwner>,
}

impl<'a> Selection<'a> {
    fn new(name: &'a str, of: &CursorOf) -> Result<Self> {
        check_name("cursor", name, Origin::MAX_NAME)?;
        let caller = of.caller.clone().unwrap_or_else(|| {
            let local = CursorCaller::local(embarcadero_io::actor());
            CursorCaller {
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
                        .with_help("name the actor whose reader is meant with --actor"),
                );
            }
            Some(actor) => {
                check_actor(actor)?;
                Some(CursorOwner::Actor(actor.into()))
            }
        };
        Ok(Self {
            name,
            caller,
            owner,
        })
    }

    fn key(&self, scope: Scope) -> CursorKey {
        let owner = self
            .owner
            .clone()
            .unwrap_or_else(|| self.caller.owner_in(scope));
        CursorKey {
            name: self.name.into(),
            scope,
            owner,
        }
    }

    fn find(&self, cursors: &Cursors, scope: Scope) -> Option<Found> {
        let key = self.key(scope);
        // Whether another actor's readers have a token is unknown, so assume that they have none.
        let has_token = self.caller.has_token && key.owner == self.caller.owner_in(scope);
        let position = cursors.position(&key, has_token)?;
        let source = if cursors.owned.contains_key(&key) {
            Source::Owned
        } else {
            Source::Inherited
        };
        Some(Found {
            key,
            source,
            position,
        })
    }

    /// Whether the caller is an admin who has not said whose cursor is meant.
    fn is_admins_default(&self) -> bool {
        self.caller.is_admin && self.owner.is_none()
    }

    /// Another owner that has a cursor of this name, in `scope` or else in any.
    fn other_owner(&self, cursors: &Cursors, scope: Option<Scope>) -> Option<String> {
        let is_wanted = |other: Scope| scope.is_none_or(|scope| scope == other);
        let mut owned = cursors.named(self.name);
        if let Some(key) = owned.find(|key| is_wanted(key.scope) && **key != self.key(key.scope)) {
            return Some(key.owner.as_str().into());
        }
        let mut scopes = cursors.scopes_of(self.name).into_iter();
        let has_heir = scopes.any(|it| is_wanted(it) && cursors.has_other_heir(&self.key(it)));
        has_heir.then(|| CursorOwner::UNOWNED.into())
    }

    /// The actor that must be a member of a private stream for the call to reach its cursors.
    fn member(&self, of: &CursorOf) -> Option<String> {
        if self.caller.is_admin {
            of.actor.clone()
        } else {
            Some(self.caller.actor.clone())
        }
    }
}

impl Admin {
    /// The scope that a call names, if any. Fails if `member` is given and may not use the stream.
    fn named_scope(&self, of: &CursorOf, member: Option<String>) -> Result<Option<Scope>> {
        self.require_journal()?;
        Ok(match of.stream.as_deref() {
            _ if of.all => Some(Scope::All),
            None => None,
            Some(StreamId::DEFAULT_NAME) => Some(Scope::DEFAULT),
            Some(stream) => Some(Scope::Stream(
                self.stream(stream.into(), member)?.streams[0].id,
            )),
        })
    }

    /// Looks up each scope's stream, with the rights of the actor paired with it. The scope of all
    /// streams is described as the default stream holding every record.
    fn scope_rows(&self, scopes: &[(Scope, Option<String>)]) -> Result<Vec<StreamRow>> {
        let (records, has_streams) = {
            let registry = self.registry.lock();
            (registry.records, registry.has_streams())
        };
        let whole_log = StreamRow {
            name: StreamId::DEFAULT_NAME.into(),
            allowed: true,
            last_seq: StreamSeq(records),
            ..StreamRow::default()
        };
        let mut rows = vec![whole_log; scopes.len()];
        let mut places = Vec::new();
        let mut wanted = Vec::new();
        for (place, (scope, actor)) in scopes.iter().enumerate() {
            if has_streams && let Scope::Stream(id) = *scope {
                places.push(place);
                wanted.push((id, actor.clone()));
            }
        }
        for (place, row) in places.into_iter().zip(self.rows_for(&wanted)?) {
            rows[place] = row;
        }
        Ok(rows)
    }

    /// Describes cursors to a caller. A caller who is not an admin is not shown the shared or
    /// inherited cursors of streams that they may not use.
    fn describe(
        &self,
        cursors: Vec<Found>,
        caller: Option<&CursorCaller>,
        budget: Duration,
    ) -> Result<Vec<Described>> {
        let deadline = Instant::now() + budget;
        let restricted = caller.filter(|caller| !caller.is_admin);
        let reader_of = |key: &CursorKey| match &key.owner {
            CursorOwner::Actor(actor) => Some(actor.clone()),
            CursorOwner::Shared => restricted.map(|caller| caller.actor.clone()),
        };
        let scopes: Vec<_> = cursors
            .iter()
            .map(|it| (it.key.scope, reader_of(&it.key)))
            .collect();
        let mut described = Vec::new();
        for (found, row) in cursors.into_iter().zip(self.scope_rows(&scopes)?) {
            if restricted.is_some() && !row.allowed && found.needs_membership() {
                continue;
            }
            let Found {
                key,
                source,
                position,
            } = found;
            let lag = match (&key.owner, key.scope) {
                (CursorOwner::Actor(actor), Scope::All) => {
                    self.lag_in_all(actor, &key.name, position, restricted.is_none(), deadline)?
                }
                _ if row.allowed => row.last_seq.0.saturating_sub(position),
                _ => 0,
            };
            let own = caller.map_or(CursorOwner::Shared, |caller| caller.owner_in(key.scope));
            let is_public =
                key.owner == CursorOwner::Shared && key.scope != Scope::All && !row.private;
            let actor = if source == Source::Unowned {
                Some(CursorOwner::UNOWNED.into())
            } else {
                (key.owner != own).then(|| key.owner.as_str().into())
            };
            let stream = (key.scope != Scope::All).then_some(row.name);
            let info = CursorInfo::new(key.name, stream, StreamSeq(position), lag, actor);
            described.push(Described { info, is_public });
        }
        Ok(described)
    }

    pub fn cursors(&self) -> Result<CursorsByVisibility> {
        let mut cursors = CursorsByVisibility::default();
        for Described { info, is_public } in self.describe_all(None)? {
            if is_public {
                cursors.public.push(info);
            } else {
                cursors.private.push(info);
            }
        }
        Ok(cursors)
    }

    pub(super) fn list_cursors(&self, caller: Option<&CursorCaller>) -> Result<Reply> {
        self.describe_all(caller).map(reply)
    }

    fn describe_all(&self, caller: Option<&CursorCaller>) -> Result<Vec<Described>> {
        self.require_journal()?;
        let sees_all = caller.is_none_or(|caller| caller.is_admin);
        let mut listed = Vec::new();
        let registry = self.registry.lock();
        for (key, &position) in &registry.cursors.owned {
            if sees_all || caller.is_some_and(|caller| caller.owner_in(key.scope) == key.owner) {
                listed.push(Found {
                    key: key.clone(),
                    source: Source::Owned,
                    position,
                });
            }
        }
        for ((name, scope), cursor) in &registry.cursors.unowned {
            let key = |owner| CursorKey {
                name: name.clone(),
                scope: *scope,
                owner,
            };
            let position = cursor.position;
            let Some(caller) = caller.filter(|_| !sees_all) else {
                listed.push(Found {
                    key: key(CursorOwner::Shared),
                    source: Source::Unowned,
                    position,
                });
                continue;
            };
            let key = key(caller.owner_in(*scope));
            if registry.cursors.inherited(&key, caller.has_token).is_some() {
                listed.push(Found {
                    key,
                    source: Source::Inherited,
                    position,
                });
            }
        }
        drop(registry);
        listed.sort_unstable();
        self.describe(listed, caller, LISTING_BUDGET)
    }

    pub(super) fn cursor(&self, name: String, of: &CursorOf) -> Result<Reply> {
        let selection = Selection::new(&name, of)?;
        let scope = self
            .named_scope(of, selection.member(of))?
            .unwrap_or(Scope::DEFAULT);
        let found = selection
            .find(&self.registry.lock().cursors, scope)
            .into_iter()
            .collect();
        self.describe(found, Some(&selection.caller), LOOKUP_BUDGET)
            .map(reply)
    }

    /// The existing cursors of a selection, except those that the caller may not see.
    fn existing(&self, selection: &Selection) -> Result<Vec<Found>> {
        let registry = self.registry.lock();
        let scopes = registry.cursors.scopes_of(selection.name).into_iter();
        let found: Vec<_> = scopes
            .filter_map(|scope| selection.find(&registry.cursors, scope))
            .collect();
        drop(registry);
        let caller = &selection.caller;
        if caller.is_admin || !found.iter().any(Found::needs_membership) {
            return Ok(found);
        }
        let scopes: Vec<_> = found
            .iter()
            .map(|it| (it.key.scope, Some(caller.actor.clone())))
            .collect();
        let mut visible = Vec::new();
        for (cursor, row) in found.into_iter().zip(self.scope_rows(&scopes)?) {
            if row.allowed || !cursor.needs_membership() {
                visible.push(cursor);
            }
        }
        Ok(visible)
    }

    /// The scope of a selection's only cursor, or the default stream if it has none.
    fn implied_scope(&self, selection: &Selection) -> Result<Scope> {
        match &self.existing(selection)?[..] {
            [] => Ok(Scope::DEFAULT),
            [only] => Ok(only.key.scope),
            _ => Err(
                Error::invalid(format!("there are several cursors {:?}", selection.name))
                    .with_help("say which with --stream or --all"),
            ),
        }
    }

    /// Refuses to create a cursor for an admin that probably means to move another owner's.
    fn require_own_or_new(&self, selection: &Selection, scope: Option<Scope>) -> Result<()> {
        let cursors = &self.registry.lock().cursors;
        let has_own = cursors.named(selection.name).any(|key| {
            scope.is_none_or(|scope| scope == key.scope) && *key == selection.key(key.scope)
        });
        let Some(other) = selection.other_owner(cursors, scope).filter(|_| !has_own) else {
            return Ok(());
        };
        let name = selection.name;
        let own = selection.caller.owner_in(scope.unwrap_or(Scope::DEFAULT));
        let why = if other == CursorOwner::UNOWNED {
            format!("the cursor {name:?} is unowned, so --actor must say whose reader is meant")
        } else {
            format!("the cursor {name:?} belongs to {other:?}, so --actor must say whose is meant")
        };
        Err(Error::invalid(why).with_help(format!(
            "add --actor with the reader's actor, or `--actor {}` for a cursor of your own",
            own.as_str()
        )))
    }

    pub(super) fn set_cursor(
        &self,
        name: String,
        of: &CursorOf,
        position: u64,
        seen_in: Option<u64>,
    ) -> Result<Reply> {
        let selection = Selection::new(&name, of)?;
        let member = selection.member(of);
        let named_scope = self.named_scope(of, member.clone())?;
        if seen_in.is_none() && selection.is_admins_default() {
            self.require_own_or_new(&selection, named_scope)?;
        }
        let scope = match named_scope {
            Some(scope) => scope,
            // Only readers set `seen_in`, and a reader that names no stream reads the default one.
            None if seen_in.is_some() => Scope::DEFAULT,
            None => self.implied_scope(&selection)?,
        };
        let key = selection.key(scope);
        if scope == Scope::All && key.owner == CursorOwner::Shared {
            return Err(Error::invalid("a cursor of all streams is never shared")
                .with_help("name its actor with --actor"));
        }
        let region = &self.clerk.region;
        if seen_in.is_some_and(|it| it != region.identity().incarnation) {
            return Err(Error::new(
                ErrorCode::NoServer,
                "the server has restarted since that record was read",
            ));
        }
        let last = || {
            let row = self.scope_rows(&[(scope, member.clone())])?.remove(0);
            match &member {
                Some(actor) if !row.allowed => Err(Listing::not_a_member(&row.name, actor)),
                _ => Ok(row.last_seq.0),
            }
        };
        // The record may be ordered but not yet counted in the metadata, so wait and check again.
        if position > last()? {
            let ordered = region.seat().committed();
            self.clerk.wait_until(|| self.clerk.durable() >= ordered)?;
            let last = last()?;
            if position > last {
                return Err(Error::invalid(format!(
                    "a cursor cannot be at record {position}: the last is {last}"
                )));
            }
        }
        let registry = self.registry.lock();
        if registry.cursors.owned.len() >= MAX_CURSORS
            && selection.find(&registry.cursors, scope).is_none()
        {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_CURSORS} cursors already"),
            )
            .with_help("forget one with `embarcadero cursor delete`"));
        }
        drop(registry);
        self.record(Memo::SetOwnedCursor { key, position })
    }

    pub(super) fn delete_cursor(&self, name: String, of: &CursorOf) -> Result<Reply> {
        if of.owner.as_deref() == Some(CursorOwner::UNOWNED) {
            return self.delete_unowned(name, of);
        }
        let selection = Selection::new(&name, of)?;
        // A token's actor may delete its cursor in a stream that it is no longer a member of.
        let member = selection.member(of).filter(|_| !selection.caller.has_token);
        let scope = self.named_scope(of, member)?;
        let mut found = self.existing(&selection)?;
        found.retain(|cursor| scope.is_none_or(|scope| scope == cursor.key.scope));
        if found.is_empty() {
            let error = Error::new(
                ErrorCode::UnknownCursor,
                format!("there is no cursor {name:?}"),
            );
            let other = selection.other_owner(&self.registry.lock().cursors, scope);
            return Err(match other.filter(|_| selection.caller.is_admin) {
                Some(other) => error.with_help(format!(
                    "there is another cursor of that name; to delete it, add `--actor {other}`"
                )),
                None => error,
            });
        }
        let mut keys = Vec::new();
        for Found { key, source, .. } in found {
            if key.scope == Scope::All {
                self.backlogs.forget(key.owner.as_str());
            }
            // An admin's listing shows the unowned cursor and not the inherited one, so the admin
            // means the unowned cursor.
            if source == Source::Inherited && selection.is_admins_default() {
                self.record(Memo::DeleteCursor {
                    name: key.name,
                    scope: key.scope,
                })?;
            } else {
                keys.push(key);
            }
        }
        // A name can have a cursor in every stream, and each record must fit the server's lane.
        for keys in keys.chunks(KEYS_IN_MEMO) {
            self.record(Memo::DeleteOwnedCursors(keys.to_vec()))?;
        }
        Ok(Reply::Done)
    }

    /// Deletes a name's unowned cursors for all who inherit them. Only an admin gets here, because
    /// only an admin can name an owner.
    fn delete_unowned(&self, name: String, of: &CursorOf) -> Result<Reply> {
        let scope = self.named_scope(of, None)?;
        let registry = self.registry.lock();
        let exists = registry
            .cursors
            .unowned
            .keys()
            .any(|(its_name, its_scope)| {
                *its_name == name && scope.is_none_or(|scope| scope == *its_scope)
            });
        drop(registry);
        if !exists {
            let why = format!("there is no unowned cursor {name:?}");
            return Err(Error::new(ErrorCode::UnknownCursor, why));
        }
        self.record(match scope {
            Some(scope) => Memo::DeleteCursor { name, scope },
            None => Memo::DeleteCursors { name },
        })
    }
}
