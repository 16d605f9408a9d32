//! Members whose disks stop responding.

use embarcadero_protocol::StreamScope;
use embarcadero_protocol::wire::{ClientFrame, NO_END, ReadStart};
use serde_json::Value;

use crate::support::committee::CommitteeProcesses;
use crate::support::hang::HungFile;
use crate::support::http::get;
use crate::support::network::{RawWireClient, client, private_address};
use crate::support::process::lines;

const SMALL_SEGMENTS: &str = "journal.segment_size=1MiB";

/// Returns several times the data that a lane holds. A publisher can send all of it only if the
/// region releases entries.
fn burst() -> Vec<u8> {
    lines("p", 2_000, 4_000)
}

fn has_stalled_disk(status: &Value, member: usize) -> bool {
    status["members"][member]["disk_stalled"] == true
}

#[test]
fn healthy_majority_goes_on_when_the_disk_of_the_active_member_hangs() {
    let mut committee = CommitteeProcesses::serving(&[SMALL_SEGMENTS]);
    let metrics = private_address();
    committee.start(0, &["--metrics", &metrics]);
    committee.settle();
    committee.members[1].run(&["handover", "a"]).ok();
    let hang = HungFile::writes_of(&committee.members[0]);
    let input = committee.members[1].file(&burst());
    client(&committee.brokers(), &["publish", input.to_str().unwrap()])
        .wait()
        .ok();

    let healthy = &committee.members[1];
    let status = healthy.status("");
    assert!(
        status["active"] != "a" && has_stalled_disk(&status, 0),
        "{status}"
    );
    assert!(
        healthy
            .run(&["status"])
            .text()
            .contains("its disk does not respond")
    );
    healthy
        .run(&["handover", "a"])
        .fails(1, &["has a disk that does not respond"]);
    assert!(healthy.run(&["read"]).ok() == burst());
    assert_eq!(
        get(&metrics, "/ready"),
        (503, "the disk does not respond\n".into())
    );
    assert_eq!(get(&metrics, "/live").0, 200);
    assert!(
        get(&metrics, "/metrics")
            .1
            .contains("\nembarcadero_disk_stalled 1\n")
    );

    drop(hang);
    committee.await_status("the disk responds", |status| !has_stalled_disk(status, 0));
    committee.stop_and_compare();
}

#[test]
fn status_names_the_hung_disks_that_keep_entries_from_becoming_durable() {
    let mut committee = CommitteeProcesses::serving(&[SMALL_SEGMENTS]);
    let hangs = [0, 1].map(|member| HungFile::writes_of(&committee.members[member]));
    let mut publisher = committee.members[2].start_with_input(&["publish"], &burst());
    let reason = "a has a disk that does not respond, b has a disk that does not respond";
    committee.await_status("it gives the reason", |status| {
        status["durable_waits"]
            .as_str()
            .is_some_and(|why| why.ends_with(reason))
    });
    drop(hangs);
    publisher.wait().ok();
    assert!(committee.members[2].run(&["read"]).ok() == burst());
    committee.stop_and_compare();
}

#[test]
fn reader_that_waits_for_a_hung_disk_is_sent_to_another_broker() {
    let committee = CommitteeProcesses::serving(&[SMALL_SEGMENTS]);
    let site = &committee.members[0];
    site.publish(&burst());
    committee.await_status("a has it all", |status| {
        status["members"][0]["synced_seq"] == status["committed_seq"]
    });
    let _writes = HungFile::writes_of(site);
    committee.members[1].publish(&burst());
    committee.await_status("the disk is stalled", |status| has_stalled_disk(status, 0));
    let _reads = HungFile::reads_of(&site.segments()[0]);

    let mut reader = RawWireClient::greeted(&committee.addresses[0], "");
    reader.send(ClientFrame::Read {
        scope: StreamScope::DEFAULT,
        start: ReadStart::FirstKept,
        end: NO_END,
        durable: false,
        reliable: false,
        events: false,
    });
    let error = reader.final_error();
    assert!(
        error.contains("NO_SERVER") && error.contains("disk has not responded"),
        "{error}"
    );
}
