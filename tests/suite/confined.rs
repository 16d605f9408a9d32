//! A server under the limits that a container or `ulimit` sets, and the host resources that the
//! server holds.

use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use embarcadero::{Batch, ErrorCode, Log, Visibility};
use embarcadero_protocol::StreamScope;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, NO_END, ReadStart};
use embarcadero_test_skip::skip;
use tempfile::TempDir;

use crate::support::cluster::ClusterProcesses;
use crate::support::committee::CommitteeProcesses;
use crate::support::network::{RawWireClient, ServerWithBrokers, encoded, hello, private_address};
use crate::support::process::{ChildProcess, PROGRAM, TestServer, is_empty, lines};
use crate::support::wait_until;

/// Settings for the default region. Other tests use a small region.
const DEFAULTS: [&str; 2] = ["region.size=auto", "region.lanes=32"];
/// Makes the server take snapshots, each of which builds a second set of tables.
const SMALL_SEGMENTS: &str = "journal.segment_size=4MiB";

/// Returns a `serve` command with default sizes, in a shell that first runs `prelude`.
fn serve_after(prelude: &str, site: &TestServer, changes: &[&str]) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{prelude} && exec "$0" "$@""#), PROGRAM]);
    command.args(
        site.serve_command(&[&DEFAULTS, changes].concat())
            .get_args(),
    );
    command
}

/// Publishes about this many megabytes, and waits for a snapshot.
fn load(site: &TestServer, megabytes: usize) {
    let input = lines("p", 1000, 20_000);
    for _ in 0..megabytes / 10 {
        site.publish(&input);
    }
    wait_until("there is a snapshot", || {
        site.dir.join("snapshot.2").exists()
    });
}

#[test]
fn default_sizes_shrink_to_fit_the_address_space() {
    for limit in ["-v 300000", "-v 1000000", "-v 3000000", "-d 500000"] {
        let mut site = TestServer::new();
        let mut serve = serve_after(&format!("ulimit {limit}"), &site, &[SMALL_SEGMENTS]);
        site.serve_with(serve.args(["--listen", &private_address()]));
        load(&site, 20);
        // The next server adopts the region.
        site.server = None;
        site.serve_with(&mut serve);
        load(&site, 10);
        assert!(
            site.stop().contains("keys.max="),
            "the reduced sizes are not logged"
        );
    }
}

#[test]
fn sizes_that_do_not_fit_the_address_space_are_refused_and_leave_no_region() {
    for (limit, change) in [
        (1_000_000, "keys.max=16777216"),
        (1_000_000, "sessions.max=100000000"),
        (1_000_000, "hold.per_shard=16000000"),
        (1_000_000, "region.size=900MiB"),
    ] {
        let site = TestServer::new();
        let mut serve = serve_after(&format!("ulimit -v {limit}"), &site, &[change]);
        ChildProcess::start(&mut serve)
            .wait()
            .fails(1, &["address space", "ulimit -v", "keys.max"]);
        assert!(is_empty(site.memory.path()), "{change}");
    }
}

#[test]
fn address_space_too_small_for_any_sizes_is_refused_with_a_limit_that_works() {
    let mut site = TestServer::new();
    let refusal = ChildProcess::start(&mut serve_after("ulimit -v 150000", &site, &[])).wait();
    assert!(!refusal.stderr.contains("region"), "{}", refusal.stderr);
    let (_, advice) = refusal.stderr.split_once("by at least ").unwrap();
    let missing: u64 = advice.split(' ').next().unwrap().parse().unwrap();
    refusal.fails(1, &["address space", "ulimit -v"]);

    site.serve_with(&mut serve_after(
        &format!("ulimit -v {}", 150_000 + missing),
        &site,
        &[],
    ));
    site.publish(b"fits\n");
    site.stop();
}

#[test]
fn default_server_maps_no_more_than_the_manual_says() {
    assert!(include_str!("../../docs/settings.md").contains("3.4 GiB of address space"));
    let mut site = TestServer::new();
    let mut serve = site.serve_command(&[&DEFAULTS[..], &[SMALL_SEGMENTS]].concat());
    site.serve_with(serve.args(["--listen", &private_address()]));
    load(&site, 20);
    let gibibytes = site.server().status_field("VmPeak:") as f64 / f64::from(1 << 20);
    assert!(gibibytes <= 3.4, "{gibibytes} GiB");
}

/// A memory cgroup, which is removed when this is dropped.
struct TempMemoryCgroup(PathBuf);

impl TempMemoryCgroup {
    /// Returns `None` if this user may not create a cgroup.
    fn new(limit: &str) -> Option<Self> {
        let v1 = Path::new("/sys/fs/cgroup/memory");
        let (parent, file) = if v1.is_dir() {
            (v1, "memory.limit_in_bytes")
        } else {
            (Path::new("/sys/fs/cgroup"), "memory.max")
        };
        let group = Self(
            TempDir::with_prefix_in("embarcadero-test-", parent)
                .ok()?
                .keep(),
        );
        fs::write(group.0.join(file), limit).ok()?;
        Some(group)
    }

    fn enter(&self) -> String {
        format!("echo $$ > {}/cgroup.procs", self.0.display())
    }
}

impl Drop for TempMemoryCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// Adds streams with the longest names until the server refuses more, and then far more keys than
/// fit in its table.
fn fill_keys_and_streams(log: &Log) {
    let names = (0..100_000).map(|number| format!("{number:0255}"));
    let refusal = log.create_streams(names, Visibility::Public).unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::TableFull);

    let mut publisher = log.publisher().open().unwrap();
    for key in 0..300_000 {
        let mut batch = Batch::new();
        batch.set_key(&*key.to_string());
        batch.push(b"x");
        publisher.send_batch(&batch).unwrap();
    }
    assert_eq!(publisher.close().unwrap().records, 300_000);
}

#[test]
fn default_sizes_shrink_to_fit_a_memory_cgroup() {
    let Some(group) = TempMemoryCgroup::new("96M") else {
        return skip("memory-cgroup", "this user cannot make a memory cgroup");
    };
    let mut site = TestServer::new();
    let mut too_large = serve_after(&group.enter(), &site, &["region.size=90MiB"]);
    ChildProcess::start(&mut too_large)
        .wait()
        .fails(1, &["cannot reserve", "lower region.size"]);
    assert!(is_empty(site.memory.path()));

    site.serve_with(&mut serve_after(&group.enter(), &site, &[]));
    fill_keys_and_streams(&site.log());
    load(&site, 150);
    site.stop();
    site.serve_with(&mut serve_after(&group.enter(), &site, &[]));
    assert!(
        site.stop().contains("keys.max="),
        "the reduced sizes are not logged"
    );
}

/// Opens up to `count` readers of the whole log that never read. Returns the readers that the
/// broker has accepted.
fn stalled_readers(address: &str, count: usize) -> Vec<RawWireClient> {
    let open = |_| {
        let mut reader = RawWireClient::connect(address);
        reader.socket.write_all(&encoded(hello(""))).ok()?;
        if !matches!(reader.next()?, BrokerFrame::Welcome { .. }) {
            return None;
        }
        reader.send(ClientFrame::Read {
            scope: StreamScope::DEFAULT,
            start: ReadStart::FirstKept,
            end: NO_END,
            durable: false,
            reliable: false,
            events: false,
        });
        reader
            .next()
            .expect("the broker says where the reader starts");
        Some(reader)
    };
    (0..count).map_while(open).collect()
}

#[test]
fn readers_that_never_read_fit_a_memory_cgroup() {
    let Some(group) = TempMemoryCgroup::new("128M") else {
        return skip("memory-cgroup", "this user cannot make a memory cgroup");
    };
    let mut site = TestServer::new();
    let address = private_address();
    site.serve_with(serve_after(&group.enter(), &site, &[]).args(["--listen", &address]));
    fill_keys_and_streams(&site.log());
    load(&site, 80);

    let readers = stalled_readers(&address, 400);
    assert_eq!(readers.len(), 32);
    wait_until("the broker is full", || {
        site.server().stderr().contains("connections already")
    });
    load(&site, 70);
    site.stop();
}

#[test]
fn reader_that_never_reads_keeps_little_in_the_brokers_socket() {
    let cluster = ServerWithBrokers::start(1, &[]);
    cluster.site.publish(&lines("p", 1000, 10_000));
    let reader = stalled_readers(&cluster.addresses[0], 1).remove(0);
    let hexadecimal = |address: SocketAddr| {
        let SocketAddr::V4(address) = address else {
            unreachable!()
        };
        format!(
            "{:08X}:{:04X}",
            u32::from_ne_bytes(address.ip().octets()),
            address.port()
        )
    };
    let ends = [reader.socket.peer_addr(), reader.socket.local_addr()];
    let ends = ends.map(|end| hexadecimal(end.unwrap())).join(" ");
    wait_until("the broker's socket probes a closed window", || {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let Some((_, row)) = table.split_once(&ends) else {
            return false;
        };
        // The fields are the socket's state, the bytes queued to send and to receive, and the
        // active timer.
        let fields: Vec<_> = row.trim_start().split([' ', ':']).take(4).collect();
        let queued = u64::from_str_radix(fields[1], 16).unwrap();
        let is_probing = fields[3] == "04";
        assert!(!is_probing || queued <= 256 << 10, "{queued} bytes");
        is_probing
    });
}

#[test]
fn demo_fits_a_memory_cgroup_or_refuses_to_start() {
    let Some((tiny, small)) = TempMemoryCgroup::new("64M").zip(TempMemoryCgroup::new("192M"))
    else {
        return skip("memory-cgroup", "this user cannot make a memory cgroup");
    };
    let site = TestServer::new();
    let demo = |group: &TempMemoryCgroup, arguments: &[&str]| {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!(r#"{} && exec "$0" demo "$@""#, group.enter()),
            PROGRAM,
        ]);
        command.arg(format!(
            "--set=region.path={}",
            site.memory.path().display()
        ));
        // The journal is charged to the cgroup too.
        command.env("TMPDIR", site.memory.path());
        let ended = ChildProcess::start(command.args(arguments)).wait();
        assert!(is_empty(site.memory.path()), "{}", ended.stderr);
        ended
    };
    demo(&tiny, &[]).fails(1, &["cannot run the demo", "raise the memory limit"]);
    demo(&small, &["--set=region.size=100MiB"]).fails(1, &["lower region.size"]);
    let file = site.file(&b"a line of a large file\n".repeat(1 << 20));
    for arguments in [&[][..], &[file.to_str().unwrap()]] {
        let report = demo(&small, arguments).text();
        assert_eq!(report.matches(" ok: ").count(), 5, "{report}");
    }
}

#[test]
fn connections_and_waiting_calls_leave_the_journal_its_descriptors() {
    let mut site = TestServer::new();
    let address = private_address();
    let metrics = private_address();
    let changes = [
        "region.size=16MiB",
        "journal.segment_size=64KiB",
        "broker.timeout=5min",
    ];
    let mut serve = serve_after("ulimit -n 256", &site, &changes);
    site.serve_with(serve.args(["--listen", &address, "--metrics", &metrics]));
    site.run(&["stream", "create", "room"]).ok();

    let _connections: Vec<_> = (0..200)
        .map(|_| TcpStream::connect(&address).unwrap())
        .collect();
    wait_until("the broker is full", || {
        site.server().stderr().contains("file descriptors")
    });
    // Admin calls still work, because they have file descriptors of their own.
    site.run(&["token", "list"]).ok();

    // Each reply to a slow call is larger than a socket's buffer and is never read, so later calls
    // have to wait.
    let names = vec!["room"; 5000];
    let slow = serde_json::json!({"call": "create_streams", "names": names, "private": false});
    let quick = serde_json::json!({"call": "tokens"});
    let calls = std::iter::repeat_n(&slow, 20).chain(std::iter::repeat_n(&quick, 200));
    let _waiting: Vec<_> = calls
        .map(|call| {
            let mut socket = UnixStream::connect(site.dir.join("admin.sock")).unwrap();
            writeln!(socket, "{call}").unwrap();
            socket
        })
        .collect();
    assert_eq!(
        Log::attach(&site.dir).unwrap().tokens().unwrap_err().code(),
        ErrorCode::TableFull
    );

    site.publish(&lines("p", 2000, 500));
    assert!(site.segments().len() > 1);
    let mut probe = TcpStream::connect(&metrics).unwrap();
    probe.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    assert!(
        std::io::read_to_string(probe)
            .unwrap()
            .starts_with("HTTP/1.1 200")
    );
    assert!(!site.server().stderr().contains("Too many open files"));
}

#[test]
fn journal_waits_while_the_process_has_no_descriptor_to_spare() {
    let mut site = TestServer::serving(&["journal.segment_size=64KiB"]);
    let pid = format!("--pid={}", site.server().id());
    let set_soft_limit = |limit: &str| {
        let mut prlimit = Command::new("prlimit");
        ChildProcess::start(prlimit.args([&pid, &format!("--nofile={limit}:")]))
            .wait()
            .ok();
    };
    let mut publisher = site.start(&["publish"]);
    let input = lines("p", 2000, 500);
    site.await_sessions(1);

    set_soft_limit("3");
    publisher.stdin().write_all(&input).unwrap();
    wait_until("the server waits", || {
        site.server()
            .stderr()
            .contains("waits for a file descriptor")
    });
    set_soft_limit("256");
    publisher.wait().ok();
    assert!(site.run(&["read"]).ok() == input);
    site.stop();
}

/// On NFS, a lock on a regular file is visible to other hosts, but a lock on a directory is local
/// to one host. The first release locked only the directory.
#[test]
fn server_takes_and_respects_the_locks_on_both_the_directory_and_a_file() {
    let mut site = TestServer::serving(&[]);
    let paths = [site.dir.clone(), site.dir.join("lock")];
    for path in &paths {
        assert!(
            File::open(path).unwrap().try_lock().is_err(),
            "{path:?} is not locked"
        );
    }
    site.stop();
    for path in &paths {
        let holder = File::open(path).unwrap();
        holder.try_lock().unwrap();
        ChildProcess::start(&mut site.serve_command(&[]))
            .wait()
            .fails(1, &["already serving"]);
        site.run(&["repair"]).fails(1, &["already serving"]);
    }
}

#[test]
fn files_that_root_creates_belong_to_the_owner_of_the_directory_or_its_journal() {
    const SERVICE: u32 = 54321;
    let mut site = TestServer::new();
    fs::create_dir(&site.dir).unwrap();
    if chown(&site.dir, Some(SERVICE), Some(SERVICE)).is_err() {
        return skip("root", "this user cannot change a directory's owner");
    }
    let assert_files_are_the_services = |site: &TestServer| {
        assert!(site.dir.join("lock").exists());
        for file in fs::read_dir(&site.dir).unwrap().map(Result::unwrap) {
            let metadata = file.metadata().unwrap();
            assert_eq!(
                (metadata.uid(), metadata.gid()),
                (SERVICE, SERVICE),
                "{file:?}"
            );
        }
    };
    ChildProcess::start(&mut site.serve_command(&["region.size=1000TiB"]))
        .wait()
        .fails(1, &[]);
    assert_files_are_the_services(&site);
    site.serve(&[]);
    site.publish(b"one\n");
    site.stop();
    assert_files_are_the_services(&site);

    // A volume may belong to root and be writable by the service's group.
    chown(&site.dir, Some(0), None).unwrap();
    fs::remove_file(site.dir.join("lock")).unwrap();
    site.serve(&[]);
    site.stop();
    assert_files_are_the_services(&site);
}

#[test]
fn repair_of_a_directory_without_a_journal_leaves_no_file() {
    let site = TestServer::new();
    fs::create_dir(&site.dir).unwrap();
    site.run(&["repair", "--yes"])
        .fails(1, &["holds no journal"]);
    assert!(is_empty(&site.dir));
}

#[test]
fn server_creates_no_file_through_a_symbolic_link() {
    let site = TestServer::new();
    let target = site.dir.with_file_name("elsewhere");
    fs::create_dir(&site.dir).unwrap();
    symlink(&target, site.dir.join("lock")).unwrap();
    ChildProcess::start(&mut site.serve_command(&[]))
        .wait()
        .fails(1, &["lock"]);
    assert!(!target.exists());
}

#[test]
fn start_that_fails_after_making_its_region_removes_the_region() {
    let mut site = TestServer::serving(&[]);
    site.stop();
    // The server reads the index only after it has created the region.
    fs::create_dir(site.dir.join("index")).unwrap();
    ChildProcess::start(&mut site.serve_command(&[]))
        .wait()
        .fails(1, &["index"]);
    assert!(is_empty(site.memory.path()));
}

#[test]
fn member_that_fails_as_the_last_to_join_a_new_region_removes_the_region() {
    let mut committee = CommitteeProcesses::new(&["committee.copies=1"]);
    fs::create_dir_all(committee.members[0].dir.join("index")).unwrap();
    committee.start(0, &["--without=b,c"]);
    committee.members[0].server().wait().fails(1, &["index"]);
    assert!(is_empty(committee.members[0].memory.path()));
}

#[test]
fn cluster_member_whose_broker_is_full_still_answers_calls() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.kill(0);
    let mut serve = Command::new("sh");
    serve.args(["-c", r#"ulimit -n 256 && exec "$0" "$@""#, PROGRAM]);
    serve.args(cluster.command(0).get_args());
    cluster.members[0].serve_with(serve.args(["--set", "broker.timeout=5min"]));
    cluster.settle();

    let _connections: Vec<_> = (0..200)
        .map(|_| TcpStream::connect(&cluster.addresses[0]).unwrap())
        .collect();
    cluster.members[0].run(&["status"]).ok();
    cluster.members[0].run(&["token", "list"]).ok();
}
