//! A model of one stream with its keys and expectations, and a state that shows what each record
//! was assembled on.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero::Key;
use embarcadero::delegation::State;
use embarcadero_delegation::machine::DelegationAppendRequest;

/// An intent is `AMOUNT NOTE`, and its record adds the digest of the state that it was assembled
/// on.
#[derive(Clone)]
pub struct DigestAccount {
    pub balance: i64,
    pub digest: u64,
    /// Every member objects to the note "bad". With this flag, a member also objects to "odd".
    pub rejects_odd: bool,
    /// The member's clock, and the nanoseconds that `assemble` and `endorse` add to it.
    pub work_costs: Option<(Arc<AtomicU64>, [u64; 2])>,
}

fn word(text: &[u8], index: usize) -> &str {
    str::from_utf8(text).unwrap().split(' ').nth(index).unwrap()
}

impl DigestAccount {
    pub const OPENING: Self = Self {
        balance: 100,
        digest: 0,
        rejects_odd: false,
        work_costs: None,
    };

    fn work(&self, function: usize) {
        if let Some((clock, costs)) = &self.work_costs {
            clock.fetch_add(costs[function], Relaxed);
        }
    }

    /// The state after these records.
    pub fn after(records: &[KeyedRecord]) -> Self {
        let mut account = Self::OPENING;
        for it in records.iter().filter(|it| !it.1.is_empty()) {
            account.apply(&it.1);
        }
        account
    }
}

impl State for DigestAccount {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        self.work(0);
        match self.balance + word(intent, 0).parse::<i64>().unwrap() {
            0.. => Ok([intent, format!(" {}", self.digest).as_bytes()].concat()),
            _ => Err(format!("the balance is {}", self.balance)),
        }
    }

    /// Does not check the digest, so that only the protocol keeps the digest right.
    fn endorse(&self, record: &[u8]) -> Result<(), String> {
        self.work(1);
        match word(record, 1) {
            "odd" if self.rejects_odd => Err("it is odd".into()),
            "bad" => Err("it is bad".into()),
            _ => Ok(()),
        }
    }

    fn apply(&mut self, record: &[u8]) {
        let mut hasher = DefaultHasher::new();
        (self.digest, record).hash(&mut hasher);
        self.balance += word(record, 0).parse::<i64>().unwrap();
        self.digest = hasher.finish();
    }
}

pub type KeyedRecord = (Option<Key>, Vec<u8>);

/// The appends that one session has in flight. They may outlive their member.
pub struct InFlightAppends {
    pub member: usize,
    /// The member's start count, and its session number within that start.
    pub origin: (u64, u64),
    pub waiting: VecDeque<DelegationAppendRequest>,
    pub has_stopped: bool,
}

#[derive(Default)]
pub struct StreamModel {
    pub records: Vec<KeyedRecord>,
    keys: HashMap<Key, usize>,
    /// Makes every key expire at once.
    pub forgets_keys: bool,
}

impl StreamModel {
    /// Returns true if the append is committed, or repeats a committed append.
    pub fn append(
        &mut self,
        DelegationAppendRequest {
            key,
            expect,
            record,
            ..
        }: DelegationAppendRequest,
    ) -> bool {
        if let Some(&index) = self.keys.get(&key).filter(|_| !self.forgets_keys) {
            return index as u64 == expect && self.records[index].1 == record;
        }
        let fits = expect == self.records.len() as u64;
        if fits {
            self.keys.insert(key, self.records.len());
            self.records.push((Some(key), record));
        }
        fits
    }

    /// Appends a deposit of 1 from a writer that is not a member.
    pub fn deposit(&mut self) {
        self.records.push((None, b"1 outsider".into()));
    }
}
