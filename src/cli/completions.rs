//! `completions`: prints a script that completes commands and flags in a shell.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, output};
use crate::Result;

#[derive(Args)]
#[command(after_help = "Example:\n  \
    embarcadero completions bash > ~/.local/share/bash-completion/completions/embarcadero")]
pub struct CompletionsCommandArgs {
    /// The shell to write the script for
    shell: Shell,
}

impl CompletionsCommandArgs {
    pub fn run(self) -> Result<()> {
        let all = Cli::command();
        let mut script = Vec::new();
        // The generators would also complete hidden subcommands, so leave those out.
        let shown = all
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .cloned();
        let mut command = clap::Command::new("embarcadero")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(shown);
        clap_complete::generate(self.shell, &mut command, "embarcadero", &mut script);
        output::print(String::from_utf8_lossy(&script).trim_end())
    }
}
