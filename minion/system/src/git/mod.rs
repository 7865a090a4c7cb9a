//! Runs the `git` program on working copies.

mod config;
mod init;
mod remote;

use std::collections::BTreeSet;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::git_login::{Login, https_only};
use brine_runtime::process::which;
use brine_runtime::url::without_credentials;
use tempfile::NamedTempFile;

use super::accounts::{AccountName, users};
use super::packages::Fetch;
use super::{check_characters, checked_text};
use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::temporary_file;

pub use config::Config;
pub use init::Init;
pub use remote::{Kind, Remote, Revision};

checked_text!(
    /// The name of a branch, a tag, a remote or a commit.
    RefName,
    |text| {
        ensure!(!text.starts_with('+') && !text.contains(".."), "{text:?} is not a name in git");
        check_characters(text, "a name in git", "-_./+@#=,")
    }
);

checked_text!(
    /// The name of a branch or a tag, in which one `*` may stand for any text.
    RefPattern,
    |text| RefName::try_from(text.replacen('*', "x", 1)).map(drop)
);

impl Default for RefPattern {
    fn default() -> Self {
        Self("*".into())
    }
}

/// Environment variables that would point git at another repository, as when `brine-call` runs in a
/// hook.
const UNSET_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"];

/// Runs git in one directory, as one user.
pub struct Git<'a> {
    ctx: &'a dyn Exec,
    directory: &'a Path,
    user: Option<&'a AccountName>,
    environment: Vec<(String, String)>,
    /// The options before the subcommand. They go on the command line, so none may hold a secret.
    options: Vec<String>,
    /// Copies of keys from the file server.
    keys: Vec<NamedTempFile>,
}

impl<'a> Git<'a> {
    pub fn new(
        ctx: &'a dyn Exec,
        directory: &'a Path,
        user: Option<&'a AccountName>,
    ) -> Result<Self> {
        ensure!(directory.is_absolute(), "{} is not an absolute path", directory.display());
        ensure!(which("git".as_ref()).is_some(), "git is not installed");
        // Never prompt for a password, and do not write the index when only reading a working copy.
        let environment = [("GIT_TERMINAL_PROMPT", "0"), ("GIT_OPTIONAL_LOCKS", "0")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        Ok(Self { ctx, directory, user, environment, options: Vec::new(), keys: Vec::new() })
    }

    /// Gives git the remote's credentials. They apply only to that site, not to a submodule hosted
    /// elsewhere.
    pub fn with_remote(mut self, remote: &Remote) -> Self {
        if let Some(login) = &remote.login {
            let variables = login.environment().map(|(name, value)| (name.into(), value.into()));
            self.environment.extend(variables);
            self = self
                .with_settings(&Login::settings(Some(&remote.url)).each_ref().map(String::as_str));
        }
        self
    }

    /// Each setting is `KEY=VALUE`.
    pub fn with_settings(self, settings: &[&str]) -> Self {
        self.with_options(
            settings.iter().flat_map(|setting| ["-c", setting]).map(Into::into).collect(),
        )
    }

    /// Adds options of git itself, which precede the subcommand.
    pub fn with_options(mut self, options: Vec<String>) -> Self {
        self.options.extend(options);
        self
    }

    /// Returns a `Git` with the same user, credentials and settings for another directory.
    pub fn at<'b>(&'b self, directory: &'b Path) -> Git<'b> {
        let (environment, options) = (self.environment.clone(), self.options.clone());
        Git { directory, environment, options, keys: Vec::new(), ..*self }.confined()
    }

    /// Returns a `Git` for fetching from `url`, which follows no redirect from https to http.
    pub fn for_url(&self, url: &str) -> Git<'_> {
        let (environment, options) = (self.environment.clone(), self.options.clone());
        Git { environment, options, keys: Vec::new(), ..*self }
            .with_settings(https_only(url).as_slice())
    }

    /// Like [`for_url`](Self::for_url), for a named remote or the repository's default one.
    pub fn for_remote(&self, name: Option<&str>) -> Result<Git<'_>> {
        let args = Vec::from_iter(["ls-remote", "--get-url", "--"].into_iter().chain(name));
        Ok(self.for_url(&self.try_run(self.directory, &args)?.unwrap_or_default()))
    }

    pub fn directory(&self) -> &Path {
        self.directory
    }

    /// Stops git from searching parent directories for a repository.
    pub fn confined(mut self) -> Self {
        let real = self.directory.canonicalize().unwrap_or(self.directory.into());
        let parent = real.parent().unwrap_or(&real).to_string_lossy();
        self.environment.push(("GIT_CEILING_DIRECTORIES".into(), parent.into()));
        self
    }

    /// Makes SSH use these private keys, which are paths or `salt://` files.
    pub fn with_keys(mut self, identities: &[String], fetch: Fetch<'_>) -> Result<Self> {
        let mut ssh = String::from("ssh -o BatchMode=yes -o IdentitiesOnly=yes");
        for (index, identity) in identities.iter().enumerate() {
            let mut path = PathBuf::from(identity);
            if identity.starts_with("salt://") {
                path = self.copy_key(identity, fetch)?;
            }
            let is_path = path.is_absolute() || path.starts_with("~");
            ensure!(is_path, "the `identity` {identity} is neither an absolute path nor salt://");
            ssh += &format!(r#" -i "$BRINE_GIT_KEY_{index}""#);
            self.environment
                .push((format!("BRINE_GIT_KEY_{index}"), path.to_string_lossy().into()));
        }
        self.environment.extend(identities.first().map(|_| ("GIT_SSH_COMMAND".into(), ssh)));
        Ok(self)
    }

    fn copy_key(&mut self, url: &str, fetch: Fetch<'_>) -> Result<PathBuf> {
        let copy = temporary_file(&std::env::temp_dir(), "")?;
        let path = copy.path().to_owned();
        fetch(url, &path)?;
        if let Some(user) = self.user.map(|name| users::find(name)).transpose()?.flatten() {
            chown(&path, Some(user.uid.as_raw()), None)
                .context("cannot give the key to the user")?;
        }
        self.keys.push(copy);
        Ok(path)
    }

    /// Begins a command whose further arguments are git, or a program that runs it.
    fn command(&self, directory: &Path) -> SystemCommand {
        let command =
            SystemCommand::new("env").args(UNSET_VARIABLES.iter().flat_map(|name| ["-u", name]));
        self.environment
            .iter()
            .fold(command, |command, (name, value)| command.env(name, value))
            .cwd(directory)
            .runas(self.user.map(|user| &**user))
    }

    /// Runs git. Returns its stdout, or its exit status and stderr if it fails.
    fn try_run(&self, directory: &Path, args: &[&str]) -> Result<Result<String, (i32, String)>> {
        let command = self.command(directory).arg("git").args(&self.options);
        let output = self.ctx.run(command.args(args.iter().copied()))?;
        Ok(match output.function_retcode {
            0 => Ok(output.stdout),
            status if output.stderr.is_empty() => Err((status, output.stdout)),
            status => Err((status, output.stderr)),
        })
    }

    pub fn run(&self, args: &[&str]) -> Result<String> {
        self.try_run(self.directory, args)?.map_err(|(_, stderr)| failure(args, &stderr))
    }

    /// Runs a command that needs no repository.
    pub fn run_without_repo(&self, args: &[&str]) -> Result<String> {
        self.try_run(Path::new("/"), args)?.map_err(|(_, stderr)| failure(args, &stderr))
    }

    /// Runs a command whose exit status 1 means "no", which is returned as `None`.
    pub fn query(&self, args: &[&str]) -> Result<Option<String>> {
        match self.try_run(self.directory, args)? {
            Ok(answer) => Ok(Some(answer)),
            Err((1, _)) => Ok(None),
            Err((_, stderr)) => Err(failure(args, &stderr)),
        }
    }

    /// The commit that `rev` names, if the repository has it.
    pub fn commit(&self, rev: &str) -> Result<Option<String>> {
        self.query(&["rev-parse", "--quiet", "--verify", &format!("{rev}^{{commit}}")])
    }

    /// The current branch, or `None` if HEAD is detached.
    pub fn branch(&self) -> Result<Option<String>> {
        let name = self.query(&["symbolic-ref", "--quiet", "HEAD"])?;
        Ok(name.and_then(|name| Some(name.strip_prefix("refs/heads/")?.to_owned())))
    }

    /// The names of the refs below a prefix such as `refs/tags/`, without it. Symbolic refs are left out.
    pub fn refs(&self, prefix: &str) -> Result<BTreeSet<String>> {
        let format = "--format=%(if)%(symref)%(then)%(else)%(refname)%(end)";
        let names = self.run(&["for-each-ref", format, prefix])?;
        Ok(names.lines().filter_map(|name| name.strip_prefix(prefix)).map(str::to_owned).collect())
    }

    /// Whether a ref below one of the prefixes points to `commit` or a descendant of it.
    pub fn is_reachable(&self, commit: &str, prefixes: &[&str]) -> Result<bool> {
        let args = [&["for-each-ref", "--count=1", "--contains", commit], prefixes].concat();
        Ok(!self.run(&args)?.is_empty())
    }

    /// Whether tracked files differ from HEAD. For a submodule, only a staged commit counts.
    pub fn has_uncommitted_changes(&self) -> Result<bool> {
        let status = ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"];
        let staged = ["diff", "--cached", "--quiet", "--ignore-submodules=dirty"];
        Ok(!self.run(&status)?.is_empty() || self.query(&staged)?.is_none())
    }

    pub fn config_value(&self, key: &str) -> Result<Option<String>> {
        self.query(&["config", "--get", "--", key])
    }
}

fn failure(args: &[&str], stderr: &str) -> anyhow::Error {
    anyhow::anyhow!("git {} failed: {}", args[0], without_credentials(stderr))
}
