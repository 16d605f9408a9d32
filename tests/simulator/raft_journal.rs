//! Cuts the power of a cluster's member before each of its writes in turn, and checks that its Raft
//! log keeps what it has acknowledged.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{Entry, LaneHeaderPosition, LaneId, LogTimestamp, PayloadRef, crc32c};
use embarcadero_server::cluster::storage::{AppliedPoint, RaftJournal, StoredMemberState};
use embarcadero_server::cluster::types::{
    EntryPayload, LeaderId, LogId, RaftEntry, RaftProposal, Vote,
};
use embarcadero_shm::crash;
use embarcadero_storage::journal::{Disk, JournalCatalog, LogPosition};
use embarcadero_storage::replication::ReplicatedChunkBuilder;
use fastrand::Rng;

use crate::disk::{DeferredWriteBackend, SimulatedDisk};

/// Small enough for appends and truncations to cross segments.
const SEGMENT_BYTES: u64 = 4096;
const STEPS: usize = 30;

/// A member's journal, and what the member has promised about it.
struct ModelledMember {
    disk: SimulatedDisk,
    random: Rng,
    journal: Option<RaftJournal>,
    /// Every entry that may be on disk, with the log's position after it.
    entries: Vec<(RaftEntry, LogPosition)>,
    /// How many of the entries must be on disk, and how many of those are committed.
    acknowledged: usize,
    committed: usize,
    /// The latest term, and the term of the last vote that has been reported as stored.
    term: u64,
    voted_term: u64,
}

impl ModelledMember {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let disk = SimulatedDisk::new(random.fork());
        let shared: Arc<dyn Disk> = Arc::new(disk.clone());
        JournalCatalog::open(&shared, 1).unwrap();
        StoredMemberState::new(1, 0, "a", 1, AppliedPoint::default())
            .write(&disk)
            .unwrap();
        Self {
            disk,
            random,
            journal: None,
            entries: Vec::new(),
            acknowledged: 0,
            committed: 0,
            term: 0,
            voted_term: 0,
        }
    }

    fn journal(&mut self) -> &mut RaftJournal {
        self.journal.as_mut().unwrap()
    }

    /// Recovers the journal, and compares it with the promises.
    fn open(&mut self) {
        let disk: Arc<dyn Disk> = Arc::new(self.disk.clone());
        let state = StoredMemberState::read(&*disk).unwrap().unwrap();
        let voted_term = state.vote.map_or(0, |vote| vote.leader_id().term);
        assert!(
            (self.voted_term..=self.term).contains(&voted_term),
            "a vote is lost"
        );
        let backend = Box::new(DeferredWriteBackend::new(self.random.fork()));
        let (journal, term_ends) = RaftJournal::open(&disk, state, backend, SEGMENT_BYTES).unwrap();
        let found = match journal.synced() {
            Some(last) => journal.files.read_entries(0, last, usize::MAX).unwrap(),
            None => Vec::new(),
        };
        assert!(
            found.len() >= self.acknowledged,
            "an acknowledged entry is lost"
        );
        assert!(found.len() <= self.entries.len(), "a removed entry is back");
        self.entries.truncate(found.len());
        for (found, (expected, _)) in found.iter().zip(&self.entries) {
            assert!(
                postcard::to_allocvec(found) == postcard::to_allocvec(expected),
                "{found} differs"
            );
        }
        assert_eq!(term_ends, self.term_ends());
        assert_eq!(journal.writer.end(), self.end());
        // The member now tells the leader that it has these entries.
        self.acknowledged = found.len();
        self.journal = Some(journal);
    }

    fn end(&self) -> LogPosition {
        self.entries.last().map(|(_, end)| *end).unwrap_or_default()
    }

    fn term_ends(&self) -> Vec<LogId> {
        let terms = self
            .entries
            .chunk_by(|a, b| a.0.log_id.leader_id == b.0.log_id.leader_id);
        terms.map(|term| term[term.len() - 1].0.log_id).collect()
    }

    fn step(&mut self) {
        match self.random.usize(..8) {
            0 => self.follow_new_leader(),
            1 => self.commit(),
            2 | 3 => self.write(),
            4 => self.sync(),
            _ => self.append(),
        }
    }

    fn append(&mut self) {
        let start = self.end();
        let mut end = start;
        let mut chunk = ReplicatedChunkBuilder::default();
        for _ in 0..self.random.usize(..4) {
            let mut bytes = vec![0; self.random.usize(1..1500)];
            self.random.fill(&mut bytes);
            let entry = Entry::Metadata {
                source: LaneHeaderPosition {
                    lane: LaneId::default(),
                    position: 0,
                },
                payload: PayloadRef {
                    offset: 0,
                    len: bytes.len() as u32,
                    crc: crc32c(&bytes),
                },
            };
            let words = entry.encode(LogTimestamp(end.seq + 1));
            end.advance(&words);
            chunk.push(&words, &bytes);
        }
        let payload = if end == start {
            EntryPayload::Blank
        } else {
            EntryPayload::Normal(RaftProposal::new(start, chunk))
        };
        let log_id = LogId::new(
            LeaderId {
                term: self.term,
                node_id: 0,
            },
            self.entries.len() as u64,
        );
        let entry = RaftEntry { log_id, payload };
        while self.journal().writer.room() == 0 {
            self.write();
        }
        self.entries.push((entry.clone(), end));
        self.journal().append(&entry).unwrap();
    }

    fn write(&mut self) {
        self.journal().write(Duration::ZERO).unwrap();
        self.acknowledged = self.journal().synced().map_or(0, |last| last as usize + 1);
    }

    fn sync(&mut self) {
        while !self.journal().writer.is_synced() {
            self.write();
        }
    }

    /// Votes in a new term, whose leader replaces some of the entries that are not committed.
    fn follow_new_leader(&mut self) {
        self.sync();
        self.term += 1;
        let vote = Vote::new(self.term, 0);
        self.journal().files.save_vote(vote).unwrap();
        self.voted_term = self.term;
        let kept = self.random.usize(self.committed..=self.entries.len());
        self.acknowledged = kept;
        self.journal()
            .truncate_after((kept as u64).checked_sub(1))
            .unwrap();
        self.entries.truncate(kept);
    }

    fn commit(&mut self) {
        if self.committed == self.acknowledged {
            return;
        }
        self.committed = self.random.usize(self.committed + 1..=self.acknowledged);
        let (entry, position) = &self.entries[self.committed - 1];
        let applied = AppliedPoint {
            log_id: Some(entry.log_id),
            position: *position,
            ..AppliedPoint::default()
        };
        let term_ends = self.term_ends();
        self.journal()
            .files
            .save_applied(applied, &term_ends)
            .unwrap();
    }

    /// Starts the member, and lets it work until it has passed this many crash points. Returns
    /// false if it has finished its steps first.
    fn run_until_killed(&mut self, crash_points: u32) -> bool {
        let finished = crash::kill_after(crash_points, || {
            self.open();
            for _ in 0..STEPS {
                self.step();
            }
        });
        crash::drop_as_killed(self.journal.take());
        finished.is_none()
    }
}

#[test]
fn raft_log_survives_a_power_cut_before_each_write() {
    let seeds = match std::env::var("EMBARCADERO_SEED") {
        Ok(seed) => vec![seed.parse().unwrap()],
        Err(_) => (0..25).collect(),
    };
    let mut cuts = 0;
    for &seed in &seeds {
        println!("EMBARCADERO_SEED={seed}");
        for crash_points in 0.. {
            let mut member = ModelledMember::new(seed);
            let was_killed = member.run_until_killed(crash_points);
            // After a mere kill, recovery sees unsynced bytes, which a later cut could still take.
            if crash_points % 3 == 0 {
                let soon = member.random.u32(..30);
                member.run_until_killed(soon);
            }
            member.disk.state().cut_power();
            // The second cut hits the recovery, or the writes that follow it.
            let soon = member.random.u32(..30);
            member.run_until_killed(soon);
            member.disk.state().cut_power();
            member.open();
            cuts += 1;
            if !was_killed {
                break;
            }
        }
    }
    println!("{cuts} first cuts");
    assert!(cuts > 10 * seeds.len(), "the disk has too few crash points");
}
