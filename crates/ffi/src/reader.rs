//! Readers, which lend whole batches, and their cursors.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use embarcadero_client::{Delivery, Item, Level, Reader, ReaderBuilder};
use embarcadero_protocol::{Error, Result, StreamSeq};

use crate::arguments::{array, create, optional_duration, optional_text, required};
use crate::emb_status;
use crate::error::{free, guard};
use crate::log::{emb_log, emb_stream};
use crate::record::{AttributeBuffer, emb_attributes, emb_bytes, nanoseconds_of, time_of};
use crate::waiting::{Notifier, duration_of, status_of};

/// Reads a log in order. One thread at a time may use it.
pub struct emb_reader {
    reader: Reader,
    notifier: Notifier,
    values: Vec<emb_bytes>,
    attributes: AttributeBuffer,
}

/// What to read. The default is the stream `default`, from its first record that is kept to its
/// current end. Set at most one of `from`, `last` and `since_ns`.
#[repr(C)]
pub struct emb_reader_options<'a> {
    /// The streams to read, in the order of the log.
    pub streams: *const Option<&'a emb_stream>,
    pub stream_count: usize,
    /// Also reads the streams whose names begin with this, unless it is NULL.
    pub prefix: *const c_char,
    /// Reads every stream that the caller may read.
    pub all: bool,
    /// Starts at the record with this position.
    pub from: u64,
    /// Starts this many records before the end.
    pub last: u64,
    /// Starts at the first record that was ordered at this time or later.
    pub since_ns: u64,
    /// Ends with the record that has this position.
    pub to: u64,
    /// The name of a cursor, or NULL. The reader starts after the cursor, if that has been saved.
    pub cursor: *const c_char,
    /// Waits for new records at the end of the log.
    pub follow: bool,
    /// Also reads the records that are ordered but not yet on disk.
    pub skips_waiting_for_disk: bool,
    /// Makes publishers wait rather than overwrite records that this reader has yet to read.
    pub reliable: bool,
    /// Makes the reader reliable, and lends large batches where they lie in shared memory.
    pub in_place: bool,
    /// How long to wait for a server that is gone. The default is 30 s.
    pub timeout_ms: u32,
}

/// The records of one batch, borrowed from a reader or a job.
#[repr(C)]
pub struct emb_delivery {
    /// The number of records, at least 1.
    pub count: usize,
    /// The value of each record.
    pub values: *const emb_bytes,
    /// The attributes of each record, or NULL if no record has any.
    pub attributes: *const emb_attributes,
    /// The batch's entry in the log, whose order is the same for all streams.
    pub global_seq: u64,
    pub stream: emb_bytes,
    /// The first record's number in its stream. The other records follow it.
    pub stream_seq: u64,
    /// The first record's position, for cursors. In a reader of one stream, it is `stream_seq`.
    pub position: u64,
    /// The name of the client that has sent the batch, if the client has one.
    pub client: emb_bytes,
    pub actor: emb_bytes,
    /// When the batch was ordered, in nanoseconds since 1970.
    pub time_ns: u64,
}

/// # Safety
/// Every pointer in the options is NULL or valid.
unsafe fn configure(
    mut builder: ReaderBuilder,
    options: &emb_reader_options,
) -> Result<ReaderBuilder> {
    // SAFETY: the caller guarantees this.
    let (streams, prefix, cursor) = unsafe {
        (
            array(options.streams, options.stream_count, "streams")?,
            optional_text(options.prefix, "prefix")?,
            optional_text(options.cursor, "cursor")?,
        )
    };
    for &stream in streams {
        builder = builder.stream(&required(stream, "streams[i]")?.0);
    }
    if let Some(prefix) = prefix {
        builder = builder.prefix(prefix);
    }
    if options.all {
        builder = builder.all();
    }
    builder = match (options.from, options.last, options.since_ns) {
        (0, 0, 0) => builder,
        (from, 0, 0) => builder.from(from),
        (0, last, 0) => builder.last(last),
        (0, 0, since) => builder.since(time_of(since)),
        _ => return Err(Error::invalid("set at most one of from, last and since_ns")),
    };
    if options.to > 0 {
        builder = builder.to(options.to);
    }
    if let Some(cursor) = cursor {
        builder = builder.cursor(cursor);
    }
    if options.follow {
        builder = builder.follow();
    }
    if options.skips_waiting_for_disk {
        builder = builder.level(Level::Ordered);
    }
    if options.reliable {
        builder = builder.reliable();
    }
    if options.in_place {
        builder = builder.in_place();
    }
    if let Some(timeout) = optional_duration(options.timeout_ms) {
        builder = builder.timeout(timeout);
    }
    Ok(builder)
}

/// Opens a reader. The caller owns `*out`, and frees it with `emb_reader_free`. Any thread may call
/// this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_reader_open(
    log: Option<&emb_log>,
    options: Option<&emb_reader_options>,
    out: Option<&mut MaybeUninit<*mut emb_reader>>,
) -> emb_status {
    create(out, || {
        let mut builder = required(log, "log")?.0.reader();
        if let Some(options) = options {
            // SAFETY: the caller passes valid pointers.
            builder = unsafe { configure(builder, options) }?;
        }
        Ok(emb_reader {
            reader: builder.open()?,
            notifier: Notifier::default(),
            values: Vec::new(),
            attributes: AttributeBuffer::default(),
        })
    })
}

fn lend(
    batch: &Delivery,
    values: &mut Vec<emb_bytes>,
    buffer: &mut AttributeBuffer,
) -> emb_delivery {
    values.clear();
    let mut attributes = ptr::null();
    if batch.has_attributes {
        buffer.clear();
        for record in batch.records_with_attributes() {
            values.push(emb_bytes::of(record.data));
            buffer.push(record.record_key, record.headers, record.timestamp);
        }
        buffer.finish();
        attributes = buffer.as_ptr();
    } else {
        values.extend(batch.records().map(|value| emb_bytes::of(Some(value))));
    }
    emb_delivery {
        count: values.len(),
        values: values.as_ptr(),
        attributes,
        global_seq: batch.global_seq.0,
        stream: emb_bytes::of_text(batch.stream),
        stream_seq: batch.stream_seq.0,
        position: batch.position.0,
        client: emb_bytes::of(batch.client.map(str::as_bytes)),
        actor: emb_bytes::of_text(batch.actor),
        time_ns: nanoseconds_of(batch.time),
    }
}

/// Gives the next batch, or `EMB_END`. All that `*out` points to belongs to the reader, and is valid
/// until the next call on the reader. An error ends the reader, unless its `reader_continues` is
/// set. An attached reader without a descriptor can exceed the timeout, while it asks the server
/// about a stream that it meets for the first time. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_reader_next(
    reader: Option<&mut emb_reader>,
    timeout_ms: c_int,
    out: Option<&mut MaybeUninit<emb_delivery>>,
) -> emb_status {
    guard(|| {
        let out = required(out, "out")?;
        let emb_reader {
            reader,
            notifier,
            values,
            attributes,
        } = required(reader, "reader")?;
        let item = if notifier.has_descriptor() {
            notifier
                .run(timeout_ms, reader.next_item_async())?
                .flatten()
        } else {
            reader.next_item_within(duration_of(timeout_ms))?
        };
        if let Some(Item::Batch(batch)) = item {
            out.write(lend(&batch, values, attributes));
            Ok(emb_status::EMB_OK)
        } else if reader.is_finished() {
            Ok(emb_status::EMB_END)
        } else {
            Ok(emb_status::EMB_AGAIN)
        }
    })
}

/// Moves the reader's cursor, durably, to the position of the last record that the caller is done
/// with. This ends the loan of the last batch. After `EMB_AGAIN` the save goes on, and the same call
/// gives its result. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_reader_save_cursor(
    reader: Option<&mut emb_reader>,
    position: u64,
    timeout_ms: c_int,
) -> emb_status {
    guard(|| {
        let emb_reader {
            reader, notifier, ..
        } = required(reader, "reader")?;
        let saved = match timeout_ms {
            ..0 => reader.save_cursor(StreamSeq(position)).map(Some),
            _ => notifier.run(timeout_ms, reader.save_cursor_async(StreamSeq(position))),
        };
        saved.map(status_of)
    })
}

/// Gives the reader's descriptor, an eventfd, for the caller's event loop. When it is readable, read
/// its 8 bytes, and then call `emb_reader_next` with a timeout of 0 until that gives `EMB_AGAIN`.
/// The reader owns the descriptor. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_reader_descriptor(
    reader: Option<&mut emb_reader>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> emb_status {
    guard(|| required(reader, "reader")?.notifier.write_descriptor(out))
}

/// Frees a reader that no other thread is using.
#[unsafe(no_mangle)]
pub extern "C" fn emb_reader_free(reader: Option<Box<emb_reader>>) {
    free(reader);
}
