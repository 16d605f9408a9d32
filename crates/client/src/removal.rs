//! The calls of a [`Log`] that remove records, or that change what a stream keeps.

use std::time::Duration;

use embarcadero_protocol::admin::{AdminCall, CleanCallReply, CleanReport};
use embarcadero_protocol::{Result, StreamSeq, StreamSettings, wire};

use crate::log::{Log, calls_for_names};
use crate::streams::Stream;

const CLEAN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A number takes at most 21 bytes of JSON, and the rest of a call fits in a control frame's bytes.
const RECORDS_PER_CALL: usize = (wire::MAX_CALL_FRAME - 2 * wire::MAX_CONTROL_FRAME) / 21;

fn configure_call(stream: &str, settings: StreamSettings) -> AdminCall {
    let stream = stream.into();
    AdminCall::ConfigureStream { stream, settings }
}

fn delete_calls(names: impl IntoIterator<Item = impl Into<String>>) -> Result<Vec<AdminCall>> {
    calls_for_names(names, |names| AdminCall::DeleteStreams { names })
}

fn trim_call(stream: &str, before: u64) -> AdminCall {
    AdminCall::TrimStream {
        stream: stream.into(),
        before: StreamSeq(before),
    }
}

/// The first call has the lowest and the highest record. So if any record does not exist, nothing
/// is erased.
fn erase_calls(stream: &str, records: impl IntoIterator<Item = u64>) -> Vec<AdminCall> {
    let mut records: Vec<_> = records.into_iter().map(StreamSeq).collect();
    records.sort_unstable();
    let by_one = records.len().min(1);
    records.rotate_right(by_one);
    let call = |records: &[StreamSeq]| AdminCall::EraseRecords {
        stream: stream.into(),
        records: records.to_vec(),
        tenant: None,
    };
    records.chunks(RECORDS_PER_CALL).map(call).collect()
}

/// A removal is durable, and in effect for every reader, when its call returns. The bytes stay in
/// the journal's files until the cleaner gets to them, or until [`clean`](Self::clean).
///
/// ```
/// use embarcadero::Visibility;
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// let room = log.create_stream("room", Visibility::Public)?;
/// let mut publisher = log.publisher().stream(&room).open()?;
/// for text in ["one", "two", "three", "four"] {
///     publisher.send(text.as_bytes())?;
/// }
/// publisher.close()?;
///
/// log.trim_stream("room", 2)?;
/// log.erase_records("room", [3])?;
/// let kept = log.reader().stream(&room).open()?.map(|record| record.unwrap().stream_seq.0);
/// assert!(kept.eq([2, 4]));
///
/// log.delete_stream("room")?;
/// assert!(log.clean()?.not_cleaned.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl Log {
    /// Replaces all of a stream's settings, and returns the stream as it then is.
    pub fn configure_stream(&self, stream: &str, settings: StreamSettings) -> Result<Stream> {
        self.call_for(&configure_call(stream, settings))
    }

    /// Deletes a stream with its records, members and cursors. A stream that is created with the
    /// same name later is another stream.
    pub fn delete_stream(&self, name: &str) -> Result<()> {
        self.delete_streams([name])
    }

    /// Like [`delete_stream`](Self::delete_stream), but thousands of names share each disk sync.
    /// After an error some of the streams may have been deleted.
    pub fn delete_streams(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        delete_calls(names)?
            .iter()
            .try_for_each(|call| self.call_for(call))
    }

    /// Removes a stream's records below `before`, which can be at most one more than its last
    /// record.
    pub fn trim_stream(&self, stream: &str, before: u64) -> Result<()> {
        self.call_for(&trim_call(stream, before))
    }

    /// Removes single records. The others keep their numbers. Fails, and erases nothing, if the
    /// stream has never had one of the records.
    pub fn erase_records(
        &self,
        stream: &str,
        records: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        erase_calls(stream, records)
            .iter()
            .try_for_each(|call| self.call_for(call))
    }

    /// Blocks until every server that can be reached has rewritten its journal without all that has
    /// been removed, has expired or is superseded so far. The report names every other place.
    pub fn clean(&self) -> Result<CleanReport> {
        let mut entry = None;
        loop {
            let progress: CleanCallReply = self.call_for(&AdminCall::Clean { entry })?;
            if !progress.is_working {
                return Ok(progress.report);
            }
            entry = Some(progress.entry);
            std::thread::sleep(CLEAN_POLL_INTERVAL);
        }
    }

    /// Like [`configure_stream`](Self::configure_stream). If it is cancelled it may still take
    /// effect, and can be repeated.
    pub async fn configure_stream_async(
        &self,
        stream: &str,
        settings: StreamSettings,
    ) -> Result<Stream> {
        self.call_async(configure_call(stream, settings)).await
    }

    /// Like [`delete_stream`](Self::delete_stream). If it is cancelled it may still take effect,
    /// and a second call then fails.
    pub async fn delete_stream_async(&self, name: &str) -> Result<()> {
        self.call_async(delete_calls([name])?.remove(0)).await
    }

    /// Like [`trim_stream`](Self::trim_stream). If it is cancelled it may still take effect, and
    /// can be repeated.
    pub async fn trim_stream_async(&self, stream: &str, before: u64) -> Result<()> {
        self.call_async(trim_call(stream, before)).await
    }

    /// Like [`erase_records`](Self::erase_records). If it is cancelled it may still take effect,
    /// and can be repeated.
    pub async fn erase_records_async(
        &self,
        stream: &str,
        records: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        for call in erase_calls(stream, records) {
            self.call_async::<()>(call).await?;
        }
        Ok(())
    }
}
