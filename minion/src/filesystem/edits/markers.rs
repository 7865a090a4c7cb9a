//! Finds the blocks that a pair of markers means.
//!
//! A marker may be only a part of its line. That part must not be the beginning of another block's
//! longer name, as `# BEGIN app` is of `# BEGIN app2` and of `# BEGIN app two`.

use anyhow::{Result, bail, ensure};

#[derive(Clone, Copy)]
pub(super) struct Markers<'a> {
    pub(super) start: &'a str,
    pub(super) end: &'a str,
}

/// The indexes of the lines that hold a block's markers.
pub(super) struct Span {
    pub(super) start: usize,
    pub(super) end: usize,
    /// Where the end marker begins in its line.
    pub(super) end_column: usize,
}

/// What a line has beside a marker.
#[derive(Clone, Copy)]
struct Around<'a> {
    before: &'a str,
    after: &'a str,
}

/// From the best match to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Alone,
    WithPunctuation,
    WithWords,
}

impl<'a> Markers<'a> {
    pub(super) fn new(start: Option<&'a str>, end: Option<&'a str>) -> Result<Self> {
        let [start, end] = [
            start.unwrap_or("#-- start managed zone --"),
            end.unwrap_or("#-- end managed zone --"),
        ]
        .map(|marker| marker.trim_end_matches(['\r', '\n']));
        ensure!(!start.trim().is_empty() && !end.trim().is_empty(), "a marker cannot be empty");
        ensure!(!start.contains('\n') && !end.contains('\n'), "a marker must be one line");
        Ok(Self { start, end })
    }

    /// Only the lines that fit the start marker best begin a block.
    pub(super) fn blocks(&self, lines: &[&str]) -> Result<Vec<Span>> {
        let starts = Vec::from_iter(lines.iter().map(|line| self.start_in(line)));
        let best = starts.iter().flatten().map(Around::fit).min();
        let mut blocks = Vec::<Span>::new();
        for (index, around) in starts.iter().enumerate() {
            let Some(around) = around.filter(|it| Some(it.fit()) == best) else { continue };
            if blocks.last().is_some_and(|block| index <= block.end) {
                continue;
            }
            let has_words = around.fit() == Fit::WithWords;
            match self.end_of(lines, index) {
                Some((_, end)) if has_words && self.is_another_block(around, end) => {}
                Some((end, Around { before, .. })) => {
                    blocks.push(Span { start: index, end, end_column: before.len() })
                }
                None if has_words && self.is_another_name(around) => {}
                None => bail!(
                    "the block has no end: no line with {:?} follows {:?}",
                    self.end,
                    self.start
                ),
            }
        }
        ensure!(
            blocks.iter().all(|it| lines[it.start].trim() == lines[blocks[0].start].trim()),
            "several different lines hold the marker {:?}; give the whole line that is meant",
            self.start
        );
        Ok(blocks)
    }

    fn start_in<'l>(&self, line: &'l str) -> Option<Around<'l>> {
        let continues_a_word =
            |it: &Around<'_>| it.before.ends_with(is_word) && self.start.starts_with(is_word);
        Around::all(line, self.start).find(|it| !it.is_longer(self.start) && !continues_a_word(it))
    }

    /// It passes over blocks inside this one. Content may stand right before the end marker.
    fn end_of<'l>(&self, lines: &[&'l str], start: usize) -> Option<(usize, Around<'l>)> {
        let mut inner = Vec::new();
        for (index, line) in lines.iter().enumerate().skip(start + 1) {
            let opening = self.start_in(line);
            let is_start = opening.is_some_and(|it| it.fit() == Fit::Alone);
            let closing = Around::all(line, self.end).find(|it| !it.is_longer(self.end));
            match closing.filter(|_| !is_start || self.start.trim() == self.end.trim()) {
                Some(end) => match inner.iter().rposition(|name| *name == words(end.after)) {
                    Some(position) => inner.truncate(position),
                    None => return Some((index, end)),
                },
                None => inner.extend(
                    opening.map(|it| words(it.after)).filter(|name| is_start || !name.is_empty()),
                ),
            }
        }
        None
    }

    /// Words beside the start marker are a remark, unless the end marker has the same ones.
    fn is_another_block(&self, start: Around<'_>, end: Around<'_>) -> bool {
        let repeats = |one, other| !words(one).is_empty() && words(one) == words(other);
        repeats(start.before, end.before)
            || repeats(start.after, end.after)
            || self.is_another_name(start) && words(end.after).is_empty()
    }

    /// An end marker that does not name its block may be shared by all, so it tells nothing.
    fn is_another_name(&self, start: Around<'_>) -> bool {
        let end_has_name = words(self.start).last().is_some_and(|it| words(self.end).contains(it));
        !end_has_name && start.after.trim_start().starts_with(is_word)
    }
}

impl<'a> Around<'a> {
    fn all(line: &'a str, marker: &str) -> impl Iterator<Item = Self> {
        let around = move |(at, found): (usize, &str)| Self {
            before: &line[..at],
            after: &line[at + found.len()..],
        };
        line.match_indices(marker).map(around)
    }

    /// Whether the marker's last word goes on, as in `app2`, `app-db` or `app.example`.
    fn is_longer(&self, marker: &str) -> bool {
        !marker.ends_with(char::is_whitespace)
            && self.after.trim_start_matches(['-', '.', ':', '/', '@']).starts_with(is_word)
    }

    fn fit(&self) -> Fit {
        match [self.before, self.after] {
            sides if sides.iter().all(|side| side.trim().is_empty()) => Fit::Alone,
            sides if sides.iter().all(|side| !side.contains(is_word)) => Fit::WithPunctuation,
            _ => Fit::WithWords,
        }
    }
}

pub(super) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '+')
}

fn words(text: &str) -> Vec<&str> {
    text.split(|c| !is_word(c)).filter(|word| !word.is_empty()).collect()
}
