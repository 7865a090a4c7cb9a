//! The cells of one sheet. Rows and columns count from 0.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use calamine::Dimensions;

use super::SheetRow;
use super::cell::Cell;

/// The most columns that a sheet can have.
const MAX_COLUMNS: u32 = 16_384;

#[derive(Default)]
pub(super) struct Grid {
    /// Only the rows that have a value.
    rows: BTreeMap<u32, Vec<Cell>>,
    /// The first cell with a formula whose result was not saved.
    pub(super) uncalculated: Option<(u32, u32)>,
}

impl Grid {
    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.uncalculated.is_none()
    }

    pub(super) fn set(&mut self, (row, column): (u32, u32), cell: Cell) {
        if !cell.text.is_empty() && column < MAX_COLUMNS {
            *slot(self.rows.entry(row).or_default(), column) = cell;
        }
    }

    pub(super) fn get_mut(&mut self, (row, column): (u32, u32)) -> Option<&mut Cell> {
        self.rows.get_mut(&row)?.get_mut(column as usize)
    }

    /// Gives every cell of a merged area the value that it shows.
    pub(super) fn merge(&mut self, Dimensions { start, end }: Dimensions) {
        let Some(first) = self.get_mut(start).filter(|_| start != end) else { return };
        let shown = Cell { is_merged: true, ..first.clone() };
        for (_, cells) in self.rows.range_mut(start.0..=end.0.max(start.0)) {
            for column in start.1..=end.1.min(MAX_COLUMNS - 1) {
                *slot(cells, column) = shown.clone();
            }
        }
    }

    pub(super) fn into_rows(self) -> Result<impl Iterator<Item = SheetRow>> {
        if let Some((row, column)) = self.uncalculated {
            bail!(
                "cell {}{} has a formula without a saved result; open the workbook in a \
                 spreadsheet program, and save it",
                column_name(column as usize),
                row.saturating_add(1)
            );
        }
        Ok(self.rows.into_iter().map(|(row, cells)| (row.saturating_add(1), cells)))
    }
}

fn slot(cells: &mut Vec<Cell>, column: u32) -> &mut Cell {
    let column = column as usize;
    cells.resize(cells.len().max(column + 1), Cell::default());
    &mut cells[column]
}

/// The letters of a column, such as `A` for 0 and `AA` for 26.
pub fn column_name(index: usize) -> String {
    let prefix = (index / 26).checked_sub(1).map(column_name).unwrap_or_default();
    format!("{prefix}{}", char::from(b'A' + (index % 26) as u8))
}
