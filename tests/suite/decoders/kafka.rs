//! Arbitrary bytes as a Kafka request and as a record batch.

use std::task::Poll;

use embarcadero_kafka::api::{Api, Request};
use embarcadero_kafka::fetch::FetchRequest;
use embarcadero_kafka::handlers::{
    self, Answer, FoundRecord, FoundStream, LogAccess, RequestContext, TopicDefaults,
};
use embarcadero_kafka::listeners::{Announcement, ListenerEndpoint, ListenerRegistry};
use embarcadero_kafka::produce::ProduceRequest;
use embarcadero_kafka::record_batch::BatchConverter;
use embarcadero_kafka::sasl::{self, Credentials};
use embarcadero_kafka::server_call::{Caller, ServerCall, encode_reply};
use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing};
use embarcadero_protocol::records::RecordIter;
use embarcadero_protocol::{
    AppendConditions, Error, MonotonicTime, RegionIdentity, Result, StreamDescription, attributes,
    crc32c, wire,
};

const MAX_BATCH: usize = 1 << 16;

/// A log that has the stream `default`, and whose coordinator cannot be reached.
struct StubLog;

impl LogAccess for StubLog {
    fn call_as_client(&self, call: AdminCall) -> Result<AdminReply> {
        require_one_frame(&call);
        Ok(AdminReply::Done)
    }

    fn call_as_listener(&self, call: &AdminCall) -> Result<AdminReply> {
        require_one_frame(call);
        let AdminCall::Kafka { request, .. } = call else {
            return Ok(listing(Vec::new()));
        };
        match ServerCall::decode(request).unwrap() {
            ServerCall::Announce(own) => {
                let region = RegionIdentity {
                    log: 1,
                    incarnation: 1,
                };
                Ok(encode_reply(&ListenerRegistry::default().announce(
                    &own,
                    region,
                    1,
                    MonotonicTime(0),
                )))
            }
            ServerCall::FindStreams { mut names, .. } => {
                names.retain(|name| name == "default");
                Ok(listing(names))
            }
            ServerCall::SplitTopics => Ok(encode_reply(&["acme"].as_slice())),
            _ => Err(Error::invalid("no coordinator")),
        }
    }

    fn end_offset(&self, _: &FoundStream) -> Result<u64> {
        Ok(0)
    }

    fn find_record(&self, _: &StreamDescription, _: i64) -> Result<Poll<Option<FoundRecord>>> {
        Ok(Poll::Ready(None))
    }

    fn charge_group_write(&self, _: usize) {}

    fn random(&self) -> Result<u128> {
        Ok(1)
    }
}

fn require_one_frame(call: &AdminCall) {
    assert!(serde_json::to_vec(call).unwrap().len() < wire::MAX_INTERNAL_CALL);
}

fn listing(names: Vec<String>) -> AdminReply {
    let row = |name| StreamDescription {
        name,
        allowed: true,
        ..StreamDescription::default()
    };
    let streams = names.into_iter().map(row).collect();
    AdminReply::Streams(StreamListing {
        log: 1,
        incarnation: 1,
        as_of: Default::default(),
        records: 0,
        streams,
    })
}

pub fn request_and_batch(bytes: &[u8]) {
    let _ = request(bytes);
    batch(bytes);
}

fn request(frame: &[u8]) -> Result<()> {
    let request = Request::decode(frame)?;
    let mut response = Vec::new();
    match request.header.api {
        Api::Produce => {
            for item in ProduceRequest::decode(request)?.batches {
                batch(&frame[item.value]);
            }
            return Ok(());
        }
        Api::Fetch => FetchRequest::decode(request)?.respond(&[], &mut response),
        Api::ApiVersions => request.header.respond_with_versions(&mut response),
        Api::SaslHandshake => drop(sasl::answer_handshake(request, true, &mut response)?),
        Api::SaslAuthenticate => {
            Credentials::parse(sasl::authentication_message(request)?);
            return Ok(());
        }
        _ => {
            let endpoint = ListenerEndpoint {
                host: "localhost".into(),
                port: 1,
                has_tls: false,
                needs_token: false,
            };
            let context = RequestContext {
                log: &StubLog,
                caller: Caller {
                    actor: "client:a".into(),
                    has_token: true,
                    is_tenant: false,
                },
                client_host: String::new(),
                listener: Announcement {
                    endpoint,
                    lane_incarnation: Some(1),
                },
                defaults: TopicDefaults {
                    auto_create: true,
                    partitions: 2,
                },
                max_batch: MAX_BATCH,
            };
            let Answer::Response(frame) = handlers::answer(request, &context)? else {
                panic!("nothing makes a request wait");
            };
            response = frame;
        }
    }
    assert_eq!(response[..4], (response.len() as u32 - 4).to_be_bytes());
    assert_eq!(response[4..8], frame[4..8], "the correlation id");
    Ok(())
}

/// Gives the bytes a right length and checksum. What then passes must be a valid batch of the log.
fn batch(bytes: &[u8]) {
    let mut batch = bytes.to_vec();
    if batch.len() > 21 {
        let len = batch.len() as u32 - 12;
        batch[8..12].copy_from_slice(&len.to_be_bytes());
        let crc = crc32c(&batch[21..]);
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
    }
    let mut converter = BatchConverter::default();
    let Ok(converted) = converter.convert(&batch, MAX_BATCH) else {
        return;
    };
    let records = &converted.payload
        [..converted.payload.len() - AppendConditions::encoded_len(converted.flags)];
    assert!(records.len() <= MAX_BATCH);
    assert!(
        RecordIter(records).has_exactly(converted.records)
            && attributes::are_valid(RecordIter(records))
    );
    let conditions = AppendConditions::parse(converted.flags, converted.payload).unwrap();
    assert_eq!((conditions.key, conditions.expect), (None, None));
    let _ = converted.require_keys();
}
