//! A Kafka client that sends single requests, in any version.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};

use crate::support::TEST_TIMEOUT;

pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}

/// Records without a producer, whose values are the numbers from `first`.
pub fn numbered(first: i64, count: i64) -> Vec<Record> {
    let record = |offset: i64| Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset,
        // The encoder begins a new batch unless this follows the offset.
        sequence: offset as i32 - 1,
        timestamp: 1000,
        key: None,
        value: Some((first + offset).to_string().into()),
        headers: Default::default(),
    };
    (0..count).map(record).collect()
}

pub fn encode_batch(records: &[Record], compression: Compression) -> Vec<u8> {
    let mut batch = Vec::new();
    RecordBatchEncoder::encode(
        &mut batch,
        records,
        &RecordEncodeOptions {
            version: 2,
            compression,
        },
    )
    .unwrap();
    batch
}

pub fn decode_batches(mut bytes: Bytes) -> Vec<Record> {
    let batches = RecordBatchDecoder::decode_all(&mut bytes).unwrap();
    batches
        .into_iter()
        .flat_map(|batch| batch.records)
        .collect()
}

pub fn offsets_in(partition: &PartitionData) -> Vec<i64> {
    let records = decode_batches(partition.records.clone().unwrap());
    records.iter().map(|record| record.offset).collect()
}

/// A request for partition 0, with `acks=all`.
pub fn produce_request(topic: &str, batch: Vec<u8>) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(batch.into()));
    let topic = TopicProduceData::default()
        .with_name(text(topic))
        .with_partition_data(vec![partition]);
    ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic])
}

/// A request for partition 0 that does not wait.
pub fn fetch_request(topic: &str, offset: i64, max_bytes: i32) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_fetch_offset(offset)
        .with_partition_max_bytes(max_bytes);
    let topic = FetchTopic::default()
        .with_topic(text(topic))
        .with_partitions(vec![partition]);
    FetchRequest::default()
        .with_min_bytes(1)
        .with_topics(vec![topic])
}

pub fn offset_request(topic: &str, timestamp: i64) -> ListOffsetsRequest {
    let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default()
        .with_name(text(topic))
        .with_partitions(vec![partition]);
    ListOffsetsRequest::default().with_topics(vec![topic])
}

/// The request with its header, and without its length.
pub fn encode_request<R: Request>(request: &R, version: i16) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(R::KEY.into())
        .with_client_id(Some(text("test")))
        .with_unknown_tagged_field(300, "skipped".into());
    let mut frame = Vec::new();
    header
        .encode(&mut frame, R::header_version(version))
        .unwrap();
    request.encode(&mut frame, version).unwrap();
    frame
}

pub struct KafkaClient(pub TcpStream);

impl KafkaClient {
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        self.0
            .write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
            .unwrap();
    }

    pub fn send<R: Request>(&mut self, request: &R, version: i16) {
        self.send_frame(&encode_request(request, version));
    }

    /// Checks that the response is the request's, and has nothing left over.
    #[track_caller]
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(len) as usize];
        self.0.read_exact(&mut frame).unwrap();
        let mut frame = Bytes::from(frame);
        assert_eq!(
            ResponseHeader::decode(&mut frame, R::Response::header_version(version))
                .unwrap()
                .correlation_id,
            i32::from(R::KEY)
        );
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "request {} in version {version}", R::KEY);
        response
    }

    #[track_caller]
    pub fn ask<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive::<R>(version)
    }

    #[track_caller]
    pub fn assert_closed(mut self) {
        match self.0.read(&mut [0]) {
            Ok(0) => {}
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => {}
            other => panic!("the connection is open: {other:?}"),
        }
    }

    /// The first offset, or the error code.
    #[track_caller]
    pub fn produce_batch(&mut self, topic: &str, batch: Vec<u8>) -> Result<i64, i16> {
        self.send(&produce_request(topic, batch), 8);
        self.receive_produced()
    }

    #[track_caller]
    pub fn receive_produced(&mut self) -> Result<i64, i16> {
        let response = self.receive::<ProduceRequest>(8);
        let partition = &response.responses[0].partition_responses[0];
        match partition.error_code {
            0 => Ok(partition.base_offset),
            code => Err(code),
        }
    }

    #[track_caller]
    pub fn produce(&mut self, topic: &str, records: &[Record]) -> Result<i64, i16> {
        self.produce_batch(topic, encode_batch(records, Compression::None))
    }

    #[track_caller]
    pub fn fetch(&mut self, topic: &str, offset: i64, max_bytes: i32) -> PartitionData {
        let request = fetch_request(topic, offset, max_bytes).with_max_wait_ms(100);
        self.ask(&request, 11)
            .responses
            .remove(0)
            .partitions
            .remove(0)
    }

    #[track_caller]
    pub fn offset_at(&mut self, topic: &str, timestamp: i64) -> i64 {
        let response = self.ask(&offset_request(topic, timestamp), 5);
        assert_eq!(response.topics[0].partitions[0].error_code, 0);
        response.topics[0].partitions[0].offset
    }

    /// The error code.
    pub fn authenticate(&mut self, user: &str, secret: &str) -> i16 {
        let handshake = SaslHandshakeRequest::default().with_mechanism(text("PLAIN"));
        assert_eq!(
            self.ask(&handshake, 1).mechanisms,
            [text::<StrBytes>("PLAIN")]
        );
        let message = format!("\0{user}\0{secret}");
        self.ask(
            &SaslAuthenticateRequest::default().with_auth_bytes(message.into()),
            2,
        )
        .error_code
    }
}
