//! The encoding of a frame's fields. Numbers are little-endian, and a string follows its length in
//! two bytes.

use super::{ReadBound, ReadStart};
use crate::{
    Checkpoint, ClientSeq, GlobalSeq, LogTimestamp, Order, SessionId, StreamId, StreamScope,
    StreamSeq, Verdict,
};

/// A value that can be a field of a frame.
pub trait WireField<'a>: Sized {
    /// Appends the value to `out` and returns an empty slice. Only [`TrailingBytes`] appends
    /// nothing and returns its bytes instead, so that the caller can send them without a copy.
    fn put(self, out: &mut Vec<u8>) -> &'a [u8];
    /// Decodes a value from the start of `input`, and advances `input` past it.
    fn take(input: &mut &'a [u8]) -> Option<Self>;
}

/// The remaining bytes of a frame. Only a frame's last field can have this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrailingBytes<'a>(pub &'a [u8]);

impl<'a> WireField<'a> for TrailingBytes<'a> {
    fn put(self, _: &mut Vec<u8>) -> &'a [u8] {
        self.0
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some(Self(std::mem::take(input)))
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl<'a> WireField<'a> for $number {
            #[inline]
            fn put(self, out: &mut Vec<u8>) -> &'a [u8] {
                out.extend_from_slice(&self.to_le_bytes());
                &[]
            }

            #[inline]
            fn take(input: &mut &'a [u8]) -> Option<Self> {
                let (bytes, rest) = input.split_first_chunk()?;
                *input = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, u128);

/// Encodes each type as another field type, given the conversions in both directions.
macro_rules! converted {
    ($($type:ty as $inner:ty: $to:expr, $from:expr;)*) => {$(
        impl<'a> WireField<'a> for $type {
            #[inline]
            fn put(self, out: &mut Vec<u8>) -> &'a [u8] {
                let to: fn(Self) -> $inner = $to;
                to(self).put(out)
            }

            #[inline]
            fn take(input: &mut &'a [u8]) -> Option<Self> {
                <$inner>::take(input).and_then($from)
            }
        }
    )*};
}

converted! {
    bool as u8: u8::from, |byte| (byte <= 1).then_some(byte == 1);
    Order as u8: u8::from, |level| Order::try_from(level).ok();
    ClientSeq as u64: |value| value.0, |number| Some(ClientSeq(number));
    GlobalSeq as u64: |value| value.0, |number| Some(GlobalSeq(number));
    StreamSeq as u64: |value| value.0, |number| Some(StreamSeq(number));
    SessionId as u64: |value| value.0, |number| Some(SessionId(number));
    StreamId as u32: |value| value.0, |number| Some(StreamId(number));
    StreamScope as u32: encode_scope, |number| Some(decode_scope(number));
    LogTimestamp as u64: |value| value.0, |number| Some(LogTimestamp(number));
    Verdict as (u8, u64): Verdict::encode, |(code, number)| Verdict::decode(code, number);
    ReadStart as (u8, u64): ReadStart::encode, ReadStart::decode;
    ReadBound as (u8, u64): ReadBound::encode, ReadBound::decode;
    Option<Checkpoint> as (bool, u128):
        |checkpoint| (checkpoint.is_some(), checkpoint.map_or(0, u128::from_le_bytes)),
        |(is_some, bytes)| Some(is_some.then(|| bytes.to_le_bytes()));
}

/// The stream ids that stand for [`StreamScope::All`] and [`StreamScope::Several`].
const ALL_STREAMS: u32 = u32::MAX;
const SEVERAL_STREAMS: u32 = u32::MAX - 1;

fn encode_scope(scope: StreamScope) -> u32 {
    match scope {
        StreamScope::Stream(stream) => stream.0,
        StreamScope::All => ALL_STREAMS,
        StreamScope::Several(_) => SEVERAL_STREAMS,
    }
}

fn decode_scope(number: u32) -> StreamScope {
    match number {
        ALL_STREAMS => StreamScope::All,
        SEVERAL_STREAMS => StreamScope::Several(0),
        id => StreamScope::Stream(StreamId(id)),
    }
}

impl<'a, A: WireField<'a>, B: WireField<'a>> WireField<'a> for (A, B) {
    #[inline]
    fn put(self, out: &mut Vec<u8>) -> &'a [u8] {
        self.0.put(out);
        self.1.put(out)
    }

    #[inline]
    fn take(input: &mut &'a [u8]) -> Option<Self> {
        A::take(input).zip(B::take(input))
    }
}

impl<'a> WireField<'a> for &'a [u8] {
    fn put(self, out: &mut Vec<u8>) -> &'a [u8] {
        u16::try_from(self.len())
            .expect("the lengths of names, tokens and keys are checked before they are sent")
            .put(out);
        // An empty slice may point to no page, and the C library's masked copy is slow for such a
        // pointer.
        if !self.is_empty() {
            out.extend_from_slice(self);
        }
        &[]
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let len = usize::from(u16::take(input)?);
        input.split_off(..len)
    }
}

impl<'a> WireField<'a> for &'a str {
    fn put(self, out: &mut Vec<u8>) -> &'a [u8] {
        self.as_bytes().put(out)
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        str::from_utf8(<&[u8]>::take(input)?).ok()
    }
}
