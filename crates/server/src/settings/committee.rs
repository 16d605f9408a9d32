//! The settings of a committee, and what they must have in common.

use std::collections::BTreeMap;
use std::path::PathBuf;

use embarcadero_io::net::HostPort;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::RegionGeometry;
use embarcadero_storage::history::committee_messages::MemberEndpoint;

use super::ResolvedSettings;
use super::value::SettingValue;

/// The longest that a host's name and a port can be.
const MAX_ADDRESS_BYTES: usize = 260;

/// A member's name.
#[derive(Clone, Debug)]
pub struct MemberNameSetting(pub String);

impl SettingValue for MemberNameSetting {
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

#[derive(Clone, Debug)]
pub struct MemberNameList(pub Vec<String>);

impl SettingValue for MemberNameList {
    fn parse(text: &str) -> Result<Self, String> {
        let names = text
            .trim_matches(['[', ']'])
            .split(',')
            .map(|it| it.trim().trim_matches('"'));
        let names = names
            .filter(|it| !it.is_empty())
            .map(|it| MemberNameSetting::parse(it).map(|it| it.0));
        names
            .collect::<Result<_, _>>()
            .map(Self)
            .map_err(|_| "members' names, such as \"b,c\"".into())
    }

    fn to_toml(&self) -> toml::Value {
        self.0.clone().into()
    }
}

/// Names and addresses.
#[derive(Clone, Debug, Default)]
pub struct MemberAddressTable(BTreeMap<String, String>);

impl MemberAddressTable {
    pub fn add(&mut self, name: &str, address: &str) -> Result<(), String> {
        let MemberNameSetting(name) =
            MemberNameSetting::parse(name).map_err(|name| format!("{name}, before the \"=\""))?;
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

impl SettingValue for MemberAddressTable {
    /// An inline table, whose quotes and braces may be left out.
    fn parse(text: &str) -> Result<Self, String> {
        let mut members = Self::default();
        let rows = text.trim_matches(['{', '}']).split(',');
        for row in rows.filter(|row| !row.trim().is_empty()) {
            let (name, address) = row.split_once('=').unwrap_or_default();
            let [name, address] = [name, address].map(|it| it.trim().trim_matches(['"', '\'']));
            if members.0.contains_key(name) || members.add(name, address).is_err() {
                return Err("a table of different names, such as { a = \"host-1:7400\", b = \"host-2:7400\" }".into());
            }
        }
        Ok(members)
    }

    fn to_toml(&self) -> toml::Value {
        self.0.clone().into()
    }
}

/// A committee, as one member's settings have it.
#[derive(Clone)]
pub struct CommitteeSettings {
    /// By name, which is the order of their seats.
    pub members: Vec<MemberEndpoint>,
    pub own_slot: usize,
    pub copies: usize,
    /// The seats that a new region does not wait for.
    pub without: Vec<usize>,
    /// The certificates to trust, if the brokers speak TLS.
    pub ca_file: Option<PathBuf>,
}

impl CommitteeSettings {
    /// The member that makes a new region. No lock spans hosts, so it must be one that all agree on.
    pub fn founder(&self) -> usize {
        (0..self.members.len())
            .find(|it| !self.without.contains(it))
            .unwrap_or(self.own_slot)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|member| member.name.as_str())
    }
}

impl ResolvedSettings {
    /// The seats of a committee's region. A lone server has none.
    pub fn member_slots(&self) -> Option<u16> {
        self.member.0.as_ref().map(|_| self.members.0.len() as u16)
    }

    /// `None` for a lone server.
    pub fn committee(&self) -> Result<Option<CommitteeSettings>> {
        let members: Vec<_> = self
            .members
            .0
            .clone()
            .into_iter()
            .map(MemberEndpoint::from)
            .collect();
        let count = members.len();
        let names = self.members.0.keys().collect::<Vec<_>>();
        let refuse = |why: String, help: &str| Err(Error::invalid(why).with_help(help));
        let Some(MemberNameSetting(name)) = &self.member.0 else {
            return match count {
                0 => Ok(None),
                _ => refuse(
                    format!("committee.members has {names:?}, and this server is none of them"),
                    "say which it is with --member NAME",
                ),
            };
        };
        let Some(me) = names.iter().position(|it| *it == name) else {
            let why = format!("{name:?} is not among committee.members, which are {names:?}");
            return refuse(
                why,
                "give every member the same table of name = \"HOST:PORT\"",
            );
        };
        let without: Vec<_> = (0..count)
            .filter(|&it| self.without.0.contains(names[it]))
            .collect();
        let copies = self
            .copies
            .map_or(count / 2 + 1, |copies| copies.0 as usize);
        let shares_address = |it: &MemberEndpoint| {
            members
                .iter()
                .filter(|other| other.address == it.address)
                .count()
                > 1
        };
        if count > RegionGeometry::MAX_MEMBERS.into() {
            let why = format!(
                "a committee has at most {} members, and this one has {count}",
                RegionGeometry::MAX_MEMBERS
            );
            refuse(why, "keep further copies with `embarcadero follow`")
        } else if let Some(MemberEndpoint { address, .. }) =
            members.iter().find(|it| shares_address(it))
        {
            refuse(
                format!("two members have the address {address}"),
                "give each a broker of its own",
            )
        } else if !self.journal {
            refuse(
                "a committee needs the journal".into(),
                "set journal.enabled=true",
            )
        } else if (self.lanes.0 as usize) < count {
            refuse(
                format!("{count} members cannot share {} lanes", self.lanes.0),
                "raise region.lanes",
            )
        } else if without.contains(&me) {
            refuse(
                format!("{name:?} cannot go on without itself"),
                "name only the members that are gone",
            )
        } else if copies > count - without.len() {
            let why = format!(
                "committee.copies is {copies}, and there are only {} members to keep them",
                count - without.len()
            );
            refuse(why, "lower committee.copies on every member")
        } else {
            let authority = self
                .tls_ca
                .0
                .as_ref()
                .or(self.tls_cert.0.as_ref())
                .map(|it| it.0.clone());
            Ok(Some(CommitteeSettings {
                members,
                own_slot: me,
                copies,
                without,
                ca_file: authority,
            }))
        }
    }
}
