//! Four processes spend from one account at once, until it is empty, and never overdraw it. One of them is killed
//! on the way, and none of its payments is lost or made twice.
//!
//! `cargo run --example shared_account --features delegation`

use std::collections::HashSet;
use std::error::Error;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io};

use embarcadero::delegation::{Member, Outcome, State};
use embarcadero::{Log, Sequencer, Settings, Visibility};

const SPENDERS: [&str; 4] = ["ada", "bo", "cy", "dee"];
const PAYMENTS_EACH: u64 = 500;
/// Enough for about half of them.
const OPENING: u64 = 10_000;

/// An intent is `SPENDER NUMBER AMOUNT`. Its record adds the balance that it leaves.
#[derive(Clone)]
struct Account {
    balance: u64,
}

fn field(text: &[u8], index: usize) -> Option<u64> {
    str::from_utf8(text)
        .ok()?
        .split(' ')
        .nth(index)?
        .parse()
        .ok()
}

impl State for Account {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        let amount = field(intent, 2).ok_or("it names no amount")?;
        let left = self
            .balance
            .checked_sub(amount)
            .ok_or(format!("only {} is left", self.balance))?;
        Ok([intent, format!(" {left}").as_bytes()].concat())
    }

    fn endorse(&self, record: &[u8]) -> Result<(), String> {
        match (field(record, 2), field(record, 3)) {
            (Some(amount), Some(left)) if self.balance.checked_sub(amount) == Some(left) => Ok(()),
            _ => Err(format!(
                "it does not follow from a balance of {}",
                self.balance
            )),
        }
    }

    fn apply(&mut self, record: &[u8]) {
        self.balance = field(record, 3).unwrap_or(self.balance);
    }
}

/// Prints each of its payments' ends, and stays in the group until its standard input closes. It forgets no end
/// until the last, so its stored intents tell a later run that the payments have been submitted.
fn spend(dir: &Path, name: &str, addresses: &[String]) -> Result<(), Box<dyn Error>> {
    let log = Log::attach(dir.join("log"))?;
    let member = Member::builder(&log, "account", name, SPENDERS.into_iter().zip(addresses))
        .open(dir.join(name), Account { balance: OPENING })?;
    if member.intents().is_empty() {
        member.submit_all((0..PAYMENTS_EACH).map(|it| format!("{name} {it} {}", 1 + it % 19)))?;
    }
    let mut ends = Vec::new();
    for _ in 0..PAYMENTS_EACH {
        let end = member
            .next_end(Duration::from_secs(60))?
            .ok_or("the group is stuck")?;
        let verdict = match &end.outcome {
            Outcome::Confirmed(stream_seq) => format!("paid in record {stream_seq}"),
            Outcome::Reverted(reason) => format!("declined, as {reason}"),
        };
        println!("{}: {verdict}", String::from_utf8_lossy(&end.intent));
        ends.push(end);
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    for end in ends.iter() {
        member.forget(end);
    }
    Ok(())
}

/// A spender's first ends.
fn hear(spender: &mut Child, count: u64) -> io::Result<HashSet<String>> {
    let lines = BufReader::new(spender.stdout.as_mut().expect("it is piped")).lines();
    lines.take(count as usize).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, dir, name, addresses @ ..] = &env::args().collect::<Vec<_>>()[..] {
        return spend(dir.as_ref(), name, addresses);
    }
    let dir = tempfile::tempdir()?;
    let settings = Settings::default().with("region.size", "16MiB")?;
    let server = Sequencer::start(dir.path().join("log"), &settings)?;
    let stream = server.log().create_stream("account", Visibility::Public)?;
    let free = SPENDERS.map(|_| TcpListener::bind("127.0.0.1:0"));
    let addresses = free.map(|it| Ok(it?.local_addr()?.to_string()));
    let addresses = addresses.into_iter().collect::<io::Result<Vec<_>>>()?;
    let start = |name: &str| {
        let mut command = Command::new(env::current_exe()?);
        command.arg(dir.path()).arg(name).args(&addresses);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    };

    let mut spenders = SPENDERS
        .into_iter()
        .map(start)
        .collect::<io::Result<Vec<_>>>()?;
    hear(&mut spenders[0], 1)?;
    spenders[0].kill().and_then(|()| spenders[0].wait())?;
    spenders[0] = start(SPENDERS[0])?;
    let mut paid = HashSet::new();
    for (spender, name) in spenders.iter_mut().zip(SPENDERS) {
        let ends = hear(spender, PAYMENTS_EACH)?;
        assert_eq!(ends.len() as u64, PAYMENTS_EACH, "{name} has failed");
        let (own, declined): (Vec<_>, _) = ends.into_iter().partition(|it| it.contains("paid"));
        println!("{name}: {} paid, {} declined", own.len(), declined.len());
        paid.extend(own);
    }
    spenders
        .iter_mut()
        .try_for_each(|spender| spender.wait().map(drop))?;

    let (mut account, mut payments) = (Account { balance: OPENING }, 0);
    for record in server.log().reader().stream(&stream).open()? {
        let record = record?;
        // An empty record stands for a payment that was declined.
        if let Some((intent, _)) = str::from_utf8(&record.data)?.rsplit_once(' ') {
            let end = format!("{intent}: paid in record {}", record.stream_seq);
            assert!(paid.remove(&end), "nobody was told of {end}");
            account.endorse(&record.data)?;
            account.apply(&record.data);
            payments += 1;
        }
    }
    assert!(paid.is_empty(), "the log lacks {paid:?}");
    println!(
        "the log has {payments} payments, which leave {} of {OPENING}",
        account.balance
    );
    Ok(())
}
