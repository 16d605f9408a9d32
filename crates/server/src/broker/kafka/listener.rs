//! What all connections of a broker that serves Kafka's clients share.

use std::task::Waker;

use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_kafka::handlers::TopicDefaults;
use embarcadero_kafka::listeners::{ANNOUNCE_INTERVAL, Announcement, ListenerEndpoint};
use embarcadero_kafka::record_batch::BatchConverter;
use embarcadero_kafka::server_call::ServerCall;
use embarcadero_protocol::{MonotonicTime, Result};

use super::calls::CallThreads;
use super::offset_search::TimestampIndex;
use crate::broker::budget::ResourceBudget;
use crate::broker::context::{BrokerContext, SPEAKS_KAFKA};

const RESPONSE_MEMORY: usize = 32 << 20;

#[derive(Clone)]
pub struct KafkaListenerSettings {
    /// The address that clients are told to connect to.
    pub host: String,
    pub port: u16,
    pub has_tls: bool,
    pub defaults: TopicDefaults,
}

pub struct KafkaListener {
    pub(super) settings: KafkaListenerSettings,
    pub(super) converter: BatchConverter,
    /// A reused buffer for the frames of a connection's subscriptions.
    pub(super) frames: Vec<u8>,
    /// The memory for the large responses of calls. A response cannot wait for memory, so this is
    /// apart from what fetches use.
    pub response_memory: ResourceBudget,
    pub(super) threads: CallThreads,
    pub(super) timestamps: TimestampIndex,
    announcement_pool: BlockingPool,
    announcing: Option<BlockingTask<()>>,
    last_announcement: Option<(Announcement, MonotonicTime)>,
}

impl KafkaListener {
    pub fn new(settings: KafkaListenerSettings) -> Result<Self> {
        Ok(Self {
            settings,
            converter: BatchConverter::default(),
            frames: Vec::new(),
            response_memory: ResourceBudget::new(RESPONSE_MEMORY),
            threads: CallThreads::new(),
            timestamps: TimestampIndex::default(),
            announcement_pool: BlockingPool::start("emb-announce", 1)?,
            announcing: None,
            last_announcement: None,
        })
    }

    pub(super) fn announcement(&self, context: &BrokerContext) -> Announcement {
        let with_lane = context.attachment.as_ref().filter(|it| it.lane.is_some());
        Announcement {
            endpoint: ListenerEndpoint {
                host: self.settings.host.clone(),
                port: self.settings.port,
                has_tls: self.settings.has_tls,
                needs_token: context.needs_token(),
            },
            lane_incarnation: with_lane.map(|it| it.region.identity().incarnation),
        }
    }

    /// Tells the server that the listener is alive, if the broker is one and that is due.
    pub fn announce_if_due(context: &mut BrokerContext) {
        let Some(listener) = context
            .kafka
            .as_ref()
            .filter(|_| context.attachment.is_some())
        else {
            return;
        };
        let announcement = listener.announcement(context);
        let listener = context.kafka.as_mut().expect(SPEAKS_KAFKA);
        listener
            .announcing
            .take_if(|task| task.try_take(Waker::noop()).is_some());
        let is_current = |(last, at): &(Announcement, MonotonicTime)| {
            *last == announcement && context.now.since(*at) < ANNOUNCE_INTERVAL
        };
        if listener.announcing.is_some()
            || listener.last_announcement.as_ref().is_some_and(is_current)
        {
            return;
        }
        let call = ServerCall::Announce(announcement.clone()).encode();
        let log = context.log.clone();
        // After a failure, the next announcement tries again.
        listener.announcing = Some(
            listener
                .announcement_pool
                .run(move || drop(log.call(&call))),
        );
        listener.last_announcement = Some((announcement, context.now));
    }
}
