//! An order book, replicated as a state machine. Four traders race, and replicas that have never met
//! end in the same state: two that follow the log, and one that starts when it is all over.
//!
//! The traders build their orders in shared memory, and the replicas read them without a copy of their own.

use std::collections::{BTreeMap, VecDeque};
use std::thread;

use embarcadero::{Item, Log, Reader, Result, Sequencer, Settings, Stream, Visibility};

const TRADERS: u8 = 4;
const ORDERS_EACH: u64 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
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
#[derive(Debug, Default, PartialEq)]
struct Book {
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

fn replicate(mut reader: Reader) -> Result<Book> {
    let (mut book, mut applied) = (Book::default(), 0);
    while applied < u64::from(TRADERS) * ORDERS_EACH
        && let Some(Item::Batch(batch)) = reader.next_item()?
    {
        applied += batch.records().count() as u64;
        batch
            .records()
            .filter_map(Order::decode)
            .for_each(|order| book.apply(order));
    }
    Ok(book)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let server = Sequencer::start(&dir, &Settings::default().with("region.size", "16MiB")?)?;
    let log = &server.log();
    let symbol = &log.create_stream("ACME", Visibility::Public)?;
    let follow = || log.reader().stream(symbol).follow().open();
    let readers = [follow()?, follow()?];

    let [first, second] = thread::scope(|scope| {
        for trader in 0..TRADERS {
            scope.spawn(move || trade(log, symbol, trader).expect("the trader has failed"));
        }
        let replicas = readers.map(|reader| scope.spawn(|| replicate(reader)));
        replicas.map(|replica| replica.join().expect("the replica has panicked"))
    });
    let (book, late) = (first?, replicate(follow()?)?);
    assert!(book == second? && book == late, "the replicas differ");
    println!(
        "three replicas agree on {} trades, and on each trader's cash: {:?}",
        book.trades, book.cash
    );
    Ok(())
}
