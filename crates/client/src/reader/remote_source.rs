//! The source of a reader behind brokers: one subscription on its `Log`'s shared connection.
//!
//! The connection's thread checks the broker's frames and queues them for the subscription. The
//! source takes all the queued frames at once, which also gives the broker credit for more.

use std::task::{Poll, Waker, ready};

use embarcadero_io::BlockingTask;
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::{ErrorCode, Result, StreamSeq};

use super::frame_buffer::FrameBuffer;
use super::item::Item;
use super::source::{NamedCursor, PolledSource, SaveCursorError, SourceHistory, SourceOptions};
use crate::per_process::ProcessOwned;
use crate::remote::{RemoteSubscription, SharedConnection};
use crate::streams::VersionedStreamId;

/// Gives a reader its items from whichever broker the shared connection reaches.
pub struct RemoteSource {
    connection: ProcessOwned<SharedConnection>,
    id: u64,
    frames: FrameBuffer,
    save: Option<BlockingTask<Result<AdminReply>>>,
}

impl RemoteSource {
    pub fn new(connection: ProcessOwned<SharedConnection>, options: SourceOptions) -> Self {
        let frames = FrameBuffer::new(options.lines(), None);
        let subscription = RemoteSubscription::new(options.query, options.streams, options.timeout);
        Self {
            id: connection.with(|it| it.subscribe(subscription, options.is_continuation)),
            connection,
            frames,
            save: None,
        }
    }
}

impl PolledSource for RemoteSource {
    fn poll_start(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.connection.with(|it| it.poll_start(self.id, waker))
    }

    fn poll_advance(&mut self, waker: &Waker) -> Poll<Result<bool>> {
        while !self.frames.advance()? {
            if self.frames.is_at_end {
                return Poll::Ready(Ok(false));
            }
            let buffer = self.frames.empty_buffer();
            let has_frames = self
                .connection
                .with(|it| it.poll_frames(self.id, buffer, waker));
            self.frames.shrink();
            self.frames.is_at_end = !ready!(has_frames)?;
        }
        Poll::Ready(Ok(true))
    }

    fn item(&self) -> Item<'_> {
        self.frames.item()
    }

    fn stop_waiting(&mut self) {
        self.connection.with(|it| it.stop_waiting(self.id));
    }

    fn is_at_end(&self) -> bool {
        self.frames.is_at_end
    }

    fn last_passed(&self) -> Option<StreamSeq> {
        self.frames.last_passed()
    }

    fn history(&self) -> SourceHistory {
        let (inherited, depends_on) = self.connection.with(|it| it.history(self.id));
        SourceHistory {
            inherited,
            depends_on,
        }
    }

    fn select(&mut self, stream: VersionedStreamId, is_selected: bool) -> Result<()> {
        self.connection
            .with(|it| it.select(self.id, stream, is_selected))
    }

    fn poll_selected(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.connection.with(|it| it.poll_selected(self.id, waker))
    }

    fn begin_save(&mut self, cursor: &NamedCursor, position: StreamSeq) {
        // The multiplexer sets the incarnation each time that it sends the call.
        let cursor_move = cursor.move_to(position, 0);
        self.save = Some(
            self.connection
                .with(|it| it.save_cursor(self.id, cursor_move)),
        );
    }

    fn poll_save(&mut self, waker: &Waker) -> Poll<Result<(), SaveCursorError>> {
        let Some(reply) = self
            .save
            .as_mut()
            .expect("a save has begun")
            .try_take(waker)
        else {
            return Poll::Pending;
        };
        self.save = None;
        Poll::Ready(reply.map(drop).map_err(|error| match error.code() {
            ErrorCode::Rewound => SaveCursorError::Fatal(error),
            _ => SaveCursorError::Refused(error),
        }))
    }
}

impl Drop for RemoteSource {
    fn drop(&mut self) {
        self.connection.with(|it| it.unsubscribe(self.id));
    }
}
