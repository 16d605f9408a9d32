//! Metrics and a health check over HTTP, from threads that only read what the agents publish anyway.

mod http;
mod page;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Weak};

use http::{Response, Server};
use page::Page;

use super::Node;
use super::admin::Admin;
use crate::client::admin::Reply;
use crate::protocol::{Counter, Counters, Latencies, Tick, Timed};
use crate::sys::Shared;
use crate::{Error, ErrorCode, Log, Result, Sequencer, Status};

/// Answers `/metrics` and `/health` until it is dropped.
pub struct Exporter {
    server: Server,
    subject: Shared<Option<Subject>>,
}

#[derive(Clone)]
struct Subject {
    log: Log,
    admin: Weak<Admin>,
}

impl Exporter {
    /// It says that the server is starting, until it is given one to [`watch`](Self::watch).
    pub fn start(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .map_err(Error::system(&format!("serve metrics on {address}")))?;
        let subject = Shared::new(None);
        let watched = subject.clone();
        Ok(Self {
            server: Server::start(listener, move |path| {
                let subject = watched.lock().clone();
                answer(path, subject.as_ref())
            })?,
            subject,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// Reports on this sequencer from now on.
    pub fn watch(&self, Sequencer { node }: &Sequencer) {
        self.watch_node(node);
    }

    pub(crate) fn watch_node(&self, node: &Node) {
        *self.subject.lock() =
            Some(Subject { log: node.log.clone(), admin: Arc::downgrade(&node.admin) });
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
        let (region, dir) = (&admin.clerk.region, self.log.local()?.disk.location());
        let mut status = Status::of(region);
        if let Some(own) = region.member().map(|seat| region.seat_at(seat)) {
            let counters = Counters::of(&own);
            for counter in [Counter::DiskFull, Counter::JournalSyncs, Counter::JournalVoids] {
                status.counters[counter] = counters[counter];
            }
            status.sync_latency = Latencies::of(&own, Timed::Sync);
        }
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
            body: Page { status, cursors, disk, seat: region.member() }.render(),
        })
    }

    /// Whether a new publisher could get an acknowledgement, but for a reliable reader that holds it back.
    fn health(&self, admin: &Admin) -> Result<Response> {
        let status = self.log.status()?;
        let own = admin.clerk.region.member().and_then(|seat| status.members[seat].trouble());
        let trouble = (status.region.is_deleted().then(|| "the region has been deleted".into()))
            .or(status.durable_waits)
            .or(own.map(|trouble| format!("this member {trouble}")));
        Ok(trouble
            .map_or_else(|| Response::text(200, "ok"), |trouble| Response::text(503, trouble)))
    }
}
