//! The manual, the help and the monitoring files, checked against the program.

use std::collections::BTreeSet;
use std::process::Command;

use embarcadero::Settings;

use super::metrics::ServerWithMetrics;
use crate::support::process::{ChildProcess, TestServer, command};

const ALERTS: &str = include_str!("../../../tools/alerts.yml");

fn printed(arguments: &[&str]) -> String {
    ChildProcess::start(&mut command(arguments)).wait().text()
}

#[test]
fn manual_has_every_setting_with_its_defaults_and_no_other() {
    let mut documented = BTreeSet::new();
    for row in include_str!("../../../docs/settings.md")
        .lines()
        .filter(|line| line.starts_with("| `"))
    {
        let cells: Vec<_> = row.split(" | ").collect();
        let defaults = ["shared", "dedicated"]
            .into_iter()
            .zip(&cells[1..cells.len() - 1]);
        for (profile, default) in defaults {
            for key in cells[0].split('`').skip(1).step_by(2) {
                let base = Settings::default().with("profile", profile).unwrap();
                let changed = base
                    .clone()
                    .with(key, &default.replace(['`', '"', ','], ""))
                    .unwrap();
                assert_eq!(changed.to_string(), base.to_string(), "{key}");
                documented.insert(key.to_owned());
            }
        }
    }
    assert_eq!(
        documented,
        printed(&["config"])
            .lines()
            .map(|line| line.split(' ').next().unwrap().into())
            .collect()
    );
    printed(&[
        "config",
        "--config",
        concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tuning/systemd/embarcadero.toml"
        ),
    ]);
}

#[test]
fn settings_as_people_write_them_are_read_correctly_or_refused() {
    let site = TestServer::new();
    let read = |text: &[u8]| {
        ChildProcess::start(command(&["config", "--config"]).arg(site.file(text))).wait()
    };
    for (written, meant) in [
        ("region.size = \"64 MB\"", "region.size = \"62500KiB\""),
        (
            "[region] \r\nsize = '64mib'  \r\n",
            "region.size = \"64MiB\"",
        ),
        ("\u{FEFF}region.size=67108864", "region.size = \"64MiB\""),
        (
            "region.path = \" /dev/dax0.0 \"",
            "region.path = \"/dev/dax0.0\"",
        ),
        ("region.path = \"Auto\"", "region.path = \"auto\""),
        ("tls.cert = \"OFF\"", "tls.cert = \"off\""),
        ("keys.ttl = \"5 Min\"", "keys.ttl = \"5m\""),
        ("profile = \"Dedicated\"", "profile = \"dedicated\""),
    ] {
        assert!(read(written.as_bytes()).text().contains(meant), "{written}");
    }
    for (written, cause) in [
        (&b"journal.retain_size = 100"[..], "with its unit"),
        (b"journal.retain_size = \"100M\"", "with its unit"),
        (b"journal.retain_size = \"1,5GB\"", "with its unit"),
        (b"journal.retain_age = \"6M\"", "6months"),
        (b"journal.retain_age = 7", "a time such as"),
        (b"region.size = 64 MB", "line 1"),
        (b"\xFF\xFEp\0r\0", "not UTF-8"),
    ] {
        read(written).fails(1, &[cause]);
    }
}

#[test]
fn every_command_has_an_example_of_itself_and_is_in_the_manual() {
    let mut unvisited = vec![vec![]];
    while let Some(path) = unvisited.pop() {
        let help = printed(&[path.iter().map(String::as_str).collect(), vec!["--help"]].concat());
        let examples = help
            .split_once("Example:")
            .unwrap_or_else(|| panic!("{path:?} has none"))
            .1;
        assert!(
            examples.contains(&format!("embarcadero {}", path.join(" "))),
            "{path:?}"
        );
        assert!(
            path.iter()
                .take(1)
                .all(|it| include_str!("../../../docs/commands.md").contains(&format!("`{it}"))),
            "{path:?}"
        );
        let listed = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .take_while(|line| !line.is_empty());
        let names = listed
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|it| !["", "help"].contains(it));
        unvisited.extend(names.map(|name| [path.clone(), vec![name.into()]].concat()));
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        let script = format!(
            "{}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _embarcadero embarcadero ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}",
            printed(&["completions", "bash"])
        );
        let site = TestServer::new();
        ChildProcess::start(Command::new("bash").arg(site.file(script.as_bytes())))
            .wait()
            .text()
    };
    assert_eq!(
        [
            complete("embarcadero d"),
            complete("embarcadero serve --met")
        ],
        ["demo doctor\n", "--metrics\n"]
    );
}

#[test]
fn each_metric_is_in_the_manual_and_each_that_is_used_exists() {
    let server = ServerWithMetrics::start(&[]);
    let _reader = server.site.reliable_reader(&[]);
    let page = server.page();
    let mut exported = BTreeSet::new();
    for (name, kind) in page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '))
    {
        let name = format!("{name}{}", if kind == "counter" { "_total" } else { "" });
        let short = name.trim_start_matches("embarcadero_");
        assert!(
            include_str!("../../../docs/monitoring.md").contains(&format!("`{short}`")),
            "{name}"
        );
        exported.insert(name);
    }
    for text in [
        ALERTS,
        include_str!("../../../tools/dashboard.json"),
        include_str!("../../../docs/runbook.md"),
    ] {
        let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        for name in
            words.filter(|it| it.starts_with("embarcadero_") || it.starts_with("sequencer_"))
        {
            assert!(
                exported.contains(name.trim_end_matches("_bucket")),
                "{name}"
            );
        }
    }
}

#[test]
fn each_alert_has_its_test_and_its_entry_in_the_runbook() {
    let after = |text: &'static str, prefix| {
        text.lines()
            .filter_map(|it| it.trim().strip_prefix(prefix))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        after(ALERTS, "- alert: "),
        after(include_str!("../../../docs/runbook.md"), "### ")
    );
    assert_eq!(
        after(ALERTS, "- alert: "),
        after(
            include_str!("../../../tools/alerts.test.yml"),
            "- alertname: "
        )
    );
}
