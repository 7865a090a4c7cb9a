//! Sends the changes of the inventory, as one page or without end.

use anyhow::{Result, bail};
use brine_access::Principal;
use brine_runtime::ipc::ReplySink;
use brine_runtime::output::LargeMap;
use brine_wire::value::{Value, from_value};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::page::PAGE_BYTES;
use crate::api::Master;
use crate::api::change_reader::{ChangeQuery, ChangeReader, ChangeSink, Reached};
use crate::api::runners::Lossless;
use crate::query::fleet::{PIECE_BYTES, Resolver};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Change {
    pub(crate) cursor: String,
    #[schema(format = DateTime)]
    pub(crate) time: String,
    pub(crate) r#type: String,
    pub(crate) id: String,
    pub(crate) minion: String,
    /// `added`, `changed` or `removed`.
    pub(crate) change: String,
    /// The grains, or null if it was added.
    #[schema(value_type = Value)]
    pub(crate) before: Lossless,
    /// The grains, or null if it was removed.
    #[schema(value_type = Value)]
    pub(crate) after: Lossless,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ChangeBatch {
    pub(crate) changes: Vec<Change>,
    /// Where to go on. It may be past changes that were not selected.
    pub(crate) cursor: String,
    pub(crate) has_more: bool,
}

/// Stops the reader.
#[derive(Debug, thiserror::Error)]
#[error("the page has been sent")]
struct PageSent;

struct BatchWriter {
    sink: ReplySink,
    /// The size of the one page. A follower has none.
    limit: Option<usize>,
    changes: Vec<Change>,
    bytes: usize,
    cursor: String,
}

impl BatchWriter {
    fn take(&mut self, has_more: bool) -> ChangeBatch {
        self.bytes = 0;
        ChangeBatch {
            changes: std::mem::take(&mut self.changes),
            cursor: self.cursor.clone(),
            has_more,
        }
    }

    fn send(&mut self, has_more: bool) -> Result<()> {
        let batch = self.take(has_more);
        self.sink.send_blocking(batch)?;
        if self.limit.is_some() {
            bail!(PageSent);
        }
        Ok(())
    }
}

impl ChangeSink for BatchWriter {
    fn add(&mut self, row: Value) -> Result<()> {
        let is_full = match self.limit {
            Some(limit) => self.changes.len() == limit || self.bytes > PAGE_BYTES,
            None => self.bytes > PIECE_BYTES,
        };
        if is_full {
            self.send(true)?;
        }
        self.bytes += LargeMap::entry_bytes("", &row);
        let change: Change = from_value(row)?;
        self.cursor.clone_from(&change.cursor);
        self.changes.push(change);
        Ok(())
    }

    fn flush(&mut self, reached: Reached) -> Result<()> {
        let (cursor, is_end) = match reached {
            Reached::Cursor(cursor) => (cursor.to_string(), false),
            Reached::End(cursor) => (cursor.to_string(), true),
            Reached::Failure if self.changes.is_empty() => return Ok(()),
            // A page ends here, and the next one fails.
            Reached::Failure => return self.send(true),
        };
        let has_news = !self.changes.is_empty() || cursor != self.cursor;
        self.cursor = cursor;
        if is_end || (has_news && self.limit.is_none()) { self.send(!is_end) } else { Ok(()) }
    }
}

/// Without a `limit`, it follows the changes.
pub(super) async fn send(
    query: ChangeQuery,
    limit: Option<usize>,
    caller: (&Master, &Resolver, &Principal),
    sink: ReplySink,
) -> Result<()> {
    let reader = ChangeReader::open(query, limit.is_none(), caller, &sink).await?;
    let cursor = reader.start().to_string();
    let mut writer =
        BatchWriter { sink: sink.clone(), limit, changes: Vec::new(), bytes: 0, cursor };
    if limit.is_none() {
        sink.send(writer.take(true)).await?;
    }
    match reader.read(Box::new(writer)).await {
        Err(error) if error.is::<PageSent>() => Ok(()),
        outcome => outcome,
    }
}
