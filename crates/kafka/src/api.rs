//! The requests that a listener serves, their versions, and the header that all of them share.

use std::ops::RangeInclusive;

use embarcadero_protocol::{Error, Result};

use crate::KafkaError;
use crate::wire::{Decoder, Encoder};

/// Defines [`Api`] from rows of the form `Name = key, versions, first flexible version;`.
macro_rules! apis {
    ($($name:ident = $key:literal, $versions:expr, $flexible:expr;)*) => {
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

            fn first_flexible_version(self) -> i16 {
                match self {
                    $(Self::$name => $flexible,)*
                }
            }
        }
    };
}

apis! {
    // librdkafka 2.0 compresses only if version 0 is offered. Its old record formats are refused.
    Produce = 0, 0..=9, 9;
    Fetch = 1, 4..=12, 12;
    ListOffsets = 2, 0..=6, 6;
    Metadata = 3, 0..=10, 9;
    OffsetCommit = 8, 0..=8, 8;
    OffsetFetch = 9, 0..=8, 6;
    FindCoordinator = 10, 0..=4, 3;
    JoinGroup = 11, 0..=6, 6;
    Heartbeat = 12, 0..=4, 4;
    LeaveGroup = 13, 0..=4, 4;
    SyncGroup = 14, 0..=4, 4;
    DescribeGroups = 15, 0..=5, 5;
    ListGroups = 16, 0..=5, 3;
    // librdkafka looks for version 0 before it uses version 1.
    SaslHandshake = 17, 0..=1, i16::MAX;
    ApiVersions = 18, 0..=4, 3;
    CreateTopics = 19, 0..=7, 5;
    DeleteTopics = 20, 0..=6, 4;
    DeleteRecords = 21, 0..=2, 2;
    InitProducerId = 22, 0..=4, 2;
    OffsetForLeaderEpoch = 23, 2..=4, 4;
    DescribeConfigs = 32, 0..=4, 4;
    AlterConfigs = 33, 0..=2, 2;
    SaslAuthenticate = 36, 0..=2, 2;
    CreatePartitions = 37, 0..=3, 2;
    DeleteGroups = 42, 0..=2, 2;
    IncrementalAlterConfigs = 44, 0..=1, 1;
    OffsetDelete = 47, 0..=0, i16::MAX;
    // This is always refused. If it is not offered, librdkafka tries for ever without an error.
    ConsumerGroupHeartbeat = 68, 0..=1, 0;
}

impl Api {
    /// The kind of the request whose frame begins with these bytes, if they are enough to tell.
    pub fn of_frame(start: &[u8]) -> Option<Result<Self>> {
        Some(Self::from_key(i16::from_be_bytes(*start.first_chunk()?)))
    }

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
        if header.is_flexible() {
            body.begin_flexible_body()?;
        }
        Ok(Self {
            header,
            client_id,
            body,
        })
    }
}

impl RequestHeader {
    /// An `ApiVersions` request that is too new is answered in version 0.
    fn is_flexible(self) -> bool {
        (self.api.first_flexible_version()..=*self.api.versions().end()).contains(&self.version)
    }

    /// Appends the frame of the response whose body `write` writes.
    pub(crate) fn respond(self, out: &mut Vec<u8>, write: impl FnOnce(&mut Encoder)) {
        let start = out.len();
        let mut encoder = Encoder {
            buffer: out,
            is_flexible: self.is_flexible(),
        };
        encoder.i32(0);
        encoder.i32(self.correlation_id);
        // A client must be able to read this header before it knows the broker's versions.
        if self.api != Api::ApiVersions {
            encoder.end_structure();
        }
        write(&mut encoder);
        encoder.end_structure();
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
