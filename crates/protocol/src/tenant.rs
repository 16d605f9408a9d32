//! What restricts a token: a tenant's prefix, the lack of the right to write, and a rate. This file
//! also has the rule by which tenants share the log's tables.

use serde::{Deserialize, Serialize};

use crate::{Error, Result, StreamId};

/// The restrictions of a token. The default has none.
///
/// ```
/// # use embarcadero_protocol::tenant::TokenLimits;
/// let limits = TokenLimits::default().prefix("acme/").rate(1 << 20);
/// assert!(!limits.read_only);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct TokenLimits {
    /// Makes the token a tenant's. A tenant creates and manages the streams and groups whose names
    /// begin with this. Of the other streams, it reaches only those that it has been granted.
    pub prefix: Option<String>,
    /// True if the token can change nothing but its own cursors.
    pub read_only: bool,
    /// The most bytes a second that each broker takes from the token's publishers, and the most
    /// that it sends to the token's readers.
    pub rate: Option<u64>,
}

impl TokenLimits {
    /// The longest prefix, in bytes.
    pub const MAX_PREFIX: usize = 200;
    /// The lowest rate, in bytes a second.
    pub const MIN_RATE: u64 = 1000;

    /// Sets [`prefix`](#structfield.prefix).
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = Some(prefix.into());
        self
    }

    /// Sets [`read_only`](#structfield.read_only).
    pub fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }

    /// Sets [`rate`](#structfield.rate).
    pub fn rate(mut self, bytes_per_second: u64) -> Self {
        self.rate = Some(bytes_per_second);
        self
    }

    /// Fails unless a token of this kind can have these limits.
    #[doc(hidden)]
    pub fn check(&self, is_user: bool, is_admin: bool) -> Result<()> {
        if is_admin && *self != Self::default() {
            let why = "an admin token cannot be restricted, since it could create another token";
            return Err(Error::invalid(why));
        }
        if self.rate.is_some_and(|rate| rate < Self::MIN_RATE) {
            let why = format!("a rate must be at least {} bytes a second", Self::MIN_RATE);
            return Err(Error::invalid(why));
        }
        let Some(prefix) = &self.prefix else {
            return Ok(());
        };
        if is_user {
            let why = "a person's token cannot have a prefix, since a local login shares its actor";
            return Err(Error::invalid(why));
        }
        if !(1..=Self::MAX_PREFIX).contains(&prefix.len()) {
            return Err(Error::invalid(format!(
                "a token's prefix has 1 to {} bytes, and this one has {}",
                Self::MAX_PREFIX,
                prefix.len()
            )));
        }
        // A repair names a stream "lost-N" or "lost_N" if it has given up the stream's own name.
        let is_repair_name = |start: &str| match prefix.strip_prefix(start) {
            Some(rest) => rest
                .bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b'+'),
            None => start.starts_with(prefix),
        };
        if StreamId::DEFAULT_NAME.starts_with(prefix)
            || is_repair_name("lost-")
            || is_repair_name("lost_")
        {
            let why =
                format!("the prefix {prefix:?} would cover streams that the log itself names");
            return Err(Error::invalid(why).with_help("end the prefix with a separator, such as /"));
        }
        Ok(())
    }
}

/// The payload of a [`Confine`](crate::StreamAdminChangeKind::Confine) change.
#[derive(Clone, Copy)]
pub struct Confinement<'a> {
    pub actor: &'a str,
    /// `None` ends the actor's confinement.
    pub prefix: Option<&'a str>,
}

impl<'a> Confinement<'a> {
    /// The actor's length in one byte, the actor, and the prefix.
    pub fn encode(self) -> Vec<u8> {
        let prefix = self.prefix.unwrap_or_default().as_bytes();
        [&[self.actor.len() as u8], self.actor.as_bytes(), prefix].concat()
    }

    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let (&len, rest) = payload.split_first()?;
        let (actor, prefix) = str::from_utf8(rest).ok()?.split_at_checked(len.into())?;
        let prefix = (!prefix.is_empty()).then_some(prefix);
        Some(Self { actor, prefix })
    }
}

/// The most rows that one tenant may have in a table of which `used` rows are taken. That is a
/// quarter of the table, so a full share leaves the other tenants theirs. It is also no more than
/// the rows that are free, so many tenants together still leave some.
pub fn tenant_share(capacity: usize, used: usize) -> usize {
    capacity.div_ceil(4).min(capacity.saturating_sub(used))
}

/// The rows that a caller may still add to a table. For a tenant, `own` is the rows that it has.
pub fn room_in_table(capacity: usize, used: usize, own: Option<usize>) -> usize {
    match own {
        Some(own) => tenant_share(capacity, used).saturating_sub(own),
        None => capacity.saturating_sub(used),
    }
}

/// The error for a tenant that asks for more than its [share](tenant_share) of `what`.
pub fn share_used_up(what: &str) -> Error {
    let why = format!("the tenant has its share of {what}");
    Error::new(crate::ErrorCode::TableFull, why)
        .with_help("a tenant gets up to a quarter; free some, or ask an admin to raise the limit")
}
