//! How this build treats the cursors and the grants that release 0.1 stored.
//!
//! The fixture `v3-private` has the tokens `clerk` and `outsider`, and the admin token `root`. The
//! private stream `payroll` has the numbers 1 to 5, and was granted to `client:clerk` and
//! `system:anonymous`. The stream `default` begins with 1 to 9. The token `clerk` read 2 records of
//! `payroll` with the cursor `audit`, and 4 records of all streams with the cursor `everything`.
//! The token `rotated` read 3 records of `default` with the cursor `billing`, and was revoked.
//! After the snapshot, the private stream `minutes` was granted to `system:anonymous` and got one
//! record.

use std::fs;

use embarcadero::ErrorCode::{Invalid, NotAMember, UnknownCursor};
use embarcadero::{Log, ReaderBuilder, TokenKind};

use super::{ListeningServer, assert_fails, texts};
use crate::support::http;
use crate::support::network::private_address;
use crate::support::process::TestServer;

const CLERK: &str = "emb_d8ce585910efea96e08756572a5f2895c2bd6647f0bc039c673afd2f8ca1b82f";
const OUTSIDER: &str = "emb_b84c20ab74694b5f43fdb1c1db78e6cc192a6830d8ea0414723e9c3a898c2308";
const ROOT: &str = "emb_8b05404a51185992140d0ee67509ffe6c350496abbe453ab16b6857207598b9f";

/// Serves the fixture, and returns the server and its metrics address.
fn upgraded() -> (ListeningServer, String) {
    let mut site = TestServer::new();
    let address = private_address();
    let metrics = private_address();
    fs::create_dir(&site.dir).unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v3-private");
    for entry in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), site.dir.join(entry.file_name())).unwrap();
    }
    site.serve_with(
        site.serve_command(&[])
            .args(["--listen", &address, "--metrics", &metrics]),
    );
    (ListeningServer { site, address }, metrics)
}

/// Reads one record with a cursor, saves the cursor, and returns the record's position.
fn take(reader: ReaderBuilder, cursor: &str) -> u64 {
    let mut reader = reader.cursor(cursor).open().unwrap();
    let position = reader.next().unwrap().unwrap().position;
    reader.save_cursor(position).unwrap();
    position.0
}

/// Returns the actor and the position of each cursor called `name` that the caller can list.
fn listed(log: &Log, name: &str) -> Vec<String> {
    let cursors = log
        .cursors()
        .unwrap()
        .into_iter()
        .filter(|it| it.name == name);
    cursors
        .map(|it| format!("{} {}", it.actor.as_deref().unwrap_or("own"), it.position))
        .collect()
}

#[test]
fn inherited_cursor_of_a_private_stream_shows_only_to_its_members() {
    let (server, _) = upgraded();
    let clerk = server.with_token(CLERK);
    let outsider = server.with_token(OUTSIDER);
    assert_eq!(listed(&clerk, "audit"), ["own 2"]);
    assert!(listed(&outsider, "audit").is_empty());
    assert_fails(outsider.delete_cursor("audit"), UnknownCursor);
    outsider.set_cursor("audit", 1).unwrap();
    outsider.set_cursor("audit", 0).unwrap();
    let cursors = format!("{:?}", outsider.cursors().unwrap());
    assert!(!cursors.contains("payroll"), "{cursors}");
    assert_eq!(
        take(
            clerk.reader().stream(&clerk.stream("payroll").unwrap()),
            "audit"
        ),
        3
    );
}

#[test]
fn only_tokens_of_actors_from_before_the_upgrade_inherit() {
    let (server, _) = upgraded();
    let local = server.site.log();
    let user = local
        .create_token("newcomer", TokenKind::default().user())
        .unwrap();
    let user = server.with_token(&user);
    assert_eq!(user.cursors().unwrap(), []);
    assert_eq!(take(user.reader().all(), "everything"), 6);
    let rotated = server.with_token(&server.token("rotated"));
    assert_eq!(take(rotated.reader(), "billing"), 4);
    // The first public record is the sixth, so a read cannot reveal the inherited position. Only
    // the list of cursors shows it.
    assert_eq!(
        listed(&server.with_token(OUTSIDER), "everything"),
        ["own 4"]
    );
    assert_eq!(
        take(server.with_token(CLERK).reader().all(), "everything"),
        5
    );
}

#[test]
fn admins_and_metrics_see_an_unowned_cursor_until_an_admin_deletes_it_for_everyone() {
    let (server, metrics) = upgraded();
    let local = server.site.log();
    let root = server.with_token(ROOT);
    let clerk = server.with_token(CLERK);
    let outsider = server.with_token(OUTSIDER);
    let series = || {
        let page = http::get(&metrics, "/metrics").1;
        assert!(!page.contains("audit"), "{page}");
        page.lines()
            .filter(|it| it.contains("billing"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let unowned =
        r#"embarcadero_cursor_lag_records{cursor="billing",stream="default",actor="unowned"} 10"#;
    let shared = r#"embarcadero_cursor_lag_records{cursor="billing",stream="default"} 9"#;
    assert_eq!(
        [listed(&local, "billing"), listed(&root, "billing")],
        [["unowned 3"]; 2]
    );
    assert_eq!(series(), [unowned]);
    server
        .site
        .run(&["cursor", "set", "billing", "0"])
        .fails(1, &["unowned", "--actor"]);
    assert_fails(local.set_cursor_of("unowned", "billing", 0), Invalid);

    assert_eq!(
        [
            take(clerk.reader(), "billing"),
            take(local.reader(), "billing")
        ],
        [4, 4]
    );
    assert_eq!(
        listed(&local, "billing"),
        ["own 4", "unowned 3", "client:clerk 4"]
    );
    assert_eq!(series(), [unowned, shared]);

    server
        .site
        .run(&["cursor", "delete", "billing", "--actor=unowned"])
        .ok();
    assert_fails(local.delete_cursor_of("unowned", "billing"), UnknownCursor);
    assert_eq!(listed(&local, "billing"), ["own 4", "client:clerk 4"]);
    assert_eq!(series(), [shared]);
    assert_eq!(take(outsider.reader(), "billing"), 1);

    // An admin that has no cursor of this name can delete the cursor without naming its owner.
    root.delete_cursor("audit").unwrap();
    assert!(listed(&clerk, "audit").is_empty() && listed(&local, "audit").is_empty());
}

#[test]
fn no_grant_opens_a_private_stream_to_anonymous_connections() {
    let (mut server, _) = upgraded();
    let local = server.site.log();
    let anonymous = server.anonymous();
    assert_eq!(local.members("payroll").unwrap(), ["client:clerk"]);
    assert!(local.members("minutes").unwrap().is_empty());
    for name in ["payroll", "minutes"] {
        let grant = ["stream", "grant", name, "system:anonymous"];
        server
            .site
            .run(&grant)
            .fails(1, &["cannot be a member", "token"]);
        assert_fails(anonymous.stream(name), NotAMember);
        let stream = local
            .streams()
            .unwrap()
            .into_iter()
            .find(|it| it.name == name)
            .unwrap();
        let mut publisher = anonymous.publisher().stream(&stream).open().unwrap();
        assert_fails(
            publisher.send(b"mine").and_then(|_| publisher.flush()),
            NotAMember,
        );
    }
    assert_eq!(texts(anonymous.reader().all()), texts(local.reader()));
    server.site.stop();
    server.site.run(&["verify"]).ok();
}
