//! The `file.append`, `file.prepend`, `file.comment` and `file.uncomment` states.

use anyhow::{Result, ensure};
use brine_matchers::python_regex::{Regex, escape};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_states::{Outcome, State};
use brine_system::filesystem::edits::prepended;
use brine_system::filesystem::{AbsolutePath, Access, Backup, SymlinkMode, TextFile};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::edits::edit_outcome;
use super::source::{self, Fetch, Source, Template, Variables};
use super::{HIDDEN, prepare_path, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// The sources whose text is inserted into a file. They are templates unless `template` is false.
pub(super) struct TextSources {
    sources: Vec<Source>,
    fetch: Fetch<'static>,
}

impl TextSources {
    pub(super) fn new(
        (source, hash): (&Option<Source>, &Option<String>),
        (sources, hashes): (&[Source], &[String]),
        template: Option<Template>,
        defaults: &Variables,
        context: &Variables,
    ) -> Result<Self> {
        ensure!(source.is_none() || sources.is_empty(), "give only one of `source` and `sources`");
        let mut hashes = hash.iter().chain(hashes).cloned();
        let with_hash =
            |it: &Source| Source { hash: hashes.next().or(it.hash.clone()), ..it.clone() };
        let sources = Vec::from_iter(source.iter().chain(sources).map(with_hash));
        let variables = template.unwrap_or(Template(true)).variables(defaults, context);
        let fetch = Fetch { variables, is_fragment: true, ..Fetch::default() };
        fetch.check(&sources).map(|()| Self { sources, fetch })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub(super) fn texts(&self, name: &AbsolutePath, context: &Context<'_>) -> Result<Vec<String>> {
        self.fetch.texts(&self.sources, name, context)
    }
}

pub(super) type Append = Add<false>;
pub(super) type Prepend = Add<true>;

#[derive(Deserialize)]
pub(super) struct Add<const AT_START: bool> {
    name: AbsolutePath,
    text: Option<OneOrMany<Value>>,
    #[serde(default)]
    makedirs: bool,
    ignore_whitespace: Option<bool>,
    #[serde(default)]
    header: bool,
    show_changes: Option<bool>,
    template: Option<Template>,
    source: Option<Source>,
    #[serde(default)]
    sources: Vec<Source>,
    source_hash: Option<String>,
    #[serde(default)]
    source_hashes: Vec<String>,
    #[serde(default)]
    context: Variables,
    #[serde(default)]
    defaults: Variables,
}

impl<const AT_START: bool> State<BlockingContext> for Add<AT_START> {
    const NAME: &'static str = if AT_START { "file.prepend" } else { "file.append" };
    const HELP: &'static str = match AT_START {
        true => "Adds text at the start of a file, unless it has that text.",
        false => "Adds text at the end of a file, unless it has that text.",
    };

    fn check(&self) -> Result<()> {
        ensure!(AT_START || !self.header, "`header` is only for file.prepend");
        let has_source = !self.text_sources()?.is_empty();
        ensure!(has_source != self.text.is_some(), "give one of `text`, `source` and `sources`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let chunks = match &self.text {
            Some(OneOrMany(chunks)) => chunks.iter().map(python::text).collect(),
            None => self.text_sources()?.texts(&self.name, context)?,
        };
        let file = TextFile::open_or_new(context.host, &self.name)?;
        let mut lines = Vec::new();
        for chunk in &chunks {
            if self.header || !self.is_in(file.text(), chunk)? {
                lines.extend(chunk.lines());
            }
        }
        if self.header && file.text().lines().take(lines.len()).eq(lines.iter().copied()) {
            lines.clear();
        }
        if !file.exists() {
            if context.test {
                let name = self.name.to_string();
                return Ok(report(
                    context,
                    &format!("File {name}"),
                    "created",
                    json!({"new": name}),
                ));
            }
            let path_at =
                prepare_path(&self.name, SymlinkMode::Follow, self.makedirs.then(Access::default))?;
            if lines.is_empty() {
                path_at.write(&source::bytes(String::new()), &Access::default())?;
            }
        }
        let diff = match AT_START {
            true => file.save(&prepended(file.text(), &lines), &Backup::NONE, context.test)?,
            false => file.append(&lines, context.test)?,
        };
        let shown =
            |diff| if self.show_changes == Some(false) { json!(HIDDEN) } else { json!(diff) };
        Ok(edit_outcome(&self.name, diff.map(shown), context))
    }
}

impl<const AT_START: bool> Add<AT_START> {
    fn text_sources(&self) -> Result<TextSources> {
        let (one, many) =
            ((&self.source, &self.source_hash), (&*self.sources, &*self.source_hashes));
        TextSources::new(one, many, self.template, &self.defaults, &self.context)
    }

    fn is_in(&self, text: &str, chunk: &str) -> Result<bool> {
        if self.ignore_whitespace == Some(false) {
            // Salt treats the text as a regex here.
            let as_regex = Regex::new(&format!("(?m){chunk}")).and_then(|it| it.is_match(text));
            return Ok(text.contains(chunk) || as_regex.unwrap_or(false));
        }
        Ok(has_words(text, chunk))
    }
}

/// Whether some run of whole lines consists of the words of `chunk`, with any or no whitespace
/// between them.
fn has_words(text: &str, chunk: &str) -> bool {
    let starts = text.match_indices('\n').map(|(at, _)| at + 1);
    [0].into_iter().chain(starts).any(|start| {
        let mut words = chunk.split_ascii_whitespace();
        let rest =
            words.try_fold(&text[start..], |rest, word| rest.trim_ascii_start().strip_prefix(word));
        rest.is_some_and(|rest| rest.lines().next().is_none_or(|tail| tail.trim_ascii().is_empty()))
    })
}

pub(super) type Comment = Toggle<true>;
pub(super) type Uncomment = Toggle<false>;

#[derive(Deserialize)]
pub(super) struct Toggle<const COMMENTS: bool> {
    name: AbsolutePath,
    regex: String,
    char: Option<String>,
    #[serde(default)]
    backup: Backup,
    #[serde(default)]
    ignore_missing: bool,
}

impl<const COMMENTS: bool> State<BlockingContext> for Toggle<COMMENTS> {
    const NAME: &'static str = if COMMENTS { "file.comment" } else { "file.uncomment" };
    const HELP: &'static str = match COMMENTS {
        true => "Comments out the lines that a regex matches.",
        false => "Uncomments the lines that match a regex after the comment character.",
    };

    fn check(&self) -> Result<()> {
        ensure!(!self.comment_prefix().is_empty(), "`char` is empty");
        self.regex_with_prefix("").map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (file, comment_prefix) =
            (TextFile::open(context.host, &self.name)?, self.comment_prefix());
        let indent = if self.matches_indented_lines(file.text())? { r"[ \t]*" } else { "" };
        let (to_change, done) = match COMMENTS {
            true => (
                self.regex_with_prefix(indent)?,
                self.regex_with_prefix(&format!(r"\s*(?:{})+\s*", escape(comment_prefix)))?,
            ),
            false => (
                self.regex_with_prefix(&format!(r"{indent}{}\s*", escape(comment_prefix)))?,
                self.regex_with_prefix(r"\s*")?,
            ),
        };
        let (mut text, mut was_found) = (String::new(), false);
        for line in file.text().split_inclusive('\n') {
            let is_comment = line.trim_start().starts_with(comment_prefix);
            let needs_change = is_comment != COMMENTS && to_change.is_match(line)?;
            was_found |= needs_change || is_comment == COMMENTS && done.is_match(line)?;
            match (needs_change, COMMENTS) {
                (true, true) => text.extend([comment_prefix, line]),
                (true, false) => {
                    let (indent, comment) = line.split_at(line.find(comment_prefix).unwrap_or(0));
                    text.extend([indent, comment.trim_start_matches(comment_prefix)]);
                }
                (false, _) => text += line,
            }
        }
        ensure!(was_found || self.ignore_missing, "no line of {} matches `regex`", self.name);
        let diff = file.save(&text, &self.backup, context.test)?;
        Ok(edit_outcome(&self.name, diff.map(Value::from), context))
    }
}

impl<const COMMENTS: bool> Toggle<COMMENTS> {
    fn comment_prefix(&self) -> &str {
        self.char.as_deref().unwrap_or("#")
    }

    /// Whether indented lines can match. `^` anchors the regex to the first column. But `uncomment`
    /// always expects the comment prefix before it, so there `^` excludes indented lines only if an
    /// unindented line matches.
    fn matches_indented_lines(&self, text: &str) -> Result<bool> {
        if !self.flags_and_regex().1.starts_with('^') {
            return Ok(true);
        } else if COMMENTS {
            return Ok(false);
        }
        let unindented =
            self.regex_with_prefix(&format!(r"(?:{}\s*)?", escape(self.comment_prefix())))?;
        for line in text.split_inclusive('\n') {
            if unindented.is_match(line)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn flags_and_regex(&self) -> (&str, &str) {
        let has_flags = self.regex.starts_with("(?") && self.regex.get(3..4) == Some(")");
        self.regex.split_at(if has_flags { 4 } else { 0 })
    }

    /// Builds a regex for a line that starts with `prefix` followed by the user's regex.
    fn regex_with_prefix(&self, prefix: &str) -> Result<Regex> {
        let (flags, regex) = self.flags_and_regex();
        Regex::new(&format!("{flags}^{prefix}(?:{})", regex.trim_start_matches('^')))
    }
}
