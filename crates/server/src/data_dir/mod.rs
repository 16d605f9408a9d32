//! A server's hold on its directory.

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
use server_disk::ServerDisk;

/// The directory's lock and its socket.
pub struct DataDirLock {
    pub disk: Arc<ServerDisk>,
    /// The same directory for clients in the server's process, which fail rather than wait.
    pub client_directory: Arc<Directory>,
    pub listener: Arc<AdminListener>,
    _lock: DirectoryLock,
}

impl DataDirLock {
    pub fn acquire(dir: &Path, mode: u32) -> Result<Self> {
        let for_clients = Arc::new(Directory::create(dir, mode)?);
        let lock = for_clients.lock()?;
        let directory = Arc::new(ServerDisk::new(for_clients.clone()));

        let socket = for_clients.short_path(ADMIN_SOCKET);
        let shown = dir.join(ADMIN_SOCKET);
        let mut listener = None;
        directory.with_reserve(0, &mut || {
            let _ = fs::remove_file(&socket);
            listener = match AdminListener::bind(&socket) {
                Ok(bound) => Some(Arc::new(bound)),
                Err(error) if is_out_of_space(&error) => return Err(write_failed(&shown)(error)),
                Err(error) => return Err(Error::file("listen on", &shown)(error)),
            };
            fs::set_permissions(&socket, Permissions::from_mode(mode)).map_err(write_failed(&shown))
        })?;
        let listener = listener.expect("the socket has been bound");
        Ok(Self {
            disk: directory,
            client_directory: for_clients,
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
