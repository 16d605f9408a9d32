//! Reads the files in which the kernel and systemd describe the host. A missing or unreadable file
//! gives `None` or an empty list.

use std::fs;
use std::path::{Path, PathBuf};

use embarcadero_io::cores;

/// The host's files under a root directory, which is `/` except in tests.
pub struct DoctorHostFiles(pub PathBuf);

impl DoctorHostFiles {
    pub fn exists(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.0.join(path))
            .ok()
            .map(|text| text.trim().to_owned())
    }

    /// The rest of the file's first line that begins with `prefix`.
    pub fn field(&self, path: impl AsRef<Path>, prefix: &str) -> Option<String> {
        self.text(path)?
            .lines()
            .find_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned()))
    }

    /// The number that follows `prefix` in the file.
    pub fn number(&self, path: impl AsRef<Path>, prefix: &str) -> Option<u64> {
        self.field(path, prefix)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    }

    /// Parses a file that holds a list such as `0-3,8`.
    pub fn cores(&self, path: impl AsRef<Path>) -> Vec<usize> {
        self.text(path)
            .and_then(|list| cores::parse_list(&list))
            .unwrap_or_default()
    }

    /// The paths in a directory, in order.
    pub fn list(&self, dir: impl AsRef<Path>) -> Vec<PathBuf> {
        let mut paths: Vec<_> = fs::read_dir(self.0.join(dir))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths
    }
}
