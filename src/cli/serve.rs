//! `serve`: runs the sequencer and the journal, alone or as a member of a cluster or a committee,
//! until a signal stops it.

use std::path::Path;

use clap::Args;
use embarcadero_server::cluster::ClusterServer;
use embarcadero_server::{RunningServer, ServerRole, serve};
use embarcadero_storage::history::committee_messages::MemberEndpoint;

use super::DataDirFlag;
use super::service::{ServerProcess, ServerProcessFlags, describe_region};
use crate::{Error, Result, Settings};

#[derive(Args)]
#[command(
    after_help = "On SIGTERM or Ctrl-C the server commits and syncs what has been published, \
    removes the region and exits 0. The leader of a cluster or a committee hands over first, and in \
    a committee only the last member removes the region. SIGHUP reloads the TLS certificate.\n\n\
    Example:\n  embarcadero serve --dir /tmp/log --listen 127.0.0.1:7400 --set region.size=64MiB"
)]
pub struct ServeCommandArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    /// Run as the member of this name in cluster.members or committee.members
    #[arg(long, value_name = "NAME")]
    member: Option<String>,
    /// After the region is lost, start without these members, and give up the entries that only
    /// they have
    #[arg(long, value_name = "NAME,…")]
    without: Option<String>,
    #[command(flatten)]
    service: ServerProcessFlags,
}

impl ServeCommandArgs {
    pub fn run(self) -> Result<()> {
        self.service.logging.run_with_logging(|| self.serve())
    }

    fn serve(&self) -> Result<()> {
        let dir = self.directory.path();
        let mut settings = self.service.settings.apply_to(Settings::default())?;
        if let Some(member) = &self.member {
            let key = if settings.resolve().has_cluster() {
                "cluster.member"
            } else {
                "committee.member"
            };
            settings = settings.with(key, member)?;
        }
        if let Some(without) = &self.without {
            settings = settings.with("committee.without", without)?;
        }
        if settings.resolve().cluster()?.is_some() {
            return self.serve_in_cluster(&settings);
        }
        let committee = settings.resolve().committee()?;
        let shown_dir = dir.to_owned();
        let mut service = ServerProcess::bind(&self.service, &settings, move |server| {
            announce(server, &shown_dir)
        })?;
        let result = match committee {
            None => serve(&ServerRole::Lone, dir, None, &settings, &mut service),
            Some(committee) => {
                let MemberEndpoint { name, address } = committee.own_endpoint();
                if self.service.listen.listen.is_empty() {
                    tracing::warn!(
                        "there is no --listen, so a broker must serve {address} for the other \
                         members to catch up from {name}"
                    );
                }
                let log = service.open(dir, &settings)?;
                let role = ServerRole::CommitteeMember { peers: None };
                serve(&role, dir, Some(&log), &settings, &mut service)
            }
        };
        service.shut_down(result)
    }

    fn serve_in_cluster(&self, settings: &Settings) -> Result<()> {
        if self.service.listen.listen.is_empty() {
            return Err(Error::invalid(
                "a cluster's member needs a broker, at which the others reach it",
            )
            .with_help("add --listen with this member's address in cluster.members"));
        }
        let dir = self.directory.path();
        // The member logs its own changes, of which a new region is only one.
        let mut service = ServerProcess::bind(&self.service, settings, |_| {})?;
        let member = ClusterServer::new(settings, self.service.listen.insecure)?;
        member.check_listen_addresses(&self.service.listen.listen);
        service.gateway = Some(member.gateway());
        let log = service.open(dir, settings)?;
        let result = member.serve(dir, &log, &mut service);
        service.shut_down(result)
    }
}

fn announce(server: &RunningServer, dir: &Path) {
    tracing::info!("region: {}", describe_region(server.region));
    tracing::info!("sequencer: {}", server.topology);
    let slot = server.region.active_slot();
    match server.journal_backend {
        Some(backend) => {
            let entries = slot.synced().unwrap_or(slot.committed());
            tracing::info!(
                "serving {dir:?} after entry {entries}; the journal is written with {backend}"
            );
        }
        None => tracing::info!(
            "serving {dir:?}; the journal is off, so the log lasts as long as this process"
        ),
    }
}
