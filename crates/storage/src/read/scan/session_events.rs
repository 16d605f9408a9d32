//! The events of sessions, for a reader that has asked for events: which of them the reader gets,
//! and under which client's name.

use std::collections::{HashMap, HashSet};

use embarcadero_protocol::{ClientIdentity, Entry, EventKind, SessionEndCause, SessionId};

use crate::read::log_cursor::LogCursor;

/// Which clients' names a reader learns from the entries that open sessions. The reader learns any
/// other client's name from the first batch of that session that it is given.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ClientNameVisibility {
    /// Every name. This is for a reader that can open the log's files anyway.
    #[default]
    All,
    /// Every name while the log has only the default stream, and then as [`Own`](Self::Own).
    UntilStreams,
    /// Only the names of the reader's own actor, since another actor's client may write only to
    /// private streams.
    Own,
}

/// What one scan knows of the sessions that it has met.
#[derive(Default)]
pub(super) struct SessionEvents {
    pub name_visibility: ClientNameVisibility,
    /// The client names of the open sessions.
    client_names: HashMap<SessionId, String>,
    /// The client of the last session that has ended with an event.
    ended_client_name: Option<String>,
    /// Set if the reader is a tenant. It gets only the events of these sessions, which its actor
    /// has opened or which have written within its prefix.
    tenant_sessions: Option<HashSet<SessionId>>,
}

impl SessionEvents {
    /// Limits the events and the names to those that a tenant may see.
    pub fn confine_to_tenant(&mut self) {
        self.name_visibility = ClientNameVisibility::Own;
        self.tenant_sessions = Some(HashSet::new());
    }

    /// Lets a tenant see the events of this session.
    pub fn show_to_tenant(&mut self, session: SessionId) {
        if let Some(sessions) = &mut self.tenant_sessions {
            sessions.insert(session);
        }
    }

    /// Notes that the log has a stream beside the default one.
    pub fn note_stream(&mut self) {
        if self.name_visibility == ClientNameVisibility::UntilStreams {
            self.name_visibility = ClientNameVisibility::Own;
        }
    }

    /// Remembers the name of a session's client, as a batch of that session gives it.
    #[inline]
    pub fn learn_name(&mut self, session: SessionId, client: Option<&str>) {
        if let Some(client) = client {
            self.client_names
                .entry(session)
                .or_insert_with(|| client.into());
        }
    }

    /// The client's name for the event that [`examine`](Self::examine) has just returned.
    pub fn client_name(&self, session: SessionId, kind: EventKind) -> Option<&str> {
        match kind {
            EventKind::Gap { .. } => self.client_names.get(&session).map(String::as_str),
            _ => self.ended_client_name.as_deref(),
        }
    }

    /// Takes in the entry that `cursor` has just returned. Returns the entry's event, if it has one
    /// that a reader who acts for `reader_actor` may see.
    pub fn examine(
        &mut self,
        entry: Entry,
        cursor: &mut LogCursor,
        reader_actor: Option<&str>,
    ) -> Option<EventKind> {
        match entry {
            Entry::Opened { open, session, .. } => {
                cursor.load_payload(open.source.lane, open.payload).ok()?;
                let (client, actor, _) = ClientIdentity::split(cursor.payload())?;
                let is_own = Some(actor) == reader_actor;
                if is_own {
                    self.show_to_tenant(session);
                }
                if is_own || self.name_visibility != ClientNameVisibility::Own {
                    self.client_names.insert(session, client?.into());
                }
                None
            }
            Entry::Gap { first, last, .. } => self
                .is_visible(entry.session())
                .then_some(EventKind::Gap { first, last }),
            Entry::Ended {
                session,
                last,
                cause,
                ..
            } => {
                let is_visible = self.is_visible(session);
                let name = self.client_names.remove(&session);
                if let Some(sessions) = &mut self.tenant_sessions {
                    sessions.remove(&session);
                }
                let kind = match cause {
                    SessionEndCause::Invalidated => EventKind::Invalidated { last_valid: last },
                    SessionEndCause::Banned => EventKind::Banned,
                    _ => return None,
                };
                self.ended_client_name = name;
                is_visible.then_some(kind)
            }
            _ => None,
        }
    }

    fn is_visible(&self, session: SessionId) -> bool {
        self.tenant_sessions
            .as_ref()
            .is_none_or(|sessions| sessions.contains(&session))
    }
}
