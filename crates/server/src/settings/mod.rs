//! The server's settings: one table gives their names, types, defaults and documentation.

mod cluster;
mod committee;
mod process_limits;
mod sizing;
mod value;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use cluster::ClusterSettings;
pub use committee::CommitteeSettings;
use committee::{MemberAddressesSetting, MemberNameSetting, MemberNamesSetting};
use embarcadero_io::net::HostPort;
use embarcadero_io::{HEALTH_CHECK_INTERVAL, IoBackend};
use embarcadero_kafka::topics::MAX_PARTITIONS;
use embarcadero_protocol::{
    BUCKETS, Error, MonotonicTime, Result, ServerPolicyForClients, StreamId,
};
use embarcadero_sequencer::SequencerLimits;
use embarcadero_shm::{Coherence, RegionGeometry};
pub use process_limits::ProcessLimits;
use value::{AbsolutePath, BoundedCountSetting, CpuCoreList, FilePermissions, OptionalSetting};
pub use value::{SettingType, SizeInBytes, TopologyShape, TuningProfile};

/// A larger file is not a settings file.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Defines [`ResolvedSettings`] from rows of the form `"key" field: Type = "default";`. A row's doc
/// comment is the text that `embarcadero config` prints. A second default after a `|` is the one in
/// the dedicated profile.
macro_rules! settings {
    ($(
        #[doc = $doc:literal]
        $key:literal $field:ident: $type:ty = $default:literal $(| $dedicated:literal)?;
    )*) => {
        /// Every setting, with its default filled in.
        #[derive(Clone, Debug)]
        pub struct ResolvedSettings {
            $(#[doc = $doc] pub $field: $type,)*
            /// The limits that the "auto" sizes follow.
            pub process: ProcessLimits,
        }

        const KEYS: &[&str] = &[$($key,)*];

        impl ResolvedSettings {
            fn defaults(profile: TuningProfile) -> Self {
                Self {
                    $($field: {
                        let texts = [$default $(, $dedicated)?];
                        let text = match profile {
                            TuningProfile::Shared => texts[0],
                            TuningProfile::Dedicated => texts[texts.len() - 1],
                        };
                        SettingType::parse(text).expect("the defaults are valid")
                    },)*
                    process: ProcessLimits::current(),
                }
            }

            /// Returns `None` if there is no such key. The error describes the accepted values.
            fn set(&mut self, key: &str, text: &str) -> Option<Result<(), String>> {
                match key {
                    $($key => Some(SettingType::parse(text).map(|value| self.$field = value)),)*
                    _ => match key.split_once(".members.")? {
                        ("committee", name) => Some(self.members.add(name, text)),
                        ("cluster", name) => Some(self.cluster_members.add(name, text)),
                        _ => None,
                    },
                }
            }

            /// Writes one line of TOML for each setting, with its documentation as a comment.
            fn write_toml(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(
                    let assignment = format!("{} = {}", $key, self.$field.to_toml());
                    writeln!(f, "{assignment:<36} #{}", $doc)?;
                )*
                Ok(())
            }
        }
    };
}

settings! {
    /// "dedicated" shortens the timers, and makes waiting threads spin.
    "profile" profile: TuningProfile = "shared";
    /// A devdax device, a directory, or a new file. "auto" is huge pages, else /dev/shm.
    "region.path" region_path: Option<PathBuf> = "auto";
    /// "auto" is the whole of a device, else 576 MiB or what fits.
    "region.size" region_size: Option<SizeInBytes> = "auto";
    /// Local publishers and brokers that can be attached at once.
    "region.lanes" lanes: BoundedCountSetting<1, { RegionGeometry::MAX_LANES as u32 }> = "32";
    /// "flush" writes cache lines back and invalidates them by hand.
    "region.coherence" coherence: Coherence = "coherent";
    /// The permissions of the region and the directory's files. Whoever can open them is trusted.
    "region.mode" file_mode: FilePermissions = "0600";
    /// Allows a device that holds other data to be formatted.
    "region.overwrite_device" overwrite_device: bool = "false";
    /// "fused" is one thread. "auto" is "fused" below 16 cores, or 8 named ones, unless more stages are asked for.
    "sequencer.topology" topology: Option<TopologyShape> = "auto";
    /// Agents that drain lanes.
    "sequencer.collectors" collectors: Option<BoundedCountSetting<1, 8>> = "auto";
    /// Agents that order sessions.
    "sequencer.shards" shards: Option<BoundedCountSetting<1, { BUCKETS as u32 }>> = "auto";
    /// The cores to pin agents to. "auto" takes the highest that are allowed.
    "sequencer.cores" cores: Option<CpuCoreList> = "auto";
    /// Checks every entry against a plain model, at a large cost in speed.
    "sequencer.shadow" shadow: bool = "false";
    /// With false, nothing is durable, and each start begins a new log.
    "journal.enabled" journal_enabled: bool = "true";
    /// The size of a journal file. It is a quarter of journal.retain_size at most.
    "journal.segment_size" segment_size: SizeInBytes = "64MiB";
    /// The oldest file is removed while the others hold this much.
    "journal.retain_size" retain_size: OptionalSetting<SizeInBytes> = "off";
    /// A file is removed once all of its entries are this old.
    "journal.retain_age" retain_age: OptionalSetting<Duration> = "off";
    /// The longest that removed records stay in the journal's files, counting only the time in which the server runs.
    "cleaner.max_delay" max_cleaning_delay: Duration = "1d";
    /// The cleaner's memory for the record keys of compacted streams. With less, compaction takes more passes.
    "cleaner.memory" cleaner_memory: SizeInBytes = "128MiB";
    /// "poll" is plain system calls. "auto" is "uring" unless io_uring is blocked.
    "io.backend" io_backend: Option<IoBackend> = "auto";
    /// A PEM file of a broker's certificate and its chain. With one, brokers speak only TLS.
    "tls.cert" tls_cert: OptionalSetting<AbsolutePath> = "off";
    /// A PEM file of the broker's private key.
    "tls.key" tls_key: OptionalSetting<AbsolutePath> = "off";
    /// The certificates by which members trust each other's brokers. With "off", those in tls.cert.
    "tls.ca" tls_ca: OptionalSetting<AbsolutePath> = "off";
    /// Brokers serve nobody without a token.
    "auth.required" auth_required: bool = "false";
    /// Connections to one broker. "auto" is 10000 or what fits.
    "broker.max_connections" max_connections: Option<BoundedCountSetting<1, { 1 << 20 }>> = "auto";
    /// Subscriptions on all of one broker's connections. "auto" is 50 for each connection that "auto" allows.
    "broker.max_subscriptions" max_subscriptions: Option<BoundedCountSetting<1, { 1 << 26 }>> = "auto";
    /// How long a connection may take to authenticate, or stand still in the middle of a frame.
    "broker.timeout" broker_timeout: Duration = "5s";
    /// One broker's memory for incoming frames over 128 KiB, and as much again for outgoing ones. "auto" is 256 MiB or what fits.
    "broker.large_frames" large_frames: Option<SizeInBytes> = "auto";
    /// Frames that a broker reads from one connection in 500 us.
    "broker.frames_per_epoch" frames_per_epoch: BoundedCountSetting<1, { u32::MAX }> = "10000";
    /// The HOST:PORT that Kafka's clients are told to connect to. "auto" is that of --kafka, with this host's name for 0.0.0.0.
    "kafka.advertise" kafka_advertise: Option<HostPort> = "auto";
    /// Creates a topic when a Kafka client that may create streams asks for one that does not exist.
    "kafka.auto_create" kafka_auto_create: bool = "false";
    /// The partitions of a new topic, unless the Kafka client gives a number.
    "kafka.partitions" kafka_partitions: BoundedCountSetting<1, MAX_PARTITIONS> = "1";
    /// The largest batch, and so the largest record. A quarter of a lane if that is less.
    "batch.max_size" max_batch: SizeInBytes = "4MiB";
    /// The time from the start of a hold to the first retry request. Later requests back off.
    "retry.first_request" first_retry: Duration = "20ms" | "500us";
    /// How long a publisher waits before it resends batches that are not yet ordered. The wait backs off.
    "retry.resend_after" resend_after: Duration = "250ms" | "5ms";
    /// The longest that an Order 4 batch is held before the gap below it is declared.
    "order4.hold" order4_hold: Duration = "1s" | "1.5ms";
    /// A client with more gaps than this in a minute is banned.
    "order4.ban_gaps" ban_gaps: BoundedCountSetting<1, { u32::MAX }> = "100";
    /// A client whose gaps in a minute hold more batches than this is banned.
    "order4.ban_batches" ban_batches: BoundedCountSetting<1, { u32::MAX }> = "10000";
    /// How long a ban lasts, rounded up to seconds.
    "order4.ban" ban_duration: Duration = "5m";
    /// How long an Order 5 session may wait without progress before it is invalidated.
    "order5.deadline" order5_deadline: Duration = "10s" | "15ms";
    /// Batches that one shard holds. More are returned to their publishers.
    "hold.per_shard" held_per_shard: BoundedCountSetting<1, { 1 << 24 }> = "100000";
    /// Batches that are held for one session.
    "hold.per_session" held_per_session: BoundedCountSetting<1, { u16::MAX as u32 }> = "1000";
    /// The most batches that a session may send ahead of its oldest batch without an outcome.
    "sessions.max_window" max_window: BoundedCountSetting<1, { u16::MAX as u32 }> = "10000";
    /// Open sessions and remembered client names, together. "auto" is 1,048,576 or what fits.
    "sessions.max" max_sessions: Option<BoundedCountSetting<1, { 1 << 27 }>> = "auto";
    /// How long an idle session is kept, rounded up to seconds.
    "sessions.ttl" session_ttl: Duration = "7d";
    /// How long an idle anonymous session over TCP is kept. Its publisher may have died unnoticed.
    "sessions.anonymous_ttl" anonymous_ttl: Duration = "10m";
    /// Streams beside "default". "auto" is 1,048,576 or what fits.
    "streams.max" max_streams: Option<BoundedCountSetting<1, { StreamId::MAX_SLOT }>> = "auto";
    /// Members of all private streams together. "auto" is 4,194,304 or what fits.
    "streams.max_members" max_members: Option<BoundedCountSetting<1, { 1 << 26 }>> = "auto";
    /// Ranges of erased records, in all streams together. A trim or a deletion frees those that it covers.
    "streams.max_erased" max_erased_ranges: BoundedCountSetting<1, { 1 << 30 }> = "4194304";
    /// Named cursors. "auto" is 2,097,152, or less with little memory.
    "cursors.max" max_cursors: Option<BoundedCountSetting<1, { 1 << 28 }>> = "auto";
    /// Idempotency keys in memory. Older keys are in files, or with the journal off, a new key is refused.
    "keys.max" max_keys: Option<BoundedCountSetting<1, { 1 << 28 }>> = "auto";
    /// How long an idempotency key lives, counting only the time in which a server runs.
    "keys.ttl" key_ttl: Duration = "7d";
    /// Each member's name, and the address of its broker. A member that has joined follows the list in its log instead.
    "cluster.members" cluster_members: MemberAddressesSetting = "{}";
    /// Which member of the cluster this server is. `serve --member` sets it.
    "cluster.member" cluster_member: OptionalSetting<MemberNameSetting> = "off";
    /// The members elect another leader after about twice this time without a word from theirs.
    "cluster.election_timeout" election_timeout: Duration = "500ms";
    /// Each member's name, and the address of its broker. Every member has the same list.
    "committee.members" members: MemberAddressesSetting = "{}";
    /// Which member this server is. `serve --member` sets it.
    "committee.member" member: OptionalSetting<MemberNameSetting> = "off";
    /// The journals that an entry must be in to be durable. "auto" is a majority.
    "committee.copies" copies: Option<BoundedCountSetting<1, { RegionGeometry::MAX_MEMBERS as u32 }>> = "auto";
    /// How long a member may be silent before it is taken for dead.
    "committee.dead_after" dead_after: Duration = "1s" | "5ms";
    /// The members are ranked anew after this many entries.
    "committee.range" ranking_range: BoundedCountSetting<1, { u32::MAX }> = "1048576";
    /// After each new ranking, the active member hands over to the best-ranked member.
    "committee.rotate" rotate: bool = "false";
    /// Members that a new region does not wait for. Entries that only they have are lost. `serve --without` sets it.
    "committee.without" without: MemberNamesSetting = "[]";
}

/// A server's settings. They display as the TOML that `embarcadero config` prints.
///
/// ```
/// let settings = embarcadero::Settings::default()
///     .with("profile", "dedicated")?
///     .with("region.size", "64MiB")?;
/// assert!(settings.to_string().contains("order4.hold = \"1.5ms\""));
/// # Ok::<(), embarcadero::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Keys and their values, in the order given. They are kept apart from the defaults, which
    /// depend on a profile that may be set later.
    overrides: Vec<(String, String)>,
}

impl Settings {
    /// Changes the settings that a TOML file names.
    pub fn with_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = std::fs::File::open(path)
            .and_then(|file| std::io::read_to_string(std::io::Read::take(file, MAX_FILE_BYTES + 1)))
            .map_err(|why| match why.kind() {
                std::io::ErrorKind::InvalidData => {
                    Error::file("read", path)("it is not UTF-8").with_help("save it as UTF-8")
                }
                _ => Error::file("read", path)(why),
            })?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::file("read", path)(
                "it is over 1 MiB, so it is not a settings file",
            ));
        }
        let table = text.trim_start_matches('\u{FEFF}').parse();
        let table =
            table.map_err(|error: toml::de::Error| Error::invalid(error.to_string().trim_end()));
        table
            .and_then(|table| self.with_table("", table))
            .map_err(|error| error.with_context(format_args!("{path:?}")))
    }

    /// Changes one setting.
    pub fn with(mut self, key: &str, value: &str) -> Result<Self> {
        let mut scratch = ResolvedSettings::defaults(TuningProfile::Shared);
        let value = value.trim();
        scratch
            .set(key, value)
            .ok_or_else(|| unknown_key_error(key))?
            .map_err(|expected| {
                Error::invalid(format!("{key} cannot be {value:?}: it takes {expected}"))
            })?;
        self.overrides.push((key.into(), value.into()));
        Ok(self)
    }

    /// Parses the settings that a server has printed. Lines that this build does not understand are
    /// skipped, since a newer server may have more settings.
    #[doc(hidden)]
    pub fn from_server_output(text: &str) -> Self {
        let mut settings = Self::default();
        for line in text.lines() {
            if let Ok(table) = line.parse()
                && let Ok(changed) = settings.clone().with_table("", table)
            {
                settings = changed;
            }
        }
        settings
    }

    fn with_table(mut self, prefix: &str, table: toml::Table) -> Result<Self> {
        for (key, value) in table {
            let key = format!("{prefix}{key}");
            self = match value {
                toml::Value::Table(table) => self.with_table(&(key + "."), table)?,
                toml::Value::String(text) => self.with(&key, &text)?,
                other => self.with(&key, &other.to_string())?,
            };
        }
        Ok(self)
    }

    /// Fills in the defaults of the chosen profile.
    #[doc(hidden)]
    pub fn resolve(&self) -> ResolvedSettings {
        let profile = self.resolve_in(TuningProfile::Shared).profile;
        self.resolve_in(profile)
    }

    fn resolve_in(&self, profile: TuningProfile) -> ResolvedSettings {
        let mut resolved = ResolvedSettings::defaults(profile);
        for (key, text) in &self.overrides {
            // `with` has checked the key and the value.
            let _ = resolved.set(key, text);
        }
        resolved
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.resolve().write_toml(f)
    }
}

fn unknown_key_error(key: &str) -> Error {
    // A key that lacks only its section counts as the nearest possible.
    let distance = |known: &&&str| match known.rsplit_once('.') {
        Some((_, name)) if name == key => 0,
        _ => strsim::damerau_levenshtein(key, known),
    };
    let nearest = KEYS
        .iter()
        .min_by_key(distance)
        .expect("there are settings");
    Error::invalid(format!("there is no setting {key:?}")).with_help(format!(
        "the nearest is {nearest:?}; `embarcadero config` lists them all"
    ))
}

impl ResolvedSettings {
    /// The limits and modes that a server publishes to the clients of its region.
    pub fn policy(&self, geometry: &RegionGeometry) -> ServerPolicyForClients {
        ServerPolicyForClients {
            max_record: self
                .max_batch
                .0
                .min(ServerPolicyForClients::largest_record(geometry.max_payload()).into())
                as u32,
            max_window: self.max_window.0 as u16,
            resend_after: self.resend_after,
            spin_only: self.profile == TuningProfile::Dedicated,
            has_journal: self.journal_enabled,
            needs_tokens: self.auth_required,
            is_follower: false,
            is_cluster: self.cluster_member.0.is_some(),
        }
    }

    /// The sequencer's limits for replaying the log, which needs no region.
    pub fn replay_limits(&self) -> SequencerLimits {
        let seconds = |time: Duration| time.as_secs_f64().ceil() as u32;
        let sizes = self.sizes();
        SequencerLimits {
            first_retry: self.first_retry,
            order4_hold: self.order4_hold,
            order5_deadline: self.order5_deadline,
            held_per_shard: self.held_per_shard.0,
            held_per_session: self.held_per_session.0,
            max_window: self.max_window.0 as u16,
            ban_gaps: self.ban_gaps.0,
            ban_batches: self.ban_batches.0,
            ban_seconds: seconds(self.ban_duration),
            ttl_seconds: seconds(self.session_ttl),
            orphan_seconds: seconds(self.anonymous_ttl.min(self.session_ttl)),
            max_sessions: sizes.sessions,
            max_streams: sizes.streams,
            max_members: sizes.members,
            max_erased_ranges: self.max_erased_ranges.0,
            max_keys: sizes.keys,
            key_ttl: self.key_ttl,
            lanes: 0,
            lane_slots: 0,
            lane_bytes: 0,
        }
    }

    /// The sequencer's limits in a region. Fails if the settings do not fit that region.
    pub fn limits(&self, geometry: &RegionGeometry) -> Result<SequencerLimits> {
        self.require_address_space(geometry.bytes())?;
        let RegionGeometry {
            lanes,
            lane_slots,
            lane_bytes,
            ..
        } = *geometry;
        let limits = SequencerLimits {
            lanes,
            lane_slots,
            lane_bytes,
            ..self.replay_limits()
        };
        if limits.max_outputs_per_input() > geometry.goi_slots as usize / 2 {
            let why = format!(
                "a region with room for {} entries cannot release {} held batches at once",
                geometry.goi_slots, limits.held_per_session
            );
            return Err(
                Error::invalid(why).with_help("lower hold.per_session, or raise region.size")
            );
        }
        Ok(limits)
    }

    /// Adapts the settings to a follower, whose region holds no entry and has no publisher.
    pub fn for_follower(self) -> Self {
        Self {
            region_path: None,
            region_size: Some(SizeInBytes(2 << 20)),
            lanes: BoundedCountSetting(1),
            member: OptionalSetting(None),
            cluster_member: OptionalSetting(None),
            journal_enabled: true,
            ..self
        }
    }

    /// The size of a journal segment. Retention removes whole segments, so a segment is a quarter
    /// of the retained size at most.
    pub fn segment_bytes(&self) -> u64 {
        self.segment_size
            .0
            .min(self.retain_size.0.map_or(u64::MAX, |size| size.0 / 4))
    }

    /// With retention by age, a new segment is started once the last one is this old.
    pub fn max_segment_age(&self) -> Option<Duration> {
        self.retain_age.0.map(|age| age / 4)
    }

    /// True if `cluster.members` lists any member.
    pub fn has_cluster(&self) -> bool {
        !self.cluster_members.0.is_empty()
    }

    pub fn park_timeouts(&self) -> ParkTimeouts {
        let mut quiescent = HEALTH_CHECK_INTERVAL;
        if self.member.0.is_some() {
            // A member's sequencer must also wake to advance its heartbeat.
            quiescent = (self.dead_after / 4).clamp(MonotonicTime::EPOCH, quiescent);
        }
        let shortest = self
            .first_retry
            .min(self.order4_hold)
            .min(self.order5_deadline);
        let with_deadlines = (shortest / 2).clamp(MonotonicTime::EPOCH, Duration::from_millis(10));
        ParkTimeouts {
            with_deadlines: with_deadlines.min(quiescent),
            quiescent,
        }
    }
}

/// How long an idle sequencer sleeps before it looks at its timers.
#[derive(Clone, Copy)]
pub struct ParkTimeouts {
    /// While it holds a batch, or waits for the journal or a reader.
    pub with_deadlines: Duration,
    pub quiescent: Duration,
}
