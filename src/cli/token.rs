//! `token`: manages the secrets with which clients authenticate to brokers.

use std::time::Duration;

use clap::{Args, Subcommand};
use embarcadero_server::settings::{SettingType, SizeInBytes};

use super::TargetLogFlags;
use super::output::{self, escaped, yes_or_no};
use crate::{Log, Result, TokenKind, TokenLimits};

const CREATE_EXAMPLE: &str = "Example:\n  embarcadero token create gateway-1 --dir /tmp/log > gateway-1.token\n  \
    embarcadero token create acme --prefix acme/ --rate 10MB --dir /tmp/log > acme.token";

#[derive(Args)]
#[command(
    after_help = CREATE_EXAMPLE
)]
pub struct TokenCommandArgs {
    #[command(subcommand)]
    action: TokenSubcommand,
    #[command(flatten)]
    target: TargetLogFlags,
    /// For `list`: print one JSON object for each token
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum TokenSubcommand {
    /// Create a token and print its secret, which cannot be shown again
    #[command(after_help = CREATE_EXAMPLE)]
    Create {
        /// The token's name, of 1 to 36 bytes; its actor is client:NAME
        name: String,
        /// Create the token for a person; its actor is then user:NAME
        #[arg(long)]
        user: bool,
        /// Also allow the token to make administrative calls
        #[arg(long)]
        admin: bool,
        /// Confine the token to the streams and groups whose names begin with P, which it may also
        /// create and manage
        #[arg(long, value_name = "P", conflicts_with_all = ["user", "admin"])]
        prefix: Option<String>,
        /// Let the token change nothing but its own cursors
        #[arg(long, conflicts_with = "admin")]
        read_only: bool,
        /// Slow the token's publishers to B bytes a second at each broker, and its readers too
        #[arg(long, value_name = "B", value_parser = SizeInBytes::parse, conflicts_with = "admin")]
        rate: Option<SizeInBytes>,
    },
    /// Give a token a new secret and print it; the old one stays valid for a while
    #[command(
        after_help = "Example:\n  embarcadero token rotate gateway-1 --grace 10m --dir /tmp/log > new.token"
    )]
    Rotate {
        /// The token's name
        name: String,
        /// How long the old secret stays valid; 0s ends it at once
        #[arg(long, value_name = "T", default_value = "1h", value_parser = parse_grace)]
        grace: Duration,
    },
    /// Show every token
    #[command(after_help = "Example:\n  embarcadero token list --dir /tmp/log")]
    List,
    /// Revoke a token, and close the connections that use it
    #[command(after_help = "Example:\n  embarcadero token revoke gateway-1 --dir /tmp/log")]
    Revoke {
        /// The token's name
        name: String,
    },
    /// Accept a token again after a repair has suspended it
    #[command(after_help = "Example:\n  embarcadero token resume gateway-1 --dir /tmp/log")]
    Resume {
        /// The token's name
        name: String,
    },
}

/// Unlike the time of a setting, a grace can be zero.
fn parse_grace(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ => Duration::parse(text),
    }
}

impl TokenCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        match self.action {
            TokenSubcommand::Create {
                name,
                user,
                admin,
                prefix,
                read_only,
                rate,
            } => {
                let mut limits = TokenLimits::default();
                limits.prefix = prefix;
                limits.read_only = read_only;
                limits.rate = rate.map(|rate| rate.0);
                output::print(log.create_token_with(&name, TokenKind { user, admin }, limits)?)
            }
            TokenSubcommand::Rotate { name, grace } => {
                output::print(log.rotate_token(&name, grace)?)
            }
            TokenSubcommand::List => list(&log, self.json),
            TokenSubcommand::Revoke { name } => log.revoke_token(&name),
            TokenSubcommand::Resume { name } => log.resume_token(&name),
        }
    }
}

fn list(log: &Log, json: bool) -> Result<()> {
    let tokens = log.tokens()?;
    if json {
        return output::print_json_lines(&tokens);
    }
    let rows = tokens.iter().map(|token| {
        [
            escaped(&token.name),
            escaped(&token.actor),
            yes_or_no(token.admin),
            yes_or_no(token.suspended),
            token.limits.prefix.as_deref().map_or("-".into(), escaped),
            yes_or_no(token.limits.read_only),
            token
                .limits
                .rate
                .map_or("-".into(), |rate| rate.to_string()),
        ]
    });
    output::print_table(
        [
            "NAME",
            "ACTOR",
            "ADMIN",
            "SUSPENDED",
            "PREFIX",
            "READ-ONLY",
            "BYTES/S",
        ],
        rows,
    )
}
