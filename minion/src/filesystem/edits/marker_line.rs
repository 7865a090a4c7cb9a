//! What a line has beside a marker of `file.blockreplace`.

#[derive(Clone, Copy)]
pub(super) struct MarkerLine<'a> {
    before: &'a str,
    after: &'a str,
    pub(super) suffix: Suffix,
    /// As `app {` does in `webapp {`.
    pub(super) continues_a_word: bool,
}

/// What follows the marker `app`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Suffix {
    /// No part of a name: `app`, `app -->`, `app (do not edit)`.
    Remark,
    /// `app2`, `app-db`, `app[1]`, `app#`
    Joined,
    /// `app two`, `app two (do not edit)`
    Word,
    /// A name or a remark: `app by ops`, `app (old)`, `app*`.
    Unclear,
}

/// From the best match to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    Alone,
    WithPunctuation,
    WithWords,
}

impl<'a> MarkerLine<'a> {
    /// One for each place where `line` has `marker`.
    pub(super) fn all(line: &'a str, marker: &str) -> impl Iterator<Item = Self> {
        line.match_indices(marker).map(move |(at, _)| {
            let (before, after) = (&line[..at], &line[at + marker.len()..]);
            let continues_a_word = before.ends_with(is_word) && marker.starts_with(is_word);
            Self { before, after, suffix: Suffix::of(after, marker), continues_a_word }
        })
    }

    pub(super) fn fit(&self) -> Fit {
        match [self.before, self.after] {
            sides if sides.iter().all(|side| side.trim().is_empty()) => Fit::Alone,
            sides if sides.iter().all(|side| !side.contains(is_word)) => Fit::WithPunctuation,
            _ => Fit::WithWords,
        }
    }

    /// Whether the same name begins after both markers.
    pub(super) fn has_name_of(&self, other: &Self) -> bool {
        let name = |line: &Self| {
            let mut parts = line.after.split_whitespace().map(without_closing);
            parts.find(|part| !part.is_empty())
        };
        name(self).is_some() && name(self) == name(other)
    }

    /// Whether the same words stand before both markers, as in `# web BEGIN`. A word that begins the
    /// line does not count, since it may begin a comment, as `REM` and `dnl` do.
    pub(super) fn has_label_of(&self, other: &Self) -> bool {
        let label = |line: &Self| {
            words(line.before.trim_start_matches([' ', '\t', '@']).trim_start_matches(is_word))
        };
        !label(self).is_empty() && label(self) == label(other)
    }

    /// How much of an end marker's line is content. A comment sign that `start` has too is not.
    pub(super) fn content_length(&self, start: &MarkerLine<'_>) -> usize {
        let signs = [start.before, start.before.trim_start()];
        let mut signs = signs.into_iter().filter(|sign| !sign.trim().is_empty());
        signs.find_map(|sign| self.before.strip_suffix(sign)).unwrap_or(self.before).len()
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

/// Without what closes a comment, a bracket or a sentence.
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
