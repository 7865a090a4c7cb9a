//! The `resource.list` runner.

use anyhow::{Result, ensure};
use brine_index::Cell;
use brine_matchers::{TargetKind, first_step, value_at};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::ipc::ReplySink;
use brine_runtime::table::{self, Columns};
use brine_runtime::{python, terminal};
use brine_wire::value::Value;
use brine_wire::{Record, Scope};
use serde::Deserialize;

use super::layout::Layout;
use super::resource::resources;
use super::{ReplyItem, RunnerContext};
use crate::query::fleet::warn_of_conflicts;
use crate::query::targeting::{Resolved, Row};

/// Rows are sent in sorted pages of about this size, so a short listing is fully sorted.
const PAGE_BYTES: usize = 1 << 20;

/// A cell's memory use, excluding its text.
const CELL_OVERHEAD: usize = 8;

/// The field that stands for every top-level grain, and the most columns that it may give.
const ALL: &str = "*";
const MAX_COLUMNS: usize = 10_000;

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

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "resource.list";
    const HELP: &str = "Lists the resources that a target selects, with the grains in fields=a,b:c or \
        fields='*', as format=table, csv or jsonl.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let resolved = resources(self.tgt, self.tgt_type, &run).await?;
        let fields: Vec<String> = match self.fields {
            Some(Fields::Joined(text)) => {
                text.split(',').map(|field| field.trim().to_owned()).collect()
            }
            Some(Fields::Number(number)) => vec![number.to_string()],
            Some(Fields::Listed(fields)) => fields,
            None => Vec::new(),
        };
        let layout = Layout::choose(self.format, run.wants_json);
        let sink = run.sink.clone();
        let sent = blocking(move || send(&resolved, &fields, layout, sink).map(|()| resolved));
        warn_of_conflicts(sent.await?, &run.sink).await
    }
}

/// One column: a top-level grain, and a path inside it.
struct Field {
    name: String,
    key: String,
    path: Option<String>,
}

impl Field {
    fn parse(name: &str) -> Self {
        let (key, path) = first_step(name);
        Self { name: name.into(), key: key.into(), path: path.map(str::to_owned) }
    }

    fn value(&self, cell: Option<Cell<'_>>) -> Option<Value> {
        Some(value_at(&cell?.value(), self.path.as_deref())?.into_owned())
    }

    /// The value, if it is a string that needs no unpacking.
    fn text<'a>(&self, cell: Option<Cell<'a>>) -> Option<&'a str> {
        cell.filter(|_| self.path.is_none())?.as_str()
    }
}

fn send(resolved: &Resolved, names: &[String], layout: Layout, sink: ReplySink) -> Result<()> {
    let (is_json, has_all) = (layout == Layout::Jsonl, names.iter().any(|name| name == ALL));
    let mut fields = Vec::<Field>::new();
    for name in names {
        if name == ALL && !is_json {
            fields.extend(other_grains(resolved, names)?);
        } else if name != ALL && !(is_json && fields.iter().any(|field| field.name == *name)) {
            fields.push(Field::parse(name));
        }
    }
    let keys = Vec::from_iter(fields.iter().map(|field| field.key.clone()));
    let header = FIXED_COLUMNS.map(str::to_owned).into_iter();
    let header = Vec::from_iter(header.chain(fields.iter().map(|field| field.name.clone())));
    let mut page = Page {
        layout,
        sink,
        width: if is_json { 2 } else { header.len() },
        header: (!is_json).then_some(header),
        columns: Columns::default(),
        text: String::new(),
        ends: Vec::new(),
    };
    if !is_json {
        resolved.for_each_row(&keys, |scope, row| page.add_cells(scope, row, &fields))?;
    } else if has_all || fields.is_empty() {
        resolved.for_each_record(|scope, record| page.add_record(scope, record, &fields))?;
    } else {
        resolved.for_each_row(&keys, |scope, row| page.add_object(scope, row, &fields))?;
    }
    page.send()
}

/// The fields that `*` stands for: the top-level grains that are not `named`, in order.
fn other_grains(resolved: &Resolved, named: &[String]) -> Result<Vec<Field>> {
    let keys = resolved.grain_keys()?;
    ensure!(
        keys.len() <= MAX_COLUMNS,
        "fields='*' would give more than {MAX_COLUMNS} columns; name the fields, or add format=jsonl"
    );
    let fields = keys.into_iter().filter(|key| !named.contains(key)).map(|key| {
        let prefix = if FIXED_COLUMNS.contains(&key.as_str()) { "grains." } else { "" };
        Field { name: format!("{prefix}{key}"), key, path: None }
    });
    Ok(fields.collect())
}

/// The rows that are not yet sent. Each starts with the id, by which they are sorted. For JSON
/// Lines, the second cell is the whole line.
struct Page {
    layout: Layout,
    sink: ReplySink,
    /// The cells in a row.
    width: usize,
    header: Option<Vec<String>>,
    columns: Columns,
    /// The text of all cells, and where each ends.
    text: String,
    ends: Vec<usize>,
}

impl Page {
    fn add_cells(&mut self, scope: &Scope, row: &Row, fields: &[Field]) -> Result<()> {
        for text in [&row.id, scope.rtype.as_str(), scope.minion.as_str()] {
            self.end_cell(text);
        }
        for (column, field) in fields.iter().enumerate() {
            let cell = row.cell(column);
            match field.text(cell) {
                Some(text) => self.end_cell(text),
                None => {
                    self.end_cell(&field.value(cell).as_ref().map(python::text).unwrap_or_default())
                }
            }
        }
        self.end_row()
    }

    fn add_object(&mut self, scope: &Scope, row: &Row, fields: &[Field]) -> Result<()> {
        self.start_line(scope, &row.id);
        for (column, field) in fields.iter().enumerate() {
            self.text.push(if column == 0 { '{' } else { ',' });
            self.push_string(&field.name);
            self.text.push(':');
            let cell = row.cell(column);
            match field.text(cell) {
                Some(text) => self.push_string(text),
                None => self.push_json(&field.value(cell).unwrap_or_default()),
            }
        }
        self.end_cell("}}\n");
        self.end_row()
    }

    /// Adds a line with all grains, followed by the fields that are not among them.
    fn add_record(&mut self, scope: &Scope, record: Record<'_>, fields: &[Field]) -> Result<()> {
        let mut grains = record.grains(&scope.rtype);
        for Field { name, key, path } in fields {
            let value = grains.get(key.as_str()).and_then(|top| value_at(top, path.as_deref()));
            let value = value.unwrap_or_default().into_owned();
            grains.insert(name.clone(), value);
        }
        self.start_line(scope, record.id);
        self.push_json(&grains.into());
        self.end_cell("}\n");
        self.end_row()
    }

    /// Writes a JSON line up to its grains.
    fn start_line(&mut self, scope: &Scope, id: &str) {
        self.end_cell(id);
        let own = [
            ("{\"id\":", id),
            (",\"type\":", scope.rtype.as_str()),
            (",\"minion\":", scope.minion.as_str()),
        ];
        for (key, text) in own {
            self.text.push_str(key);
            self.push_string(text);
        }
        self.text.push_str(",\"grains\":");
    }

    fn push_string(&mut self, text: &str) {
        if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\')) {
            self.text.extend(["\"", text, "\""]);
        } else {
            self.push_json(&text.into());
        }
    }

    fn push_json(&mut self, value: &Value) {
        self.text.push_str(&terminal::escape_json(&value.to_string()));
    }

    fn end_cell(&mut self, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
    }

    fn end_row(&mut self) -> Result<()> {
        let is_full = self.text.len() + CELL_OVERHEAD * self.ends.len() >= PAGE_BYTES;
        if is_full { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        let cells =
            Vec::from_iter(starts.zip(&self.ends).map(|(start, &end)| &self.text[start..end]));
        let mut rows = Vec::from_iter(cells.chunks(self.width));
        rows.sort_unstable();
        let header = self.header.take();
        let header = header.as_ref().map(|names| Vec::from_iter(names.iter().map(String::as_str)));
        rows.splice(..0, header.as_deref());
        let text = match self.layout {
            Layout::Table => self.columns.write_slices(&rows),
            Layout::Csv => table::csv_of_slices(&rows)?,
            Layout::Jsonl => rows.iter().map(|row| row[1]).collect(),
        };
        self.text.clear();
        self.ends.clear();
        self.sink.send_blocking(ReplyItem::Text(text))
    }
}
