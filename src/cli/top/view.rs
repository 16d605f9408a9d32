//! What `top` draws, from its last two samples.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Instant;

use bytesize::ByteSize;
use embarcadero_protocol::member_status::MemberHealth;
use embarcadero_protocol::{Counter, LatencyHistogram};
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Padding, Paragraph, RenderDirection, Row, Sparkline, Table, Wrap};

use super::TopSample;
use crate::cli::output::{EscapedBytes, grouped};
use crate::{ClientInfo, CursorInfo, Error, Result, Status};

/// Samples that the chart keeps.
const HISTORY: usize = 512;

pub struct TopScreen {
    previous: Status,
    latest: Status,
    taken_at: Instant,
    /// The time between `previous` and `latest`.
    seconds: f64,
    /// Why the last attempt to get a status failed.
    status_error: Option<Error>,
    /// Records each second, newest first.
    history: VecDeque<u64>,
    holding: Result<Vec<ClientInfo>>,
    cursors: Result<Vec<CursorInfo>>,
}

/// A number in at most six characters.
fn abbreviate(number: f64) -> String {
    match [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(unit, _)| number >= *unit)
    {
        Some((unit, suffix)) => format!("{:.1}{suffix}", number / unit),
        None => format!("{number:.0}"),
    }
}

fn escape(name: &str) -> String {
    EscapedBytes(name.replace('\t', "\\t").as_bytes()).to_string()
}

/// Formats a quantile of the latencies recorded between two samples, as its bucket's upper bound.
fn quantile(before: &LatencyHistogram, now: &LatencyHistogram, share: f64) -> String {
    let fresh = || {
        now.buckets()
            .zip(before.counts)
            .map(|((bound, now), before)| (bound, now.saturating_sub(before)))
    };
    let mut rank = (fresh().map(|(_, count)| count).sum::<u64>() as f64 * share).ceil() as u64;
    let bucket = fresh().filter(|(_, count)| *count > 0).find(|(_, count)| {
        rank = rank.saturating_sub(*count);
        rank == 0
    });
    match bucket {
        Some((Some(bound), _)) => format!("≤{bound:.0?}"),
        Some((None, _)) => ">2s".into(),
        None => "-".into(),
    }
}

fn pane(title: impl std::fmt::Display) -> Block<'static> {
    Block::bordered()
        .title(format!(" {title} ").bold())
        .padding(Padding::horizontal(1))
}

/// Draws a table whose columns after the first are right-aligned. If some rows do not fit, the
/// title says how many are shown.
fn draw_table<const N: usize>(
    frame: &mut Frame,
    area: Rect,
    title: &str,
    columns: [(&str, Constraint); N],
    rows: Vec<[String; N]>,
) {
    let line = |cells: [String; N]| {
        Row::new(cells.into_iter().enumerate().map(|(at, cell)| {
            if at == 0 {
                Line::from(cell)
            } else {
                Line::from(cell).right_aligned()
            }
        }))
    };
    let title = match usize::from(area.height.saturating_sub(3)) {
        room if room < rows.len() => format!("{title}: {room} of {}", rows.len()),
        _ => title.into(),
    };
    let table = Table::new(rows.into_iter().map(line), columns.map(|(_, width)| width));
    frame.render_widget(
        table
            .header(line(columns.map(|(name, _)| name.into())).dim())
            .block(pane(title)),
        area,
    );
}

impl TopScreen {
    pub fn new(status: Status) -> Self {
        let holding = Ok(Vec::new());
        let cursors = Ok(Vec::new());
        let history = VecDeque::new();
        Self {
            previous: status.clone(),
            latest: status,
            taken_at: Instant::now(),
            seconds: 1.0,
            status_error: None,
            history,
            holding,
            cursors,
        }
    }

    pub fn update(&mut self, sample: TopSample) {
        match sample {
            TopSample::Status(Ok(status), at) => {
                self.previous = std::mem::replace(&mut self.latest, *status);
                self.seconds = (at - std::mem::replace(&mut self.taken_at, at)).as_secs_f64();
                self.status_error = None;
                self.history
                    .push_front(self.rate(|it| Some(it.counters[Counter::Records])) as u64);
                self.history.truncate(HISTORY);
            }
            TopSample::Status(Err(error), _) => {
                (self.previous, self.status_error) = (self.latest.clone(), Some(error))
            }
            TopSample::Holding(holding) => self.holding = holding,
            TopSample::Cursors(cursors) => self.cursors = cursors,
        }
    }

    /// A count's growth per second. It is zero if a sample lacks the count or a restart reset it.
    fn rate(&self, count: impl Fn(&Status) -> Option<u64>) -> f64 {
        let growth = count(&self.latest)
            .zip(count(&self.previous))
            .map_or(0, |(now, before)| now.saturating_sub(before));
        growth as f64 / self.seconds
    }

    pub fn draw(&self, frame: &mut Frame) {
        let chart = if frame.area().height >= 32 { 6 } else { 0 };
        let [title, summary, chart, upper, lower] = Layout::vertical([
            Length(2 + u16::from(!self.latest.members.is_empty())),
            Length(8),
            Length(chart),
            Fill(1),
            Fill(1),
        ])
        .areas(frame.area());
        let halves = |area| Layout::horizontal([Fill(1); 2]).areas(area);
        let ([rates, latency], [lanes, shards], [holding, readers]) =
            (halves(summary), halves(upper), halves(lower));
        frame.render_widget(self.title(), title);
        self.draw_rates(frame, rates);
        self.draw_latency(frame, latency);
        let peak = self.history.iter().max().copied().unwrap_or(0);
        let history = Sparkline::default()
            .data(&self.history)
            .direction(RenderDirection::RightToLeft);
        frame.render_widget(
            history.cyan().block(pane(format_args!(
                "Records each second, up to {}",
                abbreviate(peak as f64)
            ))),
            chart,
        );
        self.draw_lanes(frame, lanes);
        self.draw_shards(frame, shards);
        self.holding(frame, holding);
        self.readers(frame, readers);
    }

    fn title(&self) -> Paragraph<'_> {
        let Status {
            active,
            term,
            region,
            committed_seq,
            durable_seq,
            journal,
            ..
        } = &self.latest;
        let first = format!(
            " {}, term {term}, {} of {}; q quits",
            escape(active),
            ByteSize(region.size),
            escape(&region.backing)
        );
        let committed = grouped(committed_seq.0);
        let unsynced = grouped(committed_seq.0 - durable_seq.0);
        let second = match &self.status_error {
            Some(error) => error.to_string().red().bold(),
            None if let Some(why) = &self.latest.durable_waits => {
                format!("Publishers wait: {}", escape(why)).red().bold()
            }
            None if *journal => {
                format!("{committed} entries ordered, {unsynced} not yet on disk").into()
            }
            None => format!("{committed} entries ordered; the journal is off").into(),
        };
        let member = |it: &MemberHealth| {
            let lag = abbreviate(committed_seq.0.saturating_sub(it.synced_seq) as f64);
            let span = Span::from(format!(
                "{} {}, {lag} behind;  ",
                escape(&it.name),
                it.state
            ));
            if it.journal_problem().is_some() {
                span.red()
            } else {
                span
            }
        };
        let members = self.latest.members.iter().map(member).collect();
        Paragraph::new(vec![
            Line::from(vec!["Embarcadero".bold(), first.into()]),
            second.into(),
            members,
        ])
    }

    fn draw_rates(&self, frame: &mut Frame, area: Rect) {
        use Counter::*;
        let rate = |counters: &[Counter]| {
            abbreviate(
                self.rate(|it| Some(counters.iter().map(|&counter| it.counters[counter]).sum())),
            )
        };
        let rows = [
            (
                "records",
                rate(&[Records]),
                "duplicates",
                rate(&[Duplicates]),
            ),
            ("batches", rate(&[Batches]), "refused", rate(&[Refused])),
            (
                "syncs",
                rate(&[JournalSyncs]),
                "returned",
                rate(&[Returned]),
            ),
            ("opens", rate(&[SessionsOpened]), "lost", rate(&[Lost])),
            (
                "early",
                rate(&[OutOfOrder]),
                "invalidated",
                rate(&[Invalidated]),
            ),
            (
                "retries",
                rate(&[Order4RetryRequests, Order5RetryRequests]),
                "deduplicated",
                rate(&[Deduplicated]),
            ),
        ];
        let lines = rows.map(|(left, first, right, second)| {
            Line::from(format!("{left:8}{first:>6}   {right:12}{second:>7}"))
        });
        frame.render_widget(
            Paragraph::new(Vec::from(lines)).block(pane("Each second")),
            area,
        );
    }

    fn draw_latency(&self, frame: &mut Frame, area: Rect) {
        let row = |name: &str, of: fn(&Status) -> &LatencyHistogram| {
            let [p50, p99, most] =
                [0.5, 0.99, 1.0].map(|share| quantile(of(&self.previous), of(&self.latest), share));
            [name.into(), p50, p99, most]
        };
        let rows = vec![
            row("commit", |it| &it.commit_latency),
            row("sync", |it| &it.sync_latency),
        ];
        draw_table(
            frame,
            area,
            "Latency",
            [
                ("", Fill(1)),
                ("P50", Length(8)),
                ("P99", Length(8)),
                ("MAX", Length(8)),
            ],
            rows,
        );
    }

    fn draw_lanes(&self, frame: &mut Frame, area: Rect) {
        let mut lanes: Vec<_> = self.latest.lanes.iter().collect();
        lanes.sort_by_key(|it| Reverse((it.quarantined, (it.fill * 10.0) as u8)));
        let rows = lanes.into_iter().map(|lane| {
            let rate = self
                .rate(|status| Some(status.lanes.iter().find(|it| it.lane == lane.lane)?.headers));
            let fill = if lane.quarantined {
                "garbage".into()
            } else {
                format!("{:.0}%", lane.fill * 100.0)
            };
            [
                lane.lane.to_string(),
                abbreviate(rate),
                abbreviate(lane.backlog as f64),
                fill,
            ]
        });
        let title = format!(
            "Lanes ({} of {} in use)",
            self.latest.region.lanes_in_use, self.latest.region.lanes
        );
        draw_table(
            frame,
            area,
            &title,
            [
                ("LANE", Fill(1)),
                ("HEADERS/S", Length(9)),
                ("BACKLOG", Length(8)),
                ("FILL", Length(8)),
            ],
            rows.collect(),
        );
    }

    fn draw_shards(&self, frame: &mut Frame, area: Rect) {
        let rows = self.latest.shards.iter().enumerate().map(|(index, shard)| {
            let rate = self.rate(|status| Some(status.shards.get(index)?.admitted));
            [
                index.to_string(),
                abbreviate(rate),
                abbreviate(shard.sessions as f64),
                abbreviate(shard.held as f64),
            ]
        });
        draw_table(
            frame,
            area,
            "Shards",
            [
                ("SHARD", Fill(1)),
                ("BATCHES/S", Length(9)),
                ("SESSIONS", Length(9)),
                ("HELD", Length(7)),
            ],
            rows.collect(),
        );
    }

    fn holding(&self, frame: &mut Frame, area: Rect) {
        let clients = match &self.holding {
            Ok(clients) => clients,
            Err(error) => {
                return frame.render_widget(
                    Paragraph::new(error.to_string())
                        .wrap(Wrap { trim: true })
                        .block(pane("Holding")),
                    area,
                );
            }
        };
        let rows = clients.iter().map(|it| {
            let name = if it.name.is_empty() {
                format!("#{}", it.session)
            } else {
                escape(&it.name)
            };
            let missing = it.gap.map_or("-".into(), |(first, _)| first.to_string());
            [
                name,
                u8::from(it.order).to_string(),
                it.held.to_string(),
                missing,
            ]
        });
        draw_table(
            frame,
            area,
            "Holding",
            [
                ("CLIENT", Fill(1)),
                ("ORDER", Length(5)),
                ("HELD", Length(5)),
                ("WAITS FOR", Length(9)),
            ],
            rows.collect(),
        );
    }

    fn readers(&self, frame: &mut Frame, area: Rect) {
        let Status {
            reliable_process,
            reliable_lag,
            journal,
            ..
        } = self.latest;
        let mut cursors: Vec<_> = self.cursors.iter().flatten().collect();
        cursors.sort_by_key(|cursor| Reverse(cursor.lag));
        let reliable = reliable_process.map(|process| {
            [
                format!("process {process}"),
                "(reliable)".into(),
                abbreviate(reliable_lag as f64),
            ]
        });
        let failure = self
            .cursors
            .as_ref()
            .err()
            .filter(|_| journal)
            .map(|error| [format!("({})", error.code()), "-".into(), "-".into()]);
        let cursors = cursors.into_iter().map(|it| {
            [
                match &it.actor {
                    Some(actor) => escape(&format!("{} ({actor})", it.name)),
                    None => escape(&it.name),
                },
                it.stream.as_deref().map_or("(all)".into(), escape),
                abbreviate(it.lag as f64),
            ]
        });
        let rows = reliable.into_iter().chain(failure).chain(cursors).collect();
        draw_table(
            frame,
            area,
            "Readers",
            [("CURSOR", Fill(3)), ("STREAM", Fill(2)), ("LAG", Length(6))],
            rows,
        );
    }
}
