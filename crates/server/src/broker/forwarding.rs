//! Serves a publisher at a cluster's member that does not lead. The broker passes the publisher's
//! bytes to the member's admin socket, and the member relays them to the leader's broker.

use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, WireFrame};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::local_log::admin_socket;

use super::auth::Principal;
use super::budget::BudgetPermit;
use super::context::{BrokerContext, ConnectionWaitReason};

/// About the most bytes that wait to be written, in each direction.
const BUFFER_BYTES: usize = 128 << 10;
const UPSTREAM_READ_BYTES: usize = 4 << 10;

/// The state of a connection whose publisher is forwarded.
pub struct ForwardingHandler {
    pub upstream: FramedSocket,
    /// The incarnation that the client has been welcomed to, until the leader has confirmed it.
    unconfirmed_incarnation: Option<u64>,
    has_passed_on_end: bool,
    _descriptor: BudgetPermit,
}

impl ForwardingHandler {
    pub fn new(principal: &Principal, context: &BrokerContext) -> Result<Self> {
        let descriptor = context.descriptors.try_acquire(1).ok_or_else(|| {
            let why = "the broker has no file descriptor to spare for forwarding a publisher";
            Error::new(ErrorCode::TableFull, why)
        })?;
        let dir = context.log.disk.location();
        let socket =
            admin_socket::connect_relay(dir, &principal.actor, principal.token).map_err(|why| {
                Error::unavailable(format!("the broker cannot reach its member: {why}"))
            })?;
        let incarnation = context.expect_attachment().region.identity().incarnation;
        let mut upstream = FramedSocket::new(Box::new(socket));
        upstream.send(ClientFrame::Hello {
            magic: wire::MAGIC,
            version: wire::VERSION,
            incarnation,
            token: "",
        });
        Ok(Self {
            upstream,
            unconfirmed_incarnation: Some(incarnation),
            has_passed_on_end: false,
            _descriptor: descriptor,
        })
    }

    /// How many bytes may be read from the client now.
    pub fn room(&self) -> usize {
        match self.unconfirmed_incarnation {
            Some(_) => 0,
            None => BUFFER_BYTES.saturating_sub(self.upstream.unsent_bytes()),
        }
    }

    /// Moves bytes in both directions. Fails once the leader's broker has closed the connection.
    pub fn serve(&mut self, client: &mut FramedSocket) -> Result<ConnectionWaitReason> {
        if client.unsent_bytes() < BUFFER_BYTES {
            self.upstream.receive(UPSTREAM_READ_BYTES);
        }
        // Only whole frames are passed on, so that an error frame of this broker's can follow them.
        while self.upstream.missing_bytes() == Some(0) {
            let (len, body) = self.upstream.peek_frame().expect("a frame has arrived");
            match (self.unconfirmed_incarnation, BrokerFrame::decode(body)) {
                (_, Ok(BrokerFrame::Error { json })) => return Err(Error::from_json(json.0)),
                (Some(own), Ok(BrokerFrame::Welcome { incarnation, .. })) if own == incarnation => {
                    self.unconfirmed_incarnation = None;
                    client.send(BrokerFrame::Forwarding {});
                }
                (Some(_), _) => return Err(Error::unavailable("the cluster has a new leader")),
                (None, _) => {
                    let frame = &self.upstream.unread()[..wire::LENGTH_BYTES + len];
                    client.write_buffer().extend_from_slice(frame);
                }
            }
            self.upstream.take_frame();
        }
        if self.upstream.failure().is_some() {
            return Err(Error::unavailable(
                "the connection to the cluster's leader has ended",
            ));
        }

        let is_confirmed = self.unconfirmed_incarnation.is_none();
        if is_confirmed {
            self.upstream
                .write_buffer()
                .extend_from_slice(client.unread());
            client.discard_unread();
        }
        self.upstream.flush();
        // A client that has only shut down its writing still gets its verdicts.
        let has_sent_all =
            is_confirmed && client.failure().is_some() && self.upstream.unsent_bytes() == 0;
        if has_sent_all && !std::mem::replace(&mut self.has_passed_on_end, true) {
            self.upstream.shutdown_write();
        }

        Ok(if client.is_readable() && self.room() > 0 {
            ConnectionWaitReason::NextRound
        } else if self.upstream.is_readable() {
            ConnectionWaitReason::SocketSpace
        } else {
            ConnectionWaitReason::Event
        })
    }
}
