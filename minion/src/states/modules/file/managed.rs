//! The `file.managed` state.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_sls::data;
use brine_sls::tree::Content;
use brine_states::{Outcome, State};
use brine_system::filesystem::{AbsolutePath, Access, Mode, PathAt, PathLock, SymlinkMode};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::access;
use super::checksum::Checksum;
use super::source::{self, Fetch, Scheme, Source, Template, Variables};
use super::writer::{BackupMode, CheckCmd, FileWriter, Target};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Managed {
    name: AbsolutePath,
    source: Option<OneOrMany<Source>>,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    #[serde(default)]
    skip_verify: bool,
    verify_ssl: Option<bool>,
    /// Ignored: downloads are never kept.
    #[serde(rename = "keep_source")]
    _keep_source: Option<bool>,
    contents: Option<Value>,
    contents_pillar: Option<OneOrMany<String>>,
    contents_grains: Option<OneOrMany<String>>,
    contents_newline: Option<bool>,
    contents_delimiter: Option<String>,
    allow_empty: Option<bool>,
    #[serde(rename = "encoding")]
    _encoding: Option<Utf8>,
    #[serde(default)]
    template: Template,
    #[serde(default)]
    context: Variables,
    #[serde(default)]
    defaults: Variables,
    user: Option<String>,
    group: Option<String>,
    mode: Option<String>,
    #[serde(default)]
    makedirs: bool,
    dir_mode: Option<Mode>,
    replace: Option<bool>,
    create: Option<bool>,
    follow_symlinks: Option<bool>,
    #[serde(default)]
    backup: BackupMode,
    show_changes: Option<bool>,
    show_diff: Option<bool>,
    #[serde(default)]
    new_file_diff: bool,
    check_cmd: Option<OneOrMany<String>>,
    tmp_dir: Option<AbsolutePath>,
    #[serde(default)]
    tmp_ext: String,
}

/// The only supported value of `encoding`.
#[derive(Deserialize)]
pub(super) enum Utf8 {
    #[serde(rename = "utf-8", alias = "utf8")]
    Utf8,
}

impl State<BlockingContext> for Managed {
    const NAME: &str = "file.managed";
    const HELP: &str = "Atomically sets a file's content, owner and mode.";

    fn check(&self) -> Result<()> {
        let sources = self.sources();
        let given = [
            !sources.is_empty(),
            self.contents.is_some(),
            self.contents_pillar.is_some(),
            self.contents_grains.is_some(),
        ];
        ensure!(
            given.into_iter().filter(|given| *given).count() < 2,
            "give only one of `source`, `contents`, `contents_pillar` and `contents_grains`"
        );
        let is_local = !sources.is_empty() && sources.iter().all(|it| it.scheme == Scheme::Local);
        ensure!(
            is_local || !self.keeps_mode(),
            "`mode: keep` is supported only for a local source"
        );
        self.mode()?;
        self.check_cmd().programs()?;
        // Later sources are validated only if they are fetched.
        let always_fetched = sources.first().filter(|_| self.replace != Some(false));
        self.fetch(None).check(always_fetched.map_or(&[], std::slice::from_ref))
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let inline = self.inline(context)?;
        let link = if self.follow_symlinks == Some(false) {
            SymlinkMode::NoFollow
        } else {
            SymlinkMode::Follow
        };
        let target = Target::new(&self.name, link)?;
        if !target.exists() && self.create == Some(false) {
            return Ok(target.not_created());
        }
        let mut access = access(&self.user, &self.group, self.mode()?, context)?;
        let variables = self.template.variables(&self.defaults, &self.context);
        let variables = variables.map(|given| with_file_variables(given, &self.name, &access));
        let wanted = match (inline, variables) {
            _ if target.exists() && self.replace == Some(false) => None,
            (Some(text), None) => Some(source::bytes(text)),
            (Some(text), Some(variables)) => {
                Some(source::bytes(context.render_text("contents", &text, &variables)?))
            }
            (None, _) if self.sources().is_empty() => None,
            (None, variables) => self.fetch_content(&target, variables, &mut access, context)?,
        };
        let writer = FileWriter {
            access,
            makedirs: self.makedirs,
            dir_mode: self.dir_mode,
            backup: self.backup,
            hides_changes: self.hides_changes(),
            new_file_diff: self.new_file_diff,
            check: self.check_cmd(),
        };
        // The lock is not held while fetching, since a template may itself change the file.
        let _lock = PathLock::acquire(context.host, &self.name, link)?;
        let now = Target::new(&self.name, link)?;
        let requires_existing = target.exists() && (wanted.is_none() || self.create == Some(false));
        ensure!(
            now.exists() || !requires_existing,
            "{} was removed while the state ran",
            self.name
        );
        let keeps_content = now.exists() && self.replace == Some(false);
        writer.apply(&now, wanted.as_ref().filter(|_| !keeps_content), context)
    }
}

impl Managed {
    fn sources(&self) -> &[Source] {
        match self.source.as_ref().map_or(&[][..], |sources| &sources.0) {
            [only] if only.address.is_empty() => &[],
            sources => sources,
        }
    }

    fn check_cmd(&self) -> CheckCmd<'_> {
        CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext)
    }

    /// The diff is hidden by default for `contents_pillar`, because any pillar value may be a
    /// secret.
    fn hides_changes(&self) -> bool {
        let choices = [self.show_changes, self.show_diff];
        choices.contains(&Some(false))
            || (self.contents_pillar.is_some() && !choices.contains(&Some(true)))
    }

    fn keeps_mode(&self) -> bool {
        self.mode.as_ref().is_some_and(|mode| mode.eq_ignore_ascii_case("keep"))
    }

    fn mode(&self) -> Result<Option<Mode>> {
        let mode = self.mode.clone().filter(|_| !self.keeps_mode());
        mode.map(Mode::try_from).transpose().context("argument `mode`")
    }

    fn fetch(&self, variables: Option<Variables>) -> Fetch<'_> {
        Fetch {
            source_hash: self.source_hash.as_deref(),
            source_hash_name: self.source_hash_name.as_deref(),
            skip_verify: self.skip_verify,
            skips_ssl_check: self.verify_ssl == Some(false),
            variables,
            is_fragment: false,
            replaces_link: self.follow_symlinks == Some(false),
        }
    }

    fn fetch_content(
        &self,
        target: &Target<'_>,
        variables: Option<Variables>,
        access: &mut Access,
        context: &Context<'_>,
    ) -> Result<Option<Content>> {
        let is_needed = |checksum: &Checksum| match target.content()? {
            Some(present) => Ok(!checksum.matches(&present)?),
            None => Ok(target.exists() || !context.test),
        };
        let (source, content) =
            self.fetch(variables).first_existing(self.sources(), &self.name, is_needed, context)?;
        if self.keeps_mode() {
            let found = PathAt::existing(&source.local_path()?, SymlinkMode::Follow)?;
            access.mode = found.map(|(_, status)| Mode(status.mode.0 & 0o777));
        }
        Ok(content)
    }

    /// The text of `contents`, `contents_pillar` or `contents_grains`.
    fn inline(&self, context: &Context<'_>) -> Result<Option<String>> {
        let delimiter = self.contents_delimiter.as_deref();
        let value = match (&self.contents, &self.contents_pillar, &self.contents_grains) {
            (Some(value), ..) => value.clone(),
            (_, Some(keys), _) => {
                look_up(&keys.0, "pillar", |key| context.pillar_at(key, delimiter))?
            }
            (.., Some(keys)) => look_up(&keys.0, "grains", |key| {
                Ok(data::find(&context.grains()?, key, delimiter).cloned())
            })?,
            _ => return Ok(None),
        };
        let parts = match value {
            Value::Null => return Ok(None),
            Value::Array(parts) if parts.is_empty() => bail!("the contents are an empty list"),
            Value::Array(parts) => parts.iter().map(python::text).collect(),
            one => vec![python::text(&one)],
        };
        let lines = parts.iter().flat_map(|part| part.lines());
        let mut text = String::from_iter(lines.flat_map(|line| [line, "\n"]));
        ensure!(
            !text.is_empty() || self.allow_empty != Some(false),
            "the contents are empty, and `allow_empty` is off"
        );
        if self.contents_newline == Some(false) {
            text.truncate(text.trim_end_matches('\n').len());
        }
        Ok(Some(text))
    }
}

/// Returns the value of one key, or the values of several as one line each.
fn look_up(
    keys: &[String],
    kind: &str,
    find: impl Fn(&str) -> Result<Option<Value>>,
) -> Result<Value> {
    let find =
        |key: &String| find(key)?.with_context(|| format!("there is no {key} in the {kind}"));
    Ok(match &mut keys.iter().map(find).collect::<Result<Vec<_>>>()?[..] {
        [one] => one.take(),
        many => Vec::from_iter(many.iter().map(python::text)).join("\n").into(),
    })
}

/// Adds the template variables that describe the managed file.
pub(super) fn with_file_variables(
    mut variables: Variables,
    name: &Path,
    access: &Access,
) -> Variables {
    let builtin = [
        ("name", json!(name.to_string_lossy())),
        ("user", json!(access.user.as_ref().map(|user| &user.name))),
        ("group", json!(access.group.as_ref().map(|group| &group.name))),
        ("mode", json!(access.mode.map(|mode| mode.to_string()))),
    ];
    for (key, value) in builtin {
        variables.entry(key).or_insert(value);
    }
    variables
}
