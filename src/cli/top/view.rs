//! Draws the screen of `top`. Rates and latencies come from the difference between two samples.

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

use crate::cli::output::{escaped, grouped};
use crate::{ClientInfo, CursorInfo, Error, GroupInfo, Result, Status};

/// The number of samples that the chart keeps.
const HISTORY: usize = 512;

/// The result of one call to the server.
pub enum TopSample {
    Status(Result<Box<Status>>, Instant),
    Holding(Result<Vec<ClientInfo>>),
    Cursors(Result<Vec<CursorInfo>>),
    Groups(Result<Vec<GroupInfo>>),
}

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
    /// Empty if the groups cannot be listed, which the pane of readers explains.
    groups: Vec<GroupInfo>,
}

/// Formats a number in at most six characters.
fn abbreviate(number: f64) -> String {
    for (unit, suffix) in [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")] {
        if number >= unit {
            return format!("{:.1}{suffix}", number / unit);
        }
    }
    format!("{number:.0}")
}

/// Escapes control characters, including the tabs that other commands leave alone.
fn escape(name: &str) -> String {
    escaped(&name.replace('\t', "\\t"))
}

/// Formats a quantile of the latencies recorded between two samples, as its bucket's upper bound.
fn quantile(previous: &LatencyHistogram, latest: &LatencyHistogram, share: f64) -> String {
    let buckets: Vec<_> = latest
        .buckets()
        .zip(previous.counts)
        .map(|((bound, count), before)| (bound, count.saturating_sub(before)))
        .collect();
    let total: u64 = buckets.iter().map(|(_, count)| count).sum();
    let rank = (total as f64 * share).ceil() as u64;
    let mut seen = 0;
    for (bound, count) in buckets {
        seen += count;
        if count > 0 && seen >= rank {
            return match bound {
                Some(bound) => format!("≤{bound:.0?}"),
                None => ">2s".into(),
            };
        }
    }
    "-".into()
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
    // The border and the header take three lines.
    let room = usize::from(area.height.saturating_sub(3));
    let title = if room < rows.len() {
        format!("{title}: {room} of {}", rows.len())
    } else {
        title.into()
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
        Self {
            previous: status.clone(),
            latest: status,
            taken_at: Instant::now(),
            seconds: 1.0,
            status_error: None,
            history: VecDeque::new(),
            holding: Ok(Vec::new()),
            cursors: Ok(Vec::new()),
            groups: Vec::new(),
        }
    }

    pub fn update(&mut self, sample: TopSample) {
        match sample {
            TopSample::Status(Ok(status), at) => {
                self.previous = std::mem::replace(&mut self.latest, *status);
                self.seconds = (at - self.taken_at).as_secs_f64();
                self.taken_at = at;
                self.status_error = None;
                let records = self.rate(|status| Some(status.counters[Counter::Records]));
                self.history.push_front(records as u64);
                self.history.truncate(HISTORY);
            }
            TopSample::Status(Err(error), _) => {
                self.previous = self.latest.clone();
                self.status_error = Some(error);
            }
            TopSample::Holding(holding) => self.holding = holding,
            TopSample::Cursors(cursors) => self.cursors = cursors,
            TopSample::Groups(groups) => self.groups = groups.unwrap_or_default(),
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
        let [title, summary, chart, upper, lower, groups] = Layout::vertical([
            Length(2 + u16::from(!self.latest.members.is_empty())),
            Length(8),
            Length(chart),
            Fill(1),
            Fill(1),
            if self.groups.is_empty() {
                Length(0)
            } else {
                Fill(1)
            },
        ])
        .areas(frame.area());
        let halves = |area| Layout::horizontal([Fill(1); 2]).areas(area);
        let [rates, latency] = halves(summary);
        let [lanes, shards] = halves(upper);
        let [holding, readers] = halves(lower);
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
        self.draw_holding(frame, holding);
        self.draw_readers(frame, readers);
        self.draw_groups(frame, groups);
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
        let member = |member: &MemberHealth| {
            let lag = abbreviate(committed_seq.0.saturating_sub(member.synced_seq) as f64);
            let name = escape(&member.name);
            let span = Span::from(format!("{name} {}, {lag} behind;  ", member.state));
            if member.journal_problem().is_some() {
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
            let sum = |status: &Status| {
                counters
                    .iter()
                    .map(|&counter| status.counters[counter])
                    .sum()
            };
            abbreviate(self.rate(|status| Some(sum(status))))
        };
        let left = [
            ("records", rate(&[Records])),
            ("batches", rate(&[Batches])),
            ("syncs", rate(&[JournalSyncs])),
            ("opens", rate(&[SessionsOpened])),
            ("early", rate(&[OutOfOrder])),
            ("retries", rate(&[Order4RetryRequests, Order5RetryRequests])),
        ];
        let right = [
            ("duplicates", rate(&[Duplicates])),
            ("refused", rate(&[Refused])),
            ("returned", rate(&[Returned])),
            ("lost", rate(&[Lost])),
            ("invalidated", rate(&[Invalidated])),
            ("deduplicated", rate(&[Deduplicated])),
        ];
        let mut lines = Vec::new();
        for ((left, left_rate), (right, right_rate)) in left.into_iter().zip(right) {
            let text = format!("{left:8}{left_rate:>6}   {right:12}{right_rate:>7}");
            lines.push(Line::from(text));
        }
        frame.render_widget(Paragraph::new(lines).block(pane("Each second")), area);
    }

    fn draw_latency(&self, frame: &mut Frame, area: Rect) {
        let row = |name: &str, of: fn(&Status) -> &LatencyHistogram| {
            let [p50, p99, max] =
                [0.5, 0.99, 1.0].map(|share| quantile(of(&self.previous), of(&self.latest), share));
            [name.into(), p50, p99, max]
        };
        let rows = vec![
            row("commit", |status| &status.commit_latency),
            row("sync", |status| &status.sync_latency),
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
        // Sort by tenths of the fill, so that rows do not swap places on every small change.
        lanes.sort_by_key(|lane| Reverse((lane.quarantined, (lane.fill * 10.0) as u8)));
        let rows = lanes.into_iter().map(|lane| {
            let rate = self.rate(|status| {
                let same = status.lanes.iter().find(|other| other.lane == lane.lane)?;
                Some(same.headers)
            });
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

    fn draw_holding(&self, frame: &mut Frame, area: Rect) {
        let clients = match &self.holding {
            Ok(clients) => clients,
            Err(error) => {
                let text = Paragraph::new(error.to_string()).wrap(Wrap { trim: true });
                frame.render_widget(text.block(pane("Holding")), area);
                return;
            }
        };
        let rows = clients.iter().map(|client| {
            let name = if client.name.is_empty() {
                format!("#{}", client.session)
            } else {
                escape(&client.name)
            };
            let missing = client
                .gap
                .map_or("-".into(), |(first, _)| first.to_string());
            [
                name,
                u8::from(client.order).to_string(),
                client.held.to_string(),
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

    fn draw_groups(&self, frame: &mut Frame, area: Rect) {
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|group| Reverse(group.lag));
        let rows = groups.iter().map(|group| {
            [
                escape(&group.name),
                abbreviate(group.lag as f64),
                abbreviate(group.workers as f64),
                abbreviate(group.leases as f64),
                group
                    .oldest_lease
                    .map_or("-".into(), |age| format!("{age:.1?}")),
            ]
        });
        let columns = [
            ("GROUP", Fill(1)),
            ("LAG", Length(6)),
            ("WORKERS", Length(7)),
            ("LEASES", Length(6)),
            ("OLDEST LEASE", Length(12)),
        ];
        draw_table(frame, area, "Groups", columns, rows.collect::<Vec<_>>());
    }

    fn draw_readers(&self, frame: &mut Frame, area: Rect) {
        let mut rows = Vec::new();
        if let Some(process) = self.latest.reliable_process {
            let lag = abbreviate(self.latest.reliable_lag as f64);
            rows.push([format!("process {process}"), "(reliable)".into(), lag]);
        }
        match &self.cursors {
            Ok(cursors) => {
                let mut cursors: Vec<_> = cursors.iter().collect();
                cursors.sort_by_key(|cursor| Reverse(cursor.lag));
                for cursor in cursors {
                    let name = match &cursor.actor {
                        Some(actor) => escape(&format!("{} ({actor})", cursor.name)),
                        None => escape(&cursor.name),
                    };
                    let stream = cursor.stream.as_deref().map_or("(all)".into(), escape);
                    rows.push([name, stream, abbreviate(cursor.lag as f64)]);
                }
            }
            // A log without a journal has no cursors, so the error is expected.
            Err(_) if !self.latest.journal => {}
            Err(error) => rows.push([format!("({})", error.code()), "-".into(), "-".into()]),
        }
        draw_table(
            frame,
            area,
            "Readers",
            [("CURSOR", Fill(3)), ("STREAM", Fill(2)), ("LAG", Length(6))],
            rows,
        );
    }
}
