//! Gathers the cursor saves of many readers into few calls, so that the saves share entries and
//! syncs. While one call waits for the disk, the saves that arrive form the next call.

use std::collections::VecDeque;

use embarcadero_io::{BlockingPool, BlockingTask, SharedMutex, TaskCompleter};
use embarcadero_protocol::admin::{AdminCall, AdminReply, CursorMove, unexpected_reply};
use embarcadero_protocol::{Result, wire};

use super::LocalLog;

/// The most bytes of JSON in one call, which may have to travel to another member in one frame.
const MAX_CALL_BYTES: usize = wire::MAX_CALL_FRAME - wire::MAX_CONTROL_FRAME;

/// The cursor saves that wait for their turn. They take effect in the order in which they came.
#[derive(Clone, Default)]
pub struct CursorSaveQueue(SharedMutex<WaitingSaves>);

#[derive(Default)]
struct WaitingSaves {
    saves: VecDeque<WaitingSave>,
    /// True while a job in a pool is making calls.
    has_job: bool,
}

struct WaitingSave {
    cursor_move: CursorMove,
    completer: TaskCompleter<Result<AdminReply>>,
}

impl CursorSaveQueue {
    /// Queues a save. If the task is dropped, the save may be left out.
    pub fn save(
        &self,
        cursor_move: CursorMove,
        log: &LocalLog,
        pool: &BlockingPool,
    ) -> BlockingTask<Result<AdminReply>> {
        let (task, completer) = BlockingTask::pending();
        let mut waiting = self.0.lock();
        // While the server is stuck, callers that give up must not make the queue grow.
        if waiting.saves.len() == waiting.saves.capacity() {
            waiting.saves.retain(|save| !save.completer.is_abandoned());
            let len = waiting.saves.len();
            waiting.saves.reserve(len);
        }
        waiting.saves.push_back(WaitingSave {
            cursor_move,
            completer,
        });
        let needs_job = !std::mem::replace(&mut waiting.has_job, true);
        drop(waiting);
        if needs_job {
            let queue = self.clone();
            let log = log.clone();
            pool.run_in_turns(move || queue.make_next_call(&log));
        }
        task
    }

    /// Saves as many cursors as fit in one call. Returns false if none was waiting.
    fn make_next_call(&self, log: &LocalLog) -> bool {
        let mut moves = Vec::new();
        let mut completers = Vec::new();
        let mut bytes = 0;
        while bytes < MAX_CALL_BYTES {
            let mut waiting = self.0.lock();
            let Some(save) = waiting.saves.pop_front() else {
                waiting.has_job = !moves.is_empty();
                break;
            };
            bytes += serde_json::to_vec(&save.cursor_move).map_or(0, |json| json.len() + 1);
            if bytes > MAX_CALL_BYTES && !moves.is_empty() {
                waiting.saves.push_front(save);
                break;
            }
            moves.push(save.cursor_move);
            completers.push(save.completer);
        }
        if moves.is_empty() {
            return false;
        }
        let replies = reply_to_each(log.call(&AdminCall::SetCursors { moves }), completers.len());
        for (completer, reply) in completers.into_iter().zip(replies) {
            if let Some(waker) = completer.complete(reply) {
                waker.wake();
            }
        }
        true
    }
}

/// Turns the reply to a `SetCursors` call into the replies that `count` `SetCursor` calls would
/// get.
pub fn reply_to_each(reply: Result<AdminReply>, count: usize) -> Vec<Result<AdminReply>> {
    let error = match reply {
        Ok(AdminReply::Outcomes(outcomes)) if outcomes.len() == count => {
            let reply = |outcome: Option<_>| outcome.map_or(Ok(AdminReply::Done), Err);
            return outcomes.into_iter().map(reply).collect();
        }
        Ok(AdminReply::NotActive) => {
            return (0..count).map(|_| Ok(AdminReply::NotActive)).collect();
        }
        Ok(_) => unexpected_reply(),
        Err(error) => error,
    };
    (0..count).map(|_| Err(error.clone())).collect()
}
