//! Reads one sheet of an `.xlsx` or `.ods` workbook as rows of cells.

mod cell;
mod grid;
mod ods;
mod xlsx;

use std::io::{self, Cursor, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::spelling;
use calamine::{Ods, OdsError, Reader, Sheet, SheetType, SheetVisible, Xlsx};
use zip::ZipArchive;

pub use self::cell::{Cell, CellKind};
use self::grid::Grid;
pub use self::grid::column_name;
use crate::write_line;

/// A row's number, from 1, and its cells from column A on.
pub type SheetRow = (u32, Vec<Cell>);

const MAX_UNPACKED_BYTES: u64 = 256 << 20;

const DAMAGED: &str = "it is not a whole workbook; it may be damaged or half written";
const PASSWORD: &str = "it is protected by a password; save a copy without one";

/// Checks every part of the archive against its checksum, and returns their unpacked size.
pub(crate) fn check_archive(input: &[u8]) -> Result<u64> {
    if !input.starts_with(b"PK") {
        // An encrypted `.xlsx` is a stream of this name in the container that `.xls` uses.
        let name = Vec::from_iter("EncryptedPackage".encode_utf16().flat_map(u16::to_le_bytes));
        ensure!(memchr::memmem::find(input, &name).is_none(), PASSWORD);
        bail!("it is an Excel 97-2003 workbook (.xls); save it as .xlsx");
    }
    let too_large = "it unpacks to more than 256 MiB, the limit for a workbook; CSV has no limit";
    let mut archive = ZipArchive::new(Cursor::new(input)).map_err(|_| anyhow!(DAMAGED))?;
    let mut size = 0;
    for index in 0..archive.len() {
        let part = archive.by_index(index).context(DAMAGED)?;
        ensure!(part.size() <= MAX_UNPACKED_BYTES - size, too_large);
        // The declared size may be false.
        let mut part = part.take(MAX_UNPACKED_BYTES + 1 - size);
        size += io::copy(&mut part, &mut io::sink()).context(DAMAGED)?;
        ensure!(size <= MAX_UNPACKED_BYTES, too_large);
    }
    Ok(size)
}

pub(crate) fn write_rows(input: &[u8], sheet: Option<&str>, out: &mut dyn Write) -> Result<()> {
    let mut archive = ZipArchive::new(Cursor::new(input)).context(DAMAGED)?;
    let has = |name| archive.index_for_name(name).is_some();
    let grid = if has("mimetype") {
        ensure!(!has("encrypted-package"), PASSWORD);
        let mut book = Ods::new(Cursor::new(input)).map_err(|error| match error {
            OdsError::Password => anyhow!(PASSWORD),
            other => anyhow!("it cannot be read as an .ods workbook: {other}"),
        })?;
        let sheets = book.sheets_metadata().to_vec();
        choose(&sheets, sheet, &mut |index| ods::read(&mut book, &mut archive, index))?
    } else {
        ensure!(!has("xl/workbook.bin"), "it is a binary workbook (.xlsb); save it as .xlsx");
        ensure!(has("[Content_Types].xml"), "it is a zip archive, and not a workbook; unpack it");
        let mut book = Xlsx::new(Cursor::new(input))
            .map_err(|why| anyhow!("it cannot be read as an .xlsx workbook: {why}"))?;
        let sheets = book.sheets_metadata().to_vec();
        choose(&sheets, sheet, &mut |index| xlsx::read(&mut book, &sheets[index].name))?
    };
    grid.into_rows()?.try_for_each(|row| write_line(out, &row))
}

/// Reads the sheet that is named `wanted`, or else the only visible one that is not empty.
fn choose(
    sheets: &[Sheet],
    wanted: Option<&str>,
    read: &mut dyn FnMut(usize) -> Result<Grid>,
) -> Result<Grid> {
    let names = || sheets.iter().map(|sheet| sheet.name.as_str());
    if let Some(wanted) = wanted {
        let folded = |name: &str| name.trim().to_lowercase();
        let exact = names().position(|name| name == wanted);
        let Some(index) = exact.or_else(|| names().position(|name| folded(name) == folded(wanted)))
        else {
            let hint = spelling::suggestion(wanted, &Vec::from_iter(names()));
            bail!("there is no sheet {wanted:?}; {hint}");
        };
        let grid = read(index)?;
        ensure!(!grid.is_empty(), "the sheet {wanted:?} is empty, and has not even a header");
        return Ok(grid);
    }
    let (mut filled, mut last) = (Vec::new(), None);
    for (index, sheet) in sheets.iter().enumerate() {
        if sheet.visible == SheetVisible::Visible && sheet.typ == SheetType::WorkSheet {
            let grid = read(index)?;
            if !grid.is_empty() {
                filled.push(&sheet.name);
                last = Some(grid);
            }
        }
    }
    if let [first, _, ..] = filled[..] {
        let first = first.replace('\'', "''");
        bail!("it has the sheets {filled:?}; choose one with a line such as `sheet: '{first}'`");
    }
    last.context("its visible sheets are empty, and have not even a header")
}
