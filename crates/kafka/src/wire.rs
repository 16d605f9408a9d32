//! The types of Kafka's protocol, in the encoding that came before its "flexible" versions.

use std::collections::HashSet;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};

use crate::{KafkaError, KafkaFailure};

/// The most elements in all arrays of one request together. A decoded element can be fifty times
/// the size of its encoding, so the limit on a request's bytes does not bound memory enough.
const MAX_ELEMENTS: usize = 1 << 15;
const MAX_MESSAGE_BYTES: usize = 512;

pub(crate) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("malformed Kafka request: {why}"))
}

/// What a request or a response has for one partition.
#[derive(Clone, Debug)]
pub struct PartitionItem<T> {
    pub topic: Arc<str>,
    pub partition: i32,
    pub value: T,
}

impl<T> PartitionItem<T> {
    /// An item for the same partition.
    pub fn with<U>(&self, value: U) -> PartitionItem<U> {
        PartitionItem {
            topic: self.topic.clone(),
            partition: self.partition,
            value,
        }
    }

    /// The name of the partition's stream, unless no topic can have this partition.
    pub fn stream_name(&self) -> Option<String> {
        crate::topics::stream_name(&self.topic, self.partition)
    }
}

/// Reads the fields of one request.
pub struct Decoder<'a> {
    rest: &'a [u8],
    len: usize,
    elements_left: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            len: bytes.len(),
            elements_left: MAX_ELEMENTS,
        }
    }

    /// The number of bytes that have been read.
    pub(crate) fn position(&self) -> usize {
        self.len - self.rest.len()
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| malformed("it ends in the middle of a field"))
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("the slice has N bytes"))
    }

    pub(crate) fn bool(&mut self) -> Result<bool> {
        Ok(self.i8()? != 0)
    }

    pub(crate) fn i8(&mut self) -> Result<i8> {
        self.fixed().map(i8::from_be_bytes)
    }

    pub(crate) fn i16(&mut self) -> Result<i16> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub(crate) fn i32(&mut self) -> Result<i32> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub(crate) fn i64(&mut self) -> Result<i64> {
        self.fixed().map(i64::from_be_bytes)
    }

    pub(crate) fn nullable_string(&mut self) -> Result<Option<&'a str>> {
        let Ok(len) = usize::try_from(self.i16()?) else {
            return Ok(None);
        };
        let text = str::from_utf8(self.take(len)?);
        text.map(Some)
            .map_err(|_| malformed("a string is not UTF-8"))
    }

    /// A null string counts as empty.
    pub(crate) fn string(&mut self) -> Result<&'a str> {
        Ok(self.nullable_string()?.unwrap_or_default())
    }

    /// Null bytes count as empty.
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = usize::try_from(self.i32()?).unwrap_or(0);
        self.take(len)
    }

    pub(crate) fn nullable_array<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let Ok(count) = usize::try_from(self.i32()?) else {
            return Ok(None);
        };
        self.elements_left = self.elements_left.checked_sub(count).ok_or_else(|| {
            malformed(format_args!("its arrays have over {MAX_ELEMENTS} elements"))
        })?;
        let mut elements = Vec::new();
        for _ in 0..count {
            elements.push(element(self)?);
        }
        Ok(Some(elements))
    }

    /// A null array counts as empty.
    pub(crate) fn array<T>(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.nullable_array(element)?.unwrap_or_default())
    }

    /// An array of strings, without repeats. Each repeat could add much to the response.
    pub(crate) fn nullable_names(&mut self) -> Result<Option<Vec<&'a str>>> {
        let mut names = self.nullable_array(Self::string)?;
        if let Some(names) = &mut names {
            let mut seen = HashSet::new();
            names.retain(|name| seen.insert(*name));
        }
        Ok(names)
    }

    pub(crate) fn names(&mut self) -> Result<Vec<&'a str>> {
        Ok(self.nullable_names()?.unwrap_or_default())
    }

    /// An array of topics, each with an array of partitions. `value` reads what follows the number
    /// of a partition.
    pub(crate) fn nullable_partitions<T>(
        &mut self,
        mut value: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<Vec<PartitionItem<T>>>> {
        let mut items = Vec::new();
        let topics = self.nullable_array(|request| {
            let topic = Arc::<str>::from(request.string()?);
            request.array(|request| {
                let partition = request.i32()?;
                let value = value(request)?;
                items.push(PartitionItem {
                    topic: topic.clone(),
                    partition,
                    value,
                });
                Ok(())
            })?;
            Ok(())
        })?;
        Ok(topics.map(|_| items))
    }

    pub(crate) fn partitions<T>(
        &mut self,
        value: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<PartitionItem<T>>> {
        Ok(self.nullable_partitions(value)?.unwrap_or_default())
    }
}

/// Keeps only the first item for each partition that a topic can have.
pub(crate) fn remove_repeats<T>(items: &mut Vec<PartitionItem<T>>) {
    let mut seen = HashSet::new();
    items.retain(|item| item.stream_name().is_none_or(|name| seen.insert(name)));
}

/// Appends the fields of one response to a buffer.
pub(crate) struct Encoder<'a>(pub &'a mut Vec<u8>);

impl Encoder<'_> {
    pub fn bool(&mut self, value: bool) {
        self.0.push(value.into());
    }

    pub fn i8(&mut self, value: i8) {
        self.0.extend(value.to_be_bytes());
    }

    pub fn i16(&mut self, value: i16) {
        self.0.extend(value.to_be_bytes());
    }

    pub fn i32(&mut self, value: i32) {
        self.0.extend(value.to_be_bytes());
    }

    pub fn i64(&mut self, value: i64) {
        self.0.extend(value.to_be_bytes());
    }

    /// A rate limit delays the response itself, so no client is asked to wait.
    pub fn throttle_time(&mut self) {
        self.i32(0);
    }

    /// The log has no epochs of leaders, because no failover takes a durable record back.
    pub fn no_leader_epoch(&mut self) {
        self.i32(-1);
    }

    pub fn no_authorized_operations(&mut self) {
        self.i32(i32::MIN);
    }

    pub fn string(&mut self, text: &str) {
        self.i16(
            text.len()
                .try_into()
                .expect("a string has come from a request, or is short"),
        );
        self.0.extend_from_slice(text.as_bytes());
    }

    pub fn nullable_string(&mut self, text: Option<&str>) {
        match text {
            Some(text) => self.string(text),
            None => self.i16(-1),
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.len(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    /// The length of an array or of bytes.
    pub fn len(&mut self, len: usize) {
        self.i32(len.try_into().expect("a response is smaller than 2 GiB"));
    }

    pub fn error(&mut self, error: Option<KafkaError>) {
        self.i16(error.map_or(0, |error| error as i16));
    }

    /// An error code and its message.
    pub fn failure(&mut self, failure: Option<&KafkaFailure>) {
        self.error(failure.map(|failure| failure.code));
        self.nullable_string(failure.map(|KafkaFailure { message, .. }| {
            &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
        }));
    }

    pub fn array<T>(&mut self, elements: &[T], mut write: impl FnMut(&mut Self, &T)) {
        self.len(elements.len());
        for element in elements {
            write(self, element);
        }
    }

    /// An array of topics, each with an array of the items that `write` writes whole.
    pub fn topics<T>(
        &mut self,
        items: &[PartitionItem<T>],
        mut write: impl FnMut(&mut Self, &PartitionItem<T>),
    ) {
        let topics: Vec<_> = items.chunk_by(|a, b| a.topic == b.topic).collect();
        self.array(&topics, |out, items| {
            out.string(&items[0].topic);
            out.array(items, &mut write);
        });
    }

    /// Like [`topics`](Self::topics), where each item begins with the number of its partition.
    pub fn partitions<T>(
        &mut self,
        items: &[PartitionItem<T>],
        mut write: impl FnMut(&mut Self, &T),
    ) {
        self.topics(items, |out, item| {
            out.i32(item.partition);
            write(out, &item.value);
        });
    }
}
