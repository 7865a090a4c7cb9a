//! A remote repository: its URL, the credentials for it, and what a revision names there.

use anyhow::{Context, Result, bail, ensure};
use brine_common::config::Secret;

use super::{Git, RefName};

/// Secrets reach git by its environment, which other users cannot read.
const HELPER: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$BRINE_GIT_USER" "$BRINE_GIT_PASSWORD"; }; f"#;

pub(crate) struct Remote {
    /// It has no credentials.
    pub(crate) url: String,
    credentials: Option<(String, Secret)>,
}

impl Remote {
    /// A user and password that are written in an HTTP URL are taken out of it.
    pub(crate) fn new(url: &str, user: Option<&str>, password: Option<&Secret>) -> Result<Self> {
        let is_plain = !url.is_empty() && !url.starts_with('-') && !url.contains(char::is_control);
        ensure!(is_plain, "the URL must be one line, with no `-` in front");
        let mut remote = Self { url: url.into(), credentials: None };
        if let Some((scheme, authority)) = remote.site()
            && let Some((written, _)) = authority.rsplit_once('@')
        {
            let (user, password) = written.split_once(':').unwrap_or((written, ""));
            let credentials = Some((unescape(user), unescape(password).into()));
            let rest = &url[scheme.len() + "://".len() + written.len() + 1..];
            remote = Self { url: format!("{scheme}://{rest}"), credentials };
        }
        if user.is_some() || password.is_some() {
            ensure!(url.starts_with("https://"), "`https_user` and `https_pass` need an https URL");
            let user = user.context("`https_pass` needs `https_user`")?;
            let password = password.cloned().unwrap_or(String::new().into());
            remote.credentials = Some((user.into(), password));
        }
        if let Some((user, password)) = &remote.credentials {
            let is_odd = [user, password.expose()].iter().any(|it| it.contains(char::is_control));
            ensure!(!is_odd, "the user and the password must each be one line");
        }
        Ok(remote)
    }

    /// The scheme and the authority of an HTTP URL.
    fn site(&self) -> Option<(&str, &str)> {
        let (scheme, rest) = self.url.split_once("://")?;
        Some((scheme, rest.split('/').next()?)).filter(|_| ["http", "https"].contains(&scheme))
    }

    /// Variables that give git the credentials for this site alone, and not for a submodule's.
    pub(super) fn environment(&self) -> Vec<(String, String)> {
        let (Some((user, password)), Some((scheme, site))) = (&self.credentials, self.site())
        else {
            return Vec::new();
        };
        let variables = [
            ("BRINE_GIT_USER", user.as_str()),
            ("BRINE_GIT_PASSWORD", password.expose()),
            ("GIT_CONFIG_COUNT", "2"),
            // The user's own helpers would store the password.
            ("GIT_CONFIG_KEY_0", "credential.helper"),
            ("GIT_CONFIG_VALUE_0", ""),
            ("GIT_CONFIG_KEY_1", &format!("credential.{scheme}://{site}.helper")),
            ("GIT_CONFIG_VALUE_1", HELPER),
        ];
        variables.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Asks the remote, and writes nothing.
    pub(crate) fn resolve(&self, git: &Git<'_>, rev: &RefName) -> Result<Revision> {
        let listed = git.anywhere(&["ls-remote", "--symref", "--", &self.url])?;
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
        Ok(Revision { kind, commit, default_branch, is_sha256 })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Head,
    Branch,
    Tag,
    Commit,
}

pub(crate) struct Revision {
    pub(crate) kind: Kind,
    /// That of [`Kind::Commit`] may be abbreviated.
    pub(crate) commit: String,
    pub(crate) default_branch: Option<RefName>,
    pub(crate) is_sha256: bool,
}

fn unescape(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([&[byte], &part.as_bytes()[2..]].concat()),
            None => bytes.extend(format!("%{part}").bytes()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
