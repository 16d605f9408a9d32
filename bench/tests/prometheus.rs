//! A real Prometheus scrapes the sequencer while the harness injects faults.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use embarcadero_test_skip::skip;
use serde_json::Value;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/alerts.yml");
const DASHBOARD: &str = include_str!("../../tools/dashboard.json");

/// A process that does not outlive its test.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl KillOnDrop {
    /// Starts `command`, and returns the address that follows `phrase` on its standard error.
    fn start(
        command: &mut Command,
        phrase: &str,
    ) -> (Self, String, impl Iterator<Item = String> + use<>) {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let line = lines.find(|line| line.contains(phrase)).unwrap();
        let address = line[line.find("127.0.0.1:").unwrap()..]
            .split([' ', ';'])
            .next()
            .unwrap()
            .into();
        (Self(child), address, lines)
    }

    fn cue(&mut self) {
        self.0.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }
}

/// Returns the first value of a query's result, if there is one.
fn query(server: &str, expression: &str) -> Option<f64> {
    let mut command = Command::new("promtool");
    let output = command
        .args([
            "query",
            "instant",
            "-o",
            "json",
            &format!("http://{server}"),
            expression,
        ])
        .output();
    serde_json::from_slice::<Value>(&output.unwrap().stdout).ok()?[0]["value"][1]
        .as_str()?
        .parse()
        .ok()
}

fn await_value(server: &str, expression: &str) {
    let since = Instant::now();
    while query(server, expression).is_none() {
        assert!(
            since.elapsed() < Duration::from_secs(90),
            "{expression} has no value"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn harness(retry_success: u8) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_embarcadero-bench"));
    // With these settings, a publisher resends a batch only after a retry request, and no gap
    // reaches its deadline.
    let load = "run --json --metrics=127.0.0.1:0 --clients=100 --rate=5000 --duration=2s --drop=0.01 --retry-delay=150ms \
        --set=region.size=48MiB --set=retry.resend_after=8s --set=order5.deadline=1h";
    command
        .args(load.split_whitespace())
        .arg(format!("--retry-success={retry_success}"));
    command
}

#[test]
fn order_5_metrics_are_what_the_harness_has_injected() {
    if ["prometheus", "promtool"]
        .iter()
        .any(|it| Command::new(it).arg("--version").output().is_err())
    {
        return skip("prometheus", "prometheus or promtool is not installed");
    }
    let mut runs = [0, 1].map(|it| KillOnDrop::start(&mut harness(it), "Ready."));
    let dir = tempfile::tempdir().unwrap();
    let targets = runs.each_ref().map(|it| it.1.clone());
    let config = format!(
        "global: {{scrape_interval: 100ms}}\nrule_files: [{RULES:?}]\n\
        scrape_configs: [{{job_name: embarcadero, static_configs: [{{targets: {targets:?}}}]}}]"
    );
    std::fs::write(dir.path().join("prometheus.yml"), config).unwrap();
    let mut command = Command::new("prometheus");
    command.current_dir(&dir).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]);
    let (_prometheus, server, _log) = KillOnDrop::start(&mut command, "Listening on");
    await_value(&server, "sum(up) == 2");
    for run in runs.iter_mut() {
        run.0.cue();
    }
    for run in runs.iter_mut() {
        assert!(run.2.next().unwrap().starts_with("Done."));
    }
    let done = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    await_value(&server, &format!("min(timestamp(up)) > {done}"));

    for panel in serde_json::from_str::<Value>(DASHBOARD).unwrap()["panels"]
        .as_array()
        .unwrap()
    {
        for expression in panel["targets"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["expr"].as_str().unwrap())
        {
            let expression = expression
                .replace("$instance", ".*")
                .replace("$__rate_interval", "1m");
            assert_eq!(
                query(&server, &format!("count({expression}) * 0 or vector(0)")),
                Some(0.0),
                "{expression}"
            );
        }
    }
    let scraped = targets.map(|target| {
        let hold = format!("sequencer_order5_extended_hold_buffer_size{{instance={target:?}}}");
        assert!(query(&server, &format!("max_over_time({hold}[5m])")) > Some(0.0));
        assert_eq!(query(&server, &hold), Some(0.0));
        [
            "retry_requests",
            "retries_received",
            "retries_succeeded",
            "clients_invalidated",
            "batches_dropped_on_invalidation",
        ]
        .map(|name| {
            query(
                &server,
                &format!("sequencer_order5_{name}_total{{instance={target:?}}}"),
            )
            .unwrap() as u64
        })
    });
    let injected = runs.each_mut().map(|(harness, ..)| {
        let mut report = String::new();
        harness.cue();
        harness
            .0
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut report)
            .unwrap();
        let report: Value = serde_json::from_str(&report).unwrap();
        [
            "retry_requests",
            "retries",
            "retries",
            "invalidations",
            "dropped_on_invalidation",
        ]
        .map(|it| report["order5"][it].as_u64().unwrap())
    });
    println!("scraped {scraped:?}");
    assert_eq!(scraped, injected);
    assert_eq!(
        injected.map(|counts| counts.map(|it| it.min(1))),
        [[1, 0, 0, 1, 1], [1, 1, 1, 0, 0]]
    );
}
