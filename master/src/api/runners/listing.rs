//! The `resource.list` runner.

use anyhow::Result;
use brine_matchers::TargetKind;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::ipc::ReplySink;
use brine_runtime::table::{self, Columns};
use brine_runtime::{python, terminal};
use brine_wire::value::{Map, Value, json};
use brine_wire::{Record, Scope};
use serde::Deserialize;

use super::resource::resources;
use super::{ReplyItem, RunnerContext};
use crate::query::fleet::warn_of_conflicts;
use crate::query::targeting::{Resolved, value_at};

/// Rows are sent in sorted pages of about this size, so a short listing is fully sorted.
const PAGE_BYTES: usize = 1 << 20;

/// A row's memory use, excluding its record.
const ROW_OVERHEAD: usize = 100;

const FIXED_COLUMNS: [&str; 3] = ["id", "type", "minion"];

#[derive(Deserialize)]
pub(super) struct List {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    fields: Option<Fields>,
    format: Option<Layout>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "comma-separated grains, or a list of them")]
enum Fields {
    Joined(String),
    Number(u64),
    Listed(Vec<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Layout {
    Table,
    Csv,
    Jsonl,
}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "resource.list";
    const HELP: &str = "Lists the resources that a target selects, with the grains in fields=a,b:c, as \
        format=table, csv or jsonl.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let resolved = resources(self.tgt, self.tgt_type, &run).await?;
        let fields = match self.fields {
            Some(Fields::Joined(text)) => {
                text.split(',').map(|field| field.trim().to_owned()).collect()
            }
            Some(Fields::Number(number)) => vec![number.to_string()],
            Some(Fields::Listed(fields)) => fields,
            None => Vec::new(),
        };
        let layout =
            self.format.unwrap_or(if run.wants_json { Layout::Jsonl } else { Layout::Table });
        let (listing, sink) =
            (Listing { layout, fields, columns: Columns::default() }, run.sink.clone());
        let sent = blocking(move || listing.send(&resolved, &sink).map(|()| resolved));
        warn_of_conflicts(sent.await?, &run.sink).await
    }
}

struct Listing {
    layout: Layout,
    fields: Vec<String>,
    columns: Columns,
}

impl Listing {
    fn send(mut self, resolved: &Resolved, sink: &ReplySink) -> Result<()> {
        let names = FIXED_COLUMNS.map(str::to_owned).into_iter().chain(self.fields.clone());
        let mut header = (self.layout != Layout::Jsonl).then(|| names.collect());
        let (mut rows, mut bytes) = (Vec::new(), 0);
        resolved.for_each_record(|scope, record| {
            rows.push(self.row(scope, record));
            bytes += ROW_OVERHEAD + record.packed.len();
            if bytes >= PAGE_BYTES {
                bytes = 0;
                sink.send_blocking(self.page(header.take(), std::mem::take(&mut rows))?)?;
            }
            Ok(())
        })?;
        sink.send_blocking(self.page(header, rows)?)
    }

    /// Builds a row, with the id first as the sort key. For JSON Lines, the second cell is the
    /// whole line.
    fn row(&self, scope: &Scope, record: Record<'_>) -> Vec<String> {
        let grains = Value::Object(record.grains(&scope.rtype));
        let field = |path: &String| value_at(&grains, Some(path));
        if self.layout != Layout::Jsonl {
            let own = [record.id, scope.rtype.as_str(), scope.minion.as_str()].map(str::to_owned);
            let cell = |path| field(path).as_deref().map(python::text).unwrap_or_default();
            let cells = self.fields.iter().map(cell);
            return own.into_iter().chain(cells).collect();
        }
        let chosen = self
            .fields
            .iter()
            .map(|path| (path.clone(), field(path).unwrap_or_default().into_owned()));
        let chosen = Value::Object(Map::from_iter(chosen));
        let grains = if self.fields.is_empty() { &grains } else { &chosen };
        let line =
            json!({"id": record.id, "type": scope.rtype, "minion": scope.minion, "grains": grains});
        vec![record.id.to_owned(), terminal::escape_json(&line.to_string()).into_owned()]
    }

    fn page(
        &mut self,
        header: Option<Vec<String>>,
        mut rows: Vec<Vec<String>>,
    ) -> Result<ReplyItem> {
        rows.sort_unstable();
        rows.splice(..0, header);
        Ok(ReplyItem::Text(match self.layout {
            Layout::Table => self.columns.write(&rows),
            Layout::Csv => table::csv(&rows)?,
            Layout::Jsonl => rows.iter().flat_map(|row| [row[1].as_str(), "\n"]).collect(),
        }))
    }
}
