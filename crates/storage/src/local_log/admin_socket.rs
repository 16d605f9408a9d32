//! The client's end of the admin socket in a data directory. A call is one line of JSON, and so is
//! its reply.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result};

use crate::journal::Directory;

/// The name of the admin socket in the data directory.
pub const ADMIN_SOCKET: &str = "admin.sock";

/// How long a client waits for a reply. This is longer than the server waits for its sequencer.
pub const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to the admin socket of the data directory `dir`.
pub fn connect(dir: &Path) -> std::io::Result<UnixStream> {
    let dir = Directory::open(dir)?;
    UnixStream::connect(dir.short_path(ADMIN_SOCKET))
}

/// Why an administrative call got no reply.
pub enum AdminCallFailure {
    /// The call did not reach the server.
    NotSent(Error),
    /// The call was sent, and may have been carried out.
    Unanswered(Error),
}

impl AdminCallFailure {
    pub fn into_error(self) -> Error {
        let (Self::NotSent(error) | Self::Unanswered(error)) = self;
        error
    }
}

/// Makes a call on the admin socket of `dir`. Blocks until the reply comes, `timeout` passes, or
/// `is_futile` returns true.
pub fn exchange(
    dir: &Path,
    call: &AdminCall,
    timeout: Duration,
    is_futile: impl Fn() -> bool,
) -> Result<AdminReply, AdminCallFailure> {
    let no_answer = |cause: std::io::Error| {
        Error::new(
            ErrorCode::NoServer,
            format!("no answer on {:?}: {cause}", dir.join(ADMIN_SOCKET)),
        )
    };
    let mut socket = connect(dir)
        .map_err(no_answer)
        .map_err(AdminCallFailure::NotSent)?;
    let mut send_and_receive = || {
        let since = Instant::now();
        let mut reply = Vec::new();
        socket.set_read_timeout(Some(HEALTH_CHECK_INTERVAL))?;
        socket.write_all((serde_json::to_string(call)? + "\n").as_bytes())?;
        while let Err(cause) = socket.read_to_end(&mut reply) {
            if cause.kind() != ErrorKind::WouldBlock {
                return Err(cause);
            }
            if since.elapsed() > timeout || is_futile() {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(serde_json::from_slice(&reply)?)
    };
    send_and_receive()
        .map_err(no_answer)
        .map_err(AdminCallFailure::Unanswered)
}
