//! Quotes and folds a string so that YAML 1.1 reads it back unchanged.

use std::fmt::Write;

use super::pad;
use crate::terminal;
use crate::yaml::scalar;

/// A line that is longer than this is folded at its next space.
const WIDTH: usize = 80;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    Key,
    /// May take more lines, at this indent.
    Value {
        indent: usize,
    },
    /// Inside brackets, on one line.
    Flow,
}

#[derive(Clone, Copy, PartialEq)]
enum Quotes {
    None,
    Single,
    Double,
}

pub(super) fn write(buf: &mut String, text: &str, position: Position) {
    // Fast path: most ids are plain words, and there may be millions of them.
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    if is_word && scalar::resolve(text).is_none() {
        return buf.push_str(text);
    }
    let quotes = choose_quotes(text, position);
    let quote = match quotes {
        Quotes::None => "",
        Quotes::Single => "'",
        Quotes::Double => "\"",
    };
    buf.push_str(quote);
    match position {
        Position::Value { indent } => fold(buf, text, quotes, indent),
        Position::Key | Position::Flow => text.chars().for_each(|c| put(buf, c, quotes)),
    }
    buf.push_str(quote);
}

fn choose_quotes(text: &str, position: Position) -> Quotes {
    let has_lines = text.contains('\n');
    if text.contains(|c| c != '\n' && needs_escape(c))
        || has_lines && (position == Position::Flow || text.contains(" \n") || text.contains("\n "))
    {
        return Quotes::Double;
    }
    let is_syntax = text.starts_with(|c| " #,[]{}&*!|>'\"%@`".contains(c))
        || ["- ", "? ", "---", "..."].iter().any(|start| text.starts_with(start))
        || matches!(text, "-" | "?" | "=" | "<<")
        || text.ends_with([' ', ':'])
        || text.contains(": ")
        || text.contains(" #")
        || position == Position::Flow && text.contains([',', '?', ':', '[', ']', '{', '}']);
    if has_lines || is_syntax || !scalar::is_read_as_text(text) {
        return Quotes::Single;
    }
    Quotes::None
}

fn needs_escape(c: char) -> bool {
    terminal::is_unsafe_char(c) || matches!(c, '\u{feff}' | '\u{fffe}'..)
}

fn fold(buf: &mut String, text: &str, quotes: Quotes, indent: usize) {
    let mut column = buf.chars().rev().take_while(|&c| c != '\n').count();
    let mut previous = None;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let next = chars.peek().copied();
        let folds = c == ' '
            && column > WIDTH
            && previous.is_some_and(|previous| previous != ' ')
            && next.is_some_and(|next| next != ' ' || quotes == Quotes::Double);
        if folds {
            buf.push('\n');
            pad(buf, indent);
            column = indent;
            if next == Some(' ') {
                buf.push('\\');
                column += 1;
            }
        } else if c == '\n' && quotes == Quotes::Single {
            // One line break alone would be read as a space.
            buf.push_str(if previous == Some('\n') { "\n" } else { "\n\n" });
            if next != Some('\n') {
                pad(buf, indent);
            }
            column = indent;
        } else {
            let start = buf.len();
            put(buf, c, quotes);
            column += buf[start..].chars().count();
        }
        previous = Some(c);
    }
}

fn put(buf: &mut String, c: char, quotes: Quotes) {
    match quotes {
        Quotes::Single if c == '\'' => buf.push_str("''"),
        Quotes::Double if matches!(c, '"' | '\\') => buf.extend(['\\', c]),
        Quotes::Double if needs_escape(c) => escape(buf, c),
        _ => buf.push(c),
    }
}

fn escape(buf: &mut String, c: char) {
    let code = u32::from(c);
    let _ = match c {
        '\0' => buf.write_str("\\0"),
        '\x07'..='\r' => write!(buf, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
        '\x1b' => buf.write_str("\\e"),
        '\u{85}' => buf.write_str("\\N"),
        '\u{2028}' => buf.write_str("\\L"),
        '\u{2029}' => buf.write_str("\\P"),
        ..='\u{ff}' => write!(buf, "\\x{code:02X}"),
        ..='\u{ffff}' => write!(buf, "\\u{code:04X}"),
        _ => write!(buf, "\\U{code:08X}"),
    };
}
