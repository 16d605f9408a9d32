//! The source of a reader that goes from the newest record to the oldest.
//!
//! The log can only be read forwards. So this source reads one *page* after another, each the last
//! records before the previous page, and returns each page's records in reverse.

use std::collections::VecDeque;
use std::task::{Poll, Waker, ready};

use embarcadero_protocol::attributes;
use embarcadero_protocol::records::RecordIter;
use embarcadero_protocol::wire::{ReadBound, ReadStart};
use embarcadero_protocol::{
    Error, ErrorCode, GlobalSeq, RegionIdentity, Result, StreamScope, StreamSeq,
};
use embarcadero_storage::read::ReadQuery;

use super::item::{Delivery, Item, Record, RecordCopier};
use super::source::{NamedCursor, PolledSource, SaveCursorError, SourceHistory, is_fatal};
use crate::streams::VersionedStreamId;

/// The records of the first page and of the largest. Each page is four times the previous one.
const FIRST_PAGE_RECORDS: u64 = 64;
const MAX_PAGE_RECORDS: u64 = 1 << 16;
/// About the most bytes that are kept of a page. Its older records are read again for the next.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// Opens a source that reads forwards. The flag is true if an earlier page has been read.
pub type OpenForwardSource =
    Box<dyn Fn(ReadQuery, bool) -> Result<Box<dyn PolledSource>> + Send + Sync>;

/// Gives a reader its records newest first, each as a batch of its own.
pub struct ReverseSource {
    open: OpenForwardSource,
    /// The query of the next page, except for its start.
    query: ReadQuery,
    /// Reads the current page, or at first looks for the oldest record that the reader wants.
    forward: Option<Box<dyn PolledSource>>,
    is_finding_oldest: bool,
    /// The position of that record, or zero if the reader wants all that are kept.
    oldest: u64,
    /// The records that the reader still wants.
    remaining: u64,
    page_records: u64,
    /// The page, oldest first, with the error of each damaged batch in its place.
    page: VecDeque<Result<Record>>,
    page_bytes: usize,
    /// True if the page has lost its oldest records for lack of room, or has damaged ones.
    is_page_partial: bool,
    is_last_page: bool,
    /// The newest entry of the first page, and the incarnation that it was read in.
    newest: Option<(GlobalSeq, RegionIdentity)>,
    /// The last entry that can hold records of the next page.
    needed_entry: u64,
    copier: RecordCopier,
    current: Option<Record>,
    /// The current record's bytes after their length.
    framed: Vec<u8>,
}

impl ReverseSource {
    pub fn new(open: OpenForwardSource, query: ReadQuery) -> Result<Self> {
        let mut source = Self {
            open,
            query,
            forward: None,
            is_finding_oldest: !matches!(query.start, ReadStart::FirstKept | ReadStart::Last(_)),
            oldest: 0,
            remaining: match query.start {
                ReadStart::Last(count) => count,
                _ => u64::MAX,
            },
            page_records: FIRST_PAGE_RECORDS,
            page: VecDeque::new(),
            page_bytes: 0,
            is_page_partial: false,
            is_last_page: false,
            newest: None,
            needed_entry: 0,
            copier: RecordCopier::default(),
            current: None,
            framed: Vec::new(),
        };
        if source.is_finding_oldest {
            source.forward = Some((source.open)(query, false)?);
        } else {
            source.open_page()?;
        }
        Ok(source)
    }

    fn open_page(&mut self) -> Result<()> {
        self.page_records = self.page_records.min(self.remaining);
        self.page_bytes = 0;
        self.is_page_partial = false;
        let query = ReadQuery {
            start: ReadStart::Last(self.page_records),
            ..self.query
        };
        self.forward = Some((self.open)(query, self.newest.is_some())?);
        Ok(())
    }

    /// Ready once `forward` has nothing more to give for now.
    fn poll_forward(&mut self, waker: &Waker) -> Poll<Result<()>> {
        while let Some(forward) = &mut self.forward {
            match ready!(forward.poll_advance(waker)) {
                Err(error) if is_fatal(&error) => return Poll::Ready(Err(error)),
                // The pages go back as far as this damage, and report it.
                Err(_) if self.is_finding_oldest => {
                    self.oldest = forward.last_passed().map_or(1, |it| it.0 + 1);
                    self.is_finding_oldest = false;
                    self.open_page()?;
                }
                Err(error) => {
                    self.is_page_partial = true;
                    self.page.push_back(Err(error));
                }
                Ok(false) => {
                    let history = forward.history();
                    self.forward = None;
                    self.require_same_history(&history)?;
                    self.end_page();
                }
                Ok(true) => {
                    let Item::Batch(mut batch) = forward.item() else {
                        continue;
                    };
                    if self.is_finding_oldest {
                        self.oldest = batch.position.0;
                        self.is_finding_oldest = false;
                        self.open_page()?;
                        continue;
                    }
                    batch.truncate_after(self.query.bound.last_position());
                    for record in self.copier.copy(&batch) {
                        self.page_bytes += record_bytes(&record);
                        self.page.push_back(Ok(record));
                    }
                    while self.page_bytes > MAX_PAGE_BYTES && self.page.len() > 1 {
                        let dropped = self.page.pop_front().and_then(Result::ok);
                        self.page_bytes -= dropped.as_ref().map_or(0, record_bytes);
                        self.is_page_partial = true;
                    }
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Fails unless the page that has just been read continues the pages before it.
    fn require_same_history(&mut self, history: &SourceHistory) -> Result<()> {
        let Some((newest, seen_in)) = self.newest else {
            let entries = self.page.iter().filter_map(|it| match it {
                Ok(record) => Some(record.global_seq),
                Err(error) => error.number().map(GlobalSeq),
            });
            self.newest = entries
                .max()
                .map(|entry| (entry, history.inherited.identity));
            return Ok(());
        };
        if history.inherited.identity.log != seen_in.log {
            let why = "the server has begun another log during the read";
            return Err(Error::unavailable(why));
        }
        // A follower, or the journal of a server that has lost its region, may end too early.
        let has_gap = history.depends_on < self.needed_entry;
        if has_gap || !history.inherited.has_entry(newest, seen_in.incarnation) {
            let why = format!("entry {newest} may not be in the log as it was read");
            return Err(Error::new(ErrorCode::Rewound, why)
                .with_help("read again")
                .with_number(0));
        }
        Ok(())
    }

    /// Decides where the next page ends, if there is one, and drops the records before `oldest`.
    fn end_page(&mut self) {
        let len = self.page.len() as u64;
        self.is_last_page = len == 0 || (len < self.page_records && !self.is_page_partial);
        self.page_records = if self.is_page_partial {
            len.max(2)
        } else {
            (4 * self.page_records).min(MAX_PAGE_RECORDS)
        };
        match self.page.front() {
            Some(Ok(record)) => {
                self.needed_entry = record.global_seq.0;
                self.query.bound = ReadBound::Record(StreamSeq(record.position.0 - 1));
            }
            Some(Err(error)) => {
                self.needed_entry = error.number().unwrap_or(0).saturating_sub(1);
                self.query.bound = ReadBound::Entry(GlobalSeq(self.needed_entry));
            }
            None => {}
        }
        let is_too_old =
            |it: &Result<Record>| it.as_ref().is_ok_and(|it| it.position.0 < self.oldest);
        if let Some(last_too_old) = self.page.iter().rposition(is_too_old) {
            self.page.drain(..=last_too_old);
            self.oldest = 0;
            self.is_last_page = true;
        }
        if self.query.bound.last_position() < self.oldest {
            self.oldest = 0;
            self.is_last_page = true;
        }
    }

    /// Fails if retention has removed the oldest wanted record of a stream while it was being read.
    fn require_oldest(&mut self) -> Result<()> {
        let oldest = std::mem::take(&mut self.oldest);
        match (self.query.scope, self.query.bound) {
            (StreamScope::Stream(_), ReadBound::Record(last)) if (1..=last.0).contains(&oldest) => {
                let why = format!("retention has removed the records up to {last} during the read");
                Err(Error::new(ErrorCode::Trimmed, why).with_number(last.0 + 1))
            }
            _ => Ok(()),
        }
    }
}

fn record_bytes(record: &Record) -> usize {
    size_of::<Record>() + record.attributes.len() + record.data.len()
}

const NOT_FOR_REVERSE: &str = "a reverse reader has no cursor, and its streams do not change";

impl PolledSource for ReverseSource {
    fn poll_start(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.poll_forward(waker)
    }

    fn poll_advance(&mut self, waker: &Waker) -> Poll<Result<bool>> {
        while self.remaining > 0 {
            ready!(self.poll_forward(waker))?;
            if let Some(record) = self.page.pop_back().transpose()? {
                self.remaining -= 1;
                self.framed.clear();
                attributes::append_record(&mut self.framed, &record.attributes, &record.data);
                self.current = Some(record);
                return Poll::Ready(Ok(true));
            }
            if self.is_last_page {
                self.remaining = 0;
                self.require_oldest()?;
            } else {
                self.open_page()?;
            }
        }
        Poll::Ready(Ok(false))
    }

    fn item(&self) -> Item<'_> {
        let record = self.current.as_ref().expect("the source has advanced");
        Item::Batch(Delivery {
            global_seq: record.global_seq,
            stream: &record.stream,
            stream_seq: record.stream_seq,
            position: record.position,
            client: record.client.as_deref(),
            actor: &record.actor,
            session: record.session,
            client_seq: record.client_seq,
            time: record.time,
            records: RecordIter(&self.framed),
            has_attributes: !record.attributes.is_empty(),
            key: None,
            lines: None,
        })
    }

    fn stop_waiting(&mut self) {
        if let Some(forward) = &mut self.forward {
            forward.stop_waiting();
        }
    }

    fn is_at_end(&self) -> bool {
        self.remaining == 0
    }

    fn last_passed(&self) -> Option<StreamSeq> {
        None
    }

    fn history(&self) -> SourceHistory {
        unreachable!("a reverse source is not the page of another")
    }

    fn select(&mut self, _: VersionedStreamId, _: bool) -> Result<()> {
        Err(Error::invalid(NOT_FOR_REVERSE))
    }

    fn poll_selected(&mut self, _: &Waker) -> Poll<Result<()>> {
        unreachable!("{NOT_FOR_REVERSE}")
    }

    fn begin_save(&mut self, _: &NamedCursor, _: StreamSeq) {
        unreachable!("{NOT_FOR_REVERSE}")
    }

    fn poll_save(&mut self, _: &Waker) -> Poll<Result<(), SaveCursorError>> {
        unreachable!("{NOT_FOR_REVERSE}")
    }
}
