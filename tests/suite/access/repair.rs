//! A repair that gives up a revocation suspends everything that the lost entry may have revoked.

use std::fs;
use std::path::Path;

use embarcadero::ErrorCode::{NotAMember, Unauthenticated};
use serde_json::json;

use super::{ListeningServer, SMALL_SEGMENTS, append, assert_fails, connect, texts};
use crate::support::process::ChildProcess;
use crate::support::{counter, wait_until};

/// Damages the last occurrence of `text` in the journal.
fn damage_last(server: &ListeningServer, text: &str) {
    let path = server.site.segments().pop().unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes
        .windows(text.len())
        .rposition(|it| it == text.as_bytes())
        .unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn truncate(path: &Path, len: u64) {
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .set_len(len)
        .unwrap();
}

#[track_caller]
fn assert_suspended(server: &ListeningServer, token: &str) {
    let error = connect(&server.address, token).unwrap_err();
    assert!(
        error.code() == Unauthenticated && error.to_string().contains("suspended"),
        "{error}"
    );
}

#[test]
fn lost_revocation_of_a_token_suspends_the_older_tokens_until_an_admin_resumes_them() {
    let mut server = ListeningServer::start(&[]);
    let [fired, kept] = ["fired", "kept"].map(|name| server.token(name));
    server.site.log().revoke_token("fired").unwrap();
    let later = server.admin_token("later");
    server.site.stop();
    damage_last(&server, "fired");
    assert!(
        server
            .site
            .run(&["repair", "--yes"])
            .text()
            .contains("token resume")
    );

    server.serve(&[SMALL_SEGMENTS]);
    server.await_snapshot();
    server.site.stop();
    server.serve(&[]);
    assert_suspended(&server, &fired);
    assert_suspended(&server, &kept);
    let listed = server.site.run(&["token", "list", "--json"]).json();
    assert_eq!(
        listed
            .iter()
            .map(|it| it["suspended"] == true)
            .collect::<Vec<_>>(),
        [true, true, false]
    );
    server.with_token(&later).resume_token("kept").unwrap();
    server.with_token(&kept);
    server
        .site
        .run(&["token", "resume", "nobody"])
        .fails(1, &["UNKNOWN_TOKEN"]);

    server.site.lose_region();
    server.serve(&[]);
    server.with_token(&kept);
    assert_suspended(&server, &fired);
    server.site.run(&["token", "revoke", "fired"]).ok();
    assert_eq!(server.site.log().tokens().unwrap().len(), 2);
}

#[test]
fn tenant_whose_prefix_is_lost_is_suspended_and_resumes_confined() {
    let mut server = ListeningServer::start(&[]);
    let token = server.tenant_token("acme");
    server.site.publish(b"public\n");
    server
        .site
        .log()
        .create_stream("later", embarcadero::Visibility::Private)
        .unwrap();
    server.site.stop();
    damage_last(&server, "client:acmeacme/");
    server.site.run(&["repair", "--yes"]).ok();
    server.serve(&[]);
    assert_suspended(&server, &token);
    server.site.log().resume_token("acme").unwrap();
    assert!(texts(server.with_token(&token).reader().all()).is_empty());
}

#[test]
fn lost_revocation_of_a_member_suspends_the_older_members_of_that_stream_only() {
    let mut server = ListeningServer::start(&[]);
    let [fired, kept] = ["fired", "kept"].map(|name| server.token(name));
    server.private_stream("other", &["client:fired"]);
    server.private_stream("staff", &["client:fired", "client:kept"]);
    append(&server.with_token(&kept), "staff", ["secret"]);
    server.site.log().revoke("staff", "client:fired").unwrap();
    server.site.log().grant("staff", "client:later").unwrap();
    server.site.stop();
    damage_last(&server, "client:fired");
    assert!(
        server
            .site
            .run(&["repair", "--yes"])
            .text()
            .contains("stream suspended")
    );

    server.serve(&[SMALL_SEGMENTS]);
    let fired = server.with_token(&fired);
    let kept = server.with_token(&kept);
    assert_fails(fired.stream("staff"), NotAMember);
    assert!(texts(fired.reader().all()).is_empty());
    fired.stream("other").unwrap();
    server.await_snapshot();
    server.site.stop();
    server.serve(&["sequencer.shadow=true"]);
    assert_eq!(
        server.site.run(&["stream", "suspended", "--json"]).json(),
        ["client:fired", "client:kept"].map(|actor| json!({"stream": "staff", "actor": actor}))
    );
    let log = server.site.log();
    assert_eq!(log.members("staff").unwrap(), ["client:later"]);
    log.grant("staff", "client:kept").unwrap();
    log.revoke("staff", "client:fired").unwrap();
    assert_eq!(log.suspended_members().unwrap(), []);
    let checked = counter(&log, "shadow_checked");
    server.site.publish(b"more");
    wait_until("the shadow has gone on", || {
        counter(&log, "shadow_checked") > checked + 2
    });
    assert_eq!(counter(&log, "shadow_differences"), 0);
    assert_eq!(
        texts(kept.reader().stream(&kept.stream("staff").unwrap())),
        ["secret"]
    );
    server.site.run(&["verify"]).ok();
}

#[test]
fn lost_end_of_the_journal_suspends_tokens_and_members_even_if_nothing_records_the_loss() {
    for is_manifest_lost in [false, true] {
        let mut server = ListeningServer::start(&[]);
        let fired = server.token("fired");
        server.private_stream("staff", &["client:fired"]);
        server.site.stop();
        let segment = server.site.segments().pop().unwrap();
        let len = fs::metadata(&segment).unwrap().len();
        server.serve(&[]);
        server.site.log().revoke_token("fired").unwrap();
        server.site.log().revoke("staff", "client:fired").unwrap();
        server.site.stop();
        truncate(&segment, len);
        if is_manifest_lost {
            fs::remove_file(server.site.dir.join("manifest")).unwrap();
        }
        server.site.run(&["repair", "--yes"]).ok();
        server.serve(&[]);
        assert_suspended(&server, &fired);
        assert!(server.site.log().members("staff").unwrap().is_empty());
        server.site.run(&["verify"]).ok();
    }
}

#[test]
fn damage_to_a_revocation_just_before_a_crash_is_not_taken_for_a_torn_tail() {
    for is_of_token in [true, false] {
        let mut server = ListeningServer::start(&[]);
        let fired = server.token("fired");
        server.private_stream("staff", &["client:fired"]);
        if is_of_token {
            server.site.log().revoke_token("fired").unwrap();
        } else {
            server.site.log().revoke("staff", "client:fired").unwrap();
        }
        server.site.lose_region();
        damage_last(&server, "fired");
        server.site.run(&["verify"]).fails(1, &["DAMAGED"]);
        ChildProcess::start(&mut server.site.serve_command(&[]))
            .wait()
            .fails(1, &["DAMAGED"]);
        server.site.run(&["repair", "--yes"]).ok();
        server.serve(&[]);
        if is_of_token {
            assert_suspended(&server, &fired);
        } else {
            assert!(server.site.log().members("staff").unwrap().is_empty());
        }
    }
}

#[test]
fn damage_that_cannot_hide_a_revocation_suspends_nothing() {
    let mut server = ListeningServer::start(&[SMALL_SEGMENTS]);
    let token = server.token("kept");
    server.private_stream("staff", &["client:kept"]);
    server.await_snapshot();
    let covered = server.site.segments().len();
    server.await_snapshot();
    server.site.publish(b"only a record");
    server.site.stop();
    damage_last(&server, "only a record");
    fs::remove_file(&server.site.segments()[covered - 1]).unwrap();
    server.site.run(&["repair", "--yes"]).ok();
    server.serve(&[]);
    server.with_token(&token).stream("staff").unwrap();
}
