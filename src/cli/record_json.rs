//! The JSON fields of a record's value and attributes, which `read` prints and `publish` takes.
//! Bytes that are not UTF-8 are in Base64, in a field whose name ends with `_base64`.

use std::borrow::Cow;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use embarcadero_protocol::LogTimestamp;
use serde::de::IgnoredAny;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, NewRecord, RecordHeader, RecordView, Result};

pub fn rfc3339(time: SystemTime) -> String {
    let time = jiff::Timestamp::from_nanosecond(LogTimestamp::from(time).0.into());
    format!("{:.9}", time.expect("64 bits of nanoseconds are in range"))
}

pub fn base64_of(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}

/// Prints a record's attributes, as far as it has any, and its value.
pub struct PrintedRecord<'a>(pub RecordView<'a>);

impl Serialize for PrintedRecord<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = &self.0;
        let mut fields = serializer.serialize_map(None)?;
        if let Some(timestamp) = record.timestamp {
            fields.serialize_entry("timestamp", &rfc3339(timestamp))?;
        }
        if record.record_key.is_some() {
            print_bytes(&mut fields, "record_key", record.record_key)?;
        }
        let headers: Vec<_> = record.headers.clone().map(PrintedHeader).collect();
        if !headers.is_empty() {
            fields.serialize_entry("headers", &headers)?;
        }
        print_bytes(&mut fields, "data", record.data)?;
        fields.end()
    }
}

pub struct PrintedHeader<'a>(pub RecordHeader<'a>);

impl Serialize for PrintedHeader<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        fields.serialize_entry("name", self.0.name)?;
        print_bytes(&mut fields, "value", self.0.value)?;
        fields.end()
    }
}

fn print_bytes<Fields: SerializeMap>(
    fields: &mut Fields,
    name: &str,
    bytes: Option<&[u8]>,
) -> Result<(), Fields::Error> {
    match bytes.map(str::from_utf8).transpose() {
        Ok(text_or_null) => fields.serialize_entry(name, &text_or_null),
        Err(_) => fields.serialize_entry(
            &format_args!("{name}_base64"),
            &base64_of(bytes.unwrap_or_default()),
        ),
    }
}

/// One line of input. An unknown field is an error, since a misspelt attribute would be lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with the field `data`")]
pub struct InputObject {
    pub stream: Option<String>,
    /// `Some(None)` for a null value.
    #[serde(default, deserialize_with = "present")]
    data: Option<Option<String>>,
    data_base64: Option<String>,
    record_key: Option<String>,
    record_key_base64: Option<String>,
    headers: Option<Vec<InputHeader>>,
    timestamp: Option<String>,
    /// Present in the lines for events, which are no records.
    event: Option<InputEvent>,

    // The log that takes the record gives these fields values of its own.
    #[serde(rename = "global_seq")]
    _global_seq: Option<IgnoredAny>,
    #[serde(rename = "stream_seq", alias = "first_seq", alias = "before")]
    _stream_seq: Option<IgnoredAny>,
    #[serde(rename = "last_seq")]
    _last_seq: Option<IgnoredAny>,
    #[serde(rename = "client")]
    _client: Option<IgnoredAny>,
    #[serde(rename = "session")]
    _session: Option<IgnoredAny>,
    #[serde(rename = "client_seq", alias = "first_client_seq")]
    _client_seq: Option<IgnoredAny>,
    #[serde(rename = "last_client_seq", alias = "last_valid_client_seq")]
    _last_client_seq: Option<IgnoredAny>,
    #[serde(rename = "actor")]
    _actor: Option<IgnoredAny>,
    #[serde(rename = "time")]
    _time: Option<IgnoredAny>,
}

/// The events that `read` prints. A line with any other `event` is an error, and is not skipped.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputEvent {
    Gap,
    Invalidated,
    Banned,
    Deleted,
    Trimmed,
    Erased,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `name` and `value`")]
struct InputHeader {
    name: String,
    #[serde(default, deserialize_with = "present")]
    value: Option<Option<String>>,
    value_base64: Option<String>,
}

/// Tells a field that is null from one that is absent.
fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

impl InputObject {
    /// Returns `None` for a line that has no record, because it is blank or is an event.
    pub fn parse(line: &[u8]) -> Result<Option<Self>> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        match line.trim_ascii_start().first() {
            None => return Ok(None),
            Some(b'{') => {}
            Some(_) => {
                return Err(Error::invalid("it is not a JSON object in UTF-8")
                    .with_help(r#"write one object on each line, such as {"data": "text"}"#));
            }
        }
        let object: Self = serde_json::from_slice(line).map_err(|error| {
            Error::invalid(
                error
                    .to_string()
                    .replace(" at line 1 column ", " at column "),
            )
        })?;
        let has_data = object.data.is_some() || object.data_base64.is_some();
        match (object.event.is_some(), has_data) {
            (true, false) => Ok(None),
            (true, true) => Err(Error::invalid("a record has no field `event`")),
            (false, _) => Ok(Some(object)),
        }
    }

    /// Calls `take` with the object's record.
    pub fn with_record<T>(&self, take: impl FnOnce(&NewRecord) -> Result<T>) -> Result<T> {
        let data = nullable_bytes("data", &self.data, &self.data_base64)?;
        let mut record = data.as_deref().map_or(NewRecord::null(), NewRecord::new);

        let key = bytes("record_key", &self.record_key, &self.record_key_base64)?;
        if let Some(key) = &key {
            record = record.record_key(key);
        }
        if let Some(text) = &self.timestamp {
            let time: jiff::Timestamp = text.parse().map_err(|why| {
                Error::invalid(format!("`timestamp` is not a time: {why}"))
                    .with_help("write a time with its zone, such as 2026-01-31T09:30:00Z")
            })?;
            let nanoseconds = u64::try_from(time.as_nanosecond())
                .map_err(|_| Error::invalid("`timestamp` is not in the years 1970 to 2553"))?;
            record = record.timestamp(LogTimestamp(nanoseconds).into());
        }
        let mut names_and_values = Vec::new();
        for header in self.headers.iter().flatten() {
            let value = nullable_bytes("value", &header.value, &header.value_base64)?;
            names_and_values.push((&header.name, value));
        }
        let headers: Vec<_> = names_and_values
            .iter()
            .map(|(name, value)| RecordHeader {
                name,
                value: value.as_deref(),
            })
            .collect();
        take(&record.headers(&headers))
    }
}

/// The bytes of a field that must be present, as text, as null or in Base64.
fn nullable_bytes<'a>(
    name: &str,
    text: &'a Option<Option<String>>,
    base64: &Option<String>,
) -> Result<Option<Cow<'a, [u8]>>> {
    match (text, base64) {
        (None, None) => Err(Error::invalid(format!("missing field `{name}`"))),
        (Some(text), _) => bytes(name, text, base64),
        (None, Some(_)) => bytes(name, &None, base64),
    }
}

fn bytes<'a>(
    name: &str,
    text: &'a Option<String>,
    base64: &Option<String>,
) -> Result<Option<Cow<'a, [u8]>>> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(Error::invalid(format!(
            "`{name}` and `{name}_base64` are both present"
        ))),
        (None, Some(encoded)) => match BASE64.decode(encoded) {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(why) => Err(Error::invalid(format!(
                "`{name}_base64` is not Base64: {why}"
            ))),
        },
        (text, None) => Ok(text.as_ref().map(|text| text.as_bytes().into())),
    }
}
