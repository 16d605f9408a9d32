//! The source of an async reader on the log's own host.
//!
//! It wraps a [`LocalSource`], and keeps that from blocking the caller. A reader that has caught up
//! gets its batches from the `Log`'s dispatcher. One that is a little behind reads the region
//! during its poll. For anything that may block, the `LocalSource` moves to one of the `Log`'s
//! pools.

use std::task::{Poll, Waker, ready};
use std::time::Instant;

use embarcadero_io::{BlockingTask, PoolOffloadableValue};
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result, StreamSeq};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::read::frames::{self, FILL_BYTES, FillEnd, INLINE_FILL_ENTRIES};
use embarcadero_storage::read::{DrainEnd, JoinOutcome, SubscriberHandle};

use super::frame_buffer::FrameBuffer;
use super::item::Item;
use super::local_source::LocalSource;
use super::source::{NamedCursor, PolledSource, SaveCursorError, SourceHistory, SourceOptions};
use crate::local_io::{LocalIo, ReaderWaker, WatchPeriod};
use crate::per_process::ProcessOwned;
use crate::streams::VersionedStreamId;

/// The result of a job that has had the [`LocalSource`] in a pool.
enum PoolFetchResult {
    Started(Result<()>),
    Filled {
        frames: Vec<u8>,
        end: Result<FillEnd>,
        /// The period in which the job began, if the reader's region then had a server.
        checked_in: Option<WatchPeriod>,
    },
    Saved(Result<(), SaveCursorError>),
}

/// How the source gets its next frames.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NextFetch {
    /// From the region, if the region has them.
    Inline,
    InPool,
    /// The last fill has reached the end of the log.
    Wait,
    /// The same, after a fill that has also checked the server.
    WaitAfterCheck,
    FromDispatcher,
}

/// How far a cursor save has come.
enum SaveState {
    None,
    /// The save has yet to be queued, or to be given to a pool.
    Due {
        cursor: NamedCursor,
        position: StreamSeq,
        in_pool: bool,
    },
    Queued {
        cursor: NamedCursor,
        position: StreamSeq,
        task: BlockingTask<Result<AdminReply>>,
    },
    InPool,
    Done(Result<(), SaveCursorError>),
}

/// Gives an async reader its items from the region and the journal on this host.
pub struct PolledLocalSource {
    io: ProcessOwned<LocalIo>,
    /// `None` if opening the source has failed.
    source: PoolOffloadableValue<Option<Box<LocalSource>>, PoolFetchResult>,
    frames: FrameBuffer,
    /// The frames of a fill, until `frames` is empty.
    fetched: Vec<u8>,
    /// The error that the reader gets after those frames.
    failure: Option<Error>,
    next_fetch: NextFetch,
    subscriber: Option<SubscriberHandle>,
    waker: ReaderWaker,
    /// The period in which the reader has last found itself in the region that has the server.
    checked_in: Option<WatchPeriod>,
    /// The changes of the selection that wait for a job to end.
    changes: Vec<(VersionedStreamId, bool)>,
    /// Why the last of those changes was refused.
    refused_change: Option<Error>,
    save: SaveState,
}

impl PolledLocalSource {
    /// Begins to open a source and to find its start.
    pub fn open(io: ProcessOwned<LocalIo>, log: &LocalLog, options: SourceOptions) -> Self {
        let mut this = Self::new(io, None, FrameBuffer::new(options.lines(), None));
        let log = log.clone();
        let outage = this.io.last_outage.clone();
        let queued_at = Instant::now();
        this.source.offload(&this.io.opens, move |slot| {
            // An open that has queued through an outage does not wait out its timeout again.
            if let Some((failed_at, error)) = &*outage.lock()
                && failed_at.saturating_duration_since(queued_at) > options.timeout
            {
                return PoolFetchResult::Started(Err(error.clone()));
            }
            let result = LocalSource::new(&log, options).and_then(|source| {
                slot.insert(Box::new(without_blocking_features(source)))
                    .wait_for_start()
            });
            if let Err(error) = &result
                && error.code() == ErrorCode::NoServer
            {
                *outage.lock() = Some((Instant::now(), error.clone()));
            }
            PoolFetchResult::Started(result)
        });
        this
    }

    /// Takes over from a source that has been used with blocking calls.
    pub fn wrap(io: ProcessOwned<LocalIo>, mut source: LocalSource) -> Self {
        let frames = FrameBuffer::new(source.scan.lines.take(), source.scan.last_passed());
        Self::new(
            io,
            Some(Box::new(without_blocking_features(source))),
            frames,
        )
    }

    fn new(
        io: ProcessOwned<LocalIo>,
        source: Option<Box<LocalSource>>,
        frames: FrameBuffer,
    ) -> Self {
        Self {
            io,
            source: PoolOffloadableValue::new(source),
            frames,
            fetched: Vec::new(),
            failure: None,
            next_fetch: NextFetch::Inline,
            subscriber: None,
            waker: ReaderWaker::default(),
            checked_in: None,
            changes: Vec::new(),
            refused_change: None,
            save: SaveState::None,
        }
    }

    /// Ready once no pool has the source. Keeps the result of a job that has ended.
    fn poll_idle(&mut self, waker: &Waker) -> Poll<()> {
        match self.source.try_finish(waker) {
            None if self.source.is_offloaded() => return Poll::Pending,
            None => {}
            Some(PoolFetchResult::Started(result)) => self.failure = result.err(),
            Some(PoolFetchResult::Filled {
                frames,
                end,
                checked_in,
            }) => {
                self.fetched = frames;
                self.checked_in = checked_in;
                self.after_fill(end, NextFetch::WaitAfterCheck);
            }
            Some(PoolFetchResult::Saved(result)) => self.save = SaveState::Done(result),
        }
        for (stream, is_selected) in std::mem::take(&mut self.changes) {
            self.refused_change = self.apply_change(stream, is_selected).err();
        }
        Poll::Ready(())
    }

    fn after_fill(&mut self, end: Result<FillEnd>, if_caught_up: NextFetch) {
        let source = opened(&mut self.source);
        source.scan.cursor.release_buffers(0);
        match end {
            Ok(FillEnd::CaughtUp) => self.next_fetch = if_caught_up,
            Ok(FillEnd::OutOfBudget) => self.next_fetch = NextFetch::InPool,
            Ok(_) => self.next_fetch = NextFetch::Inline,
            Err(error) => {
                source.scan.unpin();
                self.failure = Some(error);
            }
        }
    }

    fn apply_change(&mut self, stream: VersionedStreamId, is_selected: bool) -> Result<()> {
        self.leave_dispatcher();
        let change = opened(&mut self.source).select(stream, is_selected)?;
        if let Some(subscriber) = &self.subscriber {
            self.io
                .tail
                .lock()
                .dispatcher
                .change_selection(subscriber, &change);
        }
        Ok(())
    }

    fn leave_dispatcher(&mut self) {
        if self.next_fetch == NextFetch::FromDispatcher
            && let Some(subscriber) = &self.subscriber
        {
            let scan = &mut opened(&mut self.source).scan;
            self.io.tail.lock().dispatcher.leave(subscriber, scan);
            self.next_fetch = NextFetch::Inline;
        }
    }

    /// Takes one step towards more frames in `fetched`.
    fn fetch(&mut self, waker: &Waker) -> Poll<()> {
        let scan = &mut opened(&mut self.source).scan;
        match self.next_fetch {
            NextFetch::FromDispatcher => {
                let subscriber = self.subscriber.as_ref().expect("the reader has joined");
                *self.waker.lock() = Some(waker.clone());
                let dispatcher = &mut self.io.tail.lock().dispatcher;
                match dispatcher.drain(subscriber, scan, &mut self.fetched, FILL_BYTES) {
                    DrainEnd::Empty if self.fetched.is_empty() => return Poll::Pending,
                    DrainEnd::Empty | DrainEnd::Full => {}
                    DrainEnd::Left => self.next_fetch = NextFetch::Inline,
                }
            }
            NextFetch::Wait | NextFetch::WaitAfterCheck => return self.wait_for_entries(waker),
            NextFetch::Inline
                if scan.has_start()
                    && scan.cursor.refresh() <= scan.cursor.position()
                    && scan.can_share_reading() =>
            {
                self.next_fetch = NextFetch::Wait;
            }
            NextFetch::Inline if scan.has_start() && scan.cursor.is_in_region() => {
                scan.set_budget(INLINE_FILL_ENTRIES, false);
                let end = frames::fill(scan, &mut self.fetched, FILL_BYTES, |_| true);
                self.after_fill(end, NextFetch::Wait);
            }
            NextFetch::Inline | NextFetch::InPool => {
                let period = self.io.tail.lock().period;
                self.source.offload(&self.io.reads, move |source| {
                    let source = source.as_mut().expect(OPENED);
                    let mut frames = Vec::new();
                    let end = source.fill(&mut frames);
                    let checked_in = period.filter(|period| {
                        period.identity == source.monitor.identity() && source.monitor.is_served()
                    });
                    PoolFetchResult::Filled {
                        frames,
                        end,
                        checked_in,
                    }
                });
            }
        }
        Poll::Ready(())
    }

    /// Joins the dispatcher if the reader can, and otherwise waits for any move of the log.
    fn wait_for_entries(&mut self, waker: &Waker) -> Poll<()> {
        let scan = &mut opened(&mut self.source).scan;
        let mut tail = self.io.tail.lock();
        if tail.period.is_none() || tail.period != self.checked_in {
            // The server may be gone or have a new region, which only the reader's own check finds.
            let has_checked = self.next_fetch == NextFetch::WaitAfterCheck;
            self.next_fetch = NextFetch::InPool;
            if !has_checked {
                return Poll::Ready(());
            }
        } else {
            let key = || self.waker.clone();
            let subscriber = self
                .subscriber
                .get_or_insert_with(|| tail.dispatcher.register(key(), scan));
            let outcome = tail.dispatcher.try_join(subscriber, scan);
            self.next_fetch = match outcome {
                JoinOutcome::Joined => NextFetch::FromDispatcher,
                JoinOutcome::Behind | JoinOutcome::Refused => NextFetch::Inline,
            };
            if outcome != JoinOutcome::Refused {
                return Poll::Ready(());
            }
        }
        if scan.cursor.has_log_moved() {
            return Poll::Ready(());
        }
        tail.waiting.push(waker.clone());
        self.io.wake_thread();
        Poll::Pending
    }
}

const OPENED: &str = "a reader whose source has not opened is never used";

fn opened(
    source: &mut PoolOffloadableValue<Option<Box<LocalSource>>, PoolFetchResult>,
) -> &mut LocalSource {
    source
        .get_mut()
        .expect("the job has ended")
        .as_mut()
        .expect(OPENED)
}

/// The items are copied into frames, and no reader may have a thread of its own.
fn without_blocking_features(mut source: LocalSource) -> LocalSource {
    source.scan.lines = None;
    source.scan.reads_in_place = false;
    source.scan.cursor.background_read = None;
    source
}

impl PolledSource for PolledLocalSource {
    fn poll_start(&mut self, waker: &Waker) -> Poll<Result<()>> {
        ready!(self.poll_idle(waker));
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
    }

    fn poll_advance(&mut self, waker: &Waker) -> Poll<Result<bool>> {
        while !self.frames.advance()? {
            if self.frames.is_at_end {
                return Poll::Ready(Ok(false));
            }
            ready!(self.poll_idle(waker));
            if !self.fetched.is_empty() {
                std::mem::swap(self.frames.empty_buffer(), &mut self.fetched);
            } else if let Some(error) = self.failure.take() {
                return Poll::Ready(Err(error));
            } else if self.fetch(waker).is_pending() {
                self.frames.shrink();
                self.fetched = Vec::new();
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(true))
    }

    fn item(&self) -> Item<'_> {
        self.frames.item()
    }

    fn is_at_end(&self) -> bool {
        self.frames.is_at_end
    }

    fn last_passed(&self) -> Option<StreamSeq> {
        self.frames.last_passed()
    }

    fn history(&self) -> SourceHistory {
        let source = self.source.get().expect("the job has ended");
        let source = source.as_ref().expect(OPENED);
        SourceHistory {
            inherited: source.history(),
            depends_on: source.scan.depends_on(),
        }
    }

    fn select(&mut self, stream: VersionedStreamId, is_selected: bool) -> Result<()> {
        if self.source.is_offloaded() {
            self.changes.push((stream, is_selected));
            return Ok(());
        }
        self.refused_change = None;
        self.apply_change(stream, is_selected)
    }

    fn poll_selected(&mut self, waker: &Waker) -> Poll<Result<()>> {
        ready!(self.poll_idle(waker));
        Poll::Ready(self.refused_change.take().map_or(Ok(()), Err))
    }

    fn begin_save(&mut self, cursor: &NamedCursor, position: StreamSeq) {
        self.save = SaveState::Due {
            cursor: cursor.clone(),
            position,
            in_pool: false,
        };
    }

    fn poll_save(&mut self, waker: &Waker) -> Poll<Result<(), SaveCursorError>> {
        loop {
            ready!(self.poll_idle(waker));
            match std::mem::replace(&mut self.save, SaveState::None) {
                // The blocking save relaxes a reliable reader's pin, and waits for a server.
                SaveState::Due {
                    cursor,
                    position,
                    in_pool,
                } if in_pool || opened(&mut self.source).is_reliable => {
                    self.leave_dispatcher();
                    // A call that is ahead in the pool may be waiting for this reader's pin.
                    opened(&mut self.source).scan.set_relaxed(true);
                    self.save = SaveState::InPool;
                    self.source.offload(&self.io.calls, move |source| {
                        PoolFetchResult::Saved(
                            source
                                .as_mut()
                                .expect(OPENED)
                                .save_cursor(&cursor, position),
                        )
                    });
                }
                SaveState::Due {
                    cursor, position, ..
                } => {
                    let incarnation = opened(&mut self.source).monitor.identity().incarnation;
                    let task = self
                        .io
                        .call(AdminCall::SetCursor(cursor.move_to(position, incarnation)));
                    self.save = SaveState::Queued {
                        cursor,
                        position,
                        task,
                    };
                }
                SaveState::Queued {
                    cursor,
                    position,
                    mut task,
                } => match task.try_take(waker) {
                    None => {
                        self.save = SaveState::Queued {
                            cursor,
                            position,
                            task,
                        };
                        return Poll::Pending;
                    }
                    Some(Err(error)) if error.code() == ErrorCode::NoServer => {
                        self.save = SaveState::Due {
                            cursor,
                            position,
                            in_pool: true,
                        };
                    }
                    Some(reply) => {
                        return Poll::Ready(reply.map(drop).map_err(SaveCursorError::Refused));
                    }
                },
                SaveState::Done(result) => return Poll::Ready(result),
                SaveState::None | SaveState::InPool => {
                    unreachable!("a save has begun, and its job has ended")
                }
            }
        }
    }
}
