//! Checks what C passes in, and hands results out.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use embarcadero_protocol::{Error, Result};

use crate::emb_status;

#[cold]
fn is_null(name: &str) -> Error {
    Error::invalid(format!("the argument {name} is NULL"))
}

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| is_null(name))
}

/// # Safety
/// `pointer` is NULL, or is a string that ends with a NUL and outlives the result.
pub(crate) unsafe fn optional_text<'a>(
    pointer: *const c_char,
    name: &str,
) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller guarantees this.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    let not_text = |_| Error::invalid(format!("the argument {name} is not UTF-8"));
    text.map(Some).map_err(not_text)
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller guarantees this.
    required(unsafe { optional_text(pointer, name) }?, name)
}

/// # Safety
/// `pointer` is NULL, or points to `count` elements that outlive the result.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if pointer.is_null() {
        return required((count == 0).then_some(&[]), name);
    }
    // SAFETY: the caller guarantees this.
    Ok(unsafe { slice::from_raw_parts(pointer, count) })
}

/// An option's time, where zero asks for the default.
pub(crate) fn optional_duration(millis: u32) -> Option<Duration> {
    (millis > 0).then(|| Duration::from_millis(millis.into()))
}

/// Makes a handle, and gives it to the caller.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> emb_status {
    crate::error::guard(|| {
        required(out, "out")?.write(Box::into_raw(Box::new(make()?)));
        Ok(emb_status::EMB_OK)
    })
}
