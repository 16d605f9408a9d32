//! A broker's place in one region. No connection outlives it, so nothing that a client sent for one
//! region can reach the next.

use std::time::Duration;

use embarcadero_io::net::member::MemberKey;
use embarcadero_protocol::wire::{self, FromBroker};
use embarcadero_protocol::{Error, ErrorCode, Policy, Result};
use embarcadero_shm::{Region, SeatView};
use embarcadero_storage::history::locator::Locator;
use embarcadero_storage::history::notes::Charter;
use embarcadero_storage::local::Local;
use embarcadero_storage::local::watch::Watch;

use super::port::Port;

pub struct Berth {
    pub region: Region,
    pub seat: SeatView,
    pub policy: Policy,
    /// None while every lane has another owner.
    pub port: Option<Port>,
    /// What a committee's members prove to each other's brokers that they hold.
    pub member_key: Option<MemberKey>,
    locator: Locator,
    /// The lineage of the locator, encoded for a welcome.
    lineage: Vec<u8>,
    watch: Watch,
}

impl Berth {
    /// A place in the region that is being served now, if there is one.
    pub fn find(log: &Local) -> Result<Option<Self>> {
        let Some(locator) = Locator::read(&*log.disk)? else {
            return Ok(None);
        };
        let Some(region) = log.map_region(&locator)? else {
            return Ok(None);
        };
        let (seat, policy, watch) = (
            region.seat(),
            region.policy(),
            Watch::new(log, &region, Duration::MAX),
        );
        let charter = region.committee().as_ref().and_then(Charter::of);
        let member_key = charter
            .map(|charter| MemberKey::new(&charter.secret))
            .transpose()?;
        let lineage = wire::encode_lineage(&locator.lineage);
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
        if self.port.is_none() && !self.policy.is_copy {
            self.port = self
                .region
                .claim_lane()
                .ok()
                .flatten()
                .map(|lane| Port::new(&self.region, lane));
        }
    }

    pub fn port(&mut self) -> Result<&mut Port> {
        if self.policy.is_copy {
            return Err(embarcadero_protocol::admin::only_a_copy());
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
        self.locator.is_open(&self.region)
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
        let is_later = |it: Locator| it.identity() != self.locator.identity();
        self.member_key.is_some()
            && !self.is_served()
            && Locator::read(&*self.watch.log().disk)
                .ok()
                .flatten()
                .is_some_and(is_later)
    }

    /// With no journal, an entry is as durable as it will ever be once it is ordered.
    #[inline]
    pub fn durable(&self) -> u64 {
        if self.policy.journal {
            self.seat.durable()
        } else {
            self.seat.committed()
        }
    }

    pub fn pulse(&self) -> FromBroker<'static> {
        FromBroker::Pulse {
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
    ) -> FromBroker<'a> {
        let Policy {
            max_record,
            max_window,
            resend_after,
            journal,
            ..
        } = self.policy;
        let (identity, (survivor, is_exact)) = (
            self.region.identity(),
            self.locator.survivor_of(seen.min(u64::MAX - 1)),
        );
        FromBroker::Welcome {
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
            needs_token: Some(needs_token),
            lineage: Some(&self.lineage),
        }
    }
}
