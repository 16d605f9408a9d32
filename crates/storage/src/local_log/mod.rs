//! [`LocalLog`], a log on this host: finds the region through the data directory, and makes
//! administrative calls to the server.

pub mod admin_socket;
pub mod cursor_saves;
mod member_directory;
pub mod offline;
pub mod outage;
pub mod server_monitor;
mod status;
pub(crate) mod stream_meta;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, MonotonicClock};
use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result, StreamDescription, StreamId};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_shm::fork::ForkSafeMutex;
use embarcadero_shm::{Region, WeakRegion};

use self::admin_socket::{ADMIN_TIMEOUT, AdminCallFailure};
use self::offline::{OfflineLog, ReplayedStreams};
use self::outage::ServerOutage;
pub use self::status::read_status;
use self::stream_meta::SharedStreamMetaCache;
use crate::history::inherited_entries::IncarnationHistoryCache;
use crate::history::region_file::RegionLocatorFile;
use crate::journal::{
    CLUSTER_FILE, Directory, Disk, JournalManifest, JournalTail, ReadOnlyJournal,
};
use crate::summary::JournalUsage;

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a status call waits for the sequencer's heartbeat to advance.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes an administrative call on a committee's active member, within a timeout. The client crate
/// supplies this function, because a member on another host is reached through its broker.
pub type ActiveMemberRelay = fn(&LocalLog, &AdminCall, Duration) -> Result<AdminReply>;

/// A log that is reached through its data directory. Clones share their caches.
#[derive(Clone)]
pub struct LocalLog {
    pub disk: Arc<dyn Disk>,
    pub clock: MonotonicClock,
    pub known_history: IncarnationHistoryCache,
    pub(crate) stream_meta: SharedStreamMetaCache,
    relay: ActiveMemberRelay,
    /// How long a query about streams waits for the server, before it reads the journal instead.
    lookup_timeout: Duration,
    /// The region that was last found. Only publishers, readers and brokers keep it mapped.
    last_region: ForkSafeMutex<WeakRegion>,
    /// Kept only while there is no server to ask about the streams.
    replayed_streams: ForkSafeMutex<Option<ReplayedStreams>>,
    /// Kept only between the pages of a listing.
    usage: ForkSafeMutex<Option<JournalUsage>>,
}

impl LocalLog {
    /// Opens the data directory `dir`. Fails unless it has a region, a journal, or a server that is
    /// starting.
    pub fn attach(dir: &Path, relay: ActiveMemberRelay) -> Result<Self> {
        let directory = match Directory::open(dir) {
            Ok(directory) => directory,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            Err(error) => return Err(Error::file("open", dir)(error)),
        };
        let disk = member_directory::follow_if_member(directory);
        let log = Self::new(disk, MonotonicClock::real(), relay);
        if log.find_region()?.is_none() && JournalManifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    /// Returns a log on `disk`, without checking that one is there.
    pub fn new(disk: Arc<dyn Disk>, clock: MonotonicClock, relay: ActiveMemberRelay) -> Self {
        Self {
            disk,
            clock,
            known_history: IncarnationHistoryCache::default(),
            stream_meta: SharedStreamMetaCache::default(),
            relay,
            lookup_timeout: ADMIN_TIMEOUT,
            last_region: ForkSafeMutex::default(),
            replayed_streams: ForkSafeMutex::default(),
            usage: ForkSafeMutex::default(),
        }
    }

    /// Returns a clone for a client that waits `timeout` for a sign of life from the server.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            lookup_timeout: timeout.clamp(HEARTBEAT_TIMEOUT, ADMIN_TIMEOUT),
            ..self.clone()
        }
    }

    /// Returns the log's region, if it has one. The region's server may have died.
    pub fn find_region(&self) -> Result<Option<Region>> {
        match RegionLocatorFile::read(&*self.disk)? {
            Some(file) => self.open_region(&file),
            None => Ok(None),
        }
    }

    /// Like [`find_region`](Self::find_region), but fails if there is no region.
    pub fn region(&self) -> Result<Region> {
        self.find_region()?
            .ok_or_else(|| no_server(self.disk.location()))
    }

    /// Returns the log's region, and fails unless a server holds it. A server listens on its admin
    /// socket before it recovers the log, so this can wait for a server that is starting.
    pub fn served_region(&self) -> Result<Region> {
        let dir = self.disk.location();
        let since = Instant::now();
        loop {
            let error = match self.region() {
                Ok(region) => match ServerOutage::require_none(&region) {
                    Ok(()) => return Ok(region),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            if error.code() != ErrorCode::NoServer || admin_socket::connect(dir).is_err() {
                return Err(error);
            }
            if since.elapsed() > START_TIMEOUT {
                let message = format!(
                    "the server of {dir:?} is still starting, waits for the other members, or has \
                     had its region deleted"
                );
                return Err(Error::unavailable(message).with_help("check the server's log"));
            }
            std::thread::sleep(HEALTH_CHECK_INTERVAL);
        }
    }

    /// Returns the region that `file` names, if clients may enter it.
    pub fn open_region(&self, file: &RegionLocatorFile) -> Result<Option<Region>> {
        match self.map_region(file)? {
            Some(region) if file.admits_clients(&region) => {
                self.known_history.learn(file.identity().log, &file.history);
                Ok(Some(region))
            }
            _ => Ok(None),
        }
    }

    /// Returns the region that `file` names, even if clients may not enter it yet. Reuses this
    /// process's mapping if there is one.
    pub fn map_region(&self, file: &RegionLocatorFile) -> Result<Option<Region>> {
        let cached = self.last_region.lock().upgrade();
        if let Some(region) = &cached
            && region.identity() == file.identity()
            && region.path() == file.path
            && region.active_slot().term() > 0
        {
            return Ok(cached);
        }
        drop(cached);
        let region = file.open_region()?;
        if let Some(region) = &region {
            self.cache_region(region);
        }
        Ok(region)
    }

    /// Lets later clients share the mapping of `region`, for as long as anyone keeps it mapped.
    pub fn cache_region(&self, region: &Region) {
        *self.last_region.lock() = region.downgrade();
    }

    /// Makes an administrative call. The status is read from the region. Queries about streams,
    /// which readers need, are answered from the journal if no server answers.
    pub fn call(&self, call: &AdminCall) -> Result<AdminReply> {
        let mut reply = self.call_without_usage(call)?;
        if let AdminCall::Streams {
            from,
            with_usage: true,
            ..
        } = call
            && let AdminReply::Streams(listing) = &mut reply
        {
            self.add_usage(listing, *from == StreamId::DEFAULT)?;
        }
        Ok(reply)
    }

    /// Adds what the streams have in this directory's journal. The journal is measured for the
    /// first page of a listing, and the result is kept until the last.
    fn add_usage(&self, listing: &mut StreamListing, is_first_page: bool) -> Result<()> {
        let mut cache = self.usage.lock();
        let usage = match cache.take() {
            Some(usage) if !is_first_page => usage,
            _ => self.measure_usage()?,
        };
        for row in &mut listing.streams {
            usage.describe(row);
        }
        if listing.streams.len() == StreamListing::PAGE_ROWS as usize {
            *cache = Some(usage);
        }
        Ok(())
    }

    fn measure_usage(&self) -> Result<JournalUsage> {
        // The manifest is read second, so that it lists every segment with an entry up to `stored`.
        let slot = self.find_region()?.map(|region| region.active_slot());
        let stored = slot.map(|slot| slot.durable_and_synced());
        let Some(journal) = ReadOnlyJournal::open(&self.disk)? else {
            return Ok(JournalUsage::default());
        };
        let end = match stored {
            Some(stored) => stored,
            None => OfflineLog::inspect(&journal, &self.known_history)?.end,
        };
        JournalUsage::measure(&journal, end)
    }

    fn call_without_usage(&self, call: &AdminCall) -> Result<AdminReply> {
        if self.is_cluster_member() {
            match admin_socket::exchange(self.disk.location(), call, ADMIN_TIMEOUT, || false) {
                Ok(reply) => return reply.into_result(),
                Err(AdminCallFailure::Unanswered(error)) if call.is_idempotent() => {
                    return Err(error);
                }
                Err(AdminCallFailure::Unanswered(error)) => {
                    let consequence = "the call may or may not have been carried out";
                    return Err(error.escalate(ErrorCode::OutcomeUnknown, consequence));
                }
                // The member is not running.
                Err(AdminCallFailure::NotSent(_)) => {}
            }
        }
        match call {
            AdminCall::Status => Ok(AdminReply::Status(Box::new(self.status()?))),
            AdminCall::Stream { name, actor } => self.look_up_streams(call, |journal| {
                let actor = actor.as_deref();
                self.list_stored_streams(journal, true, |table| table.rows_named(name, actor))?
                    .require_access(name, actor)
            }),
            AdminCall::Streams {
                from,
                count,
                actor,
                erased_from,
                ..
            } => self.look_up_streams(call, |journal| {
                self.list_stored_streams(journal, actor.is_some(), |table| {
                    table.page(*from, *count, actor.as_deref(), *erased_from)
                })
            }),
            _ => self.call_active_server(call, ADMIN_TIMEOUT),
        }
    }

    /// True if the directory belongs to a cluster's member.
    pub fn is_cluster_member(&self) -> bool {
        matches!(self.disk.find(CLUSTER_FILE), Ok(Some(_)))
    }

    /// Like [`find_region`](Self::find_region). But if a cluster's member is running in the
    /// directory, this blocks until that member has a region with every entry that the cluster has
    /// made durable so far.
    pub fn find_current_region(&self, timeout: Duration) -> Result<Option<Region>> {
        let since = Instant::now();
        let dir = self.disk.location();
        while self.is_cluster_member() {
            let error = match admin_socket::exchange(dir, &AdminCall::ReadBarrier, timeout, || {
                false
            }) {
                Ok(AdminReply::Error(error)) | Err(AdminCallFailure::Unanswered(error)) => error,
                Err(AdminCallFailure::NotSent(_)) => break,
                Ok(_) => match self.find_region()? {
                    Some(region) => return Ok(Some(region)),
                    // The member has closed its region since it answered.
                    None => Error::unavailable(format!("the member in {dir:?} has no region"))
                        .with_help("check the member's log"),
                },
            };
            if since.elapsed() > timeout {
                return Err(error);
            }
            std::thread::sleep(HEALTH_CHECK_INTERVAL);
        }
        self.find_region()
    }

    /// Reads the status, once the sequencer's heartbeat has shown that it is alive.
    fn status(&self) -> Result<Status> {
        let region = self.served_region()?;
        let heartbeat = region.active_slot().heartbeat();
        let since = Instant::now();
        while region.active_slot().heartbeat() == heartbeat {
            ServerOutage::require_none(&region)?;
            if since.elapsed() > HEARTBEAT_TIMEOUT {
                let is_committee = region.member().is_some();
                return Err(ServerOutage::Frozen(HEARTBEAT_TIMEOUT).error(is_committee));
            }
            region.work_doorbell().ring();
            std::thread::sleep(MonotonicTime::EPOCH);
        }
        Ok(read_status(&region))
    }

    /// Calls the lone server, or the committee's active member.
    fn call_active_server(&self, call: &AdminCall, timeout: Duration) -> Result<AdminReply> {
        let region = self.served_region()?;
        // Each member has its own settings. The simulator has no sockets to relay over.
        let is_for_own_server = region.member().is_none()
            || matches!(call, AdminCall::Settings)
            || matches!(self.clock, MonotonicClock::Virtual(_));
        let reply = if is_for_own_server {
            self.call_own_server(call, timeout)?
        } else {
            (self.relay)(self, call, timeout)?
        };
        *self.replayed_streams.lock() = None;
        Ok(reply)
    }

    /// Calls the server of this directory, whether or not it is the active member.
    pub fn call_own_server(&self, call: &AdminCall, timeout: Duration) -> Result<AdminReply> {
        admin_socket::exchange(self.disk.location(), call, timeout, || false)
            .map_err(AdminCallFailure::into_error)?
            .into_result()
    }

    /// Asks the server about streams. If no server answers and there is a journal, answers with
    /// `from_journal` instead.
    fn look_up_streams(
        &self,
        call: &AdminCall,
        from_journal: impl FnOnce(&ReadOnlyJournal) -> Result<StreamListing>,
    ) -> Result<AdminReply> {
        match self.call_active_server(call, self.lookup_timeout) {
            Err(error) if error.code() == ErrorCode::NoServer => {
                let journal = ReadOnlyJournal::open(&self.disk)?.ok_or(error)?;
                Ok(AdminReply::Streams(from_journal(&journal)?))
            }
            reply => reply,
        }
    }

    /// Lists the rows that `select` returns from the streams that are on disk.
    fn list_stored_streams(
        &self,
        journal: &ReadOnlyJournal,
        is_for_reader: bool,
        select: impl FnOnce(&StreamTable) -> Vec<StreamDescription>,
    ) -> Result<StreamListing> {
        let identity;
        let listed_through;
        let mut synced = u64::MAX;
        if let Some(region) = self.find_region()? {
            let slot = region.active_slot();
            identity = region.identity();
            listed_through = slot.durable();
            synced = slot.synced().unwrap_or(u64::MAX);
        } else {
            let offline = OfflineLog::inspect(journal, &self.known_history)?;
            identity = offline.identity;
            // A reader at the level `Ordered` needs the streams of every stored entry.
            listed_through = match offline.durable {
                Some(durable) if !is_for_reader => durable,
                _ => offline.end,
            };
        }

        let mut cache = self.replayed_streams.lock();
        let kept_after = journal
            .start_of(journal.manifest.first_whole_segment())?
            .seq;
        let streams = match cache.take() {
            Some(streams) if streams.can_resume(identity, kept_after) => streams,
            _ => ReplayedStreams::load(journal, identity)?,
        };
        let streams = streams.replay_through(journal, listed_through.min(synced))?;
        Ok(cache.insert(streams).listing(listed_through, select))
    }

    /// Counts the records that a committee member without a region has stored, but does not know to
    /// be durable.
    pub fn records_beyond_durable(&self) -> Result<u64> {
        let Some(journal) = ReadOnlyJournal::open(&self.disk)? else {
            return Ok(0);
        };
        let Some(durable) = journal.manifest.committee_durable else {
            return Ok(0);
        };
        let is_member_running =
            || self.is_cluster_member() && admin_socket::connect(self.disk.location()).is_ok();
        if self.find_region()?.is_some() || is_member_running() {
            return Ok(0);
        }
        let cursor = journal.cursor_after(durable)?;
        let stored_records = JournalTail::read(&journal, 0)?.end.records;
        Ok(stored_records.saturating_sub(cursor.position().records))
    }
}

/// The error for a data directory that no server is serving.
pub fn no_server(dir: &Path) -> Error {
    Error::unavailable(format!("no server is serving {dir:?}"))
        .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
}

/// The error for a client whose data directory no longer holds the log that it attached to.
pub(crate) fn log_replaced() -> Error {
    Error::unavailable("the directory holds another log now")
        .with_help("attach again to use the log that is there now")
}
