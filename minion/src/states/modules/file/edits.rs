//! `file.replace`, `file.line` and `file.blockreplace`, whose edits the functions share.

use anyhow::Result;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::lines::Quoted;
use super::source::{Source, Template, Variables};
use super::{in_order, report};
use crate::filesystem::edits::{Block, Edit, Otherwise, shown};
use crate::filesystem::{Absolute, Backup, TextFile};
use crate::states::{Context, Outcome, State};

impl<E: Edit> State for E {
    const NAME: &'static str = <E as Edit>::NAME;
    const HELP: &'static str = <E as Edit>::HELP;

    fn check(&self) -> Result<()> {
        Edit::check(self)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        Ok(edited(self.name(), self.edit(context.work, context.test)?, context))
    }
}

pub(super) fn edited(name: &Absolute, diff: Option<Value>, context: &Context<'_>) -> Outcome {
    let subject = format!("File {name}");
    match diff {
        Some(diff) => report(context, &subject, "updated", json!({"diff": diff})),
        None => in_order(&subject),
    }
}

#[derive(Deserialize)]
pub(super) struct BlockReplace {
    name: Absolute,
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

impl State for BlockReplace {
    const NAME: &str = "file.blockreplace";
    const HELP: &str = "Keeps the lines between two markers of a file.";

    fn check(&self) -> Result<()> {
        let has_sources = !self.quoted()?.is_empty();
        self.block(if has_sources { "" } else { &self.content })?.check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let content = self.content.clone() + &self.quoted()?.texts(&self.name, context)?.concat();
        let (file, block) = (TextFile::open(context.work, &self.name)?, self.block(&content)?);
        let diff = file.save(&block.applied(file.text())?, &self.backup, context.test)?;
        Ok(edited(&self.name, diff.map(|diff| shown(diff, self.show_changes)), context))
    }
}

impl BlockReplace {
    fn block<'a>(&'a self, content: &'a str) -> Result<Block<'a>> {
        Ok(Block {
            marker_start: self.marker_start.as_deref(),
            marker_end: self.marker_end.as_deref(),
            content,
            append_newline: self.append_newline,
            otherwise: self.otherwise()?,
        })
    }

    fn otherwise(&self) -> Result<Otherwise> {
        let (before, after) =
            (self.insert_before_match.as_deref(), self.insert_after_match.as_deref());
        Otherwise::new(self.append_if_not_found, self.prepend_if_not_found, before, after)
    }

    fn quoted(&self) -> Result<Quoted> {
        let Self {
            source, source_hash, sources, source_hashes, template, defaults, context, ..
        } = self;
        Quoted::new((source, source_hash), (sources, source_hashes), *template, defaults, context)
    }
}
