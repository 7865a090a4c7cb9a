//! The runners `resource.query` and `resource.schema`.

use anyhow::{Result, bail};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::terminal;
use brine_sql::{Sink, TableSchema};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::layout::{Layout, Page, cell_text};
use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::api::typed::sql::{RowSender, unique_names};
use crate::inventory::history;
use crate::query::fleet::{PIECE_BYTES, RowSink};

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<Query>(Need::Granted), Runner::of::<Schema>(Need::Granted)];

/// The rows that fit in this size decide the widths of a table's columns.
const FIRST_PAGE_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Query {
    sql: String,
    at: Option<String>,
    format: Option<Layout>,
}

impl Function<RunnerContext, ()> for Query {
    const NAME: &str = "resource.query";
    const HELP: &str = "Runs a read-only SQL statement on the inventory, as it is or as it was at a \
        time such as at=24h, and lists the rows as format=table, csv or jsonl.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let at = self.at.as_deref().map(history::parse_time).transpose()?;
        let new_writer = RowWriter::factory(self.format, &run);
        let (mut writer, warnings) = run.master.resolver.query(&self.sql, at, new_writer).await?;
        run.sink.send(writer.take_page()?).await?;
        for warning in warnings {
            run.sink.warn(warning).await?;
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Schema {
    r#type: Option<String>,
    format: Option<Layout>,
}

impl Function<RunnerContext, ()> for Schema {
    const NAME: &str = "resource.schema";
    const HELP: &str = "Lists the tables of resource.query, or one type's, with each column's kinds \
        of value and the number of rows that have it.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reach().await?;
        let only = self.r#type.clone();
        let is_wanted =
            move |table: &str| only.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(table));
        let tables = run.master.resolver.schema(is_wanted).await?;
        if let (Some(rtype), []) = (&self.r#type, &tables[..]) {
            bail!(UsageError(format!("there is no table {rtype:?}; see resource.schema")));
        }
        if run.wants_json && self.format.is_none() {
            return run.reply(Value::from_iter(tables.into_iter().map(schema_entry))).await;
        }
        let mut writer = RowWriter::factory(self.format, &run)();
        let last_page = blocking(move || {
            writer.columns(&["table", "column", "kinds", "rows"].map(str::to_owned))?;
            for table in &tables {
                for column in &table.columns {
                    let names = [&table.name, &column.name, &column.kinds.join(",")];
                    let mut row = Vec::from(names.map(|name| Value::from(name.as_str())));
                    row.push(column.rows.into());
                    writer.row(row)?;
                }
            }
            writer.take_page()
        });
        run.sink.send(last_page.await?).await
    }
}

fn schema_entry(TableSchema { name, rows, columns }: TableSchema) -> (String, Value) {
    let columns =
        columns.into_iter().map(|it| (it.name, json!({"kinds": it.kinds, "rows": it.rows})));
    (name, json!({"rows": rows, "columns": Value::from_iter(columns)}))
}

/// Formats rows, and sends them in pages from a blocking thread. The caller sends the last page.
struct RowWriter {
    page: Page,
    sender: RowSender,
    /// For JSON Lines, each column's name as JSON.
    keys: Vec<String>,
}

impl RowWriter {
    /// Each attempt at a query starts with a new writer.
    fn factory(format: Option<Layout>, run: &RunnerContext) -> impl Fn() -> Self + use<> {
        let layout = Layout::choose(format, run.wants_json);
        let sender = RowSender::new(&run.sink, &run.master.resolver);
        move || Self { page: Page::new(layout), sender: sender.clone(), keys: Vec::new() }
    }

    fn take_page(&mut self) -> Result<ReplyItem> {
        self.page.take().map(ReplyItem::Text)
    }

    fn json_line(&self, row: &[Value]) -> String {
        let members = self.keys.iter().zip(row).map(|(key, value)| format!("{key}:{value}"));
        terminal::escape_json(&format!("{{{}}}", Vec::from_iter(members).join(","))).into_owned()
    }
}

impl Sink for RowWriter {
    fn columns(&mut self, names: &[String]) -> Result<()> {
        let names = unique_names(names);
        match self.page.layout {
            Layout::Jsonl => {
                self.keys = names.into_iter().map(|it| Value::from(it).to_string()).collect()
            }
            Layout::Table | Layout::Csv => self.page.push(names),
        }
        Ok(())
    }

    fn row(&mut self, row: Vec<Value>) -> Result<()> {
        let cells = match self.page.layout {
            Layout::Jsonl => vec![self.json_line(&row)],
            Layout::Table | Layout::Csv => row.into_iter().map(cell_text).collect(),
        };
        self.page.push(cells);
        if self.page.bytes() < if self.sender.has_sent { PIECE_BYTES } else { FIRST_PAGE_BYTES } {
            return Ok(());
        }
        let page = self.take_page()?;
        self.sender.send(page)
    }
}

impl RowSink for RowWriter {
    fn has_sent(&self) -> bool {
        self.sender.has_sent
    }
}
