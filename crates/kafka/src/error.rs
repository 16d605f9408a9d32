//! Kafka's error codes, and the ones that stand for the log's errors.

use embarcadero_protocol::{Error, ErrorCode};
use serde::{Deserialize, Serialize};

/// The error codes that a listener gives, under the names in Kafka's specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(i16)]
pub enum KafkaError {
    UnknownServerError = -1,
    OffsetOutOfRange = 1,
    CorruptMessage = 2,
    UnknownTopicOrPartition = 3,
    LeaderNotAvailable = 5,
    NotLeaderOrFollower = 6,
    RequestTimedOut = 7,
    MessageTooLarge = 10,
    OffsetMetadataTooLarge = 12,
    CoordinatorLoadInProgress = 14,
    CoordinatorNotAvailable = 15,
    InvalidTopic = 17,
    InvalidRequiredAcks = 21,
    IllegalGeneration = 22,
    InconsistentGroupProtocol = 23,
    InvalidGroupId = 24,
    UnknownMemberId = 25,
    InvalidSessionTimeout = 26,
    RebalanceInProgress = 27,
    InvalidCommitOffsetSize = 28,
    TopicAuthorizationFailed = 29,
    InvalidTimestamp = 32,
    UnsupportedSaslMechanism = 33,
    IllegalSaslState = 34,
    UnsupportedVersion = 35,
    TopicAlreadyExists = 36,
    InvalidPartitions = 37,
    InvalidReplicationFactor = 38,
    InvalidReplicaAssignment = 39,
    InvalidConfig = 40,
    InvalidRequest = 42,
    UnsupportedForMessageFormat = 43,
    PolicyViolation = 44,
    OutOfOrderSequenceNumber = 45,
    InvalidProducerEpoch = 47,
    TransactionalIdAuthorizationFailed = 53,
    KafkaStorageError = 56,
    SaslAuthenticationFailed = 58,
    UnknownProducerId = 59,
    NonEmptyGroup = 68,
    GroupIdNotFound = 69,
    FetchSessionIdNotFound = 70,
    UnsupportedCompressionType = 76,
    MemberIdRequired = 79,
    GroupMaxSizeReached = 81,
    FencedInstanceId = 82,
    GroupSubscribedToTopic = 86,
    InvalidRecord = 87,
    UnknownTopicId = 100,
}

impl KafkaError {
    pub fn because(self, message: impl Into<String>) -> KafkaFailure {
        KafkaFailure {
            code: self,
            message: message.into(),
        }
    }

    /// The code for a partition that cannot be read or written. Clients take most other codes for a
    /// bug, and retry after `KafkaStorageError`.
    pub fn for_partition(error: &Error) -> Self {
        match error.code() {
            ErrorCode::UnknownStream => Self::UnknownTopicOrPartition,
            ErrorCode::NotAMember | ErrorCode::Unauthenticated => Self::TopicAuthorizationFailed,
            ErrorCode::Trimmed | ErrorCode::Lagged => Self::OffsetOutOfRange,
            ErrorCode::Corrupt | ErrorCode::Damaged => Self::CorruptMessage,
            ErrorCode::NoServer | ErrorCode::Rewound => Self::NotLeaderOrFollower,
            _ => Self::KafkaStorageError,
        }
    }
}

/// An error code with its explanation, for the responses that have room for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KafkaFailure {
    pub code: KafkaError,
    pub message: String,
}

/// For the error of an administrative call.
impl From<Error> for KafkaFailure {
    fn from(error: Error) -> Self {
        let code = match error.code() {
            ErrorCode::UnknownStream => KafkaError::UnknownTopicOrPartition,
            ErrorCode::NotAMember | ErrorCode::Unauthenticated => {
                KafkaError::TopicAuthorizationFailed
            }
            ErrorCode::NoServer | ErrorCode::OutcomeUnknown => KafkaError::RequestTimedOut,
            ErrorCode::TableFull | ErrorCode::TooLarge => KafkaError::PolicyViolation,
            ErrorCode::Invalid => KafkaError::InvalidRequest,
            _ => KafkaError::UnknownServerError,
        };
        match error.help() {
            Some(help) => code.because(format!("{}; {help}", error.message())),
            None => code.because(error.message()),
        }
    }
}
