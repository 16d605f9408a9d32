//! Serves metrics and health probes over HTTP, from threads that only read what the agents publish
//! anyway.

mod http;
mod sample;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::SharedMutex;
use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_protocol::{Counter, Error, MonotonicTime, Result};
use embarcadero_shm::{LatencyKind, Region};
use embarcadero_storage::local_log::read_status;

use self::http::{HttpResponse, HttpServer};
use self::sample::MetricsSample;
use crate::admin::AdminService;
use crate::broker::BrokerStatsProbe;
use crate::{Broker, LivenessProbe, RunningServer, Sequencer};

/// How long a scrape waits for the brokers. A broker that is stuck is left out.
const BROKER_TIMEOUT: Duration = Duration::from_millis(500);

/// Answers `/metrics`, `/live` and `/ready` until it is dropped.
pub struct MetricsExporter {
    server: HttpServer,
    sources: SharedMutex<MetricsSources>,
}

/// The parts of the process that the exporter reads to answer a request.
#[derive(Clone, Default)]
struct MetricsSources {
    process: MonitoredProcessKind,
    liveness: LivenessProbe,
    certificate: Option<TlsAcceptor>,
    /// The process's brokers, each with its address.
    brokers: Vec<(SocketAddr, BrokerStatsProbe)>,
    /// Whether only this host can reach the exporter.
    is_on_loopback: bool,
}

/// What the exporter's process is running.
#[derive(Clone, Default)]
enum MonitoredProcessKind {
    #[default]
    Starting,
    Server {
        log: Log,
        admin: Weak<AdminService>,
    },
    /// A process that runs only brokers. The log's metrics come from its server's exporter.
    Broker {
        log: Log,
    },
}

impl MetricsExporter {
    /// Listens on `address`. The exporter answers that the server is starting until it is given a
    /// server to [`watch`](Self::watch).
    pub fn start(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .map_err(Error::system(&format!("serve metrics on {address}")))?;
        let bound = listener
            .local_addr()
            .map_err(Error::system("serve metrics"))?;
        let is_on_loopback = bound.ip().to_canonical().is_loopback();
        let sources = SharedMutex::new(MetricsSources {
            is_on_loopback,
            ..MetricsSources::default()
        });
        let latest = sources.clone();
        let server = HttpServer::start(listener, move |path| {
            let sources = latest.lock().clone();
            sources
                .answer(path)
                .unwrap_or_else(|error| HttpResponse::text(503, error.message()))
        })?;
        Ok(Self { server, sources })
    }

    /// The address on which the exporter listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// Reports on this sequencer from now on.
    pub fn watch(&self, Sequencer { server }: &Sequencer) {
        self.watch_server(&server.view());
    }

    pub fn watch_server(&self, server: &RunningServer) {
        let mut sources = self.sources.lock();
        sources.process = MonitoredProcessKind::Server {
            log: server.log.clone(),
            admin: Arc::downgrade(server.admin),
        };
        sources.liveness = LivenessProbe::of(server);
    }

    /// Reports on a process that runs only brokers for `log`.
    pub fn watch_broker(&self, log: Log) {
        self.sources.lock().process = MonitoredProcessKind::Broker { log };
    }

    /// Adds the figures of these brokers to the metrics.
    pub fn watch_listeners(&self, brokers: &[Broker]) {
        let probe = |broker: &Broker| (broker.address(), broker.thread.stats_probe.clone());
        self.sources.lock().brokers = brokers.iter().map(probe).collect();
    }

    /// Adds the certificate's expiry to the metrics.
    pub fn watch_certificate(&self, certificate: TlsAcceptor) {
        self.sources.lock().certificate = Some(certificate);
    }
}

fn running_admin(admin: &Weak<AdminService>) -> Result<Arc<AdminService>> {
    let admin = admin.upgrade().filter(|admin| (admin.writer.is_running)());
    admin.ok_or_else(|| Error::unavailable("the server is stopping, or starting over"))
}

impl MetricsSources {
    /// Answers a request. The caller turns an error into status 503.
    fn answer(&self, path: &str) -> Result<HttpResponse> {
        match path {
            "/metrics" => self.metrics(),
            "/live" if self.liveness.is_live() => Ok(HttpResponse::text(200, "ok")),
            "/live" => Err(Error::unavailable("the server's main loop stands still")),
            "/ready" | "/health" => self.require_ready().map(|()| HttpResponse::text(200, "ok")),
            _ => Ok(HttpResponse::text(
                404,
                "no such path; try /metrics, /live or /ready",
            )),
        }
    }

    fn metrics(&self) -> Result<HttpResponse> {
        let asked: Vec<_> = self
            .brokers
            .iter()
            .map(|(address, probe)| (*address, probe.ask()))
            .collect();
        let deadline = Instant::now() + BROKER_TIMEOUT;
        let server_sample = match &self.process {
            MonitoredProcessKind::Starting => {
                return Err(Error::unavailable("the server is starting"));
            }
            MonitoredProcessKind::Server { log, admin } => {
                Some(sample(log, &*running_admin(admin)?, self.is_on_loopback)?)
            }
            MonitoredProcessKind::Broker { .. } => None,
        };
        let mut brokers = Vec::new();
        for (address, answer) in asked {
            if let Ok(stats) =
                answer.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                brokers.push((address, stats));
            }
        }
        let body = sample::render(server_sample, brokers, self.certificate.as_ref());
        Ok(HttpResponse {
            status: 200,
            content_type: MetricsSample::CONTENT_TYPE,
            body,
        })
    }

    /// Succeeds if a new publisher could get an acknowledgement. A reliable reader that holds
    /// publishers back does not count.
    fn require_ready(&self) -> Result<()> {
        let (log, member) = match &self.process {
            MonitoredProcessKind::Starting => {
                return Err(Error::unavailable("the server is starting"));
            }
            MonitoredProcessKind::Server { log, admin } => {
                let region = &running_admin(admin)?.writer.region;
                // Check this first, because `log.status()` reads a file from that disk.
                if is_disk_stalled(region) {
                    return Err(Error::unavailable("the disk does not respond"));
                }
                (log, region.member())
            }
            MonitoredProcessKind::Broker { log } => (log, None),
        };
        let status = log.status()?;
        if status.is_region_deleted() {
            return Err(Error::unavailable("the region has been deleted"));
        }
        let member = member.or(status.cluster_member_index());
        if status.cluster_member.is_some() && member.is_none() {
            return Err(Error::unavailable(
                "this server is not a member of the cluster",
            ));
        }
        if let Some(why) = status.durable_waits {
            return Err(Error::unavailable(why));
        }
        match member.and_then(|member| status.members[member].journal_problem()) {
            Some(problem) => Err(Error::unavailable(format!("this member {problem}"))),
            None => Ok(()),
        }
    }
}

/// True if this server's own disk does not respond. The status cannot tell, since in a committee it
/// has the active member's counters.
fn is_disk_stalled(region: &Region) -> bool {
    region
        .member_slot(region.member().unwrap_or(0))
        .is_disk_stalled()
}

/// True if the sequencer's heartbeat advances within 200 epochs. A scrape matters most when the
/// sequencer is stuck, and must then skip the queries that would wait for it.
fn has_sequencer_heartbeat(admin: &AdminService) -> bool {
    let slot = admin.writer.region.active_slot();
    let before = slot.heartbeat();
    (0..200).any(|_| {
        admin.writer.region.work_doorbell().ring();
        std::thread::sleep(MonotonicTime::EPOCH);
        slot.heartbeat() != before
    })
}

/// Reads the server's state for one scrape, and skips whatever could block.
fn sample(log: &Log, admin: &AdminService, is_on_loopback: bool) -> Result<MetricsSample> {
    let region = &admin.writer.region;
    let mut status = read_status(region);
    // The status has the active member's counters. Those of the journal must be this server's own.
    if let Some(own_slot) = region.member().map(|member| region.member_slot(member)) {
        let counters = own_slot.total_counters();
        for counter in [
            Counter::DiskFull,
            Counter::JournalSyncs,
            Counter::JournalVoids,
        ] {
            status.counters[counter] = counters[counter];
        }
        status.sync_latency = own_slot.latencies(LatencyKind::Sync);
    }
    if let Some(cluster) = &admin.cluster {
        cluster.complete_status(&mut status);
    }
    let member_slot = region.member().or(status.cluster_member_index());
    let is_disk_stalled = is_disk_stalled(region);
    let mut cursors = None;
    let mut groups = Vec::new();
    // Counting a cursor's lag can read the journal.
    if !is_disk_stalled && has_sequencer_heartbeat(admin) {
        // A scraper shows no token, so it learns only the names that a broker on loopback would
        // tell an anonymous client.
        let shows_public_names = is_on_loopback && !region.policy().needs_tokens;
        cursors = admin.cursor_lags(shows_public_names).ok();
        groups = admin
            .groups_for_metrics(shows_public_names)
            .unwrap_or_default();
    }
    let mut disk = None;
    // A network file system that hangs would block the scrape.
    if status.journal && !is_disk_stalled {
        disk = log.local()?.disk.space();
    }
    Ok(MetricsSample {
        status,
        cursors,
        groups,
        disk,
        is_disk_stalled,
        member_slot,
    })
}
