//! The `git` states, and the arguments of `git.latest`.

mod bare;
mod config;
mod detached;
mod fetch;
mod present;
mod submodules;
mod update;

use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::process::which;
use brine_states::{Outcome, State};
use brine_system::accounts::{AccountName, users};
use brine_system::argument_types::Utf8Only;
use brine_system::filesystem::{self, PathAt, SymlinkMode};
use brine_system::git::{Git, Kind, RefName, RefPattern, Remote};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::pkg;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};
use update::Update;

states!(
    present::Cloned,
    config::ConfigSet,
    config::ConfigUnset,
    detached::Detached,
    Latest,
    present::Present
);

#[derive(Default, Deserialize)]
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
    mirror: bool,
    #[serde(default)]
    identity: OneOrMany<String>,
    https_user: Option<String>,
    https_pass: Option<Secret>,
    #[serde(default)]
    refspec_branch: RefPattern,
    #[serde(default)]
    refspec_tag: RefPattern,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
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
    const HELP: &str = "Clones a repository, and keeps the working copy at a revision.";

    fn check(&self) -> Result<()> {
        check_target("target", &self.target)?;
        ensure!(
            !self.is_bare() || self.rev.as_deref().is_none_or(|rev| rev == "HEAD"),
            "`rev` cannot be used with `bare` or `mirror`"
        );
        self.remote().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (remote, target) = (self.remote()?, &*self.target);
        let in_the_way = self.in_the_way()?;
        let (is_new, in_the_way) = (in_the_way.is_some(), in_the_way.unwrap_or_default());
        let mut changes = Map::new();
        if is_new {
            changes.insert("new", json!(format!("{} => {}", remote.url, target.display())));
            changes.extend(in_the_way.first().map(|_| ("forced clone", true.into())));
        }
        let would_clone = format!("{} would be cloned to {}", remote.url, target.display());
        if context.test && is_new && !can_run(self.user.as_ref(), &self.identity.0)? {
            return Ok(Outcome::would_change(would_clone, changes));
        }
        let git = self.git(&remote, context)?;
        if self.is_bare() && !(context.test && is_new) {
            let result = match is_new {
                true => bare::clone(&self, &git, &remote, &in_the_way, &mut changes),
                false => bare::update(&self, &git, &remote, context.test, &mut changes),
            };
            let label = format!("Repository {}", target.display());
            return Ok(match result {
                Ok(()) if changes.is_empty() => {
                    Outcome::unchanged(format!("{label} is up-to-date"))
                }
                Ok(()) if context.test => {
                    Outcome::would_change(format!("{label} would be updated"), changes)
                }
                result => Outcome::from_result(result, format!("{label} was updated"), changes),
            });
        } else if self.is_bare() {
            return Ok(Outcome::would_change(would_clone, changes));
        }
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

    fn remote_name(&self) -> &str {
        self.remote.as_deref().unwrap_or("origin")
    }

    fn is_bare(&self) -> bool {
        self.bare || self.mirror
    }

    fn git<'a>(&'a self, remote: &Remote, context: &Context<'a>) -> Result<Git<'a>> {
        let git = Git::new(context.host, &self.target, self.user.as_ref())?
            .confined()
            .with_remote(remote);
        git.with_keys(&self.identity.0, &|url, file| pkg::fetch(context, url, file))
    }

    /// What a clone must delete first, or `None` if the target is a repository already.
    fn in_the_way(&self) -> Result<Option<Vec<PathAt>>> {
        let (target, has) = (self.target.display(), |name: &str| self.target.join(name).exists());
        if if self.is_bare() { has("HEAD") && has("refs") } else { has(".git") } {
            return Ok(None);
        }
        ensure!(!has(".git"), "{target} is a working copy, and cannot become bare");
        let paths = contents(&self.target)?;
        ensure!(
            paths.is_empty() || self.force_clone,
            "{target} is not empty and is not a git repository; `force_clone: True` deletes what is in it"
        );
        Ok(Some(paths))
    }
}

fn check_target(argument: &str, path: &Path) -> Result<()> {
    let is_plain = !path.components().any(|part| part == Component::ParentDir);
    ensure!(
        path.is_absolute() && path.parent().is_some() && is_plain,
        "`{argument}` must be an absolute path below /, without `..`"
    );
    Ok(())
}

/// Whether git, the user and its keys exist. In test mode, earlier states may not have added them
/// yet.
fn can_run(user: Option<&AccountName>, keys: &[String]) -> Result<bool> {
    let user = user.map(|name| users::find(name)).transpose()?;
    let is_key_missing = keys.iter().any(|it| it.starts_with('/') && !Path::new(it).exists());
    Ok(which("git".as_ref()).is_some() && user.is_none_or(|it| it.is_some()) && !is_key_missing)
}

/// Lists a directory without following another user's symlink, because root may delete the entries.
fn contents(directory: &Path) -> Result<Vec<PathAt>> {
    match PathAt::existing(directory, SymlinkMode::Follow)? {
        None => Ok(Vec::new()),
        Some((path_at, status)) if status.kind == filesystem::Kind::Directory => path_at.children(),
        Some(_) => bail!("{} is not a directory", directory.display()),
    }
}
