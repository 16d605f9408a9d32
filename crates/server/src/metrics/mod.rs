//! Serves metrics and health probes over HTTP, from threads that only read what the agents publish
//! anyway.

mod http;
mod page;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Weak};

use embarcadero_client::Log;
use embarcadero_io::Shared;
use embarcadero_io::net::tls::Acceptor;
use embarcadero_protocol::{Counter, Error, ErrorCode, Result, Tick};
use embarcadero_shm::Region;
use embarcadero_shm::Timed;
use http::{Response, Server};
use page::{CursorLags, Page};

use crate::admin::Admin;
use crate::{Liveness, Node, Sequencer};

/// Answers `/metrics`, `/live` and `/ready` until it is dropped.
pub struct Exporter {
    server: Server,
    sources: Shared<Sources>,
}

/// The parts of the process that the exporter reads to answer a request.
#[derive(Clone, Default)]
struct Sources {
    subject: Subject,
    liveness: Liveness,
    certificate: Option<Acceptor>,
    /// Whether only this host can reach the exporter.
    is_on_loopback: bool,
}

/// What the exporter's process is running.
#[derive(Clone, Default)]
enum Subject {
    #[default]
    Starting,
    Server {
        log: Log,
        admin: Weak<Admin>,
    },
    /// A process that runs only brokers. The log's metrics come from its server's exporter.
    Broker {
        log: Log,
    },
}

impl Exporter {
    /// Listens on `address`. The exporter answers that the server is starting until it is given a
    /// server to [`watch`](Self::watch).
    pub fn start(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .map_err(Error::system(&format!("serve metrics on {address}")))?;
        let bound = listener
            .local_addr()
            .map_err(Error::system("serve metrics"))?;
        let is_on_loopback = bound.ip().to_canonical().is_loopback();
        let sources = Shared::new(Sources {
            is_on_loopback,
            ..Sources::default()
        });
        let latest = sources.clone();
        let server = Server::start(listener, move |path| {
            let sources = latest.lock().clone();
            sources
                .answer(path)
                .unwrap_or_else(|error| Response::text(503, error.message()))
        })?;
        Ok(Self { server, sources })
    }

    /// The address on which the exporter listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// Reports on this sequencer from now on.
    pub fn watch(&self, Sequencer { node }: &Sequencer) {
        self.watch_node(node);
    }

    pub fn watch_node(&self, node: &Node) {
        let mut sources = self.sources.lock();
        sources.subject = Subject::Server {
            log: node.log.clone(),
            admin: Arc::downgrade(&node.admin),
        };
        sources.liveness = Liveness::of(node);
    }

    pub fn watch_broker(&self, log: Log) {
        self.sources.lock().subject = Subject::Broker { log };
    }

    pub fn watch_certificate(&self, certificate: Acceptor) {
        self.sources.lock().certificate = Some(certificate);
    }
}

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::NoServer, why)
}

fn running(admin: &Weak<Admin>) -> Result<Arc<Admin>> {
    let admin = admin.upgrade().filter(|admin| (admin.clerk.is_running)());
    admin.ok_or_else(|| unavailable("the server is stopping, or starting over"))
}

impl Sources {
    /// Answers a request. The caller turns an error into status 503.
    fn answer(&self, path: &str) -> Result<Response> {
        match path {
            "/metrics" => self.metrics(),
            "/live" if self.liveness.is_live() => Ok(Response::text(200, "ok")),
            "/live" => Err(unavailable("the server's main loop stands still")),
            "/ready" | "/health" => self.require_ready().map(|()| Response::text(200, "ok")),
            _ => Ok(Response::text(404, "there are /metrics, /live and /ready")),
        }
    }

    fn metrics(&self) -> Result<Response> {
        let page = match &self.subject {
            Subject::Starting => return Err(unavailable("the server is starting")),
            Subject::Server { log, admin } => {
                Some(gather(log, &*running(admin)?, self.is_on_loopback)?)
            }
            Subject::Broker { .. } => None,
        };
        let body = page::render(page, self.certificate.as_ref());
        Ok(Response {
            status: 200,
            content_type: Page::CONTENT_TYPE,
            body,
        })
    }

    /// Succeeds if a new publisher could get an acknowledgement. A reliable reader that holds
    /// publishers back does not count.
    fn require_ready(&self) -> Result<()> {
        let (log, seat) = match &self.subject {
            Subject::Starting => return Err(unavailable("the server is starting")),
            Subject::Server { log, admin } => {
                let region = &running(admin)?.clerk.region;
                // Check this first, because `log.status()` reads a file from that disk.
                if is_disk_stalled(region) {
                    return Err(unavailable("the disk does not respond"));
                }
                (log, region.member())
            }
            Subject::Broker { log } => (log, None),
        };
        let status = log.status()?;
        if status.region.is_deleted() {
            return Err(unavailable("the region has been deleted"));
        }
        if let Some(why) = status.durable_waits {
            return Err(unavailable(why));
        }
        match seat.and_then(|seat| status.members[seat].trouble()) {
            Some(trouble) => Err(unavailable(format!("this member {trouble}"))),
            None => Ok(()),
        }
    }
}

/// True if this server's own disk does not respond. The status cannot tell, since in a committee it
/// has the active member's counters.
fn is_disk_stalled(region: &Region) -> bool {
    region
        .seat_at(region.member().unwrap_or(0))
        .is_disk_stalled()
}

/// True if the sequencer's heartbeat advances within 200 epochs. A scrape matters most when the
/// sequencer is stuck, and must then skip the queries that would wait for it.
fn is_beating(admin: &Admin) -> bool {
    let seat = admin.clerk.region.seat();
    let before = seat.heartbeat();
    (0..200).any(|_| {
        std::thread::sleep(Tick::EPOCH);
        seat.heartbeat() != before
    })
}

fn gather(log: &Log, admin: &Admin, is_on_loopback: bool) -> Result<Page> {
    let region = &admin.clerk.region;
    let mut status = embarcadero_storage::local::read_status(region);
    if let Some(own) = region.member().map(|seat| region.seat_at(seat)) {
        let counters = own.total_counters();
        for counter in [
            Counter::DiskFull,
            Counter::JournalSyncs,
            Counter::JournalVoids,
        ] {
            status.counters[counter] = counters[counter];
        }
        status.sync_latency = own.latencies(Timed::Sync);
    }
    let is_disk_stalled = is_disk_stalled(region);
    let mut cursors = None;
    // Counting a cursor's lag can read the journal.
    if !is_disk_stalled && is_beating(admin) {
        cursors = admin.cursors().ok();
    }
    // A scraper shows no token, so it learns only the names that a broker on loopback would tell an
    // anonymous client.
    let shows_public_names = is_on_loopback && !region.policy().needs_tokens;
    let cursors = cursors.map(|mut cursors| {
        if !shows_public_names {
            cursors.private.append(&mut cursors.public);
        }
        let largest_other_lag = cursors.private.iter().map(|cursor| cursor.lag).max();
        let count = cursors.public.len() + cursors.private.len();
        CursorLags {
            count,
            named: cursors.public,
            largest_other_lag,
        }
    });
    let mut disk = None;
    // A network file system that hangs would block the scrape.
    if status.journal && !is_disk_stalled {
        disk = nix::sys::statvfs::statvfs(log.local()?.disk.location())
            .ok()
            .map(|it| {
                [it.blocks_available(), it.blocks()].map(|blocks| blocks * it.fragment_size())
            });
    }
    Ok(Page {
        status,
        cursors,
        disk,
        is_disk_stalled,
        seat: region.member(),
    })
}
