//! A broker's attachment to one region. No welcomed connection outlives the attachment, so nothing
//! that a client sent for one region can reach the next.

use std::time::Duration;

use embarcadero_io::net::committee_key::CommitteeTlsKey;
use embarcadero_protocol::wire::{self, BrokerFrame};
use embarcadero_protocol::{Error, ErrorCode, Result, ServerPolicyForClients};
use embarcadero_shm::{MemberSlotView, Region};
use embarcadero_storage::history::committee_messages::CommitteeConfig;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::server_monitor::ServerLivenessWatcher;

use super::publishing::LaneMux;

/// The region that a broker serves, with the broker's lane in it.
pub struct BrokerRegionAttachment {
    pub region: Region,
    /// The active member's slot, where the sequencer publishes the log's progress.
    pub slot: MemberSlotView,
    /// The terms that clients are told in their welcome.
    pub policy: ServerPolicyForClients,
    /// `None` on a follower, and while every lane has another owner.
    pub lane: Option<LaneMux>,
    /// The key that a committee's members prove to each other's brokers. `None` with no committee.
    pub committee_key: Option<CommitteeTlsKey>,
    region_file: RegionLocatorFile,
    /// The incarnation history from `region_file`, encoded for a welcome.
    encoded_history: Vec<u8>,
    monitor: ServerLivenessWatcher,
}

impl BrokerRegionAttachment {
    /// Attaches to the log's region and tries to claim a lane. Returns `None` if no server serves
    /// the log now.
    pub fn attach(log: &LocalLog) -> Result<Option<Self>> {
        let Some(region_file) = RegionLocatorFile::read(&*log.disk)? else {
            return Ok(None);
        };
        let Some(region) = log.map_region(&region_file)? else {
            return Ok(None);
        };
        let slot = region.active_slot();
        let policy = region.policy();
        let monitor = ServerLivenessWatcher::new(log, &region, Duration::MAX);
        let committee_key = match region.committee().as_ref().and_then(CommitteeConfig::of) {
            Some(config) => Some(CommitteeTlsKey::new(&config.secret)?),
            None => None,
        };
        if !monitor.is_served() {
            return Ok(None);
        }
        let mut attachment = Self {
            region,
            slot,
            policy,
            lane: None,
            committee_key,
            encoded_history: wire::encode_incarnation_history(&region_file.history),
            region_file,
            monitor,
        };
        attachment.claim_lane();
        Ok(Some(attachment))
    }

    /// Tries to claim a lane, if the broker needs one and has none.
    pub fn claim_lane(&mut self) {
        if self.lane.is_none()
            && !self.policy.is_follower
            && let Ok(Some(lane)) = self.region.claim_lane()
        {
            self.lane = Some(LaneMux::new(&self.region, lane));
        }
    }

    /// The lane, or the error that tells a publisher why the broker has none.
    #[inline]
    pub fn require_lane(&mut self) -> Result<&mut LaneMux> {
        if self.policy.is_follower {
            return Err(embarcadero_protocol::admin::read_only_follower());
        }
        self.lane.as_mut().ok_or_else(|| {
            Error::new(ErrorCode::NoFreeLane, "the broker has found no free lane")
                .with_help("stop a local publisher or another broker, or raise region.lanes")
        })
    }

    pub fn is_served(&self) -> bool {
        self.monitor.is_served()
    }

    /// False while only a committee's members may connect.
    pub fn admits_clients(&self) -> bool {
        self.region_file.admits_clients(&self.region)
    }

    /// True if the broker must close its connections and leave the region. A server that adopts the
    /// region after a crash is no reason to, unless its policy differs from what clients were told.
    pub fn must_detach(&mut self) -> bool {
        // Other clients wait until a committee's next region opens. A broker must move earlier,
        // since the members that are behind catch up through the broker.
        self.monitor.check(false).is_some()
            || (self.committee_key.is_some() && self.is_superseded())
            || self.region.policy() != self.policy
            || self.lane.as_ref().is_some_and(LaneMux::is_quarantined)
    }

    /// True if the region has no server, and the log has a later region.
    pub fn is_superseded(&self) -> bool {
        if self.is_served() {
            return false;
        }
        match RegionLocatorFile::read(&*self.monitor.log().disk) {
            // A follower's regions all have the same identity.
            Ok(Some(latest)) => {
                latest.identity() != self.region_file.identity()
                    || latest.path != self.region_file.path
            }
            _ => false,
        }
    }

    /// True if the broker's directory belongs to a committee's member whose disk does not respond.
    pub fn is_member_disk_stalled(&self) -> bool {
        match (self.region.committee(), self.region.member()) {
            (Some(committee), Some(member)) => committee.members[member].status().is_stalled,
            _ => false,
        }
    }

    /// The frame that shows a waiting client that the broker and the sequencer are alive.
    pub fn pulse(&self) -> BrokerFrame<'static> {
        BrokerFrame::Pulse {
            heartbeat: self.slot.heartbeat(),
            durable: self.durable(),
        }
    }

    /// The last durable entry. With no journal, an entry is as durable as it will ever be once it
    /// is ordered.
    pub fn durable(&self) -> u64 {
        if self.policy.has_journal {
            self.slot.durable()
        } else {
            self.slot.committed()
        }
    }

    /// The answer to a hello from a client that last saw the incarnation `seen_incarnation`.
    pub fn welcome<'a>(
        &'a self,
        client_version: u16,
        seen_incarnation: u64,
        actor: &'a str,
        needs_token: bool,
    ) -> BrokerFrame<'a> {
        let identity = self.region.identity();
        let surviving = self
            .region_file
            .surviving_entries(seen_incarnation.min(u64::MAX - 1));
        BrokerFrame::Welcome {
            version: client_version.min(wire::VERSION),
            log: identity.log,
            incarnation: identity.incarnation,
            resend_after: self.policy.resend_after.as_nanos() as u64,
            survivor: surviving.through,
            is_exact: surviving.is_exact,
            journal: self.policy.has_journal,
            max_record: self.policy.max_record,
            max_window: self.policy.max_window,
            actor,
            needs_token,
            incarnation_history: &self.encoded_history,
        }
    }
}
