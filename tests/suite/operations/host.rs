//! Hosts that restrict what the server may use.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use embarcadero_io::cores;
use embarcadero_test_skip::skip;
use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::network::private_address;
use crate::support::process::{ChildProcess, PROGRAM, TestServer, lines};
use crate::support::wait_until;

/// Denies io_uring to this thread and its children, as a container's seccomp profile does.
fn forbid_io_uring() {
    let calls = BTreeMap::from([(libc::SYS_io_uring_setup, Vec::new())]);
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        refusal,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn demo_runs_as_an_ordinary_user_with_no_locked_memory_no_io_uring_and_64_mib_of_shm() {
    // The inner namespace has a user who is not root, and no capabilities.
    const RESTRICTED: &str = r#"mount -t tmpfs -o size=64m none /dev/shm && ulimit -l 0 &&
        exec unshare --map-user=1000 --map-group=1000 "$0" "$@""#;
    let run = |program: &str, arguments: &[&str]| {
        ChildProcess::start(
            Command::new("unshare")
                .args(["-rm", "sh", "-c", RESTRICTED, program])
                .args(arguments),
        )
        .wait()
    };
    let probe = run("id", &["-u"]);
    if probe.stdout != b"1000\n" {
        return skip("user-namespaces", probe.stderr);
    }
    let confined = std::thread::spawn(move || {
        forbid_io_uring();
        let findings = run(PROGRAM, &["doctor", "--set=region.path=/dev/shm"]).text();
        assert!(
            findings.contains("48.0 MiB of tmpfs")
                && findings.contains("since the kernel refuses io_uring"),
            "{findings}"
        );
        let report = run(PROGRAM, &["demo"]).text();
        assert_eq!(report.matches(" ok: ").count(), 5, "{report}");
    });
    confined.join().unwrap();
}

#[test]
fn dedicated_server_keeps_its_other_threads_off_the_sequencers_core() {
    let [_, .., last] = cores::allowed()[..] else {
        return skip("two-cores", "this process may use only one core");
    };
    let mut site = TestServer::new();
    site.serve_with(
        site.serve_command(&["profile=dedicated", "sequencer.topology=fused"])
            .args([
                "--listen",
                &private_address(),
                "--metrics",
                &private_address(),
            ]),
    );
    site.publish(&lines("p", 10, 9));
    let tasks = format!("/proc/{}/task", site.server().id());
    wait_until("only the sequencer is there", || {
        let statuses = fs::read_dir(&tasks)
            .unwrap()
            .filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
        let field = |status: &str, name| {
            status
                .lines()
                .find_map(|it| it.strip_prefix(name))
                .unwrap()
                .trim()
                .to_owned()
        };
        let there = statuses.filter(|it| {
            cores::parse_list(&field(it, "Cpus_allowed_list:"))
                .unwrap()
                .contains(&last)
        });
        there.map(|it| field(&it, "Name:")).eq(["emb-sequencer"])
    });
}
