//! A chat gateway on tokio, with nothing beside the log. A room is a stream, and a message's id is
//! its idempotency key. One reader follows every room, and one publisher writes to them all.
//!
//! A user connects over TCP and sends lines:
//!
//! | line | effect |
//! | --- | --- |
//! | `join ROOM` | creates the room if need be, and shows its last messages and then the new ones |
//! | `say ROOM ID TEXT` | posts a message, once, however often the line is sent |
//! | `before ROOM N` | shows the messages before number N, newest first |
//! | `erase ROOM N` | erases message number N, and tells the room's users |
//! | `delete ROOM` | deletes the room with all of its messages, and tells its users |
//!
//! `main` starts a log and the gateway, and then plays two users. A real gateway would also
//! authenticate its users, and check who may erase and delete.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use embarcadero::{
    Batch, Broker, EventKind, Item, Log, Publisher, Reader, Record, Sequencer, Settings, Stream,
    Visibility,
};
use futures_util::TryStreamExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PREFIX: &str = "room/";
const PAGE: u64 = 2;
/// The messages that the gateway keeps for a slow user, in each room and for each connection.
const BACKLOG: usize = 256;

/// A line for the users of one room.
#[derive(Clone)]
enum RoomUpdate {
    Message { number: u64, line: String },
    Removal { line: String },
}

struct Gateway {
    log: Log,
    publisher: Publisher,
    /// The updates of each room that a user has joined, by the stream's name.
    live: Mutex<HashMap<String, broadcast::Sender<RoomUpdate>>>,
}

impl Gateway {
    async fn run(log: Log, listener: TcpListener) -> Result<()> {
        // One user's refused message must not stop the other users' messages.
        let publisher = log.publisher().stop_on_refusal(false).open_async().await?;
        let rooms = log.reader().prefix(PREFIX).last(0).events().follow();
        let rooms = rooms.open_async().await?;
        let gateway = Arc::new(Self {
            log,
            publisher,
            live: Mutex::default(),
        });
        tokio::try_join!(gateway.dispatch(rooms), gateway.accept(listener))?;
        Ok(())
    }

    async fn dispatch(&self, mut rooms: Reader) -> Result<()> {
        while let Some(item) = rooms.next_item_async().await? {
            match item {
                Item::Batch(batch) => {
                    for (text, number) in batch.records().zip(batch.stream_seq.0..) {
                        let line = format_message(batch.stream, number, text);
                        self.broadcast(batch.stream, RoomUpdate::Message { number, line });
                    }
                }
                Item::Event(event) => match (event.stream, event.kind) {
                    (Some(room), EventKind::Erased { first, last }) => {
                        for number in first.0..=last.0 {
                            let line = format!("{room} #{number} is erased");
                            self.broadcast(room, RoomUpdate::Removal { line });
                        }
                    }
                    (Some(room), EventKind::Deleted) => {
                        let line = format!("{room} is deleted");
                        self.broadcast(room, RoomUpdate::Removal { line });
                        // Closing the channel ends the users' subscriptions.
                        self.live.lock().unwrap().remove(room);
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn broadcast(&self, name: &str, update: RoomUpdate) {
        let mut live = self.live.lock().unwrap();
        if let Some(room) = live.get(name)
            && room.send(update).is_err()
        {
            // The room's last user has left.
            live.remove(name);
        }
    }

    async fn accept(self: &Arc<Self>, listener: TcpListener) -> Result<()> {
        loop {
            let (socket, _) = listener.accept().await?;
            tokio::spawn(Arc::clone(self).serve_user(socket));
        }
    }

    async fn serve_user(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        let (input, mut output) = socket.into_split();
        let (to_user, mut outgoing) = mpsc::channel::<String>(BACKLOG);
        tokio::spawn(async move {
            while let Some(line) = outgoing.recv().await {
                output.write_all(format!("{line}\n").as_bytes()).await?;
            }
            std::io::Result::Ok(())
        });
        // Dropping the set ends the user's subscriptions.
        let mut joined = JoinSet::new();
        let mut lines = BufReader::new(input).lines();
        while let Some(line) = lines.next_line().await? {
            if let Err(error) = self.run_command(&line, &to_user, &mut joined).await {
                to_user.send(format!("error: {error}")).await?;
            }
        }
        Ok(())
    }

    async fn run_command(
        &self,
        line: &str,
        to_user: &mpsc::Sender<String>,
        joined: &mut JoinSet<Result<()>>,
    ) -> Result<()> {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["join", room] => {
                let name = format!("{PREFIX}{room}");
                let room = self
                    .log
                    .create_stream_async(&name, Visibility::Public)
                    .await?;
                let live = self.subscribe(name);
                to_user.send(format!("joined {}", room.name)).await?;
                joined.spawn(show_room(self.log.clone(), room, live, to_user.clone()));
            }
            ["say", room, id, text] => {
                let mut batch = Batch::new();
                batch.set_stream(&self.room(room).await?);
                batch.set_key(id);
                batch.push(text.as_bytes());
                let receipt = self.publisher.append_async(&batch).await?;
                to_user
                    .send(format!("{id} is #{}", receipt.stream_seq))
                    .await?;
            }
            ["before", room, number] => {
                let last = number.parse::<u64>()?.saturating_sub(1);
                let page = self.log.reader().stream(&self.room(room).await?);
                let mut page = page.to(last).last(PAGE).reverse().open_async().await?;
                while let Some(message) = page.try_next().await? {
                    to_user.send(format_record(&message)).await?;
                }
            }
            ["erase", room, number] => {
                let name = format!("{PREFIX}{room}");
                self.log
                    .erase_records_async(&name, [number.parse()?])
                    .await?;
            }
            ["delete", room] => {
                let name = format!("{PREFIX}{room}");
                self.log.delete_stream_async(&name).await?;
            }
            _ => return Err("the commands are join, say, before, erase and delete".into()),
        }
        Ok(())
    }

    async fn room(&self, room: &str) -> embarcadero::Result<Stream> {
        self.log.stream_async(&format!("{PREFIX}{room}")).await
    }

    fn subscribe(&self, name: String) -> broadcast::Receiver<RoomUpdate> {
        let mut live = self.live.lock().unwrap();
        let room = live.entry(name);
        room.or_insert_with(|| broadcast::Sender::new(BACKLOG))
            .subscribe()
    }
}

/// Shows a page of history, and then the live updates. A message's number reveals that it has been
/// shown already, or that earlier ones may have been missed. Those come from the log, which leaves
/// out any that are erased. A user who falls `BACKLOG` updates behind may miss a removal's line.
async fn show_room(
    log: Log,
    room: Stream,
    mut live: broadcast::Receiver<RoomUpdate>,
    to_user: mpsc::Sender<String>,
) -> Result<()> {
    let mut shown = 0;
    let mut missed = log.reader().stream(&room).last(PAGE);
    loop {
        let mut history = missed.open_async().await?;
        while let Some(message) = history.try_next().await? {
            shown = message.stream_seq.0;
            to_user.send(format_record(&message)).await?;
        }
        loop {
            match live.recv().await {
                Ok(RoomUpdate::Message { number, .. }) if number <= shown => {}
                Ok(RoomUpdate::Message { number, line }) if number == shown + 1 => {
                    shown = number;
                    to_user.send(line).await?;
                }
                Ok(RoomUpdate::Message { .. }) | Err(RecvError::Lagged(_)) => break,
                Ok(RoomUpdate::Removal { line }) => to_user.send(line).await?,
                Err(RecvError::Closed) => return Ok(()),
            }
        }
        missed = log.reader().stream(&room).from(shown + 1);
    }
}

fn format_record(record: &Record) -> String {
    format_message(&record.stream, record.stream_seq.0, &record.data)
}

fn format_message(room: &str, number: u64, text: &[u8]) -> String {
    format!("{room} #{number}: {:?}", String::from_utf8_lossy(text))
}

/// A user's connection to the gateway.
struct User {
    name: &'static str,
    lines: Lines<BufReader<TcpStream>>,
}

impl User {
    async fn connect(name: &'static str, gateway: std::net::SocketAddr) -> Result<Self> {
        let lines = BufReader::new(TcpStream::connect(gateway).await?).lines();
        Ok(Self { name, lines })
    }

    async fn send(&mut self, line: &str) -> Result<()> {
        println!("{} > {line}", self.name);
        let socket = self.lines.get_mut();
        Ok(socket.write_all(format!("{line}\n").as_bytes()).await?)
    }

    async fn expect(&mut self, expected: &str) -> Result<()> {
        let line = self
            .lines
            .next_line()
            .await?
            .ok_or("the gateway has gone")?;
        println!("{} < {line}", self.name);
        assert_eq!(line, expected);
        Ok(())
    }
}

async fn play_users(gateway: std::net::SocketAddr) -> Result<()> {
    let mut alice = User::connect("alice", gateway).await?;
    let mut bob = User::connect("bob", gateway).await?;
    alice.send("join launch").await?;
    alice.expect("joined room/launch").await?;
    for (number, text) in [(1, "ready?"), (2, "nearly"), (3, "go at noon")] {
        bob.send(&format!("say launch bob/{number} {text}")).await?;
        bob.expect(&format!("bob/{number} is #{number}")).await?;
        alice
            .expect(&format!("room/launch #{number}: {text:?}"))
            .await?;
    }

    println!("Bob's phone restarts, sends its last message again, and catches up:");
    let mut bob = User::connect("bob", gateway).await?;
    bob.send("say launch bob/3 go at noon").await?;
    bob.expect("bob/3 is #3").await?;
    bob.send("join launch").await?;
    bob.expect("joined room/launch").await?;
    bob.expect(r#"room/launch #2: "nearly""#).await?;
    bob.expect(r#"room/launch #3: "go at noon""#).await?;
    bob.send("before launch 2").await?;
    bob.expect(r#"room/launch #1: "ready?""#).await?;

    println!("Bob erases a message, and the others keep their numbers:");
    bob.send("erase launch 2").await?;
    bob.expect("room/launch #2 is erased").await?;
    alice.expect("room/launch #2 is erased").await?;
    alice.send("before launch 4").await?;
    alice.expect(r#"room/launch #3: "go at noon""#).await?;
    alice.expect(r#"room/launch #1: "ready?""#).await?;

    println!("Alice deletes the room, and a new room of that name starts again at 1:");
    alice.send("delete launch").await?;
    alice.expect("room/launch is deleted").await?;
    bob.expect("room/launch is deleted").await?;
    alice.send("join launch").await?;
    alice.expect("joined room/launch").await?;
    bob.send("say launch bob/4 again?").await?;
    bob.expect("bob/4 is #1").await?;
    alice.expect(r#"room/launch #1: "again?""#).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // In production this is `embarcadero serve --listen …`, with tokens and TLS.
    let dir = tempfile::tempdir()?;
    let settings = Settings::default().with("region.size", "16MiB")?;
    let server = Sequencer::start(&dir, &settings)?;
    let broker = Broker::start(&server.log(), "127.0.0.1:0", &settings)?;

    let log = Log::connect_async(broker.address().to_string()).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::select! {
        failure = Gateway::run(log, listener) => failure,
        result = play_users(address) => result,
    }
}
