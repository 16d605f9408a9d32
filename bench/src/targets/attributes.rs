//! The row `attributes`: as `tcp-durable`, but each record has a record key and two headers within
//! its 100 bytes.

use std::time::Instant;

use anyhow::{Result, ensure};
use embarcadero::{Item, Log, NewRecord, RecordHeader};

use super::TargetsBench;
use super::compare::Measurement;
use super::remote::{RECORD_SIZE, publish_to_new_log};
use crate::numbered::NumberedRecords;

const RECORDS_PER_CLOCK_READ: usize = 1024;

pub fn stream(options: &TargetsBench) -> Result<Measurement> {
    let headers = [
        RecordHeader::new("trace", b"7f3a90c1"),
        RecordHeader::new("type", b"order"),
    ];
    let without_value = NewRecord::new(b"").record_key(&[0; 8]).headers(&headers);
    let value_size = RECORD_SIZE - without_value.checked_len()?;
    let mut sent = NumberedRecords::new(value_size);
    let (figure, dir) = publish_to_new_log(options, |publisher| {
        let since = Instant::now();
        while since.elapsed() < options.duration {
            for _ in 0..RECORDS_PER_CLOCK_READ {
                let key = sent.count.to_le_bytes();
                let record = NewRecord::new(sent.next()).record_key(&key);
                publisher.send_record(&record.headers(&headers))?;
            }
        }
        publisher.flush()?;
        Ok(Measurement::Rate(
            sent.count as f64 / since.elapsed().as_secs_f64(),
        ))
    })?;

    let mut expected = NumberedRecords::new(value_size);
    let mut reader = Log::attach(&dir)?.reader().open()?;
    while let Some(Item::Batch(batch)) = reader.next_item()? {
        for record in batch.records_with_attributes() {
            let key = expected.count.to_le_bytes();
            let is_right = record.record_key == Some(&key)
                && record.data == Some(expected.next())
                && record.headers.eq(headers);
            ensure!(is_right, "a record is not what was sent");
        }
    }
    expected.require_all_of(&sent)?;
    Ok(figure)
}
