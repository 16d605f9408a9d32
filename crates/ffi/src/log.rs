//! Logs and their streams.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use embarcadero_client::{Brokers, Log, Stream, Visibility};
use embarcadero_protocol::Result;

use crate::arguments::{create, optional_duration, optional_text, required, text};
use crate::emb_status;
use crate::error::free;

/// A log. Any number of threads may use it at once.
pub struct emb_log(pub(crate) Log);

/// A stream of a log. Any number of threads may use it at once.
pub struct emb_stream(pub(crate) Stream);

/// How to connect to brokers.
#[repr(C)]
pub struct emb_connect_options {
    /// A token's secret, or NULL.
    pub token: *const c_char,
    /// The path of a PEM file with the only certificates to trust, or NULL for no TLS.
    pub tls_ca: *const c_char,
    /// Allows the token to go to another host without TLS.
    pub insecure: bool,
    /// How long connecting and managing wait for a sign of life. The default is 30 s.
    pub timeout_ms: u32,
}

/// # Safety
/// `pointer` is NULL, or is a string that ends with a NUL and outlives the result.
unsafe fn optional_path<'a>(pointer: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: the caller guarantees this.
    let path = || OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes());
    (!pointer.is_null()).then(path)
}

/// Attaches to the log in a data directory on this host, through shared memory. The caller owns
/// `*out`, and frees it with `emb_log_free`. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_attach(
    dir: *const c_char,
    out: Option<&mut MaybeUninit<*mut emb_log>>,
) -> emb_status {
    create(out, || {
        // SAFETY: the caller passes a string.
        let dir = required(unsafe { optional_path(dir) }, "dir")?;
        Log::attach(dir).map(emb_log)
    })
}

/// Connects to a log's brokers, given as `HOST:PORT` with commas between them. The caller owns
/// `*out`, and frees it with `emb_log_free`. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_connect(
    brokers: *const c_char,
    options: Option<&emb_connect_options>,
    out: Option<&mut MaybeUninit<*mut emb_log>>,
) -> emb_status {
    create(out, || {
        // SAFETY: the caller passes strings.
        Log::connect(unsafe { brokers_of(brokers, options) }?).map(emb_log)
    })
}

/// # Safety
/// Each string is NULL or ends with a NUL.
unsafe fn brokers_of(
    list: *const c_char,
    options: Option<&emb_connect_options>,
) -> Result<Brokers> {
    // SAFETY: the caller guarantees this.
    let mut brokers = Brokers::new(unsafe { text(list, "brokers") }?);
    let Some(options) = options else {
        return Ok(brokers);
    };
    // SAFETY: the caller guarantees this.
    let (token, tls_ca) = unsafe {
        (
            optional_text(options.token, "token")?,
            optional_path(options.tls_ca),
        )
    };
    if let Some(token) = token {
        brokers = brokers.token(token);
    }
    if let Some(path) = tls_ca {
        brokers = brokers.tls_ca(path);
    }
    if options.insecure {
        brokers = brokers.insecure();
    }
    if let Some(timeout) = optional_duration(options.timeout_ms) {
        brokers = brokers.timeout(timeout);
    }
    Ok(brokers)
}

/// Frees a log that no other thread is using.
#[unsafe(no_mangle)]
pub extern "C" fn emb_log_free(log: Option<Box<emb_log>>) {
    free(log);
}

/// Looks a stream up. The caller owns `*out`, and frees it with `emb_stream_free`. Any thread may
/// call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_stream(
    log: Option<&emb_log>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut emb_stream>>,
) -> emb_status {
    create(out, || {
        // SAFETY: the caller passes a string.
        let name = unsafe { text(name, "name") }?;
        required(log, "log")?.0.stream(name).map(emb_stream)
    })
}

/// Creates a stream, unless it exists. Only its members can use a private stream. The caller owns
/// `*out`, and frees it with `emb_stream_free`. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_create_stream(
    log: Option<&emb_log>,
    name: *const c_char,
    is_private: bool,
    out: Option<&mut MaybeUninit<*mut emb_stream>>,
) -> emb_status {
    create(out, || {
        // SAFETY: the caller passes a string.
        let name = unsafe { text(name, "name") }?;
        let visibility = if is_private {
            Visibility::Private
        } else {
            Visibility::Public
        };
        required(log, "log")?
            .0
            .create_stream(name, visibility)
            .map(emb_stream)
    })
}

/// Returns the number of the stream's last record when it was looked up, or 0. Any thread may call
/// this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_stream_last_seq(stream: Option<&emb_stream>) -> u64 {
    stream.map_or(0, |it| it.0.last_seq.0)
}

/// Frees a stream's handle that no other thread is using. The stream stays in the log.
#[unsafe(no_mangle)]
pub extern "C" fn emb_stream_free(stream: Option<Box<emb_stream>>) {
    free(stream);
}
