//! The sequencer's limits: held batches, windows, client bans, the session table and expiry.

use std::time::Duration;

use embarcadero::Order::{Gapped, Strict};
use embarcadero::{ClientSeq, ClientState};
use embarcadero_protocol::{Counter, Refusal, SessionEndCause, Verdict};

use crate::support::harness::{SequencerHarness, on_both_topologies};

const SECOND: Duration = Duration::from_secs(1);

fn refused(refusal: Refusal) -> Verdict {
    Verdict::Refused(refusal, ClientSeq(0))
}

/// Sends only every second batch, so that each omitted batch becomes a gap.
fn make_gaps(
    harness: &mut SequencerHarness,
    session: embarcadero::SessionId,
    gaps: std::ops::Range<u64>,
) {
    harness.send(session, gaps.map(|gap| 2 * gap + 2));
    for _ in 0..4 {
        harness.age(Duration::ZERO);
    }
}

#[test]
fn client_is_banned_for_five_minutes_after_100_gaps_in_one() {
    on_both_topologies(&[], |harness| {
        let session = harness.open_as(Some("lossy"), Gapped, 1000);
        make_gaps(harness, session, 0..100);
        assert_eq!(
            (harness.count(Counter::Gaps), harness.count(Counter::Banned)),
            (100, 0)
        );
        make_gaps(harness, session, 100..101);
        harness.send(session, [203]);
        assert!(
            harness
                .history(session)
                .ends_with("203 refused as banned after 202")
        );
        let banned = refused(Refusal::Ended(SessionEndCause::Banned));
        harness.age(299 * SECOND);
        assert_eq!(harness.try_open(Some("lossy"), Gapped, 1000), banned);
        harness.age(2 * SECOND);
        harness.open_as(Some("lossy"), Gapped, 1000);
    });
}

#[test]
fn gaps_count_against_a_name_for_a_minute_whatever_its_sessions() {
    on_both_topologies(&["order4.ban_gaps=3"], |harness| {
        let session = harness.open_as(Some("lossy"), Gapped, 100);
        make_gaps(harness, session, 0..3);
        harness.age(61 * SECOND);
        make_gaps(harness, session, 3..6);
        assert_eq!(harness.count(Counter::Banned), 0);
        let session = harness.open_as(Some("lossy"), Gapped, 100);
        make_gaps(harness, session, 0..1);
        assert_eq!(harness.count(Counter::Banned), 1);
    });
}

#[test]
fn client_is_banned_after_losing_10000_batches_until_it_is_deleted() {
    on_both_topologies(&[], |harness| {
        let session = harness.open_as(Some("lossy"), Gapped, 10_000);
        harness.play(session, "e0:{5001} e10:{10002}");
        harness.until(20);
        assert_eq!(
            (harness.count(Counter::Lost), harness.count(Counter::Banned)),
            (10_000, 0)
        );
        harness.play(session, "e20:{10004}");
        harness.until(30);
        let deleted = harness
            .call(|log| log.delete_client("lossy", None))
            .unwrap();
        assert_eq!(deleted.state, ClientState::Banned);
        harness.open_as(Some("lossy"), Gapped, 10_000);
    });
}

#[test]
fn session_holds_1000_batches_and_gets_the_next_back() {
    on_both_topologies(&["region.size=128MiB"], |harness| {
        let session = harness.open(Strict);
        harness.send(session, 2..=1002);
        assert_eq!(harness.history(session), "e0: 1002 returned");
        assert_eq!(harness.count(Counter::Held), 1000);
    });
}

#[test]
fn held_batch_is_returned_once_it_has_half_of_its_lane_behind_it() {
    on_both_topologies(&[], |harness| {
        let stuck = harness.open(Strict);
        let busy = harness.open(Strict);
        let half = u64::from(harness.log.region().unwrap().geometry().lane_slots) / 2;
        harness.send(stuck, [2]);
        harness.send(busy, 1..half);
        assert_eq!(harness.history(stuck), "");
        harness.send(busy, half..=5 * half);
        assert_eq!(harness.committed(busy).len() as u64, 5 * half);
        harness.send(stuck, [1, 2]);
        assert_eq!(harness.history(stuck), "e0: 2 returned, 1, 2");
    });
}

#[test]
fn window_over_the_largest_is_refused() {
    on_both_topologies(&[], |harness| {
        assert_eq!(
            harness.try_open(None, Strict, 10_001),
            refused(Refusal::Malformed)
        );
        assert_eq!(
            harness.try_open(None, Strict, 0),
            refused(Refusal::Malformed)
        );
    });
}

#[test]
fn full_table_refuses_new_clients_and_still_takes_known_ones() {
    let mut harness = SequencerHarness::new(&["sessions.max=2"]);
    harness.open_as(Some("a"), Strict, 1);
    harness.open_as(Some("b"), Strict, 1);
    assert_eq!(
        harness.try_open(Some("c"), Strict, 1),
        refused(Refusal::TableFull)
    );
    harness.open_as(Some("a"), Strict, 1);
    harness.call(|log| log.delete_client("b", None)).unwrap();
    harness.open_as(Some("c"), Strict, 1);
}

#[test]
fn idle_session_expires_after_seven_days_and_its_batches_are_refused() {
    const DAY: Duration = Duration::from_secs(86_400);
    on_both_topologies(&[], |harness| {
        let [idle, busy] = ["idle", "busy"].map(|name| harness.open_as(Some(name), Strict, 9));
        harness.send(idle, [1]);
        harness.age(7 * DAY - SECOND);
        harness.send(busy, [1]);
        harness.age(2 * SECOND);
        harness.send(idle, [1]);
        harness.send(busy, [2]);
        assert_eq!(
            harness.history(idle),
            "e0: 1; e2: expired after 1, 1 refused as expired after 1"
        );
        assert_eq!(harness.history(busy), "e1: 1; e2: 2");
    });
}
