//! `git.latest`

mod update;

use std::fs;
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use brine_common::config::{OneOrMany, Secret};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use update::Update;

use super::pkg::fetch;
use crate::functions::which;
use crate::states::{Context, Outcome, State, StateFunction};
use crate::system::accounts::{AccountName, users};
use crate::system::git::{Git, Kind, RefName, Remote};

pub(super) const STATES: &[StateFunction] = &[StateFunction::of::<Latest>()];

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
    #[serde(default)]
    identity: OneOrMany<String>,
    https_user: Option<String>,
    https_pass: Option<Secret>,
}

/// When local work may be given up.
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

impl State for Latest {
    const NAME: &str = "git.latest";
    const HELP: &str = "Clones a repository, and keeps the working copy at a revision.";

    fn check(&self) -> Result<()> {
        let is_plain = !self.target.components().any(|part| part == Component::ParentDir);
        ensure!(
            self.target.is_absolute() && self.target.parent().is_some() && is_plain,
            "`target` must be an absolute path below /, without `..`"
        );
        ensure!(!self.sync_tags, "`sync_tags` cannot be true: local tags are never deleted");
        self.remote().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (remote, target) = (self.remote()?, &*self.target);
        let is_new = !target.join(".git").exists();
        let in_the_way = if is_new { contents(target)? } else { Vec::new() };
        ensure!(
            in_the_way.is_empty() || self.force_clone,
            "{} is not empty and is no git repository; `force_clone: True` deletes what is in it",
            target.display()
        );
        let mut changes = Map::new();
        if is_new {
            changes.insert("new".into(), json!(format!("{} => {}", remote.url, target.display())));
            changes.extend(in_the_way.first().map(|_| ("forced clone".into(), true.into())));
        }
        let would_clone = format!("{} would be cloned to {}", remote.url, target.display());
        if context.test && is_new && !self.can_run()? {
            return Ok(Outcome::would(would_clone, changes));
        }
        let git = Git::new(context.work, target, self.user.as_ref())?.confined().reaching(&remote);
        let git = git.with_keys(&self.identity.0, &|url, file| fetch(context, url, file))?;
        let rev = self.rev.clone().map_or_else(|| "HEAD".to_owned().try_into(), Ok)?;
        let revision = remote.resolve(&git, &rev)?;
        ensure!(
            self.depth.is_none() || revision.kind != Kind::Commit,
            "with `depth`, `rev` must be a branch or a tag"
        );
        if context.test && is_new {
            return Ok(Outcome::would(would_clone, changes));
        }
        let update = Update::new(&self, &git, &remote.url, &rev, &revision, changes);
        if is_new {
            in_the_way.iter().try_for_each(|path| remove(path))?;
            update.begin()?;
        }
        Ok(update.run(context.test))
    }
}

impl Latest {
    fn remote(&self) -> Result<Remote> {
        Remote::new(&self.name, self.https_user.as_deref(), self.https_pass.as_ref())
    }

    /// In test mode, git, the user and its key may be yet to come from earlier states.
    fn can_run(&self) -> Result<bool> {
        let user = self.user.as_ref().map(|name| users::find(name)).transpose()?;
        let lacks_key =
            self.identity.0.iter().any(|it| it.starts_with('/') && !Path::new(it).exists());
        Ok(which("git".as_ref()).is_some() && user.is_none_or(|it| it.is_some()) && !lacks_key)
    }
}

fn contents(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    } else if !folder.is_dir() {
        bail!("{} is not a folder", folder.display());
    }
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot read {}", folder.display()))
}

fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}
