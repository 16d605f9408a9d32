//! Output that is drawn only when a command writes to a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use embarcadero::Order;
use nix::pty::{Winsize, openpty};

use crate::support::committee::CommitteeProcesses;
use crate::support::lane::ScriptedLane;
use crate::support::process::{PROGRAM, TestServer, lines};
use crate::support::wait_until;

/// A command whose output goes to its own pseudo-terminal, of 80 columns by 24 rows.
struct CommandOnPty {
    child: Child,
    keyboard: File,
    screen: Arc<Mutex<vt100::Parser>>,
}

impl CommandOnPty {
    fn start(command: &Command, stdin: Option<Stdio>) -> Self {
        let pty = openpty(
            &Winsize {
                ws_row: 24,
                ws_col: 80,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
            None,
        )
        .unwrap();
        let side = || Stdio::from(pty.slave.try_clone().unwrap());
        let mut apart = Command::new("setsid");
        apart
            .args(stdin.is_none().then_some("--ctty"))
            .arg(PROGRAM)
            .args(command.get_args())
            .env("TERM", "xterm");
        let child = apart
            .stdin(stdin.unwrap_or_else(side))
            .stdout(side())
            .stderr(side())
            .spawn()
            .unwrap();
        let keyboard = File::from(pty.master);
        let screen = Arc::new(Mutex::new(vt100::Parser::new(24, 80, 0)));
        let mut output = keyboard.try_clone().unwrap();
        let parser = screen.clone();
        let mut bytes = [0; 4096];
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = output.read(&mut bytes) {
                parser.lock().unwrap().process(&bytes[..len]);
            }
        });
        Self {
            child,
            keyboard,
            screen,
        }
    }

    /// Returns the screen's text, with each run of blanks collapsed to one space.
    fn text(&self) -> String {
        self.screen
            .lock()
            .unwrap()
            .screen()
            .contents()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    fn await_text(&self, phrase: &str) {
        wait_until(&format!("it shows {phrase:?}"), || {
            self.text().contains(phrase)
        });
    }

    fn end(&mut self) {
        wait_until("it ends", || {
            self.child
                .try_wait()
                .unwrap()
                .is_some_and(|status| status.success())
        });
        wait_until("it has left nothing behind", || self.text().is_empty());
    }
}

impl Drop for CommandOnPty {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("{}", self.screen.lock().unwrap().screen().contents());
        }
    }
}

#[test]
fn top_shows_who_holds_and_who_lags_through_a_restart_and_gives_the_terminal_back() {
    let mut site = TestServer::serving(&["order5.deadline=1h"]);
    site.run(&["top"]).fails(1, &["needs a terminal"]);
    site.publish(b"a\nb\nc\n");
    site.run(&["cursor", "set", "billing", "1"]).ok();
    let mut broker = ScriptedLane::new(&site.log());
    let session = broker.open(Some("x\x1b[2J"), Order::Strict);
    for it in 7..10 {
        broker.send(session, it);
    }

    let mut top = CommandOnPty::start(&site.command(&["top", "--interval=100ms"]), None);
    for phrase in [
        "x\\u{1b}[2J 5 3 1",
        "billing default 2",
        "1 of 12 in use",
        "0 0 1 3",
        "commit",
    ] {
        top.await_text(phrase);
    }
    site.server = None;
    top.await_text("NO_SERVER");
    site.serve(&[]);
    top.await_text("term 2");
    top.keyboard.write_all(b"q").unwrap();
    top.end();
}

#[test]
fn long_publish_shows_a_bar_on_a_terminal_and_takes_it_away() {
    let site = TestServer::serving(&[]);
    let mut publish = CommandOnPty::start(&site.command(&["publish"]), Some(Stdio::piped()));
    let mut input = publish.child.stdin.take().unwrap();
    wait_until("there is a bar", || {
        input.write_all(&lines("p", 10, 9)).unwrap();
        publish.text().starts_with("publishing")
    });
    drop(input);
    publish.end();
}

#[test]
fn top_shows_the_members_and_why_publishers_wait() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let top = CommandOnPty::start(&committee.members[0].command(&["top"]), None);
    top.await_text("standby, 0 behind");
    for member in [1, 2].into_iter() {
        committee.kill(member);
    }
    for it in ["Publishers wait: only 1 of the 2", "a active", "c down"].into_iter() {
        top.await_text(it);
    }
}
