//! Makes administrative calls over TCP, through any one broker.

use std::time::Duration;

use embarcadero_protocol::admin::{Call, Reply};
use embarcadero_protocol::wire::{self, FromBroker, Rest, ToBroker};
use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{Fleet, Remote, Spread};

/// A client for administrative calls. It keeps its broker connection from one call to the next.
pub struct Caller(Fleet);

impl Caller {
    pub fn new(remote: &Remote, timeout: Duration) -> Result<Self> {
        Fleet::new(remote, Spread::One, timeout).map(Self)
    }

    /// Makes a call and blocks for the reply. An error in the reply is returned as `Err`.
    pub fn call(&mut self, call: &Call) -> Result<Reply> {
        self.exchange(call)?.into_result()
    }

    /// Makes a call and blocks for the reply. `Err` is a network error; the server's own errors are
    /// in the reply. If the connection breaks before the reply, only an idempotent call is retried.
    pub fn exchange(&mut self, call: &Call) -> Result<Reply> {
        let json = serde_json::to_vec(call).map_err(Error::system("write JSON"))?;
        if json.len() >= wire::MAX_CALL {
            return Err(Error::invalid(
                "a name in the call is far longer than any can be",
            ));
        }
        loop {
            let line = self.0.await_line()?;
            self.0.send(line, ToBroker::Call { json: Rest(&json) });
            self.0.expect(line, self.0.remote().stopwatch.now());
            let reply = self.await_reply(line).inspect_err(|error| {
                // Close the connection, so that a late reply is not taken for the next call's.
                self.0
                    .hang_up(line, error.clone(), self.0.remote().stopwatch.now());
            });
            match reply {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) if call.is_repeatable() => {}
                Err(error) if call.is_repeatable() || error.code() != ErrorCode::NoServer => {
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
    fn await_reply(&mut self, line: usize) -> Result<Option<Reply>> {
        self.0.block_on(|fleet, now| {
            fleet.maintain(now);
            fleet.flush();
            while let Some(frame) = fleet.pull(line, now) {
                if let FromBroker::Reply { json: Rest(json) } = fleet.frame(line, frame) {
                    return Ok(Some(Some(Reply::from_json(json))));
                }
            }
            fleet.hang_up_if_silent(line, now);
            Ok(fleet.change()?.map(|_| None))
        })
    }
}
