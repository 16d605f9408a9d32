//! A server's exclusive use of its data directory: the lock, the admin socket, and the space that
//! is reserved for a full disk.

mod admin_listener;
mod server_disk;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use admin_listener::AdminListener;
use embarcadero_protocol::{Error, Result};
use embarcadero_storage::journal::{Directory, DirectoryLock, Disk, is_out_of_space, write_failed};
use embarcadero_storage::local_log::admin_socket::ADMIN_SOCKET;
use server_disk::DiskWithSpaceReserve;

/// A locked data directory with its admin socket bound. Dropping it removes the socket and releases
/// the lock.
pub struct DataDirLock {
    pub disk: Arc<DiskWithSpaceReserve>,
    /// The same directory for clients in the server's process. They fail rather than wait for a
    /// file descriptor.
    pub client_directory: Arc<Directory>,
    pub listener: Arc<AdminListener>,
    _lock: DirectoryLock,
}

impl DataDirLock {
    /// Creates the directory if need be, and locks it. `mode` gives the permissions of its files.
    pub fn acquire(dir: &Path, mode: u32) -> Result<Self> {
        let client_directory = Arc::new(Directory::create(dir, mode)?);
        let lock = client_directory.lock()?;
        let disk = Arc::new(DiskWithSpaceReserve::new(client_directory.clone()));

        let socket = client_directory.short_path(ADMIN_SOCKET);
        let displayed_path = dir.join(ADMIN_SOCKET);
        let mut listener = None;
        disk.with_reserve(0, &mut || {
            let _ = fs::remove_file(&socket);
            listener = match AdminListener::bind(&socket) {
                Ok(bound) => Some(Arc::new(bound)),
                Err(error) if is_out_of_space(&error) => {
                    return Err(write_failed(&displayed_path)(error));
                }
                Err(error) => return Err(Error::file("listen on", &displayed_path)(error)),
            };
            fs::set_permissions(&socket, Permissions::from_mode(mode))
                .map_err(write_failed(&displayed_path))
        })?;
        let listener = listener.expect("the socket has been bound");
        Ok(Self {
            disk,
            client_directory,
            listener,
            _lock: lock,
        })
    }
}

impl Drop for DataDirLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.client_directory.short_path(ADMIN_SOCKET));
    }
}
