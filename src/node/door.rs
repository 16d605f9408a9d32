//! A server's hold on its directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use crate::client::admin::SOCKET;
use crate::journal::{Directory, Exclusive};
use crate::{Error, Result};

/// The directory's lock and its socket.
pub struct Door {
    pub directory: Arc<Directory>,
    pub listener: Arc<UnixListener>,
    _lock: Exclusive,
}

impl Door {
    pub fn open(dir: &Path, mode: u32) -> Result<Self> {
        let directory = Arc::new(Directory::create(dir, mode)?);
        let (lock, socket) = (directory.lock()?, directory.short_path(SOCKET));
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)
            .and_then(|listener| {
                fs::set_permissions(&socket, Permissions::from_mode(mode)).map(|()| listener)
            })
            .map_err(Error::file("listen on", &dir.join(SOCKET)))?;
        Ok(Self { directory, listener: Arc::new(listener), _lock: lock })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.directory.short_path(SOCKET));
    }
}
