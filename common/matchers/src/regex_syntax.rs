//! Translates Python's regex syntax to that of `fancy_regex`.
//!
//! The two look alike but differ in many corner cases, so nothing is passed through unparsed: every
//! literal is escaped, and every group is referenced by number.

use super::budget::Budget;
use super::error::SpanError;
use crate::error::RegexError;

type Result<T> = std::result::Result<T, RegexError>;

/// The estimated size of an empty compiled regex.
const EMPTY_BYTES: usize = 8 << 10;

/// The estimated compiled size of each of these constructs, on top of 32 bytes per byte of the
/// translation.
const PART_BYTES: [(&str, usize); 5] =
    [(r"\p{L}", 64 << 10), (r"\d", 8 << 10), ("(", 4 << 10), ("[", 1 << 10), (".", 512)];

pub(super) struct Translation {
    pub(super) regex: String,
    /// What every match starts with.
    pub(super) prefix: String,
    /// The name of each capturing group, or "".
    pub(super) names: Vec<String>,
}

/// `dollar` is what `$` becomes outside multi-line mode.
pub(super) fn translate(
    source: &str,
    dollar: &str,
    word_boundary: WordBoundary,
    budget: &mut Budget,
) -> Result<Translation> {
    budget.spend(EMPTY_BYTES, 0..source.len()).map_err(RegexError::Unsupported)?;
    let mut reader = Reader { source, rest: source, dollar, word_boundary, ..Reader::default() };
    while !reader.rest.is_empty() {
        let before = reader.bytes;
        reader.item()?;
        let spent = budget.spend(reader.bytes - before, reader.start..reader.offset());
        spent.map_err(RegexError::Unsupported)?;
    }
    if let Some(group) = reader.open.last() {
        let span_error =
            SpanError::new(group.start..group.start + 1, "the regex's group is not closed");
        return Err(RegexError::Invalid(span_error));
    }
    let names = reader.names.into_iter().map(String::from).collect();
    Ok(Translation { regex: format!(r"\A(?:{})", reader.out), prefix: reader.prefix, names })
}

/// The flags that this translation applies itself. The engine applies `i` and `s`.
#[derive(Clone, Copy, Default)]
struct Flags {
    ascii: bool,
    multi_line: bool,
    verbose: bool,
}

struct Group {
    start: usize,
    number: Option<usize>,
    outer: Flags,
    bytes_before: usize,
}

/// What an escape, or a member of a set, stands for.
enum Member {
    Char(char),
    Class(String),
}

/// Which definition of a word character `\b` uses. They differ on a few non-ASCII characters, such
/// as `²`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum WordBoundary {
    #[default]
    Engine,
    /// Exact, but slower.
    Python,
}

#[derive(Default)]
struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
    dollar: &'a str,
    word_boundary: WordBoundary,
    /// Where the item that is being read starts.
    start: usize,
    out: String,
    flags: Flags,
    open: Vec<Group>,
    /// The name of each capturing group so far, or "".
    names: Vec<&'a str>,
    begun: bool,
    repeatable: bool,
    prefix: String,
    prefix_ended: bool,
    /// The estimated compiled size of everything parsed so far, and of the last item.
    bytes: usize,
    last_bytes: usize,
}

impl<'a> Reader<'a> {
    fn item(&mut self) -> Result<()> {
        self.start = self.offset();
        match self.next()? {
            ' ' | '\t'..='\r' if self.flags.verbose => {}
            '#' if self.flags.verbose => {
                self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
            }
            '\\' => self.escape()?,
            '[' => self.set()?,
            '(' => self.group()?,
            ')' => {
                let group = self.open.pop().ok_or_else(|| self.invalid("')' closes nothing"))?;
                self.flags = group.outer;
                self.write(")", true);
                self.last_bytes = self.bytes - group.bytes_before;
            }
            '|' => {
                if self.open.is_empty() {
                    self.prefix.clear();
                }
                self.write("|", false);
            }
            '.' => self.write(".", true),
            '^' => {
                let ended = self.begun || self.prefix_ended;
                self.write(if self.flags.multi_line { "(?m:^)" } else { r"\A" }, false);
                self.prefix_ended = ended;
            }
            '$' => self.write(if self.flags.multi_line { "(?m:$)" } else { self.dollar }, false),
            c @ ('*' | '+' | '?') => self.repeat(&c.to_string())?,
            '{' if let Some(bounds) = self.bounds()? => self.repeat(&bounds)?,
            c => self.literal(c),
        }
        Ok(())
    }

    fn literal(&mut self, c: char) {
        let ended = self.prefix_ended;
        self.write(&quoted(c), true);
        self.prefix_ended = ended;
        self.prefix.extend((!ended).then_some(c));
    }

    fn write(&mut self, text: &str, repeatable: bool) {
        self.out += text;
        let parts = PART_BYTES.iter().map(|(part, bytes)| text.matches(part).count() * bytes);
        self.last_bytes = 32 * text.len() + parts.sum::<usize>();
        self.bytes = self.bytes.saturating_add(self.last_bytes);
        (self.begun, self.prefix_ended, self.repeatable) = (true, true, repeatable);
    }

    fn repeat(&mut self, count: &str) -> Result<()> {
        if !self.repeatable {
            return Err(self.invalid("this has nothing to repeat"));
        }
        if !self.prefix_ended {
            self.prefix.pop();
        }
        let times = count.split(['{', ',', '}']).filter_map(|bound| bound.parse::<usize>().ok());
        let copies = times.max().unwrap_or(0).saturating_sub(1);
        self.bytes = self.bytes.saturating_add(self.last_bytes.saturating_mul(copies));
        let modifier = ["?", "+"].into_iter().find(|modifier| self.take(modifier));
        self.write(&format!("{count}{}", modifier.unwrap_or("")), false);
        Ok(())
    }

    /// Reads the rest of `{m,n}`. A brace that starts anything else is a literal.
    fn bounds(&mut self) -> Result<Option<String>> {
        let after = self.rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let body = &self.rest[..self.rest.len() - after.len()];
        let (min, max) = body.split_once(',').unwrap_or((body, body));
        if body.is_empty() || max.contains(',') || !after.starts_with('}') {
            return Ok(None);
        }
        self.rest = &after[1..];
        let number = |digits: &str| (!digits.is_empty()).then(|| digits.parse::<u32>()).transpose();
        match (number(min).map(|min| min.unwrap_or(0)), number(max)) {
            (Ok(min), Ok(None)) => Ok(Some(format!("{{{min},}}"))),
            (Ok(min), Ok(Some(max))) if min <= max => Ok(Some(format!("{{{min},{max}}}"))),
            _ => Err(self.invalid("these are not the bounds of a repeat")),
        }
    }

    fn escape(&mut self) -> Result<()> {
        let digits = self.rest.bytes().take(3).take_while(u8::is_ascii_digit);
        let is_octal = digits.clone().filter(|&digit| digit < b'8').count() == 3;
        let digits = &self.rest[..digits.count().min(2)];
        if !digits.is_empty() && !digits.starts_with('0') && !is_octal {
            self.take(digits);
            return self.back_reference(digits.parse().ok());
        }
        match self.next()? {
            'A' => self.write(r"\A", false),
            'Z' | 'z' => self.write(r"\z", false),
            c @ ('b' | 'B') if self.flags.ascii || self.word_boundary == WordBoundary::Python => {
                let word = if self.flags.ascii { "[0-9A-Za-z_]" } else { r"[\p{L}\p{N}_]" };
                let (after_word, after_other) = if c == 'b' { ('!', '=') } else { ('=', '!') };
                let edge = format!(
                    "(?:(?<={word})(?{after_word}{word})|(?<!{word})(?{after_other}{word}))"
                );
                self.write(&edge, false);
            }
            c @ ('b' | 'B') => self.write(&format!(r"\{c}"), false),
            c => match self.escaped(c)? {
                Member::Char(c) => self.literal(c),
                Member::Class(class) => self.write(&class, true),
            },
        }
        Ok(())
    }

    /// The escapes that are also allowed in a set.
    fn escaped(&mut self, c: char) -> Result<Member> {
        let class = |unicode, ascii| {
            let members = if self.flags.ascii { ascii } else { unicode };
            Ok(Member::Class(format!("[{}{members}]", if c.is_uppercase() { "^" } else { "" })))
        };
        let code = match c {
            'd' | 'D' => return class(r"\d", "0-9"),
            's' | 'S' => return class(r"\s\x1c-\x1f", r"\x20\x09-\x0d"),
            'w' | 'W' => return class(r"\p{L}\p{N}_", "0-9A-Za-z_"),
            'N' => return Err(RegexError::Unsupported(self.span_error(r"\N is not supported"))),
            _ if let Some(place) = "abtnvfr".find(c) => Some(7 + place as u32),
            'x' => self.hexadecimal(2),
            'u' => self.hexadecimal(4),
            'U' => self.hexadecimal(8),
            '0'..='7' => {
                let more = self.rest.chars().take(2).take_while(|c| c.is_digit(8)).count();
                let digits = &self.source[self.offset() - 1..self.offset() + more];
                self.rest = &self.rest[more..];
                u32::from_str_radix(digits, 8).ok().filter(|&code| code <= 0o377)
            }
            _ => (!c.is_ascii_alphanumeric()).then_some(c.into()),
        };
        let c = code.and_then(char::from_u32);
        c.map(Member::Char).ok_or_else(|| self.invalid("this is not an escape"))
    }

    fn hexadecimal(&mut self, len: usize) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(len)?;
        self.rest = rest;
        digits.chars().try_fold(0, |sum, digit| Some(sum << 4 | digit.to_digit(16)?))
    }

    fn set(&mut self) -> Result<()> {
        let negation = if self.take("^") { "^" } else { "" };
        let mut members = String::new();
        while members.is_empty() || !self.take("]") {
            let low = self.member()?;
            let high = !self.rest.starts_with("-]") && self.take("-");
            members += &match (low, high.then(|| self.member()).transpose()?) {
                (Member::Char(c), None) => quoted(c),
                (Member::Class(class), None) => class,
                (Member::Char(low), Some(Member::Char(high))) if low <= high => {
                    format!("{}-{}", quoted(low), quoted(high))
                }
                _ => return Err(self.invalid("this set has an invalid range")),
            };
        }
        self.write(&format!("[{negation}{members}]"), true);
        Ok(())
    }

    fn member(&mut self) -> Result<Member> {
        match self.next()? {
            '\\' => self.next().and_then(|c| self.escaped(c)),
            c => Ok(Member::Char(c)),
        }
    }

    fn group(&mut self) -> Result<()> {
        if !self.take("?") {
            self.capture("");
        } else if self.take("P<") {
            let name = self.until('>')?;
            let is_word = name.chars().all(|c| c == '_' || c.is_alphanumeric());
            if !is_word
                || name.chars().next().is_none_or(char::is_numeric)
                || self.names.contains(&name)
            {
                return Err(self.invalid("a group's name must be a word that is used once"));
            }
            self.capture(name);
        } else if self.take("P=") {
            let name = self.until(')')?;
            self.back_reference(self.number_of(name))?;
        } else if self.take("#") {
            self.until(')')?;
        } else if self.take("(") {
            let name = self.until(')')?;
            let number = name.parse().ok().or(self.number_of(name));
            let number = number.ok_or_else(|| self.invalid("there is no such group"))?;
            self.begin(&format!("(?({number})"), None);
        } else if let Some(kind) =
            [":", "=", "!", "<=", "<!", ">"].iter().find(|kind| self.take(kind))
        {
            self.begin(&format!("(?{kind}"), None);
        } else {
            self.flag_group()?;
        }
        Ok(())
    }

    /// Reads the rest of `(?flags)` or of `(?on-off:`.
    fn flag_group(&mut self) -> Result<()> {
        let (mut flags, mut on, mut for_engine) = (self.flags, true, String::new());
        let is_global = loop {
            match self.next()? {
                ':' => break false,
                ')' if on && !self.begun && self.offset() > self.start + 3 => break true,
                ')' => {
                    return Err(self.invalid("flags for the whole regex must be set at its start"));
                }
                '-' if on => on = false,
                c @ ('a' | 'u') if on => flags.ascii = c == 'a',
                'm' => flags.multi_line = on,
                'x' => flags.verbose = on,
                c @ ('i' | 's') => for_engine += &format!("(?{}{c})", if on { "" } else { "-" }),
                _ => return Err(self.invalid("this is not a kind of group")),
            }
        };
        if !is_global {
            self.begin("(?:", None);
        }
        self.out += &for_engine;
        self.prefix_ended |= for_engine.contains('i');
        self.flags = flags;
        Ok(())
    }

    fn capture(&mut self, name: &'a str) {
        self.names.push(name);
        self.begin("(", Some(self.names.len()));
    }

    fn begin(&mut self, opening: &str, number: Option<usize>) {
        self.open.push(Group {
            start: self.start,
            number,
            outer: self.flags,
            bytes_before: self.bytes,
        });
        self.write(opening, false);
    }

    fn number_of(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|known| !name.is_empty() && *known == name).map(|at| at + 1)
    }

    fn back_reference(&mut self, number: Option<usize>) -> Result<()> {
        let is_open = self.open.iter().any(|group| group.number == number);
        let number = number.filter(|&number| number <= self.names.len() && !is_open);
        let number = number.ok_or_else(|| self.invalid("no such group ends before this"))?;
        self.write(&format!(r"(?:\{number})"), true);
        Ok(())
    }

    fn next(&mut self) -> Result<char> {
        let c = self.rest.chars().next().ok_or_else(|| self.invalid("this is not finished"))?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: char) -> Result<&'a str> {
        let split = self.rest.split_once(end);
        let (text, rest) = split.ok_or_else(|| self.invalid("this is not finished"))?;
        self.rest = rest;
        Ok(text)
    }

    fn offset(&self) -> usize {
        self.source.len() - self.rest.len()
    }

    fn span_error(&self, reason: &str) -> SpanError {
        SpanError::new(self.start..self.offset(), format!("in the regex, {reason}"))
    }

    fn invalid(&self, reason: &str) -> RegexError {
        RegexError::Invalid(self.span_error(reason))
    }
}

fn quoted(c: char) -> String {
    if c.is_alphanumeric() { c.into() } else { format!(r"\x{{{:x}}}", u32::from(c)) }
}
