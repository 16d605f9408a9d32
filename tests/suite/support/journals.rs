//! Reads and compares the journals of stopped servers.

use embarcadero_protocol::EntryWords;
use embarcadero_storage::journal::{Directory, Disk, JournalTail, ReadOnlyJournal};

use super::process::TestServer;

/// Verifies the journals of stopped members, and checks that they have the same entries. Their
/// starts may differ by retention, and their ends by the entries that were added while the members
/// stopped.
#[track_caller]
pub fn assert_same_journals<'a>(servers: impl Iterator<Item = &'a TestServer>) {
    let mut journals = Vec::new();
    for server in servers {
        server.run(&["verify"]).ok();
        journals.push(entries(server));
    }
    let first = journals.iter().map(|it| it[0].0).max().unwrap();
    let last = journals
        .iter()
        .map(|it| it.last().unwrap().0)
        .min()
        .unwrap();
    for journal in &mut journals {
        journal.retain(|entry| (first..=last).contains(&entry.0));
    }
    assert!(
        first <= last && journals.iter().all(|it| *it == journals[0]),
        "the journals differ"
    );
}

/// Each entry of a stopped server's journal, with its number and its payload.
pub fn entries(test_server: &TestServer) -> Vec<(u64, EntryWords, Vec<u8>)> {
    let disk: std::sync::Arc<dyn Disk> =
        std::sync::Arc::new(Directory::open(&test_server.dir).unwrap());
    let journal = ReadOnlyJournal::open(&disk).unwrap().unwrap();
    let mut cursor = journal.seek(|_| false).unwrap();
    let end = JournalTail::read(&journal, 0).unwrap().end;
    let mut entries = Vec::new();
    while cursor.position() != end {
        cursor.advance().unwrap();
        entries.push((
            cursor.position().seq,
            *cursor.words(),
            cursor.checked_payload().unwrap().into(),
        ));
    }
    entries
}
