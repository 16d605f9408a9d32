//! A chat back end with nothing beside the log: a room is a private stream, a message's id is its key,
//! and a device catches up from the last number that it has seen.

use embarcadero::{
    Batch, Broker, Brokers, ErrorCode, Log, Publisher, Receipt, Result, Sequencer, Settings,
    Stream, TokenKind, Visibility,
};

const PAGE: usize = 2;

/// One user's device, which reaches the log through a broker.
struct Device {
    log: Log,
    room: Stream,
    publisher: Publisher,
    /// The last message that it has shown.
    seen: u64,
}

impl Device {
    fn join(brokers: &Brokers, room: &str) -> Result<Self> {
        let log = Log::connect(brokers.clone())?;
        let room = log.stream(room)?;
        let publisher = log
            .publisher()
            .stream(&room)
            .stop_on_refusal(false)
            .open()?;
        Ok(Self {
            log,
            room,
            publisher,
            seen: 0,
        })
    }

    /// It is safe to call again with the same `id`, from any device, whatever became of the first call.
    fn send(&mut self, id: &str, text: &str) -> Result<Receipt> {
        let mut batch = Batch::new();
        batch.set_key(id);
        batch.push(text.as_bytes());
        self.publisher.append(&batch)
    }

    /// Shows what is new, a page at a time.
    fn catch_up(&mut self) -> Result<()> {
        loop {
            let before = self.seen;
            for message in self
                .log
                .reader()
                .stream(&self.room)
                .from(before + 1)
                .open()?
                .take(PAGE)
            {
                let message = message?;
                assert_eq!(
                    message.stream_seq.0,
                    self.seen + 1,
                    "a room's numbers have no holes"
                );
                self.seen += 1;
                println!(
                    "  #{} {}: {}",
                    self.seen,
                    message.actor,
                    String::from_utf8_lossy(&message.data)
                );
            }
            if self.seen == before {
                return Ok(());
            }
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // In production this is `embarcadero serve --listen …`, with TLS.
    let dir = tempfile::tempdir()?;
    let settings = Settings::default()
        .with("region.size", "16MiB")?
        .with("auth.required", "true")?;
    let server = Sequencer::start(&dir, &settings)?;
    let (admin, broker) = (
        server.log(),
        Broker::start(&server.log(), "127.0.0.1:0", &settings)?,
    );
    let sign_up = |name| {
        admin
            .create_token(name, TokenKind::default().user())
            .map(|token| Brokers::new(broker.address().to_string()).token(token))
    };
    let [alice, bob, carol] = [sign_up("alice")?, sign_up("bob")?, sign_up("carol")?];

    admin.create_streams(["launch", "lunch"], Visibility::Private)?;
    for (room, member) in [
        ("launch", "user:alice"),
        ("launch", "user:bob"),
        ("lunch", "user:carol"),
    ] {
        admin.grant(room, member)?;
    }
    let (mut laptop, mut phone) = (
        Device::join(&alice, "launch")?,
        Device::join(&bob, "launch")?,
    );
    laptop.send("alice/1", "are we ready?")?;
    phone.send("bob/1", "nearly")?;
    println!("Bob's phone:");
    phone.catch_up()?;

    let first = laptop.send("alice/2", "go at noon")?;
    let again = Device::join(&alice, "launch")?.send("alice/2", "go at noon")?;
    assert!(again.deduplicated && again.stream_seq == first.stream_seq);
    println!(
        "Alice's laptop restarts and sends again: it is still #{}",
        again.stream_seq
    );

    let mut tablet = Device::join(&carol, "lunch")?;
    println!(
        "Carol's room has numbers of its own: #{}",
        tablet.send("carol/1", "soup?")?.stream_seq
    );
    let refusal = Device::join(&carol, "launch")
        .err()
        .expect("she is no member");
    println!("Carol tries the other room: {refusal}");

    laptop.send("alice/3", "Bob?")?;
    laptop.send("alice/4", "it has launched")?;
    println!(
        "Bob's phone was offline, and catches up from #{}:",
        phone.seen
    );
    phone.catch_up()?;
    assert_eq!(phone.seen, 5);

    admin.revoke("launch", "user:bob")?;
    assert_eq!(
        phone.send("bob/2", "wait").map_err(|error| error.code()),
        Err(ErrorCode::NotAMember)
    );
    assert_eq!(
        phone.catch_up().map_err(|error| error.code()),
        Err(ErrorCode::NotAMember)
    );
    println!("Bob has left the room, and can neither write nor read");
    Ok(())
}
