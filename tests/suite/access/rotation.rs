//! A token gets a new secret with no moment at which neither secret works.

use std::time::Duration;

use embarcadero::ErrorCode::{Unauthenticated, UnknownToken};
use embarcadero::Visibility;

use super::{ListeningServer, SMALL_SEGMENTS, append, assert_fails, connect, stores, texts};
use crate::support::wait_until;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn old_secrets_work_through_a_restart_until_a_rotation_without_grace() {
    let mut server = ListeningServer::start(&[SMALL_SEGMENTS]);
    let first = server.tenant_token("acme");
    let acme = server.with_token(&first);
    let stream = acme.create_stream("acme/s", Visibility::Private).unwrap();
    let mut publisher = acme.publisher().stream(&stream).open().unwrap();
    let second = server
        .site
        .run(&["token", "rotate", "acme"])
        .text()
        .trim()
        .to_owned();
    append(&server.with_token(&second), "acme/s", ["new"]);
    publisher.send(b"old").and(publisher.close()).unwrap();
    let third = server.site.log().rotate_token("acme", HOUR).unwrap();

    server.await_snapshot();
    server.site.lose_region();
    server.serve(&[]);
    for secret in [&first, &second, &third] {
        assert_eq!(
            texts(server.with_token(secret).reader().all()),
            ["new", "old"]
        );
        assert!(!stores(&server.site, secret));
    }
    let last = server
        .site
        .run(&["token", "rotate", "acme", "--grace", "0s"])
        .text();
    server.with_token(last.trim());
    for secret in [&first, &second, &third] {
        assert_fails(connect(&server.address, secret), Unauthenticated);
    }
    assert_fails(server.site.log().rotate_token("nobody", HOUR), UnknownToken);
}

#[test]
fn end_of_the_grace_closes_the_connections_of_the_old_secret_only() {
    let server = ListeningServer::start(&[]);
    let old = server.token("app");
    let mut old_reader = server.with_token(&old).reader().follow().open().unwrap();
    let new = server
        .site
        .log()
        .rotate_token("app", Duration::from_secs(1))
        .unwrap();
    let mut new_reader = server.with_token(&new).reader().follow().open().unwrap();
    assert_fails(old_reader.next().unwrap(), Unauthenticated);
    server.site.publish(b"later\n");
    assert_eq!(new_reader.next().unwrap().unwrap().data, b"later");

    let newest = server.site.log().rotate_token("app", HOUR).unwrap();
    server.site.log().revoke_token("app").unwrap();
    for secret in [old, new, newest] {
        wait_until("the secret is refused", || {
            connect(&server.address, &secret).is_err()
        });
    }
}
