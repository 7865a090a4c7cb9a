//! The `file.replace`, `file.line` and `file.blockreplace` states, which share their edits with the
//! functions of the same names.

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::filesystem::edits::{Block, Edit, IfMissing, reported_diff};
use brine_system::filesystem::{AbsolutePath, Backup, TextFile};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::lines::TextSources;
use super::source::{Source, Template, Variables};
use super::{accumulated, already_correct, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// Exposes an edit as a state.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Editing<E>(E);

impl<E: Edit> State<BlockingContext> for Editing<E> {
    const NAME: &'static str = E::NAME;
    const HELP: &'static str = E::HELP;

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        Ok(edit_outcome(self.0.name(), self.0.edit(context.host, context.test)?, context))
    }
}

pub(super) fn edit_outcome(
    name: &AbsolutePath,
    diff: Option<Value>,
    context: &Context<'_>,
) -> Outcome {
    let label = format!("File {name}");
    match diff {
        Some(diff) => report(context, &label, "updated", json!({"diff": diff})),
        None => already_correct(&label),
    }
}

#[derive(Deserialize)]
pub(super) struct BlockReplace {
    name: AbsolutePath,
    marker_start: Option<String>,
    marker_end: Option<String>,
    #[serde(default)]
    content: String,
    #[serde(default)]
    append_if_not_found: bool,
    #[serde(default)]
    prepend_if_not_found: bool,
    insert_before_match: Option<String>,
    insert_after_match: Option<String>,
    append_newline: Option<bool>,
    #[serde(default)]
    backup: Backup,
    show_changes: Option<bool>,
    source: Option<Source>,
    source_hash: Option<String>,
    #[serde(default)]
    sources: Vec<Source>,
    #[serde(default)]
    source_hashes: Vec<String>,
    template: Option<Template>,
    #[serde(default)]
    defaults: Variables,
    #[serde(default)]
    context: Variables,
}

impl State<BlockingContext> for BlockReplace {
    const NAME: &str = "file.blockreplace";
    const HELP: &str = "Manages the lines between two markers of a file.";

    fn check(&self) -> Result<()> {
        let has_sources = !self.text_sources()?.is_empty();
        self.block(if has_sources { "" } else { &self.content })?.check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let given = Some(self.content.clone()).filter(|content| !content.is_empty());
        let lines =
            Vec::from_iter(given.into_iter().chain(accumulated::lines(&self.name, context)));
        let content = lines.join("\n") + &self.text_sources()?.texts(&self.name, context)?.concat();
        let (file, block) = (TextFile::open(context.host, &self.name)?, self.block(&content)?);
        let diff = file.save(&block.apply_to(file.text())?, &self.backup, context.test)?;
        Ok(edit_outcome(
            &self.name,
            diff.map(|diff| reported_diff(diff, self.show_changes)),
            context,
        ))
    }
}

impl BlockReplace {
    fn block<'a>(&'a self, content: &'a str) -> Result<Block<'a>> {
        Ok(Block {
            marker_start: self.marker_start.as_deref(),
            marker_end: self.marker_end.as_deref(),
            content,
            append_newline: self.append_newline,
            if_missing: self.if_missing()?,
        })
    }

    fn if_missing(&self) -> Result<IfMissing> {
        let (before, after) =
            (self.insert_before_match.as_deref(), self.insert_after_match.as_deref());
        IfMissing::new(self.append_if_not_found, self.prepend_if_not_found, before, after)
    }

    fn text_sources(&self) -> Result<TextSources> {
        let Self {
            source, source_hash, sources, source_hashes, template, defaults, context, ..
        } = self;
        TextSources::new(
            (source, source_hash),
            (sources, source_hashes),
            *template,
            defaults,
            context,
        )
    }
}
