//! The files that start a copy of a log whose first entries retention has removed: the snapshot, its keys, and
//! the segments before it. The copy then goes on with the entries after the snapshot.

use std::sync::Arc;

use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, Result, crc32c};
use embarcadero_storage::journal::{DiskFile, Journal, segment_name};
use embarcadero_storage::stored::{self, ENVELOPE};

use super::copying::FRAME;
use super::outage;

pub struct Seed {
    journal: Journal,
    /// It is read whole, since the next is written over its file.
    snapshot: Vec<u8>,
    shelves: Vec<String>,
    /// The oldest segment that has been begun. They go newest first, so retention only shortens the seed.
    first: u64,
    /// The file that is being sent, which is the snapshot at first, and how far that has got.
    name: String,
    file: Option<Arc<dyn DiskFile>>,
    offset: u64,
}

impl Seed {
    /// The peer may have the entries up to `limit`.
    pub fn new(journal: Journal, limit: u64) -> Result<Self> {
        let disk = journal.disk();
        let read = |name| {
            let bytes = disk.read(name).ok()??;
            let landmark = |version, bytes: &[u8]| stored::take(version, bytes).map(|it| it.0);
            let at = ENVELOPE
                .decode(&disk.path(name), bytes.clone(), landmark)
                .ok()?;
            (at.require_match(&journal, name).is_ok() && at.position.seq <= limit)
                .then_some((at, bytes))
        };
        let (at, snapshot) = (stored::FILES.into_iter().find_map(read))
            .ok_or_else(|| outage("it has no snapshot to start a copy from just now"))?;
        let mut shelves = disk.names()?;
        shelves.retain(|name| name.starts_with(stored::KEY_FILE_PREFIX));
        let name = stored::FILES[0].into();
        let first = at.segment;
        Ok(Self {
            journal,
            snapshot,
            shelves,
            first,
            name,
            file: None,
            offset: 0,
        })
    }

    /// Adds a frame, and says whether there are more.
    pub fn fill(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        let (Self { name, offset, .. }, mut buffer) = (&*self, vec![0; FRAME]);
        let len = match &self.file {
            Some(file) => file.read(*offset, &mut buffer),
            None => std::io::Read::read(&mut &self.snapshot[*offset as usize..], &mut buffer),
        };
        let bytes = &buffer[..len.map_err(Error::file("read", &self.journal.disk().path(name)))?];
        if !bytes.is_empty() {
            BrokerFrame::File {
                name,
                offset: *offset,
                crc: crc32c(bytes),
                bytes: TrailingBytes(bytes),
            }
            .encode(out);
            self.offset += bytes.len() as u64;
            return Ok(true);
        }
        let has_more = self.open_next()?;
        if !has_more {
            let has_streams = self.journal.manifest.has_streams;
            BrokerFrame::Seeded {
                first: self.first,
                has_streams,
            }
            .encode(out);
        }
        Ok(has_more)
    }

    fn open_next(&mut self) -> Result<bool> {
        self.snapshot = Vec::new();
        self.offset = 0;
        self.file = None;
        while self.file.is_none()
            && let Some(name) = self.shelves.pop()
        {
            self.file = self.journal.disk().find(&name)?;
            self.name = name;
        }
        if self.file.is_none() && self.first > self.journal.manifest.first_segment {
            self.name = segment_name(self.first - 1);
            self.file = self.journal.disk().find(&self.name)?;
            self.first -= u64::from(self.file.is_some());
        }
        Ok(self.file.is_some())
    }
}
