//! A directory of the operating system as a [`Disk`], and the lock that keeps other writers out.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;
use nix::fcntl::{RenameFlags, renameat2};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::geteuid;

use super::{Disk, DiskFile, DiskSpace, JournalManifest, write_failed};

/// A server that was killed in the middle of a sync takes a moment to release its lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_FILE: &str = "lock";

/// An open directory. After the directory is moved or deleted, this handle never touches another
/// directory that takes its path.
pub struct Directory {
    location: PathBuf,
    handle: File,
    /// The permissions of new files.
    mode: u32,
    /// The user and group that new files are given to, unless they stay this process's.
    owner: Option<(u32, u32)>,
}

impl Directory {
    /// Opens a directory that exists.
    pub fn open(path: &Path) -> io::Result<Self> {
        let handle = File::options()
            .read(true)
            .custom_flags(nix::libc::O_DIRECTORY)
            .open(path)?;
        Ok(Self {
            location: std::path::absolute(path)?,
            handle,
            mode: 0o600,
            owner: None,
        })
    }

    /// Opens a directory, creating it and its parents durably if need be.
    ///
    /// If the directory or its journal belongs to another user, new files are given to that user.
    /// Otherwise one start as root would leave files that the service's user cannot open.
    pub fn create(path: &Path, mode: u32) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(path)?;
            let missing = path
                .ancestors()
                .take_while(|ancestor| !ancestor.exists())
                .count();
            fs::create_dir_all(&path)?;
            for parent in path.ancestors().skip(1).take(missing) {
                File::open(parent)?.sync_all()?;
            }
            Self::open(&path)
        };
        let directory = create().map_err(Error::file("create the directory", path))?;
        let manifest = fs::symlink_metadata(directory.short_path(JournalManifest::FILE));
        let mut models = [directory.handle.metadata(), manifest]
            .into_iter()
            .flatten();
        let model = models.find(|model| model.uid() != geteuid().as_raw());
        Ok(Self {
            mode,
            owner: model.map(|model| (model.uid(), model.gid())),
            ..directory
        })
    }

    /// Makes new files get the owner and permissions of the file `name`, if that file exists.
    pub fn with_permissions_of(self, name: &str) -> Self {
        let Ok(model) = fs::metadata(self.short_path(name)) else {
            return self;
        };
        Self {
            mode: model.mode() & 0o777,
            owner: Some((model.uid(), model.gid())),
            ..self
        }
    }

    /// Keeps every other server and repair out, until the result is dropped.
    ///
    /// This takes two locks. The lock on the directory itself holds even if its files are deleted,
    /// and is the only one that release 0.1 takes. NFS confines that lock to one host, so there is
    /// a second lock on a regular file. That file is never removed, since a process that had just
    /// opened it would then lock a file that nobody else can find.
    pub fn lock(&self) -> Result<DirectoryLock> {
        self.lock_with_message("another server is already serving it")
    }

    /// Like [`lock`](Self::lock), with the reason to report if another process holds the lock.
    pub fn lock_with_message(&self, reason_if_held: &str) -> Result<DirectoryLock> {
        let directory = CloseOnFork::open(|| File::open(self.short_path("")))
            .map_err(Error::file("lock", &self.location))?;
        let directory = self.acquire(directory, reason_if_held)?;
        let file = self
            .open_lock_file()?
            .map(|file| self.acquire(file, reason_if_held))
            .transpose()?;
        Ok(DirectoryLock {
            _file: file,
            _directory: directory,
        })
    }

    /// Returns `None` if there is no lock file and this process may not create one, as when a
    /// repair examines a read-only copy.
    fn open_lock_file(&self) -> Result<Option<CloseOnFork<File>>> {
        let path = self.short_path(LOCK_FILE);
        let shown = self.location.join(LOCK_FILE);
        let is_writable = match Disk::open(self, LOCK_FILE, true) {
            Ok(_) => true,
            Err(error) => match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => false,
                _ => return Err(write_failed(&shown)(error)),
            },
        };
        // NFS grants an exclusive lock only on a file that is open for writing.
        match CloseOnFork::open(|| File::options().read(true).write(is_writable).open(&path)) {
            Err(error) if !is_writable && error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(Error::file("lock", &shown)),
        }
    }

    fn acquire(&self, file: CloseOnFork<File>, reason_if_held: &str) -> Result<LockedFile> {
        let since = Instant::now();
        loop {
            match file
                .get()
                .map_err(TryLockError::Error)
                .and_then(File::try_lock)
            {
                Ok(()) => return Ok(LockedFile(file)),
                Err(TryLockError::Error(why)) => {
                    return Err(Error::file("lock", &self.location)(why));
                }
                Err(TryLockError::WouldBlock) if since.elapsed() > LOCK_TIMEOUT => {
                    return Err(Error::file("use", &self.location)(reason_if_held)
                        .with_help("stop that process first"));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    /// A path to a file in the directory that fits the 107 bytes of a socket address.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }
}

/// Holds the exclusive lock on a [`Directory`] until it is dropped.
pub struct DirectoryLock {
    _file: Option<LockedFile>,
    _directory: LockedFile,
}

/// Holds `flock` on a file until it is dropped.
struct LockedFile(CloseOnFork<File>);

impl Drop for LockedFile {
    /// Closing the file would not release the lock while a child of `posix_spawn` shares the open
    /// file, which the child does until it calls exec.
    fn drop(&mut self) {
        let _ = self.0.get().and_then(File::unlock);
    }
}

impl Disk for Directory {
    fn location(&self) -> &Path {
        &self.location
    }

    fn space(&self) -> Option<DiskSpace> {
        let stats = fstatvfs(&self.handle).ok().filter(|it| it.blocks() > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
        Some(DiskSpace {
            free_bytes: bytes(stats.blocks_available()),
            total_bytes: bytes(stats.blocks()),
        })
    }

    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        let metadata = self.handle.metadata()?;
        Ok((metadata.dev(), metadata.ino()))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(self.short_path(""))?;
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        let path = self.short_path(name);
        let mut options = File::options();
        match options.read(true).write(writable).open(&path) {
            Err(error) if writable && error.kind() == ErrorKind::NotFound => {
                // `create_new` follows no symbolic link, so the file that is given to another user
                // below is always in this directory.
                let file = match options.clone().create_new(true).mode(0o600).open(&path) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                        return Ok(Arc::new(options.open(&path)?));
                    }
                    created => created?,
                };
                file.set_permissions(Permissions::from_mode(self.mode))?;
                if let Some((user, group)) = self.owner {
                    // Only root can give a file away. Any other user keeps the file.
                    let _ = std::os::unix::fs::fchown(&file, Some(user), Some(group));
                    // A confined root may be able to give a file away, and then not to open it.
                    if options.open(&path).is_err() {
                        std::os::unix::fs::fchown(&file, Some(geteuid().as_raw()), None)?;
                    }
                }
                Ok(Arc::new(file))
            }
            file => Ok(Arc::new(file?)),
        }
    }

    fn exchange(&self, from: &str, to: &str) -> io::Result<()> {
        // The exchange fails if `to` does not exist, and on file systems that do not support it.
        renameat2(
            &self.handle,
            from,
            &self.handle,
            to,
            RenameFlags::RENAME_EXCHANGE,
        )
        .or_else(|_| fs::rename(self.short_path(from), self.short_path(to)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.short_path(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            match self.read_at(&mut into[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn as_file(&self) -> Option<&File> {
        Some(self)
    }
}
