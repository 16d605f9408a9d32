//! The types of Kafka's protocol. In a request's *flexible* versions, lengths are varints, and each
//! structure ends with tagged fields. The listener skips those fields, and sends none.

use std::collections::HashSet;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};

use crate::topics::TopicId;
use crate::{KafkaError, KafkaFailure};

/// The most elements in all arrays of one request together. A decoded element can be fifty times
/// the size of its encoding, so the limit on a request's bytes does not bound memory enough.
const MAX_ELEMENTS: usize = 1 << 15;
const MAX_ERROR_MESSAGE_BYTES: usize = 512;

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
    is_flexible: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            len: bytes.len(),
            elements_left: MAX_ELEMENTS,
            is_flexible: false,
        }
    }

    /// Ends a flexible request's header, whose own fields are in the older encoding.
    pub(crate) fn begin_flexible_body(&mut self) -> Result<()> {
        self.is_flexible = true;
        self.skip_tagged_fields()
    }

    fn skip_tagged_fields(&mut self) -> Result<()> {
        if self.is_flexible {
            for _ in 0..self.varint()? {
                let _tag = self.varint()?;
                let len = self.varint()?;
                self.take(len)?;
            }
        }
        Ok(())
    }

    fn varint(&mut self) -> Result<usize> {
        let mut number = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.fixed()?;
            number |= usize::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed("a varint has over 5 bytes"))
    }

    /// The length of an array or of bytes, or `None` for null.
    fn nullable_len(&mut self) -> Result<Option<usize>> {
        if self.is_flexible {
            return Ok(self.varint()?.checked_sub(1));
        }
        Ok(self.i32()?.try_into().ok())
    }

    pub(crate) fn topic_id(&mut self) -> Result<TopicId> {
        self.fixed()
            .map(|bytes| TopicId(u128::from_be_bytes(bytes)))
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
        let len = if self.is_flexible {
            self.nullable_len()?
        } else {
            self.i16()?.try_into().ok()
        };
        let Some(len) = len else {
            return Ok(None);
        };
        if i16::try_from(len).is_err() {
            return Err(malformed("a string has over 32,767 bytes"));
        }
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
        let len = self.nullable_len()?.unwrap_or(0);
        self.take(len)
    }

    /// An array of structures.
    pub(crate) fn nullable_array<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        self.nullable_values(|request| {
            let element = element(request)?;
            request.skip_tagged_fields()?;
            Ok(element)
        })
    }

    pub(crate) fn numbers(&mut self) -> Result<Vec<i32>> {
        Ok(self.nullable_values(Self::i32)?.unwrap_or_default())
    }

    /// An array whose elements have no tagged fields.
    fn nullable_values<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(count) = self.nullable_len()? else {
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
        Ok(self.nullable_values(Self::string)?.map(without_repeats))
    }

    pub(crate) fn names(&mut self) -> Result<Vec<&'a str>> {
        Ok(self.nullable_names()?.unwrap_or_default())
    }

    /// An array of topics, each with an array of partitions. `value` reads what follows the number
    /// of a partition.
    pub(crate) fn partitions<T>(
        &mut self,
        mut value: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<PartitionItem<T>>> {
        let mut items = Vec::new();
        self.array(|request| {
            let topic = Arc::<str>::from(request.string()?);
            request.array(|request| {
                items.push(PartitionItem {
                    topic: topic.clone(),
                    partition: request.i32()?,
                    value: value(request)?,
                });
                Ok(())
            })?;
            Ok(())
        })?;
        Ok(items)
    }

    /// An array of topics, each with only the numbers of its partitions.
    pub(crate) fn nullable_partition_numbers(&mut self) -> Result<Option<Vec<PartitionItem<()>>>> {
        let mut items = Vec::new();
        let topics = self.nullable_array(|request| {
            let topic = Arc::<str>::from(request.string()?);
            items.extend(
                request
                    .numbers()?
                    .into_iter()
                    .map(|partition| PartitionItem {
                        topic: topic.clone(),
                        partition,
                        value: (),
                    }),
            );
            Ok(())
        })?;
        Ok(topics.map(|_| items))
    }
}

pub(crate) fn without_repeats(mut names: Vec<&str>) -> Vec<&str> {
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(*name));
    names
}

/// Keeps only the first item for each partition that a topic can have.
pub(crate) fn remove_repeats<T>(items: &mut Vec<PartitionItem<T>>) {
    let mut seen = HashSet::new();
    items.retain(|item| item.stream_name().is_none_or(|name| seen.insert(name)));
}

/// Appends the fields of one response to a buffer.
pub(crate) struct Encoder<'a> {
    pub buffer: &'a mut Vec<u8>,
    pub is_flexible: bool,
}

impl Encoder<'_> {
    pub fn end_structure(&mut self) {
        if self.is_flexible {
            self.varint(0);
        }
    }

    fn varint(&mut self, mut number: usize) {
        while number >= 0x80 {
            self.buffer.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.buffer.push(number as u8);
    }

    pub fn topic_id(&mut self, id: TopicId) {
        self.buffer.extend(id.0.to_be_bytes());
    }

    pub fn bool(&mut self, value: bool) {
        self.buffer.push(value.into());
    }

    pub fn i8(&mut self, value: i8) {
        self.buffer.extend(value.to_be_bytes());
    }

    pub fn i16(&mut self, value: i16) {
        self.buffer.extend(value.to_be_bytes());
    }

    pub fn i32(&mut self, value: i32) {
        self.buffer.extend(value.to_be_bytes());
    }

    pub fn i64(&mut self, value: i64) {
        self.buffer.extend(value.to_be_bytes());
    }

    /// Only a response to `Produce` asks its client to wait.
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
        if self.is_flexible {
            self.len(text.len());
        } else {
            self.i16(
                text.len()
                    .try_into()
                    .expect("a string has come from a request, or is short"),
            );
        }
        self.buffer.extend_from_slice(text.as_bytes());
    }

    pub fn nullable_string(&mut self, text: Option<&str>) {
        match text {
            Some(text) => self.string(text),
            None if self.is_flexible => self.varint(0),
            None => self.i16(-1),
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.len(bytes.len());
        self.buffer.extend_from_slice(bytes);
    }

    /// The length of an array or of bytes.
    pub fn len(&mut self, len: usize) {
        if self.is_flexible {
            self.varint(len + 1);
        } else {
            self.i32(len.try_into().expect("a response is smaller than 2 GiB"));
        }
    }

    pub fn error(&mut self, error: Option<KafkaError>) {
        self.i16(error.map_or(0, |error| error as i16));
    }

    /// An error code and its message.
    pub fn failure(&mut self, failure: Option<&KafkaFailure>) {
        self.error(failure.map(|failure| failure.code));
        self.nullable_string(failure.map(|KafkaFailure { message, .. }| {
            &message[..message.floor_char_boundary(MAX_ERROR_MESSAGE_BYTES)]
        }));
    }

    /// An array of structures.
    pub fn array<T>(&mut self, elements: &[T], mut write: impl FnMut(&mut Self, &T)) {
        self.len(elements.len());
        for element in elements {
            write(self, element);
            self.end_structure();
        }
    }

    pub fn numbers(&mut self, numbers: &[i32]) {
        self.len(numbers.len());
        for &number in numbers {
            self.i32(number);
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
