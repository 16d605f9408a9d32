//! The harness, run briefly. It checks every entry itself, so these also test the sequencer under load.

use std::process::Command;

fn run(arguments: &str) -> serde_json::Value {
    let mut harness = Command::new(env!("CARGO_BIN_EXE_embarcadero-bench"));
    harness.args(["run", "--json", "--duration=200ms", "--set=region.size=48MiB"]);
    let output = harness.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn every_order_survives_reordering_drops_and_failed_retries() {
    let faults = "--mix=0=1,2=1,4=1,5=1 --reorder=0.2 --drop=0.02 --retry-success=0.7";
    let load = "--clients=500 --rate=100000 --batch-size=100 --set=sequencer.shadow=true";
    for topology in ["--set=sequencer.topology=fused", "--set=sequencer.shards=3 --producers=2"] {
        let report = run(&format!("{faults} {load} {topology}"));
        for field in ["/committed", "/lost", "/handed_back", "/vanished", "/sequencer/out_of_order"]
        {
            assert!(report.pointer(field).unwrap().as_u64() > Some(0), "{field} in {report}");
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
fn durable_run_reads_its_journal_back_and_reports_a_ratio() {
    let mut harness = Command::new(env!("CARGO_BIN_EXE_embarcadero-bench"));
    let output = harness
        .args([
            "durable",
            "--json",
            "--size=8MiB",
            "--rounds=1",
            "--warm",
            "--set=region.size=48MiB",
        ])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["ratio"].as_f64() > Some(0.0));
}

#[test]
fn tcp_runs_check_what_they_sent_and_report_a_ratio() {
    for variant in ["--brokers=2", "--beside=stuck", "--beside=deaf"] {
        let mut harness = Command::new(env!("CARGO_BIN_EXE_embarcadero-bench"));
        harness.args([
            "tcp",
            "--json",
            "--duration=200ms",
            "--rounds=1",
            "--set=region.size=48MiB",
            "--set=region.lanes=3",
            variant,
        ]);
        let output = harness.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(report["ratio"].as_f64() > Some(0.0));
    }
}
