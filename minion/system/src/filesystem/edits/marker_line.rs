//! Classifies the text around a `file.blockreplace` marker in a line.

#[derive(Clone, Copy)]
pub(super) struct MarkerLine<'a> {
    before: &'a str,
    after: &'a str,
    pub(super) suffix: Suffix,
    /// The marker starts in the middle of a word, as `app {` does in `webapp {`.
    pub(super) continues_a_word: bool,
}

/// The kind of text that follows a marker. The examples use the marker `app`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Suffix {
    /// Not part of a block name: `app`, `app -->`, `app (do not edit)`.
    Remark,
    /// `app2`, `app-db`, `app[1]`, `app#`
    Joined,
    /// `app two`, `app two (do not edit)`
    Word,
    /// Either a name or a remark: `app by ops`, `app (old)`, `app*`.
    Unclear,
}

/// How well a line matches a marker, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MatchQuality {
    Alone,
    WithPunctuation,
    WithWords,
}

impl<'a> MarkerLine<'a> {
    /// Yields one item for each occurrence of `marker` in `line`.
    pub(super) fn all(line: &'a str, marker: &str) -> impl Iterator<Item = Self> {
        line.match_indices(marker).map(move |(at, _)| {
            let (before, after) = (&line[..at], &line[at + marker.len()..]);
            let continues_a_word = before.ends_with(is_word) && marker.starts_with(is_word);
            Self { before, after, suffix: Suffix::of(after, marker), continues_a_word }
        })
    }

    pub(super) fn match_quality(&self) -> MatchQuality {
        match [self.before, self.after] {
            sides if sides.iter().all(|side| side.trim().is_empty()) => MatchQuality::Alone,
            sides if sides.iter().all(|side| !side.contains(is_word)) => {
                MatchQuality::WithPunctuation
            }
            _ => MatchQuality::WithWords,
        }
    }

    /// Whether both markers are followed by the same name.
    pub(super) fn has_same_name(&self, other: &Self) -> bool {
        let name = |line: &Self| {
            let mut parts = line.after.split_whitespace().map(without_closing);
            parts.find(|part| !part.is_empty())
        };
        name(self).is_some() && name(self) == name(other)
    }

    /// Whether both markers are preceded by the same words, as in `# web BEGIN`. A word at the
    /// start of the line is ignored, because it may open a comment, as `REM` and `dnl` do.
    pub(super) fn has_same_label(&self, other: &Self) -> bool {
        let label = |line: &Self| {
            words(line.before.trim_start_matches([' ', '\t', '@']).trim_start_matches(is_word))
        };
        !label(self).is_empty() && label(self) == label(other)
    }

    /// The length of the content that precedes an end marker on its line. A comment prefix that
    /// `start` also has is not content.
    pub(super) fn content_length(&self, start: &MarkerLine<'_>) -> usize {
        let prefixes = [start.before, start.before.trim_start()];
        let mut prefixes = prefixes.into_iter().filter(|prefix| !prefix.trim().is_empty());
        prefixes.find_map(|prefix| self.before.strip_suffix(prefix)).unwrap_or(self.before).len()
    }
}

impl Suffix {
    fn of(after: &str, marker: &str) -> Self {
        let joined = after.split(char::is_whitespace).next().unwrap_or_default();
        let opens_remark = joined.starts_with('(') && !joined.contains(')');
        if !marker.ends_with(char::is_whitespace) && !opens_remark {
            match without_closing(joined) {
                text if text.contains(is_word) => return Self::Joined,
                text if text.is_empty() || !marker.ends_with(is_word) => {}
                "#" => return Self::Joined,
                _ => return Self::Unclear,
            }
        }
        let plain = after.split_whitespace().take_while(|part| part.starts_with(is_word));
        match (plain.count(), words(after).len()) {
            (1, _) => Self::Word,
            (0, 0 | 2..) => Self::Remark,
            _ => Self::Unclear,
        }
    }
}

/// Strips trailing characters that close a comment, a bracket or a sentence.
fn without_closing(text: &str) -> &str {
    let ends = ["*/", "*)", "#}", "#>", ".", ",", ":", ";"];
    let text = ends.iter().find_map(|end| text.strip_suffix(end)).unwrap_or(text);
    text.trim_end_matches(['-', '=', '>', ')', ']', '}', '"', '\''])
}

pub(super) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '+')
}

pub(super) fn words(text: &str) -> Vec<&str> {
    text.split(|c| !is_word(c)).filter(|word| !word.is_empty()).collect()
}
