//! The agent that looks idempotency keys up in their files, so that the GOI writer never waits for
//! the disk. It has a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{ClockReading, MonotonicTime};
use embarcadero_sequencer::keys::{SharedStoredKeys, StoredKeyAnswer, StoredKeyRequest};
use embarcadero_shm::Doorbell;

use super::Agent;

/// The most lookups that have been asked for, and whose answers have not been collected.
const MAX_OUTSTANDING: usize = 1024;
/// The GOI writer is woken at least once for this many answers.
const LOOKUPS_PER_STEP: usize = 32;
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The GOI writer's end of the rings. Each request has a ticket, which comes back with its answer.
pub struct KeyLookupClient {
    requests: rtrb::Producer<(u64, StoredKeyRequest)>,
    answers: rtrb::Consumer<(u64, StoredKeyAnswer)>,
    outstanding: usize,
    agent: Doorbell,
}

impl KeyLookupClient {
    pub fn has_room(&self) -> bool {
        self.outstanding < MAX_OUTSTANDING
    }

    /// There must be [room](Self::has_room).
    pub fn request(&mut self, ticket: u64, request: StoredKeyRequest) {
        let pushed = self.requests.push((ticket, request));
        pushed.expect("the ring has room for every outstanding request");
        self.outstanding += 1;
        self.agent.ring();
    }

    pub fn next_answer(&mut self) -> Option<(u64, StoredKeyAnswer)> {
        let answer = self.answers.pop().ok()?;
        self.outstanding -= 1;
        Some(answer)
    }
}

pub struct KeyLookupAgent {
    keys: Arc<SharedStoredKeys>,
    requests: rtrb::Consumer<(u64, StoredKeyRequest)>,
    answers: rtrb::Producer<(u64, StoredKeyAnswer)>,
    writer: Doorbell,
    next_error_log_at: MonotonicTime,
}

impl KeyLookupAgent {
    /// `own` and `writer` wake the threads of this agent and of the GOI writer.
    pub fn new(
        keys: Arc<SharedStoredKeys>,
        own: Doorbell,
        writer: Doorbell,
    ) -> (Self, KeyLookupClient) {
        let (request_sender, requests) = rtrb::RingBuffer::new(MAX_OUTSTANDING);
        let (answer_sender, answers) = rtrb::RingBuffer::new(MAX_OUTSTANDING);
        let agent = Self {
            keys,
            requests,
            answers: answer_sender,
            writer,
            next_error_log_at: MonotonicTime(0),
        };
        let client = KeyLookupClient {
            requests: request_sender,
            answers,
            outstanding: 0,
            agent: own,
        };
        (agent, client)
    }
}

impl Agent for KeyLookupAgent {
    /// Unlike the other agents' steps, this one waits for the disk.
    fn step(&mut self, now: ClockReading) -> bool {
        let mut answered = 0;
        while answered < LOOKUPS_PER_STEP
            && let Ok((ticket, request)) = self.requests.pop()
        {
            let (answer, result) = self.keys.look_up(request);
            if let Err(error) = result
                && now.monotonic >= self.next_error_log_at
            {
                tracing::error!("refusing a batch, since its key cannot be looked up: {error}");
                self.next_error_log_at = now.monotonic + ERROR_LOG_INTERVAL;
            }
            let pushed = self.answers.push((ticket, answer));
            pushed.expect("the ring has room for every outstanding answer");
            answered += 1;
        }
        if answered > 0 {
            self.writer.ring();
        }
        answered > 0
    }
}
