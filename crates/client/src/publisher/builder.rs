//! Describing a publisher, and giving it its lanes or its brokers.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use embarcadero_io::{BlockingPool, DEFAULT_TIMEOUT};
use embarcadero_protocol::{
    Checkpoint, ClientIdentity, ClientPolicy, Error, ErrorCode, Order, Result, SessionTerms,
};
use embarcadero_shm::{LaneWriter, Region};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::server_monitor::ServerMonitor;

use super::Publisher;
use super::account::{Account, Report};
use super::core::PublisherCore;
use super::lanes::ShmTransport;
use super::link::{Faults, InjectedFault, Transport};
use super::run::{SessionConfig, SessionState};
use super::stripes::TcpTransport;
use crate::outbox::{BatchId, Outbox, OutboxConfig};
use crate::remote::{BrokerPool, ConnectTo};
use crate::streams::StreamAddress;
use crate::{Log, LogBackend, Stream};

/// How often a publisher that found no free lane looks again.
const LANE_POLL: Duration = Duration::from_millis(10);

/// What [`Publisher::flush`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ack {
    /// Only that the records are on their way.
    None,
    /// That they are in the log. They then outlive any process, but not the region.
    Ordered,
    /// That they are on disk. A server without a journal refuses this.
    Durable,
}

/// Describes a [`Publisher`]. It comes from [`Log::publisher`].
#[must_use]
pub struct PublisherBuilder {
    log: Log,
    client: Option<String>,
    stream: Option<StreamAddress>,
    checkpoint: Option<Checkpoint>,
    stops: Option<bool>,
    order: Order,
    ack: Option<Ack>,
    lanes: usize,
    window: (u32, u32),
    batch_size: usize,
    resends: u32,
    timeout: Duration,
    reports: Option<Sender<Report>>,
    faults: Option<Faults>,
}

impl Log {
    /// Returns a builder for a publisher.
    pub fn publisher(&self) -> PublisherBuilder {
        PublisherBuilder::new(self)
    }
}

impl PublisherBuilder {
    pub(crate) fn new(log: &Log) -> Self {
        Self {
            log: log.clone(),
            client: None,
            stream: None,
            checkpoint: None,
            stops: None,
            order: Order::default(),
            ack: None,
            lanes: 1,
            window: (1000, 16 << 20),
            batch_size: 64 << 10,
            resends: u32::MAX,
            timeout: DEFAULT_TIMEOUT,
            reports: None,
            faults: None,
        }
    }

    /// The client's lasting name: 1 to 64 bytes. Opening a name fences its earlier session.
    /// Without one the publisher is anonymous.
    pub fn client(mut self, name: impl Into<String>) -> Self {
        self.client = Some(name.into());
        self
    }

    /// The publisher's own stream, for all that [names no other](crate::Batch::set_stream). Without this
    /// it is `default`.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.address);
        self
    }

    /// Whether a batch that its stream refuses ends the session, so that nothing after it is committed. That
    /// is the default in Order 5, and can be had in Order 4. Otherwise later batches go on.
    pub fn stop_on_refusal(mut self, stops: bool) -> Self {
        self.stops = Some(stops);
        self
    }

    /// Replaces the client's [checkpoint](Publisher::checkpoint) as the session opens.
    pub fn checkpoint(mut self, checkpoint: [u8; 16]) -> Self {
        self.checkpoint = Some(checkpoint);
        self
    }

    /// The order level. The default is [`Order::Strict`].
    pub fn order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// What `flush` waits for. The default is the strongest that the server offers, and for
    /// [`Order::AtMostOnce`] it can only be [`Ack::None`].
    pub fn ack(mut self, ack: Ack) -> Self {
        self.ack = Some(ack);
        self
    }

    /// How many lanes to stripe batches over. The default is one. Over TCP it uses all of its brokers instead.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.lanes = lanes;
        self
    }

    /// The most batches, and bytes, to send ahead of the first that has no outcome. The defaults
    /// are 1,000 and 16 MiB. The server's `sessions.max_window` caps the batches.
    pub fn window(mut self, batches: u32, bytes: u32) -> Self {
        self.window = (batches, bytes);
        self
    }

    /// The most bytes that `send` gathers into one batch. The default is 64 KiB, and with zero
    /// every record is a batch.
    pub fn batch_size(mut self, bytes: usize) -> Self {
        self.batch_size = bytes;
        self
    }

    /// How often a missing batch is sent again before the publisher tells the server that it cannot.
    /// That invalidates an Order 5 session, and loses the batch in others. There is no limit by default.
    pub fn resends(mut self, resends: u32) -> Self {
        self.resends = resends;
        self
    }

    /// How long to wait for a free lane, and for a server or brokers that are gone or show no sign of life. The
    /// default is 30 seconds. A live server that makes the publisher wait for room is waited for without end.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sends each batch's outcome to this channel, in the order of the batches.
    pub fn outcomes(mut self, reports: Sender<Report>) -> Self {
        self.reports = Some(reports);
        self
    }

    /// Delays or drops copies of batches on purpose, for demonstrations and tests.
    #[doc(hidden)]
    pub fn faults(
        mut self,
        faults: impl FnMut(BatchId, u32) -> InjectedFault + Send + 'static,
    ) -> Self {
        self.faults = Some(Box::new(faults));
        self
    }

    /// Claims the lanes or connects to the brokers, and opens a session.
    pub fn open(self) -> Result<Publisher> {
        let mut publisher = self.start()?;
        publisher.await_session()?;
        Ok(publisher)
    }

    /// Like [`open`](Self::open), for any executor.
    pub async fn open_async(self) -> Result<Publisher> {
        BlockingPool::once(|| self.open()).await
    }

    /// Like [`open`](Self::open), but does not wait for the sequencer to answer. This is for the
    /// thread that steps the sequencer.
    pub fn start(self) -> Result<Publisher> {
        let timeout = self.timeout;
        let (core, ack) = self.build_core()?;
        Publisher::new(core, ack, timeout)
    }

    /// The publisher without its thread, for the simulator.
    #[doc(hidden)]
    pub fn build_core(self) -> Result<(PublisherCore, Ack)> {
        let origin = self.origin()?;
        let stops = self.stops.unwrap_or(self.order == Order::Strict);
        if stops && !matches!(self.order, Order::Gapped | Order::Strict) {
            return Err(Error::invalid(
                "only in Orders 4 and 5 can a session stop on a refusal",
            ));
        }
        let (link, policy): (Box<dyn Transport>, _) = match &self.log.0 {
            LogBackend::Local(local) => {
                let (region, lanes) = self.claim_lanes(local)?;
                let watch = ServerMonitor::new(local, &region, self.timeout);
                (
                    Box::new(ShmTransport::new(origin, watch, &region, lanes)),
                    region.policy(),
                )
            }
            LogBackend::Remote(remote) => (
                Box::new(TcpTransport::new(BrokerPool::new(
                    remote,
                    ConnectTo::All,
                    self.timeout,
                )?)),
                remote.policy(),
            ),
        };
        let ack = self.checked_ack(policy)?;
        let Self {
            log,
            client,
            stream,
            checkpoint,
            order,
            window: (window, window_bytes),
            resends,
            ..
        } = self;
        let window = window.clamp(1, policy.max_window.into()) as u16;
        let is_named = client.is_some();
        let resend_after = policy.resend_after;
        let outbox = Outbox::new(OutboxConfig {
            order,
            stops_on_refusal: stops,
            is_named,
            window,
            window_bytes,
            resend_after,
            max_resends: resends,
        });
        let terms = SessionTerms {
            order,
            window,
            window_bytes,
            owner: None,
        };
        let charter = SessionConfig {
            client,
            terms,
            stream,
            stops,
            checkpoint,
            durable: ack == Ack::Durable,
        };
        let run = SessionState::new(
            charter,
            policy,
            outbox,
            Account::new(order, self.reports),
            self.faults,
        );
        let core = PublisherCore::new(log, link, run, self.batch_size, self.timeout);
        checkpoint
            .map_or(Ok(()), |_| core.require_checkpoints())
            .map(|()| (core, ack))
    }

    fn checked_ack(
        &self,
        ClientPolicy {
            has_journal: journal,
            ..
        }: ClientPolicy,
    ) -> Result<Ack> {
        match (self.order, self.ack) {
            (Order::AtMostOnce, None | Some(Ack::None)) => Ok(Ack::None),
            (Order::AtMostOnce, _) => Err(Error::invalid("Order 0 has no acknowledgements")),
            (_, Some(Ack::Durable)) if !journal => Err(embarcadero_protocol::admin::no_journal(
                "nothing becomes durable",
            )),
            (_, ack) => Ok(ack.unwrap_or(if journal { Ack::Durable } else { Ack::Ordered })),
        }
    }

    /// Over TCP it only checks the name, since the broker sets the actor.
    fn origin(&self) -> Result<ClientIdentity> {
        ClientIdentity::new(self.client.as_deref(), &embarcadero_io::process_actor()).ok_or_else(
            || {
                let len = self.client.as_ref().map_or(0, String::len);
                Error::invalid(format!(
                    "a client's name has 1 to {} bytes, and this one has {len}",
                    ClientIdentity::MAX_NAME
                ))
            },
        )
    }

    /// All or none, so that publishers that want several cannot starve each other.
    fn claim_lanes(&self, local: &LocalLog) -> Result<(Region, Vec<LaneWriter>)> {
        let since = Instant::now();
        loop {
            let region = local.served_region()?;
            let total = region.local_lanes().len();
            if region.policy().is_follower {
                return Err(embarcadero_protocol::admin::read_only_follower());
            }
            if !(1..=total).contains(&self.lanes) {
                return Err(Error::invalid(format!(
                    "cannot stripe over {} of {total} lanes",
                    self.lanes
                )));
            }
            let claims = std::iter::from_fn(|| region.claim_lane().transpose()).take(self.lanes);
            let lanes = claims.collect::<Result<Vec<_>, _>>().map_err(Error::from)?;
            if lanes.len() == self.lanes {
                return Ok((region, lanes));
            }
            drop(lanes);
            if since.elapsed() >= self.timeout {
                let why = format!(
                    "none of the region's {total} lanes came free in {:?}",
                    self.timeout
                );
                return Err(Error::new(ErrorCode::NoFreeLane, why)
                    .with_help("stop another publisher, or raise region.lanes"));
            }
            std::thread::sleep(LANE_POLL);
        }
    }
}
