//! Wraps the `libyaml-safer` event parser, and guards against the inputs on which it panics.

use std::io::{BufReader, Chain, Read};

use libyaml_safer::{Encoding, EventData, Mark, Parser, ScalarStyle};

use super::{Position, YamlError};
use crate::panics;

pub(super) struct Events<'a> {
    parser: Parser<BufReader<Chain<&'a [u8], &'static [u8]>>>,
    text: &'a str,
    newline_added: bool,
    /// Where the last event began.
    at: Position,
}

impl<'a> Events<'a> {
    pub(super) fn new(text: &'a str, file: usize) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // The parser panics if the text ends inside a block scalar or an escape.
        let newline_added = !text.ends_with(['\n', '\r']);
        let ending: &[u8] = if newline_added { b"\n" } else { b"" };
        let mut parser = Parser::new();
        parser.set_encoding(Encoding::Utf8);
        parser.set_input(BufReader::new(text.as_bytes().chain(ending)));
        Self { parser, text, newline_added, at: Position { file, line: 1, column: 1 } }
    }

    pub(super) fn next(&mut self) -> Result<(EventData, Position), YamlError> {
        // The parser panics on a tag followed by a comma (`[!a, b]`), which cannot be detected in
        // advance without parsing.
        let mut event = match panics::catch_silently(|| self.parser.parse()) {
            Ok(parsed) => parsed.map_err(|error| self.to_yaml_error(&error))?,
            Err(_) => {
                return Err(self
                    .at
                    .error("cannot parse past this point; is a tag missing its value?"));
            }
        };
        if let EventData::Scalar { value, style, .. } = &mut event.data
            && matches!(style, ScalarStyle::Literal | ScalarStyle::Folded)
            && self.newline_added
            && event.end_mark.index > self.text.len() as u64
            && self.added_newline_is_in(value, event.start_mark)
        {
            value.pop();
        }
        self.at = self.position(event.start_mark);
        Ok((event.data, self.at))
    }

    /// Whether a block scalar that runs to the end of the text includes the added newline. It does
    /// not if the last line is only indentation, unless the header has the `+` indicator.
    fn added_newline_is_in(&self, value: &str, start: Mark) -> bool {
        let block = self.text.get(start.index as usize..).unwrap_or_default();
        let header = block.split_whitespace().find(|word| word.starts_with(['|', '>']));
        let keeps = header.is_some_and(|header| header.contains('+'));
        let last_line = block.rsplit(['\n', '\r']).next().unwrap_or_default();
        let indent = last_margin(block).saturating_sub(last_margin(value));
        value.ends_with('\n') && (keeps || last_line.len() > indent)
    }

    fn position(&self, mark: Mark) -> Position {
        Position { line: mark.line as usize + 1, column: mark.column as usize + 1, ..self.at }
    }

    fn to_yaml_error(&self, error: &libyaml_safer::Error) -> YamlError {
        let at = error.problem_mark().map_or_else(|| self.first_control(), |at| self.position(at));
        let context = error.context().zip(error.context_mark());
        let context =
            context.map(|(context, start)| format!(" {context} from line {}", start.line + 1));
        let (context, hint) =
            (context.unwrap_or_default(), self.whitespace_hint(at).unwrap_or_default());
        at.error(format!("{}{context}{hint}", error.problem()))
    }

    /// A hint about a tab or a non-ASCII space near an error. In a key, such a space causes an
    /// error only on the next line.
    fn whitespace_hint(&self, at: Position) -> Option<String> {
        let mut lines = self.text.lines().zip(1..=at.line).skip(at.line.saturating_sub(2));
        lines.find_map(|(text, line)| {
            if text.trim_start_matches(' ').starts_with('\t') && line == at.line {
                return Some("; indent with spaces, not tabs".into());
            }
            let space = text.chars().find(|c| c.is_whitespace() && !c.is_ascii())?;
            Some(format!(
                "; line {line} has U+{:04X}, which is not a plain space",
                u32::from(space)
            ))
        })
    }

    /// The parser refuses control characters without saying where they are.
    fn first_control(&self) -> Position {
        let refused = |c: char| {
            c.is_control() && !matches!(c, '\t' | '\n' | '\r' | '\u{85}')
                || matches!(c, '\u{fffe}' | '\u{ffff}')
        };
        let found = self.text.lines().zip(1..).find_map(|(text, line)| {
            Some(Position { line, column: text.chars().position(refused)? + 1, ..self.at })
        });
        found.unwrap_or(self.at)
    }
}

/// The indentation of the last non-blank line.
fn last_margin(text: &str) -> usize {
    let mut lines = text.rsplit(['\n', '\r']);
    lines.find_map(|line| line.find(|c| c != ' ')).unwrap_or(0)
}
