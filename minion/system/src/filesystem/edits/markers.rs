//! Finds the blocks delimited by a pair of markers.
//!
//! A marker may be only part of its line. The text after it is then either a remark, as in `# BEGIN
//! app (do not edit)`, or the rest of another block's name, as in `# BEGIN app two`.

use anyhow::{Context, Result, bail, ensure};

use super::marker_line::{MarkerLine, MatchQuality, Suffix, words};

#[derive(Clone, Copy)]
pub(super) struct Markers<'a> {
    pub(super) start: &'a str,
    pub(super) end: &'a str,
    naming: Naming,
}

/// Which of the two markers contain the block's name.
#[derive(Clone, Copy, PartialEq)]
enum Naming {
    /// `# BEGIN app` and `# END app`
    Both,
    /// `# BEGIN app` and `# END`, which may end other blocks too.
    Start,
    /// `# BEGIN` and `# END`
    Neither,
}

/// The indexes of the lines that hold a block's markers.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: usize,
    pub(super) end: usize,
    /// The column where the content ends in the end marker's line.
    pub(super) end_column: usize,
}

#[derive(PartialEq)]
enum BlockOwner {
    ThisState,
    Other,
    Unknown,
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
        let (all, of_end) = (words(start), words(end));
        let naming = match all.iter().filter(|word| !of_end.contains(word)).count() {
            2.. => Naming::Start,
            1 if all.len() == 1 => Naming::Neither,
            _ => Naming::Both,
        };
        Ok(Self { start, end, naming })
    }

    /// Finds the blocks to fill with `content`. Only the lines that best match the start marker
    /// begin a block.
    pub(super) fn blocks(&self, lines: &[&str], content: &str) -> Result<Vec<Span>> {
        let (mut matched, mut unknown, mut last_end) = (Vec::new(), Vec::new(), None);
        for (index, line) in lines.iter().enumerate() {
            let Some(start) = self.start_in(line).filter(|_| last_end != Some(index)) else {
                continue;
            };
            let end = self.end_of(lines, index, &start);
            let span = end.map(|(end, it)| Span {
                start: index,
                end,
                end_column: it.content_length(&start),
            });
            last_end = span.map(|span| span.end);
            match self.owner(&start, end.as_ref().map(|(_, it)| it)) {
                BlockOwner::ThisState => matched.push((start.match_quality(), line.trim(), span)),
                BlockOwner::Unknown => unknown.extend(span),
                BlockOwner::Other => {}
            }
        }
        let Some((best, first, _)) = matched.iter().min_by_key(|(quality, ..)| *quality).copied()
        else {
            return self.accept_ambiguous(unknown, lines, content);
        };
        let mut blocks = Vec::<Span>::new();
        for (_, line, span) in matched.into_iter().filter(|(quality, ..)| *quality == best) {
            ensure!(
                line == first,
                "several different lines hold the marker {:?}; give the whole line that is meant",
                self.start
            );
            let span = span.with_context(|| {
                format!(
                    "the block has no end: no line with {:?} follows {:?}",
                    self.end, self.start
                )
            })?;
            if blocks.last().is_none_or(|outer| outer.end < span.start) {
                blocks.push(span);
            }
        }
        Ok(blocks)
    }

    /// Accepts a block that may belong to another state only if it is the sole candidate, and is
    /// empty or already has `content`.
    fn accept_ambiguous(
        &self,
        unknown: Vec<Span>,
        lines: &[&str],
        content: &str,
    ) -> Result<Vec<Span>> {
        let Some(&Span { start, end, end_column }) = unknown.first() else { return Ok(unknown) };
        let old = lines[start + 1..end].concat() + &lines[end][..end_column];
        if unknown.len() > 1 || !old.trim().is_empty() && old != content {
            bail!(
                "cannot tell whether line {} begins the block {:?} or another one; if it is this block, \
                 give its whole lines as the markers, and if not, add the two markers to the file",
                start + 1,
                self.start
            );
        }
        Ok(unknown)
    }

    fn owner(&self, start: &MarkerLine<'_>, end: Option<&MarkerLine<'_>>) -> BlockOwner {
        use Naming::*;
        use Suffix::*;
        let Some(end) = end else {
            let is_other = matches!((start.suffix, self.naming), (Joined, _) | (Word, Start));
            return if is_other { BlockOwner::Other } else { BlockOwner::ThisState };
        };
        let owner = match (start.suffix, self.naming) {
            (Remark, _) => BlockOwner::ThisState,
            _ if start.has_same_name(end) => match (start.suffix, end.suffix) {
                (Joined | Word, _) | (_, Word) => BlockOwner::Other,
                _ => BlockOwner::Unknown,
            },
            (Joined, Start | Neither) | (Word, Start) => BlockOwner::Other,
            (Joined, Both) | (Word, Neither) | (Unclear, Start) => BlockOwner::Unknown,
            _ if end.suffix == Word => BlockOwner::Unknown,
            (Word, Both) | (Unclear, Both | Neither) => BlockOwner::ThisState,
        };
        if owner == BlockOwner::ThisState && start.has_same_label(end) {
            BlockOwner::Unknown
        } else {
            owner
        }
    }

    /// Finds the start marker in a line. If one marker is a substring of the other, a line that has
    /// the longer one counts only for that one.
    fn start_in<'l>(&self, line: &'l str) -> Option<MarkerLine<'l>> {
        let is_end = is_substring(self.start, self.end) && line.contains(self.end);
        let all = MarkerLine::all(line, self.start).filter(|it| !it.continues_a_word && !is_end);
        all.min_by_key(|it| it.suffix == Suffix::Joined)
    }

    fn end_in<'l>(&self, line: &'l str) -> Option<MarkerLine<'l>> {
        let is_start = is_substring(self.end, self.start) && line.contains(self.start);
        let all = MarkerLine::all(line, self.end).filter(|_| !is_start);
        all.min_by_key(|it| it.suffix == Suffix::Joined)
    }

    /// Finds the end marker of the block that starts at line `at`, skipping nested blocks. Content
    /// may directly precede the end marker.
    fn end_of<'l>(
        &self,
        lines: &[&'l str],
        at: usize,
        start: &MarkerLine<'_>,
    ) -> Option<(usize, MarkerLine<'l>)> {
        let mut inner = Vec::<MarkerLine<'_>>::new();
        for (index, line) in lines.iter().enumerate().skip(at + 1) {
            if let Some(end) = self.end_in(line) {
                let is_closed = |it: &MarkerLine<'_>| match end.suffix {
                    Suffix::Remark => {
                        it.match_quality() == MatchQuality::Alone || self.naming == Naming::Start
                    }
                    _ => it.has_same_name(&end),
                };
                if let Some(position) = inner.iter().rposition(is_closed) {
                    inner.truncate(position);
                    continue;
                }
                if end.suffix != Suffix::Joined || start.has_same_name(&end) {
                    return Some((index, end));
                }
            }
            inner.extend(self.start_in(line));
        }
        None
    }
}

fn is_substring(marker: &str, other: &str) -> bool {
    marker.trim() != other.trim() && other.contains(marker)
}
