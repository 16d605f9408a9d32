//! Watches the server of a client's region. The monitor tells a slow server from one that has
//! stopped, died or frozen, and finds the region of the next server.

use std::time::Duration;

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_io::{HEALTH_CHECK_INTERVAL, ServerSilenceDeadline};
use embarcadero_protocol::{Error, ErrorCode, RegionIdentity};
use embarcadero_shm::{Doorbell, MemberSlotState, Region};

use super::outage::ServerOutage;
use super::{LocalLog, log_replaced};
use crate::history::region_file::{RegionLocatorFile, SurvivingEntryCount};

/// A change in the server that the client must act on.
pub enum ServerChangeEvent {
    /// The client's region has been given up. The client must unmap it, since the next server needs
    /// the memory.
    RegionReplaced {
        /// The next server's region. Once there is one, the event is repeated until the client
        /// calls [`ServerLivenessWatcher::switch_region`].
        next: Option<Region>,
        /// The entries that the client has seen after this one are gone.
        survivor: u64,
        /// True if every entry up to `survivor` is known to be still in the log.
        is_exact: bool,
    },
    /// The client must give up.
    Failed {
        error: Error,
        /// True if nothing will be committed beyond the entries that the client can see.
        is_final: bool,
    },
}

/// One client's view of whether its server is alive, and of which region the server uses.
pub struct ServerLivenessWatcher {
    log: LocalLog,
    identity: RegionIdentity,
    /// The lowest incarnation whose region counts as a successor.
    next_incarnation: u64,
    has_journal: bool,
    is_committee: bool,
    region: Option<Region>,
    /// The sequencer's heartbeat at the last check.
    heartbeat: u64,
    deadline: ServerSilenceDeadline,
}

impl ServerLivenessWatcher {
    /// Returns a monitor of the server of `region`.
    pub fn new(log: &LocalLog, region: &Region, timeout: Duration) -> Self {
        let mut monitor = Self::without_region(log, region.identity(), timeout);
        monitor.switch_region(region);
        monitor
    }

    /// Returns a monitor that waits for a server to start on a log that has only its journal.
    pub fn without_region(log: &LocalLog, identity: RegionIdentity, timeout: Duration) -> Self {
        Self {
            log: log.clone(),
            identity,
            // The server of this very incarnation may be starting at this moment.
            next_incarnation: identity.incarnation,
            has_journal: true,
            is_committee: false,
            region: None,
            heartbeat: 0,
            deadline: ServerSilenceDeadline::new(timeout, log.clock.now()),
        }
    }

    /// Watches the server of `region` from now on.
    pub fn switch_region(&mut self, region: &Region) {
        let policy = region.policy();
        self.identity = region.identity();
        self.has_journal = policy.has_journal;
        self.is_committee = region.member().is_some();
        self.heartbeat = region.active_slot().heartbeat();
        self.deadline.renew();
        // A follower's regions all have the incarnation of the log that it copies.
        self.next_incarnation = self.identity.incarnation + u64::from(!policy.is_follower);
        self.region = Some(region.clone());
    }

    /// Drops the monitor's hold on the region, for a client that has failed and checks no more.
    pub fn release_region(&mut self) {
        self.region = None;
    }

    pub fn log(&self) -> &LocalLog {
        &self.log
    }

    #[inline]
    pub fn identity(&self) -> RegionIdentity {
        self.identity
    }

    /// True if the client's region has a server, which may be paused.
    pub fn is_served(&self) -> bool {
        self.region
            .as_ref()
            .is_some_and(|region| ServerOutage::detect(region).is_none())
    }

    /// Returns a handle that blocks until the sequencer makes progress.
    pub fn wait_handle(&self) -> ProgressWaitHandle {
        ProgressWaitHandle::Doorbell(match &self.region {
            Some(region) => region.progress_doorbell(),
            None => Doorbell::private(),
        })
    }

    /// Checks the server, and returns anything that the client must act on. This is cheap enough to
    /// call after every wake-up. The timeout runs only while the client `is_waiting`.
    pub fn check(&mut self, is_waiting: bool) -> Option<ServerChangeEvent> {
        let now = self.log.clock.now();
        let slot = self.region.as_ref().map(Region::active_slot);
        if now.since(self.deadline.checked_at) < HEALTH_CHECK_INTERVAL
            && slot
                .as_ref()
                .is_none_or(|slot| slot.state() != MemberSlotState::Stopped)
        {
            return None;
        }
        if let Some(region) = &self.region
            && region.identity() != self.identity
        {
            self.region = None;
            let message = "the region's device has been formatted anew";
            return Some(ServerChangeEvent::Failed {
                error: Error::new(ErrorCode::Rewound, message),
                is_final: false,
            });
        }

        let heartbeat = slot.map_or(self.heartbeat, |slot| slot.heartbeat());
        let is_silent = heartbeat == self.heartbeat;
        self.heartbeat = heartbeat;
        let is_overdue = self.deadline.has_expired(is_silent && is_waiting, now);
        let timeout = self.deadline.timeout;
        let outage = match &self.region {
            Some(region) => ServerOutage::detect(region),
            None => Some(ServerOutage::Stopped),
        };
        match outage {
            None if is_overdue => {
                Some(self.failure(ServerOutage::Frozen(timeout).error(self.is_committee)))
            }
            None => None,
            // Without a journal, the next server begins a new log.
            Some(outage) if !self.has_journal => Some(ServerChangeEvent::Failed {
                error: outage.error(false),
                is_final: true,
            }),
            Some(ServerOutage::Stopped) if self.region.is_some() => {
                let survivor = self.region.take()?.active_slot().durable();
                Some(ServerChangeEvent::RegionReplaced {
                    next: None,
                    survivor,
                    is_exact: true,
                })
            }
            Some(outage) if is_overdue => {
                let waited = format_args!("none has taken its place in {timeout:?}");
                Some(self.failure(outage.error(self.is_committee).with_consequence(waited)))
            }
            Some(_) => self.find_successor(),
        }
    }

    fn failure(&self, error: Error) -> ServerChangeEvent {
        ServerChangeEvent::Failed {
            error,
            is_final: self.region.is_none(),
        }
    }

    /// Looks for a server with a new region. A server that adopts the client's region causes no
    /// event, since the heartbeat simply resumes.
    fn find_successor(&mut self) -> Option<ServerChangeEvent> {
        // The file may be unreadable in the middle of a start. The next check reads it again.
        let file = RegionLocatorFile::read(&*self.log.disk).ok()??;
        let identity = file.identity();
        if identity.log != self.identity.log {
            return Some(self.failure(log_replaced()));
        }
        let names_current_region = self
            .region
            .as_ref()
            .is_some_and(|region| region.identity() == identity && region.path() == file.path);
        if identity.incarnation < self.next_incarnation || names_current_region {
            return None;
        }
        let next = self.log.open_region(&file).ok().flatten();
        // A committee has not settled which entries survive until its region admits clients.
        if next.is_none() && file.member.is_some() {
            return None;
        }
        let SurvivingEntryCount {
            through: survivor,
            is_exact,
        } = file.surviving_entries(self.identity.incarnation);
        let had_region = self.region.take().is_some();
        if !had_region && next.is_none() {
            return None;
        }
        Some(ServerChangeEvent::RegionReplaced {
            next,
            survivor,
            is_exact,
        })
    }
}
