//! The states `git.present` and `git.cloned`, which create a repository and do not update it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_states::{Outcome, State};
use brine_system::accounts::AccountName;
use brine_system::argument_types::Utf8Only;
use brine_system::filesystem::PathAt;
use brine_system::git::{Git, Init, RefName};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::{Latest, check_target, contents};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Present {
    name: PathBuf,
    #[serde(default)]
    force: bool,
    bare: Option<bool>,
    template: Option<String>,
    separate_git_dir: Option<String>,
    #[serde(default)]
    shared: Value,
    user: Option<AccountName>,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "git.present";
    const HELP: &str = "Creates an empty repository, which is bare unless `bare` is false.";

    fn check(&self) -> Result<()> {
        check_target("name", &self.name)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (path, bare) = (self.name.to_string_lossy(), self.bare != Some(false));
        let [is_bare, is_working_copy] = ["HEAD", ".git"].map(|name| self.name.join(name).exists());
        if if bare { is_bare } else { is_working_copy } {
            return Ok(Outcome::unchanged(format!("Repository {path} exists")));
        }
        ensure!(
            !is_bare && !is_working_copy,
            "{path} is a repository, but `bare` should be {} for it",
            !bare
        );
        let in_the_way = contents(&self.name)?;
        ensure!(
            in_the_way.is_empty() || self.force,
            "{path} is not empty and is not a git repository; `force: True` deletes what is in it"
        );
        let mut changes = json!({"new": path});
        if !in_the_way.is_empty() {
            changes["forced init"] = true.into();
        }
        if context.test {
            return Ok(Outcome::would_change(
                format!("Repository {path} would be created"),
                changes,
            ));
        }
        let git = Git::new(context.host, &self.name, self.user.as_ref())?;
        // Nothing is deleted unless git can run as the user.
        git.run_without_repo(&["version"])?;
        in_the_way.iter().try_for_each(PathAt::remove)?;
        let (template, separate_git_dir) =
            (self.template.as_deref(), self.separate_git_dir.as_deref());
        let options = Init { bare, template, separate_git_dir, shared: &self.shared }.options();
        let args =
            ["init"].into_iter().chain(options.iter().map(String::as_str)).chain(["--", &path]);
        git.run_without_repo(&Vec::from_iter(args))?;
        Ok(Outcome::changed(format!("Repository {path} was created"), changes))
    }
}

#[derive(Deserialize)]
pub(super) struct Cloned {
    name: String,
    target: PathBuf,
    branch: Option<RefName>,
    user: Option<AccountName>,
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

impl State<BlockingContext> for Cloned {
    const NAME: &str = "git.cloned";
    const HELP: &str =
        "Clones a repository if `target` has none, and checks out `branch`. It never fetches.";

    fn check(&self) -> Result<()> {
        self.latest().check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (latest, target) = (self.latest(), self.target.to_string_lossy());
        let remote = latest.remote()?;
        if !self.target.join(".git").exists() {
            ensure!(
                contents(&self.target)?.is_empty(),
                "{target} is not empty and is not a git repository"
            );
            let changes = json!({"new": format!("{} => {target}", remote.url)});
            if context.test {
                return Ok(Outcome::would_change(
                    format!("{} would be cloned to {target}", remote.url),
                    changes,
                ));
            }
            let branch = self.branch.as_ref().map(|branch| format!("--branch={branch}"));
            let args =
                ["clone"].into_iter().chain(branch.as_deref()).chain(["--", &remote.url, &target]);
            latest
                .git(&remote, context)?
                .for_url(&remote.url)
                .run_without_repo(&Vec::from_iter(args))?;
            return Ok(Outcome::changed(format!("{} was cloned to {target}", remote.url), changes));
        }
        let git = Git::new(context.host, &self.target, self.user.as_ref())?.confined();
        let exists = Outcome::unchanged(format!("Repository {target} exists"));
        let Some(head) = git.commit("HEAD")? else {
            // Either the remote was empty, or the clone was interrupted and must be completed.
            let listed = ["ls-remote", "--heads", "--", &remote.url];
            let is_empty = latest
                .git(&remote, context)?
                .for_url(&remote.url)
                .run_without_repo(&listed)?
                .is_empty();
            return if is_empty { Ok(exists) } else { latest.apply(context) };
        };
        let current = git.branch()?;
        let Some(branch) = self.branch.as_deref().filter(|it| Some(*it) != current.as_deref())
        else {
            return Ok(exists);
        };
        let tag = git.commit(&format!("refs/tags/{branch}"))?;
        if current.is_none() && tag == Some(head) {
            return Ok(exists);
        }
        let changes =
            json!({"branch": {"old": current.as_deref().unwrap_or("HEAD"), "new": branch}});
        if context.test {
            return Ok(Outcome::would_change(
                format!("The branch would be changed to {branch}"),
                changes,
            ));
        }
        let is_local = tag.is_some() || git.commit(&format!("refs/heads/{branch}"))?.is_some();
        let upstream = format!("origin/{branch}");
        let rev = if is_local { vec![branch] } else { vec!["-b", branch, &upstream] };
        git.run(&[&["checkout", "--quiet", "--no-overwrite-ignore"], &rev[..], &["--"]].concat())?;
        Ok(Outcome::changed(format!("The branch was changed to {branch}"), changes))
    }
}

impl Cloned {
    fn latest(&self) -> Latest {
        Latest {
            name: self.name.clone(),
            target: self.target.clone(),
            rev: self.branch.clone(),
            branch: self.branch.clone(),
            user: self.user.clone(),
            identity: self.identity.clone(),
            https_user: self.https_user.clone(),
            https_pass: self.https_pass.clone(),
            ..Latest::default()
        }
    }
}
