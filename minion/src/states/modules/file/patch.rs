//! The `file.patch` state.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::command::split_words;
use brine_system::download;
use brine_system::filesystem::{AbsolutePath, PathLock, SymlinkMode, TemporaryDirectory, patch};
use serde::Deserialize;

use super::report;
use super::source::{Fetch, Source, Template, Variables};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// The options that would defeat the trial runs, or that the state sets itself.
const RESERVED_OPTIONS: [&str; 6] = ["-N", "--forward", "-r", "--reject-file", "-o", "--output"];

#[derive(Deserialize)]
pub(super) struct Patch {
    name: AbsolutePath,
    source: OneOrMany<Source>,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    #[serde(default)]
    skip_verify: bool,
    #[serde(default)]
    template: Template,
    #[serde(default)]
    context: Variables,
    #[serde(default)]
    defaults: Variables,
    #[serde(default)]
    options: String,
    reject_file: Option<AbsolutePath>,
    strip: Option<u32>,
}

impl State<BlockingContext> for Patch {
    const NAME: &str = "file.patch";
    const HELP: &str = "Applies a patch to a file or a directory, if all of it applies.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        for option in self.options()? {
            let is_reserved = RESERVED_OPTIONS.iter().any(|it| option.starts_with(it));
            ensure!(!is_reserved, "`options` cannot have {option}");
        }
        self.fetch().check(&self.source.0)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (_, content) =
            self.fetch().first_existing(&self.source.0, &self.name, |_| Ok(true), context)?;
        let scratch = TemporaryDirectory::new()?;
        let (file, options) = (scratch.path().join("patch"), self.options()?);
        download::save(&content.context("the patch was not fetched")?, &file)?;
        let run = |more: &[&str]| {
            let all = options.iter().cloned().chain(more.iter().map(|it| (*it).to_owned()));
            patch::run(context.host, &self.name, &file, &Vec::from_iter(all))
        };

        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let (trial, label) = (run(&["--dry-run"])?, format!("The patch of {}", self.name));
        if trial.succeeded() && context.test {
            return Ok(report(context, &label, "applied", trial.report()));
        } else if trial.succeeded() {
            let applied = run(&[])?;
            return Ok(match applied.succeeded() {
                true => report(context, &label, "applied", applied.report()),
                false => Outcome::failed(format!("{label} failed")).with_changes(applied.report()),
            });
        } else if run(&["--dry-run", "--reverse", "--force"])?.succeeded() {
            return Ok(Outcome::unchanged("Patch was already applied"));
        }
        if let Some(rejects) = self.reject_file.as_ref().filter(|_| !context.test) {
            let directory = rejects.parent().unwrap_or(Path::new("/"));
            ensure!(directory.is_dir(), "the directory of `reject_file` does not exist");
            let output = format!("--output={}", scratch.path().join("output").display());
            run(&[&output, &format!("--reject-file={rejects}")])?;
        }
        let printed = format!("{}\n{}", trial.stdout, trial.stderr);
        bail!("the patch would not apply cleanly, so nothing was changed:\n{}", printed.trim())
    }
}

impl Patch {
    fn options(&self) -> Result<Vec<String>> {
        let given = split_words(&self.options).context("argument `options`")?;
        Ok(self.strip.map(|count| format!("--strip={count}")).into_iter().chain(given).collect())
    }

    fn fetch(&self) -> Fetch<'_> {
        Fetch {
            source_hash: self.source_hash.as_deref(),
            source_hash_name: self.source_hash_name.as_deref(),
            skip_verify: self.skip_verify,
            variables: self.template.variables(&self.defaults, &self.context),
            ..Fetch::default()
        }
    }
}
