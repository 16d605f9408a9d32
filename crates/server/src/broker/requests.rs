//! The calls of a multiplexed connection. They run at the same time, and each is answered when it
//! ends, so that no call waits for an earlier one.

use std::collections::VecDeque;
use std::task::Waker;

use embarcadero_io::BlockingTask;
use embarcadero_protocol::Result;
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::wire::{self, BrokerFrame, TrailingBytes, WireFrame};

use super::admin_proxy::{AuthorizedCall, encode_reply};
use super::context::BrokerContext;

/// The most calls, apart from cursor saves, that one connection has running or answered and unsent.
const MAX_RUNNING_CALLS: usize = 16;
/// No reply is added to a write buffer that has this many bytes.
const MAX_BUFFERED_BYTES: usize = 512 << 10;

/// A call with the id and the size of its `Request` frame.
struct AdminRequest<T> {
    id: u64,
    bytes: usize,
    call: T,
}

type RunningRequest = AdminRequest<BlockingTask<Result<AdminReply>>>;

/// The requests of one connection that have no response yet.
#[derive(Default)]
pub struct PendingRequests {
    waiting: VecDeque<AdminRequest<Result<AuthorizedCall>>>,
    running: Vec<RunningRequest>,
    /// Cursor saves end in the order in which they began.
    saves: VecDeque<RunningRequest>,
    bytes: usize,
}

impl PendingRequests {
    pub fn len(&self) -> usize {
        self.waiting.len() + self.running.len() + self.saves.len()
    }

    /// False while the client has sent more requests than the protocol allows.
    pub fn takes_frames(&self) -> bool {
        self.len() <= wire::MAX_REQUESTS && self.bytes <= wire::MAX_REQUEST_BYTES
    }

    /// True if a call waits for room in one of the broker's pools, which no event reports.
    pub fn needs_ticks(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Takes a request whose JSON has this many bytes. A refused call is answered in its turn.
    pub fn add(
        &mut self,
        id: u64,
        bytes: usize,
        call: Result<AuthorizedCall>,
        context: &BrokerContext,
    ) {
        self.bytes += bytes;
        match call {
            Ok(call) if call.is_cursor_save() => {
                let call = context.admin_proxy.forward(call, &context.log);
                self.saves.push_back(AdminRequest { id, bytes, call });
            }
            call => self.waiting.push_back(AdminRequest { id, bytes, call }),
        }
    }

    /// Appends the responses of the calls that have ended, and starts further calls. Returns true
    /// if there may be more once `out` has been sent.
    pub fn serve(&mut self, out: &mut Vec<u8>, context: &BrokerContext, waker: &Waker) -> bool {
        while let Some(save) = self.saves.front_mut()
            && out.len() < MAX_BUFFERED_BYTES
            && let Some(reply) = save.call.try_take(waker)
        {
            self.bytes -= save.bytes;
            respond(save.id, reply, out);
            self.saves.pop_front();
        }
        loop {
            self.running.retain_mut(|request| {
                let has_room = out.len() < MAX_BUFFERED_BYTES;
                let Some(reply) = has_room.then(|| request.call.try_take(waker)).flatten() else {
                    return true;
                };
                self.bytes -= request.bytes;
                respond(request.id, reply, out);
                false
            });
            if !self.start_calls(out, context) {
                return out.len() >= MAX_BUFFERED_BYTES && self.len() > 0;
            }
        }
    }

    /// Starts the waiting calls for which there is room. Returns true if there were any.
    fn start_calls(&mut self, out: &mut Vec<u8>, context: &BrokerContext) -> bool {
        let proxy = &context.admin_proxy;
        let has_room = |request: &mut AdminRequest<Result<AuthorizedCall>>| {
            !request
                .call
                .as_ref()
                .is_ok_and(|call| !proxy.has_room_for(call))
        };
        let running_before = self.running.len();
        while self.running.len() < MAX_RUNNING_CALLS
            && let Some(AdminRequest { id, bytes, call }) = self.waiting.pop_front_if(has_room)
        {
            match call {
                Ok(call) => {
                    let call = proxy.forward(call, &context.log);
                    self.running.push(AdminRequest { id, bytes, call });
                }
                Err(error) => {
                    self.bytes -= bytes;
                    respond(id, Err(error), out);
                }
            }
        }
        self.running.len() > running_before
    }
}

fn respond(id: u64, reply: Result<AdminReply>, out: &mut Vec<u8>) {
    let json = TrailingBytes(&encode_reply(reply));
    BrokerFrame::Response { id, json }.encode(out);
}
