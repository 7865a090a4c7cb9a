//! Breaks text into lines where Python's `textwrap` does.

use std::collections::VecDeque;

use crate::text::{self, decimal, is_space};
use crate::{Arguments, Result, Value, fail, spend};

pub struct Wrapper {
    /// In characters. It must not be 0.
    pub width: usize,
    pub breaks_long_words: bool,
    pub breaks_on_hyphens: bool,
}

/// The `wordwrap` filter.
pub(super) fn filter(arguments: Arguments) -> Result {
    let newline = arguments.context.newline();
    let [input, width, long_words, separator, hyphens] =
        arguments.bind(["s", "width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let separator = separator.non_none().map_or(Ok(newline.as_str()), |it| it.text())?;
    let wrapper = Wrapper {
        width: width.integer_or(79)?.max(0) as usize,
        breaks_long_words: long_words.flag(true)?,
        breaks_on_hyphens: hyphens.flag(true)?,
    };
    let mut paragraphs = Vec::new();
    for (paragraph, _) in text::lines(input.text()?) {
        if wrapper.width == 0 {
            fail!("`width` must be at least 1");
        }
        let lines = wrapper.wrap(paragraph);
        spend(4 * paragraph.len() + (1 + lines.len()).saturating_mul(separator.len()))?;
        paragraphs.push(lines.join(separator));
    }
    Ok(Value::from(paragraphs.join(separator)))
}

impl Wrapper {
    pub fn wrap(&self, text: &str) -> Vec<String> {
        let chars = Vec::from_iter(text.chars());
        let (mut chunks, mut lines) = (self.chunks(&chars), Vec::new());
        let is_blank = |chunk: &[char]| chunk.iter().copied().all(is_space);
        while let Some(first) = chunks.front() {
            if !lines.is_empty() && is_blank(first) {
                chunks.pop_front();
            }
            let mut line = self.take_line(&mut chunks);
            line.pop_if(|last| is_blank(last));
            if !line.is_empty() {
                lines.push(String::from_iter(line.concat()));
            }
        }
        lines
    }

    fn take_line<'a>(&self, chunks: &mut VecDeque<&'a [char]>) -> Vec<&'a [char]> {
        let (mut line, mut room) = (Vec::new(), self.width);
        while let Some(chunk) = chunks.pop_front_if(|next| next.len() <= room) {
            room -= chunk.len();
            line.push(chunk);
        }
        match chunks.front_mut().filter(|next| next.len() > self.width) {
            Some(long) if self.breaks_long_words => {
                let word: &'a [char] = long;
                let hyphen = word[..room].iter().rposition(|c| *c == '-');
                let hyphen = hyphen
                    .filter(|at| self.breaks_on_hyphens && word[..*at].iter().any(|c| *c != '-'));
                let (head, tail) = word.split_at(hyphen.map_or(room, |at| at + 1));
                line.push(head);
                *long = tail;
            }
            Some(_) if line.is_empty() => line.extend(chunks.pop_front()),
            _ => {}
        }
        line
    }

    /// The runs of white space, and the parts of words between which a line may end.
    fn chunks<'a>(&self, text: &'a [char]) -> VecDeque<&'a [char]> {
        let is_gap = |c: char| matches!(c, ' ' | '\t'..='\r');
        let (mut chunks, mut start) = (VecDeque::new(), 0);
        while start < text.len() {
            let ends_at = |at: &usize| {
                is_gap(text[*at]) != is_gap(text[start])
                    || self.breaks_on_hyphens && breaks_at_hyphen(text, start, *at)
            };
            let end = match dash_at(text, start).filter(|_| self.breaks_on_hyphens) {
                Some(length) => start + length,
                None => (start + 1..text.len()).find(ends_at).unwrap_or(text.len()),
            };
            chunks.push_back(&text[start..end]);
            start = end;
        }
        chunks
    }
}

fn is_word(c: char) -> bool {
    c == '_' || text::is_letter(c) || c.is_numeric()
}

/// The length of a dash of two or more hyphens that starts at `at`, between two words.
fn dash_at(text: &[char], at: usize) -> Option<usize> {
    let before = *text[..at].last()?;
    if !is_word(before) && !"!\"'&.,?".contains(before) {
        return None;
    }
    let length = text[at..].iter().position(|c| *c != '-')?;
    (length >= 2 && is_word(text[at + length])).then_some(length)
}

/// Whether the chunk that begins at `start` ends at `at`: before a dash, or after a hyphen with two
/// letters on each side.
fn breaks_at_hyphen(text: &[char], start: usize, at: usize) -> bool {
    let is_letter = |c: char| is_word(c) && decimal(c).is_none();
    let letters = |a: char, b: char| is_letter(a) && is_letter(b);
    let follows_letters = match text[..at] {
        [.., a, '-', b, '-'] | [.., a, b, '-'] if letters(a, b) => at - start >= 2,
        _ => false,
    };
    let precedes_letters = matches!(text[at..], [a, '-', b, ..] | [a, b, ..] if letters(a, b));
    follows_letters && precedes_letters || dash_at(text, at).is_some()
}
