//! Members run as processes and spend from one account, while the test kills and freezes both the
//! members and the log's server.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, process, thread};

use embarcadero::Log;
use embarcadero::delegation::State;
use nix::sys::signal::SIGCONT;

use super::{STREAM, TestAccount, builder, roster};
use crate::support::network::ServerWithBrokers;
use crate::support::process::ChildProcess;
use crate::support::{seed, wait_until};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// If this environment variable is set, the test executable runs as a member of the group.
const PART: &str = "EMBARCADERO_TEST_MEMBER";

#[derive(serde::Serialize, serde::Deserialize)]
struct GroupMemberProcess {
    name: String,
    roster: Vec<(String, String)>,
    home: std::path::PathBuf,
    /// The log's directory (`Ok`) or a broker's address (`Err`). Half of the members use each.
    log: Result<std::path::PathBuf, String>,
    life: u64,
    spends: bool,
}

fn play(
    GroupMemberProcess {
        name,
        roster,
        home,
        log,
        life,
        spends,
    }: GroupMemberProcess,
) -> embarcadero::Result<()> {
    thread::spawn(|| process::exit(std::io::stdin().read(&mut [0]).map_or(1, |_| 0)));
    let log = log.map_or_else(Log::connect, Log::attach)?;
    let builder = builder(&log, &name, &roster).endorsements(3).range(50);
    let member = builder
        .dead_after(Duration::from_millis(200))
        .open(home, TestAccount(0))?;
    println!("open");
    for number in 0.. {
        if spends && member.status()?.pending < 20 {
            let intent = format!("{} {name}/{life}/{number}", number % 11 - 6);
            member.submit(&intent)?;
            println!("stored {intent}");
        }
        while let Some(end) = member.next_end(Duration::from_millis(1))? {
            println!(
                "ended {}: {:?}",
                String::from_utf8_lossy(&end.intent),
                end.outcome
            );
            member.forget(&end);
        }
    }
    Ok(())
}

fn said(process: &ChildProcess) -> String {
    String::from_utf8(process.stdout()).unwrap()
}

#[test]
fn every_stored_intent_has_one_end_through_kills_freezes_and_a_lost_region() {
    if let Ok(part) = env::var(PART) {
        return play(serde_json::from_str(&part).unwrap()).unwrap();
    }
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let homes = tempfile::tempdir().unwrap();
    let log = cluster.site.log();
    let mut random = fastrand::Rng::with_seed(seed());
    let roster = roster(&log, &NAMES);
    let dir = cluster.site.dir.clone();
    let brokers = cluster.broker_list();
    let start = |member: usize, life, spends| {
        let name = NAMES[member].to_owned();
        let roster = roster.clone();
        let log = if member < 2 {
            Ok(dir.clone())
        } else {
            Err(brokers.clone())
        };
        let part = GroupMemberProcess {
            home: homes.path().join(&name),
            name,
            roster,
            log,
            life,
            spends,
        };
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--quiet",
        ]);
        let mut process = ChildProcess::start(
            command
                .env(PART, serde_json::to_string(&part).unwrap())
                .stdin(Stdio::piped()),
        );
        wait_until("it is open", || {
            said(&process).contains("open") || process.has_ended()
        });
        assert!(!process.has_ended());
        process
    };
    let advance = || {
        let end = || log.stream(STREAM).unwrap().last_seq.0;
        let goal = end() + 70;
        wait_until("the group goes on", || end() >= goal);
    };

    let mut members = [0, 1, 2, 3].map(|it| Some(start(it, 0, true)));
    let mut history = String::new();
    let kill = |member: &mut Option<ChildProcess>, history: &mut String| {
        let mut process = member.take().unwrap();
        process.signal(nix::sys::signal::SIGKILL);
        process.wait();
        *history += &said(&process);
    };
    for life in 1..=16 {
        let victim = random.usize(..4);
        if life % 3 == 0 {
            members[victim].as_ref().unwrap().freeze();
            advance();
            members[victim].as_ref().unwrap().signal(SIGCONT);
        } else if life % 7 == 0 {
            cluster.site.lose_region();
            cluster.serve();
        } else {
            kill(&mut members[victim], &mut history);
            random.bool().then(advance);
            members[victim] = Some(start(victim, life, true));
        }
        advance();
    }
    for member in members.iter_mut() {
        kill(member, &mut history);
    }
    let members = [0, 1, 2, 3].map(|it| start(it, 0, false));

    let stream = log.stream(STREAM).unwrap();
    let mut ends = HashMap::new();
    wait_until("every intent has ended", || {
        let all = members
            .iter()
            .map(said)
            .chain([history.clone()])
            .collect::<String>();
        for (intent, outcome) in all
            .lines()
            .filter_map(|it| it.strip_prefix("ended ")?.split_once(": "))
        {
            assert_eq!(
                ends.entry(intent.to_owned())
                    .or_insert_with(|| outcome.to_owned()),
                outcome
            );
        }
        all.lines()
            .filter_map(|it| it.strip_prefix("stored "))
            .all(|it| ends.contains_key(it))
            && log.stream(STREAM).unwrap().last_seq.0 == ends.len() as u64
    });
    let mut account = TestAccount(0);
    let mut seen = HashSet::new();
    for record in log
        .reader()
        .stream(&stream)
        .open()
        .unwrap()
        .map(Result::unwrap)
    {
        let Some((_, intent)) = str::from_utf8(&record.data).unwrap().split_once(' ') else {
            continue;
        };
        assert_eq!(
            account.assemble(intent.as_bytes()).as_ref(),
            Ok(&record.data)
        );
        assert_eq!(ends[intent], format!("Confirmed({:?})", record.stream_seq));
        assert!(seen.insert(intent.to_owned()));
        account.apply(&record.data);
    }
    let confirmed = ends
        .values()
        .filter(|it| it.starts_with("Confirmed"))
        .count();
    assert!(confirmed == seen.len() && (1..ends.len()).contains(&confirmed));
}
