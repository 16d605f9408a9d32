//! The checks across the `cluster.*` settings.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use embarcadero_protocol::{Error, Result};

use super::ResolvedSettings;
use super::committee::{MemberAddressesSetting, MemberNameSetting, refuse};

const MAX_MEMBERS: usize = 7;
const ELECTION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(60);

/// A cluster, as one member's settings describe it.
#[derive(Clone)]
pub struct ClusterSettings {
    /// This member's name.
    pub name: String,
    /// The address of each member's broker, by name. Once a member has joined, the list in its log
    /// counts instead.
    pub members: BTreeMap<String, String>,
    pub election_timeout: Duration,
    /// The certificates to trust, if the brokers speak TLS.
    pub ca_file: Option<PathBuf>,
}

impl ClusterSettings {
    /// The names of the other configured members.
    pub fn others(&self) -> impl Iterator<Item = &String> {
        self.members.keys().filter(|&name| *name != self.name)
    }

    /// Fails unless a cluster can have these members.
    pub fn check_members(members: &BTreeMap<String, String>) -> Result<()> {
        if members.len() > MAX_MEMBERS {
            return refuse(
                format!("a cluster has at most {MAX_MEMBERS} members"),
                "keep further copies with `embarcadero follow`",
            );
        }
        for (name, address) in members {
            if let Err(expected) = MemberAddressesSetting::default().add(name, address) {
                let why =
                    format!("{name:?} at {address:?} cannot be a member: that takes {expected}");
                return Err(Error::invalid(why));
            }
            if members.values().filter(|&other| other == address).count() > 1 {
                return refuse(
                    format!("two members have the address {address}"),
                    "give each member a broker of its own",
                );
            }
        }
        Ok(())
    }
}

impl ResolvedSettings {
    /// Checks the cluster's settings against each other. Returns `None` unless they name a cluster.
    pub fn cluster(&self) -> Result<Option<ClusterSettings>> {
        let members = self.cluster_members.0.clone();
        let names: Vec<_> = members.keys().collect();
        let Some(MemberNameSetting(name)) = self.cluster_member.0.clone() else {
            if names.is_empty() {
                return Ok(None);
            }
            return refuse(
                format!("cluster.members has {names:?}, and this server is none of them"),
                "say which member it is with --member NAME",
            );
        };
        if !members.contains_key(&name) {
            return refuse(
                format!("{name:?} is not among cluster.members, which are {names:?}"),
                "give every member a table of name = \"HOST:PORT\" that includes itself",
            );
        }
        if !self.members.0.is_empty() || self.member.0.is_some() {
            return refuse(
                "a server cannot be in both a cluster and a committee",
                "set either cluster.members or committee.members",
            );
        }
        if !self.journal_enabled {
            return refuse("a cluster needs the journal", "set journal.enabled=true");
        }
        if !ELECTION_TIMEOUTS.contains(&self.election_timeout) {
            return refuse(
                "cluster.election_timeout must be from 50ms to 1m",
                "the default suits a local network",
            );
        }
        ClusterSettings::check_members(&members)?;
        let ca_file = self
            .tls_cert
            .0
            .as_ref()
            .map(|own| self.tls_ca.0.as_ref().unwrap_or(own));
        Ok(Some(ClusterSettings {
            name,
            members,
            election_timeout: self.election_timeout,
            ca_file: ca_file.map(|path| path.0.clone()),
        }))
    }
}
