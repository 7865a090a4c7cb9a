//! Reads a sheet of an `.xlsx` workbook.

use std::io::Cursor;

use anyhow::Result;
use calamine::{Data, DataRef, Xlsx};

use super::cell::Cell;
use super::grid::Grid;

type Book<'a> = Xlsx<Cursor<&'a [u8]>>;

pub(super) fn read(book: &mut Book<'_>, name: &str) -> Result<Grid> {
    let mut grid = read_values(book, name)?;
    book.merge_cells_by_sheet_name(name)?.into_iter().for_each(|area| grid.merge(area));
    grid.uncalculated = find_uncalculated(book, name)?;
    Ok(grid)
}

fn read_values(book: &mut Book<'_>, name: &str) -> Result<Grid> {
    let (mut grid, mut cells) = (Grid::default(), book.worksheet_cells_reader(name)?);
    while let Some((found, style)) = cells.next_cell_with_style_id()? {
        let mut cell = Cell::new(&Data::from(found.get_value().clone()));
        let format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
        if let Some(code) = format.map(|format| &format.format_code)
            && code.bytes().all(|byte| byte == b'0')
        {
            cell.pad(code.len());
        }
        grid.set(found.get_position(), cell);
    }
    Ok(grid)
}

/// Libraries write a formula without its result, which would otherwise read as an empty cell.
fn find_uncalculated(book: &mut Book<'_>, name: &str) -> Result<Option<(u32, u32)>> {
    let mut cells = book.worksheet_cells_reader(name)?;
    while let Some(cell) = cells.next_cell_with_formula_metadata()? {
        if cell.formula.is_some() && cell.value == DataRef::Empty {
            return Ok(Some(cell.pos));
        }
    }
    Ok(None)
}
