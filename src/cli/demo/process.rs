//! Starts and controls the demo's child processes.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use embarcadero_io::signals::StopSignal;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A running child process, which is killed when this value is dropped.
pub struct DemoChildProcess {
    name: &'static str,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl DemoChildProcess {
    pub fn start(name: &'static str, dir: &Path, arguments: &[&str]) -> Result<Self> {
        let mut all = vec![OsString::from(dir)];
        all.extend(arguments.iter().map(OsString::from));
        Self::start_with(name, &all)
    }

    /// Starts a child whose first argument is not the demo's directory.
    pub fn start_with(name: &'static str, arguments: &[OsString]) -> Result<Self> {
        let mut child =
            Command::new(std::env::current_exe().map_err(Error::system("find this program"))?)
                .args(["demo-part", name])
                .args(arguments)
                // A separate process group shields the child from Ctrl-C. The demo kills its
                // children itself.
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .map_err(Error::system("start a process of the demo"))?;
        let output = BufReader::new(child.stdout.take().expect("standard output is piped"));
        Ok(Self {
            name,
            child,
            output,
        })
    }

    /// Waits for the line with which the child reports that it is ready, and returns the line.
    pub fn wait_until_ready(&mut self) -> Result<String> {
        let mut line = String::new();
        match self.output.read_line(&mut line) {
            Ok(1..) => Ok(line.trim_end().into()),
            _ => Err(self.failure()),
        }
    }

    pub fn send_go(&mut self) -> Result<()> {
        let mut input = self.child.stdin.take().expect("the go-ahead is sent once");
        input.write_all(b"\n").map_err(|_| self.failure())
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits until the child has exited, and parses the JSON that it printed.
    pub fn wait_for_report<T: DeserializeOwned>(&mut self, stop: &StopSignal) -> Result<T> {
        while !stop.is_raised() {
            if self.has_exited() {
                return serde_json::from_reader(&mut self.output).map_err(|_| self.failure());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Err(Error::system("finish the demo")("it was interrupted"))
    }

    fn failure(&self) -> Error {
        Error::system("finish the demo")(format!("a {} has failed", self.name))
    }
}

impl Drop for DemoChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
