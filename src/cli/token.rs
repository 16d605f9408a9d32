//! `token`: the secrets with which clients authenticate to brokers.

use clap::{Args, Subcommand};

use super::TargetFlags;
use super::output::{self, EscapedBytes};
use crate::{Result, TokenKind};

#[derive(Args)]
#[command(
    after_help = "Example:\n  embarcadero token create gateway-1 --dir /tmp/log > gateway-1.token"
)]
pub struct TokenArgs {
    #[command(subcommand)]
    action: TokenSubcommand,
    #[command(flatten)]
    target: TargetFlags,
    /// Print one object for each token in a list
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum TokenSubcommand {
    /// Make a token and print its secret, which cannot be shown again
    #[command(
        after_help = "Example:\n  embarcadero token create gateway-1 --dir /tmp/log > gateway-1.token"
    )]
    Create {
        /// Its name, of 1 to 36 bytes; its actor is client:NAME
        name: String,
        /// It stands for a person, and its actor is user:NAME
        #[arg(long)]
        user: bool,
        /// It also allows administrative calls
        #[arg(long)]
        admin: bool,
    },
    /// Show every token
    #[command(after_help = "Example:\n  embarcadero token list --dir /tmp/log")]
    List,
    /// Forget one, and end the connections that use it
    #[command(after_help = "Example:\n  embarcadero token revoke gateway-1 --dir /tmp/log")]
    Revoke {
        /// The token's name
        name: String,
    },
    /// Accept a token again that a repair has suspended
    #[command(after_help = "Example:\n  embarcadero token resume gateway-1 --dir /tmp/log")]
    Resume {
        /// The token's name
        name: String,
    },
}

impl TokenArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let tokens = match self.action {
            TokenSubcommand::Create { name, user, admin } => {
                return output::print(log.create_token(&name, TokenKind { user, admin })?);
            }
            TokenSubcommand::List => log.tokens()?,
            TokenSubcommand::Revoke { name } => return log.revoke_token(&name),
            TokenSubcommand::Resume { name } => return log.resume_token(&name),
        };
        if self.json {
            return tokens.iter().try_for_each(output::print_json);
        }
        let text = |text: &str| EscapedBytes(text.as_bytes()).to_string();
        let flag = |is_set| text(if is_set { "yes" } else { "no" });
        let rows = tokens.iter().map(|it| {
            [
                text(&it.name),
                text(&it.actor),
                flag(it.admin),
                flag(it.suspended),
            ]
        });
        output::print(output::table(
            &[["NAME", "ACTOR", "ADMIN", "SUSPENDED"].map(text)]
                .into_iter()
                .chain(rows)
                .collect::<Vec<_>>(),
        ))
    }
}
