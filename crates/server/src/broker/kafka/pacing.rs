//! Makes a connection's requests wait for its token's rate.
//!
//! A request waits before it is given any memory, until the bytes that the token has had so far are
//! paid for. Each response asks the producer to pause, which only some clients do. Kafka's protocol
//! has no pulse, so a client gives up a request that waits for long, and sends it again on a new
//! connection. The first copy must then not be appended.

use embarcadero_io::net::FramedSocket;
use embarcadero_kafka::api::Api;
use embarcadero_kafka::produce::ProduceRequest;
use embarcadero_protocol::MonotonicTime;

use crate::broker::auth::Principal;

#[derive(Default)]
pub struct RequestPacer {
    /// When the next request may go.
    due: Option<MonotonicTime>,
    /// Since when requests have waited without a break. None of them is much older than this.
    backlog_since: Option<MonotonicTime>,
}

impl RequestPacer {
    /// True while the socket's next frame must wait.
    pub fn is_over_rate(
        &mut self,
        socket: &FramedSocket,
        principal: &Principal,
        now: MonotonicTime,
    ) -> bool {
        let (_, start) = socket.peek_frame().expect("the frame has begun");
        let limiter = match Api::of_frame(start) {
            Some(Ok(Api::Produce)) => principal.write_rate(),
            Some(Ok(Api::JoinGroup | Api::SyncGroup | Api::OffsetCommit | Api::OffsetDelete)) => {
                principal.kafka_group_rate()
            }
            _ => None,
        };
        let Some(limiter) = limiter else {
            return false;
        };
        let due = *self
            .due
            .get_or_insert_with(|| limiter.reserve(0, now).start);
        if now < due {
            self.backlog_since.get_or_insert(now);
        }
        now < due
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog_since.is_some()
    }

    /// True if the client may have given up the request, which is the socket's next frame. The
    /// close can be on its way, or lie unseen behind later requests, so half the request's time
    /// counts.
    pub fn may_be_given_up(
        &self,
        request: &ProduceRequest,
        socket: &FramedSocket,
        now: MonotonicTime,
    ) -> bool {
        let is_resent_blindly = request.wants_response && !request.is_idempotent;
        let Some(since) = self.backlog_since.filter(|_| is_resent_blindly) else {
            return false;
        };
        socket.has_peer_closed() || now.since(since) > request.timeout / 2
    }

    /// Notes that a frame has been taken from the socket.
    pub fn finish_request(&mut self, socket: &FramedSocket) {
        self.due = None;
        if socket.unread().is_empty() {
            self.backlog_since = None;
        }
    }
}
