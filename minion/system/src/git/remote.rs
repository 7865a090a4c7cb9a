//! A remote repository: its URL, its credentials, and how a revision resolves there.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::Secret;
use brine_runtime::git_login::Login;

use super::{Git, RefName};

pub struct Remote {
    /// The URL without credentials.
    pub url: String,
    pub(super) login: Option<Login>,
}

impl Remote {
    /// A user and password in an HTTP URL are moved out of it, into `login`.
    pub fn new(url: &str, user: Option<&str>, password: Option<&Secret>) -> Result<Self> {
        let is_plain = !url.is_empty() && !url.starts_with('-') && !url.contains(char::is_control);
        ensure!(is_plain, "the URL must be one line, with no `-` in front");
        let (url, mut login) = Login::split_from(url)?;
        if user.is_some() || password.is_some() {
            ensure!(url.starts_with("https://"), "`https_user` and `https_pass` need an https URL");
            let user = user.context("`https_pass` needs `https_user`")?;
            login = Some(Login::new(user, password.map_or("", |password| password.expose()))?);
        }
        Ok(Self { url, login })
    }

    /// Resolves `rev` with `git ls-remote`, without writing anything.
    pub fn resolve(&self, git: &Git<'_>, rev: &RefName) -> Result<Revision> {
        let listed =
            git.for_url(&self.url).run_without_repo(&["ls-remote", "--symref", "--", &self.url])?;
        let refs = Vec::from_iter(listed.lines().filter_map(|line| line.split_once('\t')));
        let commit = |name: &str| {
            let found = refs.iter().find(|(id, it)| *it == name && !id.starts_with("ref:"));
            found.map(|(id, _)| (*id).to_owned())
        };
        let (branch, tag) = (format!("refs/heads/{rev}"), format!("refs/tags/{rev}"));
        let (kind, commit) = if &**rev == "HEAD" {
            (
                Kind::Head,
                commit("HEAD").context("the remote is empty, or its HEAD names no branch")?,
            )
        } else if let Some(commit) = commit(&branch) {
            (Kind::Branch, commit)
        } else if let Some(commit) = commit(&format!("{tag}^{{}}")).or_else(|| commit(&tag)) {
            (Kind::Tag, commit)
        } else if rev.len() >= 4 && rev.chars().all(|it| it.is_ascii_hexdigit()) {
            (Kind::Commit, rev.to_lowercase())
        } else {
            bail!("the remote has no branch or tag {rev}");
        };
        let head = refs.iter().find(|(_, name)| *name == "HEAD");
        let default_branch = head.and_then(|(it, _)| it.strip_prefix("ref: refs/heads/"));
        let default_branch = default_branch.and_then(|it| it.to_owned().try_into().ok());
        let is_sha256 = refs.last().is_some_and(|(id, _)| id.len() == 64);
        let below = |prefix| {
            let names = refs.iter().filter_map(|(_, name)| name.strip_prefix(prefix));
            names.filter(|name| !name.ends_with("^{}")).map(str::to_owned).collect()
        };
        let (branches, tags) = (below("refs/heads/"), below("refs/tags/"));
        Ok(Revision { kind, commit, default_branch, is_sha256, branches, tags })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Head,
    Branch,
    Tag,
    Commit,
}

pub struct Revision {
    pub kind: Kind,
    /// May be abbreviated for [`Kind::Commit`].
    pub commit: String,
    pub default_branch: Option<RefName>,
    pub is_sha256: bool,
    /// All the remote's branches.
    pub branches: BTreeSet<String>,
    pub tags: BTreeSet<String>,
}
