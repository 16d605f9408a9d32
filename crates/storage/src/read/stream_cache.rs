//! What a reader knows of the streams: their names, and which of them its actor may read.
//!
//! It asks the server once, and from then on follows the grants and revocations in the entries that it
//! passes. So it returns a record only if its actor has been a member since that was appended.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing, unexpected_reply};
use embarcadero_protocol::{
    ActorName, Error, ErrorCode, ReadScope, RegionIdentity, Result, StreamChange, StreamChangeKind,
    StreamId,
};
use embarcadero_shm::fork::ForkSafeCache;

use super::log_cursor::LogCursor;
use crate::local_log::LocalLog;

const PAGE: usize = StreamListing::PAGE_ROWS as usize;

/// What never changes of a stream.
#[derive(PartialEq)]
struct StreamMeta {
    name: Box<str>,
    is_private: bool,
    created: u64,
}

/// The pages of them that readers of all streams hold, by their first stream. A broker has many such readers.
#[derive(Clone, Default)]
pub struct SharedStreamMeta(ForkSafeCache<HashMap<StreamId, Weak<[StreamMeta]>>>);

impl SharedStreamMeta {
    fn share(&self, first: StreamId, plates: Arc<[StreamMeta]>) -> Arc<[StreamMeta]> {
        let mut pages = self.0.lock();
        let held = pages
            .get(&first)
            .and_then(Weak::upgrade)
            .filter(|held| *held == plates);
        held.unwrap_or_else(|| {
            pages.insert(first, Arc::downgrade(&plates));
            plates
        })
    }
}

struct StreamCachePage {
    plates: Arc<[StreamMeta]>,
    /// A bit for each stream that the actor may read.
    allowed: [u64; PAGE / 64],
    /// The changes up to this entry are in those bits already.
    as_of: u64,
}

impl StreamCachePage {
    fn allow(&mut self, at: usize, is_allowed: bool) {
        let word = &mut self.allowed[at / 64];
        *word = *word & !(1 << (at % 64)) | u64::from(is_allowed) << (at % 64);
    }

    /// Whether it would miss changes if its reader were at this entry without having passed those before.
    fn is_behind(&self, position: u64) -> bool {
        self.as_of < position && self.plates.iter().any(|plate| plate.is_private)
    }
}

pub struct StreamCache {
    pub scope: ReadScope,
    /// Whether it may wait for an answer now, and whether it has had to put a question off.
    pub may_block: bool,
    pub is_held_up: bool,
    log: LocalLog,
    identity: RegionIdentity,
    actor: String,
    /// A reader of one stream has one page, of one row.
    pages: Vec<Option<StreamCachePage>>,
    /// The last answer was of no use while this much was durable, and in the journal.
    stumped_at: Option<(u64, u64)>,
    /// What was durable when it first asked. The journal of a member that is behind knows less.
    floor: Option<u64>,
}

impl StreamCache {
    pub fn new(log: &LocalLog, identity: RegionIdentity, scope: ReadScope, actor: String) -> Self {
        let (is_held_up, pages, stumped_at, floor) = Default::default();
        Self {
            scope,
            may_block: true,
            is_held_up,
            log: log.clone(),
            identity,
            actor,
            pages,
            stumped_at,
            floor,
        }
    }

    /// Whom the reader acts for.
    pub fn actor(&self) -> &str {
        &self.actor
    }

    /// The entries are now those of this region, or are those of the last that have survived it.
    pub fn switch(&mut self, identity: Option<RegionIdentity>) {
        self.identity = identity.unwrap_or(self.identity);
        self.pages = Vec::new();
        self.stumped_at = None;
        self.floor = None;
    }

    /// The reader has come to this entry without passing all before it.
    pub fn leap_to(&mut self, position: u64) {
        self.pages
            .iter_mut()
            .for_each(|page| drop(page.take_if(|page| page.is_behind(position))));
    }

    /// Asks about some streams. `None` if the answer must wait, or is not `is_of_use` yet.
    pub fn ask(
        &mut self,
        feed: &LogCursor,
        from: StreamId,
        count: u32,
        is_of_use: impl FnOnce(&StreamListing) -> bool,
    ) -> Result<Option<StreamListing>> {
        if self.stumped_at == Some((feed.durable(), feed.stored())) {
            return Ok(None);
        } else if !self.may_block {
            self.is_held_up = true;
            return Ok(None);
        }
        let AdminReply::Streams(listing) = self.log.call(&AdminCall::Streams {
            from,
            count,
            actor: Some(self.actor.clone()),
        })?
        else {
            return Err(unexpected_reply());
        };
        let is_current = listing.as_of.0 >= *self.floor.get_or_insert(feed.durable());
        if listing.log != self.identity.log {
            return Err(Error::new(
                ErrorCode::NoServer,
                "the directory holds another log now",
            ));
        } else if is_current && self.scope != ReadScope::All && listing.streams.is_empty() {
            return Err(Error::new(
                ErrorCode::UnknownStream,
                format!("there is no stream number {}", from.0),
            ));
        }
        let is_of_use =
            is_current && listing.incarnation == self.identity.incarnation && is_of_use(&listing);
        self.stumped_at = (!is_of_use).then(|| (feed.durable(), feed.stored()));
        Ok(is_of_use.then_some(listing))
    }

    /// A stream's page, and its place there.
    #[inline]
    fn place(&self, stream: StreamId) -> (usize, usize) {
        if self.scope == ReadScope::All {
            (stream.index() / PAGE, stream.index() % PAGE)
        } else {
            (0, 0)
        }
    }

    #[inline]
    fn find(&self, stream: StreamId) -> Option<(&StreamCachePage, usize)> {
        let (page, at) = self.place(stream);
        self.pages
            .get(page)?
            .as_ref()
            .filter(|page| at < page.plates.len())
            .map(|page| (page, at))
    }

    /// Whether the actor may read a stream in the scope, at the feed's position. `None` if that is not known yet.
    #[inline]
    pub fn admits(&mut self, stream: StreamId, feed: &LogCursor) -> Result<Option<bool>> {
        if stream == StreamId::DEFAULT {
            return Ok(Some(true));
        } else if self.find(stream).is_none() {
            self.fetch(stream, feed)?;
        }
        Ok(self
            .find(stream)
            .map(|(page, at)| page.allowed[at / 64] >> (at % 64) & 1 == 1))
    }

    #[cold]
    fn fetch(&mut self, stream: StreamId, feed: &LogCursor) -> Result<()> {
        let ((index, at), is_of_all) = (self.place(stream), self.scope == ReadScope::All);
        let first = StreamId(stream.0 - at as u32);
        let is_of_use = |listing: &StreamListing| {
            at < listing.streams.len()
                && (listing.as_of.0 >= feed.position()
                    || listing.streams.iter().all(|row| !row.private))
        };
        let Some(StreamListing { as_of, streams, .. }) = self.ask(
            feed,
            first,
            if is_of_all {
                StreamListing::PAGE_ROWS
            } else {
                1
            },
            is_of_use,
        )?
        else {
            return Ok(());
        };
        let plates = streams.iter().map(|row| StreamMeta {
            name: row.name.as_str().into(),
            is_private: row.private,
            created: row.created.0,
        });
        let plates = if is_of_all {
            self.log.stream_meta.share(first, plates.collect())
        } else {
            plates.collect()
        };
        let mut page = StreamCachePage {
            plates,
            allowed: [0; _],
            as_of: as_of.0,
        };
        streams
            .iter()
            .enumerate()
            .for_each(|(at, row)| page.allow(at, row.allowed));
        self.pages
            .resize_with(self.pages.len().max(index + 1), || None);
        self.pages[index] = Some(page);
        Ok(())
    }

    /// Says whether a reader of one stream is known to be allowed to go on. It is an error if it is not allowed.
    pub fn is_cleared(&mut self, feed: &LogCursor) -> Result<bool> {
        let ReadScope::Stream(stream) = self.scope else {
            return Ok(true);
        };
        match self.admits(stream, feed)? {
            // Anyone can ask for a stream by its number, so the error must not give its name away.
            Some(false) => Err(Error::new(
                ErrorCode::NotAMember,
                format!(
                    "{:?} is not a member of the private stream that it reads",
                    self.actor
                ),
            )
            .with_help(StreamListing::MEMBERS_HELP)),
            known => Ok(known.is_some()),
        }
    }

    /// Takes in the change that the feed has just returned, and says whether it is one to the actor's rights.
    pub fn note(
        &mut self,
        StreamChange {
            source,
            kind,
            stream,
            payload,
        }: StreamChange,
        feed: &mut LogCursor,
    ) -> bool {
        if kind.creates()
            || self.actor == ActorName::ANONYMOUS
            || !self.scope.includes(stream)
            || self
                .find(stream)
                .is_none_or(|(page, _)| page.as_of >= feed.position())
        {
            return false;
        }
        let (index, at) = self.place(stream);
        match (
            feed.load_payload(source.lane, payload),
            &mut self.pages[index],
        ) {
            // A repair has given up whose change it was, which may suspend every member.
            (Ok(()), page) if feed.payload().is_empty() => *page = None,
            (Ok(()), _) if feed.payload() != self.actor.as_bytes() => return false,
            (Ok(()), Some(page)) => page.allow(at, kind == StreamChangeKind::Grant),
            (_, page) => *page = None,
        }
        true
    }

    /// The name of a stream that it has just admitted.
    #[inline]
    pub fn name(&self, stream: StreamId) -> &str {
        self.plate(stream)
            .map_or(StreamId::DEFAULT_NAME, |plate| &plate.name)
    }

    /// The entry that such a stream's records come after.
    pub fn created(&self, stream: StreamId) -> u64 {
        self.plate(stream).map_or(0, |plate| plate.created)
    }

    #[inline]
    fn plate(&self, stream: StreamId) -> Option<&StreamMeta> {
        self.find(stream).map(|(page, at)| &page.plates[at])
    }
}
