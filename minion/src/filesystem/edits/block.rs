//! `file.blockreplace`

use anyhow::{Context, Result, bail, ensure};
use brine_common::python_regex::Regex;

use super::appended;

/// The lines between two markers.
pub(crate) struct Block<'a> {
    pub(crate) marker_start: Option<&'a str>,
    pub(crate) marker_end: Option<&'a str>,
    pub(crate) content: &'a str,
    /// `None` ends the content with a newline unless it has one.
    pub(crate) append_newline: Option<bool>,
    pub(crate) otherwise: Otherwise,
}

/// Where a block goes if the file has none.
pub(crate) enum Otherwise {
    Nowhere,
    End,
    Start,
    Before(Regex),
    After(Regex),
}

impl Otherwise {
    pub(crate) fn new(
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
    pub(crate) fn applied(&self, text: &str) -> Result<String> {
        let start = self.marker_start.unwrap_or("#-- start managed zone --");
        let end = self.marker_end.unwrap_or("#-- end managed zone --");
        ensure!(!start.is_empty() && !end.is_empty(), "a marker cannot be empty");
        let mut content = self.content.replace("\r\n", "\n");
        if self.append_newline.unwrap_or(!content.ends_with('\n')) {
            content.push('\n');
        }

        let (mut new, mut is_inside, mut was_found) = (String::new(), false, false);
        for line in text.split_inclusive('\n') {
            if line.contains(start) {
                is_inside = true;
                new += line;
            } else if !is_inside {
                new += line;
            } else if let Some(at) = line.find(end) {
                (is_inside, was_found) = (false, true);
                new.extend([&content, line[at..].trim_end_matches('\n'), "\n"]);
            }
        }
        ensure!(!is_inside, "the block has no end: no line with {end:?} follows {start:?}");
        if was_found {
            return Ok(new);
        }
        let at = self.offset(text)?.with_context(|| format!("no line has the marker {start:?}"))?;
        let block = format!("{start}\n{content}{}", end.trim_end_matches(['\r', '\n']));
        Ok(appended(&text[..at], &[block]) + &text[at..])
    }

    fn offset(&self, text: &str) -> Result<Option<usize>> {
        let (regex, is_after) = match &self.otherwise {
            Otherwise::Nowhere => return Ok(None),
            Otherwise::Start => return Ok(Some(0)),
            Otherwise::End => return Ok(Some(text.len())),
            Otherwise::Before(regex) => (regex, false),
            Otherwise::After(regex) => (regex, true),
        };
        let mut offset = 0;
        for line in text.split_inclusive('\n') {
            if regex.is_found(line)? {
                return Ok(Some(if is_after { offset + line.len() } else { offset }));
            }
            offset += line.len();
        }
        Ok(None)
    }
}
