//! The Kafka listeners of one log, which Kafka's clients know as its brokers.
//!
//! Each listener announces itself to the active server twice a second. Any listener with a lane can
//! serve any partition, so the server only has to name the same *leader* to every client.

use std::net::IpAddr;
use std::time::Duration;

use embarcadero_protocol::{MonotonicTime, crc32c};
use serde::{Deserialize, Serialize};

pub const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(500);
/// A listener that has not announced itself for this long is taken for dead.
const DEAD_AFTER: Duration = Duration::from_secs(2);
const MAX_LISTENERS: usize = 256;

/// A listener as its clients must dial it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerEndpoint {
    pub host: String,
    pub port: u16,
    pub has_tls: bool,
    pub needs_token: bool,
}

impl ListenerEndpoint {
    /// The broker's id, which stays the same through restarts.
    pub(crate) fn node_id(&self) -> i32 {
        let address = format!("{}:{}", self.host, self.port);
        (crc32c(address.as_bytes()) % 1_000_000_000).cast_signed()
    }

    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// True if a client of this listener can be expected to reach the other one too.
    fn has_same_reachability(&self, other: &Self) -> bool {
        self.has_tls == other.has_tls
            && self.needs_token == other.needs_token
            && self.is_loopback() == other.is_loopback()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub endpoint: ListenerEndpoint,
    /// The incarnation of the region in which the listener has a lane, if it has one.
    pub lane_incarnation: Option<u64>,
}

/// The listeners that a client is told of.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListenerList {
    pub endpoints: Vec<ListenerEndpoint>,
    /// The listener for all partitions and groups: the oldest that has a lane.
    pub leader: Option<ListenerEndpoint>,
    /// The number of servers that keep a copy of the log.
    pub copies: usize,
    pub log_id: u128,
}

/// The listeners that are alive, oldest first, with the times of their last announcements.
#[derive(Default)]
pub struct ListenerRegistry(Vec<(Announcement, MonotonicTime)>);

impl ListenerRegistry {
    /// Notes that a listener is alive, and lists those like it.
    pub fn announce(
        &mut self,
        own: &Announcement,
        region: embarcadero_protocol::RegionIdentity,
        copies: usize,
        now: MonotonicTime,
    ) -> ListenerList {
        let has_room = self.0.len() < MAX_LISTENERS;
        match self
            .0
            .iter_mut()
            .find(|(it, _)| it.endpoint == own.endpoint)
        {
            Some(known) => *known = (own.clone(), now),
            None if has_room => self.0.push((own.clone(), now)),
            None => {}
        }
        self.0
            .retain(|(_, announced_at)| now.since(*announced_at) < DEAD_AFTER);

        let alike = self
            .0
            .iter()
            .map(|(it, _)| it)
            .filter(|it| it.endpoint.has_same_reachability(&own.endpoint));
        let leader = alike
            .clone()
            .find(|it| it.lane_incarnation == Some(region.incarnation));
        ListenerList {
            endpoints: alike.map(|it| it.endpoint.clone()).collect(),
            leader: leader.map(|it| it.endpoint.clone()),
            copies,
            log_id: region.log,
        }
    }
}
