//! Four writers race, and two replicas of a state machine end in the same state. The writers build
//! their records in shared memory, and the replicas read without allocating.

use std::thread;

use embarcadero::{Item, Log, Reader, Result, Sequencer, Settings};

const WRITERS: u64 = 4;
const EACH: u64 = 20_000;

fn write(log: &Log, writer: u64) -> Result<()> {
    let mut publisher = log.publisher().client(format!("writer-{writer}")).open()?;
    for step in 0..EACH {
        let mut claim = publisher.claim(8)?;
        claim.bytes().copy_from_slice(&(writer * EACH + step).to_le_bytes());
        claim.commit();
    }
    publisher.close().map(drop)
}

/// The state depends on the order of every record.
fn replicate(mut reader: Reader) -> Result<u64> {
    let (mut state, mut applied) = (0u64, 0);
    while applied < WRITERS * EACH
        && let Some(Item::Batch(batch)) = reader.next_item()?
    {
        for record in batch.records() {
            let command = u64::from_le_bytes(record.try_into().expect("records have 8 bytes"));
            state = (state ^ command).wrapping_mul(0x100_0000_01B3);
            applied += 1;
        }
    }
    Ok(state)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let server = Sequencer::start(&dir, &Settings::default().with("region.size", "16MiB")?)?;
    let log = &server.log();
    let open = || log.reader().follow().reliable().open();
    let readers = [open()?, open()?];

    let [first, second] = thread::scope(|scope| {
        for writer in 0..WRITERS {
            scope.spawn(move || write(log, writer).expect("the writer has failed"));
        }
        let replicas = readers.map(|reader| scope.spawn(|| replicate(reader)));
        replicas.map(|replica| replica.join().expect("the replica has panicked"))
    });
    let (first, second) = (first?, second?);
    assert_eq!(first, second);
    println!("both replicas are in state {first:016x} after {} records", WRITERS * EACH);
    Ok(())
}
