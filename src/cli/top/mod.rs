//! `top`: a live view of a log. Separate threads take the samples, so a stuck server never freezes
//! the keyboard.

mod view;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use clap::Args;
use embarcadero_io::signals::StopSignal;
use embarcadero_protocol::admin::AdminCall;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use view::TopScreen;

use super::TargetFlags;
use crate::{ClientInfo, CursorInfo, Error, Log, Result, Status};

/// How soon a new sample is drawn.
const POLL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(
    after_help = "q quits. Through brokers, the sessions and the cursors need an admin token.\n\n\
    Example:\n  embarcadero top --dir /tmp/log"
)]
pub struct TopArgs {
    #[command(flatten)]
    target: TargetFlags,
    /// The time between two samples
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

enum TopSample {
    Status(Result<Box<Status>>, Instant),
    Holding(Result<Vec<ClientInfo>>),
    Cursors(Result<Vec<CursorInfo>>),
}

impl TopArgs {
    pub fn run(self) -> Result<()> {
        if !io::stdout().is_terminal() {
            return Err(Error::invalid("top needs a terminal")
                .with_help("for a script, there is `embarcadero status --json`"));
        }
        let (log, (sender, samples)) = (self.target.open()?, mpsc::channel());
        let view = TopScreen::new(log.status()?);
        self.spawn_sampler(&log, &sender, |log| {
            TopSample::Status(log.status().map(Box::new), Instant::now())
        })?;
        self.spawn_sampler(&log, &sender, |log| {
            TopSample::Holding(log.query_clients(&AdminCall::Holding))
        })?;
        self.spawn_sampler(&log, &sender, |log| TopSample::Cursors(log.cursors()))?;
        let stop = StopSignal::for_command()?;
        let shown = ratatui::try_init()
            .and_then(|terminal| run_event_loop(terminal, view, &samples, &stop));
        shown
            .and(ratatui::try_restore())
            .map_err(Error::system("use the terminal"))
    }

    fn spawn_sampler(
        &self,
        log: &Log,
        sender: &Sender<TopSample>,
        take: fn(&Log) -> TopSample,
    ) -> Result<()> {
        let log = log.clone();
        let sender = sender.clone();
        let interval = self.interval.max(POLL);
        let thread = embarcadero_io::spawn("emb-sampler", move || {
            while sender.send(take(&log)).is_ok() {
                std::thread::sleep(interval);
            }
        });
        thread.map(drop)
    }
}

fn run_event_loop(
    mut terminal: DefaultTerminal,
    mut view: TopScreen,
    samples: &Receiver<TopSample>,
    stop: &StopSignal,
) -> io::Result<()> {
    let mut is_stale = true;
    while !stop.is_raised() {
        is_stale |= samples.try_iter().map(|sample| view.update(sample)).count() > 0;
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| view.draw(frame))?;
        }
        match event::poll(POLL)?.then(event::read).transpose()? {
            Some(Event::Key(key)) => match (key.code, key.modifiers) {
                (KeyCode::Char('q') | KeyCode::Esc, _)
                | (KeyCode::Char('c'), KeyModifiers::CONTROL) => break,
                _ => {}
            },
            Some(Event::Resize(..)) => is_stale = true,
            _ => {}
        }
    }
    Ok(())
}
