//! Fetches a revision, after removing the refs that would block the fetch.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use brine_system::git::{Git, Kind, Revision};

use super::{Latest, Reset};

const NAMES_PER_COMMAND: usize = 500;

/// The ref prefix that preserves the commits of remote-tracking branches deleted to unblock a
/// fetch, until the working copy is updated. After a failure, the next run can then still tell that
/// they are not local work.
pub(super) const DISPLACED: &str = "refs/brine/displaced/";

pub(super) struct Fetch<'a> {
    pub(super) state: &'a Latest,
    pub(super) git: &'a Git<'a>,
    pub(super) remote: &'a str,
    pub(super) rev: &'a str,
    pub(super) revision: &'a Revision,
    /// The working copy has no commit yet.
    pub(super) is_initial: bool,
}

/// Whether one name is a directory of the other, as with `fix` and `fix/one`. Git cannot have both.
pub(super) fn names_conflict(one: &str, other: &str) -> bool {
    let is_below =
        |name: &str, parent| name.strip_prefix(parent).is_some_and(|rest| rest.starts_with('/'));
    is_below(one, other) || is_below(other, one)
}

impl Fetch<'_> {
    /// Fetches the revision. Remote-tracking branches are not local work, so they are
    /// force-updated; a tag may be local work. Test mode only checks that no local tag blocks the
    /// revision.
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
        let takes_all_tags = &*state.refspec_tag == "*";
        if wants_tags && state.depth.is_none() {
            if !takes_all_tags {
                refspecs.push(self.tag_refspec(&state.refspec_tag));
            } else if !kept.is_empty() {
                let new = revision.tags.difference(&local_tags);
                let possible = new.filter(|tag| !kept.iter().any(|it| names_conflict(it, tag)));
                refspecs.extend(possible.map(|tag| self.tag_refspec(tag)));
            } else if self.is_initial || state.force_fetch {
                refspecs.push(self.tag_refspec("*"));
            }
        }
        let follows_tags = wants_tags && takes_all_tags && kept.is_empty();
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
            // The commit is on no branch, so fetch it by id.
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
    fn stale_branches(&self) -> Result<BTreeSet<String>> {
        Ok(&self.git.refs(&format!("refs/remotes/{}/", self.remote))? - &self.revision.branches)
    }

    fn displace_branches(&self) -> Result<()> {
        let Self { git, remote, revision, .. } = *self;
        let mut blocking = self.stale_branches()?;
        blocking.retain(|stale| revision.branches.iter().any(|it| names_conflict(it, stale)));
        for branch in &blocking {
            if let Some(commit) = git.commit(&format!("refs/remotes/{remote}/{branch}"))? {
                git.run(&["update-ref", &format!("{DISPLACED}{commit}"), &commit])?;
            }
        }
        self.delete_branches(&blocking)
    }

    /// Deletes stale remote-tracking branches once the working copy is updated. `fetch --prune`
    /// would miss the branches outside a narrow refspec, and would delete local tags.
    pub(super) fn prune(&self) -> Result<()> {
        for commit in self.git.refs(DISPLACED)? {
            self.git.run(&["update-ref", "-d", &format!("{DISPLACED}{commit}")])?;
        }
        self.delete_branches(&self.stale_branches()?)
    }

    fn delete_branches(&self, stale: &BTreeSet<String>) -> Result<()> {
        let stale = Vec::from_iter(stale.iter().map(|branch| format!("{}/{branch}", self.remote)));
        for names in stale.chunks(NAMES_PER_COMMAND) {
            let args = ["branch", "--remotes", "-D", "--"].into_iter();
            self.git.run(&Vec::from_iter(args.chain(names.iter().map(String::as_str))))?;
        }
        Ok(())
    }

    /// The refspecs for the revision and the branches.
    fn refspecs(&self) -> Vec<String> {
        let Self { state, remote, rev, .. } = *self;
        let branches = |name: &str| format!("+refs/heads/{name}:refs/remotes/{remote}/{name}");
        let wanted = match self.revision.kind {
            Kind::Head => Some("HEAD".into()),
            Kind::Branch => {
                (state.depth.is_some() || &*state.refspec_branch != "*").then(|| branches(rev))
            }
            Kind::Tag => Some(self.tag_refspec(rev)),
            Kind::Commit => None,
        };
        wanted
            .into_iter()
            .chain(state.depth.is_none().then(|| branches(&state.refspec_branch)))
            .collect()
    }

    fn tag_refspec(&self, name: &str) -> String {
        let force = if self.may_replace_tags() { "+" } else { "" };
        format!("{force}refs/tags/{name}:refs/tags/{name}")
    }

    fn fetch(&self, refspecs: &[String], follows_tags: bool) -> Result<()> {
        // Only the first fetch is shallow. Later ones extend its history, so that a fast-forward
        // can be detected.
        let depth = self.state.depth.filter(|_| self.is_initial).map(|it| format!("--depth={it}"));
        // With `fetch.prune` in the user's settings, git would delete local tags.
        let mut args = vec!["fetch", "--no-recurse-submodules", "--no-prune"];
        args.extend(depth.as_deref().into_iter().chain((!follows_tags).then_some("--no-tags")));
        args.extend(["--", self.remote].into_iter().chain(refspecs.iter().map(String::as_str)));
        self.git.for_remote(Some(self.remote))?.run(&args).map(drop)
    }
}
