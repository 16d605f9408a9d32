//! Files that are written whole: a magic, a version, a CRC32C, and a value in `postcard`'s encoding.

use embarcadero_protocol::{Error, Result, crc32c, crc32c_append};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Disk, damaged_at};

const HEADER_LEN: usize = 16;

/// One kind of file.
pub struct FileFormat {
    /// Opens the file.
    pub magic: [u8; 8],
    /// For each version after the first, the encoding of the defaults of the fields that it added at
    /// the end of the value. An older file is read with those appended.
    pub additions: &'static [&'static [u8]],
}

impl FileFormat {
    fn version(&self) -> u32 {
        1 + self.additions.len() as u32
    }

    /// A file's bytes.
    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let head = [&self.magic[..], &self.version().to_le_bytes(), &[0; 4]].concat();
        let mut bytes = postcard::to_extend(value, head).expect("a vector takes any value");
        let crc = checksum(&bytes);
        bytes[HEADER_LEN - 4..HEADER_LEN].copy_from_slice(&crc);
        bytes
    }

    /// The value in a file, if the file exists.
    pub fn read<T: DeserializeOwned>(&self, disk: &dyn Disk, name: &str) -> Result<Option<T>> {
        self.read_with(disk, name, |_, bytes| postcard::from_bytes(bytes))
    }

    /// The same, for a value whose versions differ by more than additions.
    pub fn read_with<T>(
        &self,
        disk: &dyn Disk,
        name: &str,
        decode: impl FnOnce(u32, &[u8]) -> postcard::Result<T>,
    ) -> Result<Option<T>> {
        let mut bytes = disk.read(name)?;
        // The file that was opened may have become the spare since, and been written over.
        if !bytes.as_deref().is_none_or(|bytes| self.is_intact(bytes)) {
            bytes = disk.read(name)?;
        }
        bytes
            .map(|bytes| self.decode(&disk.path(name), bytes, decode))
            .transpose()
    }

    fn is_intact(&self, bytes: &[u8]) -> bool {
        bytes.len() >= HEADER_LEN
            && bytes[..8] == self.magic
            && bytes[HEADER_LEN - 4..HEADER_LEN] == checksum(bytes)
    }

    /// The value in the bytes of a file.
    pub fn decode<T>(
        &self,
        path: &std::path::Path,
        mut bytes: Vec<u8>,
        decode: impl FnOnce(u32, &[u8]) -> postcard::Result<T>,
    ) -> Result<T> {
        if !self.is_intact(&bytes) {
            return Err(damaged_at(path, 0, "it fails its checksum"));
        }
        let version = u32::from_le_bytes(*bytes[8..].first_chunk().expect("it has a head"));
        if !(1..=self.version()).contains(&version) {
            return Err(unknown_version(path, version.into(), self.version().into()));
        }
        bytes.extend(self.additions[version as usize - 1..].concat());
        decode(version, &bytes[HEADER_LEN..])
            .map_err(|why| damaged_at(path, HEADER_LEN as u64, why))
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c_append(crc32c(&bytes[..HEADER_LEN - 4]), &bytes[HEADER_LEN..]).to_le_bytes()
}

/// A later release wrote this file.
pub fn unknown_version(path: &std::path::Path, found: u64, known: u64) -> Error {
    Error::file("understand", path)(format!(
        "it has format version {found}, and this build reads {known}"
    ))
    .with_help("use a later release")
}
