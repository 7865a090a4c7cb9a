//! Formats rows as a terminal table or as CSV, escaping cells so that neither a terminal nor a
//! spreadsheet interprets them.

use std::borrow::Cow;

use crate::terminal::{is_plain_ascii, is_unsafe_char, sanitize};

/// A column is padded to its widest cell, up to this width.
const MAX_WIDTH: usize = 60;

/// Writes aligned columns. The first call fixes the widths, so later rows can be streamed.
#[derive(Default)]
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn write(&mut self, rows: &[Vec<String>]) -> String {
        with_slices(rows, |rows| self.write_slices(rows))
    }

    /// Like [`write`](Self::write), for cells that share their memory.
    pub fn write_slices(&mut self, rows: &[&[&str]]) -> String {
        if self.0.is_empty() {
            let width = |column: usize| {
                rows.iter().map(|row| row[column].chars().count().min(MAX_WIDTH)).max()
            };
            self.0 = (0..rows.first().map_or(0, |row| row.len())).filter_map(width).collect();
        }
        let (mut text, spaces) = (String::new(), " ".repeat(MAX_WIDTH + 2));
        for row in rows {
            for (cell, width) in row.iter().zip(&self.0) {
                let (cell, chars) = match is_plain_ascii(cell) {
                    true => (Cow::Borrowed(*cell), cell.len()),
                    false => (sanitize(cell), cell.chars().count()),
                };
                text.push_str(&cell);
                text.push_str(&spaces[..width.saturating_sub(chars) + 2]);
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

pub fn csv(rows: &[Vec<String>]) -> anyhow::Result<String> {
    with_slices(rows, csv_of_slices)
}

/// Like [`csv`], for cells that share their memory.
pub fn csv_of_slices(rows: &[&[&str]]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        row.iter().try_for_each(|cell| writer.write_field(escape_cell(cell).as_bytes()))?;
        writer.write_record(None::<&[u8]>)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn with_slices<T>(rows: &[Vec<String>], write: impl FnOnce(&[&[&str]]) -> T) -> T {
    let cells = Vec::from_iter(rows.iter().flatten().map(String::as_str));
    let mut rest = &cells[..];
    write(&Vec::from_iter(rows.iter().filter_map(|row| rest.split_off(..row.len()))))
}

/// Prefixes an apostrophe to a cell that a spreadsheet would treat as a formula, unless it is a
/// number. Control characters other than line breaks and tabs become `?`.
fn escape_cell(cell: &str) -> Cow<'_, str> {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@'])
        && !cell.parse::<f64>().is_ok_and(f64::is_finite);
    let is_kept = |c| matches!(c, '\n' | '\r' | '\t' | '\u{2028}' | '\u{2029}');
    let text = match is_plain_ascii(cell) {
        true => Cow::Borrowed(cell),
        false => cell.replace(|c| is_unsafe_char(c) && !is_kept(c), "?").into(),
    };
    if is_formula { format!("'{text}").into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(rows: &[[&str; 2]]) -> Vec<Vec<String>> {
        rows.iter().map(|row| row.map(str::to_owned).to_vec()).collect()
    }

    #[test]
    fn a_formula_or_an_escape_in_a_cell_stays_text() {
        let text =
            csv(&rows(&[["=1+1", "-5"], [" @SUM(A1)", "-2+3"], ["a,\"b\"", "\u{1b}[2J"]])).unwrap();
        assert_eq!(text, "'=1+1,-5\n' @SUM(A1),'-2+3\n\"a,\"\"b\"\"\",?[2J\n");
    }

    #[test]
    fn later_rows_keep_the_widths_of_the_first() {
        let mut columns = Columns::default();
        assert_eq!(columns.write(&rows(&[["id", "env"], ["vm-1", ""]])), "id    env\nvm-1\n");
        assert_eq!(columns.write(&rows(&[["é", "a\nb"]])), "é     a?b\n");
    }
}
