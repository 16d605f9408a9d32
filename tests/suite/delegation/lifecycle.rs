//! A single member's limits, its directory, and the conditions under which it halts.

use std::fs;
use std::time::Duration;

use embarcadero::delegation::Outcome::{Confirmed, Reverted};
use embarcadero::delegation::{Member, State};
use embarcadero::{Batch, ErrorCode, StreamSeq};

use super::{STREAM, TestAccount, await_trouble, builder, next_end, roster, settle};
use crate::support::{EmbeddedSequencer, NO_JOURNAL, TEST_TIMEOUT, wait_until};

#[test]
fn end_is_repeated_until_it_is_forgotten_even_from_a_later_state() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a"]);
    let member = builder(log, "a", &roster)
        .open(&dir, TestAccount(0))
        .unwrap();
    member.submit_all(["5", "-9", "2"]).unwrap();
    let ends = [(); 3].map(|()| next_end(&member));
    assert_eq!(ends[1].outcome, Reverted("the balance is 5".into()));
    member.forget(&ends[2]);
    let (state, after) = member.state(|state, after| (state.clone(), after)).unwrap();
    assert_eq!((&state, after), (&TestAccount(7), StreamSeq(3)));
    drop(member);

    let member = builder(log, "a", &roster)
        .open(&dir, TestAccount(0))
        .unwrap();
    assert_eq!([(); 2].map(|()| next_end(&member)), ends[..2]);
    member.forget(&ends[1]);
    drop(member);
    let member = builder(log, "a", &roster)
        .after(after)
        .open(&dir, state)
        .unwrap();
    assert_eq!(next_end(&member), ends[0]);
    assert_eq!(settle(&member, "-7"), Confirmed(StreamSeq(4)));
}

#[test]
fn records_of_other_writers_count() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a"]);
    let member = builder(log, "a", &roster)
        .open(&dir, TestAccount(0))
        .unwrap();
    let mut publisher = log
        .publisher()
        .stream(&log.stream(STREAM).unwrap())
        .open()
        .unwrap();
    for round in 1..=20 {
        publisher
            .send(b"10")
            .and_then(|_| publisher.flush())
            .unwrap();
        wait_until("it has been read", || {
            member.state(|it, _| it.0).unwrap() == 10
        });
        assert_eq!(settle(&member, "-10"), Confirmed(StreamSeq(2 * round)));
    }
}

#[test]
fn what_is_over_a_limit_is_refused_whole() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a"]);
    let member = builder(log, "a", &roster)
        .open(&dir, TestAccount(0))
        .unwrap();
    let padded = |len: usize| format!("1 {}", ".".repeat(len - 2));
    let refusals = [
        member.submit_all(["1".into(), padded(65_537)]),
        member.submit_all(std::iter::repeat("1")),
        member.submit_all(std::iter::repeat(padded(65_536))),
    ];
    let codes = [
        ErrorCode::TooLarge,
        ErrorCode::TableFull,
        ErrorCode::TableFull,
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().code()), codes);
    let why = "a record has 1 to 65536 bytes, and the assembled one has 65538";
    assert_eq!(settle(&member, &padded(65_536)), Reverted(why.into()));
    assert_eq!(member.next_end(Duration::ZERO).unwrap(), None);
}

#[test]
fn largest_records_all_go_through_at_once() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a", "b", "c"]);
    let members = ["a", "b", "c"].map(|it| {
        builder(log, it, &roster)
            .open(dir.path().join(it), TestAccount(0))
            .unwrap()
    });
    for it in members.iter() {
        drop(
            it.submit_all(vec![format!("1 {}", ".".repeat(65_500)); 64])
                .unwrap(),
        )
    }
    assert!(
        members
            .iter()
            .all(|it| (0..64).all(|_| matches!(next_end(it).outcome, Confirmed(_))))
    );
}

#[test]
fn directory_is_one_members_and_its_damage_is_named() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a", "b"]);
    let open = |name| builder(log, name, &roster).open(&dir, TestAccount(0));
    let member = open("a").unwrap();
    member.submit("1").unwrap();
    await_trouble(&member, "the member \"b\": Connection refused");
    assert!(open("b").unwrap_err().to_string().contains("has it open"));
    drop(member);
    assert!(
        open("b")
            .unwrap_err()
            .to_string()
            .contains("intents of the member \"a\"")
    );
    let mut bytes = fs::read(dir.path().join("intents")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(dir.path().join("intents"), &bytes).unwrap();
    assert_eq!(open("a").unwrap_err().code(), ErrorCode::Damaged);
    assert_eq!(fs::read(dir.path().join("intents")).unwrap(), bytes);
}

#[test]
fn panic_reverts_an_intent_but_on_a_committed_record_halts_the_member() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a"]);
    let member = builder(log, "a", &roster)
        .open(&dir, TestAccount(0))
        .unwrap();
    assert_eq!(
        settle(&member, "no amount"),
        Reverted("`assemble` has panicked".into())
    );
    log.publisher()
        .stream(&log.stream(STREAM).unwrap())
        .open()
        .unwrap()
        .send(b"?")
        .unwrap();
    for error in [
        member.next_end(Duration::MAX).unwrap_err(),
        member.submit("1").unwrap_err(),
    ] {
        assert!(error.to_string().contains("after a panic"));
    }
}

#[test]
fn forgotten_intent_leaves_the_file_by_itself_and_an_iterator_may_forget() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let member = builder(&server.log, "a", &roster(&server.log, &["a"]))
        .open(&dir, TestAccount(0))
        .unwrap();
    member.submit("1 again").unwrap();
    let retries = [next_end(&member)]
        .into_iter()
        .inspect(|it| member.forget(it))
        .map(|it| it.intent);
    let ids = member.submit_all(retries).unwrap();
    assert_eq!(member.intents(), [(ids[0], b"1 again".to_vec())]);
    member.forget(&next_end(&member));
    wait_until("it is gone", || {
        !fs::read(dir.path().join("intents"))
            .unwrap()
            .ends_with(b"again")
    });
}

#[test]
fn log_without_a_journal_or_without_room_for_keys_says_so() {
    let server = EmbeddedSequencer::start(&[NO_JOURNAL]);
    let dir = tempfile::tempdir().unwrap();
    let error = builder(&server.log, "a", &roster(&server.log, &["a"]))
        .open(&dir, TestAccount(0))
        .unwrap_err();
    assert!(error.to_string().contains("no journal"));
}

#[test]
fn group_uses_only_brief_keys() {
    let dir = tempfile::tempdir().unwrap();
    let server = EmbeddedSequencer::start(&["keys.max=16"]);
    let member = builder(&server.log, "a", &roster(&server.log, &["a"]))
        .open(&dir, TestAccount(0))
        .unwrap();
    member.submit_all(["1"; 40]).unwrap();
    wait_until("all have ended", || member.status().unwrap().pending == 0);
    let mut reader = server.log.reader().all().open().unwrap();
    let mut batches = 0;
    while let Some(embarcadero::Item::Batch(batch)) = reader.next_item().unwrap() {
        assert!(batch.key.unwrap().is_brief());
        batches += 1;
    }
    assert_eq!(batches, 40);
}

/// A state whose calls each take the given time.
#[derive(Clone)]
struct SlowState(Duration);

impl State for SlowState {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        self.endorse(intent).map(|()| intent.into())
    }

    fn endorse(&self, _: &[u8]) -> Result<(), String> {
        std::thread::sleep(self.0);
        Ok(())
    }

    fn apply(&mut self, _: &[u8]) {
        std::thread::sleep(self.0);
    }
}

#[test]
fn backlog_that_takes_many_times_dead_after_goes_through() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let roster = roster(&server.log, &["a", "b", "c"]);
    let members = ["a", "b", "c"].map(|name| {
        let builder = Member::builder(&server.log, STREAM, name, roster.clone());
        let builder = builder.dead_after(Duration::from_millis(200));
        builder
            .open(dir.path().join(name), SlowState(Duration::from_millis(1)))
            .unwrap()
    });
    for member in members.iter() {
        drop(member.submit_all(["x"; 200]).unwrap());
    }
    wait_until("all have ended", || {
        members.iter().all(|it| it.status().unwrap().pending == 0)
    });
    assert_eq!(server.log.stream(STREAM).unwrap().last_seq, StreamSeq(600));
}

#[test]
fn member_that_is_far_behind_answers_its_program_meanwhile() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a"]);
    let slow = SlowState(Duration::from_millis(20));
    let member = Member::builder(log, STREAM, "a", roster)
        .open(&dir, slow)
        .unwrap();
    let mut batch = Batch::new();
    for _ in 0..100_000 {
        batch.push(b"x");
    }
    log.publisher()
        .stream(&log.stream(STREAM).unwrap())
        .open()
        .unwrap()
        .append(&batch)
        .unwrap();
    let height = || member.state(|_, height| height.0).unwrap();
    wait_until("it has begun", || height() > 0);
    assert_eq!(member.next_end(Duration::from_millis(1)).unwrap(), None);
    member.submit("y").unwrap();
    assert!(height() < 100_000);
}

/// A state in which each record takes an amount from a stock. Its `assemble` does not check the
/// stock.
#[derive(Clone)]
struct StockCountState(u8);

impl State for StockCountState {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        Ok(intent.into())
    }

    fn endorse(&self, record: &[u8]) -> Result<(), String> {
        self.0
            .checked_sub(record[0])
            .map(drop)
            .ok_or_else(|| format!("only {} are left", self.0))
    }

    fn apply(&mut self, record: &[u8]) {
        self.0 = self.0.checked_sub(record[0]).expect("it has been endorsed");
    }
}

#[test]
fn record_that_cannot_be_applied_is_reverted_and_halts_nobody() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let roster = roster(&server.log, &["a", "b"]);
    let members = ["a", "b"].map(|name| {
        let builder = Member::builder(&server.log, STREAM, name, roster.clone());
        builder
            .open(dir.path().join(name), StockCountState(100))
            .unwrap()
    });
    for member in &members {
        member
            .submit_all([[1], [1], [200], [1], [200], [200], [1]].repeat(5))
            .unwrap();
    }
    for member in &members {
        for _ in 0..35 {
            let end = member.next_end(TEST_TIMEOUT).unwrap().unwrap();
            assert_eq!(
                matches!(end.outcome, Confirmed(_)),
                end.intent == [1],
                "{end:?}"
            );
        }
    }
    wait_until("both agree", || {
        members
            .iter()
            .all(|it| it.state(|it, _| it.0).unwrap() == 60)
    });
}
