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

/// The name of the admin socket in the data directory.
pub const SOCKET: &str = "admin.sock";

/// How long a client waits for a reply. This is longer than the server waits for its sequencer.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to the admin socket of the data directory `dir`.
pub fn connect(dir: &Path) -> std::io::Result<UnixStream> {
    let dir = Directory::open(dir)?;
    UnixStream::connect(dir.short_path(SOCKET))
}

/// Why an administrative call got no reply.
pub enum Silence {
    /// The call did not reach the server.
    Unreachable(Error),
    /// The call was sent, and may have been carried out.
    Unanswered(Error),
}

impl Silence {
    pub fn into_error(self) -> Error {
        let (Self::Unreachable(error) | Self::Unanswered(error)) = self;
        error
    }
}

/// Makes a call on the admin socket of `dir`. Blocks until the reply comes, `timeout` passes, or
/// `is_futile` returns true.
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
