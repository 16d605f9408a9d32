//! TCP socket options, and what the kernel knows about the peer of a connection.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;

/// From `linux/tcp.h`, since Linux 6.15. The `libc` crate does not have it.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// The part of `TCP_INFO` that tells a peer whose host has vanished from one that does not read.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpInfo {
    /// Whether the kernel has bytes that the peer has not acknowledged, sent or not.
    pub has_queued_bytes: bool,
    /// Whether data has been sent, or sent again, since the peer's last acknowledgement.
    pub has_unanswered_data: bool,
    /// The zero-window or keepalive probes sent since the peer's last acknowledgement.
    pub unanswered_probes: u8,
    /// The time since the peer's last acknowledgement or data.
    pub silence: Duration,
}

impl TcpInfo {
    pub fn of(socket: &TcpStream) -> io::Result<Self> {
        // SAFETY: the struct has only integers, for which all zeros is a valid value.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `info`.
        Errno::result(unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            )
        })?;
        // The `last_*` fields are the milliseconds since each event.
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        Ok(Self {
            has_queued_bytes: info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
            has_unanswered_data: info.tcpi_unacked > 0
                && info.tcpi_last_data_sent < info.tcpi_last_ack_recv,
            unanswered_probes: info.tcpi_probes,
            silence: Duration::from_millis(silence.into()),
        })
    }
}

/// Makes the kernel retransmit, or probe a closed window, at least once per `interval`, which is
/// clamped to the kernel's range of 1 s to 120 s. The call fails before Linux 6.15, where the
/// interval doubles up to 120 s.
pub fn limit_probe_interval(socket: &TcpStream, interval: Duration) -> io::Result<()> {
    let milliseconds = interval.as_millis().clamp(1_000, 120_000) as libc::c_int;
    set_option(socket, TCP_RTO_MAX_MS, milliseconds)
}

/// Makes writes block while `bytes` are yet to be sent. Bytes in flight do not count. Without this
/// limit, a peer that does not read ties up megabytes of the kernel's memory.
pub fn limit_unsent_bytes(socket: &TcpStream, bytes: libc::c_int) -> io::Result<()> {
    set_option(socket, libc::TCP_NOTSENT_LOWAT, bytes)
}

fn set_option(socket: &TcpStream, option: libc::c_int, value: libc::c_int) -> io::Result<()> {
    // SAFETY: the kernel reads one `c_int`, which outlives the call.
    Errno::result(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            option,
            (&raw const value).cast(),
            size_of_val(&value) as libc::socklen_t,
        )
    })?;
    Ok(())
}
