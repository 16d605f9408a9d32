//! `top`: a live view of a log. Separate threads take the samples, so a stuck server never freezes
//! the keyboard.

mod view;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use clap::Args;
use embarcadero_io::signals::StopSignal;
use embarcadero_protocol::admin::Call;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use view::View;

use super::Target;
use crate::{ClientInfo, CursorInfo, Error, Log, Result, Status};

/// How soon a new sample is drawn.
const POLL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(
    after_help = "q quits. Through brokers, the sessions and the cursors need an admin token.\n\n\
    Example:\n  embarcadero top --dir /tmp/log"
)]
pub struct Top {
    #[command(flatten)]
    target: Target,
    /// The time between two samples
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

enum Sample {
    Status(Result<Box<Status>>, Instant),
    Holding(Result<Vec<ClientInfo>>),
    Cursors(Result<Vec<CursorInfo>>),
}

impl Top {
    pub fn run(self) -> Result<()> {
        if !io::stdout().is_terminal() {
            return Err(Error::invalid("top needs a terminal")
                .with_help("for a script, there is `embarcadero status --json`"));
        }
        let (log, (sender, samples)) = (self.target.open()?, mpsc::channel());
        let view = View::new(log.status()?);
        self.sample(&log, &sender, |log| {
            Sample::Status(log.status().map(Box::new), Instant::now())
        })?;
        self.sample(&log, &sender, |log| {
            Sample::Holding(log.ask_about_clients(&Call::Holding))
        })?;
        self.sample(&log, &sender, |log| Sample::Cursors(log.cursors()))?;
        let stop = StopSignal::install()?;
        let shown = ratatui::try_init().and_then(|terminal| show(terminal, view, &samples, &stop));
        shown
            .and(ratatui::try_restore())
            .map_err(Error::system("use the terminal"))
    }

    fn sample(&self, log: &Log, sender: &Sender<Sample>, take: fn(&Log) -> Sample) -> Result<()> {
        let (log, sender, interval) = (log.clone(), sender.clone(), self.interval.max(POLL));
        let thread = embarcadero_io::spawn("emb-sampler", move || {
            while sender.send(take(&log)).is_ok() {
                std::thread::sleep(interval);
            }
        });
        thread.map(drop)
    }
}

fn show(
    mut terminal: DefaultTerminal,
    mut view: View,
    samples: &Receiver<Sample>,
    stop: &StopSignal,
) -> io::Result<()> {
    let mut is_stale = true;
    while !stop.is_raised() {
        is_stale |= samples.try_iter().map(|sample| view.take(sample)).count() > 0;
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
