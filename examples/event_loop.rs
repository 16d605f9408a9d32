//! One thread does it all: it publishes, steps the sequencer and reads, and never blocks.

use std::time::Duration;

use embarcadero::{Item, Settings, SteppedSequencer};

const TICKS: u32 = 10_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let settings = Settings::default().with("region.size", "16MiB")?;
    let mut sequencer = SteppedSequencer::start(&dir, &settings)?;
    let mut publisher = sequencer.log().publisher().start()?;
    let mut reader = sequencer.log().reader().follow().reliable().start()?;

    let (mut sent, mut received) = (0, 0u32);
    while received < TICKS {
        if sent < TICKS && publisher.try_send(&sent.to_le_bytes())?.is_some() {
            sent += 1;
        }
        sequencer.step();
        while let Some(Item::Batch(batch)) = reader.next_item_within(Duration::ZERO)? {
            for record in batch.records() {
                assert_eq!(record, received.to_le_bytes());
                received += 1;
            }
        }
    }
    while publisher.try_flush()?.is_none() {
        sequencer.step();
    }
    println!("{received} ticks came back in order");
    Ok(())
}
