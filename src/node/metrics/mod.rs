//! Metrics and a health check over HTTP, from threads that only read what the agents publish anyway.

mod http;
mod page;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};

use http::{Response, Server};
use page::Page;

use super::admin::Admin;
use crate::client::admin::Reply;
use crate::protocol::{Counter, Tick};
use crate::{Error, ErrorCode, Log, Result, Sequencer, Status};

/// Answers `/metrics` and `/health` until it is dropped.
pub struct Exporter {
    server: Server,
    subject: Arc<OnceLock<Subject>>,
}

struct Subject {
    log: Log,
    admin: Weak<Admin>,
}

impl Exporter {
    /// It says that the server is starting, until it is given one to [`watch`](Self::watch).
    pub fn start(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .map_err(Error::system(&format!("serve metrics on {address}")))?;
        let subject = Arc::new(OnceLock::new());
        let watched = subject.clone();
        Ok(Self {
            server: Server::start(listener, move |path| answer(path, watched.get()))?,
            subject,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// Reports on this sequencer from now on.
    pub fn watch(&self, Sequencer { node }: &Sequencer) {
        self.subject
            .get_or_init(|| Subject { log: node.log.clone(), admin: Arc::downgrade(&node.admin) });
    }
}

fn answer(path: &str, subject: Option<&Subject>) -> Response {
    let respond = match path {
        "/metrics" => Subject::metrics,
        "/health" => Subject::health,
        _ => return Response::text(404, "there are /metrics and /health"),
    };
    let Some(subject) = subject else { return Response::text(503, "the server is starting") };
    let admin = subject.admin.upgrade().filter(|admin| (admin.clerk.is_running)());
    let admin = admin.ok_or_else(|| Error::new(ErrorCode::NoServer, "the server is stopping"));
    admin
        .and_then(|admin| respond(subject, &admin))
        .unwrap_or_else(|error| Response::text(503, error))
}

/// A scrape matters most when the sequencer is stuck, and must then not wait for it.
fn is_beating(admin: &Admin) -> bool {
    let seat = admin.clerk.region.seat();
    let before = seat.heartbeat();
    (0..200).any(|_| {
        std::thread::sleep(Tick::EPOCH);
        seat.heartbeat() != before
    })
}

impl Subject {
    fn metrics(&self, admin: &Admin) -> Result<Response> {
        let (status, dir) = (Status::of(&admin.clerk.region), self.log.local()?.disk.location());
        let cursors = match is_beating(admin).then(|| admin.cursors()) {
            Some(Ok(Reply::Cursors(cursors))) => Some(cursors),
            _ => None,
        };
        let disk = nix::sys::statvfs::statvfs(dir).ok().filter(|_| status.journal);
        let disk = disk.map(|it| {
            [it.blocks_available(), it.blocks()].map(|blocks| blocks * it.fragment_size())
        });
        Ok(Response {
            status: 200,
            content_type: Page::CONTENT_TYPE,
            body: Page { status, cursors, disk }.render(),
        })
    }

    /// Whether a new publisher could get an acknowledgement, but for a reliable reader that holds it back.
    fn health(&self, _: &Admin) -> Result<Response> {
        let status = self.log.status()?;
        Ok(match status.region.is_deleted() {
            true => Response::text(503, "the region has been deleted"),
            _ if status.counters[Counter::DiskFull] > 0 => Response::text(503, "the disk is full"),
            _ => Response::text(200, "ok"),
        })
    }
}
