//! Makes records of the rows of a workbook's sheet, by the rules for any table.

use std::io::{self, BufRead, BufReader};

use brine_convert::{Cell, CellKind, SheetRow, column_name};

use super::converter::Converter;
use super::error::{Location, ReadError};
use super::header::{Header, MAX_TITLE_LINES, missing_column};
use super::id_field::IdField;
use super::json::pack_literal;
use super::records::{Emit, pack_text};
use super::row::Row;

type Rows<'a> = dyn Iterator<Item = Result<SheetRow, ReadError>> + 'a;

pub(super) fn read(
    converter: Converter,
    id_field: &IdField,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    let mut rows = BufReader::new(converter).lines().map(|line| -> Result<SheetRow, ReadError> {
        Ok(serde_json::from_str(&line?).map_err(io::Error::from)?)
    });
    let (header, mut packed) = (find_header(&mut rows, id_field)?, Vec::new());
    for (index, row) in rows.enumerate() {
        let (number, mut cells) = row?;
        let location = Location::row(number.into());
        let at = |why| ReadError::At(location, why);
        cells.resize(cells.len().max(header.names.len()), Cell::default());
        check(&header, &cells, number).map_err(at)?;
        let row = Row::of(cells.iter().map(|cell| cell.text.as_str()));
        if index > 0 {
            header.ensure_no_total(&row).map_err(at)?;
        }
        let pack_cell = |packed: &mut Vec<u8>, column: usize, text: &str| match cells[column].kind {
            CellKind::Literal => pack_literal(packed, text),
            CellKind::Text | CellKind::Error => pack_text(packed, text),
        };
        let id = header.pack(&row, &mut packed, pack_cell).map_err(at)?;
        emit(&id, &packed, location)?;
    }
    Ok(())
}

/// Consumes the rows up to the first that has the id column, unless an earlier one is as wide.
fn find_header<'a>(rows: &mut Rows<'_>, id_field: &'a IdField) -> Result<Header<'a>, ReadError> {
    let (mut widest, mut hint) = (None::<SheetRow>, String::new());
    for row in rows.take(MAX_TITLE_LINES) {
        let (number, cells) = row?;
        let above = widest.as_ref().map_or(0, |(_, cells)| width(cells));
        if cells.iter().any(|cell| id_field.first.matches(&cell.text)) {
            if let Some((first, _)) = widest.as_ref().filter(|_| above >= width(&cells).max(2)) {
                hint = format!("; or if row {number} is the header, begin row {first} with #");
                break;
            }
            return Header::new(cells.iter().map(|cell| cell.text.as_str()), id_field)
                .map_err(|why| ReadError::At(Location::row(number.into()), why));
        }
        let is_comment = filled(&cells).next().is_some_and(|text| text.starts_with('#'));
        if width(&cells) > above && !is_comment {
            widest = Some((number, cells));
        }
    }
    let (number, cells) = widest.unwrap_or((1, Vec::new()));
    let why = missing_column(&id_field.first, &mut filled(&cells)) + &hint;
    Err(ReadError::At(Location::row(number.into()), why))
}

fn filled(cells: &[Cell]) -> impl Iterator<Item = &str> {
    cells.iter().map(|cell| cell.text.as_str()).filter(|text| !text.is_empty())
}

/// The number of values in a row. Merged cells count as one.
fn width(cells: &[Cell]) -> usize {
    let runs = cells.chunk_by(|left, right| left.is_merged && left.text == right.text);
    runs.filter(|run| !run[0].text.is_empty()).count()
}

/// Rejects a value that has no column name, and an id that cannot be meant as one.
fn check(header: &Header<'_>, cells: &[Cell], number: u32) -> Result<(), String> {
    for (column, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.text.is_empty()) {
        let is_id = header.id_columns.contains(&column);
        let why = if header.names.get(column).is_none_or(String::is_empty) {
            "has a value, but its column has no name; name it in the header"
        } else if is_id && cell.kind == CellKind::Error {
            "holds an error in place of the id; correct its formula"
        } else if cell.is_merged && header.id_columns == [column] {
            "is merged, so it cannot be an id; give each resource one row, and remove subheadings"
        } else {
            continue;
        };
        return Err(format!("cell {}{number} {why}", column_name(column)));
    }
    Ok(())
}
