//! The format of the small files that are written whole: 8 bytes of magic, a 32-bit version, a
//! CRC32C of all the other bytes, and a value in `postcard`'s encoding.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use embarcadero_protocol::{Error, Result, crc32c, crc32c_append};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Disk, damaged_at};

const MAGIC: Range<usize> = 0..8;
const VERSION: Range<usize> = 8..12;
const CHECKSUM: Range<usize> = 12..16;
const HEADER_LEN: usize = 16;

/// Encodes and decodes one kind of file. It writes the newest version, and reads every version
/// from the oldest on.
pub struct VersionedFileCodec {
    magic: [u8; 8],
    oldest_version: u32,
    additions: &'static [&'static [u8]],
}

impl VersionedFileCodec {
    /// A format that has only version 1.
    pub const fn new(magic: [u8; 8]) -> Self {
        Self {
            magic,
            oldest_version: 1,
            additions: &[],
        }
    }

    /// A format with several versions. `additions` has an element for each version after `oldest`:
    /// the encoded defaults of the fields that the version added at the end of the value. An older
    /// file is decoded with those bytes appended.
    pub const fn with_versions(self, oldest: u32, additions: &'static [&'static [u8]]) -> Self {
        Self {
            oldest_version: oldest,
            additions,
            ..self
        }
    }

    fn newest_version(&self) -> u32 {
        self.oldest_version + self.additions.len() as u32
    }

    /// The bytes of a file that holds this value.
    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let mut header = vec![0; HEADER_LEN];
        header[MAGIC].copy_from_slice(&self.magic);
        header[VERSION].copy_from_slice(&self.newest_version().to_le_bytes());
        let mut bytes = postcard::to_extend(value, header).expect("a vector takes any value");
        let crc = checksum(&bytes);
        bytes[CHECKSUM].copy_from_slice(&crc);
        bytes
    }

    /// The value in a file, or `None` if the file does not exist.
    pub fn read<T: DeserializeOwned>(&self, disk: &dyn Disk, name: &str) -> Result<Option<T>> {
        self.read_with(disk, name, |_, bytes| postcard::from_bytes(bytes))
    }

    /// Like [`read`](Self::read), for a value whose versions differ by more than additions.
    /// `decode` gets the file's version and the value's bytes.
    pub(crate) fn read_with<T>(
        &self,
        disk: &dyn Disk,
        name: &str,
        decode: impl FnOnce(u32, &[u8]) -> postcard::Result<T>,
    ) -> Result<Option<T>> {
        let mut bytes = disk.read(name)?;
        // A running server may have made the opened file its spare since, and be overwriting it.
        if bytes.as_deref().is_some_and(|bytes| !self.is_intact(bytes)) {
            bytes = disk.read(name)?;
        }
        match bytes {
            Some(bytes) => self.decode(&disk.path(name), bytes, decode).map(Some),
            None => Ok(None),
        }
    }

    fn is_intact(&self, bytes: &[u8]) -> bool {
        bytes.len() >= HEADER_LEN
            && bytes[MAGIC] == self.magic
            && bytes[CHECKSUM] == checksum(bytes)
    }

    /// The value in the bytes of the file at `path`.
    pub(crate) fn decode<T>(
        &self,
        path: &Path,
        mut bytes: Vec<u8>,
        decode: impl FnOnce(u32, &[u8]) -> postcard::Result<T>,
    ) -> Result<T> {
        if !self.is_intact(&bytes) {
            return Err(damaged_at(path, 0, "the file fails its checksum"));
        }
        let version = u32::from_le_bytes(bytes[VERSION].try_into().expect("it has four bytes"));
        let readable = self.oldest_version.into()..=self.newest_version().into();
        require_version(path, version.into(), readable)?;
        for addition in &self.additions[(version - self.oldest_version) as usize..] {
            bytes.extend_from_slice(addition);
        }
        decode(version, &bytes[HEADER_LEN..])
            .map_err(|why| damaged_at(path, HEADER_LEN as u64, why))
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c_append(crc32c(&bytes[..CHECKSUM.start]), &bytes[HEADER_LEN..]).to_le_bytes()
}

/// Fails unless this build reads the version of the file at `path`. The error is not `DAMAGED`, so
/// that no start or repair replaces the file.
pub(super) fn require_version(
    path: &Path,
    version: u64,
    readable: RangeInclusive<u64>,
) -> Result<()> {
    let (oldest, newest) = readable.into_inner();
    let refuse = Error::file("understand", path);
    if version > newest {
        let why = format!("it has format version {version}, and this build reads up to {newest}");
        return Err(refuse(why).with_help("use a later release"));
    }
    if version < oldest {
        let why = format!("it has format version {version}, which is older than release 0.1");
        return Err(refuse(why).with_help(
            "serve the directory once with release 0.1 and stop that server, which upgrades the file",
        ));
    }
    Ok(())
}
