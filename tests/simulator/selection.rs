//! The streams of a simulated reader of several, which change while the reader runs.

use std::collections::BTreeMap;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use embarcadero::{Reader, ReaderBuilder, Result, Stream};
use fastrand::Rng;

use crate::oracle::LogOracle;

/// Each prefix matches some of the operator's names, which may not exist yet.
const PREFIXES: [&str; 4] = ["", "p", "ra", "open"];

/// Which records of one listed stream the reader must return.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Listing {
    /// All that come after this entry.
    After(u64),
    /// The broker may not have the change yet. The reader must miss none after its first.
    Requested,
    /// The stream was removed and requested again. Records from before the removal may still be on
    /// their way, so the first record proves nothing.
    RequestedAgain,
    Removed,
}

#[derive(Debug)]
pub struct ExpectedSelection {
    listed: BTreeMap<String, Listing>,
    prefix: Option<&'static str>,
}

impl ExpectedSelection {
    /// Gives `builder` a random list and, sometimes, a prefix.
    pub fn choose(
        builder: ReaderBuilder,
        streams: &[Stream],
        random: &mut Rng,
    ) -> (ReaderBuilder, Self) {
        let chosen: Vec<_> = streams.iter().filter(|_| random.bool()).collect();
        let listed = chosen
            .iter()
            .map(|stream| (stream.name.clone(), Listing::After(0)))
            .collect();
        let prefix = random.choice(PREFIXES).filter(|_| random.u8(..3) == 0);
        let mut builder = builder.streams(chosen);
        if let Some(prefix) = prefix {
            builder = builder.prefix(prefix);
        }
        (builder, Self { listed, prefix })
    }

    /// Adds `stream` to the reader, or removes it if the reader has it.
    pub fn toggle(
        &mut self,
        reader: &mut Reader,
        stream: &Stream,
        is_remote: bool,
        oracle: &LogOracle,
    ) -> Result<()> {
        let listing = match self.listed.get(&stream.name) {
            Some(listing) if *listing != Listing::Removed => {
                reader.remove_stream(stream)?;
                Listing::Removed
            }
            earlier if is_remote => {
                // The simulation's one thread cannot wait for the broker's answer.
                let adding = pin!(reader.add_stream_async(stream));
                if let Poll::Ready(result) = adding.poll(&mut Context::from_waker(Waker::noop())) {
                    result?;
                }
                if earlier.is_some() {
                    Listing::RequestedAgain
                } else {
                    Listing::Requested
                }
            }
            _ => {
                reader.add_stream(stream)?;
                Listing::After(oracle.end())
            }
        };
        self.listed.insert(stream.name.clone(), listing);
        Ok(())
    }

    /// Checks that the reader may return a batch of `stream`.
    pub fn observe(&mut self, stream: &str, entry: u64) {
        let listing = self.listed.get(stream).copied();
        assert!(
            self.matches_prefix(stream) || listing.is_some_and(|it| it != Listing::Removed),
            "a reader of {self:?} has returned entry {entry} of {stream}"
        );
        if listing == Some(Listing::Requested) {
            self.listed.insert(stream.into(), Listing::After(entry));
        }
    }

    /// True if the reader must return this entry of `stream`, provided that its actor may read it.
    pub fn requires(&self, stream: &str, entry: u64) -> bool {
        self.matches_prefix(stream)
            || matches!(self.listed.get(stream), Some(&Listing::After(after)) if entry > after)
    }

    fn matches_prefix(&self, stream: &str) -> bool {
        self.prefix.is_some_and(|prefix| stream.starts_with(prefix))
    }
}
