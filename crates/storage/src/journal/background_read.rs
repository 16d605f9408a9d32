//! Shares a long read of the journal with a second thread.
//!
//! The thread and the reader take alternate *windows* of a segment, each of which starts at a
//! frame. For its windows, the thread does all the work that touches every byte: it reads them,
//! checks the payloads, and joins the records if the reader prints lines. A thread that only read
//! ahead would gain little, because moving the bytes between cores costs about as much as reading
//! them.
//!
//! The thread reports no error. It just stops, and the reader meets the error in its own read.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, SyncSender};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{BatchPayload, Entry, Result};

use super::LogPosition;
use super::segment_format::SegmentFrameHeader;
use super::segment_reader::{FrameReadExtent, SegmentFrameEntry, SegmentReader};

/// The bytes in one of the thread's windows.
const WINDOW_LEN: u64 = 1 << 20;
/// The reader's windows are smaller, because the reader also goes through the thread's entries.
const READER_WINDOW_LEN: u64 = 640 << 10;
/// A thread is started only once a reader has read this many bytes in a row.
const MIN_SEQUENTIAL_BYTES: u64 = 4 << 20;
/// The reader joins a smaller batch itself, which costs less than passing it a buffer.
const MIN_JOINED_BYTES: usize = 4 << 10;

/// What a reader wants from a second thread.
#[derive(Clone, Copy)]
pub struct BackgroundReadOptions {
    /// If set, the thread also joins each batch's records, with this byte after each.
    pub line_end: Option<u8>,
}

/// Loads frames for a reader that goes from one frame to the next. It has three windows at most:
/// the reader's, one that waits, and one that the thread is reading.
pub struct BackgroundRead {
    options: BackgroundReadOptions,
    thread: Option<WindowReceiver>,
    /// The bytes of the frames that have been loaded in a row, since a thread was last started.
    sequential_bytes: u64,
    /// The joined batches of the reader's window that it has not passed yet.
    joined: VecDeque<VerifiedBatchRecords>,
    spares: SharedMutex<SpareBuffers>,
}

/// Buffers that the reader has finished with. Fresh memory would cost more than the reads do.
#[derive(Default)]
struct SpareBuffers {
    windows: Vec<Vec<u8>>,
    lines: Vec<DelimitedRecords>,
    /// The memory that `lines` holds.
    lines_capacity: usize,
}

impl SpareBuffers {
    /// Keeps a buffer, unless there are enough or it is far larger than its last batch. Otherwise
    /// each of hundreds of buffers would grow to the size of the largest batch.
    fn put_lines(&mut self, lines: DelimitedRecords) {
        let capacity = lines.capacity();
        if capacity <= 4 * lines.bytes().len()
            && self.lines_capacity + capacity <= 4 * WINDOW_LEN as usize
        {
            self.lines_capacity += capacity;
            self.lines.push(lines);
        }
    }

    fn take_lines(&mut self) -> Option<DelimitedRecords> {
        let lines = self.lines.pop()?;
        self.lines_capacity -= lines.capacity();
        Some(lines)
    }
}

/// The reader's link to the thread that reads one segment. Dropping this ends the thread.
struct WindowReceiver {
    /// The mutex is never locked. It only makes the reader `Sync`.
    windows: Mutex<Receiver<SegmentWindow>>,
    /// The offset at which the next of `windows` starts.
    next_offset: u64,
}

/// A window that the thread has read.
struct SegmentWindow {
    /// Has the window in its buffer.
    segment: SegmentReader,
    joined: VecDeque<VerifiedBatchRecords>,
    /// The offset of the thread's next window, if there will be one.
    next_offset: Option<u64>,
}

/// The records of a batch that has passed its checksum and has nothing beside whole records.
struct VerifiedBatchRecords {
    /// The file offset of the batch's payload.
    payload_at: u64,
    lines: DelimitedRecords,
}

impl BackgroundRead {
    pub fn new(options: BackgroundReadOptions) -> Self {
        Self {
            options,
            thread: None,
            sequential_bytes: 0,
            joined: VecDeque::new(),
            spares: SharedMutex::default(),
        }
    }

    /// Does what [`SegmentReader::load_frame`] does, for a frame with its payloads.
    pub fn load_frame(
        &mut self,
        segment: &mut SegmentReader,
        offset: u64,
        start: LogPosition,
    ) -> Result<SegmentFrameHeader> {
        if let Some(thread) = self.thread.take_if(|thread| thread.next_offset <= offset)
            && thread.next_offset == offset
        {
            self.thread = self.swap_in_window(thread, segment);
        }
        let frame = segment.load_frame(offset, start, FrameReadExtent::FrameAndAhead)?;
        self.sequential_bytes += frame.end() - offset;
        if self.thread.is_none() && self.sequential_bytes >= MIN_SEQUENTIAL_BYTES {
            self.sequential_bytes = 0;
            self.thread = self.start_thread(segment, frame.end());
        }
        Ok(frame)
    }

    /// If the thread has joined the records of this entry, puts them in `lines` and returns true.
    pub fn take_joined(&mut self, entry: &SegmentFrameEntry, lines: &mut DelimitedRecords) -> bool {
        let mut is_found = false;
        while let Some(mut batch) = self
            .joined
            .pop_front_if(|batch| batch.payload_at <= entry.payload_at)
        {
            is_found = batch.payload_at == entry.payload_at;
            if is_found {
                std::mem::swap(lines, &mut batch.lines);
            }
            self.spares.lock().put_lines(batch.lines);
        }
        is_found
    }

    /// Discards what has been read ahead. This must be called before the reader changes segments.
    pub fn discard(&mut self) {
        self.thread = None;
        self.joined.clear();
    }

    /// Like [`discard`](Self::discard), and starts no thread until the reader has again read far.
    pub fn note_jump(&mut self) {
        self.discard();
        self.sequential_bytes = 0;
    }

    /// Starts a thread for a reader that is at `offset`. If no thread can be started, the reader
    /// goes on alone.
    fn start_thread(&self, segment: &SegmentReader, offset: u64) -> Option<WindowReceiver> {
        let mut reader = WindowReader {
            file: segment.with_buffer(Vec::new()),
            options: self.options,
            spares: self.spares.clone(),
        };
        let next_offset = reader.skip_window(offset)?;
        let (sender, windows) = mpsc::sync_channel(1);
        embarcadero_io::spawn("emb-read-ahead", move || reader.run(next_offset, &sender)).ok()?;
        Some(WindowReceiver {
            windows: Mutex::new(windows),
            next_offset,
        })
    }

    /// Waits for the next window, and gives it to `segment`. Returns `None` if no other will
    /// follow.
    fn swap_in_window(
        &mut self,
        mut thread: WindowReceiver,
        segment: &mut SegmentReader,
    ) -> Option<WindowReceiver> {
        let window = thread.windows.get_mut().ok()?.recv().ok()?;
        let finished = std::mem::replace(segment, window.segment);
        self.spares.lock().windows.push(finished.into_buffer());
        self.joined = window.joined;
        thread.next_offset = window.next_offset?;
        Some(thread)
    }
}

/// The state of the thread.
struct WindowReader {
    /// Used only to find frames.
    file: SegmentReader,
    options: BackgroundReadOptions,
    spares: SharedMutex<SpareBuffers>,
}

impl WindowReader {
    fn run(&mut self, first_offset: u64, windows: &SyncSender<SegmentWindow>) {
        let mut next_offset = Some(first_offset);
        while let Some(window) = next_offset.and_then(|offset| self.read_window(offset)) {
            next_offset = window.next_offset;
            if windows.send(window).is_err() {
                return;
            }
        }
    }

    /// Leaves the window at `offset` to the reader, and returns the offset of a frame after it.
    fn skip_window(&mut self, offset: u64) -> Option<u64> {
        let after = offset + READER_WINDOW_LEN;
        let frame = self.file.find_frame(after..after + WINDOW_LEN).ok()??;
        Some(frame.offset)
    }

    fn read_window(&mut self, offset: u64) -> Option<SegmentWindow> {
        let buffer = self.spares.lock().windows.pop().unwrap_or_default();
        let mut segment = self.file.with_buffer(buffer);
        segment.read(offset, WINDOW_LEN, 0).ok()?;
        let mut joined = VecDeque::new();
        let end = segment.verify_buffered_frames(offset, |entry, payload| {
            joined.extend(self.join(entry, payload));
        });
        Some(SegmentWindow {
            segment,
            joined,
            // A frame that is larger than a window, or is damaged, ends the thread.
            next_offset: self.skip_window(end).filter(|_| end > offset),
        })
    }

    fn join(&self, entry: &SegmentFrameEntry, payload: &[u8]) -> Option<VerifiedBatchRecords> {
        let line_end = self.options.line_end?;
        if payload.len() < MIN_JOINED_BYTES {
            return None;
        }
        let (batch, _) = Entry::decode_committed(&entry.words)?;
        let records = BatchPayload::parse(batch.flags(), payload)?.records;
        let spare = self.spares.lock().take_lines();
        let mut lines = spare.unwrap_or_else(|| DelimitedRecords::new(line_end));
        lines.fill(records)?;
        Some(VerifiedBatchRecords {
            payload_at: entry.payload_at,
            lines,
        })
    }
}
