//! The header of a table, which turns each row into a record.

use std::borrow::Cow;
use std::collections::HashSet;

use super::error::{quoted, quoted_list};
use super::id_field::{FieldName, IdField};
use super::records::{expect_written, pack_text};
use super::row::Row;

/// The maximum number of title and note lines above a header.
pub(super) const MAX_TITLE_LINES: usize = 50;

const TOTALS: [&str; 4] = ["total", "totals", "subtotal", "grand total"];

pub(super) struct Header<'a> {
    /// The column names. A column without a name must be empty in every row.
    pub(super) names: Vec<String>,
    /// The column of each part of the id.
    pub(super) id_columns: Vec<usize>,
    id_field: &'a IdField,
    keeps_id: bool,
    /// How many columns are grains.
    grain_count: u32,
}

impl<'a> Header<'a> {
    pub(super) fn new<'n>(
        cells: impl Iterator<Item = &'n str>,
        id_field: &'a IdField,
    ) -> Result<Self, String> {
        let names: Vec<_> = cells.map(|name| name.trim().to_owned()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|&name| !name.is_empty() && !seen.insert(name)) {
            return Err(format!("two columns are named {}; rename or remove one", quoted(name)));
        }
        let column_of = |part: &FieldName| {
            let matching: Vec<_> =
                (0..names.len()).filter(|&at| part.matches(&names[at])).collect();
            let column = part.choose(&matching, |&at| &names[at])?.copied();
            column.ok_or_else(|| missing_column(part, &mut names.iter().map(String::as_str)))
        };
        let id_columns = id_field.parts().map(column_of).collect::<Result<Vec<_>, String>>()?;
        let keeps_id = id_field.is_kept || id_columns.len() > 1;
        let grain_count = seen.len() as u32 - u32::from(!keeps_id);
        Ok(Self { names, id_columns, id_field, keeps_id, grain_count })
    }

    /// Packs a row's grains, each by `pack_cell` with its column, and returns its id.
    pub(super) fn pack<'r>(
        &self,
        row: &'r Row,
        packed: &mut Vec<u8>,
        pack_cell: impl Fn(&mut Vec<u8>, usize, &str),
    ) -> Result<Cow<'r, str>, String> {
        packed.clear();
        expect_written(rmp::encode::write_map_len(packed, self.grain_count));
        let (mut id, id_column) = ("", self.id_columns[0]);
        for (column, cell) in row.cells().enumerate() {
            if column == id_column {
                id = cell;
            }
            match self.names.get(column) {
                _ if column == id_column && !self.keeps_id => {}
                Some(name) if !name.is_empty() => {
                    pack_text(packed, name);
                    pack_cell(packed, column, cell);
                }
                _ if cell.is_empty() => {}
                _ => {
                    let (column, cell) = (column + 1, quoted(cell));
                    return Err(format!(
                        "column {column} holds {cell} but has no name; name it in the header"
                    ));
                }
            }
        }
        if row.cells().zip(&self.names).all(|(cell, name)| cell.trim() == name) {
            return Err("the header is repeated here; remove this row".into());
        }
        if self.id_columns.len() == 1 {
            return Ok(id.into());
        }
        let parts = self.id_columns.iter().map(|&column| row.cells().nth(column).unwrap_or(""));
        self.id_field.join(&Vec::from_iter(parts)).map(Cow::Owned)
    }

    /// Fails on a spreadsheet's totals row: a label such as "Total", and no other words.
    pub(super) fn ensure_no_total(&self, row: &Row) -> Result<(), String> {
        let label = row.cells().nth(self.id_columns[0]).unwrap_or("").trim_end_matches(':');
        if row.len() > 1
            && TOTALS.iter().any(|total| label.eq_ignore_ascii_case(total))
            && row.cells().filter(|cell| cell.contains(char::is_alphabetic)).count() == 1
        {
            let why = "this row looks like a total; remove it, or move it up to be the first row \
                       if it is a resource";
            return Err(why.into());
        }
        Ok(())
    }
}

pub(super) fn missing_column(name: &FieldName, found: &mut dyn Iterator<Item = &str>) -> String {
    format!(
        "there is no column {}; set id_field to the one that names each row (found {})",
        quoted(name.name()),
        quoted_list(found.filter(|cell| !cell.is_empty())),
    )
}
