//! One sample of a server's state, and its encoding under the metric names that Prometheus sees.

use std::fmt;
use std::net::SocketAddr;

use embarcadero_io::net::tls::TlsAcceptor;
use embarcadero_protocol::group::GroupInfo;
use embarcadero_protocol::member_status::{MemberHealth, MemberState};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Counter, LatencyHistogram};
use embarcadero_storage::journal::DiskSpace;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::admin::CursorLags;
use crate::broker::BrokerStats;

/// A server's state at one scrape.
#[derive(Debug)]
pub struct MetricsSample {
    pub status: Status,
    /// `None` if there is no journal, or if the cursors' streams cannot be queried now.
    pub cursors: Option<CursorLags>,
    pub groups: Vec<GroupInfo>,
    /// The space on the journal's file system.
    pub disk: Option<DiskSpace>,
    pub is_disk_stalled: bool,
    /// This server's index among the committee's members.
    pub member_slot: Option<usize>,
}

impl MetricsSample {
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
}

impl CursorLags {
    fn rows(&self) -> Vec<(MetricLabels, u64)> {
        let labels = |cursor: &str, stream: &str| {
            [label("cursor", cursor), label("stream", stream)].concat()
        };
        let mut rows = Vec::new();
        for cursor in &self.named {
            let stream = cursor.stream.as_deref().unwrap_or_default();
            let mut labels = labels(&cursor.name, stream);
            // An unowned cursor can have the same name and stream as a shared one.
            if let Some(actor) = &cursor.actor {
                labels.extend(label("actor", actor));
            }
            rows.push((labels, cursor.lag));
        }
        if let Some(lag) = self.largest_other_lag {
            rows.push((labels("", ""), lag));
        }
        rows
    }
}

/// Renders the body of a scrape. A process that runs only brokers has no `sample`.
pub fn render(
    sample: Option<MetricsSample>,
    brokers: Vec<(SocketAddr, BrokerStats)>,
    certificate: Option<&TlsAcceptor>,
) -> String {
    let mut registry = Registry::default();
    if let Some(sample) = sample {
        registry.register_collector(Box::new(sample));
    }
    registry.register_collector(Box::new(BrokerSeries(brokers)));
    let expiry = certificate.map(|tls| {
        (
            label("file", tls.certificate_path().display()),
            tls.expiry_unix_seconds(),
        )
    });
    registry.register_collector(Box::new(CertificateExpiryGauge(expiry)));
    let mut body = String::new();
    text::encode(&mut body, &registry).expect("a string takes any text");
    body
}

/// The time series of the process's brokers, each labelled with its address.
#[derive(Debug)]
struct BrokerSeries(Vec<(SocketAddr, BrokerStats)>);

impl Collector for BrokerSeries {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let per_broker = |value: fn(&BrokerStats) -> u64| {
            let brokers = self.0.iter();
            brokers.map(move |(address, stats)| (label("listen", address), value(stats)))
        };
        let mut encoder = MetricsEncoder(encoder);
        encoder.gauges(
            "embarcadero_broker_connections",
            "Open connections.",
            per_broker(|stats| stats.connections),
        )?;
        encoder.gauges(
            "embarcadero_broker_subscriptions",
            "Readers that the broker serves, on all connections.",
            per_broker(|stats| stats.subscriptions),
        )?;
        encoder.counters(
            "embarcadero_broker_received_bytes",
            "Bytes of frames from clients.",
            per_broker(|stats| stats.received_bytes),
        )?;
        encoder.counters(
            "embarcadero_broker_sent_bytes",
            "Bytes of frames to clients.",
            per_broker(|stats| stats.sent_bytes),
        )?;
        encoder.gauges(
            "embarcadero_broker_reader_lag_entries",
            "Durable entries that the slowest reader which follows the log has yet to pass.",
            per_broker(|stats| stats.reader_lag),
        )?;
        encoder.gauges(
            "embarcadero_broker_follower_lag_entries",
            "Durable entries that have yet to be sent to the slowest follower or member.",
            per_broker(|stats| stats.follower_lag),
        )
    }
}

/// The time series of the certificate's expiry, which only a process with TLS has.
#[derive(Debug)]
struct CertificateExpiryGauge(Option<(MetricLabels, u64)>);

impl Collector for CertificateExpiryGauge {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        MetricsEncoder(encoder).gauges(
            "embarcadero_certificate_expiry_timestamp_seconds",
            "When the TLS certificate that is in use expires.",
            self.0.iter().cloned(),
        )
    }
}

/// A counter's name, without the `_total` that the encoder adds.
fn counter_name(counter: Counter, base_name: &str) -> String {
    let order5 = match counter {
        Counter::Order5RetryRequests => "retry_requests",
        Counter::Order5RetriesReceived => "retries_received",
        Counter::Order5RetriesSucceeded => "retries_succeeded",
        Counter::Invalidated => "clients_invalidated",
        Counter::DroppedOnInvalidation => "batches_dropped_on_invalidation",
        Counter::Order5Held => "extended_hold_buffer_size",
        _ => return format!("embarcadero_{base_name}"),
    };
    format!("sequencer_order5_{order5}")
}

type MetricLabels = Vec<(&'static str, String)>;

fn label(key: &'static str, value: impl ToString) -> MetricLabels {
    vec![(key, value.to_string())]
}

/// Writes whole metric families in the OpenMetrics text format.
struct MetricsEncoder<'a>(DescriptorEncoder<'a>);

impl MetricsEncoder<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.0
            .encode_descriptor(name, help, None, MetricType::Gauge)?
            .encode_gauge(&value)
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.0
            .encode_descriptor(name, help, None, MetricType::Counter)?
            .encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    fn gauges(
        &mut self,
        name: &str,
        help: &str,
        mut rows: impl Iterator<Item = (MetricLabels, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        let mut family = self
            .0
            .encode_descriptor(name, help, None, MetricType::Gauge)?;
        rows.try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        mut rows: impl Iterator<Item = (MetricLabels, u64)>,
    ) -> fmt::Result {
        let mut family = self
            .0
            .encode_descriptor(name, help, None, MetricType::Counter)?;
        rows.try_for_each(|(labels, value)| {
            family
                .encode_family(&labels)?
                .encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    fn members(&mut self, status: &Status) -> fmt::Result {
        let per_member = |value: fn(&MemberHealth, u64) -> u64| {
            let row = move |member: &MemberHealth| {
                (
                    label("member", &member.name),
                    value(member, status.committed_seq.0),
                )
            };
            status.members.iter().map(row)
        };
        self.gauges(
            "embarcadero_member_up",
            "One if the active member finds the labelled member alive.",
            per_member(|member, _| (member.state != MemberState::Down).into()),
        )?;
        self.gauges(
            "embarcadero_member_active",
            "One for the member that orders.",
            per_member(|member, _| (member.state == MemberState::Active).into()),
        )?;
        self.gauges(
            "embarcadero_member_lag_entries",
            "Ordered entries that a member's journal lacks.",
            per_member(|member, committed| committed.saturating_sub(member.synced_seq)),
        )?;
        let working_journals = match &status.members[..] {
            [] => usize::from(status.journal && status.durable_waits.is_none()),
            members => members
                .iter()
                .filter(|member| member.journal_problem().is_none())
                .count(),
        };
        self.gauge(
            "embarcadero_journals",
            "Journals that take new entries.",
            working_journals as u64,
        )?;
        self.gauge(
            "embarcadero_journals_needed",
            "Journals that must have an entry for it to be durable.",
            status.copies as u64,
        )
    }

    fn histogram(&mut self, name: &str, help: &str, times: &LatencyHistogram) -> fmt::Result {
        let buckets: Vec<_> = times
            .buckets()
            .map(|(bound, count)| {
                (
                    bound.map_or(f64::INFINITY, |bound| bound.as_secs_f64()),
                    count,
                )
            })
            .collect();
        let sum = times.nanoseconds as f64 / 1e9;
        let count = times.counts.iter().sum();
        self.0
            .encode_descriptor(name, help, None, MetricType::Histogram)?
            .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }
}

impl Collector for MetricsSample {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let Self {
            status,
            cursors,
            groups,
            disk,
            is_disk_stalled,
            member_slot,
        } = self;
        let mut out = MetricsEncoder(encoder);
        let info_labels = [
            ("version", env!("CARGO_PKG_VERSION")),
            ("log", &status.log),
            ("backing", &status.region.backing),
            (
                "member",
                member_slot.map_or(&status.active, |slot| &status.members[slot].name),
            ),
        ];
        let info_labels = info_labels
            .map(|(key, value)| (key, value.to_owned()))
            .to_vec();
        out.gauges(
            "embarcadero_info",
            "The version, log, region backing and member of this server.",
            [(info_labels, 1u64)].into_iter(),
        )?;

        for &(counter, base_name) in Counter::ALL {
            use Counter::*;
            let name = counter_name(counter, base_name);
            let help = counter.description();
            let value = status.counters[counter];
            match counter {
                Refused => out.counters(
                    &name,
                    help,
                    status
                        .refusals
                        .iter()
                        .map(|(code, &count)| (label("code", code), count)),
                ),
                Admitted => out.counters(
                    &name,
                    help,
                    status
                        .shards
                        .iter()
                        .zip(0..)
                        .map(|(shard, index)| (label("shard", index), shard.admitted)),
                ),
                Held | Order5Held | Sessions | DiskFull | CutOff | Streams | Keys | LogRecords => {
                    out.gauge(&name, help, value)
                }
                _ => out.counter(&name, help, value),
            }?;
        }

        let committed = status.committed_seq.0;
        let region = &status.region;
        let unsynced = if status.journal {
            committed - status.durable_seq.0
        } else {
            0
        };
        let free = disk.map(|disk| disk.free_bytes);
        let size = disk.map(|disk| disk.total_bytes);
        for (name, help, value) in [
            (
                "term",
                "The sequencer's term, which grows with each takeover or adoption of the region.",
                Some(status.term),
            ),
            (
                "committed_seq",
                "The last entry that is ordered.",
                Some(committed),
            ),
            (
                "durable_seq",
                "The last entry that is on disk.",
                status.journal.then_some(status.durable_seq.0),
            ),
            (
                "unsynced_entries",
                "Entries that wait for the disk.",
                Some(unsynced),
            ),
            (
                "disk_free_bytes",
                "Free space on the journal's file system.",
                free,
            ),
            (
                "disk_size_bytes",
                "The size of the journal's file system.",
                size,
            ),
            (
                "disk_stalled",
                "One while the journal waits for a disk that does not respond.",
                Some((*is_disk_stalled).into()),
            ),
            (
                "lanes",
                "Lanes for publishers and brokers.",
                Some(region.lanes.into()),
            ),
            (
                "lanes_in_use",
                "Lanes that have an owner.",
                Some(region.lanes_in_use as u64),
            ),
            (
                "lanes_quarantined",
                "Lanes that hold garbage.",
                Some(region.lanes_quarantined as u64),
            ),
            (
                "backlog_headers",
                "Headers in lanes that no collector has taken yet.",
                Some(status.lanes.iter().map(|lane| lane.backlog).sum()),
            ),
            (
                "reliable_readers",
                "Readers that can hold publishers back.",
                Some(status.reliable_readers as u64),
            ),
            (
                "reader_lag_entries",
                "Entries that the slowest reliable reader has yet to read.",
                Some(status.reliable_lag),
            ),
            (
                "reader_seq",
                "The last entry that the slowest reliable reader has read.",
                status
                    .reliable_process
                    .map(|_| committed - status.reliable_lag),
            ),
            (
                "cursors",
                "Named cursors.",
                cursors.as_ref().map(|cursors| cursors.count as u64),
            ),
            (
                "region_deleted",
                "One if no new client can find the region.",
                Some(status.is_region_deleted().into()),
            ),
        ] {
            if let Some(value) = value {
                out.gauge(&format!("embarcadero_{name}"), help, value)?;
            }
        }

        out.members(status)?;
        let lanes = status
            .lanes
            .iter()
            .map(|lane| (label("lane", lane.lane), lane.fill));
        out.gauges(
            "embarcadero_lane_fill_ratio",
            "The share of a lane that cannot be reused yet.",
            lanes,
        )?;
        out.gauges(
            "embarcadero_cursor_lag_records",
            "Records after a cursor, for the cursors that are furthest behind. Empty labels \
             stand for all cursors that are not named.",
            cursors.iter().flat_map(CursorLags::rows),
        )?;
        let by_group = |value: fn(&GroupInfo) -> f64| {
            groups
                .iter()
                .map(move |group| (label("group", &group.name), value(group)))
        };
        out.gauges(
            "embarcadero_group_lag_records",
            "A group's records that are not acknowledged. An empty label stands for the groups that are not named.",
            by_group(|group| group.lag as f64),
        )?;
        out.gauges(
            "embarcadero_group_oldest_lease_seconds",
            "For how long a worker has held a group's oldest lease.",
            by_group(|group| group.oldest_lease.unwrap_or_default().as_secs_f64()),
        )?;
        out.gauges(
            "embarcadero_group_workers",
            "A group's workers.",
            by_group(|group| group.workers as f64),
        )?;
        out.histogram(
            "embarcadero_commit_latency_seconds",
            "From the first sight of a header to its verdict, sampled.",
            &status.commit_latency,
        )?;
        out.histogram(
            "embarcadero_sync_latency_seconds",
            "Writing and syncing one group of the journal.",
            &status.sync_latency,
        )
    }
}
