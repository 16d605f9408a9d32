//! `cluster`: changes a cluster's members, or takes a directory out of a cluster that is lost.

use std::time::Duration;

use clap::{Args, Subcommand};
use embarcadero_protocol::member_status::MemberState;
use embarcadero_server::cluster::ClusterRecovery;

use super::listen::parse_address;
use super::{DataDirFlag, TargetLogFlags, output};
use crate::{Error, Log, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many polls the leader gets to find a new member running.
const POLLS_TO_APPEAR: u32 = 10;

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero cluster add --dir /tmp/log-a d 127.0.0.1:7404")]
pub struct ClusterCommandArgs {
    #[command(subcommand)]
    action: ClusterAction,
}

#[derive(Subcommand)]
enum ClusterAction {
    /// Add a member, or give a member a new address
    #[command(
        after_help = "If the member is running, the command waits until it has caught up. \
        Otherwise the member joins once it is started, on an empty directory, with a \
        cluster.members that has itself and the other members.\n\n\
        Example:\n  embarcadero cluster add --dir /tmp/log-a d 127.0.0.1:7404"
    )]
    Add {
        #[command(flatten)]
        target: TargetLogFlags,
        /// The member's name
        name: String,
        /// The HOST:PORT of the member's broker
        #[arg(value_name = "ADDR", value_parser = parse_address)]
        address: String,
    },
    /// Remove a member, whether or not it is running
    #[command(after_help = "Example:\n  embarcadero cluster remove --dir /tmp/log-a c")]
    Remove {
        #[command(flatten)]
        target: TargetLogFlags,
        /// The member's name
        name: String,
    },
    /// After a majority is gone for good, turn a stopped member's directory into a lone server's
    #[command(
        after_help = "Without --yes, the command only shows what the directory has. Durable \
        records that only the other members had are lost.\n\n\
        Example:\n  embarcadero cluster recover --dir /tmp/log-a --yes"
    )]
    Recover {
        #[command(flatten)]
        directory: DataDirFlag,
        /// Give the other members up
        #[arg(long)]
        yes: bool,
    },
}

impl ClusterCommandArgs {
    pub fn run(self) -> Result<()> {
        match self.action {
            ClusterAction::Add {
                target,
                name,
                address,
            } => {
                let log = target.open()?;
                log.add_member(&name, &address)?;
                wait_until_caught_up(&log, &name, &address)
            }
            ClusterAction::Remove { target, name } => {
                target.open()?.remove_member(&name)?;
                output::note(format_args!(
                    "{name} is no longer a member; stop it if it is running"
                ));
                Ok(())
            }
            ClusterAction::Recover { directory, yes } => recover(&directory, yes),
        }
    }
}

fn wait_until_caught_up(log: &Log, name: &str, address: &str) -> Result<()> {
    for poll in 0.. {
        let status = log.status()?;
        let member = status.members.iter().find(|member| member.name == name);
        match member.map(|member| member.state) {
            Some(MemberState::Active | MemberState::Standby) => break,
            Some(MemberState::Down) | None if poll >= POLLS_TO_APPEAR => {
                output::note(format_args!(
                    "{name} has been added, and joins once it runs at {address}"
                ));
                return Ok(());
            }
            _ if poll == POLLS_TO_APPEAR => {
                output::note(format_args!(
                    "{name} has been added, and is copying the log"
                ));
            }
            _ => {}
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    output::note(format_args!("{name} has caught up, and votes"));
    Ok(())
}

fn recover(directory: &DataDirFlag, is_confirmed: bool) -> Result<()> {
    let recovery = ClusterRecovery::new(directory.path())?;
    let shown =
        |value: Option<String>| value.unwrap_or_else(|| "unknown, because of damage".into());
    let last_raft_entry = recovery
        .last_raft_entry
        .map(|(term, index)| format!("term {term}, index {index}"));
    let end = recovery
        .end
        .map(|end| format!("{} entries, with {} records", end.seq, end.records));
    output::print(output::align_columns(&[
        ["member".into(), shown(recovery.name.clone())],
        ["last Raft entry".into(), shown(last_raft_entry)],
        ["journal".into(), shown(end)],
        ["gives up".into(), recovery.others.join(", ")],
    ]))?;
    if !is_confirmed {
        return Err(Error::invalid("nothing has been changed").with_help(
            "of the surviving members, take the one with the highest term, and then the highest \
             index; make sure that the others stay stopped, and add --yes",
        ));
    }
    recovery.apply()?;
    output::print(
        "The directory is a lone server's now. Serve it alone, or as the first member of a new \
         cluster whose other members start on empty directories.",
    )
}
