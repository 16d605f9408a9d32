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
use view::{TopSample, TopScreen};

use super::TargetLogFlags;
use crate::{Error, Log, Result};

/// How soon a new sample is drawn.
const POLL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(
    after_help = "Press q to quit. With --brokers, showing the sessions and the cursors needs an \
    admin token.\n\n\
    Example:\n  embarcadero top --dir /tmp/log"
)]
pub struct TopCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// The time between two samples
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

impl TopCommandArgs {
    pub fn run(self) -> Result<()> {
        if !io::stdout().is_terminal() {
            return Err(Error::invalid("top needs a terminal")
                .with_help("in a script, use `embarcadero status --json`"));
        }
        let log = self.target.open()?;
        let (sender, samples) = mpsc::channel();
        let view = TopScreen::new(log.status()?);
        self.spawn_sampler(&log, &sender, |log| {
            TopSample::Status(log.status().map(Box::new), Instant::now())
        })?;
        self.spawn_sampler(&log, &sender, |log| {
            TopSample::Holding(log.query_clients(&AdminCall::HoldingSessions))
        })?;
        self.spawn_sampler(&log, &sender, |log| TopSample::Cursors(log.cursors()))?;
        self.spawn_sampler(&log, &sender, |log| TopSample::Groups(log.groups()))?;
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
        embarcadero_io::spawn("emb-sampler", move || {
            while sender.send(take(&log)).is_ok() {
                std::thread::sleep(interval);
            }
        })?;
        Ok(())
    }
}

fn run_event_loop(
    mut terminal: DefaultTerminal,
    mut view: TopScreen,
    samples: &Receiver<TopSample>,
    stop: &StopSignal,
) -> io::Result<()> {
    let mut needs_redraw = true;
    while !stop.is_raised() {
        for sample in samples.try_iter() {
            view.update(sample);
            needs_redraw = true;
        }
        if needs_redraw {
            terminal.draw(|frame| view.draw(frame))?;
            needs_redraw = false;
        }
        if !event::poll(POLL)? {
            continue;
        }
        match event::read()? {
            Event::Key(key) => match (key.code, key.modifiers) {
                (KeyCode::Char('q') | KeyCode::Esc, _)
                | (KeyCode::Char('c'), KeyModifiers::CONTROL) => break,
                _ => {}
            },
            Event::Resize(..) => needs_redraw = true,
            _ => {}
        }
    }
    Ok(())
}
