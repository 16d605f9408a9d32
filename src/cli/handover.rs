//! `handover`: makes another member of a committee the active one.

use clap::Args;

use super::{TargetFlags, output};
use crate::Result;

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero handover --dir /tmp/log-a b")]
pub struct HandoverArgs {
    #[command(flatten)]
    target: TargetFlags,
    /// The member that should become active
    #[arg(value_name = "NAME")]
    member: String,
}

impl HandoverArgs {
    pub fn run(self) -> Result<()> {
        self.target.open()?.hand_over(&self.member)?;
        output::note(format_args!("{} is active", self.member));
        Ok(())
    }
}
