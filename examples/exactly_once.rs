//! Three worker processes turn orders into invoices. On the way one worker is killed, another
//! stalls until its leases have expired, and the server restarts. Each order still gets exactly one
//! invoice, and each customer's invoices are in the order of their orders.
//!
//! `cargo run --example exactly_once`

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use embarcadero::{
    Batch, ErrorCode, GroupSettings, Job, Log, NewRecord, Sequencer, Settings, Stream, Visibility,
};

const ORDERS: u64 = 3000;
const CUSTOMERS: u64 = 20;
const ACK_WAIT: Duration = Duration::from_millis(500);

/// Makes one atomic batch of the jobs' acknowledgements and their invoices.
fn invoice(jobs: &[Job], invoices: &Stream) -> embarcadero::Result<Batch> {
    let mut output = Batch::new();
    output.set_stream(invoices);
    for job in jobs {
        let customer = job.record.record_key().unwrap_or_default();
        output.push_record(&NewRecord::new(&job.record.data).record_key(customer))?;
    }
    let mut parts: Vec<_> = jobs.iter().map(Job::acknowledgement).collect();
    parts.push(output);
    Batch::atomic(&parts)
}

/// A worker process. With `stalls`, it holds its first jobs for longer than their leases last.
fn work(dir: &Path, mut stalls: bool) -> Result<(), Box<dyn Error>> {
    let log = Log::attach(dir)?;
    let invoices = log.stream("invoices")?;
    let mut publisher = log.publisher().stop_on_refusal(false).open()?;
    let mut worker = log.worker("billing")?;
    loop {
        let jobs = worker.next_jobs(4, Duration::from_secs(1))?;
        if jobs.is_empty() {
            continue;
        }
        if std::mem::take(&mut stalls) {
            thread::sleep(2 * ACK_WAIT);
        }
        match publisher.append(&invoice(&jobs, &invoices)?) {
            Ok(_) => {}
            // Nothing has been appended, and the orders go to a worker again.
            Err(error) if error.code() == ErrorCode::LeaseLost => {
                println!("a worker has lost its leases, so its invoices were refused");
            }
            Err(error) => return Err(error.into()),
        }
    }
}

fn wait_for_lag(log: &Log, at_most: u64) -> embarcadero::Result<()> {
    while log.group("billing")?.lag > at_most {
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, dir, manner] = &env::args().collect::<Vec<_>>()[..] {
        return work(dir.as_ref(), manner == "stalling");
    }
    let dir = tempfile::tempdir()?;
    let settings = Settings::default().with("region.size", "16MiB")?;
    let server = Sequencer::start(&dir, &settings)?;
    let log = Log::attach(&dir)?;
    let streams = log.create_streams(["orders", "invoices"], Visibility::Public)?;
    log.create_group(
        "billing",
        GroupSettings::of_streams(["orders"]).ack_wait(ACK_WAIT),
    )?;
    let mut publisher = log.publisher().stream(&streams[0]).open()?;
    for order in 0..ORDERS {
        let customer = (order % CUSTOMERS).to_string();
        let text = order.to_string();
        publisher.send_record(&NewRecord::new(text.as_bytes()).record_key(customer.as_bytes()))?;
    }
    publisher.close()?;

    let mut workers = Vec::new();
    for manner in ["steady", "stalling", "steady"] {
        workers.push(
            Command::new(env::current_exe()?)
                .arg(dir.path())
                .arg(manner)
                .spawn()?,
        );
    }
    wait_for_lag(&log, ORDERS * 3 / 4)?;
    workers[0].kill()?;
    wait_for_lag(&log, ORDERS / 2)?;
    server.stop()?;
    let _server = Sequencer::start(&dir, &settings)?;
    wait_for_lag(&log, 0)?;
    for mut worker in workers {
        worker.kill()?;
        worker.wait()?;
    }

    let mut next_order = HashMap::new();
    let mut count = 0;
    for record in log.reader().stream(&streams[1]).open()? {
        let order: u64 = str::from_utf8(&record?.data)?.parse()?;
        let expected = next_order
            .entry(order % CUSTOMERS)
            .or_insert(order % CUSTOMERS);
        assert_eq!(
            order, *expected,
            "an invoice is missing, doubled or out of order"
        );
        *expected += CUSTOMERS;
        count += 1;
    }
    assert_eq!(count, ORDERS);
    println!("{ORDERS} orders have {count} invoices, in order for each customer");
    Ok(())
}
