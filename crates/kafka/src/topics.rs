//! Which stream a topic's partition is. Partition 0 of `T` is the stream `T`, and partition p is
//! `T/p`. A topic has the partitions from 0 up to the first whose stream does not exist.

use embarcadero_protocol::StreamId;

use crate::KafkaError;

const MAX_TOPIC_NAME: usize = 249;
/// With the longest topic name, the name of every partition's stream still fits.
pub const MAX_PARTITIONS: u32 = 10_000;

/// Tells a topic from every other, and from an earlier one of its name. Some clients keep their
/// state by this id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TopicId(pub u128);

impl TopicId {
    pub const NONE: Self = Self(0);

    /// `first` is the stream of partition 0.
    pub fn new(log_id: u128, first: StreamId) -> Self {
        Self((log_id | 1) << u32::BITS | u128::from(first.0))
    }
}

/// Fails unless Kafka allows the name.
pub(crate) fn check_topic_name(topic: &str) -> Result<(), crate::KafkaFailure> {
    if is_topic_name(topic) {
        return Ok(());
    }
    Err(KafkaError::InvalidTopic.because(format!(
        "a topic's name has 1 to {MAX_TOPIC_NAME} ASCII letters, digits, '.', '_' and '-'"
    )))
}

fn is_topic_name(topic: &str) -> bool {
    (1..=MAX_TOPIC_NAME).contains(&topic.len())
        && !matches!(topic, "." | "..")
        && topic
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Returns `None` if no topic can have this partition.
pub(crate) fn stream_name(topic: &str, partition: i32) -> Option<String> {
    match u32::try_from(partition) {
        _ if !is_topic_name(topic) => None,
        Ok(0) => Some(topic.into()),
        Ok(1..MAX_PARTITIONS) => Some(format!("{topic}/{partition}")),
        _ => None,
    }
}

/// The topic and the partition that a stream is, if it is one.
pub fn partition_of(stream: &str) -> Option<(&str, i32)> {
    let (topic, partition) = match stream.split_once('/') {
        Some((topic, number)) => (topic, number.parse().ok()?),
        None => (stream, 0),
    };
    (stream_name(topic, partition)? == stream).then_some((topic, partition))
}

/// The topic whose later partitions a tenant's prefix would cover, though not its partition 0. Such
/// a topic has only partition 0, since the other streams are the tenant's.
pub fn topic_split_by(prefix: &str) -> Option<&str> {
    let (topic, number) = prefix.split_once('/')?;
    (is_topic_name(topic) && number.bytes().all(|byte| byte.is_ascii_digit())).then_some(topic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_one_stream_and_each_stream_at_most_one_partition() {
        assert_eq!(partition_of("a.b"), Some(("a.b", 0)));
        assert_eq!(partition_of("a/12"), Some(("a", 12)));
        for stream in [
            "a/0", "a/01", "a/+1", "a/-1", "a/10000", "a/b", "a/1/2", "a b", "..", "/1",
        ] {
            assert_eq!(partition_of(stream), None, "{stream}");
        }
        let longest = stream_name(&"a".repeat(MAX_TOPIC_NAME), 9999).unwrap();
        assert!(longest.len() <= StreamId::MAX_NAME);
    }
}
