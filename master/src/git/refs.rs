//! The branches and tags that a remote or a mirror has.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::program::Git;

/// An object's id for each branch and tag, by its full name.
pub(super) type Refs = BTreeMap<String, String>;

#[derive(Default, PartialEq)]
pub(super) struct Listing {
    /// What each ref names, which may be a tag object.
    objects: Refs,
    /// What each leads to, through any number of tag objects.
    pub(super) commits: Refs,
}

impl Listing {
    pub(super) async fn of_remote(git: &Git<'_>) -> Result<Self> {
        let (url, _) = git.remote.split_url()?;
        let list = ["ls-remote", "--heads", "--tags", "--", &url];
        Ok(Self::parse(&git.run(Path::new("/dev/null"), &list).await?))
    }

    /// Before git 2.45, `for-each-ref` follows only one tag object. `show-ref` follows all, and fails
    /// if there is no ref.
    pub(super) async fn of_repository(git: &Git<'_>, repository: &Path) -> Result<Self> {
        if git.run(repository, &["for-each-ref", "--count=1"]).await?.is_empty() {
            return Ok(Self::default());
        }
        Ok(Self::parse(&git.run(repository, &["show-ref", "--dereference"]).await?))
    }

    /// A ref that a fetch did not bring up to date. `self` and `had` are the mirror after and before it,
    /// and `before` and `after` are the remote. A ref that moved meanwhile may be anywhere but where it was.
    pub(super) fn left_behind(&self, had: &Self, before: &Self, after: &Self) -> Option<String> {
        let mut names = before.objects.keys().chain(self.objects.keys());
        let is_behind = |name: &&String| {
            let [has, had, before, after] =
                [self, had, before, after].map(|it| it.objects.get(*name));
            has != before && has != after && (before == after || has == had)
        };
        names.find(is_behind).cloned()
    }

    /// Reads lines of an id and a name. A second line, whose name ends in `^{}`, has what a tag leads to.
    fn parse(text: &str) -> Self {
        let mut listing = Self::default();
        for (id, name) in text.lines().filter_map(|line| line.split_once(['\t', ' '])) {
            let tag = name.strip_suffix("^{}");
            if tag.is_none() {
                listing.objects.insert(name.to_owned(), id.to_owned());
            }
            listing.commits.insert(tag.unwrap_or(name).to_owned(), id.to_owned());
        }
        listing
    }
}
