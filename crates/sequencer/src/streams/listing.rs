//! Copies rows of the stream table, for the admin calls that list streams.

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{GlobalSeq, RegionIdentity, StreamId, StreamRow};

use super::StreamTable;

impl StreamTable {
    pub fn listing(
        &self,
        RegionIdentity { log, incarnation }: RegionIdentity,
        as_of: GlobalSeq,
        streams: Vec<StreamRow>,
    ) -> StreamListing {
        StreamListing {
            log,
            incarnation,
            as_of,
            records: self.records(),
            streams,
        }
    }

    pub fn rows_named(&self, name: &str, actor: Option<&str>) -> Vec<StreamRow> {
        self.find(name)
            .and_then(|id| self.row(id, actor))
            .into_iter()
            .collect()
    }

    /// Returns up to one page of rows as `actor` sees them, starting at the stream `from`.
    pub fn page(&self, from: StreamId, count: u32, actor: Option<&str>) -> Vec<StreamRow> {
        let ids = from.0..from.0.saturating_add(count.min(StreamListing::PAGE_ROWS));
        ids.map_while(|id| self.row(StreamId(id), actor)).collect()
    }
}
