//! The calls about cursors. An owner can have one cursor of a name in each stream, and one in all
//! of them together.

use std::time::{Duration, Instant};

use super::streams::check_actor;
use super::{Admin, check_name};
use crate::client::admin::{CursorCaller, CursorInfo, CursorOf, Listing, Reply};
use crate::protocol::{CursorKey, CursorOwner, Memo, Origin, Scope, StreamId, StreamSeq};
use crate::streams::StreamRow;
use crate::{Error, ErrorCode, Result};

const MAX_CURSORS: usize = 65_536;
/// The most cursors that one entry deletes.
const KEYS_IN_MEMO: usize = 32;
/// How long a listing may read the journal to count lags.
const LISTING_BUDGET: Duration = Duration::from_secs(1);
/// The same for the lookup of one cursor, behind which other readers wait to start.
const LOOKUP_BUDGET: Duration = Duration::from_millis(10);

struct Described {
    info: CursorInfo,
    /// Whether the cursor is shared and in a public stream.
    is_public: bool,
}

fn reply(described: Vec<Described>) -> Reply {
    Reply::Cursors(described.into_iter().map(|cursor| cursor.info).collect())
}

/// Every cursor, by whether its name is a secret.
#[derive(Debug, Default)]
pub struct CursorsByVisibility {
    /// The shared cursors of public streams.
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
            let local = CursorCaller::local();
            CursorCaller { actor: of.actor.clone().unwrap_or(local.actor), ..local }
        });
        let owner = match of.owner.as_deref() {
            None => None,
            Some(CursorOwner::SHARED) => Some(CursorOwner::Shared),
            Some(actor) => {
                check_actor(actor)?;
                Some(CursorOwner::Actor(actor.into()))
            }
        };
        Ok(Self { name, caller, owner })
    }

    fn key(&self, scope: Scope) -> CursorKey {
        let owner = self.owner.clone().unwrap_or_else(|| self.caller.owner_in(scope));
        CursorKey { name: self.name.into(), scope, owner }
    }

    /// The actor that must be a member of a private stream for the call to reach its cursors.
    fn member(&self, of: &CursorOf) -> Option<String> {
        if self.caller.is_admin { of.actor.clone() } else { Some(self.caller.actor.clone()) }
    }
}

impl Admin {
    /// The scope that a call names, if it names one. With a `member`, that actor must be allowed to use it.
    fn named_scope(&self, of: &CursorOf, member: Option<String>) -> Result<Option<Scope>> {
        self.require_journal()?;
        Ok(match of.stream.as_deref() {
            _ if of.all => Some(Scope::All),
            None => None,
            Some(StreamId::DEFAULT_NAME) => Some(Scope::DEFAULT),
            Some(stream) => Some(Scope::Stream(self.stream(stream.into(), member)?.streams[0].id)),
        })
    }

    /// Each scope's stream, as it is to the actor that comes with it. All streams together are
    /// described as the default stream with every record.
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

    /// Describes cursors to a caller. Unless it is an admin, those in streams that it may not use
    /// are left out if they are shared.
    fn describe(
        &self,
        cursors: Vec<(CursorKey, u64)>,
        caller: Option<&CursorCaller>,
        budget: Duration,
    ) -> Result<Vec<Described>> {
        let deadline = Instant::now() + budget;
        let restricted = caller.filter(|caller| !caller.is_admin);
        let reader_of = |key: &CursorKey| match &key.owner {
            CursorOwner::Actor(actor) => Some(actor.clone()),
            CursorOwner::Shared => restricted.map(|caller| caller.actor.clone()),
        };
        let scopes: Vec<_> = cursors.iter().map(|(key, _)| (key.scope, reader_of(key))).collect();
        let mut described = Vec::new();
        for ((key, position), row) in cursors.into_iter().zip(self.scope_rows(&scopes)?) {
            let lag = match (&key.owner, key.scope) {
                (CursorOwner::Shared, _) if restricted.is_some() && !row.allowed => continue,
                (CursorOwner::Actor(actor), Scope::All) => {
                    self.lag_in_all(actor, &key.name, position, deadline)?
                }
                _ if row.allowed => row.last_seq.0.saturating_sub(position),
                _ => 0,
            };
            let own = caller.map_or(CursorOwner::Shared, |caller| caller.owner_in(key.scope));
            let is_public =
                key.owner == CursorOwner::Shared && key.scope != Scope::All && !row.private;
            let info = CursorInfo {
                stream: (key.scope != Scope::All).then_some(row.name),
                position: StreamSeq(position),
                lag,
                actor: (key.owner != own).then(|| key.owner.as_str().into()),
                name: key.name,
            };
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
                listed.push((key.clone(), position));
            }
        }
        for ((name, scope), cursor) in &registry.cursors.unowned {
            let key = |owner| CursorKey { name: name.clone(), scope: *scope, owner };
            let own = caller.map(|caller| key(caller.owner_in(*scope)));
            if let Some(own) = own.filter(|own| registry.cursors.inherited(own).is_some()) {
                listed.push((own, cursor.position));
            } else if sees_all && cursor.superseded_for.is_empty() {
                listed.push((key(CursorOwner::Shared), cursor.position));
            }
        }
        drop(registry);
        listed.sort_unstable();
        self.describe(listed, caller, LISTING_BUDGET)
    }

    pub(super) fn cursor(&self, name: String, of: &CursorOf) -> Result<Reply> {
        let selection = Selection::new(&name, of)?;
        let scope = self.named_scope(of, selection.member(of))?.unwrap_or(Scope::DEFAULT);
        let key = selection.key(scope);
        let position = self.registry.lock().cursors.position(&key);
        let found = position.map(|position| (key, position)).into_iter().collect();
        self.describe(found, Some(&selection.caller), LOOKUP_BUDGET).map(reply)
    }

    /// The cursors that exist of a selection, but for shared ones that the caller may not use.
    fn existing(&self, selection: &Selection) -> Result<Vec<CursorKey>> {
        let mut keys = Vec::new();
        let registry = self.registry.lock();
        for scope in registry.cursors.scopes_of(selection.name) {
            let key = selection.key(scope);
            if registry.cursors.position(&key).is_some() {
                keys.push(key);
            }
        }
        drop(registry);
        let caller = &selection.caller;
        if caller.is_admin || caller.has_token {
            return Ok(keys);
        }
        let scopes: Vec<_> =
            keys.iter().map(|key| (key.scope, Some(caller.actor.clone()))).collect();
        let rows = self.scope_rows(&scopes)?;
        Ok(keys.into_iter().zip(rows).filter(|(_, row)| row.allowed).map(|(key, _)| key).collect())
    }

    /// The scope of a selection's only cursor, or the default stream if it has none.
    fn implied_scope(&self, selection: &Selection) -> Result<Scope> {
        match &self.existing(selection)?[..] {
            [] => Ok(Scope::DEFAULT),
            [only] => Ok(only.scope),
            _ => Err(Error::invalid(format!("there are several cursors {:?}", selection.name))
                .with_help("say which with --stream or --all")),
        }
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
        let scope = match self.named_scope(of, member.clone())? {
            Some(scope) => scope,
            // A reader's call is never for whichever cursor there is.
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
        // The record may be ordered, and not yet counted.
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
        if registry.cursors.owned.len() >= MAX_CURSORS && registry.cursors.position(&key).is_none()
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
        let selection = Selection::new(&name, of)?;
        // A token's actor may delete its cursor in a stream that it is no longer a member of.
        let member = selection.member(of).filter(|_| !selection.caller.has_token);
        let scope = self.named_scope(of, member)?;
        let mut keys = self.existing(&selection)?;
        keys.retain(|key| scope.is_none_or(|scope| scope == key.scope));
        if keys.is_empty() {
            let error =
                Error::new(ErrorCode::UnknownCursor, format!("there is no cursor {name:?}"));
            let registry = self.registry.lock();
            let other = registry.cursors.named(&name).find(|key| **key != selection.key(key.scope));
            return Err(match other.filter(|_| selection.caller.is_admin) {
                Some(key) => error.with_help(format!(
                    "{:?} has a cursor of that name; name its actor with --actor",
                    key.owner.as_str()
                )),
                None => error,
            });
        }
        for key in keys.iter().filter(|key| key.scope == Scope::All) {
            self.backlogs.forget(key.owner.as_str());
        }
        // A name can have a cursor in every stream, and a memo must fit the server's lane.
        for keys in keys.chunks(KEYS_IN_MEMO) {
            self.record(Memo::DeleteOwnedCursors(keys.to_vec()))?;
        }
        Ok(Reply::Done)
    }
}
