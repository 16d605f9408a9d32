//! Batches, with their keys and expectations.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use embarcadero_client::Batch;
use embarcadero_protocol::Result;

use crate::arguments::{array, create, required, text};
use crate::emb_status;
use crate::error::{free, guard};
use crate::log::emb_stream;
use crate::record::{emb_attributes, emb_bytes, with_record};

/// Records that are committed together or not at all. One thread at a time may change a batch, and
/// any number may send it. Set its stream, key and expectation before its first record or after its
/// last.
pub struct emb_batch(pub(crate) Batch);

fn change(
    batch: Option<&mut emb_batch>,
    apply: impl FnOnce(&mut Batch) -> Result<()>,
) -> emb_status {
    guard(|| apply(&mut required(batch, "batch")?.0).map(|()| emb_status::EMB_OK))
}

/// Creates an empty batch. The caller owns `*out`, and frees it with `emb_batch_free`. Any thread
/// may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_batch_new(out: Option<&mut MaybeUninit<*mut emb_batch>>) -> emb_status {
    create(out, || Ok(emb_batch(Batch::new())))
}

/// Joins copies of 1 to 256 batches, each for another stream, into one that is committed whole or
/// not at all. Only the whole can have a key. The caller keeps the parts, owns `*out`, and frees it
/// with `emb_batch_free`. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_batch_atomic(
    parts: *const Option<&emb_batch>,
    count: usize,
    out: Option<&mut MaybeUninit<*mut emb_batch>>,
) -> emb_status {
    create(out, || {
        let mut copies = Vec::new();
        // SAFETY: the caller passes `count` pointers.
        for &part in unsafe { array(parts, count, "parts") }? {
            copies.push(required(part, "parts[i]")?.0.clone());
        }
        Batch::atomic(&copies).map(emb_batch)
    })
}

/// Adds a copy of a record. `attributes` may be NULL. One thread at a time may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_batch_push(
    batch: Option<&mut emb_batch>,
    value: emb_bytes,
    attributes: Option<&emb_attributes>,
) -> emb_status {
    // SAFETY: the caller passes valid pointers.
    change(batch, |batch| unsafe {
        with_record(value, attributes, |it| batch.push_record(it))
    })
}

/// Sends the batch to this stream, in place of the publisher's own. The caller keeps `stream`. One
/// thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_batch_set_stream(
    batch: Option<&mut emb_batch>,
    stream: Option<&emb_stream>,
) -> emb_status {
    change(batch, |batch| {
        batch.set_stream(&required(stream, "stream")?.0);
        Ok(())
    })
}

/// Gives the batch an idempotency key, which is a UUID or any other text. A second batch with the
/// same key gets the receipt of the first, and is not appended. One thread at a time may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_batch_set_key(
    batch: Option<&mut emb_batch>,
    key: *const c_char,
) -> emb_status {
    change(batch, |batch| {
        // SAFETY: the caller passes a string.
        batch.set_key(unsafe { text(key, "key") }?);
        Ok(())
    })
}

/// Appends the batch only if its stream then ends with the record `last_seq`, where 0 means that
/// the stream is empty. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_batch_set_expect(batch: Option<&mut emb_batch>, last_seq: u64) -> emb_status {
    change(batch, |batch| {
        batch.set_expect(last_seq);
        Ok(())
    })
}

/// Removes the records and all that has been set, and keeps the memory. One thread at a time may
/// call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_batch_clear(batch: Option<&mut emb_batch>) -> emb_status {
    change(batch, |batch| {
        batch.clear();
        Ok(())
    })
}

/// Frees a batch that no other thread is using.
#[unsafe(no_mangle)]
pub extern "C" fn emb_batch_free(batch: Option<Box<emb_batch>>) {
    free(batch);
}
