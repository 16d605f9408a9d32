//! The client's end of the admin socket in a data directory. A call is one line of JSON, and so is
//! its reply.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_io::net::UnixSocket;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result, TokenHash};
use embarcadero_shm::fork::CloseOnFork;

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

/// Opens a connection on which the cluster member of `dir` relays a publisher to its leader.
pub fn connect_relay(
    dir: &Path,
    actor: &str,
    token: Option<TokenHash>,
) -> std::io::Result<UnixSocket> {
    let actor = actor.into();
    let line = serde_json::to_string(&AdminCall::Relay { actor, token })? + "\n";
    let stream = CloseOnFork::open(|| connect(dir))?;
    stream.get()?.write_all(line.as_bytes())?;
    UnixSocket::new(stream)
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
/// `is_futile` returns true. A call for which the server has no room is made again.
pub fn exchange(
    dir: &Path,
    call: &AdminCall,
    timeout: Duration,
    is_futile: impl Fn() -> bool,
) -> Result<AdminReply, AdminCallFailure> {
    let since = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        let left = timeout.saturating_sub(since.elapsed());
        match exchange_once(dir, call, left, &is_futile)? {
            AdminReply::Busy if since.elapsed() < timeout => std::thread::sleep(pause),
            AdminReply::Busy => return Ok(AdminReply::Error(too_many_calls())),
            reply => return Ok(reply),
        }
        pause = (2 * pause).min(2 * HEALTH_CHECK_INTERVAL);
    }
}

/// The error for a call that has found no room in the server's queue.
pub fn too_many_calls() -> Error {
    Error::new(
        ErrorCode::TableFull,
        "too many calls wait at the server already",
    )
    .with_help("check whether the disk is full or slow, and try again")
}

fn exchange_once(
    dir: &Path,
    call: &AdminCall,
    timeout: Duration,
    is_futile: impl Fn() -> bool,
) -> Result<AdminReply, AdminCallFailure> {
    let no_answer = |cause: std::io::Error| {
        Error::unavailable(format!(
            "no answer on {:?}: {cause}",
            dir.join(ADMIN_SOCKET)
        ))
        .with_source(cause)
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
