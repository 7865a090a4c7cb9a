//! Finds a secret whose punctuation is escaped or whose spaces are folded, in any syntax. It relies
//! on letters and digits being the same in all of them.

use std::ops::Range;

/// A secret with fewer letters and digits could be matched by chance.
const MIN_ALPHANUMERIC_BYTES: usize = 8;

/// The longest escape sequence for one character, such as a surrogate pair.
const MAX_ESCAPE_BYTES: usize = 12;

/// The most bytes that a line fold adds: a newline, a diff marker and indentation.
const MAX_FOLD_BYTES: usize = 100;

/// Every escape or fold contains one of these characters.
const ESCAPE_MARKERS: [char; 6] = ['\\', '&', '%', '\'', '"', '\n'];

/// A pattern for one line of a secret.
pub(super) struct EscapedPattern {
    line: String,
    /// The byte ranges of its alphanumeric runs.
    words: Vec<Range<usize>>,
    /// The index of the longest word, from which a match is extended in both directions.
    anchor: usize,
}

impl EscapedPattern {
    /// Returns `None` if the line is too short, or has no punctuation to escape.
    pub(super) fn new(line: &str) -> Option<Self> {
        let mut words = Vec::<Range<usize>>::new();
        for (at, _) in line.match_indices(|c: char| c.is_ascii_alphanumeric()) {
            match words.last_mut().filter(|word| word.end == at) {
                Some(word) => word.end += 1,
                None => words.push(at..at + 1),
            }
        }
        let anchor = (0..words.len()).max_by_key(|&index| words[index].len())?;
        let is_long = words.iter().map(Range::len).sum::<usize>() >= MIN_ALPHANUMERIC_BYTES;
        let has_punctuation = words[anchor].len() < line.len();
        (is_long && has_punctuation).then(|| Self { line: line.to_owned(), words, anchor })
    }

    pub(super) fn anchor(&self) -> &str {
        self.word(self.anchor)
    }

    /// Extends a match of the anchor to the whole line. Returns `None` if a word is missing.
    pub(super) fn extend_match(&self, text: &str, mut found: Range<usize>) -> Option<Range<usize>> {
        for index in self.anchor + 1..self.words.len() {
            let (word, gap) = (self.word(index), self.gap_before(index));
            let mut starts = found.end + 1..=found.end + max_escaped_len(gap);
            let start = starts.find(|&start| {
                text.get(start..).is_some_and(|rest| rest.starts_with(word))
                    && could_encode(&text[found.end..start], gap)
            })?;
            found.end = start + word.len();
        }
        for index in (0..self.anchor).rev() {
            let (word, gap) = (self.word(index), self.gap_before(index + 1));
            let mut ends = (found.start.saturating_sub(max_escaped_len(gap))..found.start).rev();
            let end = ends.find(|&end| {
                text.get(..end).is_some_and(|before| before.ends_with(word))
                    && could_encode(&text[end..found.start], gap)
            })?;
            found.start = end - word.len();
        }
        Some(found)
    }

    fn word(&self, index: usize) -> &str {
        &self.line[self.words[index].clone()]
    }

    fn gap_before(&self, index: usize) -> &str {
        &self.line[self.words[index - 1].end..self.words[index].start]
    }
}

fn max_escaped_len(gap: &str) -> usize {
    gap.chars().count() * MAX_ESCAPE_BYTES + if gap.contains(' ') { MAX_FOLD_BYTES } else { 0 }
}

fn could_encode(found: &str, gap: &str) -> bool {
    let visible = found.chars().filter(|c| !c.is_whitespace()).count();
    found == gap
        || found == gap.replace(' ', "+")
        || (found.contains(ESCAPE_MARKERS) && visible <= gap.chars().count() * MAX_ESCAPE_BYTES)
}
