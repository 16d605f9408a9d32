//! `client`: shows the committed state of named clients, skips their gaps, and deletes them.

use clap::{Args, Subcommand};

use super::TargetFlags;
use super::output::{self, EscapedBytes};
use crate::{ClientInfo, ClientStream, Result};

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero client show gateway-1 --dir /tmp/log")]
pub struct ClientArgs {
    #[command(subcommand)]
    action: ClientSubcommand,
    #[command(flatten)]
    target: TargetFlags,
    /// Print one object for each client
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum ClientSubcommand {
    /// Show every named client
    #[command(after_help = "Example:\n  embarcadero client list --dir /tmp/log")]
    List,
    /// Show one, and what it has in each stream
    #[command(after_help = "Example:\n  embarcadero client show gateway-1 --dir /tmp/log")]
    Show(ClientNameArgs),
    /// Declare a client's current Order 4 gap lost now
    #[command(after_help = "Example:\n  embarcadero client skip telemetry --dir /tmp/log")]
    Skip(ClientNameArgs),
    /// Forget a client, ending its session and any ban
    #[command(after_help = "Example:\n  embarcadero client delete gateway-1 --dir /tmp/log")]
    Delete(ClientNameArgs),
}

#[derive(Args)]
struct ClientNameArgs {
    /// The client's name
    name: String,
    /// Whose client it is, if several actors have one of that name
    #[arg(long)]
    actor: Option<String>,
}

impl ClientArgs {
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
                return log.delete_client(name, actor.as_deref()).map(drop);
            }
        };
        if self.json {
            return clients.iter().try_for_each(output::print_json);
        }
        let titles = [
            "NAME",
            "ACTOR",
            "ORDER",
            "STATE",
            "LAST BATCH",
            "HELD",
            "MISSING",
        ]
        .map(String::from);
        let rows: Vec<_> = [titles]
            .into_iter()
            .chain(clients.iter().map(client_row))
            .collect();
        output::print(output::table(&rows))?;
        let streams = clients
            .iter()
            .flat_map(|client| &client.streams)
            .map(stream_row);
        let rows: Vec<_> = [["STREAM", "RECORDS", "LAST RECORD", "CHECKPOINT"].map(String::from)]
            .into_iter()
            .chain(streams)
            .collect();
        if rows.len() > 1 {
            output::print(format_args!("\n{}", output::table(&rows)))
        } else {
            Ok(())
        }
    }
}

fn format_gap(client: &ClientInfo) -> String {
    client
        .gap
        .map_or("-".into(), |(first, last)| format!("{first} to {last}"))
}

fn client_row(client: &ClientInfo) -> [String; 7] {
    [
        EscapedBytes(client.name.as_bytes()).to_string(),
        EscapedBytes(client.actor.as_bytes()).to_string(),
        u8::from(client.order).to_string(),
        format!("{:?}", client.state).to_lowercase(),
        client.last_client_seq.to_string(),
        client.held.to_string(),
        format_gap(client),
    ]
}

fn stream_row(it: &ClientStream) -> [String; 4] {
    let checkpoint = it.checkpoint.map_or("-".into(), |bytes| {
        format!("{:032x}", u128::from_be_bytes(bytes))
    });
    [
        EscapedBytes(it.stream.as_bytes()).to_string(),
        it.records.to_string(),
        it.last_seq.to_string(),
        checkpoint,
    ]
}
