//! Shows the progress of a long task: as a bar if standard error is a terminal, and as a status
//! line to systemd if systemd supervises the process.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_storage::progress;
use indicatif::{ProgressBar, ProgressStyle};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

/// A task that finishes within this time shows no progress.
const SHOW_AFTER: Duration = Duration::from_millis(500);
const REDRAW_EVERY: Duration = Duration::from_millis(100);

static BAR: LazyLock<SharedMutex<Option<ProgressBar>>> = LazyLock::new(SharedMutex::default);

/// Hides the bar while `write` prints, so that the two do not mix on the terminal.
pub fn suspend<T>(write: impl FnOnce() -> T) -> T {
    let bar = BAR.lock().clone();
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub fn clear() {
    if let Some(bar) = BAR.lock().take() {
        bar.finish_and_clear();
    }
}

pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    let task = ProgressBarTask {
        name: String::new(),
        next_draw: Instant::now(),
    };
    ProgressBarLayer(SharedMutex::new(task))
        .with_filter(Targets::new().with_target(progress::TARGET, Level::TRACE))
}

/// Draws the bar from `tracing` events.
struct ProgressBarLayer(SharedMutex<ProgressBarTask>);

/// The task that has last reported progress.
struct ProgressBarTask {
    name: String,
    next_draw: Instant,
}

/// The fields of one progress event.
#[derive(Default)]
struct ProgressEvent {
    task: String,
    unit: String,
    done: u64,
    total: u64,
}

impl Visit for ProgressEvent {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "done" {
            self.done = value;
        } else {
            self.total = value;
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "task" {
            self.task = value.into();
        } else {
            self.unit = value.into();
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl ProgressEvent {
    fn new_bar(&self) -> ProgressBar {
        let Self {
            task,
            unit,
            done,
            total,
        } = self;
        let template = if *total == u64::MAX {
            format!("{task} {{bytes}}, {{bytes_per_sec}}")
        } else if unit == "bytes" {
            format!("{task} {{wide_bar}} {{bytes}} of {{total_bytes}}, {{eta}} left")
        } else {
            format!("{task} {{wide_bar}} {{human_pos}} of {{human_len}} {unit}, {{eta}} left")
        };
        let style = ProgressStyle::with_template(&template).expect("the template is valid");
        let bar = ProgressBar::new(*total)
            .with_style(style)
            .with_position(*done);
        bar.reset_eta();
        bar
    }
}

impl<S: Subscriber> Layer<S> for ProgressBarLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut report = ProgressEvent::default();
        let now = Instant::now();
        event.record(&mut report);
        let mut shown = self.0.lock();
        if report.done >= report.total || report.task != shown.name {
            shown.name = report.task;
            shown.next_draw = now + SHOW_AFTER;
            clear();
        } else if now >= shown.next_draw {
            shown.next_draw = now + REDRAW_EVERY;
            BAR.lock()
                .get_or_insert_with(|| report.new_bar())
                .set_position(report.done);
            let ProgressEvent {
                task,
                unit,
                done,
                total,
            } = report;
            super::systemd::report_progress(&format!("{task}: {done} of {total} {unit}"));
        }
    }
}
