//! Makes administrative calls over TCP, through any one broker.

use std::time::Duration;

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};

use super::{BrokerConnectPolicy, BrokerPool, RemoteLog};

/// A client for administrative calls. It keeps its broker connection from one call to the next.
pub struct RemoteAdminClient {
    pool: BrokerPool,
}

/// How the wait for a call's reply has ended.
enum AdminCallOutcome {
    Replied(AdminReply),
    Disconnected,
}

impl RemoteAdminClient {
    /// Returns a client that connects at its first call, and waits `timeout` for a sign of life.
    pub fn new(remote: &RemoteLog, timeout: Duration) -> Result<Self> {
        let pool = BrokerPool::new(remote, BrokerConnectPolicy::One, timeout)?;
        Ok(Self { pool })
    }

    /// Makes a call and blocks for the reply. An error in the reply is returned as `Err`.
    pub fn call(&mut self, call: &AdminCall) -> Result<AdminReply> {
        self.exchange(call)?.into_result()
    }

    /// Makes a call and blocks for the reply. `Err` is a network error; the server's own errors are
    /// in the reply. If the connection breaks before the reply, only an idempotent call is retried.
    pub fn exchange(&mut self, call: &AdminCall) -> Result<AdminReply> {
        let json = encode_call(call)?;
        loop {
            let broker = self.pool.wait_for_connection()?;
            let frame = ClientFrame::Call {
                json: TrailingBytes(&json),
            };
            self.pool.send(broker, frame);
            self.pool.reset_silence(broker, self.now());
            match self.wait_for_reply(broker) {
                Ok(AdminCallOutcome::Replied(reply)) => return Ok(reply),
                Ok(AdminCallOutcome::Disconnected) if call.is_idempotent() => {}
                Ok(AdminCallOutcome::Disconnected) => return Err(outcome_unknown()),
                Err(error) => {
                    // Close the connection, so that a late reply is not taken for the next call's.
                    self.pool.disconnect(broker, error.clone(), self.now());
                    if error.code() == ErrorCode::NoServer && !call.is_idempotent() {
                        return Err(outcome_unknown());
                    }
                    return Err(error);
                }
            }
        }
    }

    fn wait_for_reply(&mut self, broker: usize) -> Result<AdminCallOutcome> {
        self.pool.block_on(|pool, now| {
            pool.maintain(now);
            pool.flush();
            while let Some(frame) = pool.next_frame(broker, now) {
                if let BrokerFrame::Reply {
                    json: TrailingBytes(json),
                } = pool.decode_frame(broker, frame)
                {
                    return Ok(Some(AdminCallOutcome::Replied(AdminReply::from_json(json))));
                }
            }
            pool.disconnect_if_silent(broker, now);
            // The pool has one connection, so any event means that the connection has closed.
            Ok(pool.next_event()?.map(|_| AdminCallOutcome::Disconnected))
        })
    }

    fn now(&self) -> MonotonicTime {
        self.pool.remote().clock.now()
    }
}

/// The JSON of a call. Fails if that does not fit in a frame.
pub(super) fn encode_call(call: &AdminCall) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(call).map_err(Error::system("write JSON"))?;
    // Only a committee's member sends a listener's call, to the active member.
    let limit = match call {
        AdminCall::Kafka { .. } => wire::MAX_INTERNAL_CALL,
        _ => wire::MAX_CALL_FRAME,
    };
    // The frame also has its kind, and a request's id.
    if 1 + size_of::<u64>() + json.len() > limit {
        return Err(Error::invalid(
            "the call is too large to send, because a name in it is far over the limit",
        ));
    }
    Ok(json)
}

pub(super) fn outcome_unknown() -> Error {
    let message = "the broker has not answered, so the call may or may not have been carried out";
    Error::new(ErrorCode::OutcomeUnknown, message)
}
