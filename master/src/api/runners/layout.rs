//! The formats in which runners list rows.

use anyhow::Result;
use brine_runtime::python;
use brine_runtime::table::{self, Columns};
use brine_runtime::terminal::escape_json;
use brine_wire::value::Value;
use serde::Deserialize;

/// A cell's memory use, excluding its text.
const CELL_OVERHEAD: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Layout {
    Table,
    Csv,
    Jsonl,
}

impl Layout {
    /// The layout that `format=` names, or else the one that suits `--out`.
    pub(super) fn choose(format: Option<Self>, wants_json: bool) -> Self {
        format.unwrap_or(if wants_json { Self::Jsonl } else { Self::Table })
    }
}

/// The rows that are not yet sent. For JSON Lines, a row has one cell: the whole line.
pub(super) struct Page {
    pub(super) layout: Layout,
    /// The first page decides them.
    widths: Columns,
    rows: Vec<Vec<String>>,
    bytes: usize,
}

impl Page {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout, widths: Columns::default(), rows: Vec::new(), bytes: 0 }
    }

    pub(super) fn with_header(layout: Layout, columns: &[&str]) -> Self {
        let mut page = Self::new(layout);
        if layout != Layout::Jsonl {
            page.push(columns.iter().map(|&name| name.to_owned()).collect());
        }
        page
    }

    /// JSON Lines has the whole map, and the other layouts only `columns`.
    pub(super) fn push_map(&mut self, map: &Value, columns: &[&str]) {
        self.push(match self.layout {
            Layout::Jsonl => vec![escape_json(&map.to_string()).into_owned()],
            _ => columns.iter().map(|&column| cell_text(map[column].clone())).collect(),
        });
    }

    pub(super) fn push(&mut self, cells: Vec<String>) {
        self.bytes += cells.iter().map(|cell| CELL_OVERHEAD + cell.len()).sum::<usize>();
        self.rows.push(cells);
    }

    /// The memory that the rows take.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the rows as text, and starts the next page.
    pub(super) fn take(&mut self) -> Result<String> {
        let rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
        Ok(match self.layout {
            Layout::Table => self.widths.write(&rows),
            Layout::Csv => table::csv(&rows)?,
            Layout::Jsonl => rows.iter().flat_map(|row| [row[0].as_str(), "\n"]).collect(),
        })
    }
}

/// A value in a table or in CSV.
pub(super) fn cell_text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        Value::Array(_) | Value::Object(_) => value.to_string(),
        scalar => python::text(&scalar),
    }
}
