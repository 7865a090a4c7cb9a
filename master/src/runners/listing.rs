//! `resource.list`

use anyhow::Result;
use brine_common::control::Outlet;
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::target::TargetKind;
use brine_common::{python, terminal};
use brine_wire::value::{Map, Value, json};
use brine_wire::{Record, Scope};
use serde::Deserialize;

use super::resource::resources;
use super::{Piece, Run};
use crate::inquiry::warn_of_conflicts;
use crate::table::{self, Columns};
use crate::targeting::{Resolved, value_at};

/// Rows are sent in pages of about this size, each sorted. A short listing is thus sorted whole.
const PAGE_BYTES: usize = 1 << 20;

/// What a row takes in memory beside its record.
const ROW_BYTES: usize = 100;

const OWN_COLUMNS: [&str; 3] = ["id", "type", "minion"];

#[derive(Deserialize)]
pub(super) struct List {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    fields: Option<Fields>,
    format: Option<Layout>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "grains between commas, or a list of them")]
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

impl Function<Run, ()> for List {
    const NAME: &str = "resource.list";
    const HELP: &str = "Lists the resources that a target selects, with the grains in fields=a,b:c, as \
        format=table, csv or jsonl.";

    async fn run(self, run: Run) -> Result<()> {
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
        let (listing, outlet) =
            (Listing { layout, fields, columns: Columns::default() }, run.outlet.clone());
        let sent = blocking(move || listing.send(&resolved, &outlet).map(|()| resolved));
        warn_of_conflicts(sent.await?, &run.outlet).await
    }
}

struct Listing {
    layout: Layout,
    fields: Vec<String>,
    columns: Columns,
}

impl Listing {
    fn send(mut self, resolved: &Resolved, outlet: &Outlet) -> Result<()> {
        let names = OWN_COLUMNS.map(str::to_owned).into_iter().chain(self.fields.clone());
        let mut header = (self.layout != Layout::Jsonl).then(|| names.collect());
        let (mut rows, mut bytes) = (Vec::new(), 0);
        resolved.for_each_record(|scope, record| {
            rows.push(self.row(scope, record));
            bytes += ROW_BYTES + record.packed.len();
            if bytes >= PAGE_BYTES {
                bytes = 0;
                outlet.send_blocking(self.page(header.take(), std::mem::take(&mut rows))?)?;
            }
            Ok(())
        })?;
        outlet.send_blocking(self.page(header, rows)?)
    }

    /// The id comes first, to sort by. For JSON Lines, the line follows.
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

    fn page(&mut self, header: Option<Vec<String>>, mut rows: Vec<Vec<String>>) -> Result<Piece> {
        rows.sort_unstable();
        rows.splice(..0, header);
        Ok(Piece::Text(match self.layout {
            Layout::Table => self.columns.write(&rows),
            Layout::Csv => table::csv(&rows)?,
            Layout::Jsonl => rows.iter().flat_map(|row| [row[1].as_str(), "\n"]).collect(),
        }))
    }
}
