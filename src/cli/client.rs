//! `client`: shows the committed state of named clients, skips their gaps, and deletes them.

use clap::{Args, Subcommand};

use super::TargetLogFlags;
use super::output::{self, escaped};
use crate::{ClientInfo, ClientStream, Result};

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero client show gateway-1 --dir /tmp/log")]
pub struct ClientCommandArgs {
    #[command(subcommand)]
    action: ClientSubcommand,
    #[command(flatten)]
    target: TargetLogFlags,
    /// Print one JSON object for each client
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum ClientSubcommand {
    /// Show every named client
    #[command(after_help = "Example:\n  embarcadero client list --dir /tmp/log")]
    List,
    /// Show one client, and what it has published in each stream
    #[command(after_help = "Example:\n  embarcadero client show gateway-1 --dir /tmp/log")]
    Show(ClientNameArgs),
    /// Declare a client's current Order 4 gap lost, without waiting any longer
    #[command(after_help = "Example:\n  embarcadero client skip telemetry --dir /tmp/log")]
    Skip(ClientNameArgs),
    /// Delete a client, which ends its session and lifts any ban
    #[command(after_help = "Example:\n  embarcadero client delete gateway-1 --dir /tmp/log")]
    Delete(ClientNameArgs),
}

#[derive(Args)]
struct ClientNameArgs {
    /// The client's name
    name: String,
    /// The client's actor, if several actors have a client of this name
    #[arg(long)]
    actor: Option<String>,
}

impl ClientCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let clients = match &self.action {
            ClientSubcommand::List => log.clients()?,
            ClientSubcommand::Show(ClientNameArgs { name, actor }) => {
                vec![log.client(name, actor.as_deref())?]
            }
            ClientSubcommand::Skip(ClientNameArgs { name, actor }) => {
                let skipped = log.skip_gap(name, actor.as_deref())?;
                output::note(format_args!(
                    "client {name:?}: batches {} are declared lost",
                    format_gap(&skipped)
                ));
                return Ok(());
            }
            ClientSubcommand::Delete(ClientNameArgs { name, actor }) => {
                log.delete_client(name, actor.as_deref())?;
                return Ok(());
            }
        };
        if self.json {
            return output::print_json_lines(&clients);
        }
        let titles = [
            "NAME",
            "ACTOR",
            "ORDER",
            "STATE",
            "LAST BATCH",
            "HELD",
            "MISSING",
        ];
        output::print_table(titles, clients.iter().map(client_row))?;
        let streams: Vec<_> = clients
            .iter()
            .flat_map(|client| &client.streams)
            .map(stream_row)
            .collect();
        if !streams.is_empty() {
            output::print("")?;
            output::print_table(["STREAM", "RECORDS", "LAST RECORD", "CHECKPOINT"], streams)?;
        }
        Ok(())
    }
}

fn format_gap(client: &ClientInfo) -> String {
    client
        .gap
        .map_or("-".into(), |(first, last)| format!("{first} to {last}"))
}

fn client_row(client: &ClientInfo) -> [String; 7] {
    [
        escaped(&client.name),
        escaped(&client.actor),
        u8::from(client.order).to_string(),
        format!("{:?}", client.state).to_lowercase(),
        client.last_client_seq.to_string(),
        client.held.to_string(),
        format_gap(client),
    ]
}

fn stream_row(stream: &ClientStream) -> [String; 4] {
    let checkpoint = stream.checkpoint.map_or("-".into(), |bytes| {
        format!("{:032x}", u128::from_be_bytes(bytes))
    });
    [
        escaped(&stream.stream),
        stream.records.to_string(),
        stream.last_seq.to_string(),
        checkpoint,
    ]
}
