//! Makes administrative calls over TCP, through any one broker.

use std::time::Duration;

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{BrokerPool, ConnectTo, RemoteLog};

/// A client for administrative calls. It keeps its broker connection from one call to the next.
pub struct RemoteAdminClient(BrokerPool);

impl RemoteAdminClient {
    pub fn new(remote: &RemoteLog, timeout: Duration) -> Result<Self> {
        BrokerPool::new(remote, ConnectTo::One, timeout).map(Self)
    }

    /// Makes a call and blocks for the reply. An error in the reply is returned as `Err`.
    pub fn call(&mut self, call: &AdminCall) -> Result<AdminReply> {
        self.exchange(call)?.into_result()
    }

    /// Makes a call and blocks for the reply. `Err` is a network error; the server's own errors are
    /// in the reply. If the connection breaks before the reply, only an idempotent call is retried.
    pub fn exchange(&mut self, call: &AdminCall) -> Result<AdminReply> {
        let json = serde_json::to_vec(call).map_err(Error::system("write JSON"))?;
        if json.len() >= wire::MAX_CALL_FRAME {
            return Err(Error::invalid(
                "a name in the call is far longer than any can be",
            ));
        }
        loop {
            let line = self.0.wait_for_connection()?;
            self.0.send(
                line,
                ClientFrame::Call {
                    json: TrailingBytes(&json),
                },
            );
            self.0.reset_silence(line, self.0.remote().clock.now());
            let reply = self.await_reply(line).inspect_err(|error| {
                // Close the connection, so that a late reply is not taken for the next call's.
                self.0
                    .disconnect(line, error.clone(), self.0.remote().clock.now());
            });
            match reply {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) if call.is_idempotent() => {}
                Err(error) if call.is_idempotent() || error.code() != ErrorCode::NoServer => {
                    return Err(error);
                }
                _ => {
                    let why = "the broker has not answered, so the call may or may not have been carried out";
                    return Err(Error::new(ErrorCode::OutcomeUnknown, why));
                }
            }
        }
    }

    /// Blocks for the reply. Returns `None` if the connection closes first.
    fn await_reply(&mut self, line: usize) -> Result<Option<AdminReply>> {
        self.0.block_on(|fleet, now| {
            fleet.maintain(now);
            fleet.flush();
            while let Some(frame) = fleet.next_frame(line, now) {
                if let BrokerFrame::Reply {
                    json: TrailingBytes(json),
                } = fleet.decode_frame(line, frame)
                {
                    return Ok(Some(Some(AdminReply::from_json(json))));
                }
            }
            fleet.disconnect_if_silent(line, now);
            Ok(fleet.next_event()?.map(|_| None))
        })
    }
}
