//! Moves a working copy to a revision. A clone is the first such move of an empty repository, so
//! one that is interrupted is taken up again.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use brine_common::url::without_credentials;
use brine_wire::value::{Map, json};

use super::fetch::{DISPLACED, Fetch, names_conflict};
use super::submodules::{self, Submodules};
use super::{Latest, Reset};
use crate::states::Outcome;
use crate::system::git::{Git, Kind, Revision};

pub(super) struct Update<'a> {
    state: &'a Latest,
    git: &'a Git<'a>,
    url: &'a str,
    rev: &'a str,
    revision: &'a Revision,
    remote: &'a str,
    changes: Map,
}

/// How the working copy stands.
struct Position {
    /// `None` before the first commit.
    head: Option<String>,
    /// The branch to be on. Without one, HEAD is and stays detached.
    branch: Option<String>,
    /// That is not the one that it is on.
    switches: bool,
    /// Where that branch is now.
    base: Option<String>,
    is_detached: bool,
    /// It or a submodule has local work.
    is_dirty: bool,
    dirty_submodule: Option<PathBuf>,
    /// Local branches that keep that one from being made, as `fix` does `fix/one`.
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
        let remote = state.remote.as_deref().unwrap_or("origin");
        Self { state, git, url, rev, revision, remote, changes }
    }

    /// Makes the empty repository, on the branch that `git clone` would give it.
    pub(super) fn begin(&self) -> Result<()> {
        let target = self.state.target.to_string_lossy();
        let format = self.revision.is_sha256.then_some("--object-format=sha256");
        let words = ["init", "--quiet"].into_iter().chain(format).chain(["--", &target]);
        self.git.anywhere(&Vec::from_iter(words))?;
        let is_narrow = self.state.depth.is_some() && self.revision.kind == Kind::Branch;
        let default = self.revision.default_branch.as_deref();
        let branch = self.state.branch.as_deref().or(is_narrow.then_some(self.rev)).or(default);
        if let Some(branch) = branch {
            self.git.run(&["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")])?;
        }
        Ok(())
    }

    pub(super) fn run(mut self, test: bool) -> Outcome {
        let ended = self.advance(test);
        let (target, rev) = (self.state.target.display(), self.rev);
        match ended {
            Err(error) => Outcome::failed(format!("{error:#}")).with(self.changes),
            Ok(is_dirty) if self.changes.is_empty() => {
                let note = if is_dirty { ", but with uncommitted changes" } else { "" };
                Outcome::unchanged(format!("Repository {target} is up-to-date{note}"))
            }
            Ok(_) if test => Outcome::would(
                format!("Repository {target} would be brought to {rev}"),
                self.changes,
            ),
            Ok(_) => {
                Outcome::changed(format!("Repository {target} was brought to {rev}"), self.changes)
            }
        }
    }

    fn position(&self) -> Result<Position> {
        let git = self.git;
        let (head, current) = (git.commit("HEAD")?, git.branch()?);
        let branch = self.state.branch.as_deref().map(str::to_owned).or(current.clone());
        let base = match &branch {
            Some(branch) => git.commit(&format!("refs/heads/{branch}"))?,
            None => head.clone(),
        };
        let dirty_submodule =
            if self.state.submodules { submodules::with_local_work(git)? } else { None };
        let is_dirty = dirty_submodule.is_some() || git.has_uncommitted_changes()?;
        let mut conflicting = Vec::new();
        if let (Some(branch), None) = (&branch, &base) {
            conflicting.extend(
                git.refs("refs/heads/")?.into_iter().filter(|it| names_conflict(it, branch)),
            );
        }
        let (switches, is_detached) = (branch != current, current.is_none());
        Ok(Position {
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

    /// Says whether uncommitted changes were found.
    fn advance(&mut self, test: bool) -> Result<bool> {
        let (git, state, wanted) = (self.git, self.state, &self.revision.commit);
        let at = self.position()?;
        let is_there = at.head.as_ref().is_some_and(|head| head.starts_with(wanted));
        let resets = match state.force_reset {
            Reset::Never => false,
            Reset::ForRemoteChanges => !is_there,
            Reset::Always => true,
        };
        let discards = resets || (at.switches && state.force_checkout);
        let moves = !is_there || at.switches || (at.is_dirty && discards);
        if moves && !discards {
            self.ensure_nothing_is_left_behind(&at)?;
        }
        // A fetch may yet show that the remote has the commits of such a branch.
        if test || git.commit(wanted)?.is_some() {
            self.ensure_conflicting_branches_can_go(&at)?;
        }
        self.set_url(test)?;
        if moves {
            let Self { remote, rev, revision, .. } = *self;
            let fetch = Fetch { state, git, remote, rev, revision, is_first: at.head.is_none() };
            fetch.run(test)?;
            // Test mode does not fetch, so it may not know how the two commits are related.
            let known = git.commit(wanted)?;
            ensure!(known.is_some() || test, "the remote has no commit {wanted}");
            self.ensure_conflicting_branches_can_go(&at)?;
            let rewinds = match (&at.base, &known) {
                (Some(base), Some(new)) => {
                    git.ask(&["merge-base", "--is-ancestor", base, new])?.is_none()
                }
                _ => false,
            };
            ensure!(
                !rewinds || state.force_reset != Reset::Never,
                "moving to {} is no fast-forward, and would drop commits; `force_reset: True` permits that",
                self.rev
            );
            let new = known.as_ref().unwrap_or(wanted);
            let mut submodules = self.submodules(discards, test);
            let check_out = || if test { Ok(()) } else { self.check_out(new, &at, discards) };
            let ended = match state.submodules && known.is_some() {
                true => submodules.move_parent(git, new, check_out),
                false => check_out(),
            };
            submodules.report(&mut self.changes);
            ended?;
            self.note(&at, new, rewinds);
            if !test {
                fetch.prune()?;
            }
        }
        if !test {
            self.track(at.branch.as_deref())?;
        }
        // Test mode has not checked out the commit that says where they belong.
        if state.submodules && !(moves && test) {
            let mut submodules = self.submodules(discards, test);
            let ended = submodules.update(git, moves);
            submodules.report(&mut self.changes);
            ended?;
        }
        Ok(at.is_dirty)
    }

    fn ensure_conflicting_branches_can_go(&self, at: &Position) -> Result<()> {
        let wanted = self.git.commit(&self.revision.commit)?;
        for branch in at.conflicting.iter().filter(|_| self.state.force_reset == Reset::Never) {
            let tip = format!("refs/heads/{branch}");
            let is_ancestor = match &wanted {
                Some(new) => self.git.ask(&["merge-base", "--is-ancestor", &tip, new])?.is_some(),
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

    fn ensure_nothing_is_left_behind(&self, at: &Position) -> Result<()> {
        let force = if at.switches { "force_checkout" } else { "force_reset" };
        if let Some(directory) = &at.dirty_submodule {
            bail!(
                "the submodule {} has uncommitted changes or commits of its own; `{force}: True` \
                 discards them",
                directory.display()
            );
        }
        ensure!(!at.is_dirty, "there are uncommitted changes; `{force}: True` discards them");
        if at.switches && at.is_detached {
            ensure!(
                self.git.is_reachable("HEAD", &[])?,
                "HEAD has commits on no branch; `{force}: True` drops them"
            );
        }
        Ok(())
    }

    fn note(&mut self, at: &Position, new: &str, rewinds: bool) {
        if at.head.as_deref() != Some(new) {
            self.changes.insert("revision", json!({"old": at.head, "new": new}));
        }
        if at.switches {
            self.changes.insert("local branch", json!({"new": at.branch}));
        }
        if !at.conflicting.is_empty() {
            self.changes.insert("deleted branches", json!(at.conflicting));
        }
        if rewinds || at.is_dirty {
            self.changes.insert("forced update", true.into());
        }
    }

    fn set_url(&mut self, test: bool) -> Result<()> {
        let verb = match self.git.setting(&format!("remote.{}.url", self.remote))? {
            Some(url) if url == self.url => return Ok(()),
            Some(url) => {
                // Whoever set the old one may have put a token in it.
                let old = without_credentials(&url);
                self.changes.insert(
                    format!("remotes/{}", self.remote),
                    json!({"old": old, "new": self.url}),
                );
                "set-url"
            }
            None => "add",
        };
        if !test {
            self.git.run(&["remote", verb, "--", self.remote, self.url])?;
        }
        Ok(())
    }

    /// Unless it `discards`, git refuses to overwrite a file that it does not track.
    fn check_out(&self, commit: &str, at: &Position, discards: bool) -> Result<()> {
        let git = self.git;
        let care = if discards { "--force" } else { "--no-overwrite-ignore" };
        let check_out = |place: &[&str]| {
            git.run(&[&["checkout", "--quiet", care], place, &[commit, "--"]].concat())
        };
        if !at.conflicting.is_empty() {
            check_out(&["--detach"])?;
            for branch in &at.conflicting {
                git.run(&["branch", "-D", "--", branch])?;
            }
        }
        check_out(&at.branch.as_deref().map_or(vec!["--detach"], |branch| vec!["-B", branch]))
            .map(drop)
    }

    /// Has the local branch follow the remote one, for whoever runs `git pull` there.
    fn track(&self, branch: Option<&str>) -> Result<()> {
        let followed = match self.revision.kind {
            Kind::Branch => Some(self.rev),
            Kind::Head if self.changes.contains_key("new") => {
                self.revision.default_branch.as_deref()
            }
            _ => None,
        };
        let (Some(branch), Some(followed)) = (branch, followed) else { return Ok(()) };
        for (key, value) in [("remote", self.remote), ("merge", &format!("refs/heads/{followed}"))]
        {
            let key = format!("branch.{branch}.{key}");
            if self.git.setting(&key)?.as_deref() != Some(value) {
                self.git.run(&["config", "--", &key, value])?;
            }
        }
        Ok(())
    }

    fn submodules(&self, discards: bool, test: bool) -> Submodules<'a> {
        Submodules::new(self.state, self.url, discards, test)
    }
}
