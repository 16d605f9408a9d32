//! Runs the work for a Kafka client that may block, each job on a thread of its own. A connection
//! has one job at a time.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use embarcadero_io::{BlockingTask, CachedThread, SharedMutex, ThreadCache};
use embarcadero_kafka::handlers::{
    FoundRecord, FoundStream, LogAccess, RequestContext, TopicDefaults,
};
use embarcadero_kafka::listeners::Announcement;
use embarcadero_kafka::server_call::Caller;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{MonotonicTime, Result, StreamDescription};

use super::AuthenticatedKafkaPeer;
use super::offset_search::OffsetSearch;
use crate::broker::ConnectionId;
use crate::broker::admin_proxy::AuthorizedCall;
use crate::broker::auth::{AccessRights, Principal};
use crate::broker::budget::{BudgetPermit, ResourceBudget};
use crate::broker::context::BrokerContext;

/// The most jobs of one listener. This is well below the length of the server's queue of calls.
const MAX_JOBS: usize = 64;

pub struct CallThreads {
    cache: ThreadCache,
    jobs: ResourceBudget,
    /// The connections that have found no room for their jobs.
    waiting: SharedMutex<BTreeMap<ConnectionId, Waker>>,
}

impl CallThreads {
    pub fn new() -> Self {
        Self {
            cache: ThreadCache::new("emb-kafka"),
            jobs: ResourceBudget::new(MAX_JOBS),
            waiting: SharedMutex::default(),
        }
    }
}

/// A thread that is about to run one job for a client.
pub struct ReservedThread {
    thread: CachedThread,
    permits: Vec<BudgetPermit>,
    waiting: SharedMutex<BTreeMap<ConnectionId, Waker>>,
    log: ClientLogAccess,
    client_host: String,
    listener: Announcement,
    defaults: TopicDefaults,
}

impl ReservedThread {
    /// Returns `None` if the listener or the client's tenant has all the jobs that it may have. The
    /// connection is then woken when a job ends.
    pub(super) fn reserve(
        client: AuthenticatedKafkaPeer,
        context: &BrokerContext,
    ) -> Result<Option<Self>> {
        let listener = context.expect_kafka();
        let CallThreads {
            cache,
            jobs,
            waiting,
        } = &listener.threads;
        // The lock comes first, so that no job ends unnoticed.
        let mut wakers = waiting.lock();
        let share = client
            .principal
            .tenant()
            .map(|it| it.worker_calls.share(MAX_JOBS, jobs.used()));
        let Some(permits) = share
            .iter()
            .chain([jobs])
            .map(|it| it.try_acquire(1))
            .collect()
        else {
            wakers.insert(client.connection, client.waker.clone());
            return Ok(None);
        };
        drop(wakers);
        let host = client
            .peer
            .rsplit_once(':')
            .map_or(client.peer, |(host, _)| host);
        Ok(Some(Self {
            thread: cache.take()?,
            permits,
            waiting: waiting.clone(),
            log: ClientLogAccess {
                principal: client.principal.clone(),
                rights: context.authenticator.rights(client.principal),
                began_at: context.now,
                search: OffsetSearch {
                    log: context.log.clone(),
                    region: context.expect_attachment().region.clone(),
                    index: listener.timestamps.clone(),
                },
            },
            client_host: format!("/{host}"),
            listener: listener.announcement(context),
            defaults: listener.settings.defaults,
        }))
    }

    pub fn run<T: Send + 'static>(
        self,
        job: impl FnOnce(&RequestContext) -> T + Send + 'static,
    ) -> BlockingTask<T> {
        let Self {
            thread,
            permits,
            waiting,
            log,
            client_host,
            listener,
            defaults,
        } = self;
        thread.run(move || {
            let result = job(&RequestContext {
                log: &log,
                caller: Caller {
                    actor: log.principal.actor.clone(),
                    has_token: log.principal.has_token(),
                    is_tenant: log.principal.tenant().is_some(),
                },
                client_host,
                listener,
                defaults,
                max_batch: log.search.region.policy().max_batch(),
            });
            drop(permits);
            let wakers = std::mem::take(&mut *waiting.lock());
            for waker in wakers.into_values() {
                waker.wake();
            }
            result
        })
    }
}

struct ClientLogAccess {
    principal: Principal,
    rights: AccessRights,
    began_at: MonotonicTime,
    search: OffsetSearch,
}

impl LogAccess for ClientLogAccess {
    fn call_as_client(&self, call: AdminCall) -> Result<AdminReply> {
        AuthorizedCall::authorize(call, &self.principal, self.rights)?.answer(&self.search.log)
    }

    fn call_as_listener(&self, call: &AdminCall) -> Result<AdminReply> {
        self.search.log.call(call)
    }

    fn end_offset(&self, stream: &FoundStream) -> Result<u64> {
        self.search.end_offset(stream)
    }

    fn find_record(
        &self,
        stream: &StreamDescription,
        min_timestamp: i64,
    ) -> Result<Poll<Option<FoundRecord>>> {
        self.search.find_record(stream, min_timestamp)
    }

    fn charge_group_write(&self, bytes: usize) {
        if let Some(limiter) = self.principal.kafka_group_rate() {
            limiter.reserve(bytes, self.began_at);
        }
    }

    fn random(&self) -> Result<u128> {
        crate::region_lifecycle::random_id()
    }
}
