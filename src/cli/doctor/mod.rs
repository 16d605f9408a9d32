//! `doctor`: reports what on this host affects a log's safety or speed, each finding with its fix.
//! The command changes nothing.

mod disk;
mod finding;
mod host;
mod kernel;
mod memory;
mod processors;
mod server;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use finding::{DoctorFinding, DoctorFindingSeverity, ok};
use server::DoctorTargetServer;

use super::config::SettingsFlags;
use super::output::{self, counted};
use crate::{Error, Log, Result, Status};

#[derive(Args)]
#[command(
    after_help = "If a server is serving --dir, doctor checks that server. Otherwise it checks \
    this host for a server with the given settings. A `note` costs speed, and a `warn` may cost \
    data or service. A `FAIL` makes doctor exit 1.\n\n\
    Example:\n  embarcadero doctor --dir /var/lib/embarcadero --set profile=dedicated"
)]
pub struct DoctorCommandArgs {
    /// The log's data directory, which need not exist yet
    #[arg(long, env = "EMBARCADERO_DIR")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
    /// Print one JSON object for each check
    #[arg(long)]
    json: bool,
    /// Where /sys, /proc, /run and /etc are, for tests
    #[arg(long, hide = true, default_value = "/")]
    root: PathBuf,
}

type DoctorCheck = fn(&DoctorTargetServer) -> DoctorFinding;

const CHECKS: [(&str, DoctorCheck); 18] = [
    ("backing", memory::backing),
    ("huge_pages", memory::huge_pages),
    ("numa", memory::numa),
    ("remove_ipc", memory::remove_ipc),
    ("left_regions", memory::left_regions),
    ("cpuset", processors::cpuset),
    ("isolation", processors::isolation),
    ("governor", processors::governor),
    ("clock_source", kernel::clock_source),
    ("io_uring", kernel::io_uring),
    ("open_files", kernel::open_files),
    ("locked_memory", kernel::locked_memory),
    ("address_space", kernel::address_space),
    ("table_sizes", kernel::table_sizes),
    ("disk_space", disk::space),
    ("disk_sync", disk::sync),
    ("readers", readers),
    ("members", members),
];

/// Checks that the members of a cluster or a committee are enough for durable writes.
fn members(server: &DoctorTargetServer) -> DoctorFinding {
    let Some(status) = server.status.as_ref().filter(|it| !it.members.is_empty()) else {
        return ok("no cluster or committee is running in the directory");
    };
    let fix = "check the logs of those members, and see the runbook";
    if let Some(why) = &status.durable_waits {
        return DoctorFindingSeverity::Fail.found(format!("durable writes wait: {why}"), fix);
    }
    let mut problems = Vec::new();
    for member in &status.members {
        if let Some(problem) = member.journal_problem() {
            problems.push(format!("{} {problem}", member.name));
        }
    }
    let count = status.members.len();
    if !problems.is_empty() {
        DoctorFindingSeverity::Warn.found(problems.join(", "), fix)
    } else if status.cluster_member.is_some() && count < 3 {
        let text = format!("a cluster of {count} survives the loss of no member");
        DoctorFindingSeverity::Warn.found(text, "add members with `embarcadero cluster add`")
    } else {
        ok(format!("all {count} members take entries"))
    }
}

/// Looks for a reliable reader that is behind, and does not move within a second.
fn readers(server: &DoctorTargetServer) -> DoctorFinding {
    let position = |status: &Status| status.committed_seq.0 - status.reliable_lag;
    if let Some(before) = &server.status
        && let Some(process) = before.reliable_process
        && before.reliable_lag > 0
        && let Some(dir) = &server.dir
    {
        std::thread::sleep(Duration::from_secs(1));
        let entry = position(before);
        if let Ok(after) = Log::attach(dir).and_then(|log| log.status())
            && after.reliable_process == Some(process)
            && position(&after) == entry
        {
            return DoctorFindingSeverity::Warn.found(
                format!(
                    "a reliable reader in process {process} stands still at entry {entry}, and \
                     publishers will wait for it"
                ),
                "wake that process, or end it",
            );
        }
    }
    ok("no reliable reader stands still")
}

impl DoctorCommandArgs {
    pub fn run(self) -> Result<()> {
        let server = DoctorTargetServer::find(self.dir.clone(), &self.settings, &self.root)?;
        let mut failures = 0;
        for (name, check) in CHECKS {
            let finding = check(&server);
            if finding.severity == DoctorFindingSeverity::Fail {
                failures += 1;
            }
            self.print(name, &finding)?;
        }
        if failures > 0 {
            let failures = counted(failures, "check");
            return Err(Error::invalid(format!("{failures} failed")));
        }
        Ok(())
    }

    fn print(&self, check: &str, finding: &DoctorFinding) -> Result<()> {
        let DoctorFinding {
            severity,
            text,
            fix,
        } = finding;
        if self.json {
            return output::print_json(&serde_json::json!({
                "check": check,
                "grade": severity,
                "finding": text,
                "fix": fix,
            }));
        }
        output::print(format_args!("{:5} {check:14} {text}", severity.label()))?;
        if let Some(fix) = fix {
            output::print(format_args!("{:20} fix: {fix}", ""))?;
        }
        Ok(())
    }
}
