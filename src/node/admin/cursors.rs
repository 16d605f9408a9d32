//! The calls about cursors. One name can have a cursor in each stream, and one in all of them together.

use super::{Admin, check_name};
use crate::client::admin::{CursorInfo, CursorOf, Reply};
use crate::node::store::Memo;
use crate::protocol::{Origin, Scope, StreamId, StreamSeq};
use crate::{Error, ErrorCode, Result};

const MAX_CURSORS: usize = 65_536;

impl Admin {
    /// The scope that a call names, if it names one and may use that.
    fn scope(
        &self,
        name: &str,
        CursorOf { stream, all, actor }: &CursorOf,
    ) -> Result<Option<Scope>> {
        self.require_journal()?;
        check_name("cursor", name, Origin::MAX_NAME)?;
        Ok(match stream.as_deref() {
            _ if *all => Some(Scope::All),
            // A reader's call is never for whichever cursor there is.
            None => actor.as_ref().map(|_| Scope::DEFAULT),
            Some(StreamId::DEFAULT_NAME) => Some(Scope::DEFAULT),
            Some(stream) => {
                Some(Scope::Stream(self.stream(stream.into(), actor.clone())?.streams[0].id))
            }
        })
    }

    /// Each scope's name and its last record.
    fn ends(&self, scopes: &[Scope]) -> Result<Vec<(Option<String>, u64)>> {
        let (records, has_streams) = {
            let registry = self.registry.lock();
            (registry.records, registry.has_streams())
        };
        let id = |scope: &Scope| {
            if let Scope::Stream(id) = *scope { Some(id).filter(|_| has_streams) } else { None }
        };
        let mut rows = self.rows(scopes.iter().filter_map(id).collect())?.into_iter();
        let end = |scope: &Scope| match id(scope).and_then(|_| rows.next()) {
            Some(row) => (Some(row.name), row.last_seq.0),
            None => ((*scope != Scope::All).then(|| StreamId::DEFAULT_NAME.into()), records),
        };
        Ok(scopes.iter().map(end).collect())
    }

    fn describe(&self, cursors: Vec<((String, Scope), u64)>) -> Result<Reply> {
        let ends = self.ends(&cursors.iter().map(|((_, scope), _)| *scope).collect::<Vec<_>>())?;
        let describe = |(((name, _), position), (stream, last)): (_, (_, u64))| CursorInfo {
            name,
            stream,
            position: StreamSeq(position),
            lag: last.saturating_sub(position),
        };
        Ok(Reply::Cursors(cursors.into_iter().zip(ends).map(describe).collect()))
    }

    pub fn cursors(&self) -> Result<Reply> {
        self.require_journal()?;
        let cursors = self.registry.lock().cursors.clone();
        self.describe(cursors.into_iter().collect())
    }

    pub(super) fn cursor(&self, name: String, of: &CursorOf) -> Result<Reply> {
        let scope = self.scope(&name, of)?.unwrap_or(Scope::DEFAULT);
        let (key, registry) = ((name, scope), self.registry.lock());
        let found = registry.cursors.get(&key).map(|&position| (key, position));
        drop(registry);
        self.describe(found.into_iter().collect())
    }

    pub(super) fn set_cursor(
        &self,
        name: String,
        of: &CursorOf,
        position: u64,
        seen_in: Option<u64>,
    ) -> Result<Reply> {
        let (region, scope) = (
            &self.clerk.region,
            self.scope(&name, of)?.map_or_else(|| self.implied_scope(&name), Ok)?,
        );
        if seen_in.is_some_and(|it| it != region.identity().incarnation) {
            return Err(Error::new(
                ErrorCode::NoServer,
                "the server has restarted since that record was read",
            ));
        }
        let last = || Result::Ok(self.ends(&[scope])?[0].1);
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
        if registry.cursors.len() >= MAX_CURSORS
            && !registry.cursors.contains_key(&(name.clone(), scope))
        {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_CURSORS} cursors already"),
            )
            .with_help("forget one with `embarcadero cursor delete`"));
        }
        drop(registry);
        self.record(Memo::SetCursor { name, scope, position })
    }

    /// That of the name's only cursor, or the default stream if it has none.
    fn implied_scope(&self, name: &str) -> Result<Scope> {
        let scopes: Vec<_> =
            self.registry.lock().cursors_named(name).map(|(scope, _)| scope).take(2).collect();
        match scopes[..] {
            [only] => Ok(only),
            [] => Ok(Scope::DEFAULT),
            _ => Err(Error::invalid(format!("there are several cursors {name:?}"))
                .with_help("say which with --stream or --all")),
        }
    }

    pub(super) fn delete_cursor(&self, name: String, of: &CursorOf) -> Result<Reply> {
        let scope = self.scope(&name, of)?;
        if !self
            .registry
            .lock()
            .cursors_named(&name)
            .any(|(it, _)| scope.is_none_or(|scope| scope == it))
        {
            return Err(Error::new(
                ErrorCode::UnknownCursor,
                format!("there is no cursor {name:?}"),
            ));
        }
        self.record(match scope {
            Some(scope) => Memo::DeleteCursor { name, scope },
            None => Memo::DeleteCursors { name },
        })
    }
}
