//! The `committee.*` settings: the types of their values, and the checks across them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use embarcadero_io::net::HostPort;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::RegionGeometry;
use embarcadero_storage::history::committee_messages::MemberEndpoint;

use super::ResolvedSettings;
use super::value::SettingType;

/// The longest that a `HOST:PORT` can be.
const MAX_ADDRESS_BYTES: usize = 260;

/// The value of `committee.member`: a member's name.
#[derive(Clone, Debug)]
pub struct MemberNameSetting(pub String);

impl SettingType for MemberNameSetting {
    fn parse(text: &str) -> Result<Self, String> {
        let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
        if (1..=64).contains(&text.len())
            && text.chars().all(is_plain)
            && !text.eq_ignore_ascii_case("off")
        {
            Ok(Self(text.into()))
        } else {
            Err("a name of 1 to 64 bytes, made of letters, digits, \".\", \"_\" and \"-\"".into())
        }
    }

    fn to_toml(&self) -> toml::Value {
        self.0.as_str().into()
    }
}

/// The value of `committee.without`: any number of members' names.
#[derive(Clone, Debug)]
pub struct MemberNamesSetting(pub Vec<String>);

impl SettingType for MemberNamesSetting {
    fn parse(text: &str) -> Result<Self, String> {
        text.trim_matches(['[', ']'])
            .split(',')
            .map(|name| name.trim().trim_matches('"'))
            .filter(|name| !name.is_empty())
            .map(|name| MemberNameSetting::parse(name).map(|name| name.0))
            .collect::<Result<_, _>>()
            .map(Self)
            .map_err(|_| "members' names, such as \"b,c\"".into())
    }

    fn to_toml(&self) -> toml::Value {
        self.0.clone().into()
    }
}

/// The value of `committee.members` or `cluster.members`: the address of each member's broker, by the member's name.
#[derive(Clone, Debug, Default)]
pub struct MemberAddressesSetting(pub(super) BTreeMap<String, String>);

impl MemberAddressesSetting {
    /// Adds or replaces a member. The error describes the values that are accepted.
    pub fn add(&mut self, name: &str, address: &str) -> Result<(), String> {
        let MemberNameSetting(name) = MemberNameSetting::parse(name)
            .map_err(|expected| format!("{expected}, before the \"=\""))?;
        if address.len() > MAX_ADDRESS_BYTES
            || address.contains(',')
            || HostPort::parse(address).is_err()
        {
            return Err("the HOST:PORT of that member's broker".into());
        }
        self.0.insert(name, address.into());
        Ok(())
    }
}

impl SettingType for MemberAddressesSetting {
    /// An inline table, whose quotes and braces may be left out.
    fn parse(text: &str) -> Result<Self, String> {
        const QUOTES: [char; 2] = ['"', '\''];
        let mut members = Self::default();
        let rows = text.trim_matches(['{', '}']).split(',');
        for row in rows.filter(|row| !row.trim().is_empty()) {
            let (name, address) = row.split_once('=').unwrap_or_default();
            let name = name.trim().trim_matches(QUOTES);
            let address = address.trim().trim_matches(QUOTES);
            if members.0.contains_key(name) || members.add(name, address).is_err() {
                let example = r#"{ a = "host-1:7400", b = "host-2:7400" }"#;
                return Err(format!("a table of different names, such as {example}"));
            }
        }
        Ok(members)
    }

    fn to_toml(&self) -> toml::Value {
        self.0.clone().into()
    }
}

/// A committee, as one member's settings describe it.
#[derive(Clone)]
pub struct CommitteeSettings {
    /// Sorted by name, which is also the order of the member slots.
    pub members: Vec<MemberEndpoint>,
    pub own_slot: usize,
    /// The number of journals that an entry must be in to be durable.
    pub copies: usize,
    /// The slots of the members that a new region does not wait for.
    pub without: Vec<usize>,
    /// The certificates to trust, if the brokers speak TLS.
    pub ca_file: Option<PathBuf>,
}

impl CommitteeSettings {
    /// The slot of the member that creates a new region. No lock spans hosts, so every member must
    /// be able to work this out alone.
    pub fn founder(&self) -> usize {
        (0..self.members.len())
            .find(|slot| !self.without.contains(slot))
            .unwrap_or(self.own_slot)
    }

    pub fn is_founder(&self) -> bool {
        self.founder() == self.own_slot
    }

    pub fn own_endpoint(&self) -> &MemberEndpoint {
        &self.members[self.own_slot]
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|member| member.name.as_str())
    }
}

impl ResolvedSettings {
    /// The number of member slots in a committee's region. `None` for a lone server.
    pub fn member_slots(&self) -> Option<u16> {
        self.member.0.as_ref().map(|_| self.members.0.len() as u16)
    }

    /// Checks the committee's settings against each other. Returns `None` for a lone server.
    pub fn committee(&self) -> Result<Option<CommitteeSettings>> {
        let names: Vec<_> = self.members.0.keys().collect();
        let Some(MemberNameSetting(name)) = &self.member.0 else {
            if names.is_empty() {
                return Ok(None);
            }
            return refuse(
                format!("committee.members has {names:?}, and this server is none of them"),
                "say which member it is with --member NAME",
            );
        };
        if names.is_empty() {
            return refuse(
                format!(
                    "{name:?} is not among cluster.members or committee.members, which are empty"
                ),
                "pass the members' settings with --config",
            );
        }
        let Some(own_slot) = names.iter().position(|&member| member == name) else {
            return refuse(
                format!("{name:?} is not among committee.members, which are {names:?}"),
                "give every member the same table of name = \"HOST:PORT\"",
            );
        };
        let majority = names.len() / 2 + 1;
        let ca_file = self.tls_ca.0.as_ref().or(self.tls_cert.0.as_ref());
        let members = self.members.0.clone().into_iter();
        let committee = CommitteeSettings {
            members: members.map(MemberEndpoint::from).collect(),
            own_slot,
            copies: self.copies.map_or(majority, |copies| copies.0 as usize),
            without: (0..names.len())
                .filter(|&slot| self.without.0.contains(names[slot]))
                .collect(),
            ca_file: ca_file.map(|path| path.0.clone()),
        };
        self.check_committee(&committee)?;
        Ok(Some(committee))
    }

    fn check_committee(&self, committee: &CommitteeSettings) -> Result<()> {
        let members = &committee.members;
        let count = members.len();
        let max_members = usize::from(RegionGeometry::MAX_MEMBERS);
        if count > max_members {
            return refuse(
                format!("a committee has at most {max_members} members, and this one has {count}"),
                "keep further copies with `embarcadero follow`",
            );
        }
        for (slot, MemberEndpoint { address, .. }) in members.iter().enumerate() {
            if members[slot + 1..]
                .iter()
                .any(|other| other.address == *address)
            {
                return refuse(
                    format!("two members have the address {address}"),
                    "give each member a broker of its own",
                );
            }
        }
        if !self.journal_enabled {
            return refuse("a committee needs the journal", "set journal.enabled=true");
        }
        if (self.lanes.0 as usize) < count {
            return refuse(
                format!("{count} members cannot share {} lanes", self.lanes.0),
                "raise region.lanes",
            );
        }
        if committee.without.contains(&committee.own_slot) {
            let name = &committee.own_endpoint().name;
            return refuse(
                format!("{name:?} cannot go on without itself"),
                "name only the members that are gone",
            );
        }
        let remaining = count - committee.without.len();
        let copies = committee.copies;
        if copies > remaining {
            return refuse(
                format!(
                    "committee.copies is {copies}, and there are only {remaining} members to keep \
                     them"
                ),
                "lower committee.copies on every member",
            );
        }
        Ok(())
    }
}

pub(super) fn refuse<T>(why: impl Into<String>, help: &str) -> Result<T> {
    Err(Error::invalid(why.into()).with_help(help))
}
