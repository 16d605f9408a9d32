//! How `serve`, `read`, `verify` and `repair` handle stored files that have flipped bits, are torn
//! or are deleted.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use embarcadero_protocol::ClientIdentity;
use embarcadero_storage::journal::{Directory, Disk, DiskFile};

use crate::support::process::{ChildProcess, ProcessOutput, TestServer, lines, split_lines};
use crate::support::{seed, wait_until};

const SMALL_SEGMENTS: &str = "journal.segment_size=100KiB";

/// Returns a stopped log and its input. The log has several segments, and snapshots at the last
/// segment.
fn stored(changes: &[&str]) -> (TestServer, Vec<u8>) {
    let mut site = TestServer::serving(changes);
    let input = lines("p", 6000, 200);
    let mut rest = &input[..];
    while !rest.is_empty() {
        let part;
        (part, rest) = split_lines(rest, 200);
        site.publish(part);
    }
    site.stop();
    (site, input)
}

fn flip(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn offset_of(path: &Path, text: &str) -> usize {
    fs::read(path)
        .unwrap()
        .windows(text.len())
        .position(|it| it == text.as_bytes())
        .unwrap()
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn try_serve(site: &TestServer) -> ProcessOutput {
    ChildProcess::start(&mut site.serve_command(&[])).wait()
}

/// Checks a repaired log, and returns how many lines are left. Every record must match the input
/// and keep its old number, and new records must follow the old ones.
fn lines_left(site: &mut TestServer, input: &[u8]) -> usize {
    site.run(&["verify"]).ok();
    site.serve(&[]);
    assert_eq!(
        site.start_with_input(&["publish", "--json"], b"new\n")
            .wait()
            .json()[0]["first_seq"],
        6001
    );
    let read = site.run(&["read", "--json"]).stdout;
    let input = str::from_utf8(input).unwrap();
    let expected: Vec<_> = input.lines().chain(["new"]).collect();
    let records = serde_json::Deserializer::from_slice(&read)
        .into_iter::<serde_json::Value>()
        .map(Result::unwrap);
    records
        .inspect(|it| {
            assert_eq!(
                it["data"],
                expected[it["stream_seq"].as_u64().unwrap() as usize - 1]
            )
        })
        .count()
        - 1
}

#[test]
fn flipped_bit_is_named_and_never_served_and_nothing_after_it_is_cut() {
    let (mut site, input) = stored(&[]);
    let segment = site.segments().remove(0);
    let at = offset_of(&segment, "p 3001 ");
    flip(&segment, at);
    let damaged = fs::read(&segment).unwrap();

    let read = site.run(&["read"]);
    let started = try_serve(&site);
    assert!(read.stdout == split_lines(&input, 3000).0);
    let offset: usize = started
        .stderr
        .split("at offset ")
        .nth(1)
        .unwrap()
        .split(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        (offset..offset + 128).contains(&at),
        "{offset} is not where the batch around {at} starts"
    );
    for ended in [read, started, site.run(&["verify"])] {
        ended.fails(
            1,
            &["DAMAGED", name(&segment), &format!("at offset {offset}")],
        );
    }
    assert!(site.run(&["read", "--from=3201"]).ok() == split_lines(&input, 3200).1);

    let plan = site.run(&["repair"]);
    assert!(String::from_utf8_lossy(&plan.stdout).contains("records 3001 to 3200"));
    plan.fails(1, &["nothing has been changed", "--yes"]);
    assert!(fs::read(&segment).unwrap() == damaged);
    site.run(&["repair", "--yes"]).ok();
    assert!(fs::read(site.dir.join("damaged.1").join(name(&segment))).unwrap() == damaged);
    assert_eq!(lines_left(&mut site, &input), 5800);
    site.run(&["read"]).fails(1, &["CORRUPT"]);
    site.run(&["repair"]).fails(1, &["already serving"]);
}

#[test]
fn read_of_the_last_records_gives_those_before_the_damage() {
    let (site, input) = stored(&[]);
    let segment = site.segments().remove(0);
    // The byte lies in the frame's entries, just before its first payload.
    flip(&segment, offset_of(&segment, "p 3001 ") - 40);
    let intact = split_lines(split_lines(&input, 3000).0, 2000).1;
    for scope in ["--stream=default", "--all"] {
        let read = site.run(&["read", scope, "--last=4000"]);
        assert!(read.stdout == intact, "{scope} has left records out");
        read.fails(1, &["DAMAGED"]);
    }
}

#[test]
fn flip_anywhere_in_any_file_is_found_and_can_be_repaired() {
    let mut random = fastrand::Rng::with_seed(seed());
    let (original, input) = stored(&[SMALL_SEGMENTS]);
    let mut files = original.segments();
    files.extend(
        ["manifest", "region", "snapshot.1"]
            .map(|it| original.dir.join(it))
            .into_iter()
            .filter(|it| it.exists()),
    );
    for (round, file) in files.iter().cycle().take(40).enumerate() {
        let mut site = original.copy();
        // Headers and entries are a small part of a segment, and lie at its start.
        let len = fs::metadata(file).unwrap().len() as usize;
        let offset = random.usize(..if round % 4 == 0 { len } else { len.min(300) });
        println!("{} at {offset}", name(file));
        flip(&site.dir.join(name(file)), offset);
        site.run(&["verify"]).fails(1, &["DAMAGED", name(file)]);
        assert!(input.starts_with(&site.run(&["read"]).stdout));
        site.run(&["repair", "--yes"]).ok();
        assert!(lines_left(&mut site, &input) >= 5800);
    }
}

#[test]
fn torn_tail_is_moved_to_a_file_but_a_shortened_journal_is_an_error() {
    let (mut site, input) = stored(&[]);
    let segment = site.segments().remove(0);
    let whole = fs::read(&segment).unwrap();
    fs::write(&segment, [&whole, &whole[80..5000]].concat()).unwrap();
    assert!(site.run(&["read"]).ok() == input);
    assert_eq!(
        site.run(&["verify", "--json"]).json()[0]["torn_bytes"],
        4920
    );
    site.serve(&[]);
    assert!(site.stop().contains(&format!(
        "cut a torn tail of 4920 bytes off {segment:?} at offset {}",
        whole.len()
    )));
    assert!(site.run(&["read"]).ok() == input);
    let paths = fs::read_dir(&site.dir)
        .unwrap()
        .map(|it| it.unwrap().path());
    let saved: Vec<_> = paths.filter(|it| name(it).starts_with("torn-")).collect();
    assert_eq!(saved.len(), 1);
    assert!(fs::read(&saved[0]).unwrap() == whole[80..5000]);

    fs::write(&segment, &whole[..offset_of(&segment, "p 5801 ")]).unwrap();
    try_serve(&site).fails(1, &["DAMAGED", name(&segment), "were on disk"]);
    site.run(&["read"]).fails(1, &["DAMAGED"]);
    site.run(&["repair", "--yes"]).ok();
    assert_eq!(lines_left(&mut site, &input), 5800);
}

#[test]
fn region_vouches_for_what_the_manifest_has_not_heard_of() {
    let mut site = TestServer::serving(&[]);
    let manifest = fs::read(site.dir.join("manifest")).unwrap();
    site.start_with_input(&["publish"], b"one\ntwo\n")
        .wait()
        .ok();
    site.server = None;
    let segment = site.segments().remove(0);
    fs::write(site.dir.join("manifest"), manifest).unwrap();
    fs::write(
        &segment,
        &fs::read(&segment).unwrap()[..offset_of(&segment, "two")],
    )
    .unwrap();
    try_serve(&site).fails(1, &["DAMAGED", "were on disk"]);
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("records 1 to 2")
    );
    site.serve(&[]);
    assert_eq!(
        site.start_with_input(&["publish", "--json"], b"three\n")
            .wait()
            .json()[0]["first_seq"],
        3
    );
}

#[test]
fn missing_segment_is_an_error_wherever_it_was() {
    for place in [0.0, 0.5, 1.0] {
        let (mut site, input) = stored(&[SMALL_SEGMENTS]);
        let segments = site.segments();
        let missing = &segments[((segments.len() - 1) as f64 * place) as usize];
        fs::remove_file(missing).unwrap();
        for ended in [try_serve(&site), site.run(&["verify"]), site.run(&["read"])] {
            ended.fails(1, &["DAMAGED", name(missing), "is missing"]);
        }
        site.run(&["repair", "--yes"]).ok();
        assert!((4500..=6000).contains(&lines_left(&mut site, &input)));
    }
}

#[test]
fn damaged_or_missing_snapshot_is_rebuilt() {
    let (mut site, input) = stored(&[SMALL_SEGMENTS]);
    site.serve(&[]);
    site.run(&["cursor", "set", "c", "7"]).ok();
    let copies = ["snapshot.1", "snapshot.2"].map(|it| site.dir.join(it));
    wait_until("there are snapshots", || {
        copies.iter().all(|it| it.exists())
    });
    site.stop();
    flip(&copies[0], 20);
    fs::remove_file(&copies[1]).unwrap();
    site.serve(&[]);
    wait_until("both are rebuilt", || {
        copies[1].exists() && site.run(&["verify"]).status.success()
    });
    assert_eq!(
        site.run(&["cursor", "list", "--json"]).json()[0]["position"],
        7
    );
    assert!(site.stop().contains("not using a snapshot"));
    assert_eq!(lines_left(&mut site, &input), 6000);
}

#[test]
fn state_that_nothing_can_rebuild_fails_closed() {
    let (mut site, input) = stored(&[]);
    site.serve(&["journal.retain_age=1ms"]);
    wait_until("retention has been", || {
        site.run(&["read"]).stdout.is_empty()
    });
    site.stop();
    fs::remove_file(site.dir.join("snapshot.1")).unwrap();
    site.run(&["verify"]).ok();
    fs::remove_file(site.dir.join("snapshot.2")).unwrap();
    try_serve(&site).fails(1, &["DAMAGED", "no usable snapshot"]);
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("checkpoints, cursors")
    );
    assert_eq!(lines_left(&mut site, &input), 0);
}

#[test]
fn lost_manifest_or_journal_is_never_taken_for_a_new_log() {
    let (mut site, input) = stored(&[SMALL_SEGMENTS]);
    fs::remove_file(site.dir.join("manifest")).unwrap();
    try_serve(&site).fails(1, &["DAMAGED", "manifest"]);
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("GIVEN OUT AGAIN")
    );
    assert_eq!(lines_left(&mut site, &input), 6000);
    site.stop();
    for it in site
        .segments()
        .into_iter()
        .chain([site.dir.join("manifest")])
    {
        fs::remove_file(it).unwrap();
    }
    try_serve(&site).fails(1, &["DAMAGED", "files are missing"]);
}

#[test]
fn zeroed_first_sector_costs_one_frame_and_the_new_file_has_the_old_ones_permissions() {
    let (mut site, input) = stored(&["region.mode=0660"]);
    let segment = site.segments().remove(0);
    fs::File::options()
        .write(true)
        .open(&segment)
        .unwrap()
        .write_all(&[0; 512])
        .unwrap();
    site.run(&["repair", "--yes"]).ok();
    assert_eq!(
        fs::metadata(&segment).unwrap().permissions().mode() & 0o777,
        0o660
    );
    assert_eq!(lines_left(&mut site, &input), 5800);
}

#[test]
fn repair_says_so_when_it_cannot_know_how_many_records_are_gone() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"a\n");
    site.lose_region();
    fs::remove_file(site.segments().remove(0)).unwrap();
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("GIVEN OUT AGAIN")
    );

    let (site, _) = stored(&[]);
    fs::remove_file(site.segments().remove(0)).unwrap();
    assert!(
        !site
            .run(&["repair", "--yes"])
            .text()
            .contains("GIVEN OUT AGAIN")
    );
}

#[test]
fn client_whose_open_is_given_up_keeps_its_name_its_checkpoint_and_its_session_id() {
    let rival = (0..)
        .map(|it| format!("n{it}"))
        .find(|it| ClientIdentity::bucket_of(it) == ClientIdentity::bucket_of("alice"))
        .unwrap();
    // The first round damages the payload that opens the session, and the second damages its entry.
    for before in [0, 30] {
        let mut site = TestServer::serving(&[]);
        let mut alice = site.start(&["publish", "--client=alice"]);
        let mut stdin = alice.stdin();
        stdin.write_all(b"a1\n").unwrap();
        wait_until("it is durable", || site.run(&["read"]).text() == "a1\n");
        site.server = None;
        let segment = site.segments().remove(0);
        flip(&segment, offset_of(&segment, "alice") - before);
        site.run(&["repair", "--yes"]).ok();
        site.serve(&[]);
        site.start_with_input(&["publish", "--resume", "--client", &rival], b"n1\nn2\n")
            .wait()
            .ok();

        stdin.write_all(b"a2\n").ok();
        drop(stdin);
        assert_eq!(alice.wait().status.success(), before == 0);
        site.start_with_input(&["publish", "--resume", "--client=alice"], b"a1\na2\n")
            .wait()
            .ok();
        assert_eq!(site.run(&["read"]).text(), "a1\nn1\nn2\na2\n");
        site.run(&["verify"]).ok();
    }
}

#[test]
fn retention_removes_a_segment_whose_header_is_damaged() {
    let (mut site, _) = stored(&[SMALL_SEGMENTS]);
    site.serve(&[]);
    site.publish(b"x\n");
    let segments = site.segments();
    // Start-up reads no segment that is older than its snapshot.
    wait_until("it can start without the old segments", || {
        site.stop();
        flip(&segments[1], 20);
        let mut server =
            ChildProcess::start(&mut site.serve_command(&["journal.retain_size=100KiB"]));
        wait_until("it has tried", || {
            server.has_ended() || server.stderr().contains("serving \"")
        });
        let has_started = !server.has_ended();
        site.server = Some(server);
        if !has_started {
            flip(&segments[1], 20);
            site.serve(&[]);
        }
        has_started
    });
    wait_until("it is removed", || !segments[1].exists());
}

/// A directory in which one block of each segment cannot be read.
struct BadSectorDisk<T>(T);

const BAD_BLOCK: u64 = 40 * 4096;

impl Disk for BadSectorDisk<Directory> {
    fn location(&self) -> &Path {
        self.0.location()
    }
    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        self.0.device_and_inode()
    }
    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }
    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(BadSectorDisk(self.0.open(name, writable)?)))
    }
    fn exchange(&self, _: &str, _: &str) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
    fn remove(&self, _: &str) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl DiskFile for BadSectorDisk<Arc<dyn DiskFile>> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(offset, into)?;
        let is_bad = offset < BAD_BLOCK + 4096 && offset + read as u64 > BAD_BLOCK;
        if is_bad {
            Err(nix::errno::Errno::EIO.into())
        } else {
            Ok(read)
        }
    }
    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
    fn truncate(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn block_that_cannot_be_read_is_damage_like_any_other() {
    let (site, _) = stored(&[]);
    let (disk, mut problems): (Arc<dyn Disk>, _) = (
        Arc::new(BadSectorDisk(Directory::open(&site.dir).unwrap())),
        Vec::new(),
    );
    let summary = embarcadero_server::maintenance::verify(&disk, |problem| {
        problems.push(problem.to_string())
    })
    .unwrap();
    assert!(
        summary.records >= 5600
            && problems[0].contains(&format!("the disk cannot read offset {BAD_BLOCK}")),
        "{problems:?}"
    );
}

#[test]
fn later_frames_vouch_for_a_last_segment_that_has_lost_its_start() {
    let mut site = TestServer::serving(&[]);
    let input = lines("p", 6000, 200);
    let stale = fs::read(site.dir.join("manifest")).unwrap();
    let (first, rest) = split_lines(&input, 200);
    for part in [first, rest].into_iter() {
        site.publish(part);
    }
    site.lose_region();
    fs::write(site.dir.join("manifest"), stale).unwrap();
    fs::File::options()
        .write(true)
        .open(&site.segments()[0])
        .unwrap()
        .write_all(&[0; 4096])
        .unwrap();
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("records 1 to 200")
    );
    assert_eq!(lines_left(&mut site, &input), 5800);
}
