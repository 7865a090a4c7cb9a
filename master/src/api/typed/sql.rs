//! Runs SQL statements, and describes their tables.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::ReplySink;
use brine_runtime::output::LargeMap;
use brine_sql::{ColumnSchema, Sink, TableSchema};
use brine_wire::value::Value;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use utoipa::ToSchema;

use crate::api::runners::Lossless;
use crate::query::fleet::{PIECE_BYTES, Resolver, RowSink};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RowBatch {
    /// Only the first batch has them.
    pub(crate) columns: Vec<String>,
    /// Each is a list of values.
    pub(crate) rows: Vec<Lossless>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Table {
    pub(crate) name: String,
    pub(crate) rows: u64,
    pub(crate) columns: Vec<Column>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Column {
    pub(crate) name: String,
    /// The kinds of value that it holds.
    pub(crate) kinds: Vec<String>,
    /// The number of rows that have it.
    pub(crate) rows: u64,
}

/// Sends items from a query's thread. A client that stops reading must not keep the query's slot.
#[derive(Clone)]
pub(in crate::api) struct RowSender {
    sink: ReplySink,
    runtime: Handle,
    timeout: Duration,
    pub(in crate::api) has_sent: bool,
}

impl RowSender {
    pub(in crate::api) fn new(sink: &ReplySink, resolver: &Resolver) -> Self {
        let (sink, timeout) = (sink.clone(), resolver.sql.time);
        Self { sink, runtime: Handle::current(), timeout, has_sent: false }
    }

    pub(in crate::api) fn send(&mut self, item: impl Serialize) -> Result<()> {
        self.has_sent = true;
        let sending = async { tokio::time::timeout(self.timeout, self.sink.send(item)).await };
        let sent = self.runtime.block_on(sending).ok();
        sent.context("the query was stopped because its rows were not read; see query_timeout")?
    }
}

struct BatchWriter {
    sender: RowSender,
    batch: RowBatch,
    bytes: usize,
}

impl Sink for BatchWriter {
    fn columns(&mut self, names: &[String]) -> Result<()> {
        self.batch.columns = unique_names(names);
        Ok(())
    }

    fn row(&mut self, row: Vec<Value>) -> Result<()> {
        let row = Value::Array(row);
        self.bytes += LargeMap::entry_bytes("", &row);
        self.batch.rows.push(Lossless(row));
        if self.bytes < PIECE_BYTES {
            return Ok(());
        }
        self.bytes = 0;
        self.sender.send(std::mem::take(&mut self.batch))
    }
}

impl RowSink for BatchWriter {
    fn has_sent(&self) -> bool {
        self.sender.has_sent
    }
}

pub(super) async fn query(
    sql: &str,
    at: Option<Timestamp>,
    resolver: &Resolver,
    sink: ReplySink,
) -> Result<()> {
    let sender = RowSender::new(&sink, resolver);
    let new_writer =
        move || BatchWriter { sender: sender.clone(), batch: RowBatch::default(), bytes: 0 };
    let (writer, warnings) = resolver.query(sql, at, new_writer).await?;
    sink.send(writer.batch).await?;
    for warning in warnings {
        sink.warn(warning).await?;
    }
    Ok(())
}

pub(super) async fn schema(resolver: &Resolver) -> Result<Vec<Table>> {
    let column = |ColumnSchema { name, kinds, rows }| Column { name, kinds, rows };
    let table = |TableSchema { name, rows, columns }| Table {
        name,
        rows,
        columns: columns.into_iter().map(column).collect(),
    };
    Ok(resolver.schema(|_| true).await?.into_iter().map(table).collect())
}

/// Numbers a repeated name as SQLite does in a subquery (`id`, `id:1`), since a reader of JSON or
/// CSV would keep only one of the columns.
pub(in crate::api) fn unique_names(names: &[String]) -> Vec<String> {
    let (mut taken, mut seen): (HashSet<_>, _) = (names.iter().cloned().collect(), HashSet::new());
    let unique = names.iter().map(|name| {
        let mut numbered = (1..).map(|number| format!("{name}:{number}"));
        let renamed = (!seen.insert(name)).then(|| numbered.find(|it| taken.insert(it.clone())));
        renamed.flatten().unwrap_or_else(|| name.clone())
    });
    unique.collect()
}
