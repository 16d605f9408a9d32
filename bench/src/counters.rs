//! The kernel's performance counters for the sequencer's threads, in user space only.

use std::fs;

use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Counter};

/// One event, summed over the threads.
pub struct PerfReading {
    pub name: &'static str,
    pub is_hardware: bool,
    /// The count, or why the machine cannot count the event.
    pub value: Result<u64, String>,
}

pub struct PerfCounters(Vec<(&'static str, bool, std::io::Result<Vec<Counter>>)>);

impl PerfCounters {
    pub fn start() -> Self {
        let events: [(_, Event); 6] = [
            ("cycles", Hardware::CPU_CYCLES.into()),
            ("instructions", Hardware::INSTRUCTIONS.into()),
            ("cache_misses", Hardware::CACHE_MISSES.into()),
            ("branch_misses", Hardware::BRANCH_MISSES.into()),
            ("cpu_nanoseconds", Software::TASK_CLOCK.into()),
            ("page_faults", Software::PAGE_FAULTS.into()),
        ];
        let threads = sequencer_threads();
        let open = |(name, event): (_, Event)| {
            let counter = |&thread| {
                let mut counter = Builder::new()
                    .kind(event.clone())
                    .observe_pid(thread)
                    .build()?;
                counter.enable().map(|()| counter)
            };
            (
                name,
                matches!(event, Event::Hardware(_)),
                threads.iter().map(counter).collect(),
            )
        };
        Self(events.map(open).into())
    }

    pub fn stop(self) -> Vec<PerfReading> {
        let read = |(name, is_hardware, counters): (_, _, std::io::Result<Vec<Counter>>)| {
            let value = counters.and_then(|mut it| it.iter_mut().map(Counter::read).sum());
            PerfReading {
                name,
                is_hardware,
                value: value.map_err(|error| error.to_string()),
            }
        };
        self.0.into_iter().map(read).collect()
    }
}

/// The ids of the sequencer's pinned threads, found by their names.
fn sequencer_threads() -> Vec<i32> {
    const NAMES: [&str; 5] = [
        "emb-sequencer",
        "emb-collect",
        "emb-shard",
        "emb-writer",
        "emb-core",
    ];
    let id = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        NAMES
            .iter()
            .any(|it| name.starts_with(it))
            .then(|| task.file_name().to_str()?.parse().ok())?
    };
    fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(id)
        .collect()
}
