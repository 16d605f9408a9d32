//! What passes between the broker's core and a connection that it serves: the core lends a
//! [`BrokerContext`], and the connection answers with a [`ConnectionWaitReason`].

use embarcadero_io::BlockingPool;
use embarcadero_protocol::tenant::share_used_up;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::read::Dispatcher;

use super::admin_proxy::AdminProxy;
use super::attachment::BrokerRegionAttachment;
use super::auth::BrokerAuthenticator;
use super::budget::{BudgetPermit, ResourceBudget};
use super::gateway::PeerGateway;
use super::kafka::KafkaListener;
use super::publishing::LaneMux;
use super::read_barrier::ReadBarriers;
use super::replay_pool::{ReplayPacer, ReplayPool};
use super::restrictions::Tenant;
use super::{BrokerLimits, ConnectionId, STREAMS_PER_SUBSCRIPTION};

/// What a connection waits for before the core should serve it again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionWaitReason {
    /// Something that schedules the connection by itself: bytes from its socket, a verdict, the end
    /// of a blocking job, or a tick.
    Event,
    /// The connection has more work, and waits only for its turn.
    NextRound,
    /// The socket must take the bytes that are in the write buffer.
    SocketSpace,
    LaneSpace,
    /// The log must have new entries.
    NewEntries,
    /// The budget for large frames must have room.
    Memory,
    /// The time must come that the token's rate allows for the next batch.
    RateLimit,
}

/// Names one of a broker's subscriptions.
#[derive(Clone, Copy)]
pub struct SubscriptionKey {
    pub connection: ConnectionId,
    pub id: u64,
}

/// The state that all of a broker's connections share.
pub struct BrokerContext {
    pub log: LocalLog,
    pub limits: BrokerLimits,
    /// `None` while no server serves the log.
    pub attachment: Option<BrokerRegionAttachment>,
    pub authenticator: BrokerAuthenticator,
    pub admin_proxy: AdminProxy,
    /// Reads the end of the log for the readers that have caught up.
    pub dispatcher: Dispatcher<SubscriptionKey>,
    /// Runs the reads that may block: for readers that start or are a little behind, and for
    /// copies.
    pub read_pool: BlockingPool,
    pub replays: ReplayPool,
    /// Counts the subscriptions and their listed streams, in units of one such stream.
    pub subscriptions: ResourceBudget,
    /// Counts the subscriptions that keep a file of the journal open, each with a large buffer.
    open_journals: ResourceBudget,
    /// Memory for large frames from publishers. Readers have a budget of their own, because a
    /// publisher that holds a share may itself be waiting for a reliable reader.
    pub inbound_memory: ResourceBudget,
    /// Memory for large frames to readers.
    pub outbound_memory: ResourceBudget,
    pub descriptors: ResourceBudget,
    /// The number of connections when the current step began.
    pub connection_count: usize,
    /// Set if a cluster's member runs in this process.
    pub gateway: Option<PeerGateway>,
    /// Set if the broker's clients speak Kafka's protocol.
    pub kafka: Option<KafkaListener>,
    /// True once the broker knows that its server is a cluster's member.
    pub is_cluster: bool,
    pub read_barriers: ReadBarriers,
    /// True if a hello has waited for a region since the last tick.
    pub has_waiting_hello: bool,
    /// The time at which the current step began.
    pub now: MonotonicTime,
    /// A broker that is stopping takes no more frames.
    pub is_stopping: bool,
}

impl BrokerContext {
    /// Without `has_threads`, blocking jobs run on the caller's thread.
    pub fn new(log: LocalLog, limits: BrokerLimits, has_threads: bool) -> Result<Self> {
        let start_pool = |name, threads| {
            let threads = if has_threads { threads } else { 0 };
            BlockingPool::start(name, threads)
        };
        Ok(Self {
            attachment: BrokerRegionAttachment::attach(&log)?,
            authenticator: BrokerAuthenticator::new(start_pool("emb-tokens", 1)?),
            admin_proxy: AdminProxy::new(start_pool)?,
            dispatcher: Dispatcher::new(limits.large_frame_bytes),
            read_pool: start_pool("emb-reads", 2)?,
            replays: ReplayPool {
                pool: start_pool("emb-replays", 1)?,
                pacer: has_threads.then(ReplayPacer::new),
            },
            subscriptions: ResourceBudget::new(limits.max_subscriptions * STREAMS_PER_SUBSCRIPTION),
            open_journals: ResourceBudget::new((limits.max_connections / 8).clamp(4, 256)),
            inbound_memory: ResourceBudget::new(limits.large_frame_bytes),
            outbound_memory: ResourceBudget::new(limits.large_frame_bytes),
            // The broker's thread sets the real limit before it accepts connections.
            descriptors: ResourceBudget::new(usize::MAX / 2),
            connection_count: 0,
            gateway: None,
            kafka: None,
            is_cluster: log.is_cluster_member(),
            read_barriers: ReadBarriers::default(),
            has_waiting_hello: false,
            now: log.clock.now(),
            is_stopping: false,
            log,
            limits,
        })
    }

    /// Only a Kafka listener's connections may call this.
    pub fn expect_kafka(&self) -> &KafkaListener {
        self.kafka.as_ref().expect(SPEAKS_KAFKA)
    }

    pub fn expect_kafka_mut(&mut self) -> &mut KafkaListener {
        self.kafka.as_mut().expect(SPEAKS_KAFKA)
    }

    /// The broker's lane, if it has one.
    pub fn lane(&mut self) -> Option<&mut LaneMux> {
        self.attachment.as_mut()?.lane.as_mut()
    }

    /// The attachment, for a connection that has been welcomed.
    pub fn expect_attachment(&self) -> &BrokerRegionAttachment {
        self.attachment.as_ref().expect(ATTACHED)
    }

    /// True if the broker or its server refuses clients without a token.
    pub fn needs_token(&self) -> bool {
        self.limits.needs_tokens
            || self
                .attachment
                .as_ref()
                .is_some_and(|it| it.policy.needs_tokens)
    }

    /// Counts a connection that has just authenticated for a tenant.
    pub fn reserve_connection(&self, tenant: &Tenant) -> Result<BudgetPermit> {
        let capacity = self.limits.max_connections.min(self.descriptors.capacity());
        let others = self.connection_count.saturating_sub(1);
        let permit = tenant.connections.share(capacity, others).try_acquire(1);
        permit.ok_or_else(|| share_used_up("broker.max_connections"))
    }

    /// Reserves the buffer and the descriptor with which a subscription keeps the journal open.
    pub fn reserve_open_journal(&self) -> Option<[BudgetPermit; 2]> {
        Some([
            self.open_journals.try_acquire(1)?,
            self.descriptors.try_acquire(1)?,
        ])
    }

    /// Reserves the file descriptor with which a replica opens the journal.
    pub fn reserve_journal_descriptor(&self) -> Result<BudgetPermit> {
        let why = "the broker has no file descriptor to spare for another reader";
        self.descriptors
            .try_acquire(1)
            .ok_or_else(|| Error::new(ErrorCode::TableFull, why))
    }
}

/// Why a connection that has been welcomed can rely on [`BrokerContext::attachment`].
pub const ATTACHED: &str = "a welcomed connection is not served while the broker has no region";
/// Why a Kafka connection can rely on [`BrokerContext::kafka`].
pub const SPEAKS_KAFKA: &str = "only a Kafka listener has Kafka connections";
