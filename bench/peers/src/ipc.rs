//! Drives a shared-memory peer from two pinned threads that poll.

use std::hint::spin_loop;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::measure::{Figures, round_trips};
use crate::record::Records;
use crate::{Run, Work, stop};

const RECORDS_PER_CLOCK_READING: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub enum Channel {
    Out = 1,
    Back = 2,
}

/// Opens the two ends of a channel. Each end is opened on the thread that uses it, because neither
/// Aeron's nor iceoryx2's ends can move between threads.
pub trait Transport: Sync {
    fn sender(&self, channel: Channel) -> Result<impl Sender>;
    fn receiver(&self, channel: Channel) -> Result<impl Receiver>;
}

pub trait Sender {
    /// Sends the next record, waiting for room if need be.
    fn send(&mut self, records: &mut Records) -> Result<()>;
}

pub trait Receiver {
    /// Checks some of the records that have arrived. Returns true if there were any.
    fn poll(&mut self, records: &mut Records) -> Result<bool>;
}

/// Waits for the other thread to open its end.
pub fn until(ready: impl Fn() -> bool) -> Result<()> {
    while !ready() {
        stop::check()?;
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub fn measure(transport: &impl Transport, run: &Run) -> Result<Figures> {
    stop::after(run.duration + PATIENCE);
    match run.work {
        Work::Stream => stream(transport, run),
        Work::RoundTrip => ping_pong(transport, run),
        Work::ManyWriters | Work::FanOut | Work::Group => {
            bail!("only a server has many connections")
        }
    }
}

fn stream(transport: &impl Transport, run: &Run) -> Result<Figures> {
    let total = OnceLock::new();
    let send = |side: Side| {
        let mut out = transport.sender(Channel::Out)?;
        let mut sent = run.records();
        side.begin()?;
        let began = Instant::now();
        while began.elapsed() < run.duration {
            stop::check()?;
            for _ in 0..RECORDS_PER_CLOCK_READING.div_ceil(run.pack.into()) {
                out.send(&mut sent)?;
            }
        }
        total.get_or_init(|| sent.count());
        side.end()?;
        Ok((began, sent.count()))
    };
    let receive = |side: Side| {
        let mut out = transport.receiver(Channel::Out)?;
        let mut came = run.records();
        side.begin()?;
        while wait(&mut out, &mut came, &total, hang_back)? {}
        let ended = Instant::now();
        side.end()?;
        Ok(ended)
    };
    let ((began, records), ended) = on_two_cores(send, receive)?;
    Ok(Figures::rate(records, ended - began))
}

fn ping_pong(transport: &impl Transport, run: &Run) -> Result<Figures> {
    let total = OnceLock::new();
    let ping = |side: Side| {
        let mut out = transport.sender(Channel::Out)?;
        let mut sent = run.records();
        let mut back = transport.receiver(Channel::Back)?;
        let mut came = run.records();
        side.begin()?;
        let figures = round_trips(run.duration, || {
            out.send(&mut sent)?;
            wait(&mut back, &mut came, &total, spin_loop).map(drop)
        })?;
        total.get_or_init(|| sent.count());
        side.end()?;
        while wait(&mut back, &mut came, &total, spin_loop)? {}
        Ok(figures)
    };
    let pong = |side: Side| {
        let mut out = transport.receiver(Channel::Out)?;
        let mut came = run.records();
        let mut back = transport.sender(Channel::Back)?;
        let mut sent = run.records();
        side.begin()?;
        while wait(&mut out, &mut came, &total, spin_loop)? {
            back.send(&mut sent)?;
        }
        side.end()
    };
    Ok(on_two_cores(ping, pong)?.0)
}

/// Polls until records arrive. Returns `false` if all `total` records have already arrived.
#[inline]
fn wait(
    receiver: &mut impl Receiver,
    came: &mut Records,
    total: &OnceLock<u64>,
    idle: impl Fn(),
) -> Result<bool> {
    loop {
        if receiver.poll(came)? {
            return Ok(true);
        }
        if let Some(&total) = total.get() {
            // The last records may have arrived since the poll above. Two polls are needed, because
            // Aeron can spend one on a term's padding.
            if receiver.poll(came)? || receiver.poll(came)? {
                return Ok(true);
            }
            ensure!(
                came.count() == total,
                "{} records came of {total}",
                came.count()
            );
            return Ok(false);
        }
        stop::check()?;
        idle();
    }
}

/// Spins briefly, so that the sender gets ahead. A receiver that is close behind the sender keeps
/// taking away the cache line that is being written. The pause raises Aeron's rate for small
/// records by about half.
fn hang_back() {
    let began = Instant::now();
    while began.elapsed() < Duration::from_micros(40) {
        spin_loop();
    }
}

/// The sending thread or the receiving thread.
struct Side<'a> {
    core: usize,
    arrivals: &'a AtomicUsize,
}

impl Side<'_> {
    /// Pins this thread and waits for the other side. If the thread were pinned earlier, the
    /// threads that a client starts would be confined to this core too.
    fn begin(&self) -> Result<()> {
        pin(self.core)?;
        self.meet(2)
    }

    /// Keeps this side's ends open until the other side is done with them.
    fn end(&self) -> Result<()> {
        self.meet(4)
    }

    // This does not use a `Barrier`, which would wait for ever for a side that has failed.
    fn meet(&self, arrivals: usize) -> Result<()> {
        self.arrivals.fetch_add(1, SeqCst);
        while self.arrivals.load(SeqCst) < arrivals {
            stop::check()?;
            thread::yield_now();
        }
        Ok(())
    }

    fn play<T>(self, part: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        part(self).inspect_err(|error| stop::because(format!("{error:#}")))
    }
}

fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    sched_setaffinity(Pid::from_raw(0), &set).with_context(|| format!("cannot pin to core {core}"))
}

/// Returns the sender's core and the receiver's core.
fn cores() -> Result<(usize, usize)> {
    let set = sched_getaffinity(Pid::from_raw(0))?;
    let allowed: Vec<_> = (0..CpuSet::count())
        .filter(|&core| set.is_set(core) == Ok(true))
        .collect();
    let [low, .., high] = allowed[..] else {
        bail!("this needs two cores")
    };
    Ok((low, high))
}

/// Runs `start` on the receiver's core. Any threads that `start` spawns stay on that core.
pub fn on_receivers_core<T: Send>(start: impl FnOnce() -> T + Send) -> Result<T> {
    let (_, core) = cores()?;
    let joined = thread::scope(|scope| scope.spawn(|| pin(core).map(|()| start())).join());
    joined.unwrap_or_else(|_| bail!("a thread panicked"))
}

fn on_two_cores<S: Send, R: Send>(
    sender: impl FnOnce(Side) -> Result<S> + Send,
    receiver: impl FnOnce(Side) -> Result<R> + Send,
) -> Result<(S, R)> {
    let (low, high) = cores()?;
    let arrivals = &AtomicUsize::new(0);
    let (sent, received) = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            Side {
                core: low,
                arrivals,
            }
            .play(sender)
        });
        let receiver = scope.spawn(|| {
            Side {
                core: high,
                arrivals,
            }
            .play(receiver)
        });
        (sender.join(), receiver.join())
    });
    stop::check()?;
    let (Ok(sent), Ok(received)) = (sent, received) else {
        bail!("a thread panicked")
    };
    Ok((sent?, received?))
}
