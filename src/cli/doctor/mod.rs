//! `doctor`: reports what on this host affects a log's safety or speed, each finding with its fix.
//! The command changes nothing.

mod disk;
mod host;
mod kernel;
mod memory;
mod processors;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use embarcadero_server::settings::{ProcessLimits, ResolvedSettings};
use embarcadero_storage::local_log::admin_socket;
use host::HostFiles;
use nix::sys::socket::{getsockopt, sockopt};

use super::config::SettingsFlags;
use super::output::{self, counted};
use crate::{Error, Log, Result, Settings, Status};

#[derive(Args)]
#[command(
    after_help = "If a server is serving --dir, it checks that one, and otherwise one that you would start with these \
    settings. A `note` costs speed, a `warn` may cost data or service, and with a `FAIL` it exits 1.\n\n\
    Example:\n  embarcadero doctor --dir /var/lib/embarcadero --set profile=dedicated"
)]
pub struct DoctorArgs {
    /// The log's data directory, which need not exist yet
    #[arg(long, env = "EMBARCADERO_DIR")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
    /// Print one object for each check
    #[arg(long)]
    json: bool,
    /// Where /sys, /proc, /run and /etc are, for tests
    #[arg(long, hide = true, default_value = "/")]
    root: PathBuf,
}

/// The server under examination: a running one, or one that would start with the given settings.
struct CheckedServer {
    host: HostFiles,
    dir: Option<PathBuf>,
    settings: ResolvedSettings,
    /// The status of the running server, if there is one.
    status: Option<Status>,
    /// Why a running server's status could not be read.
    attach_error: Option<Error>,
    /// The running server's directory in `/proc`, or else this process's.
    proc_dir: String,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum FindingSeverity {
    Ok,
    Note,
    Warn,
    Fail,
}

#[derive(serde::Serialize)]
struct DoctorFinding {
    grade: FindingSeverity,
    finding: String,
    fix: Option<String>,
}

impl FindingSeverity {
    fn found(self, finding: impl Into<String>, fix: impl Into<String>) -> DoctorFinding {
        DoctorFinding {
            grade: self,
            finding: finding.into(),
            fix: Some(fix.into()),
        }
    }
}

fn ok(finding: impl Into<String>) -> DoctorFinding {
    DoctorFinding {
        grade: FindingSeverity::Ok,
        finding: finding.into(),
        fix: None,
    }
}

impl From<Error> for DoctorFinding {
    fn from(error: Error) -> Self {
        FindingSeverity::Fail.found(
            error.message(),
            error
                .help()
                .unwrap_or("correct that, or the setting that names it"),
        )
    }
}

type DoctorCheck = fn(&CheckedServer) -> DoctorFinding;

const CHECKS: [(&str, DoctorCheck); 17] = [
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
];

fn readers(patient: &CheckedServer) -> DoctorFinding {
    let slowest = |status: &Status| {
        Some((
            status.reliable_process?,
            status.committed_seq.0 - status.reliable_lag,
        ))
    };
    let stuck = patient
        .status
        .as_ref()
        .filter(|it| it.reliable_lag > 0)
        .and_then(slowest)
        .filter(|&before| {
            std::thread::sleep(Duration::from_secs(1));
            let later = patient
                .dir
                .as_ref()
                .and_then(|dir| Log::attach(dir).ok()?.status().ok());
            later.as_ref().and_then(slowest) == Some(before)
        });
    stuck.map_or(ok("no reliable reader stands still"), |(process, entry)| {
        let what = format!("a reliable reader in process {process} stands still at entry {entry}, and publishers will wait for it");
        FindingSeverity::Warn.found(what, "wake that process, or end it")
    })
}

impl DoctorArgs {
    pub fn run(self) -> Result<()> {
        let patient = self.find_server()?;
        let mut failures = 0;
        for (check, examine) in CHECKS {
            let DoctorFinding {
                grade,
                finding,
                fix,
            } = examine(&patient);
            failures += u64::from(grade == FindingSeverity::Fail);
            if self.json {
                output::print_json(
                    &serde_json::json!({ "check": check, "grade": grade, "finding": finding, "fix": fix }),
                )?;
                continue;
            }
            output::print(format_args!(
                "{:5} {check:14} {finding}",
                ["ok", "note", "warn", "FAIL"][grade as usize]
            ))?;
            fix.map_or(Ok(()), |fix| {
                output::print(format_args!("{:20} fix: {fix}", ""))
            })?;
        }
        match failures {
            0 => Ok(()),
            _ => Err(Error::invalid(format!(
                "{} failed",
                counted(failures, "check")
            ))),
        }
    }

    fn find_server(&self) -> Result<CheckedServer> {
        let dir = self.dir.as_deref().filter(|_| self.settings.is_empty());
        let server = dir.and_then(|dir| Some((dir, admin_socket::connect(dir).ok()?)));
        output::note(match server {
            Some(_) => "Checking the server of that directory.",
            None => "Checking this host for a server that you would start.",
        });
        let mut settings = self.settings.apply_to(Settings::default())?;
        let mut process = String::from("proc/self");
        let status = server.map(|(dir, socket)| {
            // The process id is zero if the server is in another PID namespace.
            if let Ok(id @ 1..) =
                getsockopt(&socket, sockopt::PeerCredentials).map(|peer| peer.pid())
            {
                process = format!("proc/{id}");
            }
            drop(socket);
            let log = Log::attach(dir)?;
            let status = log.status()?;
            settings = Settings::from_server_output(&log.settings()?);
            Ok(status)
        });
        let outage = status.clone().and_then(Result::err);
        let status = status.and_then(Result::ok);
        let host = HostFiles(self.root.clone());
        let dir = self.dir.clone();
        let mut settings = settings.resolve();
        settings.process = ProcessLimits::read(&self.root, &process);
        Ok(CheckedServer {
            host,
            dir,
            settings,
            status,
            attach_error: outage,
            proc_dir: process,
        })
    }
}
