//! What one reader knows of the streams: their names, and which of them its actor may read.
//!
//! The cache asks the server once about a stream, and from then on applies the grants and
//! revocations in the entries that the reader passes. So the reader returns a record only if its
//! actor has been a member since the record was appended.

mod removals;

use std::sync::Arc;

use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing, unexpected_reply};
use embarcadero_protocol::{
    ActorName, Error, ErrorCode, RegionIdentity, Result, StreamAdminChange, StreamAdminChangeKind,
    StreamId, StreamScope, StreamSeq,
};
use removals::RemovalCache;
pub use removals::{RemovalCheck, stream_deleted};

use super::log_cursor::LogCursor;
use super::selection::StreamIdsAndPrefixes;
use crate::local_log::LocalLog;
use crate::local_log::stream_meta::StreamMeta;

const PAGE_ROWS: usize = StreamListing::PAGE_ROWS as usize;

/// The cached facts about up to `PAGE_ROWS` consecutive streams.
struct StreamMetaPage {
    meta: Arc<[StreamMeta]>,
    /// One bit for each row, set if the actor may read that stream.
    allowed: [u64; PAGE_ROWS / 64],
    /// `allowed` already reflects the grants and revocations up to this entry.
    as_of: u64,
}

impl StreamMetaPage {
    #[inline]
    fn is_allowed(&self, row: usize) -> bool {
        self.allowed[row / 64] & (1 << (row % 64)) != 0
    }

    fn set_allowed(&mut self, row: usize, is_allowed: bool) {
        let bit = 1 << (row % 64);
        if is_allowed {
            self.allowed[row / 64] |= bit;
        } else {
            self.allowed[row / 64] &= !bit;
        }
    }

    /// True if the page could miss a grant or a revocation when the reader skips to `position`.
    /// A tenant can be granted a public stream too.
    fn is_stale_at(&self, position: u64, is_tenant: bool) -> bool {
        self.as_of < position
            && (is_tenant || self.meta.iter().any(|it| it.is_private && !it.is_deleted))
    }
}

/// How far the log had been written to disk when a cursor was last refreshed.
#[derive(Clone, Copy, PartialEq)]
struct DiskWatermarks {
    durable: u64,
    stored: u64,
}

/// One reader's cache of stream names and of its actor's right to read each stream.
pub struct StreamMetaCache {
    /// What the reader's positions count. A reader of several streams has the scope `All` here.
    pub scope: StreamScope,
    /// Set for a reader of several streams.
    pub selection: Option<StreamIdsAndPrefixes>,
    /// Set if the actor is a tenant, which may not read a stream just because it is public.
    pub tenant_prefix: Option<Arc<str>>,
    /// False while the cache must not wait for the server, as on a broker's event loop.
    pub may_block: bool,
    /// Set when a query, or the scan, has stopped because of the scan's budget.
    pub is_out_of_budget: bool,
    log: LocalLog,
    identity: RegionIdentity,
    /// `None` for a reader that may read every stream.
    actor: Option<String>,
    /// A reader of one stream has one page, with one row.
    pages: Vec<Option<StreamMetaPage>>,
    /// The watermarks at the last answer that was too old to use. No query is made until they move.
    stale_answer_at: Option<DiskWatermarks>,
    /// `durable_seq` at the first query. An older answer comes from the journal of a member that is
    /// behind, and is not used.
    min_as_of: Option<u64>,
    removals: RemovalCache,
}

impl StreamMetaCache {
    pub fn new(
        log: &LocalLog,
        identity: RegionIdentity,
        scope: StreamScope,
        actor: Option<String>,
    ) -> Self {
        let is_of_several = matches!(scope, StreamScope::Several(_));
        Self {
            scope: if is_of_several {
                StreamScope::All
            } else {
                scope
            },
            selection: is_of_several.then(StreamIdsAndPrefixes::default),
            tenant_prefix: None,
            may_block: true,
            is_out_of_budget: false,
            log: log.clone(),
            identity,
            actor,
            pages: Vec::new(),
            stale_answer_at: None,
            min_as_of: None,
            removals: RemovalCache::default(),
        }
    }

    /// Returns the actor that the reader acts for.
    pub fn actor(&self) -> Option<&str> {
        self.actor.as_deref()
    }

    /// Empties the cache, because the reader has moved to the region `identity`. With `None`, the
    /// reader goes on with the entries that have survived the last region.
    pub fn switch_region(&mut self, identity: Option<RegionIdentity>) {
        if let Some(identity) = identity {
            self.identity = identity;
        }
        self.pages = Vec::new();
        self.stale_answer_at = None;
        self.min_as_of = None;
        self.removals = RemovalCache::default();
    }

    /// Drops the pages that may be stale now that the reader has skipped entries up to `position`.
    pub fn skip_to(&mut self, position: u64) {
        for page in &mut self.pages {
            page.take_if(|page| page.is_stale_at(position, self.tenant_prefix.is_some()));
        }
    }

    /// Asks the server about `count` streams, starting at `from`. Returns `None` if the cache may
    /// not block, or if the answer is too old or fails `is_usable`.
    pub fn query(
        &mut self,
        cursor: &LogCursor,
        from: StreamId,
        count: u32,
        is_usable: impl FnOnce(&StreamListing) -> bool,
    ) -> Result<Option<StreamListing>> {
        self.query_with_erasures(cursor, from, count, None, is_usable)
    }

    /// With `erased_from`, the first row lists its erased records, whatever the actor's rights are.
    fn query_with_erasures(
        &mut self,
        cursor: &LogCursor,
        from: StreamId,
        count: u32,
        erased_from: Option<StreamSeq>,
        is_usable: impl FnOnce(&StreamListing) -> bool,
    ) -> Result<Option<StreamListing>> {
        let watermarks = DiskWatermarks {
            durable: cursor.durable(),
            stored: cursor.stored(),
        };
        if self.stale_answer_at == Some(watermarks) {
            return Ok(None);
        }
        if !self.may_block {
            self.is_out_of_budget = true;
            return Ok(None);
        }
        let call = AdminCall::Streams {
            from,
            count,
            actor: self.actor.clone().filter(|_| erased_from.is_none()),
            erased_from,
            with_usage: false,
        };
        let AdminReply::Streams(listing) = self.log.call(&call)? else {
            return Err(unexpected_reply());
        };
        let is_current = listing.as_of.0 >= *self.min_as_of.get_or_insert(watermarks.durable);
        if listing.log != self.identity.log {
            return Err(crate::local_log::log_replaced());
        }
        let first_row = listing.streams.first();
        let is_unknown = first_row.is_none_or(|row| row.id.generation() < from.generation());
        if is_current && self.scope != StreamScope::All && is_unknown {
            let message = format!("there is no stream number {}", from.0);
            return Err(Error::new(ErrorCode::UnknownStream, message));
        }
        if is_current && listing.incarnation == self.identity.incarnation && is_usable(&listing) {
            self.stale_answer_at = None;
            Ok(Some(listing))
        } else {
            self.stale_answer_at = Some(watermarks);
            Ok(None)
        }
    }

    /// Returns the index of a stream's page, and the stream's row in that page.
    #[inline]
    fn page_and_row(&self, stream: StreamId) -> (usize, usize) {
        if self.scope == StreamScope::All {
            (stream.index() / PAGE_ROWS, stream.index() % PAGE_ROWS)
        } else {
            (0, 0)
        }
    }

    /// Returns a stream's page and its row, if the stream, or a later one in its slot, is cached.
    #[inline]
    fn get(&self, stream: StreamId) -> Option<(&StreamMetaPage, usize)> {
        let (index, row) = self.page_and_row(stream);
        let page = self.pages.get(index)?.as_ref()?;
        (page.meta.get(row)?.id.generation() >= stream.generation()).then_some((page, row))
    }

    /// True for the default stream, which anyone but a tenant may read.
    #[inline]
    fn needs_no_lookup(&self, stream: StreamId) -> bool {
        stream == StreamId::DEFAULT && self.tenant_prefix.is_none()
    }

    /// True if the actor is a tenant, and a stream of this name is its own.
    pub fn is_within_prefix(&self, name: &str) -> bool {
        let prefix = self.tenant_prefix.as_deref();
        prefix.is_some_and(|prefix| name.starts_with(prefix))
    }

    /// Returns whether the actor may read `stream` at the cursor's position, or `None` if that is
    /// not known yet. Nobody may read a deleted stream. The stream must be in the reader's scope.
    #[inline]
    pub fn may_read(&mut self, stream: StreamId, cursor: &LogCursor) -> Result<Option<bool>> {
        if self.needs_no_lookup(stream) {
            return Ok(Some(true));
        }
        if self.get(stream).is_none() {
            self.fetch_page(stream, cursor, 0)?;
        }
        let Some((page, row)) = self.get(stream) else {
            return Ok(None);
        };
        let meta = &page.meta[row];
        if meta.is_deletion_of(stream) {
            return Ok((!cursor.is_pending(meta.last_removal)).then_some(false));
        }
        Ok(Some(page.is_allowed(row)))
    }

    /// Like [`may_read`](Self::may_read), but also false for a stream that is not selected.
    #[inline]
    pub fn is_wanted(&mut self, stream: StreamId, cursor: &LogCursor) -> Result<Option<bool>> {
        if self
            .selection
            .as_ref()
            .is_some_and(|it| !it.may_include(stream))
        {
            return Ok(Some(false));
        }
        let may_read = self.may_read(stream, cursor)?;
        let is_selected = |it: &StreamIdsAndPrefixes| it.includes(stream, self.name(stream));
        Ok(may_read.map(|may_read| may_read && self.selection.as_ref().is_none_or(is_selected)))
    }

    /// Lists the selected streams, and returns the last entry for which the list is complete, since
    /// a later stream may have a selected prefix. Returns `None` if there are over `max_selected`,
    /// if the server has over `max_examined` streams to match, or if it gives no usable answer.
    pub fn list_selected(
        &mut self,
        cursor: &LogCursor,
        max_selected: usize,
        max_examined: u64,
    ) -> Result<Option<(Vec<StreamId>, u64)>> {
        let Some(selection) = self
            .selection
            .as_ref()
            .filter(|it| it.ids.len() <= max_selected)
        else {
            return Ok(None);
        };
        let mut selection = selection.clone();
        if selection.prefixes.is_empty() {
            return Ok(Some((selection.ids.into_iter().collect(), u64::MAX)));
        }
        let mut complete_through = cursor.durable();
        for first in (0..max_examined.min(u32::MAX.into()) as u32).step_by(PAGE_ROWS) {
            let page = self.query(cursor, StreamId(first), StreamListing::PAGE_ROWS, |_| true)?;
            let Some(listing) = page else { break };
            complete_through = complete_through.min(listing.as_of.0);
            for stream in &listing.streams {
                if selection.matches_prefix(&stream.name) {
                    selection.ids.insert(stream.id);
                }
            }
            if selection.ids.len() > max_selected {
                break;
            }
            if listing.streams.len() < PAGE_ROWS {
                return Ok(Some((
                    selection.ids.into_iter().collect(),
                    complete_through,
                )));
            }
        }
        Ok(None)
    }

    /// Asks the server for the page of `stream`, as of the entry `min_as_of` or a later one. Leaves
    /// the cache as it is if no usable answer comes.
    #[cold]
    fn fetch_page(&mut self, stream: StreamId, cursor: &LogCursor, min_as_of: u64) -> Result<()> {
        let (index, row) = self.page_and_row(stream);
        let (first, count) = match self.scope {
            StreamScope::Stream(_) => (stream, 1),
            _ => (
                StreamId((index * PAGE_ROWS) as u32),
                StreamListing::PAGE_ROWS,
            ),
        };
        let is_tenant = self.tenant_prefix.is_some();
        let is_usable = |listing: &StreamListing| {
            let found = listing.streams.get(row);
            found.is_some_and(|found| found.id.generation() >= stream.generation())
                && listing.as_of.0 >= min_as_of
                && (listing.as_of.0 >= cursor.position()
                    || (!is_tenant && listing.streams.iter().all(|it| !it.private || it.deleted)))
        };
        let Some(listing) = self.query(cursor, first, count, is_usable)? else {
            return Ok(());
        };

        let mut meta: Arc<[StreamMeta]> = listing.streams.iter().map(StreamMeta::of).collect();
        if self.scope == StreamScope::All {
            meta = self.log.stream_meta.intern(first, meta);
        }
        let mut page = StreamMetaPage {
            meta,
            allowed: [0; _],
            as_of: listing.as_of.0,
        };
        for (row, stream) in listing.streams.iter().enumerate() {
            page.set_allowed(row, stream.allowed);
        }
        if self.pages.len() <= index {
            self.pages.resize_with(index + 1, || None);
        }
        self.pages[index] = Some(page);
        Ok(())
    }

    /// Fails if the stream of a reader of one stream has been deleted, or if the actor may not read
    /// it. Returns false if that is not known yet.
    pub fn check_membership(&mut self, cursor: &LogCursor) -> Result<bool> {
        let StreamScope::Stream(stream) = self.scope else {
            return Ok(true);
        };
        if self.removals.has_passed_deletion {
            return Err(stream_deleted());
        }
        if !self.needs_no_lookup(stream) && self.current_meta(stream, cursor)?.is_none() {
            return Ok(false);
        }
        match self.may_read(stream, cursor)? {
            Some(true) => Ok(true),
            None => Ok(false),
            Some(false)
                if self
                    .meta(stream)
                    .is_some_and(|it| it.is_deletion_of(stream)) =>
            {
                Err(stream_deleted())
            }
            Some(false) if stream == StreamId::DEFAULT => {
                let message = "a tenant may not read the stream \"default\" without a grant";
                Err(Error::new(ErrorCode::NotAMember, message)
                    .with_help("name other streams with --stream, --prefix or --all"))
            }
            Some(false) => {
                // Anyone can ask for a stream by its id, so the error must not reveal the name.
                let message = format!(
                    "{:?} is not a member of the private stream that it reads",
                    self.actor().unwrap_or_default()
                );
                Err(Error::new(ErrorCode::NotAMember, message)
                    .with_help(StreamListing::MEMBERS_HELP))
            }
        }
    }

    /// Applies the change in the entry that the cursor has just returned. Returns true if the
    /// change may affect the actor's rights.
    pub fn apply_change(&mut self, change: StreamAdminChange, cursor: &mut LogCursor) -> bool {
        if change.kind == StreamAdminChangeKind::Delete
            && self.scope == StreamScope::Stream(change.stream)
        {
            self.removals.has_passed_deletion = true;
            return true;
        }
        let Some(actor) = self.actor.as_deref() else {
            return false;
        };
        if !change.kind.changes_members()
            || actor == ActorName::ANONYMOUS
            || !self.scope.includes(change.stream)
            || self
                .get(change.stream)
                .is_none_or(|(page, _)| page.as_of >= cursor.position())
        {
            return false;
        }
        let (index, row) = self.page_and_row(change.stream);
        // The payload is the name of the actor that the change concerns. An empty payload means
        // that a repair has lost the name, which may suspend every member. Without a name, ask
        // again.
        let loaded = cursor.load_payload(change.source.lane, change.payload);
        if loaded.is_err() || cursor.payload().is_empty() {
            self.pages[index] = None;
            return true;
        }
        if cursor.payload() != actor.as_bytes() {
            return false;
        }
        let is_allowed = change.kind != StreamAdminChangeKind::Revoke
            || self.is_within_prefix(self.name(change.stream));
        let is_tenant = self.tenant_prefix.is_some();
        if let Some(page) = &mut self.pages[index] {
            // A former tenant may still be a member of a public stream, which it needs no grant
            // for.
            let is_open = !is_tenant && !page.meta[row].is_private;
            page.set_allowed(row, is_allowed || is_open);
        }
        true
    }

    /// Returns the name of a stream that [`may_read`](Self::may_read) has just allowed.
    #[inline]
    pub fn name(&self, stream: StreamId) -> &str {
        self.meta(stream)
            .map_or(StreamId::DEFAULT_NAME, |meta| &meta.name)
    }

    /// True if a stream that [`may_read`](Self::may_read) has just allowed has members.
    pub fn is_private(&self, stream: StreamId) -> bool {
        self.meta(stream).is_some_and(|meta| meta.is_private)
    }

    /// True if the cache has a stream, and the actor could read it when the cache last knew.
    pub fn was_allowed(&self, stream: StreamId) -> bool {
        let cached = self.get(stream);
        cached.is_some_and(|(page, row)| page.meta[row].id == stream && page.is_allowed(row))
    }

    /// Returns the entry that created a stream that [`may_read`](Self::may_read) has just allowed.
    pub fn created(&self, stream: StreamId) -> u64 {
        self.meta(stream).map_or(0, |meta| meta.created)
    }

    #[inline]
    fn meta(&self, stream: StreamId) -> Option<&StreamMeta> {
        self.get(stream).map(|(page, row)| &page.meta[row])
    }
}
