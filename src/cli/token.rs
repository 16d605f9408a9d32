//! `token`: manages the secrets with which clients authenticate to brokers.

use clap::{Args, Subcommand};

use super::TargetLogFlags;
use super::output::{self, escaped, yes_or_no};
use crate::{Log, Result, TokenKind};

const CREATE_EXAMPLE: &str =
    "Example:\n  embarcadero token create gateway-1 --dir /tmp/log > gateway-1.token";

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

impl TokenCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        match self.action {
            TokenSubcommand::Create { name, user, admin } => {
                output::print(log.create_token(&name, TokenKind { user, admin })?)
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
        ]
    });
    output::print_table(["NAME", "ACTOR", "ADMIN", "SUSPENDED"], rows)
}
