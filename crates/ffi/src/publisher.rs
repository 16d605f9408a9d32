//! Publishers, their claims and their appends.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::ptr::NonNull;
use std::slice;

use embarcadero_client::{Ack, Claim, Publisher, Receipt};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::ForkGeneration;

use crate::arguments::{array, create, optional_duration, optional_text, required};
use crate::batch::emb_batch;
use crate::emb_status;
use crate::error::{free, guard};
use crate::log::{emb_log, emb_stream};
use crate::record::{emb_attributes, emb_bytes, with_record};
use crate::waiting::{Notifier, status_of};

/// Sends records in one session, and keeps them in the order sent. One thread at a time may use it.
pub struct emb_publisher {
    /// Borrows `publisher`, which nothing else may touch while this is set.
    claim: Option<Claim<'static>>,
    /// A leaked `Box`. A `Box` here would promise that no claim points into it.
    publisher: NonNull<Publisher>,
    owner: ForkGeneration,
    notifier: Notifier,
}

#[cold]
fn has_open_claim() -> Error {
    Error::invalid("the publisher has an open claim")
        .with_help("call emb_publisher_commit or emb_publisher_abandon first")
}

impl emb_publisher {
    #[inline(always)]
    fn parts(handle: Option<&mut Self>) -> Result<(&mut Publisher, &Notifier)> {
        let handle = required(handle, "publisher")?;
        if handle.claim.is_some() {
            return Err(has_open_claim());
        }
        // SAFETY: the handle owns the publisher, and no claim borrows it.
        Ok((unsafe { handle.publisher.as_mut() }, &handle.notifier))
    }
}

/// How to open a publisher.
#[repr(C)]
pub struct emb_publisher_options<'a> {
    /// The client's lasting name, or NULL. Opening a name ends that name's earlier session.
    pub client: *const c_char,
    /// The stream for records that name no other, or NULL for the stream `default`.
    pub stream: Option<&'a emb_stream>,
    /// Lets later batches go on after one has been refused. By default a refusal ends the session.
    pub continues_after_refusal: bool,
    /// Acknowledges a record once it is ordered, before it is on disk.
    pub skips_waiting_for_disk: bool,
    /// How long to wait for a server that is gone. The default is 30 s.
    pub timeout_ms: u32,
}

/// Where an appended batch is in the log.
#[repr(C)]
pub struct emb_receipt {
    /// The batch's entry in the log.
    pub global_seq: u64,
    /// The number of the batch's first record in its stream.
    pub stream_seq: u64,
    /// True if nothing was appended, and these are the numbers of an earlier batch with the key.
    pub deduplicated: bool,
}

fn write_receipt(receipt: Receipt, out: Option<&mut MaybeUninit<emb_receipt>>) {
    if let Some(out) = out {
        out.write(emb_receipt {
            global_seq: receipt.global_seq.0,
            stream_seq: receipt.stream_seq.0,
            deduplicated: receipt.deduplicated,
        });
    }
}

/// Opens a publisher. The caller owns `*out`, and frees it with `emb_publisher_close`. Any thread
/// may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_publisher_open(
    log: Option<&emb_log>,
    options: Option<&emb_publisher_options>,
    out: Option<&mut MaybeUninit<*mut emb_publisher>>,
) -> emb_status {
    create(out, || {
        let mut builder = required(log, "log")?.0.publisher();
        if let Some(options) = options {
            // SAFETY: the caller passes a string.
            if let Some(client) = unsafe { optional_text(options.client, "client") }? {
                builder = builder.client(client);
            }
            if let Some(stream) = options.stream {
                builder = builder.stream(&stream.0);
            }
            if options.continues_after_refusal {
                builder = builder.stop_on_refusal(false);
            }
            if options.skips_waiting_for_disk {
                builder = builder.ack(Ack::Ordered);
            }
            if let Some(timeout) = optional_duration(options.timeout_ms) {
                builder = builder.timeout(timeout);
            }
        }
        Ok(emb_publisher {
            claim: None,
            publisher: Box::leak(Box::new(builder.open()?)).into(),
            owner: ForkGeneration::current(),
            notifier: Notifier::default(),
        })
    })
}

/// Sends a copy of a record, and waits only for room. `emb_publisher_flush` waits for the
/// acknowledgement. One thread at a time may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_publisher_send(
    mut publisher: Option<&mut emb_publisher>,
    data: *const c_void,
    len: usize,
) -> emb_status {
    // This path cannot panic, and so needs no guard, which would cost much of its time.
    if let Some(handle) = &mut publisher
        && handle.claim.is_none()
        && !data.is_null()
        // SAFETY: no claim borrows the publisher, and the caller passes `len` bytes.
        && unsafe { handle.publisher.as_mut().try_send_short(slice::from_raw_parts(data.cast(), len)) }
    {
        return emb_status::EMB_OK;
    }
    // SAFETY: the caller passes `len` bytes.
    unsafe { send_any(publisher, data, len) }
}

#[inline(never)]
unsafe extern "C" fn send_any(
    publisher: Option<&mut emb_publisher>,
    data: *const c_void,
    len: usize,
) -> emb_status {
    guard(|| {
        // SAFETY: the caller passes `len` bytes.
        let record = unsafe { array(data.cast(), len, "data") }?;
        emb_publisher::parts(publisher)?.0.send(record)?;
        Ok(emb_status::EMB_OK)
    })
}

/// Like `emb_publisher_send`, with attributes, which may be NULL, and with a timeout for the room.
/// After `EMB_AGAIN` the record has not been sent. One thread at a time may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_publisher_send_record(
    publisher: Option<&mut emb_publisher>,
    value: emb_bytes,
    attributes: Option<&emb_attributes>,
    timeout_ms: c_int,
) -> emb_status {
    guard(|| {
        let (publisher, notifier) = emb_publisher::parts(publisher)?;
        // SAFETY: the caller passes valid pointers.
        let sent = unsafe {
            with_record(value, attributes, |record| match timeout_ms {
                ..0 => publisher.send_record(record).map(Some),
                _ => notifier.run(timeout_ms, publisher.send_record_async(record)),
            })
        };
        sent.map(status_of)
    })
}

/// Sends a copy of a batch, and waits only for room. After `EMB_AGAIN` the batch has not been sent.
/// The caller keeps `batch`. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_send_batch(
    publisher: Option<&mut emb_publisher>,
    batch: Option<&emb_batch>,
    timeout_ms: c_int,
) -> emb_status {
    guard(|| {
        let (publisher, notifier) = emb_publisher::parts(publisher)?;
        let batch = &required(batch, "batch")?.0;
        let sent = match timeout_ms {
            ..0 => publisher.send_batch(batch).map(Some),
            _ => notifier.run(timeout_ms, publisher.send_batch_async(batch)),
        };
        sent.map(status_of)
    })
}

/// Lends `len` bytes to write a record in, and waits for room. With an attached log the bytes are
/// in shared memory, and are never copied. `*out` is valid until the same thread calls
/// `emb_publisher_commit` or `emb_publisher_abandon`, which it should do soon: meanwhile the
/// publisher sends nothing, its other calls fail, and none of its appends gets a result. One thread
/// at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_claim(
    publisher: Option<&mut emb_publisher>,
    len: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> emb_status {
    guard(|| {
        let out = required(out, "out")?;
        let handle = required(publisher, "publisher")?;
        if handle.claim.is_some() {
            return Err(has_open_claim());
        }
        // SAFETY: the publisher outlives the claim, and is not used while the claim is set.
        let claim = unsafe { handle.publisher.as_mut() }.claim(len)?;
        out.write(handle.claim.insert(claim).bytes().as_mut_ptr().cast());
        Ok(emb_status::EMB_OK)
    })
}

fn take_claim(publisher: Option<&mut emb_publisher>) -> Result<Claim<'static>> {
    let handle = required(publisher, "publisher")?;
    handle.owner.require_current().map_err(Error::inherited)?;
    let claim = handle.claim.take();
    claim.ok_or_else(|| Error::invalid("the publisher has no open claim"))
}

/// Sends the claimed record. Only the thread that has claimed it may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_commit(publisher: Option<&mut emb_publisher>) -> emb_status {
    guard(|| {
        take_claim(publisher)?.commit();
        Ok(emb_status::EMB_OK)
    })
}

/// Ends a claim, and sends nothing. Only the thread that has made the claim may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_abandon(publisher: Option<&mut emb_publisher>) -> emb_status {
    guard(|| take_claim(publisher).map(|_| emb_status::EMB_OK))
}

/// Sends a copy of a batch, and waits for its acknowledgement. `out` may be NULL. The caller keeps
/// `batch`. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_append(
    publisher: Option<&mut emb_publisher>,
    batch: Option<&emb_batch>,
    out: Option<&mut MaybeUninit<emb_receipt>>,
) -> emb_status {
    guard(|| {
        let (publisher, _) = emb_publisher::parts(publisher)?;
        write_receipt(publisher.append(&required(batch, "batch")?.0)?, out);
        Ok(emb_status::EMB_OK)
    })
}

/// An append that has begun. One thread at a time may use it.
pub struct emb_append {
    /// `None` once the result has been returned.
    future: Option<Pin<Box<dyn Future<Output = Result<Receipt>> + Send>>>,
    notifier: Notifier,
}

/// Like `emb_publisher_append`, but never waits, so that many batches can be in flight. The caller
/// owns `*out`, gets the result with `emb_append_wait`, and frees it with `emb_append_free`. One
/// thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_begin_append(
    publisher: Option<&mut emb_publisher>,
    batch: Option<&emb_batch>,
    out: Option<&mut MaybeUninit<*mut emb_append>>,
) -> emb_status {
    create(out, || {
        let (publisher, notifier) = emb_publisher::parts(publisher)?;
        let future = publisher.append_async(&required(batch, "batch")?.0);
        Ok(emb_append {
            future: Some(Box::pin(future)),
            notifier: notifier.clone(),
        })
    })
}

/// Waits for the result of an append, which is returned once. `out` may be NULL. The descriptor is
/// the publisher's, if the publisher had one when the append began. One thread at a time may call
/// this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_append_wait(
    append: Option<&mut emb_append>,
    timeout_ms: c_int,
    out: Option<&mut MaybeUninit<emb_receipt>>,
) -> emb_status {
    guard(|| {
        let append = required(append, "append")?;
        let is_over = || Error::invalid("the append has returned its result already");
        let mut future = append.future.take().ok_or_else(is_over)?;
        let Some(receipt) = append.notifier.run(timeout_ms, &mut future)? else {
            append.future = Some(future);
            return Ok(emb_status::EMB_AGAIN);
        };
        write_receipt(receipt, out);
        Ok(emb_status::EMB_OK)
    })
}

/// Frees an append that no other thread is using. If it had no result yet, its batch may or may not
/// be appended.
#[unsafe(no_mangle)]
pub extern "C" fn emb_append_free(append: Option<Box<emb_append>>) {
    free(append);
}

/// Waits until all that has been sent is acknowledged, which by default means that it is on disk.
/// Fails if a batch has been refused since the last flush. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_flush(
    publisher: Option<&mut emb_publisher>,
    timeout_ms: c_int,
) -> emb_status {
    guard(|| {
        let (publisher, notifier) = emb_publisher::parts(publisher)?;
        let flushed = match timeout_ms {
            ..0 => publisher.flush().map(Some),
            _ => notifier.run(timeout_ms, publisher.flush_async()),
        };
        flushed.map(status_of)
    })
}

/// Gives the publisher's descriptor, an eventfd, for the caller's event loop. When it is readable,
/// read its 8 bytes, and then repeat the calls that gave `EMB_AGAIN`. The publisher owns it. One
/// thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_descriptor(
    publisher: Option<&mut emb_publisher>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> emb_status {
    guard(|| {
        required(publisher, "publisher")?
            .notifier
            .write_descriptor(out)
    })
}

/// Abandons any claim, flushes, and ends the session. This frees the publisher even if it fails. No
/// other thread may be using the publisher.
#[unsafe(no_mangle)]
pub extern "C" fn emb_publisher_close(publisher: Option<Box<emb_publisher>>) -> emb_status {
    guard(|| {
        if let Some(mut handle) = publisher {
            handle.claim = None;
            // SAFETY: the pointer is a leaked `Box`, and the claim that borrowed it has gone.
            unsafe { Box::from_raw(handle.publisher.as_ptr()) }.close()?;
        }
        Ok(emb_status::EMB_OK)
    })
}
