//! Working copies, through the `git` program.

mod remote;

use std::collections::BTreeSet;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_common::git_login::{Login, https_only};
use brine_common::url::without_credentials;
pub(crate) use remote::{Kind, Remote, Revision};
use tempfile::NamedTempFile;

use super::accounts::{AccountName, users};
use super::packages::Fetch;
use super::{checked_text, spelled};
use crate::filesystem::temporary_file;
use crate::functions::{Tool, Work, which};

checked_text!(
    /// Of a branch, a tag, a remote or a commit.
    RefName,
    |text| {
        ensure!(!text.starts_with('+') && !text.contains(".."), "{text:?} is not a name in git");
        spelled(text, "a name in git", "-_./+@#=,")
    }
);

/// What would point git at another repository, as when `brine-call` runs in a hook.
const NOT_INHERITED: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"];

/// Runs git in one folder, as one user.
pub(crate) struct Git<'a> {
    work: &'a Work,
    folder: &'a Path,
    user: Option<&'a AccountName>,
    environment: Vec<(String, String)>,
    /// Each is `KEY=VALUE`. They go on the command line, so none may hold a secret.
    settings: Vec<String>,
    /// Copies of keys from the file server.
    keys: Vec<NamedTempFile>,
}

impl<'a> Git<'a> {
    pub(crate) fn new(
        work: &'a Work,
        folder: &'a Path,
        user: Option<&'a AccountName>,
    ) -> Result<Self> {
        ensure!(folder.is_absolute(), "{} is not an absolute path", folder.display());
        ensure!(which("git".as_ref()).is_some(), "git is not installed");
        // Nobody is asked for a password, and a look at a working copy does not write its index.
        let environment = [("GIT_TERMINAL_PROMPT", "0"), ("GIT_OPTIONAL_LOCKS", "0")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        Ok(Self { work, folder, user, environment, settings: Vec::new(), keys: Vec::new() })
    }

    /// Gives git the remote's credentials, for that site alone and not for a submodule's.
    pub(crate) fn reaching(mut self, remote: &Remote) -> Self {
        if let Some(login) = &remote.login {
            let variables = login.environment().map(|(name, value)| (name.into(), value.into()));
            self.environment.extend(variables);
            self.settings.extend(Login::settings(Some(&remote.url)));
        }
        self
    }

    pub(crate) fn with_settings(mut self, settings: &[&str]) -> Self {
        self.settings.extend(settings.iter().map(|setting| (*setting).to_owned()));
        self
    }

    /// The same user, credentials and settings for the repository in another directory.
    pub(crate) fn at<'b>(&'b self, folder: &'b Path) -> Git<'b> {
        let (environment, settings) = (self.environment.clone(), self.settings.clone());
        Git { folder, environment, settings, keys: Vec::new(), ..*self }.confined()
    }

    /// For a command that fetches from `url`. It follows no redirect from https to http.
    pub(crate) fn for_url(&self, url: &str) -> Git<'_> {
        let (environment, mut settings) = (self.environment.clone(), self.settings.clone());
        settings.extend(https_only(url).map(String::from));
        Git { environment, settings, keys: Vec::new(), ..*self }
    }

    /// As [`for_url`](Self::for_url), for a remote of the repository, or its default one.
    pub(crate) fn for_remote(&self, name: Option<&str>) -> Result<Git<'_>> {
        let words = Vec::from_iter(["ls-remote", "--get-url", "--"].into_iter().chain(name));
        Ok(self.for_url(&self.attempt(self.folder, &words)?.unwrap_or_default()))
    }

    pub(crate) fn directory(&self) -> &Path {
        self.folder
    }

    /// Keeps git from going up to a repository that the folder lies in.
    pub(crate) fn confined(mut self) -> Self {
        let real = self.folder.canonicalize().unwrap_or(self.folder.into());
        let parent = real.parent().unwrap_or(&real).to_string_lossy();
        self.environment.push(("GIT_CEILING_DIRECTORIES".into(), parent.into()));
        self
    }

    /// Has SSH offer these private keys, which are paths or `salt://` files.
    pub(crate) fn with_keys(mut self, identities: &[String], fetch: Fetch<'_>) -> Result<Self> {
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

    /// What it prints, or its complaint.
    fn attempt(&self, folder: &Path, words: &[&str]) -> Result<Result<String, (i32, String)>> {
        let mut tool = Tool::new("env").args(NOT_INHERITED.iter().flat_map(|name| ["-u", name]));
        tool = self.environment.iter().fold(tool, |tool, (name, value)| tool.env(name, value));
        tool = tool.arg("git").args(self.settings.iter().flat_map(|setting| ["-c", setting]));
        tool = tool.args(words.iter().copied());
        let ran = self.work.run(tool.cwd(folder).runas(self.user.map(|user| &**user)))?;
        Ok(if ran.succeeded() { Ok(ran.stdout) } else { Err((ran.verdict, ran.stderr)) })
    }

    pub(crate) fn run(&self, words: &[&str]) -> Result<String> {
        self.attempt(self.folder, words)?.map_err(|(_, said)| failure(words, &said))
    }

    /// For a command that needs no repository.
    pub(crate) fn anywhere(&self, words: &[&str]) -> Result<String> {
        self.attempt(Path::new("/"), words)?.map_err(|(_, said)| failure(words, &said))
    }

    /// For a command that answers no with the status 1.
    pub(crate) fn ask(&self, words: &[&str]) -> Result<Option<String>> {
        match self.attempt(self.folder, words)? {
            Ok(answer) => Ok(Some(answer)),
            Err((1, _)) => Ok(None),
            Err((_, said)) => Err(failure(words, &said)),
        }
    }

    /// The commit that `rev` names, if the repository has it.
    pub(crate) fn commit(&self, rev: &str) -> Result<Option<String>> {
        self.ask(&["rev-parse", "--quiet", "--verify", &format!("{rev}^{{commit}}")])
    }

    /// `None` if HEAD is detached.
    pub(crate) fn branch(&self) -> Result<Option<String>> {
        let name = self.ask(&["symbolic-ref", "--quiet", "HEAD"])?;
        Ok(name.and_then(|name| Some(name.strip_prefix("refs/heads/")?.to_owned())))
    }

    /// The names of the refs below a prefix such as `refs/tags/`, without it. Symbolic refs are left out.
    pub(crate) fn refs(&self, prefix: &str) -> Result<BTreeSet<String>> {
        let format = "--format=%(if)%(symref)%(then)%(else)%(refname)%(end)";
        let names = self.run(&["for-each-ref", format, prefix])?;
        Ok(names.lines().filter_map(|name| name.strip_prefix(prefix)).map(str::to_owned).collect())
    }

    /// Whether a ref below one of the prefixes leads to `commit` or a descendant of it.
    pub(crate) fn is_reachable(&self, commit: &str, prefixes: &[&str]) -> Result<bool> {
        let words = [&["for-each-ref", "--count=1", "--contains", commit], prefixes].concat();
        Ok(!self.run(&words)?.is_empty())
    }

    /// Whether tracked files differ from HEAD. Of a submodule, only a staged commit counts.
    pub(crate) fn has_uncommitted_changes(&self) -> Result<bool> {
        let status = ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"];
        let staged = ["diff", "--cached", "--quiet", "--ignore-submodules=dirty"];
        Ok(!self.run(&status)?.is_empty() || self.ask(&staged)?.is_none())
    }

    pub(crate) fn setting(&self, key: &str) -> Result<Option<String>> {
        self.ask(&["config", "--get", "--", key])
    }
}

fn failure(words: &[&str], said: &str) -> anyhow::Error {
    anyhow::anyhow!("git {} failed: {}", words[0], without_credentials(said))
}
