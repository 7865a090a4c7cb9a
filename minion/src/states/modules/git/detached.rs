//! The `git.detached` state.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_states::{Outcome, State};
use brine_system::accounts::AccountName;
use brine_system::argument_types::Utf8Only;
use brine_system::filesystem::PathAt;
use brine_system::git::{Git, RefName, Remote};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::submodules::Submodules;
use super::update::set_url;
use super::{Latest, can_run};
use crate::exec::BlockingContext;
use crate::states::table::Context;

/// The last commit that this state checked out. It is not local work, even once the remote has
/// rewritten its branch.
const CHECKED_OUT: &str = "refs/brine/detached";

#[derive(Deserialize)]
pub(super) struct Detached {
    name: String,
    rev: RefName,
    target: PathBuf,
    remote: Option<RefName>,
    user: Option<AccountName>,
    #[serde(default)]
    force_clone: bool,
    #[serde(default)]
    force_checkout: bool,
    fetch_remote: Option<bool>,
    #[serde(default)]
    hard_reset: bool,
    #[serde(default)]
    submodules: bool,
    #[serde(default)]
    identity: OneOrMany<String>,
    https_user: Option<String>,
    https_pass: Option<Secret>,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
}

impl State<BlockingContext> for Detached {
    const NAME: &str = "git.detached";
    const HELP: &str =
        "Clones a repository, and checks out the branch, tag or commit `rev` as a detached HEAD.";

    fn check(&self) -> Result<()> {
        self.latest().check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (latest, target, rev) = (self.latest(), self.target.to_string_lossy(), &self.rev);
        let (remote, mut changes) = (latest.remote()?, Map::new());
        let in_the_way = latest.in_the_way()?;
        let would_change = format!("Repository {target} would be brought to {rev}");
        if context.test && (in_the_way.is_some() || !can_run(self.user.as_ref(), &self.identity.0)?)
        {
            return Ok(Outcome::would_change(would_change, changes));
        }
        let git = latest.git(&remote, context)?;
        let mut run = || {
            if let Some(paths) = &in_the_way {
                // Nothing is deleted unless the remote answers.
                remote.resolve(&git, rev)?;
                changes.extend(paths.first().map(|_| ("forced clone", true.into())));
                paths.iter().try_for_each(PathAt::remove)?;
                let origin = format!("--origin={}", latest.remote_name());
                let args = ["clone", "--no-checkout", &origin, "--", &remote.url, &target];
                git.for_url(&remote.url).run_without_repo(&args)?;
            }
            self.update(&latest, &git, &remote, context.test, &mut changes)
        };
        Ok(match run() {
            Ok(()) if changes.is_empty() => {
                Outcome::unchanged(format!("Repository {target} is at {rev}"))
            }
            Ok(()) if context.test => Outcome::would_change(would_change, changes),
            result => Outcome::from_result(
                result,
                format!("Repository {target} was brought to {rev}"),
                changes,
            ),
        })
    }
}

impl Detached {
    fn latest(&self) -> Latest {
        Latest {
            name: self.name.clone(),
            target: self.target.clone(),
            remote: self.remote.clone(),
            user: self.user.clone(),
            force_clone: self.force_clone,
            identity: self.identity.clone(),
            https_user: self.https_user.clone(),
            https_pass: self.https_pass.clone(),
            ..Latest::default()
        }
    }

    fn update(
        &self,
        latest: &Latest,
        git: &Git<'_>,
        remote: &Remote,
        test: bool,
        changes: &mut Map,
    ) -> Result<()> {
        set_url(git, latest.remote_name(), &remote.url, test, changes)?;
        let new = self.fetch(latest.remote_name(), git, remote, test)?;
        // A clone has no index before its first checkout.
        let has_files = self.target.join(git.run(&["rev-parse", "--git-path", "index"])?).exists();
        let old = git.commit("HEAD")?.filter(|_| has_files);
        let resets = self.hard_reset && old.is_some() && git.has_uncommitted_changes()?;
        let moves = old.as_ref() != Some(&new);
        let discards = self.hard_reset || self.force_checkout && moves;
        if moves && old.is_some() && !discards && git.branch()?.is_none() {
            ensure!(
                git.is_reachable("HEAD", &[])?,
                "HEAD has commits on no branch; `force_checkout: True` drops them"
            );
        }
        if resets {
            if !test {
                git.run(&["reset", "--quiet", "--hard"])?;
            }
            changes.insert("forced update", true.into());
        }
        if moves {
            if !test {
                let flag = if self.force_checkout { "--force" } else { "--no-overwrite-ignore" };
                git.run(&["checkout", "--quiet", "--detach", flag, &new, "--"])?;
                git.run(&["update-ref", CHECKED_OUT, &new])?;
            }
            changes.insert("HEAD", json!({"old": old, "new": new}));
        }
        if self.submodules && !(moves && test) {
            let mut submodules = Submodules::new(latest, &remote.url, discards, test);
            let result = submodules.update(git, moves);
            submodules.report(changes);
            result?;
        }
        Ok(())
    }

    /// Returns the commit that `rev` names, and fetches it unless it is here or this is a test.
    fn fetch(&self, name: &str, git: &Git<'_>, remote: &Remote, test: bool) -> Result<String> {
        let rev = &self.rev;
        let is_id = rev.len() >= 7 && rev.chars().all(|it| it.is_ascii_hexdigit());
        if is_id
            && let Some(commit) = git.commit(rev)?.filter(|it| it.starts_with(&rev.to_lowercase()))
        {
            return Ok(commit);
        }
        if self.fetch_remote == Some(false) {
            let branch = git.commit(&format!("refs/remotes/{name}/{rev}"))?;
            let commit = branch.or(git.commit(&format!("refs/tags/{rev}"))?);
            return commit.with_context(|| {
                format!("{rev} has not been fetched, and `fetch_remote` is false")
            });
        }
        let wanted = remote.resolve(git, rev)?.commit;
        let branches = format!("+refs/heads/*:refs/remotes/{name}/*");
        // The second attempt is for a commit that is on no branch.
        for refspecs in [&[&*branches, "+refs/tags/*:refs/tags/*"][..], &[&*wanted]] {
            if !test && git.commit(&wanted)?.is_none() {
                let args = ["fetch", "--no-recurse-submodules", "--no-prune", "--", name];
                git.for_url(&remote.url).run(&[&args[..], refspecs].concat())?;
            }
        }
        Ok(git.commit(&wanted)?.unwrap_or(wanted))
    }
}
