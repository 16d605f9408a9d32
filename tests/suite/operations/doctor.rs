//! The `doctor` command, on this host and on fake hosts.

use std::fs;

use crate::support::process::TestServer;

/// The path and the contents of each file of a fake host.
type FakeHostFiles<'a> = &'a [(&'a str, &'a str)];

/// Returns one check's grade, finding and fix. If `files` is given, `doctor` reads those files in
/// place of the kernel's.
fn examine(
    site: &TestServer,
    check: &str,
    changes: &[&str],
    files: Option<FakeHostFiles>,
) -> String {
    let root = tempfile::tempdir().unwrap();
    let mut doctor = site.command(&["doctor", "--json"]);
    doctor.args(changes.iter().map(|it| format!("--set={it}")));
    doctor.args(files.map(|_| format!("--root={}", root.path().display())));
    for (path, text) in files.into_iter().flatten() {
        fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), text).unwrap();
    }
    let output = doctor.output().unwrap();
    let findings: Vec<serde_json::Value> = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        output.status.success(),
        findings.iter().all(|it| it["grade"] != "fail")
    );
    assert!(
        findings
            .iter()
            .all(|it| (it["grade"] == "ok") == it["fix"].is_null())
    );
    let found = findings.iter().find(|it| it["check"] == check).unwrap();
    ["grade", "finding", "fix"]
        .map(|it| found[it].as_str().unwrap_or_default())
        .join(": ")
}

#[test]
fn each_trouble_of_a_host_is_named_with_its_fix() {
    const CORES: (&str, &str) = ("proc/self/task/1/status", "Cpus_allowed_list:\t0-3");
    const NODES: [(&str, &str); 4] = [
        CORES,
        ("sys/devices/system/node/online", "0-1"),
        ("sys/devices/system/node/node0/cpulist", "0-1"),
        ("sys/devices/system/node/node1/cpulist", "2-3"),
    ];
    const LOGIN: [(&str, &str); 2] = [
        ("run/systemd/system/x", ""),
        ("proc/self/status", "Uid:\t1000\t1000"),
    ];
    const ONE_GIGABYTE: (&str, &str) = (
        "proc/self/limits",
        "Max address space 1000000000 unlimited bytes",
    );
    const SWAP: (&str, &str) = ("proc/meminfo", "SwapTotal: 1024 kB");
    let site = TestServer::new();
    let dedicated = "profile=dedicated";
    let clock = "sys/devices/system/clocksource/clocksource0/current_clocksource";
    let cases: [(&str, &str, FakeHostFiles, &str, &str); _] = [
        (
            "backing",
            "region.size=900TiB",
            &[],
            "fail",
            "lower region.size",
        ),
        (
            "backing",
            "region.size=16MiB",
            &[],
            "note",
            "records of only",
        ),
        ("huge_pages", "", &[], "note", "apply hugepages"),
        ("numa", "", &NODES, "ok", "node {1}"),
        (
            "numa",
            "sequencer.cores=1-2 sequencer.shards=2",
            &NODES,
            "note",
            "on one node",
        ),
        (
            "numa",
            "",
            &[&NODES[..], &[("proc/sys/kernel/numa_balancing", "1")]].concat(),
            "note",
            "apply numa",
        ),
        (
            "numa",
            "",
            &[
                &NODES[..],
                &[(
                    "proc/self/numa_maps",
                    "7f default file=/dev/shm/embarcadero-… N0=9",
                )],
            ]
            .concat(),
            "note",
            "region on {0}",
        ),
        ("remove_ipc", "", &LOGIN, "warn", "RemoveIPC=no"),
        (
            "remove_ipc",
            "",
            &[
                LOGIN[0],
                LOGIN[1],
                (
                    "etc/systemd/logind.conf.d/a.conf",
                    "[Login]\nRemoveIPC = no",
                ),
            ],
            "ok",
            "nothing",
        ),
        (
            "remove_ipc",
            "",
            &[
                LOGIN[0],
                LOGIN[1],
                ("etc/systemd/logind.conf", "#RemoveIPC=no"),
            ],
            "warn",
            "logs out",
        ),
        (
            "cpuset",
            "sequencer.cores=900",
            &[CORES],
            "fail",
            "may use [0, 1, 2, 3]",
        ),
        (
            "cpuset",
            "sequencer.shards=4",
            &[CORES],
            "note",
            "all of the cores",
        ),
        (
            "cpuset",
            dedicated,
            &[
                CORES,
                ("proc/self/cgroup", "0::/a/b"),
                ("sys/fs/cgroup/a/cpu.max", "150000 100000"),
            ],
            "warn",
            "1.5 of its 4",
        ),
        ("isolation", dedicated, &[CORES], "warn", "cores [3]"),
        (
            "isolation",
            dedicated,
            &[CORES, ("sys/devices/system/cpu/isolated", "2-3")],
            "ok",
            "no core",
        ),
        (
            "governor",
            "",
            &[
                CORES,
                (
                    "sys/devices/system/cpu/cpu3/cpufreq/scaling_governor",
                    "powersave",
                ),
            ],
            "note",
            "apply cpu",
        ),
        (
            "clock_source",
            "",
            &[(clock, "hpet")],
            "note",
            "clocksource=tsc",
        ),
        ("clock_source", "", &[(clock, "tsc\n")], "ok", "tsc"),
        (
            "io_uring",
            "io.backend=poll",
            &[],
            "note",
            "io.backend=auto",
        ),
        (
            "open_files",
            "",
            &[("proc/self/limits", "Max open files 1024 4096 files")],
            "note",
            "limit of 4096",
        ),
        (
            "locked_memory",
            dedicated,
            &[SWAP, ("proc/self/limits", "Max locked memory 0 0 bytes")],
            "warn",
            "apply memlock",
        ),
        (
            "locked_memory",
            dedicated,
            &[
                SWAP,
                (
                    "proc/self/limits",
                    "Max locked memory unlimited unlimited bytes",
                ),
            ],
            "ok",
            "room",
        ),
        ("address_space", "", &[ONE_GIGABYTE], "ok", "fits"),
        (
            "address_space",
            "keys.max=16777216",
            &[ONE_GIGABYTE],
            "fail",
            "keys.max",
        ),
        ("table_sizes", "", &[], "ok", "keys.max=4194304"),
        (
            "table_sizes",
            "",
            &[ONE_GIGABYTE],
            "note",
            "allows only keys.max=",
        ),
        (
            "disk_space",
            "journal.segment_size=900TiB",
            &[],
            "warn",
            "make room",
        ),
    ];
    for (check, changes, files, grade, phrase) in cases {
        let changes: Vec<_> = ["region.path=/dev/shm"]
            .into_iter()
            .chain(changes.split_whitespace())
            .collect();
        let found = examine(&site, check, &changes, Some(files));
        assert!(
            found.starts_with(grade) && found.contains(phrase),
            "{check} with {changes:?}: {found}"
        );
    }
    assert!(!site.dir.exists());
}

#[test]
fn running_server_is_checked_as_it_is() {
    let mut site = TestServer::new();
    site.dir = site.memory.path().join("log");
    site.serve(&["region.lanes=2"]);
    assert!(examine(&site, "backing", &[], None).contains("16.0 MiB of tmpfs"));
    assert!(examine(&site, "disk_sync", &[], None).contains("in memory"));
    let reader = site.reliable_reader(&[]);
    reader.freeze();
    site.publish(b"a\n");
    assert!(
        examine(&site, "readers", &[], None)
            .contains(&format!("process {} stands still", reader.id()))
    );
    fs::remove_file(site.status("/region/path").as_str().unwrap()).unwrap();
    assert!(examine(&site, "backing", &[], None).starts_with("fail"));
}

#[test]
fn region_is_called_left_behind_only_once_its_log_is_gone() {
    let mut site = TestServer::serving(&[]);
    let (region, place) = (
        site.status("/region/path"),
        format!("region.path={}", site.memory.path().display()),
    );
    let is_named = |site: &TestServer| {
        examine(site, "left_regions", &[&place], None).contains(region.as_str().unwrap())
    };
    assert!(!is_named(&site));
    site.server = None;
    // The next server would adopt the existing region, so it needs no room for a new one.
    assert!(!examine(&site, "backing", &["region.size=900TiB"], None).starts_with("fail"));
    assert!(!is_named(&site));
    fs::remove_dir_all(&site.dir).unwrap();
    assert!(is_named(&site));
}
