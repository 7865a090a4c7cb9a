//! The `git.latest` state.

mod fetch;
mod submodules;
mod update;

use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::process::which;
use brine_states::{Outcome, State};
use brine_system::accounts::{AccountName, users};
use brine_system::filesystem::{self, PathAt, SymlinkMode};
use brine_system::git::{Git, Kind, RefName, Remote};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::pkg;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};
use update::Update;

states!(Latest);

#[derive(Deserialize)]
struct Latest {
    name: String,
    target: PathBuf,
    rev: Option<RefName>,
    branch: Option<RefName>,
    remote: Option<RefName>,
    user: Option<AccountName>,
    #[serde(default)]
    force_checkout: bool,
    #[serde(default)]
    force_clone: bool,
    #[serde(default)]
    force_fetch: bool,
    #[serde(default)]
    force_reset: Reset,
    #[serde(default)]
    submodules: bool,
    depth: Option<NonZeroU32>,
    fetch_tags: Option<bool>,
    #[serde(default)]
    sync_tags: bool,
    update_head: Option<bool>,
    #[serde(default)]
    bare: bool,
    #[serde(default)]
    identity: OneOrMany<String>,
    https_user: Option<String>,
    https_pass: Option<Secret>,
}

/// The `force_reset` argument: when local work may be discarded.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
enum Reset {
    #[default]
    Never,
    ForRemoteChanges,
    Always,
}

impl TryFrom<Value> for Reset {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Bool(false) => Ok(Self::Never),
            Value::Bool(true) => Ok(Self::Always),
            _ if value == "remote-changes" => Ok(Self::ForRemoteChanges),
            _ => Err("expected true, false or remote-changes"),
        }
    }
}

impl State<BlockingContext> for Latest {
    const NAME: &str = "git.latest";
    const HELP: &str = "Clones a repository, and keeps the working copy at a revision. \
        bare and sync_tags cannot be true.";

    fn check(&self) -> Result<()> {
        let is_plain = !self.target.components().any(|part| part == Component::ParentDir);
        ensure!(
            self.target.is_absolute() && self.target.parent().is_some() && is_plain,
            "`target` must be an absolute path below /, without `..`"
        );
        ensure!(!self.sync_tags, "`sync_tags` cannot be true: local tags are not pruned");
        ensure!(!self.bare, "`bare` cannot be true");
        ensure!(self.update_head != Some(false), "`update_head` cannot be false");
        self.remote().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (remote, target) = (self.remote()?, &*self.target);
        let is_new = !target.join(".git").exists();
        let in_the_way = if is_new { contents(target)? } else { Vec::new() };
        ensure!(
            in_the_way.is_empty() || self.force_clone,
            "{} is not empty and is not a git repository; `force_clone: True` deletes what is in it",
            target.display()
        );
        let mut changes = Map::new();
        if is_new {
            changes.insert("new", json!(format!("{} => {}", remote.url, target.display())));
            changes.extend(in_the_way.first().map(|_| ("forced clone", true.into())));
        }
        let would_clone = format!("{} would be cloned to {}", remote.url, target.display());
        if context.test && is_new && !self.can_run()? {
            return Ok(Outcome::would_change(would_clone, changes));
        }
        let git =
            Git::new(context.host, target, self.user.as_ref())?.confined().with_remote(&remote);
        let git = git.with_keys(&self.identity.0, &|url, file| pkg::fetch(context, url, file))?;
        let rev = self.rev.clone().map_or_else(|| "HEAD".to_owned().try_into(), Ok)?;
        let revision = remote.resolve(&git, &rev)?;
        ensure!(
            self.depth.is_none() || revision.kind != Kind::Commit,
            "with `depth`, `rev` must be a branch or a tag"
        );
        if context.test && is_new {
            return Ok(Outcome::would_change(would_clone, changes));
        }
        let update = Update::new(&self, &git, &remote.url, &rev, &revision, changes);
        if is_new {
            in_the_way.iter().try_for_each(PathAt::remove)?;
            let initialized = update.init();
            if initialized.is_err() && !in_the_way.is_empty() {
                return Ok(Outcome::from_result(
                    initialized,
                    String::new(),
                    json!({"forced clone": true}),
                ));
            }
            initialized?;
        }
        Ok(update.run(context.test))
    }
}

impl Latest {
    fn remote(&self) -> Result<Remote> {
        Remote::new(&self.name, self.https_user.as_deref(), self.https_pass.as_ref())
    }

    /// Whether git, the user and its key exist. In test mode, earlier states may not have added
    /// them yet.
    fn can_run(&self) -> Result<bool> {
        let user = self.user.as_ref().map(|name| users::find(name)).transpose()?;
        let is_key_missing =
            self.identity.0.iter().any(|it| it.starts_with('/') && !Path::new(it).exists());
        Ok(which("git".as_ref()).is_some() && user.is_none_or(|it| it.is_some()) && !is_key_missing)
    }
}

/// Lists a directory without following another user's symlink, because root may delete the entries.
fn contents(directory: &Path) -> Result<Vec<PathAt>> {
    match PathAt::existing(directory, SymlinkMode::Follow)? {
        None => Ok(Vec::new()),
        Some((path_at, status)) if status.kind == filesystem::Kind::Directory => path_at.children(),
        Some(_) => bail!("{} is not a directory", directory.display()),
    }
}
