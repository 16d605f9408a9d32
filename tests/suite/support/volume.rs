//! Small file systems that a test can fill.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use embarcadero_test_skip::skip;
use tempfile::TempDir;

use super::process::ChildProcess;
use super::wait_until;

/// A file system that is mounted in the namespace of one process, and so goes away with that
/// process however the test ends. The constructors report the test as skipped if they return
/// `None`.
pub struct Volume {
    pub root: PathBuf,
    _holder: ChildProcess,
    _scratch: TempDir,
}

impl Volume {
    /// A file system of 300 MiB on a loop device, which takes root.
    pub fn image(kind: &str) -> Option<Self> {
        let script = format!(
            "truncate -s 300M image && mkfs.{kind} -q image >&2 && mount -o loop image mount"
        );
        Self::mount(kind, "-m", &script)
    }

    pub fn tmpfs(mebibytes: u32) -> Option<Self> {
        let script = format!("mount -t tmpfs -o size={mebibytes}m none mount");
        Self::mount("user-namespaces", "-rm", &script)
    }

    fn mount(need: &str, namespaces: &str, script: &str) -> Option<Self> {
        let script =
            format!("PATH=$PATH:/usr/sbin:/sbin && mkdir mount && {script} && echo mounted && cat");
        let scratch = TempDir::new().unwrap();
        let mut command = Command::new("unshare");
        command
            .args([namespaces, "sh", "-c", &script])
            .current_dir(scratch.path())
            .stdin(Stdio::piped());
        let mut holder = ChildProcess::start(&mut command);
        wait_until("the mount has been tried", || {
            holder.has_ended() || !holder.stdout().is_empty()
        });
        if holder.has_ended() {
            skip(need, format!("cannot mount a volume: {}", holder.stderr()));
            return None;
        }
        let root = format!(
            "/proc/{}/root{}/mount",
            holder.id(),
            scratch.path().display()
        );
        Some(Self {
            root: root.into(),
            _holder: holder,
            _scratch: scratch,
        })
    }
}
