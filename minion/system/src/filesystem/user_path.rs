//! Parses the paths that users give as arguments.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use brine_runtime::{accounts, url};
use nix::unistd::Uid;
use serde::Deserialize;

/// A path with a leading `~` or `~user` expanded to the home directory.
#[derive(Deserialize)]
#[serde(from = "String")]
pub struct ExpandedPath(PathBuf);

impl From<String> for ExpandedPath {
    fn from(text: String) -> Self {
        let expand = || {
            let tail = text.strip_prefix('~')?;
            let (user, rest) = tail.split_at(tail.find('/').unwrap_or(tail.len()));
            let user = match user {
                "" => accounts::user_by_id(Uid::effective()),
                name => accounts::user(name),
            };
            let mut path = user.ok()??.dir.into_os_string();
            path.push(rest);
            Some(path.into())
        };
        Self(expand().unwrap_or_else(|| text.into()))
    }
}

impl Deref for ExpandedPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// An expanded, absolute path with no trailing slash.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct AbsolutePath(PathBuf);

impl TryFrom<String> for AbsolutePath {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        let shown = if text.contains("://") { url::redact(&text) } else { text.clone() };
        let ExpandedPath(path) = text.into();
        anyhow::ensure!(path.is_absolute(), "{shown:?} is not an absolute path");
        Ok(Self(path.components().collect()))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Display for AbsolutePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// Removes `.`, `..` and repeated slashes lexically, as Python's `normpath` does.
pub fn normalized(path: &str) -> String {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            ".." if !root.is_empty() => {}
            part => parts.push(part),
        }
    }
    let path = root.to_owned() + &parts.join("/");
    if path.is_empty() { ".".into() } else { path }
}
