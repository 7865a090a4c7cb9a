//! The `file.blockreplace` edit.

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::python_regex::Regex;

use super::appended;
use super::marker_line::is_word;
use super::markers::{Markers, Span};

/// The lines between two markers.
pub struct Block<'a> {
    pub marker_start: Option<&'a str>,
    pub marker_end: Option<&'a str>,
    pub content: &'a str,
    /// `None` ends the content with a newline unless it has one.
    pub append_newline: Option<bool>,
    pub if_missing: IfMissing,
}

/// Where to insert the block if the file has none.
pub enum IfMissing {
    Nowhere,
    End,
    Start,
    Before(Regex),
    After(Regex),
}

impl IfMissing {
    pub fn new(
        append: bool,
        prepend: bool,
        before: Option<&str>,
        after: Option<&str>,
    ) -> Result<Self> {
        let regex = |it: Option<&str>| it.filter(|it| !it.is_empty()).map(Regex::new).transpose();
        Ok(match (append, prepend, regex(before)?, regex(after)?) {
            (false, false, None, None) => Self::Nowhere,
            (true, false, None, None) => Self::End,
            (false, true, None, None) => Self::Start,
            (false, false, Some(regex), None) => Self::Before(regex),
            (false, false, None, Some(regex)) => Self::After(regex),
            _ => bail!(
                "give only one of `append_if_not_found`, `prepend_if_not_found`, \
                 `insert_before_match` and `insert_after_match`"
            ),
        })
    }
}

impl Block<'_> {
    pub fn apply_to(&self, text: &str) -> Result<String> {
        let (markers, content) = self.markers_and_content()?;
        if let Some(new) = replace_blocks(text, markers, &content)? {
            return Ok(new);
        }
        let Markers { start, end, .. } = markers;
        let at = self.offset(text)?.with_context(|| match text.contains(start) {
            true => format!("the marker {start:?} is there only as a part of another block's"),
            false => format!("no line has the marker {start:?}"),
        })?;
        Ok(appended(&text[..at], &[format!("{start}\n{content}{end}")]) + &text[at..])
    }

    /// Rejects arguments that are invalid for any file.
    pub fn check(&self) -> Result<()> {
        self.markers_and_content().map(drop)
    }

    /// Validates and returns the markers and the text to put between them.
    fn markers_and_content(&self) -> Result<(Markers<'_>, String)> {
        let markers = Markers::new(self.marker_start, self.marker_end)?;
        let mut content = without_markers(&self.content.replace("\r\n", "\n"), markers);
        if self.append_newline.unwrap_or(!content.ends_with('\n')) {
            content.push('\n');
        }
        let block = format!("{}\n{content}{}\n", markers.start, markers.end);
        let whole = Vec::from_iter(block.split_inclusive('\n'));
        ensure!(
            matches!(markers.blocks(&whole, &content).as_deref(), Ok([only]) if only.end + 1 == whole.len()),
            "the content holds one of the markers, so the next run would not find the block's end; \
             choose other markers"
        );
        Ok((markers, content))
    }

    fn offset(&self, text: &str) -> Result<Option<usize>> {
        let (regex, is_after) = match &self.if_missing {
            IfMissing::Nowhere => return Ok(None),
            IfMissing::Start => return Ok(Some(0)),
            IfMissing::End => return Ok(Some(text.len())),
            IfMissing::Before(regex) => (regex, false),
            IfMissing::After(regex) => (regex, true),
        };
        let mut offset = 0;
        for line in text.split_inclusive('\n') {
            if regex.is_match(line)? {
                return Ok(Some(if is_after { offset + line.len() } else { offset }));
            }
            offset += line.len();
        }
        Ok(None)
    }
}

/// Replaces the content of each matching block. Returns `None` if there is none.
fn replace_blocks(text: &str, markers: Markers<'_>, content: &str) -> Result<Option<String>> {
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    let (blocks, mut new, mut next) = (markers.blocks(&lines, content)?, String::new(), 0);
    for &Span { start, end, end_column } in &blocks {
        new.extend(lines[next..=start].iter().copied());
        new.extend([content, lines[end][end_column..].trim_end_matches('\n'), "\n"]);
        next = end + 1;
    }
    Ok((!blocks.is_empty()).then(|| new + &lines[next..].concat()))
}

/// Strips markers that the content already includes, so that it does not get a second pair.
fn without_markers(content: &str, markers: Markers<'_>) -> String {
    let mut lines = Vec::from_iter(content.split_inclusive('\n'));
    for Span { start, end, end_column } in markers.blocks(&lines, "").unwrap_or_default() {
        let before_end = &lines[end][..end_column];
        (lines[start], lines[end]) =
            ("", if before_end.contains(is_word) { before_end } else { "" });
    }
    lines.concat()
}
