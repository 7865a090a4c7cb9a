//! Updates a working copy to a revision. A clone is just the first update of an empty repository,
//! so an interrupted clone resumes on the next run.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use brine_runtime::url::without_credentials;
use brine_states::Outcome;
use brine_system::git::{Git, Kind, Revision};
use brine_wire::value::{Map, json};

use super::fetch::{DISPLACED, Fetch, names_conflict};
use super::submodules::{self, Submodules};
use super::{Latest, Reset};

pub(super) struct Update<'a> {
    state: &'a Latest,
    git: &'a Git<'a>,
    url: &'a str,
    rev: &'a str,
    revision: &'a Revision,
    remote: &'a str,
    changes: Map,
}

/// The state of the working copy before the update.
struct WorkingCopyState {
    /// `None` before the first commit.
    head: Option<String>,
    /// The branch to check out. If `None`, HEAD is and stays detached.
    branch: Option<String>,
    /// Whether `branch` differs from the current branch.
    switches: bool,
    /// The commit that `branch` points to now.
    base: Option<String>,
    is_detached: bool,
    /// The working copy or a submodule has local work.
    is_dirty: bool,
    dirty_submodule: Option<PathBuf>,
    /// Local branches whose names prevent creating `branch`, as `fix` prevents `fix/one`.
    conflicting: Vec<String>,
}

impl<'a> Update<'a> {
    pub(super) fn new(
        state: &'a Latest,
        git: &'a Git<'a>,
        url: &'a str,
        rev: &'a str,
        revision: &'a Revision,
        changes: Map,
    ) -> Self {
        let remote = state.remote_name();
        Self { state, git, url, rev, revision, remote, changes }
    }

    /// Creates the empty repository, on the branch that `git clone` would use.
    pub(super) fn init(&self) -> Result<()> {
        let target = self.state.target.to_string_lossy();
        let format = self.revision.is_sha256.then_some("--object-format=sha256");
        let args = ["init", "--quiet"].into_iter().chain(format).chain(["--", &target]);
        self.git.run_without_repo(&Vec::from_iter(args))?;
        let is_narrow = self.state.depth.is_some() && self.revision.kind == Kind::Branch;
        let default = self.revision.default_branch.as_deref();
        let branch = self.state.branch.as_deref().or(is_narrow.then_some(self.rev)).or(default);
        if let Some(branch) = branch {
            self.git.run(&["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")])?;
        }
        Ok(())
    }

    pub(super) fn run(mut self, test: bool) -> Outcome {
        let result = self.update(test);
        let (target, rev) = (self.state.target.display(), self.rev);
        match result {
            Err(error) => Outcome::failed(format!("{error:#}")).with_changes(self.changes),
            Ok(suffix) if self.changes.is_empty() => {
                Outcome::unchanged(format!("Repository {target} is up-to-date{suffix}"))
            }
            Ok(_) if test => Outcome::would_change(
                format!("Repository {target} would be brought to {rev}"),
                self.changes,
            ),
            Ok(_) => {
                Outcome::changed(format!("Repository {target} was brought to {rev}"), self.changes)
            }
        }
    }

    fn inspect(&self) -> Result<WorkingCopyState> {
        let git = self.git;
        let (head, current) = (git.commit("HEAD")?, git.branch()?);
        let branch = self.state.branch.as_deref().map(str::to_owned).or(current.clone());
        let base = match &branch {
            Some(branch) => git.commit(&format!("refs/heads/{branch}"))?,
            None => head.clone(),
        };
        let dirty_submodule =
            if self.state.submodules { submodules::find_local_work(git)? } else { None };
        let is_dirty = dirty_submodule.is_some() || git.has_uncommitted_changes()?;
        let mut conflicting = Vec::new();
        if let (Some(branch), None) = (&branch, &base) {
            conflicting.extend(
                git.refs("refs/heads/")?.into_iter().filter(|it| names_conflict(it, branch)),
            );
        }
        let (switches, is_detached) = (branch != current, current.is_none());
        Ok(WorkingCopyState {
            head,
            branch,
            switches,
            base,
            is_detached,
            is_dirty,
            dirty_submodule,
            conflicting,
        })
    }

    /// Performs the update. Returns what to add to the comment if it changes nothing.
    fn update(&mut self, test: bool) -> Result<&'static str> {
        let (git, state, wanted) = (self.git, self.state, &self.revision.commit);
        let before = self.inspect()?;
        let is_at_revision = before.head.as_ref().is_some_and(|head| head.starts_with(wanted));
        if state.update_head == Some(false)
            && before.head.is_some()
            && !before.switches
            && !is_at_revision
        {
            set_url(git, self.remote, self.url, test, &mut self.changes)?;
            if git.commit(wanted)?.is_none() {
                self.fetch(&before).run(test)?;
            }
            return Ok(", apart from its HEAD, which `update_head: False` keeps");
        }
        let resets = match state.force_reset {
            Reset::Never => false,
            Reset::ForRemoteChanges => !is_at_revision,
            Reset::Always => true,
        };
        let discards = resets || (before.switches && state.force_checkout);
        let moves = !is_at_revision || before.switches || (before.is_dirty && discards);
        if moves && !discards {
            self.ensure_no_work_is_lost(&before)?;
        }
        // If the commit is not here yet, wait for the fetch: it may show that the remote has these
        // branches' commits.
        if test || git.commit(wanted)?.is_some() {
            self.ensure_conflicting_branches_are_deletable(&before)?;
        }
        set_url(git, self.remote, self.url, test, &mut self.changes)?;
        if state.sync_tags && state.fetch_tags != Some(false) {
            self.sync_tags(test)?;
        }
        if moves {
            let fetch = self.fetch(&before);
            fetch.run(test)?;
            // Test mode does not fetch, so it may not know how the two commits are related.
            let known = git.commit(wanted)?;
            ensure!(known.is_some() || test, "the remote has no commit {wanted}");
            self.ensure_conflicting_branches_are_deletable(&before)?;
            let rewinds = match (&before.base, &known) {
                (Some(base), Some(new)) => {
                    git.query(&["merge-base", "--is-ancestor", base, new])?.is_none()
                }
                _ => false,
            };
            ensure!(
                !rewinds || state.force_reset != Reset::Never,
                "moving to {} is not a fast-forward, and would drop commits; `force_reset: True` permits that",
                self.rev
            );
            let new = known.as_ref().unwrap_or(wanted);
            let mut submodules = self.submodules(discards, test);
            let check_out = || if test { Ok(()) } else { self.check_out(new, &before, discards) };
            let result = match state.submodules && known.is_some() {
                true => submodules.move_parent(git, new, check_out),
                false => check_out(),
            };
            submodules.report(&mut self.changes);
            result?;
            self.record_changes(&before, new, rewinds);
            if !test {
                fetch.prune()?;
            }
        }
        if !test {
            self.set_upstream(before.branch.as_deref())?;
        }
        // Test mode has not checked out the commit that records the submodules' commits.
        if state.submodules && !(moves && test) {
            let mut submodules = self.submodules(discards, test);
            let result = submodules.update(git, moves);
            submodules.report(&mut self.changes);
            result?;
        }
        Ok(if before.is_dirty { ", but with uncommitted changes" } else { "" })
    }

    fn fetch(&self, before: &WorkingCopyState) -> Fetch<'a> {
        let Self { state, git, remote, rev, revision, .. } = *self;
        Fetch { state, git, remote, rev, revision, is_initial: before.head.is_none() }
    }

    fn ensure_conflicting_branches_are_deletable(&self, before: &WorkingCopyState) -> Result<()> {
        let wanted = self.git.commit(&self.revision.commit)?;
        for branch in before.conflicting.iter().filter(|_| self.state.force_reset == Reset::Never) {
            let tip = format!("refs/heads/{branch}");
            let is_ancestor = match &wanted {
                Some(new) => self.git.query(&["merge-base", "--is-ancestor", &tip, new])?.is_some(),
                None => false,
            };
            ensure!(
                is_ancestor || self.git.is_reachable(&tip, &["refs/remotes/", DISPLACED])?,
                "the local branch {branch} conflicts with the new one's name, and has commits \
                 that no remote has; `force_reset: True` deletes it"
            );
        }
        Ok(())
    }

    fn ensure_no_work_is_lost(&self, before: &WorkingCopyState) -> Result<()> {
        let force = if before.switches { "force_checkout" } else { "force_reset" };
        if let Some(directory) = &before.dirty_submodule {
            bail!(
                "the submodule {} has uncommitted changes or commits of its own; `{force}: True` \
                 discards them",
                directory.display()
            );
        }
        ensure!(!before.is_dirty, "there are uncommitted changes; `{force}: True` discards them");
        if before.switches && before.is_detached {
            ensure!(
                self.git.is_reachable("HEAD", &[])?,
                "HEAD has commits on no branch; `{force}: True` drops them"
            );
        }
        Ok(())
    }

    fn record_changes(&mut self, before: &WorkingCopyState, new: &str, rewinds: bool) {
        if before.head.as_deref() != Some(new) {
            self.changes.insert("revision", json!({"old": before.head, "new": new}));
        }
        if before.switches {
            self.changes.insert("local branch", json!({"new": before.branch}));
        }
        if !before.conflicting.is_empty() {
            self.changes.insert("deleted branches", json!(before.conflicting));
        }
        if rewinds || before.is_dirty {
            self.changes.insert("forced update", true.into());
        }
    }

    /// Deletes the local tags that the remote does not have.
    fn sync_tags(&mut self, test: bool) -> Result<()> {
        let stale = Vec::from_iter(&self.git.refs("refs/tags/")? - &self.revision.tags);
        for tag in stale.iter().filter(|_| !test) {
            self.git.run(&["tag", "--delete", "--", tag])?;
        }
        self.changes.extend((!stale.is_empty()).then(|| ("deleted_tags", stale.into())));
        Ok(())
    }

    /// Unless `discards` is set, git refuses to overwrite untracked files.
    fn check_out(&self, commit: &str, before: &WorkingCopyState, discards: bool) -> Result<()> {
        let git = self.git;
        let overwrite_flag = if discards { "--force" } else { "--no-overwrite-ignore" };
        let check_out = |target_args: &[&str]| {
            git.run(
                &[&["checkout", "--quiet", overwrite_flag], target_args, &[commit, "--"]].concat(),
            )
        };
        if !before.conflicting.is_empty() {
            check_out(&["--detach"])?;
            for branch in &before.conflicting {
                git.run(&["branch", "-D", "--", branch])?;
            }
        }
        check_out(&before.branch.as_deref().map_or(vec!["--detach"], |branch| vec!["-B", branch]))
            .map(drop)
    }

    /// Sets the local branch's upstream, so that `git pull` works in the working copy.
    fn set_upstream(&self, branch: Option<&str>) -> Result<()> {
        let upstream = match self.revision.kind {
            Kind::Branch => Some(self.rev),
            Kind::Head if self.changes.contains_key("new") => {
                self.revision.default_branch.as_deref()
            }
            _ => None,
        };
        let (Some(branch), Some(upstream)) = (branch, upstream) else { return Ok(()) };
        for (key, value) in [("remote", self.remote), ("merge", &format!("refs/heads/{upstream}"))]
        {
            let key = format!("branch.{branch}.{key}");
            if self.git.config_value(&key)?.as_deref() != Some(value) {
                self.git.run(&["config", "--", &key, value])?;
            }
        }
        Ok(())
    }

    fn submodules(&self, discards: bool, test: bool) -> Submodules<'a> {
        Submodules::new(self.state, self.url, discards, test)
    }
}

/// Makes the remote `name` point to `url`.
pub(super) fn set_url(
    git: &Git<'_>,
    name: &str,
    url: &str,
    test: bool,
    changes: &mut Map,
) -> Result<()> {
    let verb = match git.config_value(&format!("remote.{name}.url"))? {
        Some(old) if old == url => return Ok(()),
        Some(old) => {
            // The old URL may contain a token.
            let old = without_credentials(&old);
            changes.insert(format!("remotes/{name}"), json!({"old": old, "new": url}));
            "set-url"
        }
        None => "add",
    };
    if !test {
        git.run(&["remote", verb, "--", name, url])?;
    }
    Ok(())
}
