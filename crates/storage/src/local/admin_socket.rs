//! The client's end of the admin socket in a data directory. A call is one line of JSON, and so is
//! its reply.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_io::CHECK_EVERY;
use embarcadero_protocol::admin::{Call, Reply};
use embarcadero_protocol::{Error, ErrorCode, Result};

use crate::journal::Directory;

pub const SOCKET: &str = "admin.sock";

/// Longer than the server itself waits for its sequencer.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn connect(dir: &Path) -> std::io::Result<UnixStream> {
    let dir = Directory::open(dir)?;
    UnixStream::connect(dir.short_path(SOCKET))
}

/// Why a call has no reply.
pub enum Silence {
    /// It was not made.
    Unreachable(Error),
    /// It may have been carried out.
    Unanswered(Error),
}

impl Silence {
    pub fn into_error(self) -> Error {
        let (Self::Unreachable(error) | Self::Unanswered(error)) = self;
        error
    }
}

/// Makes a call on a directory's socket, and waits until the timeout or until that `is_futile`.
pub fn exchange(
    dir: &Path,
    call: &Call,
    timeout: Duration,
    is_futile: impl Fn() -> bool,
) -> Result<Reply, Silence> {
    let error = |cause: std::io::Error| {
        Error::new(
            ErrorCode::NoServer,
            format!("no answer on {:?}: {cause}", dir.join(SOCKET)),
        )
    };
    let mut socket = connect(dir).map_err(error).map_err(Silence::Unreachable)?;
    let mut converse = || {
        let (since, mut reply) = (Instant::now(), Vec::new());
        socket.set_read_timeout(Some(CHECK_EVERY))?;
        socket.write_all((serde_json::to_string(call)? + "\n").as_bytes())?;
        while let Err(cause) = socket.read_to_end(&mut reply) {
            if cause.kind() != ErrorKind::WouldBlock {
                return Err(cause);
            } else if since.elapsed() > timeout || is_futile() {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(serde_json::from_slice(&reply)?)
    };
    converse().map_err(error).map_err(Silence::Unanswered)
}
