//! Reports a service's state to systemd. Does nothing unless `NOTIFY_SOCKET` is set.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};

use sd_notify::NotifyState;

use crate::Result;

pub struct SystemdNotifier {
    is_ready: bool,
    /// Dropping this ends the watchdog's thread.
    _running: Sender<()>,
}

fn notify(states: &[NotifyState]) {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send(&socket, states)
    {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Sets the text that `systemctl status` shows. A failure is not logged, because the caller is a
/// part of the logger.
pub fn report_progress(text: &str) {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET") {
        let _ = send(&socket, &[NotifyState::Status(text)]);
    }
}

/// Sends to a socket's path, or to an abstract socket if the name begins with `@`.
/// `sd_notify::notify` takes only paths.
fn send(socket: &OsStr, states: &[NotifyState]) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)?;
    Ok(())
}

impl SystemdNotifier {
    /// If systemd has a watchdog, starts a thread that feeds it whenever `is_live` returns true.
    /// The thread is separate from the server's, so a long recovery does not starve the watchdog.
    pub fn start(is_live: impl Fn() -> bool + Send + 'static) -> Result<Self> {
        let (running, dropped) = mpsc::channel();
        if let Some(limit) = sd_notify::watchdog_enabled() {
            embarcadero_io::spawn("emb-watchdog", move || {
                while dropped.recv_timeout(limit / 4) == Err(RecvTimeoutError::Timeout) {
                    if is_live() {
                        notify(&[NotifyState::Watchdog]);
                    }
                }
            })?;
        }
        Ok(Self {
            is_ready: false,
            _running: running,
        })
    }

    /// Reports that the service has started, unless that has been reported already.
    pub fn ready(&mut self) {
        if !self.is_ready {
            self.is_ready = true;
            notify(&[NotifyState::Ready, NotifyState::Status("serving")]);
        }
    }

    /// Reports that a service which was ready is stopping.
    pub fn stopping(&mut self) {
        if self.is_ready {
            self.is_ready = false;
            notify(&[NotifyState::Stopping]);
        }
    }
}
