//! Runs the `embarcadero` command as real processes. No process outlives its test.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};

use embarcadero::Log;
use embarcadero_protocol::crc32c;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::{NamedTempFile, TempDir};

use super::{SMALL_REGION, wait_until};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_embarcadero");

/// A running command, whose output goes to files.
pub struct ChildProcess {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The exit status and output of a command that has ended.
pub struct ProcessOutput {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).stdin(Stdio::piped());
    for variable in ["DIR", "BROKERS", "TOKEN", "TLS_CA"] {
        command.env_remove(format!("EMBARCADERO_{variable}"));
    }
    command
}

impl ChildProcess {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        Self {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    /// Sends SIGSTOP, and returns once every thread of the process has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("stat")).map_or(true, |it| it.contains(") T "))
        };
        wait_until("it has stopped", || {
            fs::read_dir(format!("/proc/{}/task", self.id()))
                .unwrap()
                .flatten()
                .all(is_stopped)
        });
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn stdout(&self) -> Vec<u8> {
        fs::read(&self.stdout).unwrap()
    }

    pub fn stdout_len(&self) -> usize {
        fs::metadata(&self.stdout).unwrap().len() as usize
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ProcessOutput {
        self.child.stdin = None;
        wait_until("the process ends", || self.has_ended());
        ProcessOutput {
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// A number in `/proc/PID/status`.
    pub fn status_field(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap();
        value
            .trim_matches(|c: char| !c.is_ascii_digit())
            .parse()
            .unwrap()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let exit_status = self.child.try_wait();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let state = match exit_status {
                Ok(Some(status)) => format!("had ended with {status}"),
                _ => "was running".into(),
            };
            eprintln!(
                "process {} {state}, and said:\n{}",
                self.id(),
                self.stderr()
            );
        }
    }
}

impl ProcessOutput {
    #[track_caller]
    pub fn ok(self) -> Vec<u8> {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.ok()).unwrap()
    }

    /// Parses each line of the output as JSON.
    #[track_caller]
    pub fn json(self) -> Vec<serde_json::Value> {
        self.text()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    pub fn fails(self, code: i32, phrases: &[&str]) {
        assert_eq!(self.status.code(), Some(code), "{}", self.stderr);
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "{phrase:?} is not in: {}",
                self.stderr
            );
        }
    }
}

/// A data directory, and the server process that runs on it, if any.
pub struct TestServer {
    pub server: Option<ChildProcess>,
    pub dir: PathBuf,
    scratch: TempDir,
    /// The directory for the server's regions, so that a killed server leaves nothing behind.
    pub memory: TempDir,
}

impl TestServer {
    pub fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        let memory = TempDir::new_in("/dev/shm").unwrap();
        Self {
            server: None,
            dir: scratch.path().join("log"),
            scratch,
            memory,
        }
    }

    pub fn serving(changes: &[&str]) -> Self {
        let mut test_server = Self::new();
        test_server.serve(changes);
        test_server
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = command(arguments);
        command.arg("--dir").arg(&self.dir);
        command
    }

    pub fn serve_command(&self, changes: &[&str]) -> Command {
        let mut command = self.command(&["serve"]);
        command.arg(format!(
            "--set=region.path={}",
            self.memory.path().display()
        ));
        command.args(
            SMALL_REGION
                .iter()
                .chain(changes)
                .map(|change| format!("--set={change}")),
        );
        command
    }

    pub fn serve(&mut self, changes: &[&str]) {
        self.serve_with(&mut self.serve_command(changes));
    }

    pub fn serve_with(&mut self, command: &mut Command) {
        let server = self.server.insert(ChildProcess::start(command));
        wait_until("the server serves", || {
            assert!(!server.has_ended(), "the server has ended");
            server.stderr().contains("serving")
        });
    }

    pub fn server(&mut self) -> &mut ChildProcess {
        self.server.as_mut().unwrap()
    }

    /// Stops the server cleanly, and returns what it has logged.
    #[track_caller]
    pub fn stop(&mut self) -> String {
        let mut server = self.server.take().unwrap();
        server.signal(Signal::SIGTERM);
        server.wait().ok();
        server.stderr()
    }

    /// Waits until the running server has logged `phrase`.
    #[track_caller]
    pub fn await_line(&mut self, phrase: &str) {
        let server = self.server();
        wait_until(phrase, || {
            let has_ended = server.has_ended();
            let has_said_so = server.stderr().contains(phrase);
            assert!(has_said_so || !has_ended, "the server has ended");
            has_said_so
        });
    }

    /// Kills the server, and deletes its region as a reboot would.
    pub fn lose_region(&mut self) {
        self.server = None;
        for it in fs::read_dir(&self.memory).unwrap() {
            fs::remove_file(it.unwrap().path()).unwrap();
        }
    }

    /// Makes the directory look as if it had been remounted under another device number. A real
    /// remount needs root.
    pub fn change_device_number(&self) {
        type Start = (PathBuf, u128, bool, Vec<(u64, u64)>, u64);
        let path = self.dir.join("region");
        let bytes = fs::read(&path).unwrap();
        let (mut start, rest): (Start, _) = postcard::take_from_bytes(&bytes[16..]).unwrap();
        start.4 += 1;
        let value = [&postcard::to_allocvec(&start).unwrap()[..], rest].concat();
        let checksum = crc32c(&[&bytes[..12], &value[..]].concat());
        fs::write(
            path,
            [&bytes[..12], &checksum.to_le_bytes(), &value].concat(),
        )
        .unwrap();
    }

    /// A plain copy of the directory's files.
    pub fn copy(&self) -> Self {
        let copy = Self::new();
        fs::create_dir(&copy.dir).unwrap();
        for entry in fs::read_dir(&self.dir).unwrap().map(Result::unwrap) {
            if entry.file_type().unwrap().is_file() {
                fs::copy(entry.path(), copy.dir.join(entry.file_name())).unwrap();
            }
        }
        copy
    }

    /// The journal's files, oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(&self.dir)
            .unwrap()
            .map(|it| it.unwrap().path());
        let mut segments: Vec<_> = paths
            .filter(|it| it.extension().is_some_and(|it| it == "segment"))
            .collect();
        segments.sort();
        segments
    }

    #[track_caller]
    pub fn publish(&self, input: &[u8]) {
        self.start_with_input(&["publish"], input).wait().ok();
    }

    pub fn log(&self) -> Log {
        Log::attach(&self.dir).unwrap()
    }

    pub fn start(&self, arguments: &[&str]) -> ChildProcess {
        ChildProcess::start(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> ProcessOutput {
        self.start(arguments).wait()
    }

    /// Starts a command that reads this input from a file.
    pub fn start_with_input(&self, arguments: &[&str], input: &[u8]) -> ChildProcess {
        let file = File::open(self.file(input)).unwrap();
        ChildProcess::start(self.command(arguments).stdin(file))
    }

    pub fn file(&self, contents: &[u8]) -> PathBuf {
        let mut file = NamedTempFile::new_in(&self.scratch).unwrap();
        file.write_all(contents).unwrap();
        file.keep().unwrap().1
    }

    /// A field of `status --json`, by its JSON pointer.
    #[track_caller]
    pub fn status(&self, pointer: &str) -> serde_json::Value {
        self.run(&["status", "--json"]).json()[0]
            .pointer(pointer)
            .unwrap()
            .clone()
    }

    /// Waits until this many sessions are open, and their publishers can know it.
    pub fn await_sessions(&self, count: u64) {
        wait_until("they are open", || {
            self.status("/counters/sessions_opened") == count
        });
        wait_until("that is durable", || {
            self.status("/durable_seq") == self.status("/committed_seq")
        });
    }

    /// Starts a reliable reader, and returns once publishers wait for it.
    pub fn reliable_reader(&self, arguments: &[&str]) -> ChildProcess {
        let before = self.status("/reliable_readers");
        let reader = self.start(&[&["read", "--follow", "--reliable"], arguments].concat());
        wait_until("the reader is attached", || {
            self.status("/reliable_readers") != before
        });
        reader
    }
}

pub fn is_empty(dir: &Path) -> bool {
    fs::read_dir(dir).unwrap().next().is_none()
}

/// `count` lines such as `name 17 ….`, of lengths that vary up to `longest`.
pub fn lines(name: &str, count: usize, longest: usize) -> Vec<u8> {
    let line = |number| format!("{name} {number} {}\n", ".".repeat(number * 7919 % longest));
    (1..=count)
        .flat_map(|number| line(number).into_bytes())
        .collect()
}

/// The lines of `text` that begin with this name.
pub fn lines_of(name: &str, text: &[u8]) -> Vec<u8> {
    let prefix = format!("{name} ");
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    lines
        .filter(|line| line.starts_with(prefix.as_bytes()))
        .flatten()
        .copied()
        .collect()
}

/// Splits text after this many lines.
pub fn split_lines(text: &[u8], count: usize) -> (&[u8], &[u8]) {
    text.split_at(
        text.split_inclusive(|&byte| byte == b'\n')
            .take(count)
            .map(<[u8]>::len)
            .sum(),
    )
}

/// Runs the calling test in a process of its own, for a test that forks or changes its whole
/// process.
pub fn in_own_process(test: impl FnOnce()) {
    const MARKER: &str = "EMBARCADERO_TEST_IS_ALONE";
    if std::env::var_os(MARKER).is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", &name, "--nocapture"])
        .env(MARKER, "1");
    let ended = ChildProcess::start(&mut command).wait();
    eprint!("{}", ended.stderr);
    assert!(ended.text().contains("1 passed"));
}
