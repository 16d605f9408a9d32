//! A TCP proxy that cuts, delays and stalls the connections through it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

/// How often each fault occurs: once in this many bytes on average, or never with zero.
#[derive(Clone, Copy, Default)]
pub struct ProxyFaultRates {
    pub cut: usize,
    /// A delay is up to 30 ms.
    pub delay: usize,
    /// A stall is longer than a publisher waits before it tries another broker.
    pub stall: usize,
}

#[derive(Default)]
pub struct ProxyCounters {
    pub bytes: AtomicU64,
    pub cuts: AtomicU64,
    pub delays: AtomicU64,
    pub stalls: AtomicU64,
    is_over: AtomicBool,
    drops_answers: AtomicBool,
    /// The clients' connections, for as long as they are relayed.
    clients: Mutex<Vec<Weak<TcpStream>>>,
}

pub struct FaultyProxy {
    pub address: String,
    pub counters: Arc<ProxyCounters>,
}

impl FaultyProxy {
    pub fn start(target: &str, rates: ProxyFaultRates, seed: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let counts = Arc::<ProxyCounters>::default();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            counters: counts.clone(),
        };
        let target = target.to_owned();
        let mut random = Rng::with_seed(seed);
        thread::spawn(move || {
            for near in listener
                .incoming()
                .flatten()
                .take_while(|_| !counts.is_over.load(Relaxed))
            {
                let Ok(far) = TcpStream::connect(&target) else {
                    continue;
                };
                let near = Arc::new(near);
                let far = Arc::new(far);
                counts.clients.lock().unwrap().push(Arc::downgrade(&near));
                for (from, to, is_answer) in [(&near, &far, false), (&far, &near, true)] {
                    let from = from.clone();
                    let to = to.clone();
                    let counts = counts.clone();
                    let random = random.fork();
                    thread::spawn(move || relay(&from, &to, is_answer, rates, &counts, random));
                }
            }
        });
        proxy
    }

    /// Drops all that the target sends during `work`, and then cuts every connection.
    pub fn lose_answers(&self, work: impl FnOnce()) {
        self.counters.drops_answers.store(true, Relaxed);
        work();
        let clients = self.counters.clients.lock().unwrap();
        for client in clients.iter().filter_map(Weak::upgrade) {
            let _ = client.shutdown(Shutdown::Both);
        }
        self.counters.drops_answers.store(false, Relaxed);
    }
}

impl Drop for FaultyProxy {
    fn drop(&mut self) {
        self.counters.is_over.store(true, Relaxed);
        let _ = TcpStream::connect(&self.address);
    }
}

fn relay(
    mut from: &TcpStream,
    mut to: &TcpStream,
    is_answer: bool,
    rates: ProxyFaultRates,
    counts: &ProxyCounters,
    mut random: Rng,
) {
    let mut buffer = vec![0; 32 << 10];
    let _ = to.set_nodelay(true);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if is_answer && counts.drops_answers.load(Relaxed) {
            continue;
        }
        let mut strikes = |rarity: usize, counter: &AtomicU64| {
            let strikes = rarity > 0 && random.usize(..rarity) < count;
            counter.fetch_add(strikes.into(), Relaxed);
            strikes
        };
        let [is_cut, is_delayed, is_stalled] = [
            strikes(rates.cut, &counts.cuts),
            strikes(rates.delay, &counts.delays),
            strikes(rates.stall, &counts.stalls),
        ];
        thread::sleep(Duration::from_millis(
            random.u64(..30) * u64::from(is_delayed) + 400 * u64::from(is_stalled),
        ));
        counts.bytes.fetch_add(count as u64, Relaxed);
        if to
            .write_all(&buffer[..if is_cut { random.usize(..count) } else { count }])
            .is_err()
            || is_cut
        {
            break;
        }
    }
    for socket in [from, to].iter() {
        drop(socket.shutdown(Shutdown::Both));
    }
}
