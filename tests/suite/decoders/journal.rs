//! A check of the journal's decoders. The generated files have valid checksums, so that the
//! decoders go on to parse the contents.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero::Log;
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::{Entry, EntryWords, LogTimestamp, crc32c, crc32c_append};
use embarcadero_server::maintenance::verify;
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{
    Disk, DiskFile, JournalManifest, LogPosition, SegmentFrameHeader, SegmentHeader, segment_name,
};

struct InMemoryDisk(BTreeMap<String, Arc<InMemoryFile>>);
struct InMemoryFile(Vec<u8>);

fn read_only<T>() -> io::Result<T> {
    Err(ErrorKind::ReadOnlyFilesystem.into())
}

impl Disk for InMemoryDisk {
    fn location(&self) -> &Path {
        Path::new("/dev/null/imagined")
    }

    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        Ok((1, 1))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.keys().cloned().collect())
    }

    fn open(&self, name: &str, _: bool) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.0.get(name).ok_or(ErrorKind::NotFound)?.clone())
    }

    fn exchange(&self, _: &str, _: &str) -> io::Result<()> {
        read_only()
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl DiskFile for InMemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut self.0.get(offset as usize..).unwrap_or_default(), into)
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        read_only()
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

/// The fuzzer's bytes, as a source of values. It yields zeros once the bytes have run out.
struct FuzzInput<'a>(&'a [u8]);

impl<'a> FuzzInput<'a> {
    fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0
            .split_off(..len.min(self.0.len()))
            .unwrap_or_default()
    }

    fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    /// Returns a number that is usually small, and sometimes at the limit of 32 or 64 bits.
    fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..0xF0 => small.into(),
            edge @ ..0xF8 => (1 << 32) - u64::from(edge & 7),
            edge => u64::MAX - u64::from(edge & 7),
        }
    }

    /// Usually returns `right`, and sometimes another number.
    fn or(&mut self, right: u64) -> u64 {
        if self.byte() >= 0xF0 {
            self.number()
        } else {
            right
        }
    }

    fn point(&mut self, LogPosition { seq, records, time }: LogPosition) -> LogPosition {
        LogPosition {
            seq: self.or(seq),
            records: self.or(records),
            time: LogTimestamp(self.or(time.0)),
        }
    }

    /// Appends a frame of one entry, and moves `point` past it.
    fn frame(&mut self, file: &mut Vec<u8>, point: &mut LogPosition) {
        let len = self.byte() % 16;
        let payload = self.bytes(len.into());
        let mut words: EntryWords = std::array::from_fn(|_| self.number());
        let tags = u64::from(self.byte() % 12) | u64::from(self.byte()) << 8 | self.or(0) << 16;
        words[1] = self.or(payload.len() as u64);
        words[4] = words[4] << 32 | u64::from(crc32c(payload));
        words[5] = tags << 32;
        let payload = Entry::payload(&words).map_or(&[][..], |_| payload);
        let entry: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        let header = SegmentFrameHeader {
            offset: file.len() as u64,
            start: self.point(*point),
            synced: self.or(point.seq),
            entries: self.or(1) as u32,
            payload_bytes: self.or(payload.len() as u64) as u32,
            entries_crc: crc32c(&entry),
        };
        file.extend([&header.encode(MARKER)[..], &entry, payload].concat());
        let (entries, records) = Entry::extent(&words);
        *point = LogPosition {
            seq: point.seq.wrapping_add(entries),
            records: point.records.wrapping_add(records),
            time: LogTimestamp(words[7]),
        };
    }
}

const MARKER: u64 = 0x5EED_5EED_5EED_5EED;

fn directory(mut dice: FuzzInput) -> InMemoryDisk {
    let mut files = BTreeMap::new();
    let mut point = LogPosition::default();
    let last = 1 + u64::from(dice.byte() % 2);
    for number in 1..=last {
        point = dice.point(point);
        let mut file = SegmentHeader {
            last_number: number,
            generation: 0,
            log_id: 1,
            number,
            marker: MARKER,
            start: point,
        }
        .encode()
        .to_vec();
        for _ in 0..dice.byte() % 8 {
            dice.frame(&mut file, &mut point);
        }
        // This damage comes after the checksums were computed, so they do not match it.
        let at = dice.number() as u16 as usize * 3 % file.len();
        let flipped = dice.or(0) as u8;
        let cut = dice.or(0) as usize;
        file[at] ^= flipped;
        file.truncate(file.len().saturating_sub(cut));
        files.insert(segment_name(number), file);
    }
    let manifest = JournalManifest {
        log_id: 1,
        first_segment: dice.or(1),
        last_segment: dice.or(last),
        durable: dice.point(point),
        is_closed: dice.byte() % 2 == 1,
        has_streams: dice.byte() % 2 == 1,
        committee_durable: None,
        ..JournalManifest::default()
    };
    files.insert(
        JournalManifest::FILE.into(),
        VersionedFileCodec::new(*b"EMBRCMAN")
            .with_versions(2, &[])
            .encode(&manifest),
    );
    let others = [
        ("manifest", b"EMBRCMAN", 2u32),
        ("snapshot.1", b"EMBRCSNP", 1),
        ("region", b"EMBRCLOC", 1),
        ("snapshot.1", b"EMBRCSNP", 3),
        ("index", b"EMBRCIDX", 1),
    ];
    if let Some(&(name, magic, version)) = others.get(usize::from(dice.byte()).wrapping_sub(8)) {
        let head = [&magic[..], &version.to_le_bytes()].concat();
        let crc = crc32c_append(crc32c(&head), dice.0);
        files.insert(
            name.into(),
            [&head[..], &crc.to_le_bytes(), dice.0].concat(),
        );
    }
    InMemoryDisk(
        files
            .into_iter()
            .map(|(name, bytes)| (name, Arc::new(InMemoryFile(bytes))))
            .collect(),
    )
}

/// Checks that a journal which passes `verify` can be read to its end, and that no input causes a
/// panic or an endless loop.
pub fn journal(bytes: &[u8]) {
    let disk: Arc<dyn Disk> = Arc::new(directory(FuzzInput(bytes)));
    // `verify` reports every missing segment, which is too slow if the manifest lists very many.
    if JournalManifest::read(&*disk)
        .is_ok_and(|manifest| manifest.is_some_and(|it| it.last_segment > 1000))
    {
        return;
    }
    let summary = verify(&disk, drop)
        .ok()
        .filter(|it| it.problems == 0 && it.void_records == 0);
    let log = Log::on_disk(disk, MonotonicClock::Real(Instant::now()));
    for (index, builder) in [
        log.reader().all().events(),
        log.reader().events(),
        log.reader().last(2),
        log.reader().from(3),
        log.reader().from_entry(3),
    ]
    .into_iter()
    .enumerate()
    {
        let Ok(mut reader) = builder.start() else {
            continue;
        };
        for items in 0.. {
            match reader.next_item_within(Duration::ZERO) {
                Ok(None) => break,
                Ok(Some(_)) => assert!(items < 16, "there are not so many entries"),
                Err(error) => assert!(summary.is_none() || index > 0, "verify has missed: {error}"),
            }
        }
    }
}
