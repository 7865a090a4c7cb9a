//! Splits a template into text and tag tokens, and applies whitespace control.

use std::ops::Range;

use num_bigint::BigInt;

use super::{Syntax, literals};
use crate::error::Result;
use crate::text::is_space;
use crate::{Text, fail};

#[derive(Clone, PartialEq)]
pub(super) enum Token<'a> {
    Text(String),
    PrintStart,
    PrintEnd,
    TagStart,
    TagEnd,
    Name(&'a str),
    String(String),
    Int(BigInt),
    Float(f64),
    Symbol(&'static str),
    End,
}

pub(super) struct Located<'a> {
    pub(super) token: Token<'a>,
    pub(super) line: u32,
    pub(super) bytes: Range<usize>,
}

/// Longer symbols come first, so that they match first.
const SYMBOLS: [&str; 26] = [
    "//", "**", "==", "!=", ">=", "<=", "+", "-", "/", "*", "%", "~", "[", "]", "(", ")", "{", "}",
    ">", "<", "=", ".", ":", "|", ",", ";",
];

#[derive(Clone, Copy, PartialEq)]
enum Tag {
    Print,
    Statement,
    Comment,
    LineStatement,
    LineComment,
}

struct Lexer<'a, 's> {
    source: &'a str,
    syntax: &'s Syntax,
    at: usize,
    line: u32,
    tokens: Vec<Located<'a>>,
    /// For each kind of tag that occurs again: its opening delimiter and next position.
    openings: Vec<(Tag, &'s str, Range<usize>)>,
}

/// The last token is [`Token::End`].
pub(super) fn tokenize<'a>(
    name: &Text,
    source: &'a str,
    syntax: &Syntax,
    line: u32,
) -> Result<Vec<Located<'a>>> {
    let mut lexer = Lexer { source, syntax, at: 0, line, tokens: Vec::new(), openings: Vec::new() };
    let openings = [
        (Tag::Print, Some(&syntax.variable_start_string)),
        (Tag::LineStatement, syntax.line_statement_prefix.as_ref()),
        (Tag::LineComment, syntax.line_comment_prefix.as_ref()),
        (Tag::Comment, Some(&syntax.comment_start_string)),
        (Tag::Statement, Some(&syntax.block_start_string)),
    ];
    for (tag, opening) in openings.into_iter().filter_map(|(tag, it)| Some((tag, it?.as_str()))) {
        lexer.openings.extend(find(source, 0, tag, opening).map(|next| (tag, opening, next)));
    }
    lexer.run().map_err(|error| error.at(name, lexer.line))?;
    Ok(lexer.tokens)
}

/// Finds a tag's next opening delimiter. For a line statement or line comment, the range includes
/// the preceding spaces.
fn find(source: &str, from: usize, tag: Tag, opening: &str) -> Option<Range<usize>> {
    source[from..].match_indices(opening).find_map(|(offset, _)| {
        let (start, end) = (from + offset, from + offset + opening.len());
        let indented = source[..start].trim_end_matches(|c| c != '\n' && is_space(c)).len();
        let starts_line = indented == 0 || source[..indented].ends_with('\n');
        match tag {
            Tag::LineStatement => (starts_line && indented >= from).then_some(indented..end),
            Tag::LineComment => (indented >= from).then_some(indented..end),
            _ => Some(start..end),
        }
    })
}

impl<'a> Lexer<'a, '_> {
    fn run(&mut self) -> Result<()> {
        while let Some((tag, opening)) = self.next_opening() {
            let (sign, inside) = self.sign_at(opening.end);
            self.text(opening.start, sign, tag != Tag::Print);
            match self.after_word(inside, "raw", false).filter(|_| tag == Tag::Statement) {
                Some(content) => self.raw(content)?,
                None => self.tag(tag, inside)?,
            }
        }
        self.text(self.source.len(), None, false);
        self.push(Token::End, 0);
        Ok(())
    }

    /// The next opening delimiter. If two start at the same offset, the longer wins.
    fn next_opening(&mut self) -> Option<(Tag, Range<usize>)> {
        let (source, at) = (self.source, self.at);
        self.openings.retain_mut(|(tag, opening, next)| {
            next.start >= at || find(source, at, *tag, opening).map(|found| *next = found).is_some()
        });
        let first = self.openings.iter().min_by_key(|(_, text, next)| (next.start, !text.len()));
        first.map(|(tag, _, next)| (*tag, next.clone()))
    }

    /// The `-` or `+` at an offset, and the offset after it.
    fn sign_at(&self, offset: usize) -> (Option<char>, usize) {
        let sign = self.source[offset..].chars().next().filter(|c| matches!(c, '-' | '+'));
        (sign, offset + usize::from(sign.is_some()))
    }

    /// Emits the text before a tag, whose whitespace control character is `sign`.
    fn text(&mut self, end: usize, sign: Option<char>, may_strip_indent: bool) {
        let mut text = &self.source[self.at..end];
        if sign == Some('-') {
            text = text.trim_end_matches(is_space);
        } else if sign.is_none() && may_strip_indent && self.syntax.lstrip_blocks {
            let bare = text.trim_end_matches(|c| c != '\n' && is_space(c));
            let before = &self.source[..self.at + bare.len()];
            text = if before.is_empty() || before.ends_with('\n') { bare } else { text };
        }
        if !text.is_empty() {
            self.push(Token::Text(text.replace('\n', &self.syntax.newline_sequence)), text.len());
        }
        self.advance_to(end);
    }

    /// If the rest of the tag from `offset` is only `word`, returns the offset after the tag.
    fn after_word(&self, offset: usize, word: &str, may_trim: bool) -> Option<usize> {
        let rest = self.source[offset..].trim_start_matches(is_space).strip_prefix(word)?;
        let offset = self.source.len() - rest.trim_start_matches(is_space).len();
        self.after_closing(offset, &self.syntax.block_end_string, may_trim)
    }

    /// If a tag closes at `offset`, returns the offset after it and any whitespace that it trims.
    fn after_closing(&self, offset: usize, closing: &str, may_trim: bool) -> Option<usize> {
        let rest = &self.source[offset..];
        let after = |sign: &str| rest.strip_prefix(sign)?.strip_prefix(closing);
        let trims = may_trim && self.syntax.trim_blocks;
        let rest = (after("+").filter(|_| may_trim))
            .or_else(|| after("-").map(|rest| rest.trim_start_matches(is_space)))
            .or_else(|| {
                after("").map(|it| it.strip_prefix('\n').filter(|_| trims).unwrap_or(it))
            })?;
        Some(self.source.len() - rest.len())
    }

    fn raw(&mut self, content: usize) -> Result<()> {
        let opening = &self.syntax.block_start_string;
        let end = self.source[content..].match_indices(opening).find_map(|(offset, _)| {
            let (sign, inside) = self.sign_at(content + offset + opening.len());
            Some((content + offset, sign, self.after_word(inside, "endraw", true)?))
        });
        let Some((end, sign, after)) = end else { fail!("this `raw` has no `endraw`") };
        self.advance_to(content);
        self.text(end, sign, true);
        self.advance_to(after);
        Ok(())
    }

    fn tag(&mut self, tag: Tag, inside: usize) -> Result<()> {
        let rest = &self.source[inside..];
        match tag {
            Tag::Comment => {
                let closing = &self.syntax.comment_end_string;
                let Some(end) = rest.find(closing) else { fail!("this comment has no end") };
                let end = inside + end - usize::from(rest[..end].ends_with(['-', '+']));
                self.advance_to(self.after_closing(end, closing, true).unwrap_or(end));
            }
            Tag::LineComment => self.advance_to(inside + rest.find('\n').unwrap_or(rest.len())),
            _ => {
                let start = if tag == Tag::Print { Token::PrintStart } else { Token::TagStart };
                self.push(start, inside - self.at);
                self.tokens_of(tag)?;
            }
        }
        Ok(())
    }

    fn tokens_of(&mut self, tag: Tag) -> Result<()> {
        let mut brackets = Vec::new();
        loop {
            if let Some(after) = brackets.is_empty().then(|| self.after_end_of(tag)).flatten() {
                let end = if tag == Tag::Print { Token::PrintEnd } else { Token::TagEnd };
                self.push(end, after - self.at);
                return Ok(());
            }
            let rest = &self.source[self.at..];
            let Some(first) = rest.chars().next() else { return Ok(()) };
            if is_space(first) {
                self.advance_to(self.source.len() - rest.trim_start_matches(is_space).len());
                continue;
            }
            let (token, length) = self.token(first, rest)?;
            match token {
                Token::Symbol("(") => brackets.push(")"),
                Token::Symbol("[") => brackets.push("]"),
                Token::Symbol("{") => brackets.push("}"),
                Token::Symbol(found @ (")" | "]" | "}")) => match brackets.pop() {
                    Some(expected) if expected == found => {}
                    Some(expected) => fail!("expected `{expected}`, and found `{found}`"),
                    None => fail!("this `{found}` closes nothing"),
                },
                _ => {}
            }
            self.push(token, length);
        }
    }

    fn after_end_of(&self, tag: Tag) -> Option<usize> {
        match tag {
            Tag::Print => self.after_closing(self.at, &self.syntax.variable_end_string, false),
            Tag::Statement => self.after_closing(self.at, &self.syntax.block_end_string, true),
            _ => {
                let rest = &self.source[self.at..];
                match rest.find(|c| !is_space(c)) {
                    Some(spaces) => rest[..spaces].rfind('\n').map(|last| self.at + last + 1),
                    None => Some(self.source.len()),
                }
            }
        }
    }

    fn token(&self, first: char, rest: &'a str) -> Result<(Token<'a>, usize)> {
        Ok(match first {
            '0'..='9' => match literals::float(rest) {
                // `list.0.1` is two indexes.
                Some((number, length)) if !self.source[..self.at].ends_with('.') => {
                    (Token::Float(number), length)
                }
                _ => {
                    literals::integer(rest).map(|(number, length)| (Token::Int(number), length))?
                }
            },
            '\'' | '"' => {
                let (text, length) = literals::string(rest, &self.syntax.newline_sequence)?;
                (Token::String(text), length)
            }
            _ if first == '_' || first.is_alphabetic() => {
                let length =
                    rest.find(|c: char| c != '_' && !c.is_alphanumeric()).unwrap_or(rest.len());
                (Token::Name(&rest[..length]), length)
            }
            _ => match SYMBOLS.iter().find(|symbol| rest.starts_with(**symbol)) {
                Some(symbol) => (Token::Symbol(symbol), symbol.len()),
                None => fail!("the character {first:?} is not allowed in a tag"),
            },
        })
    }

    fn push(&mut self, token: Token<'a>, length: usize) {
        self.tokens.push(Located { token, line: self.line, bytes: self.at..self.at + length });
        self.advance_to(self.at + length);
    }

    fn advance_to(&mut self, offset: usize) {
        self.line += self.source[self.at..offset].bytes().filter(|&c| c == b'\n').count() as u32;
        self.at = offset;
    }
}
