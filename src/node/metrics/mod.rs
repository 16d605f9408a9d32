//! Metrics and a health check over HTTP, from threads that only read what the agents publish anyway.

mod http;
mod page;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};

use http::{Response, Server};
use page::Page;

use super::admin::Admin;
use crate::client::admin::Reply;
use crate::protocol::Counter;
use crate::sys::cores;
use crate::{Error, ErrorCode, Log, Result, Sequencer, Status};

/// Answers `/metrics` and `/health` until it is dropped.
pub struct Exporter {
    server: Server,
    subject: Arc<OnceLock<Subject>>,
}

struct Subject {
    log: Log,
    admin: Weak<Admin>,
    spare_cores: Vec<usize>,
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
        let (log, admin, spare_cores) =
            (node.log.clone(), Arc::downgrade(&node.admin), node.spare_cores.clone());
        self.subject.get_or_init(|| Subject { log, admin, spare_cores });
    }
}

fn answer(path: &str, subject: Option<&Subject>) -> Response {
    let respond = match path {
        "/metrics" => Subject::metrics,
        "/health" => Subject::health,
        _ => return Response::text(404, "there are /metrics and /health"),
    };
    let Some(subject) = subject else { return Response::text(503, "the server is starting") };
    cores::confine(&subject.spare_cores);
    let admin = subject.admin.upgrade().filter(|admin| (admin.clerk.is_running)());
    let admin = admin.ok_or_else(|| Error::new(ErrorCode::NoServer, "the server is stopping"));
    admin
        .and_then(|admin| respond(subject, &admin))
        .unwrap_or_else(|error| Response::text(503, error))
}

impl Subject {
    fn metrics(&self, admin: &Admin) -> Result<Response> {
        let (status, dir) = (Status::of(&admin.clerk.region), self.log.local()?.disk.location());
        let cursors = match admin.cursors() {
            Ok(Reply::Cursors(cursors)) => cursors,
            _ => Vec::new(),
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
        Ok(match status.region.path.try_exists() {
            Ok(false) => Response::text(503, "the region has been deleted"),
            _ if status.counters[Counter::DiskFull] > 0 => Response::text(503, "the disk is full"),
            _ => Response::text(200, "ok"),
        })
    }
}
