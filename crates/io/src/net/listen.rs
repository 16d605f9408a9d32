//! The sockets on which a broker or a member is dialled.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;
use nix::sys::socket::{self, Backlog};

use super::HostPort;

/// What keeps a listener off any network but loopback.
pub struct MissingProtection {
    /// The protection that it lacks.
    pub description: &'static str,
    pub help: &'static str,
}

/// Listens, without blocking, on each address of the host that this machine has. A forked child does not
/// keep the sockets, so the port is free once this process has closed them or died.
pub fn listen(
    address: &HostPort,
    exposure: Option<MissingProtection>,
) -> Result<Vec<CloseOnFork<TcpListener>>> {
    let failed = |cause| Error::system(&format!("listen on {address}"))(cause);
    let mut wanted = address.resolve().map_err(failed)?;
    wanted.sort_unstable();
    wanted.dedup();
    let exposed = wanted
        .iter()
        .find(|it| !it.ip().to_canonical().is_loopback());
    if let Some((
        address,
        MissingProtection {
            description: lacking,
            help,
        },
    )) = exposed.zip(exposure)
    {
        let why = format!("{address} is not a loopback address, so it needs {lacking}");
        return Err(Error::invalid(why).with_help(help));
    }
    let mut sockets = Vec::<CloseOnFork<TcpListener>>::new();
    let mut failure = None;
    for mut address in wanted {
        // A port that the kernel has chosen for the first is wanted for the others too.
        let first = sockets
            .first()
            .map_or(Ok(address), |it| it.get()?.local_addr());
        address.set_port(first.map_err(failed)?.port());
        match CloseOnFork::open(|| TcpListener::bind(address).and_then(prepare)) {
            Ok(socket) => sockets.push(socket),
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(failed(error)),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    if sockets.is_empty() {
        Err(failed(failure.unwrap_or_else(|| {
            io::Error::other("its name has no address")
        })))
    } else {
        Ok(sockets)
    }
}

/// Takes a connection that waits at a socket from [`listen`]. A forked child does not keep the connection.
pub fn accept(
    listener: &CloseOnFork<TcpListener>,
) -> io::Result<(CloseOnFork<TcpStream>, SocketAddr)> {
    let mut peer = None;
    let socket = CloseOnFork::open(|| {
        let (socket, address) = listener.get()?.accept()?;
        peer = Some(address);
        Ok(socket)
    })?;
    Ok((socket, peer.expect("a connection has been accepted")))
}

fn prepare(listener: TcpListener) -> io::Result<TcpListener> {
    socket::listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true).map(|()| listener)
}
