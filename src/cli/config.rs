//! `config`: prints the effective settings. Also defines the flags `--config` and `--set`.

use std::path::PathBuf;

use clap::Args;

use super::{TargetLogFlags, output};
use crate::{ErrorCode, Result, Settings};

#[derive(Args)]
pub struct SettingsFlags {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Change one setting; this overrides --config
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .ok_or("write the setting as KEY=VALUE")?;
    let value = value.trim();
    let unquoted = value
        .strip_prefix('"')
        .and_then(|value| value.strip_suffix('"'));
    Ok((key.trim().into(), unquoted.unwrap_or(value).into()))
}

impl SettingsFlags {
    pub fn is_empty(&self) -> bool {
        self.config.is_none() && self.set.is_empty()
    }

    /// Applies the file, then the `--set`s, to a command's own defaults.
    pub fn apply_to(&self, mut settings: Settings) -> Result<Settings> {
        if let Some(file) = &self.config {
            settings = settings.with_file(file)?;
        }
        for (key, value) in &self.set {
            settings = settings.with(key, value)?;
        }
        Ok(settings)
    }
}

#[derive(Args)]
#[command(
    after_help = "With only --dir or --brokers, config prints the settings of that log's running \
    server. Otherwise it prints the settings that `serve` would use.\n\n\
    Example:\n  embarcadero config --set profile=dedicated > embarcadero.toml"
)]
pub struct ConfigCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl ConfigCommandArgs {
    pub fn run(self) -> Result<()> {
        if self.target.is_given() && self.settings.is_empty() {
            match self.target.open().and_then(|log| log.settings()) {
                Err(error) if error.code() == ErrorCode::NoServer => {
                    output::note(format_args!(
                        "note: these are the defaults, because of {error}"
                    ));
                }
                settings => return output::print(settings?.trim_end()),
            }
        }
        let settings = self.settings.apply_to(Settings::default())?;
        output::print(settings.to_string().trim_end())
    }
}
