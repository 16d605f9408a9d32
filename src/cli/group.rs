//! `group`: manages the subscriptions that several workers share.

use std::time::{Duration, SystemTime};

use clap::{ArgGroup, Args, Subcommand};
use embarcadero_server::settings::SettingType;
use serde::Serialize;

use super::TargetLogFlags;
use super::output::{self, escaped};
use super::read::parse_time;
use crate::{GroupInfo, GroupSettings, Result};

const CREATE_EXAMPLE: &str =
    "Example:\n  embarcadero group create mailer --stream signups --dir /tmp/log";

#[derive(Args)]
#[command(after_help = CREATE_EXAMPLE)]
pub struct GroupCommandArgs {
    #[command(subcommand)]
    action: GroupSubcommand,
    #[command(flatten)]
    target: TargetLogFlags,
    /// For `list` and `show`: print one JSON object for each group
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum GroupSubcommand {
    /// Create a group, from the first kept record unless --from or --since says otherwise
    #[command(after_help = CREATE_EXAMPLE)]
    Create(CreateGroupArgs),
    /// Show every group, with its lag, leases and workers
    #[command(after_help = "Example:\n  embarcadero group list --dir /tmp/log")]
    List,
    /// Show one group, with its settings
    #[command(after_help = "Example:\n  embarcadero group show mailer --dir /tmp/log")]
    Show {
        /// The group's name
        name: String,
    },
    /// Delete a group, and leave its streams as they are
    #[command(after_help = "Example:\n  embarcadero group delete mailer --dir /tmp/log")]
    Delete {
        /// The group's name
        name: String,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("records").required(true).multiple(true)))]
struct CreateGroupArgs {
    /// The group's name, of 1 to 255 bytes
    name: String,
    /// A stream of the group; may be repeated
    #[arg(long, value_name = "NAME", group = "records")]
    stream: Vec<String>,
    /// Every stream whose name begins with this, including those that are created later
    #[arg(long, value_name = "P", group = "records")]
    prefix: Option<String>,
    /// Deliver a record again if it is not acknowledged within this time [default: 30s]
    #[arg(long, value_name = "T", value_parser = Duration::parse)]
    ack_wait: Option<Duration>,
    /// After this many failures, move a record to the dead-letter stream [default: 5]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// The stream for records that keep failing; without one they are retried for ever
    #[arg(long, value_name = "NAME")]
    dead_letter: Option<String>,
    /// Start at this stream_seq, or for several streams at this global_seq
    #[arg(long, value_name = "N", conflicts_with = "since")]
    from: Option<u64>,
    /// Start at this time, written as for `read --since`
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = parse_time)]
    since: Option<SystemTime>,
}

impl CreateGroupArgs {
    fn settings(&self) -> GroupSettings {
        let mut settings = GroupSettings::of_streams(&self.stream);
        settings.prefix = self.prefix.clone();
        settings.ack_wait = self.ack_wait.unwrap_or(settings.ack_wait);
        settings.max_attempts = self.max_attempts.unwrap_or(settings.max_attempts);
        settings.dead_letter = self.dead_letter.clone();
        match (self.from, self.since) {
            (Some(number), _) => settings.from(number),
            (None, Some(time)) => settings.since(time),
            (None, None) => settings,
        }
    }
}

#[derive(Serialize)]
struct GroupJson<'a> {
    name: &'a str,
    streams: &'a [String],
    prefix: Option<&'a str>,
    ack_wait: String,
    max_attempts: u32,
    dead_letter: Option<&'a str>,
    lag: u64,
    leases: u64,
    oldest_lease_seconds: Option<f64>,
    workers: u64,
    failing: u64,
}

impl<'a> GroupJson<'a> {
    fn of(group: &'a GroupInfo) -> Self {
        let settings = &group.settings;
        Self {
            name: &group.name,
            streams: &settings.streams,
            prefix: settings.prefix.as_deref(),
            ack_wait: settings
                .ack_wait
                .to_toml()
                .as_str()
                .unwrap_or_default()
                .into(),
            max_attempts: settings.max_attempts,
            dead_letter: settings.dead_letter.as_deref(),
            lag: group.lag,
            leases: group.leases,
            oldest_lease_seconds: group.oldest_lease.map(|age| age.as_secs_f64()),
            workers: group.workers,
            failing: group.failing,
        }
    }
}

impl GroupCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        match self.action {
            GroupSubcommand::Create(create) => {
                log.create_group(&create.name, create.settings())?;
                if create.max_attempts.is_some() && create.dead_letter.is_none() {
                    output::note(
                        "warning: without --dead-letter, a record is still retried after --max-attempts",
                    );
                }
                Ok(())
            }
            GroupSubcommand::List if self.json => {
                let groups = log.groups()?;
                output::print_json_lines(&groups.iter().map(GroupJson::of).collect::<Vec<_>>())
            }
            GroupSubcommand::List => list(&log.groups()?),
            GroupSubcommand::Show { name } if self.json => {
                output::print_json(&GroupJson::of(&log.group(&name)?))
            }
            GroupSubcommand::Show { name } => show(&log.group(&name)?),
            GroupSubcommand::Delete { name } => log.delete_group(&name),
        }
    }
}

fn oldest_lease(group: &GroupInfo) -> String {
    group
        .oldest_lease
        .map_or("-".into(), |age| format!("{age:.1?}"))
}

fn list(groups: &[GroupInfo]) -> Result<()> {
    let rows = groups.iter().map(|group| {
        [
            escaped(&group.name),
            group.lag.to_string(),
            group.workers.to_string(),
            group.leases.to_string(),
            oldest_lease(group),
            group.failing.to_string(),
        ]
    });
    output::print_table(
        [
            "NAME",
            "LAG",
            "WORKERS",
            "LEASES",
            "OLDEST LEASE",
            "FAILING",
        ],
        rows,
    )
}

fn show(group: &GroupInfo) -> Result<()> {
    let json = GroupJson::of(group);
    let or_dash = |text: Option<&str>| text.map_or("-".into(), escaped);
    let streams = json.streams.join(", ");
    let rows = [
        ("name", escaped(json.name)),
        (
            "streams",
            or_dash(Some(&*streams).filter(|it| !it.is_empty())),
        ),
        ("prefix", or_dash(json.prefix)),
        ("ack wait", json.ack_wait),
        ("max attempts", json.max_attempts.to_string()),
        ("dead letter", or_dash(json.dead_letter)),
        ("lag", json.lag.to_string()),
        ("workers", json.workers.to_string()),
        ("leases", json.leases.to_string()),
        ("oldest lease", oldest_lease(group)),
        ("failing", json.failing.to_string()),
    ];
    output::print(
        output::align_columns(&rows.map(|(label, value)| [label.into(), value])).trim_end(),
    )
}
