//! Groups, their workers and their jobs.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use embarcadero_client::{Job, Worker};
use embarcadero_protocol::group::GroupSettings;
use embarcadero_protocol::{Error, Result};

use crate::arguments::{array, create, optional_duration, optional_text, required, text};
use crate::batch::emb_batch;
use crate::emb_status;
use crate::error::{free, guard};
use crate::log::emb_log;
use crate::reader::emb_delivery;
use crate::record::{AttributeBuffer, emb_bytes, nanoseconds_of};
use crate::waiting::{Notifier, duration_of, status_of};

/// Which records a group has, and what happens to those that fail.
#[repr(C)]
pub struct emb_group_settings {
    /// The names of the group's streams.
    pub streams: *const *const c_char,
    pub stream_count: usize,
    /// The group also has the streams whose names begin with this, unless it is NULL.
    pub prefix: *const c_char,
    /// How long a lease lasts. The default is 30 s.
    pub ack_wait_ms: u32,
    /// After this many failures a record goes to the dead-letter stream. The default is 5.
    pub max_attempts: u32,
    /// The name of the dead-letter stream. With NULL, a record is retried for ever.
    pub dead_letter: *const c_char,
}

impl emb_group_settings {
    /// # Safety
    /// Every pointer in the settings is NULL or valid.
    unsafe fn convert(&self) -> Result<GroupSettings> {
        let mut settings = GroupSettings::default();
        // SAFETY: the caller guarantees this.
        unsafe {
            for &name in array(self.streams, self.stream_count, "streams")? {
                settings.streams.push(text(name, "streams[i]")?.into());
            }
            settings.prefix = optional_text(self.prefix, "prefix")?.map(String::from);
            settings.dead_letter =
                optional_text(self.dead_letter, "dead_letter")?.map(String::from);
        }
        if let Some(time) = optional_duration(self.ack_wait_ms) {
            settings.ack_wait = time;
        }
        if self.max_attempts > 0 {
            settings.max_attempts = self.max_attempts;
        }
        Ok(settings)
    }
}

/// Creates a group, unless it exists with the same settings. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_create_group(
    log: Option<&emb_log>,
    name: *const c_char,
    settings: Option<&emb_group_settings>,
) -> emb_status {
    guard(|| {
        // SAFETY: the caller passes valid pointers.
        let (name, settings) = unsafe {
            (
                text(name, "name")?,
                required(settings, "settings")?.convert()?,
            )
        };
        required(log, "log")?.0.create_group(name, settings)?;
        Ok(emb_status::EMB_OK)
    })
}

/// Deletes a group, and leaves its streams as they are. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_log_delete_group(
    log: Option<&emb_log>,
    name: *const c_char,
) -> emb_status {
    guard(|| {
        // SAFETY: the caller passes a string.
        let name = unsafe { text(name, "name") }?;
        required(log, "log")?.0.delete_group(name)?;
        Ok(emb_status::EMB_OK)
    })
}

/// One of the workers that share a group's records. One thread at a time may use it.
pub struct emb_worker {
    worker: Worker,
    notifier: Notifier,
}

/// A record that is leased to a worker. Any number of threads may read it at once.
pub struct emb_job {
    job: Job,
    /// These point into the job's allocations, which do not move with it.
    value: emb_bytes,
    attributes: AttributeBuffer,
}

impl emb_job {
    fn new(job: Job) -> Self {
        let record = &job.record;
        let mut attributes = AttributeBuffer::default();
        attributes.push(record.record_key(), record.headers(), record.timestamp());
        attributes.finish();
        let value = emb_bytes::of((!record.is_null()).then_some(&record.data));
        Self {
            job,
            value,
            attributes,
        }
    }
}

/// Joins a group. The caller owns `*out`, and frees it with `emb_worker_close`. Any thread may call
/// this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_worker_open(
    log: Option<&emb_log>,
    group: *const c_char,
    out: Option<&mut MaybeUninit<*mut emb_worker>>,
) -> emb_status {
    create(out, || {
        // SAFETY: the caller passes a string.
        let worker = required(log, "log")?
            .0
            .worker(unsafe { text(group, "group") }?)?;
        Ok(emb_worker {
            worker,
            notifier: Notifier::default(),
        })
    })
}

/// Leases up to `capacity` records, writes them to `jobs`, and writes their number to `*count`. The
/// caller owns each job, and frees it with `emb_job_free`. Records can still arrive after
/// `EMB_AGAIN`, and their leases run while they wait for the next call. One thread at a time may
/// call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_worker_next(
    worker: Option<&mut emb_worker>,
    timeout_ms: c_int,
    jobs: *mut *mut emb_job,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> emb_status {
    guard(|| {
        let emb_worker { worker, notifier } = required(worker, "worker")?;
        let count = required(count, "count")?;
        let jobs = required(NonNull::new(jobs), "jobs")?;
        if capacity == 0 {
            return Err(Error::invalid("the capacity must be at least 1"));
        }
        // With a timeout of 0, the server's part of the wait must outlast this call.
        let wait = if timeout_ms == 0 {
            Duration::MAX
        } else {
            duration_of(timeout_ms)
        };
        let leased = notifier
            .run(timeout_ms, worker.next_jobs_async(capacity, wait))?
            .unwrap_or_default();
        if *count.write(leased.len()) == 0 {
            return Ok(emb_status::EMB_AGAIN);
        }
        for (index, job) in leased.into_iter().enumerate() {
            // SAFETY: the caller has room for `capacity` pointers, and there are no more jobs.
            unsafe {
                jobs.add(index)
                    .write(Box::into_raw(Box::new(emb_job::new(job))))
            };
        }
        Ok(emb_status::EMB_OK)
    })
}

/// Describes the job's record as a batch of one. All that `*out` points to belongs to the job. Any
/// thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_job_record(
    job: Option<&emb_job>,
    out: Option<&mut MaybeUninit<emb_delivery>>,
) -> emb_status {
    guard(|| {
        let job = required(job, "job")?;
        let record = &job.job.record;
        required(out, "out")?.write(emb_delivery {
            count: 1,
            values: &job.value,
            attributes: job.attributes.as_ptr(),
            global_seq: record.global_seq.0,
            stream: emb_bytes::of_text(&record.stream),
            stream_seq: record.stream_seq.0,
            position: record.position.0,
            client: emb_bytes::of(record.client.as_ref().map(|it| it.as_bytes())),
            actor: emb_bytes::of_text(&record.actor),
            time_ns: nanoseconds_of(record.time),
        });
        Ok(emb_status::EMB_OK)
    })
}

/// Returns one more than the number of times that the record has failed. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_job_attempt(job: Option<&emb_job>) -> u32 {
    job.map_or(0, |it| it.job.attempt)
}

/// Makes a part for `emb_batch_atomic` that acknowledges the record. The atomic batch fails with
/// `EMB_LEASE_LOST` unless the worker still holds the record. The caller owns `*out`, and frees it
/// with `emb_batch_free`. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_job_acknowledgement(
    job: Option<&emb_job>,
    out: Option<&mut MaybeUninit<*mut emb_batch>>,
) -> emb_status {
    create(out, || {
        Ok(emb_batch(required(job, "job")?.job.acknowledgement()))
    })
}

/// Frees a job that no other thread is using. Unless it has been acknowledged, its record is
/// delivered again when its lease ends.
#[unsafe(no_mangle)]
pub extern "C" fn emb_job_free(job: Option<Box<emb_job>>) {
    free(job);
}

fn decide(
    worker: Option<&mut emb_worker>,
    job: Option<&emb_job>,
    send: impl FnOnce(&Worker, &Job) -> Result<()>,
) -> emb_status {
    guard(|| {
        send(
            &required(worker, "worker")?.worker,
            &required(job, "job")?.job,
        )?;
        Ok(emb_status::EMB_OK)
    })
}

/// Says that the record is done, without waiting. The caller keeps `job`. One thread at a time may
/// call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_worker_acknowledge(
    worker: Option<&mut emb_worker>,
    job: Option<&emb_job>,
) -> emb_status {
    decide(worker, job, Worker::acknowledge)
}

/// Counts a failure, without waiting. The record is delivered again after `delay_ms`, or with -1
/// after a delay that grows with its failures. `reason` may be NULL, and goes into any dead letter.
/// The caller keeps `job`. One thread at a time may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn emb_worker_reject(
    worker: Option<&mut emb_worker>,
    job: Option<&emb_job>,
    delay_ms: c_int,
    reason: *const c_char,
) -> emb_status {
    decide(worker, job, |worker, job| {
        // SAFETY: the caller passes a string.
        let reason = unsafe { optional_text(reason, "reason") }?;
        let delay = (delay_ms >= 0).then(|| duration_of(delay_ms));
        worker.reject(job, delay, reason.unwrap_or(""))
    })
}

/// Starts the record's lease anew, without waiting. The caller keeps `job`. One thread at a time may
/// call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_worker_extend(
    worker: Option<&mut emb_worker>,
    job: Option<&emb_job>,
) -> emb_status {
    decide(worker, job, Worker::extend)
}

/// Waits until the worker's acknowledgements are on disk. After `EMB_LEASE_LOST` some records are
/// delivered again, and the worker can go on. One thread at a time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_worker_flush(
    worker: Option<&mut emb_worker>,
    timeout_ms: c_int,
) -> emb_status {
    guard(|| {
        let emb_worker { worker, notifier } = required(worker, "worker")?;
        notifier
            .run(timeout_ms, worker.flush_async())
            .map(status_of)
    })
}

/// Gives the worker's descriptor, an eventfd, for the caller's event loop. When it is readable, read
/// its 8 bytes, and then repeat the calls that gave `EMB_AGAIN`. The worker owns it. One thread at a
/// time may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_worker_descriptor(
    worker: Option<&mut emb_worker>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> emb_status {
    guard(|| required(worker, "worker")?.notifier.write_descriptor(out))
}

/// Flushes, and leaves the group. This frees the worker even if it fails. No other thread may be
/// using the worker.
#[unsafe(no_mangle)]
pub extern "C" fn emb_worker_close(worker: Option<Box<emb_worker>>) -> emb_status {
    guard(|| {
        if let Some(handle) = worker {
            handle.worker.close()?;
        }
        Ok(emb_status::EMB_OK)
    })
}
