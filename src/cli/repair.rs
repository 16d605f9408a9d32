//! `repair`: shows what repairing a damaged journal would lose, and repairs it after confirmation.

use std::io::IsTerminal;

use clap::Args;
use embarcadero_server::maintenance;

use super::verify::MAX_PROBLEMS_SHOWN;
use super::{DataDirFlag, output};
use crate::{Error, Result};

#[derive(Args)]
#[command(
    after_help = "The server must be stopped. Damaged files are moved to DIR/damaged.N, and never \
    deleted.\n\n\
    Example:\n  embarcadero repair --dir /tmp/log --yes"
)]
pub struct RepairCommandArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    /// Repair without asking for confirmation
    #[arg(long)]
    yes: bool,
    /// For a committee member's directory: the other members, which are given up. The repair turns
    /// the directory into a lone server's
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    without: Vec<String>,
}

impl RepairCommandArgs {
    pub fn run(self) -> Result<()> {
        let plan = maintenance::RepairPlan::new(self.directory.path(), &self.without)?;
        if !plan.is_needed() {
            return output::print("nothing needs repair");
        }
        for damage in plan.damage.iter().take(MAX_PROBLEMS_SHOWN) {
            output::print(damage)?;
        }
        output::print(if plan.losses.is_empty() {
            "A repair gives up nothing."
        } else {
            "A repair gives up:"
        })?;
        for loss in &plan.losses {
            output::print(format_args!("  {loss}"))?;
        }
        if !(self.yes || is_confirmed()) {
            return Err(
                Error::invalid("nothing has been changed").with_help("to go ahead, add --yes")
            );
        }
        output::print(format_args!(
            "repaired; the damaged files are in {:?}",
            plan.apply()?
        ))
    }
}

fn is_confirmed() -> bool {
    let input = std::io::stdin();
    if !input.is_terminal() {
        return false;
    }
    output::note("Type yes to go ahead.");
    let mut answer = String::new();
    input.read_line(&mut answer).is_ok() && answer.trim() == "yes"
}
