//! The sockets that a broker listens on, and the connections that come from them.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_io::net::{self, AcceptedSocket, Socket};
use embarcadero_io::tcp;
use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::descriptors::FileDescriptorClass;
use super::hub::{BrokerCore, ROUND};
use super::poller::Poller;

/// About the most bytes that wait in a connection's socket to be sent. The memory for a connection allows for them.
const MAX_UNSENT_BYTES: i32 = 128 << 10;

pub struct Listener {
    sockets: Vec<CloseOnFork<TcpListener>>,
    addresses: Vec<SocketAddr>,
    /// The poller watches this in their place. io_uring would keep a socket that it polls open for a
    /// moment after the process has died, and so keep a new broker from its port.
    group: Epoll,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn new(
        sockets: Vec<CloseOnFork<TcpListener>>,
        tls: Option<TlsAcceptor>,
    ) -> io::Result<Self> {
        let group = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let mut addresses = Vec::new();
        for socket in &sockets {
            group.add(socket.get()?, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            addresses.push(socket.get()?.local_addr()?);
        }
        Ok(Self {
            sockets,
            addresses,
            group,
            tls,
        })
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub(super) fn watch(&self, poller: &mut dyn Poller, token: u64) -> io::Result<()> {
        poller.watch(self.group.0.as_fd(), token)
    }

    /// Gives the hub some of the connections that wait. Says whether there may be more.
    pub(super) fn accept(&self, hub: &mut BrokerCore, poller: &mut dyn Poller) -> io::Result<bool> {
        hub.commons.descriptors = FileDescriptorClass::Connection.budget();
        let mut has_more = false;
        for listener in &self.sockets {
            for taken in 1..=ROUND {
                match net::accept(listener) {
                    Ok((socket, peer)) => {
                        if let Err(error) = self.admit(socket, peer, hub, poller) {
                            hub.complain(format_args!("refused {peer}: {}", error.message()));
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) => return Err(error),
                }
                has_more |= taken == ROUND;
            }
        }
        Ok(has_more)
    }

    fn admit(
        &self,
        accepted: CloseOnFork<TcpStream>,
        peer: SocketAddr,
        hub: &mut BrokerCore,
        poller: &mut dyn Poller,
    ) -> Result<()> {
        let failed = |cause| Error::system("set its socket up")(cause);
        let mut socket = accepted.get().map_err(failed)?;
        net::configure_socket(socket).map_err(failed)?;
        // A sandbox's network stack may lack the option.
        let _ = tcp::limit_unsent_bytes(socket, MAX_UNSENT_BYTES);
        // An older kernel refuses this, and takes longer to find a peer that vanishes behind a closed window.
        let _ = tcp::limit_probe_interval(socket, hub.commons.limits.timeout);
        if let Some(objection) = hub.objection() {
            let mut frame = Vec::new();
            BrokerFrame::Error {
                json: TrailingBytes(&objection.to_json()),
            }
            .encode(&mut frame);
            // A handshake is more than a full broker can afford.
            let _ = self.tls.is_none().then(|| socket.write(&frame));
            return Err(objection);
        }
        let token = hub.next_id();
        poller.watch(socket.as_fd(), token).map_err(failed)?;
        let stream: io::Result<Box<dyn Socket>> = match &self.tls {
            Some(tls) => tls.accept(Box::new(AcceptedSocket(accepted))),
            None => Ok(Box::new(AcceptedSocket(accepted))),
        };
        hub.add_connection(
            stream
                .inspect_err(|_| poller.forget(token))
                .map_err(failed)?,
            peer.to_string(),
        );
        Ok(())
    }
}
