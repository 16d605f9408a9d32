//! The file operations that storage needs, as traits, so that the simulator can replace the disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// A flat directory. Creating, renaming or removing a file survives a power cut only after
/// [`sync`](Self::sync).
pub trait Disk: Send + Sync {
    /// The directory's path, for messages.
    fn location(&self) -> &Path;
    /// The directory's device and inode numbers. The device number is stable only while the file
    /// system stays mounted.
    fn device_and_inode(&self) -> io::Result<(u64, u64)>;
    /// The names of the directory's files.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Opens a file. A `writable` file is created if it does not exist.
    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>>;
    /// Atomically renames `from` to `to`. Where the file system allows, the file that was at `to`
    /// takes the name `from`.
    fn exchange(&self, from: &str, to: &str) -> io::Result<()>;
    /// Unlinks a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes all earlier changes to the directory's names durable.
    fn sync(&self) -> io::Result<()>;
    /// The space of the file system, or `None` if that does not report any.
    fn space(&self) -> Option<DiskSpace> {
        None
    }
    /// Sets `size` bytes aside for [`with_reserve`](Self::with_reserve), or fails with `DISK_FULL`.
    fn keep_reserve(&self, _size: u64) -> Result<()> {
        Ok(())
    }
    /// Runs a write that a restart or retention depends on, and that takes `growth` more bytes of
    /// the disk. After `DISK_FULL`, the write is repeated in the space that has been set aside.
    fn with_reserve(&self, _growth: u64, write: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        write()
    }
}

/// The size of a file system, and how much of it an ordinary user can still write.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// An open file. A change survives a power cut only after [`sync`](Self::sync).
pub trait DiskFile: Send + Sync {
    /// The file's length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `into` unless the file ends first, and returns the number of bytes read.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<usize>;
    /// Writes all of the bytes. After an error, some of them may have been written.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Sets the file's length.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Makes the file's bytes and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Drops the file's clean pages from the page cache, so that the next read shows what the disk
    /// really has.
    fn drop_cache(&self) -> io::Result<()> {
        let Some(file) = self.as_file() else {
            return Ok(());
        };
        Ok(posix_fadvise(
            file,
            0,
            0,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        )?)
    }
    /// The operating system's file, or `None` for a simulated one.
    fn as_file(&self) -> Option<&File> {
        None
    }
}

/// Operations that are built on the trait's, and whose errors name the file.
impl dyn Disk + '_ {
    /// The path of a file in the directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.location().join(name)
    }

    /// The names of the directory's files.
    pub fn names(&self) -> Result<Vec<String>> {
        self.list().map_err(Error::file("list", self.location()))
    }

    /// Opens a file for reading, or returns `None` if it does not exist.
    pub fn find(&self, name: &str) -> Result<Option<Arc<dyn DiskFile>>> {
        match self.open(name, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file
                .map(Some)
                .map_err(Error::file("open", &self.path(name))),
        }
    }

    /// Reads a whole file, or returns `None` if it does not exist.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.find(name)? else {
            return Ok(None);
        };
        let path = self.path(name);
        match read_whole(&*file) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.raw_os_error() == Some(nix::libc::EIO) => {
                Err(super::damaged(format!("{path:?} cannot be read: {error}")))
            }
            Err(error) => Err(Error::file("read", &path)(error)),
        }
    }

    /// Overwrites a file in place with these bytes, and syncs it.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<Arc<dyn DiskFile>> {
        let path = self.path(name);
        let file = self.open(name, true).map_err(write_failed(&path))?;
        let written = file
            .write(0, bytes)
            .and_then(|()| file.truncate(bytes.len() as u64));
        written.map_err(write_failed(&path))?;
        // Some file systems report a full disk only at the sync. A retry is safe here, because it
        // writes every byte again.
        match file.sync() {
            Ok(()) => Ok(file),
            Err(error) if is_out_of_space(&error) => Err(write_failed(&path)(error)),
            Err(error) => Err(Error::file("sync", &path)(error)),
        }
    }

    /// Replaces a file atomically and durably. The displaced file is kept as the `spare` for the
    /// next replacement, which then needs only the space that the file has grown by, and so works
    /// on a full disk.
    pub fn replace(&self, name: &str, spare: &str, bytes: &[u8]) -> Result<()> {
        let spare_size = self
            .find(spare)?
            .and_then(|file| file.size().ok())
            .unwrap_or(0);
        self.with_reserve((bytes.len() as u64).saturating_sub(spare_size), &mut || {
            if let Err(error) = self.write(spare, bytes) {
                // A copy-on-write file system can use the spare's blocks only once they are freed.
                if error.code() == ErrorCode::DiskFull {
                    let _ = self.open(spare, true).and_then(|file| file.truncate(0));
                }
                return Err(error);
            }
            self.exchange(spare, name)
                .map_err(write_failed(&self.path(name)))
        })?;
        self.sync_names()?;
        // The first replacement displaces nothing, so the spare is created here.
        if self.find(spare)?.is_some() {
            return Ok(());
        }
        match self.write(spare, bytes) {
            Err(error) if error.code() == ErrorCode::DiskFull => Ok(()),
            written => written.and_then(|_| self.sync_names()),
        }
    }

    /// Makes all earlier changes to the directory's names durable.
    pub fn sync_names(&self) -> Result<()> {
        self.sync().map_err(Error::file("sync", self.location()))
    }

    /// Removes a file, if it exists.
    pub fn discard(&self, name: &str) -> Result<()> {
        match self.remove(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(Error::file("remove", &self.path(name))),
        }
    }
}

fn read_whole(file: &dyn DiskFile) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.size()? as usize];
    let len = file.read(0, &mut bytes)?;
    bytes.truncate(len);
    Ok(bytes)
}

/// Converts a write's error, for `map_err`. A full disk becomes `DISK_FULL`, because such a write
/// can be retried. A failed sync never can.
pub fn write_failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        if !is_out_of_space(&error) {
            return Error::file("write", path)(error);
        }
        Error::new(
            ErrorCode::DiskFull,
            format!("cannot write {path:?}: {error}"),
        )
        .with_help("free some space")
    }
}

/// Treats `DISK_FULL` as success, for a write that can be skipped or is tried again later.
pub fn ignore_disk_full(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if error.code() == ErrorCode::DiskFull => Ok(()),
        result => result,
    }
}

/// Whether the file system, or the user's quota on it, is full.
pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}
