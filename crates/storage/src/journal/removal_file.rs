//! A second copy of the deletions, trims and erasures that no snapshot has yet.
//!
//! Nothing but a repair reads the file. Without it, damage to a removal's entry would revive the
//! records. After a header of 12 bytes, each row is an entry's number, its eight words, and a
//! CRC32C. Rows are appended in no particular order, and may repeat.

use std::collections::BTreeMap;

use embarcadero_protocol::{EntryWords, Result, crc32c};

use super::segment_format::{read_words, write_words};
use super::{Disk, write_failed};

/// The name of the file.
pub const FILE: &str = "removals";
const HEADER: &[u8; 12] = b"EMBRCREM\x01\0\0\0";
const ROW_LEN: usize = 9 * 8 + 4;

/// Removals by the numbers of their entries.
pub type RemovalEntries = BTreeMap<u64, EntryWords>;

fn encode_rows(removals: &RemovalEntries, into: &mut Vec<u8>) {
    for (&seq, words) in removals {
        let mut row = [0; ROW_LEN - 4];
        write_words(&[seq], &mut row);
        write_words(words, &mut row[8..]);
        into.extend_from_slice(&row);
        into.extend_from_slice(&crc32c(&row).to_le_bytes());
    }
}

/// The intact rows.
pub fn read(disk: &dyn Disk) -> Result<RemovalEntries> {
    let bytes = disk.read(FILE)?.unwrap_or_default();
    let mut removals = RemovalEntries::new();
    for row in bytes
        .get(HEADER.len()..)
        .unwrap_or_default()
        .chunks_exact(ROW_LEN)
    {
        let (fields, crc) = row.split_at(ROW_LEN - 4);
        if crc == crc32c(fields).to_le_bytes() {
            let [seq] = read_words(fields);
            removals.insert(seq, read_words(&fields[8..]));
        }
    }
    Ok(removals)
}

/// Adds removals that are durable in the journal, and syncs them.
pub fn append(disk: &dyn Disk, removals: &RemovalEntries) -> Result<()> {
    let path = disk.path(FILE);
    let mut bytes = Vec::new();
    encode_rows(removals, &mut bytes);
    let mut is_first = false;
    disk.with_reserve(bytes.len() as u64, &mut || {
        let mut write = || {
            let file = disk.open(FILE, true)?;
            // A crash may have left a part of a row.
            let rows = file.size()?.saturating_sub(HEADER.len() as u64) / ROW_LEN as u64;
            is_first |= rows == 0;
            file.write(0, HEADER)?;
            file.write(HEADER.len() as u64 + rows * ROW_LEN as u64, &bytes)?;
            file.sync()
        };
        write().map_err(write_failed(&path))
    })?;
    if is_first {
        disk.sync_names()?;
    }
    Ok(())
}

/// Drops the removals up to the entry `seq`, which both copies of the snapshot have.
pub fn drop_through(disk: &dyn Disk, seq: u64) -> Result<()> {
    let mut removals = read(disk)?;
    if removals.keys().next().is_none_or(|&first| first > seq) {
        return Ok(());
    }
    let later = removals.split_off(&(seq + 1));
    if later.is_empty() {
        return disk.discard(FILE);
    }
    const TEMPORARY: &str = "removals.spare";
    let mut bytes = HEADER.to_vec();
    encode_rows(&later, &mut bytes);
    disk.replace(FILE, TEMPORARY, &bytes)?;
    disk.discard(TEMPORARY)
}
