//! Updates submodules recursively to the commits that their parents record.

mod layout;
mod status;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_system::git::Git;
use brine_wire::value::{Map, Value};

use super::{Latest, Reset};
use status::{Status, Submodule, list, literal};

pub(super) use status::find_local_work;

/// Settings that make a submodule's fetch prune deleted branches but not tags.
const PRUNING: [&str; 2] = ["fetch.prune=true", "fetch.pruneTags=false"];

pub(super) struct Submodules<'a> {
    /// The top-level working copy and its remote URL.
    target: &'a Path,
    url: &'a str,
    force: Reset,
    /// Whether a whole directory may be deleted with the local work in it. `force_checkout` is not
    /// enough.
    may_delete: bool,
    test: bool,
    updated: Vec<PathBuf>,
    removed: Vec<PathBuf>,
}

impl<'a> Submodules<'a> {
    pub(super) fn new(state: &'a Latest, url: &'a str, discards: bool, test: bool) -> Self {
        Self {
            target: &state.target,
            url,
            force: if discards { Reset::Always } else { state.force_reset },
            may_delete: state.force_reset != Reset::Never,
            test,
            updated: Vec::new(),
            removed: Vec::new(),
        }
    }

    /// Adds the updated and removed submodules to a state's changes.
    pub(super) fn report(self, changes: &mut Map) {
        for (key, directories) in
            [("submodules", self.updated), ("removed submodules", self.removed)]
        {
            let mut all = changes.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
            let paths = directories.iter().flat_map(|it| it.strip_prefix(self.target));
            all.extend(paths.map(|path| Value::from(path.to_string_lossy())));
            if !all.is_empty() {
                changes.insert(key, all.into());
            }
        }
    }

    /// Updates the submodules of `parent`. `moved` means that `parent` has a new commit, which may
    /// change their URLs.
    pub(super) fn update(&mut self, parent: &Git<'_>, moved: bool) -> Result<()> {
        if moved {
            self.with_base_url(parent)?.run(&["submodule", "sync"])?;
        }
        for submodule in list(parent)? {
            let (force, git) = (self.force, parent.at(&submodule.directory));
            let (needs_update, overwrites) = match submodule.status {
                Status::Missing => {
                    self.clear_directory(parent, &submodule)?;
                    (true, force == Reset::Always)
                }
                Status::Empty => (true, true),
                Status::CheckedOut { is_at_commit, has_local_work } => {
                    ensure!(
                        is_at_commit || !has_local_work || force != Reset::Never,
                        "the submodule {} is at another commit than its parent records, and has \
                         local changes; `force_reset: True` discards them",
                        submodule.directory.display()
                    );
                    let needs_update = !is_at_commit || (has_local_work && force == Reset::Always);
                    (needs_update, force != Reset::Never)
                }
            };
            if needs_update {
                self.update_one(parent, &submodule, overwrites)?;
                self.updated.push(submodule.directory.clone());
            }
            if !(needs_update && self.test) {
                self.update(&git, moved || needs_update)?;
            }
        }
        Ok(())
    }

    fn update_one(
        &mut self,
        parent: &Git<'_>,
        submodule: &Submodule,
        overwrites: bool,
    ) -> Result<()> {
        let (git, test) = (parent.at(&submodule.directory), self.test);
        let moves = matches!(submodule.status, Status::CheckedOut { is_at_commit: false, .. });
        if !test {
            self.register(parent, submodule)?;
            if moves {
                fetch(parent, submodule)?;
            }
        }
        let finish = || if test { Ok(()) } else { check_out(parent, submodule, overwrites) };
        match moves && git.commit(&submodule.commit)?.is_some() {
            true => self.move_parent(&git, &submodule.commit, finish),
            false => finish(),
        }
    }

    /// Copies a submodule's URL from `.gitmodules` to the git config.
    fn register(&self, parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
        let (git, path) = (self.with_base_url(parent)?, literal(&submodule.path));
        git.run(&["submodule", "sync", "--", &path])?;
        git.run(&["submodule", "init", "--", &path]).map(drop)
    }

    /// Returns a `Git` that resolves relative submodule URLs, such as `../part`, against the
    /// state's URL. Git would use the branch's remote or `origin`, and the state's remote may be
    /// neither. Do not use it to fetch, which would pass the setting on.
    fn with_base_url<'g>(&self, parent: &'g Git<'_>) -> Result<Git<'g>> {
        let git = parent.at(parent.directory());
        if parent.directory() != self.target {
            return Ok(git);
        }
        let remote =
            git.branch()?.map(|branch| git.config_value(&format!("branch.{branch}.remote")));
        let remote = remote.transpose()?.flatten().unwrap_or("origin".into());
        let key = format!("remote.{remote}.url");
        Ok(match git.config_value(&key)?.as_deref() == Some(self.url) {
            true => git,
            false => git.with_settings(&[&format!("{key}={}", self.url)]),
        })
    }
}

/// Fetches the recorded commit without checking it out, by setting the update command to `true`.
fn fetch(parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
    // `git -c` cannot name a section that contains `=`.
    if submodule.section.contains('=') {
        return Ok(());
    }
    let no_checkout = format!("{}.update=!true", submodule.section);
    run_update(&parent.at(parent.directory()).with_settings(&[&no_checkout]), submodule, &[])
}

fn check_out(parent: &Git<'_>, submodule: &Submodule, overwrites: bool) -> Result<()> {
    let flags: &[&str] = if overwrites { &["--checkout", "--force"] } else { &["--checkout"] };
    run_update(parent, submodule, flags)
}

fn run_update(parent: &Git<'_>, submodule: &Submodule, flags: &[&str]) -> Result<()> {
    let git = parent.at(parent.directory()).with_settings(&PRUNING);
    let url = git.config_value(&format!("{}.url", submodule.section))?.unwrap_or_default();
    let path = literal(&submodule.path);
    git.for_url(&url).run(&[&["submodule", "update"], flags, &["--", &path]].concat()).map(drop)
}
