//! The common case: publish a few records, and read them back.

use embarcadero::{Log, Sequencer, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // In production this is `embarcadero serve --dir …`, in a process of its own.
    let dir = tempfile::tempdir()?;
    let _server = Sequencer::start(&dir, &Settings::default().with("region.size", "16MiB")?)?;

    let log = Log::attach(&dir)?;
    let mut publisher = log.publisher().client("gateway-1").open()?;
    publisher.send(b"buy 100 ACME")?;
    publisher.send(b"sell 40 ACME")?;
    publisher.flush()?;

    for record in log.reader().from(1).open()? {
        let record = record?;
        println!(
            "{} {}",
            record.stream_seq,
            String::from_utf8_lossy(&record.data)
        );
    }
    Ok(())
}
