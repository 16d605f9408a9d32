//! The requests that a listener serves, their versions, and the header that all of them share.

use std::ops::RangeInclusive;

use embarcadero_protocol::{Error, Result};

use crate::KafkaError;
use crate::wire::{Decoder, Encoder};

/// Defines [`Api`] from rows of the form `Name = key, versions;`.
macro_rules! apis {
    ($($name:ident = $key:literal, $versions:expr;)*) => {
        /// A kind of request. Its discriminant is its key on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i16)]
        pub enum Api {
            $($name = $key,)*
        }

        impl Api {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn versions(self) -> RangeInclusive<i16> {
                match self {
                    $(Self::$name => $versions,)*
                }
            }
        }
    };
}

apis! {
    // librdkafka 2.0 compresses only if version 0 is offered. Its old record formats are refused.
    Produce = 0, 0..=8;
    Fetch = 1, 4..=11;
    ListOffsets = 2, 0..=5;
    Metadata = 3, 0..=8;
    OffsetCommit = 8, 0..=7;
    OffsetFetch = 9, 0..=5;
    FindCoordinator = 10, 0..=2;
    JoinGroup = 11, 0..=5;
    Heartbeat = 12, 0..=3;
    LeaveGroup = 13, 0..=3;
    SyncGroup = 14, 0..=3;
    DescribeGroups = 15, 0..=4;
    ListGroups = 16, 0..=2;
    // librdkafka looks for version 0 before it uses version 1.
    SaslHandshake = 17, 0..=1;
    ApiVersions = 18, 0..=2;
    CreateTopics = 19, 0..=4;
    DeleteTopics = 20, 0..=3;
    DeleteRecords = 21, 0..=1;
    InitProducerId = 22, 0..=1;
    OffsetForLeaderEpoch = 23, 2..=3;
    DescribeConfigs = 32, 0..=3;
    AlterConfigs = 33, 0..=1;
    SaslAuthenticate = 36, 0..=1;
    CreatePartitions = 37, 0..=1;
    DeleteGroups = 42, 0..=1;
    IncrementalAlterConfigs = 44, 0..=0;
    OffsetDelete = 47, 0..=0;
    // This is always refused. If it is not offered, librdkafka tries for ever without an error.
    ConsumerGroupHeartbeat = 68, 0..=1;
}

impl Api {
    pub fn from_key(key: i16) -> Result<Self> {
        let api = Self::ALL.iter().copied().find(|&api| api as i16 == key);
        api.ok_or_else(|| {
            let what = match key {
                24..=28 => "is for transactions",
                _ => "is not among those that ApiVersions lists",
            };
            Error::invalid(format!(
                "the Kafka request with the key {key} {what}, and is not supported"
            ))
        })
    }
}

/// What a response needs of its request's header.
#[derive(Clone, Copy, Debug)]
pub struct RequestHeader {
    pub api: Api,
    pub version: i16,
    correlation_id: i32,
}

/// A request whose header has been read.
pub struct Request<'a> {
    pub header: RequestHeader,
    pub client_id: &'a str,
    pub body: Decoder<'a>,
}

impl<'a> Request<'a> {
    /// `frame` is without its length. An error must close the connection, since no response could
    /// be understood.
    pub fn decode(frame: &'a [u8]) -> Result<Self> {
        let mut body = Decoder::new(frame);
        let api = Api::from_key(body.i16()?)?;
        let version = body.i16()?;
        if !api.versions().contains(&version) && api != Api::ApiVersions {
            return Err(Error::invalid(format!(
                "the Kafka request {api:?} has the version {version}, and only {:?} are supported",
                api.versions()
            )));
        }
        let header = RequestHeader {
            api,
            version,
            correlation_id: body.i32()?,
        };
        let client_id = body.string()?;
        Ok(Self {
            header,
            client_id,
            body,
        })
    }
}

impl RequestHeader {
    /// Appends the frame of the response whose body `write` writes.
    pub(crate) fn respond(self, out: &mut Vec<u8>, write: impl FnOnce(&mut Encoder)) {
        let start = out.len();
        let mut encoder = Encoder(out);
        encoder.i32(0);
        encoder.i32(self.correlation_id);
        write(&mut encoder);
        let len = (out.len() - start - size_of::<i32>()) as u32;
        out[start..][..size_of::<i32>()].copy_from_slice(&len.to_be_bytes());
    }

    /// Answers `ApiVersions`. A client that asks in a later version is answered in version 0, and
    /// then asks again.
    pub fn respond_with_versions(self, out: &mut Vec<u8>) {
        let is_supported = self.api.versions().contains(&self.version);
        self.respond(out, |out| {
            out.error((!is_supported).then_some(KafkaError::UnsupportedVersion));
            out.array(Api::ALL, |out, &api| {
                out.i16(api as i16);
                out.i16(*api.versions().start());
                out.i16(*api.versions().end());
            });
            if is_supported && self.version >= 1 {
                out.throttle_time();
            }
        });
    }
}
