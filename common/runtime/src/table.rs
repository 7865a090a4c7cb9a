//! Formats rows as a terminal table or as CSV, escaping cells so that neither a terminal nor a
//! spreadsheet interprets them.

use std::fmt::Write;

use crate::terminal::{is_unsafe_char, sanitize};

/// A column is padded to its widest cell, up to this width.
const MAX_WIDTH: usize = 60;

/// Writes aligned columns. The first call fixes the widths, so later rows can be streamed.
#[derive(Default)]
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn write(&mut self, rows: &[Vec<String>]) -> String {
        if self.0.is_empty() {
            let width = |column: usize| {
                rows.iter().map(|row| row[column].chars().count().min(MAX_WIDTH)).max()
            };
            self.0 = (0..rows.first().map_or(0, Vec::len)).filter_map(width).collect();
        }
        let mut text = String::new();
        for row in rows {
            for (cell, width) in row.iter().zip(&self.0) {
                let _ = write!(text, "{:width$}  ", sanitize(cell));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

pub fn csv(rows: &[Vec<String>]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.iter().map(|cell| escape_cell(cell)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Prefixes an apostrophe to a cell that a spreadsheet would treat as a formula, unless it is a
/// number. Control characters other than line breaks and tabs become `?`.
fn escape_cell(cell: &str) -> String {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number;
    let is_kept = |c| matches!(c, '\n' | '\r' | '\t' | '\u{2028}' | '\u{2029}');
    let text = cell.replace(|c| is_unsafe_char(c) && !is_kept(c), "?");
    if is_formula { format!("'{text}") } else { text }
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
