//! Short runs of the benchmark harness. The harness checks every entry, so these runs also test the
//! sequencer under load.

use std::process::Command;

fn reports(arguments: &str) -> Vec<serde_json::Value> {
    let mut harness = Command::new(env!("CARGO_BIN_EXE_embarcadero-bench"));
    let output = harness
        .args(arguments.split(' '))
        .args(["--json", "--set=region.size=48MiB"])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn run(arguments: &str) -> serde_json::Value {
    reports(&format!("run --duration=200ms {arguments}")).remove(0)
}

#[test]
fn every_order_survives_reordering_drops_and_failed_retries() {
    let faults = "--mix=0=1,2=1,4=1,5=1 --reorder=0.2 --drop=0.02 --retry-success=0.7";
    let load = "--clients=500 --rate=100000 --batch-size=100 --set=sequencer.shadow=true";
    for topology in [
        "--set=sequencer.topology=fused",
        "--set=sequencer.shards=3 --producers=2",
    ] {
        let report = run(&format!("{faults} {load} {topology}"));
        for field in [
            "/committed",
            "/lost",
            "/handed_back",
            "/vanished",
            "/sequencer/out_of_order",
        ] {
            assert!(
                report.pointer(field).unwrap().as_u64() > Some(0),
                "{field} in {report}"
            );
        }
    }
}

#[test]
fn fixed_rate_sends_its_whole_schedule_and_records_latency() {
    let report = run("--rate=10000");
    assert_eq!(report["committed"], 2001);
    assert!(report["latency_ns"]["p50"].as_u64() > Some(0));
}

#[test]
fn saturating_run_commits_all_that_it_sends() {
    for checking in ["--seed=2", "--check-in-pauses"] {
        let report = run(checking);
        assert!(report["sent"] == report["committed"] && report["sent"].as_u64() > Some(0));
    }
}

#[test]
fn curve_has_a_latency_for_each_load_and_is_drawn() {
    let dir = tempfile::tempdir().unwrap();
    let chart = dir.path().join("curve.svg");
    let points = reports(&format!(
        "curve --rounds=1 --duration=20ms --clients=100 --chart={}",
        chart.display()
    ));
    assert!(points.len() > 5 && points.is_sorted_by_key(|it| it["offered"].as_f64()));
    assert!(
        points
            .iter()
            .all(|it| it["latency_ns"]["p50"].as_f64() > Some(0.0))
    );
    assert!(std::fs::read_to_string(chart).unwrap().contains("p99"));
}

#[test]
fn each_stage_is_timed_and_its_output_checked() {
    // The harness reports nothing if the host has changed the distance between the cores during the
    // runs, but it still checks the output of each run.
    for report in
        reports("stages --rounds=1 --duration=50ms --clients=100 --reorder=0.25 --drop=0.001")
    {
        for stage in ["fused", "collector", "shard", "writer"] {
            assert!(
                report["ns_per_batch"][stage].as_f64() > Some(0.0),
                "{report}"
            );
        }
    }
}

#[test]
fn targets_without_peers_report_their_ratios() {
    let rows = [
        "order",
        "order-disorder",
        "tcp-bulk",
        "beside-tenant",
        "durable-file",
        "replay",
    ];
    let text = concat!(
        "--text-size=2MB --text=",
        env!("CARGO_MANIFEST_DIR"),
        "/src"
    );
    let found = reports(&format!(
        "targets --rounds=1 --duration=50ms --set=region.lanes=4 {text} {}",
        rows.join(" ")
    ));
    for name in rows {
        let row = found.iter().find(|it| it["name"] == name).unwrap();
        let [ours, baseline, ratio, target] =
            ["ours", "baseline", "ratio", "target"].map(|it| row[it].as_f64().unwrap());
        assert!(
            ours > 0.0 && (ours / baseline / ratio - 1.0).abs() < 1e-9 && row["unit"].is_string(),
            "{row}"
        );
        assert_eq!(row["met"], ratio >= target);
    }
}

#[test]
fn row_without_a_target_is_reported_with_no_verdict() {
    let found = reports("targets --rounds=1 --duration=50ms --set=region.size=64MiB ipc-served");
    let row = &found[0];
    assert!(row["ours"].as_f64() > Some(0.0), "{row}");
    for field in ["met", "target", "ratio"] {
        assert!(row.get(field).unwrap().is_null(), "{row}");
    }
}

#[test]
fn replays_beside_a_publisher_are_checked_and_give_a_ratio() {
    let found = reports(
        "targets --rounds=1 --duration=50ms --text-size=20MB --set=region.lanes=4 beside-replay",
    );
    assert!(found[0]["ratio"].as_f64() > Some(0.0), "{found:?}");
}

#[test]
fn durable_run_reads_its_journal_back_and_reports_a_ratio() {
    assert!(reports("durable --size=8MiB --rounds=1 --warm")[0]["ratio"].as_f64() > Some(0.0));
}

#[test]
fn tcp_runs_check_what_they_sent_and_report_a_ratio() {
    for variant in ["--brokers=2", "--copy", "--beside=stuck", "--beside=deaf"] {
        let arguments = format!("tcp --duration=200ms --rounds=1 --set=region.lanes=3 {variant}");
        assert!(reports(&arguments)[0]["ratio"].as_f64() > Some(0.0));
    }
}

#[test]
fn keyed_batches_over_many_streams_survive_faults_and_agree_with_the_model() {
    let report = run(
        "--streams=5000 --keys --batch-size=32 --rate=100000 --reorder=0.2 --drop=0.01 --set=sequencer.shadow=true",
    );
    assert!(report["sent"] == report["committed"] && report["sent"].as_u64() > Some(0));
}

#[test]
fn stream_takes_at_most_150_bytes_and_a_key_80() {
    let phases = reports("tables --streams=300000 --keys=3000000 --pause=0s");
    let [streams, _, keys, renewed] =
        [0, 1, 2, 3].map(|it| phases[it]["bytes_each"].as_f64().unwrap());
    assert!(
        (36.0..=150.0).contains(&streams) && (16.0..=80.0).contains(&(keys + renewed)),
        "{phases:?}"
    );
}

#[test]
fn catch_up_checks_its_pages_and_reports_a_ratio() {
    assert!(
        reports("catch-up --streams=20 --records=200 --rounds=5 --pause=0s")[0]["ratio"].as_f64()
            > Some(0.0)
    );
}

#[test]
fn failover_times_each_kind_of_takeover_and_gets_every_record_back() {
    let rows = reports("failover --rounds=1 --history=1000");
    assert_eq!(
        rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(),
        ["kill", "freeze", "handover", "nothing"]
    );
    assert!(rows.iter().all(|row| row["median_ms"].as_f64() > Some(0.0)));
}

#[test]
fn cluster_row_gets_every_record_back_from_each_member() {
    let rows = reports(
        "targets --rounds=1 --duration=50ms --set=region.size=64MiB cluster-frozen-follower",
    );
    assert!(
        rows.len() == 1 && rows[0]["ratio"].as_f64() > Some(0.0),
        "{rows:?}"
    );
}

#[test]
fn contending_senders_get_their_records_in_each_way() {
    for way in ["delegating", "retrying", "chaining"] {
        let report = reports(&format!(
            "contention --way={way} --duration=200ms --pending=16"
        ))
        .remove(0);
        assert!(
            report["rate"].as_f64() > Some(0.0)
                && report["refused"].as_u64() < report["appends"].as_u64()
        );
    }
}
