//! Parses CSV and TSV tables as people and spreadsheets save them. The header is the first row that
//! has the id column, and the delimiter is the one that reveals that column.

use brine_wire::limits;

use super::error::{LineNumber, ReadError};
use super::header::{Header, MAX_TITLE_LINES, missing_column};
use super::id_field::IdField;
use super::records::{Emit, pack_text};
use super::row::{ParseError, Row};
use super::text::TextBuffer;

const DELIMITERS: [u8; 4] = *b",\t;|";

/// `default_delimiter` is used if the header does not reveal one.
pub(crate) fn read(
    text: &mut TextBuffer<'_>,
    default_delimiter: u8,
    id_field: &IdField,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    let table = Table::find(text, default_delimiter, id_field)?;
    let (mut row, mut packed, mut first) = (Row::default(), Vec::new(), None);
    while !(text.ended() && text.rest().is_empty()) {
        let line_number = text.line_number();
        let at = |why| ReadError::AtLine(line_number, why);
        let len =
            row.read(text, table.delimiter)?.map_err(|parse_error| at(parse_error.to_string()))?;
        if memchr::memchr(0, &text.rest()[..len]).is_some() {
            return Err(at(
                "it holds a NUL byte, so the file may have been truncated by a crash".into()
            ));
        }
        text.consume(len);
        if is_blank(&row) || (first.is_none() && is_separator_line(&row)) {
            continue;
        }
        if first.is_some() {
            table.header.ensure_no_total(&row).map_err(at)?;
        }
        table.check_width(
            (line_number, row.len()),
            *first.get_or_insert((line_number, row.len())),
        )?;
        if row.len() > table.header.names.len()
            && row.cells().skip(table.header.names.len()).any(|cell| !cell.is_empty())
        {
            return Err(at(table.width_error(row.len())));
        }
        let id = table.header.pack(&row, &mut packed, |packed, _, cell| pack_text(packed, cell));
        emit(&id.map_err(at)?, &packed, line_number.into())?;
    }
    Ok(())
}

struct Table<'a> {
    delimiter: u8,
    header: Header<'a>,
    /// The number of columns, excluding unnamed ones at the end.
    min_width: usize,
}

/// A line that may be the header, split by one delimiter.
struct HeaderCandidate {
    line_number: LineNumber,
    delimiter: u8,
    row: Row,
    len: usize,
    has_id: bool,
    /// How many of its cells are not empty.
    filled_cells: usize,
    /// Whether a space follows a delimiter, as in prose.
    is_spaced: bool,
}

impl<'a> Table<'a> {
    /// Finds the header, and consumes it and everything above it.
    fn find(
        text: &mut TextBuffer<'_>,
        default_delimiter: u8,
        id_field: &'a IdField,
    ) -> Result<Self, ReadError> {
        let mut delimiters = [&[default_delimiter][..], &DELIMITERS].concat();
        let (mut widest, mut first_error) = (None::<HeaderCandidate>, None);
        let (mut lines_above, mut last, mut hint) = (0, LineNumber(0), String::new());
        for _ in 0..MAX_TITLE_LINES {
            let Some(&start) = text.peek_non_whitespace(1)?.first() else { break };
            let line = match HeaderCandidate::read(text, &delimiters, id_field)? {
                Ok(line) if line.len > limits::RECORD_BYTES => {
                    let why = "the line has more than 1 MiB, which is too long for a header";
                    return Err(ReadError::AtLine(line.line_number, why.into()));
                }
                Ok(line) => line,
                Err(parse_error) => {
                    first_error.get_or_insert(ReadError::AtLine(
                        text.line_number(),
                        parse_error.to_string(),
                    ));
                    let len = text.line_len()?;
                    text.consume(len);
                    continue;
                }
            };
            let declared = declared_delimiter(&text.rest()[..line.len]);
            text.consume(line.len);
            if let Some(delimiter) = declared {
                delimiters = vec![delimiter];
            } else if line.has_id {
                // If an earlier row is as wide, this line is data, such as the country code ID.
                let is_separated = lines_above == 1 && last.0 + 1 < line.line_number.0;
                if let Some(above) = widest
                    .as_ref()
                    .filter(|it| !is_separated && it.could_be_header_of(&line, id_field))
                {
                    hint = format!(
                        "; or if line {} is the header, begin line {} with #",
                        line.line_number.0, above.line_number.0
                    );
                    break;
                }
                return Self::new(&line, id_field)
                    .map_err(|why| ReadError::AtLine(line.line_number, why));
            } else if start != b'#' && line.filled_cells > 0 {
                (lines_above, last) = (lines_above + 1, line.line_number);
                if widest.as_ref().is_none_or(|above| line.filled_cells > above.filled_cells) {
                    widest = Some(line);
                }
            }
        }
        Err(match (first_error, widest) {
            (Some(ReadError::AtLine(line_number, why)), widest)
                if widest.as_ref().is_none_or(|line| line_number < line.line_number) =>
            {
                ReadError::AtLine(line_number, why)
            }
            (_, widest) => {
                let found = Vec::from_iter(widest.iter().flat_map(|line| line.row.cells()));
                if found.first().is_some_and(|cell| looks_like_yaml(cell)) {
                    hint += "; or if it is YAML, add `format: yaml`";
                }
                let why = missing_column(&id_field.first, &mut found.into_iter()) + &hint;
                ReadError::AtLine(widest.map_or(LineNumber(1), |line| line.line_number), why)
            }
        })
    }

    fn new(line: &HeaderCandidate, id_field: &'a IdField) -> Result<Self, String> {
        let header = Header::new(line.row.cells(), id_field)?;
        let min_width =
            header.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok(Self { delimiter: line.delimiter, header, min_width })
    }

    /// Checks a row's width. Each argument is a line number and a cell count. Empty cells beyond
    /// the header are allowed only if every row has them, since in a single row they indicate an
    /// unquoted delimiter.
    fn check_width(
        &self,
        row: (LineNumber, usize),
        first: (LineNumber, usize),
    ) -> Result<(), ReadError> {
        let (line_number, cells) = match (row.1, first.1) {
            (cells, _) if cells < self.min_width => row,
            (cells, first_cells) if cells == first_cells => return Ok(()),
            (cells, _) if cells > self.header.names.len() => row,
            (_, first_cells) if first_cells > self.header.names.len() => first,
            _ => return Ok(()),
        };
        Err(ReadError::AtLine(line_number, self.width_error(cells)))
    }

    fn width_error(&self, cells: usize) -> String {
        let delimiter = char::from(self.delimiter);
        let fix = if cells < self.min_width {
            "add the missing cells, or remove the row".to_owned()
        } else {
            format!("put quotes around a cell that holds {delimiter:?}")
        };
        format!("the header has {} cells, and this row has {cells}; {fix}", self.min_width)
    }
}

impl HeaderCandidate {
    /// Splits the next line with the best delimiter: preferably one that reveals the id column,
    /// then the one that gives the most cells.
    fn read(
        text: &mut TextBuffer<'_>,
        delimiters: &[u8],
        id_field: &IdField,
    ) -> Result<Result<Self, ParseError>, ReadError> {
        let mut best = None::<Result<Self, ParseError>>;
        for &delimiter in delimiters {
            let mut row = Row::default();
            let line = row.read(text, delimiter)?.map(|len| {
                let has_id = row.cells().any(|cell| id_field.first.matches(cell.trim()));
                let filled_cells = row.cells().filter(|cell| !cell.is_empty()).count();
                let is_spaced = text.rest()[..len].windows(2).any(|pair| pair == [delimiter, b' ']);
                Self {
                    line_number: text.line_number(),
                    delimiter,
                    row,
                    len,
                    has_id,
                    filled_cells,
                    is_spaced,
                }
            });
            // A parse error ranks above a delimiter that does not occur in the line at all.
            let score = |line: &Result<Self, ParseError>| match line {
                Ok(line) => (line.has_id, line.row.len(), 0),
                Err(_) => (false, 1, 1),
            };
            if best.as_ref().is_none_or(|best| score(&line) > score(best)) {
                best = Some(line);
            }
        }
        Ok(best.expect("there is a delimiter"))
    }

    /// Whether this line, which has no id column, looks more like the header for the row `below`
    /// than like a title.
    fn could_be_header_of(&self, below: &Self, id_field: &IdField) -> bool {
        match below.filled_cells {
            _ if self.is_spaced && !below.is_spaced => false,
            1 => {
                self.filled_cells > 1 && self.row.len() == below.row.len()
                    || self.filled_cells == 1
                        && !below.row.cells().any(|cell| cell == id_field.first.name())
            }
            filled => self.filled_cells >= filled && self.delimiter == below.delimiter,
        }
    }
}

/// Reads Excel's `sep=;` line.
fn declared_delimiter(line: &[u8]) -> Option<u8> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_prefix(b"\"").and_then(|line| line.strip_suffix(b"\"")).unwrap_or(line);
    let (key, [delimiter, padding @ ..]) = line.split_at_checked(4)? else { return None };
    let is_declaration = key.eq_ignore_ascii_case(b"sep=")
        && (delimiter.is_ascii_punctuation() || *delimiter == b'\t')
        && *delimiter != b'"'
        && padding.iter().all(|byte| byte == delimiter || *byte == b' ');
    is_declaration.then_some(*delimiter)
}

/// Whether the row is empty, or consists only of delimiters of any kind.
fn is_blank(row: &Row) -> bool {
    let is_filler = |byte| DELIMITERS.contains(&byte) || byte == b' ';
    row.cells().all(|cell| cell.is_empty() || (row.len() == 1 && cell.bytes().all(is_filler)))
}

fn looks_like_yaml(line: &str) -> bool {
    line.starts_with('-') || line.ends_with(':') || line.contains(": ")
}

/// Whether this is the line of dashes that Markdown and SQL clients put under a header.
fn is_separator_line(row: &Row) -> bool {
    row.cells().all(|cell| cell.bytes().all(|byte| b"-+:".contains(&byte)))
        && row.cells().any(|cell| cell.contains("--"))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use crate::resources::sources::tests::{assert_refused, read};

    #[test]
    fn tables_as_people_save_them_read_like_a_clean_one() {
        let expected =
            json!({"007": {"env": "prod", "size": "1.50"}, "b": {"env": "", "size": "2"}});
        for text in [
            "id,env,size\n007,prod,1.50\nb,,2\n",
            "id,env,size\n007,prod,1.50\n;;;\n\"\",\"\"\nb,,2\n",
            "id;env;size\n;;\n007;prod;1.50\n\nb;;2\n;;;\n",
            "id\tenv\tsize\n007\tprod\t1.50\n\t\t\nb\t\t2\n",
            "env|size|ID\nprod|1.50|007\n|2|b\n",
            "| id | env | size |\n|---|:--|--:|\n| 007 | prod | 1.50 |\n| b | | 2 |\n",
            "sep=^\nid^env^size\n007^prod^1.50\nb^^2\n",
            "\"sep=;\"\nid;env;size\n007;prod;1.50\nb;;2\n",
            "\"Our\" machines\nAs of May 1, 2026,\n,,\nid,env,size\n007,prod,1.50\nb,,2\n",
            "[Machines]\n# by a, b, c, d\nid,env,size\n007,prod,1.50\nb,,2\n",
            " Id ,\u{a0}env, \" size \" \n007 , \"prod\", 1.50\nb , , 2\n",
            ",id,env,size,,\n,007,prod,1.50,,\n,b,,2\n",
            "id,env,size\n007,prod,1.50,\nb,,2,\n",
        ] {
            assert_eq!(read("vms.csv", text).as_ref(), Ok(&expected), "{text:?}");
        }
    }

    #[test]
    fn quotes_keep_delimiters_line_ends_and_spaces() {
        let text = "id,note\r\na,\" x, \"\"y\"\"\r\nz\"\r\nb,5\" disk; new|old\r\n";
        let expected = json!({"a": {"note": " x, \"y\"\r\nz"}, "b": {"note": "5\" disk; new|old"}});
        assert_eq!(read("vms.csv", text), Ok(expected));
        let text = "id\tnote, long\na\t\"big\" disk\nb\t\"x\ty\"\n";
        let expected = json!({"a": {"note, long": "\"big\" disk"}, "b": {"note, long": "x\ty"}});
        assert_eq!(read("vms", text), Ok(expected));
    }

    #[test]
    fn a_resource_may_be_named_total() {
        let expected = json!({"Total": {"a": "1"}, "total": {"a": "x"}});
        assert_eq!(read("vms", "id,a\nTotal,1\ntotal,x\n"), Ok(expected));
    }

    #[test]
    fn one_column_is_a_table() {
        assert_eq!(read("vms", "Machines\nid\na b\nc;d\n"), Ok(json!({"a b": {}, "c;d": {}})));
    }

    #[test]
    fn a_broken_or_ambiguous_table_is_refused_with_its_line() {
        for (text, why) in [
            (
                "id,a\n1,\"x\ny\"\n2,\"open\n3,z\n",
                "line 4: the quote that opens cell 2 is never closed",
            ),
            ("id,a\n1,\"open\n2,\"z\"\n", "line 2: cell 2 goes on after its closing quote"),
            ("id,\"a\n1,x\n", "line 1: the quote that opens cell 2 is never closed"),
            ("id,a\n1,x\n2\n", "line 3: the header has 2 cells, and this row has 1; add"),
            ("id,a\n1,x,y\n", "line 2: the header has 2 cells, and this row has 3; put quotes"),
            ("id,a,b\n1,x,\n2,Doe, J,\n", "line 3: the header has 3 cells, and this row has 4"),
            ("id,a,b\n2,Doe, J,\n1,x,\n", "line 2: the header has 3 cells, and this row has 4"),
            ("id,,b\n1,x,y\n", "line 2: column 2 holds \"x\" but has no name"),
            ("id,a, a\n", "line 1: two columns are named \"a\""),
            ("ID,Id\n", "line 1: both \"ID\" and \"Id\" could be the id"),
            ("id,a\n1,x\n\u{feff}id,a\n", "line 3: the header is repeated"),
            ("id,a,n\n1,x,2\nTotal,,2\n", "line 3: this row looks like a total"),
            ("id,a\n,x\n", "line 2: the id is not valid: it is empty"),
            (
                "VMs\nname;env\na;b\n",
                "line 2: there is no column \"id\"; set id_field to the one that names each row (found \"name\", \"env\")",
            ),
            ("name,country\na,ID\nb,US\n", "line 1: there is no column \"id\""),
            ("country\nID\nUS\n", "line 1: there is no column \"id\""),
        ] {
            assert_refused(read("vms.csv", text), why);
        }
    }
}
