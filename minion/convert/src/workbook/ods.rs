//! Reads a sheet of an `.ods` workbook. calamine gives its values, but not its merged cells or how
//! numbers are shown, which come from a second pass over the XML.

use std::io::{BufRead, BufReader, Cursor};

use anyhow::Result;
use calamine::{Dimensions, Ods, Reader};
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::cell::{Cell, CellKind};
use super::grid::Grid;

pub(super) fn read(
    book: &mut Ods<Cursor<&[u8]>>,
    archive: &mut ZipArchive<Cursor<&[u8]>>,
    sheet: usize,
) -> Result<Grid> {
    let name = book.sheets_metadata()[sheet].name.clone();
    let (range, mut grid) = (book.worksheet_range(&name)?, Grid::default());
    let (top, left) = range.start().unwrap_or_default();
    for (row, column, data) in range.used_cells() {
        grid.set((top + row as u32, left + column as u32), Cell::new(data));
    }
    apply_layout(&mut BufReader::new(archive.by_name("content.xml")?), sheet, &mut grid)?;
    Ok(grid)
}

fn apply_layout(content: &mut dyn BufRead, sheet: usize, grid: &mut Grid) -> Result<()> {
    let mut xml = quick_xml::Reader::from_reader(content);
    xml.config_mut().expand_empty_elements = true;
    let (mut buffer, mut tables, mut merged) = (Vec::new(), 0, Vec::new());
    // One element may stand for several equal rows or cells.
    let (mut rows, mut columns) = (0..0_u32, 0..0_u32);
    let mut lacks_result = false;
    loop {
        buffer.clear();
        match xml.read_event_into(&mut buffer)? {
            Event::Eof => break,
            Event::Start(tag) if tag.name().as_ref() == "table:table" => tables += 1,
            _ if tables != sheet + 1 => {}
            Event::Start(tag) => match tag.name().as_ref() {
                "table:table-row" => {
                    let repeats = count(&tag, "table:number-rows-repeated")?;
                    (rows, columns) = (rows.end..rows.end.saturating_add(repeats), 0..0);
                }
                "table:table-cell" | "table:covered-table-cell" => {
                    let repeats = count(&tag, "table:number-columns-repeated")?;
                    columns = columns.end..columns.end.saturating_add(repeats);
                    let start = (rows.start, columns.start);
                    let end = (
                        start.0.saturating_add(count(&tag, "table:number-rows-spanned")? - 1),
                        start.1.saturating_add(count(&tag, "table:number-columns-spanned")? - 1),
                    );
                    merged.extend((start != end).then_some(Dimensions { start, end }));
                    lacks_result = tag.try_get_attribute("table:formula")?.is_some()
                        && tag.try_get_attribute("office:value-type")?.is_none();
                }
                // A formula whose result is empty text has only an empty paragraph.
                "text:p" => lacks_result = false,
                _ => {}
            },
            Event::End(tag) if lacks_result && tag.name().as_ref() == "table:table-cell" => {
                grid.uncalculated.get_or_insert((rows.start, columns.start));
            }
            Event::Text(text) => {
                let shown = text.xml10_content();
                let is_padded =
                    shown.starts_with('0') && shown.bytes().all(|it| it.is_ascii_digit());
                let is_boolean = shown == "TRUE" || shown == "FALSE";
                if is_padded || is_boolean {
                    for at in rows.clone().flat_map(|row| columns.clone().map(move |it| (row, it)))
                    {
                        match grid.get_mut(at) {
                            Some(cell) if is_padded => cell.pad(shown.len()),
                            // LibreOffice stores the booleans of a converted workbook as 1 and 0.
                            Some(cell) if cell.kind == CellKind::Literal => {
                                cell.text = shown.to_lowercase()
                            }
                            _ => {}
                        }
                    }
                }
            }
            _ => {}
        }
    }
    merged.into_iter().for_each(|area| grid.merge(area));
    Ok(())
}

/// An attribute that counts rows or columns, and is 1 by default.
fn count(tag: &BytesStart<'_>, name: &str) -> Result<u32> {
    let found = tag.try_get_attribute(name)?;
    Ok(found.and_then(|attribute| attribute.value.parse().ok()).unwrap_or(1).max(1))
}
