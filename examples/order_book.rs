//! An order book, replicated as a state machine. Four traders race, and replicas that have never
//! met end in the same state: two that follow the log, and one that starts when it is all over.
//!
//! The first replica saves snapshots of its book in a second stream, and trims the orders that they
//! cover. Every replica starts from the latest snapshot.
//!
//! The traders build their orders in shared memory, and the replicas read them without a copy of
//! their own.

use std::collections::{BTreeMap, VecDeque};
use std::thread;

use embarcadero::{
    ErrorCode, Item, Log, NewRecord, Result, Sequencer, Settings, Stream, StreamSettings,
    Visibility,
};
use serde::{Deserialize, Serialize};

const TRADERS: u8 = 4;
const ORDERS_EACH: u64 = 20_000;
const ORDERS_PER_SNAPSHOT: u64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    trader: u8,
    is_buy: bool,
    price: u8,
    quantity: u8,
}

impl Order {
    fn encode(self) -> [u8; 4] {
        [self.trader, self.is_buy.into(), self.price, self.quantity]
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let &[trader, side, price, quantity] = bytes else {
            return None;
        };
        Some(Self {
            trader,
            is_buy: side == 1,
            price,
            quantity,
        })
    }
}

/// It matches by price and then by time, so its state depends on the order of every record.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Book {
    /// The `stream_seq` of the last order that has been applied.
    last_order: u64,
    bids: BTreeMap<u8, VecDeque<Order>>,
    asks: BTreeMap<u8, VecDeque<Order>>,
    /// What each trader has received, less what it has paid.
    cash: BTreeMap<u8, i64>,
    trades: u64,
}

impl Book {
    fn apply(&mut self, mut order: Order) {
        while order.quantity > 0 {
            let best = if order.is_buy {
                self.asks
                    .first_entry()
                    .filter(|level| *level.key() <= order.price)
            } else {
                self.bids
                    .last_entry()
                    .filter(|level| *level.key() >= order.price)
            };
            let Some(mut level) = best else {
                let side = if order.is_buy {
                    &mut self.bids
                } else {
                    &mut self.asks
                };
                return side.entry(order.price).or_default().push_back(order);
            };
            let resting = &mut level.get_mut()[0];
            let quantity = order.quantity.min(resting.quantity);
            let paid =
                i64::from(quantity) * i64::from(resting.price) * if order.is_buy { 1 } else { -1 };
            *self.cash.entry(order.trader).or_default() -= paid;
            *self.cash.entry(resting.trader).or_default() += paid;
            (order.quantity, resting.quantity, self.trades) = (
                order.quantity - quantity,
                resting.quantity - quantity,
                self.trades + 1,
            );
            level
                .get_mut()
                .pop_front_if(|resting| resting.quantity == 0);
            if level.get().is_empty() {
                level.remove();
            }
        }
    }
}

fn trade(log: &Log, symbol: &Stream, trader: u8) -> Result<()> {
    let mut publisher = log
        .publisher()
        .client(format!("trader-{trader}"))
        .stream(symbol)
        .open()?;
    let mut random = fastrand::Rng::with_seed(trader.into());
    for _ in 0..ORDERS_EACH {
        let order = Order {
            trader,
            is_buy: random.bool(),
            price: random.u8(95..=105),
            quantity: random.u8(1..=50),
        };
        let mut claim = publisher.claim(4)?;
        claim.bytes().copy_from_slice(&order.encode());
        claim.commit();
    }
    publisher.close().map(drop)
}

struct Replica<'a> {
    log: &'a Log,
    symbol: &'a Stream,
    snapshots: &'a Stream,
    saves_snapshots: bool,
}

impl Replica<'_> {
    fn run(&self) -> Result<Book> {
        loop {
            match self.apply_orders(self.load_snapshot()?) {
                // A trim has overtaken this replica, so there is a newer snapshot.
                Err(error) if error.code() == ErrorCode::Trimmed => {}
                result => return result,
            }
        }
    }

    fn apply_orders(&self, mut book: Book) -> Result<Book> {
        let orders = self.log.reader().stream(self.symbol);
        let mut orders = orders.from(book.last_order + 1).follow().open()?;
        while book.last_order < u64::from(TRADERS) * ORDERS_EACH
            && let Some(Item::Batch(batch)) = orders.next_item()?
        {
            for (bytes, number) in batch.records().zip(batch.stream_seq.0..) {
                if let Some(order) = Order::decode(bytes) {
                    book.apply(order);
                }
                book.last_order = number;
                if self.saves_snapshots && number.is_multiple_of(ORDERS_PER_SNAPSHOT) {
                    self.save_snapshot_and_trim(&book)?;
                }
            }
        }
        Ok(book)
    }

    fn load_snapshot(&self) -> Result<Book> {
        let mut latest = self.log.reader().stream(self.snapshots).last(1).open()?;
        let Some(snapshot) = latest.next().transpose()? else {
            return Ok(Book::default());
        };
        Ok(postcard::from_bytes(&snapshot.data).expect("the record is not a snapshot"))
    }

    /// The snapshot is durable before the trim begins, so no crash can lose both.
    fn save_snapshot_and_trim(&self, book: &Book) -> Result<()> {
        let bytes = postcard::to_allocvec(book).expect("a book can be encoded");
        let name = &self.symbol.name;
        let mut publisher = self.log.publisher().stream(self.snapshots).open()?;
        publisher.send_record(&NewRecord::new(&bytes).record_key(name.as_bytes()))?;
        publisher.close()?;
        self.log.trim_stream(name, book.last_order + 1)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let server = Sequencer::start(&dir, &Settings::default().with("region.size", "16MiB")?)?;
    let log = &server.log();
    let symbol = &log.create_stream("ACME", Visibility::Public)?;
    // All snapshots have one record key, so compaction keeps only the latest.
    log.create_stream("ACME/snapshots", Visibility::Public)?;
    let snapshots = &log.configure_stream("ACME/snapshots", StreamSettings::default().compact())?;
    let replica = |saves_snapshots| Replica {
        log,
        symbol,
        snapshots,
        saves_snapshots,
    };

    let [first, second] = thread::scope(|scope| {
        for trader in 0..TRADERS {
            scope.spawn(move || trade(log, symbol, trader).expect("the trader has failed"));
        }
        let replicas = [replica(true), replica(false)].map(|it| scope.spawn(move || it.run()));
        replicas.map(|replica| replica.join().expect("the replica has panicked"))
    });
    let (book, late) = (first?, replica(false).run()?);
    assert!(book == second? && book == late, "the replicas differ");
    println!(
        "three replicas agree on {} trades, and on each trader's cash: {:?}",
        book.trades, book.cash
    );
    let oldest = log.reader().stream(symbol).open()?.next();
    let oldest = oldest.ok_or("no order is left")??;
    println!(
        "the log keeps only the orders from {} on",
        oldest.stream_seq
    );
    Ok(())
}
