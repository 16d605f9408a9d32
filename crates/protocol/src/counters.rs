//! The sequencer's counters. Each agent publishes its own values in a counter block of the member
//! slot, and readers sum the blocks.

use std::ops::{Index, IndexMut};

macro_rules! counters {
    ($(#[doc = $doc:literal] $variant:ident = $name:literal,)*) => {
        /// Names a counter. The order of the variants is part of the region's layout.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $doc] $variant,)*
        }

        impl Counter {
            /// Every counter, with its name in `status`.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];

            /// A sentence that says what the counter counts. The metrics page shows it.
            pub fn description(self) -> &'static str {
                [$($doc,)*][self as usize].trim_start()
            }
        }
    };
}

counters! {
    /// Batches committed.
    Batches = "batches",
    /// Records committed.
    Records = "records",
    /// Batches that arrived ahead of an earlier one of their session.
    OutOfOrder = "out_of_order",
    /// Batches held now.
    Held = "held",
    /// Batches of Order 5 held now.
    Order5Held = "order5_held",
    /// Batches sent back for want of room.
    Returned = "returned",
    /// Copies of batches that were committed or held already.
    Duplicates = "duplicates",
    /// Headers refused.
    Refused = "refused",
    /// Gaps declared.
    Gaps = "gaps",
    /// Batches declared lost.
    Lost = "lost",
    /// Ranges asked for again, in Order 4.
    Order4RetryRequests = "order4_retry_requests",
    /// Ranges asked for again, in Order 5.
    Order5RetryRequests = "order5_retry_requests",
    /// Resent batches that reached an Order 5 session while it was waiting.
    Order5RetriesReceived = "order5_retries_received",
    /// Resent Order 5 batches that were still missing when they came.
    Order5RetriesSucceeded = "order5_retries_succeeded",
    /// Sessions invalidated.
    Invalidated = "invalidated",
    /// Held batches handed back because their session was invalidated.
    DroppedOnInvalidation = "dropped_on_invalidation",
    /// Sessions ended by a ban.
    Banned = "banned",
    /// Sessions opened.
    SessionsOpened = "sessions_opened",
    /// Sessions and named clients remembered now.
    Sessions = "sessions",
    /// Times that a shard had no room to remember a range, and chose the cautious answer.
    RangesExhausted = "ranges_exhausted",
    /// Times that a lane was quarantined.
    Quarantines = "quarantines",
    /// Entries that shadow mode found equal to the model's.
    ShadowChecked = "shadow_checked",
    /// Differences that shadow mode found.
    ShadowDifferences = "shadow_differences",
    /// Groups of entries written to the journal and synced.
    JournalSyncs = "journal_syncs",
    /// Entries journaled without their bytes, which were damaged in their lane.
    JournalVoids = "journal_voids",
    /// One while the journal waits for disk space.
    DiskFull = "disk_full",
    /// Batches that were answered with their key's first result.
    Deduplicated = "deduplicated",
    /// Streams beside the default one.
    Streams = "streams",
    /// Idempotency keys remembered now.
    Keys = "keys",
    /// Records in all streams since the log began.
    LogRecords = "log_records",
    /// Batches that reached a shard, whatever became of them.
    Admitted = "admitted",
    /// One while a follower reaches no broker of its log.
    CutOff = "cut_off",
}

const COUNT: usize = Counter::ALL.len();

/// A value for each [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CounterValues(pub [u64; COUNT]);

impl Index<Counter> for CounterValues {
    type Output = u64;

    #[inline]
    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for CounterValues {
    #[inline]
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}
