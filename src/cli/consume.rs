//! `consume`: joins a group, and runs a command for each record.

use std::ffi::OsString;
use std::io::{self, Write};
use std::pin::pin;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use clap::Args;
use embarcadero_io::signals::StopSignal;
use embarcadero_io::{HEALTH_CHECK_INTERVAL, block_on_waker};
use embarcadero_server::settings::SettingType;

use super::record_json::{PrintedHeader, base64_of, rfc3339};
use super::{TargetLogFlags, output};
use crate::{Error, ErrorCode, Job, Result, Worker};

const WAIT_PER_CALL: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Linux refuses to start a program with a variable of 128 KiB.
const MAX_VARIABLE_BYTES: usize = 100 << 10;

#[derive(Args)]
#[command(
    after_help = "The command gets the record on its standard input, and its fields in the variables \
        EMBARCADERO_GROUP, _STREAM, _STREAM_SEQ, _GLOBAL_SEQ, _ATTEMPT, _ACTOR and _TIME, and where it \
        has them _CLIENT, _RECORD_KEY (or _RECORD_KEY_BASE64), _HEADERS, _TIMESTAMP and _NULL. Exit \
        status 0 acknowledges the record, and any other rejects it. The lease is extended while the \
        command runs.\n\nExample:\n  embarcadero consume mailer --dir /tmp/log -- ./send-mail"
)]
pub struct ConsumeCommandArgs {
    /// The group's name
    group: String,
    #[command(flatten)]
    target: TargetLogFlags,
    /// Stop after running the command this many times
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Stop once there has been no record for this long [default: never]
    #[arg(long, value_name = "T", value_parser = Duration::parse)]
    idle: Option<Duration>,
    /// The program and its arguments, which no shell interprets
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl ConsumeCommandArgs {
    pub fn run(self) -> Result<()> {
        let mut worker = self.target.open()?.worker(&self.group)?;
        let stop = StopSignal::for_command()?;
        let consumed = self.consume(&mut worker, &stop);
        // Every decision has been flushed, so a server that is down need not hear of the leaving.
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        let closed = run_until(worker.close_async(), || Instant::now() > deadline);
        consumed.and(closed.unwrap_or(Ok(())))
    }

    fn consume(&self, worker: &mut Worker, stop: &StopSignal) -> Result<()> {
        let mut remaining = self.count.unwrap_or(u64::MAX);
        let mut idle_since = Instant::now();
        while remaining > 0 && !stop.is_raised() {
            let idle_left = self
                .idle
                .map(|idle| idle.saturating_sub(idle_since.elapsed()));
            let wait = idle_left.map_or(WAIT_PER_CALL, |it| it.min(WAIT_PER_CALL));
            let Some(jobs) = run_until(worker.next_jobs_async(1, wait), || stop.is_raised()) else {
                break;
            };
            let Some(job) = jobs?.pop() else {
                if idle_left.is_some_and(|it| it <= WAIT_PER_CALL) {
                    break;
                }
                continue;
            };
            if stop.is_raised() {
                worker.put_back(job);
                break;
            }
            match self.run_command(worker, &job) {
                Ok(status) if status.success() => worker.acknowledge(&job)?,
                Ok(status) => {
                    let record = &job.record;
                    output::note(format_args!(
                        "warning: attempt {} at record {} of the stream {:?} has failed with {status}",
                        job.attempt, record.stream_seq, &*record.stream
                    ));
                    worker.reject(&job, None, &status.to_string())?;
                }
                Err(error) => {
                    worker.put_back(job);
                    return Err(error);
                }
            }
            // So a kill repeats at most the one record that the command has.
            flush(worker, stop)?;
            remaining -= 1;
            idle_since = Instant::now();
        }
        Ok(())
    }

    /// Runs the command to its end, and keeps the record's lease meanwhile.
    fn run_command(&self, worker: &Worker, job: &Job) -> Result<ExitStatus> {
        let extend_interval = worker.ack_wait()? / 3;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).stdin(Stdio::piped());
        for (name, value) in variables(&self.group, job) {
            let name = format!("EMBARCADERO_{name}");
            // A variable of this process's own must not pass for the record's.
            match value.filter(|it| it.len() <= MAX_VARIABLE_BYTES && !it.contains('\0')) {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let action = format!("run {:?}", self.command[0]);
        let mut child = command.spawn().map_err(Error::system(&action))?;
        let (sender, ended) = mpsc::channel();
        let data = job.record.data.clone();
        embarcadero_io::spawn("emb-command", move || {
            // The command need not read its input, and its exit status says whether it minded.
            let _: Option<io::Result<()>> = child.stdin.take().map(|mut it| it.write_all(&data));
            let _ = sender.send(child.wait());
        })?;
        loop {
            match ended.recv_timeout(extend_interval) {
                Ok(status) => return status.map_err(Error::system(&action)),
                // If the worker has failed, the next call says so, once the command has ended.
                Err(RecvTimeoutError::Timeout) => drop(worker.extend(job)),
                Err(RecvTimeoutError::Disconnected) => unreachable!("the thread always sends"),
            }
        }
    }
}

/// Waits until the last decision is durable, but after a signal only for a moment.
fn flush(worker: &Worker, stop: &StopSignal) -> Result<()> {
    let mut flushed = pin!(worker.flush_async());
    let result = run_until(&mut flushed, || stop.is_raised()).or_else(|| {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        run_until(&mut flushed, || Instant::now() > deadline)
    });
    warn_if_lease_lost(result.unwrap_or_else(|| {
        let why = "the server has not answered, so the last record may be delivered again";
        Err(Error::unavailable(why))
    }))
}

/// Blocks until the future is ready, or returns `None` soon after `gives_up` has become true.
fn run_until<T>(future: impl Future<Output = T>, gives_up: impl Fn() -> bool) -> Option<T> {
    let mut future = pin!(future);
    loop {
        let output = block_on_waker(HEALTH_CHECK_INTERVAL, |waker| {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(output) => Some(output),
                Poll::Pending => None,
            }
        });
        if output.is_some() || gives_up() {
            return output;
        }
    }
}

fn warn_if_lease_lost(flushed: Result<()>) -> Result<()> {
    match flushed {
        Err(error) if error.code() == ErrorCode::LeaseLost => {
            output::note(
                "warning: LEASE_LOST: the last record's lease had gone, so it is delivered again",
            );
            Ok(())
        }
        flushed => flushed,
    }
}

/// The names of the variables without their prefix, and the values that the record has.
fn variables(group: &str, job: &Job) -> [(&'static str, Option<String>); 13] {
    let record = &job.record;
    let key = record.record_key();
    let key_text = key
        .and_then(|key| str::from_utf8(key).ok())
        .filter(|it| !it.contains('\0'));
    let headers: Vec<_> = record.headers().map(PrintedHeader).collect();
    let headers = serde_json::to_string(&headers)
        .ok()
        .filter(|_| !headers.is_empty());
    [
        ("GROUP", Some(group.into())),
        ("STREAM", Some(record.stream.to_string())),
        ("STREAM_SEQ", Some(record.stream_seq.to_string())),
        ("GLOBAL_SEQ", Some(record.global_seq.to_string())),
        ("ATTEMPT", Some(job.attempt.to_string())),
        ("ACTOR", Some(record.actor.to_string())),
        ("TIME", Some(rfc3339(record.time))),
        ("CLIENT", record.client.as_ref().map(ToString::to_string)),
        ("RECORD_KEY", key_text.map(Into::into)),
        (
            "RECORD_KEY_BASE64",
            key.filter(|_| key_text.is_none()).map(base64_of),
        ),
        ("HEADERS", headers),
        ("TIMESTAMP", record.timestamp().map(rfc3339)),
        ("NULL", record.is_null().then(|| "1".into())),
    ]
}
