//! The speed targets: each row of work beside its baseline, in alternating runs.

mod attributes;
mod chart;
mod cleaner;
mod cluster;
mod compare;
mod files;
mod group;
mod kafka;
mod local;
mod peers;
mod python;
mod reader_loop;
mod readers;
mod remote;
pub mod served;
mod tenants;
mod worker_loop;
mod writer_loop;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{Args, value_parser};
use cluster::FollowerCondition;
use compare::{Measurement, NamedMeasureFn, RatioTarget, SpeedTarget};
use embarcadero::{Settings, Totals};
use files::TextCorpus;
use kafka::KafkaServer;
use tenants::Neighbour;

use crate::contention::ContentionBench;
use crate::core_distance::CoreDistance;
use crate::report::require_writable;
use crate::tcp::TcpBench;
use crate::workload::{self, Workload};
use crate::{ideal, run};

#[derive(Args)]
#[command(after_help = "The rows with peers need `bench/peers/install.sh` first.")]
pub struct TargetsBench {
    /// The rows to run [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(ROWS.map(|row| row.name)))]
    names: Vec<String>,
    /// Runs of each side that must have the same placement
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of one run
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// A directory on the disk to measure [default: the temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// A directory of text files, for durable-file and replay [default: the sources that cargo has
    /// fetched]
    #[arg(long, value_name = "DIR")]
    text: Option<PathBuf>,
    /// How much of that text is published; it is repeated if there is less. The log of
    /// beside-replay has this size too
    #[arg(long, value_name = "SIZE", default_value = "600MB")]
    text_size: ByteSize,
    /// Draw the ratios in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// A setting for the sequencer
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[arg(skip)]
    corpus: OnceLock<TextCorpus>,
    #[arg(skip)]
    replayed: OnceLock<readers::ReplayedLog>,
    /// The average number of records in a batch, in our latest run. Relaxed: that run has ended
    /// when a baseline reads this.
    #[arg(skip)]
    packing: AtomicU64,
}

const IDEAL: NamedMeasureFn = ("the ideal loop", |it| {
    ideal::rate(10_000, it.duration).map(Measurement::Rate)
});
const ORDER: NamedMeasureFn = ("order", |it| it.order("--check-in-pauses"));

const CLUSTER: NamedMeasureFn = ("a healthy cluster", |it| {
    cluster::stream(it, FollowerCondition::Healthy)
});

const ROWS: [SpeedTarget; 35] = [
    SpeedTarget {
        name: "order",
        unit: "batches/s",
        goal: |cores| match cores {
            CoreDistance::Near => Some(RatioTarget::AtLeast(0.3)),
            CoreDistance::Far => Some(RatioTarget::AtLeast(0.7)),
        },
        ours: ORDER.1,
        baselines: &[IDEAL],
    },
    SpeedTarget {
        name: "order-million",
        unit: "batches/s",
        goal: |_| Some(RatioTarget::AtLeast(0.4)),
        ours: |it| it.order("--check-in-pauses --clients=1000000"),
        baselines: &[(IDEAL.0, |it| {
            ideal::rate(1_000_000, it.duration).map(Measurement::Rate)
        })],
    },
    SpeedTarget {
        name: "order-disorder",
        unit: "batches/s",
        goal: |_| Some(RatioTarget::AtLeast(0.7)),
        ours: |it| it.order("--check-in-pauses --reorder=0.25 --drop=0.001"),
        baselines: &[ORDER],
    },
    SpeedTarget {
        name: "ipc-small",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(2.0)),
        ours: |it| local::stream(it, 32),
        baselines: &[
            ("Aeron IPC", |it| {
                peers::measure(it, "aeron stream --size=32")
            }),
            ("Aeron IPC, small terms", |it| {
                peers::measure(it, "aeron-small-terms stream --size=32")
            }),
            ("iceoryx2", |it| {
                peers::measure(it, "iceoryx2 stream --size=32")
            }),
        ],
    },
    SpeedTarget {
        name: "ipc-small-packed",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(1.0)),
        ours: |it| local::stream(it, 32),
        baselines: &[
            ("Aeron IPC, packed", |it| {
                it.packed("aeron stream --size=32")
            }),
            ("Aeron IPC, packed, small terms", |it| {
                it.packed("aeron-small-terms stream --size=32")
            }),
        ],
    },
    SpeedTarget {
        name: "c-small",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| local::stream_from_c(it, 32),
        baselines: &[("ipc-small", |it| local::stream(it, 32))],
    },
    SpeedTarget {
        name: "ipc-large",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(1.2)),
        ours: |it| local::stream(it, 1024),
        baselines: &[
            ("Aeron IPC", |it| {
                peers::measure(it, "aeron stream --size=1024")
            }),
            ("Aeron IPC, small terms", |it| {
                peers::measure(it, "aeron-small-terms stream --size=1024")
            }),
            ("iceoryx2", |it| {
                peers::measure(it, "iceoryx2 stream --size=1024")
            }),
        ],
    },
    SpeedTarget {
        name: "ipc-latency",
        unit: "ns",
        goal: |cores| match cores {
            CoreDistance::Near => Some(RatioTarget::AtMost(2.0)),
            CoreDistance::Far => Some(RatioTarget::AtMost(1.5)),
        },
        ours: local::round_trip,
        baselines: &[
            ("Aeron IPC", |it| {
                peers::measure(it, "aeron round-trip --size=32")
            }),
            ("iceoryx2", |it| {
                peers::measure(it, "iceoryx2 round-trip --size=32")
            }),
        ],
    },
    SpeedTarget {
        name: "ipc-served",
        unit: "records/s",
        goal: |_| None,
        ours: served::stream,
        baselines: &[],
    },
    SpeedTarget {
        name: "tcp-bulk",
        unit: "bytes/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| {
            it.parse::<TcpBench>("")?
                .publish(None)
                .map(Measurement::Rate)
        },
        baselines: &[
            ("a bare stream", |it| it.bare_stream(0)),
            ("a bare stream on two cores", |it| it.bare_stream(1)),
            ("a bare stream on one core", |it| it.bare_stream(2)),
        ],
    },
    SpeedTarget {
        name: "tcp-durable",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(15.0)),
        ours: remote::stream,
        baselines: &[
            ("Redis Streams", |it| {
                peers::measure(it, "redis stream --size=100")
            }),
            ("JetStream", |it| {
                peers::measure(it, "nats stream --size=100")
            }),
        ],
    },
    SpeedTarget {
        name: "tcp-durable-packed",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(1.2)),
        ours: remote::stream,
        baselines: &[
            ("Redis Streams, packed", |it| {
                it.packed_with_window("redis stream --size=100")
            }),
            ("JetStream, packed", |it| {
                it.packed_with_window("nats stream --size=100")
            }),
        ],
    },
    SpeedTarget {
        name: "attributes",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.6)),
        ours: attributes::stream,
        baselines: &[("plain records", remote::stream)],
    },
    SpeedTarget {
        name: "beside-cleaner",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.7)),
        ours: |it| cleaner::stream(it, true),
        baselines: &[("with nothing to clean", |it| cleaner::stream(it, false))],
    },
    SpeedTarget {
        name: "beside-tenant",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| tenants::stream(it, Neighbour::FloodsWithLimit),
        baselines: &[("alone", |it| tenants::stream(it, Neighbour::Idle))],
    },
    SpeedTarget {
        name: "beside-unlimited",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| tenants::stream(it, Neighbour::FloodsWithoutLimit),
        baselines: &[("alone", |it| tenants::stream(it, Neighbour::Idle))],
    },
    SpeedTarget {
        name: "many-writers",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(1.5)),
        ours: remote::many_writers,
        baselines: &[
            ("Redis Streams", |it| {
                peers::measure(it, "redis many-writers --size=100")
            }),
            ("JetStream", |it| {
                peers::measure(it, "nats-fsync many-writers --size=100")
            }),
        ],
    },
    SpeedTarget {
        name: "durable-latency",
        unit: "ns",
        goal: |_| Some(RatioTarget::AtMost(0.7)),
        ours: remote::round_trip,
        baselines: &[
            ("Redis Streams", |it| {
                peers::measure(it, "redis round-trip --size=100")
            }),
            ("JetStream", |it| {
                peers::measure(it, "nats-fsync round-trip --size=100")
            }),
        ],
    },
    SpeedTarget {
        name: "durable-file",
        unit: "bytes/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: files::publish,
        baselines: &[("dd", files::dd)],
    },
    SpeedTarget {
        name: "replay",
        unit: "bytes/s",
        goal: |_| Some(RatioTarget::AtLeast(0.6)),
        ours: files::read,
        baselines: &[("cat", files::cat)],
    },
    SpeedTarget {
        name: "fan-out",
        unit: "deliveries/s",
        goal: |_| Some(RatioTarget::AtLeast(1.0)),
        ours: readers::fan_out,
        baselines: &[("core NATS", |it| {
            peers::measure(it, "nats fan-out --size=100")
        })],
    },
    SpeedTarget {
        name: "group",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(3.0)),
        ours: group::work,
        baselines: &[("JetStream", |it| {
            peers::measure(it, "nats group --size=100")
        })],
    },
    SpeedTarget {
        name: "kafka-produce",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.7)),
        ours: |it| kafka::produce(it, KafkaServer::ours),
        baselines: &[("librdkafka's mock cluster", |it| {
            kafka::produce(it, KafkaServer::mock)
        })],
    },
    SpeedTarget {
        name: "kafka-consume",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.7)),
        ours: |it| kafka::consume(it, KafkaServer::ours),
        baselines: &[("librdkafka's mock cluster", |it| {
            kafka::consume(it, KafkaServer::mock)
        })],
    },
    SpeedTarget {
        name: "python",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(1.5)),
        ours: python::native,
        baselines: &[("confluent-kafka", python::through_kafka)],
    },
    SpeedTarget {
        name: "quiet-readers",
        unit: "records/CPU-s",
        // A record may take a tenth more processor time.
        goal: |_| Some(RatioTarget::AtLeast(0.91)),
        ours: |it| readers::beside_quiet_readers(it, 5000),
        baselines: &[("a tenth of the readers", |it| {
            readers::beside_quiet_readers(it, 500)
        })],
    },
    SpeedTarget {
        name: "beside-replay",
        unit: "ns",
        goal: |_| Some(RatioTarget::AtMost(3.0)),
        ours: readers::beside_replay,
        baselines: &[("alone", readers::alone)],
    },
    SpeedTarget {
        name: "cluster-durable",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(5.0)),
        ours: CLUSTER.1,
        baselines: &[("JetStream, three replicas", |it| {
            peers::measure(it, "nats stream --size=100 --replicas=3")
        })],
    },
    SpeedTarget {
        name: "cluster-durable-packed",
        unit: "records/s",
        goal: |_| None,
        ours: CLUSTER.1,
        baselines: &[("JetStream, three replicas, packed", |it| {
            it.packed_with_window("nats stream --size=100 --replicas=3")
        })],
    },
    SpeedTarget {
        name: "cluster-against-lone",
        unit: "records/s",
        goal: |_| None,
        ours: CLUSTER.1,
        baselines: &[("a lone server", remote::stream)],
    },
    SpeedTarget {
        name: "cluster-slow-follower",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| cluster::stream(it, FollowerCondition::Slow),
        baselines: &[CLUSTER],
    },
    SpeedTarget {
        name: "cluster-frozen-follower",
        unit: "records/s",
        goal: |_| Some(RatioTarget::AtLeast(0.8)),
        ours: |it| cluster::stream(it, FollowerCondition::Frozen),
        baselines: &[CLUSTER],
    },
    SpeedTarget {
        name: "cluster-latency",
        unit: "ns",
        goal: |_| Some(RatioTarget::AtMost(0.8)),
        ours: cluster::round_trip,
        baselines: &[("JetStream, three replicas", |it| {
            peers::measure(it, "nats-fsync round-trip --size=100 --replicas=3")
        })],
    },
    SpeedTarget {
        name: "delegation",
        unit: "intents/s",
        goal: |_| Some(RatioTarget::AtLeast(5.0)),
        ours: |it| it.contend("delegating"),
        baselines: &[("retrying", |it| it.contend("retrying"))],
    },
    SpeedTarget {
        name: "delegation-chains",
        unit: "intents/s",
        goal: |_| None,
        ours: |it| it.contend("delegating"),
        baselines: &[("chaining", |it| it.contend("chaining"))],
    },
];

impl TargetsBench {
    pub fn run(&self, as_json: bool) -> Result<()> {
        self.chart.as_deref().map_or(Ok(()), require_writable)?;
        let mut results = Vec::new();
        let mut failures = 0;
        for row in ROWS
            .iter()
            .filter(|row| self.names.is_empty() || self.names.iter().any(|it| it == row.name))
        {
            match row.measure(self) {
                Ok(found) => {
                    for result in found {
                        result.print(as_json);
                        results.push(result);
                    }
                }
                Err(error) => {
                    eprintln!("{}: not measured: {error:#}", row.name);
                    failures += 1;
                }
            }
        }
        self.chart
            .as_ref()
            .map_or(Ok(()), |path| chart::draw(&results, path))?;
        ensure!(
            failures == 0,
            "{failures} of the rows could not be measured"
        );
        Ok(())
    }

    /// The arguments of another of the harness's commands, with this one's duration and settings.
    fn parse<T: Args + clap::FromArgMatches>(&self, arguments: &str) -> Result<T> {
        let own = self
            .set
            .iter()
            .map(|it| format!("--set={it}"))
            .chain([format!("--duration={}ns", self.duration.as_nanos())]);
        workload::parse(arguments.split_whitespace().map(String::from).chain(own))
    }

    fn order(&self, arguments: &str) -> Result<Measurement> {
        // A pause of the host must not invalidate a session.
        let arguments = format!("--set=profile=dedicated --set=order5.deadline=10s {arguments}");
        Ok(Measurement::Rate(
            run::run(&self.parse::<Workload>(&arguments)?)?.rate(),
        ))
    }

    /// Records how many records a publisher has put in a batch, for the packed baselines.
    fn note_packing(&self, totals: &Totals) {
        let packing = totals.records.div_ceil(totals.last_committed.0.max(1));
        self.packing.store(packing, Relaxed);
    }

    /// Runs a peer with as many records in each message as our latest run had in a batch.
    fn packed(&self, arguments: &str) -> Result<Measurement> {
        let packing = self.packing.load(Relaxed);
        eprintln!("  each message has {packing} records");
        peers::measure(self, &format!("{arguments} --pack={packing}"))
    }

    fn packed_with_window(&self, arguments: &str) -> Result<Measurement> {
        self.packed(&format!("{arguments} --in-flight={}", remote::WINDOW_BYTES))
    }

    fn contend(&self, way: &str) -> Result<Measurement> {
        let (rate, counts) = self
            .parse::<ContentionBench>(&format!("--way={way}"))?
            .run(&self.scratch()?)?;
        Ok(Measurement::Contended(
            rate,
            counts.refused as f64 / counts.appends as f64,
        ))
    }

    fn bare_stream(&self, pinning: usize) -> Result<Measurement> {
        self.parse::<TcpBench>("")?
            .stream(crate::tcp::placements()[pinning])
            .map(Measurement::Rate)
    }

    fn settings(&self, journal: bool) -> Result<Settings> {
        workload::change(
            Settings::default().with("journal.enabled", &journal.to_string())?,
            &self.set,
        )
    }

    fn parent(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(std::env::temp_dir)
    }

    /// An empty directory, once the disk is done with whatever the last run removed.
    fn scratch(&self) -> Result<tempfile::TempDir> {
        let dir = tempfile::tempdir_in(self.parent())?;
        nix::unistd::syncfs(std::fs::File::open(&dir)?)?;
        Ok(dir)
    }
}
