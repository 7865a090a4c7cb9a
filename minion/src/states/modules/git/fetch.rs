//! Fetches a revision, and first clears away the refs that would block it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::{Latest, Reset};
use crate::system::git::{Git, Kind, Revision};

const NAMES_PER_COMMAND: usize = 500;

/// Holds the commits of remote-tracking branches that were deleted to let a fetch through, until the
/// working copy has moved. After a failure, the next run can still tell that they are not local work.
pub(super) const DISPLACED: &str = "refs/brine/displaced/";

pub(super) struct Fetch<'a> {
    pub(super) state: &'a Latest,
    pub(super) git: &'a Git<'a>,
    pub(super) remote: &'a str,
    pub(super) rev: &'a str,
    pub(super) revision: &'a Revision,
    /// The working copy has no commit yet.
    pub(super) is_first: bool,
}

/// Whether one name is a directory of the other, as with `fix` and `fix/one`. Git cannot have both.
pub(super) fn names_conflict(one: &str, other: &str) -> bool {
    let is_below =
        |name: &str, parent| name.strip_prefix(parent).is_some_and(|rest| rest.starts_with('/'));
    is_below(one, other) || is_below(other, one)
}

impl Fetch<'_> {
    /// What tracks the remote's branches is not local work, and follows them anywhere. A tag may be.
    /// Test mode only checks that no local tag blocks the revision.
    pub(super) fn run(&self, test: bool) -> Result<()> {
        let Self { state, git, revision, .. } = *self;
        let local_tags = git.refs("refs/tags/")?;
        let (replaced, kept) = self.conflicting_tags(&local_tags)?;
        if test {
            return Ok(());
        }
        self.displace_branches()?;
        for tag in replaced {
            git.run(&["tag", "--delete", "--", tag])?;
        }
        let mut refspecs = self.refspecs();
        let wants_tags = state.fetch_tags != Some(false);
        if wants_tags && state.depth.is_none() {
            if !kept.is_empty() {
                let new = revision.tags.difference(&local_tags);
                let possible = new.filter(|tag| !kept.iter().any(|it| names_conflict(it, tag)));
                refspecs.extend(possible.map(|tag| self.tag_refspec(tag)));
            } else if self.is_first || state.force_fetch {
                refspecs.push(self.tag_refspec("*"));
            }
        }
        let follows_tags = wants_tags && kept.is_empty();
        self.fetch(&refspecs, follows_tags).map_err(|error| {
            match error.to_string().contains("clobber") {
                true => {
                    error.context("a tag has moved; `force_fetch: True` replaces the local one")
                }
                false => error,
            }
        })?;
        let commit = &revision.commit;
        if commit.len() >= 40 && git.commit(commit)?.is_none() {
            // It is on no branch.
            self.fetch(std::slice::from_ref(commit), follows_tags)
                .with_context(|| format!("the remote has no commit {commit}"))?;
        }
        Ok(())
    }

    fn may_replace_tags(&self) -> bool {
        self.state.force_fetch || self.state.force_reset != Reset::Never
    }

    /// The local tags whose names conflict with a tag of the remote: those to replace, and those to keep.
    fn conflicting_tags<'t>(
        &self,
        local: &'t BTreeSet<String>,
    ) -> Result<(Vec<&'t str>, Vec<&'t str>)> {
        let Self { rev, revision, .. } = *self;
        let (mut replaced, mut kept) = (Vec::new(), Vec::new());
        for tag in local.iter().filter(|tag| !revision.tags.contains(*tag)) {
            if revision.kind == Kind::Tag && names_conflict(tag, rev) {
                if !self.may_replace_tags() {
                    bail!(
                        "the local tag {tag} conflicts with {rev}; `force_fetch: True` replaces it"
                    );
                }
                replaced.push(tag.as_str());
            } else if revision.tags.iter().any(|theirs| names_conflict(tag, theirs)) {
                kept.push(tag.as_str());
            }
        }
        Ok((replaced, kept))
    }

    /// The remote-tracking branches that the remote no longer has.
    fn gone_branches(&self) -> Result<BTreeSet<String>> {
        Ok(&self.git.refs(&format!("refs/remotes/{}/", self.remote))? - &self.revision.branches)
    }

    fn displace_branches(&self) -> Result<()> {
        let Self { git, remote, revision, .. } = *self;
        let mut blocking = self.gone_branches()?;
        blocking.retain(|gone| revision.branches.iter().any(|it| names_conflict(it, gone)));
        for branch in &blocking {
            if let Some(commit) = git.commit(&format!("refs/remotes/{remote}/{branch}"))? {
                git.run(&["update-ref", &format!("{DISPLACED}{commit}"), &commit])?;
            }
        }
        self.delete_branches(&blocking)
    }

    /// For when the working copy has moved. `fetch --prune` would miss the branches outside a narrow
    /// refspec, and would delete local tags.
    pub(super) fn prune(&self) -> Result<()> {
        for commit in self.git.refs(DISPLACED)? {
            self.git.run(&["update-ref", "-d", &format!("{DISPLACED}{commit}")])?;
        }
        self.delete_branches(&self.gone_branches()?)
    }

    fn delete_branches(&self, gone: &BTreeSet<String>) -> Result<()> {
        let gone = Vec::from_iter(gone.iter().map(|branch| format!("{}/{branch}", self.remote)));
        for names in gone.chunks(NAMES_PER_COMMAND) {
            let words = ["branch", "--remotes", "-D", "--"].into_iter();
            self.git.run(&Vec::from_iter(words.chain(names.iter().map(String::as_str))))?;
        }
        Ok(())
    }

    /// Those of the revision and of the branches.
    fn refspecs(&self) -> Vec<String> {
        let Self { state, remote, rev, .. } = *self;
        let branches = |name: &str| format!("+refs/heads/{name}:refs/remotes/{remote}/{name}");
        let wanted = match self.revision.kind {
            Kind::Head => Some("HEAD".into()),
            Kind::Branch => state.depth.map(|_| branches(rev)),
            Kind::Tag => Some(self.tag_refspec(rev)),
            Kind::Commit => None,
        };
        wanted.into_iter().chain(state.depth.is_none().then(|| branches("*"))).collect()
    }

    fn tag_refspec(&self, name: &str) -> String {
        let force = if self.may_replace_tags() { "+" } else { "" };
        format!("{force}refs/tags/{name}:refs/tags/{name}")
    }

    fn fetch(&self, refspecs: &[String], follows_tags: bool) -> Result<()> {
        // Later fetches join on to the first, so that a fast-forward can be told.
        let depth = self.state.depth.filter(|_| self.is_first).map(|it| format!("--depth={it}"));
        // With `fetch.prune` in the user's settings, git would delete local tags.
        let mut words = vec!["fetch", "--no-recurse-submodules", "--no-prune"];
        words.extend(depth.as_deref().into_iter().chain((!follows_tags).then_some("--no-tags")));
        words.extend(["--", self.remote].into_iter().chain(refspecs.iter().map(String::as_str)));
        self.git.for_remote(Some(self.remote))?.run(&words).map(drop)
    }
}
