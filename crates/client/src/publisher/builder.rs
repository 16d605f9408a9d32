//! [`PublisherBuilder`]: a publisher's options, and the choice of its transport.

use std::sync::mpsc::Sender;
use std::time::Duration;

use embarcadero_io::{BlockingPool, DEFAULT_TIMEOUT};
use embarcadero_protocol::admin::no_journal;
use embarcadero_protocol::{
    Checkpoint, ClientIdentity, Error, Order, RegionIdentity, Result, ServerPolicyForClients,
    SessionOpenParameters,
};

use super::Publisher;
use super::core::PublisherCore;
use super::errors;
use super::outcomes::{OutcomeTracker, Report};
use super::session::{PublisherSessionState, SessionConfig};
#[cfg(feature = "shm")]
use super::shm::ShmTransport;
#[cfg(feature = "tcp")]
use super::tcp::TcpTransport;
use super::transport::Transport;
use crate::log::{Log, LogBackend};
use crate::outbox::{Outbox, OutboxConfig};
#[cfg(feature = "tcp")]
use crate::remote::{BrokerConnectPolicy, BrokerPool, RemoteLog};
use crate::streams::{Stream, VersionedStreamId};

/// What [`Publisher::flush`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ack {
    /// The records have left the process.
    None,
    /// The records are in the log. They then outlive any process, but not the region.
    Ordered,
    /// The records are on disk. A server without a journal refuses this.
    Durable,
}

/// Puts a decorator around a publisher's transport.
type TransportWrapper = Box<dyn FnOnce(Box<dyn Transport>) -> Box<dyn Transport> + Send>;

/// The options of a [`Publisher`]. [`Log::publisher`] returns the defaults.
#[must_use]
pub struct PublisherBuilder {
    log: Log,
    client: Option<String>,
    stream: Option<VersionedStreamId>,
    checkpoint: Option<Checkpoint>,
    stop_on_refusal: Option<bool>,
    order: Order,
    ack: Option<Ack>,
    lanes: usize,
    window_batches: u32,
    window_bytes: u32,
    batch_size: usize,
    max_resends: u32,
    timeout: Duration,
    reports: Option<Sender<Report>>,
    wrapper: Option<TransportWrapper>,
}

impl Log {
    /// Returns a builder for a publisher on this log.
    pub fn publisher(&self) -> PublisherBuilder {
        PublisherBuilder {
            log: self.clone(),
            client: None,
            stream: None,
            checkpoint: None,
            stop_on_refusal: None,
            order: Order::default(),
            ack: None,
            lanes: 1,
            window_batches: 1000,
            window_bytes: 16 << 20,
            batch_size: 64 << 10,
            max_resends: u32::MAX,
            timeout: DEFAULT_TIMEOUT,
            reports: None,
            wrapper: None,
        }
    }
}

/// A new transport, with what is known of its server so far.
struct OpenedTransport {
    transport: Box<dyn Transport>,
    identity: RegionIdentity,
    policy: ServerPolicyForClients,
}

impl PublisherBuilder {
    /// Sets the client's lasting name, of 1 to 64 bytes. Opening a name fences the name's earlier
    /// session. Without a name the publisher is anonymous.
    pub fn client(mut self, name: impl Into<String>) -> Self {
        self.client = Some(name.into());
        self
    }

    /// Sets the publisher's own stream, which gets every batch that
    /// [names no other](crate::Batch::set_stream). The default is the stream `default`.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.address);
        self
    }

    /// Sets whether a batch that its stream refuses ends the session, so that no later batch is
    /// committed. Stopping is the default in Order 5, and is possible in Order 4. Otherwise later
    /// batches go on.
    pub fn stop_on_refusal(mut self, stops: bool) -> Self {
        self.stop_on_refusal = Some(stops);
        self
    }

    /// Replaces the client's [checkpoint](Publisher::checkpoint) as the session opens.
    pub fn checkpoint(mut self, checkpoint: [u8; 16]) -> Self {
        self.checkpoint = Some(checkpoint);
        self
    }

    /// Sets the order level. The default is [`Order::Strict`].
    pub fn order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// Sets what `flush` waits for. The default is the strongest acknowledgement that the server
    /// offers. [`Order::AtMostOnce`] allows only [`Ack::None`].
    pub fn ack(mut self, ack: Ack) -> Self {
        self.ack = Some(ack);
        self
    }

    /// Sets how many lanes to stripe batches over. The default is one. Over TCP the publisher
    /// stripes over all of its brokers instead.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.lanes = lanes;
        self
    }

    /// Sets the most batches, and bytes, to send ahead of the first batch that has no outcome. The
    /// defaults are 1,000 and 16 MiB. The server's `sessions.max_window` caps the batches.
    pub fn window(mut self, batches: u32, bytes: u32) -> Self {
        self.window_batches = batches;
        self.window_bytes = bytes;
        self
    }

    /// Sets the most bytes that `send` gathers into one batch. The default is 64 KiB. With zero,
    /// every record is a batch.
    pub fn batch_size(mut self, bytes: usize) -> Self {
        self.batch_size = bytes;
        self
    }

    /// Sets how often a missing batch is sent again before the publisher gives the batch up. Giving
    /// up invalidates an Order 5 session, and loses the batch in other sessions. There is no limit
    /// by default.
    pub fn resends(mut self, resends: u32) -> Self {
        self.max_resends = resends;
        self
    }

    /// Sets how long to wait for a free lane, and for a server or brokers that are gone or show no
    /// sign of life. The default is 30 seconds. The wait for room at a live server has no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sends each batch's outcome to this channel, in the order of the batches.
    pub fn outcomes(mut self, reports: Sender<Report>) -> Self {
        self.reports = Some(reports);
        self
    }

    pub(crate) fn wrap_transport(mut self, wrapper: TransportWrapper) -> Self {
        self.wrapper = Some(wrapper);
        self
    }

    /// Claims the lanes or connects to the brokers, and opens a session.
    pub fn open(self) -> Result<Publisher> {
        let mut publisher = self.start()?;
        publisher.wait_for_session()?;
        Ok(publisher)
    }

    /// Like [`open`](Self::open), for any executor.
    pub async fn open_async(self) -> Result<Publisher> {
        BlockingPool::once(|| self.open()).await
    }

    /// Like [`open`](Self::open), but does not wait for the sequencer to answer. Use this on the
    /// thread that steps the sequencer.
    pub fn start(self) -> Result<Publisher> {
        let timeout = self.timeout;
        let (core, ack) = self.build_core()?;
        Publisher::start(core, ack, timeout)
    }

    /// Builds the publisher without its lock and thread, for the simulator.
    #[doc(hidden)]
    pub fn build_core(self) -> Result<(PublisherCore, Ack)> {
        let client_identity = self.client_identity()?;
        let order = self.order;
        let stops_on_refusal = self.stop_on_refusal.unwrap_or(order == Order::Strict);
        if stops_on_refusal && !matches!(order, Order::Gapped | Order::Strict) {
            return Err(Error::invalid(
                "only in Orders 4 and 5 can a session stop on a refusal",
            ));
        }
        let OpenedTransport {
            mut transport,
            identity,
            policy,
        } = self.open_transport(client_identity)?;
        let ack = self.checked_ack(&policy)?;
        if let Some(wrap) = self.wrapper {
            transport = wrap(transport);
        }

        let window = self.window_batches.clamp(1, policy.max_window.into()) as u16;
        let outbox = Outbox::new(OutboxConfig {
            order,
            stops_on_refusal,
            is_named: self.client.is_some(),
            window,
            window_bytes: self.window_bytes,
            resend_after: policy.resend_after,
            max_resends: self.max_resends,
        });
        let config = SessionConfig {
            client: self.client,
            terms: SessionOpenParameters {
                order,
                window,
                window_bytes: self.window_bytes,
                owner: None,
                is_tenant: false,
            },
            stream: self.stream,
            stops_on_refusal,
            checkpoint: self.checkpoint,
            durable: ack == Ack::Durable,
        };
        let outcomes = OutcomeTracker::new(order, self.reports);
        let session = PublisherSessionState::new(config, policy, outbox, outcomes);
        let core = PublisherCore::new(
            self.log,
            transport,
            identity,
            session,
            self.batch_size,
            self.timeout,
        );
        if self.checkpoint.is_some() {
            core.require_checkpoints()?;
        }
        Ok((core, ack))
    }

    #[cfg_attr(not(feature = "shm"), expect(unused_variables))]
    fn open_transport(&self, client_identity: ClientIdentity) -> Result<OpenedTransport> {
        match &self.log.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => {
                // The leader's region may be on another host, now or after a failover.
                #[cfg(feature = "tcp")]
                if local.served_region()?.policy().is_cluster {
                    return self.open_tcp_transport(&RemoteLog::through_member(local)?);
                }
                let (transport, region) =
                    ShmTransport::connect(local, client_identity, self.lanes, self.timeout)?;
                Ok(OpenedTransport {
                    transport: Box::new(transport),
                    identity: region.identity(),
                    policy: region.policy(),
                })
            }
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => self.open_tcp_transport(remote),
        }
    }

    #[cfg(feature = "tcp")]
    fn open_tcp_transport(&self, remote: &RemoteLog) -> Result<OpenedTransport> {
        let pool = BrokerPool::new(remote, BrokerConnectPolicy::All, self.timeout)?;
        Ok(OpenedTransport {
            identity: pool.identity(),
            policy: pool.policy(),
            transport: Box::new(TcpTransport::new(pool)),
        })
    }

    fn checked_ack(&self, policy: &ServerPolicyForClients) -> Result<Ack> {
        match (self.order, self.ack) {
            (Order::AtMostOnce, None | Some(Ack::None)) => Ok(Ack::None),
            (Order::AtMostOnce, _) => Err(errors::no_acknowledgements()),
            (_, Some(Ack::Durable)) if !policy.has_journal => {
                Err(no_journal("nothing becomes durable"))
            }
            (_, Some(ack)) => Ok(ack),
            (_, None) if policy.has_journal => Ok(Ack::Durable),
            (_, None) => Ok(Ack::Ordered),
        }
    }

    /// Over TCP this only serves to check the name, because the broker sets the actor.
    fn client_identity(&self) -> Result<ClientIdentity> {
        let actor = embarcadero_io::process_actor();
        ClientIdentity::new(self.client.as_deref(), &actor).ok_or_else(|| {
            let len = self.client.as_ref().map_or(0, String::len);
            Error::invalid(format!(
                "a client's name has 1 to {} bytes, and this one has {len}",
                ClientIdentity::MAX_NAME
            ))
        })
    }
}
