//! Delegation groups on a real log and real sockets.

mod admission;
mod crashes;
mod lifecycle;
mod proofs;

use embarcadero::delegation::{End, Member, MemberBuilder, Outcome, State};
use embarcadero::{Log, Visibility};

use crate::support::network::private_address;
use crate::support::{TEST_TIMEOUT, wait_until};

const STREAM: &str = "account";

/// An account balance. Each intent begins with an amount. The intent's record holds the resulting
/// balance, followed by the intent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TestAccount(i64);

fn number(text: &[u8]) -> i64 {
    String::from_utf8_lossy(text)
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .expect("it has an amount")
}

impl State for TestAccount {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        match self.0 + number(intent) {
            left @ 0.. => Ok([format!("{left} ").as_bytes(), intent].concat()),
            _ => Err(format!("the balance is {}", self.0)),
        }
    }

    fn endorse(&self, _: &[u8]) -> Result<(), String> {
        Ok(())
    }

    fn apply(&mut self, record: &[u8]) {
        self.0 = number(record);
    }
}

/// Creates the group's stream, and returns the members' names and addresses.
pub fn roster(log: &Log, names: &[&str]) -> Vec<(String, String)> {
    log.create_stream(STREAM, Visibility::Public).unwrap();
    names
        .iter()
        .map(|&name| (name.into(), private_address()))
        .collect()
}

pub fn builder(log: &Log, name: &str, roster: &[(String, String)]) -> MemberBuilder<TestAccount> {
    Member::builder(log, STREAM, name, roster.to_vec())
}

#[track_caller]
pub fn next_end(member: &Member<TestAccount>) -> End {
    member
        .next_end(TEST_TIMEOUT)
        .unwrap()
        .expect("no intent has ended")
}

#[track_caller]
fn settle(member: &Member<TestAccount>, intent: &str) -> Outcome {
    let id = member.submit(intent).unwrap();
    let end = next_end(member);
    assert_eq!((end.id, &end.intent[..]), (id, intent.as_bytes()));
    member.forget(&end);
    end.outcome
}

#[track_caller]
fn await_trouble(member: &Member<TestAccount>, phrase: &str) {
    wait_until(phrase, || {
        member
            .status()
            .unwrap()
            .troubles
            .iter()
            .any(|it| it.to_string().contains(phrase))
    });
}
