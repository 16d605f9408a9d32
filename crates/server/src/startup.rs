//! The start-up sequence of a lone server, a committee's member or a follower, from a data
//! directory in any state to a [`ServerWithoutThreads`].
//!
//! 1. Check the settings and plan the threads, before the directory is touched.
//! 2. Survey the directory, and let the role refuse it.
//! 3. Check the journal for damage, and replay it.
//! 4. Let the role agree on the history to continue. This is the only step that waits for others.
//! 5. Truncate or create the journal to fit that history, and open it for writing.
//! 6. Let the role claim a member slot in a region.
//! 7. Build the background agents.
//! 8. Let the role activate itself.
//!
//! The process can be killed at any point of the sequence. The roles differ as follows:
//!
//! | step | lone server | committee member | follower |
//! | --- | --- | --- | --- |
//! | 2: refuses | a member's directory | another member's directory, or one whose surviving region is not the committee's | a member's directory, or one with a surviving region |
//! | 4: history | its own journal's | the best journal's among the members | the source log's |
//! | 6: region | the surviving one, or a new one | the committee's | a new one of 2 MiB |
//! | 8: activates | a sequencer | a fetcher and a standby replay | a fetcher |
//! | then orders | always | while it is the active member | never |
//! | code | `lone.rs` | `committee/` | `follower.rs` |
//!
//! A further role is a variant of [`ServerRole`] that implements the traits in `role.rs`.

use std::sync::Arc;

use embarcadero_client::remote::RemoteLog;
use embarcadero_io::cores;
use embarcadero_protocol::{ClockReading, Error, ErrorCode, Result};
use embarcadero_sequencer::{SavedSequencerState, SequencerState};
use embarcadero_storage::journal::{Disk, JournalWriteBackend};
use embarcadero_storage::replication;

use crate::background_agents::BackgroundAgents;
use crate::committee::MemberStartup;
use crate::follower::FollowerStartup;
use crate::lone::LoneStartup;
use crate::recovery::{DataDirStartupSurvey, RecoveredJournal};
use crate::region_lifecycle;
use crate::role::{AgreedLogHistory, ClaimedMemberSlot, RoleStartup, StartupContext};
use crate::server_core::ServerWithoutThreads;
use crate::settings::{ResolvedSettings, Settings};
use crate::topology::SequencerTopology;

/// The part that a server plays for its log.
#[derive(Clone)]
pub enum ServerRole {
    /// The log's only server.
    Lone,
    /// The member of a committee that the setting `committee.member` names.
    CommitteeMember {
        /// The other members' brokers. `None` means the addresses in `committee.members`.
        peers: Option<RemoteLog>,
    },
    /// A read-only copy of another log.
    Follower {
        /// The brokers of the log to copy.
        source: RemoteLog,
    },
}

/// Settings that have been checked for a role, and the thread topology that follows from them.
pub struct ValidatedServerConfig {
    pub(crate) settings: ResolvedSettings,
    topology: SequencerTopology,
}

impl ServerRole {
    /// Step 1. It touches no file, so a mistake in the settings leaves nothing behind.
    pub fn configure(&self, settings: &Settings) -> Result<ValidatedServerConfig> {
        let mut settings = settings.resolve();
        match self {
            Self::Lone if settings.committee()?.is_some() || settings.cluster()?.is_some() => {
                return Err(Error::invalid(
                    "a member of a committee or a cluster cannot run inside a program",
                )
                .with_help("run `embarcadero serve --member NAME`, and attach to its directory"));
            }
            Self::Lone | Self::CommitteeMember { .. } => {}
            Self::Follower { .. } => settings = settings.for_follower(),
        }
        settings.require_address_space_for_new_region()?;
        let topology = SequencerTopology::plan(&settings, &cores::allowed())?;
        Ok(ValidatedServerConfig { settings, topology })
    }

    fn new_startup(&self, settings: &ResolvedSettings) -> Result<Box<dyn RoleStartup>> {
        Ok(match self {
            Self::Lone => Box::new(LoneStartup::default()),
            Self::CommitteeMember { peers } => {
                Box::new(MemberStartup::new(settings, peers.clone())?)
            }
            Self::Follower { source } => Box::new(FollowerStartup::new(source.clone())),
        })
    }

    /// True if a server in this role ever runs a sequencer.
    pub(crate) fn can_order(&self) -> bool {
        !matches!(self, Self::Follower { .. })
    }

    /// True if the server's journal is one of several that together make an entry durable.
    fn is_replicated(&self) -> bool {
        matches!(self, Self::CommitteeMember { .. })
    }
}

/// A server that is going through start-up. If it is just dropped, it leaves its directory and
/// region as a crash would.
pub struct Startup {
    role: ServerRole,
    role_steps: Box<dyn RoleStartup>,
    context: StartupContext,
    /// The directory's journal, if it has one, until step 5 takes it.
    journal: Option<RecoveredJournal>,
    /// `None` once step 5 has taken it.
    write_backend: Option<Box<dyn JournalWriteBackend>>,
}

impl Startup {
    /// Steps 2 and 3. The caller must hold the directory's lock.
    pub fn begin(
        role: &ServerRole,
        config: ValidatedServerConfig,
        disk: Arc<dyn Disk>,
        write_backend: Box<dyn JournalWriteBackend>,
    ) -> Result<Self> {
        let ValidatedServerConfig { settings, topology } = config;
        let role_steps = role.new_startup(&settings)?;
        let survey = DataDirStartupSurvey::read(&disk, &settings)?;
        let mut startup = Self {
            role: role.clone(),
            role_steps,
            context: StartupContext {
                settings,
                topology,
                disk,
                region_file: survey.region_file,
            },
            journal: None,
            write_backend: Some(write_backend),
        };
        let known_synced = startup
            .role_steps
            .check_directory(&startup.context, survey.log_id)?;
        if let Some(log_id) = survey.log_id {
            match startup.load_journal(log_id, known_synced) {
                Ok(journal) => startup.journal = Some(journal),
                Err(error) if error.code() == ErrorCode::Damaged && role.is_replicated() => {
                    return Err(error.with_help(region_lifecycle::RECOPY_HELP));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(startup)
    }

    /// Steps 4 to 8. Returns `None` while step 4 waits for other servers, and must then be called
    /// again. It must not be called again after it has returned the server or an error.
    pub fn step(&mut self, now: ClockReading) -> Result<Option<ServerWithoutThreads>> {
        let journal = self.journal.as_ref();
        match self
            .role_steps
            .agree_on_history(&self.context, journal, now)?
        {
            Some(history) => self.finish(&history, now).map(Some),
            None => Ok(None),
        }
    }

    /// Ends a start-up that has failed or is no longer wanted, and tells other servers so.
    pub fn abandon(mut self) -> Result<()> {
        self.role_steps.abandon()
    }

    /// Steps 5 to 8.
    fn finish(
        &mut self,
        history: &AgreedLogHistory,
        now: ClockReading,
    ) -> Result<ServerWithoutThreads> {
        let (journal, mut state) = if self.context.settings.journal_enabled {
            let write_backend = self.write_backend.take().expect("start-up finishes once");
            let (journal, state) = self.fit_journal(history)?.open_for_writing(
                write_backend,
                &self.context.settings,
                self.role.is_replicated(),
            )?;
            (Some(journal), state)
        } else {
            let limits = self.context.settings.replay_limits();
            let empty = SavedSequencerState::default();
            let shards = self.shards().unwrap_or(1);
            (None, SequencerState::restore(limits, shards, &empty))
        };

        let context = &self.context;
        let ClaimedMemberSlot { region, background } =
            self.role_steps
                .claim_slot(context, journal.as_ref(), &mut state, now.wall)?;

        let remove_region = |_: &Error| region_lifecycle::remove_if_unused(&region);
        let mut agents = BackgroundAgents::new(&region, background, journal, &context.settings)
            .inspect_err(remove_region)?;
        let active = self
            .role_steps
            .activate(context, &region, &mut agents, state)
            .inspect_err(remove_region)?;
        Ok(ServerWithoutThreads::new(context, region, agents, active))
    }

    /// Returns a journal that is a prefix of the agreed history.
    fn fit_journal(&mut self, history: &AgreedLogHistory) -> Result<RecoveredJournal> {
        if let Some(checked) = self.journal.take() {
            if checked.log_id() == history.log_id && checked.end().seq <= history.last_shared_entry
            {
                return Ok(checked);
            }
            let (journal, end) = checked.into_journal_and_end();
            replication::truncate(&journal, end, history.last_shared_entry, history.log_id)?;
        }
        self.load_journal(history.log_id, 0)
    }

    fn load_journal(&self, log_id: u128, known_synced: u64) -> Result<RecoveredJournal> {
        let StartupContext { disk, settings, .. } = &self.context;
        RecoveredJournal::load(disk, log_id, known_synced, settings, self.shards())
    }

    /// The number of shards that the replayed state is divided into, if the server ever orders.
    fn shards(&self) -> Option<usize> {
        self.role
            .can_order()
            .then_some(self.context.topology.shards)
    }
}
