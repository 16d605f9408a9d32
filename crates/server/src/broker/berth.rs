//! A broker's place in one region. No connection outlives it, so nothing that a client sent for one
//! region can reach the next.

use std::time::Duration;

use embarcadero_io::net::committee_key::CommitteeKey;
use embarcadero_protocol::wire::{self, BrokerFrame};
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, Result};
use embarcadero_shm::{MemberSlotView, Region};
use embarcadero_storage::history::committee_messages::CommitteeConfig;
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::server_monitor::ServerMonitor;

use super::port::Port;

pub struct Berth {
    pub region: Region,
    pub seat: MemberSlotView,
    pub policy: ClientPolicy,
    /// None while every lane has another owner.
    pub port: Option<Port>,
    /// What a committee's members prove to each other's brokers that they hold.
    pub member_key: Option<CommitteeKey>,
    locator: RegionFile,
    /// The lineage of the locator, encoded for a welcome.
    lineage: Vec<u8>,
    watch: ServerMonitor,
}

impl Berth {
    /// A place in the region that is being served now, if there is one.
    pub fn find(log: &LocalLog) -> Result<Option<Self>> {
        let Some(locator) = RegionFile::read(&*log.disk)? else {
            return Ok(None);
        };
        let Some(region) = log.map_region(&locator)? else {
            return Ok(None);
        };
        let seat = region.active_slot();
        let policy = region.policy();
        let watch = ServerMonitor::new(log, &region, Duration::MAX);
        let charter = region.committee().as_ref().and_then(CommitteeConfig::of);
        let member_key = charter
            .map(|charter| CommitteeKey::new(&charter.secret))
            .transpose()?;
        let lineage = wire::encode_incarnation_history(&locator.history);
        let mut berth = Self {
            region,
            seat,
            policy,
            port: None,
            member_key,
            locator,
            lineage,
            watch,
        };
        Ok(berth.is_served().then(|| {
            berth.claim_lane();
            berth
        }))
    }

    pub fn claim_lane(&mut self) {
        if self.port.is_none() && !self.policy.is_follower {
            self.port = self
                .region
                .claim_lane()
                .ok()
                .flatten()
                .map(|lane| Port::new(&self.region, lane));
        }
    }

    pub fn port(&mut self) -> Result<&mut Port> {
        if self.policy.is_follower {
            return Err(embarcadero_protocol::admin::read_only_follower());
        }
        self.port.as_mut().ok_or_else(|| {
            Error::new(ErrorCode::NoFreeLane, "the broker has found no free lane")
                .with_help("stop a local publisher or another broker, or raise region.lanes")
        })
    }

    pub fn is_served(&self) -> bool {
        self.watch.is_served()
    }

    /// Whether any but a committee's members may come in.
    pub fn is_open(&self) -> bool {
        self.locator.admits_clients(&self.region)
    }

    /// Whether it must be given up. A server that adopts the region after a crash is no reason, unless
    /// it has other terms than the clients were told.
    pub fn is_over(&mut self) -> bool {
        self.watch.check(false).is_some()
            || self.is_superseded()
            || self.region.policy() != self.policy
            || self.port.as_ref().is_some_and(Port::is_quarantined)
    }

    /// Other clients wait for a committee's next region to open. A broker must be in it before, since the
    /// members that are behind catch up through it.
    fn is_superseded(&self) -> bool {
        let is_later = |it: RegionFile| it.identity() != self.locator.identity();
        self.member_key.is_some()
            && !self.is_served()
            && RegionFile::read(&*self.watch.log().disk)
                .ok()
                .flatten()
                .is_some_and(is_later)
    }

    /// With no journal, an entry is as durable as it will ever be once it is ordered.
    #[inline]
    pub fn durable(&self) -> u64 {
        if self.policy.has_journal {
            self.seat.durable()
        } else {
            self.seat.committed()
        }
    }

    pub fn pulse(&self) -> BrokerFrame<'static> {
        BrokerFrame::Pulse {
            heartbeat: self.seat.heartbeat(),
            durable: self.durable(),
        }
    }

    /// For a client that has last seen the incarnation `seen`.
    pub fn welcome<'a>(
        &'a self,
        version: u16,
        seen: u64,
        actor: &'a str,
        needs_token: bool,
    ) -> BrokerFrame<'a> {
        let ClientPolicy {
            max_record,
            max_window,
            resend_after,
            has_journal: journal,
            ..
        } = self.policy;
        let (identity, (survivor, is_exact)) = (
            self.region.identity(),
            self.locator.surviving_entries(seen.min(u64::MAX - 1)),
        );
        BrokerFrame::Welcome {
            version: version.min(wire::VERSION),
            log: identity.log,
            incarnation: identity.incarnation,
            resend_after: resend_after.as_nanos() as u64,
            survivor,
            is_exact,
            journal,
            max_record,
            max_window,
            actor,
            needs_token,
            incarnation_history: &self.lineage,
        }
    }
}
